"""The cost model: follows the router's events, and keeps each endpoint's load and what the pool has taught us."""

import math
from collections.abc import Sequence
from functools import cached_property

from epp.plugin import (
    CacheMatch,
    Context,
    Endpoint,
    KvEvent,
    Lease,
    Observer,
    Outcome,
    ReplicatedState,
    Request,
)
from epp.plugins.cost.anchors import Anchors, Served
from epp.plugins.cost.answers import OpenAnswers
from epp.plugins.cost.cache_checks import MIN_CHECKED_TOKENS, CacheChecks
from epp.plugins.cost.cache_model import PromptHashes
from epp.plugins.cost.capacity import Capacity
from epp.plugins.cost.demand import Demand
from epp.plugins.cost.endpoint_load import MAX_MODELS, EndpointLoad, RecentNames
from epp.plugins.cost.estimate import (
    Lengths,
    Mean,
    RequestEstimate,
    output_tokens_of,
    plausible,
    reported_hit,
)
from epp.plugins.cost.prefill_queue import LeaseLoad
from epp.plugins.cost.slots import SequenceLimit
from epp.plugins.cost.speeds import Speeds, prefill_work
from epp.plugins.cost.tiers import MARGIN_SHARE
from epp.plugins.cost.timings import Timer
from epp.plugins.cost.trust import TimingTrust

_AGEING_INTERVAL_S = 10
_HALF_LIFE_S, _HALF_LIFE_REQUESTS = 300, 64
"""Evidence against an endpoint fades with time, and with each request that would be its fair share, so that
one that was avoided gets another chance."""
_TIMING_INTERVAL_S = 0.5
"""Requests that end closer together than this on one endpoint say much the same, so only one is timed."""


