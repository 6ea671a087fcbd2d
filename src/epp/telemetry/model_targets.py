"""Whether the models that rules send requests to can be served."""

import logging
from collections import Counter
from collections.abc import Iterator

from epp.core.abilities import lacks
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.events import RouterObserver
from epp.telemetry.exposition import Sample, Supplier

log = logging.getLogger(__name__)


class ModelTargets(RouterObserver):
    def __init__(self, store: Datastore) -> None:
        self._store = store
        self._errors: Counter[tuple[str, str]] = Counter()
        """By the rule's model and its target, as `targets_served` names them."""
        self._failing: set[str] = set()
        """Targets whose latest request failed."""

    def ready(self, model: str | None) -> bool:
        """Whether the pool has an endpoint, and no target of the model is both unlisted and failing.

        An unlisted target alone is no fault, since servers may load an adapter on demand.
        """
        rules = self._store.models
        rule = rules.rewrites.get(model) or rules.inference_models.get(model)
        targets = rule.targets if rule else ()
        in_use = (
            [name for name, weight in targets if weight] or [name for name, _ in targets] or [model or ""]
        )
        return bool(self._store.endpoints) and not any(map(self._missing, self._failing.intersection(in_use)))

    def finished(self, booking: Booking) -> None:
        request, status, rules = booking.request, booking.lease.status, self._store.models
        if status < 400:
            if status and self._failing:
                self._failing.discard(request.target_model)
            return
        named = request.model in rules.rewrites or request.model in rules.inference_models
        # With no rule, the client chose the target's name, and could make series without end.
        if request.rewrite_rule or (named and request.target_model == request.model):
            target = request.target_model
            self._errors[request.model if named else "*", target] += 1
            if target not in self._failing and self._missing(target):
                log.warning(
                    "no pod lists a rule's target, and requests for it fail", extra={"target": target}
                )
            self._failing.add(target)

    def suppliers(self) -> dict[str, Supplier]:
        return {
            "model_ready": lambda: [
                ({"pool_name": self._store.name, "model_name": model}, self.ready(model))
                for model in self._store.models.names()
            ],
            "model_target_endpoints": lambda: [
                (self._labels(*pair), count) for pair, count in targets_served(self._store).items()
            ],
            "model_target_errors": self._error_counts,
        }

    def _missing(self, target: str) -> bool:
        return all(lacks(endpoint, target) for endpoint in self._store.endpoints)

    def _error_counts(self) -> Iterator[Sample]:
        """Also forgets the targets of rules that have gone."""
        self._errors = Counter({pair: self._errors[pair] for pair in targets_served(self._store)})
        self._failing &= {target for _, target in self._errors}
        return ((self._labels(*pair), count) for pair, count in self._errors.items())

    def _labels(self, model: str, target: str) -> dict[str, str]:
        return {"pool_name": self._store.name, "model_name": model, "target_model_name": target}


def targets_served(store: Datastore) -> dict[tuple[str, str], int]:
    """How many endpoints list each target of each rule, by the client's name and the target's."""
    rules = (*store.models.inference_models.values(), *store.models.rewrites.values())
    pairs = {(r.model or "*", name) for r in rules for name in [n for n, _ in r.targets] or [r.model or ""]}
    return {pair: sum(pair[1] in (e.models or ()) for e in store.endpoints) for pair in pairs}
