"""llm-d's gauges of the requests and tokens in flight on each endpoint, on which its autoscalers act.

They count only this replica's requests, so that their sum over the replicas is the pool's load.
"""

from collections.abc import Iterator
from functools import partial
from typing import Protocol, runtime_checkable

from epp.core.datastore import Datastore
from epp.core.events import RouterObserver
from epp.core.guard import number_from
from epp.core.types import Endpoint, Lease, Request
from epp.telemetry.exposition import Sample, Supplier
from epp.telemetry.rows import Rows

_DEFAULT_PRODUCER = "inflight-load-producer"
_IDLE_FLOW = {"fairness_id": Request().fairness_id, "priority": "0"}


@runtime_checkable
class TokenCounter(Protocol):
    """The role of upstream's `inflight-load-producer`."""

    def tokens_in_flight(self, lease: Lease) -> int:
        """The tokens that the lease counts for now."""


class InFlightMetrics(RouterObserver):
    def __init__(self, store: Datastore, rows: Rows) -> None:
        self._store = store
        self._rows = rows
        self._open: set[Lease] = set()

    def booked(self, lease: Lease) -> None:
        if lease.request.is_inference:
            self._open.add(lease)

    def released(self, lease: Lease) -> None:
        self._open.discard(lease)

    def suppliers(self) -> dict[str, Supplier]:
        return {
            "inflight_requests": partial(self._samples, tokens=False),
            "inflight_tokens": partial(self._samples, tokens=True),
        }

    def _samples(self, *, tokens: bool) -> Iterator[Sample]:
        """One sample for each lease, which the page adds up. Only a config with a producer counts tokens."""
        events = self._store.events
        producers = (
            {each.name: each for each in events.policy.with_role(TokenCounter)} if events.policy else {}
        )
        for name in producers or (() if tokens else [_DEFAULT_PRODUCER]):
            # An autoscaler must read an idle pool as zero, and not as missing data.
            for endpoint in self._store.endpoints:
                yield _labels(endpoint, name) | _IDLE_FLOW, 0
            for lease in self._open:
                amount = 1.0
                if tokens:
                    arguments = producers[name].plugin.tokens_in_flight, lease
                    amount = events.guard.call("DataProducer", producers[name], number_from, arguments, 0.0)
                yield _labels(lease.endpoint, name) | self._rows.of(lease.request).labels, amount


def _labels(endpoint: Endpoint, producer: str) -> dict[str, str]:
    return {"endpoint_name": endpoint.name, "namespace": endpoint.namespace, "producer_name": producer}
