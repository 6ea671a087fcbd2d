"""The response of a config that has a `Reporter`, whose metadata rides on the replies to the proxy.

It is sent whenever the usage changes, and not only at the end: clients may hang up as soon as they have the
last event, and a rate limit must still charge them.
"""

from collections.abc import Mapping

from epp._proto import ext_proc_pb2 as pb
from epp.core.booking import Booking
from epp.core.router import Router
from epp.core.types import Request, Usage
from epp.extproc.response import Response
from epp.extproc.transport.interface import Sink, Status
from epp.plugin.roles import Reporter


class _HoldingSink:
    """Holds the replies to one message, until it is known what to add to them."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held: list[bytes] = []
        self.send = self._held.append

    def flush(self, metadata: bytes = b"") -> None:
        held = self._held.copy()
        self._held.clear()
        for reply in held:
            self._sink.send(reply + metadata)
            metadata = b""

    def finish(self, status: Status = Status.OK, details: str = "") -> None:
        self.flush()
        self._sink.finish(status, details)


class ReportingResponse(Response):
    __slots__ = ("_holder", "_reported", "_reported_on", "_reporters")

    def __init__(self, sink: Sink, mode: int, router: Router, booking: Booking) -> None:
        self._holder = _HoldingSink(sink)
        super().__init__(self._holder, mode, router, booking)
        self._reported_on, self._reporters = booking, router.policy.with_role(Reporter)
        self._reported: Usage | None = None

    def headers(self, headers: dict[str, str], served: str | None, end: bool) -> None:
        super().headers(headers, served, end)
        self.unedited = None
        self._flush()

    def body(self, data: bytes, end: bool) -> None:
        super().body(data, end)
        self._flush()

    def trailers(self, trailers: Mapping[str, str]) -> None:
        super().trailers(trailers)
        self._flush()

    def _flush(self) -> None:
        usage = self._reader.usage() if self._reader else self._reported_on.lease.usage
        if usage == self._reported or (usage == Usage() and not self._ended):
            self._holder.flush()
            return
        self._reported = usage
        guard, request = self._router.guard, self._reported_on.request
        # Of two entries for one namespace the proxy would keep only the last, so they are merged first.
        merged = pb.ProcessingResponse()
        for each in self._reporters:
            guard.call("Reporter", each, _add_metadata, (each.plugin, request, usage, merged), None)
        self._holder.flush(merged.SerializeToString())


def _add_metadata(plugin: Reporter, request: Request, usage: Usage, reply: pb.ProcessingResponse) -> None:
    for namespace, values in plugin.response_metadata(request, usage).items():
        reply.dynamic_metadata.get_or_create_struct(namespace).update(values)
