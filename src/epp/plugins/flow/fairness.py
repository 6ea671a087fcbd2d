"""Fairness policies: which tenant of one priority goes next. A tenant is a fairness id."""

from collections import OrderedDict
from collections.abc import Iterator

from pydantic import NonNegativeFloat

from epp.plugin import (
    BYTES_PER_TOKEN,
    Context,
    Lease,
    Observer,
    Params,
    Request,
    Ticket,
    register,
    tokens_used,
)

MAX_TENANTS = 10_000
_Queue = tuple[int, str]
"""A priority and a base model. Tenants compete only within one."""
_Tenant = tuple[_Queue, int]
"""With the hash of a fairness id, which a client may make long."""


@register("global-strict-fairness-policy")
class GlobalStrict:
    """Ignores fairness ids and their weights: the ordering policy alone decides."""

    def due(self, ticket: Ticket, is_new: bool) -> float:
        return 0.0

    def take_turn(self, heads: Iterator[Ticket], tenants: int) -> Ticket:
        return next(heads)


class _FairQueue:
    """Start-time fair queueing.

    Each request moves its tenant's tag on by its cost over the tenant's weight, and the lowest tag goes next.
    """

    def __init__(self) -> None:
        self._virtual_time: dict[_Queue, float] = {}
        """The tag that a tenant would have if it had always had a request waiting."""
        self._tags: OrderedDict[_Tenant, float] = OrderedDict()
        """Least recently charged first."""

    def due(self, ticket: Ticket, is_new: bool) -> float:
        queue, _ = tenant = _tenant(ticket)
        # One that has waited for so long that its tag was dropped goes first.
        tag = self._tags.get(tenant, 0.0)
        if is_new:
            # A tenant earns credit while it has a request waiting, and none while it is idle.
            self._set_tag(tenant, tag := max(tag, self._virtual_time.get(queue, 0.0)))
        return tag

    def serve(self, ticket: Ticket, cost: float, tenants: int) -> None:
        queue, _ = tenant = _tenant(ticket)
        now = self._virtual_time.get(queue, 0.0)
        start, span = self._tags.get(tenant, now), cost / ticket.request.tenant_weight
        self._set_tag(tenant, start + span)
        # Every turn advances virtual time. Otherwise a client that kept changing its id would always go first.
        self._virtual_time[queue] = max(now, start) + span / tenants

    def _set_tag(self, tenant: _Tenant, tag: float) -> None:
        self._tags[tenant] = tag
        self._tags.move_to_end(tenant)
        if len(self._tags) > MAX_TENANTS:
            self._tags.popitem(last=False)


def _tenant(ticket: Ticket) -> _Tenant:
    return (ticket.request.priority, ticket.base_model), hash(ticket.request.fairness_id)


def prompt_tokens(request: Request) -> float:
    """An estimate, from the prompt's size."""
    return (request.prompt_bytes or request.body_bytes) / BYTES_PER_TOKEN


@register("round-robin-fairness-policy")
class RoundRobin:
    """Gives each waiting tenant requests in turn, in proportion to its weight."""

    def __init__(self, context: Context) -> None:
        self._queue = context.shared((_FairQueue, context.name), _FairQueue)

    def due(self, ticket: Ticket, is_new: bool) -> float:
        return self._queue.due(ticket, is_new)

    def take_turn(self, heads: Iterator[Ticket], tenants: int) -> Ticket:
        self._queue.serve(ticket := next(heads), 1, tenants)
        return ticket


class _TokenQueue(_FairQueue, Observer):
    """Charges a request's output tokens when it ends."""

    def released(self, lease: Lease) -> None:
        if not lease.stage and (charge := lease.request.state.get(self)):
            tenant, cost_per_token = charge
            if (tag := self._tags.get(tenant)) is not None:
                self._set_tag(tenant, tag + cost_per_token * (tokens_used(lease).output or 0))


class TokenFairnessParams(Params):
    output_token_weight: NonNegativeFloat = 2


@register("token-fairness-policy")
class TokenFairness:
    """Gives each waiting tenant tokens in proportion to its weight, however large its requests are."""

    def __init__(self, params: TokenFairnessParams, context: Context) -> None:
        self._output_weight = params.output_token_weight
        self._queue = context.shared((_TokenQueue, context.name), _TokenQueue)

    def due(self, ticket: Ticket, is_new: bool) -> float:
        return self._queue.due(ticket, is_new)

    def take_turn(self, heads: Iterator[Ticket], tenants: int) -> Ticket:
        request = (ticket := next(heads)).request
        self._queue.serve(ticket, prompt_tokens(request), tenants)
        request.state[self._queue] = _tenant(ticket), self._output_weight / request.tenant_weight
        return ticket
