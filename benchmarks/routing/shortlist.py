"""What the default policy loses on 100 pods by scoring only a shortlist of them."""

from functools import partial
from statistics import geometric_mean

from benchmarks.routing.lab import SEEDS, show
from epp.config.pacing import Pacing
from epp.tools.sim import experiment
from epp.tools.sim.policies import POLICIES, from_config

PODS = 100
CASES = {
    "prefill-heavy": (8_000, 105.0),
    "shared-prompts": (16_000, 275.0),
    "hot-prefix": (16_000, 275.0),
    "agent-sessions": (16_000, 190.0),
}
"""The requests in a run, and the rate at which the search begins. Decode-heavy traffic is left out, since it
would take over 100,000 requests to fill the KV caches of so many pods."""
_LEAST_SHARE = 0.99
# Beside a filter there is no shortlist, and this one passes every pod that has no role.
_WITH_A_FILTER = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins: [{type: decode-filter}, {type: cost-scorer}]
"""
CONTENDERS = {"all": from_config("all", _WITH_A_FILTER, Pacing(0.25)), "shortlist": POLICIES["default"]}


def _strain(lab, case, name, seed, rate):
    options = {"contender": CONTENDERS[name], "requests": CASES[case][0], "replicas": PODS}
    return lab.run(case, f"{name}-of-{PODS}", seed, rate, **options)["strain"]


def goodput(lab, case, name, seed):
    return experiment.goodput(partial(_strain, lab, case, name, seed), CASES[case][1])


def against_scoring_all(lab):
    rows = []
    for case in CASES:
        every, few = (geometric_mean(goodput(lab, case, name, seed) for seed in SEEDS) for name in CONTENDERS)
        rows.append([case, every, few, f"{few / every:.3f}"])
    show(
        f"Strict goodput on {PODS} pods, requests a second",
        ["Workload", "All scored", "Shortlist", "Ratio"],
        rows,
    )
    return geometric_mean(few / every for _, every, few, _ in rows) >= _LEAST_SHARE
