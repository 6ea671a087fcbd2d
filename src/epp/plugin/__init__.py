"""Everything that a plugin needs. With `epp.testkit`, this is all of the picker that is public.

Import from `epp.plugin` itself. The modules inside it are private.

A plugin is a class with the methods of one or more roles, such as `Scorer`. Its constructor may take
`params`, annotated with a subclass of `Params`, and `context`. Plugins run on the event loop between two
tokens of other requests: they must not block, and they need no locks.
"""

from epp.core.addresses import canonical_address
from epp.core.decision import Scores
from epp.core.errors import Code, Rejected
from epp.core.events import Observer
from epp.core.kv_event import KvEvent
from epp.core.queue import Ticket
from epp.core.roles import (
    Admitter,
    CacheIndex,
    CacheMatch,
    Filter,
    Picker,
    ProfileHandler,
    SaturationDetector,
    Scorer,
)
from epp.core.types import BYTES_PER_TOKEN, Clock, Endpoint, Lease, Metrics, Outcome, Request, Route, Usage
from epp.plugin.context import Context, Duration, Params, register
from epp.plugin.metrics import Counter, Gauge
from epp.plugin.roles import (
    AGENT_SESSION_HEADERS,
    Decider,
    Fairness,
    Ordering,
    PacedUsageLimit,
    Prediction,
    Predictor,
    Replicated,
    ReplicatedState,
    Reporter,
    SessionSource,
    Speed,
    UsageLimit,
)
from epp.plugin.tokens import Tokens, tokens_used

__all__ = [
    "AGENT_SESSION_HEADERS",
    "BYTES_PER_TOKEN",
    "Admitter",
    "CacheIndex",
    "CacheMatch",
    "Clock",
    "Code",
    "Context",
    "Counter",
    "Decider",
    "Duration",
    "Endpoint",
    "Fairness",
    "Filter",
    "Gauge",
    "KvEvent",
    "Lease",
    "Metrics",
    "Observer",
    "Ordering",
    "Outcome",
    "PacedUsageLimit",
    "Params",
    "Picker",
    "Prediction",
    "Predictor",
    "ProfileHandler",
    "Rejected",
    "Replicated",
    "ReplicatedState",
    "Reporter",
    "Request",
    "Route",
    "SaturationDetector",
    "Scorer",
    "Scores",
    "SessionSource",
    "Speed",
    "Ticket",
    "Tokens",
    "Usage",
    "UsageLimit",
    "canonical_address",
    "register",
    "tokens_used",
]
