"""Envoy with the settings of each gateway that is built on it, as read from that gateway's source."""

from epp.extproc.headers import DESTINATION
from epp.tools.envoy import parts
from epp.tools.testbed.envoy import MODES, EnvoyConfig

DUPLEX = MODES["full-duplex"]
PICKER = {"envoy_grpc": {"cluster_name": "picker"}}
NOWHERE = {"envoy_grpc": {"cluster_name": "placeholder"}}


def _ext_proc(**settings):
    return parts.extension("filters.http.ext_proc", "ExternalProcessor", **settings)


def _namespaces(forwarded, accepted):
    return {
        "forwarding_namespaces": {"untyped": [forwarded]},
        "receiving_namespaces": {"untyped": [accepted]},
    }


class _Gateway(EnvoyConfig):
    """Envoy's own defaults, where this project's configs choose otherwise. It is given every pod as `hosts`."""

    def manager_settings(self):
        return {}

    def buffers_bodies(self):
        return False

    def routes(self):
        route = {"match": {"prefix": "/"}, "route": {"cluster": "pool", "timeout": "0s"}}
        if overrides := self.overrides():
            per_route = parts.extension("filters.http.ext_proc", "ExtProcPerRoute", overrides=overrides)
            route["typed_per_filter_config"] = {per_route["name"]: per_route["typed_config"]}
        return [route]

    def overrides(self):
        return None

    def clusters(self):
        return [self.pool(), self.picker(), {"name": "placeholder"}]

    def pool(self):
        by_header = {"use_http_header": True, "http_header_name": DESTINATION}
        return parts.cluster(
            "pool", type="ORIGINAL_DST", lb_policy="CLUSTER_PROVIDED", original_dst_lb_config=by_header
        )

    def picker(self, alpn=(), **http2):
        tls = parts.extension(
            "transport_sockets.tls", "UpstreamTlsContext", common_tls_context={"alpn_protocols": list(alpn)}
        )
        return {
            "name": "picker",
            "load_assignment": parts.members("picker", [f"127.0.0.1:{port}" for port in self.picker_ports]),
            "transport_socket": tls,
            "typed_extension_protocol_options": parts.http_options(
                explicit_http_config={"http2_protocol_options": http2}
            ),
        }


class Istio(_Gateway):
    """The listener's filter is idle, and the pool's route turns it on. The destination is read from metadata."""

    def filters(self):
        idle = {"request_header_mode": "SKIP", "response_header_mode": "SKIP"}
        metadata = _namespaces("envoy.lb", "envoy.lb")
        return [
            _ext_proc(
                grpc_service=NOWHERE, processing_mode=idle, message_timeout="1000s", metadata_options=metadata
            )
        ]

    def overrides(self):
        return {"grpc_service": PICKER, "processing_mode": DUPLEX, "failure_mode_allow": False}

    def pool(self):
        return parts.cluster(
            "pool", load_assignment=parts.members("pool", self.hosts), load_balancing_policy=self._policy()
        )

    def picker(self):
        return super().picker(alpn=["h2"])


class AiGateway(_Gateway):
    """No metadata, and TLS with no ALPN. The gateway's own processors, before and after ours, are left out."""

    def filters(self):
        return [_ext_proc(grpc_service=PICKER, processing_mode=DUPLEX, message_timeout="300s")]


class Kgateway(_Gateway):
    """A later filter copies the destination to metadata, where it selects a subset of one endpoint."""

    def filters(self):
        metadata = _namespaces("envoy.lb.subset_hint", "envoy.lb")
        copy = {
            "header": DESTINATION,
            "on_header_present": {"metadata_namespace": "envoy.lb", "key": DESTINATION},
        }
        return [
            _ext_proc(
                grpc_service=NOWHERE, processing_mode=DUPLEX, message_timeout="5s", metadata_options=metadata
            ),
            parts.extension("filters.http.header_to_metadata", "Config", request_rules=[copy]),
        ]

    def overrides(self):
        return {"grpc_service": PICKER | {"timeout": "10s"}, "failure_mode_allow": False}

    def pool(self):
        members = parts.members("pool", self.hosts)
        for host, member in zip(self.hosts, members["endpoints"][0]["lb_endpoints"], strict=True):
            member["metadata"] = {"filter_metadata": {"envoy.lb": {DESTINATION: host}}}
        subsets = {"subset_selectors": [{"keys": [DESTINATION]}], "fallback_policy": "ANY_ENDPOINT"}
        return parts.cluster("pool", load_assignment=members, lb_subset_config=subsets)


class LlmdProxy(_Gateway):
    """Small buffers and windows, and a health check of the picker. It is set to fail open."""

    def document(self):
        document = super().document()
        document["static_resources"]["listeners"][0]["per_connection_buffer_limit_bytes"] = 32768
        return document

    def filters(self):
        return [
            _ext_proc(
                grpc_service=PICKER, processing_mode=DUPLEX, message_timeout="1000s", failure_mode_allow=True
            )
        ]

    def picker(self):
        check = {"timeout": "30s", "interval": "10s", "unhealthy_threshold": 3, "healthy_threshold": 2}
        check["grpc_health_check"] = {"service_name": "envoy.service.ext_proc.v3.ExternalProcessor"}
        return super().picker(initial_stream_window_size=65536) | {"health_checks": [check]}
