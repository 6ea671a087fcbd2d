"""Gives each tenant a weight in the queue, a rate of tokens and a cap on requests in flight.

Tokens are a debt that drains at the tenant's rate. A request is let in while the debt is below one burst,
however large the request is. It is charged an estimate when it is booked, and the difference when it ends.

Replicas that share state hear of each other's requests as of their own, so each keeps the same accounts.
One that loses the store goes on with the requests that it sees.
"""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, NoReturn

import msgspec
from pydantic import Field, PlainSerializer, PlainValidator, WithJsonSchema

from epp.plugin import (
    Code,
    Context,
    Duration,
    Endpoint,
    Lease,
    Observer,
    Outcome,
    Params,
    Rejected,
    ReplicatedState,
    Request,
    register,
    tokens_used,
)

MAX_ACCOUNTS = 20_000
"""Past this, the account that has been idle longest is forgotten, with its debt."""
_MAX_NAME_CHARS = 256
_MAX_RETRY_AFTER_S = 60
"""Many versions of OpenAI's and Anthropic's SDKs ignore a longer `Retry-After`, and retry at once."""
_MAX_AGE_S = 60.0
"""Another replica's request is charged only if it is newer than this, so an outage of the store leaves little debt."""
_NEWEST_WEIGHT = 0.2
"""The weight of a tenant's latest request in its moving averages."""
_WEIGHING = ("token-fairness-policy", "round-robin-fairness-policy", "program-aware-fairness")


def _limit(value: object) -> int | None:
    if value == "unlimited":
        return None
    # Templates quote numbers, and Helm writes a million as 1e+06.
    with suppress(ValueError):
        if (number := float(str(value))).is_integer() and 0 < number <= 1 << 50:
            return int(number)
    raise ValueError("write a whole number above 0, or unlimited")


_Limit = Annotated[
    int | None,
    PlainValidator(_limit),
    PlainSerializer(lambda limit: limit or "unlimited"),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"const": "unlimited"}]}),
]


class Quota(Params):
    weight: float = Field(default=1, ge=0.001, le=1_000_000)
    tokens_per_minute: _Limit = None
    max_concurrent: _Limit = None


class QuotaParams(Params):
    default: Quota = Quota()
    """For each tenant that is not listed, and for each field that a listed one leaves out."""
    tenants: dict[Annotated[str, Field(min_length=1, max_length=_MAX_NAME_CHARS)], Quota] = Field(default={})
    burst: Duration = Field(default=60.0, gt=0)
    """A tenant that has been idle may use this long's worth of its tokens at once."""


@dataclass(slots=True)
class _Account:
    tokens_per_s: float = math.inf
    debt: float = 0.0
    """In tokens, as it stood at `updated`."""
    updated: float = -math.inf
    open: int = 0
    typical_output: float = 256.0
    typical_s: float = 1.0

    def debt_at(self, now: float) -> float:
        if now <= self.updated:
            return self.debt
        return max(0.0, self.debt - (now - self.updated) * self.tokens_per_s)

    def charge(self, tokens: float, at: float) -> None:
        self.debt, self.updated = max(0.0, self.debt_at(at) + tokens), max(at, self.updated)


@dataclass(slots=True)
class _Charge:
    """What an open request has been charged."""

    tenant: str
    prompt: int
    output: int
    paid: bool = False
    """It was charged under an earlier booking, before the gateway moved it to another endpoint."""
    age_s: float = 0.0
    """How late this replica heard of it."""


_Shared = tuple[
    Annotated[str, msgspec.Meta(max_length=_MAX_NAME_CHARS)],
    Annotated[int, msgspec.Meta(ge=0)],
    Annotated[int, msgspec.Meta(ge=0)],
    bool,
]


