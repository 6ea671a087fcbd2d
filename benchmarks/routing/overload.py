"""Twice the traffic that the pool can serve, a tenth of it at the top priority."""

import logging
from pathlib import Path
from statistics import fmean

from benchmarks.routing.lab import ENGINE, SEEDS, show
from epp.tools.sim import experiment
from epp.tools.sim.policies import POLICIES, find_policy
from epp.tools.sim.simulation import Setup
from epp.tools.sim.stats import summarize, throughput

_CONFIG = Path(__file__).parents[2] / "config/examples/overload.yaml"
_REQUESTS = 4000
_FULL = {"prefill-heavy": 11.5, "conversation": 6.2, "shared-prompts": 24.0}
"""About the most that the pool can serve. Its capacity is measured at this rate, and at twice it."""


def _measure(lab, case, rate, contender):
    """The throughput, the top priority's p90 TTFT, and the share of that priority that was refused."""
    runs = []
    for seed in SEEDS:
        jobs = (
            lab.workload(case, seed, lab.requests or _REQUESTS, 8)
            .with_priorities({1: 0.1, 0: 0.9}, seed)
            .jobs
        )
        samples = experiment.run(jobs, rate, Setup([ENGINE] * 8), contender, seed)
        top = summarize([sample for sample in samples if sample.priority], 1, 1)
        runs.append((throughput(samples), top["ttft_p90"], top["errors"] / top["requests"]))
    return [*map(fmean, zip(*runs, strict=True))]


def overload(lab):
    logging.getLogger("epp.tools.sim.simulation").setLevel(logging.ERROR)
    rows = []
    for case in filter(lab.cases.__contains__, _FULL):
        full = _FULL[case]
        idle, filled, swamped = (
            _measure(lab, case, full * load, POLICIES["default"]) for load in (0.1, 1, 2)
        )
        served, ttft, refused = _measure(lab, case, 2 * full, find_policy(str(_CONFIG)))
        # Swamped, the default policy finishes short prompts sooner, so its rate would overstate the capacity.
        capacity = max(filled[0], _measure(lab, case, 2 * full, POLICIES["least-request"])[0])
        ratios = [f"{ttft / idle[1]:.2f}", f"{served / capacity:.0%}", f"{refused:.1%}"]
        rows.append([case, capacity, f"{2 * full:g}", idle[1], swamped[1], ttft, *ratios])
    header = ["Workload", "Capacity", "Rate", "Unloaded, s", "No flow control, s", "overload.yaml, s"]
    show("The top priority's p90 TTFT", [*header, "/ unloaded", "Throughput / capacity", "Top refused"], rows)
