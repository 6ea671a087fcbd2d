"""Runs profiles: filters, then weighted scorers, then a picker. Records all of it in a `Decision`.

Each call of a plugin is timed and its answer is checked. Whatever goes wrong is handed to `Guard.failed`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import isnan
from time import perf_counter

from epp.core.decision import Column, Decision, PluginCall, ProfileRun, Scores
from epp.core.errors import Rejected
from epp.core.guard import Guard, Named, check_headers
from epp.core.roles import Admitter, Filter, Picker, ProfileHandler, Scorer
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
                endpoints = endpoints and _filter(each, request, endpoints, Decision(), guard)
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
        handler, calls = self.handler, decision.calls
        earlier_calls, began = len(calls), perf_counter()
        try:
            route = handler.plugin.route(request, partial(self._run, request, endpoints, decision, guard))
            if not isinstance(route.targets, (list, tuple)):
                route.targets = list(route.targets)
            check_route(route, endpoints)
            return route
        except Exception as error:
            raise guard.failed("ProfilePicker", handler, decision) from error
        finally:
            seconds = perf_counter() - began
            decision.seconds += seconds
            # The time of the plugins that the handler ran is not its own.
            for nested in calls[earlier_calls:]:
                seconds -= nested.seconds
            calls.append(PluginCall("ProfilePicker", handler.name, handler.type, seconds))

    def _run(
        self, request: Request, endpoints: Sequence[Endpoint], decision: Decision, guard: Guard, name: str
    ) -> Sequence[Endpoint]:
        """One profile's picks; none if its filters left no endpoint."""
        profile = self.profiles[name]
        decision.runs.append(record := ProfileRun(name))
        for each in profile.filters:
            kept = _filter(each, request, endpoints, decision, guard)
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

        totals: list[float] = []
        for scorer in profile.scorers:
            began = perf_counter()
            try:
                scores = scorer.plugin.score(request, endpoints)
                totals = _add_scores(scorer, scores, len(endpoints), totals, record)
            except Exception:
                # It is left out, since the other scorers can still choose.
                guard.failed("Scorer", scorer, decision)
            finally:
                decision.calls.append(PluginCall("Scorer", scorer.name, scorer.type, perf_counter() - began))
        record.scored, record.totals = endpoints, totals or [0.0] * len(endpoints)

        picker, began = profile.picker, perf_counter()
        try:
            _check_among(picked := list(picker.plugin.pick(request, endpoints, record.totals)), endpoints)
        except Exception as error:
            raise guard.failed("Picker", picker, decision) from error
        finally:
            decision.calls.append(PluginCall("Picker", picker.name, picker.type, perf_counter() - began))
        record.picked = picked
        return picked


def admit(
    admitter: Named[Admitter],
    request: Request,
    endpoints: Sequence[Endpoint],
    decision: Decision,
    guard: Guard,
) -> None:
    began = perf_counter()
    try:
        admitter.plugin.admit(request, endpoints)
    except Exception as error:
        raise guard.failed("Admission", admitter, decision) from error
    finally:
        decision.calls.append(PluginCall("Admission", admitter.name, admitter.type, perf_counter() - began))


def _filter(
    named: Named[Filter], request: Request, endpoints: Sequence[Endpoint], decision: Decision, guard: Guard
) -> Sequence[Endpoint]:
    began = perf_counter()
    try:
        kept = named.plugin.filter(request, endpoints)
        if kept is not endpoints:
            _check_among(kept := list(kept), endpoints)
        return kept
    except Exception as error:
        raise guard.failed("Filter", named, decision) from error
    finally:
        decision.calls.append(PluginCall("Filter", named.name, named.type, perf_counter() - began))


def _add_scores(
    scorer: Named[Scorer], scores: Sequence[float], count: int, totals: list[float], record: ProfileRun
) -> list[float]:
    """Checks and records a scorer's scores, and returns the new totals. They are empty before the first scorer."""
    if len(scores) != count:
        raise ValueError(f"gave {len(scores)} scores for {count} endpoints")
    if isnan(sum(scores)):
        raise ValueError("gave a score that is not a number")
    if min(scores) < 0 or max(scores) > 1:
        clamped = [min(1.0, max(0.0, score)) for score in scores]
        scores = Scores(clamped, scores.terms, scores.facts) if isinstance(scores, Scores) else clamped
    weight = scorer.weight
    if totals or weight != 1:
        totals = [
            total + weight * score for total, score in zip(totals or [0.0] * count, scores, strict=True)
        ]
    else:
        totals = list(map(float, scores))
    record.columns.append(Column(scorer.name, weight, scores))
    return totals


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
