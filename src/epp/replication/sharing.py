"""Carries the outbox to the store, and the store to the mirror. No pick waits for either."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from epp.config.options import Settings
from epp.core.router import Router
from epp.replication.mirror import Mirror
from epp.replication.outbox import PACE, Outbox, delayed
from epp.replication.valkey import MAX_ENTRIES, EntryId, Location, Store, StoreError, StoreFull

log = logging.getLogger(__name__)

BEAT = 1.0
"""How often rolls are written and read."""
CATCH_UP = 15.0
HISTORY_BYTES = 16 << 20
_FIRST_SCRAPES = 2.0
_RETRY = 0.5
_ENTRIES_PER_READ = 64
_BATCHES_PER_WRITE = 16
_TURN = 0.002
"""How long tokens may wait while a backlog is applied."""


class Sharing:
    def __init__(self, settings: Settings, router: Router, outbox: Outbox) -> None:
        self.ready = False
        """It has caught up, or has given up waiting."""
        self._location = Location.parse(
            settings.shared_state_url, settings.shared_state_password_file, settings.shared_state_ca_file
        )
        self._pool, self._clock = router.store, router.clock
        self._writer, self._reader = (
            Store(self._location, self._pool.namespace, self._pool.name) for _ in range(2)
        )
        self._outbox = outbox
        self._unsent: list[tuple[float, bytes]] = []
        """The batches of a write that has not succeeded, and when each was taken."""
        self._mirror = Mirror(outbox.name, router)
        self._errors: dict[Store, str] = {}
        self._failures = 0
        self._peers = 0
        self._lag: float | None = None
        self._cursor: EntryId = (0, 0)
        self._store_clock = 0.0
        """What to add to ours."""
        self._sizes: deque[int] = deque()
        """Those of the entries that the stream should keep."""
        self._history_bytes = 0
        self._overfull = False
        self._due = asyncio.Event()
        outbox.wake = self._due.set

    def status(self) -> dict[str, Any]:
        error = next(iter(self._errors.values()), None)
        return {
            "state": "alone" if error else "sharing" if self.ready else "catching-up",
            "store": str(self._location),
            "error": error,
            "peers": self._peers,
            "remote_requests": self._mirror.bookings,
            "lag_seconds": None if self._lag is None else round(self._lag, 4),
        }

    def metrics(self) -> dict[str, Callable[[], Any]]:
        """How to read each metric, by its key in `telemetry/series.py`."""
        return {
            "sharing_up": lambda: self.ready and not self._errors,
            "sharing_peers": lambda: self._peers,
            "sharing_remote_requests": lambda: self._mirror.bookings,
            "sharing_lag": lambda: self._lag,
            "sharing_store_errors": lambda: self._failures,
            "sharing_applied": lambda: self._mirror.applied,
            "sharing_dropped": lambda: self._outbox.dropped,
            "sharing_reconciled": lambda: self._mirror.mended,
            "sharing_refused": lambda: self._mirror.refused,
        }

    async def run(self) -> None:
        """For the life of the process. No trouble with the store ends it."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._write())
                group.create_task(self._read())
        finally:
            with suppress(StoreError):
                if not self._errors:
                    await self._flush()
                    await self._writer.leave(self._outbox.name)
            await self._writer.close()
            await self._reader.close()

    async def _write(self) -> None:
        outbox, renewed = self._outbox, -math.inf
        while True:
            self._due.clear()
            try:
                # The roll goes first, or a reader could take a replica that has just booked for a dead one.
                if (now := self._clock()) - renewed >= BEAT or self._writer in self._errors:
                    await self._writer.renew(outbox.name, outbox.roll(), outbox.open_bookings())
                    renewed = now
                await self._flush()
            except StoreError as error:
                if isinstance(error, StoreFull):
                    await self._halve_history()
                await self._failed(self._writer, error)
                continue
            self._recovered(self._writer)
            await asyncio.sleep(PACE)
            if not outbox.pending:
                with suppress(TimeoutError):
                    async with asyncio.timeout(renewed + BEAT - self._clock()):
                        await self._due.wait()

    async def _flush(self) -> None:
        """A write that failed may have got through. Readers know a repeat by its number."""
        now = self._clock()
        batches = [delayed(batch, now - taken) for taken, batch in self._unsent]
        while self._outbox.pending and len(batches) < _BATCHES_PER_WRITE:
            batches.append(batch := self._outbox.take())
            self._unsent.append((now, batch))
        if batches:
            await self._writer.publish(batches)
            self._unsent.clear()

    async def _halve_history(self) -> None:
        """Nothing else would free a store that is full before the history reaches its own bound."""
        for _ in range((len(self._sizes) + 1) // 2):
            self._history_bytes -= self._sizes.popleft()
        with suppress(StoreError):
            await self._writer.trim(len(self._sizes))

    async def _read(self) -> None:
        await self._know_the_pool()
        while True:
            try:
                if not self.ready or self._reader in self._errors:
                    await self._beat(CATCH_UP)
                    self._lag = None
                # After a catch-up, this beat clears what replicas that died long ago left in the history.
                await self._beat(BEAT)
                self._recovered(self._reader)
                if not self.ready:
                    self.ready = True
                    log.info("caught up with the shared store", extra=self.status())
                until = self._clock() + BEAT
                while (left := until - self._clock()) > 0:
                    if await self._follow(left) < _ENTRIES_PER_READ:
                        await asyncio.sleep(PACE)
            except StoreError as error:
                self._mirror.let_go()
                self.ready, self._peers, self._lag = True, 0, None
                await self._failed(self._reader, error)

    async def _know_the_pool(self) -> None:
        """History is of use only for known endpoints, and a scrape says how much of it each can hold."""
        while not self._pool.synced:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        until = self._clock() + _FIRST_SCRAPES
        while self._clock() < until and not all(e.metrics.engine for e in self._pool.endpoints):  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def _beat(self, patience: float) -> None:
        """Reads every peer's roll, and then the stream up to that moment, so that the two agree."""
        store, mirror = self._reader, self._mirror
        survey = await store.survey(self._outbox.name, mirror.holders())
        self._store_clock = survey.now - self._clock()
        if survey.last < self._cursor:
            # This is another stream: the store began again, perhaps with another clock.
            self._cursor, self._history_bytes = (0, 0), 0
            self._sizes.clear()
        until = self._clock() + patience
        while self._cursor < survey.last and await self._follow(0):
            if self._clock() > until and self._cursor < survey.last:
                log.warning("too far behind the shared store, so some events are skipped")
                self._cursor = survey.last
        for name, roll in survey.rolls.items():
            if mirror.check(name, roll):
                mirror.restore(name, await store.open_bookings(name))
        dead = [name for name, roll in survey.rolls.items() if roll is None]
        self._peers = len(survey.rolls) - len(dead)
        if dead:
            await store.forget(dead)
        if self._overfull:
            await store.trim(len(self._sizes))
            self._overfull = False

    async def _follow(self, wait: float) -> int:
        entries = await self._reader.read(self._cursor, _ENTRIES_PER_READ, wait)
        turn = self._clock()
        for self._cursor, data in entries:
            if (now := self._clock()) - turn > _TURN:
                await asyncio.sleep(0)
                turn = now = self._clock()
            self._lag = max(0.0, now + self._store_clock - self._cursor[0] / 1000)
            self._mirror.apply(data, self._lag)
            self._count(len(data))
        return len(entries)

    def _count(self, size: int) -> None:
        """The store trims by entries. Every reader sees their sizes, and so knows how many fit."""
        self._sizes.append(size)
        self._history_bytes += size
        while self._history_bytes > HISTORY_BYTES or len(self._sizes) > MAX_ENTRIES:
            self._history_bytes -= self._sizes.popleft()
            self._overfull = True

    async def _failed(self, store: Store, error: StoreError) -> None:
        self._failures += 1
        known, self._errors[store] = bool(self._errors), str(error)
        if not known:
            message = "the shared store is unavailable, so this replica routes on its own books and scrapes"
            log.warning(message, extra={"store": str(self._location), "error": str(error)})
        await asyncio.sleep(_RETRY)

    def _recovered(self, store: Store) -> None:
        if self._errors.pop(store, None) is not None and not self._errors:
            log.info("the shared store is back", extra={"store": str(self._location)})
