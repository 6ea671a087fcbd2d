"""Keeps the bytes that calls buffer within the budget: first by pushing back, and only then by cutting calls.

A call may always send small messages, so tokens never wait here. A large one gets the window to arrive only
while the budget has room for its reply. A client that reads slowly thus slows its own model server down.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from epp.extproc.budget import Budget
from epp.extproc.transport.nghttp2 import frames
from epp.extproc.transport.nghttp2.limits import ServerLimits

if TYPE_CHECKING:
    from epp.extproc.transport.nghttp2.stream import Stream

log = logging.getLogger(__name__)


class Buffers:
    def __init__(
        self,
        budget: Budget,
        limits: ServerLimits,
        max_message: int,
        streams: Callable[[], Iterable["Stream"]],
    ) -> None:
        self.free_bytes = max(budget.limit, 2 * max_message)
        """What may still be buffered before a call is cut."""
        self.unread: set[Stream] = set()
        """The calls with unsent replies that have read nothing since the timer was set."""
        self._budget = budget
        self._limits = limits
        self._streams = streams
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[Stream, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def hold(self, *, partial: int = 0, unsent: int = 0) -> None:
        """Counts more buffered bytes. Over the limit, the calls that hold the most are cancelled."""
        self._budget.partial += partial
        self._budget.unsent += unsent
        self.free_bytes -= partial + unsent
        while self.free_bytes < 0:
            _cut(max(self._streams(), key=lambda stream: stream.held_bytes), "buffers are full")

    def release(self, *, partial: int = 0, unsent: int = 0) -> None:
        self._budget.partial -= partial
        self._budget.unsent -= unsent
        self.free_bytes += partial + unsent
        if self._waiting and self._budget.has_room_for_replies:
            self._loop.call_soon(self._wake)

    def let_in(self, stream: "Stream") -> bool:
        """Whether the call's large message may come. If not, `offer_window` is called when it may."""
        if self._budget.has_room_for_replies:
            return True
        self._waiting[stream] = None
        self._set_timer()
        return False

    def forget(self, stream: "Stream") -> None:
        self._waiting.pop(stream, None)
        self.unread.discard(stream)

    def _wake(self) -> None:
        while self._waiting and self._budget.has_room_for_replies:
            del self._waiting[stream := next(iter(self._waiting))]
            stream.offer_window()

    def _set_timer(self) -> None:
        if self._waiting and self._timer is None:
            self.unread = {stream for stream in self._streams() if stream.unsent_bytes}
            self._timer = self._loop.call_later(self._limits.patience_s, self._lose_patience)

    def _lose_patience(self) -> None:
        unread, self.unread, self._timer = self.unread, set(), None
        for stream in unread if self._waiting else ():
            _cut(stream, "its client has stopped reading, and others wait for its memory")
        self._wake()
        self._set_timer()


def _cut(stream: "Stream", reason: str) -> None:
    log.warning(
        "cutting a stream; see --max-buffered-bytes", extra={"reason": reason, "bytes": stream.held_bytes}
    )
    stream.cancel(frames.ENHANCE_YOUR_CALM)
