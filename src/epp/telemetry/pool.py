"""Gauges of the pool and its endpoints, computed when Prometheus scrapes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from epp.config import WiredRouter
from epp.core.datastore import Datastore
from epp.core.types import Clock, Endpoint
from epp.outliers.detector import State
from epp.telemetry.exposition import Sample, Supplier


def pool_suppliers(store: Datastore, clock: Clock, staleness_s: float) -> dict[str, Supplier]:
    def fresh() -> list[Endpoint]:
        now = clock()
        return [e for e in store.endpoints if e.metrics.fresh(now, staleness_s)]

    def stale() -> int:
        return len(store.endpoints) - len(fresh())

    def summarize(field: str, summary: Callable[[Sequence[float]], float]) -> Iterator[Sample]:
        if known := [value for e in fresh() if (value := getattr(e.metrics, field)) is not None]:
            yield {"name": store.name}, summary(known)

    def inflight() -> Iterator[Sample]:
        # A draining endpoint may share its name with the one that has replaced it.
        counts = Counter(store.draining())
        for endpoint in store.endpoints:
            counts[endpoint.name] += endpoint.inflight
        return by_name(counts)

    def by_name(values: Mapping[str, float]) -> Iterator[Sample]:
        return ((endpoint_labels(store, name), value) for name, value in values.items())

    each = partial(by_endpoint, store)
    return {
        "ready_endpoints": lambda: {store.name: len(fresh())},
        "stale_endpoints": lambda: {store.name: stale()},
        "detector_stale": lambda: (
            {policy.detector.name: stale()} if (policy := store.events.policy) else None
        ),
        "mean_waiting": partial(summarize, "waiting", _mean),
        "mean_running": partial(summarize, "running", _mean),
        "mean_kv_usage": partial(summarize, "kv_usage", _mean),
        "std_dev_waiting": partial(summarize, "waiting", _std_dev),
        "std_dev_running": partial(summarize, "running", _std_dev),
        "std_dev_kv_usage": partial(summarize, "kv_usage", _std_dev),
        "endpoint_waiting": lambda: each(store.endpoints, lambda e: e.metrics.waiting),
        "endpoint_inflight": inflight,
        "endpoint_draining": lambda: by_name(store.draining()),
        "endpoint_kv_usage": lambda: each(fresh(), lambda e: e.metrics.kv_usage),
    }


def outlier_suppliers(router: WiredRouter) -> dict[str, Supplier]:
    outliers, each = router.outliers, partial(by_endpoint, router.store)
    return {
        "endpoint_error_rate": lambda: each(outliers.records, lambda e: outliers.records[e].error_rate),
        "endpoint_ejected": lambda: each(outliers.records, lambda e: outliers.state(e) is not State.HEALTHY),
        "endpoint_ejections": lambda: each(outliers.records, lambda e: outliers.records[e].ejections),
    }


def endpoint_labels(store: Datastore, name: str) -> dict[str, str]:
    return {"name": store.name, "endpoint_name": name}


def by_endpoint(
    store: Datastore, endpoints: Iterable[Endpoint], read: Callable[[Endpoint], float | None]
) -> Iterator[Sample]:
    for endpoint in endpoints:
        if (value := read(endpoint)) is not None:
            yield endpoint_labels(store, endpoint.name), value


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def _std_dev(values: Sequence[float]) -> float:
    mean = _mean(values)
    return math.sqrt(_mean([(value - mean) ** 2 for value in values]))
