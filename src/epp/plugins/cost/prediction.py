"""Predicts a request's latency on each endpoint, and what it would cost there.

To add a term, work it out in `forecast` and put its name in `TERMS`. A term that applies to few picks stays out
of `TERMS`: it is a function of its own, like `_adapter_s`, whose result goes to `Forecast.add_term`.
A term that is often large also belongs in `rough_cost`, which ranks a large pool.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import add, mul

import msgspec

from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.estimate import RequestEstimate
from epp.plugins.cost.model import CostModel
from epp.plugins.cost.speeds import prefill_work
from epp.plugins.cost.tiers import load_s_per_token

TERMS = ("backlog", "queue", "prefill", "lost_hit", "stall", "crowding", "decode", "memory_wait")
"""The terms of every cost, as the admin JSON names them."""
PREFILL_TERMS = ("backlog", "queue", "prefill", "cache_load", "lost_hit", "stall")
DECODE_TERMS = ("crowding", "decode", "packing")
"""A split request pays each of these on one stage's endpoint, and any other term on both."""

_WAIT_WEIGHT = 2.0
"""A request that waits in an engine also holds up those around it."""
_LOST_HIT_WEIGHT = 4.0
"""Computing a prefix again also evicts other prompts, which must then be computed again too."""
_LOAD_WEIGHT = 0.1
"""When only requests are counted, each counts for this share of a typical request's time."""
_LATER_TOKENS_WEIGHT = 0.3
"""What a second counts for when it is spread over an answer, against one before the first token."""
_MEMORY_WAIT_WEIGHT = 10.0
"""An engine that is out of memory admits nobody else meanwhile, and may preempt running answers."""
_NOTICEABLE_STALL_S = 1.0
"""A pause much shorter than this is lost among an answer's other gaps."""
_MIN_QUEUED_REQUEST_S = 0.05
"""The least that a waiting request counts for, so that a long queue repels even on a very fast engine."""
_ADAPTER_LOAD_S = 0.25
_UNSEEN_PENALTY_S = 1.0
_FIRST_SCRAPE_S = 5.0
"""How long a new endpoint may go without a scrape before that counts against it."""


