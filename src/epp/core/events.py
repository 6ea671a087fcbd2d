"""The one way to hear of what happens: subclass `Observer`, and `Events` calls the hooks that you override."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

from epp.core.decision import Decision
from epp.core.errors import Rejected
from epp.core.guard import Guard, Hook, Named, check_headers
from epp.core.kv_event import KvEvent
from epp.core.scheduler import check_route
from epp.core.types import Endpoint, Lease, Request, Route

if TYPE_CHECKING:
    from epp.core.booking import Booking
    from epp.core.policy import Policy
    from epp.core.queue import QueueOutcome


class Observer:
    """Subclass this to keep state, and override what you need."""

    def endpoint_added(self, endpoint: Endpoint) -> None:
        """The endpoint joined the pool, or was in it when this observer was built."""

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        """The endpoint left the pool. Its open leases are still released later."""

    def scraped(self, endpoint: Endpoint) -> None:
        """`endpoint.metrics` is new."""

    def kv_events(self, endpoint: Endpoint, events: Sequence[KvEvent]) -> None:
        """The engine's prefix cache changed. The picker subscribes only if some plugin overrides this."""

    def arrived(self, request: Request) -> None:
        """The request is parsed, and not yet queued. Its `fairness_id` and its targets may still be changed."""

    def route_chosen(self, request: Request, picks: Mapping[str, Sequence[Endpoint]], route: Route) -> None:
        """The handler found a route, which is not yet booked. It may be given stages, headers and a priority.

        `picks` has the picks of each profile that ran and found something, by the profile's name.
        """

    def booked(self, lease: Lease) -> None:
        """The request is on its way. `endpoint.inflight` already counts it."""

    def forwarded(self, lease: Lease) -> None:
        """The gateway has the request. Free here what only a pick needs, since the answer may take minutes."""

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        """The response began. What is put in `headers` is set on it.

        `served` is the address that the gateway says answered: empty if its metadata lacks that key,
        and None if it sent no metadata.
        """

    def first_token(self, lease: Lease) -> None:
        """The first token of a streamed response arrived."""

    def released(self, lease: Lease) -> None:
        """Called exactly once for each `booked`, however the request ended."""


class RouterObserver(Observer):
    """An observer that is part of the picker, such as its metrics, logs and history.

    Its further hooks show the router's own records, which are not part of the plugin API.
    """

    def routed(self, booking: "Booking") -> None:
        """All of a request's leases are booked."""

    def finished(self, booking: "Booking") -> None:
        """All of a request's leases are released. Called exactly once for each `routed`."""

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        """The picker answered the request itself, with an error."""

    def abandoned(self, request: Request) -> None:
        """The client left while its request was queued."""

    def response_stored(self, key: int, endpoint: Endpoint) -> None:
        """The endpoint holds a response of the Responses API. `key` is the hash of its id."""

    def queue_entered(self, request: Request, outcome: "QueueOutcome | None", seconds: float) -> None:
        """Queueing the request took `seconds`. `outcome` is None if it has to wait."""

    def queue_left(self, request: Request, outcome: "QueueOutcome", waited_s: float) -> None:
        """The request's wait is over."""

    def eviction_confirmed(self, seconds: float) -> None:
        """An evicted request's stream ended, `seconds` after the queue chose it."""

    def queue_cycled(self, seconds: float) -> None:
        """One pass over the queue took `seconds`."""


class Relay(Observer, ABC):
    """An observer that passes events on to another config's plugins, and so needs what they need."""

    @abstractmethod
    def relayed_to(self) -> "Events": ...


