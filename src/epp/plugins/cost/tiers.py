"""What the hits that engines report say of their caches: how large a slower tier is, and that a cache was emptied."""

from epp.plugin import BYTES_PER_TOKEN, Metrics
from epp.plugins.cost.cache_model import CacheModel, block_bytes
from epp.plugins.cost.prefill_queue import EarlierTurn

_FIRST_GUESS, _LEAST_SHOWN, _MOST = 4.0, 1.1, 16.0
"""For a tier that metrics show but give no size for, as multiples of the device's cache."""
_LEAST_UNSHOWN = 1.5
"""A surprise or two is no reason to believe in a tier that no metric shows."""
_SURPRISE, _CONFIRMED, _MISSED = 1.2, 1.005, 0.93
"""What each kind of evidence multiplies the size by. A request seldom lands on a hit that we do not know of, so
surprises are rare, and confirmed hits must make the size grow too: until about one in fifteen is missed."""
_MARGIN_TOKENS, MARGIN_SHARE = 64, 0.15
"""A smaller error may come from counting bytes, or from the engine's blocks."""
_USUAL_LOAD_SHARE = 0.1
_MISSES_OF_A_RESET = 3


class TierSize:
    """The size of the slower tier on engines that do not report it. One multiple serves the whole pool."""

    __slots__ = ("multiple", "shown")

    def __init__(self) -> None:
        self.multiple = 1.0
        """Of the device's cache. At 1 there is no slower tier."""
        self.shown = False
        """Some engine's metrics have shown a tier of unknown size."""

    def tokens(self, metrics: Metrics, device_tokens: float) -> float:
        """The size of one engine's slower tier."""
        if metrics.offload_tokens is not None:
            return metrics.offload_tokens
        if not metrics.offloads:
            return 0.0 if self.shown or self.multiple < _LEAST_UNSHOWN else self.multiple * device_tokens
        if not self.shown:
            self.shown, self.multiple = True, max(self.multiple, _FIRST_GUESS)
        return max(_LEAST_SHOWN, self.multiple) * device_tokens

    def check(self, tokens: float, matched: float, offloaded: float, actual: float, *, full: bool) -> None:
        """Of a prompt's `tokens`, we expected `matched` to hit, and `offloaded` of those in the slower tier.

        Unless our model of the cache is `full`, a surprise is another client's prompt and not one that we evicted.
        """
        margin = _MARGIN_TOKENS + MARGIN_SHARE * tokens
        if full and actual > matched + margin + block_bytes(actual * BYTES_PER_TOKEN) / BYTES_PER_TOKEN:
            self.multiple *= _SURPRISE
        elif offloaded > margin:
            missed = (matched - actual) / offloaded
            self.multiple *= _MISSED ** min(1.0, missed) if matched - actual > margin else _CONFIRMED
            if not self.shown and self.multiple < _LEAST_UNSHOWN:
                self.multiple = 1.0
        self.multiple = min(_MOST, max(1.0, self.multiple))


def load_s_per_token(metrics: Metrics, prefill_s_per_token: float) -> float:
    """The time to bring a token back from the slower tier. Computing it again is never slower."""
    if metrics.offload_s_per_token is None:
        return _USUAL_LOAD_SHARE * prefill_s_per_token
    return min(metrics.offload_s_per_token, prefill_s_per_token)


class ResetWatch:
    """Notices that one engine's cache was emptied, which no metric shows, from next turns that miss.

    One miss may have another cause, such as a template that rewrites the history, so it takes a few in a row.
    """

    __slots__ = ("_has_hit", "_missed")

    def __init__(self) -> None:
        self._missed: list[EarlierTurn] = []
        self._has_hit = False
        """Since the last reset. Without that, misses may as well mean that the engine caches nothing."""

    def check(
        self, cache: CacheModel, turn: EarlierTurn, matched: float, actual: float, *, trusted: bool
    ) -> bool:
        """Returns whether a reset explains the latest misses. The cache model has then been corrected."""
        if actual > 0.8 * matched:
            self._missed.clear()
            self._has_hit = True
        elif actual < 0.5 * matched and (self._missed or (trusted and self._has_hit)):
            self._missed.append(turn)
            if len(self._missed) == _MISSES_OF_A_RESET:
                _forget(cache, self._missed)
                self._missed.clear()
                self._has_hit = False
                return True
        return False


def _forget(cache: CacheModel, missed: list[EarlierTurn]) -> None:
    """Engines evict the oldest first, so all that was last used before a missing turn is gone too.

    If that turn was too recent to have been evicted, so is all that came before the first miss.
    """
    order = list(cache.free)
    gone = max((order.index(key) + 1 for key, _ in missed if key in cache.free), default=0)
    if gone > len(order) / 2 or not cache.full:
        answers = min(answers for _, answers in missed)
        gone = max(gone, cache.entries_before(answers))
    cache.remove(order[:gone])
