"""The one count of the memory that traffic holds, against `--max-buffered-bytes`."""

from dataclasses import dataclass

from epp.core.types import Request

_MIN_CHUNK_BYTES = 4096
_ROUTED_BYTES = 8 << 10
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


class Holding:
    """One request's part of the budget: first its body, and then what it keeps until it ends."""

    __slots__ = ("_budget", "_routed_bytes", "body_bytes", "chunks")

    def __init__(self, budget: Budget) -> None:
        self.chunks: list[bytes] = []
        """The body, until it is joined."""
        self.body_bytes = self._routed_bytes = 0
        self._budget = budget

    def add(self, data: bytes) -> None:
        chunks = self.chunks
        if chunks and len(chunks[-1]) + len(data) < _MIN_CHUNK_BYTES:
            # Held one by one, tiny chunks would take many times the bytes that they count for.
            chunks[-1] += data
        else:
            chunks.append(data)
        self.body_bytes += len(data)
        self._budget.bodies += len(data)

    def drop_body(self) -> None:
        self._budget.bodies -= self.body_bytes
        self.chunks, self.body_bytes = [], 0

    def keep(self, request: Request | None) -> None:
        """Counts what a routed request holds now, in place of what it held before. None is nothing."""
        size = 0
        if request is not None:
            size = _ROUTED_BYTES + sum(map(len, request.headers.values())) + sum(map(len, request.prompts))
        self._budget.routed += size - self._routed_bytes
        self._routed_bytes = size
