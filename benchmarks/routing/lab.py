"""The benchmark's cases, and a cache of their simulated runs."""

import gc
import json
import sys
from dataclasses import replace
from functools import lru_cache
from statistics import fmean

from epp.tools.sim import experiment
from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES
from epp.tools.sim.policies import POLICIES
from epp.tools.sim.simulation import Setup
from epp.tools.sim.stats import attainment, summarize
from epp.tools.sim.traces import read_trace
from epp.tools.sim.workloads import WORKLOADS, PromptWriter, Workload, generate, poisson, sessions

SEEDS = (101, 102, 103)
"""The policy was tuned on seeds 0 to 2. Tune on none of these."""
PEERS = [name for name in POLICIES if name != "default"]
ENGINE = ENGINES[DEFAULT_ENGINE]
LOOSE = 3
TRACED = ("conversation", "mixed-speeds")
_REQUESTS = 6000
_FULL_LENGTH = (*TRACED, "decode-heavy")
"""These are not cut to `_REQUESTS`. Decode-heavy traffic takes minutes to fill the KV caches."""
CASES = {
    "conversation": (3.0, 5.4),
    "mixed-speeds": (1.3, 3.6),
    "prefill-heavy": (7.0, 10.4),
    "decode-heavy": (30.0, 30.0),
    "shared-prompts": (17.0, 22.5),
    "hot-prefix": (17.0, 23.5),
    "agent-sessions": (11.0, 11.0),
}
"""With the rates at which the searches under strict and loose limits begin."""


class Lab:
    def __init__(self, trace, cache=None, requests=None, sim=None, sidecar=None):
        self.trace, self.cache, self.requests = trace, cache, requests
        self.sim, self.sidecar = sim, sidecar
        self.seeds = SEEDS
        self.cases = [case for case in CASES if trace or case in WORKLOADS]
        self.workload = lru_cache(3)(self._workload)
        self._results = {}
        gc.set_threshold(100_000)

    def _workload(self, case, seed, requests, replicas=8):
        if case == "many-sessions":
            # 400 conversations, which are more than eight devices hold.
            writer = PromptWriter(f"{case}/{seed}")
            workload = Workload(case, poisson(sessions(writer, 400), requests, writer.rng))
        elif case in WORKLOADS:
            workload = generate(case, seed, count=requests, replicas=replicas)
        else:
            workload = read_trace(self.trace).workload(seed, count=requests)
        # The collector would otherwise walk every job again and again.
        gc.collect()
        gc.freeze()
        return workload

    def run(
        self, case, policy, seed, rate, *, contender=None, requests=None, replicas=8, engine=ENGINE, **changes
    ):
        """`policy` names the run, so it must differ wherever `contender`, `engine` or `changes` do."""
        requests = self.requests or requests or (None if case in _FULL_LENGTH else _REQUESTS)
        name = f"{policy}/{case}-{requests or 'all'}-{seed}-{rate:.6g}.json"
        path = self.cache and self.cache / name
        if path and path.exists():
            return json.loads(path.read_text())
        if name not in self._results:
            print(f"{policy} on {case} at {rate:.3g}/s, seed {seed}", file=sys.stderr)
            workload = self.workload(case, seed, requests, replicas)
            second_half = engine.slowed(2 if case == "mixed-speeds" else 1)
            setup = replace(Setup([engine] * (replicas // 2) + [second_half] * (replicas // 2)), **changes)
            samples = experiment.run(workload.jobs, rate, setup, contender or POLICIES[policy], seed)
            limits = workload.ttft_limit, workload.tpot_limit
            longest = sorted(samples, key=lambda sample: sample.prompt_tokens)[-len(samples) // 10 :]
            self._results[name] = summarize(samples, *limits) | {
                "strain": experiment.strain(samples, *limits),
                "long_attainment": attainment(longest, *limits),
                "split": fmean(sample.split for sample in samples),
            }
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(self._results[name]))
        return self._results[name]

    def mean(self, case, policy, seeds, rate, **options):
        runs = [self.run(case, policy, seed, rate, **options) for seed in seeds]
        return {name: fmean(run[name] for run in runs) for name in runs[0]}

    def goodput(self, case, policy, seeds, slack=1):
        found = []
        for seed in seeds:

            def strain_at(rate, seed=seed):
                return self.run(case, policy, seed, rate)["strain"]

            guess = (found and fmean(found)) or CASES[case][slack > 1]
            found.append(experiment.goodput(strain_at, guess, slack))
        return fmean(found)


def show(title, header, rows):
    """Prints Markdown, as the docs hold it."""
    print(f"\n{title}\n")
    for cells in (header, ["---"] + ["---:"] * (len(header) - 1), *rows):
        print(
            "| " + " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells) + " |",
            flush=True,
        )
