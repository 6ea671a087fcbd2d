"""Turns a seed into a case: a pool, its faults and its traffic."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random

from epp.tools.sim.engine import ENGINES, EngineModel
from epp.tools.sim.regret.ranges import RANGES, REQUESTS, TIMEOUT_S
from epp.tools.sim.regret.sizing import Demand
from epp.tools.sim.regret.traffic import ADAPTER, in_bursts, make_jobs, uses_adapter
from epp.tools.sim.setup import Fault, Responses, Setup, Trouble, UsageReport
from epp.tools.sim.simulation import Clients
from epp.tools.sim.workloads import Job

_GPU = ENGINES["qwen3-32b"]
_ENGINES = ENGINES | {
    "inference-sim": replace(ENGINES["inference-sim"], block_tokens=64),
    "parallel-prefill": replace(_GPU, parallel=True, overhead=0.02, slowdown=0.04, max_running=64),
    "steep-batching": replace(_GPU, decode=2e-3),
    "8-slots": replace(_GPU, max_running=8),
    "16-slots": replace(_GPU, max_running=16),
    "no-cache": replace(_GPU, prefix_cache=False),
    "small-cache": replace(_GPU, kv_tokens=76_800),
    "4-token-chunks": replace(_GPU, chunk_tokens=4),
    "speculative": replace(_GPU, speculation=2.5, decode=100e-6),
}
_FAULTS = {
    **{str(status): Fault(Trouble.REFUSES, (), status=status) for status in (429, 404, 500, 503)},
    **{f"flaky-{status}": Fault(Trouble.REFUSES, (), status=status, share=0.3) for status in (429, 500)},
    **{f"back-pressure-{status}": Fault(Trouble.PUSHES_BACK, (), status=status) for status in (429, 503)},
    "hangs": Fault(Trouble.HANGS, ()),
    "hangs-and-pings": Fault(Trouble.PINGS, ()),
    "cuts-streams": Fault(Trouble.CUTS, ()),
    "error-events": Fault(Trouble.ERRS, ()),
    "restarts": Fault(Trouble.RESTARTS, ()),
    "sleeps": Fault(Trouble.SLEEPS, ()),
    "forgets": Fault(Trouble.FORGETS, ()),
    "slows": Fault(Trouble.SLOWS, ()),
    "joins-late": Fault(Trouble.ABSENT, ()),
    "leaves": Fault(Trouble.ABSENT, ()),
}
_SURVIVABLE = ("flaky", "back-pressure", "forgets", "slows")
"""The faults that leave a pod some use."""
_RESPONSES: dict[str, Responses] = {"streamed": "streamed", "whole": "whole", "hidden": "hidden"}
_USAGES: dict[str, UsageReport] = {"none": "none", "tokens": "tokens", "cached": "cached"}
_CLIENTS_AT_FULL_LOAD = 1.4
"""For each request that fills a pod. A closed loop cannot run away, so it may hold more than the pool runs."""
PLAIN = {
    "engine": "qwen3-32b",
    "pods": "4",
    "mix": "equal",
    "prompts": "unique-short",
    "answers": "150",
    "arrivals": "poisson",
    "load": "0.55",
    "fault": "none",
    "reach": "one",
    "timing": "always",
    "clients": "plain",
    "responses": "streamed",
    "usage": "tokens",
    "gauges": "true",
}
"""A case with nothing odd in it, for a test to change: `make_case(0, PLAIN | {"fault": "429"})`."""


@dataclass(frozen=True, slots=True)
class Case:
    seed: int
    traits: Mapping[str, str]
    setup: Setup
    jobs: Sequence[Job]
    rate: float
    """Requests a second. In a closed loop, an estimate."""
    clients: Clients | None
    requests: int
    """The jobs that are not a bad client's."""


def check_traits(traits: Mapping[str, str]) -> None:
    """Raises `ValueError` for a trait or a value that is not in the ranges."""
    for trait, value in traits.items():
        if trait not in RANGES:
            raise ValueError(f"no trait {trait!r}; choose from {', '.join(RANGES)}")
        if value not in RANGES[trait]:
            raise ValueError(f"{trait} cannot be {value!r}; choose from {', '.join(RANGES[trait])}")


def draw_traits(seed: int, fixed: Mapping[str, str] | None = None) -> dict[str, str]:
    """The seed's traits, but for those that are `fixed`. Each is drawn by itself, so fixing one moves no other."""
    check_traits(fixed := fixed or {})
    traits = {
        trait: Random(f"regret/{trait}/{seed}").choices(list(weights), list(weights.values()))[0]
        for trait, weights in RANGES.items()
    } | dict(fixed)
    # Some combinations mean nothing, or would leave nothing to route to.
    fault = traits["fault"]
    if fault in ("joins-late", "leaves") and traits["reach"] == "all":
        traits["reach"] = "all-but-one"
    lasting = traits["timing"] in ("always", "from-midway")
    if traits["reach"] == "all" and lasting and not fault.startswith(_SURVIVABLE):
        traits["timing"] = "2-seconds"
    if fault == "leaves" and traits["timing"] == "always":
        traits["timing"] = "from-midway"
    if fault in ("none", "joins-late", "forgets"):
        del traits["timing"]
    if fault == "none":
        del traits["reach"]
    return traits