class Forecast(msgspec.Struct):
    """Each column has one value for each endpoint."""

    matched_tokens: list[float]
    """What the cache model holds."""
    cached_tokens: list[float]
    """As much of that as is trusted."""
    copy_share: float
    """The part of the price of copying the best match that falls to this request."""
    ttft_s: list[float]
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
    speeds, lengths = model.speeds, model.lengths
    matched_tokens, pinned_bytes = request.match(loads)
    cached_tokens = matched_tokens
    if doubts_hits := model.doubts_hits:
        cached_tokens = [tokens * load.hit_trust for tokens, load in zip(matched_tokens, loads, strict=True)]
    best_cached, copy_share = max(cached_tokens), _copy_share(model, request, matched_tokens)
    prompt_tokens, output_tokens, sequences = request.prompt_tokens, request.output_tokens, request.sequences
    pool_added_s = added_step_s(model, request)
    first_token_steps, in_turn_share = speeds.first_token_steps, speeds.in_turn_share
    stall_weight = _LATER_TOKENS_WEIGHT * speeds.stall_share
    weighted_output = _LATER_TOKENS_WEIGHT * output_tokens

    rows, ttft_s, costs_s, any_stale, any_overdue = [], [], [], False, False
    last_cached = work = charged_work = lost_work = -1.0
    for load, cached, pinned in zip(loads, cached_tokens, pinned_bytes, strict=True):
        if load.fresh_until < now:
            load.forget_scrape(now, lengths.bytes_per_token)
            any_stale = True
        if load.awaited.due_at < now:
            any_overdue = True
        if cached != last_cached or doubts_hits:  # Most endpoints have the same match as the one before.
            last_cached = cached
            charged_work = work = prefill_work(prompt_tokens, cached, request.prompts)
            # Later requests share the price of a copy, as far as this endpoint's cache can be relied on.
            if shared := (best_cached - cached) * (1 - copy_share) * load.hit_trust:
                charged_work = prefill_work(prompt_tokens, cached + shared, request.prompts)
            lost_work = _LOST_HIT_WEIGHT * (best_cached - cached - shared)

        own_step_s = pool_added_s * load.decode_slowdown.value
        step_s = load.step_s + own_step_s
        s_per_work = load.loaded_s_per_work
        whole_prefill_s = s_per_work * work
        first_token_s = whole_prefill_s + first_token_steps * step_s

        # prefill: computing the part of its prompt that is not cached.
        prefill_s = s_per_work * charged_work
        # lost_hit: a second copy of a prefix evicts something else, which must be computed again later.
        lost_hit_s = load.prefill_s_per_work * lost_work
        # decode: its own answer, which later prefills will interrupt as often as recent ones have.
        decode_s = weighted_output * step_s * load.decode_stretch
        cost_s = prefill_s + lost_hit_s

        stall_s = crowding_s = backlog_s = queue_s = memory_s = 0.0
        if running := load.running:
            # stall: its prefill pauses every answer that is running.
            stall_s = (
                stall_weight * running * prefill_s * whole_prefill_s / (whole_prefill_s + _NOTICEABLE_STALL_S)
            )
            # crowding: for as long as it runs, it lengthens each step of the other answers.
            crowding_s = weighted_output * running * own_step_s
            cost_s = cost_s + stall_s + crowding_s
        cost_s += decode_s
        # backlog: it waits for our earlier prefills, and also lengthens the step that they finish in.
        if (
            load.prefills.pending
            and (left_s := load.prefills.finish_at + first_token_steps * step_s - now) > 0
        ):
            first_token_s += (wait_s := in_turn_share * left_s)
            cost_s += (backlog_s := _WAIT_WEIGHT * wait_s)
        # queue: it waits for a slot, or behind requests that we did not expect.
        if load.unexplained_waiting or load.free_slots < sequences:
            first_token_s += (wait_s := _queue_wait_s(model, load, sequences))
            cost_s += (queue_s := _WAIT_WEIGHT * wait_s)
        # memory_wait: it cannot start until its prompt fits in the KV cache.
        if prompt_tokens > load.memory.free_tokens:
            first_token_s += (wait_s := _memory_wait_s(model, request, load, pinned, step_s))
            cost_s += (memory_s := _MEMORY_WAIT_WEIGHT * wait_s)
        rows.append((backlog_s, queue_s, prefill_s, lost_hit_s, stall_s, crowding_s, decode_s, memory_s))
        ttft_s.append(first_token_s)
        costs_s.append(cost_s)

    terms_s: dict[str, Sequence[float]] = dict(zip(TERMS, zip(*rows, strict=True), strict=True))
    result = Forecast(matched_tokens, cached_tokens, copy_share, ttft_s, terms_s, costs_s)
    if model.timing_trust.value < 1:
        _fall_back_on_load(model, loads, result)
    if model.caches.has_tiers and best_cached and any(load_s := _cache_load_s(request, loads, cached_tokens)):
        result.add_term("cache_load", load_s)
        result.ttft_s = list(map(add, ttft_s, load_s))
    if any_overdue:
        # One that is out of slots keeps requests waiting for a known reason, which `queue` counts.
        late_s = [load.awaited.late_s(now) if load.free_slots >= 0 else 0.0 for load in loads]
        result.add_term("overdue", [_WAIT_WEIGHT * seconds for seconds in late_s])
    if any_stale:
        result.add_term("unseen", _unseen_s(loads, result.terms_s["queue"], now))
    if request.model in model.adapters:
        result.add_term("adapter", [_adapter_s(model, request.model, load) for load in loads])
    return result


def rough_cost(model: CostModel, tokens: float, now: float) -> Callable[[EndpointLoad], tuple[float, float]]:
    """A key to rank endpoints by: the largest terms for an uncached prompt, then which was picked longest ago."""
    lengths, work = model.lengths, prefill_work(tokens, 0, 1)
    weighted_output = _LATER_TOKENS_WEIGHT * lengths.output_tokens.value
    backlog_weight = _WAIT_WEIGHT * model.speeds.in_turn_share
    stall_weight = _LATER_TOKENS_WEIGHT * model.speeds.stall_share
    trusts_times = model.timing_trust.value >= 0.5

    def key(load: EndpointLoad) -> tuple[float, float]:
        if not trusts_times:
            return load.sequences + load.external_requests, load.last_booked_at
        prefill_s = work * load.loaded_s_per_work
        cost_s = prefill_s + weighted_output * load.step_s * load.decode_stretch
        cost_s += stall_weight * load.running * prefill_s * prefill_s / (prefill_s + _NOTICEABLE_STALL_S)
        if load.prefills.finish_at > now:
            cost_s += backlog_weight * (load.prefills.finish_at - now)
        if load.unexplained_waiting or load.free_slots < 1:
            cost_s += _WAIT_WEIGHT * _queue_wait_s(model, load, 1)
        if tokens > load.memory.free_tokens or load.fresh_until < now:
            cost_s += _UNSEEN_PENALTY_S
        return cost_s, load.last_booked_at

    return key


