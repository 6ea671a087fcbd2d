"""What follows from a config that was written for a Go picker, when only the image has been changed."""

from epp.config.dialects import Dialect
from epp.config.options import Settings
from epp.config.resolved import Resolved

_METRIC_NAMES = {Dialect.LLM_D.value: ("gie", "llm-d"), Dialect.GIE_0_5.value: ("gie", "v0.5")}


def is_upstreams(config: Resolved) -> bool:
    """No Go picker could have run a config with the built-in policy in it."""
    return all(plugin.type not in ("cost-scorer", "cost-split-handler") for plugin in config.plugins)


def metric_names(settings: Settings, config: Resolved) -> tuple[str, ...]:
    """The schemes to export: those of `--metric-names`, or else those that keep the old picker's dashboards full."""
    if settings.metric_names:
        return settings.metric_names
    return _METRIC_NAMES.get(config.dialect, ("gie",)) if is_upstreams(config) else ("gie",)


def notes(settings: Settings, config: Resolved) -> list[str]:
    """What to say at start-up."""
    found = []
    if not settings.metric_names and len(names := metric_names(settings, config)) > 1:
        found.append(
            f"metrics have the names of {' and '.join(names)}, to suit the config; see --metric-names"
        )
    if settings.control_headers is None and config.dialect != Dialect.LLM_D.value and is_upstreams(config):
        found.append(
            "GIE's picker ignores the x-llm-d-* control headers, but this one obeys them: unless the gateway "
            "strips them, a client can choose its priority, tenant and model. To ignore them, write "
            "--control-headers=gie"
        )
    return found
