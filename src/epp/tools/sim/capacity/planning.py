"""Searches for the smallest pool that meets the latency limits in the busiest windows of a trace."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from epp.core.errors import SetupError
from epp.tools.sim.capacity.windows import Window
from epp.tools.sim.comparison import ShowProgress
from epp.tools.sim.engine import EngineModel
from epp.tools.sim.experiment import TARGET, strain
from epp.tools.sim.policies import Contender
from epp.tools.sim.simulation import Setup, Simulation
from epp.tools.sim.stats import Summary, summarize
from epp.tools.sim.workloads import Job

_MAX_REPLICAS = 2000
_SHORTEST_SPAN_S = 10
_SETTLING_LIMITS = 20
"""A run lasts this many TTFT limits. A pool that is 5% too small takes that long to queue for one limit."""
_MAX_REPEATED_REQUESTS = 20_000
_WARM_UP_SHARE = 0.15
_COOL_DOWN_SHARE = 0.05


@dataclass(frozen=True, slots=True)
class Question:
    engine: EngineModel
    policy: Contender
    growth: float
    ttft_limit: float
    tpot_limit: float
    margin: float
    """The share by which the servers are taken to be slower than `engine`, for the error of its fit."""
    seed: int = 0


@dataclass(slots=True)
class Trial:
    """One window at the grown rate, and how each size of pool that was tried served it."""

    window: Window
    jobs: Sequence[Job]
    scored: range
    rate: float
    """What the jobs' times are divided by."""
    repeats: int
    results: dict[int, Summary] = field(default_factory=dict)
    strains: dict[int, float] = field(default_factory=dict)

    @property
    def scored_rate(self) -> float:
        span = self.jobs[self.scored[-1]].at - self.jobs[self.scored[0]].at
        return self.rate * (len(self.scored) - 1) / span


class Planner:
    def __init__(self, windows: Sequence[Window], question: Question, show_progress: ShowProgress) -> None:
        self.question = question
        self.trials = [_trial(window, question) for window in windows]
        self.plugin_faults = 0
        self._engine = question.engine.slowed(1 + question.margin)
        self._show_progress = show_progress

    def fewest_replicas(self) -> int:
        fewest = self._search(self.trials[0], 0, self._guess(self.trials[0]))
        while missed := next((trial for trial in self.trials if not self._meets(trial, fewest)), None):
            fewest = self._search(missed, fewest - 1, fewest)
        # An operator will want to see what fewer and more would do, and the plot needs it.
        hardest = max(self.trials, key=lambda trial: trial.strains[fewest])
        for replicas in filter(None, (fewest - 1, fewest * 3 // 4, math.ceil(fewest * 1.25))):
            self._meets(hardest, replicas)
        return fewest

    def _search(self, trial: Trial, too_few: int, replicas: int) -> int:
        """Grows the pool until it is enough, and then bisects."""
        stride = 1.25
        while not self._meets(trial, replicas):
            stuck = stride >= 2 and trial.strains[replicas] > 0.98 * trial.strains[too_few]
            if stuck or replicas >= _MAX_REPLICAS:
                raise SetupError(_out_of_reach(trial.results[replicas], replicas))
            too_few, replicas = replicas, min(_MAX_REPLICAS, math.ceil(replicas * stride))
            stride = min(2, stride * 1.3)
        while replicas - too_few > 1:
            # A guess that was enough is seldom far above the answer.
            middle = max((replicas + too_few) // 2, replicas * 3 // 4)
            too_few, replicas = (too_few, middle) if self._meets(trial, middle) else (middle, replicas)
        return replicas

    def _meets(self, trial: Trial, replicas: int) -> bool:
        question = self.question
        if replicas not in trial.results:
            setup = question.policy.adapt(Setup([self._engine] * replicas))
            simulation = Simulation(setup, question.policy.build, question.seed)
            label = f"Simulating {replicas} replicas in the window with most {trial.window.busiest_in}"
            samples = simulation.run(self._show_progress(trial.jobs, label), trial.rate)
            scored, limits = (
                samples[trial.scored.start : trial.scored.stop],
                (question.ttft_limit, question.tpot_limit),
            )
            trial.results[replicas], trial.strains[replicas] = (
                summarize(scored, *limits),
                strain(scored, *limits),
            )
            self.plugin_faults += simulation.plugin_faults().total()
        return (trial.results[replicas]["attainment"] or 0) >= TARGET

    def _guess(self, trial: Trial) -> int:
        """A little more than the servers that the work would fill if every shared prefix were cached."""
        engine, seen, work_s = self._engine, set[int](), 0.0
        for job in trial.jobs:
            cached = len(seen.intersection(job.prompt.blocks)) * job.prompt.block_tokens
            seen.update(job.prompt.blocks)
            work_s += (job.prompt.tokens - cached) * (
                engine.prefill + engine.attention * job.prompt.tokens / 2
            )
            work_s += job.output_tokens * (engine.decode + engine.read * job.prompt.tokens)
        return min(_MAX_REPLICAS, math.ceil(1.6 * work_s / len(trial.jobs) * trial.scored_rate))


def _trial(window: Window, question: Question) -> Trial:
    trace, count = window.trace, len(window.trace.records)
    if not trace.rate or (span_s := count / trace.rate) < _SHORTEST_SPAN_S:
        raise SetupError(
            f"the busiest part of the trace lasts under {_SHORTEST_SPAN_S} s, which is too short to tell a burst "
            "from a rate; record for longer"
        )
    wanted = math.ceil(_SETTLING_LIMITS * question.ttft_limit * question.growth / span_s)
    repeats = max(1, min(wanted, _MAX_REPEATED_REQUESTS // count))
    jobs = list(_repeated(window, repeats, question.seed))
    first, last = window.own.start, window.own.stop + (repeats - 1) * count
    # At either end of a trace there is nothing to warm the pool or to keep it loaded, so part of the window does.
    first = max(first, int((last - first) * _WARM_UP_SHARE))
    last = min(last, len(jobs) - int((last - first) * _COOL_DOWN_SHARE))
    return Trial(window, jobs, range(first, last), trace.rate * question.growth, repeats)


def _repeated(window: Window, repeats: int, seed: int) -> Iterator[Job]:
    """Each repeat has new text, or it would find all its prompts cached."""
    for repeat in range(repeats):
        jobs = window.trace.workload(seed * _MAX_REPEATED_REQUESTS + repeat).jobs
        yield from (replace(job, at=job.at + repeat * len(jobs)) for job in jobs)


def _out_of_reach(result: Summary, replicas: int) -> str:
    text = (
        f"no number of replicas meets the limits: with {replicas}, {result['attainment']:.0%} of requests do"
    )
    if (result["errors"] or 0) > (1 - TARGET) * (result["requests"] or 0):
        return f"{text}, and {result['errors']} fail; check the engine's kv_tokens and max_model_len, and the policy"
    return (
        f"{text}, with a p90 of {result['ttft_p90']:.3g} s to the first token and {result['tpot_p90'] or 0:.3g} s for "
        "each later one; raise --ttft-limit or --tpot-limit, or use a faster engine"
    )
