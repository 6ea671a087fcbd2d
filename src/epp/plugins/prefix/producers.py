"""Upstream's two data producers: the approximate prefix index, and the count of tokens in flight.

A producer does its work when a plugin first asks it about a request, so producers need no order to run in.
Each has llm-d's behaviour, and a subclass with GIE's.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, Protocol, runtime_checkable

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from epp.plugin import (
    BYTES_PER_TOKEN,
    CacheMatch,
    Context,
    Endpoint,
    Lease,
    Observer,
    Outcome,
    Params,
    ReplicatedState,
    Request,
    register,
)
from epp.plugins.params import LOAD_PRODUCER, PREFIX_PRODUCER
from epp.plugins.prefix.index import PrefixIndex, block_hashes, seed_of

_DEFAULT_CAPACITY = 31250
_MAX_TUNED_CAPACITY = 1_000_000
"""Caps the block count that a model server reports, which would otherwise decide the picker's memory use."""
_MAX_BATCH_BLOCKS = 8192
"""Only this much of a batch is hashed, so that a huge one cannot delay other requests' tokens."""


class PrefixMatch(Protocol):
    """What a prefix producer knows of one request."""

    @property
    def held(self) -> Mapping[Endpoint, object]:
        """Its keys are the endpoints that have cached any of the prompt."""

    @property
    def block_tokens(self) -> int:
        """The size of a block."""

    def ratios(self, endpoints: Sequence[Endpoint]) -> list[float]:
        """How well each of the candidates matches, from 0 to 1."""

    def tokens(self, endpoint: Endpoint) -> int:
        """The number of prompt tokens that the endpoint has cached."""

    def pullable_tokens(self, endpoint: Endpoint) -> int:
        """Those of them that it could send to another pod."""


@runtime_checkable
class PrefixSource(Protocol):
    """The approximate, the precise or the burst producer."""

    def match(self, request: Request) -> PrefixMatch: ...


