"""The saturation detector that counts what is in flight. It is also a filter, where a profile lists it."""

from collections.abc import Sequence
from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from epp.plugin import Context, Endpoint, Params, Request, register
from epp.plugins.prefix.producers import load_producer


class ConcurrencyParams(Params):
    max_concurrency: PositiveInt = 100
    max_token_concurrency: PositiveInt = 1_000_000
    concurrency_mode: Literal["requests", "tokens", "hybrid"] = "requests"
    headroom: NonNegativeFloat = 0
    in_flight_load_producer_name: str = ""


@register("concurrency-detector")
class ConcurrencyDetector:
    """Judges by the requests or tokens that this picker has in flight."""

    def __init__(self, params: ConcurrencyParams, context: Context) -> None:
        self._params = params
        self._by_requests = params.concurrency_mode != "tokens"
        self._by_tokens = params.concurrency_mode != "requests"
        producer = params.in_flight_load_producer_name
        self._tokens = load_producer(context, producer).tokens if self._by_tokens or producer else {}

    def _counts(self, endpoint: Endpoint) -> tuple[int, int]:
        """The endpoint's requests and tokens in flight. What the mode does not count is 0."""
        return endpoint.inflight * self._by_requests, self._tokens.get(endpoint, 0) * self._by_tokens

    def saturation(self, endpoints: Sequence[Endpoint]) -> float:
        if not endpoints:
            return 1.0
        # Integers until the last step, so that a pool exactly at its limit gives exactly 1.
        max_requests, max_tokens = self._params.max_concurrency, self._params.max_token_concurrency
        used = sum(max(r * max_tokens, t * max_requests) for r, t in map(self._counts, endpoints))
        return used / (len(endpoints) * max_requests * max_tokens)

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        max_requests = int(self._params.max_concurrency * (1 + self._params.headroom))
        max_tokens = int(self._params.max_token_concurrency * (1 + self._params.headroom))
        counts = zip(endpoints, map(self._counts, endpoints), strict=True)
        return [e for e, (requests, tokens) in counts if requests < max_requests and tokens < max_tokens]
