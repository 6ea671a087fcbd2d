"""Holds other replicas' bookings as ordinary ones, which plugins hear of but metrics and logs do not.

Events keep the mirror current. About once a second it is reconciled with each peer's snapshot of its open
bookings, in case events were lost. A snapshot may be older or newer than the events applied so far, and the
result is the same. There is no I/O here.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec import Raw

from epp.core.booking import Booking
from epp.core.router import Router
from epp.core.types import BYTES_PER_TOKEN, Route, Usage
from epp.replication.codec import decode_booking, decode_session, find
from epp.replication.messages import (
    UNSEEN_STATUS,
    BadMessage,
    Batch,
    Booked,
    Ended,
    Event,
    FirstToken,
    M,
    OpenBookings,
    Prefilled,
    Snapshot,
    StoredResponse,
    decode,
    decode_event,
)

log = logging.getLogger(__name__)

LATE_S = 0.25
"""An event that is older than this still updates the bookings, but its timing says nothing of the engine."""
MAX_PEERS = 1024
MAX_BOOKINGS = 200_000


@dataclass(slots=True)
class _Peer:
    batch: int = 0
    """The number of the last one applied."""
    bookings: dict[int, Booking] = field(default_factory=dict)
    ended: set[int] = field(default_factory=set)
    """Serials that have ended, and that a snapshot may yet list."""
    missing: dict[int, bool] = field(default_factory=dict)
    """Serials that only the last snapshot told of, and whether each is streaming."""
    prefilled: set[int] = field(default_factory=set)
    """Serials whose earlier stages were over in the last snapshot."""


class Mirror:
    def __init__(self, name: str, router: Router) -> None:
        self.bookings = 0
        self.applied = 0
        self.reconciled = 0
        """Bookings opened or ended from a snapshot, because their event was lost."""
        self.refused: Counter[str] = Counter(version=0, invalid=0)
        self._name = name
        self._router = router
        self._peers: dict[str, _Peer] = {}

    def peers_with_state(self) -> list[str]:
        """The peers that anything is held for, and whose snapshots are therefore wanted."""
        return [name for name, peer in self._peers.items() if peer.bookings or peer.ended]

    def apply(self, data: bytes, age_s: float) -> None:
        """Applies the events of a batch that has been in the store for `age_s`."""
        if (batch := self._decode(data, Batch)) is None or batch.sender == self._name:
            return
        peer = self._peer(batch.sender)
        if batch.number <= peer.batch:
            return
        peer.batch = batch.number
        age_s += batch.waited
        for event in self._read(batch.events):
            self._apply(peer, event, age_s)
            self.applied += 1
        self._router.flow.dispatch()

    def reconcile(self, name: str, data: bytes | None) -> bool:
        """Corrects a peer's bookings from its snapshot, which is None if it has expired.

        Returns whether the snapshot lists bookings that we lack. If so, fetch them and call `restore`.
        """
        peer = self._peer(name)
        snapshot = None if data is None else self._decode(data, Snapshot)
        listed: dict[int, bool] = {}
        if snapshot:
            listed = dict.fromkeys(snapshot.waiting, False) | dict.fromkeys(snapshot.streaming, True)
        issued = snapshot.issued if snapshot else math.inf
        for serial in [s for s in peer.bookings if s not in listed and s < issued]:
            # A live peer's request has probably been answered. A dead peer's requests were cut off.
            self._end(peer, Ended(serial, complete=snapshot is not None), late=True)
            self.reconciled += 1
        peer.ended = {s for s in peer.ended if s in listed or s >= issued}
        peer.missing, peer.prefilled = {}, set(snapshot.prefilled if snapshot else ())
        for serial, streaming in listed.items():
            if (booking := peer.bookings.get(serial)) is None:
                if serial not in peer.ended:
                    peer.missing[serial] = streaming
            elif streaming and booking.lease.first_token_at is None:
                booking.request.late = True
                booking.first_token()
            elif serial in peer.prefilled:
                booking.prefilled()
        self._router.flow.dispatch()
        return bool(peer.missing)

    def restore(self, name: str, data: bytes | None) -> None:
        """Books those of a peer's `OpenBookings` that the last `reconcile` found missing."""
        peer = self._peer(name)
        found = None if data is None else self._decode(data, OpenBookings)
        for event in self._read(found.events if found else ()):
            if (
                isinstance(event, Booked)
                and event.serial in peer.missing
                and self._book(peer, event, math.inf)
            ):
                self.reconciled += 1
                if peer.missing[event.serial]:
                    peer.bookings[event.serial].first_token()
                elif event.serial in peer.prefilled:
                    peer.bookings[event.serial].prefilled()
        peer.missing = {}

    def release_all(self) -> None:
        """Ends every remote booking. Without the store we would not hear of their ends, and scrapes show them."""
        for peer in self._peers.values():
            self._release_peer(peer)
        self._router.flow.dispatch()

    def _apply(self, peer: _Peer, event: Event, age_s: float) -> None:
        if isinstance(event, Booked):
            self._book(peer, event, age_s)
        elif isinstance(event, FirstToken):
            if booking := peer.bookings.get(event.serial):
                booking.request.late |= age_s > LATE_S
                booking.first_token()
        elif isinstance(event, Prefilled):
            if booking := peer.bookings.get(event.serial):
                booking.prefilled()
        elif isinstance(event, Ended):
            self._end(peer, event, late=age_s > LATE_S)
            if len(peer.ended) < MAX_BOOKINGS:
                peer.ended.add(event.serial)
        elif isinstance(event, StoredResponse):
            if endpoint := find(self._router.store, event.place, event.rank):
                self._router.responses.adopt(event.key, endpoint)
        else:
            decode_session(event, self._router, age_s)

    def _book(self, peer: _Peer, event: Booked, age_s: float) -> bool:
        """Returns whether it was booked. If its endpoint is unknown so far, the next snapshot tries again."""
        router, serial = self._router, event.serial
        if serial in peer.bookings or serial in peer.ended or self.bookings >= MAX_BOOKINGS:
            return False
        if (destination := find(router.store, event.claims[0].place, event.rank(0))) is None:
            return False
        stages = {
            claim.stage: endpoint
            for i, claim in enumerate(event.claims[1:], 1)
            if claim.stage and (endpoint := find(router.store, claim.place, event.rank(i)))
        }
        request = decode_booking(event, router, age_s)
        request.late = age_s > LATE_S
        peer.bookings[serial] = router.book_remote(request, Route([destination], stages))
        self.bookings += 1
        return True

    def _end(self, peer: _Peer, event: Ended, *, late: bool) -> None:
        if booking := peer.bookings.pop(event.serial, None):
            self.bookings -= 1
            booking.request.late |= late
            unseen = booking.request.unseen = event.status == UNSEEN_STATUS
            booking.lease.status, booking.lease.chunks = 0 if unseen else event.status, event.chunks
            booking.lease.output_events = event.streamed_tokens
            booking.lease.output_bytes = event.streamed_tokens * BYTES_PER_TOKEN
            usage = Usage(event.prompt_tokens, event.output_tokens, event.cached_tokens)
            booking.release(complete=event.complete, usage=usage)

    def _release_peer(self, peer: _Peer) -> None:
        for serial in list(peer.bookings):
            self._end(peer, Ended(serial, complete=True), late=True)

    def _peer(self, name: str) -> _Peer:
        """Finds or adds a peer. A dead one is kept, so that its batches do not count again if the stream is reread."""
        peer = self._peers[name] = self._peers.pop(name) if name in self._peers else _Peer()
        if len(self._peers) > MAX_PEERS:
            self._release_peer(self._peers.pop(next(iter(self._peers))))
        return peer

    def _decode(self, data: bytes, kind: type[M]) -> M | None:
        try:
            return decode(data, kind)
        except BadMessage as error:
            self._refuse(error)
            return None

    def _read(self, events: Iterable[Raw]) -> Iterator[Event]:
        for data in events:
            try:
                if (event := decode_event(data)) is not None:
                    yield event
            except BadMessage as error:
                self._refuse(error)

    def _refuse(self, error: BadMessage) -> None:
        self.refused[error.reason] += 1
        # Every doubling is logged: a peer of another version sends a hundred messages a second.
        if (count := self.refused[error.reason]).bit_count() == 1:
            log.warning(
                "a message from the shared store is ignored", extra={"why": str(error), "count": count}
            )
