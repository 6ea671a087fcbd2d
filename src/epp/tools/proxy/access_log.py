"""Carries Envoy's access log to this process's standard output.

Envoy would open /dev/stdout anew, which fails under systemd, and it buffers without limit if nobody reads.
"""

import logging
import os
import threading

from epp.telemetry.writer import Descriptor, LineWriter

log = logging.getLogger(__name__)

_MAX_BACKLOG_BYTES = 2 << 20
_MAX_LINE_BYTES = 4096
_FLUSH_TIMEOUT_S = 1.0


class AccessLog:
    """Copies lines from `pipe` to the descriptor `output`, and drops those that it is too slow to take."""

    def __init__(self, output: int) -> None:
        reading, self.pipe = os.pipe()
        self._writer = LineWriter(Descriptor(output).write, _MAX_BACKLOG_BYTES)
        self._reader = threading.Thread(target=self._read, args=[reading], daemon=True)
        self._reader.start()

    @property
    def dropped(self) -> int:
        return self._writer.dropped

    def close(self) -> None:
        """Call it once Envoy has ended."""
        os.close(self.pipe)
        self._reader.join(_FLUSH_TIMEOUT_S)
        self._writer.close(_FLUSH_TIMEOUT_S)
        if self.dropped:
            log.warning("access log lines were dropped", extra={"lines": self.dropped})

    def _read(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb") as pipe:
            while line := pipe.readline(_MAX_LINE_BYTES):
                self._writer.put(line, len(line))
