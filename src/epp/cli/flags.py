"""Turns the command line and the environment into `Settings`."""

from collections.abc import Mapping, Sequence
from typing import Any

from epp.cli import COMMANDS
from epp.cli.flag_table import FLAGS, GROUPS
from epp.cli.goflags import scan
from epp.config.options import Settings
from epp.config.resolved import ScrapeSettings
from epp.core.errors import SetupError

_SCRAPE_FIELDS = {
    "route-to-ranks": "ranks",
    "refresh-metrics-interval": "interval",
    "model-server-metrics-port": "port",
    "model-server-metrics-path": "path",
    "model-server-metrics-scheme": "scheme",
    "model-server-metrics-https-insecure-skip-verify": "insecure_skip_verify",
}
_METRIC_FIELDS = {
    "total-queued-requests-metric": "waiting",
    "total-running-requests-metric": "running",
    "kv-cache-usage-percentage-metric": "kv_usage",
    "lora-info-metric": "lora",
    "cache-info-metric": "cache_info",
}
_UNUSED_VARIABLES: dict[tuple[str, ...], str] = {
    ("PREDICTION_SERVER_URL", "TRAINING_SERVER_URL", "LATENCY_"): "there is no latency-predictor client",
    ("ENABLE_EXPERIMENTAL_DATALAYER_V2",): "there is only one scraper",
}
_NEEDS = {
    "shadow-sample": "shadow-config-file",
    "canary-share": "canary-config-file",
    "record-trace-max-bytes": "record-trace",
    "endpoint-selector": "endpoint-target-ports",
    "metrics-client-ca-file": "metrics-cert-dir",
    "ha-leader-label": "ha-enable-leader-election",
    "ha-leader-overlap": "ha-leader-label",
    "shared-state-password-file": "shared-state-url",
    "shared-state-ca-file": "shared-state-url",
}
_EXCLUSIVE = (
    ("config-file", "config-text"),
    ("shared-state-url", "ha-enable-leader-election"),
    ("pool-name", "endpoint-selector"),
    ("endpoints", "endpoint-selector"),
    ("endpoints-file", "endpoint-selector"),
    ("endpoints-file", "endpoints"),
)


def parse(argv: Sequence[str], environ: Mapping[str, str]) -> Settings:
    values, warnings = scan(argv, FLAGS)
    _read_environment(values, environ, warnings)
    _check_combinations(values)
    exporter = environ.get("OTEL_TRACES_EXPORTER")
    values["tracing"] = values.get("tracing", bool(exporter)) and exporter != "none"
    notes = _pop_unused(values, environ)
    scrape = _pop_scrape_settings(values)
    values["pool-namespace"] = values.get("pool-namespace") or environ.get("NAMESPACE") or "default"
    if values.get("endpoint-selector"):
        # A Deployment's pods are named after it, with two suffixes.
        values["pool-name"] = environ.get("POD_NAME", "").rsplit("-", 2)[0]
    fields = {name.replace("-", "_"): value for name, value in values.items()}
    return Settings(
        **fields, scrape=scrape, environ=dict(environ), warnings=tuple(warnings), notes=tuple(notes)
    )


def _read_environment(values: dict[str, Any], environ: Mapping[str, str], warnings: list[str]) -> None:
    for flag in FLAGS:
        if flag.env and (text := environ.get(flag.env)) and flag.name not in values:
            if flag.name == "pool-name" and values.get("endpoint-selector"):
                continue
            try:
                values[flag.name] = flag.convert(text)
            except ValueError as error:
                # Not fatal: for a Service called `grpc`, Kubernetes sets GRPC_PORT to a URL.
                warnings.append(f"${flag.env} is ignored: {error}")


def _check_combinations(values: Mapping[str, Any]) -> None:
    for first, second in _EXCLUSIVE:
        if values.get(first) and values.get(second):
            raise SetupError(f"--{first} and --{second} exclude each other; keep one")
    for name, needed in _NEEDS.items():
        if values.get(name) and not values.get(needed):
            raise SetupError(f"--{name} needs --{needed}")


def _pop_unused(values: dict[str, Any], environ: Mapping[str, str]) -> list[str]:
    """Removes the flags that do nothing here. Returns a note for each flag or variable that has no effect."""
    reasons = {}
    for flag in FLAGS:
        if flag.inert and flag.name in values:
            del values[flag.name]
            reasons[f"--{flag.name}"] = flag.inert
    if values.get("endpoint-target-ports") and not values.get("endpoint-selector"):
        reasons["--endpoint-target-ports"] = "it goes with --endpoint-selector"
    if values.get("pool-group") and any(
        map(values.get, ("endpoints", "endpoints-file", "endpoint-selector"))
    ):
        reasons["--pool-group"] = "no InferencePool is watched"
    if not values.get("secure-serving", True):
        unused = ["cert-path"]
        if not values.get("metrics-cert-dir"):
            unused += "tls-min-version", "tls-cipher-suites"
        reasons |= {f"--{name}": "--secure-serving is false" for name in unused if values.get(name)}
    if not values.get("kv-events", True):
        unused = ["kv-events-port", "kv-events-listen-port"]
        reasons |= {f"--{name}": "--kv-events is false" for name in unused if values.get(name)}
    if "enable-cert-reload" in values and not (values.get("cert-path") or values.get("metrics-cert-dir")):
        reasons["--enable-cert-reload"] = "it goes with --cert-path"
    unused_variables = _UNUSED_VARIABLES | ({} if values["tracing"] else {("OTEL_",): "tracing is off"})
    for prefixes, reason in unused_variables.items():
        if names := sorted(name for name in environ if name.startswith(prefixes)):
            reasons[", ".join(f"${name}" for name in names)] = reason
    return [f"{what} has no effect: {reason}" for what, reason in reasons.items()]


def _pop_scrape_settings(values: dict[str, Any]) -> ScrapeSettings:
    fields = {field: values.pop(name) for name, field in _SCRAPE_FIELDS.items() if name in values}
    overrides = {field: values.pop(name) for name, field in _METRIC_FIELDS.items() if name in values}
    # As in the Go picker, port 0 and an empty path mean the default.
    fields |= {field: fields.get(field) or None for field in ("port", "path")}
    return ScrapeSettings(**fields, overrides=overrides)


def usage() -> str:
    lines = [
        "usage: epp [FLAGS]      serve Envoy's ext_proc calls",
        "       epp COMMAND [--help]",
        "",
        "Commands:",
    ]
    lines += [f"  {name:<14}{text}" for name, text in COMMANDS.items()]
    for title, flags in GROUPS.items():
        if shown := [flag for flag in flags if flag.help]:
            lines += ["", f"{title}:"]
        for flag in shown:
            value, _, text = flag.help.partition(": ")
            lines.append(f"  {f'--{flag.name} {value}'.replace(' =', '='):<34}{text}")
    lines += ["", "Every flag of GIE's and llm-d's pickers is accepted too; docs/flags.md lists them all."]
    return "\n".join(lines)
