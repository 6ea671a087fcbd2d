"""Corrects one endpoint's cache model from its engine's KV events, with no tokenizer.

The engine names its blocks by hashes of tokens, and we name ours by hashes of bytes. The blocks that one
request stored form a run. Once the request has ended, each of its keys is anchored to the block at the same
share of the prompt, and from then on goes where that block goes. Only runs and anchors are remembered.

The cache model's own eviction goes on. It bounds memory, and it decides for keys that have no anchor.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from epp.plugin import KvEvent, Lease
from epp.plugins.cost.cache_model import PromptHashes
from epp.plugins.cost.estimate import plausible, reported_hit
from epp.plugins.cost.kv_memory import KvMemory
from epp.plugins.cost.prefill_queue import LeaseLoad

Block = int | bytes

_SETTLE_S = 0.25
"""A request's last store may come this long after its response."""
_GIVE_UP_S = 2.0
_RUN_IDLE_S = 120.0
"""A run that has not grown for this long, and that no request has claimed, is another client's."""
_MAX_RUNS, _MAX_RUN_BLOCKS, _MAX_ENDED = 1024, 1 << 16, 256
_TIER_BITS = {"cpu": 1, "storage": 2}
_PRESUMED = 4
"""Marks a block that was offloaded before we knew of it."""
_TIER_SLACK = 1.25
"""The cache model keeps a little more than the tier does, so that the engine's removals come first."""


@dataclass(slots=True)
class Served:
    """A request that the engine has computed."""

    hashes: PromptHashes
    session: int
    started: float
    ended: float
    prompt_tokens: float
    output_tokens: float
    cached_tokens: float
    exact: bool
    """The engine reported `prompt_tokens` and `cached_tokens`. Otherwise they are our estimates."""

    @classmethod
    def of(cls, lease: Lease, hashes: PromptHashes, booked: LeaseLoad, generated: float, now: float) -> Self:
        counted, cached = plausible(lease.usage.prompt_tokens), reported_hit(lease, booked)
        tokens, exact = counted or booked.prompt_tokens, bool(counted) and cached is not None
        hit = booked.matched_tokens * tokens / booked.prompt_tokens if cached is None else cached
        output_tokens = max(1, generated / booked.sequences)
        return cls(hashes, lease.request.kv_session, lease.started, now, tokens, output_tokens, hit, exact)


@dataclass(slots=True)
class _Run:
    blocks: list[Block]
    """In the prompt's order. Unless it begins the prompt, the first is the cached block that it continues."""
    continues: bool
    grew_at: float = 0.0


