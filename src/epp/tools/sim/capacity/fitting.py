"""Fits an engine model's times by Gauss-Newton steps on a replay.

The residuals are logarithms of predicted over recorded times, so a short request counts as much as a long one.
Huber's loss keeps a few stalls from deciding the fit. The slopes come from replaying with each time a little longer.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import mul
from statistics import fmean
from typing import Any, NamedTuple

from epp.tools.sim.capacity.replay import Served, replay
from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES, EngineModel
from epp.tools.sim.stats import percentile

_BATCHING_KEYS = ("base", "prefill", "attention", "decode", "read", "delay")
_PARALLEL_KEYS = ("base", "prefill", "overhead", "slowdown", "delay")
_DECODE_KEYS = ("base", "decode", "read", "slowdown")
"""Times per token tell these apart. Times to the first token would only add noise to their slopes."""
_RANGES = {"base": (1e-5, 10), "prefill": (1e-9, 1)}
"""What an engine file allows. The other times go from 0 to 1."""
_HUBER = 0.1
_PADDING_STEPS = 8
_STAGES = ((0.2, False), (0.02, False), (0.1, True), (0.004, True))
"""Ways to find slopes, each used until it stops helping: a nudge, and whether first tokens count for `_DECODE_KEYS`.

The nudge starts large, since any change reorders a few requests, which would drown the effect of a small one.
First tokens do tell of decode times when queues are long.
"""
_PULL = 0.02
"""The weight of the first guess, which decides whatever the trace cannot. One request's weight is 1."""


class Fit(NamedTuple):
    loss: float
    model: EngineModel


def fitted_keys(model: EngineModel) -> Sequence[str]:
    return _PARALLEL_KEYS if model.parallel else _BATCHING_KEYS


class Fitter:
    def __init__(self, served: Sequence[Served]) -> None:
        self._served = served
        # A stream's latency follows from its other two times.
        self._targets = [
            (each, name, value)
            for each in served
            if each.scored
            for name, value in each.recorded().items()
            if name != "latency" or each.first_token is None
        ]
        self._scales = _scales(served)
        usual, base, prefill = ENGINES[DEFAULT_ENGINE], self._scales["base"] / 2, self._scales["prefill"] / 2
        self._guess = dict.fromkeys(self._scales, 0.0) | {
            "base": base,
            "prefill": prefill,
            "attention": prefill * usual.attention / usual.prefill,
            "decode": base * usual.decode / usual.base,
            "read": base * usual.read / usual.base,
        }

    def first_guess(self, model: EngineModel) -> EngineModel:
        return _with_times(model, {key: self._guess[key] for key in fitted_keys(model)})

    def improve(self, model: EngineModel, steps: int) -> Fit:
        """Takes up to so many steps, and stops early when they no longer help."""
        residuals = self._residuals(model)
        best = Fit(_loss(residuals), model)
        stages = list(_STAGES)
        for _ in range(steps):
            before, change = best, self._step(best.model, residuals, *stages[0])
            # Noise in the slopes makes a step too short, so longer ones are tried while they help.
            for shares in (1, 2, 4, 8), (0.3,):
                for share in shares if best is before else ():
                    times = {key: getattr(before.model, key) + share * change[key] for key in change}
                    found = self._residuals(tried := _with_times(before.model, times))
                    if (loss := _loss(found)) >= best.loss:
                        break
                    best, residuals = Fit(loss, tried), found
            if best.loss > 0.97 * before.loss:
                del stages[0]
                if not stages:
                    break
        return best

    def _residuals(self, model: EngineModel) -> list[float]:
        predictions = replay(self._served, model)
        # Where in a step a request arrives is luck. Padding keeps that from outweighing a short time to first token.
        padding_s = {"ttft": _PADDING_STEPS * self._scales["base"], "tpot": 0, "latency": 0}
        return [
            math.log((predictions[each][name] + padding_s[name]) / (value + padding_s[name]))
            for each, name, value in self._targets
        ]

    def _step(
        self, model: EngineModel, residuals: Sequence[float], nudge: float, queues: bool
    ) -> dict[str, float]:
        """The change in each time that would fit best if the residuals were linear. No time goes below zero."""
        keys, scales = fitted_keys(model), self._scales
        slopes = []
        for key in keys:
            nudged = self._residuals(_with_times(model, {key: getattr(model, key) + nudge * scales[key]}))
            ignored = "ttft" if key in _DECODE_KEYS and not queues else None
            rows = zip(nudged, residuals, self._targets, strict=True)
            slopes.append([0 if name == ignored else (new - old) / nudge for new, old, (_, name, _) in rows])
        # A steep slope means that the request jumped a queue or joined one, which is not linear.
        weights = [
            _HUBER / max(_HUBER, abs(residual)) / max(1, math.hypot(*row)) ** 2
            for residual, *row in zip(residuals, *slopes, strict=True)
        ]
        weighted = [list(map(mul, weights, column)) for column in slopes]
        curvature = [[sum(map(mul, row, column)) for column in slopes] for row in weighted]
        gradient = [sum(map(mul, row, residuals)) for row in weighted]
        for i, key in enumerate(keys):
            curvature[i][i] += _PULL
            gradient[i] += _PULL * (getattr(model, key) - self._guess[key]) / scales[key]
        # Coordinate descent solves the normal equations, and keeps to the bounds.
        change, lowest = [0.0] * len(keys), [-getattr(model, key) / scales[key] for key in keys]
        for _ in range(300):
            for i, row in enumerate(curvature):
                change[i] = max(lowest[i], change[i] - (gradient[i] + sum(map(mul, row, change))) / row[i])
        return {key: amount * scales[key] for key, amount in zip(keys, change, strict=True)}


def _scales(served: Sequence[Served]) -> dict[str, float]:
    """For each time, about the value at which it alone would explain what was recorded."""
    recorded = [(each.record, each.recorded()) for each in served if each.scored]
    steps_s = sorted(t.get("tpot") or t["latency"] / max(1, r.output_length) for r, t in recorded)
    step_s = min(percentile(steps_s, 0.5), 2 * percentile(steps_s, 0.005))
    # Low in the range, because any wait is part of it. In overload, only the very first requests did not wait.
    waits_s = sorted(each.first_token - each.sent for each in served if each.first_token is not None)
    waits_s = waits_s or sorted(t["latency"] / 4 for _, t in recorded)
    first_token_s = max(1e-4, min(percentile(waits_s, 0.25), 10 * percentile(waits_s, 0.01)))
    prompt = max(1.0, fmean(r.input_length for r, _ in recorded))
    served = [each for each in served if each.scored]
    span_s = (max(each.ended for each in served) - served[0].sent) * len({r.endpoint for r, _ in recorded})
    batch = 1 + sum(each.ended - (each.first_token or each.sent) for each in served) / max(1e-3, span_s)
    return {
        "base": step_s,
        "prefill": first_token_s / prompt,
        "attention": first_token_s / prompt**2,
        "decode": step_s / batch,
        "read": step_s / batch / prompt,
        "delay": first_token_s,
        "overhead": first_token_s,
        "slowdown": 1 / batch,
    }


def _with_times(model: EngineModel, times: Mapping[str, float]) -> EngineModel:
    allowed: dict[str, Any] = {}
    for key, value in times.items():
        low, high = _RANGES.get(key, (0, 1))
        allowed[key] = min(high, max(low, value))
    return replace(model, **allowed)


def _loss(residuals: Sequence[float]) -> float:
    return fmean(r * r / 2 if abs(r) < _HUBER else _HUBER * (abs(r) - _HUBER / 2) for r in residuals)
