"""All that the router knows of flow control, which is in `epp.flow_control`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from epp.core.booking import Booking
from epp.core.errors import Rejected
from epp.core.types import Request

Done = Callable[[Booking | Rejected], None]
"""Is given the result of a request's wait. It must not raise."""


@dataclass(slots=True, eq=False)
class Ticket:
    """A request that waits in the flow-control queue."""

    request: Request
    enqueued: float
    """When it began to wait."""
    size: int
    """Its body, in bytes."""
    order: tuple[float, int] = (0.0, 0)
    """Its rank from the ordering policy, then its place in the order of arrival. The lowest goes first."""
    base_model: str = ""
    """The base model of the endpoints that it waits for, if they list one. Tenants compete within one."""


class QueueOutcome(Enum):
    """How a wait ended. The values are upstream's `outcome` label."""

    DISPATCHED = "Dispatched"
    FULL = "RejectedCapacity"
    FULL_AND_NO_ENDPOINTS = "RejectedNoEndpoints"
    EXPIRED = "EvictedTTL"
    EXPIRED_WITH_NO_ENDPOINTS = "EvictedNoEndpoints"
    CANCELLED = "EvictedContextCancelled"
    SHUT_DOWN = "EvictedOther"


class Queue(Protocol):
    """Holds requests back, and calls `Router.place` for each when its turn has come."""

    enabled: bool
    """The config in force has flow control."""

    @property
    def waiting(self) -> Collection[Ticket]: ...

    def enter(self, request: Request, done: Done) -> Booking | Rejected | Ticket:
        """Returns the request's ticket if it has to wait, and otherwise the result."""

    def dispatch(self) -> None:
        """Called after anything that may have made room for a waiting request."""

    def waiting_for(self, model: str) -> int: ...
