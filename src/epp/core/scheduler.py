"""Runs profiles: filters, then weighted scorers, then a picker. Records all of it in a `Decision`."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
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

    def run(
        self, name: str, request: Request, endpoints: Sequence[Endpoint], decision: Decision, guard: Guard
    ) -> Sequence[Endpoint]:
        """The profile's picks; none if its filters left no endpoint."""
        decision.runs.append(record := ProfileRun(name))
        for each in self.filters:
            kept = guard.call("Filter", each, _filter, (each.plugin, request, endpoints), decision=decision)
            if kept is not endpoints:
                remaining = set(kept)
                if dropped := [e for e in endpoints if e not in remaining]:
                    record.dropped.append((each.name, dropped))
            if not kept:
                return ()
            endpoints = kept

        if self.shortlist and len(endpoints) > _SMALL_POOL:
            offered = endpoints
            endpoints = guard.call("Scorer", self.scorers[0], self.shortlist, (request, offered), offered)
            if endpoints is not offered:
                decision.excluded.append((SHORTLIST, offered))

        totals = [0.0] * len(endpoints)
        for scorer in self.scorers:
            # A scorer that fails is left out, since the others can still choose.
            arguments = (scorer, request, endpoints, totals, record)
            totals = guard.call("Scorer", scorer, _add_scores, arguments, totals, decision)
        record.scored, record.totals = endpoints, totals

        picker = self.picker
        record.picked = guard.call(
            "Picker", picker, _pick, (picker.plugin, request, endpoints, totals), decision=decision
        )
        return record.picked

    def passing(self, request: Request, endpoints: Sequence[Endpoint], guard: Guard) -> Sequence[Endpoint]:
        """The endpoints that the filters pass, for a request that has its route. So a refusal only means none."""
        with suppress(Rejected):
            for each in self.filters:
                if endpoints:
                    arguments = (each.plugin, request, endpoints)
                    endpoints = guard.call("Filter", each, _filter, arguments, decision=Decision())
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

        def run(name: str) -> Sequence[Endpoint]:
            return self.profiles[name].run(name, request, endpoints, decision, guard)

        began, arguments = perf_counter(), (self.handler.plugin, request, run, endpoints)
        try:
            return guard.call("ProfilePicker", self.handler, _route, arguments, decision=decision)
        finally:
            decision.seconds += perf_counter() - began


# Each of these calls a plugin and checks its answer, under the guard.


def _filter(plugin: Filter, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
    kept = plugin.filter(request, endpoints)
    if kept is not endpoints:
        _check_among(kept := list(kept), endpoints)
    return kept


def _add_scores(
    scorer: Named[Scorer],
    request: Request,
    endpoints: Sequence[Endpoint],
    totals: list[float],
    record: ProfileRun,
) -> list[float]:
    scores, weight = _clamped(scorer.plugin.score(request, endpoints), len(endpoints)), scorer.weight
    if record.columns or weight != 1:
        totals = [total + weight * score for total, score in zip(totals, scores, strict=True)]
    else:
        totals = list(map(float, scores))
    record.columns.append(Column(scorer.name, weight, scores))
    return totals


def _pick(
    plugin: Picker, request: Request, endpoints: Sequence[Endpoint], totals: Sequence[float]
) -> list[Endpoint]:
    _check_among(picked := list(plugin.pick(request, endpoints, totals)), endpoints)
    return picked


def _route(
    plugin: ProfileHandler,
    request: Request,
    run: Callable[[str], Sequence[Endpoint]],
    endpoints: Sequence[Endpoint],
) -> Route:
    route = plugin.route(request, run)
    if not isinstance(route.targets, list | tuple):
        route.targets = list(route.targets)
    check_route(route, endpoints)
    return route


def check_route(route: Route, offered: Sequence[Endpoint]) -> None:
    """Raises for a route that could not be booked or sent to the proxy."""
    _check_among([*route.targets, *route.stages.values()], offered)
    check_headers(route.headers)
    if route.port and not 0 < int(route.port) < 65536:
        raise ValueError(f"gave the route the port {route.port}")
    if route.priority is not None and type(route.priority) is not int:
        raise TypeError("gave the route a priority that is not a whole number")
    if route.stages and not all(stage and isinstance(stage, str) for stage in route.stages):
        raise ValueError("gave the route a stage with no name")


def _clamped(scores: Sequence[float], count: int) -> Sequence[float]:
    if len(scores) != count:
        raise ValueError(f"gave {len(scores)} scores for {count} endpoints")
    if math.isnan(sum(scores)):
        raise ValueError("gave a score that is not a number")
    if min(scores) >= 0 and max(scores) <= 1:
        return scores
    clamped = [min(1.0, max(0.0, score)) for score in scores]
    return Scores(clamped, scores.terms, scores.facts) if isinstance(scores, Scores) else clamped


def _check_among(chosen: Sequence[Endpoint], offered: Sequence[Endpoint]) -> None:
    if not (chosen[0] in offered if len(chosen) == 1 else set(chosen).issubset(offered)):
        raise ValueError("returned something that is not one of the endpoints it was given")
