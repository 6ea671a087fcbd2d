"""What the connections of one server have in common."""

import mmap
from typing import TYPE_CHECKING

from epp.extproc.transport.interface import Listen
from epp.extproc.transport.nghttp2.buffers import Buffers
from epp.extproc.transport.nghttp2.limits import ServerLimits
from epp.extproc.transport.nghttp2.session import Fields

if TYPE_CHECKING:
    from epp.extproc.transport.nghttp2.connection import Connection

RESPONSE = {b":status": b"200", b"content-type": b"application/grpc", b"grpc-accept-encoding": b"identity"}
RESPONSE_HPACK = b"\x88\x0f\x10\x10application/grpc\x00\x14grpc-accept-encoding\x08identity"
_READ_BYTES = 1 << 20


class ServerState:
    def __init__(self, listen: Listen, limits: ServerLimits) -> None:
        self.limits = limits
        self.max_message = listen.max_message_bytes
        self.methods = {path.encode(): method for path, method in listen.methods.items()}
        self.overloaded = listen.overloaded
        self.refusals = {path.encode(): refusal for path, refusal in listen.refusals.items()}
        self.connections: set[Connection] = set()
        self.streams = 0
        self.buffers = Buffers(
            listen.budget,
            limits,
            listen.max_message_bytes,
            lambda: (stream for connection in self.connections for stream in connection.streams.values()),
        )
        self.draining = False
        # Each read is handled in full before the next begins, so one buffer serves every connection.
        # Slicing `buffer` copies to bytes; slicing `view` does not copy.
        self.buffer = mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE)
        self.view = memoryview(self.buffer)
        self.response = Fields(RESPONSE, RESPONSE_HPACK)
        self.success = Fields({b"grpc-status": b"0"})
