"""llm-d's multimodal plugins: which endpoint has already encoded a request's images, sounds and videos."""

from collections import Counter
from collections.abc import Sequence

from pydantic import Field

from epp.plugin import Context, Endpoint, Lease, Observer, Params, ReplicatedState, Request, register
from epp.plugins.params import MEDIA_PRODUCER
from epp.plugins.prefix.index import PrefixIndex

_DEFAULT_CACHE_MIB = 4096
_ITEM_MIB = 2
"""What llm-d takes one item's embeddings to need in the engine."""
_MAX_CAPACITY = 100_000


class MediaParams(Params):
    cache_mib: int = Field(default=_DEFAULT_CACHE_MIB, alias="cacheSizeInMBPerServer")


@register(MEDIA_PRODUCER)
class MediaProducer(Observer):
    """Remembers the latest media that each endpoint was sent."""

    state_format = "media-items/1"

    def __init__(self, params: MediaParams, context: Context) -> None:
        self._index = context.shared((MediaProducer, context.name), PrefixIndex)
        size_mib = params.cache_mib if params.cache_mib > 0 else _DEFAULT_CACHE_MIB
        self._capacity = min(_MAX_CAPACITY, max(1, size_mib // _ITEM_MIB))
        if size_mib // _ITEM_MIB > _MAX_CAPACITY:
            context.warn(f"is lowered to {_MAX_CAPACITY * _ITEM_MIB}", "cacheSizeInMBPerServer")

    def shares(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        """The share of the request's distinct items that each endpoint holds, wherever they stand in it."""
        items = self._items(request)
        held: Counter[Endpoint] = Counter()
        for item in items:
            held.update(self._index.match([item]))
        return [held[e] / len(items) if e in held else 0.0 for e in endpoints]

    def _items(self, request: Request) -> list[int]:
        return list(dict.fromkeys(request.media_hashes))

    def booked(self, lease: Lease) -> None:
        if lease.request.media_hashes and lease.request.prefills:
            self._index.add(lease.endpoint, self._items(lease.request), self._capacity)

    def export_state(self, request: Request, endpoints: Sequence[Endpoint]) -> ReplicatedState | None:
        return ReplicatedState({"items": self._items(request)}, ()) if request.media_hashes else None

    def import_state(self, request: Request, state: ReplicatedState, age_s: float) -> None:
        request.media_hashes = [int(item) for item in state.data["items"]]


class MediaScorerParams(Params):
    producer_name: str = ""


@register("mm-embeddings-cache-scorer")
class MediaScorer:
    """Prefers the endpoint that has encoded most of the request's media."""

    def __init__(self, params: MediaScorerParams, context: Context) -> None:
        name = params.producer_name or MEDIA_PRODUCER
        self._producer = context.plugin(name, MediaProducer, f"an {MEDIA_PRODUCER}")

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        return self._producer.shares(request, endpoints)
