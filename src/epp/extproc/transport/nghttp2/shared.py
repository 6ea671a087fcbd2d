"""What the connections of one server have in common."""

import logging
import mmap
from typing import TYPE_CHECKING

from epp.extproc.transport.interface import Listen
from epp.extproc.transport.nghttp2 import frames
from epp.extproc.transport.nghttp2.limits import ServerLimits
from epp.extproc.transport.nghttp2.session import Fields

if TYPE_CHECKING:
    from epp.extproc.transport.nghttp2.connection import Connection

log = logging.getLogger(__name__)

RESPONSE = {b":status": b"200", b"content-type": b"application/grpc", b"grpc-accept-encoding": b"identity"}
_READ_BYTES = 1 << 20


class ServerState:
    def __init__(self, listen: Listen, limits: ServerLimits) -> None:
        self.limits = limits
        self.max_message = listen.max_message_bytes
        self.methods = {path.encode(): method for path, method in listen.methods.items()}
        self.connections: set[Connection] = set()
        self.streams = 0
        self.free_bytes = max(limits.buffered_bytes, 2 * listen.max_message_bytes)
        """Room for partial messages and queued replies."""
        self.draining = False
        # Each read is handled in full before the next begins, so one buffer serves every connection.
        # Slicing `buffer` copies to bytes; slicing `view` does not copy.
        self.buffer = mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE)
        self.view = memoryview(self.buffer)
        self.response = Fields(RESPONSE)
        self.success = Fields({b"grpc-status": b"0"})

    def hold(self, size: int) -> None:
        """Counts `size` more buffered bytes. Over the limit, the calls that hold the most are cancelled."""
        self.free_bytes -= size
        while self.free_bytes < 0:
            streams = (stream for connection in self.connections for stream in connection.streams.values())
            largest = max(streams, key=lambda stream: stream.held_bytes)
            log.warning("buffers are full: cancelling the largest call", extra={"bytes": largest.held_bytes})
            largest.cancel(frames.ENHANCE_YOUR_CALM)
