"""Predicts a request's latency on each endpoint, and what it would cost there.

To add a term, work it out in `forecast` and put its name in `TERMS`. A term that applies to few picks is a
function of its own, like `_adapter_s`, and is shown only when it applies.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.estimate import RequestEstimate
from epp.plugins.cost.model import CostModel
from epp.plugins.cost.speeds import CONTEXT_TOKENS_PER_WORK, FIRST_TOKEN_STEPS, prefill_work

TERMS = ("backlog", "queue", "prefill", "lost_hit", "stall", "crowding", "decode", "memory_wait")
"""The terms of every cost, as the admin JSON names them."""

_BACKLOG_WEIGHT = 2.0
_LOST_HIT_WEIGHT = 2.0
_LATER_TOKENS_WEIGHT = 0.2
"""What a second counts for when it is spread over an answer, against one before the first token."""
_MEMORY_WAIT_WEIGHT = 10.0
_NOTICEABLE_STALL_S = 1.0
"""A pause much shorter than this is lost among an answer's other gaps."""
_MIN_QUEUED_REQUEST_S = 0.05
"""The least that a waiting request counts for, so that a long queue repels even on a very fast engine."""
_ADAPTER_LOAD_S = 0.25
_UNSEEN_PENALTY_S = 1.0
_FIRST_SCRAPE_S = 5.0
"""How long a new endpoint may go without a scrape before that counts against it."""


@dataclass(slots=True)
class Forecast:
    """Each column has one value for each endpoint."""

    cached_tokens: list[float]
    ttft_s: list[float]
    time_per_token_s: list[float]
    terms_s: dict[str, Sequence[float]]
    cost_s: list[float]
    """The sum of the terms."""

    def add_term(self, name: str, column_s: Sequence[float]) -> None:
        self.terms_s[name] = column_s
        self.cost_s = [cost_s + term_s for cost_s, term_s in zip(self.cost_s, column_s, strict=True)]


def forecast(model: CostModel, request: RequestEstimate, loads: list[EndpointLoad], now: float) -> Forecast:
    """What would happen if the request were sent to each of these endpoints now. It books nothing.

    The loop is most of a pick's CPU in a large pool, which is why its usual path calls no function.
    """
    cached_tokens, pinned_bytes = request.match(loads)
    best_cached = max(cached_tokens)
    prompt_tokens, output_tokens = request.prompt_tokens, request.output_tokens
    pool_prefill_s, pool_decode_s = model.speeds.prefill_s_per_work, model.speeds.decode_s_per_work
    typical_work = prefill_work(model.lengths.prompt_tokens.value, 0, 1)
    typical_prefill_s = max(_MIN_QUEUED_REQUEST_S, pool_prefill_s * typical_work)
    added_step_work = request.sequences + prompt_tokens / CONTEXT_TOKENS_PER_WORK
    weighted_output = _LATER_TOKENS_WEIGHT * output_tokens

    rows, ttft_s, time_per_token_s, any_stale = [], [], [], False
    last_cached = work = lost_work = -1.0
    for load, cached, pinned in zip(loads, cached_tokens, pinned_bytes, strict=True):
        if load.fresh_until < now:
            load.forget_scrape(now, model.lengths.bytes_per_token)
            any_stale = True
        if cached != last_cached:  # Most endpoints have the same match as the one before.
            last_cached, work = cached, prefill_work(prompt_tokens, cached, request.sequences)
            lost_work = _LOST_HIT_WEIGHT * (best_cached - cached)

        # The request's own latency.
        prefill_s_per_work = pool_prefill_s * load.prefill_slowdown.value
        decode_s_per_work = pool_decode_s * load.decode_slowdown.value
        step_s = decode_s_per_work * (load.step_work + added_step_work)
        admission_delay_s = FIRST_TOKEN_STEPS * step_s
        wait_s = 0.0
        if load.prefills.pending and (start_at := load.prefills.finish_at + admission_delay_s) > now:
            wait_s = start_at - now
        # queue: we cannot see the prompts of waiting requests that we did not expect, so each is typical.
        queue_s = load.unexplained_waiting * typical_prefill_s
        # prefill: computing the part of its prompt that is not cached.
        prefill_s = prefill_s_per_work * work
        ttft_s.append(wait_s + queue_s + prefill_s + admission_delay_s)
        time_per_token_s.append(step_s * load.decode_stretch)

        # backlog: it waits for our earlier prefills, and also lengthens the step that they finish in.
        backlog_s = _BACKLOG_WEIGHT * wait_s
        # lost_hit: a second copy of a prefix evicts something else, which must be computed again later.
        lost_hit_s = prefill_s_per_work * lost_work
        # stall: its prefill pauses every answer that is running.
        weighted_others = _LATER_TOKENS_WEIGHT * load.running
        stall_s = weighted_others * prefill_s * prefill_s / (prefill_s + _NOTICEABLE_STALL_S)
        # crowding: for as long as it runs, it lengthens each step of the other answers.
        crowding_s = weighted_others * output_tokens * decode_s_per_work * added_step_work
        # decode: its own answer, which later prefills will interrupt as often as recent ones have.
        decode_s = weighted_output * step_s * load.decode_stretch
        # memory_wait: it cannot start until its prompt fits in the KV cache.
        fits = prompt_tokens <= load.memory.free_tokens
        memory_wait_s = 0.0 if fits else _memory_wait_s(model, request, load, pinned, step_s)
        rows.append((backlog_s, queue_s, prefill_s, lost_hit_s, stall_s, crowding_s, decode_s, memory_wait_s))

    terms_s: dict[str, Sequence[float]] = dict(zip(TERMS, zip(*rows, strict=True), strict=True))
    result = Forecast(cached_tokens, ttft_s, time_per_token_s, terms_s, list(map(sum, rows)))
    if any_stale:
        result.add_term("unseen", _unseen_s(loads, terms_s["queue"], now))
    if request.model in model.adapters:
        result.add_term("adapter", [_adapter_s(model, request.model, load) for load in loads])
    return result


