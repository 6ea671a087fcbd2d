"""Seeded simulations make the picks that `pinned_picks.txt` lists, so that a refactoring cannot move them.

After changing a policy on purpose, rewrite that file with `python -m tests.tools.test_pinned_picks`.
"""

import logging
from dataclasses import replace
from pathlib import Path

import pytest

from epp.core.events import RouterObserver
from epp.tools.sim.engine import ENGINES
from epp.tools.sim.policies import find_policy
from epp.tools.sim.simulation import Setup, Simulation
from epp.tools.sim.workloads import Job, generate

PINNED = Path(__file__).with_name("pinned_picks.txt")
OVERLOAD = str(Path(__file__).parents[2] / "config/examples/overload.yaml")
MODEL = ENGINES["qwen3-32b"]
REQUESTS = 400

# Each case is a policy, a workload, requests a second, and what differs from four equal replicas.
CASES = {
    "sessions": ("default", "agent-sessions", 5.5, {}),
    "hot-prefix": ("default", "hot-prefix", 9, {}),
    "decode-heavy": ("default", "decode-heavy", 18, {}),
    "whole-responses": ("default", "shared-prompts", 6, {"responses": "whole"}),
    "hidden-responses": ("default", "agent-sessions", 5, {"responses": "hidden"}),
    "unknown-capacity": ("default", "shared-prompts", 6, {"reports_capacity": False}),
    "adapters": ("default", "adapters", 8, {}),
    "bypass": ("default", "prefill-heavy", 3.5, {"bypass": 0.2}),
    "mixed-speeds": ("default", "prefill-heavy", 2.5, {"engines": [MODEL, MODEL.slowed(2)] * 2}),
    "swamped": ("default", "prefill-heavy", 20, {}),
    "gie": ("gie", "shared-prompts", 6, {}),
    "llm-d": ("llm-d", "agent-sessions", 5, {}),
    "overload": (OVERLOAD, "prefill-heavy", 12, {}),
}


def picks(case):
    """One character for each request: its replica's number, or `-` if it was refused or bypassed us."""
    policy, name, rate, changes = CASES[case]
    workload = generate(name, count=REQUESTS, replicas=4)
    if policy == OVERLOAD:
        workload = workload.with_priorities({1: 0.1, 0: 0.9})
    # Rounding removes the last bit of `log`, in which C libraries differ.
    jobs = [replace(job, at=round(job.at, 6)) for job in workload.jobs]
    picked = {}

    class Picks(RouterObserver):
        def routed(self, booking):
            picked[id(booking.request.state[Job])] = booking.lease.endpoint.name[-1]

    contender = find_policy(policy)
    setup = contender.adapt(replace(Setup([MODEL] * 4), **changes))
    Simulation(setup, contender.build, 0, [Picks()]).run(jobs, rate)
    return "".join(picked.get(id(job), "-") for job in jobs)


@pytest.mark.parametrize("case", CASES)
def test_a_seeded_simulation_makes_the_pinned_picks(case):
    pinned = dict(line.split() for line in PINNED.read_text().splitlines())
    assert list(picks(case)) == list(pinned[case])


if __name__ == "__main__":
    logging.disable()
    PINNED.write_text("".join(f"{case} {picks(case)}\n" for case in CASES))
