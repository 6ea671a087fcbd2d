"""An exchange that times itself, for llm-d's metrics of streams.

It adds work to every token, so it takes the plain one's place only while those metrics are exported.
"""

from collections.abc import Callable, Container
from time import perf_counter
from typing import Protocol

from epp.apis.parse import reading
from epp.apis.steps import Steps
from epp.apis.table import APIS
from epp.core.errors import Rejected
from epp.core.types import Request
from epp.extproc.exchange import Exchange, Processor
from epp.extproc.phases import Phase
from epp.extproc.transport.interface import Sink, Status


class Timings(Protocol):
    """Where the measurements go. All are in seconds."""

    def gap_recorder(self, request: Request) -> Callable[[float], None]:
        """What takes the gaps between the chunks of this request's response."""

    def parse_recorder(self, point: str, parser: str) -> Callable[[float], None]:
        """What takes the times of one of upstream's parsers, at one of its extension points."""

    def request_answered(self, seconds: float) -> None:
        """The proxy has the destination or the refusal, this long after the request's headers came."""

    def stream_closed(self, code: str, open_s: float, response_work_s: float) -> None:
        """`code` is gRPC's status, as Go spells it."""


class TimedProcessor(Processor):
    timings: Timings
    """Set before the first exchange."""

    def __call__(self, sink: Sink) -> Exchange:
        return _TimedExchange(self, sink)


class _StatusKeepingSink:
    __slots__ = ("_finish", "code", "send")

    def __init__(self, sink: Sink) -> None:
        self.send, self._finish = sink.send, sink.finish
        self.code = ""

    def finish(self, status: Status = Status.OK, details: str = "") -> None:
        self.code = self.code or ("OK" if status is Status.OK else status.name.title().replace("_", ""))
        self._finish(status, details)


class _TimedExchange(Exchange):
    __slots__ = (
        "_chunk_at",
        "_kept",
        "_opened_at",
        "_record_gap",
        "_record_parse",
        "_response_work_s",
        "_timings",
    )

    def __init__(self, processor: TimedProcessor, sink: Sink) -> None:
        self._kept = _StatusKeepingSink(sink)
        super().__init__(processor, self._kept)
        self._timings = processor.timings
        self._opened_at = perf_counter()
        self._chunk_at = self._response_work_s = 0.0
        self._record_gap: Callable[[float], None] | None = None
        self._record_parse: Callable[[float], None] | None = None

    def receive(self, message: bytes) -> None:
        began, booking = perf_counter(), self._booking
        bytes_before = booking.response_bytes if booking else 0
        Exchange.receive(self, message)
        if self._response is None:
            return
        self._response_work_s += (work_s := perf_counter() - began)
        if not booking or booking.response_bytes == bytes_before:
            return
        if self._record_parse:
            self._record_parse(work_s)
        if booking.lease.streaming:
            if self._record_gap:
                self._record_gap(began - self._chunk_at)
            else:
                self._record_gap = self._timings.gap_recorder(booking.request)
            self._chunk_at = began

    def close(self) -> None:
        super().close()
        open_s = perf_counter() - self._opened_at
        self._timings.stream_closed(self._kept.code or "Canceled", open_s, self._response_work_s)

    def _read(self, request: Request, data: bytes, enabled: Container[str] | None = None) -> Steps[None]:
        """Parses the request. The pauses between the steps of a large body are not counted."""
        work_s, began = 0.0, perf_counter()
        for _ in reading(request, data, enabled):
            work_s += perf_counter() - began
            yield
            began = perf_counter()
        if parser := request.api and APIS[request.api].parser:
            self._timings.parse_recorder("RequestParsing", parser)(work_s + perf_counter() - began)
            self._record_parse = self._timings.parse_recorder("ResponseParsing", parser)

    def _enter(self, phase: Phase) -> None:
        if phase is Phase.FORWARDED:
            self._timings.request_answered(perf_counter() - self._opened_at)
        super()._enter(phase)

    def _refuse(self, error: Rejected) -> None:
        # A request that is evicted has been answered once already.
        if self.phase < Phase.FORWARDED:
            self._timings.request_answered(perf_counter() - self._opened_at)
        super()._refuse(error)