def make_case(seed: int, fixed: Mapping[str, str] | None = None, requests: int = REQUESTS) -> Case:
    traits = draw_traits(seed, fixed)
    pods, load = int(traits["pods"]), float(traits["load"])
    engine = replace(
        _ENGINES[traits["engine"]], idle_kv_usage=0.1 if traits["gauges"] == "idle-kv-0.1" else 0
    )
    jobs = make_jobs(seed, traits, engine, requests)
    work = [j for j in jobs if not j.poisoned and j.call != "count-tokens"]
    work = [j for j in work if j.prompt.tokens <= engine.context_tokens]
    engines = _mix(traits["mix"], engine, pods, work)
    hit = {"one": 1, "half": pods // 2, "all-but-one": pods - 1, "all": pods}.get(traits.get("reach", ""), 0)

    # Round robin gives each pod the same, so the slowest sets the pool's capacity.
    slowed = [each.slowed(3) for each in engines] if traits["fault"] == "slows" else engines
    demands = [Demand.of(work, each, pods) for each in dict.fromkeys(slowed)]
    demand = min(demands, key=lambda each: each.rate(each.full(pods)))
    working, full = _working_pods(traits, pods, hit), demand.full(pods)
    if traits["arrivals"].startswith("clients"):
        count = max(2, round(load * _CLIENTS_AT_FULL_LOAD * full * working))
        running = count / pods
        rate = pods * demand.rate(min(full, running)) * len(jobs) / len(work)
        clients = Clients(count, len(jobs) / rate / 3 if traits["arrivals"] == "clients-join" else 0)
    else:
        rate, clients = load * working * demand.rate(full), None
        running = demand.running_at(rate / pods)
    if traits["arrivals"] == "bursts":
        jobs = in_bursts(jobs, min(60, round(full * working)))

    setup = Setup(
        engines,
        _RESPONSES[traits["responses"]],
        bypass=0.2 if traits["clients"] == "bypass" else 0,
        reports_capacity=traits["gauges"] != "no-capacity",
        faults=[_fault(seed, traits, hit, len(jobs), running)] if hit else [],
        usage=_USAGES[traits["usage"]],
        adapters={0: [ADAPTER]} if uses_adapter(traits["clients"]) else {},
        fixed_adapters={"adapter-on-demand": (), "adapter-or-404": range(pods - pods // 2, pods)}.get(
            traits["clients"], range(pods)
        ),
        timeout_s=TIMEOUT_S,
    )
    return Case(seed, traits, setup, jobs, rate, clients, requests)


def _mix(name: str, engine: EngineModel, pods: int, jobs: Sequence[Job]) -> list[EngineModel]:
    """The pool's engines, with the odd ones last."""
    sizes = sorted(job.prompt.tokens + job.output_tokens for job in jobs)
    # A parallel engine has no steps to speculate in, so there only the effect is given.
    speculative = replace(engine, base=engine.base / 2, chunk_tokens=2)
    odd = {
        "equal": engine,
        "half-slow": engine.slowed(2),
        "one-slow": engine.slowed(3),
        "one-4-token-chunks": replace(engine, chunk_tokens=4),
        "one-speculative": speculative if engine.parallel else replace(engine, speculation=2),
        "half-few-slots": replace(engine, max_running=4),
        "one-no-cache": replace(engine, prefix_cache=False),
        "one-short-context": replace(engine, max_model_len=sizes[int(0.3 * len(sizes))]),
    }[name]
    count = pods // 2 if name.startswith("half") else 1
    return [engine] * (pods - count) + [odd] * count


def _working_pods(traits: Mapping[str, str], pods: int, hit: int) -> float:
    """How many pods the load is sized for, so that a policy that avoids the faulty ones has room on the rest."""
    working: float = pods
    if hit < pods and traits.get("timing") != "2-seconds" and traits["fault"] not in ("forgets", "slows"):
        working -= hit / 2 if traits["fault"].startswith(_SURVIVABLE) else hit
    if traits["mix"] == "one-short-context":
        working = max(1, working - 0.7)
    # Round robin leaves the pods that other clients use with up to 1.6 times their share.
    return working / 1.6 if traits["clients"] == "bypass" else working


def _fault(seed: int, traits: Mapping[str, str], hit: int, jobs: int, running: float) -> Fault:
    """`running` is the mean number of requests on a pod."""
    pods, midway, timing = int(traits["pods"]), int(0.3 * jobs), traits.get("timing")
    fault = replace(
        _FAULTS[traits["fault"]],
        first_job=0 if timing == "always" else midway,
        end_job=jobs // 2 if timing == "a-while" else None,
        duration_s=2 if timing == "2-seconds" else math.inf,
    )
    if traits["fault"] == "joins-late":
        fault = replace(fault, first_job=0, end_job=midway)
    servers = sorted(Random(f"regret/faulty/{seed}").sample(range(pods), hit))
    # If all pods push back, they have room for an even spread. If only some do, they have too little.
    limit = math.ceil(1.5 * running) + 1 if hit == pods else math.ceil(0.7 * running)
    return replace(fault, servers=servers, limit=limit)


def redrawn(case: Case, draw: int) -> Case:
    """A case with the same traits and size, and other requests."""
    return make_case(case.seed + draw * 10**9, case.traits, case.requests)
