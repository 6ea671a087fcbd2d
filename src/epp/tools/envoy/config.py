"""An Envoy config that puts the picker in the path of every request.

To retry on another server, Envoy needs no list of servers. The route's name asks the picker for fallbacks, a
filter splits the list that comes back, and a composite cluster takes the next address for each attempt.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from epp.apis.slo_headers import TPOT_HEADERS, TTFT_HEADERS
from epp.core.addresses import join_address
from epp.core.ranks import RANK_HEADER
from epp.extproc.headers import CONTROL, DESTINATION, OWNED
from epp.extproc.messages import FALLBACKS, FALLBACKS_ROUTE
from epp.tools.envoy import parts
from epp.tools.envoy.parts import MAX_STREAMS, Json, extension

OLDEST_MINOR_VERSION = 37
"""Envoy 1.37 brought the composite cluster."""

UNTRUSTED = (*OWNED, *CONTROL, *TTFT_HEADERS, *TPOT_HEADERS, RANK_HEADER)
"""The headers by which a client could choose its own server, rank, priority, tenant, model or latency targets."""

SUBSET_NAMESPACE = "envoy.lb.subset_hint"
_LB_NAMESPACE = "envoy.lb"
_ATTEMPTS_NAMESPACE = "epp.attempts"
_DUPLEX = "FULL_DUPLEX_STREAMED"


def _mode(request_body: str, response_body: str) -> dict[str, str]:
    return {
        "request_header_mode": "SEND",
        "request_body_mode": request_body,
        "request_trailer_mode": "SEND" if request_body == _DUPLEX else "SKIP",
        "response_header_mode": "SEND",
        "response_body_mode": response_body,
        # With no bodies, only waiting for trailers keeps the picker's stream open until the response ends.
        "response_trailer_mode": "SKIP" if response_body == "STREAMED" else "SEND",
    }


MODES = {
    "full-duplex": _mode(_DUPLEX, _DUPLEX),
    "full-duplex-no-response-body": _mode(_DUPLEX, "NONE"),
    "buffered": _mode("BUFFERED", "STREAMED"),
    "buffered-no-response-body": _mode("BUFFERED", "NONE"),
}


@dataclass(frozen=True, slots=True)
class ProxyConfig:
    """A variant overrides `routes`, `filters`, `clusters` or `manager_settings`."""

    port: int
    picker_ports: Sequence[int]
    """Several are replicas, used in turn. None at all leaves ext_proc out, and balances over `hosts`."""
    admin_port: int | None = None
    host: str = "127.0.0.1"
    picker_host: str = "127.0.0.1"
    mode: str | Mapping[str, str] = "full-duplex"
    """A key of `MODES`, or the fields of a `processing_mode`."""
    tls: bool = False
    """Speak TLS to the picker, trusting any certificate unless `ca_cert` is given."""
    ca_cert: Path | None = None
    h2c: bool = False
    """Speak HTTP/2 to the model servers."""
    hosts: Sequence[str] = ()
    """With `ip:port` addresses, Envoy connects only to these. With none, to whatever the picker names."""
    balancer: str = "round_robin"
    """Chooses among `hosts` when the picker does not: `round_robin`, `least_request` or `random`."""
    fallbacks: bool = True
    """Ask the picker for other servers to retry on."""
    retries: int = FALLBACKS
    retry_on: str = "connect-failure,reset-before-request"
    """By default, a request that may have reached a model server is not sent again."""
    stripped: Sequence[str] = UNTRUSTED
    """The headers to remove from a client's request."""
    fail_open: bool = False
    access_log: bool = True
    buffer_bytes: int = 128 << 20
    """The largest body that Envoy holds whole: for a retry, or for a filter that needs all of it."""
    old_envoy: bool = False
    """Leave out what an Envoy before `OLDEST_MINOR_VERSION` lacks. A retry then goes to the same server."""
    listener_name: str = "gateway"
    pool_name: str = "pool"
    """These two names are in Envoy's statistics."""

    def document(self) -> Json:
        at = parts.address(self.host, self.port)
        listener = parts.listener(
            self.listener_name, at, self.routes(), self.filters(), **self.manager_settings()
        )
        if self.buffers_bodies():
            listener["per_connection_buffer_limit_bytes"] = self.buffer_bytes
        connections = extension(
            "resource_monitors.downstream_connections",
            "DownstreamConnectionsConfig",
            max_active_downstream_connections=MAX_STREAMS,
        ) | {"name": "envoy.resource_monitors.global_downstream_max_connections"}
        admin = {"admin": {"address": parts.address("127.0.0.1", self.admin_port)}} if self.admin_port else {}
        return {
            "static_resources": {"listeners": [listener], "clusters": self.clusters()},
            "overload_manager": {"resource_monitors": [connections]},
        } | admin

    def text(self) -> str:
        return yaml.safe_dump(self.document(), sort_keys=False, width=200)

    def manager_settings(self) -> Json:
        settings: Json = {
            # This makes every client an outsider, whose x-envoy-* headers cannot change retries or timeouts.
            "use_remote_address": True,
            "preserve_external_request_id": True,
            "always_set_request_id_in_response": True,
            # A response that is not streamed is silent until it is complete.
            "stream_idle_timeout": "86400s",
        }
        # A route's own removals come after ext_proc, too late to hide a header from the picker.
        # While a picker is down and the filter fails open, nothing else would remove the owned ones.
        if names := dict.fromkeys((*(OWNED if self.fail_open else ()), *self.stripped)):
            mutations = [{"remove": name} for name in names]
            settings["early_header_mutation_extensions"] = [
                extension("http.early_header_mutation.header_mutation", "HeaderMutation", mutations=mutations)
            ]
        if self.access_log:
            settings["access_log"] = [self._access_log()]
        return settings

    def routes(self) -> list[Json]:
        action: Json = {"cluster": self.pool_name, "timeout": "0s"}
        route: Json = {"name": FALLBACKS_ROUTE} if self._asks_for_fallbacks() else {}
        route |= {"match": {"prefix": "/"}, "route": action}
        if self.retries:
            action["retry_policy"] = {"retry_on": self.retry_on, "num_retries": self.retries}
        if not self.old_envoy:
            route["request_body_buffer_limit"] = self.buffer_bytes
        return [route]

    def filters(self) -> list[Json]:
        """The HTTP filters that come before the router."""
        if not self.picker_ports:
            return []
        return [self.ext_proc(), self._split_fallbacks()] if self._composite() else [self.ext_proc()]

    def clusters(self) -> list[Json]:
        pickers = [self.picker_cluster("picker", self.picker_ports)] if self.picker_ports else []
        return [*self._pool_clusters(), *pickers]

    def ext_proc(self) -> Json:
        settings: Json = {
            "grpc_service": {"envoy_grpc": {"cluster_name": "picker"}},
            "processing_mode": self._processing_mode(),
            "failure_mode_allow": self.fail_open,
            "message_timeout": "1000s",
        }
        # An attribute is sent once, while forwarded metadata is sent again with every token.
        if self._asks_for_fallbacks():
            settings["request_attributes"] = ["xds.route_name"]
        if self._composite():
            settings["response_attributes"] = ["upstream.address"]
        if self.hosts:
            settings |= self.metadata_options()
        return extension("filters.http.ext_proc", "ExternalProcessor", **settings)

    def metadata_options(self) -> Json:
        """The settings of ext_proc that carry the destination, the served endpoint and the subset hint."""
        return {
            "metadata_options": {
                "forwarding_namespaces": {"untyped": [_LB_NAMESPACE, SUBSET_NAMESPACE]},
                "receiving_namespaces": {"untyped": [_LB_NAMESPACE]},
            }
        }

    def picker_cluster(self, name: str, ports: Sequence[int]) -> Json:
        # While the picker is busy, the resets of clients that give up queue here. At Envoy's default of
        # 1,000 it takes them for a flood, and closes the connection with every stream on it.
        http2 = {"max_outbound_frames": 10 * MAX_STREAMS, "max_outbound_control_frames": 2 * MAX_STREAMS}
        cluster = parts.cluster(
            name,
            load_assignment=parts.members(name, [join_address(self.picker_host, port) for port in ports]),
            typed_extension_protocol_options=parts.http_options(
                explicit_http_config={"http2_protocol_options": http2}
            ),
        )
        if self.tls:
            # A picker that is paused cannot shake hands, and every request that waits for it would get 500.
            cluster["connect_timeout"] = "30s"
            context: Json = {
                "alpn_protocols": ["h2"],
                "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
            }
            if self.ca_cert:
                context["validation_context"] = {"trusted_ca": {"filename": str(self.ca_cert)}}
            cluster["transport_socket"] = extension(
                "transport_sockets.tls", "UpstreamTlsContext", common_tls_context=context
            )
        return cluster

    def buffers_bodies(self) -> bool:
        """Whether a filter needs whole bodies. If not, Envoy's default of 1 MiB bounds what a slow reader costs."""
        return "BUFFERED" in self._processing_mode().values()

    def _processing_mode(self) -> dict[str, str]:
        return dict(MODES[self.mode] if isinstance(self.mode, str) else self.mode)

    def _asks_for_fallbacks(self) -> bool:
        return bool(self.fallbacks and self.retries and self.picker_ports and not self.old_envoy)

    def _composite(self) -> bool:
        return self._asks_for_fallbacks() and not self.hosts

    def _attempts(self) -> list[str]:
        return [f"attempt_{number}" for number in range(1, self.retries + 2)]

    def _split_fallbacks(self) -> Json:
        """Stores the address for each attempt. If the picker's list is too short, its last one is repeated."""
        rules = []
        for skipped, attempt in enumerate(self._attempts()):
            nth = {"pattern": {"regex": f"^(?:[^,]*,){{0,{skipped}}}([^,]*).*$"}, "substitution": r"\1"}
            entry = {"metadata_namespace": _ATTEMPTS_NAMESPACE, "key": attempt, "regex_value_rewrite": nth}
            rules.append({"header": DESTINATION, "on_header_present": entry})
        return extension("filters.http.header_to_metadata", "Config", request_rules=rules)

    def _pool_clusters(self) -> list[Json]:
        name = self.pool_name
        if self.hosts:
            members = parts.members(name, self.hosts)
            return [self._servers(name, load_assignment=members, load_balancing_policy=self._policy())]
        if not self._composite():
            return [self._named_server(name, {"use_http_header": True, "http_header_name": DESTINATION})]
        attempts = [
            self._named_server(
                f"{name}_{attempt}",
                {"metadata_key": {"key": _ATTEMPTS_NAMESPACE, "path": [{"key": attempt}]}},
            )
            | {"alt_stat_name": name}
            for attempt in self._attempts()
        ]
        in_turn = extension(
            "clusters.composite", "ClusterConfig", clusters=[{"name": a["name"]} for a in attempts]
        )
        return [parts.cluster(name, lb_policy="CLUSTER_PROVIDED", cluster_type=in_turn), *attempts]

    def _named_server(self, name: str, source: Json) -> Json:
        """A cluster that connects to whichever address `source` holds."""
        return self._servers(
            name, type="ORIGINAL_DST", lb_policy="CLUSTER_PROVIDED", original_dst_lb_config=source
        )

    def _servers(self, name: str, **fields: object) -> Json:
        options = parts.http_options(
            # vLLM closes an idle connection after 5 s, and a request sent at that moment would fail.
            common_http_protocol_options={"idle_timeout": "4s"},
            explicit_http_config={"http2_protocol_options" if self.h2c else "http_protocol_options": {}},
        )
        return parts.cluster(name, **fields, typed_extension_protocol_options=options)

    def _policy(self) -> Json:
        policy = parts.balancing_policy(self.balancer)
        if not self.picker_ports:
            return policy
        return parts.balancing_policy(
            "override_host",
            override_host_sources=[{"metadata": {"key": _LB_NAMESPACE, "path": [{"key": DESTINATION}]}}],
            selected_host_key={"key": _LB_NAMESPACE, "path": [{"key": f"{DESTINATION}-served"}]},
            fallback_policy=policy,
        )

    def _access_log(self) -> Json:
        fields = {
            "time": "%START_TIME%",
            "request_id": "%REQ(X-REQUEST-ID)%",
            "client": "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%",
            "method": "%REQ(:METHOD)%",
            # A query may hold a key.
            "path": "%REQ(:PATH)%" if self.old_envoy else "%PATH(NQ)%",
            "status": "%RESPONSE_CODE%",
            "flags": "%RESPONSE_FLAGS%",
            "details": "%RESPONSE_CODE_DETAILS%",
            "endpoint": "%UPSTREAM_HOST%",
            "attempts": "%UPSTREAM_REQUEST_ATTEMPT_COUNT%",
            "duration_ms": "%DURATION%",
            "request_bytes": "%BYTES_RECEIVED%",
            "response_bytes": "%BYTES_SENT%",
        }
        log = extension("access_loggers.stream", "StdoutAccessLog", log_format={"json_format": fields})
        return log | {"name": "envoy.access_loggers.stdout"}
