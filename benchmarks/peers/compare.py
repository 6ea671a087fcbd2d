"""Compares routers. Two are only ever compared on the seeds that both have run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from benchmarks.peers.configs import PEERS
from benchmarks.peers.results import Run

FIGURES = {"ttft_s": "TTFT", "latency_s": "latency"}
_CONTENDER_MARGINS = {"ttft_s": 1.25, "latency_s": 1.05}


@dataclass(frozen=True, slots=True)
class Ratio:
    """One router's figure divided by another's."""

    overall: float
    by_seed: dict[int, float]


class Standings:
    """One figure of every router, from runs of one engine and workload."""

    def __init__(self, runs: Iterable[Run], figure: str) -> None:
        self._means: dict[str, dict[int, float]] = {}
        for run in runs:
            self._means.setdefault(run.router, {})[run.case.seed] = run.mean(figure)

    def ratio(self, router: str, other: str) -> Ratio | None:
        """None if they have no seed in common."""
        above, below = self._means.get(router, {}), self._means.get(other, {})
        if not (seeds := sorted(above.keys() & below.keys())):
            return None
        overall = fmean(above[seed] for seed in seeds) / fmean(below[seed] for seed in seeds)
        return Ratio(overall, {seed: above[seed] / below[seed] for seed in seeds})

    def best_peer(self) -> str | None:
        """Starts from the peer with the most seeds, and lets each other one replace it by beating it."""
        peers = sorted((peer for peer in PEERS if peer in self._means), key=lambda p: -len(self._means[p]))
        best = next(iter(peers), None)
        for peer in peers[1:]:
            if best and (ratio := self.ratio(peer, best)) and ratio.overall < 1:
                best = peer
        return best

    def against_best(self, router: str) -> Ratio | None:
        return self.ratio(router, best) if (best := self.best_peer()) else None


def geometric_mean_of(ratios: Sequence[Ratio]) -> Ratio:
    """Over workloads. A seed has a figure of its own only if every workload has run it."""
    seeds = sorted(set.intersection(*(set(ratio.by_seed) for ratio in ratios)))
    by_seed = {seed: geometric_mean(ratio.by_seed[seed] for ratio in ratios) for seed in seeds}
    return Ratio(geometric_mean(ratio.overall for ratio in ratios), by_seed)


def is_contender(peer: str, runs: Sequence[Run]) -> bool:
    """Whether more seeds could show this peer to be the best at either figure, on one engine and workload."""
    sound = [run for run in runs if not run.conditions.faults()]
    for figure, margin in _CONTENDER_MARGINS.items():
        ratio = Standings(sound, figure).against_best(peer)
        if ratio is None or min(ratio.by_seed.values()) <= margin:
            return True
    return False
