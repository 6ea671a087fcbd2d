"""Counts of how requests ended: the pool's over the last hour, and each tenant's."""

from collections import OrderedDict, deque
from dataclasses import dataclass, fields
from operator import attrgetter

from epp.core.types import Clock

STEP_S = 10
_STEPS = 360
_RECENT_STEPS = 6
MAX_TENANTS = 1000


@dataclass(slots=True)
class Counts:
    """What some inference requests came to."""

    requests: int = 0
    """Those that were routed, rejected, or given up in the queue. The next six count them as they end."""
    completed: int = 0
    refused: int = 0
    failed: int = 0
    aborted: int = 0
    rejected: int = 0
    unseen: int = 0
    met_targets: int = 0
    missed_targets: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    checked_tokens: float = 0
    """The prompt tokens of the requests for which `cached_tokens` is known."""
    cached_tokens: float = 0
    first_tokens: int = 0
    ttft_sum_s: float = 0
    """Counted from each request's arrival, so with its time in the queue."""

    def count_end(self, state: str) -> None:
        setattr(self, state, getattr(self, state) + 1)


_values = attrgetter(*(field.name for field in fields(Counts)))


@dataclass(frozen=True, slots=True)
class Step:
    """One point of the charts: its requests, and the pool's gauges at its end."""

    began: float
    ended: float
    counts: Counts
    gauges: dict[str, float | None]


class Activity:
    def __init__(self, clock: Clock) -> None:
        self.steps: deque[Step] = deque(maxlen=_STEPS)
        self.current = Counts()
        """The step that is under way."""
        self.tenants: OrderedDict[str, Counts] = OrderedDict()
        """Clients choose these names, so the one that was seen longest ago makes room for a new one."""
        self._clock = clock
        self._began = clock()

    def of(self, tenant: str) -> tuple[Counts, Counts]:
        """The counts that a request of this tenant adds to."""
        if (counts := self.tenants.get(tenant)) is not None:
            self.tenants.move_to_end(tenant)
        else:
            if len(self.tenants) >= MAX_TENANTS:
                self.tenants.popitem(last=False)
            counts = self.tenants[tenant] = Counts()
        return self.current, counts

    def end_step(self, gauges: dict[str, float | None]) -> None:
        now = self._clock()
        self.steps.append(Step(self._began, now, self.current, gauges))
        self.current, self._began = Counts(), now

    def last_minute(self) -> tuple[Counts, float]:
        """The sum of the latest steps, and the seconds that they cover."""
        steps = list(self.steps)[1 - _RECENT_STEPS :]
        rows = [_values(self.current), *(_values(step.counts) for step in steps)]
        began = steps[0].began if steps else self._began
        return Counts(*map(sum, zip(*rows, strict=True))), self._clock() - began
