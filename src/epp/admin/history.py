"""The latest decisions, kept small: no prompt, header or query, and each figure in four bytes."""

import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from msgspec import Struct

from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.errors import Rejected
from epp.core.events import RouterObserver
from epp.core.types import Clock, Decision, Endpoint, ProfileRun, Request, Scores

_NAME = 128
_MESSAGE = 300
_RUN_BYTES = 500
"""The objects around one run's figures."""
_MEMORY = 0.98
"""An endpoint's averages are over about its last 50 requests."""

_Scorer = tuple[str, float, tuple[str, ...], tuple[str, ...]]
"""Its name, its weight, and the names of its terms and facts."""


# These two are made for every request, and a Struct is made several times faster than a dataclass.
class Run(Struct, gc=False):
    """A `ProfileRun`, packed."""

    profile: str
    dropped: Sequence[tuple[str, Sequence[Endpoint]]]
    scored: Sequence[Endpoint]
    picked: Sequence[Endpoint]
    scorers: tuple[_Scorer, ...]
    figures: bytes
    """Columns of floats: each scorer's scores, terms and facts."""


class Entry(Struct, eq=False):
    serial: int
    id: str
    path: str
    api: str
    model: str
    target_model: str
    rule: str
    priority: int
    arrived: float
    decided: float
    schedule_seconds: float
    faults: Sequence[str]
    pool: Sequence[Endpoint]
    """All that there were, if the gateway allowed only some."""
    excluded: Sequence[tuple[str, Sequence[Endpoint]]]
    runs: list[Run] | None = None
    """None again once it has made room for newer ones."""
    size: int = 0
    """The bytes that `pool`, `excluded` and `runs` hold."""
    targets: Sequence[Endpoint] = ()
    stages: Sequence[tuple[str, Endpoint]] = ()
    booking: Booking | None = None
    """Only while the request is open, when it is alive anyway."""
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

    def catch_up(self) -> None:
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
class Tally:
    """What one endpoint has served. The token counts and `ttft` are moving averages."""

    requests: int = 0
    failures: int = 0
    prompt_tokens: float = 0.0
    cached_tokens: float = 0.0
    estimated: bool = False
    """The server does not report cached tokens, so these are the picker's predictions."""
    ttft: float | None = None


