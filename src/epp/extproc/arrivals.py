"""New requests wait here for the event loop, and are refused here if the picker's CPU cannot keep up.

Tokens come first, so when CPU is short it is this line that grows. How long its oldest request has waited is
the loop's lag. The picker is overloaded once the lag is past its bound and the line is not shrinking. As in
CoDel, that is judged by the line's low points, which a burst or a pause raises only once.

While it is overloaded, a new request is refused at once if a ninth of the bound's work is already ahead of it.
That is enough to keep the CPU busy. Lower priorities are never ahead, so they are refused first. Requests that
have joined the line keep their place: a refusal is of use to a client only if it is quick.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import msgspec

from epp.apis.steps import SMALL_BODY
from epp.core.errors import Code, Rejected
from epp.core.model_rules import ModelRules
from epp.core.types import Clock, Request
from epp.extproc.backlog import Backlog

OVERLOADED = Rejected.for_now(Code.UNAVAILABLE, "the picker is out of CPU; see --max-loop-lag", "saturated")
"""It is shared, and so never raised: a refusal has to cost far less than a pick."""

_REQUEST_HEADERS_TAG = b"\x12"
_SAMPLE_INTERVAL_S = 1.0
_SLICE_S, _LONG_PASS_S = 0.002, 0.01
_WINDOWS = 9
"""The bound on lag is cut into this many windows, and these into three spans."""
_SPAN = _WINDOWS // 3
_HOPELESS = 5
"""No request waits longer than this many times the bound, even in a line that is shrinking."""


class _Window(NamedTuple):
    came: int
    started: int
    left_waiting: int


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
        self.refused = Counter({0: 0})
        """By priority. Priorities come from the cluster's objects, never from clients."""
        self.waiting: dict[Arrival, int] = {}
        """Each one's priority."""
        self._lines: dict[int, OrderedDict[Arrival, float]] = {}
        """When each came, by priority. No line is empty."""
        self._backlog = backlog
        self._clock = clock
        self._bound_s = max_lag_s or math.inf
        self._due = False
        self._now = self._window_began = 0.0
        """The time, without the process's pauses."""
        self._ticked_at = self._turn_ended = clock()
        self._window_s = self._bound_s / _WINDOWS
        self._windows: deque[_Window] = deque(maxlen=_WINDOWS)
        self._came = self._started = 0
        self._lowest_started = self._starved_below = math.inf
        """The lowest priority that had a turn in this window, and in the last."""
        self._room = 1
        self._overloaded = self._caught_up = False
        self._sampled_at = -math.inf
        self.count_sleeps: Callable[[], int] = int
        """How often the loop has found nothing to do. Unless it is set, every request waits for a turn."""
        self._sleeps, self._woke_at = 0, -math.inf

    def add(self, arrival: Arrival, priority: int) -> None:
        if not self.waiting and self._has_time_to_spare():
            # This saves it two passes of the loop.
            arrival.start()
            # A plugin that blocks is no sign of spare time.
            self._sleeps = self.count_sleeps()
            return
        if self._tick() - self._turn_ended > self._window_s and not self.waiting:
            # A line that is empty for less time is no proof: tokens and arrivals come in waves.
            self._overloaded = False
        if self._refuses(priority):
            arrival.shed()
            return
        self._came += 1
        self.waiting[arrival] = priority
        self._lines.setdefault(priority, OrderedDict())[arrival] = self._now
        self._ask_for_turn()

    def turns_away(self, message: bytes, rules: ModelRules) -> bool:
        """Whether to refuse a stream at its first message, unread, which costs far less than after its body.

        That needs request headers that can only mean priority 0.
        """
        if not self._overloaded:
            return False
        text = message.lower()
        if rules.models_have_priorities or (rules.objectives and b"-objective" in text):
            return False
        # A gRPC client needs another form of refusal.
        if not message.startswith(_REQUEST_HEADERS_TAG) or b"application/grpc" in text:
            return False
        return self._refuses(0)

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
        return max(map(self._wait_s, self._lines), default=0.0)

    def _has_time_to_spare(self) -> bool:
        """Whether the loop slept just now. One that tokens keep busy does not, however few requests come."""
        if (sleeps := self.count_sleeps()) != self._sleeps:
            self._sleeps, self._woke_at = sleeps, self._clock()
        return self._clock() < self._woke_at + _SLICE_S

    def _ask_for_turn(self) -> None:
        if self.waiting and not self._due:
            self._due = True
            self._backlog.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._due = False
        until = self._tick() + _SLICE_S
        while self._shed_one() and self._clock() < until:
            pass
        # Each new stream adds tokens, so while those alone keep the loop busy, a turn starts just one.
        until = self._clock() + (_SLICE_S if self._ticked_at - self._turn_ended < _LONG_PASS_S else 0)
        while self._lines:
            self._started += 1
            self._lowest_started = min(self._lowest_started, priority := max(self._lines))
            self._pop(priority).start()
            if self._clock() >= until:
                break
        self._caught_up |= not self._lines
        self._turn_ended = self._clock()
        self._ask_for_turn()

    def _refuses(self, priority: int) -> bool:
        """Whether a new request has to go. If so, it is counted."""
        if not self._overloaded:
            return False
        if sum(len(line) for each, line in self._lines.items() if each >= priority) < self._room:
            return False
        self._came += 1
        self.refused[priority] += 1
        return True

    def _shed_one(self) -> bool:
        """Refuses the oldest request of the lowest priority, if its turn is not coming."""
        if not self._lines:
            return False
        lowest = min(self._lines)
        starved = self._overloaded and lowest < self._starved_below < math.inf
        if self._wait_s(lowest) <= (self._window_s if starved else _HOPELESS * self._bound_s):
            return False
        self._overloaded = True
        self.refused[lowest] += 1
        self._pop(lowest).shed()
        return True

    def _pop(self, priority: int) -> Arrival:
        self.discard(arrival := next(iter(self._lines[priority])))
        return arrival

    def _wait_s(self, priority: int) -> float:
        return self._now - next(iter(self._lines[priority].values()))

    def _tick(self) -> float:
        """Moves `_now` on, by one window at most, and returns the real time."""
        now = self._clock()
        self._now += min(now - self._ticked_at, self._window_s)
        self._ticked_at = now
        if self._now - self._window_began >= self._window_s:
            self._windows.append(_Window(self._came, self._started, len(self.waiting)))
            # The room shrinks gradually, or one window that a pause cut short would empty the line.
            # If the line did empty, the picker could have started more, and the room grows.
            self._room = max(1, self._started * (2 if self._caught_up else 1), self._room // 2)
            self._caught_up = False
            self._starved_below, self._lowest_started = self._lowest_started, math.inf
            self._window_began, self._came, self._started = self._now, 0, 0
            self._overloaded = not self._has_recovered() if self._overloaded else self._falls_behind()
        return now

    def _falls_behind(self) -> bool:
        """Whether the lag is past its bound, and the line's low point has not fallen in three spans."""
        lengths = [window.left_waiting for window in self._windows]
        lows = [min(lengths[at : at + _SPAN]) for at in range(0, len(lengths), _SPAN)]
        return self.lag_s() > self._bound_s and lows == sorted(lows)

    def _has_recovered(self) -> bool:
        """Whether all that came in the last span could have been served, and the line fits in the bound."""
        span = list(self._windows)[-_SPAN:]
        came, started = sum(window.came for window in span), sum(window.started for window in span)
        return came <= started and len(self.waiting) < started * _WINDOWS / _SPAN


def early_priority(request: Request, chunks: Sequence[bytes], rules: ModelRules) -> int:
    """The priority of a request that is not parsed yet: its objective's, or else its model's, or else 0."""
    if (priority := rules.objectives.get(request.objective)) is not None:
        return priority
    if rules.models_have_priorities and sum(map(len, chunks)) <= SMALL_BODY:
        with suppress(ValueError, RecursionError):
            if rule := rules.inference_models.get(msgspec.json.decode(b"".join(chunks), type=_Named).model):
                return rule.priority
    return 0
