"""What each endpoint says that it can do: which models it has or may load, what fits, and whether it is awake."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter

from epp.core.datastore import Datastore
from epp.core.events import Observer
from epp.core.types import BYTES_PER_TOKEN, Clock, Endpoint, Lease, Request

_SPILL_MARGIN = 12
"""An adapter spills to an endpoint once its holders have this many requests more than twice that one's."""
_REFUSAL_S = 60.0
_MAX_REFUSAL_S = 3600.0
_MAX_NAMES = 256
_SIZE_MARGIN = 1.25
"""Code and most languages have more tokens to the byte than English has."""
_ANY_ADAPTER = ""
_MODELS = attrgetter("models")
_LARGE_POOL, _COMPARE_S = 32, 0.25
"""A pool this large is looked through for new lists so often, and not at every pick."""


def lacks(endpoint: Endpoint, model: str) -> bool:
    """Whether the endpoint's list of models is known, and does not have this one."""
    return bool(model) and endpoint.models is not None and model not in endpoint.models


@dataclass(slots=True)
class _Listing:
    """What the pool's lists say about one model."""

    lacking: set[Endpoint]
    holders: set[Endpoint]
    loaders: list[Endpoint]
    """Endpoints that lack it but have its base model, so that they may load it on demand."""
    max_tokens: dict[Endpoint, int]
    """Each known context length. Empty if all endpoints have the same."""
    least_max_tokens: int


class Abilities(Observer):
    def __init__(self, store: Datastore, clock: Clock, queued: Callable[[str], int]) -> None:
        self.asleep = {endpoint for endpoint in store.endpoints if endpoint.metrics.asleep}
        self._store = store
        self._clock = clock
        self._queued = queued
        self._listings: dict[str, _Listing] = {}
        self._lists: Sequence[object] = ()
        """The endpoints' lists that `_listings` were made from."""
        self._compare_at = -math.inf
        self._refusals: dict[Endpoint, dict[str, tuple[float, float]]] = {}
        """When each endpoint last answered 404 for a model that it does not list, and for how long that holds."""

    def scraped(self, endpoint: Endpoint) -> None:
        (self.asleep.add if endpoint.metrics.asleep else self.asleep.discard)(endpoint)

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self._listings.clear()

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._listings.clear()
        self.asleep.discard(endpoint)
        self._refusals.pop(endpoint, None)

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        endpoint, model = lease.endpoint, lease.request.target_model
        if (
            lease.status != 404
            or not lacks(endpoint, model)
            or self._store.find(endpoint.address, endpoint.rank) is not endpoint
        ):
            return
        # A server that will not load one of the pool's adapters is unlikely to load another.
        name = _ANY_ADAPTER if self._listing(model).holders else model
        refusals = self._refusals.setdefault(endpoint, {})
        refused_at, seconds = refusals.pop(name, (-math.inf, _REFUSAL_S / 2))
        if lease.started > refused_at:
            refused_at, seconds = self._clock(), min(_MAX_REFUSAL_S, 2 * seconds)
        refusals[name] = refused_at, seconds
        if len(refusals) > _MAX_NAMES:
            del refusals[next(key for key in refusals if key != _ANY_ADAPTER)]

    def unfit(
        self, request: Request, endpoints: Sequence[Endpoint], unwell: Collection[Endpoint]
    ) -> tuple[Collection[Endpoint], Collection[Endpoint]]:
        """The endpoints that are not to be asked for the request's model, and those that it is too long for.

        Endpoints that could load the model are asked only if its holders are all `unwell`, or far busier.
        """
        model = request.target_model
        adapter = self._adapter_listing(request) if request.adapter or ":" in model else None
        listing = adapter or self._listing(model)
        lacking: Collection[Endpoint] = listing.lacking
        # SGLang, whose spellings these are, loads no adapter on demand.
        if lacking and adapter is None:
            if holders := listing.holders.intersection(endpoints):
                loads = (max(e.inflight, 4 * (e.metrics.waiting or 0)) for e in holders if e not in unwell)
                # Requests that wait in the picker would otherwise be waiting on the holders.
                load = min(loads, default=math.inf) + self._queued(model) / len(holders)
                most = (load - _SPILL_MARGIN) / 2
                spill = [e for e in listing.loaders if e.inflight <= most] if most >= 0 else []
                lacking = listing.lacking.difference(e for e in spill if not self._refuses(e, _ANY_ADAPTER))
            else:
                lacking = {e for e in self._refusals if e in lacking and self._refuses(e, model)}
        if not (limits := listing.max_tokens) or not request.prefills:
            return lacking, ()
        tokens = max(map(len, request.prompts), default=0) / BYTES_PER_TOKEN
        tokens = tokens * (1 if request.tokenized else _SIZE_MARGIN) + (request.max_tokens or 0)
        if tokens <= listing.least_max_tokens:
            return lacking, ()
        # The size is only an estimate, so what seems to fit nowhere goes where there is most room.
        tokens = min(tokens, max((limits.get(e, math.inf) for e in endpoints if e not in lacking), default=0))
        return lacking, {endpoint for endpoint, limit in limits.items() if limit < tokens}

    def _adapter_listing(self, request: Request) -> _Listing | None:
        """For an adapter that is named as `base:adapter` or in a field of its own, if some endpoint lists it."""
        _, colon, name = request.target_model.partition(":")
        if not colon or self._listing(request.target_model).holders:
            name = ""
        listing = self._listing(name.strip() or request.adapter)
        return listing if listing.holders else None

    def _refuses(self, endpoint: Endpoint, name: str) -> bool:
        refused_at, seconds = self._refusals.get(endpoint, {}).get(name, (-math.inf, 0.0))
        return self._clock() < refused_at + seconds

    def _listing(self, model: str) -> _Listing:
        # Lists are replaced and never edited, so comparing them is nearly always a comparison of identities.
        endpoints = self._store.endpoints
        if len(endpoints) < _LARGE_POOL or self._is_time_to_compare():
            lists = list(map(_MODELS, endpoints))
            if lists != self._lists:
                self._listings.clear()
            self._lists = lists
        if model not in self._listings:
            if len(self._listings) > _MAX_NAMES:
                self._listings.clear()
            self._listings[model] = _read_lists(model, endpoints)
        return self._listings[model]

    def _is_time_to_compare(self) -> bool:
        if due := self._clock() >= self._compare_at:
            self._compare_at = self._clock() + _COMPARE_S
        return due


def _read_lists(model: str, endpoints: Sequence[Endpoint]) -> _Listing:
    holders = [e for e in endpoints if e.models and model in e.models]
    lacking = [e for e in endpoints if lacks(e, model)]
    bases: set[str] = set()
    if holders and (models := holders[0].models):
        # Not every engine names an adapter's parent. The base model is then the first in the list.
        parent = models[model].get("parent")
        bases = {parent if isinstance(parent, str) else next(iter(models))} - {model}
    limits: dict[Endpoint, int] = {}
    for endpoint in endpoints:
        for name in (model, *bases):
            limit = (endpoint.models or {}).get(name, {}).get("max_model_len")
            if type(limit) is int and limit > 0:
                limits.setdefault(endpoint, limit)
    loaders = [e for e in lacking if not bases.isdisjoint(e.models or ())]
    is_uniform = len({limits.get(e) for e in endpoints if not lacks(e, model) or e in limits}) < 2
    return _Listing(
        set(lacking), set(holders), loaders, {} if is_uniform else limits, min(limits.values(), default=0)
    )
