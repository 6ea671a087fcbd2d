"""One request's story: resolve its model, queue or admit it, schedule it, book it."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from random import Random
from typing import Protocol, Self

from epp.core.booking import Booking
from epp.core.candidates import Candidates, Outliers
from epp.core.datastore import Datastore
from epp.core.decision import Decision
from epp.core.errors import Code, Rejected
from epp.core.events import Events, Observer
from epp.core.fallbacks import add_fallbacks
from epp.core.guard import Named, number_from
from epp.core.if_available import check_available
from epp.core.policy import Policy
from epp.core.queue import Done, Queue, Ticket
from epp.core.ranks import RankNamer, of_clients_rank
from epp.core.roles import SaturationDetector
from epp.core.scheduler import Scheduler
from epp.core.stored_responses import StoredResponses
from epp.core.types import Clock, Endpoint, Request, Route

log = logging.getLogger(__name__)


class Trials(Protocol):
    """Other configs that are tried beside the one in force."""

    observers: list[Named[Observer]]

    def scheduler(self, request: Request, decision: Decision) -> Scheduler: ...

    def compare(
        self, request: Request, endpoints: Sequence[Endpoint], live: Endpoint, decision: Decision
    ) -> None: ...


class Router:
    """Nothing here waits, so every pick sees the bookings of all earlier ones.

    `epp.config.build_router` makes one from a config.
    """

    def __init__(
        self,
        store: Datastore,
        policy: Policy,
        clock: Clock,
        rng: Random,
        outliers: Outliers,
        make_queue: Callable[[Self], Queue],
    ) -> None:
        self.store = store
        self.clock = clock
        self.outliers = outliers
        self.guard = store.events.guard
        self.responses = StoredResponses(store)
        self.flow = make_queue(self)
        self.candidates = Candidates(store, clock, self.responses, outliers, self.flow.waiting_for)
        self.policy = Policy(policy.scheduler, policy.detector)
        self.trials: Trials | None = None
        self._rng = rng
        store.wake_queue = self.flow.dispatch
        self.adopt(policy)

    def submit(self, request: Request, done: Done) -> Booking | Rejected | Ticket:
        """Routes a request, or refuses it, or queues it and returns its ticket.

        `done` is called only for a ticket, and only after this has returned: with the booking or the
        refusal that ends the wait. It is not called once the ticket is cancelled with `flow.cancel`.
        """
        self.store.models.resolve(request, self._rng)
        self.store.events.arrived(request)
        if self.flow.enabled and request.is_inference:
            if self.policy.arrival_admitters and (refusal := self._refusal_on_arrival(request)):
                return refusal
            return self.flow.enter(request, done)
        return self.place(request)

    def place(self, request: Request, held: Collection[Endpoint] = ()) -> Booking | Rejected:
        """Picks an endpoint and books it. The queue calls this when a request's turn has come.

        `held` are full endpoints that other requests wait for. This one keeps off them if it can.
        """
        decision, events = Decision(request_id=request.id), self.store.events
        try:
            decision.route = route = self._choose(request, decision, held)
        except Rejected as error:
            # A traceback refers to the caller's frames, so a caller that kept the error would keep its body.
            error.__traceback__ = error.__cause__ = error.__context__ = None
            refusal = error
        except Exception:
            # This may be running inside a scrape or another request's release, which must go on.
            log.exception("cannot route a request", extra={"request_id": request.id})
            refusal = Rejected(Code.INTERNAL, "the picker failed; see its log")
        else:
            return Booking(request, route, decision, self.store, events, self.clock, self.flow)
        events.rejected(request, refusal, decision)
        return refusal

    def refused(self, request: Request, error: Rejected) -> None:
        """Records a request that was refused before it could be placed."""
        self.store.events.rejected(request, error, Decision())

    def book_remote(self, request: Request, route: Route) -> Booking:
        """Books a request that another replica routed. Plugins hear of it, but metrics and logs do not.

        Updates come in batches, so the caller wakes the queue once it has applied them all.
        """
        return Booking(request, route, Decision(), self.store, self.plugin_events, self.clock, None)

    def saturation(self, endpoints: Sequence[Endpoint]) -> float:
        """How full the endpoints are. A detector that fails holds nothing back."""
        detector = self.policy.detector
        arguments = (detector.plugin.saturation, endpoints)
        return self.guard.call("SaturationDetector", detector, number_from, arguments, 0.0)

    def adopt(self, policy: Policy) -> None:
        """Routes by another policy from now on. Open requests end under the one that booked them."""
        old, guard = self.policy, self.guard
        joining = Events(guard, _without(policy.observers, old.observers))
        # A shared object that no plugin wants any more is told that the pool is gone, so that it frees its state.
        leaving = Events(guard, _without(old.shared, policy.observers))
        for endpoint in self.store.endpoints:
            joining.endpoint_added(endpoint)
            leaving.endpoint_removed(endpoint)
        for observer in policy.observers:
            guard.declare("Observer", observer)
        guard.declare("SaturationDetector", policy.detector)
        self.policy = policy
        observers = [*policy.observers, *self.trials.observers] if self.trials else policy.observers
        self.store.events = Events(guard, observers, self.store.events.own, policy)
        self.plugin_events = Events(guard, observers, (), policy)

    def _refusal_on_arrival(self, request: Request) -> Rejected | None:
        decision = Decision(request_id=request.id)
        try:
            for each in self.policy.arrival_admitters:
                self.guard.call_in_pick("Admission", each, each.plugin.admit, (request, ()), decision)
        except Rejected as error:
            error.__traceback__ = error.__cause__ = error.__context__ = None
            self.store.events.rejected(request, error, decision)
            return error
        return None

    @cached_property
    def _rank_namer(self) -> RankNamer:
        return RankNamer(self.store, self.clock)

    def _choose(self, request: Request, decision: Decision, held: Collection[Endpoint]) -> Route:
        store = self.store
        endpoints, decision.excluded = self.candidates.preferred(request)
        if store.has_ranks:
            endpoints = of_clients_rank(request, endpoints)
        if held and 0 < len(free := [e for e in endpoints if e not in held]) < len(endpoints):
            decision.excluded.append(("held-for-queue", [e for e in endpoints if e in held]))
            endpoints = free
        # With flow control, a sheddable request has waited for room instead.
        if request.priority < 0 and not self.flow.enabled and self.saturation(endpoints) >= 1:
            message = "system saturated, sheddable request dropped"
            raise Rejected.for_now(Code.RESOURCE_EXHAUSTED, message, "saturated")
        for each in self.policy.admitters:
            self.guard.call_in_pick("Admission", each, each.plugin.admit, (request, endpoints), decision)
        scheduler = self.trials.scheduler(request, decision) if self.trials else self.policy.scheduler
        route = scheduler.schedule(request, endpoints, decision, self.guard)
        if not route.targets and decision.excluded:
            route = self._widen(scheduler, request, endpoints, decision)
        if route.targets:
            if self.trials:
                self.trials.compare(request, endpoints, route.targets[0], decision)
            if "prefer" in request.headers:
                check_available(request, route.targets[0], self.policy, self.guard)
            if store.events.hears_routes:
                picks = {run.profile: run.picked for run in decision.runs if run.picked}
                store.events.route_chosen(request, picks, route)
        else:
            route = self._last_resort(request, endpoints, decision)
        if store.has_ranks:
            self._rank_namer.name_rank(request, route)
        if request.fallbacks:
            add_fallbacks(request, route, decision, endpoints, scheduler, self.guard, store.has_ranks)
        return route

    def _widen(
        self, scheduler: Scheduler, request: Request, preferred: Sequence[Endpoint], decision: Decision
    ) -> Route:
        """Tries the less preferred endpoints, once the profiles' filters have passed no preferred one.

        That does not apply when the preferred endpoints are only full: the request is then refused.
        """
        for endpoints, excluded in self.candidates.widened(request, preferred):
            if self._filtered_for_load(scheduler, decision):
                break
            decision.excluded, decision.runs = excluded, []
            if (route := scheduler.schedule(request, endpoints, decision, self.guard)).targets:
                return route
        return Route(())

    def _filtered_for_load(self, scheduler: Scheduler, decision: Decision) -> bool:
        """Whether a saturation detector, used as a filter, helped to empty the last profile that was empty."""
        if (run := next((run for run in reversed(decision.runs) if not run.scored), None)) is None:
            return False
        dropped, filters = dict(run.dropped), scheduler.profiles[run.profile].filters
        return any(f.name in dropped and isinstance(f.plugin, SaturationDetector) for f in filters)

    def _last_resort(self, request: Request, endpoints: Sequence[Endpoint], decision: Decision) -> Route:
        """Handles a request for which the profiles found no endpoint."""
        if not request.is_inference:
            # Filters are about inference. Any endpoint can answer `GET /v1/models`.
            return Route([min(endpoints, key=lambda e: (e.inflight, self._rng.random()))])
        filters = ", ".join(run.dropped[-1][0] for run in decision.runs if run.dropped and not run.scored)
        message = "failed to find target endpoint" + (f": none passed {filters}" if filters else "")
        raise Rejected.for_now(Code.RESOURCE_EXHAUSTED, message, "saturated")


def _without(plugins: Sequence[Named[object]], others: Sequence[Named[Observer]]) -> list[Named[Observer]]:
    """The observers among `plugins` that are not among `others`."""
    known = {id(other.plugin) for other in others}
    return [
        Named(each.name, each.type, each.plugin)
        for each in plugins
        if isinstance(each.plugin, Observer) and id(each.plugin) not in known
    ]
