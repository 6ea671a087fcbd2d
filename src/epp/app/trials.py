"""Tries other configs on live traffic: a shadow only scores requests, and a canary routes a share of them.

Each has plugins and state of its own, and sees every booking, so that it knows the caches and the load that the
main config makes. Admission, the queue and everything outside the scheduler stay the main config's.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

import xxhash

from epp.app.reload import ConfigReloader
from epp.config import build_router, read_file
from epp.config.options import Settings
from epp.config.resolved import Resolved
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.decision import Decision
from epp.core.errors import Rejected
from epp.core.events import Events, Observer, Relay, RouterObserver
from epp.core.guard import Named
from epp.core.kv_event import KvEvent
from epp.core.router import Router
from epp.core.scheduler import Scheduler
from epp.core.types import Endpoint, Lease, Outcome, Request, Route
from epp.plugin.roles import AGENT_SESSION_HEADERS, Predictor
from epp.telemetry.exposition import Histogram, Supplier, labelled
from epp.telemetry.series import new_histogram

log = logging.getLogger(__name__)

_SESSION_HEADERS = ("x-session-id", *AGENT_SESSION_HEADERS)
_CONFIGS = ("main", "canary")


class Trial(Relay):
    """Another config's plugins. They hear of all that happens, but may change only requests that they route."""

    def __init__(self, name: str, path: Path, main: Router, settings: Settings) -> None:
        self.name, self._main, text = name, main, read_file(path)
        # A router that is never sent a request, over a copy of the pool, builds and reloads the config.
        self._configured = build_router(
            Datastore(),
            main.clock,
            Random(),
            text,
            source=str(path),
            settings=replace(settings, config_file=path),
        )
        self.router = self._configured.router
        self.reloader = ConfigReloader(self._configured, text)
        for note in self._configured.config.notes:
            log.info(note)
        self.note_unused(self._configured.config)

    def relayed_to(self) -> Events:
        return self.router.plugin_events

    def note_unused(self, config: Resolved) -> None:
        unused = {
            "flowControl": config.flow,
            "admitters": config.policy.admitters,
            "models": config.rules,
            "objectives": config.objectives,
            "parsers": config.apis,
            "file-discovery": config.file_discovery,
            "dcgm-data-source": config.dcgm,
            "customMetrics": any(engine.custom for engine in config.scrape.engines.values()),
        }
        for name in filter(unused.get, unused):
            log.warning("%s: %s has no effect in a %s config", self.reloader.source, name, self.name)
        for each in config.policy.observers:
            if type(each.plugin).arrived is not Observer.arrived:
                message = "%s: %s sets no tenant, priority or target in a %s config"
                log.warning(message, self.reloader.source, each.name, self.name)

    def status(self) -> dict[str, object]:
        faults = sum(self.router.guard.faults.values())
        return {"source": self.reloader.source, "error": self.reloader.error, "plugin_faults": faults}

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self.router.store.endpoints = self._main.store.endpoints
        self.router.plugin_events.endpoint_added(endpoint)

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self.router.store.endpoints = self._main.store.endpoints
        self.router.plugin_events.endpoint_removed(endpoint)

    def scraped(self, endpoint: Endpoint) -> None:
        self.router.plugin_events.scraped(endpoint)

    def kv_events(self, endpoint: Endpoint, events: Sequence[KvEvent]) -> None:
        self.router.plugin_events.kv_events(endpoint, events)

    def route_chosen(self, request: Request, picks: Mapping[str, Sequence[Endpoint]], route: Route) -> None:
        if request.state.get(Trial) is self:
            self._events(request).route_chosen(request, picks, route)

    def booked(self, lease: Lease) -> None:
        self._events(lease.request).booked(lease)

    def forwarded(self, lease: Lease) -> None:
        self._events(lease.request).forwarded(lease)

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        routed_it = lease.request.state.get(Trial) is self
        self._events(lease.request).responded(lease, served, headers if routed_it else {})

    def first_token(self, lease: Lease) -> None:
        self._events(lease.request).first_token(lease)

    def released(self, lease: Lease) -> None:
        self._events(lease.request).released(lease)

    def _events(self, request: Request) -> Events:
        """A request stays with the plugins that it began with, even if the config is reloaded."""
        events: Events = request.state.setdefault(self, self.router.plugin_events)
        return events


