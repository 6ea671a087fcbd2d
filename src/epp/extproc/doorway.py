"""Stands in for an exchange while the picker is overloaded, since most calls are then refused at their first message.

Making and ending an exchange for each would take CPU from the requests that are served.
"""

from collections.abc import Callable

from epp.extproc import wire
from epp.extproc.arrivals import OVERLOADED_REPLY
from epp.extproc.shared import Shared
from epp.extproc.transport.interface import CallHandler, Sink


class Doorway:
    __slots__ = ("_begin", "_exchange", "_processor", "_sink")

    def __init__(self, processor: Shared, sink: Sink, begin: Callable[[Sink], CallHandler]) -> None:
        self._processor = processor
        self._sink = sink
        self._begin = begin
        self._exchange: CallHandler | None = None

    def receive(self, message: bytes) -> None:
        if self._exchange is None:
            # Envoy also opens calls for its own replies, such as a 401. Those begin with response headers.
            is_plain = message.startswith(wire.REQUEST_HEADERS_TAG) and b"-objective" not in message.lower()
            if is_plain and self._processor.turns_away(""):
                self._processor.record_shed(None)
                self._sink.send(OVERLOADED_REPLY)
                self._sink.finish()
                return
            self._exchange = self._begin(self._sink)
        self._exchange.receive(message)

    def half_close(self) -> None:
        if self._exchange is None:
            self._sink.finish()
        else:
            self._exchange.half_close()

    def close(self) -> None:
        if self._exchange is not None:
            self._exchange.close()
