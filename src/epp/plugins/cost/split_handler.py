"""The plugin `cost-split-handler`: the default policy, which also decides where each request is prefilled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from epp.plugin import Context, Duration, Endpoint, Lease, Outcome, Request, Route, Scores, register
from epp.plugins.cost.estimate import plausible
from epp.plugins.cost.links import Links
from epp.plugins.cost.prediction import forecast
from epp.plugins.cost.scorer import CostParams, CostScorer
from epp.plugins.cost.stages import Split, Stages
from epp.plugins.cost.targets import Outlook
from epp.plugins.handlers import Run, SingleProfileHandler
from epp.plugins.labels import DECODE_ROLES, PREFILL_ROLES, ROLE
from epp.plugins.split import add_stages, decision_counter

_TYPE = "cost-split-handler"
_SPLIT_PATHS = frozenset(
    ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/inference/v1/generate"]
)
"""On any other path, llm-d's sidecar ignores the prefill pod that it is given."""


class SplitParams(CostParams):
    transfer_time_per_token: Annotated[Duration, Field(gt=0, le=1)] = 10e-6
    """The first guess at how long one token's KV cache takes to go from pod to pod."""


@dataclass(slots=True)
class _Plan:
    prefill_only: Sequence[Endpoint] = ()
    """The candidates that the filter dropped, but that may still prefill."""
    split: Split | None = None
    destination: Lease | None = None
    followed: bool = False
    """The request was booked as `split` says. In a shadow config, another policy routes it."""


@register(_TYPE)
class CostSplitHandler(CostScorer):
    """Scores as cost-scorer does, and gives a request's prefill to another pod when that costs less."""

    def __init__(self, params: SplitParams, context: Context) -> None:
        super().__init__(params, context)
        self._handler = SingleProfileHandler(context)
        guess_s = params.transfer_time_per_token
        self._links = context.shared((Links, guess_s), lambda: Links(guess_s))
        self._decisions = decision_counter(context)

    def route(self, request: Request, run: Run) -> Route:
        plan = request.state[self] = _Plan()
        try:
            route = self._handler.route(request, run)
        finally:
            del request.state[self]
        if plan.split and route.targets and route.targets[0] is plan.split.decoder.endpoint:
            add_stages(route, [plan.split.prefiller.endpoint], ())
            request.state[self] = _Plan(split=plan.split)
        if route.targets and request.is_inference:
            kind, model = (
                "prefill-decode" if route.stages else "decode-only",
                request.target_model or "unknown",
            )
            self._decisions.inc(plugin_type=_TYPE, decision_type=kind, model_name=model)
        return route

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        decoders = [e for e in endpoints if e.labels.get(ROLE) in DECODE_ROLES]
        if len(decoders) == len(endpoints):
            return endpoints
        if plan := request.state.get(self):
            plan.prefill_only = [e for e in endpoints if e.labels.get(ROLE) in PREFILL_ROLES - DECODE_ROLES]
        return decoders

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Scores:
        if not request.api or request.path.partition("?")[0] not in _SPLIT_PATHS:
            return super().score(request, endpoints)
        model, now, plan = self.model, self._clock(), request.state[self]
        model.catch_up(now)
        estimate, count = model.estimate(request), len(endpoints)
        loads = [model.loads[endpoint] for endpoint in (*endpoints, *plan.prefill_only)]
        result = forecast(model, estimate, loads, now)
        estimate.remember_matches(loads, result.matched_tokens, list(result.ttft_s))
        prefillers = [
            i for i, load in enumerate(loads) if load.endpoint.labels.get(ROLE, "both") in PREFILL_ROLES
        ]
        stages = Stages(Outlook(model, request, loads, result, now), count, self._links)
        risk, plan.split = stages.price(prefillers)
        if self._shedder and request.has_targets:
            self._shedder.check(request, risk, now)
        least_s = min(costs_s := result.cost_s[:count])
        return Scores(
            [least_s / cost_s for cost_s in costs_s],
            {name: column[:count] for name, column in result.terms_s.items()},
            {"cached_tokens": result.cached_tokens[:count], "ttft": result.ttft_s[:count]},
        )

    def booked(self, lease: Lease) -> None:
        request = lease.request
        if plan := request.state.get(self):
            self._follow(plan, lease)
        if lease.stage == "prefill" and (destination := self.model.estimate(request).destination):
            decoder, booked = destination
            self._links.book(decoder, booked.prompt_tokens - booked.matched_tokens, self._clock())
            # Nearly all requests may be split, and the speeds must still be learned.
            booked.shows_decode_speed = booked.waited = True

    def _follow(self, plan: _Plan, lease: Lease) -> None:
        """A request's destination is booked first, and then its stages."""
        if not lease.stage:
            plan.destination = lease
        elif (split := plan.split) and (destination := plan.destination):
            pair = lease.endpoint, destination.endpoint
            if pair == (split.prefiller.endpoint, split.decoder.endpoint):
                plan.followed = True
                if lease.request.stream:
                    self._links.expect(split.decoder, destination, split.ttft_s)

    def first_token(self, lease: Lease) -> None:
        self._copied(lease, 0)

    def released(self, lease: Lease) -> None:
        if not lease.stage:
            tokens = plausible(lease.usage.output_tokens) or self.model.estimate(lease.request).output_tokens
            self._copied(lease, tokens if lease.outcome is Outcome.COMPLETED else None)

    def _copied(self, lease: Lease, output_tokens: float | None) -> None:
        """Learns the link's speed from a finished copy. `output_tokens` were decoded since; None if unknown."""
        if (plan := lease.request.state.pop(self, None)) and plan.followed:
            split, now = plan.split, self._clock()
            self._links.settle(decoder := split.decoder, lease)
            if output_tokens is not None and split.other_s is not None:
                other_s = split.other_s + output_tokens * decoder.step_s * decoder.decode_stretch
                self._links.learn(split.link_tokens, other_s, now - lease.started, now)
