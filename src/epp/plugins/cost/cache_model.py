"""What an engine's prefix cache probably holds, judged from the prompts that we sent it. Sizes are bytes.

Blocks grow with depth: the k-th ends at 32 k^2 bytes, so a 4 KB prompt has 11 and a 400 KB prompt 113.
What follows a prompt's last whole block is kept as pieces of falling powers of two. A later turn finds
the end of the turn before it by halving, to within 32 bytes however deep it lies.
"""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from itertools import compress, pairwise
from math import isqrt, sqrt
from typing import Self

from xxhash import xxh3_64_intdigest

from epp.plugin import Endpoint
from epp.plugins.cost.holders import Holders

_GRAIN_BYTES = 32
_MIN_BYTES = 64
"""Engines cache nothing under a block of 16 tokens."""
_MAX_BYTES = 1 << 24
_ENDS = [0, _MIN_BYTES, *(_GRAIN_BYTES * k * k for k in range(2, isqrt(_MAX_BYTES // _GRAIN_BYTES) + 2))]
_BLOCKS = [slice(start, end) for start, end in pairwise(_ENDS)]
_SIZES = [end - start for start, end in pairwise(_ENDS)]
MAX_FREE_ENTRIES = 8192
"""Entries for each endpoint, about 1.4 MB. Only a large cache of tiny prompts needs more."""


def block_bytes(depth_bytes: float) -> float:
    """About the size of a block at this depth, and so how far short of the truth a match may fall."""
    return 2 * sqrt(_GRAIN_BYTES * depth_bytes)


class PromptHashes:
    """One prompt's block hashes, as `keys`. Each stands for its own `sizes` bytes and all before them."""

    __slots__ = ("_text", "blocks", "keys", "matched_key", "sizes")

    def __init__(self, prompt: bytes, seed: int) -> None:
        text = self._text = memoryview(prompt)[:_MAX_BYTES]
        self.matched_key: int | None = None
        """Names the longest prefix that the last `match` found."""
        count = self.blocks = bisect_right(_ENDS, len(text)) - 1
        keys = self.keys = [seed := xxh3_64_intdigest(text[block], seed) for block in _BLOCKS[:count]]
        sizes = self.sizes = _SIZES[:count]
        if count:
            # This entry says that a prompt ended after the block, so that only then are pieces looked for.
            keys.append(seed ^ 1)
            sizes.append(0)
            start, end = _ENDS[count], len(text)
            while end - start >= _GRAIN_BYTES:
                sizes.append(size := 1 << (end - start).bit_length() - 1)
                keys.append(seed := xxh3_64_intdigest(text[start : start + size], seed))
                start += size

    @classmethod
    def from_keys(cls, keys: list[int], sizes: list[int]) -> Self:
        """A prompt that another replica hashed. It can be pinned, but without its text it matches nothing."""
        hashes = cls(b"", 0)
        hashes.keys, hashes.sizes = keys, sizes
        return hashes

    @property
    def end_key(self) -> int | None:
        """Names the whole prompt, as `matched_key` does in a later turn. None if it is too short to be cached."""
        # A prompt that ends with a whole block has one more key, which only marks its end.
        keys = self.keys
        return (keys[-1] if self.sizes[-1] or len(keys) == 1 else keys[-2]) if keys else None

    def drop_text(self) -> None:
        """Frees the prompt itself, which only `match` needs."""
        self._text = memoryview(b"")

    def match(self, caches: Sequence["CacheModel"]) -> tuple[list[int], list[int]]:
        """How many leading bytes each cache holds, and how many of those belong to requests in progress."""
        cached, pinned = [0] * len(caches), [0] * len(caches)
        if not self.blocks:
            return cached, pinned
        keys, blocks = self.keys, self.blocks
        first, depth, deepest = keys[0], 1, 0
        for i, cache in enumerate(caches):
            pins, free = cache.pins, cache.free
            if first not in pins and first not in free:
                continue
            # Most caches hold just what the one before did: a system prompt.
            last, after = keys[depth - 1], keys[depth] if depth < blocks else None
            if last in pins and after not in pins and after not in free:
                cached[i] = pinned[i] = _ENDS[depth]
            elif first not in pins and last in free and after not in free:
                cached[i] = _ENDS[depth]
            else:
                held = self._depth(pins, 0, depth)
                depth = self._depth(free, held, depth)
                cached[i], pinned[i] = _ENDS[depth], _ENDS[held]
            if depth > deepest:
                deepest = depth
        self.matched_key = self._refine(caches, cached, deepest) if deepest else None
        return cached, pinned

    def holders(self, index: Holders) -> list[tuple[Endpoint, ...]]:
        """The endpoints that hold some of the prompt: those with the most, then these and the next, and so on."""
        keys, blocks, found, depth = self.keys, self.blocks, [], 0
        while depth < blocks and (held := index.get(keys[depth])):
            found.append(held)
            # Deeper blocks never have more holders, so halving finds the first that has fewer.
            depth = bisect_right(keys, -len(held), depth + 1, blocks, key=lambda key: -len(index.get(key)))
        if not found:
            return found
        text, start, seed = self._text, _ENDS[depth], keys[depth - 1]
        size = 1 << (_SIZES[depth] - 1).bit_length() - 1 if index.get(seed ^ 1) else 0
        while size >= _GRAIN_BYTES:
            key = xxh3_64_intdigest(text[start : start + size], seed)
            if start + size <= len(text) and (held := index.get(key)):
                found.append(held)
                start, seed = start + size, key
            size >>= 1
        return list({len(held): held for held in reversed(found)}.values())

    def offloaded_share(self, cache: "CacheModel") -> float:
        """The part of what the cache holds of this prompt that must be loaded from a slower tier."""
        if cache.on_device is None:
            return 0.0
        near = self._depth(cache.on_device, self._depth(cache.pins, 0, 0), 0)
        depth = self._depth(cache.free, near, 0)
        return 1 - _ENDS[near] / _ENDS[depth] if depth else 0.0

    def _depth(self, held: Container[int], low: int, guess: int) -> int:
        """The first block from `low` on that is not held."""
        keys, high = self.keys, self.blocks
        if low == high or keys[low] not in held:
            return low
        if guess > low and keys[guess - 1] in held and (guess == high or keys[guess] not in held):
            return guess
        return bisect_left(keys, True, low + 1, high, key=lambda key: key not in held)

    def _refine(self, caches: Sequence["CacheModel"], cached: list[int], depth: int) -> int:
        """Follows the longest match past its last whole block, and returns the key that it ends with."""
        text, start, seed = self._text, _ENDS[depth], self.keys[depth - 1]
        key = seed ^ 1
        deepest = compress(enumerate(caches), map(start.__eq__, cached))
        rivals = [(i, c) for i, c in deepest if key in c.free or key in c.pins]
        size = 1 << (_SIZES[depth] - 1).bit_length() - 1
        while rivals and size >= _GRAIN_BYTES:
            if start + size <= len(text):
                key = xxh3_64_intdigest(text[start : start + size], seed)
                if found := [(i, c) for i, c in rivals if key in c.free or key in c.pins]:
                    rivals, start, seed = found, start + size, key
                    for i, _ in found:
                        cached[i] = start
            size >>= 1
        return seed


class CacheModel:
    """Imitates an engine's cache: requests in progress pin their blocks, and the rest go oldest first.

    A prompt is freed from its tail, so whatever is held, all that comes before it is held too.
    An engine that offloads copies each block to a slower and larger tier, such as host memory. The blocks
    on the device are then the most recent of those in that tier.
    """

    __slots__ = (
        "_device_bytes",
        "_holder",
        "_index",
        "_uncomputed",
        "free",
        "free_bytes",
        "full",
        "on_device",
        "pinned_bytes",
        "pins",
    )

    def __init__(self) -> None:
        self.pins: dict[int, int] = {}
        """How many requests in progress use each block."""
        self.free: OrderedDict[int, int] = OrderedDict()
        """The size of each block that none uses, in any tier, in the order of eviction."""
        self.on_device: OrderedDict[int, int] | None = None
        """Those of them that need no loading. None if the device is the only tier."""
        self.pinned_bytes = 0
        self.free_bytes = 0
        self.full = False
        """It has had to evict since it was last emptied."""
        self._device_bytes = 0
        self._uncomputed: set[int] = set()
        """Pinned blocks that no request is yet known to have computed."""
        self._index: Holders | None = None
        self._holder: tuple[Endpoint]

    def join(self, index: Holders, endpoint: Endpoint) -> None:
        """Lists what it holds in the pool's index, from now on."""
        self._index, self._holder = index, (endpoint,)
        index.add([*self.pins, *self.free], self._holder)

    def leave(self) -> None:
        """Takes all that it holds out of the pool's index."""
        self._unlist([*self.pins, *self.free])
        self._index = None

    def pin(self, hashes: PromptHashes) -> None:
        """Holds a prompt's blocks while its request is in progress."""
        pins, free, new = self.pins, self.free, []
        shared = taken = 0
        for key, size in zip(hashes.keys, hashes.sizes, strict=True):
            if key in pins:
                pins[key] += 1
                shared += size
                continue
            pins[key] = 1
            if key in free:
                taken += free.pop(key)
            else:
                new.append(key)
        self.pinned_bytes += sum(hashes.sizes) - shared
        self.free_bytes -= taken
        self._uncomputed.update(new)
        if self.on_device:
            self._take_off_device(hashes.keys)
        if self._index is not None:
            self._index.add(new, self._holder)

    def unpin(self, hashes: PromptHashes, computed: bool) -> None:
        """Releases a prompt's blocks. Unless the engine `computed` it, only those that it held before stay."""
        pins, free, on_device, uncomputed = self.pins, self.free, self.on_device, self._uncomputed
        if computed:
            uncomputed.difference_update(hashes.keys)
        unpinned, dropped, only_frees = sum(hashes.sizes), 0, computed and on_device is None
        for key, size in zip(reversed(hashes.keys), reversed(hashes.sizes), strict=True):
            if (count := pins.pop(key)) > 1:
                pins[key] = count - 1
                unpinned -= size
            elif only_frees:
                free[key] = size
            elif computed or key not in uncomputed:
                free[key] = size
                if on_device is not None:
                    on_device[key] = size
            else:
                uncomputed.remove(key)
                dropped += size
                self._unlist([key])
        self.pinned_bytes -= unpinned
        self.free_bytes += unpinned - dropped
        self._device_bytes += unpinned - dropped

    def add_answer(self, serial: int, size: int) -> None:
        """Notes an answer, which takes room on the device. vLLM does not offload it."""
        self.free[~serial] = size
        self.free_bytes += size
        if self.on_device is not None:
            self.on_device[~serial] = size
            self._device_bytes += size

    def holds_answer(self, serial: int) -> bool:
        return ~serial in (self.free if self.on_device is None else self.on_device)

    def entries_before(self, serial: int) -> int:
        """How many of the oldest entries are known to have been last used before this answer was added."""
        return max((at + 1 for at, key in enumerate(self.free) if ~serial < key < 0), default=0)

    def remove_answer(self, serial: int) -> None:
        self.remove([~serial])

    def shrink(
        self, device_bytes: float, largest_tier_bytes: float = 0.0, max_entries: int = MAX_FREE_ENTRIES
    ) -> None:
        """Evicts the oldest free entries until the rest fit. Those that leave the device stay in a larger tier."""
        room = device_bytes - self.pinned_bytes
        if largest_tier_bytes > device_bytes:
            on_device = self._with_tiers()
            while self._device_bytes > room and on_device:
                key, size = on_device.popitem(False)
                self._device_bytes -= size
                if key < 0:
                    self.free_bytes -= self.free.pop(key)
            room = largest_tier_bytes - self.pinned_bytes
        else:
            self.on_device = None
        free, held = self.free, self.free_bytes
        gone: list[int] = []
        while (held > room and free) or len(free) > max_entries:
            key, size = free.popitem(False)
            held -= size
            gone.append(key)
        if gone:
            self.free_bytes, self.full = held, True
            if self.on_device or self._index is not None:
                self._take_off_device(gone)
                self._unlist(gone)

    # Corrections, for what the engine is found to have lost. Blocks that requests in progress use are left alone.

    def offload(self, keys: Iterable[int]) -> None:
        """These blocks have left the device, and a slower tier still holds them."""
        self._with_tiers()
        self._take_off_device(keys)

    def remove(self, keys: Iterable[int]) -> None:
        """No tier holds these blocks. Remove those that follow them in a prompt too, or they may still match."""
        gone = [key for key in dict.fromkeys(keys) if key in self.free]
        self.free_bytes -= sum(map(self.free.pop, gone))
        self._take_off_device(gone)
        self._unlist(gone)

    def forget_device(self) -> None:
        """The device's cache was emptied. A slower tier keeps what it held."""
        if self.on_device is None:
            self.forget()
        else:
            self.on_device.clear()
            self._device_bytes = 0

    def forget(self) -> None:
        """Empties every tier. What a request in progress holds stays only if that request completes."""
        self._uncomputed.update(self.pins)
        self._unlist(self.free)
        self.free.clear()
        self.free_bytes, self.on_device, self.full = 0, None, False

    def _with_tiers(self) -> OrderedDict[int, int]:
        if self.on_device is None:
            self.on_device, self._device_bytes = self.free.copy(), self.free_bytes
        return self.on_device

    def _take_off_device(self, keys: Iterable[int]) -> None:
        if on_device := self.on_device:
            self._device_bytes -= sum([on_device.pop(key) for key in keys if key in on_device])

    def _unlist(self, keys: Iterable[int]) -> None:
        if self._index is not None:
            self._index.remove(keys, self._holder)
