"""The one count of the memory that traffic holds, against `--max-buffered-bytes`."""

from dataclasses import dataclass

ROUTED_REQUEST_BYTES = 8 << 10
"""About what an open request holds once it is routed, besides its headers and its prompt."""


@dataclass(slots=True)
class Budget:
    """New uploads are refused while the total is over the limit. Responses are slowed down sooner."""

    limit: int = 512 << 20
    bodies: int = 0
    """Request bodies that are being uploaded, read or queued."""
    routed: int = 0
    """Requests that have been forwarded, and have not ended."""
    partial: int = 0
    """gRPC messages that have not arrived in full."""
    unsent: int = 0
    """Replies that the proxy has not read, and large chunks that were let in to become replies."""

    @property
    def total(self) -> int:
        return self.bodies + self.routed + self.partial + self.unsent

    @property
    def has_room_for_replies(self) -> bool:
        """Whether another large chunk may be let in. Slow readers get half, so that new requests still fit."""
        return self.unsent < self.limit // 2

    def by_kind(self) -> dict[str, int]:
        return {"bodies": self.bodies, "routed": self.routed, "partial": self.partial, "unsent": self.unsent}
