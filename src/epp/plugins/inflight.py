"""Upstream's scorers of the requests and tokens that are in flight."""

from collections.abc import Sequence

from pydantic import NonNegativeInt

from epp.plugin import Context, Endpoint, Params, Request, register
from epp.plugins.params import Fraction
from epp.plugins.prefix.producers import load_producer


class ActiveRequestParams(Params):
    idle_threshold: NonNegativeInt = 0
    max_busy_score: Fraction = 1
    in_flight_load_producer_name: str = ""


@register("active-request-scorer")
class ActiveRequestScorer:
    """Prefers the fewest requests in flight."""

    def __init__(self, params: ActiveRequestParams, context: Context) -> None:
        self._idle = params.idle_threshold
        self._busy_score = params.max_busy_score
        if params.in_flight_load_producer_name:
            # Every producer counts the same requests, so only the name needs checking.
            load_producer(context, params.in_flight_load_producer_name)

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        counts = [e.inflight for e in endpoints]
        most = max(counts)
        return [1.0 if count <= self._idle else self._busy_score * (most - count) / most for count in counts]


class TokenLoadParams(Params):
    queue_threshold_tokens: int = 4194304
    in_flight_load_producer_name: str = ""


@register("token-load-scorer")
class TokenLoadScorer:
    """Prefers the fewest tokens in flight."""

    def __init__(self, params: TokenLoadParams, context: Context) -> None:
        self._load = load_producer(context, params.in_flight_load_producer_name)
        limit = params.queue_threshold_tokens
        self._limit = limit if limit > 0 else TokenLoadParams().queue_threshold_tokens

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        tokens, added = self._load.tokens, self._load.uncached(request, endpoints)
        return [
            1 - min(1.0, (tokens.get(e, 0) + more) / self._limit)
            for e, more in zip(endpoints, added, strict=True)
        ]
