"""Which endpoints may serve a request, before any plugin is asked. This holds under every config."""

from collections.abc import Iterator, Sequence

from epp.core.datastore import Datastore
from epp.core.errors import Code, Rejected
from epp.core.outliers import OutlierDetector
from epp.core.served_models import StoredResponses, serving
from epp.core.types import Endpoint, Request

Excluded = list[tuple[str, Sequence[Endpoint]]]
"""Each reason for leaving endpoints out, with those that it left out."""

_PREVIOUS, _MODEL, _EJECTED = "previous-response", "model-not-served", "ejected"
# The preferences to waive, in turn. An ejected endpoint comes back first: it may have recovered, while one
# that lacks the model is sure to refuse.
_WAIVERS = ((_PREVIOUS,), (_PREVIOUS, _EJECTED), (_PREVIOUS, _MODEL), (_PREVIOUS, _MODEL, _EJECTED))


class Candidates:
    def __init__(
        self, store: Datastore, responses: StoredResponses, outliers: OutlierDetector | None
    ) -> None:
        self._store = store
        self._responses = responses
        self._outliers = outliers

    def usable(self) -> Sequence[Endpoint]:
        """Endpoints that count towards free capacity. Ejected ones are idle but cannot take requests."""
        endpoints = self._store.endpoints
        return self._outliers.without_ejected(endpoints, probing=True) if self._outliers else endpoints

    def preferred(self, request: Request, waived: Sequence[str] = ()) -> tuple[Sequence[Endpoint], Excluded]:
        """The endpoints that can serve the request best, and why the others cannot. Raises if there are none."""
        endpoints = self._allowed(request)
        excluded: Excluded = []

        def keep(reason: str, kept: Sequence[Endpoint]) -> Sequence[Endpoint]:
            if len(kept) < len(endpoints):
                remaining = set(kept)
                excluded.append((reason, [e for e in endpoints if e not in remaining]))
            return kept

        if (
            request.response_id
            and _PREVIOUS not in waived
            and (holder := self._responses.holder(request.response_id))
            and holder in endpoints
        ):
            return keep(_PREVIOUS, [holder]), excluded
        if request.target_model and _MODEL not in waived:
            endpoints = keep(_MODEL, serving(request.target_model, endpoints))
        if self._outliers and _EJECTED not in waived:
            # Only inference can show that an ejected endpoint has recovered.
            endpoints = keep(
                _EJECTED, self._outliers.without_ejected(endpoints, probing=request.is_inference)
            )
        return endpoints, excluded

    def widened(
        self, request: Request, preferred: Sequence[Endpoint]
    ) -> Iterator[tuple[Sequence[Endpoint], Excluded]]:
        """Other sets of endpoints to try, best first, when the config's filters pass none of `preferred`."""
        tried = [set(preferred)]
        for waived in _WAIVERS:
            endpoints, excluded = self.preferred(request, waived)
            if set(endpoints) not in tried:
                tried.append(set(endpoints))
                yield endpoints, excluded

    def _allowed(self, request: Request) -> Sequence[Endpoint]:
        """The endpoints within the gateway's subset hint, which is never waived."""
        endpoints: Sequence[Endpoint] = self._store.endpoints
        if (subset := request.subset) is not None:
            endpoints = [e for e in endpoints if e.address in subset or e.host in subset]
        if not endpoints:
            message = "failed to find endpoint candidates for serving the request"
            raise Rejected.for_now(Code.UNAVAILABLE, message, "no-endpoints")
        return endpoints