class CostModel(Observer):
    """All of a config's cost scorers share one, and it outlives a reload."""

    state_format = "cost-estimate/1"

    def __init__(self, context: Context) -> None:
        self.speeds = Speeds()
        self.lengths = Lengths()
        self.demand = Demand()
        self.timing_trust = TimingTrust()
        self.hit_error = Mean(0.0, guesses=0)
        """How far the predicted cached tokens were from those that engines reported, as a share of the prompt."""
        self.doubts_hits = False
        """Some endpoint's `hit_trust` may be under 1."""
        self.caches = CacheChecks(self.lengths.turns)
        self.loads: dict[Endpoint, EndpointLoad] = {}
        self.anchors: dict[EndpointLoad, Anchors] = {}
        """For the endpoints that publish KV events."""
        self.adapters = RecentNames()
        """The model names that some endpoint has reported as LoRA adapters."""
        self._timer = Timer(self.speeds, self.lengths, self.timing_trust)
        self._capacity = Capacity(self.speeds)
        self._applied_fit = self.speeds.fits
        self._usual_slots = math.inf
        """The sequence limit that an engine last showed. The others probably have the same."""
        self._context = context
        self._clock = context.clock
        self._leases: dict[Lease, tuple[EndpointLoad, LeaseLoad]] = {}
        self._sees_tokens = False
        self._next_answer = 0
        self._aged_at = context.clock()
        self._requests_since_aged = 0

    @cached_property
    def answers(self) -> OpenAnswers:
        return OpenAnswers()

    def estimate(self, request: Request) -> RequestEstimate:
        estimate: RequestEstimate | None = request.state.get(self)
        if estimate is None:
            estimate = request.state[self] = self.lengths.estimate(request)
        return estimate

    def catch_up(self, now: float) -> None:
        """Brings every endpoint up to date with the pool's speeds, and fades the evidence against it."""
        elapsed_s = now - self._aged_at
        if elapsed_s > _AGEING_INTERVAL_S or self._applied_fit != self.speeds.fits:
            fair_share = self._requests_since_aged / max(1, len(self.loads))
            kept = 0.5 ** (elapsed_s / _HALF_LIFE_S + fair_share / _HALF_LIFE_REQUESTS)
            self._aged_at, self._applied_fit, self._requests_since_aged = now, self.speeds.fits, 0
            for load in self.loads.values():
                load.fade(kept)
                load.apply_beliefs()
                load.refresh(now, self.lengths.bytes_per_token)
            self.doubts_hits = any(load.hit_trust < 1 for load in self.loads.values())

    # The role CacheIndex

    def cache_match(self, request: Request, endpoint: Endpoint) -> CacheMatch | None:
        estimate, load = self.estimate(request), self.loads.get(endpoint)
        if load is None or not estimate.prompt_bytes:
            return None
        return estimate.cache_match(load, estimate.cached_tokens(load))

    def cache_blocks(self) -> int:
        return sum(len(load.memory.cache.pins) + len(load.memory.cache.free) for load in self.loads.values())

    # The role CapacityModel

    def endpoint_capacity(self) -> float | None:
        sizes = [size for load in self.loads.values() if (size := load.memory.capacity_tokens)]
        return self._capacity.requests_per_s(self._usual_slots, sum(sizes) / max(1, len(sizes)))

    # The role Replicated. Other replicas book the request too, and they have no prompt to hash or to match.

    def export_state(self, request: Request, endpoints: Sequence[Endpoint]) -> ReplicatedState | None:
        estimate: RequestEstimate | None = request.state.get(self)
        if estimate is None:
            return None
        matches = [
            estimate.remembered_match(load) if load else None for load in map(self.loads.get, endpoints)
        ]
        data = {
            "sequences": estimate.sequences,
            "prompts": estimate.prompts,
            "media_items": request.media_items,
            "prefills": request.prefills,
            "hashes": [(hashes.keys, hashes.sizes) for hashes in estimate.hashes],
            "cached_bytes": [None if tokens is None else estimate.bytes_of(tokens) for tokens in matches],
        }
        if request.has_targets:
            data["targets_s"] = request.ttft_target_s, request.tpot_target_s
        return ReplicatedState(data, endpoints)

    def import_state(self, request: Request, state: ReplicatedState, age_s: float) -> None:
        # A replica of the first release sends none of `media_items`, `prefills` and `prompts`.
        request.media_items = state.data.get("media_items", request.media_items)
        request.prefills = state.data.get("prefills", request.prefills)
        if targets_s := state.data.get("targets_s"):
            request.ttft_target_s, request.tpot_target_s = (each and float(each) for each in targets_s)
        estimate = self.estimate(request)
        estimate.sequences = state.data["sequences"]
        estimate.prompts = state.data.get("prompts", estimate.sequences)
        estimate.hashes = [PromptHashes.from_keys(keys, sizes) for keys, sizes in state.data["hashes"]]
        cached_tokens = {
            load: min((cached_bytes or 0) / estimate.bytes_per_token, estimate.prompt_tokens - 1)
            for endpoint, cached_bytes in zip(state.endpoints, state.data["cached_bytes"], strict=True)
            if endpoint and (load := self.loads.get(endpoint))
        }
        estimate.remember_matches(list(cached_tokens), list(cached_tokens.values()))

    # Events of endpoints

    def endpoint_added(self, endpoint: Endpoint) -> None:
        if endpoint not in self.loads:
            self.loads[endpoint] = EndpointLoad(endpoint, self.speeds, self._clock())
            self.scraped(endpoint)

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        if load := self.loads.pop(endpoint, None):
            self.anchors.pop(load, None)
            # Its open requests keep the load alive, perhaps for minutes.
            load.memory.cache.forget()
        if not self.loads:
            # These describe caches that are all gone. After a reload, open requests would keep them alive too.
            self.demand = Demand()
            self.lengths.turns.forget_answers()

    def scraped(self, endpoint: Endpoint) -> None:
        if not (load := self.loads.get(endpoint)):
            return
        metrics, now, bytes_per_token = endpoint.metrics, self._clock(), self.lengths.bytes_per_token
        load.fresh_until = metrics.at + max(self._context.staleness, 3 * metrics.interval)
        if metrics.cache_resets > load.cache_resets:
            load.memory.cache.forget()
            load.limit = SequenceLimit()
            if anchors := self.anchors.get(load):
                anchors.restarted()
        load.cache_resets = metrics.cache_resets
        if counted := load.hit_counters.read(metrics, load.last_booked_at, load.progress):
            if not load.reports_hits:
                self.caches.check(load, load.hit_counters.counted, *counted, sizes_tier=metrics.offloads)
            self._check_hit(load, *counted)
        if anchors := self.anchors.get(load):
            anchors.settle(now)
        self._learn_slots(load)
        load.memory.evict_for_old_offers(now, bytes_per_token)
        load.reconcile(metrics, bytes_per_token)
        self.caches.size_tier(load, len(self.loads))
        load.refresh(now, bytes_per_token)
        if metrics.running_lora or metrics.waiting_lora:
            for name in metrics.running_lora | metrics.waiting_lora:
                self.adapters.add(name, MAX_MODELS)

    def kv_events(self, endpoint: Endpoint, events: Sequence[KvEvent]) -> None:
        if load := self.loads.get(endpoint):
            if load not in self.anchors:
                self.anchors[load] = Anchors(load.memory, endpoint.metrics.block_size)
            self.anchors[load].apply(events, self._clock())

    def _learn_slots(self, load: EndpointLoad) -> None:
        limit, before = load.limit, load.limit.known
        limit.observe(load.endpoint.metrics, load.progress)
        if limit.known != before and (limit.known < math.inf or before == self._usual_slots):
            self._usual_slots = limit.known
        borrows = limit.known == math.inf and limit.peak <= self._usual_slots
        load.slots = self._usual_slots if borrows else limit.known

    def _check_hit(self, load: EndpointLoad, prompt_tokens: float, matched: float, actual: float) -> None:
        self.hit_error.add(min(1.0, abs(matched * load.hit_trust - actual) / prompt_tokens))
        if matched >= MIN_CHECKED_TOKENS:
            load.hits.check(matched, actual)
            load.apply_beliefs()
            self.doubts_hits |= load.hit_trust < 1

    # Events of requests

    def booked(self, lease: Lease) -> None:
        request, now, bytes_per_token = lease.request, self._clock(), self.lengths.bytes_per_token
        if (load := self.loads.get(lease.endpoint)) is None or lease.stage not in ("", "prefill"):
            return
        estimate, s_per_work = self.estimate(request), load.prefill_s_per_work
        booked = self._load_of(estimate, load, now)
        booked.shows_speed = bool(request.api and estimate.prompt_bytes) and estimate.destination is None
        self._leases[lease] = load, booked

        if estimate.answer or load.memory.cache.on_device is not None:
            self.caches.note_hit(estimate, load, booked)
        newly_pinned_bytes = load.book(booked, estimate.hashes, now)
        if booked.matched_tokens and (prefix := estimate.prefix) and prefix in load.memory.cache.free:
            booked.earlier_turn = prefix, self._next_answer
        load.memory.offer(booked, newly_pinned_bytes, now)
        load.models.add(request.target_model)
        if estimate.media_tokens:
            self.lengths.note_media(estimate)
        if request.late:
            # Another replica sent it a while ago, so its prefill is probably over and scrapes have seen it.
            load.claim_external(booked.sequences, newly_pinned_bytes / bytes_per_token)
        elif request.prefills:
            load.prefills.add(booked, now, s_per_work)
            self._count_demand(estimate, load, booked)
            if request.stream and self._sees_tokens and booked.predicted_ttft_s and not lease.stage:
                load.awaited.add(booked, now, booked.predicted_ttft_s)
        load.refresh(now, bytes_per_token)

        if not lease.stage:
            estimate.destination = load, booked
            if request.tpot_target_s:
                self.answers.add(lease, load, now)
        elif estimate.destination:
            # This prefill stage spares the destination its prefill.
            decoder, on_decoder = estimate.destination
            decoder.withdraw(on_decoder, now)
            on_decoder.shows_speed = False
            if request.tpot_target_s:
                self.answers.prefilled_elsewhere(lease, decoder, load.prefills.finish_at)

    def _load_of(self, estimate: RequestEstimate, load: EndpointLoad, now: float) -> LeaseLoad:
        tokens, matched = estimate.prompt_tokens, estimate.cached_tokens(load)
        return LeaseLoad(
            estimate.prompts,
            estimate.sequences,
            tokens,
            tokens * estimate.sequences / estimate.prompts,
            matched,
            prefill_work(tokens, matched * load.hit_trust, estimate.prompts),
            load.prefills.work_left(now, load.prefill_s_per_work),
            load.running,
            load.batch_tokens + tokens,
            load.mark(now),
            load.free_slots < 1 or load.unexplained_waiting > 0 or load.memory.free_tokens < tokens - matched,
            estimate.remembered_ttft_s(load),
        )

    def _count_demand(self, estimate: RequestEstimate, load: EndpointLoad, booked: LeaseLoad) -> None:
        tokens, matched = booked.prompt_tokens, booked.matched_tokens
        if (
            booked.predicted_ttft_s is not None
        ):  # Another replica's request has no text to find its prefix by.
            pool_tokens = load.memory.cache_limit_tokens * len(self.loads)
            self.demand.add(estimate.prefix, (tokens - matched + estimate.output_tokens) / pool_tokens)
        load.hit_counters.sent(tokens, matched)
        load.hit_counters.uncounted.append(booked)

    def forwarded(self, lease: Lease) -> None:
        if estimate := lease.request.state.get(self):
            estimate.drop_text()

    def first_token(self, lease: Lease) -> None:
        if found := self._leases.get(lease):
            (load, booked), now = found, self._clock()
            self._sees_tokens = True
            load.prefilled(booked, now, just_now=True)
            load.memory.settle(booked)
            load.memory.evict(self.lengths.bytes_per_token)
            booked.mark = load.mark(now)
            if booked.shows_speed and booked.predicted_ttft_s is not None:
                self.timing_trust.check(booked.predicted_ttft_s, now - lease.started)

    def released(self, lease: Lease) -> None:
        if not (found := self._leases.pop(lease, None)):
            return
        (load, booked), now, request = found, self._clock(), lease.request
        estimate, memory = self.estimate(request), load.memory
        completed = lease.outcome is Outcome.COMPLETED and request.prefills
        cut_short = lease.outcome is Outcome.ABORTED and lease.first_token_at is not None
        prefilled = completed or cut_short or lease.outcome is Outcome.UNSEEN
        if prefilled:
            load.prefilled(booked, now, just_now=False)
        else:
            load.withdraw(booked, now)

        output_tokens = output_tokens_of(lease)
        if request.tpot_target_s:
            self.answers.remove(lease, (output_tokens or 0) // booked.sequences if completed else 0)
        if completed and not lease.stage:
            self.lengths.learn(lease, estimate, output_tokens)
            self.lengths.prefill_work.add(booked.prefill_work / booked.sequences)
            if booked.shows_speed and not request.late:
                self._learn(lease, load, booked, output_tokens, now)
            elif booked.shows_decode_speed and not request.late:
                self._time(lease, load, booked, output_tokens, now)

        generated: float = 0
        if prefilled and not lease.stage:
            generated = estimate.output_tokens if output_tokens is None else output_tokens
            self._capacity.add(booked, generated)
        bytes_per_token = self.lengths.bytes_per_token
        memory.settle(booked)
        if prefilled:
            memory.evict(bytes_per_token)
        load.release(booked, now, generated)
        if generated > 1:
            serial, self._next_answer = self._next_answer, self._next_answer + 1
            memory.cache.add_answer(serial, int(generated * bytes_per_token))
            if completed and estimate.turns and estimate.hashes and booked.sequences == 1:
                self.lengths.note_answer(lease, estimate, serial, generated)
        for hashes in estimate.hashes:
            memory.cache.unpin(hashes, prefilled and request.fills_cache)
        # A batch stores several runs, and a stored response puts tokens before the prompt that we cannot see.
        if load in self.anchors and prefilled and len(estimate.hashes) == 1 and not request.response_id:
            self.anchors[load].served(Served.of(lease, estimate.hashes[0], booked, generated, now))
        load.models.remove(request.target_model, lease.endpoint.metrics.max_lora, loaded=prefilled)
        load.refresh(now, bytes_per_token)

    def _learn(
        self, lease: Lease, load: EndpointLoad, booked: LeaseLoad, output_tokens: int | None, now: float
    ) -> None:
        cached = reported_hit(lease, booked)
        load.reports_hits = cached is not None
        if cached is not None:
            tokens = plausible(lease.usage.prompt_tokens) or booked.prompt_tokens
            matched = booked.matched_tokens * tokens / booked.prompt_tokens
            if (
                booked.earlier_turn
                or booked.offloaded_tokens
                or booked.answer_tokens
                or cached > matched + MARGIN_SHARE * tokens
            ):
                self.caches.check(load, [booked], tokens, matched, cached, sizes_tier=True)
            self._check_hit(load, tokens, matched, cached)
        self._time(lease, load, booked, output_tokens, now)

    def _time(
        self, lease: Lease, load: EndpointLoad, booked: LeaseLoad, output_tokens: int | None, now: float
    ) -> None:
        self._requests_since_aged += 1
        if now - load.timed_at >= _TIMING_INTERVAL_S or not self.speeds.window_full:
            load.timed_at = now
            self._timer.learn(lease, load, booked, output_tokens, now)
            load.apply_beliefs()
