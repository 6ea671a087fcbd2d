"""Rewrites the older spellings of a config as plain plugin declarations, so that the loader knows only one."""

import math
from collections.abc import Mapping

from pydantic import ValidationError

from epp.config.dialects import (
    ALWAYS_DECIDER,
    DETECTOR,
    GIE_GATES,
    IGNORED_VARIABLES,
    PREFIX_DECIDER,
    PREFIX_PRODUCER,
    PREFIX_SCORER,
    PRIORITY_PROPAGATOR,
    SPLIT_HANDLERS,
    VARIABLES,
    Declaration,
    Dialect,
    index_parameters,
)
from epp.config.document import Document
from epp.config.report import Location, Report, suggest
from epp.plugin import BYTES_PER_TOKEN

_STANDBY_GATE = "haPopulateNonLeaderDatastore"
_BOOLEANS = {word: word[0] in "1t" for word in ("1", "t", "true", "0", "f", "false")}


def declarations(document: Document, report: Report) -> dict[str, Declaration]:
    """The config's plugins, by name."""
    found: dict[str, Declaration] = {}
    for index, entry in enumerate(document.plugins):
        name, location = entry.name or entry.type, ("plugins", index)
        if name in found:
            report.problem(location, f"a second plugin is named {name!r}; give it a name of its own")
        else:
            found[name] = Declaration(
                name, entry.type, dict(entry.parameters), location, (*location, "parameters")
            )
    return found


def split_prefix_scorers(dialect: Dialect, declared: dict[str, Declaration], report: Report) -> None:
    """Moves index parameters, which GIE writes on a prefix scorer, to a producer of that scorer's own.

    The first such producer takes the default name, so that other plugins share its index.
    """
    for scorer in [d for d in declared.values() if d.type == PREFIX_SCORER]:
        moved = {key: scorer.parameters.pop(key) for key in index_parameters(scorer)}
        if dialect is Dialect.LLM_D:
            for key in moved:
                report.problem((*scorer.parameters_location, key), f"llm-d sets this on an {PREFIX_PRODUCER}")
        elif moved or (PREFIX_PRODUCER not in declared and not scorer.key("prefixMatchInfoProducerName")):
            name = f"{scorer.name}/{PREFIX_PRODUCER}" if PREFIX_PRODUCER in declared else PREFIX_PRODUCER
            producer = Declaration(
                name, PREFIX_PRODUCER, moved, scorer.location, scorer.parameters_location, True
            )
            declared[name] = producer
            if dialect is Dialect.GIE_0_5:
                producer.default("autoTune", False)
            if name != PREFIX_PRODUCER:
                scorer.default("prefixMatchInfoProducerName", name)


def thresholds_to_deciders(declared: dict[str, Declaration], report: Report) -> None:
    """Gives a decider to each split handler that has the old `threshold`, as KServe's configs do.

    It is the uncached bytes of prompt from which a request is split, so at 0 every request is.
    """
    for handler in [d for d in declared.values() if d.type in SPLIT_HANDLERS]:
        if (key := handler.key("threshold")) is None:
            continue
        size, location = handler.parameters.pop(key), (*handler.parameters_location, key)
        if any(map(handler.key, ("deciders", "deciderPluginName", "prefillDeciderPluginName"))):
            report.note(location, "has no effect, because a decider is named")
            continue
        if isinstance(size, str) and size.isdecimal():
            size = int(size)
        if type(size) not in (int, float) or not 0 <= size < math.inf:
            report.problem(location, f"should be a number of bytes, 0 or more, not {size!r:.80}")
            size = 0
        kind, tokens = PREFIX_DECIDER if size else ALWAYS_DECIDER, math.ceil(size / BYTES_PER_TOKEN)
        name = f"{handler.name}/{kind}"
        parameters = {"nonCachedTokens": tokens} if size else {}
        declared[name] = Declaration(name, kind, parameters, location, location, True)
        # A handler takes either the nested or the flat form of its parameters.
        nested = {"deciders": {"prefill": name}}
        handler.parameters |= nested if handler.key("profiles") else {"deciderPluginName": name}


