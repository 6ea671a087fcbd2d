"""Carries Envoy's access log to this process's standard output.

Envoy would open /dev/stdout anew, which fails under systemd, and it buffers without limit if nobody reads.
"""

import logging
import os
import queue
import threading
from contextlib import suppress

log = logging.getLogger(__name__)

_MAX_WAITING_LINES = 10_000
_MAX_LINE_BYTES = 4096
_FLUSH_TIMEOUT_S = 1.0


class AccessLog:
    """Copies lines from `pipe` to the descriptor `output`, and drops those that it is too slow to take."""

    def __init__(self, output: int) -> None:
        reading, self.pipe = os.pipe()
        self.dropped = 0
        self._lines: queue.Queue[bytes] = queue.Queue(_MAX_WAITING_LINES)
        self._writer = threading.Thread(target=self._write, args=[output], daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, args=[reading], daemon=True).start()

    def close(self) -> None:
        """Call it once Envoy has ended."""
        os.close(self.pipe)
        self._writer.join(_FLUSH_TIMEOUT_S)
        if self.dropped:
            log.warning("access log lines were dropped", extra={"lines": self.dropped})

    def _read(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb") as pipe:
            while line := pipe.readline(_MAX_LINE_BYTES):
                try:
                    self._lines.put_nowait(line)
                except queue.Full:
                    self.dropped += 1
        self._lines.put(b"")

    def _write(self, descriptor: int) -> None:
        while line := self._lines.get():
            # Serving goes on when the log's reader has gone, or its disk is full.
            with suppress(OSError):
                os.write(descriptor, line)
