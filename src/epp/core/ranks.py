"""Sends a request to one of the data-parallel ranks behind a port. Each rank is an endpoint, named by a header.

The header goes wherever the request goes: to a fallback, and through a sidecar to a prefill server. A server that
lacks the rank answers 400. So all the endpoints of a route must have the same rank, and a port without ranks has 0.
"""

import math
from collections.abc import Sequence

from epp.core.datastore import Datastore
from epp.core.events import Observer
from epp.core.types import Clock, Endpoint, Lease, Request, Route

RANK_HEADER = "x-data-parallel-rank"
_MAX_REFUSALS = 3
_UNNAMED_S = 30.0


def of_clients_rank(request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
    """The endpoints that will serve a request whose client names a rank itself. All of them, if none has it."""
    if (named := request.headers.get(RANK_HEADER)) is None:
        return endpoints
    return [e for e in endpoints if str(e.rank or 0) == named.strip()] or endpoints


class RankNamer(Observer):
    """Also watches for a rank that is gone. After scaling down, vLLM still shows it in metrics, but refuses it."""

    def __init__(self, store: Datastore, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._refusals: dict[Endpoint, int] = {}
        """Answers of 400 in a row."""
        self._unnamed_until: dict[Endpoint, float] = {}
        """Until then its requests go without the header, and the server picks a rank."""
        self._answering: dict[Endpoint, set[Lease]] = {}
        """Responses that began well and are still open. They show that the rank is there."""
        store.subscribe(self)

    def name_rank(self, request: Request, route: Route) -> None:
        """Sets the header, and moves the route's other endpoints to the destination's rank."""
        first = route.targets[0]
        rank = first.rank or 0
        if len(route.targets) > 1:
            alike = filter(None, (self._sibling(endpoint, rank) for endpoint in route.targets))
            route.targets = list(dict.fromkeys(alike))
        if first.rank is None or not request.is_inference or RANK_HEADER in request.headers:
            return
        stages = {stage: found for stage, e in route.stages.items() if (found := self._sibling(e, rank))}
        if len(stages) == len(route.stages) and self._clock() >= self._unnamed_until.get(first, -math.inf):
            route.stages, route.headers = stages, {**route.headers, RANK_HEADER: str(rank)}

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        endpoint, request = lease.endpoint, lease.request
        ours = endpoint.rank and request.is_inference and RANK_HEADER not in request.headers
        if not ours or lease.started < self._unnamed_until.get(endpoint, -math.inf):
            return
        if lease.status < 400:
            self.endpoint_removed(endpoint)
            self._answering.setdefault(endpoint, set()).add(lease)
        elif (
            lease.status == 400
            and endpoint not in self._answering
            and endpoint in self._store.ranks(endpoint)
        ):
            self._refusals[endpoint] = self._refusals.get(endpoint, 0) + 1
            if self._refusals[endpoint] >= _MAX_REFUSALS:
                self._unnamed_until[endpoint] = self._clock() + _UNNAMED_S

    def released(self, lease: Lease) -> None:
        if leases := self._answering.get(lease.endpoint):
            leases.discard(lease)
            if not leases:
                del self._answering[lease.endpoint]

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._refusals.pop(endpoint, None)
        self._unnamed_until.pop(endpoint, None)

    def _sibling(self, endpoint: Endpoint, rank: int) -> Endpoint | None:
        ranks = self._store.ranks(endpoint)
        return ranks[rank] if rank < len(ranks) else None