class Trials(RouterObserver):
    """Gives the router's requests to the shadow and the canary, and counts how each does."""

    def __init__(self, router: Router, settings: Settings) -> None:
        self._router, self._rng = router, Random()
        self._sample, self._share = settings.shadow_sample, settings.canary_share
        paths = {"shadow": settings.shadow_config_file, "canary": settings.canary_config_file}
        self.trials = {name: Trial(name, path, router, settings) for name, path in paths.items() if path}
        self._shadow, self._canary = self.trials.get("shadow"), self.trials.get("canary")
        self.observers: list[Named[Observer]] = [
            Named(name, name, trial) for name, trial in self.trials.items()
        ]
        self._results = Counter(dict.fromkeys(("same", "tied", "different", "refused", "failed"), 0))
        self._predicted = {pick: new_histogram("shadow_ttft") for pick in ("live", "shadow")}
        self._outcomes: Counter[tuple[str, str]] = Counter()
        self._ttft = {config: new_histogram("canary_ttft") for config in _CONFIGS}
        self._duration = {config: new_histogram("canary_duration") for config in _CONFIGS}
        router.store.subscribe(self)
        router.trials = self
        router.adopt(router.policy)

    def arrived(self, request: Request) -> None:
        if self._canary and request.is_inference and _session_point(request) < self._share:
            request.state[Trial] = self._canary

    def scheduler(self, request: Request, decision: Decision) -> Scheduler:
        if (canary := request.state.get(Trial)) is None:
            return self._router.policy.scheduler
        decision.trial = {"config": "canary"}
        scheduler: Scheduler = canary.router.policy.scheduler
        return scheduler

    def compare(
        self, request: Request, endpoints: Sequence[Endpoint], live: Endpoint, decision: Decision
    ) -> None:
        """Has the shadow pick too. The live pick is not booked yet, so both see the same pool."""
        if not (self._shadow and request.is_inference and self._rng.random() < self._sample):
            return
        shadow, own = self._shadow.router, Decision(request_id=request.id)
        live_state = dict(request.state)
        try:
            picks = shadow.policy.scheduler.schedule(request, endpoints, own, shadow.guard).targets
        except Rejected:
            picks = ()
        # A plugin of both configs may keep its data under one key.
        request.state.update(live_state)
        result = "failed" if own.faults else _agreement(own, picks[0], live) if picks else "refused"
        self._results[result] += 1
        report: dict[str, object] = {"result": result, "endpoint": picks[0].name if picks else None}
        if not (predictors := shadow.policy.with_role(Predictor)):
            # A prediction notes what it matched on the request, and the live config has yet to book that.
            predictors, request = self._router.policy.with_role(Predictor), replace(request, state={})
        if picks and predictors:
            arguments = (predictors[0].plugin, request, {"live": live, "shadow": picks[0]})
            ttfts: dict[str, float] = shadow.guard.call("Predictor", predictors[0], _ttfts, arguments, {})
            report["ttft_seconds"] = ttfts
            for pick, seconds in ttfts.items():
                self._predicted[pick].observe(seconds)
        decision.trial = {**(decision.trial or {}), "shadow": report}

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        if request.is_inference:
            self._outcomes[_config_of(request), "rejected"] += 1

    def finished(self, booking: Booking) -> None:
        request, lease, config = booking.request, booking.lease, _config_of(booking.request)
        if request.is_inference and lease.outcome and lease.ended_at is not None:
            self._outcomes[config, lease.outcome.value] += 1
            if lease.outcome is Outcome.COMPLETED:
                self._duration[config].observe(lease.ended_at - request.arrived)
                if lease.first_token_at is not None:
                    self._ttft[config].observe(lease.first_token_at - request.arrived)

    def metrics(self) -> dict[str, Supplier]:
        suppliers: dict[str, Supplier] = {}
        if self._shadow:
            suppliers["shadow_decisions"] = lambda: self._results
            suppliers["shadow_ttft"] = lambda: self._predicted
        if self._canary:
            suppliers["canary_requests"] = lambda: labelled(("config", "outcome"), self._outcomes)
            suppliers["canary_ttft"] = lambda: self._ttft
            suppliers["canary_duration"] = lambda: self._duration
        return suppliers

    def status(self) -> dict[str, object]:
        """What the admin port shows. The means are since start-up."""
        return {
            "shadow": self._shadow
            and self._shadow.status()
            | {"sample": self._sample, "results": self._results, "ttft_seconds": _means(self._predicted)},
            "canary": self._canary
            and self._canary.status()
            | {
                "share": self._share,
                "outcomes": {c: {o: n for (of, o), n in self._outcomes.items() if of == c} for c in _CONFIGS},
                "ttft_seconds": _means(self._ttft),
                "duration_seconds": _means(self._duration),
            },
        }


def _session_point(request: Request) -> float:
    """A number from 0 to 1 that is the same for each turn of a session, on every replica."""
    if session := next(filter(None, map(request.headers.get, _SESSION_HEADERS)), None):
        key = session.encode(errors="replace")
    elif request.prompts:
        # Every turn of a conversation repeats what came before its first answer.
        key = request.prompts[0].partition(b"\nassistant:")[0]
    else:
        key = request.id.encode(errors="replace")
    return xxhash.xxh3_64_intdigest(key) / 2**64


def _config_of(request: Request) -> str:
    return "canary" if Trial in request.state else "main"


def _agreement(decision: Decision, pick: Endpoint, live: Endpoint) -> str:
    """Ties fall at random, so even two equal configs would often pick differently."""
    if pick is live:
        return "same"
    for run in decision.runs:
        totals = dict(zip(run.scored, run.totals, strict=True))
        if run.picked and run.picked[0] is pick and totals.get(live) == totals[pick]:
            return "tied"
    return "different"


def _ttfts(predictor: Predictor, request: Request, picks: Mapping[str, Endpoint]) -> dict[str, float]:
    seconds = {name: round(predictor.predict(request, pick).ttft_s, 4) for name, pick in picks.items()}
    if not all(0 <= each < float("inf") for each in seconds.values()):
        raise ValueError("predicted a time that is negative or not finite")
    return seconds


def _means(histograms: Mapping[str, Histogram]) -> dict[str, float | None]:
    return {name: round(h.total / h.count, 4) if h.count else None for name, h in histograms.items()}
