"""The requests of a case, from its traits `prompts`, `answers`, `clients` and `arrivals`."""

from collections.abc import Mapping
from dataclasses import replace
from random import Random

from epp.tools.sim.engine import EngineModel
from epp.tools.sim.text import Prompt
from epp.tools.sim.workloads import Job, PromptWriter, Requests, poisson, sessions, shared, unique

ADAPTER = "sql"
_IMAGE_TOKENS = 250
_BURST_PERIOD = 150


def make_jobs(seed: int, traits: Mapping[str, str], engine: EngineModel, count: int) -> list[Job]:
    """Jobs at one a second, of which `count` are ordinary. Bad clients' come on top."""
    prompt_scale, answer_scale = (0.2, 0.08) if traits["engine"] == "inference-sim" else (1.0, 1.0)
    writer = PromptWriter(f"regret/{seed}", prompt_scale, engine.block_tokens)
    answers, pods = PromptWriter(f"regret/answers/{seed}", answer_scale), int(traits["pods"])
    jobs = [
        replace(job, output_tokens=answers.length(int(traits["answers"]), 0.5))
        for job in poisson(_prompts(writer, traits["prompts"], pods, engine), count, writer.rng)
    ]
    rng, clients = Random(f"regret/clients/{seed}"), traits["clients"]
    poisoned = Job(0, writer.write(writer.length(1000)), 10, poisoned=True)
    mixed = []
    for job in jobs:
        mixed.append(_changed(job, clients, rng, pods, prompt_scale))
        if clients == "poisoned" and rng.random() < 0.25:
            mixed.append(replace(poisoned, at=job.at))
        elif clients == "over-long" and rng.random() < 0.02:
            mixed.append(Job(job.at, writer.write(engine.context_tokens + 100), 10))
        elif clients == "count-tokens" and rng.random() < 0.25:
            mixed.insert(-1, Job(job.at, job.prompt, 1, call="count-tokens"))
    return mixed


def _prompts(writer: PromptWriter, name: str, pods: int, engine: EngineModel) -> Requests:
    many = max(2, min(100, round(0.66 * pods * engine.kv_tokens / (12_288 * writer.scale))))
    return {
        "unique-short": unique(writer, (400, 0.7), (1, 0)),
        "unique-long": unique(writer, (6000, 0.7), (1, 0)),
        "one-prefix": shared(writer, 1, 16_384, (50, 0.3)),
        "one-prefix-long-tail": shared(writer, 1, 15_360, (1500, 0.4)),
        "4-prefixes": shared(writer, 4, 16_384, (50, 0.3)),
        "16-prefixes": shared(writer, 16, 16_384, (50, 0.3)),
        "many-prefixes": shared(writer, many, 12_288, (1000, 0.3)),
        "hot-among-many": shared(writer, many, 12_288, (1000, 0.3), hot=0.8),
        "sessions": sessions(writer, 10 * pods),
    }[name]


def _changed(job: Job, clients: str, rng: Random, pods: int, scale: float) -> Job:
    draw = rng.random()
    if clients == "many-answers" and draw < 0.1:
        return replace(job, sequences=8)
    if clients == "images" and draw < 0.2:
        images = 2 ** rng.randrange(6)
        tokens = job.prompt.tokens + round(images * _IMAGE_TOKENS * scale)
        return replace(job, prompt=replace(job.prompt, tokens=tokens), images=images)
    if clients == "billing-line":
        return replace(job, call="billed-message")
    shares = {"adapter-on-demand": 0.8, "adapter-or-404": 0.4}
    if uses_adapter(clients) and draw < shares.get(clients, 0.8 / pods):
        job = replace(job, adapter=ADAPTER, prompt=_apart(job.prompt))
        if clients == "rerank-on-one":
            return replace(job, call="rerank", output_tokens=1)
        if clients == "suffixed-adapter":
            return replace(job, call="suffixed-adapter")
    return job


def uses_adapter(clients: str) -> bool:
    return "adapter" in clients or clients == "rerank-on-one"


def _apart(prompt: Prompt) -> Prompt:
    """The same text under other keys, as an engine caches an adapter's prompts apart from the base model's."""
    return replace(prompt, blocks=tuple(~block for block in prompt.blocks))


def in_bursts(jobs: list[Job], size: int) -> list[Job]:
    """Holds back the first `size` jobs of each period, and sends them with the next one."""
    return [
        replace(job, at=jobs[min(len(jobs) - 1, index - place + size)].at)
        if (place := index % _BURST_PERIOD) < size
        else job
        for index, job in enumerate(jobs)
    ]
