"""Block hashes of prompts, and a bounded index of which endpoint has cached which."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, count, filterfalse, groupby, islice, takewhile
from operator import xor
from struct import Struct

from xxhash import xxh3_64_intdigest

from epp.plugin import Endpoint, Observer, Request

_BLOCKS_PER_SPLIT = 256


def seed_of(request: Request) -> int:
    """The seed of a request's block hashes. Engines share no blocks between models, adapters or cache salts."""
    model = request.target_model.encode(errors="surrogatepass")
    if request.adapter:
        model += b":" + request.adapter.encode(errors="surrogatepass")
    return xxh3_64_intdigest(request.cache_salt.encode(errors="surrogatepass"), xxh3_64_intdigest(model)) >> 1


@lru_cache(maxsize=1024)
def _splitter(size: int, blocks: int) -> Struct:
    """Cuts bytes into `blocks` pieces of `size`, in one call to C."""
    return Struct(f"{size}s" * blocks)


def block_hashes(prompt: bytes, size: int, seed: int, limit: int = 0, partial: bool = False) -> list[int]:
    """One hash for each `size` bytes, standing for the whole prompt up to there. A `limit` of 0 is none.

    Each block is hashed with its position, and the results are folded with XOR. That tells prefixes apart
    as feeding one hash into the next does, but leaves no loop over blocks to the interpreter.
    """
    end = min(len(prompt), limit * size) if limit else len(prompt)
    whole = end // size
    blocks: list[bytes] = []
    for first in range(0, whole, _BLOCKS_PER_SPLIT):
        blocks += _splitter(size, min(_BLOCKS_PER_SPLIT, whole - first)).unpack_from(prompt, first * size)
    if partial and whole * size < end:
        blocks.append(prompt[whole * size : end])
    return list(accumulate(map(xxh3_64_intdigest, blocks, count(seed)), xor))


class PrefixIndex(Observer):
    """An LRU cache of block hashes for each endpoint.

    Each endpoint is given one bit, so that the endpoints that hold a hash are one integer, a bit mask.
    It follows the pool itself, so that a reload which drops its plugin empties it at once.
    """

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}
        self._caches: dict[Endpoint, tuple[int, OrderedDict[int, None]]] = {}
        self._endpoint_of_bit: dict[int, Endpoint] = {}

    def __len__(self) -> int:
        return sum(len(cache) for _, cache in self._caches.values())

    @property
    def endpoints(self) -> Iterable[Endpoint]:
        return self._caches.keys()

    def endpoint_added(self, endpoint: Endpoint) -> None:
        if endpoint not in self._caches:
            bit = next(1 << n for n in count() if 1 << n not in self._endpoint_of_bit)
            self._endpoint_of_bit[bit] = endpoint
            self._caches[endpoint] = bit, OrderedDict()

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        if endpoint in self._caches:
            bit, cache = self._caches.pop(endpoint)
            del self._endpoint_of_bit[bit]
            self._forget(cache, bit)

    def add(self, endpoint: Endpoint, hashes: Sequence[int], capacity: int) -> list[int]:
        """Makes the hashes the endpoint's most recent, in order, and returns those that it lacked."""
        if endpoint not in self._caches:
            return []
        bit, cache = self._caches[endpoint]
        holders = self._holders
        new = list(filterfalse(cache.__contains__, hashes))
        for block in new:
            cache[block] = None
            holders[block] = holders[block] | bit if block in holders else bit
        deque(map(cache.move_to_end, hashes), maxlen=0)
        if len(cache) > capacity:
            oldest = list(islice(cache, len(cache) - capacity))
            deque(map(cache.__delitem__, oldest), maxlen=0)
            self._forget(oldest, bit)
        return new

    def remove(self, endpoint: Endpoint, hashes: Iterable[int]) -> None:
        if endpoint in self._caches:
            bit, cache = self._caches[endpoint]
            for block in filter(cache.__contains__, hashes):
                del cache[block]
                self._forget([block], bit)

    def match(self, hashes: Iterable[int]) -> dict[Endpoint, int]:
        """How many blocks each endpoint holds, up to the first block that none holds. Zeros are left out.

        An endpoint is touched only where a run of its blocks starts or ends, not once for each block.
        """
        held: dict[int, int] = {}
        position = before = 0
        walk: list[int] = list(takewhile(bool, map(self._holders.get, hashes)))  # type: ignore[arg-type]
        for holders, run in groupby([*walk, 0]):
            changed = holders ^ before
            while changed:
                bit = changed & -changed
                held[bit] = held.get(bit, 0) + (-position if bit & holders else position)
                changed ^= bit
            position += len(list(run))
            before = holders
        return {self._endpoint_of_bit[bit]: blocks for bit, blocks in held.items()}

    def _forget(self, hashes: Iterable[int], bit: int) -> None:
        holders = self._holders
        for block in hashes:
            if others := holders.pop(block) ^ bit:
                holders[block] = others
