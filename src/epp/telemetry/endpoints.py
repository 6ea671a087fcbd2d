"""How each endpoint serves its requests, and how fast the policy has found it to be."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from epp.core.booking import Booking
from epp.core.events import RouterObserver
from epp.core.router import Router
from epp.core.types import Endpoint, Outcome
from epp.plugin.roles import Predictor, Speed
from epp.telemetry.exposition import Histogram, Sample, Supplier
from epp.telemetry.pool import by_endpoint, endpoint_labels
from epp.telemetry.series import new_histogram


class EndpointMetrics(RouterObserver):
    def __init__(self, router: Router) -> None:
        self._router = router
        self._wait = new_histogram("wait")
        self._served: dict[Endpoint, tuple[Histogram, Counter[Outcome]]] = {}
        for endpoint in router.store.endpoints:
            self.endpoint_added(endpoint)

    def endpoint_added(self, endpoint: Endpoint) -> None:
        # Zeros are exported too: PromQL's `increase` misses the first count of a series that begins at 1.
        outcomes = Counter({Outcome.COMPLETED: 0, Outcome.FAILED: 0})
        self._served[endpoint] = new_histogram("endpoint_ttft"), outcomes

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._served.pop(endpoint, None)

    def finished(self, booking: Booking) -> None:
        lease = booking.lease
        if lease.outcome and lease.request.is_inference:
            self._wait.observe(lease.started - lease.request.arrived)
            if served := self._served.get(lease.endpoint):
                ttft, outcomes = served
                outcomes[lease.outcome] += 1
                if lease.first_token_at is not None and lease.status < 400:
                    ttft.observe(lease.first_token_at - lease.started)

    def suppliers(self) -> dict[str, Supplier]:
        labels = partial(endpoint_labels, self._router.store)
        return {
            "wait": lambda: [({}, self._wait)],
            "endpoint_ttft": lambda: [(labels(e.name), h) for e, (h, _) in self._served.items() if h.count],
            "endpoint_requests": lambda: [
                (labels(endpoint.name) | {"outcome": outcome.value}, count)
                for endpoint, (_, outcomes) in self._served.items()
                for outcome, count in outcomes.items()
            ],
            "endpoint_prefill_speed": partial(self._speeds, lambda speed: speed.prefill_tokens_per_s),
            "endpoint_time_per_token": partial(self._speeds, lambda speed: speed.time_per_token_s),
            "endpoint_speed": partial(self._speeds, lambda s: min(s.prefill_vs_pool, s.decode_vs_pool)),
        }

    def _speeds(self, read: Callable[[Speed], float]) -> Iterable[Sample]:
        """Before any request has completed, the speeds are only the predictor's first guess, and are left out."""
        router, predictors = self._router, self._router.policy.with_role(Predictor)
        if not predictors or not any(outcomes[Outcome.COMPLETED] for _, outcomes in self._served.values()):
            return ()

        def value(endpoint: Endpoint) -> float | None:
            speed = predictors[0].plugin.speed(endpoint)
            return None if speed is None else float(read(speed))

        return by_endpoint(
            router.store,
            self._served,
            lambda e: router.guard.call("Predictor", predictors[0], value, (e,), None),
        )
