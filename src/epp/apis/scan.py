"""Looks through JSON text without decoding it, one window at a time, so that no step is long.

It answers two questions: what decoding the text would cost, and where a top-level field's value is.
It follows only quotes and brackets. It does not check that the text is valid.
"""

import codecs
import json
import os
import re
from functools import cache

from epp.apis.steps import SMALL_BODY, Steps, joined

_WINDOW_BYTES = 32 << 10
_MATCHES_PER_STEP = 64
_SIMPLE_VALUE_BYTES = 1024
_MAX_REPEATS = 16
"""Of one field. Rewriting a million `model` fields to a long name would multiply the body's size."""

STRING = rb'"(?:[^"\\]++|\\.)*+"'
_COLON_AND_SIMPLE_VALUE = re.compile(rb"\s*+:\s*+(%b|[-+.\w]++(?=[\s,}]))" % STRING, re.DOTALL)
_SPACE = re.compile(rb"[ \t\r\n]*")
_LITERAL = re.compile(rb"[-+.\w]*")
_QUOTE_OR_BRACKET = re.compile(rb'[]["{}]')

# What it takes to decode each thing, or to turn it into a prompt, in nanoseconds of CPU. These are
# upper estimates, which `make bench-limits` checks. They also bound the memory of the decoded document.
_PLAIN_BYTE_NS = 1.2
_ESCAPED_BYTE_NS = 2.5
"""A byte of a string that has any escape. The decoder copies such a string twice."""
_WIDE_BYTE_NS = 6.0
"""A byte of a string that is not all ASCII. One emoji makes Python use four bytes for every character."""
_ESCAPE_NS = 15
_QUOTE_NS = 40
_BARE_NS = {b",": 50, b":": 200, b"[": 250, b"0": 2, b"0e": 20_000, b"0" * 20: 5_000}
"""Outside strings, after `_SIMPLIFY`. Exponents and long numbers can need arbitrary-precision arithmetic."""
_FRACTION_NS = 1_000
_SIMPLIFY = bytes.maketrans(b"123456789.E{", b"0000000000e[")

_SAMPLED_FROM_BYTES, _SAMPLE_STRIDE = 64 << 10, 251
_SAMPLE_START = os.urandom(1)[0]
"""No client knows it, so none can hide costly text between the bytes that are sampled."""


class Unclosed(ValueError):
    """The text cannot be JSON, because its quotes or brackets do not pair up."""


class _Cursor:
    """A position in the text that knows how deeply it is nested, with no Python loop over the tokens."""

    def __init__(self, text: bytes, at: int = 0) -> None:
        self.at = at
        self.depth = 0
        self.in_string = False
        self._text = text

    def take(self, target: int) -> bytes:
        """The next window before `target`. Escaped quotes and backslashes are masked; lengths do not change."""
        stop = min(target, self.at + _WINDOW_BYTES)
        window = self._text[self.at : stop]
        if b"\\" in window:
            window = window.replace(b"\\\\", b"\\_").replace(b'\\"', b"\\_")
            if stop < len(self._text) and window.endswith(b"\\"):
                # Never stop between the two bytes of an escape.
                window, stop = window + b"_", stop + 1
        self.at = stop
        return window

    def advance(self, target: int) -> tuple[list[bytes], bytes]:
        """Moves one window towards `target`. Returns it split at its quotes, and its bytes outside strings."""
        pieces = self.take(target).split(b'"')
        bare = b"".join(pieces[self.in_string :: 2])
        self.depth += bare.count(b"[") + bare.count(b"{") - bare.count(b"]") - bare.count(b"}")
        self.in_string ^= len(pieces) % 2 == 0
        return pieces, bare


def may_be_costly(text: bytes) -> bool:
    """Whether the text is large, or a sample shows it to be dense with brackets, surrogates or long numbers."""
    if not _SAMPLED_FROM_BYTES < len(text) <= SMALL_BODY:
        return len(text) > SMALL_BODY
    sample = text[_SAMPLE_START::_SAMPLE_STRIDE].translate(_SIMPLIFY)
    # Token ids are at most six digits in seven, and decode quickly.
    return sample.count(b"[") + sample.count(b"\xed") > len(sample) / 8 or sample.count(b"0") > 0.9 * len(
        sample
    )


def decoding_cost_ns(text: bytes) -> Steps[float]:
    """Estimates the CPU time of decoding the text in one call. Raises `Unclosed`."""
    cursor, cost_ns = _Cursor(text), 0.0
    # A long string spans windows, and all of it is decoded at the rate of its worst part.
    string_bytes, string_byte_ns = 0, 0.0
    while cursor.at < len(text):
        pieces, bare = cursor.advance(len(text))
        string_bytes += len(pieces[0])
        string_byte_ns = max(string_byte_ns, _byte_cost_ns(pieces[0]))
        if len(pieces) > 1:
            whole_strings = b"".join(pieces[1:-1])
            cost_ns += string_bytes * string_byte_ns + len(whole_strings) * _byte_cost_ns(whole_strings)
            string_bytes, string_byte_ns = len(pieces[-1]), _byte_cost_ns(pieces[-1])
        simplified = bare.translate(_SIMPLIFY)
        cost_ns += sum(simplified.count(mark) * mark_ns for mark, mark_ns in _BARE_NS.items())
        cost_ns += bare.count(b".") * _FRACTION_NS + (len(pieces) - 1) * _QUOTE_NS
        cost_ns += b"".join(pieces).count(b"\\") * _ESCAPE_NS
        yield
    if cursor.depth or cursor.in_string:
        raise Unclosed("a string has no end" if cursor.in_string else "its brackets do not pair up")
    return cost_ns + string_bytes * string_byte_ns


