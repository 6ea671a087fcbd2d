"""The speed and the shape of the pool's engines, fitted to how long recent requests took.

Any part of a request's life is taken to last a sum of amounts of work, each times its own number of seconds.
Those numbers tell engines apart. Where prompts are computed in turn, the work ahead of a prompt takes as long as
its own; where they are computed side by side, it takes no time, and a busy engine is slower at everything.
Until timings say otherwise, they are those of vLLM on a GPU.
"""

import math
from collections import deque
from collections.abc import Sequence
from operator import mul
from statistics import fmean, median
from typing import NamedTuple

from epp.plugins.cost.least_squares import LeastSquares
from epp.plugins.cost.slowdown import Slowdown

_GUESS_S_PER_WORK = 6e-5
"""About a 32B model on two H100s."""
_WINDOW = 512
"""The timings that are kept."""
_SETTLED_TIMINGS = 16
_MIN_REFIT_INTERVAL_S, _MAX_REFIT_INTERVAL_S = 2.0, 20.0
_DRIFT, _DRIFT_PER_TIMING = 8.0, 0.15
"""How large the sum of the errors' logarithms must be to bring the next fit forward."""
_OUTLIER = 0.2
"""A timing that is further off than this pulls no harder for it."""
_CORRELATION = 3.0
"""Timings that overlap share their luck, so they count as if they were this many times as noisy."""

# The unknowns, in the order of `Timing`.
_PREFILL, _MISSED, _AHEAD, _CROWDED, _STALL, _STEP, _SEQUENCE, _CONTEXT, _FIRST_TOKEN = range(9)
_SHAPE = {
    _MISSED: (_PREFILL, 0.0, 0.3, 0.0),
    _AHEAD: (_PREFILL, 1.0, 0.5, 0.0),
    _CROWDED: (_PREFILL, 0.0, 0.1, 0.0),
    _STALL: (_PREFILL, 1.0, 0.5, 0.0),
    _SEQUENCE: (_STEP, 1 / 300, 0.1, 1 / 1000),
    _CONTEXT: (_STEP, 1 / 300_000, 1e-5, 0.0),
}
"""For each unknown: the speed that it is a multiple of, the usual multiple on a GPU, the spread of that
multiple among engines, and its minimum."""
_FIRST_TOKEN_STEPS = 1.5
"""On a GPU a prompt waits half a step to be seen, and then shares a whole one with those that are decoding."""


def prefill_work(tokens: float, cached_tokens: float, prompts: int) -> float:
    """The work of computing prompts: their uncached tokens, plus each token's attention to those before it."""
    return (tokens - cached_tokens) * (1 + (tokens + cached_tokens) / prompts / 65536)


class Timing(NamedTuple):
    """What an engine did during one part of a request's life, and how long that part was."""

    prefill_work: float
    unconfirmed_work: float
    """What a predicted cache hit would have saved, if the engine did not say whether there was one."""
    work_ahead: float
    """Earlier prompts that were still to be computed when it was sent."""
    crowded_work: float
    """Its own prefill work, times the sequences that were running."""
    later_work: float
    """The prompts that were sent while it was decoding."""
    steps: float
    sequences: float
    context_tokens: float
    """These two are means over its steps."""
    first_tokens: int
    """1 if this part begins when the request was sent, or else 0."""
    seconds: float
    shows_prefill: bool
    """False if its prefill was so short that the error in its cache match may be most of it."""
    prefill_slowdown: Slowdown
    decode_slowdown: Slowdown


