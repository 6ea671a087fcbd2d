"""The cost model: follows the router's events, and keeps each endpoint's load and what the pool has taught us."""

from collections.abc import Sequence
from itertools import count

from epp.plugin import CacheMatch, Context, Endpoint, Lease, Observer, Outcome, ReplicatedState, Request
from epp.plugins.cost.cache_model import PromptHashes
from epp.plugins.cost.endpoint_load import MAX_MODELS, EndpointLoad, RecentNames
from epp.plugins.cost.estimate import Lengths, RequestEstimate, output_tokens_of
from epp.plugins.cost.prefill_queue import LeaseLoad
from epp.plugins.cost.speeds import Speeds, prefill_work
from epp.plugins.cost.timings import learn_speeds

_AGEING_INTERVAL_S = 10


class CostModel(Observer):
    """All of a config's cost scorers share one, and it outlives a reload."""

    state_format = "cost-estimate/1"

    def __init__(self, context: Context) -> None:
        self.speeds = Speeds()
        self.lengths = Lengths()
        self.loads: dict[Endpoint, EndpointLoad] = {}
        self.adapters = RecentNames()
        """The model names that some endpoint has reported as LoRA adapters."""
        self._context = context
        self._clock = context.clock
        self._leases: dict[Lease, tuple[EndpointLoad, LeaseLoad]] = {}
        self._answer_serials = count()
        self._aged_at = context.clock()

    def estimate(self, request: Request) -> RequestEstimate:
        estimate: RequestEstimate | None = request.state.get(self)
        if estimate is None:
            estimate = request.state[self] = self.lengths.estimate(request)
        return estimate

    def age_speeds(self, now: float) -> None:
        """Fades the evidence that an endpoint is slower or faster than the pool."""
        if (elapsed_s := now - self._aged_at) > _AGEING_INTERVAL_S:
            self._aged_at = now
            for load in self.loads.values():
                load.prefill_slowdown.age(elapsed_s)
                load.decode_slowdown.age(elapsed_s)

    # The role CacheIndex

    def cache_match(self, request: Request, endpoint: Endpoint) -> CacheMatch | None:
        estimate, load = self.estimate(request), self.loads.get(endpoint)
        if load is None or not estimate.prompt_bytes:
            return None
        tokens = estimate.cached_tokens(load)
        size = round(tokens * estimate.bytes_per_token)
        return CacheMatch({"gpu": tokens}, size, size / estimate.prompt_bytes)

    def cache_blocks(self) -> int:
        return sum(len(load.memory.cache.pins) + len(load.memory.cache.free) for load in self.loads.values())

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
            "hashes": [(hashes.keys, hashes.sizes) for hashes in estimate.hashes],
            "cached_bytes": [
                None if tokens is None else round(tokens * estimate.bytes_per_token) for tokens in matches
            ],
        }
        return ReplicatedState(data, endpoints)

    def import_state(self, request: Request, state: ReplicatedState, age_s: float) -> None:
        estimate = self.estimate(request)
        estimate.sequences = state.data["sequences"]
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
            self.loads[endpoint] = EndpointLoad(endpoint, self._clock())
            self.scraped(endpoint)

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        if load := self.loads.pop(endpoint, None):
            # Its open requests keep the load alive, perhaps for minutes.
            load.memory.cache.forget()

    def scraped(self, endpoint: Endpoint) -> None:
        if load := self.loads.get(endpoint):
            metrics, bytes_per_token = endpoint.metrics, self.lengths.bytes_per_token
            load.fresh_until = metrics.at + max(self._context.staleness, 3 * metrics.interval)
            load.reconcile(metrics, bytes_per_token)
            load.refresh(self._clock(), bytes_per_token)
            if metrics.running_lora or metrics.waiting_lora:
                for name in metrics.running_lora | metrics.waiting_lora:
                    self.adapters.add(name, MAX_MODELS)

    # Events of requests

    def booked(self, lease: Lease) -> None:
        request, now, bytes_per_token = lease.request, self._clock(), self.lengths.bytes_per_token
        if (load := self.loads.get(lease.endpoint)) is None or lease.stage not in ("", "prefill"):
            return
        estimate, s_per_work = self.estimate(request), load.prefill_s_per_work(self.speeds)
        tokens, cached = estimate.prompt_tokens, estimate.cached_tokens(load)
        work, work_done = (
            prefill_work(tokens, cached, estimate.sequences),
            load.prefills.work_done(now, s_per_work),
        )
        booked = LeaseLoad(estimate.sequences, tokens, cached, work, work_done, load.step_work)
        booked.shows_speed = (
            bool(request.api and estimate.prompt_bytes)
            and estimate.destination is None
            and not load.unexplained_waiting
        )
        self._leases[lease] = load, booked

        newly_pinned_bytes = load.book(booked, estimate.hashes, now)
        load.prefills.add(booked, now, s_per_work)
        load.models.add(request.target_model)
        if request.late:
            # Another replica sent it a while ago, so its prefill is probably over and scrapes have seen it.
            load.prefills.withdraw(booked, now, s_per_work)
            load.claim_external(booked.sequences, newly_pinned_bytes / bytes_per_token)
        load.memory.evict(bytes_per_token)
        load.refresh(now, bytes_per_token)

        if not lease.stage:
            estimate.destination = load, booked
        elif estimate.destination:
            # This prefill stage spares the destination its prefill.
            decoder, on_decoder = estimate.destination
            decoder.prefills.withdraw(on_decoder, now, decoder.prefill_s_per_work(self.speeds))
            on_decoder.shows_speed = False

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        if estimate := lease.request.state.get(self):
            estimate.drop_text()

    def first_token(self, lease: Lease) -> None:
        if found := self._leases.get(lease):
            (load, booked), now = found, self._clock()
            s_per_work = load.prefill_s_per_work(self.speeds)
            load.prefills.finish(booked, now, s_per_work, just_now=True)
            booked.work_done_at_first_token = load.prefills.work_done(now, s_per_work)
            booked.step_work_at_first_token = load.step_work

    def released(self, lease: Lease) -> None:
        if not (found := self._leases.pop(lease, None)):
            return
        (load, booked), now, request = found, self._clock(), lease.request
        estimate, s_per_work = self.estimate(request), load.prefill_s_per_work(self.speeds)
        completed = lease.outcome is Outcome.COMPLETED
        cut_short = lease.outcome is Outcome.ABORTED and lease.first_token_at is not None
        prefilled = completed or cut_short or lease.outcome is Outcome.UNSEEN
        if prefilled:
            load.prefills.finish(booked, now, s_per_work, just_now=False)
        else:
            load.prefills.withdraw(booked, now, s_per_work)

        output_tokens = output_tokens_of(lease)
        if completed and not lease.stage:
            self.lengths.learn(lease, estimate, output_tokens)
            if booked.shows_speed and not request.late:
                learn_speeds(self.speeds, self.lengths, lease, load, booked, output_tokens, now)

        generated: float = 0
        if prefilled and not lease.stage:
            generated = estimate.output_tokens if output_tokens is None else output_tokens
        cache, bytes_per_token = load.memory.cache, self.lengths.bytes_per_token
        load.memory.evict(bytes_per_token)
        load.release(booked, now, generated)
        if generated > 1:
            cache.add_answer(next(self._answer_serials), int(generated * bytes_per_token))
        for hashes in estimate.hashes:
            cache.unpin(hashes, prefilled and request.fills_cache)
        load.models.remove(request.target_model, lease.endpoint.metrics.max_lora, loaded=prefilled)
        load.refresh(now, bytes_per_token)
