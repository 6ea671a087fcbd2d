"""Reads a response as it passes, and tells the booking what it shows: output, the first token, errors, usage.

A stream's tokens come in events that differ only in their text. So one is read in full, and after it any chunk
of the same form is measured by its size alone.
"""

import re

from epp.apis import events
from epp.apis.table import Api
from epp.apis.usage import UsageReader
from epp.core.booking import Booking
from epp.core.stored_responses import StoredResponses
from epp.core.types import Usage

_NEWLINE = ord("\n")
_HEAD_BYTES = 8192
"""How far into a response its ids are looked for."""
_EVENT_EDGE_BYTES = 4096
"""Of a long event, only this much of each end is kept. An error's kind and its code are at the ends."""
_MAX_EVENTS = 128
"""Of a chunk with more events than this, only the first and the last are read, so that no chunk takes long."""
_MAX_READ_BYTES = 128 << 10
_TEXT_SLACK_BYTES = 32
"""A chunk with this much more text than the last one that was read may be of another form, so it is read too."""


class ResponseReader:
    """Counts the chunks of any response. The `read_` methods say what else to look for."""

    __slots__ = (
        "_api",
        "_booking",
        "_data_at",
        "_ending_bytes",
        "_envelope_bytes",
        "_head",
        "_id_fields",
        "_lines",
        "_max_text_bytes",
        "_saw_last_event",
        "_start",
        "_stored",
        "_unfinished",
        "_unread",
        "_usage",
        "_usage_key",
        "awaits_token",
    )

    def __init__(self, booking: Booking, stored: StoredResponses) -> None:
        self._booking = booking
        self._stored = stored
        self._api: Api | None = None
        """Set if the body is a stream of events."""
        self._usage: UsageReader | None = None
        self._usage_key = b""
        self._id_fields: tuple[str, ...] = ()
        """The fields that hold ids which have not been found yet."""
        self._head = b""
        self._unfinished = ""
        """An event that the end of a chunk has cut."""
        self._unread = b""
        """The latest chunk, if it was only measured."""
        self.awaits_token = False
        """The first token will be seen, and has not come yet."""
        self._saw_last_event = False
        # The form of a token's event. A limit of 0 on its text means that every chunk must be read.
        self._start = b""
        self._data_at = self._lines = self._ending_bytes = self._envelope_bytes = self._max_text_bytes = 0

    def read_usage(self, api: Api) -> None:
        self._usage = UsageReader(api.usage_field)
        self._usage_key = self._usage.key

    def read_ids(self, api: Api) -> None:
        """The response names things that only this endpoint holds."""
        self._id_fields = api.id_fields

    def read_events(self, api: Api, *, timed: bool) -> None:
        """The body is this API's events. `timed` says that the first token's arrival is the end of the prefill."""
        self._api = api
        if timed:
            self._booking.stream_began()
            self.awaits_token = True

    def feed(self, data: bytes) -> None:
        """Takes a chunk that is not empty. This runs for every token, so it avoids calls where it can."""
        size = len(data)
        text_bytes = size - self._envelope_bytes
        if (
            0 < text_bytes <= self._max_text_bytes
            and data.find(_NEWLINE, self._data_at) == size - self._ending_bytes
            and data.startswith(self._start)
        ) or (
            text_bytes > self._envelope_bytes
            and self._max_text_bytes
            and (text_bytes := self._measure_tokens(data))
        ):
            self._booking.count_chunk(size, text_bytes)
            self._unread = data
            if (usage := self._usage) is not None and data.find(self._usage_key) >= 0:
                usage.feed(data)
            return
        usage = self._usage
        if usage is not None and (usage.carry or data[-1] != _NEWLINE or data.find(self._usage_key) >= 0):
            usage.feed(data)
        if self._id_fields:
            self._look_for_ids(self._head + data[:_HEAD_BYTES])
        if self._api is not None:
            self._read_chunk(data, self._api)
        else:
            # Some servers keep a slow answer's connection alive with white space.
            is_output = self._booking.lease.status < 400 and not data.isspace()
            self._booking.count_chunk(size, 0 if is_output else None)

    def between_events(self) -> bool:
        """Whether the body is a stream of events, has more to come, and is not in the middle of one."""
        return self._api is not None and not (self._unfinished or self._saw_last_event)

    def usage(self) -> Usage:
        """The token counts that have been reported so far."""
        return self._usage.usage() if self._usage else Usage()

    def release(self, *, ended: bool) -> None:
        """Ends the booking, with any usage and error that were reported. `ended` says that the body's end came."""
        if self._unread:
            self._read_last_measured()
        if self._unfinished and (status := events.failure_status(self._unfinished, 500)):
            self._fail(status)
        # SDKs hang up at the last event, without waiting for the end of the body.
        complete = ended or self._saw_last_event or bool(events.LAST_EVENT.match(self._unfinished))
        self._booking.release(complete=complete, usage=self.usage())

    def _look_for_ids(self, head: bytes) -> None:
        missing = []
        for field in self._id_fields:
            if found := re.search(rb'"%b"\s*:\s*"([^"\\]{1,256})"' % field.encode(), head[:_HEAD_BYTES]):
                lease, stored_id = self._booking.lease, found[1].decode(errors="replace")
                self._stored.remember(stored_id, lease.endpoint)
                lease.response_id = lease.response_id or stored_id
            else:
                missing.append(field)
        self._id_fields, self._head = (
            (tuple(missing), head) if missing and len(head) < _HEAD_BYTES else ((), b"")
        )

    def _measure_tokens(self, data: bytes) -> int:
        """The length of the text in a chunk that has only tokens of the known form, as a busy proxy sends. Else 0."""
        count = data.count(self._start, 0, _MAX_READ_BYTES)
        text_bytes = len(data) - count * self._envelope_bytes
        fits = count > 1 and count <= text_bytes <= count * self._max_text_bytes and data.endswith(b"\n\n")
        if not (fits and data.startswith(self._start) and data.count(_NEWLINE) == count * self._lines):
            return 0
        self._booking.lease.merged_events += count - 1
        return text_bytes

    def _read_chunk(self, data: bytes, api: Api) -> None:
        """Reads a chunk of any form: it may hold many events, or part of one."""
        booking, lease = self._booking, self._booking.lease
        # A proxy that buffers responses sends a whole stream at once. Only the ends of a huge one are read.
        read = data
        if len(data) > _MAX_READ_BYTES:
            read = data[: _MAX_READ_BYTES // 2] + data[-_MAX_READ_BYTES // 2 :]
        text = self._unfinished + read.decode("latin-1")
        if self._unread:
            self._read_last_measured()
        crlf = "\r" in text
        whole = (text.replace("\r\n", "\n") if crlf else text).split("\n\n")
        rest, count = whole.pop(), len(whole)
        if count > _MAX_EVENTS:
            del whole[_MAX_EVENTS // 2 : -_MAX_EVENTS // 2]
        outputs, output_bytes, prefilled, failure = 0, 0, False, None
        for event in whole:
            event = (event if len(event) <= _EVENT_EDGE_BYTES else _shortened(event)).lstrip("\n")
            # The server sends its 200 before the engine sees the request, so a refusal comes as an event.
            started = prefilled or lease.output_events or lease.first_token_at is not None
            if events.LAST_EVENT.match(event):
                self._saw_last_event = True
            elif status := events.failure_status(event, 500 if started else 400):
                failure = failure or status
            elif text_bytes := events.output_bytes(event, api):
                output_bytes, prefilled = output_bytes + text_bytes, prefilled or not failure
                outputs += 1
                self._learn_form(event, text_bytes, crlf)
            elif self.awaits_token and not failure and not prefilled:
                prefilled = events.follows_prefill(event, api, lease.endpoint.metrics.engine)
        all_text_bytes = None
        if outputs:
            all_parts, read_parts = count * len(data), len(whole) * len(read)
            all_text_bytes = output_bytes * all_parts // read_parts
            lease.merged_events += outputs * all_parts // read_parts - 1
        booking.count_chunk(len(data), all_text_bytes)
        if prefilled and self.awaits_token:
            self.awaits_token = False
            booking.first_token()
        if failure:
            self._fail(failure)
        self._unfinished = rest and _shortened(rest)
        if rest or self._id_fields:
            self._max_text_bytes = 0
        elif self._start and not self._max_text_bytes:
            self._max_text_bytes = _TEXT_SLACK_BYTES

    def _learn_form(self, event: str, text_bytes: int, crlf: bool) -> None:
        if (start := events.common_start(event)) is None:
            self._start, self._max_text_bytes = b"", 0
            return
        self._start, self._data_at = start.encode("latin-1"), len(start) + len("\r\n")
        self._lines, self._ending_bytes = event.count("\n") + 2, len("\n\r\n" if crlf else "\n\n")
        self._envelope_bytes = len(event) + 2 + crlf * self._lines - text_bytes
        self._max_text_bytes = text_bytes + _TEXT_SLACK_BYTES

    def _read_last_measured(self) -> None:
        """The event that gives the reason for finishing has a token's form, and that reason may be a failure."""
        event, self._unread = self._unread.decode("latin-1"), b""
        if status := events.failure_status(event, 500):
            self._fail(status)

    def _fail(self, status: int) -> None:
        self.awaits_token = False
        if self._booking.lease.status < 400:
            self._booking.stream_failed(status)


def _shortened(event: str) -> str:
    if len(event) <= 2 * _EVENT_EDGE_BYTES:
        return event
    return event[:_EVENT_EDGE_BYTES] + event[-_EVENT_EDGE_BYTES:]
