"""New requests wait here for the event loop, and are refused here if the picker's CPU cannot keep up.

Tokens come first, so when CPU is short it is this line that grows. How long its oldest request has waited is
the loop's lag, and `overload.py` says when that is an overload.

During one, a new request is refused at once if enough work is already ahead of it. Lower priorities are never
ahead, so they are refused first. A refusal is of use to a client only if it is quick, so a request that has
waited for a while keeps its place.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

import msgspec

from epp.apis.steps import SMALL_BODY
from epp.core.errors import Code, Rejected
from epp.core.model_rules import ModelRules
from epp.core.types import Clock, Request
from epp.extproc import replies
from epp.extproc.backlog import Backlog
from epp.extproc.overload import Overload

OVERLOADED = Rejected.for_now(Code.UNAVAILABLE, "the picker is out of CPU; see --max-loop-lag", "saturated")
"""It is shared, and so never raised: a refusal has to cost far less than a pick."""
OVERLOADED_REPLY = replies.refuse(OVERLOADED)
"""Envoy turns it into UNAVAILABLE for a gRPC client."""

_SAMPLE_INTERVAL_S = 1.0
_SLICE_S, _LONG_PASS_S = 0.002, 0.01
_QUICK_WINDOWS = 2
"""A refusal within so many windows still counts as quick."""
_HOPELESS = 5
"""No request waits longer than this many times the bound, even in a line that is shrinking."""


class _Named(msgspec.Struct):
    model: str


class Arrival(Protocol):
    def start(self) -> None:
        """Its turn has come. It must not raise."""

    def shed(self) -> None:
        """It is refused. It must not raise."""


class Arrivals:
    def __init__(self, backlog: Backlog, clock: Clock, max_lag_s: float) -> None:
        """With a `max_lag_s` of 0, nothing is refused."""
        self.overload = Overload(max_lag_s or math.inf)
        self.refused = Counter({0: 0})
        """By priority. Priorities come from the cluster's objects, never from clients."""
        self.waiting: dict[Arrival, int] = {}
        """Each one's priority."""
        self.count_sleeps: Callable[[], int] = lambda: 0
        """How often the loop has found nothing to do. Unless it is set, every request waits for a turn."""
        self.caught_up: Callable[[], bool] = lambda: False
        """Whether all traffic was handled before this turn, on a transport that makes turns wait for that."""
        self._lines: dict[int, OrderedDict[Arrival, float]] = {}
        """When each came, by priority. No line is empty."""
        self._backlog = backlog
        self._clock = clock
        self._turn_due = False
        self._now = self._window_began = 0.0
        """The time, without the process's pauses."""
        self._ticked_at = self._turn_ended = clock()
        self._sampled_at = -math.inf
        self._sleeps = 0
        self._spare_s = 0.0
        """The time that may still go to starting requests without a turn. A loop that sleeps earns a slice."""

    def add(self, arrival: Arrival, priority: int) -> None:
        now = self.tick()
        if self.overload.active and self._refuses(priority):
            arrival.shed()
            return
        self.overload.window.came += 1
        if not self.waiting and (self._spare_s > 0 or self._has_slept()):
            # This saves it two passes of the loop.
            self._start(arrival, priority)
            self._spare_s -= self._clock() - now
            if self._spare_s <= 0:
                # Sleeps are counted from here, since a plugin that blocks is no sign of spare time.
                self._sleeps = self.count_sleeps()
        else:
            self.waiting[arrival] = priority
            self._lines.setdefault(priority, OrderedDict())[arrival] = self._now
            self._ask_for_turn()

    def turns_away(self, rules: ModelRules, objective: str | None = None) -> bool:
        """Whether to refuse a request before its body is read, which costs far less, if its priority is known.

        `objective` is None while not even its headers have been read.
        """
        if not self.overload.active:
            return False
        if objective and objective in rules.objectives:
            return self._refuses(rules.objectives[objective])
        unknown = rules.models_have_priorities or (objective is None and rules.objectives)
        return not unknown and self._refuses(0)

    def wants_sample(self) -> bool:
        """Whether to show this refusal in the log and on the status page. Showing each would double its cost."""
        if wanted := self._ticked_at >= self._sampled_at + _SAMPLE_INTERVAL_S:
            self._sampled_at = self._ticked_at
        return wanted

    def discard(self, arrival: Arrival) -> None:
        if (priority := self.waiting.pop(arrival, None)) is not None:
            del self._lines[priority][arrival]
            if not self._lines[priority]:
                del self._lines[priority]

    def lag_s(self) -> float:
        """How long the oldest request has waited."""
        return self._now - min(
            (next(iter(line.values())) for line in self._lines.values()), default=self._now
        )

    def _has_slept(self) -> bool:
        """A loop that tokens keep busy does not sleep, however few requests come."""
        if slept := self.count_sleeps() != self._sleeps:
            self._spare_s = _SLICE_S
        return slept

    def _ask_for_turn(self) -> None:
        if self.waiting and not self._turn_due:
            self._turn_due = True
            self._backlog.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._turn_due = False
        began = self.tick()
        while (arrival := self._next_to_shed()) is not None and self._clock() < began + _SLICE_S:
            self.overload.active = True
            self.refused[self.waiting[arrival]] += 1
            self.discard(arrival)
            arrival.shed()
        # Each new stream adds tokens, so while those alone keep the loop busy, a turn starts just one.
        has_time = began - self._turn_ended < _LONG_PASS_S or self.caught_up()
        until = self._clock() + (_SLICE_S if has_time else 0)
        while self._lines:
            self.discard(arrival := next(iter(self._lines[priority := max(self._lines)])))
            self._start(arrival, priority)
            if self._clock() >= until:
                break
        self._turn_ended = self._clock()
        self._ask_for_turn()

    def _start(self, arrival: Arrival, priority: int) -> None:
        window = self.overload.window
        window.started += 1
        window.lowest_started = min(window.lowest_started, priority)
        window.emptied |= not self.waiting
        arrival.start()

    def _refuses(self, priority: int) -> bool:
        """Whether a new request has to go during an overload. If so, it is counted."""
        overload, ahead = self.overload, 0
        for each, line in self._lines.items():
            if each >= priority:
                ahead += len(line)
        if ahead < overload.room:
            return False
        overload.window.came += 1
        self.refused[priority] += 1
        return True

    def _next_to_shed(self) -> Arrival | None:
        """A waiting request of the lowest priority that has to go, if there is one."""
        if not self._lines:
            return None
        overload, line = self.overload, self._lines[lowest := min(self._lines)]
        oldest, newest = next(iter(line)), next(reversed(line))
        # Only higher priorities had turns in the last window, so its own is not coming.
        starved = overload.active and lowest < overload.previous.lowest_started < math.inf
        if self._now - line[oldest] > (overload.window_s if starved else _HOPELESS * overload.bound_s):
            return oldest
        # The line grew while the overload could still have been a burst.
        too_long = overload.active and len(self.waiting) > 2 * overload.room
        return newest if too_long and self._now - line[newest] < _QUICK_WINDOWS * overload.window_s else None

    def tick(self) -> float:
        """Moves `_now` on, by one window at most, and returns the real time.

        Call it on a timer too, or a time without requests would be taken for a pause of the process.
        """
        now, overload = self._clock(), self.overload
        passed_s, self._ticked_at = now - self._ticked_at, now
        if passed_s > overload.window_s:
            overload.window.held_up = overload.previous.came * passed_s / overload.window_s
        self._now += min(passed_s, overload.window_s)
        if self._now - self._window_began >= overload.window_s:
            self._window_began = self._now
            overload.end_window(len(self.waiting), self.lag_s())
        if not self.waiting and now - self._turn_ended > overload.window_s:
            # A line that is empty for less time is no proof: tokens and arrivals come in waves.
            overload.active = overload.window.overloaded = False
        return now


def early_priority(request: Request, chunks: Sequence[bytes], rules: ModelRules) -> int:
    """The priority of a request that is not parsed yet: its objective's, or else its model's, or else 0."""
    if (priority := rules.objectives.get(request.objective)) is not None:
        return priority
    if rules.models_have_priorities and sum(map(len, chunks)) <= SMALL_BODY:
        with suppress(ValueError, RecursionError):
            if rule := rules.inference_models.get(msgspec.json.decode(b"".join(chunks), type=_Named).model):
                return rule.priority
    return 0