class Events:
    """Calls a hook on each observer that overrides it: first the config's plugins, then the picker's own.

    The set of observers is fixed, and a change makes a new `Events`. A booking keeps the one that it began
    with, so whoever heard `booked` also hears `released`, even if the config is reloaded in between.
    """

    def __init__(
        self,
        guard: Guard,
        plugins: Sequence[Named[Observer]] = (),
        own: Sequence[Observer] = (),
        policy: "Policy | None" = None,
    ) -> None:
        self.guard = guard
        self.plugins = plugins
        self.own = own
        self.policy = policy
        """The policy that `plugins` belong to. It is torn down once nothing refers to it."""
        everyone = [*(named.plugin for named in plugins), *own]
        self.may_read_prompts: bool = any(
            each.relayed_to().may_read_prompts if isinstance(each, Relay) else _is_third_party(each)
            for each in everyone
        )
        """Some observer is a third party's, and may read a request's prompts until its response begins."""
        self.endpoint_added = self._fan_out("endpoint_added")
        self.endpoint_removed = self._fan_out("endpoint_removed")
        self.scraped = self._fan_out("scraped")
        self.kv_events = self._fan_out("kv_events")
        self.arrived = self._fan_out("arrived", _edit_request)
        self.route_chosen = self._fan_out("route_chosen", _edit_route)
        self.hears_routes = any(_overrides(each, "route_chosen") for each in everyone)
        self.booked = self._fan_out("booked")
        self.forwarded = self._fan_out("forwarded")
        self.responded = self._fan_out("responded", _edit_headers)
        self.first_token = self._fan_out("first_token")
        self.released = self._fan_out("released")
        self.routed = self._fan_out("routed")
        self.finished = self._fan_out("finished")
        self.rejected = self._fan_out("rejected")
        self.abandoned = self._fan_out("abandoned")
        self.response_stored = self._fan_out("response_stored")
        self.queue_entered = self._fan_out("queue_entered")
        self.queue_left = self._fan_out("queue_left")
        self.eviction_confirmed = self._fan_out("eviction_confirmed")
        self.queue_cycled = self._fan_out("queue_cycled")

    def reads_kv_events(self) -> bool:
        return any(
            each.relayed_to().reads_kv_events() if isinstance(each, Relay) else _overrides(each, "kv_events")
            for each in (named.plugin for named in self.plugins)
        )

    def _fan_out(self, name: str, check: Hook | None = None) -> Hook:
        """A function that calls the hook on every observer. One that raises cannot harm the request.

        `check` wraps each plugin's hook, to undo an invalid change.
        """
        hooks: dict[Hook, Named[object]] = {}
        for named in self.plugins:
            if _overrides(named.plugin, name):
                hook = partial(check, getattr(named.plugin, name)) if check else getattr(named.plugin, name)
                if name == "booked" and (stopwatch := self.guard.stopwatch):
                    hook = partial(_timed, hook, stopwatch("PreRequest", named.name, named.type))
                hooks[hook] = named
        for observer in self.own:
            if _overrides(observer, name):
                kind = type(observer).__name__
                hooks[getattr(observer, name)] = Named(kind, kind, observer)
        return self.guard.notifier(hooks)


def _is_third_party(observer: Observer) -> bool:
    return not type(observer).__module__.startswith("epp.")


def _overrides(observer: object, hook: str) -> bool:
    base = Observer if hasattr(Observer, hook) else RouterObserver
    return isinstance(observer, base) and getattr(type(observer), hook) is not getattr(base, hook)


def _timed(hook: Hook, record: Callable[[float], None], lease: Lease) -> None:
    began = perf_counter()
    hook(lease)
    record(perf_counter() - began)


# Three hooks may change what they are given. An invalid change is undone, and counts as a fault.


def _edit_request(hook: Hook, request: Request) -> None:
    fairness_id, priority = request.fairness_id, request.priority
    try:
        hook(request)
    finally:
        if not (isinstance(request.fairness_id, str) and isinstance(request.priority, int | float)):
            request.fairness_id, request.priority = fairness_id, priority
            raise TypeError("set a fairness_id that is not text, or a priority that is not a number")


def _edit_route(hook: Hook, request: Request, picks: Mapping[str, Sequence[Endpoint]], route: Route) -> None:
    # The targets are not copied, since plugins find the destination's profile by `picks[name] is route.targets`.
    edited, targets = replace(route, stages=dict(route.stages), headers=dict(route.headers)), [*route.targets]
    try:
        hook(request, picks, edited)
    finally:
        if isinstance(route.targets, list) and route.targets != targets:
            route.targets[:] = targets
            raise ValueError("changed the route's targets, which it may only read")
    check_route(edited, [*route.targets, *route.stages.values(), *(e for p in picks.values() for e in p)])
    route.stages, route.headers, route.priority = edited.stages, edited.headers, edited.priority


def _edit_headers(hook: Hook, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
    hook(lease, served, edited := dict(headers))
    check_headers(edited)
    headers.clear()
    headers.update(edited)
