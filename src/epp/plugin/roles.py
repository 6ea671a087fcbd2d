"""The roles that are called from outside the core: by other plugins, the queue or an adapter.

Those that the router itself calls are in `core/roles.py`. A class has a role if it has that role's methods.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from epp.core.queue import Ticket
from epp.core.types import Endpoint, Request, Usage

# For other plugins

AGENT_SESSION_HEADERS = ("x-claude-code-session-id", "x-session-affinity", "session-id", "session_id")
"""The headers in which coding agents name their session."""


@runtime_checkable
class Decider(Protocol):
    def splits(self, request: Request, decoder: Endpoint) -> bool:
        """Whether to run a stage, such as the prefill, on another endpoint than the one that decodes."""


@runtime_checkable
class SessionSource(Protocol):
    def session_id(self, request: Request) -> str:
        """The session that the request belongs to; empty if it has none."""


# Flow control


@runtime_checkable
class Ordering(Protocol):
    def rank(self, ticket: Ticket) -> float:
        """The request's place in its flow. The lowest goes first; of equals, the earliest to arrive."""


@runtime_checkable
class Fairness(Protocol):
    """Orders the flows of one priority. A flow is the waiting requests of one tenant."""

    def due(self, ticket: Ticket, is_new: bool) -> float:
        """The place of the flow that this ticket heads; the lowest is first. It may rise later, but not fall.

        `is_new` says that its tenant has only now begun to wait. Of equals, the lower `ticket.order` is first.
        """

    def take_turn(self, heads: Iterator[Ticket], tenants: int) -> Ticket:
        """The request that goes next, usually `next(heads)`. `tenants` is how many tenants wait.

        `heads` has the first ticket of each flow that there is room for, by `due`. It is never empty.
        """


@runtime_checkable
class UsageLimit(Protocol):
    def ceiling(self, priority: int, priorities: Sequence[int]) -> float:
        """The saturation at which this priority must wait. `priorities` are all there are, highest first."""


@runtime_checkable
class PacedUsageLimit(Protocol):
    """A `UsageLimit` whose ceilings rise with time. Otherwise the queue notices that four times a second."""

    def reopens_at(self, priority: int, saturation: float) -> float:
        """When this priority's ceiling will be above the saturation. Infinite for never."""


# Predictions, for other plugins, metrics and the status page


@dataclass(slots=True)
class Prediction:
    """What would happen if a request were sent to one endpoint now."""

    ttft_s: float
    time_per_token_s: float
    cached_tokens: float = 0.0
    terms: Mapping[str, float] = field(default_factory=dict)
    """What it would cost, to itself and to other requests: seconds for each named cause."""


@dataclass(slots=True)
class Speed:
    """How fast one endpoint has been seen to work."""

    prefill_tokens_per_s: float
    time_per_token_s: float
    """At its present load."""
    prefill_vs_pool: float = 1.0
    """Its speed as a multiple of the pool's; higher is faster."""
    decode_vs_pool: float = 1.0


@runtime_checkable
class Predictor(Protocol):
    """Predicts latency from the requests that it has seen booked, and uses scrapes only to correct that.

    So by default, a config in which only such scorers decide is scraped every 250 ms and not every 50 ms.
    """

    def predict(self, request: Request, endpoint: Endpoint) -> Prediction:
        """Predicts the request's latency on the endpoint. Asking books nothing."""

    def speed(self, endpoint: Endpoint) -> Speed | None:
        """The speeds that the predictions rest on; None if they are unknown."""


@runtime_checkable
class CapacityModel(Protocol):
    def endpoint_capacity(self) -> float | None:
        """The requests a second, like the recent ones, that keep one endpoint full. None if that is unknown."""


# What a plugin tells the gateway


@runtime_checkable
class Reporter(Protocol):
    def response_metadata(self, request: Request, usage: Usage) -> Mapping[str, Mapping[str, float]]:
        """Numbers for the gateway's dynamic metadata, by namespace and name.

        It is asked each time that a response's usage changes, or once at the end if there was none.
        """


# What a plugin shares with other replicas


@dataclass(slots=True)
class ReplicatedState:
    """What a plugin tells its counterparts in other replicas about one request."""

    data: Any
    """Numbers, text, bytes, lists and dicts, in a shape of the plugin's choosing. At most 8 KiB."""
    endpoints: Sequence[Endpoint | None] = ()
    """Up to 16 endpoints that `data` refers to. Each arrives as the reader's own object, or None if it has none."""


@runtime_checkable
class Replicated(Protocol):
    """Shares state with the plugin of the same name and `state_format` in each other replica."""

    state_format: str
    """Names the shape of the state, as in `tenant/1`. Change it when an older reader would misread it."""

    def export_state(self, request: Request, endpoints: Sequence[Endpoint]) -> ReplicatedState | None:
        """The state to send with a request that was just booked on `endpoints`, the destination first."""

    def import_state(self, request: Request, state: ReplicatedState, age_s: float) -> None:
        """Takes what was exported `age_s` ago, just before the request is booked here. Unknown is infinite."""
