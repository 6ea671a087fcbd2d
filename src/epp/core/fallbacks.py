"""Gives a route the endpoints to retry on, for a gateway that asks for them whatever the config's picker does."""

from collections.abc import Sequence
from heapq import nlargest

from epp.core.types import Decision, Endpoint, Request, Route


def add_fallbacks(request: Request, route: Route, decision: Decision, candidates: Sequence[Endpoint]) -> None:
    """Adds the next best endpoints, until the route has as many as the gateway wants.

    They come from those that the destination was scored against, since a filter may be a hard rule.
    """
    missing = 1 + request.fallbacks - len(route.targets)
    # A route with a port of its own has a header that names its destination, which would be wrong on another pod.
    if missing <= 0 or route.port:
        return
    if run := next((run for run in decision.runs if route.targets[0] in run.picked), None):
        scores = dict(zip(run.scored, run.totals, strict=True))
    elif request.is_inference:
        # A handler chose without its profiles, for reasons that only it knows.
        return
    else:
        scores = {endpoint: -endpoint.inflight for endpoint in candidates}
    for endpoint in route.targets:
        scores.pop(endpoint, None)
    route.targets = [*route.targets, *nlargest(missing, scores, key=scores.__getitem__)]
