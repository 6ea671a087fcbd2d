"""The sending half of a connection: what is ready to be written, and whose turn it is."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Protocol

from epp.extproc.transport.nghttp2 import frames
from epp.extproc.transport.nghttp2.limits import ServerLimits
from epp.extproc.transport.nghttp2.session import Session

_WRITE_BYTES = 1 << 20
"""The most queued bytes in one write, so that a large body cannot monopolise the socket or the loop."""
_TURN_BYTES = 256 << 10


class Sender(Protocol):
    def take_turn(self, most: int) -> int:
        """Moves up to `most` queued bytes to `out`, and returns how many."""


class Writer:
    __slots__ = (
        "_flush",
        "_loop",
        "flush_scheduled",
        "max_direct_bytes",
        "out",
        "session",
        "waiting",
        "window",
    )

    def __init__(self, limits: ServerLimits, flush: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._flush = flush
        self.out: list[bytes | memoryview] = []
        self.session = Session(limits, self.out)
        self.window = frames.DEFAULT_WINDOW
        self.max_direct_bytes = frames.MAX_PAYLOAD
        """The largest reply that may go straight to `out`: none while the socket is full."""
        self.waiting: deque[Sender] = deque()
        self.flush_scheduled = False
        """A flush is scheduled, or the read that is being handled will end with one."""

    def flush_soon(self) -> None:
        if not self.flush_scheduled:
            self.flush_scheduled = True
            self._loop.call_soon(self._flush)

    def serve_waiting(self) -> bool:
        """Lets the waiting streams send, round-robin. Returns True if more could be sent after this write."""
        waiting = self.waiting
        room = _WRITE_BYTES if self.max_direct_bytes else 0
        while waiting and room > 0 and self.window > 0:
            room -= waiting.popleft().take_turn(min(_TURN_BYTES, self.window))
        return bool(waiting and self.max_direct_bytes and self.window > 0)
