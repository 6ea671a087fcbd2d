"""One request's story: resolve its model, queue or admit it, schedule it, book it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from epp.core.booking import Booking, Events, Fanout, Listener
from epp.core.datastore import Datastore
from epp.core.errors import Code, Rejected
from epp.core.flow_control import FlowControl
from epp.core.flow_queues import Done, FlowSpec, Ticket
from epp.core.outliers import Health
from epp.core.scheduler import Call, Named, Scheduler
from epp.core.served_models import StoredResponses, serving
from epp.core.types import Clock, Decision, Endpoint, Request, Route
from epp.plugin import Admitter, Observer, SaturationDetector
from epp.plugins.flow.saturation import Watched, measure

_PREVIOUS, _MODEL, _EJECTED = "previous-response", "model-not-served", "ejected"
# An ejected pod may have recovered, while one that lacks the model is sure to refuse.
_WAIVERS = ((_PREVIOUS,), (_PREVIOUS, _EJECTED), (_PREVIOUS, _MODEL), (_PREVIOUS, _MODEL, _EJECTED))


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Policy:
    """The part of a router that a config decides."""

    scheduler: Scheduler
    detector: SaturationDetector
    observers: Sequence[Observer] = ()
    admitters: Sequence[Named[Admitter]] = ()
    flow: FlowSpec | None = None
    names: Sequence[Named[object]] = ()
    """The config's name and type for each observer and detector."""
    shared: Sequence[Observer] = ()
    """Those of `observers` that the next policy has too, unless it has no use for them."""

    def name_of(self, plugin: object) -> tuple[str, str]:
        found = ((named.name, named.type) for named in self.names if named.plugin is plugin)
        return next(found, (type(plugin).__name__, type(plugin).__name__))


