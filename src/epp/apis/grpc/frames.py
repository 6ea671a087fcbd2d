"""Splits a gRPC body into its messages. Each has a flag for compression and a length before it."""

from struct import Struct

PREFIX = Struct(">BI")
MAX_MESSAGE_BYTES = 2 << 20
"""About 700,000 token ids. Decoding the worst message of this size holds other streams up for under 50 ms."""


class FrameReader:
    """Takes a body in chunks that are cut anywhere. It holds at most one message of `MAX_MESSAGE_BYTES`."""

    __slots__ = ("_held", "_skip")

    def __init__(self) -> None:
        self._held = bytearray()
        self._skip = 0
        """What is still to come of a message that cannot be read."""

    def feed(self, data: bytes) -> list[bytes | None]:
        """The messages that this chunk completes. None stands for one that is compressed or too large."""
        held = self._held
        skipped = min(self._skip, len(data))
        self._skip -= skipped
        held += data[skipped:]
        messages: list[bytes | None] = []
        at = 0
        while (start := at + PREFIX.size) <= len(held):
            compressed, size = PREFIX.unpack_from(held, at)
            end = start + size
            if compressed or size > MAX_MESSAGE_BYTES:
                messages.append(None)
                self._skip = max(0, end - len(held))
            elif end <= len(held):
                messages.append(bytes(held[start:end]))
            else:
                break
            at = end
        del held[:at]
        return messages
