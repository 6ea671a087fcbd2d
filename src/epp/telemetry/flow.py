"""The series of flow control."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from epp.core.events import RouterObserver
from epp.core.flow_control import FlowControl
from epp.core.flow_queues import QueueLimits, QueueOutcome
from epp.core.types import Request
from epp.telemetry import series
from epp.telemetry.exposition import Family, Histogram, Reading
from epp.telemetry.rows import Row, Rows

_WAIT = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)
_FLOW = "fairness_id priority"
_QUEUE = f"{_FLOW} inference_pool model_name target_model_name"

# Each row is a name's suffix, its type, its labels and its help.
_BOTH = (
    ("request_queue_duration_seconds", "histogram", f"{_QUEUE} outcome", "Seconds that a request waited."),
    (
        "request_enqueue_duration_seconds",
        "histogram",
        f"{_FLOW} outcome",
        "Seconds spent on queueing a request.",
    ),
    ("dispatch_cycle_duration_seconds", "histogram", "", "Seconds that one pass over the queue took."),
    ("queue_size", "gauge", _QUEUE, "Requests that are waiting."),
    ("queue_bytes", "gauge", _QUEUE, "Body bytes of the requests that are waiting."),
    (
        "pool_saturation",
        "gauge",
        "inference_pool stage",
        "How full the pool is. Dispatch stops at 1 by default.",
    ),
)
_LLM_D = (
    ("requests_total", "counter", "outcome priority inference_pool", "Requests that have left the queue."),
    (
        "capacity_utilization_requests",
        "gauge",
        "priority inference_pool",
        "Share of a band's request limit in use.",
    ),
    (
        "capacity_utilization_bytes",
        "gauge",
        "priority inference_pool",
        "Share of a band's byte limit in use.",
    ),
    ("global_capacity_utilization_requests", "gauge", "inference_pool", "Share of the request limit in use."),
    ("global_capacity_utilization_bytes", "gauge", "inference_pool", "Share of the byte limit in use."),
)


class FlowMetrics(RouterObserver):
    def __init__(self, flow: FlowControl, rows: Rows, pool: str) -> None:
        self._flow = flow
        self._rows = rows
        self._pool = {"inference_pool": pool}
        self._waits: dict[tuple[Row, str], Histogram] = defaultdict(partial(Histogram, _WAIT))
        self._entries: dict[tuple[Row, str], Histogram] = defaultdict(partial(Histogram, series.FAST))
        self._cycles = Histogram(series.FAST)

    def queue_entered(self, request: Request, outcome: QueueOutcome | None, seconds: float) -> None:
        queued = outcome in (None, QueueOutcome.DISPATCHED)
        name = "NotYetFinalized" if queued or outcome is None else outcome.value
        self._entries[self._rows.of(request), name].observe(seconds)

    def queue_left(self, request: Request, outcome: QueueOutcome, waited_s: float) -> None:
        self._waits[self._rows.of(request), outcome.value].observe(waited_s)

    def queue_cycled(self, seconds: float) -> None:
        self._cycles.observe(seconds)

    def series(self, schemes: Sequence[str]) -> Iterator[tuple[Family, Callable[[], Iterable[Reading]]]]:
        sources: dict[str, Callable[[], Iterable[Reading]]] = {
            "request_queue_duration_seconds": partial(self._by_outcome, self._waits),
            "request_enqueue_duration_seconds": partial(self._by_outcome, self._entries),
            "dispatch_cycle_duration_seconds": lambda: (
                [({}, self._cycles)] if any(self._cycles.counts) else []
            ),
            "queue_size": partial(self._waiting, "requests"),
            "queue_bytes": partial(self._waiting, "bytes"),
            "pool_saturation": partial(self._saturation, "llm-d" in schemes),
            "requests_total": lambda: [
                (labels, sum(h.counts)) for labels, h in self._by_outcome(self._waits)
            ],
        }
        for unit in ("requests", "bytes"):
            sources[f"capacity_utilization_{unit}"] = partial(self._band_use, unit)
            sources[f"global_capacity_utilization_{unit}"] = partial(self._global_use, unit)
        for scheme, prefix, table in (
            ("gie", "inference_extension", _BOTH),
            ("llm-d", "llm_d_epp", _BOTH + _LLM_D),
        ):
            for suffix, kind, labels, text in table if scheme in schemes else ():
                name = f"{prefix}_flow_control_{suffix}"
                kept = [label for label in labels.split() if label != "stage" or "llm-d" in schemes]
                yield Family(name, kind, text, name, kept), sources[suffix]

    def _by_outcome(self, table: dict[tuple[Row, str], Histogram]) -> list[tuple[dict[str, str], Histogram]]:
        return [(row.labels | self._pool | {"outcome": outcome}, h) for (row, outcome), h in table.items()]

    def _waiting(self, unit: str) -> list[Reading]:
        totals = Counter({row: 0 for row, _ in self._entries})
        for ticket in self._flow.waiting:
            totals[self._rows.of(ticket.request)] += ticket.size if unit == "bytes" else 1
        return [(row.labels | self._pool, total) for row, total in totals.items()]

    def _saturation(self, by_stage: bool) -> list[Reading]:
        stages = self._flow.saturation().items()
        return [
            (self._pool | {"stage": name}, value) for name, value in stages if by_stage or name == "effective"
        ]

    def _band_use(self, unit: str) -> Iterator[Reading]:
        for priority, band in self._flow.bands.items():
            yield from _share(
                self._pool | {"priority": str(priority)}, getattr(band, unit), band.spec.limits, unit
            )

    def _global_use(self, unit: str) -> Iterator[Reading]:
        if spec := self._flow.spec:
            used = self._flow.bytes if unit == "bytes" else len(self._flow.waiting)
            yield from _share(self._pool, used, spec.limits, unit)


def _share(labels: dict[str, str], used: int, limits: QueueLimits, unit: str) -> Iterator[Reading]:
    if limit := getattr(limits, unit):
        yield labels, used / limit
