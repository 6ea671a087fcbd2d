"""What latency targets, splitting and shedding gain over the same policy without them, and who pays for it."""

import logging
from dataclasses import replace
from functools import cache
from statistics import fmean

from benchmarks.routing.goodput import FIRST_RELEASE
from benchmarks.routing.lab import ENGINE, show
from epp.testkit import config
from epp.tools.sim import experiment
from epp.tools.sim.policies import POLICIES, from_config

WANTED = {
    "targets": {"conversation": 1.10, "mixed-speeds": 1.20, "prefill-heavy": 1.12},
    "split": {"conversation": 1.25, "mixed-speeds": 1.40, "prefill-heavy": 1.50},
    "split, 3 GB/s": {"conversation": 1.0, "mixed-speeds": 1.0, "prefill-heavy": 1.0},
}
"""Goodput, as a multiple of that without targets. Any other workload must keep `_LEAST_SHARE`."""
_LEAST_SHARE = 0.98
_SLOW_LINK_S_PER_TOKEN = 262_144 / 3e9
"""The default engine's KV cache takes 256 KiB for each token."""
_SHED_IN_TIME = {"conversation": 0.8, "prefill-heavy": 0.8}


def with_targets(ttft_s, tpot_s, scorer="cost-scorer", **parameters):
    """The default policy, with these targets on every request."""
    rules = [{"ttft": f"{ttft_s:.6f}s", "tpot": f"{tpot_s:.6f}s"}]
    targets = {"type": "latency-targets", "parameters": {"rules": rules}}
    return from_config(scorer, config(targets, {"type": scorer, "parameters": parameters}))


def _run(lab, case, variant, seed, rate):
    # A short workload of the same kind has the same limits.
    limits = (workload := lab.workload(case, seed, 100)).ttft_limit, workload.tpot_limit
    contender = {
        "default": POLICIES["default"],
        "targets": with_targets(*limits),
        "shed": with_targets(*limits, shed=True),
    }.get(variant) or with_targets(*limits, "cost-split-handler")
    engine = replace(ENGINE, transfer=_SLOW_LINK_S_PER_TOKEN) if variant == "split, 3 GB/s" else ENGINE
    return lab.run(case, variant, seed, rate, contender=contender, engine=engine)


@cache
def _goodput(lab, case, variant):
    """Searches on the share of misses, since a policy that knows the limits gathers requests just inside them."""
    found = [FIRST_RELEASE[case] if variant == "default" else _goodput(lab, case, "default")]
    found[0] *= WANTED.get(variant, {}).get(case, 1)
    for seed in lab.seeds:

        def misses_at(rate, seed=seed):
            missed = 1.0001 - _run(lab, case, variant, seed, rate)["attainment"]
            return (missed / (1.0001 - experiment.TARGET)) ** 0.3

        found.append(experiment.goodput(misses_at, found[-1]))
    return fmean(found[1:])


def _compare(lab, title, variants):
    rows, met = [], True
    for case in lab.cases:
        before = _goodput(lab, case, "default")
        for variant in ("default", *variants):
            if variant == "split, 3 GB/s" and case not in WANTED[variant]:
                continue
            rate = _goodput(lab, case, variant)
            met &= rate / before >= WANTED.get(variant, {}).get(case, _LEAST_SHARE)
            run = _run(lab, case, variant, lab.seeds[0], rate)
            tails = [run["ttft_p99"], f"{run['tpot_p99'] * 1000:.0f}"]
            shares = [f"{run[name]:.0%}" for name in ("long_attainment", "split")]
            rows.append([case, variant, rate, f"{rate / before:.3f}", *tails, *shares])
    header = ["Workload", "Policy", "Goodput", "Ratio", "p99 TTFT, s", "p99 per token, ms"]
    show(f"{title}, each at its own goodput", [*header, "Longest tenth in time", "Split"], rows)
    return None if lab.requests else met


def targets(lab):
    return _compare(lab, "Placement by targets", ["targets"])


def splitting(lab):
    return _compare(lab, "Targets with splitting", ["split", "split, 3 GB/s"])


def shedding(lab):
    logging.getLogger("epp.tools.sim.simulation").setLevel(logging.ERROR)
    rows, met = [], True
    for case in lab.cases:
        for load, variant in (2, "default"), (2, "shed"), (0.9, "shed"):
            runs = [
                _run(lab, case, variant, seed, load * _goodput(lab, case, "default")) for seed in lab.seeds
            ]
            in_time, long, ttft_s = (
                fmean(run[name] for run in runs) for name in ("attainment", "long_attainment", "ttft_p99")
            )
            refused = fmean(run["errors"] / run["requests"] for run in runs)
            rows.append([case, f"{load:g}", variant, *(f"{x:.1%}" for x in (in_time, refused, long)), ttft_s])
            met &= variant == "default" or in_time >= _SHED_IN_TIME.get(case, 0)
    header = ["Workload", "Rate / goodput", "Policy", "In time", "Refused", "Longest tenth in time"]
    show("Shedding by forecast. A refused request is not in time", [*header, "p99 TTFT, s"], rows)
    return None if lab.requests else met