class History(RouterObserver):
    """Records each request for the status page and `epp explain`, within a limit on entries and on bytes."""

    def __init__(
        self, store: Datastore, clock: Clock, *, entries: int = 5000, figure_bytes: int = 16 << 20
    ) -> None:
        self.recent: deque[Entry] = deque(maxlen=entries)
        self.troubled: deque[Entry] = deque(maxlen=entries // 10)
        """Kept apart too, so that a flood of good requests does not hide them."""
        self.tallies = {endpoint: Tally() for endpoint in store.endpoints}
        self.requests = self.rejections = self.completions = 0
        self._store = store
        self._clock = clock
        self._detailed: deque[Entry] = deque()
        self._entries = entries
        self._room = figure_bytes

    def newest_first(self) -> Iterator[Entry]:
        """An entry may come twice. Use it up before the next request is recorded."""
        return chain(reversed(self.recent), reversed(self.troubled))

    def routed(self, booking: Booking) -> None:
        request, route = booking.request, booking.route
        entry = request.state[self] = self._begin(request, booking.decision, booking.lease.started)
        entry.booking, entry.targets = booking, route.targets
        if route.stages:
            entry.stages = tuple(route.stages.items())
        _copy_predictions(entry, booking.decision)
        self._keep(entry, booking.decision)

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        entry = self._begin(request, decision, self._clock())
        entry.state, entry.status, entry.error = "rejected", error.code.status, str(error)[:_MESSAGE]
        entry.ended = entry.decided
        self.rejections += 1
        self.troubled.append(entry)
        self._keep(entry, decision)

    def abandoned(self, request: Request) -> None:
        """Its client left while it was queued."""
        entry = self._begin(request, Decision(), self._clock())
        entry.state, entry.ended = "aborted", entry.decided
        self._keep(entry, Decision())

    def waiting(self, request: Request) -> Entry:
        """How a queued request stands. It is not kept, and so has no serial of its own yet."""
        entry = self._begin(request, Decision(), self._clock())
        entry.serial, entry.state, entry.runs = 0, "waiting", []
        return entry

    def finished(self, booking: Booking) -> None:
        entry: Entry = booking.request.state.pop(self)
        entry.catch_up()
        lease, entry.booking = booking.lease, None
        entry.state = lease.outcome.value if lease.outcome else "open"
        if entry.status >= 400 or entry.faults or entry.moved:
            self.troubled.append(entry)
        self.completions += entry.state == "completed"
        if (tally := self.tallies.get(lease.endpoint)) is not None:
            _count(tally, entry)

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self.tallies[endpoint] = Tally()

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self.tallies.pop(endpoint, None)

    def _begin(self, request: Request, decision: Decision, now: float) -> Entry:
        return Entry(
            self.requests + 1,
            request.id[:_NAME],
            request.path[:_NAME].partition("?")[0],
            request.api,
            request.model[:_NAME],
            request.target_model[:_NAME],
            request.rewrite_rule,
            request.priority,
            request.arrived,
            now,
            decision.seconds,
            [call.name for call in decision.faults] if decision.faults else (),
            () if request.subset is None else self._store.endpoints,
            decision.excluded or (),
        )

    def _keep(self, entry: Entry, decision: Decision) -> None:
        """Adds the entry. To stay within the limit on bytes, the oldest entries lose their candidates."""
        self.requests += 1
        entry.runs = list(map(pack, decision.runs))
        entry.size = _size(entry, entry.runs)
        self.recent.append(entry)
        self._detailed.append(entry)
        self._room -= entry.size
        while self._room < 0 or len(self._detailed) > self._entries:
            oldest = self._detailed.popleft()
            oldest.runs, oldest.pool, oldest.excluded = None, (), ()
            self._room += oldest.size


def _size(entry: Entry, runs: list[Run]) -> int:
    """Lists of endpoints are mostly shared between decisions, but are counted as if they never were."""
    size, listed = 0, len(entry.pool)
    for _, endpoints in entry.excluded:
        listed += len(endpoints)
    for run in runs:
        size += _RUN_BYTES + len(run.figures)
        listed += len(run.scored) + len(run.picked)
        for _, endpoints in run.dropped:
            listed += len(endpoints)
    return size + 8 * listed


def pack(run: ProfileRun) -> Run:
    try:
        return _pack_columns(run, working=True)
    except Exception:
        # The scheduler checks a plugin's scores, but not its terms and facts.
        return _pack_columns(run, working=False)


def _pack_columns(run: ProfileRun, working: bool) -> Run:
    columns: list[Sequence[float]] = []
    scorers: tuple[_Scorer, ...] = ()
    for column in run.columns:
        columns.append(scores := column.scores)
        if working and isinstance(scores, Scores):
            columns += scores.terms.values()
            columns += scores.facts.values()
            scorers += ((column.scorer, column.weight, tuple(scores.terms), tuple(scores.facts)),)
        else:
            scorers += ((column.scorer, column.weight, (), ()),)
    scorers, write = _layout(scorers, len(run.scored))
    # Several terms are usually zero throughout.
    zeros = bytes(4 * len(run.scored))
    figures = b"".join([write(*column) if any(column) else zeros for column in columns])
    return Run(run.profile, run.dropped or (), run.scored, run.picked, scorers, figures)


@lru_cache(maxsize=256)
def _layout(scorers: tuple[_Scorer, ...], size: int) -> tuple[tuple[_Scorer, ...], Callable[..., bytes]]:
    """The copy of `scorers` that all such runs share, and what packs one of their columns."""
    return scorers, struct.Struct(f"{size}f").pack


def _copy_predictions(entry: Entry, decision: Decision) -> None:
    """Keeps what the scorers predicted for the pick, to show beside what then happened."""
    target = entry.targets[0]
    for run in decision.runs:
        if not run.picked or run.picked[0] is not target:
            continue
        for column in run.columns:
            if isinstance(scores := column.scores, Scores):
                facts, at = scores.facts, run.scored.index(target)
                try:
                    if "ttft" in facts:
                        entry.predicted_ttft = float(facts["ttft"][at])
                    if "cached_tokens" in facts:
                        entry.predicted_cached = float(facts["cached_tokens"][at])
                except Exception:
                    # Nothing checks a plugin's facts, and bad ones must not lose the entry.
                    continue


def _count(tally: Tally, entry: Entry) -> None:
    tally.requests += 1
    tally.failures += entry.state == "failed"
    if entry.ttft is not None:
        tally.ttft = entry.ttft if tally.ttft is None else 0.9 * tally.ttft + 0.1 * entry.ttft
    cached = entry.predicted_cached if entry.cached_tokens is None else entry.cached_tokens
    if entry.prompt_tokens and cached is not None:
        tally.prompt_tokens = tally.prompt_tokens * _MEMORY + entry.prompt_tokens
        tally.cached_tokens = tally.cached_tokens * _MEMORY + min(cached, entry.prompt_tokens)
        tally.estimated = entry.cached_tokens is None
