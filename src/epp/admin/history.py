"""The history of recent requests and their scores. It keeps no prompt or query string, and few headers."""

import math
import struct
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter

from msgspec import Struct

from epp.admin.activity import Activity
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.decision import Decision, ProfileRun, Scores
from epp.core.errors import Rejected
from epp.core.events import RouterObserver
from epp.core.types import Clock, Endpoint, Lease, Request
from epp.plugin.tokens import tokens_used

MAX_NAME_LENGTH = 128
"""Ids, paths, tenants and model names come from clients, and are cut to this."""
_MAX_MESSAGE_LENGTH = 300
_RUN_BYTES = 500
"""The memory that one run takes besides its scores."""
_DECAY = 0.98
"""Makes an endpoint's token counts cover about its last 50 requests."""
_ERROR_DECAY = 0.95
FORGET_ERRORS_S = 60.0
ENDED_EARLY = "responses end early"

_Scorer = tuple[str, float, tuple[str, ...], tuple[str, ...]]
"""Its name, its weight, and the names of its terms and facts."""


# These two are made for every request, and a Struct is made several times faster than a dataclass.
class Run(Struct, gc=False):
    """A `ProfileRun`, with its scores packed to save memory."""

    profile: str
    dropped: Sequence[tuple[str, Sequence[Endpoint]]]
    scored: Sequence[Endpoint]
    picked: Sequence[Endpoint]
    scorers: tuple[_Scorer, ...]
    packed: bytes
    """Columns of four-byte floats: each scorer's scores, terms and facts."""


class Entry(Struct, eq=False):
    """One request: how it was routed, and how it ended."""

    serial: int
    id: str
    path: str
    api: str
    model: str
    target_model: str
    rule: str
    tenant: str
    priority: int
    arrived: float
    decided: float
    schedule_seconds: float
    faults: Sequence[str]
    pool: Sequence[Endpoint]
    """The whole pool, if the gateway's subset hint allowed only some of it."""
    excluded: Sequence[tuple[str, Sequence[Endpoint]]]
    trial: Mapping[str, object] | None = None
    ttft_target: float | None = None
    tpot_target: float | None = None
    runs: list[Run] | None = None
    """None once they have been dropped to make room for newer entries."""
    size: int = 0
    """The bytes that `pool`, `excluded` and `runs` hold."""
    targets: Sequence[Endpoint] = ()
    stages: Sequence[tuple[str, Endpoint]] = ()
    booking: Booking | None = None
    """Set only while the request is open, so that the history never keeps a request in memory."""
    state: str = "open"
    status: int = 0
    error: str | None = None
    served: str | None = None
    moved: bool = False
    ended: float | None = None
    predicted_ttft: float | None = None
    ttft: float | None = None
    predicted_cached: float | None = None
    cached_tokens: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    met_targets: bool | None = None
    troubled: bool = False

    def refresh(self) -> None:
        """Copies what has happened to an open request so far."""
        if (booking := self.booking) is None:
            return
        lease, usage = booking.lease, booking.lease.usage
        self.status, self.served, self.ended = lease.status, booking.served, lease.ended_at
        if self.served:
            self.moved = self.served != booking.route.addresses()[0]
        if lease.first_token_at is not None and lease.status < 400:
            self.ttft = lease.first_token_at - lease.started
        self.prompt_tokens, self.output_tokens = usage.prompt_tokens, usage.output_tokens
        self.cached_tokens = usage.cached_tokens


@dataclass(slots=True)
class EndpointStats:
    """What one endpoint has served. The token counts and `ttft` are moving averages."""

    requests: int = 0
    failures: int = 0
    prompt_tokens: float = 0.0
    cached_tokens: float = 0.0
    estimated: bool = False
    """The server does not report cached tokens, so these are the picker's predictions."""
    ttft: float | None = None
    recent_requests: float = 0.0
    recent_errors: float = 0.0
    """Of about its last 20 inference requests, those that did not complete."""
    error: str = ""
    error_at: float = -math.inf

    def failed_lately(self, now: float) -> bool:
        return now - self.error_at < FORGET_ERRORS_S


