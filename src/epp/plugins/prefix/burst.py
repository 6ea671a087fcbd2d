"""llm-d's burst producer: requests that arrive together with one prompt go to one endpoint.

llm-d holds every request until its window closes, and then places them all. Here each pick sees the bookings
before it, so no request waits: the first of a group is placed at once, and the rest follow it.

What waiting would reveal is guessed from the window before: how large the burst is, and whether a new prompt
is the first of a group, to be balanced against the others, or a lone one, to be left to the other scorers.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from epp.plugin import BYTES_PER_TOKEN, Context, Endpoint, Lease, Observer, Params, Request, register
from epp.plugins.prefix.index import PrefixIndex, block_hashes, seed_of
from epp.plugins.prefix.producers import Match

_DEFAULT_MAX_BLOCKS = 2048
_MAX_REQUESTS = 100_000
_MAX_INDEXED_BLOCKS = 32_768
"""For each endpoint, in one window."""
_MIN_REPEATED_SHARE = 0.25
"""A window in which this share of the requests repeat an earlier prompt is a burst of groups."""


def _checked_limit(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError(f"should be at least 1, or -1 for no limit, not {value}")
    return value


Limit = Annotated[int, AfterValidator(_checked_limit)]


class BurstParams(Params):
    window_duration_ms: int = Field(default=100, ge=1, le=10_000)
    max_per_replica: Limit = -1
    block_size_tokens: PositiveInt = 64
    max_prefix_tokens_to_match: NonNegativeInt = 0
    min_colocate_blocks: NonNegativeInt = 0
    max_batch_size: Limit = 1000
    balance_by: Literal["requests", "tokens"] = "requests"

    @model_validator(mode="after")
    def _matches_a_block(self) -> Self:
        if 0 < self.max_prefix_tokens_to_match < self.block_size_tokens:
            raise ValueError("maxPrefixTokensToMatch is under one block; give 0, or at least blockSizeTokens")
        return self


@dataclass(slots=True)
class _Window:
    closes_at: float = -math.inf
    requests: int = 0
    groups: dict[int, Counter[Endpoint]] = field(default_factory=dict)
    """Where the requests of each prompt went, by its last hash."""
    load: Counter[Endpoint] = field(default_factory=Counter)
    """In requests or in blocks, as `balanceBy` says."""
    index: PrefixIndex = field(default_factory=PrefixIndex)

    @property
    def has_groups(self) -> bool:
        return self.requests - len(self.groups) >= max(1, _MIN_REPEATED_SHARE * self.requests)


@dataclass(slots=True)
class BurstMatch(Match):
    """A full match on the endpoints that the request should go to, and none on the others."""

    choose: Callable[[Match, Sequence[Endpoint]], Sequence[Endpoint]]

    def ratios(self, endpoints: Sequence[Endpoint]) -> list[float]:
        chosen = set(self.choose(self, endpoints)) if self.hashes else set()
        return [float(e in chosen) for e in endpoints]


@register("burst-prefix-cache-producer")
class BurstProducer(Observer):
    """Keeps together the requests of one burst that share a prompt, and balances the groups."""

    def __init__(self, params: BurstParams, context: Context) -> None:
        if "window_duration_ms" in params.model_fields_set:
            context.warn("delays no request: each follows the earlier ones of its window", "windowDurationMs")
        if params.min_colocate_blocks:
            context.warn("an endpoint's even share is judged from the burst before", "minColocateBlocks")
        self._params = params
        self._clock = context.clock
        self._block_bytes = params.block_size_tokens * BYTES_PER_TOKEN
        self._max_blocks = (
            params.max_prefix_tokens_to_match // params.block_size_tokens or _DEFAULT_MAX_BLOCKS
        )
        self._max_requests = (
            min(params.max_batch_size, _MAX_REQUESTS) if params.max_batch_size > 0 else _MAX_REQUESTS
        )
        self._max_per_endpoint = params.max_per_replica if params.max_per_replica > 0 else math.inf
        self._window = _Window()
        self._expects_groups = True
        self._last_load: Counter[Endpoint] = Counter()

    def match(self, request: Request) -> BurstMatch:
        found: BurstMatch | None = request.state.get(self)
        if found is None:
            window, hashes = self._open_window(), []
            if window.requests < self._max_requests:
                prompt = b"\0".join(request.prompts)
                hashes = block_hashes(
                    prompt, self._block_bytes, seed_of(request), self._max_blocks, partial=True
                )
            found = BurstMatch(hashes, self._block_bytes, window.index.match(hashes), self._choose)
            request.state[self] = found
        return found

    def _open_window(self) -> _Window:
        if (now := self._clock()) >= (window := self._window).closes_at:
            if window.requests > 1:
                self._expects_groups, self._last_load = window.has_groups, window.load
            self._window = _Window(now + self._params.window_duration_ms / 1000)
        return self._window

    def _choose(self, match: Match, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """The endpoints that are best for the burst. The other scorers decide among them."""
        window = self._window
        if group := window.groups.get(match.hashes[-1]):
            with_room = [e for e in endpoints if group[e] < self._max_per_endpoint]
            return [e for e in with_room if group[e]] or self._least_loaded(with_room or endpoints)
        least_blocks = self._params.min_colocate_blocks or math.inf
        if sharing := [e for e in endpoints if match.held.get(e, 0) >= least_blocks]:
            so_far = sum(window.load[e] for e in endpoints) + self._load_of(match, 0)
            even_share = max(so_far, sum(self._last_load[e] for e in endpoints)) / len(endpoints)
            if under := [e for e in sharing if window.load[e] < even_share]:
                longest = max(match.held[e] for e in under)
                return self._least_loaded([e for e in under if match.held[e] == longest])
            return self._least_loaded(endpoints)
        if window.requests and (self._expects_groups or window.has_groups):
            return self._least_loaded(endpoints)
        return ()

    def _least_loaded(self, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        load = self._window.load
        least = min((load[e] for e in endpoints), default=0)
        return [e for e in endpoints if load[e] == least]

    def _load_of(self, match: Match, held_blocks: int) -> int:
        return len(match.hashes) - held_blocks if self._params.balance_by == "tokens" else 1

    def booked(self, lease: Lease) -> None:
        match, window, endpoint = self.match(lease.request), self._window, lease.endpoint
        if match.hashes and lease.stage in ("", "prefill"):
            window.requests += not lease.stage
            window.groups.setdefault(match.hashes[-1], Counter())[endpoint] += 1
            window.load[endpoint] += self._load_of(match, match.held.get(endpoint, 0))
            window.index.endpoint_added(endpoint)
            window.index.add(endpoint, match.hashes, _MAX_INDEXED_BLOCKS)

    def forwarded(self, lease: Lease) -> None:
        lease.request.state.pop(self, None)

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._window.index.endpoint_removed(endpoint)
