"""Tells whose config this is, and rewrites the older spellings as plain plugin declarations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from pydantic import ValidationError

from epp.config.document import LLM_D_API, Document
from epp.config.source import Place, Source, suggest
from epp.config.validate import spellings
from epp.plugin import Params
from epp.plugins.flow.detectors import UtilizationParams
from epp.plugins.legacy import LoraAffinityParams, LowQueueParams
from epp.plugins.params import LOAD_PRODUCER, PREFIX_PRODUCER
from epp.plugins.prefix.producers import GieLoadProducer, GiePrefixParams, GiePrefixProducer
from epp.plugins.prefix.scorers import GiePrefixAffinityFilter

DETECTOR = "utilization-detector"


class Dialect(Enum):
    GIE_0_5 = "GIE 0.5"
    GIE = "GIE 1.x"
    LLM_D = "llm-d"


@dataclass(slots=True)
class Declaration:
    name: str
    type: str
    parameters: dict[str, Any] = field(default_factory=dict)
    place: Place = ()
    parameters_place: Place = ()
    added: bool = False

    def key(self, parameter: str) -> str | None:
        """How the parameter is spelt here, if it is given."""
        return next((key for key in self.parameters if key.lower() == parameter.lower()), None)

    def default(self, parameter: str, value: object) -> None:
        if self.key(parameter) is None:
            self.parameters[parameter] = value


GIE_CLASSES: Mapping[str, type] = {
    PREFIX_PRODUCER: GiePrefixProducer,
    LOAD_PRODUCER: GieLoadProducer,
    "prefix-cache-affinity-filter": GiePrefixAffinityFilter,
}
"""The types that GIE and llm-d both have, with different behaviour."""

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
_GIE_GATES = {
    "dataLayer": "there is one scraper, and it is always on",
    "enableLegacyMetrics": "there is one scraper, and it reads old and new metric names",
    "prepareDataPlugins": "producers are always on",
}
_STANDBY_GATE = "haPopulateNonLeaderDatastore"
_BOOLEANS = {word: word[0] in "1t" for word in ("1", "t", "true", "0", "f", "false")}

_VARIABLES: Mapping[str, tuple[str, type[Params], str]] = {
    "SD_QUEUE_DEPTH_THRESHOLD": (DETECTOR, UtilizationParams, "queueDepthThreshold"),
    "SD_KV_CACHE_UTIL_THRESHOLD": (DETECTOR, UtilizationParams, "kvCacheUtilThreshold"),
    "SD_METRICS_STALENESS_THRESHOLD": (DETECTOR, UtilizationParams, "metricsStalenessThreshold"),
    "QUEUING_THRESHOLD_LORA": ("low-queue-filter", LowQueueParams, "threshold"),
    "LORA_AFFINITY_THRESHOLD": ("lora-affinity-filter", LoraAffinityParams, "threshold"),
}
_IDLE_VARIABLES = {
    "KV_CACHE_THRESHOLD": "no filter reads it; SD_KV_CACHE_UTIL_THRESHOLD decides what is shed",
    "QUEUE_THRESHOLD_CRITICAL": "no filter reads it; SD_QUEUE_DEPTH_THRESHOLD decides what is shed",
    "ENABLE_EXPERIMENTAL_DATALAYER_V2": _GIE_GATES["dataLayer"],
}


def declarations(document: Document, source: Source) -> dict[str, Declaration]:
    found: dict[str, Declaration] = {}
    for index, entry in enumerate(document.plugins):
        name, place = entry.name or entry.type, ("plugins", index)
        if name in found:
            source.problem(place, f"a second plugin is named {name!r}; give it a name of its own")
        else:
            found[name] = Declaration(name, entry.type, dict(entry.parameters), place, (*place, "parameters"))
    return found


def dialect_of(document: Document, declared: Mapping[str, Declaration]) -> Dialect:
    """Every version reads GIE's apiVersion, so under it the content decides. The oldest sign wins."""
    if document.api_version == LLM_D_API:
        return Dialect.LLM_D
    plugins = declared.values()
    if any(d.type in _V0_5_TYPES or d.key("hashBlockSize") for d in plugins):
        return Dialect.GIE_0_5
    if any(map(_index_parameters, plugins)) or _GIE_GATES.keys() & document.feature_gates:
        return Dialect.GIE
    if (
        document.request_handler.parsers
        or document.flow_control.saturation_detector
        or document.data_layer.model_fields_set - {"sources"}
        or any(d.type in _LLM_D_TYPES or any(map(d.key, _LLM_D_PARAMETERS)) for d in plugins)
    ):
        return Dialect.LLM_D
    return Dialect.GIE