class Anchors:
    def __init__(self, memory: KvMemory, block_tokens: int | None) -> None:
        self.anchored_share = 1.0
        """Of the recent requests that stored blocks, those whose run was found."""
        self._memory = memory
        self._block_tokens = block_tokens or 16
        self._names_sessions = False
        self._tier_blocks: Counter[str] = Counter()
        """How many blocks each slower tier is known to hold."""
        self._full_tiers: set[str] = set()
        self._forget_blocks()

    def _forget_blocks(self) -> None:
        self._anchor_of: dict[int, Block] = {}
        self._prompt_of: dict[int, list[int]] = {}
        """For each anchored key, all the keys of the latest prompt that had it."""
        self._keys_of: dict[Block, tuple[int, ...]] = {}
        """Tuples, since the garbage collector soon leaves those alone."""
        self._on_device: dict[Block, int] = {}
        """The copies of each block of a run, and of each anchor."""
        self._offloaded: dict[Block, int] = {}
        """The slower tiers that hold each of them, as bits."""
        self._runs: dict[tuple[int, Block], _Run] = {}
        """By session and last block. The one that grew last is last."""
        self._run_blocks = 0
        self._ended: list[Served] = []
        self._next_settle_at = -math.inf

    def served(self, request: Served) -> None:
        self._ended.append(request)
        if len(self._ended) > _MAX_ENDED:
            del self._ended[0]

    def apply(self, events: Sequence[KvEvent], now: float) -> None:
        moved: list[Block] = []
        for event in events:
            if event.kind == "stored":
                if event.tier == "gpu":
                    self._extend_run(event, now)
                else:
                    self._offload(event)
            elif event.kind == "removed":
                if event.tier == "gpu":
                    self._evict(event.hashes, moved)
                else:
                    moved += self._evict_offloaded(event)
            elif event.kind == "lost":
                self._forget_blocks()
            elif event.tier:
                self._clear_device()
            else:
                self.restarted()
                self._memory.cache.forget()
        if moved:
            self._correct(moved)
        self.settle(now)

    def settle(self, now: float) -> None:
        """Anchors the requests that ended a moment ago."""
        if now >= self._next_settle_at:
            self._next_settle_at = now + _SETTLE_S
            self._ended = [request for request in self._ended if not self._tie(request, now)]
            self._trim(now)

    def restarted(self) -> None:
        self._forget_blocks()
        self._tier_blocks.clear()
        self._full_tiers.clear()
        self._memory.event_tier_tokens = 0.0

    # What the engine holds

    def _extend_run(self, event: KvEvent, now: float) -> None:
        blocks, parent, copies, runs = event.hashes, event.parent, self._on_device, self._runs
        self._block_tokens = event.block_tokens or self._block_tokens
        if parent is None:
            run = _Run([], continues=False)
        elif (name := (event.session, parent)) in runs:
            run = runs.pop(name)
        else:
            run = _Run([parent], continues=True)
            copies[parent] = copies.get(parent) or 1
            self._run_blocks += 1
        if (name := (event.session, blocks[-1])) in runs:
            self._close(name)
        for block in blocks:
            copies[block] = copies.get(block, 0) + 1
        run.blocks += blocks
        run.grew_at, runs[name] = now, run
        self._run_blocks += len(blocks)
        while self._run_blocks > _MAX_RUN_BLOCKS or len(runs) > _MAX_RUNS:
            self._close(next(iter(runs)))

    def _close(self, name: tuple[int, Block]) -> None:
        blocks = self._runs.pop(name).blocks
        self._run_blocks -= len(blocks)
        self._unfollow(set(blocks).difference(self._keys_of))

    def _unfollow(self, blocks: Iterable[Block]) -> None:
        on_device, offloaded = self._on_device, self._offloaded
        for block in blocks:
            on_device.pop(block, None)
            if offloaded:
                offloaded.pop(block, None)

    def _evict(self, blocks: Sequence[Block], moved: list[Block]) -> None:
        copies = self._on_device
        for block in blocks:
            if copies.get(block):
                copies[block] -= 1
                moved.append(block)

    def _clear_device(self) -> None:
        cache = self._memory.cache
        if self._has_tier:
            cache.offload(())
        cache.forget_device()
        while self._runs:
            self._close(next(iter(self._runs)))
        left, self._on_device = self._on_device, {}
        self._correct(left)

    def _offload(self, event: KvEvent) -> None:
        bit, on_device, offloaded, memory = (
            _TIER_BITS[event.tier],
            self._on_device,
            self._offloaded,
            self._memory,
        )
        ours = [block for block in event.hashes if block in on_device or block in offloaded]
        for block in ours:
            offloaded[block] = offloaded.get(block, 0) | bit
        # A tier that names blocks in its own way, as LMCache does, cannot be followed.
        if ours or event.tier in self._tier_blocks:
            self._tier_blocks[event.tier] += len(event.hashes)
            tokens = _TIER_SLACK * self._block_tokens * max(self._tier_blocks.values())
            memory.event_tier_tokens = max(tokens, memory.cache_limit_tokens + 1)

    def _evict_offloaded(self, event: KvEvent) -> list[Block]:
        """Returns those of the blocks that are followed."""
        bit, offloaded, left = _TIER_BITS[event.tier], self._offloaded, []
        for block in filter(offloaded.get, event.hashes):
            if offloaded[block] & bit:
                self._full_tiers.add(event.tier)
            offloaded[block] &= ~(bit | _PRESUMED)
            left.append(block)
        # Until a block goes whose store we saw, removals are of blocks that were never counted.
        if event.tier in self._full_tiers:
            self._tier_blocks[event.tier] -= min(len(event.hashes), self._tier_blocks[event.tier])
        return left

    # What follows for our keys

    @property
    def _has_tier(self) -> bool:
        return bool(self._tier_blocks) or self._memory.tier_tokens > self._memory.cache_limit_tokens

    def _correct(self, blocks: Iterable[Block]) -> None:
        """Moves the keys that are anchored to these blocks, which may have left the device."""
        slower: list[int] = []
        gone: list[int] = []
        for block in blocks:
            if block in self._keys_of and not self._on_device.get(block):
                if self._offloaded.get(block):
                    slower += self._keys_of[block]
                else:
                    gone += self._unanchor(block)
        if slower or gone:
            # A request that has just ended may have stored them again. Its own run decides.
            fresh = {key for request in self._ended for key in request.hashes.keys}
            self._move(set(slower) - fresh, set(gone) - fresh)

    def _move(self, slower: set[int], gone: set[int]) -> None:
        cache = self._memory.cache
        if self._has_tier and not self._tier_blocks:
            # The engine has a tier that publishes nothing. It may well hold them, so the estimate decides.
            slower |= gone
        elif gone:
            cache.remove(gone)
        if slower:
            cache.offload(slower)

    def _unanchor(self, block: Block) -> set[int]:
        """Returns its keys and those after them. vLLM's host tier evicts a prompt from its head, and the rest is no use."""
        keys: set[int] = set()
        for key in self._keys_of.pop(block):
            del self._anchor_of[key]
            prompt = self._prompt_of.pop(key)
            if key not in keys:
                keys.update(prompt[prompt.index(key) :])
        self._unfollow([block])
        return keys

    def _trim(self, now: float) -> None:
        runs = self._runs
        while runs and runs[oldest := next(iter(runs))].grew_at < now - _RUN_IDLE_S:
            self._close(oldest)
        while len(self._anchor_of) > self._memory.max_entries:
            self._unanchor(next(iter(self._keys_of)))

    # Tying a request to its run

    def _tie(self, request: Served, now: float) -> bool:
        """Anchors the request's keys. Returns False to be asked again later."""
        if now < request.ended + _SETTLE_S:
            return False
        size = self._block_tokens
        stored = (request.prompt_tokens + request.output_tokens - 1) // size > request.cached_tokens // size
        name = self._find_run(request, stored)
        if name is None and stored and now < request.ended + _GIVE_UP_S:
            return False
        if name or (stored and request.exact):
            self.anchored_share += ((name is not None) - self.anchored_share) / 20
        if name:
            self._anchor(request, self._runs[name])
            self._close(name)
        return True

    def _find_run(self, request: Served, stored: bool) -> tuple[int, Block] | None:
        """The run that names the request's session. If the engine names none, the oldest of the right length."""
        size, found, least = self._block_tokens, None, (True, math.inf)
        prompt = request.prompt_tokens // size
        whole = (request.prompt_tokens + request.output_tokens - 1) // size
        by_length = stored and not (self._names_sessions and request.session)
        for name, run in reversed(self._runs.items()):
            # Another replica's request is heard of a moment after it began.
            if run.grew_at < request.started - _SETTLE_S:
                break
            if name[0] != request.session if name[0] else not by_length:
                continue
            end = len(run.blocks) + (request.cached_tokens // size - 1 if run.continues else 0)
            # Some engines store no answers.
            error = min(abs(end - whole), abs(end - prompt))
            fits = name[0] or error <= (1 if request.exact else 2 + whole / 4)
            if fits and (not name[0], error) <= least:
                found, least = name, (not name[0], error)
        self._names_sessions |= bool(found and found[0])
        return found

    def _anchor(self, request: Served, run: _Run) -> None:
        size, blocks, hashes = self._block_tokens, run.blocks, request.hashes
        on_device, offloaded, anchor_of = self._on_device, self._offloaded, self._anchor_of
        first = 0  # The place in the prompt of `blocks[0]`.
        if run.continues:
            first = int(request.prompt_tokens + request.output_tokens - 1) // size - len(blocks)
            first = max(0, min(first, int(request.cached_tokens) // size - 1) if request.exact else first)
        blocks_per_byte = request.prompt_tokens / size / (sum(hashes.sizes) or 1)
        end_bytes, slower, gone = 0, set[int](), set[int]()
        for key, key_bytes in zip(hashes.keys, hashes.sizes, strict=True):
            end_bytes += key_bytes
            place = int(end_bytes * blocks_per_byte) - 1
            block = anchor_of.get(key)
            if block is None:
                block = blocks[max(0, min(place - first, len(blocks) - 1))]
                if block not in on_device:
                    continue  # Another run had it too, and has ended.
                if self._tier_blocks and place * size < request.cached_tokens and block not in offloaded:
                    offloaded[block] = _PRESUMED
                if not (on_device[block] or offloaded.get(block)):
                    gone.update(hashes.keys[hashes.keys.index(key) :])
                    break
                anchor_of[key] = block
                self._keys_of[block] = (*self._keys_of.get(block, ()), key)
            self._prompt_of[key] = hashes.keys
            if not on_device.get(block):
                slower.add(key)
        self._move(slower, gone)
