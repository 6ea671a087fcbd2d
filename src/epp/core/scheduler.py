"""Runs profiles: filters, then weighted scorers, then a picker. Records all of it in a `Decision`."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Generic, TypeVar

from epp.core.errors import Code, Rejected
from epp.core.types import Column, Decision, Endpoint, PluginCall, ProfileRun, Request, Route, Scores
from epp.plugin import Filter, Picker, ProfileHandler, Scorer

log = logging.getLogger(__name__)

P = TypeVar("P", covariant=True)


@dataclass(frozen=True, slots=True)
class Named(Generic[P]):
    name: str
    type: str
    plugin: P
    weight: float = 1.0
    """Used for scorers only."""


@dataclass(frozen=True, slots=True)
class Profile:
    filters: Sequence[Named[Filter]]
    scorers: Sequence[Named[Scorer]]
    picker: Named[Picker]


@dataclass(frozen=True, slots=True)
class Scheduler:
    profiles: Mapping[str, Profile]
    handler: Named[ProfileHandler]

    def schedule(self, request: Request, endpoints: Sequence[Endpoint], decision: Decision) -> Route:
        """Fills in `decision` as it goes, so that a rejection is explained too. The route may be empty."""

        def run(name: str) -> Sequence[Endpoint]:
            decision.runs.append(record := ProfileRun(name))
            _run_profile(self.profiles[name], request, endpoints, decision, record)
            return record.picked

        began = perf_counter()
        try:
            with Call("ProfilePicker", self.handler, request, decision) as call:
                route = self.handler.plugin.route(request, run)
                _check_among([*route.targets, *route.stages.values()], endpoints)
                call.began += sum(inner.seconds for inner in decision.calls)
        finally:
            decision.seconds = perf_counter() - began
        return route


def _run_profile(
    profile: Profile, request: Request, endpoints: Sequence[Endpoint], decision: Decision, record: ProfileRun
) -> None:
    for filter_ in profile.filters:
        with Call("Filter", filter_, request, decision):
            kept = filter_.plugin.filter(request, endpoints)
            if kept is not endpoints:
                kept = list(kept)
                _check_among(kept, endpoints)
                remaining = set(kept)
                if dropped := [e for e in endpoints if e not in remaining]:
                    record.dropped.append((filter_.name, dropped))
        if not kept:
            return
        endpoints = kept

    totals = [0.0] * len(endpoints)
    for scorer in profile.scorers:
        with Call("Scorer", scorer, request, decision, optional=True):
            scores = _clamped(scorer.plugin.score(request, endpoints), len(endpoints))
            weight = scorer.weight
            totals = [total + weight * score for total, score in zip(totals, scores, strict=True)]
            record.columns.append(Column(scorer.name, weight, scores))
    record.scored, record.totals = endpoints, totals

    with Call("Picker", profile.picker, request, decision):
        picked = list(profile.picker.plugin.pick(request, endpoints, totals))
        _check_among(picked, endpoints)
        record.picked = picked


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


class Call:
    """Times a plugin and contains its faults: an optional one is skipped, any other fails this request."""

    __slots__ = ("began", "decision", "named", "optional", "point", "request")

    def __init__(
        self, point: str, named: Named[object], request: Request, decision: Decision, optional: bool = False
    ) -> None:
        self.point = point
        self.named = named
        self.request = request
        self.decision = decision
        self.optional = optional

    def __enter__(self) -> "Call":
        self.began = perf_counter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        call = PluginCall(self.point, self.named.name, self.named.type, perf_counter() - self.began)
        self.decision.calls.append(call)
        if not isinstance(error, Exception) or isinstance(error, Rejected):
            return False
        self.decision.faults.append(call)
        log.error("plugin %s failed", call.name, exc_info=error, extra={"request_id": self.request.id})
        if self.optional:
            return True
        raise Rejected(Code.INTERNAL, f"plugin {call.name} failed") from error