def _memory_wait_s(
    model: CostModel, request: RequestEstimate, load: EndpointLoad, pinned_bytes: int, step_s: float
) -> float:
    """The wait for running answers to end and free enough memory. A prefix that they share needs none."""
    memory = load.memory
    lacking_tokens = request.prompt_tokens - pinned_bytes / request.bytes_per_token - memory.free_tokens
    if lacking_tokens <= 0:
        return 0.0
    typical_output = model.lengths.output_tokens.value
    return _MEMORY_WAIT_WEIGHT * lacking_tokens / memory.used_tokens * typical_output * step_s


def _unseen_s(loads: list[EndpointLoad], queue_s: Sequence[float], now: float) -> list[float]:
    """An endpoint without fresh metrics is taken to have the others' mean queue, and may also be dead."""
    known_s = [seconds for load, seconds in zip(loads, queue_s, strict=True) if load.fresh_until >= now]
    if not known_s:
        return [0.0] * len(loads)
    mean_s = sum(known_s) / len(known_s)

    def stale_s(load: EndpointLoad) -> float:
        may_be_dead = now - load.joined_at > _FIRST_SCRAPE_S and not load.endpoint.blank
        return mean_s + _UNSEEN_PENALTY_S if may_be_dead else mean_s

    return [0.0 if load.fresh_until >= now else stale_s(load) for load in loads]


def _adapter_s(model: CostModel, adapter: str, load: EndpointLoad) -> float:
    """The wait for a LoRA adapter to be loaded, and before that for a slot to fall free."""
    metrics = load.endpoint.metrics
    if not metrics.max_lora or adapter in metrics.running_lora:
        return 0.0
    active = metrics.running_lora.union(filter(model.adapters.__contains__, load.models.running))
    if len(active) - (adapter in active) >= metrics.max_lora and load.running:
        step_s = load.decode_s_per_work(model.speeds) * load.step_work
        return _ADAPTER_LOAD_S + model.lengths.output_tokens.value * step_s
    return 0.0 if adapter in active or adapter in load.models.recent else _ADAPTER_LOAD_S
