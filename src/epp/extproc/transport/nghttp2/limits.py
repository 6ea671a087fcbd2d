"""Bounds on the connections, calls and memory that clients can make the server hold."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ServerLimits:
    connections: int = 4096
    streams: int = 100_000
    """Open calls, over all connections."""
    header_bytes: int = 64 << 10
    """The metadata of one call, counted as HTTP/2 does."""
    stream_window: int = 64 << 10
    """What a call may send ahead. A larger message has to be let in, once the call has been answered."""
    upload_window: int = 256 << 10
    """The same for a call that has used half of that before its first reply."""
    connection_window: int = 2 << 20
    """It bounds the work between two turns of the event loop, and it must fit in the kernel's buffers: if a
    stall fills those, Envoy has to queue its resets, and after 1,000 it closes the connection under every stream."""
    reply_bytes: int = 16 << 10
    """A call with more than this waiting to be sent is given no further window."""
    patience_s: float = 30.0
    """While others wait for room, a call that reads none of its replies for this long is cancelled."""
    handshake_timeout_s: float = 30.0
    """The time that a client has for the TLS handshake, and again for its first HTTP/2 frame."""

    @property
    def header_block_bytes(self) -> int:
        """Metadata over `header_bytes` fails its call. Metadata over this may close the whole connection."""
        return 16 * self.header_bytes
