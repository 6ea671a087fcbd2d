"""Tells whose config this is: GIE 0.5's, GIE 1.x's or llm-d's. Also the tables of how those differ.

These tables are the only place outside `epp.plugins` that names a plugin's class.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from pydantic.alias_generators import to_camel

from epp.config.document import LLM_D_API, LLM_D_APIS, Document
from epp.config.report import Location, Report
from epp.config.validate import spellings
from epp.plugin import Params
from epp.plugins.deciders import PREFIX_DECIDER as PREFIX_DECIDER
from epp.plugins.flow.utilization import UtilizationParams
from epp.plugins.gie_0_5_filters import LoraAffinityParams, LowQueueParams
from epp.plugins.params import (
    LATENCY_PRODUCER,
    LOAD_PRODUCER,
    MEDIA_PRODUCER,
    PRECISE_PRODUCER,
    PRECISE_SCORER,
)
from epp.plugins.params import PREFIX_PRODUCER as PREFIX_PRODUCER
from epp.plugins.prefix.producers import GieLoadProducer, GiePrefixParams, GiePrefixProducer
from epp.plugins.prefix.scorers import GiePrefixAffinityFilter
from epp.plugins.priority import PRIORITY_PROPAGATOR as PRIORITY_PROPAGATOR
from epp.plugins.split import DISAGG_HANDLER, PD_HANDLER

DETECTOR = "utilization-detector"
PREFIX_SCORER = "prefix-cache-scorer"
ALWAYS_DECIDER = "always-disagg-pd-decider"
SPLIT_HANDLERS = (PD_HANDLER, DISAGG_HANDLER)
PRECISE_TYPES = (PRECISE_PRODUCER, PRECISE_SCORER)
DEFAULT_PRODUCERS = (PREFIX_PRODUCER, LATENCY_PRODUCER, LOAD_PRODUCER, MEDIA_PRODUCER)
"""Declared with default parameters when a plugin asks for one that the config lacks."""


class Dialect(Enum):
    GIE_0_5 = "GIE 0.5"
    GIE = "GIE 1.x"
    LLM_D = "llm-d"


@dataclass(slots=True)
class Declaration:
    """One entry of `plugins`, before it is built."""

    name: str
    type: str
    parameters: dict[str, Any] = field(default_factory=dict)
    location: Location = ()
    parameters_location: Location = ()
    added: bool = False
    """The config did not declare it; defaulting or translation did."""

    def key(self, parameter: str) -> str | None:
        """How the parameter is spelt here, if it is given."""
        return next((key for key in self.parameters if key.lower() == parameter.lower()), None)

    def default(self, parameter: str, value: object) -> None:
        """Sets a parameter, unless the config gives it."""
        if self.key(parameter) is None:
            self.parameters[parameter] = value


GIE_CLASSES: Mapping[str, type] = {
    PREFIX_PRODUCER: GiePrefixProducer,
    LOAD_PRODUCER: GieLoadProducer,
    "prefix-cache-affinity-filter": GiePrefixAffinityFilter,
}
"""GIE's classes for the types that GIE and llm-d both have, with different behaviour."""

MOVED_PARAMETERS: Mapping[str, type] = {PREFIX_SCORER: GiePrefixProducer}
"""The types that in GIE also take the parameters of another class."""

_INDEX_PARAMETERS = {name.lower() for name in spellings(GiePrefixParams)}
_V0_5_TYPES = {
    "kv-cache-scorer",
    "low-queue-filter",
    "least-queue-filter",
    "least-kv-cache-filter",
    "lora-affinity-filter",
    "decision-tree-filter",
}
_LLM_D_TYPES = {
    "decode-filter",
    "prefill-filter",
    "encode-filter",
    "label-selector-filter",
    "by-label-selector",
    "by-label",
    "context-length-aware",
    "header-label-affinity-scorer",
    "utilization-filter",
    "endpoint-attribute-filter",
    "endpoint-attribute-scorer",
    "dcgm-data-source",
    "topology-extractor",
    "vertexai-parser",
    *PRECISE_TYPES,
    "burst-prefix-cache-producer",
    MEDIA_PRODUCER,
    "mm-embeddings-cache-scorer",
    "p2p-source-producer",
    "token-producer",
    "tokenizer",
    "load-aware-scorer",
    "active-request-scorer",
    "no-hit-lru-scorer",
    "anthropic-parser",
    "vllmhttp-parser",
    "sglanghttp-parser",
    "file-discovery",
    "disagg-profile-handler",
    "pd-profile-handler",
    "data-parallel-profile-handler",
    "header-profile-handler",
    "disagg-headers-handler",
    "prefill-header-handler",
    "prefix-based-pd-decider",
    "always-disagg-pd-decider",
    "always-disagg-multimodal-decider",
    "session-affinity-scorer",
    "session-affinity-filter",
    "session-id-producer",
    "agent-identity",
    "models-data-source",
    "models-data-extractor",
    "probabilistic-admitter",
    "priority-holdback-policy",
}
_LLM_D_PARAMETERS = (
    "prefixMatchInfoProducerName",
    "inFlightLoadProducerName",
    "matchLengthWeight",
    "addEstimatedOutputTokens",
    "ttftSource",
    "peakPrefillThroughput",
)
GIE_GATES = {
    "dataLayer": "there is one scraper, and it is always on",
    "enableLegacyMetrics": "there is one scraper, and it reads old and new metric names",
    "prepareDataPlugins": "producers are always on",
}
"""The feature gates that only GIE has, and why each has no effect."""

