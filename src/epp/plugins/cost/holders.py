"""Which endpoints hold each block, so that a large pool finds a prompt's hits without asking every endpoint."""

from collections.abc import Iterable

from epp.plugin import Endpoint

_SHARDS = 256
"""A dict copies itself to grow. One that held a large pool's millions of blocks would pause every stream."""
_MASK = _SHARDS - 1


class Holders:
    """By the block's key. Most blocks have one holder, and all those of one endpoint share a single tuple."""

    __slots__ = ("_shards",)

    def __init__(self) -> None:
        self._shards: list[dict[int, tuple[Endpoint, ...]]] = [{} for _ in range(_SHARDS)]

    def get(self, key: int) -> tuple[Endpoint, ...]:
        return self._shards[key & _MASK].get(key, ())

    def add(self, keys: Iterable[int], holder: tuple[Endpoint]) -> None:
        shards = self._shards
        for key in keys:
            if shards[key & _MASK].setdefault(key, holder) is not holder:
                shards[key & _MASK][key] += holder

    def remove(self, keys: Iterable[int], holder: tuple[Endpoint]) -> None:
        shards = self._shards
        for key in keys:
            if (held := shards[key & _MASK].pop(key, holder)) is not holder and len(held) > 1:
                at = held.index(holder[0])
                shards[key & _MASK][key] = held[:at] + held[at + 1 :]
