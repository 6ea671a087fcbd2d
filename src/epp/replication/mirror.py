"""Other replicas' bookings, held as ordinary ones that no listener hears of. There is no I/O here.

Events keep the mirror current. Each peer's roll of open bookings, read about once a second, mends whatever
was lost. A roll may be older or newer than the events applied so far, and the result is the same.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec import Raw

from epp.core.booking import Booking
from epp.core.router import Router
from epp.core.types import Endpoint, Route, Usage
from epp.plugins.sessions import Affinity
from epp.replication.messages import (
    BadMessage,
    Batch,
    Booked,
    Ended,
    Event,
    FirstToken,
    M,
    OpenBookings,
    Place,
    Prefilled,
    Roll,
    Session,
    StoredResponse,
    decode,
    decode_event,
)
from epp.replication.notes import rebuild

log = logging.getLogger(__name__)

LATE = 0.25
"""Seconds. Older news says what is where, but not how fast an engine is."""
MAX_PEERS = 1024
MAX_BOOKINGS = 200_000


@dataclass(slots=True)
class _Peer:
    batch: int = 0
    """The number of the last one applied."""
    bookings: dict[int, Booking] = field(default_factory=dict)
    ended: set[int] = field(default_factory=set)
    """Serials that have ended, and that a roll may yet list."""
    missing: dict[int, bool] = field(default_factory=dict)
    """Serials that only the last roll told of, and whether each is streaming."""
    prefilled: set[int] = field(default_factory=set)
    """Serials whose earlier stages were over in the last roll."""


class Mirror:
    def __init__(self, name: str, router: Router) -> None:
        self.bookings = 0
        self.applied = 0
        self.mended = 0
        self.refused: Counter[str] = Counter(version=0, invalid=0)
        self._name = name
        self._router = router
        self._peers: dict[str, _Peer] = {}

    def holders(self) -> list[str]:
        """The peers that anything is held for, and whose rolls are therefore wanted."""
        return [name for name, peer in self._peers.items() if peer.bookings or peer.ended]

    def apply(self, data: bytes, age: float) -> None:
        """A batch that has been in the store for so many seconds."""
        if (batch := self._decode(data, Batch)) is None or batch.sender == self._name:
            return
        peer = self._peer(batch.sender)
        if batch.number <= peer.batch:
            return
        peer.batch = batch.number
        age += batch.waited
        for event in self._read(batch.events):
            self._apply(peer, event, age)
            self.applied += 1
        self._router.flow.dispatch()

    def check(self, name: str, data: bytes | None) -> bool:
        """Takes a peer's roll, or None if that has expired. True asks for its open bookings, to `restore`."""
        peer = self._peer(name)
        roll = None if data is None else self._decode(data, Roll)
        listed = dict.fromkeys(roll.waiting, False) | dict.fromkeys(roll.streaming, True) if roll else {}
        for serial in [s for s in peer.bookings if s not in listed and (roll is None or s < roll.issued)]:
            # A live peer's request has probably been answered. A dead one's were cut.
            self._end(peer, Ended(serial, complete=roll is not None), late=True)
            self.mended += 1
        peer.ended = {s for s in peer.ended if s in listed or s >= roll.issued} if roll else set()
        peer.missing, peer.prefilled = {}, set(roll.prefilled if roll else ())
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
        peer = self._peer(name)
        found = None if data is None else self._decode(data, OpenBookings)
        for event in self._read(found.events if found else ()):
            if (
                isinstance(event, Booked)
                and event.serial in peer.missing
                and self._book(peer, event, late=True)
            ):
                self.mended += 1
                if peer.missing[event.serial]:
                    peer.bookings[event.serial].first_token()
                elif event.serial in peer.prefilled:
                    peer.bookings[event.serial].prefilled()
        peer.missing = {}

    def let_go(self) -> None:
        """Without the store nobody will say when they end. Scrapes show them from now on."""
        for peer in self._peers.values():
            self._release_all(peer)
        self._router.flow.dispatch()

    def _apply(self, peer: _Peer, event: Event, age: float) -> None:
        if isinstance(event, Booked):
            self._book(peer, event, late=age > LATE)
        elif isinstance(event, FirstToken):
            if booking := peer.bookings.get(event.serial):
                booking.request.late |= age > LATE
                booking.first_token()
        elif isinstance(event, Prefilled):
            if booking := peer.bookings.get(event.serial):
                booking.prefilled()
        elif isinstance(event, Ended):
            self._end(peer, event, late=age > LATE)
            if len(peer.ended) < MAX_BOOKINGS:
                peer.ended.add(event.serial)
        elif isinstance(event, StoredResponse):
            if endpoint := self._find(event.place):
                self._router.responses.adopt(event.key, endpoint)
        else:
            self._bind(event, age)

    def _book(self, peer: _Peer, event: Booked, *, late: bool) -> bool:
        """An endpoint that discovery has yet to show here is tried again with the next roll."""
        router, serial = self._router, event.serial
        if serial in peer.bookings or serial in peer.ended or self.bookings >= MAX_BOOKINGS:
            return False
        if (destination := self._find(event.claims[0].place)) is None:
            return False
        claims, stages = {destination: event.claims[0]}, {}
        for claim in event.claims[1:]:
            if claim.stage and (endpoint := self._find(claim.place)):
                claims[endpoint], stages[claim.stage] = claim, endpoint
        request = rebuild(event, claims, [named.plugin for named in router.policy.observers])
        request.late, request.arrived = late, router.clock()
        route = Route([destination], stages)
        peer.bookings[serial] = router.book_remote(request, route)
        self.bookings += 1
        return True

    def _end(self, peer: _Peer, event: Ended, *, late: bool) -> None:
        if booking := peer.bookings.pop(event.serial, None):
            self.bookings -= 1
            booking.request.late |= late
            booking.lease.status, booking.lease.chunks = event.status, event.chunks
            usage = Usage(event.prompt_tokens, event.output_tokens, event.cached_tokens)
            booking.release(complete=event.complete, usage=usage)

    def _release_all(self, peer: _Peer) -> None:
        for serial in list(peer.bookings):
            self._end(peer, Ended(serial, complete=True), late=True)

    def _bind(self, event: Session, age: float) -> None:
        home = self._find(event.place) if event.place else None
        if home or not event.place:
            for observer in (named.plugin for named in self._router.policy.observers):
                if isinstance(observer, Affinity) and observer.name == event.plugin:
                    observer.adopt(int.from_bytes(event.key), home, age)

    def _find(self, place: Place) -> Endpoint | None:
        endpoint = self._router.store.find(place[0])
        return endpoint if endpoint is not None and endpoint.uid == place[1] else None

    def _peer(self, name: str) -> _Peer:
        """A dead peer is remembered, so that its batches do not count again if the stream is read anew."""
        peer = self._peers[name] = self._peers.pop(name) if name in self._peers else _Peer()
        if len(self._peers) > MAX_PEERS:
            self._release_all(self._peers.pop(next(iter(self._peers))))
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
