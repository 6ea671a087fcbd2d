"""Every flag of the server: ours, and those of each upstream version."""

import ipaddress
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from epp.cli.goflags import Flag, boolean
from epp.config.resolved import parse_metric_spec
from epp.plugin.units import parse_duration, parse_quantity


def _integer(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,9}", text):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def _port(text: str) -> int:
    if not 0 <= (port := _integer(text)) <= 65535:
        raise ValueError(f"{port} is not a port; use 1 to 65535")
    return port


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def _target_ports(text: str) -> tuple[int, ...]:
    ports = tuple(dict.fromkeys(map(_port, _items(text))))
    if 0 in ports or len(ports) > 8:
        raise ValueError("give up to 8 ports, each from 1 to 65535")
    return ports


def _one_of(*choices: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(filter(None, choices))}")
        return text

    return convert


def _positive(convert: Callable[[str], float]) -> Callable[[str], float]:
    def checked(text: str) -> float:
        if (value := convert(text)) <= 0:
            raise ValueError("it must be above zero")
        return value

    return checked


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (share := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1:
            return share
    raise ValueError(f"{text!r} is not a share; write it from 0 to 1, or as in 5%")


def _path(text: str) -> Path | None:
    return Path(text) if text else None


def _optional(text: str) -> str | None:
    return text or None


def _bind_address(text: str) -> str:
    try:
        address = ipaddress.ip_address("127.0.0.1" if text == "localhost" else text.strip("[]") or "::")
    except ValueError:
        raise ValueError(
            f"{text!r} is not an IP address; give one without a port, such as 127.0.0.1"
        ) from None
    return "" if str(address) == "::" else str(address)


def _metric_names(text: str) -> tuple[str, ...]:
    return tuple(map(_one_of("gie", "llm-d", "v0.5"), _items(text) or [""]))


def _control_headers(text: str) -> tuple[str, ...]:
    names = tuple(map(_one_of("gie", "llm-d", "none"), _items(text) or [""]))
    if "none" in names and len(names) > 1:
        raise ValueError("none excludes the others")
    return names


def _tls_version(text: str) -> str:
    # HTTP/2 needs 1.2, so a lower floor changes nothing.
    version = _one_of("", "VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13")(text)
    return "1.3" if version == "VersionTLS13" else ""


def _ciphers(text: str) -> str:
    from epp.extproc.transport.tls import openssl_ciphers

    return openssl_ciphers(_items(text))


def _log_level(text: str) -> str:
    level = text.lower()
    if level not in ("debug", "info", "error", "panic") and not re.fullmatch(r"[1-9][0-9]{0,2}", level):
        raise ValueError(f"{text!r} is not debug, info, error, panic or a positive number")
    return level


def _header_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", text):
        raise ValueError(f"{text!r} is not a header name")
    return text.lower()


_POOL_GROUPS = ("inference.networking.k8s.io", "inference.networking.x-k8s.io")
_TIME_ENCODINGS = ("epoch", "millis", "nano", "iso8601", "rfc3339", "rfc3339nano")
_size = _positive(parse_quantity)

# fmt: off
GROUPS: dict[str, list[Flag]] = {
    "Endpoints (choose one source)": [
        Flag("pool-name", str, "NAME: the InferencePool to serve", "poolName", "POOL_NAME"),
        Flag("pool-namespace", str, "NS: its namespace ($NAMESPACE, else default)", "poolNamespace",
             "POOL_NAMESPACE"),
        Flag("pool-group", _one_of(*_POOL_GROUPS)),
        Flag("endpoint-selector", str, "SELECTOR: pods by label, with no InferencePool"),
        Flag("endpoint-target-ports", _target_ports, "PORTS: the ports of those pods", repeats=True),
        Flag("endpoints", str, "URL[{KEY=VALUE}],...: a fixed list, with no cluster", repeats=True),
        Flag("endpoints-file", _path, "FILE: the same from a file, which is followed"),
        Flag("kubeconfig", _optional),
    ],
    "Routing": [
        Flag("config-file", _path, "FILE: an EndpointPickerConfig (built-in policy)", "configFile"),
        Flag("config-text", _optional, "YAML: the same, inline", "configText"),
        Flag("shadow-config-file", _path, "FILE: a config that picks for live requests but routes none"),
        Flag("shadow-sample", _share),
        Flag("canary-config-file", _path, "FILE: a config that routes a share of sessions"),
        Flag("canary-share", _share),
        Flag("max-request-bytes", _size, "SIZE: larger bodies get 413 (64Mi)"),
        Flag("max-buffered-bytes", _size),
        Flag("max-loop-lag", parse_duration),
        Flag("upload-timeout", _positive(parse_duration)),
        Flag("eject-sick-pods", boolean),
        Flag("stall-timeout", _positive(parse_duration)),
        Flag("route-to-ranks", boolean),
        Flag("disable-endpoint-subset-filter", boolean),
        Flag("emit-endpoint-scores", boolean),
        Flag("destination-endpoint-hint-key", _header_name, old="destinationEndpointHintKey",
             env="DESTINATION_ENDPOINT_HINT_KEY"),
        Flag("destination-endpoint-hint-metadata-namespace", old="DestinationEndpointHintMetadataNamespace"),
    ],
    "Serving": [
        Flag("bind-address", _bind_address, "IP: where to listen (every interface)"),
        Flag("grpc-port", _port, "PORT: ext_proc and health (9002)", "grpcPort", "GRPC_PORT"),
        Flag("grpc-health-port", _port, "PORT: plain-text health (9003)", "grpcHealthPort",
             "GRPC_HEALTH_PORT"),
        Flag("metrics-port", _port, "PORT: /metrics (9090)", "metricsPort"),
        Flag("admin-port", _port, "PORT: the status page, on loopback only (off)"),
        Flag("transport", _one_of("auto", "grpcio", "nghttp2"), "NAME: auto, grpcio or nghttp2 (auto)"),
        Flag("grpc-max-recv-msg-size", lambda text: parse_quantity(text or "0")),
        Flag("drain-timeout", parse_duration, "TIME: for open streams after SIGTERM (30s)"),
        Flag("drain-delay", parse_duration),
        Flag("ha-enable-leader-election", boolean, "=BOOL: one leader, warm standbys (false)"),
        Flag("ha-leader-label", _optional),
        Flag("ha-leader-overlap", parse_duration),
        Flag("shared-state-url", str, "URL: redis://HOST, to keep every replica active (off)",
             env="SHARED_STATE_URL"),
        Flag("shared-state-password-file", _path),
        Flag("shared-state-ca-file", _path),
    ],
    "Security": [
        Flag("secure-serving", boolean, "=BOOL: TLS on the ext_proc port (true)", "secureServing",
             "SECURE_SERVING"),
        Flag("cert-path", _path, "DIR: tls.crt and tls.key (self-signed)", "certPath"),
        Flag("enable-cert-reload", boolean),
        Flag("tls-min-version", _tls_version),
        Flag("tls-cipher-suites", _ciphers, repeats=True),
        Flag("control-headers", _control_headers, "LIST: whose headers may set a priority: gie, llm-d, none (both)",
             repeats=True),
        Flag("metrics-endpoint-auth", boolean, "=BOOL: /metrics needs a Kubernetes token (true)"),
        Flag("metrics-cert-dir", _path),
        Flag("metrics-client-ca-file", _path),
    ],
    "Metrics and logs": [
        Flag("metric-names", _metric_names, "LIST: any of gie, llm-d, v0.5 (by the config)", repeats=True),
        Flag("tracing", boolean, "=BOOL: OpenTelemetry spans (on if $OTEL_TRACES_EXPORTER is set)"),
        Flag("request-log", _path, "FILE: a JSON line for each request; - is standard output (off)"),
        Flag("force-include-usage", boolean, "=BOOL: ask engines for every stream's token counts (false)"),
        Flag("record-trace", _path, "FILE: record traffic for `epp simulate`, with no text"),
        Flag("record-trace-max-bytes", _size),
        Flag("v", _integer, "LEVEL: 3 logs every pick, 4 debugs (2)"),
        Flag("zap-encoder", _one_of("json", "console")),
        Flag("zap-log-level", _log_level),
        Flag("zap-time-encoding", _one_of(*_TIME_ENCODINGS)),
    ],
    "Scraping": [
        Flag("refresh-metrics-interval", _positive(parse_duration), old="refreshMetricsInterval",
             env="REFRESH_METRICS_INTERVAL"),
        Flag("metrics-staleness-threshold", _positive(parse_duration)),
        Flag("model-server-metrics-port", _port, old="modelServerMetricsPort",
             env="MODEL_SERVER_METRICS_PORT"),
        Flag("model-server-metrics-path", old="modelServerMetricsPath", env="MODEL_SERVER_METRICS_PATH"),
        Flag("model-server-metrics-scheme", _one_of("http", "https"), old="modelServerMetricsScheme",
             env="MODEL_SERVER_METRICS_SCHEME"),
        Flag("model-server-metrics-https-insecure-skip-verify", boolean,
             old="modelServerMetricsHttpsInsecureSkipVerify",
             env="MODEL_SERVER_METRICS_HTTPS_INSECURE_SKIP_VERIFY"),
        Flag("total-queued-requests-metric", parse_metric_spec, old="totalQueuedRequestsMetric"),
        Flag("total-running-requests-metric", parse_metric_spec),
        Flag("kv-cache-usage-percentage-metric", parse_metric_spec, old="kvCacheUsagePercentageMetric"),
        Flag("lora-info-metric", parse_metric_spec, old="loraInfoMetric"),
        Flag("cache-info-metric", parse_metric_spec),
    ],
    "KV events": [
        Flag("kv-events", boolean, "=BOOL: subscribe wherever an engine publishes (true)"),
        Flag("kv-events-port", _port),
        Flag("kv-events-listen-port", _port),
    ],
    "No effect": [
        Flag("health-checking", boolean, old="healthChecking", inert="health is always served on both ports"),
        Flag("enable-pprof", boolean, old="enablePprof", inert="pprof profiles Go programs; use py-spy"),
        Flag("refresh-prometheus-metrics-interval", parse_duration, old="refreshPrometheusMetricsInterval",
             inert="pool gauges are computed when Prometheus scrapes"),
        Flag("grpc-max-send-msg-size", lambda text: parse_quantity(text or "0"),
             inert="replies are as large as the proxy's mode needs"),
        Flag("enable-grpc-stream-metrics", boolean,
             inert="they are exported whenever llm-d's metric names are"),
        Flag("allow-experimental-plugins", boolean, inert="no plugin needs it"),
        Flag("zap-devel", boolean, inert="use --v and --zap-encoder"),
        Flag("zap-stacktrace-level", _one_of("info", "error", "panic"),
             inert="a traceback is logged with every unexpected error"),
    ],
}
# fmt: on

FLAGS = [flag for group in GROUPS.values() for flag in group]
