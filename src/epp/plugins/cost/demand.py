"""How often each prefix is asked for, which decides how many requests would share the price of a copy."""

import math
from collections import OrderedDict

_MAX_PREFIXES = 4096
_MEMORY_TURNOVERS = 0.3
"""A use is remembered for about the time in which this share of the pool's cache is written anew."""
_OWN_USES = 4.0
"""One conversation's turns use a prefix about this often, so only further uses show that others share it."""


class Demand:
    """Its clock is the turnover of the caches, since a copy is of use only until it is evicted."""

    __slots__ = ("_turnovers", "_uses")

    def __init__(self) -> None:
        self._turnovers = 0.0
        self._uses: OrderedDict[int, tuple[float, float]] = OrderedDict()
        """For the last block of each prefix, its uses and when they were counted."""

    def add(self, prefix: int | None, written_share: float) -> None:
        """Counts a request that found this prefix cached, and will overwrite this share of the pool's cache."""
        self._turnovers += written_share
        if prefix is not None:
            self._uses[prefix] = self.uses(prefix) + 1, self._turnovers
            self._uses.move_to_end(prefix)
            if len(self._uses) > _MAX_PREFIXES:
                self._uses.popitem(last=False)

    def uses(self, prefix: int) -> float:
        uses, counted_at = self._uses.get(prefix, (0.0, 0.0))
        return uses * math.exp((counted_at - self._turnovers) / _MEMORY_TURNOVERS)

    def sharers(self, prefix: int, holders: int) -> float:
        """How many requests, this one included, are expected to use one more copy."""
        return 1 + max(0.0, self.uses(prefix) / holders - _OWN_USES)
