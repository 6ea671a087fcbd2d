"""Three tenants with weights 1, 2 and 3 send three times what the pool can serve. The lightest sends the most."""

import logging
from collections import Counter
from dataclasses import replace
from random import Random

from benchmarks.routing.lab import ENGINE, SEEDS, show
from epp.plugin import Observer, Outcome
from epp.tools.sim.policies import POLICIES
from epp.tools.sim.simulation import Setup, Simulation
from epp.tools.sim.workloads import Job

_CONFIG = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins: [{type: cost-scorer}, {type: POLICY}]
flowControl: {maxRequests: 200, defaultRequestTTL: 30s, defaultPriorityBand: {fairnessPolicyRef: POLICY}}
"""
_POLICIES = ("token-fairness-policy", "program-aware-fairness", "round-robin-fairness-policy")
_WEIGHTS, _TRAFFIC = (1, 2, 3), (0.5, 0.25, 0.25)
_RATES = {"prefill-heavy": 35.0, "shared-prompts": 72.0}
_REQUESTS = 9000


class _Tenants(Observer):
    """Gives each request a tenant, and adds up what each is served while the queue is full."""

    def __init__(self, seed, from_s, until_s):
        self.requests, self.tokens = Counter(), Counter()
        self._rng, self._window = Random(seed), (from_s, until_s)

    def arrived(self, request):
        (request.tenant_weight,) = self._rng.choices(_WEIGHTS, _TRAFFIC)
        request.fairness_id = str(request.tenant_weight)

    def released(self, lease):
        if lease.outcome is Outcome.COMPLETED and self._window[0] <= lease.started <= self._window[1]:
            job, weight = lease.request.state[Job], lease.request.tenant_weight
            self.requests[weight] += 1
            self.tokens[weight] += job.prompt.tokens + 2 * job.output_tokens


def _shares(lab, case, policy, seed):
    """Each tenant's share as a multiple of its due: of requests for round robin, and otherwise of tokens."""
    jobs = lab.workload(case, seed, lab.requests or _REQUESTS, 8).jobs
    last_s = jobs[-1].at / _RATES[case]
    tenants = _Tenants(seed, last_s / 3, last_s)
    build = replace(POLICIES["default"].build, text=_CONFIG.replace("POLICY", policy))
    Simulation(Setup([ENGINE] * 8), build, seed, [tenants]).run(jobs, _RATES[case])
    served = tenants.requests if policy.startswith("round-robin") else tenants.tokens
    return [served[weight] / served.total() * sum(_WEIGHTS) / weight for weight in _WEIGHTS]


def shares(lab):
    logging.getLogger("epp.tools.sim.simulation").setLevel(logging.ERROR)
    rows, worst = [], 0.0
    for case in _RATES:
        for policy in _POLICIES:
            runs = [_shares(lab, case, policy, seed) for seed in SEEDS]
            errors = [max((share - 1 for share in tenant), key=abs) for tenant in zip(*runs, strict=True)]
            rows.append([case, policy, *(f"{error:+.1%}" for error in errors)])
            worst = max(worst, *map(abs, errors))
    header = ["Workload", "Policy", *(f"Weight {weight}" for weight in _WEIGHTS)]
    show("How far each tenant's share is from its weight, in the worst seed", header, rows)
    return worst <= 0.05
