"""A routed request, from its pick to its end. Adapters tell it what happened, and it tells the observers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from epp.core.addresses import canonical_address
from epp.core.datastore import Datastore
from epp.core.decision import Decision
from epp.core.errors import Rejected
from epp.core.events import Events
from epp.core.types import Clock, Endpoint, Lease, Outcome, Request, Route, Usage

if TYPE_CHECKING:
    from epp.core.queue import Queue


class Booking:
    """Holds a request's leases: one on the destination, and one for each earlier stage, such as a prefill."""

    __slots__ = (
        "_clock",
        "_forwarded",
        "_queue",
        "_store",
        "decision",
        "events",
        "evict",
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
        queue: "Queue | None",
    ) -> None:
        self.request = request
        self.route = route
        self.decision = decision
        self.response_bytes = 0
        self._forwarded = False
        self.served: str | None = None
        """The address that answered, if the gateway reports it."""
        self.evict: Callable[[Rejected], bool] | None = None
        """Set by an adapter that can end the request early. It returns False if it cannot do so now."""
        self._store = store
        self.events = events
        """The observers and the policy that it began with, which a reload does not change."""
        self._clock = clock
        self._queue = queue
        """Is woken whenever this request frees room. None if the caller does that."""
        self.lease = self._acquire(route.targets[0], "", clock())
        self.stages: list[Lease] = []
        """The leases of earlier stages, until they are released."""
        for stage, endpoint in route.stages.items():
            self.stages.append(self._acquire(endpoint, stage, self.lease.started))
        events.routed(self)

    def forwarded(self) -> None:
        """The gateway has the request. Frees the scores, and the prompts unless a plugin may still read them."""
        self.events.forwarded(self.lease)
        self.decision = Decision(route=self.route, seconds=self.decision.seconds)
        self._forwarded = True
        if not self.events.may_read_prompts:
            self.request._drop_prompts()

    def respond(self, status: int, served: str | None = None) -> dict[str, str]:
        """The response's headers came. Returns the headers that plugins want set on it."""
        if not self._forwarded:
            self.forwarded()
        if served:
            self.served = canonical_address(served)
            self._move_to(self.served)
        self.lease.status = status
        headers: dict[str, str] = {}
        self.events.responded(self.lease, served, headers)
        if self.request.prompts:
            self.request._drop_prompts()
        return headers

    def stream_began(self) -> None:
        """The response is a stream of events, and the picker will see each."""
        self.lease.streaming = True

    def count_chunk(self, size: int, text_bytes: int | None = None) -> None:
        """A piece of the response's body passed. `text_bytes` is None if it had no output, 0 if unmeasured."""
        lease = self.lease
        self.response_bytes += size
        lease.chunks += 1
        if text_bytes is not None:
            lease.output_events += 1
            lease.output_bytes += text_bytes

    def stream_failed(self, status: int) -> None:
        """A stream that began with 200 carried an error event, which stands for this status."""
        self.lease.status = status

    def first_token(self) -> None:
        """The first token came, so all earlier stages are over. Later calls do nothing."""
        lease = self.lease
        if lease.first_token_at is None and lease.outcome is None:
            lease.first_token_at = self._clock()
            self.events.first_token(lease)
            self._end_prefill()

    def prefilled(self) -> None:
        """Ends the earlier stages of a response whose first token the picker will not see."""
        if self.stages and self.lease.status < 400:
            self._end_prefill()

    def release(self, *, complete: bool, usage: Usage | None = None) -> None:
        """Ends the request. `complete` says that the response was seen to its end. Later calls do nothing."""
        lease = self.lease
        if lease.outcome is not None:
            return
        self.evict = None
        if usage is not None:
            lease.usage = usage
        if lease.status >= 400:
            outcome = Outcome.FAILED if lease.status >= 500 else Outcome.REFUSED
        elif complete:
            outcome = Outcome.COMPLETED
        else:
            outcome = Outcome.UNSEEN if self.request.unseen else Outcome.ABORTED
        while self.stages:
            self._end(self.stages.pop(), outcome)
        self._end(lease, outcome)
        self.events.finished(self)
        if self._queue and self._queue.waiting:
            self._queue.dispatch()

    def _move_to(self, address: str) -> None:
        """Moves the lease if the gateway used a fallback, or ignored the pick."""
        offered = self.route.addresses()
        if address in offered:
            served: Endpoint | None = self.route.targets[offered.index(address)]
        else:
            served = self._store.find(address, self.lease.endpoint.rank)
        if served is not None and served is not self.lease.endpoint:
            self._end(self.lease, Outcome.MOVED)
            self.lease = self._acquire(served, "", self.lease.started)

    def _acquire(self, endpoint: Endpoint, stage: str, started: float) -> Lease:
        endpoint.inflight += 1
        lease = Lease(self.request, endpoint, started, stage)
        self.events.booked(lease)
        return lease

    def _end(self, lease: Lease, outcome: Outcome) -> None:
        lease.endpoint.inflight -= 1
        lease.outcome, lease.ended_at = outcome, self._clock()
        self.events.released(lease)

    def _end_prefill(self) -> None:
        while self.stages:
            self._end(self.stages.pop(), Outcome.COMPLETED)
        if self._queue and self._queue.waiting:
            self._queue.dispatch()
