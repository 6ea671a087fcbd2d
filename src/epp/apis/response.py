"""Reads a response as it passes, and tells the booking what it shows: chunks, the first token, errors, usage."""

import re

from epp.apis.table import APIS, Api
from epp.apis.usage import UsageReader
from epp.core.booking import Booking
from epp.core.served_models import StoredResponses

# Any API's last event counts on any stream: servers mix them, and streams of unknown paths use them too.
_LAST_EVENT = re.compile(b"(?m)^(?:%b)" % b"|".join(sorted({api.last_event for api in APIS.values()})))
_EVENT_END = re.compile(rb"\n\r?\n")
_ERROR_EVENT = re.compile(rb'(?m)^(?:event: ?error\s+data:|error: ?\{|data: ?\{\s*"error"\s*:\s*[{"])')
_ERROR_CODE = re.compile(rb'"code"\s*:\s*([45]\d\d)\b')
_RESPONSE_ID = re.compile(rb'"id"\s*:\s*"([^"\\]{1,256})"')
_NEWLINE = ord("\n")
_HEAD_BYTES = 8192
"""How far into a response its id is looked for, and how much of an unfinished event is kept."""
_TAIL_BYTES = 2048
"""An error event after the first token is seen only if it begins within this many bytes of the end."""


class ResponseReader:
    """Counts the chunks of any response. After `read_as`, it also reads what they say."""

    __slots__ = ("_booking", "_event", "_head", "_stored", "_tail", "_usage", "token_marker")

    def __init__(self, booking: Booking, stored: StoredResponses) -> None:
        self._booking = booking
        self._stored = stored
        self._usage: UsageReader | None = None
        self._head: bytes | None = None
        """The start of a stored response, until its id is found."""
        self._tail = b"", b""
        """The end of the body so far, in two parts so that it never has to be trimmed."""
        self._event = b""
        """An unfinished event that may be the first token."""
        self.token_marker = b""
        """What marks the first token. Empty once that has come, or if it will not be seen."""

    def read_as(self, api: Api, *, succeeded: bool, streamed: bool) -> None:
        """The body is this API's JSON or events. `streamed` says that events arrive as they are generated."""
        self._usage = UsageReader(api.usage_field)
        if succeeded and api.stores_responses:
            self._head = b""
        if succeeded and streamed:
            self._booking.stream_began()
            self.token_marker = api.first_token

    def feed(self, data: bytes) -> None:
        """Takes a chunk that is not empty. This runs for every token, so it avoids calls where it can."""
        self._booking.count_chunk(len(data))
        usage = self._usage
        if usage is not None and (usage.carry or data[-1] != _NEWLINE or data.find(usage.key) >= 0):
            usage.feed(data)
        if self._head is not None:
            self._look_for_id(self._head + data[:_HEAD_BYTES])
        if self.token_marker:
            self._look_for_token(data)
        older, newer = self._tail
        self._tail = (newer, data) if len(newer) >= _TAIL_BYTES else (older, newer + data)

    def saw_last_event(self) -> bool:
        return bool(_LAST_EVENT.search(b"".join(self._tail)))

    def release(self, *, complete: bool) -> None:
        """Ends the booking, with the usage and any error that the response reported."""
        booking = self._booking
        if booking.lease.streaming and booking.lease.status < 400:
            # An engine that dies in mid-stream says so in an event, and then ends the stream as usual.
            tail = b"".join(self._tail)[-_TAIL_BYTES:]
            if status := _status_of_error(tail, 500):
                booking.stream_failed(status)
        booking.release(complete=complete, usage=self._usage.usage() if self._usage else None)

    def _look_for_id(self, head: bytes) -> None:
        if found := _RESPONSE_ID.search(head, 0, _HEAD_BYTES):
            self._stored.remember(found[1].decode(errors="replace"), self._booking.lease.endpoint)
        self._head = None if found or len(head) >= _HEAD_BYTES else head

    def _look_for_token(self, data: bytes) -> None:
        *events, self._event = _EVENT_END.split(self._event + data)
        if len(self._event) > _HEAD_BYTES:
            events.append(self._event)
            self._event = b""
        for event in events:
            # The server sends its 200 before the engine sees the request, so a refusal comes as an event.
            if status := _status_of_error(event, 400):
                self._booking.stream_failed(status)
            elif self.token_marker in event and not _LAST_EVENT.match(event):
                self._booking.first_token()
            else:
                continue
            self.token_marker = self._event = b""
            return


def _status_of_error(events: bytes, default: int) -> int | None:
    """The HTTP status that an error event stands for, or None if there is no such event."""
    if b"error" not in events or not (error := _ERROR_EVENT.search(events)):
        return None
    code = _ERROR_CODE.search(events, error.start())
    return int(code[1]) if code else default
