"""The whole path in virtual time: record, calibrate, plan, and run the planned pool on fresh traffic."""

import contextlib
import io
import json
from dataclasses import dataclass, replace

from epp.cli import main
from epp.telemetry.recorder import TraceRecorder
from epp.tools.sim import experiment
from epp.tools.sim.engine import ENGINES, EngineModel
from epp.tools.sim.policies import POLICIES
from epp.tools.sim.simulation import Build, Setup, Simulation
from epp.tools.sim.stats import attainment
from epp.tools.sim.workloads import generate

GROWTH = 2


@dataclass(frozen=True, slots=True)
class Case:
    workload: str
    engine: EngineModel
    rate: float
    """Requests a second as recorded."""
    replicas: int
    """The pool that is recorded."""
    ttft_limit: float
    tpot_limit: float
    responses: str = "streamed"


_SLOW = ENGINES["qwen3-32b"].slowed(2.5)
_OTHER = EngineModel(9e-3, 80e-6, 4e-9, 250e-6, 20e-9, kv_tokens=200_000, step_tokens=2048, delay=0.02)
CASES = {
    "slow, long prompts": Case("prefill-heavy", _SLOW, 1.4, 5, 12, 0.125),
    "slow, conversations": Case("agent-sessions", _SLOW, 2, 5, 12, 0.125),
    "other, long answers": Case("decode-heavy", replace(_OTHER, max_running=48), 11, 6, 2, 0.03),
    "other, shared prompts": Case("shared-prompts", _OTHER, 5, 6, 2, 0.04),
    "other, not streamed": Case("prefill-heavy", _OTHER, 2.5, 6, 5, 0.05, "whole"),
    "other, recorded in overload": Case("prefill-heavy", _OTHER, 2.5, 2, 5, 0.05),
    "slots": Case("decode-heavy", ENGINES["inference-sim"].slowed(0.1), 1.2, 6, 2, 0.035),
}


def command(*argv):
    """Runs an `epp` command, and returns its JSON."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if main([*map(str, argv), "--json"]):
            raise SystemExit(f"epp {argv[0]} failed")
    return json.loads(output.getvalue())


def calibrate_and_plan(trace, ttft_limit, tpot_limit):
    fit = command("calibrate", "--trace", trace, "--out", engine := trace.with_suffix(".yaml"))
    limits = "--ttft-limit", ttft_limit, "--tpot-limit", tpot_limit
    return fit, command("plan", "--trace", trace, "--engine", engine, "--growth", GROWTH, *limits)


def a_quarter_smaller(replicas):
    return min(replicas - 1, round(replicas * 0.75))


def record(case, trace, requests, seed):
    recorder = TraceRecorder(trace, 1 << 30, lambda: 0.0)
    simulation = Simulation(Setup([case.engine] * case.replicas, case.responses), Build(), seed, [recorder])
    simulation.run(generate(case.workload, seed, count=requests).jobs, case.rate)
    recorder.close()


def check(case, trace, requests, seed):
    """Returns the fit, the planned replicas, and the share in limits with those and with a quarter fewer."""
    record(case, trace, requests, seed)
    fit, plan = calibrate_and_plan(trace, case.ttft_limit, case.tpot_limit)
    fresh = generate(case.workload, seed + 1000, count=2 * requests).jobs

    def in_limits(replicas):
        setup = Setup([case.engine] * replicas)
        samples = experiment.run(fresh, GROWTH * case.rate, setup, POLICIES["default"], seed + 1000)
        return attainment(samples, case.ttft_limit, case.tpot_limit)

    return (
        fit,
        plan["replicas"],
        [in_limits(plan["replicas"]), in_limits(a_quarter_smaller(plan["replicas"]))],
    )
