"""Which endpoints hold each block, so that a large pool finds a prompt's hits without asking every endpoint."""

from collections.abc import Iterable

from epp.plugin import Endpoint

_SHARDS = 256
"""A dict copies itself to grow. One that held a large pool's millions of blocks would pause every stream."""


class Holders:
    """By the block's key. Most blocks have one holder, and all those of one endpoint share a single tuple."""

    __slots__ = ("_shards",)

    def __init__(self) -> None:
        self._shards: list[dict[int, tuple[Endpoint, ...]]] = [{} for _ in range(_SHARDS)]

    def get(self, key: int) -> tuple[Endpoint, ...]:
        return self._shards[key % _SHARDS].get(key, ())

    def add(self, keys: Iterable[int], holder: tuple[Endpoint]) -> None:
        for key in keys:
            shard = self._shards[key % _SHARDS]
            if (others := shard.setdefault(key, holder)) is not holder:
                shard[key] = others + holder

    def remove(self, keys: Iterable[int], holder: tuple[Endpoint]) -> None:
        for key in keys:
            shard = self._shards[key % _SHARDS]
            if len(held := shard.pop(key, ())) > 1:
                at = held.index(holder[0])
                shard[key] = held[:at] + held[at + 1 :]