class Speeds:
    """The seconds that each kind of work takes on the pool's average endpoint."""

    def __init__(self) -> None:
        self.fits = 0
        """Grows whenever the speeds change."""
        self._timings: deque[Timing] = deque(maxlen=_WINDOW)
        self._new_timings = 0
        self._new_error = 0.0
        self._fitted_at = -math.inf
        values = [_GUESS_S_PER_WORK, 0, 0, 0, 0, 300 * _GUESS_S_PER_WORK, 0, 0, _FIRST_TOKEN_STEPS]
        for unknown, (speed, usual, _, _) in _SHAPE.items():
            values[unknown] = usual * values[speed]
        self._adopt(values)

    @property
    def settled(self) -> bool:
        """Whether enough has been timed for an error to say something about an endpoint."""
        return len(self._timings) >= _SETTLED_TIMINGS

    @property
    def window_full(self) -> bool:
        return len(self._timings) == _WINDOW

    def expected_s(self, timing: Timing) -> tuple[float, float]:
        """How long its prefill work and its steps should have taken."""
        own, unconfirmed, ahead, crowded, later, steps, sequences, context_tokens, first = timing[:9]
        v = self._values
        return (
            v[0] * own + v[1] * unconfirmed + v[2] * ahead + v[3] * crowded + v[4] * later,
            (steps + v[8] * first) * (v[5] + v[6] * sequences + v[7] * context_tokens),
        )

    def learn(self, timing: Timing, log_error: float, now: float) -> None:
        """Keeps a timing. A fit takes a millisecond or two, so fits are rare for as long as they hold."""
        self._timings.append(timing)
        self._new_timings += 1
        self._new_error += log_error
        kept, new, since_s = len(self._timings), self._new_timings, now - self._fitted_at
        if (
            (kept < _WINDOW and new >= kept // 4)
            or since_s > _MAX_REFIT_INTERVAL_S
            or (since_s > _MIN_REFIT_INTERVAL_S and abs(self._new_error) > _DRIFT + new * _DRIFT_PER_TIMING)
        ):
            self._new_timings, self._new_error, self._fitted_at = 0, 0.0, now
            for _ in range(3 if kept < _WINDOW // 4 else 1):
                self._fit()

    def learn_upper_bound(self, seconds: float, work: float) -> None:
        """Updates the speeds from the time that this much prefill and an answer of unknown length took.

        Without better evidence, they settle where one request in 25 seems to end before its prefill does.
        """
        if not self.settled:
            if seconds < self.prefill_s_per_work * work:
                self._scale(0.95)
            elif self.prefill_s_per_work < _GUESS_S_PER_WORK:
                self._scale(1.002)

    def _adopt(self, values: list[float]) -> None:
        values[_PREFILL] = min(1.0, max(1e-7, values[_PREFILL]))
        values[_STEP] = min(300.0, max(1e-6, values[_STEP]))
        for unknown, (speed, _, _, least) in _SHAPE.items():
            values[unknown] = max(values[unknown], least * values[speed])
        self._values = values
        self.fits += 1
        self.prefill_s_per_work = per_work = values[_PREFILL]
        self.prefill_s_per_work_per_sequence = values[_CROWDED]
        self.missed_share = min(1.0, values[_MISSED] / per_work)
        """The share of predicted cache hits that took as long as a miss."""
        self.in_turn_share = min(1.5, values[_AHEAD] / per_work)
        """How much of the earlier prompts' time a prompt waits for: 1 in turn, and 0 side by side."""
        self.stall_share = min(1.0, values[_STALL] / per_work)
        """How much of a prefill's time the running answers stand still for."""
        self.step_s = values[_STEP]
        self.step_s_per_sequence = values[_SEQUENCE]
        self.step_s_per_token = values[_CONTEXT]
        self.first_token_steps = values[_FIRST_TOKEN]
        """What a first token takes beyond its prefill, in steps."""

    def _scale(self, factor: float) -> None:
        self._adopt([*(value * factor for value in self._values[:_FIRST_TOKEN]), self.first_token_steps])

    def _fit(self) -> None:
        """Takes one Gauss-Newton step. Errors are ratios, so that a short timing counts as much as a long one."""
        *works, steps, sequences, tokens, firsts, seconds, shown, prefillers, decoders = zip(
            *self._timings, strict=True
        )
        prefill_factors, decode_factors = _factors(prefillers), _factors(decoders)
        v = self._values
        all_steps = [
            (n + v[8] * first) * f for n, first, f in zip(steps, firsts, decode_factors, strict=True)
        ]
        step_s = [v[5] + v[6] * n + v[7] * t for n, t in zip(sequences, tokens, strict=True)]
        ratios = [
            actual_s / (f * (v[0] * a + v[1] * b + v[2] * c + v[3] * d + v[4] * e) + n * each_s + 1e-9)
            for a, b, c, d, e, f, n, each_s, actual_s in zip(
                *works, prefill_factors, all_steps, step_s, seconds, strict=True
            )
        ]
        # A guess that is off by the same factor everywhere is corrected at once, and keeps its shape.
        scale = median(ratios)
        self._scale(scale)
        v, errors = self._values, [math.log(ratio / scale) for ratio in ratios]
        noise = _CORRELATION * max(0.05, 1.5 * median(map(abs, errors)), 1 / len(errors))
        weights = [(1.0 if abs(e) < _OUTLIER else math.sqrt(_OUTLIER / abs(e))) / noise for e in errors]

        # Each column is how far a timing's logarithm moves with one unknown.
        per_s = [w * ratio / scale / s for w, ratio, s in zip(weights, ratios, seconds, strict=True)]
        per_work, per_step = _times(per_s, prefill_factors), _times(per_s, all_steps)
        columns = [_times(per_work, work) for work in works]
        for unknown in _PREFILL, _AHEAD, _CROWDED:
            columns[unknown] = _times(columns[unknown], shown)
        columns += per_step, _times(per_step, sequences), _times(per_step, tokens)
        columns.append(
            [w * f * n * s * scale for w, f, n, s in zip(per_s, decode_factors, firsts, step_s, strict=True)]
        )
        changes = self._solve(LeastSquares(columns, _times(weights, errors)))
        self._adopt([value + change for value, change in zip(v, changes, strict=True)])

    def _solve(self, problem: LeastSquares) -> list[float]:
        """The change in each unknown. What the timings cannot tell stays as it is on a GPU."""
        v = self._values
        lowest = [-0.7 * value for value in v]
        for speed in _PREFILL, _STEP:
            problem.add_prior({speed: 1}, 0, v[speed])
        for unknown, (speed, usual, spread, least) in _SHAPE.items():
            problem.add_prior({unknown: 1, speed: -usual}, usual * v[speed] - v[unknown], spread * v[speed])
            lowest[unknown] = least * v[speed] - v[unknown]
        problem.add_prior({_FIRST_TOKEN: 1}, _FIRST_TOKEN_STEPS - v[_FIRST_TOKEN], 1.0)
        return problem.solve(lowest)


def _times(left: Sequence[float], right: Sequence[float]) -> list[float]:
    return list(map(mul, left, right))


def _factors(slowdowns: Sequence[Slowdown]) -> list[float]:
    """Each timing's endpoint against the mean of them all, so that a slow endpoint does not bend the shape."""
    logs = [slowdown.log_mean for slowdown in slowdowns]
    mean = fmean(logs)
    return [math.exp(log - mean) for log in logs]
