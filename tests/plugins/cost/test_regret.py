"""Simulated cases in which a policy that trusted its own model of the engine lost to the simplest rules."""

import pytest
from pytest import approx

from epp.plugins.cost.model import CostModel
from epp.tools.sim.policies import POLICIES
from epp.tools.sim.regret.cases import PLAIN, make_case
from epp.tools.sim.regret.scoring import regret
from epp.tools.sim.simulation import Simulation

CASES = [
    "prompts=one-prefix pods=8 arrivals=clients-join load=0.3",
    "prompts=one-prefix engine=inference-sim pods=8 mix=one-4-token-chunks usage=none",
    "prompts=one-prefix engine=steep-batching mix=half-slow load=0.3 responses=whole",
    "prompts=one-prefix engine=16-slots pods=8 mix=half-slow answers=30 arrivals=clients-join load=0.85",
    "prompts=one-prefix engine=inference-sim answers=30 responses=hidden",
    "prompts=one-prefix answers=30 load=0.3 clients=images",
    "prompts=one-prefix fault=joins-late reach=half arrivals=clients-join",
    "prompts=sessions engine=no-cache load=0.7 responses=hidden",
    "prompts=unique-long engine=inference-sim load=0.85",
    "engine=8-slots answers=400 load=0.85",
]


def case_of(traits):
    return make_case(0, PLAIN | dict(trait.split("=") for trait in traits.split()), requests=400)


@pytest.mark.parametrize("traits", CASES)
def test_mean_latency_is_near_that_of_least_request_or_below(traits):
    ratio, excess_failed = regret(case_of(traits), "least-request")
    assert ratio < 1.08 and excess_failed <= 0


@pytest.mark.parametrize(
    ("engine", "in_turn", "slope", "slots"),
    [("8-slots", 1, 0.003, 8), ("steep-batching", 1, 0.133, None), ("inference-sim", 0, 0.4, 8)],
)
def test_an_engines_shape_is_learned(engine, in_turn, slope, slots):
    """`slope` is what one sequence adds to a step, as a share of a step with none."""
    case = case_of(f"engine={engine} prompts=unique-long answers=150 arrivals=bursts load=0.85")
    simulation = Simulation(case.setup, POLICIES["default"].build, 0)
    simulation.run(case.jobs, case.rate)
    model = simulation.routers[0].policy.with_role(CostModel)[0].plugin
    speeds = model.speeds
    assert (speeds.in_turn_share, speeds.stall_share) == approx((in_turn, in_turn), abs=0.3)
    assert speeds.step_s_per_sequence / speeds.step_s == approx(slope, rel=0.25, abs=0.03)
    assert slots is None or {load.slots for load in model.loads.values()} == {slots}
    assert model.timing_trust.value == 1
