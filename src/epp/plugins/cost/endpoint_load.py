"""What one endpoint is doing: our own bookings, corrected by its scrapes."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from epp.plugin import BYTES_PER_TOKEN, Endpoint, Metrics
from epp.plugins.cost.cache_model import PromptHashes
from epp.plugins.cost.kv_memory import KvMemory
from epp.plugins.cost.overdue import AwaitedTokens
from epp.plugins.cost.prefill_queue import LeaseLoad, Mark, PrefillQueue
from epp.plugins.cost.slots import SequenceLimit
from epp.plugins.cost.slowdown import Slowdown
from epp.plugins.cost.speeds import Speeds
from epp.plugins.cost.tiers import ResetWatch
from epp.plugins.cost.trust import HitCounters, HitTrust

_NEARLY_FULL = 0.9
"""A KV gauge this high is believed even though nothing runs, until the engine has served a request of ours."""
_IDLE_USAGE = 0.02
"""An idle engine that has no gauge of running requests may show this much."""
_GAUGE_LAG_S = 0.25
"""How long an engine may go on counting a request that we have seen end."""
MAX_MODELS = 1024


class RecentNames(dict[str, None]):
    """A set that keeps the names most recently added."""

    def add(self, name: str, limit: int) -> None:
        self.pop(name, None)
        self[name] = None
        while len(self) > limit:
            del self[next(iter(self))]


class ModelsInUse:
    """The models and LoRA adapters that our requests have asked one endpoint for."""

    __slots__ = ("recent", "running")

    def __init__(self) -> None:
        self.running: dict[str, int] = {}
        """Our requests in progress, by model."""
        self.recent = RecentNames()
        """Those that are probably still loaded. The engine's gauge omits an adapter that is idle."""

    def add(self, name: str) -> None:
        self.running[name] = self.running.get(name, 0) + 1

    def remove(self, name: str, adapter_slots: int | None, *, loaded: bool) -> None:
        if (others := self.running.pop(name) - 1) > 0:
            self.running[name] = others
        if loaded and adapter_slots:
            # One more than its slots, since the base model takes none.
            self.recent.add(name, min(adapter_slots, MAX_MODELS) + 1)


