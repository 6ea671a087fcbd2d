"""llm-d's fairness policy for agents: the program that has been served least goes next."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from epp.plugin import Context, Lease, Observer, Outcome, Params, Ticket, register, tokens_used
from epp.plugins.flow.fairness import MAX_TENANTS, prompt_tokens

_SHORTLIST = 32
"""Only this many programs are scored for a turn: the first by whichever of the two weights is greater."""
_OUTPUT_WEIGHT = 2
_MAX_ID_CHARS = 257
"""One more than a label may have, so that a longer id is still exported as `other`."""


class ProgramParams(Params):
    strategy: Literal["las", ""] = "las"
    las_weight_service: NonNegativeFloat = 0.8
    las_weight_head_wait: NonNegativeFloat = 0.2
    las_half_life_seconds: NonNegativeFloat = 60
    eviction_ttl_seconds: NonNegativeFloat = 3600
    eviction_sweep_seconds: PositiveFloat = 300


@dataclass(slots=True)
class _Account:
    label: str
    charged_at: float
    service: float = 0.0
    """Tokens, as of `charged_at`."""
    inflight: int = 0
    turns: int = 0
    mean_wait_s: float = 0.0


@dataclass(slots=True)
class _Ledger:
    accounts: OrderedDict[int, _Account] = field(default_factory=OrderedDict)
    """By the hash of the fairness id, least recently charged first."""
    waits: float = 0.0
    squared_waits: float = 0.0
    """With `waits`: sums over the accounts' mean waits, for Jain's index."""

    def set_mean_wait(self, account: _Account, seconds: float) -> None:
        self.waits += seconds - account.mean_wait_s
        self.squared_waits += seconds**2 - account.mean_wait_s**2
        account.mean_wait_s = seconds

    def jains_index(self) -> float:
        if self.squared_waits < 1e-9:
            return 1.0
        return min(1.0, self.waits**2 / (len(self.accounts) * self.squared_waits))


@register("program-aware-fairness")
class ProgramAwareFairness(Observer):
    """Favours the fairness id with the fewest recent tokens, and then the one that has waited longest.

    A prompt is charged when it is sent, so that a burst cannot pass whole. Without `usage`, tokens are estimated.
    """

    def __init__(self, params: ProgramParams, context: Context) -> None:
        self._params = params
        self._clock = context.clock
        self._half_life_s = params.las_half_life_seconds or math.inf
        self._ledger = context.shared((_Ledger, context.name), _Ledger)
        self._service_gauge = context.gauge(
            "program_aware_attained_service_tokens", "A program's decayed tokens.", ["program_id"]
        )
        self._wait_gauge = context.gauge(
            "program_aware_avg_wait_time_milliseconds", "A program's mean wait in the queue.", ["program_id"]
        )
        self._index_gauge = context.gauge(
            "program_aware_jains_fairness_index", "Jain's index of the programs' mean waits; 1 is equal."
        )

    def due(self, ticket: Ticket, is_new: bool) -> float:
        if self._params.las_weight_service < self._params.las_weight_head_wait:
            return ticket.enqueued
        account = self._ledger.accounts.get(hash(ticket.request.fairness_id))
        if account is None or not account.service:
            return -math.inf
        # All accounts decay alike, so their order is that of their logarithms at time zero.
        service = account.service / ticket.request.tenant_weight
        return math.log2(service) + account.charged_at / self._half_life_s

    def take_turn(self, heads: Iterator[Ticket], tenants: int) -> Ticket:
        params, ledger, now = self._params, self._ledger, self._clock()
        tickets = list(islice(heads, _SHORTLIST))
        services = [
            self._service(ledger.accounts.get(hash(t.request.fairness_id)), now) / t.request.tenant_weight
            for t in tickets
        ]
        scores = [
            params.las_weight_service * (1 - service) + params.las_weight_head_wait * wait
            for service, wait in zip(_scaled(services), _scaled([-t.enqueued for t in tickets]), strict=True)
        ]
        ticket = tickets[scores.index(max(scores))]
        account = self._charge(ticket.request.fairness_id, 0)
        account.turns += 1
        mean_s = account.mean_wait_s + (now - ticket.enqueued - account.mean_wait_s) / account.turns
        ledger.set_mean_wait(account, mean_s)
        self._wait_gauge.set(1000 * mean_s, program_id=account.label)
        self._index_gauge.set(ledger.jains_index())
        return ticket

    def booked(self, lease: Lease) -> None:
        if _counts(lease):
            self._charge(lease.request.fairness_id, prompt_tokens(lease.request)).inflight += 1

    def released(self, lease: Lease) -> None:
        if not _counts(lease):
            return
        estimate, usage, tokens = prompt_tokens(lease.request), lease.usage, 0.0
        if lease.outcome not in (Outcome.MOVED, Outcome.REFUSED):
            output_tokens = tokens_used(lease).output or 0
            tokens = (usage.prompt_tokens or estimate) + _OUTPUT_WEIGHT * output_tokens
        account = self._charge(lease.request.fairness_id, tokens - estimate)
        account.inflight = max(0, account.inflight - 1)
        self._service_gauge.set(account.service, program_id=account.label)

    def _service(self, account: _Account | None, now: float) -> float:
        return account.service * math.exp2((account.charged_at - now) / self._half_life_s) if account else 0.0

    def _charge(self, fairness_id: str, tokens: float) -> _Account:
        accounts, now = self._ledger.accounts, self._clock()
        self._forget_idle(now)
        account = accounts.setdefault(key := hash(fairness_id), _Account(fairness_id[:_MAX_ID_CHARS], now))
        accounts.move_to_end(key)
        account.service, account.charged_at = max(0.0, self._service(account, now) + tokens), now
        return account

    def _forget_idle(self, now: float) -> None:
        """Drops at most two accounts for each one that is charged, so that there is never a long sweep."""
        accounts, ttl_s = self._ledger.accounts, self._params.eviction_ttl_seconds or math.inf
        for key, account in list(islice(accounts.items(), 2)):
            if len(accounts) < MAX_TENANTS and now - account.charged_at < ttl_s:
                return
            if len(accounts) < MAX_TENANTS and account.inflight:
                accounts.move_to_end(key)
                continue
            self._ledger.set_mean_wait(accounts.pop(key), 0.0)
            self._service_gauge.remove(program_id=account.label)
            self._wait_gauge.remove(program_id=account.label)


def _counts(lease: Lease) -> bool:
    """Another replica's request does not name its program, and would be charged to the default one."""
    return not lease.stage and lease.request.remote_bytes is None


def _scaled(values: Sequence[float]) -> list[float]:
    """From 0 for the least to 1 for the greatest. If all are equal, 0.5."""
    low, span = min(values), max(values) - min(values)
    return [(value - low) / span if span else 0.5 for value in values]