def _byte_cost_ns(text: bytes) -> float:
    if not text.isascii():
        return _WIDE_BYTE_NS
    if b"\\" not in text:
        return _PLAIN_BYTE_NS
    return _WIDE_BYTE_NS if b"\\u" in text else _ESCAPED_BYTE_NS


def object_start(text: bytes) -> Steps[int | None]:
    """Where the first field of the top-level object would begin. None if the text is not an object."""
    at = yield from skip_space(text, len(codecs.BOM_UTF8) if text.startswith(codecs.BOM_UTF8) else 0)
    return at + 1 if text.startswith(b"{", at) else None


def find_values(text: bytes, field: str) -> Steps[list[tuple[int, int]]]:
    """Where each value of a top-level field starts and ends. Of very many, gives the first few and the last.

    It searches for the name, and only then works out how deeply that is nested.
    """
    name, longest_name = _name_pattern(field), len('""') + len(field) * len(r"\u0000")
    values: list[tuple[int, int]] = []
    cursor, at, matches = _Cursor(text), 0, 0
    while at < len(text):
        match = name.search(text, at, at + _WINDOW_BYTES + longest_name)
        at = match.end() - 1 if match else at + _WINDOW_BYTES
        matches += 1
        if at < len(text) and (not match or matches % _MATCHES_PER_STEP == 0):
            yield
        if not match:
            continue
        while cursor.at < match.start():
            cursor.advance(match.start())
            if cursor.at < match.start():
                yield
        if cursor.depth != 1 or cursor.in_string:
            continue
        simple = _COLON_AND_SIMPLE_VALUE.match(text, at + 1, at + _SIMPLE_VALUE_BYTES)
        if value := simple.span(1) if simple else (yield from _value_after(text, at + 1)):
            values[_MAX_REPEATS - 1 :], at = [value], value[1]
    return values


@cache
def _name_pattern(field: str) -> re.Pattern[bytes]:
    """Matches a field's quoted name, in which any letter may be written as an escape."""
    return re.compile(b'"%b"' % b"".join(rb"(?:%c|\\u00(?i:%x))" % (byte, byte) for byte in field.encode()))


def _value_after(text: bytes, name_end: int) -> Steps[tuple[int, int] | None]:
    """Where a field's value starts and ends, however long it is. None if the string was not a field's name."""
    colon = yield from skip_space(text, name_end)
    if not text.startswith(b":", colon):
        return None
    start = yield from skip_space(text, colon + 1)
    return start, (yield from _end_of_value(text, start))


def _end_of_value(text: bytes, start: int) -> Steps[int]:
    if not text.startswith((b'"', b"[", b"{"), start):
        return (yield from _skip(_LITERAL, text, start))
    cursor, depth, in_string = _Cursor(text, start), 0, False
    while (offset := cursor.at) < len(text):
        yield
        for mark in _QUOTE_OR_BRACKET.finditer(cursor.take(len(text))):
            if mark[0] == b'"':
                in_string = not in_string
            elif not in_string:
                depth += 1 if mark[0] in b"[{" else -1
            if not depth and not in_string:
                return offset + mark.end()
    return len(text)


def skip_space(text: bytes, at: int) -> Steps[int]:
    """The position of the next byte that is not white space."""
    return _skip(_SPACE, text, at)


def _skip(run: re.Pattern[bytes], text: bytes, at: int) -> Steps[int]:
    while (match := run.match(text, at, at + _WINDOW_BYTES)) and match.end() > at:
        if match.end() < at + _WINDOW_BYTES:
            return match.end()
        at = match.end()
        yield
    return at


def as_utf8(text: bytes) -> Steps[tuple[bytes, str]]:
    """The text in UTF-8, and the encoding that it came in. Model servers also accept UTF-16 and UTF-32."""
    encoding = json.detect_encoding(text)
    if encoding.startswith("utf-8"):
        return text, "utf-8"
    return (yield from transcoded(text, encoding, "utf-8")), encoding


def transcoded(text: bytes, source: str, target: str) -> Steps[bytes]:
    if source == target:
        return text
    windows = (text[at : at + _WINDOW_BYTES] for at in range(0, len(text), _WINDOW_BYTES))
    parts = []
    for part in codecs.iterencode(
        codecs.iterdecode(windows, source, "surrogatepass"), target, "surrogatepass"
    ):
        parts.append(part)
        yield
    return (yield from joined(parts))