VARIABLES: Mapping[str, tuple[str, type[Params], str]] = {
    "SD_QUEUE_DEPTH_THRESHOLD": (DETECTOR, UtilizationParams, "queueDepthThreshold"),
    "SD_KV_CACHE_UTIL_THRESHOLD": (DETECTOR, UtilizationParams, "kvCacheUtilThreshold"),
    "SD_METRICS_STALENESS_THRESHOLD": (DETECTOR, UtilizationParams, "metricsStalenessThreshold"),
    "QUEUING_THRESHOLD_LORA": ("low-queue-filter", LowQueueParams, "threshold"),
    "LORA_AFFINITY_THRESHOLD": ("lora-affinity-filter", LoraAffinityParams, "threshold"),
}
"""The environment variables of GIE 0.5 and 1.2, and the plugin type and parameter that each sets."""
IGNORED_VARIABLES = {
    "KV_CACHE_THRESHOLD": "no filter reads it; SD_KV_CACHE_UTIL_THRESHOLD decides what is shed",
    "QUEUE_THRESHOLD_CRITICAL": "no filter reads it; SD_QUEUE_DEPTH_THRESHOLD decides what is shed",
    "ENABLE_EXPERIMENTAL_DATALAYER_V2": GIE_GATES["dataLayer"],
}


_CHANGES_UNDER_LLM_D = (
    "under flow control a request waits at most 60s by default and then gets 429, and a band holds 5000; "
    "prefix blocks are at least 64 tokens, and tokens in flight are counted until the first token"
)
_CHANGES_UNDER_GIE = (
    "under flow control a request has no TTL by default and gets 503 if one expires, and a band has no limit "
    "on requests; prefix blocks may be under 64 tokens, and tokens in flight are counted until the end"
)
_CHANGES_UNDER_GIE_0_5 = "prefix-cache-scorer's autoTune is off by default"

_Sign = tuple[Location, str]
"""Something in a config that only one dialect has: where it is, and its name."""


def dialect_of(document: Document, declared: Mapping[str, Declaration], report: Report) -> Dialect:
    """Whose formulas and defaults apply, with a note if the config's content has decided that.

    Every upstream version reads GIE's apiVersion, so under it the content decides. The oldest dialect that
    the config shows a sign of wins, and with no sign it is GIE 1.x.
    """
    if document.api_version in LLM_D_APIS:
        return Dialect.LLM_D
    plugins = declared.values()
    llm_d = next(_signs_of_llm_d(document, plugins), None)
    if sign := next(_signs_of_gie_0_5(plugins), None):
        dialect, otherwise = Dialect.GIE_0_5, Dialect.LLM_D if llm_d else Dialect.GIE
        changes = f"{_CHANGES_UNDER_GIE_0_5}; {_CHANGES_UNDER_GIE}" if llm_d else _CHANGES_UNDER_GIE_0_5
    elif llm_d is None:
        return Dialect.GIE
    elif sign := next(_signs_of_gie(document, plugins), None):
        dialect, otherwise, changes = Dialect.GIE, Dialect.LLM_D, _CHANGES_UNDER_GIE
    else:
        sign, dialect, otherwise = llm_d, Dialect.LLM_D, Dialect.GIE
        changes = f"{_CHANGES_UNDER_LLM_D}. If that is meant, write apiVersion: {LLM_D_API}"
    location, name = sign
    report.note(
        location, f"{name} makes this a config of {dialect.value}, not of {otherwise.value}: {changes}"
    )
    return dialect


def _signs_in(plugins: Iterable[Declaration], types: set[str], parameters: Iterable[str]) -> Iterator[_Sign]:
    for plugin in plugins:
        if plugin.type in types:
            yield plugin.location, plugin.type
        for key in filter(None, map(plugin.key, parameters)):
            yield (*plugin.parameters_location, key), key


def _signs_of_gie_0_5(plugins: Iterable[Declaration]) -> Iterator[_Sign]:
    return _signs_in(plugins, _V0_5_TYPES, ["hashBlockSize"])


def _signs_of_gie(document: Document, plugins: Iterable[Declaration]) -> Iterator[_Sign]:
    for plugin in plugins:
        for key in index_parameters(plugin):
            yield (*plugin.parameters_location, key), f"{key} on a {PREFIX_SCORER}"
    for index, gate in enumerate(document.feature_gates):
        if gate in GIE_GATES:
            yield ("featureGates", index), f"the gate {gate}"


def _signs_of_llm_d(document: Document, plugins: Iterable[Declaration]) -> Iterator[_Sign]:
    yield from _signs_in(plugins, _LLM_D_TYPES, _LLM_D_PARAMETERS)
    if document.request_handler.parsers:
        yield ("requestHandler", "parsers"), "this field"
    if document.flow_control.saturation_detector:
        yield ("flowControl", "saturationDetector"), "this field"
    for name in sorted(document.data_layer.model_fields_set - {"sources"}):
        yield ("dataLayer", to_camel(name)), "this field"


def index_parameters(plugin: Declaration) -> list[str]:
    """The parameters of a prefix scorer that describe its index, as GIE writes them."""
    if plugin.type != PREFIX_SCORER:
        return []
    return [key for key in plugin.parameters if key.lower() in _INDEX_PARAMETERS]
