"""The default policy's strict goodput alone, against what the first release reached. It runs no peer."""

from functools import partial
from statistics import fmean

from benchmarks.routing.lab import SEEDS, show
from epp.tools.sim import experiment

FIRST_RELEASE = {
    "conversation": 3.96,
    "mixed-speeds": 2.33,
    "prefill-heavy": 7.18,
    "decode-heavy": 30.75,
    "shared-prompts": 19.34,
    "hot-prefix": 18.05,
    "agent-sessions": 12.34,
}
"""Requests a second, from that release's section `strict`, which has the same seeds, lengths and engine."""
_LEAST_SHARE = 0.98


def _strain(lab, case, seed, rate):
    return lab.run(case, "default", seed, rate)["strain"]


def against_release(lab):
    rows = []
    for case in lab.cases:
        before = FIRST_RELEASE[case]
        rate = fmean(experiment.goodput(partial(_strain, lab, case, seed), before) for seed in SEEDS)
        rows.append([case, rate, before, f"{rate / before:.3f}"])
    show("Strict goodput, requests a second", ["Workload", "Now", "First release", "Ratio"], rows)
    # Shorter runs give other rates, so they cannot be compared.
    return None if lab.requests else all(rate >= _LEAST_SHARE * before for _, rate, before, _ in rows)
