"""Pickers, which choose a destination and its fallbacks from the scorers' totals."""

import math
from collections.abc import Sequence

from epp.plugin import Context, Endpoint, Params, Request, register


class PickerParams(Params):
    max_num_of_endpoints: int = 1


class _Picker:
    def __init__(self, params: PickerParams, context: Context) -> None:
        self._count = max(1, params.max_num_of_endpoints)
        self._rng = context.rng

    def _highest(self, endpoints: Sequence[Endpoint], keys: Sequence[float]) -> list[Endpoint]:
        """The endpoints with the highest keys, best first. Ties are broken at random."""
        if self._count == 1:
            best = max(keys)
            return [self._rng.choice([e for e, key in zip(endpoints, keys, strict=True) if key == best])]
        order = list(range(len(endpoints)))
        self._rng.shuffle(order)
        order.sort(key=keys.__getitem__, reverse=True)
        return [endpoints[i] for i in order[: self._count]]


@register("max-score-picker")
class MaxScorePicker(_Picker):
    """Picks the highest total."""

    def pick(
        self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]
    ) -> list[Endpoint]:
        return self._highest(endpoints, scores)


@register("random-picker")
class RandomPicker(_Picker):
    """Picks at random, whatever the scores."""

    def pick(
        self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]
    ) -> list[Endpoint]:
        return self._rng.sample(endpoints, min(self._count, len(endpoints)))


@register("weighted-random-picker")
class WeightedRandomPicker(_Picker):
    """Picks at random, in proportion to the totals."""

    def pick(
        self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]
    ) -> list[Endpoint]:
        # Weighted sampling takes the highest U ** (1 / score) for uniform U. Its logarithm does not underflow.
        keys = [math.log(1 - self._rng.random()) / score if score > 0 else -math.inf for score in scores]
        return self._highest(endpoints, keys)
