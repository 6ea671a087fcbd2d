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
from epp.replication.outbox import MIN_INTERVAL_S, Outbox, delayed
from epp.replication.valkey import MAX_ENTRIES, EntryId, Location, Store, StoreError, StoreFull

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
"""How often snapshots are written and read."""
CATCH_UP_S = 15.0
"""The longest that a replica replays the stream for, when it starts or the store returns."""
HISTORY_BYTES = 16 << 20
"""The stream is trimmed to this size."""
_FIRST_SCRAPES_S = 2.0
_RETRY_S = 0.5
_ENTRIES_PER_READ = 64
_BATCHES_PER_WRITE = 16
_MAX_BUSY_S = 0.002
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
        self._store_clock_offset_s = 0.0
        """The store's clock minus ours."""
        self._entry_bytes: deque[int] = deque()
        """The size of each entry that the stream should keep."""
        self._history_bytes = 0
        self._needs_trim = False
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
            "sharing_reconciled": lambda: self._mirror.reconciled,
            "sharing_refused": lambda: self._mirror.refused,
        }

    async def run(self) -> None:
        """Writes and reads until it is cancelled. No trouble with the store ends it."""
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
        outbox, heartbeat_at = self._outbox, -math.inf
        while True:
            self._due.clear()
            try:
                # The snapshot goes first, or a reader could take a replica that has just booked for a dead one.
                if (now := self._clock()) - heartbeat_at >= HEARTBEAT_S or self._writer in self._errors:
                    await self._writer.heartbeat(outbox.name, outbox.snapshot(), outbox.open_bookings())
                    heartbeat_at = now
                await self._flush()
            except StoreError as error:
                if isinstance(error, StoreFull):
                    await self._halve_history()
                await self._failed(self._writer, error)
                continue
            self._recovered(self._writer)
            await asyncio.sleep(MIN_INTERVAL_S)
            if not outbox.pending:
                with suppress(TimeoutError):
                    async with asyncio.timeout(heartbeat_at + HEARTBEAT_S - self._clock()):
                        await self._due.wait()

    async def _flush(self) -> None:
        """Sends the batches that are due. A failed write is sent again, and readers skip any repeat."""
        now = self._clock()
        batches = [delayed(batch, now - taken) for taken, batch in self._unsent]
        while self._outbox.pending and len(batches) < _BATCHES_PER_WRITE:
            batches.append(batch := self._outbox.take())
            self._unsent.append((now, batch))
        if batches:
            await self._writer.publish(batches)
            self._unsent.clear()

    async def _halve_history(self) -> None:
        """Makes room in a store that has filled up before the stream reached `HISTORY_BYTES`."""
        for _ in range((len(self._entry_bytes) + 1) // 2):
            self._history_bytes -= self._entry_bytes.popleft()
        with suppress(StoreError):
            await self._writer.trim(len(self._entry_bytes))

    async def _read(self) -> None:
        await self._wait_for_pool()
        while True:
            try:
                if not self.ready or self._reader in self._errors:
                    await self._reconcile(CATCH_UP_S)
                    self._lag = None
                # After a catch-up, this clears what replicas that died long ago left in the history.
                await self._reconcile(HEARTBEAT_S)
                self._recovered(self._reader)
                if not self.ready:
                    self.ready = True
                    log.info("caught up with the shared store", extra=self.status())
                until = self._clock() + HEARTBEAT_S
                while (left := until - self._clock()) > 0:
                    if await self._follow(left) < _ENTRIES_PER_READ:
                        await asyncio.sleep(MIN_INTERVAL_S)
            except StoreError as error:
                self._mirror.release_all()
                self.ready, self._peers, self._lag = True, 0, None
                await self._failed(self._reader, error)

    async def _wait_for_pool(self) -> None:
        """Waits for discovery and the first scrapes, so that replayed prompts find endpoints and cache sizes."""
        while not self._pool.synced:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        until = self._clock() + _FIRST_SCRAPES_S
        while self._clock() < until and not all(e.metrics.engine for e in self._pool.endpoints):  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def _reconcile(self, timeout_s: float) -> None:
        """Reads every peer's snapshot, and then the stream up to that moment, so that the two agree."""
        store, mirror = self._reader, self._mirror
        found = await store.snapshots(self._outbox.name, mirror.peers_with_state())
        self._store_clock_offset_s = found.now - self._clock()
        if found.last < self._cursor:
            # This is another stream: the store began again, perhaps with another clock.
            self._cursor, self._history_bytes = (0, 0), 0
            self._entry_bytes.clear()
        until = self._clock() + timeout_s
        while self._cursor < found.last and await self._follow(0):
            if self._clock() > until and self._cursor < found.last:
                log.warning("too far behind the shared store, so some events are skipped")
                self._cursor = found.last
        for name, snapshot in found.by_peer.items():
            if mirror.reconcile(name, snapshot):
                mirror.restore(name, await store.open_bookings(name))
        dead = [name for name, snapshot in found.by_peer.items() if snapshot is None]
        self._peers = len(found.by_peer) - len(dead)
        if dead:
            await store.forget(dead)
        if self._needs_trim:
            await store.trim(len(self._entry_bytes))
            self._needs_trim = False

    async def _follow(self, wait_s: float) -> int:
        """Applies the stream's next entries, and returns how many there were."""
        entries = await self._reader.read(self._cursor, _ENTRIES_PER_READ, wait_s)
        busy_since = self._clock()
        for self._cursor, data in entries:
            if (now := self._clock()) - busy_since > _MAX_BUSY_S:
                await asyncio.sleep(0)
                busy_since = now = self._clock()
            self._lag = max(0.0, now + self._store_clock_offset_s - self._cursor[0] / 1000)
            self._mirror.apply(data, self._lag)
            self._count(len(data))
        return len(entries)

    def _count(self, size: int) -> None:
        """Tracks how many entries fit in `HISTORY_BYTES`, because the store can trim only by their number."""
        self._entry_bytes.append(size)
        self._history_bytes += size
        while self._history_bytes > HISTORY_BYTES or len(self._entry_bytes) > MAX_ENTRIES:
            self._history_bytes -= self._entry_bytes.popleft()
            self._needs_trim = True

    async def _failed(self, store: Store, error: StoreError) -> None:
        self._failures += 1
        known, self._errors[store] = bool(self._errors), str(error)
        if not known:
            message = (
                "the shared store is unavailable, so this replica routes on its own bookings and scrapes"
            )
            log.warning(message, extra={"store": str(self._location), "error": str(error)})
        await asyncio.sleep(_RETRY_S)

    def _recovered(self, store: Store) -> None:
        if self._errors.pop(store, None) is not None and not self._errors:
            log.info("the shared store is back", extra={"store": str(self._location)})
