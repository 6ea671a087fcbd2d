"""The result of loading a config: its policy, and its settings for scraping, parsing and discovery."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from epp.core.model_rules import Rule
from epp.core.policy import Policy
from epp.flow_control.spec import FlowSpec

_LABEL = r"""\s*([a-zA-Z_]\w*)\s*=\s*(?:"([^"]*)"|([^\s,"{}=~][^,"{}=]*?))\s*(?:,|$)"""
_SPEC = re.compile(r"([a-zA-Z_:][\w:]*)\s*(?:\{(.*)\})?", re.ASCII)


@dataclass(frozen=True, slots=True)
class MetricSpec:
    """`name{label=value,...}`: the series of that name that carry those labels."""

    name: str
    labels: tuple[tuple[str, str], ...] = ()


def parse_metric_spec(text: str) -> MetricSpec | None:
    """Parses `name{label=value}`; None if empty. Quotes around it are dropped: upstream's charts pass them on."""
    spec = text.strip()
    if len(spec) > 1 and spec[0] == spec[-1] and spec[0] in "\"'":
        spec = spec[1:-1].replace('\\"', '"').strip()
    if not spec:
        return None
    match = _SPEC.fullmatch(spec)
    if not match or re.sub(_LABEL, "", labels := match[2] or "").strip():
        raise ValueError(f"{text!r} is not a metric; write it as name or name{{label=value,...}}")
    return MetricSpec(match[1], tuple((k, quoted or bare) for k, quoted, bare in re.findall(_LABEL, labels)))


@dataclass(frozen=True, slots=True)
class EngineSpec:
    """The series on an engine's metrics page that hold each value. None means that it is not read."""

    waiting: MetricSpec | None = None
    running: MetricSpec | None = None
    kv_usage: MetricSpec | None = None
    lora: MetricSpec | None = None
    cache_info: MetricSpec | None = None
    block_size_label: str = "block_size"
    num_blocks_label: str = "num_gpu_blocks"
    block_size: MetricSpec | None = None
    num_blocks: MetricSpec | None = None
    custom: tuple[tuple[str, MetricSpec], ...] = ()
    """Each key of `Metrics.custom`, with its series."""


@dataclass(frozen=True, slots=True)
class ScrapeSettings:
    scheme: str = "http"
    path: str | None = None
    """None tries each engine's usual path."""
    port: int | None = None
    """None is the endpoint's own port."""
    interval: float = 0.0
    """Seconds between scrapes of a busy endpoint. Zero leaves it to the policy."""
    ranks: bool = True
    """Each data-parallel rank that a page shows becomes an endpoint."""
    insecure_skip_verify: bool = True
    ca_cert: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None
    engine_label: str | None = None
    """None reads llm-d's label, then GIE's."""
    default_engine: str | None = None
    """Tried first on a pod with no label."""
    engines: Mapping[str, EngineSpec] = field(default_factory=dict)
    """Each replaces the built-in engine of its name, or adds one."""
    overrides: Mapping[str, MetricSpec | None] = field(default_factory=dict)
    """Fields of `EngineSpec` that the old metric flags set for every engine."""


@dataclass(frozen=True, slots=True)
class DcgmSettings:
    scrape: ScrapeSettings
    use_node_address: bool
    """The exporter runs on each node, and not in each pod."""


@dataclass(frozen=True, slots=True)
class KvEventSettings:
    discover: bool = True
    """With neither port given, each engine is asked where it publishes."""
    port: int = 0
    """Dialled on each pod, plus the rank."""
    listen_port: int = 0
    """For engines that connect to the picker."""
    topic: str = ""
    """Only messages whose topic begins with this are read."""


@dataclass(frozen=True, slots=True)
class FileDiscovery:
    path: Path
    watch: bool = False


@dataclass(frozen=True, slots=True)
class PluginInfo:
    name: str
    type: str
    parameters: Mapping[str, object]
    """With their defaults, as a config spells them."""
    added: bool
    """The config did not declare it; defaulting did."""


@dataclass(frozen=True, slots=True)
class Resolved:
    """A config, built."""

    policy: Policy
    scrape: ScrapeSettings = field(default_factory=ScrapeSettings)
    models: ScrapeSettings = ScrapeSettings(path="/v1/models", interval=10.0)
    """How to poll each endpoint's list of models."""
    dcgm: DcgmSettings | None = None
    flow: FlowSpec | None = None
    """None while flow control is off."""
    kv_events: KvEventSettings = field(default_factory=KvEventSettings)
    file_discovery: FileDiscovery | None = None
    apis: frozenset[str] | None = None
    """The values of `Request.api` whose bodies are parsed; None parses all."""
    notes: tuple[str, ...] = ()
    """One line for each setting that has no effect here, or a different one. Logged at start-up."""
    dialect: str = ""
    """Whose formulas and defaults apply."""
    plugins: tuple[PluginInfo, ...] = ()
    detector: str = ""
    """The name of the plugin that is `policy.detector`."""
    rules: tuple[Rule, ...] = ()
    objectives: Mapping[str, int] = field(default_factory=dict)
    """The config's `models` and `objectives`."""
