"""Turns a booking into a `Booked` event, and that back into a request which the policy need not read."""

from collections.abc import Mapping, Sequence

from epp.apis.parse import set_api
from epp.core.types import Endpoint, Request
from epp.plugin import Observer
from epp.plugins.cost.cache_model import PromptHashes
from epp.plugins.cost.estimate import RequestEstimate
from epp.plugins.cost.model import CostModel
from epp.plugins.prefix.producers import Match, PrefixProducer
from epp.replication.messages import (
    MAX_BLOCKS,
    MAX_COUNT,
    MAX_NAME,
    MAX_PARTS,
    Blocks,
    Booked,
    Claim,
    Keys,
    place_of,
)


def describe(serial: int, request: Request, stages: Mapping[str, Endpoint]) -> Booked:
    """`stages` begins with the destination. Nothing is hashed again: the policy left its work on the request."""
    chains: list[Keys] = []
    cached: dict[Endpoint, int] = {}
    matches: list[tuple[str, Match]] = []
    for owner, state in request.state.items():
        if isinstance(owner, CostModel):
            chains = [Keys(chain.keys, chain.sizes) for chain in state.hashes[:MAX_PARTS]]
            cached = _cached_bytes(owner, state, stages)
        elif isinstance(owner, PrefixProducer) and len(matches) < MAX_PARTS:
            matches.append((owner.name, state))
    claims = [
        Claim(_name(stage), place_of(e), cached.get(e), [match.held.get(e, 0) for _, match in matches])
        for stage, e in stages.items()
    ]
    return Booked(
        serial,
        claims[:MAX_PARTS],
        request.api,
        _name(request.target_model),
        request.body_bytes,
        request.prompt_bytes,
        len(request.prompts),
        plausible(request.max_tokens),
        request.tokenized,
        request.has_media,
        chains,
        [Blocks(name, match.block_bytes, list(match.hashes[:MAX_BLOCKS])) for name, match in matches],
    )


def rebuild(event: Booked, claims: Mapping[Endpoint, Claim], observers: Sequence[Observer]) -> Request:
    """A plugin that the sender's config lacks finds no blocks, and still counts the request."""
    request = Request(
        body_bytes=event.body_bytes,
        model=event.model,
        target_model=event.model,
        tokenized=event.tokenized,
        has_media=event.has_media,
        max_tokens=event.max_tokens,
        remote_bytes=event.prompt_bytes,
    )
    set_api(request, event.api)
    for observer in observers:
        if isinstance(observer, CostModel):
            _fill_reading(observer, observer.estimate(request), event, claims)
        elif isinstance(observer, PrefixProducer):
            for i, blocks in enumerate(event.blocks):
                if blocks.plugin == observer.name:
                    held = {e: sum(claim.held_blocks[i : i + 1]) for e, claim in claims.items()}
                    request.state[observer] = Match(blocks.hashes, blocks.block_bytes, held)
    return request


def plausible(count: int | None) -> int | None:
    """Clients and model servers may send any number."""
    return count if count is not None and 0 <= count <= MAX_COUNT else None


def _name(text: str) -> str:
    # JSON can spell half a surrogate pair, and MessagePack cannot.
    return text[:MAX_NAME].encode(errors="replace").decode()


def _cached_bytes(
    model: CostModel, estimate: RequestEstimate, stages: Mapping[str, Endpoint]
) -> dict[Endpoint, int]:
    return {
        endpoint: round(tokens * estimate.bytes_per_token)
        for endpoint in stages.values()
        if (load := model.loads.get(endpoint)) and (tokens := estimate.remembered_match(load)) is not None
    }


def _fill_reading(
    model: CostModel, estimate: RequestEstimate, event: Booked, claims: Mapping[Endpoint, Claim]
) -> None:
    estimate.sequences = event.prompts or 1
    for keys in event.chains:
        hashes = PromptHashes(b"", 0)
        hashes.keys, hashes.sizes = keys.keys, keys.sizes
        estimate.hashes.append(hashes)
    cached = {
        load: min((claim.cached_bytes or 0) / estimate.bytes_per_token, estimate.prompt_tokens - 1)
        for endpoint, claim in claims.items()
        if (load := model.loads.get(endpoint))
    }
    estimate.remember_matches(list(cached), list(cached.values()))