class Router:
    """Nothing here waits, so every pick sees the bookings of all earlier ones."""

    def __init__(
        self,
        store: Datastore,
        policy: Policy,
        clock: Clock,
        rng: Random,
        listeners: Sequence[Listener] = (),
        health: Health | None = None,
    ) -> None:
        self.store = store
        self.clock = clock
        self.health = health
        self.responses = StoredResponses(store)
        self.flow = FlowControl(self, clock)
        self._rng = rng
        # The queue hears last, when every book is up to date.
        self._listeners = [*([health] if health else []), *listeners, _MoveQueue(self.flow)]
        self._faults = Fanout(Listener, "plugin_faults", self._listeners)
        self.policy = Policy(policy.scheduler, policy.detector)
        self._events = Events((), ())
        store.watchers.append(self._events)
        store.after_change.append(self.flow.move)
        self.adopt(policy)

    def adopt(self, policy: Policy) -> None:
        """Routes by another policy from now on. Open requests end under the one that booked them."""
        known = set(map(id, self.policy.observers))
        failed = partial(self._count_faults, policy, "Observer")
        for observer in policy.observers:
            failed(observer, 0)
        newcomers = Events(
            [observer for observer in policy.observers if id(observer) not in known], (), failed
        )
        kept = set(map(id, policy.observers))
        leavers = Events([observer for observer in self.policy.shared if id(observer) not in kept], ())
        for endpoint in self.store.endpoints:
            newcomers.endpoint_added(endpoint)
            leavers.endpoint_removed(endpoint)
        events = Events(policy.observers, self._listeners, failed)
        self.store.watchers[self.store.watchers.index(self._events)] = events
        self.policy, self._events = policy, events
        self.remote_events = Events(policy.observers, (), failed)
        """For other replicas' bookings, which no listener hears of."""
        self._detector = self._watch(policy, policy.flow.detector if policy.flow else policy.detector)
        self.flow.configure(policy.flow and replace(policy.flow, detector=self._detector))

    def submit(self, request: Request, done: Done) -> Ticket | None:
        """Gives `done` the booking or the refusal. With a ticket that comes later, unless it is cancelled."""
        self._arrive(request)
        if self.flow.spec is not None and request.body_bytes:
            return self.flow.enter(request, done)
        done(self.place(request))
        return None

    def route(self, request: Request) -> Booking:
        """Books an endpoint at once, past any queue, or raises `Rejected`."""
        self._arrive(request)
        if isinstance(result := self.place(request), Rejected):
            raise result
        return result

    def place(self, request: Request) -> Booking | Rejected:
        decision = Decision()
        try:
            candidates = self._candidates(request)
            preferred = self._preferred(request, candidates, decision)
            self._admit(request, preferred, decision)
            route = self.policy.scheduler.schedule(request, preferred, decision)
            if decision.excluded and not route.targets:
                route = self._relax(request, candidates, preferred, decision)
            decision.route = route if route.targets else self._last_resort(request, preferred, decision)
        except Rejected as error:
            self._events.listeners_rejected(request, error, decision)
            return error
        booking = Booking(request, decision.route, decision, self.store, self._events, self.clock)
        self._events.listeners_routed(booking)
        return booking

    def refused(self, request: Request, error: Rejected) -> None:
        """Records a request that was refused before it could be placed."""
        self._events.listeners_rejected(request, error, Decision())

    def abandoned(self, request: Request) -> None:
        self._events.listeners_abandoned(request)

    def usable(self) -> Sequence[Endpoint]:
        """The endpoints whose room counts. A sick one has plenty, and it is of no use."""
        endpoints = self.store.endpoints
        return self.health.without_sick(endpoints, probing=True) if self.health else endpoints

    def _watch(self, policy: Policy, detector: SaturationDetector) -> SaturationDetector:
        failed = partial(self._count_faults, policy, "SaturationDetector", detector)
        failed(0)
        return Watched(detector, failed)

    def _count_faults(self, policy: Policy, point: str, plugin: object, count: int = 1) -> None:
        self._faults(point, *policy.name_of(plugin), count)

    def _arrive(self, request: Request) -> None:
        self.store.models.resolve(request, self._rng)
        self._events.arrived(request)

    def _candidates(self, request: Request) -> Sequence[Endpoint]:
        candidates: Sequence[Endpoint] = self.store.endpoints
        if (subset := request.subset) is not None:
            candidates = [e for e in candidates if e.address in subset or e.host in subset]
        if not candidates:
            message = "failed to find endpoint candidates for serving the request"
            raise Rejected.for_now(Code.UNAVAILABLE, message, "no-endpoints")
        return candidates

    def _preferred(
        self, request: Request, endpoints: Sequence[Endpoint], decision: Decision, waived: Sequence[str] = ()
    ) -> Sequence[Endpoint]:
        """The endpoints that can serve the request best, whatever the config."""

        def keep(reason: str, kept: Sequence[Endpoint]) -> Sequence[Endpoint]:
            if len(kept) < len(endpoints):
                remaining = set(kept)
                decision.excluded.append((reason, [e for e in endpoints if e not in remaining]))
            return kept

        if (
            request.response_id
            and _PREVIOUS not in waived
            and (holder := self.responses.holder(request.response_id))
            and holder in endpoints
        ):
            return keep(_PREVIOUS, [holder])
        if request.target_model and _MODEL not in waived:
            endpoints = keep(_MODEL, serving(request.target_model, endpoints))
        if self.health and _EJECTED not in waived:
            endpoints = keep(_EJECTED, self.health.without_sick(endpoints, probing=request.body_bytes > 0))
        return endpoints

    def _relax(
        self,
        request: Request,
        candidates: Sequence[Endpoint],
        preferred: Sequence[Endpoint],
        decision: Decision,
    ) -> Route:
        """The config's filters are rules, so preferences give way to them. But not for want of room."""
        route, tried = Route(()), [set(preferred)]
        for waived in _WAIVERS:
            if route.targets or self._lacked_room(decision):
                break
            endpoints = self._preferred(request, candidates, attempt := Decision(), waived)
            if set(endpoints) not in tried:
                tried.append(set(endpoints))
                decision.excluded, decision.runs = attempt.excluded, []
                route = self.policy.scheduler.schedule(request, endpoints, decision)
        return route

    def _lacked_room(self, decision: Decision) -> bool:
        """Whether a load filter had a part in emptying the last profile that came up empty."""
        if (run := next((run for run in reversed(decision.runs) if not run.scored), None)) is None:
            return False
        dropped, filters = dict(run.dropped), self.policy.scheduler.profiles[run.profile].filters
        return any(f.name in dropped and isinstance(f.plugin, SaturationDetector) for f in filters)

    def _admit(self, request: Request, endpoints: Sequence[Endpoint], decision: Decision) -> None:
        policy = self.policy
        if request.priority < 0 and policy.flow is None and measure(self._detector, endpoints) >= 1:
            message = "system saturated, sheddable request dropped"
            raise Rejected.for_now(Code.RESOURCE_EXHAUSTED, message, "saturated")
        for admitter in policy.admitters:
            with Call("Admission", admitter, request, decision):
                admitter.plugin.admit(request, endpoints)

    def _last_resort(self, request: Request, endpoints: Sequence[Endpoint], decision: Decision) -> Route:
        if not request.body_bytes and not request.api:
            # Filters are about inference. Any endpoint can answer `GET /v1/models`.
            return Route([min(endpoints, key=lambda e: (e.inflight, self._rng.random()))])
        culprits = ", ".join(run.dropped[-1][0] for run in decision.runs if run.dropped and not run.scored)
        message = "failed to find target endpoint" + (f": none passed {culprits}" if culprits else "")
        raise Rejected.for_now(Code.RESOURCE_EXHAUSTED, message, "saturated")


class _MoveQueue(Listener):
    def __init__(self, flow: FlowControl) -> None:
        self._flow = flow

    def first_token(self, booking: Booking) -> None:
        self._flow.move()

    prefilled = finished = first_token
