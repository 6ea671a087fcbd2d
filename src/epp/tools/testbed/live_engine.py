"""The engine model run in real time, with the metrics page that vLLM would show for it."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random

from epp.tools.sim.engine import EngineModel, Generation
from epp.tools.sim.servers import make_engine

Families = dict[str, dict[str, float]]
"""Values by a series' name and its labels."""

_KV_BYTES_PER_TOKEN = 262_144
_REAL_PAGE_BYTES = 61_000
_STEPS_PER_TURN = 256
"""The most steps between two turns of the event loop, for an engine that is sped up beyond this machine."""


@dataclass(slots=True)
class _Owner:
    adapter: str
    ended: asyncio.Future[None]
    progress: Callable[[int], None] | None
    session_id: str


class LiveEngine:
    """Steps an `Engine` from the event loop's timers."""

    def __init__(self, engine: EngineModel, rng: Random, model: str, adapters: Sequence[str]) -> None:
        self.engine = make_engine(engine, rng)
        self._model = model
        self._adapters = adapters
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._totals: Counter[str] = Counter()

    def submit(
        self,
        generation: Generation,
        adapter: str,
        progress: Callable[[int], None] | None = None,
        session_id: str = "",
    ) -> asyncio.Future[None]:
        """Returns a future for the generation's end. Always call `finish` afterwards.

        `progress` is given the count of output tokens after each step.
        """
        ended = asyncio.get_running_loop().create_future()
        generation.owner = _Owner(adapter, ended, progress, session_id)
        self.engine.submit(generation, time.monotonic())
        self._set_timer()
        return ended

    def finish(self, generation: Generation) -> None:
        """Counts the request, and aborts it if it has not ended."""
        totals = self._totals
        totals["length" if generation.done else "abort"] += 1
        self.engine.abort(generation, time.monotonic())
        self._set_timer()
        if generation.first_token_at is not None:
            totals["prompt"] += generation.prompt_tokens
            totals["cached"] += generation.cached_tokens
            totals["loaded"] += generation.loaded_tokens
            totals["output"] += self.engine.generated(generation)

    def _set_timer(self) -> None:
        if self.engine.due < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer_due = self.engine.due
            # uvloop rounds a delay to whole milliseconds, and would spin through one that it rounded down.
            delay = math.ceil(1000 * max(0.0, self.engine.due - time.monotonic())) / 1000
            self._timer = asyncio.get_running_loop().call_later(delay, self._take_due_steps)

    def _take_due_steps(self) -> None:
        engine, now = self.engine, time.monotonic()
        self._timer, self._timer_due = None, math.inf
        for _ in range(_STEPS_PER_TURN):
            if engine.due > now:
                break
            for generation in engine.step():
                if generation.done and not generation.owner.ended.done():
                    generation.owner.ended.set_result(None)
        self._set_timer()
        for generation in engine.running:
            if progress := generation.owner.progress:
                progress(engine.generated(generation))

    def load_series(self, rank: int) -> Families:
        engine, totals = self.engine, self._totals
        gauges = engine.gauges(time.monotonic())
        labels = f'engine="{rank}",model_name="{_escape(self._model)}"'
        values: dict[str, float] = {
            "num_requests_running": gauges.running,
            "num_requests_waiting": gauges.waiting,
            "kv_cache_usage_perc": gauges.kv_usage,
            "prefix_cache_queries_total": totals["prompt"],
            "prefix_cache_hits_total": totals["cached"] - totals["loaded"],
            "num_preemptions_total": engine.preemptions,
            "prompt_tokens_total": totals["prompt"],
            "generation_tokens_total": totals["output"],
        }
        if engine.model.host_tokens:
            values["external_prefix_cache_hits_total"] = totals["loaded"]
            values["kv_offload_load_time_total"] = totals["loaded"] * engine.model.host_load
            values["kv_offload_store_bytes_total"] = (
                totals["prompt"] - totals["cached"]
            ) * _KV_BYTES_PER_TOKEN
        families = {name: {labels: value} for name, value in values.items()}
        families["request_success_total"] = {
            f'{labels},finished_reason="{reason}"': totals[reason] for reason in ("length", "abort")
        }
        return families

    def settings_series(self, rank: int, ranks: int) -> Families:
        engine, model = self.engine, self.engine.model
        # As in vLLM, each rank gives the sum of all ranks' blocks.
        blocks = ranks * (model.kv_tokens // model.block_tokens)
        cache_config = f'block_size="{model.block_tokens}",engine="{rank}",num_gpu_blocks="{blocks}"'
        families = {"cache_config_info": {cache_config: 1.0}}
        if model.host_tokens and model.shows_host_tokens:
            families["kv_offload_config_info"] = {
                f'cpu_kv_cache_size_tokens="{model.host_tokens}",engine="{rank}"': 1
            }
        if self._adapters:
            running, waiting = (
                _escape(",".join(sorted({g.owner.adapter for g in group} - {""})))
                for group in (engine.running, engine.waiting)
            )
            labels = f'running_lora_adapters="{running}",waiting_lora_adapters="{waiting}"'
            families["lora_requests_info"] = {f'max_lora="{len(self._adapters)}",{labels}': time.time()}
        return families


def metrics_page(ranks: Sequence[LiveEngine], padded: bool) -> str:
    """The page of a server with these data-parallel ranks. With `padded`, it is as long as a real one."""
    load = _render(engine.load_series(rank) for rank, engine in enumerate(ranks))
    settings = _render(engine.settings_series(rank, len(ranks)) for rank, engine in enumerate(ranks))
    # As on a real page, the histograms stand between the load and the settings.
    return load + (_padding() if padded else "") + settings


def _render(of_ranks: Iterable[Families]) -> str:
    families: Families = {}
    for each in of_ranks:
        for name, samples in each.items():
            families.setdefault(name, {}).update(samples)
    lines = []
    for name, samples in families.items():
        lines.append(f"# TYPE vllm:{name} {'counter' if name.endswith('_total') else 'gauge'}\n")
        lines += [f"vllm:{name}{{{labels}}} {float(value)}\n" for labels, value in samples.items()]
    return "".join(lines)


@cache
def _padding() -> str:
    line = 'vllm:simulated_padding{engine="0",row="%04d",standing_for="a bucket of a histogram"} 0.0\n'
    rows = (_REAL_PAGE_BYTES - 1000) // len(line)
    return "# TYPE vllm:simulated_padding gauge\n" + "".join(line % row for row in range(rows))


def _escape(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
