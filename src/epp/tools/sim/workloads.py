"""Streams of requests, for the simulator and for live benchmarks alike."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from random import Random
from typing import Literal

from epp.tools.sim.text import STYLES, Prompt

Call = Literal["completion", "billed-message", "count-tokens", "rerank", "suffixed-adapter"]
"""How a client asks. A `billed-message` opens with a line that is new each time, and that the engine drops.
`count-tokens` is answered at once, with no prefill. A `suffixed-adapter` is named `base:adapter`, as for SGLang."""


@dataclass(frozen=True, slots=True)
class Job:
    """One request of a workload."""

    at: float
    """Its arrival in seconds, at one request a second. Divide by the rate."""
    prompt: Prompt
    output_tokens: int
    adapter: str = ""
    priority: int = 0
    call: Call = "completion"
    sequences: int = 1
    """The answers that it asks for, as `n`."""
    images: int = 0
    """Their tokens are in `prompt.tokens`, and not in its text."""
    poisoned: bool = False
    """Every server answers it with 500."""


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    jobs: Sequence[Job]
    """In order of arrival."""
    ttft_limit: float = 5.0
    tpot_limit: float = 0.05

    def with_priorities(self, shares: Mapping[int, float], seed: int = 0) -> "Workload":
        drawn = Random(f"priorities/{seed}").choices(list(shares), list(shares.values()), k=len(self.jobs))
        jobs = [replace(job, priority=priority) for job, priority in zip(self.jobs, drawn, strict=True)]
        return replace(self, jobs=jobs)


class PromptWriter:
    """Draws lengths and new text. Writers with different seeds share no prefix."""

    def __init__(self, seed: int | str, scale: float = 1.0, block_tokens: int = Prompt.BLOCK_TOKENS) -> None:
        """`scale` multiplies every length."""
        self.rng = Random(f"workload/{seed}")
        self.scale = scale
        self._empty = Prompt(block_tokens=block_tokens)
        self._key = self.rng.getrandbits(32)

    def length(self, median: float, sigma: float = 0.0) -> int:
        """Draws a log-normal length, cut off at 16 times the median."""
        return max(1, round(self.scale * median * min(16.0, math.exp(self.rng.gauss(0, sigma)))))

    def style(self) -> float:
        return self.rng.choice(STYLES)

    def key(self) -> int:
        # An odd multiplier visits every 32-bit value once, and makes neighbours differ from the first byte.
        self._key += 1
        return self._key * 0x9E3779B1 & 0xFFFFFFFF

    def write(self, tokens: int, after: Prompt | None = None, style: float | None = None) -> Prompt:
        """Makes `tokens` tokens of text never seen before, alone or after another prompt."""
        return (after or self._empty).then([(self.key(), style or self.style(), tokens)])


Requests = Iterator[tuple[Prompt, int]]
"""Prompts and their output lengths, without end."""


def unique(writer: PromptWriter, prompt: tuple[float, float], output: tuple[float, float]) -> Requests:
    """Prompts that share nothing. Each length is a median and a sigma."""
    while True:
        yield writer.write(writer.length(*prompt)), writer.length(*output)


def shared(
    writer: PromptWriter,
    groups: int = 150,
    prefix: int = 6144,
    question: tuple[float, float] = (1000, 0.5),
    output: tuple[float, float] = (400, 0.6),
    hot: float = 0.0,
) -> Requests:
    """A new question after one of a few long prefixes. A share `hot` of requests all use the first."""
    prefixes = [writer.write(writer.length(prefix)) for _ in range(groups)]
    while True:
        chosen = prefixes[0] if writer.rng.random() < hot else writer.rng.choice(prefixes)
        yield writer.write(writer.length(*question), chosen), writer.length(*output)


def sessions(writer: PromptWriter, count: int) -> Requests:
    """Turns of `count` open conversations, each of which sends its whole history with every turn."""
    rng = writer.rng
    systems = [writer.write(writer.length(4096)) for _ in range(4)]

    def begin() -> tuple[Prompt, float, int]:
        style = writer.style()
        return writer.write(writer.length(2000, 0.8), rng.choice(systems), style), style, rng.randint(3, 22)

    idle = [begin() for _ in range(count)]
    while True:
        # A turn comes from the half that has waited longest, so it seldom overtakes the one before it.
        prompt, style, turns = idle.pop(rng.randrange((count + 1) // 2))
        yield prompt, (output := writer.length(200, 0.8))
        if turns > 1:
            idle.append((writer.write(output + writer.length(700, 1.0), prompt, style), style, turns - 1))
        else:
            idle.append(begin())


def poisson(requests: Requests, count: int, rng: Random) -> list[Job]:
    jobs, at = [], 0.0
    for prompt, output_tokens in islice(requests, count):
        jobs.append(Job(at, prompt, output_tokens))
        at += rng.expovariate(1)
    return jobs


@dataclass(frozen=True, slots=True)
class Recipe:
    """How to make one of the built-in workloads."""

    about: str
    requests: Callable[[PromptWriter, int], Requests]
    """Its second argument is the number of model servers."""
    count: int
    ttft_limit: float
    rate: float
    """Requests a second for each server of the default engine that make a busy pool."""
    adapters: Sequence[float] = ()
    """How popular each LoRA adapter is."""


WORKLOADS = {
    "prefill-heavy": Recipe(
        "long prompts that share nothing", lambda w, _: unique(w, (6000, 0.8), (100, 0.5)), 6000, 5.0, 0.8
    ),
    "decode-heavy": Recipe(
        "short prompts, long answers", lambda w, _: unique(w, (400, 0.8), (800, 0.8)), 20_000, 2.0, 3.4
    ),
    "shared-prompts": Recipe("questions on 150 long prefixes", lambda w, _: shared(w), 12_000, 2.0, 2.0),
    "hot-prefix": Recipe(
        "the same, with 80% on one prefix", lambda w, _: shared(w, hot=0.8), 12_000, 2.0, 2.0
    ),
    "agent-sessions": Recipe(
        "12 growing conversations for each replica", lambda w, n: sessions(w, 12 * n), 12_000, 5.0, 1.3
    ),
    "adapters": Recipe(
        "short prompts for 15 LoRA adapters",
        lambda w, _: unique(w, (400, 0.8), (200, 0.8)),
        6000,
        2.0,
        2.0,
        adapters=(6, 3, 1) * 5,
    ),
}


def generate(
    name: str, seed: int = 0, *, count: int | None = None, replicas: int = 8, scale: float = 1.0
) -> Workload:
    """One of `WORKLOADS`, with Poisson arrivals. `scale` multiplies every length."""
    recipe, writer = WORKLOADS[name], PromptWriter(f"{name}/{seed}", scale)
    jobs = poisson(recipe.requests(writer, replicas), count or recipe.count, writer.rng)
    if recipe.adapters:
        numbers = writer.rng.choices(range(len(recipe.adapters)), recipe.adapters, k=len(jobs))
        jobs = [replace(job, adapter=f"adapter-{k}") for job, k in zip(jobs, numbers, strict=True)]
    return Workload(name, jobs, recipe.ttft_limit)
