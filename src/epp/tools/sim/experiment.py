"""Runs at one rate, and the search for the highest rate that meets the limits."""

import math
from collections.abc import Callable, Iterable, Sequence

from epp.tools.sim.policies import Contender
from epp.tools.sim.simulation import Setup, Simulation
from epp.tools.sim.stats import Sample, percentile
from epp.tools.sim.workloads import Job

TARGET = 0.9
"""The share of requests that must meet both limits."""
_WARM_UP = 0.15
_COOL_DOWN = 0.08
_HOPELESS = 1e6
_CLOSE = math.log(1.02)
_REACH = math.log(256)


def run(jobs: Iterable[Job], rate: float, setup: Setup, contender: Contender, seed: int) -> list[Sample]:
    """Leaves out the first requests and the last, which meet a pool that is filling or draining."""
    samples = Simulation(contender.adapt(setup), contender.build, seed).run(jobs, rate)
    return samples[int(len(samples) * _WARM_UP) : len(samples) - int(len(samples) * _COOL_DOWN)]


def strain(samples: Sequence[Sample], ttft_limit: float, tpot_limit: float) -> float:
    """The factor by which the limits must be stretched for `TARGET` of the requests to meet both."""
    factors = sorted(
        _HOPELESS if (ttft := s.ttft) is None else max(ttft / ttft_limit, (s.tpot or 0) / tpot_limit)
        for s in samples
    )
    return percentile(factors, TARGET) if factors else _HOPELESS


def goodput(strain_at: Callable[[float], float], guess: float, slack: float = 1.0) -> float:
    """The rate at which the strain reaches `slack`: 0 if it is always above, infinite if it never gets there.

    Strain rises smoothly where the share within the limits falls off a cliff, so few runs are needed.
    """
    known = {guess: strain_at(guess)}
    stride = math.log(1.03)
    while True:
        points = sorted((math.log(rate), math.log(value / slack)) for rate, value in known.items())
        low = max((point for point in points if point[1] <= 0), default=None)
        high = min((point for point in points if point[1] > 0 and (not low or point > low)), default=None)
        if low and high:
            width, share = high[0] - low[0], low[1] / (low[1] - high[1])
            if width <= _CLOSE or (width <= 8 * _CLOSE and high[1] - low[1] < 0.2):
                return math.exp(low[0] + width * share)
            position = low[0] + width * min(0.75, max(0.25, share))
        else:
            edge, excess = points[-1] if low else points[0]
            if abs(edge - math.log(guess)) > _REACH:
                return math.inf if low else 0.0
            position = edge - math.copysign(max(stride, min(0.3, abs(excess) / 3)), excess or -1)
            stride *= 2
        rate = math.exp(position)
        known[rate] = strain_at(rate)