def _index_parameters(plugin: Declaration) -> list[str]:
    if plugin.type != "prefix-cache-scorer":
        return []
    return [key for key in plugin.parameters if key.lower() in _INDEX_PARAMETERS]


def split_prefix_scorers(dialect: Dialect, declared: dict[str, Declaration], source: Source) -> None:
    """GIE describes the index on the scorer. Each such scorer gets a producer, and the first the default."""
    for scorer in [d for d in declared.values() if d.type == "prefix-cache-scorer"]:
        moved = {key: scorer.parameters.pop(key) for key in _index_parameters(scorer)}
        if dialect is Dialect.LLM_D:
            for key in moved:
                source.problem((*scorer.parameters_place, key), f"llm-d sets this on an {PREFIX_PRODUCER}")
        elif moved or (PREFIX_PRODUCER not in declared and not scorer.key("prefixMatchInfoProducerName")):
            name = f"{scorer.name}/{PREFIX_PRODUCER}" if PREFIX_PRODUCER in declared else PREFIX_PRODUCER
            producer = Declaration(name, PREFIX_PRODUCER, moved, scorer.place, scorer.parameters_place, True)
            declared[name] = producer
            if dialect is Dialect.GIE_0_5:
                producer.default("autoTune", False)
            if name != PREFIX_PRODUCER:
                scorer.default("prefixMatchInfoProducerName", name)


def choose_detector(
    document: Document, declared: dict[str, Declaration], source: Source
) -> tuple[str, Place]:
    """The name of the saturation detector, declared here if need be, and the place that names it."""
    old, new = document.saturation_detector, document.flow_control.saturation_detector
    inline = old.model_dump(by_alias=True, exclude_none=True, exclude={"plugin_ref"})
    place: Place = ("saturationDetector",)
    name = DETECTOR if old.plugin_ref is None else old.plugin_ref
    if new is not None:
        if old.plugin_ref not in (None, new.plugin_ref):
            source.note(place, "has no effect, because flowControl.saturationDetector is set")
        name, place = new.plugin_ref, ("flowControl", "saturationDetector")
    if name == DETECTOR and name not in declared:
        # GIE 1.2 reads a zero as a threshold that was left out.
        given = {key: value for key, value in inline.items() if value}
        declared[name] = Declaration(name, DETECTOR, given, place, ("saturationDetector",), True)
    elif inline:
        source.problem(("saturationDetector",), f"move these thresholds to the parameters of {name!r}")
    return name, place


def apply_environment(
    environ: Mapping[str, str], declared: Mapping[str, Declaration], source: Source
) -> None:
    """The variables of GIE 0.5 and 1.2 stand in for parameters that the config leaves out."""
    for variable, (type_name, model, parameter) in _VARIABLES.items():
        if not (value := environ.get(variable, "").strip()):
            continue
        takers = [d for d in declared.values() if d.type == type_name and d.key(parameter) is None]
        try:
            model.model_validate({parameter: value})
        except ValidationError:
            source.note((variable,), f"has no effect: {value!r} is not a valid {parameter}")
            continue
        if not takers:
            source.note((variable,), f"has no effect: no {type_name} leaves {parameter} to its default")
        for plugin in takers:
            plugin.default(parameter, value)
    for variable, reason in _IDLE_VARIABLES.items():
        if environ.get(variable):
            source.note((variable,), f"has no effect: {reason}")


def check_gates(document: Document, dialect: Dialect, environ: Mapping[str, str], source: Source) -> set[str]:
    """The gates that are on."""
    on: dict[str, Place] = {}
    if _BOOLEANS.get(environ.get(variable := "ENABLE_EXPERIMENTAL_FLOW_CONTROL_LAYER", "").lower()):
        on["flowControl"] = (variable,)
    known = ["flowControl", _STANDBY_GATE, *(() if dialect is Dialect.LLM_D else _GIE_GATES)]
    for index, gate in enumerate(document.feature_gates):
        place = ("featureGates", index)
        name, equals, word = (part.strip() for part in gate.partition("="))
        value = _BOOLEANS.get(word.lower()) if equals else True
        if name not in known:
            source.problem(place, f"{dialect.value} has no feature gate {name!r}; {suggest(name, known)}")
        elif value is None:
            source.problem(place, f"write {name}, {name}=true or {name}=false")
        elif name in _GIE_GATES:
            source.note(place, f"{name} has no effect: {_GIE_GATES[name]}")
        elif value:
            on[name] = place
        else:
            on.pop(name, None)
            if name == _STANDBY_GATE:
                source.note(place, f"{gate} has no effect: a standby always follows the pool")
    return set(on)
