"""The five workloads, and the times at which their requests are sent."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from statistics import fmean

from benchmarks.peers.engines import PODS, Engine
from epp.tools.bench.plan import PlannedRequest
from epp.tools.sim.text import Prompt
from epp.tools.sim.workloads import PromptWriter

LOADS = (0.55, 0.7, 0.85)
"""The measured stages, as shares of what the fleet could serve if it missed no cache hit."""
WARM_UP = 0
"""The number of the stage before them, which is not measured."""

_BYTES_PER_TOKEN = 4.0
_SESSIONS = 40

Prompts = Iterator[tuple[Prompt, int]]
"""Prompts without end, each with the number of tokens that even a perfect router would have computed."""


@dataclass(frozen=True, slots=True)
class Durations:
    warm_up_s: float = 25.0
    stage_s: float = 35.0
    timeout_s: float = 30.0

    def __str__(self) -> str:
        return f"--warm-up {self.warm_up_s:g} --stage {self.stage_s:g} --timeout {self.timeout_s:g}"

    @property
    def total_s(self) -> float:
        return self.warm_up_s + len(LOADS) * self.stage_s


def _text(writer: PromptWriter, tokens: int, after: Prompt | None = None) -> Prompt:
    return writer.write(tokens, after, _BYTES_PER_TOKEN)


def _questions(writer: PromptWriter, prefixes: int, prefix_tokens: int, longest: int) -> Prompts:
    """New questions on shared prefixes. Each prefix is used once before any repeats, to warm the caches."""
    shared = [_text(writer, prefix_tokens) for _ in range(prefixes)]
    for prefix in chain(shared, (writer.rng.choice(shared) for _ in count())):
        tokens = writer.rng.randint(100, longest)
        # The end of the prefix shares a block with the question, and is computed again.
        yield _text(writer, tokens, prefix), tokens + 40


def _unique(writer: PromptWriter) -> Prompts:
    while True:
        tokens = min(max(int(writer.rng.lognormvariate(7.0, 0.7)), 100), 3800)
        yield _text(writer, tokens), tokens


def _chat(writer: PromptWriter) -> Prompts:
    """Sessions that take turns. The replies in their histories are scripted, so all routers see the same."""
    rng, system = writer.rng, _text(writer, 200)
    # The first sessions are of any length, so that they do not all end together.
    waiting = deque((system, rng.randint(1, 8)) for _ in range(_SESSIONS))
    while True:
        # One of the third that have waited longest speaks next.
        history, turns = waiting[index := rng.randrange(_SESSIONS // 3)]
        del waiting[index]
        tokens = rng.randint(600, 1400) if history is system else rng.randint(100, 300)
        prompt = _text(writer, tokens, history)
        # The last reply and the unfinished block before it are computed too.
        yield prompt, tokens + 60
        waiting.append((_text(writer, 12, prompt), turns - 1) if turns > 1 else (system, rng.randint(4, 8)))


@dataclass(frozen=True, slots=True)
class Workload:
    prompts: Callable[[PromptWriter], Prompts]
    speeds: tuple[float, ...] = (1.0,) * PODS

    def capacity(self, engine: Engine) -> float:
        """The requests a second that count as a load of 100%. It is the same for every seed."""
        settled = islice(self.prompts(PromptWriter("peers/capacity")), 500, 1500)
        return sum(self.speeds) * engine.capacity(fmean(tokens for _, tokens in settled))

    def requests(self, engine: Engine, seed: int, durations: Durations) -> list[PlannedRequest]:
        """A fixed number of requests in each stage, at random times."""
        writer = PromptWriter(f"peers/{seed}")
        prompts, rng, capacity = self.prompts(writer), writer.rng, self.capacity(engine)
        stages = [(LOADS[0], durations.warm_up_s), *((load, durations.stage_s) for load in LOADS)]
        requests, start_s = [], 0.0
        for stage, (load, length_s) in enumerate(stages):
            times_s = [start_s + length_s * rng.random() for _ in range(round(load * capacity * length_s))]
            for at in sorted(times_s):
                requests.append(
                    PlannedRequest(at, stage, next(prompts)[0], rng.randint(*engine.output_tokens))
                )
            start_s += length_s
        return requests


WORKLOADS = {
    "shared": Workload(partial(_questions, prefixes=36, prefix_tokens=2400, longest=300)),
    "chat": Workload(_chat),
    "hot": Workload(partial(_questions, prefixes=1, prefix_tokens=3000, longest=500)),
    "unique": Workload(_unique),
    "speeds": Workload(_chat, speeds=(1.0, 0.5) * (PODS // 2)),
}
