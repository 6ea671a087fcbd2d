"""The sending half of a connection: what is ready to be written, and whose turn it is."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Protocol

from epp.extproc.transport.nghttp2 import frames
from epp.extproc.transport.nghttp2.limits import Limits
from epp.extproc.transport.nghttp2.session import Session

_WRITE_BYTES = 1 << 20
"""Of queued replies in one write, so that a large body does not keep the socket or the loop to itself."""
_TURN_BYTES = 256 << 10


class Sender(Protocol):
    def take_turn(self, most: int) -> int:
        """Moves up to `most` queued bytes to `out`, and says how many."""


class Writer:
    __slots__ = ("_flush", "_loop", "due", "largest", "out", "session", "waiting", "window")

    def __init__(self, limits: Limits, flush: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._flush = flush
        self.out: list[bytes | memoryview] = []
        self.session = Session(limits, self.out)
        self.window = frames.DEFAULT_WINDOW
        self.largest = frames.MAX_PAYLOAD
        """The largest reply that may go straight to `out`: none while the socket is full."""
        self.waiting: deque[Sender] = deque()
        self.due = False
        """A flush is coming."""

    def flush_soon(self) -> None:
        if not self.due:
            self.due = True
            self._loop.call_soon(self._flush)

    def share_out(self) -> bool:
        """Gives the waiting streams turns. True if more could be sent after this write."""
        waiting = self.waiting
        room = _WRITE_BYTES if self.largest else 0
        while waiting and room > 0 and self.window > 0:
            room -= waiting.popleft().take_turn(min(_TURN_BYTES, self.window))
        return bool(waiting and self.largest and self.window > 0)