def declare_propagator(document: Document, declared: dict[str, Declaration]) -> None:
    """`requestHandler.propagatePriority` is another way to declare the plugin that does it."""
    if document.request_handler.propagate_priority:
        name, location = PRIORITY_PROPAGATOR, ("requestHandler", "propagatePriority")
        declared.setdefault(name, Declaration(name, name, {}, location, location, True))


def choose_detector(
    document: Document, declared: dict[str, Declaration], report: Report
) -> tuple[str, Location]:
    """The name of the saturation detector, declared here if need be, and where the config names it."""
    old, new = document.saturation_detector, document.flow_control.saturation_detector
    inline = old.model_dump(by_alias=True, exclude_none=True, exclude={"plugin_ref"})
    location: Location = ("saturationDetector",)
    name = DETECTOR if old.plugin_ref is None else old.plugin_ref
    if new is not None:
        if old.plugin_ref not in (None, new.plugin_ref):
            report.note(location, "has no effect, because flowControl.saturationDetector is set")
        name, location = new.plugin_ref, ("flowControl", "saturationDetector")
    if name == DETECTOR and name not in declared:
        # GIE 1.2 reads a zero as a threshold that was left out.
        given = {key: value for key, value in inline.items() if value}
        declared[name] = Declaration(name, DETECTOR, given, location, ("saturationDetector",), True)
    elif inline:
        report.problem(("saturationDetector",), f"move these thresholds to the parameters of {name!r}")
    return name, location


def apply_environment(
    environ: Mapping[str, str], declared: Mapping[str, Declaration], report: Report
) -> None:
    """Fills in parameters that the config leaves out from the environment variables of GIE 0.5 and 1.2."""
    for variable, (type_name, model, parameter) in VARIABLES.items():
        if not (value := environ.get(variable, "").strip()):
            continue
        affected = [d for d in declared.values() if d.type == type_name and d.key(parameter) is None]
        try:
            model.model_validate({parameter: value})
        except ValidationError:
            report.note((variable,), f"has no effect: {value!r} is not a valid {parameter}")
            continue
        if not affected:
            report.note((variable,), f"has no effect: no {type_name} leaves {parameter} to its default")
        for plugin in affected:
            plugin.default(parameter, value)
    for variable, reason in IGNORED_VARIABLES.items():
        if environ.get(variable):
            report.note((variable,), f"has no effect: {reason}")


def check_gates(document: Document, dialect: Dialect, environ: Mapping[str, str], report: Report) -> set[str]:
    """Returns the feature gates that are on, and reports those that are unknown or have no effect."""
    on: dict[str, Location] = {}
    if _BOOLEANS.get(environ.get(variable := "ENABLE_EXPERIMENTAL_FLOW_CONTROL_LAYER", "").lower()):
        on["flowControl"] = (variable,)
    known = ["flowControl", _STANDBY_GATE, *(() if dialect is Dialect.LLM_D else GIE_GATES)]
    for index, gate in enumerate(document.feature_gates):
        location = ("featureGates", index)
        name, equals, word = (part.strip() for part in gate.partition("="))
        value = _BOOLEANS.get(word.lower()) if equals else True
        if name not in known:
            report.problem(location, f"{dialect.value} has no feature gate {name!r}; {suggest(name, known)}")
        elif value is None:
            report.problem(location, f"write {name}, {name}=true or {name}=false")
        elif name in GIE_GATES:
            report.note(location, f"{name} has no effect: {GIE_GATES[name]}")
        elif value:
            on[name] = location
        else:
            on.pop(name, None)
            if name == _STANDBY_GATE:
                report.note(location, f"{gate} has no effect: a standby always follows the pool")
    return set(on)
