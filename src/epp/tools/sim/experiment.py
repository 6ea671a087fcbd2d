"""Runs at one rate, and the search for the highest rate that meets the limits."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from epp.tools.sim.policies import Contender
from epp.tools.sim.simulation import Setup, Simulation
from epp.tools.sim.stats import Sample, percentile
from epp.tools.sim.workloads import Job

TARGET = 0.9
"""The share of requests that must meet both limits."""
_WARM_UP_SHARE = 0.15
_COOL_DOWN_SHARE = 0.08
_FAILED_STRAIN = 1e6
_PRECISION = math.log(1.02)
"""The search works on the logarithms of rates, and stops within 2%."""
_MAX_DISTANCE = math.log(256)
"""It gives up this far from its first guess."""


@dataclass(frozen=True, slots=True)
class SimulatedRun:
    samples: list[Sample]
    """Without the first requests and the last, which meet a pool that is filling or draining."""
    plugin_faults: Counter[tuple[str, str, str]]
    """Over the whole run, by extension point, plugin name and plugin type."""
    ejections: int


def simulate(jobs: Iterable[Job], rate: float, setup: Setup, contender: Contender, seed: int) -> SimulatedRun:
    simulation = Simulation(contender.adapt(setup), contender.build, seed)
    samples = simulation.run(jobs, rate)
    first, last = int(len(samples) * _WARM_UP_SHARE), len(samples) - int(len(samples) * _COOL_DOWN_SHARE)
    return SimulatedRun(samples[first:last], simulation.plugin_faults(), simulation.ejections())


def run(jobs: Iterable[Job], rate: float, setup: Setup, contender: Contender, seed: int) -> list[Sample]:
    """Simulates, for a caller that wants only the samples."""
    return simulate(jobs, rate, setup, contender, seed).samples


def strain(samples: Sequence[Sample], ttft_limit: float, tpot_limit: float) -> float:
    """The factor by which the limits must be stretched for `TARGET` of the requests to meet both."""
    factors = sorted(
        _FAILED_STRAIN if (ttft := s.ttft) is None else max(ttft / ttft_limit, (s.tpot or 0) / tpot_limit)
        for s in samples
    )
    return percentile(factors, TARGET) if factors else _FAILED_STRAIN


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
            # The answer lies between two known rates: interpolate, and try there unless they are close.
            width, share = high[0] - low[0], low[1] / (low[1] - high[1])
            if width <= _PRECISION or (width <= 8 * _PRECISION and high[1] - low[1] < 0.2):
                return math.exp(low[0] + width * share)
            position = low[0] + width * min(0.75, max(0.25, share))
        else:
            # All known rates are on one side of it: step outwards, further each time.
            edge, excess = points[-1] if low else points[0]
            if abs(edge - math.log(guess)) > _MAX_DISTANCE:
                return math.inf if low else 0.0
            position = edge - math.copysign(max(stride, min(0.3, abs(excess) / 3)), excess or -1)
            stride *= 2
        rate = math.exp(position)
        known[rate] = strain_at(rate)
