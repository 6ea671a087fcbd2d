"""A third party's plugins, written for release 1dba5a7. They use every role, hook and member of the context.

Never edit this to suit a later release: its authors could not. Each call writes what it saw to a journal.
"""

import json
from pathlib import Path

from epp.plugin import (
    Admitter,
    Code,
    Context,
    Endpoint,
    Filter,
    Lease,
    Metrics,
    Observer,
    Outcome,
    Params,
    Picker,
    ProfileHandler,
    Rejected,
    Request,
    Route,
    SaturationDetector,
    Scorer,
    Scores,
    Usage,
    register,
)


class Journal(Observer):
    """An observer that is active only because a plugin shares it."""

    def __init__(self, path):
        self.path = Path(path)

    def write(self, event, *details):
        with self.path.open("a") as file:
            file.write(json.dumps([event, *details]) + "\n")

    def released(self, lease):
        self.write("shared observer", lease.endpoint.name)


class ZoneParams(Params):
    journal_path: str
    home_zone: str = "east"


class Zones(Observer):
    """Found through an entry point. It is a filter, a scorer, an admitter and an observer."""

    def __init__(self, params: ZoneParams, context: Context):
        self.home, self.context = params.home_zone, context
        self.journal = context.shared(Journal, lambda: Journal(params.journal_path))
        self.write = self.journal.write
        self.write("context", context.staleness, list(context.profiles), 0 <= context.rng.random() < 1)

    def filter(self, request: Request, endpoints):
        return [endpoint for endpoint in endpoints if "zone" in endpoint.labels]

    def score(self, request, endpoints):
        away = [float(endpoint.labels["zone"] != self.home) for endpoint in endpoints]
        return Scores([1 - each for each in away], terms={"distance": away}, facts={"away": away})

    def admit(self, request, endpoints):
        if request.headers.get("x-tenant") == "banned":
            raise Rejected(Code.FORBIDDEN, "not this tenant", {"x-reason": "banned"})
        if request.headers.get("x-tenant") == "busy":
            raise Rejected.for_now(Code.RESOURCE_EXHAUSTED, "later", "quota", retry_after=7)

    def arrived(self, request):
        request.fairness_id = request.headers.get("x-tenant", "nobody")
        request.state[self] = self.context.clock()
        self.write(
            "arrived", request.api, request.model, request.stream, request.max_tokens, request.priority
        )

    def endpoint_added(self, endpoint: Endpoint):
        self.write("endpoint_added", endpoint.name, endpoint.address == f"{endpoint.host}:{endpoint.port}")

    def endpoint_removed(self, endpoint):
        self.write("endpoint_removed", endpoint.name)

    def scraped(self, endpoint):
        metrics: Metrics = endpoint.metrics
        fresh = metrics.fresh(self.context.clock(), self.context.staleness)
        self.write("scraped", endpoint.name, fresh, metrics.waiting, metrics.block_size)

    def booked(self, lease: Lease):
        request = lease.request
        in_order = request.state[self] <= lease.started
        has_prompt = b"Hello" in request.prompts[0] and request.prompt_bytes > 0
        self.write("booked", lease.endpoint.name, lease.stage, lease.endpoint.inflight, in_order, has_prompt)

    def responded(self, lease, served, headers):
        headers["x-zone"] = lease.endpoint.labels["zone"]
        self.write("responded", lease.endpoint.name, lease.status, lease.request.fairness_id)

    def first_token(self, lease):
        self.write("first_token", lease.endpoint.name, lease.streaming, lease.first_token_at >= lease.started)

    def released(self, lease):
        usage: Usage = lease.usage
        completed = lease.outcome is Outcome.COMPLETED and lease.ended_at >= lease.started
        self.write("released", lease.endpoint.name, lease.stage, completed, usage.output_tokens)


@register("old-director")
class Director:
    """Found through `register`. It is a picker, a profile handler and a saturation detector."""

    def __init__(self, context):
        zones = context.plugins["zones"]
        self.write = zones.write
        shared = context.shared(Journal, lambda: None) is zones.journal
        roles = [isinstance(zones, role) for role in (Filter, Scorer, Admitter)]
        roles += [isinstance(self, role) for role in (Picker, ProfileHandler, SaturationDetector)]
        self.write("roles", shared, all(roles))

    def pick(self, request, endpoints, scores):
        self.write("pick", sorted(scores))
        return sorted(endpoints, key=lambda endpoint: -scores[endpoints.index(endpoint)])

    def route(self, request, run):
        best, other = run("main")
        return Route([best], stages={"prefill": other}, headers={"x-helper": other.name})

    def saturation(self, endpoints):
        self.write("saturation", len(endpoints))
        return 0.0
