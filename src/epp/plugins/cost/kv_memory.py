"""One endpoint's KV cache: its size, and how much of it running requests take."""

import math
from collections import OrderedDict
from collections.abc import Hashable

from epp.plugin import Metrics
from epp.plugins.cost.cache_model import MAX_FREE_ENTRIES, CacheModel

ASSUMED_CAPACITY_TOKENS = 250_000
"""The size of a KV cache that we can neither read nor infer."""
_MIN_CAPACITY_TOKENS = 16_384
_HEADROOM_TOKENS = 32
"""What each running request is about to add."""
_ANSWER_SO_FAR_TOKENS = 128
"""What a running request is taken to have generated, when the cache's size is inferred."""
_SAMPLE_DECAY = 0.99
_REFUSAL_S = 2.0
"""An engine that has not refused a prompt within this time has taken it."""


class KvMemory:
    __slots__ = (
        "_offered",
        "_offered_bytes",
        "_sampled_tokens",
        "_sampled_usage",
        "cache",
        "cache_limit_tokens",
        "capacity_tokens",
        "event_tier_tokens",
        "free_tokens",
        "max_entries",
        "tier_tokens",
        "unbooked_tokens",
        "used_tokens",
    )

    def __init__(self) -> None:
        self.cache = CacheModel()
        self.capacity_tokens = 0.0
        """Zero if it is unknown."""
        self.cache_limit_tokens: float = ASSUMED_CAPACITY_TOKENS
        """The size at which the device begins to evict."""
        self.tier_tokens = 0.0
        """The size of its largest slower tier, as reported or learned. Zero if it has none."""
        self.event_tier_tokens = 0.0
        """That tier's size according to its KV events. The larger of the two sizes is used."""
        self.max_entries = MAX_FREE_ENTRIES
        self.unbooked_tokens = 0.0
        """What is in use beyond our prompts: answers so far, and other clients' requests."""
        self.used_tokens = 0.0
        self.free_tokens = math.inf
        """The longest prompt that the engine could admit now."""
        self._sampled_tokens = self._sampled_usage = 0.0
        self._offered: OrderedDict[Hashable, tuple[float, int]] = OrderedDict()
        """The prompts that the engine may yet refuse, with when each was sent and the bytes that it pinned."""
        self._offered_bytes = 0

    def refresh(self, running: int, bytes_per_token: float) -> None:
        """Works out `used_tokens` and `free_tokens`."""
        used = self.used_tokens = self.cache.pinned_bytes / bytes_per_token + self.unbooked_tokens
        capacity = self.capacity_tokens
        self.free_tokens = capacity - used - _HEADROOM_TOKENS * running if used and capacity else math.inf

    def offer(self, lease: Hashable, new_bytes: int, now: float) -> None:
        """Notes a prompt that was just pinned. It evicts nothing until the engine is known to have taken it."""
        self._offered[lease] = now, new_bytes
        self._offered_bytes += new_bytes

    def settle(self, lease: Hashable) -> None:
        """The engine took the prompt, or else it has been unpinned."""
        if offer := self._offered.pop(lease, None):
            self._offered_bytes -= offer[1]

    def evict_for_old_offers(self, now: float, bytes_per_token: float) -> None:
        """Makes room for the prompts that were not refused in time. They may give no sign until they end."""
        offered = self._offered
        while offered and offered[oldest := next(iter(offered))][0] < now - _REFUSAL_S:
            self.settle(oldest)
            self.evict(bytes_per_token)

    def evict(self, bytes_per_token: float) -> None:
        """Drops the cached prompts that no longer fit."""
        room_bytes = (self.cache_limit_tokens - self.unbooked_tokens) * bytes_per_token
        room_bytes += self._offered_bytes
        tier_tokens = (
            self.tier_tokens if self.tier_tokens > self.event_tier_tokens else self.event_tier_tokens
        )
        more_bytes = (tier_tokens - self.cache_limit_tokens) * bytes_per_token
        self.cache.shrink(room_bytes, room_bytes + more_bytes, self.max_entries)

    def sample_capacity(self, pinned_tokens: float, sequences: int, usage: float) -> None:
        """Takes a scrape in which only our requests use memory. Their tokens over the gauge give its size."""
        answers = _ANSWER_SO_FAR_TOKENS * sequences
        self._sampled_tokens = _SAMPLE_DECAY * self._sampled_tokens + pinned_tokens + answers
        self._sampled_usage = _SAMPLE_DECAY * self._sampled_usage + usage

    def update_capacity(self, metrics: Metrics) -> None:
        """Takes the size that the engine reports, or else the one that the samples give."""
        tokens, usage = self._sampled_tokens, self._sampled_usage
        reported = (metrics.block_size or 0) * (metrics.num_blocks or 0)
        # Models with recurrent layers hold far more tokens than their block count says.
        if reported and tokens <= 3 * reported * usage:
            self.capacity_tokens = self.cache_limit_tokens = reported
        else:
            self.capacity_tokens = max(_MIN_CAPACITY_TOKENS, tokens / usage) if usage else 0.0
            # To remember too much costs a miss now and then. To remember too little costs every hit.
            self.cache_limit_tokens = max(self.capacity_tokens, ASSUMED_CAPACITY_TOKENS)

    def update_unbooked(self, usage: float, pinned_tokens: float, *, may_fall: bool) -> None:
        """Whatever the gauge shows beyond our prompts is unbooked."""
        unbooked = usage * (self.capacity_tokens or ASSUMED_CAPACITY_TOKENS) - pinned_tokens
        self.unbooked_tokens = max(unbooked, 0.0 if may_fall else self.unbooked_tokens)