@register("tenant-quotas")
class TenantQuotas(Observer):
    """Refuses a tenant's requests with 429 while it is over its quota, and sets its weight in the queue."""

    state_format = "tenant-quotas/1"
    admits_on_arrival = True

    def __init__(self, params: QuotaParams, context: Context) -> None:
        self._default, self._burst_s, self._clock = params.default, params.burst, context.clock
        self._quotas = {
            _key(name): params.default.model_copy(
                update={f: getattr(quota, f) for f in quota.model_fields_set}
            )
            for name, quota in params.tenants.items()
        }
        self._accounts: OrderedDict[str, _Account] = context.shared((TenantQuotas, context.name), OrderedDict)
        """The least recently used is first."""
        self._refusals = context.counter(
            "quota_refusals_total",
            "Requests refused because their tenant was over a limit.",
            ["limit", "tenant"],
        )
        if any(quota.weight != params.default.weight for quota in self._quotas.values()):
            if not context.flow_control:
                context.warn("weights have no effect without the flowControl feature gate", "tenants")
            elif not context.declared(*_WEIGHING):
                context.warn(
                    f"weights have no effect unless a band has a policy such as {_WEIGHING[0]}", "tenants"
                )

    def admit(self, request: Request, endpoints: Sequence[Endpoint]) -> None:
        """Runs before a request queues, and again after its wait, in which its tenant may have used more."""
        quota = self._quotas.get(tenant := _key(request.fairness_id), self._default)
        request.tenant_weight = quota.weight
        if not _counts(request):
            return
        account = self._account(tenant)
        if quota.tokens_per_minute:
            wait_s = account.debt_at(self._clock()) / account.tokens_per_s - self._burst_s
            if wait_s >= 0:
                self._refuse(tenant, "tokensPerMinute", f"{quota.tokens_per_minute} tokens a minute", wait_s)
        if quota.max_concurrent and account.open >= quota.max_concurrent:
            wait_s = account.typical_s / quota.max_concurrent
            self._refuse(tenant, "maxConcurrent", f"{quota.max_concurrent} requests at once", wait_s)

    def booked(self, lease: Lease) -> None:
        request = lease.request
        if lease.stage or not _counts(request):
            return
        charge: _Charge | None = request.state.get(self)
        if charge is None and request.remote_bytes is not None:
            # Its replica has no quotas, and so did not name its tenant.
            return
        account = self._account(tenant := charge.tenant if charge else _key(request.fairness_id))
        if charge is None:
            output = min(account.typical_output, request.max_tokens or math.inf) * request.choices
            charge = _Charge(tenant, tokens_used(lease).prompt, round(output) if request.has_output else 0)
            request.state[self] = charge
        account.open += 1
        if not charge.paid:
            self._charge(account, charge, charge.prompt + charge.output)

    def released(self, lease: Lease) -> None:
        charge: _Charge | None = lease.request.state.get(self)
        if charge is None or lease.stage:
            return
        account = self._accounts[charge.tenant]
        account.open -= 1
        if lease.outcome is Outcome.MOVED:
            charge.paid = True
            return
        used = tokens_used(lease)
        output = charge.output if used.output is None else used.output
        self._charge(account, charge, used.prompt + output - charge.prompt - charge.output)
        if lease.outcome is Outcome.COMPLETED and used.output and not lease.request.late:
            account.typical_output += _NEWEST_WEIGHT * (
                output / lease.request.choices - account.typical_output
            )
            account.typical_s += _NEWEST_WEIGHT * (self._clock() - lease.started - account.typical_s)

    def export_state(self, request: Request, endpoints: Sequence[Endpoint]) -> ReplicatedState | None:
        charge: _Charge | None = request.state.get(self)
        return ReplicatedState([charge.tenant, charge.prompt, charge.output, charge.paid]) if charge else None

    def import_state(self, request: Request, state: ReplicatedState, age_s: float) -> None:
        tenant, prompt, output, paid = msgspec.convert(state.data, _Shared)
        request.state[self] = _Charge(tenant, prompt, output, paid, age_s)

    def _charge(self, account: _Account, charge: _Charge, tokens: int) -> None:
        if charge.age_s <= _MAX_AGE_S and account.tokens_per_s < math.inf:
            account.charge(tokens, self._clock() - charge.age_s)

    def _account(self, tenant: str) -> _Account:
        accounts = self._accounts
        if (account := accounts.get(tenant)) is None:
            if len(accounts) >= MAX_ACCOUNTS:
                self._forget_one()
            account = accounts[tenant] = _Account()
        accounts.move_to_end(tenant)
        account.tokens_per_s = (self._quotas.get(tenant, self._default).tokens_per_minute or math.inf) / 60
        return account

    def _forget_one(self) -> None:
        """Looks at only a few accounts. If all are in use, the table grows, as the open requests have."""
        for _ in range(8):
            tenant, account = next(iter(self._accounts.items()))
            if account.open or tenant in self._quotas:
                self._accounts.move_to_end(tenant)
            else:
                del self._accounts[tenant]
                if len(self._accounts) < MAX_ACCOUNTS:
                    return

    def _refuse(self, tenant: str, limit: str, amount: str, wait_s: float) -> NoReturn:
        self._refusals.inc(limit=limit, tenant=tenant)
        seconds = math.floor(wait_s) + 1
        message = f"tenant {tenant!r} is at its limit of {amount} ({limit}); try again in {seconds}s"
        raise Rejected.for_now(Code.RESOURCE_EXHAUSTED, message, "quota", min(seconds, _MAX_RETRY_AFTER_S))


def _counts(request: Request) -> bool:
    return request.is_inference and request.prefills


def _key(tenant: str) -> str:
    """The tenant's name, or a hash of one that is too long or too odd to keep and to send."""
    if len(tenant) <= _MAX_NAME_CHARS and tenant.isprintable():
        return tenant
    return hashlib.sha256(tenant.encode(errors="surrogatepass")).hexdigest()
