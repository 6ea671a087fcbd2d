"""What the connections of one server have in common."""

import logging
import mmap
from typing import TYPE_CHECKING

from epp.extproc.transport.interface import Listen
from epp.extproc.transport.nghttp2 import frames
from epp.extproc.transport.nghttp2.limits import Limits
from epp.extproc.transport.nghttp2.session import Fields

if TYPE_CHECKING:
    from epp.extproc.transport.nghttp2.connection import Connection

log = logging.getLogger(__name__)

RESPONSE = {b":status": b"200", b"content-type": b"application/grpc", b"grpc-accept-encoding": b"identity"}
_READ_BYTES = 1 << 20


class Shared:
    def __init__(self, listen: Listen, limits: Limits) -> None:
        self.limits = limits
        self.max_message = listen.max_message_bytes
        self.methods = {path.encode(): method for path, method in listen.methods.items()}
        self.connections: set[Connection] = set()
        self.streams = 0
        self.free = max(limits.buffered_bytes, 2 * listen.max_message_bytes)
        """Room for partial messages and queued replies."""
        self.draining = False
        # A read is dealt with in full before the next begins, so one buffer serves every connection.
        # Slices of the map are bytes, and those of the view are not copies.
        self.buffer = mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE)
        self.view = memoryview(self.buffer)
        self.response = Fields(RESPONSE)
        self.success = Fields({b"grpc-status": b"0"})

    def hold(self, size: int) -> None:
        self.free -= size
        while self.free < 0:
            streams = (stream for connection in self.connections for stream in connection.streams.values())
            largest = max(streams, key=lambda stream: stream.held)
            log.warning("buffers are full: cancelling the largest call", extra={"bytes": largest.held})
            largest.cancel(frames.ENHANCE_YOUR_CALM)
