"""Runs profiles: filters, then weighted scorers, then a picker. Records all of it in a `Decision`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import isnan
from time import perf_counter

from epp.core.decision import Column, Decision, ProfileRun, Scores
from epp.core.errors import Rejected
from epp.core.guard import Guard, Named, check_headers
from epp.core.roles import Filter, Picker, ProfileHandler, Scorer
from epp.core.types import Endpoint, Request, Route

_SMALL_POOL = 32
"""Up to this many endpoints are all scored."""
SHORTLIST = "shortlist"
"""A reason in `Decision.excluded`. It lists all the endpoints that were offered, the scored ones among them."""


@dataclass(frozen=True, slots=True)
class Profile:
    filters: Sequence[Named[Filter]]
    scorers: Sequence[Named[Scorer]]
    picker: Named[Picker]
    shortlist: Callable[[Request, Sequence[Endpoint]], Sequence[Endpoint]] | None = None
    """Gives the endpoints that can win. Set only if no other plugin, and no gateway, would miss the rest."""

    def passing(self, request: Request, endpoints: Sequence[Endpoint], guard: Guard) -> Sequence[Endpoint]:
        """The endpoints that the filters pass, for a request that has its route. So a refusal only means none."""
        with suppress(Rejected):
            for each in self.filters:
                if endpoints:
                    arguments = (each.plugin, request, endpoints)
                    endpoints = guard.call_in_pick("Filter", each, _filter, arguments, Decision())
            return endpoints
        return ()


@dataclass(frozen=True, slots=True)
class Scheduler:
    profiles: Mapping[str, Profile]
    handler: Named[ProfileHandler]

    def schedule(
        self, request: Request, endpoints: Sequence[Endpoint], decision: Decision, guard: Guard
    ) -> Route:
        """Fills in `decision` as it goes, so that a refusal is explained too. The route may be empty."""
        began, run = perf_counter(), partial(self._run, request, endpoints, decision, guard)
        try:
            arguments = (self.handler.plugin, request, run, endpoints)
            return guard.call_in_pick("ProfilePicker", self.handler, _route, arguments, decision)
        finally:
            decision.seconds += perf_counter() - began

    def _run(
        self, request: Request, endpoints: Sequence[Endpoint], decision: Decision, guard: Guard, name: str
    ) -> Sequence[Endpoint]:
        """One profile's picks; none if its filters left no endpoint."""
        profile = self.profiles[name]
        decision.runs.append(record := ProfileRun(name))
        for each in profile.filters:
            kept = guard.call_in_pick("Filter", each, _filter, (each.plugin, request, endpoints), decision)
            if kept is not endpoints:
                remaining = set(kept)
                if dropped := [e for e in endpoints if e not in remaining]:
                    record.dropped.append((each.name, dropped))
            if not kept:
                return ()
            endpoints = kept

        if len(endpoints) > _SMALL_POOL and profile.shortlist:
            offered = endpoints
            endpoints = guard.call(
                "Scorer", profile.scorers[0], profile.shortlist, (request, offered), offered
            )
            if endpoints is not offered:
                decision.excluded.append((SHORTLIST, offered))

        record.scored, record.totals = endpoints, [0.0] * len(endpoints)
        for scorer in profile.scorers:
            # A scorer that fails is left out, since the others can still choose.
            record.totals = guard.call_in_pick(
                "Scorer", scorer, _add_scores, (scorer, request, record), decision, record.totals
            )
        picker = profile.picker
        record.picked = guard.call_in_pick(
            "Picker", picker, _pick, (picker.plugin, request, record), decision
        )
        return record.picked


# Each of these calls a plugin and checks its answer, under the guard.


def _route(
    plugin: ProfileHandler,
    request: Request,
    run: Callable[[str], Sequence[Endpoint]],
    endpoints: Sequence[Endpoint],
) -> Route:
    route = plugin.route(request, run)
    if not isinstance(route.targets, (list, tuple)):
        route.targets = list(route.targets)
    check_route(route, endpoints)
    return route


def _filter(plugin: Filter, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
    kept = plugin.filter(request, endpoints)
    if kept is not endpoints:
        _check_among(kept := list(kept), endpoints)
    return kept


def _add_scores(scorer: Named[Scorer], request: Request, record: ProfileRun) -> list[float]:
    """Records the scorer's scores, and returns the new totals."""
    scores = scorer.plugin.score(request, record.scored)
    if len(scores) != len(record.scored):
        raise ValueError(f"gave {len(scores)} scores for {len(record.scored)} endpoints")
    if isnan(sum(scores)):
        raise ValueError("gave a score that is not a number")
    if min(scores) < 0 or max(scores) > 1:
        clamped = [min(1.0, max(0.0, score)) for score in scores]
        scores = Scores(clamped, scores.terms, scores.facts) if isinstance(scores, Scores) else clamped
    weight = scorer.weight
    if record.columns or weight != 1:
        totals = [total + weight * score for total, score in zip(record.totals, scores, strict=True)]
    else:
        totals = list(map(float, scores))
    record.columns.append(Column(scorer.name, weight, scores))
    return totals


def _pick(plugin: Picker, request: Request, record: ProfileRun) -> list[Endpoint]:
    _check_among(picked := list(plugin.pick(request, record.scored, record.totals)), record.scored)
    return picked


def check_route(route: Route, offered: Sequence[Endpoint]) -> None:
    """Raises for a route that could not be booked or sent to the proxy."""
    _check_among([*route.targets, *route.stages.values()], offered)
    if route.headers != {}:
        check_headers(route.headers)
    if route.port and not 0 < int(route.port) < 65536:
        raise ValueError(f"gave the route the port {route.port}")
    if route.priority is not None and type(route.priority) is not int:
        raise TypeError("gave the route a priority that is not a whole number")
    if route.stages and not all(stage and isinstance(stage, str) for stage in route.stages):
        raise ValueError("gave the route a stage with no name")


def _check_among(chosen: Sequence[Endpoint], offered: Sequence[Endpoint]) -> None:
    if not (chosen[0] in offered if len(chosen) == 1 else set(chosen).issubset(offered)):
        raise ValueError("returned something that is not one of the endpoints it was given")
