"""Estimates what a pool can serve under round robin, so that a case's load is a known share of that.

Past its capacity, a queue grows for as long as a run lasts, and ratios of latency say little.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean

from epp.tools.sim.engine import EngineModel
from epp.tools.sim.workloads import Job

_MOST_ON_A_POD = 32
_MOST_IN_THE_POOL = 128
"""With more at once, a short run would be over before the pool had settled."""
_LONGEST_LATENCY_S = 12.0
"""Keeps a full pod's answers well within the clients' timeout."""


@dataclass(frozen=True, slots=True)
class Demand:
    """A mean request, on one engine of a pool that is served in turn."""

    engine: EngineModel
    prompt_tokens: float
    uncached_tokens: float
    output_tokens: float
    sequences: float

    @classmethod
    def of(cls, jobs: Sequence[Job], engine: EngineModel, pods: int) -> "Demand":
        room = engine.kv_tokens // engine.block_tokens if engine.prefix_cache else 0
        cache: OrderedDict[int, None] = OrderedDict()
        uncached = []
        for job in jobs[::pods]:
            hits = len(list(takewhile(cache.__contains__, job.prompt.blocks)))
            uncached.append(job.prompt.tokens - hits * engine.block_tokens)
            for block in reversed(job.prompt.blocks):
                cache[block] = None
                cache.move_to_end(block)
            # Running requests take some of the room.
            while len(cache) > 0.7 * room:
                cache.popitem(last=False)
        sequences = fmean(job.sequences for job in jobs)
        return cls(
            engine,
            fmean(job.prompt.tokens for job in jobs),
            fmean(uncached) * (1 if engine.prefix_cache else sequences),
            fmean(job.output_tokens for job in jobs),
            sequences,
        )

    def latency_s(self, requests: float) -> float:
        """A request's time on a pod that runs so many at once."""
        engine, running = self.engine, max(1.0, requests * self.sequences)
        if engine.parallel:
            alone_s = (
                engine.overhead + engine.prefill * self.uncached_tokens + engine.base * self.output_tokens
            )
            return alone_s * (1 + engine.slowdown * (running - 1))
        earlier_tokens = self.prompt_tokens - self.uncached_tokens / 2
        prefill_s = self.uncached_tokens * (engine.prefill + engine.attention * max(0.0, earlier_tokens))
        step_s = (engine.base + running * engine.read * self.prompt_tokens) / engine.speculation
        return max(1.0, requests) * prefill_s + self.output_tokens * (step_s + running * engine.decode)

    def full(self, pods: int) -> float:
        """How many requests at once count as a full pod."""
        fit = 0.8 * self.engine.kv_tokens / (self.prompt_tokens + self.output_tokens)
        requests = (
            min(self.engine.max_running, fit, _MOST_ON_A_POD, _MOST_IN_THE_POOL / pods) / self.sequences
        )
        while requests > 1 and self.latency_s(requests) > max(_LONGEST_LATENCY_S, 1.5 * self.latency_s(1)):
            requests -= 1
        return max(1.0, requests)

    def rate(self, requests: float) -> float:
        """Requests a second from a pod that runs so many at once."""
        return requests / self.latency_s(requests)

    def running_at(self, rate: float) -> float:
        """The mean requests on a pod that gets so many a second."""
        requests = 0.0
        for _ in range(20):
            requests = min(_MOST_ON_A_POD, rate * self.latency_s(requests))
        return requests
