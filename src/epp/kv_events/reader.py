"""Reads the sockets in rounds. A round has a budget, and a socket that stays behind loses its messages."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from epp.apis.steps import Steps
from epp.core.types import Clock
from epp.kv_events import wire
from epp.kv_events.feed import Feed, Totals
from epp.kv_events.sockets import QUEUED_MESSAGES, Sockets, Subscription

_ROUND_BUDGET_S = 0.015
_MAX_BEHIND_S = 1.0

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
        spent_s, resumed_at = 0.0, perf_counter()
        for subscription in list(self._unread):
            if subscription.closed:
                continue
            source, now = self._sources[subscription], self._clock()
            shed = now > source.behind_since + _MAX_BEHIND_S
            source.behind_since = min(now, source.behind_since)
            if spent_s > _ROUND_BUDGET_S:
                continue
            self._unread[subscription] = self._unread.pop(subscription)
            left = QUEUED_MESSAGES if source.feed else math.inf
            while left and spent_s <= _ROUND_BUDGET_S and not subscription.closed:
                if (frames := subscription.receive()) is None:
                    del self._unread[subscription]
                    source.behind_since = math.inf
                    break
                left -= 1
                for _ in self._take(frames, source.feed, shed):
                    spent_s += perf_counter() - resumed_at
                    yield
                    resumed_at = perf_counter()

    def _take(self, frames: list[bytes], feed: Feed | None, shed: bool) -> Steps[None]:
        """Applies one message, in at least one step."""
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
            for part in batch[1]:
                feed.apply(part)
                yield
            return
        yield

    def _drop(self, reason: str, feed: Feed | None) -> None:
        """With no feed, the loss shows as a gap at the sender's next message."""
        self._totals.dropped[reason] += 1
        if feed:
            feed.fall_back(reason)
