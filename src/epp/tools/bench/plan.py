"""Which request is sent when: a workload laid over stages of steady load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from epp.tools.sim.text import Prompt
from epp.tools.sim.workloads import PromptWriter, Requests, Workload, poisson

MakeWorkload = Callable[..., Workload]
"""Takes `count` and `scale` by keyword. At any `scale` it makes the same requests, with other lengths."""


@dataclass(frozen=True, slots=True)
class Stage:
    """A period of steady load."""

    rate: float
    seconds: float


@dataclass(frozen=True, slots=True)
class PlannedRequest:
    at: float
    """Seconds from the start of the run."""
    stage: int
    prompt: Prompt
    output_tokens: int


@dataclass(frozen=True, slots=True)
class Plan:
    name: str
    stages: Sequence[Stage]
    requests: Sequence[PlannedRequest]
    ttft_limit: float
    tpot_limit: float


def request_count(stages: Sequence[Stage]) -> int:
    return max(1, round(sum(stage.rate * stage.seconds for stage in stages)))


def make_plan(
    make_workload: MakeWorkload, stages: Sequence[Stage], scale: float = 1.0, tokens_per_word: float = 1.0
) -> Plan:
    """Gives each request of a workload its time and its stage.

    `tokens_per_word` is what the server's tokenizer makes of our text. Prompts are shortened by that factor.
    """
    # Arrivals are random, so the stages may take more requests than their mean.
    count = request_count(stages) * 5 // 4 + 50
    workload = make_workload(count=count, scale=scale)
    worded = workload if tokens_per_word == 1 else make_workload(count=count, scale=scale / tokens_per_word)
    requests = []
    index, began, expected = 0, 0.0, 0.0
    for job, text in zip(workload.jobs, worded.jobs, strict=True):
        while index < len(stages) and job.at >= expected + stages[index].rate * stages[index].seconds:
            began += stages[index].seconds
            expected += stages[index].rate * stages[index].seconds
            index += 1
        if index == len(stages):
            break
        at = began + (job.at - expected) / stages[index].rate
        requests.append(PlannedRequest(at, index, text.prompt, job.output_tokens))
    return Plan(workload.name, stages, requests, workload.ttft_limit, workload.tpot_limit)


# The stages of Gateway API Inference Extension's benchmarks, which run on eight model servers.
_RATES = (15, 10, 15, 20, 25, 30, 35, 40, 45, 50, 55, 60)
_SECONDS = (50, 20, 20, 38, 30, 25, 21, 38, 36, 30, 27, 25)


def ramp(peak: float, seconds: float) -> list[Stage]:
    """Upstream's twelve stages, scaled. A peak of 60 over 360 seconds gives them as they are."""
    return [
        Stage(rate * peak / max(_RATES), length * seconds / sum(_SECONDS))
        for rate, length in zip(_RATES, _SECONDS, strict=True)
    ]


def _capped(
    writer: PromptWriter, prompt: tuple[float, float, int], output: tuple[float, float, int]
) -> Requests:
    """Each length is a median, a sigma and a maximum."""

    def length(median: float, sigma: float, most: int) -> int:
        return min(writer.length(median, sigma), writer.length(most))

    while True:
        yield writer.write(length(*prompt)), length(*output)


def _groups(writer: PromptWriter, groups: int, prefix: int, question: int, output: int) -> Requests:
    """Five fixed questions on each prefix, so whole prompts repeat."""
    prefixes = [writer.write(writer.length(prefix)) for _ in range(groups)]
    prompts = [writer.write(writer.length(question), after) for after in prefixes for _ in range(5)]
    while True:
        yield writer.rng.choice(prompts), writer.length(output)


@dataclass(frozen=True, slots=True)
class Profile:
    requests: Callable[[PromptWriter], Requests]
    peak: float
    """The last stage's requests a second for each model server, which keeps the default engine busy."""

    def workload_maker(self, name: str, seed: int) -> MakeWorkload:
        def workload(*, count: int, scale: float) -> Workload:
            writer = PromptWriter(f"profile/{name}/{seed}", scale)
            return Workload(name, poisson(self.requests(writer), count, writer.rng))

        return workload


# Upstream takes the first two from data sets and fixes only the maxima. The medians are our estimates.
PROFILES = {
    "prefill-heavy": Profile(partial(_capped, prompt=(1700, 0.4, 2048), output=(180, 0.6, 128)), 6.0),
    "decode-heavy": Profile(partial(_capped, prompt=(150, 1.0, 1024), output=(500, 0.8, 2048)), 7.5),
    "prefix-cache": Profile(partial(_groups, groups=20, prefix=2048, question=512, output=256), 7.5),
    "prefix-high-cache": Profile(partial(_groups, groups=150, prefix=6000, question=1200, output=1000), 1.0),
    "prefix-low-cache": Profile(partial(_groups, groups=150, prefix=1200, question=6000, output=1000), 0.75),
}
