"""Fairness policies: which flow of one priority goes next. A flow is the requests of one fairness id."""

from collections.abc import Mapping, Sequence

from pydantic import NonNegativeFloat

from epp.plugin import BYTES_PER_TOKEN, Context, Lease, Observer, Params, Request, Ticket, register

Flows = Mapping[str, Sequence[Ticket]]

_MAX_TENANTS = 10_000
_Tenant = tuple[int, int]
"""A priority, and the hash of a fairness id."""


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


class _FairQueue(Observer):
    """Start-time fair queueing, with tokens as the unit of service.

    Each request moves its tenant's finish tag on by its tokens, and the tenant with the lowest tag goes next.
    Prompt tokens are charged when the request leaves the queue, and output tokens when it ends.
    """

    def __init__(self) -> None:
        self.virtual_time: dict[int, float] = {}
        """By priority: the tokens that a tenant would have been served if it had always had a request waiting."""
        self.waiting_since: dict[int, dict[_Tenant, float]] = {}
        """By priority: the virtual time at which each waiting tenant began to wait."""
        self.finish_tags: dict[_Tenant, float] = {}
        """The virtual time up to which each tenant has been served, least recently charged first."""

    def take_turn(self, flows: Flows) -> Ticket:
        heads = {_tenant(flow[0].request): flow[0] for flow in flows.values()}
        priority, _ = next(iter(heads))
        now, known = self.virtual_time.get(priority, 0.0), self.waiting_since.get(priority, {})
        # A tenant earns credit while it has a request waiting, and none while it is idle.
        since = self.waiting_since[priority] = {tenant: known.get(tenant, now) for tenant in heads}
        starts = {tenant: max(at, self.finish_tags.get(tenant, 0.0)) for tenant, at in since.items()}
        tenant = min(starts, key=starts.__getitem__)
        request = heads[tenant].request
        tokens = (request.prompt_bytes or request.body_bytes) / BYTES_PER_TOKEN
        self._set_finish_tag(tenant, starts[tenant] + tokens)
        # Every turn advances virtual time. Otherwise a client that kept changing its id would always go first.
        self.virtual_time[priority] = max(now, starts[tenant]) + tokens / len(heads)
        return heads[tenant]

    def released(self, lease: Lease) -> None:
        weight = lease.request.state.get(self)
        if weight and not lease.stage and (output_tokens := lease.usage.output_tokens or lease.chunks):
            priority, _ = tenant = _tenant(lease.request)
            since = self.waiting_since[priority].get(tenant, self.virtual_time[priority])
            self._set_finish_tag(
                tenant, max(since, self.finish_tags.get(tenant, 0.0)) + weight * output_tokens
            )

    def _set_finish_tag(self, tenant: _Tenant, tag: float) -> None:
        self.finish_tags.pop(tenant, None)
        self.finish_tags[tenant] = tag
        if len(self.finish_tags) > _MAX_TENANTS:
            del self.finish_tags[next(iter(self.finish_tags))]


def _tenant(request: Request) -> _Tenant:
    # The id is hashed because a client chooses it, and may make it long.
    return request.priority, hash(request.fairness_id)


@register("token-fairness-policy")
class TokenFairness:
    """Gives each waiting fairness id the same number of tokens, however large its requests are."""

    def __init__(self, params: TokenFairnessParams, context: Context) -> None:
        self._weight = params.output_token_weight
        self._queue = context.shared((_FairQueue, context.name), _FairQueue)

    def take_turn(self, flows: Flows) -> Ticket:
        ticket = self._queue.take_turn(flows)
        ticket.request.state[self._queue] = self._weight
        return ticket