def time_per_token_s(model: CostModel, request: RequestEstimate, load: EndpointLoad) -> float:
    return (load.step_s + added_step_s(model, request) * load.decode_slowdown.value) * load.decode_stretch


def added_step_s(model: CostModel, request: RequestEstimate) -> float:
    """What the request adds to each step, at the pool's speed."""
    speeds, context_tokens = model.speeds, request.prompt_tokens / request.prompts
    return request.sequences * (speeds.step_s_per_sequence + speeds.step_s_per_token * context_tokens)


def _copy_share(model: CostModel, request: RequestEstimate, matched_tokens: list[float]) -> float:
    """A copy of a prefix serves all the later requests that find it, so they share its price."""
    if (prefix := request.prefix) is None:
        return 1.0
    if (holders := matched_tokens.count(max(matched_tokens))) == len(matched_tokens):
        return 1.0
    return 1 / model.demand.sharers(prefix, max(holders, request.holders))


def _cache_load_s(
    request: RequestEstimate, loads: list[EndpointLoad], cached_tokens: list[float]
) -> list[float]:
    """The time to bring the hit back from a slower tier."""
    return [
        tokens
        * request.offloaded_share(load)
        * load_s_per_token(load.endpoint.metrics, load.prefill_s_per_work)
        if tokens and load.memory.cache.on_device is not None
        else 0.0
        for load, tokens in zip(loads, cached_tokens, strict=True)
    ]


def _queue_wait_s(model: CostModel, load: EndpointLoad, sequences: int) -> float:
    """The wait behind requests whose prompts we cannot see, each taken as typical, or for slots if that is longer."""
    lengths = model.lengths
    typical_s = model.speeds.prefill_s_per_work * prefill_work(lengths.prompt_tokens.value, 0, 1)
    wait_s = load.unexplained_waiting * max(_MIN_QUEUED_REQUEST_S, typical_s)
    # A request with more sequences than the engine has slots begins as soon as they are all free.
    lacking_slots = min(sequences, load.slots) - load.free_slots
    if load.free_slots >= sequences or lacking_slots <= 0:
        return wait_s
    # Each slot falls free once in a typical request's time.
    request_s = lengths.prefill_work.value * load.loaded_s_per_work
    request_s += lengths.output_tokens.value * load.step_s * load.decode_stretch
    # Requests end at random, and the median wait for n such events is a third of one less than the mean.
    return max(wait_s, (lacking_slots - 1 / 3) * request_s / load.slots)


def _memory_wait_s(
    model: CostModel, request: RequestEstimate, load: EndpointLoad, pinned_bytes: int, step_s: float
) -> float:
    """The wait for running answers to end and free enough memory. A prefix that they share needs none."""
    memory = load.memory
    lacking_tokens = request.prompt_tokens - pinned_bytes / request.bytes_per_token - memory.free_tokens
    if lacking_tokens <= 0:
        return 0.0
    return lacking_tokens / memory.used_tokens * model.lengths.output_tokens.value * step_s


def _fall_back_on_load(model: CostModel, loads: list[EndpointLoad], result: Forecast) -> None:
    """Scales the terms down by the trust in predicted times, and adds `load`, a plain count of requests.

    A cache hit keeps its worth, since hits are checked by themselves.
    """
    trust, speeds, terms_s = model.timing_trust.value, model.speeds, result.terms_s
    # What remains of a hit's worth is the same on every endpoint: that at the pool's speed.
    pool_s = (1 - trust) * speeds.prefill_s_per_work
    scales = {
        "prefill": [trust + pool_s / load.loaded_s_per_work for load in loads],
        "lost_hit": [trust + pool_s / load.prefill_s_per_work for load in loads],
    }
    for name in TERMS:
        terms_s[name] = list(map(mul, terms_s[name], scales.get(name) or repeat(trust)))
    result.cost_s = list(map(sum, zip(*terms_s.values(), strict=True)))
    request_s = speeds.prefill_s_per_work * model.lengths.prefill_work.value
    request_s += speeds.step_s * model.lengths.output_tokens.value
    each_s = (1 - trust) * _LOAD_WEIGHT * request_s
    result.add_term("load", [each_s * (load.sequences + load.external_requests) for load in loads])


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
        return _ADAPTER_LOAD_S + model.lengths.output_tokens.value * load.step_s
    return 0.0 if adapter in active or adapter in load.models.recent else _ADAPTER_LOAD_S
