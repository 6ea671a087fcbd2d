"""What this replica has yet to tell the others. It listens to the router, and does no I/O."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Raw
from msgspec.structs import replace

from epp.core.booking import Booking
from epp.core.errors import Code
from epp.core.events import RouterObserver
from epp.core.types import Clock, Endpoint, Lease, Outcome, Request
from epp.plugin.tokens import streamed_tokens
from epp.replication.codec import encode_booking, encode_sessions, plausible
from epp.replication.messages import (
    MAX_BYTES,
    UNSEEN_STATUS,
    VERSION,
    Batch,
    Booked,
    Ended,
    Event,
    FirstToken,
    OpenBookings,
    Prefilled,
    Snapshot,
    StoredResponse,
    decode,
    encode,
    encode_event,
    ref_of,
)

MIN_INTERVAL_S = 0.01
"""The least time between two writes, and between two reads. It bounds what they cost, however busy we are."""
BATCH_BYTES = 32 << 10
"""A batch ends with the event that takes it past this size."""
MAX_QUEUED_BYTES = 2 << 20
"""While the store is away, the oldest events are dropped beyond this."""
_MAX_DETAILED_BYTES = MAX_BYTES // 4
"""How much of `open_bookings` may be events that have their plugins' state."""


@dataclass(slots=True)
class _OpenBooking:
    """A booking that other replicas have been told of, and that has not ended."""

    event: Booked
    encoded: Raw
    booking: Booking
    lease: Lease
    prefilled: bool = False


class Outbox(RouterObserver):
    def __init__(self, name: str, clock: Clock) -> None:
        """`name` must be new with each process."""
        self.name = name
        self.wake: Callable[[], None] = lambda: None
        """Called when there is something to `take` again."""
        self.dropped = 0
        self._clock = clock
        self._queue: deque[tuple[float, Raw]] = deque()
        self._queued_bytes = 0
        self._open: dict[Request, _OpenBooking] = {}
        self._issued = 0
        self._batches = 0

    def routed(self, booking: Booking) -> None:
        self._book(booking)
        self._tell_sessions(booking)

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        """Reports a move to another endpoint, and any change that the response made to a session."""
        moved = (entry := self._open[lease.request]).lease is not lease
        if moved:
            self._add(Ended(entry.event.serial, complete=False))
            self._book(entry.booking)
        if moved or lease.status >= 500:
            self._tell_sessions(entry.booking)

    def first_token(self, lease: Lease) -> None:
        self._add(FirstToken(self._open[lease.request].event.serial))

    def released(self, lease: Lease) -> None:
        """Reports the end of the earlier stages, if no first token has implied it."""
        if lease.stage and lease.outcome is Outcome.COMPLETED:
            entry = self._open[lease.request]
            if not entry.prefilled and entry.lease.first_token_at is None:
                entry.prefilled = True
                self._add(Prefilled(entry.event.serial))

    def finished(self, booking: Booking) -> None:
        lease, serial = booking.lease, self._open.pop(booking.request).event.serial
        usage, complete = lease.usage, lease.outcome is Outcome.COMPLETED
        prompt, output, cached = map(
            plausible, (usage.prompt_tokens, usage.output_tokens, usage.cached_tokens)
        )
        status = UNSEEN_STATUS if booking.request.unseen else plausible(lease.status) or 0
        streamed = 0 if complete and usage.output_tokens is not None else streamed_tokens(lease)
        if booking.request.evicted and not streamed:
            # Its client was refused, so other replicas must not charge it either.
            status = Code.RESOURCE_EXHAUSTED.status
        self._add(Ended(serial, complete, status, lease.chunks, prompt, output, cached, streamed))

    def response_stored(self, key: int, endpoint: Endpoint) -> None:
        self._add(StoredResponse(key, ref_of(endpoint), endpoint.rank))

    @property
    def pending(self) -> bool:
        return bool(self._queue)

    def take(self) -> bytes:
        """The next batch. There must be something `pending`."""
        queue, size = self._queue, 0
        waited, events = self._clock() - queue[0][0], []
        while queue and size < BATCH_BYTES:
            events.append(event := queue.popleft()[1])
            size += len(event)
        self._queued_bytes -= size
        self._batches += 1
        return encode(Batch(VERSION, self.name, self._batches, waited, events))

    def snapshot(self) -> bytes:
        """The serial and the phase of each open booking."""
        snapshot = Snapshot(VERSION, self._issued, [], [])
        for entry in self._open.values():
            phase = snapshot.waiting if entry.lease.first_token_at is None else snapshot.streaming
            phase.append(entry.event.serial)
            if entry.prefilled:
                snapshot.prefilled.append(entry.event.serial)
        return encode(snapshot)

    def open_bookings(self) -> bytes:
        """The events of the open bookings, for a reader that has missed some.

        If they are very many or very long, the later ones lose their plugins' state and the last are left out.
        """
        events, size = [], 0
        for entry in self._open.values():
            event = entry.encoded
            if size + len(event) > _MAX_DETAILED_BYTES:
                event = encode_event(replace(entry.event, chains=[], blocks=[], states=[]))
            if (size := size + len(event)) > MAX_BYTES - 64:
                break
            events.append(event)
        return encode(OpenBookings(VERSION, events))

    def _book(self, booking: Booking) -> None:
        event = encode_booking(self._issued, booking)
        self._issued += 1
        self._open[booking.request] = _OpenBooking(event, self._add(event), booking, booking.lease)

    def _tell_sessions(self, booking: Booking) -> None:
        for event in encode_sessions(booking):
            self._add(event)

    def _add(self, event: Event) -> Raw:
        queue, encoded = self._queue, encode_event(event)
        queue.append((self._clock(), encoded))
        self._queued_bytes += len(encoded)
        if len(queue) == 1:
            self.wake()
        while self._queued_bytes > MAX_QUEUED_BYTES:
            self._queued_bytes -= len(queue.popleft()[1])
            self.dropped += 1
        return encoded


def delayed(data: bytes, seconds: float) -> bytes:
    """Adds `seconds` to the time that a batch has waited, before it is sent again."""
    batch = decode(data, Batch)
    return encode(replace(batch, waited=batch.waited + seconds))
