"""Changes the model's name in a request, and changes it back in the response. No other byte moves."""

import json
import re

from epp.apis import form, scan
from epp.apis.scan import STRING
from epp.apis.steps import Steps, joined
from epp.apis.table import APIS
from epp.core.types import ModelSource, Request

_MAX_FORM_REPEATS = 16


def _quoted(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def rewriting(request: Request, body: bytes) -> Steps[bytes]:
    """The request's body, with its target model in place of the client's name for it."""
    if request.model_source is ModelSource.TARGET:
        return body
    field = APIS[request.api].model_field
    if request.model_source is ModelSource.FORM:
        boundary = form.boundary_of(request.headers["content-type"]) or b""
        return (yield from _setting_form_field(body, boundary, field, request.target_model))
    return (yield from setting_field(body, field, request.target_model))


def _setting_form_field(body: bytes, boundary: bytes, field: str, value: str) -> Steps[bytes]:
    named = [
        part for part in (yield from form.parts_of(body, boundary)) if part.name == field and not part.is_file
    ]
    view, copied = memoryview(body), 0
    pieces: list[bytes | memoryview] = []
    for part in named[-_MAX_FORM_REPEATS:]:
        pieces += view[copied : part.start], value.encode()
        copied = part.end
    return (yield from joined([*pieces, view[copied:]]))


def setting_field(body: bytes, field: str, value: object) -> Steps[bytes]:
    """Sets a top-level field of a JSON object, such as the model's name, adding the field if it is absent."""
    body, encoding = yield from scan.as_utf8(body)
    view = memoryview(body)
    parts: list[bytes | memoryview] = []
    copied = 0
    # Every copy of the field is set, because parsers differ on whether the first counts or the last.
    for start, end in (yield from scan.find_values(body, field)):
        parts += view[copied:start], _quoted(value)
        copied = end
    if not parts:
        copied = body.index(b"{") + 1
        empty = body.startswith(b"}", (yield from scan.skip_space(body, copied)))
        parts += view[:copied], _quoted(field), b":", _quoted(value), b"" if empty else b","
    body = yield from joined([*parts, view[copied:]])
    return (yield from scan.transcoded(body, "utf-8", encoding))


def _nested(flat: bytes, depth: int) -> bytes:
    """A pattern for a list or object of up to that depth, in which `flat` matches all but the brackets."""
    inner = b"|" + _nested(flat, depth - 1) if depth > 1 else b""
    return rb"[\[{](?:%b%b)*+[]}]" % (flat, inner)


_GAP = rb"[ \t]{0,16}"
_STRUCTURE = re.compile(rb'[]["{}\n]')
_STRING_REST = re.compile(rb'(?:[^"\\\n]++|\\[^\n])*+')
_FLAT = rb'[^]["{}\n]++|"%b"' % _STRING_REST.pattern
_WHOLE_VALUES = re.compile(rb"(?:%b|%b)*+" % (_FLAT, _nested(_FLAT, 4)))
# Anthropic's and the Responses API's events keep the model one level down.
_ENVELOPES = (b'"message":{', b'"response":{')
_FIELD = re.compile(rb'("model"%b:%b)(%b)|"(?:message|response)"%b:%b\{' % (_GAP, _GAP, STRING, _GAP, _GAP))


class NameRestorer:
    """Gives a JSON or SSE response the client's name for the model, wherever its chunks are cut.

    It follows the nesting, so a `model` in a tool call's arguments is left alone. It holds back only a
    field that a chunk's end has cut, which no client could have used yet.
    """

    def __init__(self, served_name: str, client_name: str, *, events: bool) -> None:
        ascii_only = json.dumps(served_name).encode()
        self._served = {_quoted(served_name), ascii_only, ascii_only.replace(b"/", b"\\/")}
        self._wanted = [*_ENVELOPES, *(b'"model":' + name.translate(None, b" ") for name in self._served)]
        self._longest = max(map(len, (*self._served, *_ENVELOPES))) + len(b'"model":') + 32
        self._client = _quoted(client_name)
        self._events = events
        self._held = b""
        self._depth = 0
        self._model_depth = 1
        self._in_string = False
        self._done = False
        """This document's name is restored. In SSE the next line begins a new document."""

    def feed(self, chunk: bytes) -> bytes:
        """Returns the bytes to send to the client in place of this chunk."""
        data, self._held = self._held + chunk, b""
        out: list[bytes] = []
        copied = position = 0
        while position < len(data):
            if self._done:
                position = data.find(b"\n", position) if self._events else -1
                if position < 0:
                    break
            elif self._in_string:
                position = self._skip_string(data, position)
                continue
            elif self._depth > self._model_depth and (values := _WHOLE_VALUES.match(data, position)):
                position = values.end()
            mark = _STRUCTURE.search(data, position)
            if mark is None:
                break
            position = mark.end()
            if mark[0] != b'"':
                self._nest(mark[0])
            elif self._depth != self._model_depth:
                self._in_string = True
            elif field := _FIELD.match(data, mark.start(), mark.start() + self._longest):
                if field[2] in self._served:
                    out += data[copied : field.end(1)], self._client
                    copied = position = field.end()
                    self._done = True
                elif field[2] is None and self._depth == 1:
                    position, self._depth, self._model_depth = field.end(), 2, 2
                else:
                    self._in_string = True
            elif self._may_be_cut(data, mark.start()):
                self._held = data[mark.start() :]
                break
            else:
                self._in_string = True
        out.append(data[copied : len(data) - len(self._held)])
        return b"".join(out)

    def flush(self) -> bytes:
        """Returns what was held back, when the response ends."""
        held, self._held = self._held, b""
        return held

    def _nest(self, mark: bytes) -> None:
        if mark in b"[{":
            self._depth += 1
        elif mark in b"]}":
            self._depth -= 1
            if self._depth < self._model_depth:
                self._model_depth = 1
        elif self._events:
            self._depth, self._model_depth, self._done = 0, 1, False

    def _skip_string(self, data: bytes, position: int) -> int:
        rest = _STRING_REST.match(data, position)
        assert rest is not None
        end = rest.end()
        if end == len(data) - 1 and data.endswith(b"\\"):
            self._held = b"\\"
            return len(data)
        if end < len(data):
            self._in_string = False
        # A string that a line break ends is broken JSON. The break is still structure.
        return end + (data[end : end + 1] == b'"')

    def _may_be_cut(self, data: bytes, start: int) -> bool:
        if len(data) - start >= self._longest:
            return False
        tail = data[start:].translate(None, b" \t")
        return any(wanted.startswith(tail) for wanted in self._wanted)