@dataclass(slots=True, eq=False)
class EndpointLoad:
    """After changing it, call `refresh`."""

    endpoint: Endpoint
    _speeds: Speeds
    joined_at: float
    prefills: PrefillQueue = field(init=False)
    awaited: AwaitedTokens = field(default_factory=AwaitedTokens)
    memory: KvMemory = field(default_factory=KvMemory)
    models: ModelsInUse = field(default_factory=ModelsInUse)

    # Learned.
    prefill_slowdown: Slowdown = field(default_factory=Slowdown)
    decode_slowdown: Slowdown = field(default_factory=Slowdown)
    timed_at: float = -math.inf
    limit: SequenceLimit = field(default_factory=SequenceLimit)
    hits: HitTrust = field(default_factory=HitTrust)
    hit_counters: HitCounters = field(default_factory=HitCounters)
    reports_hits: bool = False
    """The `usage` of its last answer had cached tokens, which say more than its counters."""
    resets: ResetWatch = field(default_factory=ResetWatch)

    # From our bookings.
    sequences: int = 0
    context_tokens: float = 0.0
    """The prompts of those sequences. Shared tokens count each time."""
    last_booked_at: float = -math.inf
    progress: int = 0
    """Counts the first tokens and the completions that we have seen."""
    _changes: deque[tuple[float, int, int]] = field(default_factory=lambda: deque(maxlen=64))
    """When the bookings changed, with the sequences and the pinned bytes until then."""

    # From the last scrape.
    fresh_until: float = -math.inf
    cache_resets: int = 0
    external_requests: int = 0
    """Other clients' requests."""
    unexplained_waiting: int = 0
    """Waiting requests that our own prefills do not account for."""
    slots: float = math.inf
    """The most sequences that it runs at once: its own limit, or else that of the pool's other engines."""
    _idle_usage: float = 0.0

    # Set by `apply_beliefs`.
    hit_trust: float = 1.0
    prefill_s_per_work: float = 0.0

    # Set by `refresh`.
    running: float = 0
    free_slots: float = math.inf
    """Negative while requests wait for one."""
    batch_tokens: float = 0.0
    """The contexts of the running sequences."""
    step_s: float = 0.0
    loaded_s_per_work: float = 0.0
    """Its prefill speed at its present load."""
    decode_stretch: float = 1.0
    """How many times as long decoding takes because prefills interrupt it."""
    _refreshed_at: float = 0.0
    _sequence_s: float = 0.0
    _context_token_s: float = 0.0

    def __post_init__(self) -> None:
        self.prefills = PrefillQueue(self.joined_at)
        self.cache_resets = self.endpoint.metrics.cache_resets
        self.apply_beliefs()
        self.refresh(self.joined_at, BYTES_PER_TOKEN)

    def apply_beliefs(self) -> None:
        """Works out what follows from the speeds, the slowdowns and the checks, after any of them changed."""
        self.hit_trust = self.hits.value(1 - self._speeds.missed_share)
        self.prefill_s_per_work = self._speeds.prefill_s_per_work * self.prefill_slowdown.value

    def refresh(self, now: float, bytes_per_token: float) -> None:
        """Works out what every pick needs, once for each change and not once for each pick."""
        elapsed_s, self._refreshed_at, speeds = now - self._refreshed_at, now, self._speeds
        self._sequence_s += self.running * elapsed_s
        self._context_token_s += self.batch_tokens * elapsed_s
        held = self.sequences + self.external_requests
        self.free_slots = self.slots - held
        running = self.running = held if held <= self.slots else self.slots
        context_tokens = self.context_tokens if running == held else self.context_tokens * running / held
        self.batch_tokens = context_tokens + self.memory.unbooked_tokens
        self.memory.refresh(held, bytes_per_token)
        self.step_s = self.decode_slowdown.value * (
            speeds.step_s + speeds.step_s_per_sequence * running + speeds.step_s_per_token * self.batch_tokens
        )
        crowded_s = speeds.prefill_s_per_work_per_sequence * running * self.prefill_slowdown.value
        self.loaded_s_per_work = self.prefill_s_per_work + crowded_s
        # Idle endpoints must tie, whatever they did a moment ago.
        busy = speeds.stall_share * self.prefills.busy_share(now) if running else 0.0
        self.decode_stretch = 1 / (1 - busy) if busy < 0.9 else 10.0

    def mark(self, now: float) -> Mark:
        elapsed_s = now - self._refreshed_at
        return (
            now,
            self._sequence_s + self.running * elapsed_s,
            self._context_token_s + self.batch_tokens * elapsed_s,
            self.prefills.work_done(now, self.prefill_s_per_work),
        )

    def since(self, then: Mark, now: float) -> tuple[float, float, float]:
        """The mean sequences and context tokens in its batch since then, and the prefill work that it did."""
        began, sequence_s, context_token_s, work = then
        _, sequence_s_now, context_token_s_now, work_now = self.mark(now)
        seconds = now - began or math.inf
        return (
            (sequence_s_now - sequence_s) / seconds,
            (context_token_s_now - context_token_s) / seconds,
            max(0.0, work_now - work),
        )

    def fade(self, kept: float) -> None:
        """Fades the evidence that it differs from the pool."""
        for belief in self.prefill_slowdown, self.decode_slowdown, self.hits:
            belief.fade(kept)

    def book(self, lease: LeaseLoad, prompts: Iterable[PromptHashes], now: float) -> int:
        """Counts a lease's sequences and pins its prompts. Returns the bytes that were not pinned already."""
        cache = self.memory.cache
        pinned_before = cache.pinned_bytes
        self._changes.append((now, self.sequences, pinned_before))
        self.sequences += lease.sequences
        self.context_tokens += lease.context_tokens
        self.last_booked_at = now
        for hashes in prompts:
            cache.pin(hashes)
        return cache.pinned_bytes - pinned_before

    def prefilled(self, lease: LeaseLoad, now: float, *, just_now: bool) -> None:
        """The lease's prefill is over. Unless `just_now`, it may have ended earlier."""
        self.progress += 1
        self.prefills.finish(lease, now, self.prefill_s_per_work, just_now=just_now)
        self.awaited.progressed(lease, now, max(0.0, self.prefills.finish_at - now) + self.step_s)

    def withdraw(self, lease: LeaseLoad, now: float) -> None:
        """The lease's prefill will not be done here."""
        self.prefills.withdraw(lease, now, self.prefill_s_per_work)
        self.awaited.remove(lease)

    def claim_external(self, sequences: int, tokens: float) -> None:
        """Load that scrapes have been counting as another client's has turned out to be booked."""
        self.external_requests = max(0, self.external_requests - sequences)
        self.memory.unbooked_tokens = max(0.0, self.memory.unbooked_tokens - tokens)

    def release(self, lease: LeaseLoad, now: float, output_tokens: float) -> None:
        """Takes a lease's sequences and its answer off the load. Its prompts are unpinned afterwards."""
        memory = self.memory
        self._changes.append((now, self.sequences, memory.cache.pinned_bytes))
        self.sequences -= lease.sequences
        self.context_tokens = self.context_tokens - lease.context_tokens if self.sequences else 0.0
        left, unbooked = self.sequences + self.external_requests, memory.unbooked_tokens
        memory.unbooked_tokens = unbooked - output_tokens if left and unbooked > output_tokens else 0.0
        if self.unexplained_waiting > left:
            self.unexplained_waiting = left
        self.prefills.clear_rounding_error()

    def reconcile(self, metrics: Metrics, bytes_per_token: float) -> None:
        """Takes a scrape. It cannot say which requests it counts, so only what exceeds ours is external."""
        booked, pinned_bytes = self._peak_since(metrics.at - _GAUGE_LAG_S)
        waiting = metrics.waiting or 0
        counted = waiting + (metrics.running or 0)
        external = self.external_requests = counted - booked if counted > booked else 0
        prefilling = metrics.at < self.prefills.finish_at + _GAUGE_LAG_S
        # If ours wait though their prefills should be over, the engine is out of slots or of memory.
        unexplained = external if prefilling else external + self.sequences
        self.unexplained_waiting = waiting and min(waiting, unexplained)

        # Some engines keep blocks for themselves, or count cached ones. What an idle one shows is no load.
        usage = metrics.kv_usage or 0.0
        if usage < self._idle_usage or (
            metrics.running == 0 and not waiting and (usage < _NEARLY_FULL or self.progress)
        ):
            self._idle_usage = usage
        memory, usage, pinned_tokens = self.memory, usage - self._idle_usage, pinned_bytes / bytes_per_token
        # Prompts that have yet to be prefilled are in our bookings and not in the gauge.
        all_admitted = not (prefilling or waiting)
        if self.sequences and usage and all_admitted and not external:
            memory.sample_capacity(pinned_tokens, self.sequences, usage)
        memory.update_capacity(metrics)
        if not (self.sequences or external) and (booked or usage < _IDLE_USAGE):
            memory.unbooked_tokens = 0.0
        else:
            memory.update_unbooked(usage, pinned_tokens, may_fall=all_admitted or not self.sequences)

    def forget_scrape(self, now: float, bytes_per_token: float) -> None:
        """Forgets what only a scrape can tell, once the last one is stale."""
        if self.external_requests or self.unexplained_waiting or self.memory.unbooked_tokens:
            self.external_requests = self.unexplained_waiting = 0
            self.memory.unbooked_tokens = 0.0
            self.refresh(now, bytes_per_token)

    def _peak_since(self, since: float) -> tuple[int, int]:
        """The most sequences and the most pinned bytes that we have had booked since then."""
        sequences, pinned_bytes = self.sequences, self.memory.cache.pinned_bytes
        for at, sequences_then, pinned_then in reversed(self._changes):
            if at < since:
                break
            if sequences_then > sequences:
                sequences = sequences_then
            if pinned_then > pinned_bytes:
                pinned_bytes = pinned_then
        return sequences, pinned_bytes
