"""What a config says about the queue: its limits, its policies and how long a request may wait."""

from collections.abc import Mapping
from dataclasses import dataclass

from epp.core.errors import Code
from epp.core.guard import Named
from epp.plugin.roles import Fairness, Ordering, UsageLimit


@dataclass(frozen=True, slots=True)
class QueueLimits:
    """The most that may wait. Zero is no limit."""

    requests: int = 0
    bytes: int = 0

    def exceeded_by(self, requests: int, size: int) -> bool:
        return 0 < self.requests < requests or 0 < self.bytes < size


@dataclass(frozen=True, slots=True)
class BandSpec:
    """What a config says about one priority."""

    limits: QueueLimits
    fairness: Named[Fairness]
    ordering: Named[Ordering]
    ttl: float | None = None
    """Takes the place of `FlowSpec.ttl`."""
    shares_room: bool = False
    """When the band is full, the tenant with the most waiting gives way to another."""


@dataclass(frozen=True, slots=True)
class EvictionSpec:
    grace_s: float
    """How long the saturation detector may take to see that a request has ended."""
    staleness_s: float | None
    """The age at which an endpoint's metrics are too old to evict by. None if the detector reads none."""


@dataclass(frozen=True, slots=True)
class FlowSpec:
    """What a config says about flow control."""

    usage_limit: Named[UsageLimit]
    limits: QueueLimits
    bands: Mapping[int, BandSpec]
    default_band: BandSpec
    negative_band: BandSpec
    ttl: float
    """The longest wait, in seconds."""
    no_endpoint_ttl: float
    """The longest wait while the pool is empty."""
    expired: Code
    """The answer to a request that waited too long, on which GIE and llm-d differ."""
    paced: bool = False
    """`usage_limit` is a `PacedUsageLimit`."""
    eviction: EvictionSpec | None = None
    """Set if sheddable requests in flight may be evicted."""

    def band(self, priority: int) -> BandSpec:
        return self.bands.get(priority) or (self.negative_band if priority < 0 else self.default_band)
