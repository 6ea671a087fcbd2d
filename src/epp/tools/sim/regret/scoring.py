"""Plays a case under one policy, and scores it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

from epp.core.events import Observer
from epp.plugin import Context
from epp.tools.sim.peers import LeastRequest
from epp.tools.sim.policies import POLICIES, Contender, find_policy
from epp.tools.sim.regret.cases import Case
from epp.tools.sim.regret.ranges import TIMEOUT_S, WARM_UP_SHARE
from epp.tools.sim.servers import Exchange
from epp.tools.sim.simulation import Build, Engines, Simulation

PEERS = ("round-robin", "least-request", "lmetric")
CONTROL = "control"
"""Least-request with other luck in its ties. How far it lands from least-request is the noise of a case."""


class _Control(LeastRequest):
    def __init__(self, context: Context, engines: Engines) -> None:
        super().__init__(context, engines)
        self._rng = Random(CONTROL)


_CONTENDERS = POLICIES | {CONTROL: Contender(CONTROL, Build(source=CONTROL, peer=_Control), proxy=True)}


@dataclass(frozen=True, slots=True)
class Score:
    latency_s: float
    """The mean, with `TIMEOUT_S` for each request that failed."""
    failed: float
    """The share of requests."""
    served_latency_s: float | None
    ttft_s: float | None
    hit_ratio: float | None
    """These three are over the requests that completed."""
    failures: dict[str, int]
    """By cause."""
    requests: int


@dataclass(frozen=True, slots=True)
class Result:
    score: Score
    by_pod: dict[str, Score]
    ejections: int
    plugin_faults: int


def play(case: Case, policy: str = "default", observers: Sequence[Observer] = ()) -> Result:
    """`policy` is a name or a config file. Requests that no pod could serve are sent, but not scored.

    They fail under every policy, which would pull all ratios towards 1. So would calls that are answered at once.
    """
    contender = _CONTENDERS.get(policy) or find_policy(policy)
    simulation = Simulation(contender.adapt(case.setup), contender.build, case.seed, observers)
    if case.clients:
        simulation.run_clients(case.jobs, case.clients)
    else:
        simulation.run(case.jobs, case.rate)
    scored = [e for e in simulation.exchanges if case.setup.can_serve(e.job) and e.job.call != "count-tokens"]
    scored = scored[int(len(scored) * WARM_UP_SHARE) :]
    by_pod: dict[str, list[Exchange]] = {}
    for exchange in scored:
        by_pod.setdefault(exchange.destination.endpoint.name if exchange.destination else "none", []).append(
            exchange
        )
    return Result(
        _score(scored),
        {name: _score(by_pod[name]) for name in sorted(by_pod)},
        simulation.ejections(),
        simulation.plugin_faults().total(),
    )


def _score(exchanges: Sequence[Exchange]) -> Score:
    served = [e.sample for e in exchanges if e.sample.ended is not None]
    latencies = [(sample.ended or 0) - sample.sent for sample in served]
    failed = len(exchanges) - len(served)
    return Score(
        (sum(latencies) + failed * TIMEOUT_S) / len(exchanges),
        failed / len(exchanges),
        fmean(latencies) if served else None,
        fmean(sample.ttft or 0 for sample in served) if served else None,
        sum(s.cached_tokens for s in served) / sum(s.prompt_tokens for s in served) if served else None,
        dict(Counter(e.failure for e in exchanges if e.failure)),
        len(exchanges),
    )


def regret(case: Case, peer: str = "round-robin", policy: str = "default") -> tuple[float, float]:
    """The policy's mean latency as a multiple of the peer's, and by how much its share of failures is higher."""
    ours, theirs = play(case, policy).score, play(case, peer).score
    return ours.latency_s / theirs.latency_s, ours.failed - theirs.failed
