"""Pickers, which choose a destination and its fallbacks from the scorers' totals."""

import math
from collections.abc import Sequence
from itertools import compress, repeat
from operator import eq

from epp.plugin import Context, Endpoint, Params, Request, register


class PickerParams(Params):
    max_num_of_endpoints: int = 1


class _Picker:
    def __init__(self, params: PickerParams, context: Context) -> None:
        self._count = max(1, params.max_num_of_endpoints)
        self._rng = context.rng


@register("max-score-picker")
class MaxScorePicker(_Picker):
    """Picks the highest total."""

    def pick(
        self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]
    ) -> list[Endpoint]:
        # Ties are broken at random.
        if self._count == 1:
            is_best = map(eq, scores, repeat(max(scores)))
            return [self._rng.choice(list(compress(endpoints, is_best)))]
        order = list(range(len(endpoints)))
        self._rng.shuffle(order)
        order.sort(key=scores.__getitem__, reverse=True)
        return [endpoints[i] for i in order[: self._count]]


@register("random-picker")
class RandomPicker(_Picker):
    """Picks at random, whatever the scores."""

    def pick(
        self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]
    ) -> list[Endpoint]:
        return self._rng.sample(endpoints, min(self._count, len(endpoints)))


@register("weighted-random-picker")
class WeightedRandomPicker(MaxScorePicker):
    """Picks at random, in proportion to the totals."""

    def pick(
        self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]
    ) -> list[Endpoint]:
        # Weighted sampling takes the highest U ** (1 / score) for uniform U. Its logarithm does not underflow.
        keys = [math.log(1 - self._rng.random()) / score if score > 0 else -math.inf for score in scores]
        return super().pick(request, endpoints, keys)
