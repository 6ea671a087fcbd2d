"""Reads a response as it passes, and tells the booking what it shows: output, the first token, errors, usage.

A stream's tokens come in events that differ only in their text. So one is read in full, and after it any chunk
of the same form is measured by its size alone.
"""

import re

from epp.apis import events
from epp.apis.table import Api
from epp.apis.usage import UsageReader
from epp.core.booking import Booking
from epp.core.served_models import StoredResponses

_NEWLINE = ord("\n")
_HEAD_BYTES = 8192
"""How far into a response its ids are looked for."""
_EVENT_EDGE_BYTES = 4096
"""Of a long event, only this much of each end is kept. An error's kind and its code are at the ends."""
_MAX_EVENTS = 128
"""Of a chunk with more events than this, only the first and the last are read, so that no chunk takes long."""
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
        "_max_text_bytes",
        "_start",
        "_stored",
        "_unfinished",
        "_unread",
        "_usage",
        "_usage_key",
        "awaits_token",
        "saw_last_event",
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
        self._unfinished = b""
        """An event that the end of a chunk has cut."""
        self._unread = b""
        """The latest chunk, if it was only measured."""
        self.awaits_token = False
        """The first token will be seen, and has not come yet."""
        self.saw_last_event = False
        # The form of a token's event. A limit of 0 on its text means that every chunk must be read.
        self._start = b""
        self._data_at = self._ending_bytes = self._envelope_bytes = self._max_text_bytes = 0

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
        ):
            self._booking.count_chunk(size, text_bytes)
            self._unread = data
            if (usage := self._usage) is not None and data.find(self._usage_key) >= 0:
                usage.feed(data)
            return
        if self._usage is not None:
            self._usage.feed(data)
        if self._id_fields:
            self._look_for_ids(self._head + data[:_HEAD_BYTES])
        if self._api is not None:
            self._read_chunk(data, self._api)
        else:
            # Some servers keep a slow answer's connection alive with white space.
            is_output = self._booking.lease.status < 400 and not data.isspace()
            self._booking.count_chunk(size, 0 if is_output else None)

    def release(self, *, ended: bool) -> None:
        """Ends the booking, with any usage and error that were reported. `ended` says that the body's end came."""
        for event in (self._unread, self._unfinished):
            if event:
                self._note_ending(event)
        # SDKs hang up at the last event, without waiting for the end of the body.
        complete = ended or self.saw_last_event
        self._booking.release(complete=complete, usage=self._usage.usage() if self._usage else None)

    def _look_for_ids(self, head: bytes) -> None:
        missing = []
        for field in self._id_fields:
            if found := re.search(rb'"%b"\s*:\s*"([^"\\]{1,256})"' % field.encode(), head[:_HEAD_BYTES]):
                self._stored.remember(found[1].decode(errors="replace"), self._booking.lease.endpoint)
            else:
                missing.append(field)
        self._id_fields, self._head = (
            (tuple(missing), head) if missing and len(head) < _HEAD_BYTES else ((), b"")
        )

    def _read_chunk(self, data: bytes, api: Api) -> None:
        """Reads a chunk that is not one token of the known form: it may hold many events, or part of one."""
        booking, text = self._booking, self._unfinished + data
        if self._unread:
            self._note_ending(self._unread)
            self._unread = b""
        crlf = b"\r" in text
        *whole, rest = (text.replace(b"\r\n", b"\n") if crlf else text).split(b"\n\n")
        self._unfinished = _shortened(rest) if rest else b""
        count = len(whole)
        if count > _MAX_EVENTS:
            del whole[_MAX_EVENTS // 2 : -_MAX_EVENTS // 2]
        output_bytes, prefilled, failure = 0, False, None
        for event in whole:
            text_bytes = len(event) + 2 - self._envelope_bytes
            known = 0 < text_bytes <= _TEXT_SLACK_BYTES and self._start and event.startswith(self._start)
            if known and not crlf and b"error" not in event:
                output_bytes += text_bytes
                continue
            event = _shortened(event).lstrip(b"\n")
            # The server sends its 200 before the engine sees the request, so a refusal comes as an event.
            started = prefilled or booking.lease.output_events or booking.lease.first_token_at is not None
            if status := events.failure_status(event, 500 if started else 400):
                failure = failure or status
            elif events.LAST_EVENT.match(event):
                self.saw_last_event = True
            elif text_bytes := events.output_bytes(event, api):
                output_bytes, prefilled = output_bytes + text_bytes, prefilled or not failure
                self._learn_form(event, text_bytes, crlf)
            elif self.awaits_token and not failure and not prefilled:
                prefilled = events.follows_prefill(event, api, booking.lease.endpoint.metrics.engine)
        booking.count_chunk(len(data), output_bytes * count // len(whole) if output_bytes else None)
        if prefilled and self.awaits_token:
            self.awaits_token = False
            booking.first_token()
        if failure:
            self._fail(failure)
        if rest or self._id_fields:
            self._max_text_bytes = 0
        elif self._start and not self._max_text_bytes:
            self._max_text_bytes = _TEXT_SLACK_BYTES

    def _learn_form(self, event: bytes, text_bytes: int, crlf: bool) -> None:
        if (start := events.common_start(event)) is None:
            self._start, self._max_text_bytes = b"", 0
            return
        self._start, self._data_at = start, len(start) + len(b"\r\n")
        self._ending_bytes = len(b"\n\r\n" if crlf else b"\n\n")
        returns = event.count(b"\n") + 2 if crlf else 0
        self._envelope_bytes = len(event) + 2 + returns - text_bytes
        self._max_text_bytes = text_bytes + _TEXT_SLACK_BYTES

    def _note_ending(self, event: bytes) -> None:
        """Looks for a failure, or the last event, in one that has not been read."""
        if status := events.failure_status(event, 500):
            self._fail(status)
        elif events.LAST_EVENT.match(event):
            self.saw_last_event = True

    def _fail(self, status: int) -> None:
        self.awaits_token = False
        if self._booking.lease.status < 400:
            self._booking.stream_failed(status)


def _shortened(event: bytes) -> bytes:
    if len(event) <= 2 * _EVENT_EDGE_BYTES:
        return event
    return event[:_EVENT_EDGE_BYTES] + event[-_EVENT_EDGE_BYTES:]
