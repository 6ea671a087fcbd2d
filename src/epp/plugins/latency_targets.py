"""Gives latency targets to requests whose headers name none."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from epp.plugin import Context, Duration, Observer, Params, Request, register

_Target = Annotated[Duration, Field(gt=0)]


class TargetRule(Params):
    model: str | None = None
    """The name that the client sent, or the one that it is rewritten to."""
    priority: int | None = None
    ttft: _Target | None = None
    tpot: _Target | None = None

    def matches(self, request: Request) -> bool:
        return self.priority in (None, request.priority) and self.model in (
            None,
            request.model,
            request.target_model,
        )

    def covers(self, other: "TargetRule") -> bool:
        return self.priority in (None, other.priority) and self.model in (None, other.model)


class TargetsParams(Params):
    rules: tuple[TargetRule, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _gives_a_target(self) -> Self:
        if not any(rule.ttft or rule.tpot for rule in self.rules):
            raise ValueError("no rule gives a target; set ttft or tpot, as in 2s or 50ms")
        return self


@register("latency-targets")
class LatencyTargets(Observer):
    """Sets targets by model and priority. The first rule that matches applies, and a header overrides it."""

    def __init__(self, params: TargetsParams, context: Context) -> None:
        self._rules = rules = params.rules
        for index, rule in enumerate(rules):
            if any(earlier.covers(rule) for earlier in rules[:index]):
                context.warn(
                    f"rule {index + 1} has no effect: an earlier one matches all that it does", "rules"
                )

    def arrived(self, request: Request) -> None:
        if request.api and request.prefills:
            for rule in self._rules:
                if rule.matches(request):
                    request.ttft_target_s = request.ttft_target_s or rule.ttft
                    request.tpot_target_s = request.tpot_target_s or rule.tpot
                    return
