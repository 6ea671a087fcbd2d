"""Plays recorded requests through an engine model, each on the endpoint that served it, and compares the times."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from random import Random
from statistics import fmean, median

from epp.tools.sim.capacity.windows import Window
from epp.tools.sim.engine import Engine, EngineModel, Generation
from epp.tools.sim.servers import make_engine
from epp.tools.sim.stats import percentile
from epp.tools.sim.traces import Record

_MAX_REQUESTS = 3000
"""The sample is small, because a fit replays it hundreds of times."""
_WARM_UP_SHARE = 0.1
_SHORTEST_S = 1e-4
METRICS = {"ttft": "time to first token", "tpot": "time per output token", "latency": "whole response"}


@dataclass(slots=True, eq=False)
class Served:
    """A request as its server met it. Times are in seconds, and leave out any wait in the picker's queue."""

    record: Record
    blocks: Sequence[int]
    sent: float
    first_token: float | None
    ended: float
    scored: bool
    """Its times can be compared. The others only add load."""

    def times(self, first_token: float | None, ended: float) -> dict[str, float]:
        """The metrics that were recorded for it, had it taken these times."""
        times = {"latency": ended - self.sent}
        if self.first_token is not None and first_token is not None:
            times["ttft"] = first_token - self.sent
            if self.record.output_length > 1:
                times["tpot"] = (ended - first_token) / (self.record.output_length - 1)
        return {name: max(_SHORTEST_S, value) for name, value in times.items()}

    def recorded(self) -> dict[str, float]:
        return self.times(self.first_token, self.ended)


Predictions = dict[Served, dict[str, float]]


@dataclass(frozen=True, slots=True)
class Error:
    """How far a model's times are from the recorded ones, for one metric."""

    median_error: float
    """The median of each request's error, as a share of its recorded time."""
    recorded_mean: float
    predicted_mean: float
    recorded_p90: float
    predicted_p90: float


def served_in(window: Window) -> list[Served]:
    """The requests of a window and its warm-up that have timings, in order of time.

    From a large pool it takes whole endpoints, since a request's times depend on all the others there.
    """
    trace, served = window.trace, []
    origin_ms = trace.records[0].timestamp
    for record, job in zip(trace.records, trace.workload().jobs, strict=True):
        if record.duration_ms is None or record.outcome not in ("completed", "aborted") or record.split:
            continue
        arrived_ms = record.timestamp - origin_ms
        sent, ended = ((arrived_ms + ms) / 1000 for ms in (record.queue_ms, record.duration_ms))
        first_token = None if record.ttft_ms is None else (arrived_ms + record.ttft_ms) / 1000
        # With neither usage nor a stream to count, an answer's length is only a guess.
        scored = record.outcome == "completed" and (first_token is not None or not record.estimated)
        served.append(Served(record, job.prompt.blocks, sent, first_token, ended, scored))
    kept: list[Served] = []
    # An order by size would choose the fastest endpoints, or those with the best cache hits.
    endpoints = by_endpoint(served)
    for requests in Random(0).sample(endpoints, len(endpoints)):
        if len(kept) + len(requests) / 2 < _MAX_REQUESTS or not kept:
            kept += requests[-2 * _MAX_REQUESTS :]
    kept.sort(key=lambda each: each.sent)
    # After a cut, the first requests met caches and batches of which the replay knows nothing.
    cut = window.follows_traffic or any(len(requests) > 2 * _MAX_REQUESTS for requests in endpoints)
    for each in kept[: int(len(kept) * _WARM_UP_SHARE)] if cut else ():
        each.scored = False
    return kept


def by_endpoint(served: Iterable[Served]) -> list[list[Served]]:
    ordered = sorted(served, key=lambda each: (each.record.endpoint, each.sent))
    return [list(group) for _, group in groupby(ordered, lambda each: each.record.endpoint)]


def most_at_once(served: Iterable[Served], since: Callable[[Served], float | None]) -> int:
    """The most requests on one endpoint that were between `since` and their end."""
    most = 0
    for requests in by_endpoint(served):
        spans = [(start, each.ended) for each in requests if (start := since(each)) is not None]
        changes = sorted(change for start, end in spans for change in ((start, 1), (end, -1)))
        most = max(most, *accumulate((step for _, step in changes), initial=0))
    return most


def replay(served: Iterable[Served], model: EngineModel) -> Predictions:
    """The times that the model gives each scored request."""
    model, predictions = replace(model, jitter=0), {}
    for requests in by_endpoint(served):
        engine = make_engine(model, Random(0), leap=True)
        for generation, ended in _play(requests, engine):
            if generation.owner.scored:
                predictions[generation.owner] = generation.owner.times(generation.first_token_at, ended)
    return predictions


def _play(requests: Sequence[Served], engine: Engine) -> Iterator[tuple[Generation, float]]:
    def until(time: float) -> Iterator[tuple[Generation, float]]:
        while (now := engine.due) < time:
            yield from ((generation, now) for generation in engine.step() if generation.done)

    for each in requests:
        yield from until(now := each.sent + engine.model.delay)
        prompt, output = max(1, each.record.input_length), max(1, each.record.output_length)
        if prompt + output <= engine.model.context_tokens:
            generation = Generation(prompt, output, each.blocks, each)
            generation.known_hit = each.record.cached_tokens
            engine.submit(generation, now)
    yield from until(math.inf)


def errors(predictions: Predictions) -> dict[str, Error]:
    """For each of `METRICS` that was recorded."""
    found = {}
    for name in METRICS:
        if pairs := [
            (each.recorded()[name], times[name]) for each, times in predictions.items() if name in times
        ]:
            recorded, predicted = (sorted(values) for values in zip(*pairs, strict=True))
            found[name] = Error(
                median(abs(model / real - 1) for real, model in pairs),
                fmean(recorded),
                fmean(predicted),
                percentile(recorded, 0.9),
                percentile(predicted, 0.9),
            )
    return found
