"""In a large pool, finds the few endpoints that can win a pick, so that only those are scored.

A request is cheap where its prompt is cached, or where there is little to wait for. An index gives the first kind,
and a rough ranking the second. A few more are drawn at random, for whatever the ranking overlooks.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from epp.plugin import Context, Endpoint, Observer, Request
from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.holders import Holders
from epp.plugins.cost.model import CostModel
from epp.plugins.cost.prediction import rough_cost

_WITH_HITS, _LEAST_LOADED, _AT_RANDOM = 6, 4, 1
_RANKED_PER_PICK = 8
"""The whole pool is ranked so rarely that each pick's share of the work is this many endpoints."""
_RANKING_S = 0.5
_INDEXED_PER_PICK = 4096
"""Caches that were filled before the index was needed are added to it over several picks."""


class Shortlist(Observer):
    def __init__(self, model: CostModel, context: Context) -> None:
        self._model = model
        self._clock, self._random = context.clock, context.rng.random
        self._index = Holders()
        self._indexed: dict[Endpoint, EndpointLoad] = {}
        self._ranked: Sequence[Endpoint] = ()
        """The endpoints that the ranking is of."""
        self._allowed: Collection[Endpoint] = ()
        self._ranked_at = -math.inf
        self._least_loaded: list[EndpointLoad] = []
        self._runners_up: list[EndpointLoad] = []
        """The next in the ranking, the best last. Each pick takes one, in place of the endpoint that it fills."""

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._ranked, self._allowed, self._least_loaded, self._runners_up = (), (), [], []
        if load := self._indexed.pop(endpoint, None):
            load.memory.cache.leave()

    def shortlist(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        model = self._model
        # For these requests the cost has terms that neither the index nor the ranking knows of.
        special = request.has_targets or request.response_id or request.target_model in model.adapters
        if special or not self._index_caches():
            return endpoints
        least_loaded = self._rank(endpoints)
        chosen = self._with_hits(request)
        for load in least_loaded:
            chosen[load.endpoint] = None
        for _ in range(_AT_RANDOM):
            chosen[endpoints[int(self._random() * len(endpoints))]] = None
        return list(chosen)

    def _index_caches(self) -> bool:
        """Goes on with adding caches to the index. Returns whether it has them all."""
        loads, room = self._model.loads, _INDEXED_PER_PICK
        if len(self._indexed) < len(loads):
            for endpoint, load in loads.items():
                if endpoint not in self._indexed and room > 0:
                    (cache := load.memory.cache).join(self._index, endpoint)
                    self._indexed[endpoint] = load
                    room -= len(cache.pins) + len(cache.free)
        return len(self._indexed) == len(loads)

    def _rank(self, endpoints: Sequence[Endpoint]) -> list[EndpointLoad]:
        model, now = self._model, self._clock()
        cost = rough_cost(model, now)
        if endpoints is self._ranked and self._runners_up and now - self._ranked_at < _RANKING_S:
            best = sorted([*self._least_loaded, self._runners_up.pop()], key=cost)
        else:
            best = sorted(map(model.loads.__getitem__, endpoints), key=cost)
            self._runners_up = best[_LEAST_LOADED : _LEAST_LOADED + len(best) // _RANKED_PER_PICK][::-1]
            if endpoints is not self._ranked:
                self._ranked, self._allowed = endpoints, set(endpoints)
            self._ranked_at = now
        self._least_loaded = best[:_LEAST_LOADED]
        return self._least_loaded

    def _with_hits(self, request: Request) -> dict[Endpoint, None]:
        """Those with the longest hits. A batch goes by its first prompt."""
        estimate = self._model.estimate(request)
        chosen: dict[Endpoint, None] = {}
        for holders in estimate.hashes[0].holders(self._index) if estimate.hashes else ():
            if not chosen:
                estimate.holders = len(holders)
            for endpoint in islice(
                filter(self._allowed.__contains__, self._from_anywhere(holders)), _WITH_HITS
            ):
                chosen[endpoint] = None
                if len(chosen) == _WITH_HITS:
                    return chosen
        return chosen

    def _from_anywhere(self, endpoints: Sequence[Endpoint]) -> Iterator[Endpoint]:
        """All of them, round from a random start. Nothing is copied, since a whole pool may hold one prefix."""
        start = int(self._random() * len(endpoints))
        return map(endpoints.__getitem__, range(start - len(endpoints), start))
