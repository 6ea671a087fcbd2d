"""Which endpoints hold each block, so that a large pool finds a prompt's hits without asking every endpoint."""

from collections.abc import Iterable

from epp.plugin import Endpoint


class Holders(dict[int, tuple[Endpoint, ...]]):
    """By the block's key. Most blocks have one holder, and all those of one endpoint share a single tuple."""

    __slots__ = ()

    def add(self, keys: Iterable[int], holder: tuple[Endpoint]) -> None:
        for key in keys:
            if (others := self.setdefault(key, holder)) is not holder:
                self[key] = others + holder

    def remove(self, keys: Iterable[int], holder: tuple[Endpoint]) -> None:
        for key in keys:
            if len(held := self.pop(key, ())) > 1:
                at = held.index(holder[0])
                self[key] = held[:at] + held[at + 1 :]
