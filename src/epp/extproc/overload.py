"""Tells an overload of the picker's own CPU from a burst or a pause, by watching the line of new requests.

All three make the line long, but only an overload keeps it from shrinking. So its length is noted at the end of
each window, which is a ninth of `--max-loop-lag`. Three windows make a span. An overload begins if either holds:

- The oldest request has waited past the bound, and the line's low point has not fallen in three spans. As in CoDel,
  low points are what counts, since a burst or a pause raises them only once.
- The line has grown for a whole span, and is longer than a burst or a pause can explain. Just after an overload
  neither is an excuse, so that a lull does not let the line grow long again.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

_WINDOWS, _SPAN = 9, 3
_BURST = 1500
"""A burst of 1,000 requests, and those that come while it is read."""


@dataclass(slots=True)
class Window:
    came: int = 0
    started: int = 0
    lowest_started: float = math.inf
    """The lowest priority that had a turn."""
    emptied: bool = False
    held_up: float = 0.0
    """How many requests a pause will have kept back, at the rate from before it."""
    left_waiting: int = 0
    overloaded: bool = False


class Overload:
    def __init__(self, bound_s: float) -> None:
        self.active = False
        self.room = 1
        """How many may wait during an overload: a window's work, which is enough to keep the CPU busy."""
        self.bound_s = bound_s
        self.window_s = bound_s / _WINDOWS
        self.window = Window()
        """The current one, which the line fills in."""
        self.previous = Window()
        self._windows = deque([self.previous], maxlen=_WINDOWS)

    def end_window(self, waiting: int, lag_s: float) -> None:
        ended = self.previous = self.window
        ended.left_waiting = waiting
        self._windows.append(ended)
        self.window = Window()
        # If the line emptied, the picker could have started more, and the room grows.
        # It shrinks gradually, or one window that a pause cut short would empty the line.
        self.room = max(1, ended.started * (2 if ended.emptied else 1), self.room // 2)
        windows = list(self._windows)
        if self.active:
            self.active = not _has_recovered(windows[-_SPAN:])
        else:
            self.active = (lag_s > self.bound_s and _never_shrank(windows)) or _outgrew_a_burst(windows)
        self.window.overloaded = self.active


def _never_shrank(windows: list[Window]) -> bool:
    lengths = [window.left_waiting for window in windows]
    lows = [min(lengths[at : at + _SPAN]) for at in range(0, len(lengths), _SPAN)]
    return lows == sorted(lows)


def _outgrew_a_burst(windows: list[Window]) -> bool:
    lengths = [window.left_waiting for window in windows[-_SPAN - 1 :]]
    grew = len(lengths) > _SPAN and all(before < after for before, after in pairwise(lengths))
    # More come while those that a pause kept back are read.
    explained = _BURST + 2 * sum(window.held_up for window in windows)
    if any(window.overloaded for window in windows):
        explained = 0
    return grew and lengths[-1] > max(explained, sum(window.started for window in windows[-_SPAN:]))


def _has_recovered(span: list[Window]) -> bool:
    """Whether all that came could have been served, and the line can be within the bound."""
    came, started = sum(window.came for window in span), sum(window.started for window in span)
    return came <= started and span[-1].left_waiting < started * _WINDOWS / _SPAN
