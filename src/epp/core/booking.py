"""A routed request, from its pick to its end."""

import logging
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any

from epp.core.datastore import Datastore
from epp.core.errors import Rejected
from epp.core.types import Clock, Decision, Endpoint, Lease, Outcome, Request, Route, Usage, canonical_address
from epp.plugin import Observer

log = logging.getLogger(__name__)


class Listener:
    """Follows requests from outside the policy: metrics, logs and history. Override what you need."""

    def routed(self, booking: "Booking") -> None:
        """An endpoint was picked."""

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        """The picker answered the request itself, with an error."""

    def abandoned(self, request: Request) -> None:
        """The client left while its request was queued."""

    def responded(self, booking: "Booking") -> None:
        """The response's headers came. `booking.lease` is now on the endpoint that served."""

    def first_token(self, booking: "Booking") -> None:
        """The first token of a streamed response came."""

    def prefilled(self, booking: "Booking") -> None:
        """The earlier stages ended with the response's headers, and no first token will be seen."""

    def finished(self, booking: "Booking") -> None:
        """Called exactly once for each `routed`."""

    def plugin_faults(self, point: str, name: str, type_name: str, count: int) -> None:
        """An observer or a saturation detector failed so often. The count is 0 when its policy is adopted."""


Failed = Callable[[object], None]
"""Is told of the subscriber that raised."""


class Fanout:
    """Calls one method on every subscriber that overrides it. One that raises cannot harm a request."""

    __slots__ = ("_failed", "_methods", "_subscribers")

    def __init__(
        self, base: type, method: str, subscribers: Iterable[object], failed: Failed | None = None
    ) -> None:
        default = getattr(base, method)
        self._subscribers = [s for s in subscribers if getattr(type(s), method) is not default]
        self._methods: list[Callable[..., None]] = [getattr(s, method) for s in self._subscribers]
        self._failed = failed

    def __call__(self, *args: Any) -> None:
        for method in self._methods:
            try:
                method(*args)
            except Exception:
                log.exception("%s failed", method.__qualname__)
                if self._failed:
                    self._failed(self._subscribers[self._methods.index(method)])


class Events:
    """Who hears about what. A booking keeps the set that it began with, so each `booked` is `released`.

    `x` calls `Observer.x`, and `listeners_x` calls `Listener.x`.
    """

    def __init__(
        self, observers: Sequence[Observer], listeners: Sequence[Listener], failed: Failed | None = None
    ) -> None:
        self.arrived = Fanout(Observer, "arrived", observers, failed)
        self.endpoint_added = Fanout(Observer, "endpoint_added", observers, failed)
        self.endpoint_removed = Fanout(Observer, "endpoint_removed", observers, failed)
        self.scraped = Fanout(Observer, "scraped", observers, failed)
        self.booked = Fanout(Observer, "booked", observers, failed)
        self.responded = Fanout(Observer, "responded", observers, failed)
        self.first_token = Fanout(Observer, "first_token", observers, failed)
        self.released = Fanout(Observer, "released", observers, failed)
        self.listeners_routed = Fanout(Listener, "routed", listeners)
        self.listeners_rejected = Fanout(Listener, "rejected", listeners)
        self.listeners_abandoned = Fanout(Listener, "abandoned", listeners)
        self.listeners_responded = Fanout(Listener, "responded", listeners)
        self.listeners_first_token = Fanout(Listener, "first_token", listeners)
        self.listeners_prefilled = Fanout(Listener, "prefilled", listeners)
        self.listeners_finished = Fanout(Listener, "finished", listeners)


class Booking:
    """Holds a request's leases. Call `release`, or use `with`; releasing twice is harmless."""

    __slots__ = (
        "_clock",
        "_events",
        "_store",
        "decision",
        "lease",
        "request",
        "response_bytes",
        "route",
        "served",
        "stages",
    )

    def __init__(
        self,
        request: Request,
        route: Route,
        decision: Decision,
        store: Datastore,
        events: Events,
        clock: Clock,
    ) -> None:
        self.request = request
        self.route = route
        self.decision = decision
        self.response_bytes = 0
        self.served: str | None = None
        """The address that the gateway says answered, if it says."""
        self._store = store
        self._events = events
        self._clock = clock
        self.lease = self._take(route.targets[0], "", clock())
        self.stages = [self._take(e, stage, self.lease.started) for stage, e in route.stages.items()]
        """The leases of earlier stages, until they are released."""

    def respond(self, status: int, served: str | None = None) -> dict[str, str]:
        """Notes the response's headers, and returns those that plugins want set on it."""
        if served:
            self.served = canonical_address(served)
            named = self.route.addresses()
            listed = self.served in named
            actual = self.route.targets[named.index(self.served)] if listed else self._store.find(self.served)
            if actual is not None and actual is not self.lease.endpoint:
                self._give_back(self.lease, Outcome.MOVED)
                self.lease = self._take(actual, "", self.lease.started)
        self.lease.status = status
        headers: dict[str, str] = {}
        self._events.responded(self.lease, served, headers)
        self._events.listeners_responded(self)
        # Nothing more can be booked. The prompts and scores would be most of what a long stream holds.
        self.request.prompts = ()
        self.decision = Decision(route=self.route, seconds=self.decision.seconds)
        return headers

    def first_token(self) -> None:
        lease = self.lease
        if lease.first_token_at is None and lease.outcome is None:
            lease.first_token_at = self._clock()
            self._events.first_token(lease)
            self._end_stages(Outcome.COMPLETED)
            self._events.listeners_first_token(self)

    def prefilled(self) -> None:
        """Ends the earlier stages of a response whose first token will not be seen."""
        if self.stages and self.lease.status < 400:
            self._end_stages(Outcome.COMPLETED)
            self._events.listeners_prefilled(self)

    def release(self, *, complete: bool, usage: Usage | None = None) -> None:
        """`complete` says that the response was seen to its end."""
        lease = self.lease
        if lease.outcome is not None:
            return
        if usage is not None:
            lease.usage = usage
        if lease.status >= 400:
            outcome = Outcome.FAILED if lease.status >= 500 else Outcome.REFUSED
        else:
            outcome = Outcome.COMPLETED if complete else Outcome.ABORTED
        self._end_stages(outcome)
        self._give_back(lease, outcome)
        self._events.listeners_finished(self)

    def __enter__(self) -> "Booking":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.release(complete=error is None)

    def _take(self, endpoint: Endpoint, stage: str, started: float) -> Lease:
        endpoint.inflight += 1
        lease = Lease(self.request, endpoint, started, stage)
        self._events.booked(lease)
        return lease

    def _give_back(self, lease: Lease, outcome: Outcome) -> None:
        lease.endpoint.inflight -= 1
        lease.outcome, lease.ended_at = outcome, self._clock()
        self._events.released(lease)

    def _end_stages(self, outcome: Outcome) -> None:
        while self.stages:
            self._give_back(self.stages.pop(), outcome)
