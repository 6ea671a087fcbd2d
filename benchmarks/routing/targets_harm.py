"""Whether targets do harm where the forecast is poor: on the regret search's engines, faults and clients."""

import logging
from collections import defaultdict
from statistics import fmean, geometric_mean

from benchmarks.routing.lab import show
from benchmarks.routing.targets import with_targets
from epp.tools.sim.policies import POLICIES
from epp.tools.sim.regret.cases import make_case
from epp.tools.sim.regret.ranges import FIRST_FRESH_SEED, RANGES, TIMEOUT_S, WARM_UP_SHARE
from epp.tools.sim.simulation import Simulation
from epp.tools.sim.stats import attainment, percentile

_TIGHTNESS = (0.5, 0.9)
"""Each target is this quantile of what requests get without targets. So the first cannot be met for most."""
_MOST_LOST = 0.02
_SCORERS = ("cost-scorer", "cost-split-handler")


def _play(case, contender, luck=0):
    simulation = Simulation(contender.adapt(case.setup), contender.build, case.seed + luck)
    if case.clients:
        simulation.run_clients(case.jobs, case.clients)
    else:
        simulation.run(case.jobs, case.rate)
    assert not simulation.plugin_faults().total(), f"a plugin failed in case {case.seed}"
    exchanges = [
        e for e in simulation.exchanges if case.setup.can_serve(e.job) and e.job.call != "count-tokens"
    ]
    return [exchange.sample for exchange in exchanges[int(len(exchanges) * WARM_UP_SHARE) :]]


def _latency_s(samples):
    return fmean(TIMEOUT_S if sample.ended is None else sample.ended - sample.sent for sample in samples)


def compare(case):
    """For each tightness and scorer, the change in the share in time, and the ratio of the mean latencies."""
    # The targets come from a run of their own, or they would be fitted to the luck of the run without them.
    pilot, plain = _play(case, POLICIES["default"], luck=1), _play(case, POLICIES["default"])
    times = [sorted(filter(None, (getattr(sample, name) for sample in pilot))) for name in ("ttft", "tpot")]
    for share in _TIGHTNESS if all(times) else ():
        limits = [percentile(values, share) for values in times]
        for scorer in _SCORERS:
            samples = _play(case, with_targets(*limits, scorer))
            gain = attainment(samples, *limits) - attainment(plain, *limits)
            yield share, scorer, gain, _latency_s(samples) / _latency_s(plain)


def no_harm(lab):
    """One case for each engine and seed."""
    logging.disable(logging.WARNING)
    results = defaultdict(list)
    for number, engine in enumerate(RANGES["engine"]):
        for seed in lab.seeds:
            case = make_case(FIRST_FRESH_SEED + 1000 * number + seed, {"engine": engine})
            for share, scorer, *figures in compare(case):
                results[scorer, engine].append(figures)
                results[scorer, f"all, targets at p{100 * share:.0f}"].append(figures)
    logging.disable(logging.NOTSET)
    rows, met = [], True
    for (scorer, group), figures in sorted(results.items()):
        gains, ratios = zip(*figures, strict=True)
        points = [f"{100 * gain:+.1f}" for gain in (fmean(gains), min(gains))]
        rows.append([scorer, group, *points, geometric_mean(ratios), max(ratios)])
        # One engine's few cases are too noisy to judge by.
        met &= group in RANGES["engine"] or fmean(gains) >= -_MOST_LOST
    header = ["Scorer", "Engine", "In time, points", "Worst case", "Mean latency, ratio", "Worst case"]
    show("With targets, against without", header, rows)
    return met
