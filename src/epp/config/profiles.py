"""Assembles the scheduler from plugins, with upstream's defaulting."""

from dataclasses import replace
from typing import Any

from epp.config.document import Document, Member, ProfileEntry
from epp.config.plugins import Plugins
from epp.config.report import Location, Report
from epp.core.guard import Named
from epp.core.scheduler import Profile, Scheduler
from epp.plugin import Filter, Picker, ProfileHandler, SaturationDetector, Scorer

DEFAULT_PROFILE = "default"
_MAX_SHORTLISTED_PICKS = 4
"""A shortlist may hold no more endpoints than this."""


def build_scheduler(document: Document, plugins: Plugins, report: Report) -> Scheduler | None:
    """Builds the profiles and their handler. Returns None only if a problem has been reported."""
    profiles: dict[str, Profile] = {}
    for index, entry in enumerate(document.scheduling_profiles or [_default_profile(plugins)]):
        location: Location = ("schedulingProfiles", index) if document.scheduling_profiles else ("plugins",)
        if entry.name in profiles:
            report.problem(location, f"a second profile is named {entry.name!r}; rename it")
        profiles[entry.name] = _profile(entry, location, plugins, report)

    handlers = _declared(plugins, ProfileHandler)
    for name in handlers[1:]:
        message = f"{handlers[0]!r} and {name!r} are both profile handlers; keep one"
        report.problem(plugins.declared[name].location, message)
    if not handlers and len(profiles) > 1:
        if not plugins.failed:
            message = "several profiles need a profile handler; add one, such as disagg-profile-handler"
            report.problem(("schedulingProfiles",), message)
        return None
    name = handlers[0] if handlers else "single-profile-handler"
    handler = _default(name, plugins, ProfileHandler, "a profile handler")
    scorers = [scorer.plugin for profile in profiles.values() for scorer in profile.scorers]
    if isinstance(handler.plugin, Scorer) and not any(scorer is handler.plugin for scorer in scorers):
        report.note(plugins.declared[name].location, f"{name!r} scores nothing: no profile lists it")
    if handler.type == "single-profile-handler" and not plugins.emits_scores:
        profiles = {name: _with_shortlist(profile, plugins) for name, profile in profiles.items()}
    return Scheduler(profiles, handler)


def _with_shortlist(profile: Profile, plugins: Plugins) -> Profile:
    """Where the default policy decides alone, it scores only the endpoints that can win."""
    members: list[Named[Any]] = [*profile.filters, *profile.scorers, profile.picker]
    if [member.type for member in members] != ["cost-scorer", "max-score-picker"] or members[0].weight <= 0:
        return profile
    parameters = next((info.parameters for info in plugins.info if info.name == profile.picker.name), {})
    count = parameters.get("maxNumOfEndpoints")
    few_picks = isinstance(count, int) and count <= _MAX_SHORTLISTED_PICKS
    return replace(profile, shortlist=members[0].plugin.shortlist) if few_picks else profile


def _declared(plugins: Plugins, *roles: type) -> list[str]:
    return [name for name in plugins.declared if isinstance(plugins.get(name), roles)]


def _default(name: str, plugins: Plugins, role: Any, what: str) -> Named[Any]:
    """The plugin of this name, which is declared with default parameters if the config has none."""
    plugins.add(name)
    declaration = plugins.declared[name]
    return Named(name, declaration.type, plugins.find(name, declaration.location, role, what))


def _default_profile(plugins: Plugins) -> ProfileEntry:
    """For a config with no profile: every filter, scorer and picker, except a detector added by default."""
    names = [
        name
        for name in _declared(plugins, Filter, Scorer, Picker)
        if not (plugins.declared[name].added and isinstance(plugins[name], SaturationDetector))
    ]
    return ProfileEntry(name=DEFAULT_PROFILE, plugins=tuple(Member(plugin_ref=name) for name in names))


def _profile(entry: ProfileEntry, location: Location, plugins: Plugins, report: Report) -> Profile:
    members: list[Named[Any]] = []
    for index, member in enumerate(entry.plugins):
        name, here = member.plugin_ref, (*location, "plugins", index)
        if (plugin := plugins.find(name, here)) is None:
            continue
        if member.weight is not None and not isinstance(plugin, Scorer):
            report.note((*here, "weight"), f"has no effect: {name!r} is not a scorer")
        for role in (Filter, Scorer, Picker):
            if isinstance(plugin, role):
                plugins.check(name, plugin, role)
        weight = 1.0 if member.weight is None else member.weight
        members.append(Named(name, plugins.declared[name].type, plugin, weight))
    filters, scorers, pickers = (
        [member for member in members if isinstance(member.plugin, role)] for role in (Filter, Scorer, Picker)
    )
    if len(pickers) > 1:
        names = " and ".join(repr(picker.name) for picker in pickers)
        report.problem(location, f"the profile {entry.name!r} has the pickers {names}; keep one")
    if not pickers:
        name = next(iter(_declared(plugins, Picker)), "max-score-picker")
        pickers = [_default(name, plugins, Picker, "a picker")]
    if not filters and not scorers and pickers[0].type == "max-score-picker":
        message = "has no filter or scorer, so it picks at random; cost-scorer is the built-in policy"
        report.note(location, f"the profile {entry.name!r} {message}")
    return Profile(filters, scorers, pickers[0])