class History(RouterObserver):
    """Records each request for the status page and `epp explain`, within a limit on entries and on bytes."""

    def __init__(
        self, store: Datastore, clock: Clock, *, entries: int = 5000, max_bytes: int = 16 << 20
    ) -> None:
        self.recent: deque[Entry] = deque(maxlen=entries)
        self.troubled: deque[Entry] = deque(maxlen=entries // 10)
        """Requests that failed or were served elsewhere. Kept apart, so that good ones do not push them out."""
        self.endpoint_stats = {endpoint: EndpointStats() for endpoint in store.endpoints}
        self.requests = self.rejections = self.completions = 0
        self.activity = Activity(clock)
        self.started = time.time()
        self._store = store
        self._clock = clock
        self._detailed: deque[Entry] = deque()
        self._max_entries = entries
        self._bytes_left = max_bytes

    def newest_first(self) -> list[Entry]:
        oldest = self.requests - len(self.recent)
        earlier = sorted((e for e in self.troubled if e.serial <= oldest), key=attrgetter("serial"))
        return [*reversed(self.recent), *reversed(earlier)]

    def routed(self, booking: Booking) -> None:
        request, route = booking.request, booking.route
        entry = request.state[self] = self._new_entry(request, booking.decision, booking.lease.started)
        entry.booking, entry.targets = booking, route.targets
        if route.stages:
            entry.stages = tuple(route.stages.items())
        entry.predicted_ttft, entry.predicted_cached = booking.decision.predicted()
        self._store_entry(entry, booking.decision)
        if request.is_inference:
            for counts in self.activity.of(entry.tenant):
                counts.requests += 1

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        entry = self._new_entry(request, decision, self._clock())
        entry.state, entry.status, entry.error = (
            "rejected",
            error.code.status,
            str(error)[:_MAX_MESSAGE_LENGTH],
        )
        entry.ended, entry.troubled = entry.decided, True
        self.rejections += 1
        self.troubled.append(entry)
        self._store_entry(entry, decision)
        self._count_unrouted(request, entry)

    def abandoned(self, request: Request) -> None:
        entry = self._new_entry(request, Decision(), self._clock())
        entry.state, entry.ended = "aborted", entry.decided
        self._store_entry(entry, Decision())
        self._count_unrouted(request, entry)

    def waiting(self, request: Request) -> Entry:
        """An entry that describes a queued request. It is not stored, so it has no serial."""
        entry = self._new_entry(request, Decision(), self._clock())
        entry.serial, entry.state, entry.runs = 0, "waiting", []
        return entry

    def finished(self, booking: Booking) -> None:
        entry: Entry = booking.request.state.pop(self)
        entry.refresh()
        lease, entry.booking = booking.lease, None
        entry.state = lease.outcome.value if lease.outcome else "open"
        entry.met_targets = lease.met_targets
        if entry.status >= 400 or entry.faults or entry.moved:
            entry.troubled = True
            self.troubled.append(entry)
        if (stats := self.endpoint_stats.get(lease.endpoint)) is not None:
            _update_stats(stats, entry)
        if lease.request.is_inference:
            self.completions += entry.state == "completed"
            self._count_end(lease, entry)
            if stats and entry.state != "unseen" and not lease.request.evicted:
                _update_errors(stats, entry, self._clock())

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self.endpoint_stats[endpoint] = EndpointStats()

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self.endpoint_stats.pop(endpoint, None)

    def _count_unrouted(self, request: Request, entry: Entry) -> None:
        if request.is_inference:
            for counts in self.activity.of(entry.tenant):
                counts.requests += 1
                counts.count_end(entry.state)

    def _count_end(self, lease: Lease, entry: Entry) -> None:
        tokens, cached = tokens_used(lease), _cached_tokens(entry)
        for counts in self.activity.of(entry.tenant):
            counts.count_end(entry.state)
            counts.prompt_tokens += tokens.prompt
            counts.output_tokens += tokens.output or 0
            if entry.met_targets is not None:
                counts.met_targets += entry.met_targets
                counts.missed_targets += not entry.met_targets
            if cached is not None:
                counts.checked_tokens += tokens.prompt
                counts.cached_tokens += cached
            if entry.ttft is not None:
                counts.first_tokens += 1
                counts.ttft_sum_s += entry.decided - entry.arrived + entry.ttft

    def _new_entry(self, request: Request, decision: Decision, now: float) -> Entry:
        return Entry(
            self.requests + 1,
            request.id[:MAX_NAME_LENGTH],
            request.path[:MAX_NAME_LENGTH].partition("?")[0],
            request.api,
            request.model[:MAX_NAME_LENGTH],
            request.target_model[:MAX_NAME_LENGTH],
            request.rewrite_rule,
            request.fairness_id[:MAX_NAME_LENGTH],
            request.priority,
            request.arrived,
            now,
            decision.seconds,
            decision.faults or (),
            () if request.subset is None else self._store.endpoints,
            decision.excluded or (),
            decision.trial,
            request.ttft_target_s,
            request.tpot_target_s,
        )

    def _store_entry(self, entry: Entry, decision: Decision) -> None:
        """Adds the entry. To stay within the limit on bytes, the oldest entries lose their candidates."""
        self.requests += 1
        entry.runs = list(map(pack, decision.runs))
        entry.size = _size(entry, entry.runs)
        self.recent.append(entry)
        self._detailed.append(entry)
        self._bytes_left -= entry.size
        while self._bytes_left < 0 or len(self._detailed) > self._max_entries:
            oldest = self._detailed.popleft()
            oldest.runs, oldest.pool, oldest.excluded = None, (), ()
            self._bytes_left += oldest.size


def _size(entry: Entry, runs: list[Run]) -> int:
    """An upper bound on the entry's bytes: lists of endpoints count in full, though most are shared."""
    size, listed = 0, len(entry.pool)
    for _, endpoints in entry.excluded:
        listed += len(endpoints)
    for run in runs:
        size += _RUN_BYTES + len(run.packed)
        listed += len(run.scored) + len(run.picked)
        for _, endpoints in run.dropped:
            listed += len(endpoints)
    return size + 8 * listed


def pack(run: ProfileRun) -> Run:
    try:
        return _pack_columns(run, with_terms=True)
    except Exception:
        # The scheduler checks a plugin's scores, but not its terms and facts.
        return _pack_columns(run, with_terms=False)


def _pack_columns(run: ProfileRun, with_terms: bool) -> Run:
    columns: list[Sequence[float]] = []
    scorers: tuple[_Scorer, ...] = ()
    for column in run.columns:
        columns.append(scores := column.scores)
        if with_terms and isinstance(scores, Scores):
            columns += scores.terms.values()
            columns += scores.facts.values()
            scorers += ((column.scorer, column.weight, tuple(scores.terms), tuple(scores.facts)),)
        else:
            scorers += ((column.scorer, column.weight, (), ()),)
    scorers, write = _layout(scorers, len(run.scored))
    # Several terms are usually zero throughout.
    zeros = bytes(4 * len(run.scored))
    packed = b"".join([write(*column) if any(column) else zeros for column in columns])
    return Run(run.profile, run.dropped or (), run.scored, run.picked, scorers, packed)


@lru_cache(maxsize=256)
def _layout(scorers: tuple[_Scorer, ...], size: int) -> tuple[tuple[_Scorer, ...], Callable[..., bytes]]:
    """One shared copy of `scorers`, to save memory, and a function that packs a column of `size` floats."""
    return scorers, struct.Struct(f"{size}f").pack


def _update_stats(stats: EndpointStats, entry: Entry) -> None:
    stats.requests += 1
    stats.failures += entry.state == "failed"
    if entry.ttft is not None:
        stats.ttft = entry.ttft if stats.ttft is None else 0.9 * stats.ttft + 0.1 * entry.ttft
    if entry.prompt_tokens and (cached := _cached_tokens(entry)) is not None:
        stats.prompt_tokens = stats.prompt_tokens * _DECAY + entry.prompt_tokens
        stats.cached_tokens = stats.cached_tokens * _DECAY + cached
        stats.estimated = entry.cached_tokens is None


def _cached_tokens(entry: Entry) -> float | None:
    """As the server reported them, or else as predicted. None unless it reported the prompt's length."""
    cached = entry.predicted_cached if entry.cached_tokens is None else entry.cached_tokens
    return min(cached, entry.prompt_tokens) if entry.prompt_tokens and cached is not None else None


def _update_errors(stats: EndpointStats, entry: Entry, now: float) -> None:
    stats.recent_requests = stats.recent_requests * _ERROR_DECAY + 1
    stats.recent_errors *= _ERROR_DECAY
    if entry.state != "completed":
        stats.recent_errors += 1
        stats.error, stats.error_at = f"status {entry.status}" if entry.status >= 400 else ENDED_EARLY, now
