"""Sets the hits that engines report against those that we expected, to learn of tiers, answers and resets."""

from collections.abc import Sequence

from epp.plugins.cost.cache_model import MAX_FREE_ENTRIES
from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.estimate import RequestEstimate
from epp.plugins.cost.prefill_queue import LeaseLoad
from epp.plugins.cost.tiers import TierSize, load_s_per_token
from epp.plugins.cost.turns import Turns

MIN_CHECKED_TOKENS = 128
"""A shorter hit may be less than one of the engine's blocks."""
_MAX_TIER_ENTRIES = 500_000
"""What slower tiers may add to the whole pool's cache models."""


class CacheChecks:
    def __init__(self, turns: Turns) -> None:
        self.tier_size = TierSize()
        self.has_tiers = False
        """Some endpoint has had a slower tier."""
        self._turns = turns

    def size_tier(self, load: EndpointLoad, endpoints: int) -> None:
        """Sizes the cache model of one of the pool's `endpoints`."""
        memory = load.memory
        memory.tier_tokens = self.tier_size.tokens(load.endpoint.metrics, memory.cache_limit_tokens)
        if (more := max(memory.tier_tokens, memory.event_tier_tokens) / memory.cache_limit_tokens - 1) > 0:
            self.has_tiers = True
            entries = min(more * MAX_FREE_ENTRIES, _MAX_TIER_ENTRIES / endpoints)
            memory.max_entries = MAX_FREE_ENTRIES + int(entries)

    def note_hit(self, estimate: RequestEstimate, load: EndpointLoad, booked: LeaseLoad) -> None:
        """Notes where the hit lies, before pinning moves all of it to the device."""
        cache = load.memory.cache
        if cache.on_device is not None:
            booked.offloaded_tokens = booked.matched_tokens * estimate.offloaded_share(load)
            s_per_token = load_s_per_token(load.endpoint.metrics, load.prefill_s_per_work)
            booked.load_work = (
                booked.offloaded_tokens * load.hit_trust * s_per_token / load.prefill_s_per_work
            )
            booked.prefill_work += booked.load_work
        if (answer := estimate.answer) and cache.holds_answer(answer.serial):
            booked.answer_tokens = answer.size / estimate.bytes_per_token
            if self._turns.share > 0.5:
                # Its blocks are part of the prompt now, and must not take room twice.
                cache.remove_answer(answer.serial)

    def check(
        self,
        load: EndpointLoad,
        requests: Sequence[LeaseLoad],
        tokens: float,
        matched: float,
        actual: float,
        *,
        sizes_tier: bool,
    ) -> None:
        """Learns of tiers, answers and resets from these requests. The three sums are in the engine's tokens."""
        estimated = offloaded = answers = turn_tokens = 0.0
        turn, cache = None, load.memory.cache
        for booked in requests:
            estimated += booked.prompt_tokens
            offloaded += booked.offloaded_tokens
            answers += booked.answer_tokens
            if booked.earlier_turn is not None and booked.matched_tokens > turn_tokens:
                turn, turn_tokens = booked.earlier_turn, booked.matched_tokens
        if not estimated:
            return
        scale, turns = tokens / estimated, self._turns
        if sizes_tier and load.endpoint.metrics.offload_tokens is None:
            self.tier_size.check(tokens, matched, offloaded * scale, actual, full=cache.full)
        if answers := answers * scale:
            turns.check(answers, actual - matched + answers * turns.share)
        if (
            turn is not None
            and turn_tokens >= MIN_CHECKED_TOKENS
            and load.resets.check(cache, turn, turn_tokens * scale, actual, trusted=load.hit_trust == 1)
        ):
            # The misses are explained, and are no reason to doubt what it caches from now on.
            load.hits.excuse()
