"""Reads the sockets in rounds. A round has a budget, and a socket that stays behind loses its messages."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from time import perf_counter, thread_time

from epp.apis.steps import Steps
from epp.core.types import Clock
from epp.kv_events import wire
from epp.kv_events.feed import Feed, Totals
from epp.kv_events.sockets import QUEUED_MESSAGES, Sockets, Subscription

_ROUND_BUDGET_S = 0.03
"""Of CPU, which is about a quarter of a core with the pause between two rounds."""
_MAX_BEHIND_S = 2.0
_STEP_BYTES = 8 << 10
"""Small messages share a step, up to this size together."""

FindFeed = Callable[[bytes, int | None], Feed | None]
"""Finds the feed of a message on the listening socket, by its topic and its rank."""


@dataclass(slots=True)
class _Source:
    feed: Feed | None
    """None for the listening socket, which carries many."""
    behind_since: float = math.inf


class Reader:
    def __init__(self, clock: Clock, totals: Totals, find: FindFeed) -> None:
        self._clock = clock
        self._totals = totals
        self._find = find
        self._sockets = Sockets()
        self._sources: dict[Subscription, _Source] = {}
        self._unread: dict[Subscription, None] = {}
        """Those that may hold messages, the longest waiting first."""
        self._fed: set[Feed] = set()
        self._spent = False

    def open(self, host: str, port: int, topic: str, feed: Feed | None) -> Subscription:
        """Dials the feed's publisher. With no feed, it listens for publishers. Raises `OSError`."""
        subscription = self._sockets.open(host, port, topic, listen=feed is None)
        self._sources[subscription] = _Source(feed)
        return subscription

    def close(self, subscription: Subscription) -> None:
        del self._sources[subscription]
        self._unread.pop(subscription, None)
        self._sockets.close(subscription)

    def close_all(self) -> None:
        self._sources.clear()
        self._unread.clear()
        self._sockets.close_all()

    def has_work(self) -> bool:
        self._unread.update(dict.fromkeys(self._sockets.signalled()))
        return bool(self._unread)

    def round(self) -> Steps[None]:
        """Reads what `has_work` found, until the budget is spent. Sockets may close between its steps."""
        spent_s, resumed_at, cpu_before_s, now = 0.0, perf_counter(), thread_time(), self._clock()
        for subscription in self._unread:
            source = self._sources[subscription]
            source.behind_since = min(now, source.behind_since)
        for subscription in list(self._unread):
            for _ in self._read(subscription):
                while self._fed:
                    self._fed.pop().flush()
                spent_s += perf_counter() - resumed_at
                yield
                resumed_at = perf_counter()
                # Steps seem longer on a crowded node, and the thread's CPU includes the tokens between them.
                self._spent = spent_s > _ROUND_BUDGET_S and thread_time() > cpu_before_s + _ROUND_BUDGET_S
            if self._spent:
                break
        self._spent = False

    def _read(self, subscription: Subscription) -> Steps[None]:
        if not (source := self._sources.get(subscription)):
            return
        shed, size = self._clock() > source.behind_since + _MAX_BEHIND_S, 0
        self._unread[subscription] = self._unread.pop(subscription)
        for _ in range(QUEUED_MESSAGES) if source.feed else count():
            if (frames := subscription.receive()) is None:
                del self._unread[subscription]
                source.behind_since = math.inf
                break
            size += 256 + (len(frames[2]) if frames else 0)
            if message := self._open_message(frames, source.feed, shed):
                for part in message[1]:
                    message[0].add(part)
                    self._fed.add(message[0])
                    if size > wire.PART_BYTES:
                        yield
            if size > _STEP_BYTES:
                size = 0
                yield
                if self._spent or subscription not in self._sources:
                    return
        yield

    def _open_message(
        self, frames: list[bytes], feed: Feed | None, shed: bool
    ) -> tuple[Feed, Iterable[list[wire.Event]]] | None:
        """The message's feed and its events. None if it is dropped."""
        if not frames or len(frames[1]) != 8:
            self._drop("malformed", feed)
        elif shed or len(frames[2]) > wire.MAX_BYTES:
            self._drop("flood" if shed else "oversized", feed or self._find(frames[0], None))
        elif (batch := wire.decode(frames[2])) is None:
            self._drop("malformed", feed or self._find(frames[0], None))
        elif (feed := feed or self._find(frames[0], batch[0])) is None:
            self._drop("unknown_endpoint", None)
        else:
            feed.begin(int.from_bytes(frames[1]))
            return feed, batch[1]
        return None

    def _drop(self, reason: str, feed: Feed | None) -> None:
        """With no feed, the loss shows as a gap at the sender's next message."""
        self._totals.dropped[reason] += 1
        if feed:
            feed.fall_back(reason)
