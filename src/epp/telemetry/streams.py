"""llm-d's metrics of ext_proc streams. `extproc.timed` measures them."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from epp.core.guard import Stopwatch
from epp.core.types import Request
from epp.telemetry.exposition import Sample, Supplier
from epp.telemetry.rows import Rows
from epp.telemetry.series import new_histogram


class StreamMetrics:
    def __init__(self, rows: Rows, stopwatch: Stopwatch) -> None:
        self._rows = rows
        self._stopwatch = stopwatch
        self._codes: Counter[str] = Counter()
        self._histograms = {
            key: new_histogram(key)
            for key in ("request_processing", "response_processing", "stream_duration")
        }

    def gap_recorder(self, request: Request) -> Callable[[float], None]:
        return self._rows.of(request).histograms["itl"].observe

    def parse_recorder(self, point: str, parser: str) -> Callable[[float], None]:
        return self._stopwatch(point, parser, parser)

    def request_answered(self, seconds: float) -> None:
        self._histograms["request_processing"].observe(seconds)

    def stream_closed(self, code: str, open_s: float, response_work_s: float) -> None:
        self._codes[code] += 1
        self._histograms["stream_duration"].observe(open_s)
        if response_work_s:
            self._histograms["response_processing"].observe(response_work_s)

    def suppliers(self) -> dict[str, Supplier]:
        return {key: partial(self._samples, key) for key in self._histograms} | {"streams": self._codes.copy}

    def _samples(self, key: str) -> list[Sample]:
        return [({}, self._histograms[key])]
