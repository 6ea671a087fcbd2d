"""Writes lines from a thread, so that a full pipe or a slow disk never holds up a token."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

MAX_BACKLOG_BYTES = 4 << 20
_ENTRY_BYTES = 128
"""The memory that an entry takes in the queue, besides its own size."""


class LineWriter(Generic[T]):
    """Passes entries to `write` in order. Those that do not fit in the backlog are dropped and counted.

    So are those for which `write` raises `OSError`. Only one thread at a time may call `put`.
    """

    def __init__(self, write: Callable[[T], None], max_bytes: int = MAX_BACKLOG_BYTES) -> None:
        self._write = write
        self._max_bytes = max_bytes
        self._queue: SimpleQueue[tuple[T, int] | None] = SimpleQueue()
        # Only one thread changes each of these, so none needs a lock.
        self._bytes_in = self._bytes_out = self._refused = self._failed = 0
        self._thread = threading.Thread(target=self._write_all, name="line writer", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._refused + self._failed

    def put(self, entry: T, size: int) -> bool:
        """Returns whether the entry was taken. `size` is the memory that it holds."""
        if self._bytes_in - self._bytes_out > self._max_bytes:
            self._refused += 1
            return False
        self._bytes_in += size + _ENTRY_BYTES
        self._queue.put((entry, size + _ENTRY_BYTES))
        return True

    def close(self, timeout_s: float = 2.0) -> bool:
        """Waits for the backlog to be written. Returns whether it was."""
        self._queue.put(None)
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _write_all(self) -> None:
        while item := self._queue.get():
            try:
                self._write(item[0])
            except OSError:
                self._failed += 1
            self._bytes_out += item[1]
            del item


class Descriptor:
    """Writes whole lines to a file descriptor.

    It has no buffer, because Python cannot exit while a blocked thread holds the lock of one.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self._mid_line = False

    def write(self, line: bytes) -> None:
        if self._mid_line:
            # A full disk cut the last line short. That must not spoil this one too.
            line = b"\n" + line
        while line:
            line = line[os.write(self.number, line) :]
            self._mid_line = bool(line)
