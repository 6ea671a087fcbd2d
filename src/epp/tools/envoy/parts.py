"""Small pieces of Envoy's configuration, without their boilerplate."""

from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

MAX_STREAMS = 100_000
"""Takes the place of Envoy's default limits, which fail every stream past 1,024 and every retry past 3."""


def extension(package: str, message: str, **fields: object) -> Json:
    url = f"type.googleapis.com/envoy.extensions.{package}.v3.{message}"
    return {"name": f"envoy.{package}", "typed_config": {"@type": url, **fields}}


def address(host: str, port: int) -> Json:
    both_families = {"ipv4_compat": True} if host == "::" else {}
    return {"socket_address": {"address": host, "port_value": port, **both_families}}


def listener(
    name: str, at: Json, routes: Sequence[Json], filters: Sequence[Json], **settings: object
) -> Json:
    """An HTTP listener. `settings` are those of its connection manager."""
    manager = extension(
        "filters.network.http_connection_manager",
        "HttpConnectionManager",
        stat_prefix=name,
        **settings,
        route_config={"virtual_hosts": [{"name": "pool", "domains": ["*"], "routes": list(routes)}]},
        http_filters=[*filters, extension("filters.http.router", "Router", suppress_envoy_headers=True)],
    )
    return {"name": name, "address": at, "filter_chains": [{"filters": [manager]}]}


def cluster(name: str, **fields: object) -> Json:
    limits = dict.fromkeys(
        ("max_connections", "max_pending_requests", "max_requests", "max_retries"), MAX_STREAMS
    )
    return {"name": name, "connect_timeout": "5s", "circuit_breakers": {"thresholds": [limits]}, **fields}


def members(name: str, addresses: Sequence[str]) -> Json:
    """A cluster's `load_assignment`, from `ip:port` addresses."""
    split = (each.rpartition(":") for each in addresses)
    endpoints = [{"endpoint": {"address": address(host.strip("[]"), int(port))}} for host, _, port in split]
    return {"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]}


def http_options(**fields: object) -> Json:
    """A cluster's `typed_extension_protocol_options`."""
    options = extension("upstreams.http", "HttpProtocolOptions", **fields)["typed_config"]
    return {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": options}


def balancing_policy(name: str, **fields: object) -> Json:
    policy = extension(f"load_balancing_policies.{name}", name.title().replace("_", ""), **fields)
    return {"policies": [{"typed_extension_config": policy}]}
