"""In a large pool, finds the few endpoints that can win a pick, so that only those are scored.

A request is cheap where its prompt is cached, or where there is little to wait for. An index gives the first kind,
and a rough ranking the second. A few more are drawn at random, for whatever the ranking overlooks.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from epp.plugin import Context, Endpoint, Observer, Request
from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.estimate import RequestEstimate
from epp.plugins.cost.holders import Holders
from epp.plugins.cost.model import CostModel
from epp.plugins.cost.prediction import rough_cost

_WITH_HITS, _LEAST_LOADED, _AT_RANDOM = 6, 4, 1
_SHORT, _LONG = 0.4, 2.0
"""The pool is ranked for prompts of these two lengths, as multiples of the mean. A short prompt avoids a backlog,
and a long one avoids answers that it would stall."""
_RANKED_PER_PICK = 8
"""One ranking of N endpoints serves N divided by this many picks, so a pick's work does not grow with the pool."""
_RANKING_S, _RANKED_PER_S = 0.5, 400
"""With few picks, a ranking is kept for this long, or for longer if the pool is too large to rank so often."""
_INDEXED_PER_PICK = 4096
"""Caches that were filled before the index was needed are added to it over several picks."""


@dataclass(slots=True)
class _Ranking:
    made_at: float
    best: list[EndpointLoad]
    runners_up: list[EndpointLoad]
    """The best is last. Each pick takes one, in place of the endpoint that the pick before it filled."""


class Shortlist(Observer):
    def __init__(self, model: CostModel, context: Context) -> None:
        self._model = model
        self._clock, self._random = context.clock, context.rng.random
        self._index = Holders()
        self._indexed: dict[Endpoint, EndpointLoad] = {}
        self._offered: Sequence[Endpoint] = ()
        self._allowed: Collection[Endpoint] = ()
        """The same, as a set."""
        self._rankings: dict[float, _Ranking] = {}

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._offered, self._allowed, self._rankings = (), (), {}
        if load := self._indexed.pop(endpoint, None):
            load.memory.cache.leave()

    def shortlist(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        model = self._model
        # For these requests the cost has terms that neither the index nor the ranking knows of.
        special = request.response_id or request.target_model in model.adapters
        if special or not self._index_caches():
            return endpoints
        if endpoints is not self._offered:
            self._offered, self._allowed, self._rankings = endpoints, set(endpoints), {}
        estimate = model.estimate(request)
        chosen = self._with_hits(estimate)
        for load in self._least_loaded(estimate):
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

    def _least_loaded(self, estimate: RequestEstimate) -> list[EndpointLoad]:
        model, now = self._model, self._clock()
        typical_tokens = model.lengths.prompt_tokens.value
        length = _LONG if estimate.prompt_tokens > typical_tokens else _SHORT
        cost, ranking = rough_cost(model, length * typical_tokens, now), self._rankings.get(length)
        kept_s = max(_RANKING_S, len(self._offered) / _RANKED_PER_S)
        if ranking and ranking.runners_up and now - ranking.made_at < kept_s:
            ranking.best = sorted([*ranking.best, ranking.runners_up.pop()], key=cost)[:_LEAST_LOADED]
        else:
            order = sorted(map(model.loads.__getitem__, self._offered), key=cost)
            runners_up = order[_LEAST_LOADED : _LEAST_LOADED + len(order) // _RANKED_PER_PICK]
            ranking = self._rankings[length] = _Ranking(now, order[:_LEAST_LOADED], runners_up[::-1])
        return ranking.best

    def _with_hits(self, estimate: RequestEstimate) -> dict[Endpoint, None]:
        """Those with the longest hits. A batch goes by its first prompt."""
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
