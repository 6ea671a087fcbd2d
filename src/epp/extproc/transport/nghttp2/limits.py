"""Bounds on the connections, calls and memory that clients can make the server hold."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ServerLimits:
    connections: int = 4096
    streams: int = 100_000
    """Open calls, over all connections."""
    header_bytes: int = 64 << 10
    """The metadata of one call, counted as HTTP/2 does."""
    stream_window: int = 1 << 20
    connection_window: int = 32 << 20
    reply_bytes: int = 1 << 20
    """A call with more than this waiting to be sent is given no further window."""
    buffered_bytes: int = 512 << 20
    """Partial messages and unsent replies, over all calls, or two of the largest messages if that is more.
    Past it, the call that holds the most is cancelled."""
    handshake_timeout_s: float = 30.0
    """The time that a client has for the TLS handshake, and again for its first HTTP/2 frame."""

    @property
    def header_block_bytes(self) -> int:
        """Metadata over `header_bytes` fails its call. Metadata over this may close the whole connection."""
        return 16 * self.header_bytes
