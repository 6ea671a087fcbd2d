"""The metrics of flow control."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from epp.core.events import RouterObserver
from epp.core.queue import QueueOutcome
from epp.core.types import Request
from epp.flow_control.control import FlowControl
from epp.flow_control.spec import QueueLimits
from epp.telemetry.exposition import Histogram, Sample, Supplier
from epp.telemetry.rows import Row, Rows
from epp.telemetry.series import new_histogram


class FlowMetrics(RouterObserver):
    def __init__(self, flow: FlowControl, rows: Rows, pool: str, *, by_stage: bool) -> None:
        """With `by_stage`, GIE's name for saturation also has each stage of split serving."""
        self._flow = flow
        self._rows = rows
        self._pool = {"inference_pool": pool}
        self._by_stage = by_stage
        self._waits: dict[tuple[Row, str], Histogram] = defaultdict(partial(new_histogram, "queue_wait"))
        self._enqueues: dict[tuple[Row, str], Histogram] = defaultdict(partial(new_histogram, "enqueue"))
        self._cycles = new_histogram("dispatch_cycle")
        self._eviction_times = new_histogram("eviction_time")

    def queue_entered(self, request: Request, outcome: QueueOutcome | None, seconds: float) -> None:
        # The Go picker gives this label to every request that the queue accepts.
        name = "NotYetFinalized" if outcome is None or outcome is QueueOutcome.DISPATCHED else outcome.value
        row = self._rows.of(request)
        self._enqueues[row.pooled or row, name].observe(seconds)

    def queue_left(self, request: Request, outcome: QueueOutcome, waited_s: float) -> None:
        row = self._rows.of(request)
        self._waits[row.pooled or row, outcome.value].observe(waited_s)

    def queue_cycled(self, seconds: float) -> None:
        self._cycles.observe(seconds)

    def eviction_confirmed(self, seconds: float) -> None:
        self._eviction_times.observe(seconds)

    def suppliers(self) -> dict[str, Supplier]:
        evictions = ("evictions", "eviction_outcomes", "eviction_time", "reclaim_target", "pending_reclaim")
        return {
            **{name: partial(self._eviction, name) for name in evictions},
            "queue_requests": partial(self._waiting, "requests"),
            "queue_bytes": partial(self._waiting, "bytes"),
            "queue_wait": partial(self._by_outcome, self._waits),
            "enqueue": partial(self._by_outcome, self._enqueues),
            "dispatch_cycle": lambda: [({}, self._cycles)] if self._cycles.count else None,
            "saturation": partial(self._saturation, self._by_stage),
            "stage_saturation": partial(self._saturation, True),
            "dequeued": lambda: [(labels, waits.count) for labels, waits in self._by_outcome(self._waits)],
            "band_use_requests": partial(self._band_use, "requests"),
            "band_use_bytes": partial(self._band_use, "bytes"),
            "queue_use_requests": partial(self._queue_use, "requests"),
            "queue_use_bytes": partial(self._queue_use, "bytes"),
        }

    def _eviction(self, name: str) -> list[Sample] | None:
        if (evictor := self._flow.evictor) is None:
            return None
        pool = self._pool
        samples: dict[str, list[Sample]] = {
            "evictions": [(pool | {"priority": str(p)}, evictor.issued[p]) for p in self._flow.bands],
            "eviction_outcomes": [(pool | {"outcome": key}, n) for key, n in evictor.outcomes.items()],
            "eviction_time": [(pool, self._eviction_times)],
            "reclaim_target": [(pool, evictor.target if self._flow.waiting else 0.0)],
            "pending_reclaim": [(pool, evictor.pending())],
        }
        return samples[name]

    def _by_outcome(self, table: dict[tuple[Row, str], Histogram]) -> list[tuple[dict[str, str], Histogram]]:
        return [(row.labels | self._pool | {"outcome": outcome}, h) for (row, outcome), h in table.items()]

    def _waiting(self, unit: str) -> list[Sample]:
        # A queue that has emptied reports zero, so that an autoscaler sees it.
        totals = Counter(dict.fromkeys(self._rows, 0))
        for ticket in self._flow.waiting:
            totals[self._rows.of(ticket.request)] += ticket.size if unit == "bytes" else 1
        return [(row.labels | self._pool, total) for row, total in totals.items()]

    def _saturation(self, by_stage: bool) -> Iterator[Sample]:
        for stage, value in self._flow.saturation().items():
            if by_stage or stage == "effective":
                yield self._pool | {"stage": stage}, value

    def _band_use(self, unit: str) -> Iterator[Sample]:
        for priority, band in self._flow.bands.items():
            labels = self._pool | {"priority": str(priority)}
            yield from _share_of_limit(labels, getattr(band, unit), band.spec.limits, unit)

    def _queue_use(self, unit: str) -> Iterator[Sample]:
        if spec := self._flow.spec:
            used = self._flow.bytes if unit == "bytes" else len(self._flow.waiting)
            yield from _share_of_limit(self._pool, used, spec.limits, unit)


def _share_of_limit(labels: Mapping[str, str], used: int, limits: QueueLimits, unit: str) -> Iterator[Sample]:
    if limit := getattr(limits, unit):
        yield labels, used / limit
