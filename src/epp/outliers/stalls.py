"""Tells an engine that hangs from one that is slow: a slow one still makes tokens for somebody."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from epp.core.types import Lease, Metrics

_MAX_ABANDONED = 8
_ARRIVAL_LAG_S = 1.0
"""For this long after a request is sent, growth of the KV cache may only show that it arrived."""


class Abandoned(NamedTuple):
    """A request whose client left before any token."""

    started: float
    key: int
    showed_tokens: bool


@dataclass(slots=True)
class Progress:
    """One endpoint's signs of work. Comments and pings in a stream are none, and nor is a good scrape."""

    silent_s: float = 0.0
    """How long it has kept requests waiting since its last sign of work."""
    sent_at: float = 0.0
    """When it was last sent a request."""
    output_events: int = 0
    """The output of its open leases, at the last check."""
    abandoned: list[Abandoned] = field(default_factory=list)
    """The first few since its last sign of work."""
    _worked: bool = False
    _generated_tokens: float | None = None
    _peak_kv_usage: float | None = None

    def worked(self) -> None:
        self.silent_s, self._worked, self._peak_kv_usage = 0.0, True, None
        self.abandoned.clear()

    def abandon(self, lease: Lease, key: int) -> None:
        if lease.first_token_at is None and len(self.abandoned) < _MAX_ABANDONED:
            self.abandoned.append(Abandoned(lease.started, key, shows_tokens(lease)))

    def scraped(self, metrics: Metrics) -> None:
        """A long prefill, or an answer that is not streamed, shows only in the engine's metrics."""
        tokens, self._generated_tokens = self._generated_tokens, metrics.generated_tokens
        usage, peak = metrics.kv_usage or 0.0, self._peak_kv_usage
        grew = peak is not None and usage > peak and metrics.at - self.sent_at > _ARRIVAL_LAG_S
        if grew or (tokens is not None and metrics.generated_tokens not in (tokens, None)):
            self.worked()
        self._peak_kv_usage = max(usage, self._peak_kv_usage or 0.0)

    def check(self, leases: Collection[Lease], elapsed_s: float, now: float) -> float:
        """Adds the time since the last check, and returns the silence as it was then.

        The newest part is left out because the picker itself may have been paused, with output yet to be read.
        """
        output_events = sum(lease.output_events for lease in leases)
        if output_events > self.output_events:
            self.worked()
        confirmed_s = self.silent_s
        if not self._worked:
            waited_s = now - min((lease.started for lease in leases), default=now)
            self.silent_s += min(elapsed_s, waited_s)
        self.output_events, self._worked = output_events, False
        return confirmed_s


def shows_tokens(lease: Lease) -> bool:
    """Whether the picker sees the lease's tokens as they are made, or expects to."""
    return lease.streaming or (lease.request.stream and not lease.status)
