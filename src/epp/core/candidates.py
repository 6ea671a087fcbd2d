"""Which endpoints may serve a request, before any plugin is asked. This holds under every config."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

from epp.core.abilities import Abilities
from epp.core.datastore import Datastore
from epp.core.errors import Code, Rejected
from epp.core.events import Observer
from epp.core.stored_responses import StoredResponses
from epp.core.types import Clock, Endpoint, Request

Excluded = list[tuple[str, Sequence[Endpoint]]]
"""Each reason for leaving endpoints out, with those that it left out."""

_PREVIOUS, _MODEL, _TOO_LONG = "previous-response", "model-not-served", "context-too-short"
_ASLEEP, _EJECTED, _ERROR_RATE = "asleep", "ejected", "error-rate"
_UNWELL, _UNFIT = (_ERROR_RATE, _EJECTED, _ASLEEP), (_TOO_LONG, _MODEL)
# The preferences to waive, in turn. A failing endpoint comes back first: it may have recovered, while one
# that lacks the model is sure to refuse.
_WAIVERS = ((), _UNWELL[:1], _UNWELL[:2], _UNWELL, _UNFIT[:1], _UNFIT, (*_UNFIT, *_UNWELL))


class Outliers(Protocol):
    """All that the router knows of outlier detection, which is in `epp.outliers`."""

    def left_out(self, request: Request | None) -> tuple[Collection[Endpoint], Collection[Endpoint]]:
        """The ejected endpoints that the request should not go to, and the other outliers. None is any request."""


class _Split(NamedTuple):
    endpoints: Sequence[Endpoint]
    unwanted: frozenset[Endpoint]
    kept: Sequence[Endpoint]
    dropped: Sequence[Endpoint]


class Candidates(Observer):
    def __init__(
        self,
        store: Datastore,
        clock: Clock,
        responses: StoredResponses,
        outliers: Outliers,
        queued: Callable[[str], int],
    ) -> None:
        """`queued` says how many requests for a model wait in the picker."""
        self._store = store
        self._responses = responses
        self._outliers = outliers
        self._abilities = Abilities(store, clock, queued)
        self._last_splits: dict[str, _Split] = {}
        store.subscribe(self._abilities)
        store.subscribe(self)

    def usable(self) -> Sequence[Endpoint]:
        """Endpoints that count towards free capacity. Failing and sleeping ones are idle, but have no room."""
        return _without(self._store.endpoints, self._unwell())

    def able(self, request: Request) -> tuple[Hashable, Sequence[Endpoint]]:
        """What the request needs of an endpoint, and the endpoints that have it, whatever their health.

        Requests with equal needs can wait together.
        """
        endpoints: Sequence[Endpoint] = self._store.endpoints
        if request.subset is not None:
            endpoints = _within(request.subset, endpoints) or endpoints
        holder = self._responses.holder(request.response_id) if request.response_id else None
        if holder and holder in endpoints:
            return holder, [holder]
        lacking, too_short = self._abilities.unfit(request, endpoints, self._unwell())
        needs = request.target_model, request.adapter, request.subset, len(too_short)
        return needs, _without(_without(endpoints, lacking), too_short)

    def preferred(self, request: Request, waived: Sequence[str] = ()) -> tuple[Sequence[Endpoint], Excluded]:
        """The endpoints that can serve the request best, and why the others cannot. Raises if there are none.

        A reason that would leave no endpoint is passed over.
        """
        endpoints: Sequence[Endpoint] = self._store.endpoints
        if request.subset is not None:
            endpoints = _within(request.subset, endpoints)
        if not endpoints:
            message = "failed to find endpoint candidates for serving the request"
            raise Rejected.for_now(Code.UNAVAILABLE, message, "no-endpoints")
        if (
            request.response_id
            and _PREVIOUS not in waived
            and (holder := self._responses.holder(request.response_id))
            and holder in endpoints
        ):
            others = [e for e in endpoints if e is not holder]
            return [holder], [(_PREVIOUS, others)] if others else []
        asleep = self._abilities.asleep if self._abilities.asleep and request.is_inference else ()
        ejected, failing = self._outliers.left_out(request)
        unwell = {*asleep, *ejected, *failing} if asleep or ejected or failing else ()
        lacking, too_short = self._abilities.unfit(request, endpoints, unwell)
        excluded: Excluded = []
        if not (unwell or lacking or too_short):
            return endpoints, excluded
        for reason, unwanted in (
            (_MODEL, lacking),
            (_TOO_LONG, too_short),
            (_ASLEEP, asleep),
            (_EJECTED, ejected),
            (_ERROR_RATE, failing),
        ):
            if unwanted and reason not in waived:
                kept, dropped = self._split(reason, endpoints, unwanted)
                if kept and dropped:
                    excluded.append((reason, dropped))
                    endpoints = kept
        return endpoints, excluded

    def widened(
        self, request: Request, preferred: Sequence[Endpoint]
    ) -> Iterator[tuple[Sequence[Endpoint], Excluded]]:
        """Other sets of endpoints to try, best first, when the config's filters pass none of `preferred`."""
        tried = [set(preferred)]
        for waived in _WAIVERS:
            endpoints, excluded = self.preferred(request, (_PREVIOUS, *waived))
            if set(endpoints) not in tried:
                tried.append(set(endpoints))
                yield endpoints, excluded

    def _unwell(self) -> Collection[Endpoint]:
        ejected, failing = self._outliers.left_out(None)
        return {*ejected, *failing, *self._abilities.asleep}

    def _split(
        self, reason: str, endpoints: Sequence[Endpoint], unwanted: Collection[Endpoint]
    ) -> tuple[Sequence[Endpoint], Sequence[Endpoint]]:
        """Those to keep and those to drop. One ejected endpoint must not make every pick walk a large pool."""
        last = self._last_splits.get(reason)
        if last is None or last.endpoints is not endpoints or last.unwanted != unwanted:
            kept = tuple([e for e in endpoints if e not in unwanted])
            dropped = [e for e in endpoints if e in unwanted]
            last = self._last_splits[reason] = _Split(endpoints, frozenset(unwanted), kept, dropped)
        return last.kept, last.dropped

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._last_splits.clear()


def _within(subset: Collection[str], endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    """The endpoints that the gateway's subset hint names, which is never waived.

    If it names none, they are those on its hosts, whatever their ports, as the Go pickers read a hint.
    """
    if named := [e for e in endpoints if e.address in subset or e.host in subset]:
        return named
    hosts = {address.rpartition(":")[0] for address in subset}
    return [e for e in endpoints if e.address.rpartition(":")[0] in hosts]


def _without(endpoints: Sequence[Endpoint], unwanted: Collection[Endpoint]) -> Sequence[Endpoint]:
    """The endpoints that are not unwanted, or all of them if all are."""
    return ([e for e in endpoints if e not in unwanted] or endpoints) if unwanted else endpoints
