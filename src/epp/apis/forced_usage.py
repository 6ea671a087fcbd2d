"""Asks the engine for a stream's token counts, and hides the event that has them from a client that did not ask."""

import json
import re
from typing import Any

import msgspec

from epp.apis import scan
from epp.apis.rename import NameRestorer, setting_field
from epp.apis.steps import Steps

_MAX_OPTIONS_BYTES = 4096
_MAX_EVENT_BYTES = 16 << 10
"""A longer event is not held back, and so not hidden."""
_FINISH = re.compile(rb'"finish_reason" ?: ?"')
_FINISH_BYTES = len('"finish_reason" : "')
_DATA = b"data:{"
_HAS_CHOICES = re.compile(rb'"choices" ?: ?\[ ?\{')
_BLANK = (b"\n", b"\r\n")


def asking_for_usage(body: bytes) -> Steps[bytes | None]:
    """The body with `stream_options.include_usage` set. None if the client has a wish of its own about usage."""
    text, _ = yield from scan.as_utf8(body)
    options: Any = None
    for start, end in (yield from scan.find_values(text, "stream_options"))[-1:]:
        if end - start > _MAX_OPTIONS_BYTES:
            return None
        try:
            options = msgspec.json.decode(text[start:end])
        except (ValueError, RecursionError):
            return None
    options = {} if options is None else options
    # With `continuous_usage_stats`, asking would add counts to every event.
    if not isinstance(options, dict) or options.get("include_usage") or options.get("continuous_usage_stats"):
        return None
    return (yield from setting_field(body, "stream_options", options | {"include_usage": True}))


class UsageHider:
    """Takes the event that has usage and no choices out of a stream, wherever the stream's chunks are cut.

    That event follows a `finish_reason`, so until one has come, every byte passes at once. After it, the start
    of an event that a chunk's end has cut is held, only until it shows a choice or ends. No client could have
    used that part yet.
    """

    __slots__ = ("_finishing", "_held", "_hid_line", "_line", "_tail", "_then")

    def __init__(self, then: NameRestorer | None = None) -> None:
        """`then` edits what is left."""
        self._then = then
        self._finishing = False
        self._tail = b""
        """The end of what has passed, in case a chunk's end cut `finish_reason`."""
        self._line = b""
        """The present line so far. Of one that is passing, only the first bytes."""
        self._held = False
        """None of the present line has passed. Only the first line of an event is ever held."""
        self._hid_line = False
        """The last line was hidden, so the blank one that ends its event must go too."""

    def feed(self, chunk: bytes) -> bytes:
        """Returns the bytes to send to the client in place of this chunk."""
        if self._finishing:
            chunk = self._filter(chunk)
        elif finish := _FINISH.search(window := self._tail + chunk):
            at = finish.end() - len(self._tail)
            self._finishing, self._line = True, finish[0]
            chunk = chunk[:at] + self._filter(chunk[at:])
        else:
            self._tail = window[-_FINISH_BYTES:]
        return self._then.feed(chunk) if self._then else chunk

    def flush(self) -> bytes:
        """Returns what was held back, when the response ends."""
        rest = self._line if self._held and not _is_usage(self._line) else b""
        self._line, self._held = b"", False
        return self._then.feed(rest) + self._then.flush() if self._then else rest

    def _filter(self, data: bytes) -> bytes:
        *whole, rest = data.split(b"\n")
        return b"".join([*(self._take(line + b"\n") for line in whole), self._take(rest) if rest else b""])

    def _take(self, piece: bytes) -> bytes:
        """Takes a line or a part of one, and returns what may pass."""
        line, ended = self._line + piece, piece.endswith(b"\n")
        out = piece
        if self._held:
            if ended:
                hide = line in _BLANK if self._hid_line else _is_usage(line)
                self._hid_line = hide and not self._hid_line
                out = b"" if hide else line
            elif line == b"\r" if self._hid_line else _may_be_usage(line):
                out = b""
            else:
                out, self._held, self._hid_line = line, False, False
        if ended:
            self._line, self._held = b"", self._hid_line or line in _BLANK
        else:
            self._line = line if self._held else line[: len(b"\r\n")]
        return out


def _may_be_usage(start: bytes) -> bool:
    opening = start[: len(_DATA) + 1].replace(b": ", b":", 1)[: len(_DATA)]
    return _DATA.startswith(opening) and len(start) <= _MAX_EVENT_BYTES and not _HAS_CHOICES.search(start)


def _is_usage(line: bytes) -> bool:
    if not (b'"usage"' in line and _may_be_usage(line)):
        return False
    try:
        event = json.loads(line[len(b"data:") :])
    except (ValueError, RecursionError):
        return False
    return isinstance(event.get("usage"), dict) and not (event.get("choices") or event.get("error"))