@dataclass(slots=True)
class Match:
    """The `PrefixMatch` of an index: a request's block hashes, and how many of them each endpoint has cached."""

    hashes: Sequence[int]
    block_bytes: int
    held: dict[Endpoint, int]
    """Matched blocks by endpoint. Endpoints with none are left out."""

    @property
    def block_tokens(self) -> int:
        return max(1, self.block_bytes // BYTES_PER_TOKEN)

    def ratios(self, endpoints: Sequence[Endpoint]) -> list[float]:
        """The share of the prompt that each endpoint has cached."""
        held, total = self.held, len(self.hashes)
        return [held[e] / total if e in held else 0.0 for e in endpoints]

    def tokens(self, endpoint: Endpoint) -> int:
        return self.held.get(endpoint, 0) * self.block_bytes // BYTES_PER_TOKEN

    def pullable_tokens(self, endpoint: Endpoint) -> int:
        return self.tokens(endpoint)


class PrefixParams(Params):
    auto_tune: bool = True
    block_size_tokens: NonNegativeInt | None = Field(default=None, description="The default is 16.")
    block_size: NonNegativeInt | None = Field(default=None, description="Bytes in GIE, tokens in llm-d.")
    max_prefix_blocks_to_match: NonNegativeInt = 2048
    max_prefix_tokens_to_match: NonNegativeInt = 131072
    lru_capacity_per_server: NonNegativeInt = _DEFAULT_CAPACITY

    min_block_bytes: ClassVar[int] = 64 * BYTES_PER_TOKEN

    def block_sizes(self) -> dict[str, int | None]:
        """The parameters that can set the block size, in order of precedence, with their values in bytes."""
        given = {"blockSizeTokens": self.block_size_tokens, "blockSize": self.block_size}
        return {name: tokens and tokens * BYTES_PER_TOKEN for name, tokens in given.items()}

    def block_bytes(self) -> int:
        return next(filter(None, self.block_sizes().values()), 16 * BYTES_PER_TOKEN)


def _warn_of_overridden(params: PrefixParams, context: Context) -> None:
    """Notes each parameter whose value gives way to another parameter, a minimum or auto-tuning."""
    tuned = "applies only until a model server reports its own; set autoTune: false to keep it"
    if sizes := [name for name, size in params.block_sizes().items() if size]:
        for name in sizes[1:]:
            context.warn(f"has no effect, because {sizes[0]} is set", name)
        if params.block_bytes() < params.min_block_bytes:
            context.warn(
                f"is raised to {params.min_block_bytes // BYTES_PER_TOKEN} tokens, as in llm-d", sizes[0]
            )
        elif params.auto_tune:
            context.warn(tuned, sizes[0])
    if params.auto_tune and "lru_capacity_per_server" in params.model_fields_set:
        context.warn(tuned, "lruCapacityPerServer")
    if params.max_prefix_tokens_to_match and "max_prefix_blocks_to_match" in params.model_fields_set:
        context.warn("has no effect unless maxPrefixTokensToMatch is 0", "maxPrefixBlocksToMatch")


@register(PREFIX_PRODUCER)
class PrefixProducer(Observer):
    """Remembers which blocks of which prompts each endpoint was sent."""

    state_format = "prefix-blocks/1"
    _hashes_partial_block = True

    def __init__(self, params: PrefixParams, context: Context) -> None:
        _warn_of_overridden(params, context)
        self._index = context.shared((PrefixIndex, context.name), PrefixIndex)
        self._unconfirmed: dict[Lease, list[int]] = {}
        """The blocks that each request added. They are removed again if the engine refuses or fails it."""
        self._auto_tune = params.auto_tune
        self._capacity = params.lru_capacity_per_server or _DEFAULT_CAPACITY
        self._max_blocks = params.max_prefix_blocks_to_match
        self._max_bytes = params.max_prefix_tokens_to_match * BYTES_PER_TOKEN
        self._block_bytes = params.block_bytes()
        self._min_block_bytes = params.min_block_bytes

    def match(self, request: Request) -> Match:
        """Looks the request up in the index. The result is kept on the request, so it is hashed once."""
        found: Match | None = request.state.get(self)
        if found is None:
            found = request.state[self] = self._look_up(request)
        return found

    def _look_up(self, request: Request) -> Match:
        size = self._block_bytes
        if self._auto_tune:
            scraped = next(filter(None, (e.metrics.block_size for e in self._index.endpoints)), 0)
            size = scraped * BYTES_PER_TOKEN if scraped > 0 else size
        size = max(size, self._min_block_bytes)
        limit = max(1, self._max_bytes // size) if self._max_bytes else self._max_blocks
        seed = seed_of(request)
        prompts = self._prompts(request)
        if len(prompts) == 1:
            hashes = block_hashes(prompts[0], size, seed, limit, self._hashes_partial_block)
            return Match(hashes, size, self._index.match(hashes))
        batch: list[int] = []
        held: Counter[Endpoint] = Counter()
        for prompt in islice(prompts, _MAX_BATCH_BLOCKS):
            hashes = block_hashes(prompt, size, seed, limit, self._hashes_partial_block)
            held.update(self._index.match(hashes))
            batch += hashes
            if len(batch) >= _MAX_BATCH_BLOCKS:
                break
        return Match(batch, size, held)

    def _prompts(self, request: Request) -> Sequence[bytes]:
        return request.prompts

    def booked(self, lease: Lease) -> None:
        match, endpoint = self.match(lease.request), lease.endpoint
        if not match.hashes or lease.stage not in ("", "prefill"):
            return
        tuned = self._auto_tune and min(max(endpoint.metrics.num_blocks or 0, 0), _MAX_TUNED_CAPACITY)
        self._unconfirmed[lease] = self._index.add(endpoint, match.hashes, tuned or self._capacity)

    def forwarded(self, lease: Lease) -> None:
        # A shared system prompt puts every endpoint of the pool in the match.
        if (match := lease.request.state.get(self)) and len(match.held) > 1:
            match.held = {lease.endpoint: match.held[lease.endpoint]} if lease.endpoint in match.held else {}

    def first_token(self, lease: Lease) -> None:
        self._unconfirmed.pop(lease, None)

    def released(self, lease: Lease) -> None:
        added = self._unconfirmed.pop(lease, None)
        if added and lease.outcome not in (Outcome.COMPLETED, Outcome.ABORTED, Outcome.UNSEEN):
            self._index.remove(lease.endpoint, added)

    def cache_match(self, request: Request, endpoint: Endpoint) -> CacheMatch | None:
        match = self.match(request)
        if not match.hashes:
            return None
        held = match.held.get(endpoint, 0)
        return CacheMatch({"gpu": match.tokens(endpoint)}, held * match.block_bytes, held / len(match.hashes))

    def cache_blocks(self) -> int:
        return len(self._index)

    def export_state(self, request: Request, endpoints: Sequence[Endpoint]) -> ReplicatedState:
        match = self.match(request)
        held = [match.held.get(endpoint, 0) for endpoint in endpoints]
        return ReplicatedState(
            {"block_bytes": match.block_bytes, "hashes": match.hashes, "held_blocks": held}, endpoints
        )

    def import_state(self, request: Request, state: ReplicatedState, age_s: float) -> None:
        held = {e: blocks for e, blocks in zip(state.endpoints, state.data["held_blocks"], strict=True) if e}
        request.state[self] = Match(state.data["hashes"], state.data["block_bytes"], held)


class GiePrefixParams(PrefixParams):
    hash_block_size: NonNegativeInt | None = Field(
        default=None, description="GIE 0.5's block size, in bytes."
    )
    max_prefix_blocks_to_match: NonNegativeInt = 256
    max_prefix_tokens_to_match: NonNegativeInt = 0

    min_block_bytes: ClassVar[int] = 1

    def block_sizes(self) -> dict[str, int | None]:
        return super().block_sizes() | {"blockSize": self.block_size, "hashBlockSize": self.hash_block_size}


class GiePrefixProducer(PrefixProducer):
    """As in GIE: only whole blocks are hashed, and a batch counts as one prompt."""

    _hashes_partial_block = False

    def __init__(self, params: GiePrefixParams, context: Context) -> None:
        super().__init__(params, context)
        self._max_blocks = self._max_blocks or GiePrefixParams().max_prefix_blocks_to_match

    def _prompts(self, request: Request) -> Sequence[bytes]:
        return request.prompts if len(request.prompts) < 2 else [b" ".join(request.prompts)]


class LoadParams(Params):
    add_estimated_output_tokens: bool = False
    output_ratio: NonNegativeFloat = 1.5
    max_estimated_output_tokens: NonNegativeInt | None = None
    prefix_match_info_producer_name: str = ""


@dataclass(slots=True)
class _BookedTokens:
    """The tokens that one lease counts for, by when they stop counting."""

    until_first_token: int
    until_end: int


@register(LOAD_PRODUCER)
class LoadProducer(Observer):
    """Counts the tokens that each endpoint has been sent and has yet to work through."""

    def __init__(self, params: LoadParams, context: Context) -> None:
        if not params.add_estimated_output_tokens:
            given = params.model_dump(by_alias=True, exclude_unset=True)
            for parameter in ("outputRatio", "maxEstimatedOutputTokens"):
                if parameter in given:
                    context.warn("has no effect unless addEstimatedOutputTokens is true", parameter)
        self._params = params
        self._plugins = context.plugins
        name = params.prefix_match_info_producer_name
        self._prefix = prefix_producer(context, name) if name else None
        self._booked: dict[Lease, _BookedTokens] = context.shared((_BookedTokens, context.name), dict)
        self.tokens: Counter[Endpoint] = context.shared((LoadProducer, context.name), Counter)

    def uncached(self, request: Request, endpoints: Sequence[Endpoint]) -> list[int]:
        """The tokens that the request would add to each endpoint's prefill work."""
        tokens = input_tokens(request)
        default = self._plugins.get(PREFIX_PRODUCER)
        prefix = self._prefix or (default if isinstance(default, PrefixProducer) else None)
        if prefix is None:
            return [tokens] * len(endpoints)
        match = prefix.match(request)
        return [max(0, tokens - match.tokens(e)) if e in match.held else tokens for e in endpoints]

    def tokens_in_flight(self, lease: Lease) -> int:
        booked = self._booked.get(lease)
        return booked.until_first_token + booked.until_end if booked else 0

    def _tokens_of(self, lease: Lease) -> _BookedTokens:
        params, request = self._params, lease.request
        (uncached,) = self.uncached(request, [lease.endpoint])
        if not params.add_estimated_output_tokens:
            return _BookedTokens(uncached, 0)
        estimate = int(params.output_ratio * input_tokens(request) + 0.5)
        caps = (request.max_tokens, params.max_estimated_output_tokens)
        return _BookedTokens(uncached, min([estimate, *(max(0, cap) for cap in caps if cap is not None)]))

    def booked(self, lease: Lease) -> None:
        booked = self._booked[lease] = self._tokens_of(lease)
        self._add(lease.endpoint, booked.until_first_token + booked.until_end)

    def first_token(self, lease: Lease) -> None:
        booked = self._booked[lease]
        self._add(lease.endpoint, -booked.until_first_token)
        booked.until_first_token = 0

    def released(self, lease: Lease) -> None:
        booked = self._booked.pop(lease)
        self._add(lease.endpoint, -booked.until_first_token - booked.until_end)

    def _add(self, endpoint: Endpoint, change: int) -> None:
        self.tokens[endpoint] += change
        if not self.tokens[endpoint]:
            del self.tokens[endpoint]


class GieLoadProducer(LoadProducer):
    """As in GIE: a request counts for its body and an estimated output, whatever is cached, until it ends."""

    def __init__(self, context: Context) -> None:
        super().__init__(LoadParams(), context)

    def uncached(self, request: Request, endpoints: Sequence[Endpoint]) -> list[int]:
        return [0] * len(endpoints)

    def _tokens_of(self, lease: Lease) -> _BookedTokens:
        tokens = max(1, lease.request.body_bytes // BYTES_PER_TOKEN)
        return _BookedTokens(0, tokens + int(1.5 * tokens + 0.5))


def input_tokens(request: Request) -> int:
    """Estimates the tokens in a request's prompts from their length, rounding each up."""
    sizes = map(len, request.prompts) if request.prompts else [request.prompt_bytes]
    return sum(-(-size // BYTES_PER_TOKEN) for size in sizes)


def prefix_producer(context: Context, name: str) -> PrefixSource:
    """The prefix producer of that name. For an empty name the default one, which the loader adds if need be."""
    return context.plugin(name or PREFIX_PRODUCER, PrefixSource, f"an {PREFIX_PRODUCER} or its like")


def load_producer(context: Context, name: str) -> LoadProducer:
    """The load producer of that name. For an empty name the default one, which the loader adds if need be."""
    return context.plugin(name or LOAD_PRODUCER, LoadProducer, f"an {LOAD_PRODUCER}")
