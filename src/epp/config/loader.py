"""From a config's text to a policy and settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from types import MappingProxyType
from typing import Any

from epp.config import data_layer, dialects, gaps, translate
from epp.config.document import GIE_API, LLM_D_API, LLM_D_APIS, Document
from epp.config.flow import build_flow, eviction_spec
from epp.config.model_rules import read_rules
from epp.config.pacing import Pacing
from epp.config.plugins import Plugins
from epp.config.profiles import DEFAULT_PROFILE, build_scheduler
from epp.config.report import Location, Report
from epp.config.resolved import Resolved, ScrapeSettings
from epp.config.role_check import ROLES
from epp.config.settings_entries import SettingsEntry
from epp.config.source import parse
from epp.config.validate import validate
from epp.core.errors import SetupError
from epp.core.guard import Named
from epp.core.policy import Policy
from epp.core.scheduler import Scheduler
from epp.plugin import (
    Admitter,
    Context,
    Decider,
    Fairness,
    Filter,
    Observer,
    Ordering,
    Picker,
    Predictor,
    ProfileHandler,
    SaturationDetector,
    Scorer,
    SessionSource,
    UsageLimit,
)

_DEFAULT_SCRAPE = ScrapeSettings()

_UNUSED_REASONS: Mapping[type, str] = {
    SaturationDetector: "neither saturationDetector nor a profile names it",
    **dict.fromkeys([Filter, Scorer, Picker], "no profile lists it"),
    **dict.fromkeys(
        [Fairness, Ordering, UsageLimit], "the flowControl gate is off, or its section does not name this"
    ),
    Decider: "no profile handler names it as a decider",
    SessionSource: "no session-affinity plugin names it as an attribute in sessionIdConfig.sources",
}
"""The roles that work only where the config refers to the plugin, and the note for when it does not."""
_ACTIVE_ONCE_DECLARED = tuple(role for role in ROLES if role not in _UNUSED_REASONS)
_ACTIVE_ONCE_SHARED = tuple(role for role in _ACTIVE_ONCE_DECLARED if role not in (Admitter, ProfileHandler))
"""The roles that an object in `context.shared` can play."""


def build(
    text: str | None,
    source: str,
    context: Context,
    *,
    scrape: ScrapeSettings = _DEFAULT_SCRAPE,
    environ: Mapping[str, str] = MappingProxyType({}),
) -> Resolved:
    """Builds a config, or the built-in one for None. One `SetupError` lists all that is wrong with it.

    `source` names the text in messages, and `scrape` is what the flags said. A context may be built on
    again: the new plugins find the state in `context.shared`, and a failure leaves the old ones in place.
    """
    with context._state.rebuilding():
        return _build(text, source, context, scrape, environ)


def _build(
    text: str | None, source: str, context: Context, scrape: ScrapeSettings, environ: Mapping[str, str]
) -> Resolved:
    report = Report(source)
    document = _built_in_document(report) if text is None else _document(text, report)
    if (document.models or document.objectives) and not (document.plugins or document.scheduling_profiles):
        # Someone who only adds an alias must not lose the policy that they had with no config.
        built_in = _built_in_document(Report(source))
        policy_fields = {"plugins": built_in.plugins, "scheduling_profiles": built_in.scheduling_profiles}
        document = document.model_copy(update=policy_fields)
    declared = translate.declarations(document, report)
    dialect = dialects.dialect_of(document, declared, report)
    gates = translate.check_gates(document, dialect, environ, report)
    _check_fields(document, gates, report)
    translate.thresholds_to_deciders(declared, report)
    translate.declare_propagator(document, declared)
    translate.split_prefix_scorers(dialect, declared, report)
    detector_name, detector_location = translate.choose_detector(document, declared, report)
    translate.apply_environment(environ, declared, report)

    names = tuple(dict.fromkeys(p.name for p in document.scheduling_profiles)) or (DEFAULT_PROFILE,)
    trial = replace(context, profiles=names, flow_control="flowControl" in gates)
    plugins = trial.plugins = Plugins(declared, dialect, document.api_version in LLM_D_APIS, report, trial)
    for name in list(declared):
        plugins.build(name)
    scheduler = build_scheduler(document, plugins, report)
    detector = plugins.named(detector_name, detector_location, SaturationDetector, "a saturation detector")
    flow = None
    if "flowControl" in gates:
        flow = build_flow(document.flow_control, dialect, plugins, report)
    apis = data_layer.parsed_apis(document, plugins, report)
    scrape = data_layer.scrape_settings(document, plugins, report, scrape)
    models = data_layer.model_list_settings(document, plugins, report, scrape)
    dcgm = data_layer.dcgm_settings(document, plugins, report)
    kv_events = data_layer.kv_event_settings(plugins, report)
    discovery = data_layer.file_discovery(document, plugins, report)
    rules, objectives = read_rules(document, "flowControl" in gates, report)
    shared = [
        Named(owner, declared[owner].type, value)
        for key, value in context._state.objects.items()
        if (owner := context._state.owners.get(key)) is not None
    ]
    _check_declared(plugins, shared, report)
    report.stop_if_wrong()
    assert scheduler is not None
    _note_fallback_lists(scheduler, plugins, report)

    context.profiles, context.plugins = names, plugins
    order = list(declared)
    named = {name: Named(name, declared[name].type, plugin) for name, plugin in plugins.items()}
    # In the order in which they were built, so that a plugin hears of an event after those it depends on.
    everything = {id(each.plugin): each for each in (*shared, *named.values())}.values()
    observers: list[Named[Any]] = [each for each in everything if isinstance(each.plugin, Observer)]
    admitters: list[Named[Any]] = [named[name] for name in order if isinstance(plugins[name], Admitter)]
    if flow and document.flow_control.enable_eviction:
        interval_s = scrape.interval or Pacing().busy_interval
        flow = replace(flow, eviction=eviction_spec(detector.type, interval_s, context.staleness))
    policy = Policy(scheduler, detector, observers, admitters, list(named.values()), shared)
    return Resolved(
        policy,
        scrape=replace(scrape, interval=scrape.interval or _scrape_interval(policy, queues=bool(flow))),
        flow=flow,
        models=models,
        dcgm=dcgm,
        kv_events=kv_events,
        file_discovery=discovery,
        apis=apis,
        notes=report.notes,
        dialect=dialect.value,
        plugins=tuple(sorted(plugins.info, key=lambda info: order.index(info.name))),
        detector=detector_name,
        rules=rules,
        objectives=objectives,
    )


def _scrape_interval(policy: Policy, *, queues: bool) -> float:
    """A predictor goes by its own bookings, so where only predictors decide, a fifth of the scrapes will do."""
    by_bookings = all(
        profile.scorers
        and not profile.filters
        and all(isinstance(s.plugin, Predictor) for s in profile.scorers)
        for profile in policy.scheduler.profiles.values()
    )
    admits_by_load = len(policy.admitters) > len(policy.arrival_admitters)
    return 0.25 if by_bookings and not queues and not admits_by_load else Pacing().busy_interval


def _built_in_document(report: Report) -> Document:
    return _document(files("epp.config").joinpath("default.yaml").read_text(encoding="utf-8"), report)


def _document(text: str, report: Report) -> Document:
    """Parses and validates the text. Raises if it is too far from a config to check any further."""
    data = parse(text, report)
    if not isinstance(data, dict):
        raise SetupError(f"{report.name}: not a config; it should begin with 'apiVersion: {LLM_D_API}'")
    if data.get("kind") == "ConfigMap":
        raise SetupError(f"{report.name}: this is a ConfigMap; give the config that is under its data")

    if (version := data.get("apiVersion")) and version not in (*LLM_D_APIS, GIE_API):
        # Carry on under a valid version, so that one run reports the other problems too.
        known = ", ".join(map(repr, LLM_D_APIS))
        report.problem(("apiVersion",), f"should be {known} or {GIE_API!r}, not {version!r}")
        data["apiVersion"] = GIE_API

    def unknown(location: Location, fix: str) -> None:
        report.problem(location, f"unknown field; {fix}")

    document = validate(Document, data, (), report, unknown)
    if document is None:
        report.stop_if_wrong()
    assert document is not None
    return document


def _check_fields(document: Document, gates: set[str], report: Report) -> None:
    """Reports the fields that are not supported, or that have no effect."""
    given = document.model_dump(by_alias=True, exclude_defaults=True)
    for path, nearest in gaps.FIELDS.items():
        if _pop(given, path):
            report.problem(path, f"is not supported; {nearest}")
    for path, reason in gaps.IGNORED_FIELDS.items():
        if _pop(given, path):
            report.note(path, f"has no effect: {reason}")
    if "flowControl" not in gates:
        for key in sorted(given.get("flowControl", {}).keys() - {"saturationDetector"}):
            report.note(("flowControl", key), "has no effect without the flowControl feature gate")


def _pop(data: dict[str, Any], path: Sequence[str]) -> object:
    """Removes and returns the value at a path of keys. None if there is none."""
    for key in path[:-1]:
        data = data.get(key, {})
    return data.pop(path[-1], None)


def _note_fallback_lists(scheduler: Scheduler, plugins: Plugins, report: Report) -> None:
    """Notes each picker that names several destinations. The picks of an earlier stage are no fallback list."""
    pickers = {p.picker.name for name, p in scheduler.profiles.items() if name not in ("prefill", "encode")}
    for info in plugins.info:
        count = info.parameters.get("maxNumOfEndpoints")
        if info.name in pickers and isinstance(count, int) and count > 1:
            report.note(
                (*plugins.declared[info.name].parameters_location, "maxNumOfEndpoints"),
                "a fallback list needs Istio, or an Envoy config of this project's. Envoy AI Gateway, kgateway "
                "and llm-d's proxy cannot follow it, and may answer 503; see docs/gateways.md",
            )


def _check_declared(plugins: Plugins, shared: Sequence[Named[object]], report: Report) -> None:
    """Checks the roles that work with no reference to the plugin, and notes each entry that has no effect."""
    to_check = [(name, plugin, _ACTIVE_ONCE_DECLARED) for name, plugin in plugins.items()]
    to_check += [(each.name, each.plugin, _ACTIVE_ONCE_SHARED) for each in shared]
    for name, plugin, roles in to_check:
        for role in roles:
            if isinstance(plugin, role):
                plugins.check(name, plugin, role)
    for name, plugin in plugins.items():
        if name in plugins.referenced:
            continue
        location = plugins.declared[name].location
        if not isinstance(plugin, (SettingsEntry, *ROLES)):
            report.problem(location, f"{name!r} is no plugin; give it a filter, score, pick or route method")
        elif reason := _unused_reason(plugin):
            report.note(location, f"{name!r} has no effect: {reason}")


def _unused_reason(plugin: object) -> str:
    """Why a plugin that nothing refers to has no effect. Empty if it has one all the same."""
    if isinstance(plugin, SettingsEntry):
        return plugin.unused_reason
    roles = [role for role in _UNUSED_REASONS if isinstance(plugin, role)]
    if isinstance(plugin, _ACTIVE_ONCE_DECLARED):
        # Such as agent-identity, an observer that other plugins may also use as a source of session ids.
        roles = [role for role in roles if role not in (Decider, SessionSource)]
    return _UNUSED_REASONS[roles[0]] if roles else ""
