"""The plugins of flow control: who goes next, and when a band may go at all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from epp.plugin import (
    BYTES_PER_TOKEN,
    Code,
    Context,
    Endpoint,
    Lease,
    Observer,
    Params,
    Rejected,
    Request,
    Ticket,
    register,
)
from epp.plugins.flow.detectors import UtilizationDetector, UtilizationParams

Flows = Mapping[str, Sequence[Ticket]]

_MAX_TENANTS = 10_000
_Tenant = tuple[int, int]
"""A priority, and the hash of a fairness id."""


@register("fcfs-ordering-policy")
class FirstComeFirstServed:
    """Serves a flow in order of arrival."""

    def rank(self, ticket: Ticket) -> float:
        return ticket.enqueued


@register("edf-ordering-policy")
class EarliestDeadlineFirst(FirstComeFirstServed):
    """Serves first the request that would expire first. All have one TTL, so that is the oldest."""


@register("slo-deadline-ordering-policy")
class SloDeadline:
    """Serves first the request whose TTFT objective falls due first. One with no objective goes last."""

    def rank(self, ticket: Ticket) -> float:
        headers = ticket.request.headers
        try:
            allowed = float(headers.get("x-llm-d-slo-ttft-ms") or headers.get("x-slo-ttft-ms", ""))
        except ValueError:
            return math.inf
        return ticket.request.arrived + allowed / 1000 if allowed >= 0 else math.inf


@register("global-strict-fairness-policy")
class GlobalStrict:
    """Ignores fairness ids: the ordering policy alone decides."""

    def take_turn(self, flows: Flows) -> Ticket:
        return min((flow[0] for flow in flows.values()), key=lambda ticket: ticket.order)


@register("round-robin-fairness-policy")
class RoundRobin:
    """Gives each waiting fairness id one request in turn."""

    def take_turn(self, flows: Flows) -> Ticket:
        return next(iter(flows.values()))[0]


class TokenFairnessParams(Params):
    output_token_weight: NonNegativeFloat = 2


class _TokenLedger(Observer):
    """Start-time fair queueing: a tenant's next turn comes when the others have had as many tokens."""

    def __init__(self) -> None:
        self.now: dict[int, float] = {}
        """Each band's virtual time: the tokens that a tenant who always waited would have had."""
        self.joined: dict[int, dict[_Tenant, float]] = {}
        """By band, the virtual time at which each tenant of its latest turn began to wait."""
        self.paid_to: dict[_Tenant, float] = {}

    def take_turn(self, flows: Flows) -> Ticket:
        heads = {_tenant(flow[0].request): flow[0] for flow in flows.values()}
        priority, _ = next(iter(heads))
        now, known = self.now.get(priority, 0.0), self.joined.get(priority, {})
        # A tenant keeps its credit while it waits, and gets none for being away.
        joined = self.joined[priority] = {tenant: known.get(tenant, now) for tenant in heads}
        starts = {tenant: max(at, self.paid_to.get(tenant, 0.0)) for tenant, at in joined.items()}
        tenant = min(starts, key=starts.__getitem__)
        request = heads[tenant].request
        tokens = (request.prompt_bytes or request.body_bytes) / BYTES_PER_TOKEN
        self._settle(tenant, starts[tenant] + tokens)
        # Every turn moves time on, or a stream of new ids would stay ahead of all who have had a turn.
        self.now[priority] = max(now, starts[tenant]) + tokens / len(heads)
        return heads[tenant]

    def released(self, lease: Lease) -> None:
        weight = lease.request.state.get(self)
        if weight and not lease.stage and (made := lease.usage.output_tokens or lease.chunks):
            priority, _ = tenant = _tenant(lease.request)
            since = self.joined[priority].get(tenant, self.now[priority])
            self._settle(tenant, max(since, self.paid_to.get(tenant, 0.0)) + weight * made)

    def _settle(self, tenant: _Tenant, paid_to: float) -> None:
        self.paid_to.pop(tenant, None)
        self.paid_to[tenant] = paid_to
        if len(self.paid_to) > _MAX_TENANTS:
            del self.paid_to[next(iter(self.paid_to))]


def _tenant(request: Request) -> _Tenant:
    # A client chooses its id, and may choose a long one.
    return request.priority, hash(request.fairness_id)


@register("token-fairness-policy")
class TokenFairness:
    """Gives each waiting fairness id the same number of tokens, however large its requests are."""

    def __init__(self, params: TokenFairnessParams, context: Context) -> None:
        self._weight = params.output_token_weight
        self._ledger = context.shared((_TokenLedger, context.name), _TokenLedger)

    def take_turn(self, flows: Flows) -> Ticket:
        ticket = self._ledger.take_turn(flows)
        ticket.request.state[self._ledger] = self._weight
        return ticket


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


class AdmitterParams(Params):
    queue_depth_threshold: int = Field(default=5, gt=0)
    kv_cache_util_threshold: float = Field(default=0.8, gt=0, le=1)
    power: PositiveFloat = 5
    k: PositiveFloat = 300


@register("probabilistic-admitter")
class ProbabilisticAdmitter:
    """Sheds a share of negative priorities that grows steeply with saturation."""

    def __init__(self, params: AdmitterParams, context: Context) -> None:
        self._params = params
        self._rng = context.rng
        thresholds = UtilizationParams(
            queue_depth_threshold=params.queue_depth_threshold,
            kv_cache_util_threshold=params.kv_cache_util_threshold,
            metrics_staleness_threshold=f"{context.staleness:f}s",  # type: ignore[arg-type]
        )
        self._detector = UtilizationDetector(thresholds, replace(context, flow_control=False))

    def admit(self, request: Request, endpoints: Sequence[Endpoint]) -> None:
        if request.priority >= 0 or not (saturation := self._detector.saturation(endpoints)):
            return
        # In logarithms, since the power of a long queue can overflow.
        chance = math.exp(min(0.0, math.log(self._params.k) + self._params.power * math.log(saturation)))
        if self._rng.random() < chance:
            raise Rejected.for_now(Code.RESOURCE_EXHAUSTED, "request cannot be admitted", "saturated")
