"""Keeps the stages of a split request close together, so that its KV cache has a short way to go."""

from collections.abc import Sequence
from typing import Literal

from epp.plugin import Context, Endpoint, Observer, Params, Request, register
from epp.plugins.params import PEER

_EXTRACTOR, _FILTER, _SCORER = "topology-extractor", "topology-affinity-filter", "topology-affinity-scorer"
_LEVELS = ("host", "rack", "zone", "region")
_APART = len(_LEVELS)
_SCORES = (1.0, 0.2, 0.05, 0.02, 0.0)
"""By distance."""


class TopologyLabels(Params):
    hostname: str = ""
    rack: str = ""
    zone: str = ""
    region: str = ""


@register(_EXTRACTOR)
class TopologyExtractor(Observer):
    """Names the pod labels that give an endpoint's host, rack, zone and region."""

    def __init__(self, params: TopologyLabels, context: Context) -> None:
        self._host = params.hostname or "kubernetes.io/hostname"
        self._wider = [getattr(params, level) or f"topology.kubernetes.io/{level}" for level in _LEVELS[1:]]
        if not context.declared(_FILTER, _SCORER):
            context.warn(f"has no effect without a {_FILTER} or a {_SCORER}")

    def distances(self, peer: Endpoint, endpoints: Sequence[Endpoint]) -> list[int]:
        """For each endpoint, the index in `_LEVELS` of the smallest place that it shares with the peer."""
        place = self._place(peer)
        return [_distance(place, self._place(endpoint)) for endpoint in endpoints]

    def _place(self, endpoint: Endpoint) -> list[str | None]:
        return [endpoint.labels.get(self._host) or endpoint.node, *map(endpoint.labels.get, self._wider)]


def _distance(one: Sequence[str | None], other: Sequence[str | None]) -> int:
    """Goes from the region inwards and stops at a difference, since two zones may each have a `rack-1`."""
    distance = _APART
    for level in reversed(range(_APART)):
        if one[level] and other[level]:
            if one[level] != other[level]:
                break
            distance = level
    return distance


class TopologyParams(Params):
    topology_producer_name: str = ""


class _Affinity:
    def __init__(self, params: TopologyParams, context: Context) -> None:
        name = params.topology_producer_name or next(iter(context.declared(_EXTRACTOR)), "")
        self._extractor = context.plugin(name, TopologyExtractor, f"a {_EXTRACTOR}") if name else None
        if not name:
            context.warn(f"has no effect: add a {_EXTRACTOR}")
        elif not context.declared("disagg-profile-handler", "pd-profile-handler"):
            context.warn("has no effect: only a disagg-profile-handler gives it a pod to stay close to")

    def _distances(self, request: Request, endpoints: Sequence[Endpoint]) -> list[int]:
        if self._extractor is None or (peer := request.state.get(PEER)) is None:
            return [_APART] * len(endpoints)
        return self._extractor.distances(peer, endpoints)


class TopologyFilterParams(TopologyParams):
    min_affinity: Literal["host", "rack", "zone", "region"] = "host"


@register(_FILTER)
class TopologyFilter(_Affinity):
    """Keeps the endpoints that are close enough to the other stage's pick, or all if none is."""

    def __init__(self, params: TopologyFilterParams, context: Context) -> None:
        super().__init__(params, context)
        self._furthest = _LEVELS.index(params.min_affinity)

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        distances = zip(endpoints, self._distances(request, endpoints), strict=True)
        return [endpoint for endpoint, distance in distances if distance <= self._furthest] or endpoints


@register(_SCORER)
class TopologyScorer(_Affinity):
    """Prefers the endpoints that are closest to the other stage's pick."""

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        return [_SCORES[distance] for distance in self._distances(request, endpoints)]
