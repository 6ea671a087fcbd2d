"""Usage limit policies: the saturation at which each priority must wait."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, PositiveFloat, model_validator

from epp.plugin import Params, register


class StaticLimitParams(Params):
    threshold: PositiveFloat = 1


@register("static-usage-limit-policy")
class StaticLimit:
    """Stops every band at the same saturation."""

    def __init__(self, params: StaticLimitParams) -> None:
        self._threshold = params.threshold

    def ceiling(self, priority: int, priorities: Sequence[int]) -> float:
        return self._threshold


class HoldbackParams(Params):
    min_ceiling: float = Field(ge=0)
    max_ceiling: PositiveFloat = 1
    domain: Literal["rank", "value"] = "rank"
    shape: Literal["linear"] = "linear"

    @model_validator(mode="after")
    def _in_order(self) -> "HoldbackParams":
        if self.min_ceiling > self.max_ceiling:
            raise ValueError("minCeiling is above maxCeiling; swap them")
        return self


@register("priority-holdback-policy")
class PriorityHoldback:
    """Stops lower bands sooner, which keeps room free for higher ones."""

    def __init__(self, params: HoldbackParams) -> None:
        self._params = params

    def ceiling(self, priority: int, priorities: Sequence[int]) -> float:
        params = self._params
        if params.domain == "rank":
            below, span = priorities.index(priority), len(priorities) - 1
        else:
            below, span = priorities[0] - priority, priorities[0] - priorities[-1]
        return params.max_ceiling - (params.max_ceiling - params.min_ceiling) * below / (span or 1)
