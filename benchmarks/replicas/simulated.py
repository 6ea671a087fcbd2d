"""Many replicas and slow stores, in virtual time."""

from collections.abc import Sequence
from statistics import fmean

from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES
from epp.tools.sim.fleet import Fleet
from epp.tools.sim.policies import POLICIES
from epp.tools.sim.report import Table, percent, seconds
from epp.tools.sim.simulation import Setup
from epp.tools.sim.stats import summarize
from epp.tools.sim.workloads import WORKLOADS, generate

_SERVERS = 8
_LOAD = 0.9
_FLEETS = [(1, None), *((pickers, delay) for pickers in (2, 4, 16) for delay in (0.005, 0.05, None))]


def compare(name: str, seeds: Sequence[int], requests: int) -> Table:
    policy = POLICIES["default"]
    setup = policy.adapt(Setup([ENGINES[DEFAULT_ENGINE]] * _SERVERS))
    rate = _LOAD * _SERVERS * WORKLOADS[name].rate
    runs: dict[tuple[int, float | None], list[tuple[float, float]]] = {fleet: [] for fleet in _FLEETS}
    for seed in seeds:
        workload = generate(name, seed, count=requests, replicas=_SERVERS)
        for pickers, delay in _FLEETS:
            samples = Fleet(setup, policy.build, seed, pickers, delay).run(workload.jobs, rate)
            summary = summarize(samples[requests // 5 :], workload.ttft_limit, workload.tpot_limit)
            runs[pickers, delay].append((summary["hit_ratio"] or 0, summary["ttft_mean"] or 0))
    means = {fleet: tuple(map(fmean, zip(*results, strict=True))) for fleet, results in runs.items()}
    one = means[1, None]
    rows = [
        [
            f"{pickers}" + (f", sharing after {seconds(delay)}" if delay else ", alone" * (pickers > 1)),
            *beside(one, *means[pickers, delay]),
        ]
        for pickers, delay in _FLEETS
    ]
    return Table(
        f"Simulated: {name}, {_SERVERS} servers, {rate:.3g} requests/s", ["Replicas", *COLUMNS], rows
    )


COLUMNS = ["Cache hits", "against the first", "Mean TTFT", "against the first"]


def beside(first: Sequence[float], hits: float, ttft: float) -> list[str]:
    change = f"{hits / first[0] - 1:+.1%}" if first[0] else "-"
    return [percent(hits), change, seconds(ttft), f"{ttft / first[1] - 1:+.1%}"]
