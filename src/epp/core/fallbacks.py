"""Gives a route the endpoints to retry on, for a gateway that asks for them whatever the config's picker does."""

from collections.abc import Sequence
from heapq import nlargest, nsmallest

from epp.core.decision import Decision
from epp.core.guard import Guard
from epp.core.scheduler import Scheduler
from epp.core.types import Endpoint, Request, Route


def add_fallbacks(
    request: Request,
    route: Route,
    decision: Decision,
    candidates: Sequence[Endpoint],
    scheduler: Scheduler,
    guard: Guard,
    ranked: bool = False,
) -> None:
    """Adds the next best endpoints, until the route has as many as the gateway wants.

    First come those that the destination was scored against. If they are too few, the filters are asked
    about the others alone. One that only prefers, as session affinity does, then passes some; a rule does not.
    In a `ranked` pool, only the destination's rank on other ports will do: see `ranks.py`.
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
    rank = route.targets[0].rank or 0
    if ranked:
        scores = {endpoint: score for endpoint, score in scores.items() if (endpoint.rank or 0) == rank}
    for endpoint in route.targets:
        scores.pop(endpoint, None)
    route.targets = [*route.targets, *nlargest(missing, scores, key=scores.__getitem__)]
    if not (run and (run.dropped or ranked)) or len(scores) >= missing:
        return
    if ranked:
        # A large pool scores only a few endpoints, and perhaps no other of this rank.
        others = [endpoint for endpoint in candidates if (endpoint.rank or 0) == rank]
    else:
        others = [endpoint for _, dropped in run.dropped for endpoint in dropped]
    while missing := 1 + request.fallbacks - len(route.targets):
        others = [endpoint for endpoint in others if endpoint not in route.targets]
        if not (passed := scheduler.profiles[run.profile].passing(request, others, guard)):
            break
        route.targets = [*route.targets, *nsmallest(missing, passed, key=lambda e: e.inflight)]
