"""Tests a plugin inside the real router, on made-up endpoints and a clock that the test moves.

    pool = Pool(config("queue-scorer"), endpoints=2)
    pool.scrape(pool.endpoints[0], waiting=9)
    assert pool.send("Hello").endpoint is pool.endpoints[1]

There is no network and no event loop. This module is public, like `epp.plugin`.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any

from epp.apis.parse import read_body
from epp.apis.slo_headers import read_targets
from epp.config import build_router
from epp.config.document import LLM_D_API
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.decision import Decision
from epp.core.errors import Rejected, SetupError
from epp.core.events import RouterObserver
from epp.core.queue import Ticket
from epp.core.types import Endpoint, Metrics, Request, Route, Usage
from epp.plugin.metrics import PluginMetric

__all__ = ["Pool", "Sent", "SetupError", "config"]


def config(*plugins: str | Mapping[str, Any], **sections: Any) -> str:
    """The text of a config. Each plugin is a type, or a whole entry of `plugins`.

    Unless `sections` gives `schedulingProfiles`, one profile runs all the plugins.
    """
    entries = [{"type": plugin} if isinstance(plugin, str) else plugin for plugin in plugins]
    document = {"apiVersion": LLM_D_API, "kind": "EndpointPickerConfig", "plugins": entries}
    return json.dumps(document | sections, indent=1, ensure_ascii=False)


class Sent:
    """A request that `Pool.send` gave to the router. The test plays the part of the model server."""

    def __init__(self, pool: "Pool", request: Request) -> None:
        self.request = request
        self.error: Rejected | None = None
        """Why the picker refused it, if it did."""
        self.scores: dict[str, dict[Endpoint, float]] = {}
        """What each scorer gave each endpoint, by the scorer's name."""
        self._pool = pool
        self._booking: Booking | None = None
        self._ticket: Ticket | None = None

    @property
    def endpoint(self) -> Endpoint | None:
        """Where it went. None if it was refused, or is still in the queue."""
        return self._booking.lease.endpoint if self._booking else None

    @property
    def route(self) -> Route | None:
        """Its whole route, with any fallbacks, stages and headers. None unless it was routed."""
        return self._booking.route if self._booking else None

    @property
    def waiting(self) -> bool:
        """Whether it is in the flow-control queue."""
        return self._ticket in self._pool._router.flow.waiting

    def respond(self, status: int = 200) -> dict[str, str]:
        """Begins the response, and returns the headers that plugins set on it."""
        if (booking := self._open()).lease.status:
            raise RuntimeError("the response has already begun")
        headers = booking.respond(status)
        self._pool._check()
        return headers

    def first_token(self) -> None:
        """Streams the first token, beginning the response if need be."""
        booking = self._responding()
        booking.stream_began()
        booking.count_chunk(1, 0)
        booking.first_token()
        self._pool._check()

    def finish(self, usage: Usage | None = None) -> None:
        """Ends the response, beginning it if need be."""
        self._responding().release(complete=True, usage=usage)
        self._pool._check()

    def abort(self) -> None:
        """The client leaves, whether the request is waiting or routed."""
        if self._booking:
            self._booking.release(complete=False)
        elif self._ticket:
            self._pool._router.flow.cancel(self._ticket)
        self._pool._check()

    def _open(self) -> Booking:
        if self._booking is None:
            raise RuntimeError(f"the request has no endpoint: {self.error or 'it was not routed'}")
        if self._booking.lease.outcome is not None:
            raise RuntimeError("the request has already ended")
        return self._booking

    def _responding(self) -> Booking:
        if not self._open().lease.status:
            self.respond()
        return self._open()


class _Results(RouterObserver):
    """Fills in each `Sent`, whether its result comes at once or after a wait."""

    def routed(self, booking: Booking) -> None:
        self._sent(booking.request, booking.decision)._booking = booking

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        self._sent(request, decision).error = error

    def _sent(self, request: Request, decision: Decision) -> Sent:
        sent: Sent = request.state.pop(self)
        for run in decision.runs:
            for column in run.columns:
                sent.scores.setdefault(column.scorer, {}).update(zip(run.scored, column.scores, strict=True))
        return sent


