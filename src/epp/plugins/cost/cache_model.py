"""What an engine's prefix cache probably holds, judged from the prompts that we sent it. Sizes are bytes.

Blocks grow with depth: the k-th ends at 32 k^2 bytes, so a 4 KB prompt has 11 and a 400 KB prompt 113.
What follows a prompt's last whole block is kept as pieces of falling powers of two. A later turn finds
the end of the turn before it by halving, to within 32 bytes however deep it lies.
"""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Container, Sequence
from itertools import compress, pairwise
from math import isqrt, sqrt
from typing import Self

from xxhash import xxh3_64_intdigest

_GRAIN_BYTES = 32
_MIN_BYTES = 64
"""Engines cache nothing under a block of 16 tokens."""
_MAX_BYTES = 1 << 24
_ENDS = [0, _MIN_BYTES, *(_GRAIN_BYTES * k * k for k in range(2, isqrt(_MAX_BYTES // _GRAIN_BYTES) + 2))]
_BLOCKS = [slice(start, end) for start, end in pairwise(_ENDS)]
_SIZES = [end - start for start, end in pairwise(_ENDS)]
_MAX_FREE_ENTRIES = 8192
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
            else:
                held = self._depth(pins, 0, depth)
                depth = self._depth(free, held, depth)
                cached[i], pinned[i] = _ENDS[depth], _ENDS[held]
            if depth > deepest:
                deepest = depth
        self.matched_key = self._refine(caches, cached, deepest) if deepest else None
        return cached, pinned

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
    """

    __slots__ = ("_uncomputed", "free", "free_bytes", "pinned_bytes", "pins")

    def __init__(self) -> None:
        self.pins: dict[int, int] = {}
        """How many requests in progress use each block."""
        self.free: OrderedDict[int, int] = OrderedDict()
        """The size of each block that none uses, in the order of eviction."""
        self.pinned_bytes = 0
        self.free_bytes = 0
        self._uncomputed: set[int] = set()
        """Pinned blocks that no request is yet known to have computed."""

    def pin(self, hashes: PromptHashes) -> None:
        """Holds a prompt's blocks while its request is in progress."""
        pins, free, uncomputed = self.pins, self.free, self._uncomputed
        pinned = taken = 0
        for key, size in zip(hashes.keys, hashes.sizes, strict=True):
            if key in pins:
                pins[key] += 1
                continue
            pins[key] = 1
            pinned += size
            if key in free:
                taken += free.pop(key)
            else:
                uncomputed.add(key)
        self.pinned_bytes += pinned
        self.free_bytes -= taken

    def unpin(self, hashes: PromptHashes, computed: bool) -> None:
        """Releases a prompt's blocks. Unless the engine `computed` it, only those that it held before stay."""
        pins, free, uncomputed = self.pins, self.free, self._uncomputed
        if computed:
            uncomputed.difference_update(hashes.keys)
        unpinned = dropped = 0
        for key, size in zip(reversed(hashes.keys), reversed(hashes.sizes), strict=True):
            if (count := pins.pop(key)) > 1:
                pins[key] = count - 1
                continue
            unpinned += size
            if computed or key not in uncomputed:
                free[key] = size
            else:
                uncomputed.remove(key)
                dropped += size
        self.pinned_bytes -= unpinned
        self.free_bytes += unpinned - dropped

    def add_answer(self, serial: int, size: int) -> None:
        """Notes an answer, which takes room in the cache though we cannot match it."""
        self.free[~serial] = size
        self.free_bytes += size

    def forget(self) -> None:
        """Drops all that no request in progress holds. The rest stays only if its request completes."""
        self._uncomputed.update(self.pins)
        self.free.clear()
        self.free_bytes = 0

    def shrink(self, capacity_bytes: float) -> None:
        """Evicts the oldest free entries until the rest fit."""
        free, held, room = self.free, self.free_bytes, capacity_bytes - self.pinned_bytes
        while held > room and free:
            held -= free.popitem(False)[1]
        while len(free) > _MAX_FREE_ENTRIES:
            held -= free.popitem(False)[1]
        self.free_bytes = held
