"""What the outlier detector keeps about each endpoint, and about each open request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from epp.core.types import Endpoint, Lease, Request
from epp.outliers.error_rates import Tally
from epp.outliers.stalls import Progress, shows_tokens

_RESTS_S = (1.0, 2.0, 4.0, 8.0)
"""How long an outlier waits for its next probe. Each relapse takes the next value."""
_PICKS_PER_REST = (5, 100)
"""The fewest and the most."""
_PROBE_MARGIN_S = 0.5
_BUSY_STATUSES = (429, 503)
_MAX_REFUSALS = 4


class Attempt(msgspec.Struct, eq=False):
    """What is noted of a request when it is routed."""

    targets: Sequence[Endpoint]
    """Its destination, then its fallbacks."""
    open: dict[Lease, "Record"] = msgspec.field(default_factory=dict)
    """Its leases that have no result yet: the earlier stages, then the destination."""
    earlier_key: int = 0
    """The key of the prompt that it continues, or 0."""
    proven: bool = False
    classified: bool = False
    """False if nothing had failed lately. Its group was then not looked up, and it counts as unproven."""
    held: int = 0
    """The other requests that its destination had."""
    keys: tuple[int, ...] = ()
    """Those of its own prompt. They are worked out once it is forwarded, which keeps that out of the pick."""


@dataclass(slots=True)
class Faults:
    """An endpoint's 5xx and hangs since it last served a request, and how their group has fared since the first."""

    proven: bool
    served_before: int
    failed_before: int
    """The pool's counts at the first. The endpoint's own later failures are added."""
    requests: set[int] = field(default_factory=set)
    served_between: int = 0
    """What the pool served while those different requests failed."""


@dataclass(slots=True, eq=False)
class Record:
    """What is known about one endpoint's failures."""

    endpoint: Endpoint
    tallies: tuple[Tally, Tally] = field(default_factory=lambda: (Tally(), Tally()))
    """For unproven requests, and for proven ones."""
    open: dict[Lease, Attempt] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    is_stage: bool = False
    """Its latest lease was for an earlier stage, such as a prefill."""

    cause: str = ""
    """What its latest failure was."""
    model: str = ""
    """The model of that request."""
    failed_at: float = -math.inf
    failed_at_pick: int = 0
    failed_after_s: float = 0.0
    """How long its latest failed requests lasted."""
    failed_midway: bool = False
    streak: int = 0
    """Failed requests in a row that it had a part in."""
    faults: Faults | None = None

    avoided_by_proven: bool = False
    limit: int = 0
    """If it refuses requests only when it is full, how many it can hold. It is not avoided below that."""
    refusals: int = 0
    """Such refusals lately, less the requests that it has taken beyond its limit."""
    relapses: int = 0
    rests_until: float = 0.0
    rests_until_pick: int = 0
    probe: Lease | None = None
    ejections: int = 0
    _most_held: int = 0
    """The highest load at which it has failed since it was last restored."""

    @property
    def error_rate(self) -> float:
        return sum(tally.failed for tally in self.tallies) / max(1.0, sum(t.total for t in self.tallies))

    @property
    def unreachable(self) -> bool:
        """Whether its scrapes worked once, and fail now. One alone also times out if the picker is paused."""
        endpoint = self.endpoint
        return endpoint.failed_scrapes > 1 and bool(endpoint.metrics.engine) and not endpoint.blank

    @property
    def is_full(self) -> bool:
        """Whether it keeps refusing at one load. Its peers may do so too, and its error rate then shows nothing."""
        return self.refusals > 1 and self.limit > 0

    def close(self, lease: Lease, proven: bool) -> None:
        del self.open[lease]
        self.tallies[proven].open -= 1
        self.progress.output_events -= lease.output_events

    def note_failure(self, lease: Lease, proven: bool, cause: str, status: int, now: float) -> None:
        self.tallies[proven].add_failure()
        self.cause, self.model, self.failed_at = cause, lease.request.target_model, now
        self.failed_after_s = max(now - lease.started, self.failed_after_s / 2)
        self.failed_midway = lease.first_token_at is not None
        held = len(self.open)
        # A refusal well below an earlier one shows that being full is not the cause, so the limit falls fast.
        self._most_held = max(held, self._most_held)
        at_limit = held + 1 >= self._most_held
        self.limit = 0 if status not in _BUSY_STATUSES else held if at_limit else held // 2
        self.refusals = min(_MAX_REFUSALS, self.refusals + 1) if at_limit and self.limit else 0

    def turns_away(self, proven: bool) -> bool:
        """Whether, as an outlier, it is avoided by a request of this group."""
        return (self.avoided_by_proven or not proven) and len(self.open) >= self.limit

    def rest(self, now: float, picks: int, pool_size: int) -> None:
        """Waits for picks as well as time, so that even on a quiet pool probes are less than an even share."""
        rest_s, (fewest, most) = _RESTS_S[min(self.relapses, len(_RESTS_S) - 1)], _PICKS_PER_REST
        self.rests_until = now + rest_s
        self.rests_until_pick = picks + int(min(most, max(fewest, pool_size) * rest_s))
        self.relapses += 1
        self.probe = None

    def may_probe(self, request: Request | None, now: float, picks: int) -> bool:
        due = self.probe is None and now >= self.rests_until and picks >= self.rests_until_pick
        # Once a probe has confirmed that it is down, scrapes find out when it is back, and cost no request.
        due = due and not (self.relapses > 1 and self.unreachable)
        # Only work for the engine can show that it has recovered.
        return due and (request is None or (request.is_inference and request.prefills))

    def outlived_by_probe(self, now: float) -> bool:
        """Whether its probe has lasted far longer than its failures did, so that the answer need not be awaited."""
        if (probe := self.probe) is None or now - probe.started <= 2 * self.failed_after_s + _PROBE_MARGIN_S:
            return False
        return probe.first_token_at is not None or not shows_tokens(probe)

    def clear(self, kept_failures: float) -> None:
        for tally in self.tallies:
            tally.shrink_to(kept_failures)
        self.probe, self.faults, self.avoided_by_proven, self.streak, self.limit = None, None, False, 0, 0
        self._most_held = 0