class Pool:
    """The router that `epp` would build from a config, or from the built-in one for None.

    `endpoints` is a count, or the labels of each. A wrong config raises `SetupError`. The router contains a
    plugin's faults, which could hide them from a test, so each raises `AssertionError` unless `allow_faults`.
    """

    def __init__(
        self,
        config: str | None = None,
        endpoints: int | Sequence[Mapping[str, str]] = 3,
        *,
        seed: int = 0,
        allow_faults: bool = False,
    ) -> None:
        self._now = 1000.0
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_numbers = count()
        self._endpoint_numbers = count()
        self._request_numbers = count()
        self._allow_faults = allow_faults
        self._results = _Results()
        self._store = Datastore("pool")
        self._configured = build_router(
            self._store,
            lambda: self._now,
            Random(seed),
            config,
            call_at=lambda at, action: heappush(self._timers, (at, next(self._timer_numbers), action)),
            source="config",
            observers=[self._results],
        )
        self._router = self._configured.router
        for labels in [{}] * endpoints if isinstance(endpoints, int) else endpoints:
            self.add_endpoint(labels)

    @property
    def now(self) -> float:
        """What `context.clock()` gives."""
        return self._now

    @property
    def endpoints(self) -> Sequence[Endpoint]:
        return self._store.endpoints

    @property
    def notes(self) -> Sequence[str]:
        """What the picker would log about the config at start-up, with each `context.warn`."""
        return self._configured.config.notes

    @property
    def faults(self) -> dict[str, int]:
        """The failed calls of each plugin that has any, by its name."""
        counts: dict[str, int] = {}
        for (_, name, _), failed in (+self._router.guard.faults).items():
            counts[name] = counts.get(name, 0) + failed
        return counts

    def plugin(self, name: str) -> Any:
        """The plugin of this name in the config."""
        return self._configured.context.plugins[name]

    def metric(self, name: str, /, **labels: object) -> float:
        """The sum of a plugin's counter or gauge, over its series that have these labels."""
        for named in self._router.policy.with_role(PluginMetric):
            if (metric := named.plugin).name == name:
                names = ("plugin_name", *metric.labels)
                if unknown := labels.keys() - names:
                    raise LookupError(f"the metric {name!r} has no label {min(unknown)!r}")
                wanted = {(label, str(value)) for label, value in labels.items()}
                series = metric.values.items()
                return sum(value for key, value in series if wanted <= set(zip(names, key, strict=True)))
        raise LookupError(f"no plugin declares a metric named {name!r}")

    def add_endpoint(self, labels: Mapping[str, str] | None = None) -> Endpoint:
        """Adds an endpoint that has not been scraped yet."""
        number = next(self._endpoint_numbers)
        name = f"pod-{number}"
        endpoint = Endpoint(name, "127.0.0.1", 8000 + number, pod=name, uid=name, labels=dict(labels or {}))
        self._store.set_endpoints([*self.endpoints, endpoint])
        self._check()
        return endpoint

    def remove_endpoint(self, endpoint: Endpoint) -> None:
        """Takes the endpoint out of the pool. Its open requests can still be finished."""
        self._store.set_endpoints(other for other in self.endpoints if other is not endpoint)
        self._check()

    def scrape(self, endpoint: Endpoint, **metrics: Any) -> None:
        """Gives the endpoint a fresh scrape. The arguments are fields of `Metrics`, such as `waiting=3`."""
        self._store.set_metrics(endpoint, replace(Metrics(self._now, engine="vllm"), **metrics))
        self._check()

    def send(
        self,
        prompt: str = "Hello",
        *,
        model: str = "model",
        headers: Mapping[str, str] | None = None,
        priority: int = 0,
        fairness_id: str = "",
        path: str = "/v1/completions",
        body: Mapping[str, Any] | None = None,
    ) -> Sent:
        """Sends a streamed completion, with any further JSON fields in `body`.

        For another `path`, `prompt` is not used, and `body` gives all of the JSON but the model.
        """
        fields = {"prompt": prompt, "stream": True} if path == "/v1/completions" else {}
        lower_case = {name.lower(): value for name, value in (headers or {}).items()}
        request = Request(f"request-{next(self._request_numbers)}", path, lower_case, self._now)
        request.fairness_id = fairness_id or request.fairness_id
        read_targets(request)
        data = json.dumps({"model": model, **fields, **(body or {})}).encode()
        read_body(request, data, self._configured.config.apis)
        if priority:
            # In a cluster, a request gets its priority by naming an InferenceObjective.
            request.objective, rules = f"priority-{priority}", self._store.models
            rules.set_objectives({**rules.objectives, request.objective: priority})
        sent = request.state[self._results] = Sent(self, request)
        if isinstance(result := self._router.submit(request, lambda result: None), Ticket):
            sent._ticket = result
        self._check()
        return sent

    def advance(self, seconds: float) -> None:
        """Moves the clock on, and lets the queue act on what falls due."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"the clock cannot advance by {seconds} seconds")
        end = self._now + seconds
        while self._timers and self._timers[0][0] <= end:
            at, _, action = heappop(self._timers)
            self._now = max(self._now, at)
            action()
        self._now = end
        self._check()

    def reload(self, config: str | None) -> None:
        """Switches to another config, as the picker does when its file changes."""
        self._configured.reload(config)
        self._check()

    def _check(self) -> None:
        if not self._allow_faults and (faults := self.faults):
            raise AssertionError(f"a call of {', '.join(faults)} failed; the log has the traceback")
