"""Finds the fields of a `multipart/form-data` upload, without copying its files."""

import re
from itertools import islice
from typing import NamedTuple

from epp.apis.steps import SMALL_BODY, Steps

_MAX_PARTS = 256
_MAX_HEADER_BYTES = 2048
_MAX_PARAMETERS = 8

_BOUNDARY = re.compile(
    r'(?i)\s*multipart/form-data\s*;(?:.*;)?\s*boundary=(?:"([^"]{1,200})"|([^\s;"]{1,200}))'
)
_DISPOSITION = re.compile(rb"(?i)\r\ncontent-disposition:([^\r\n]*)")
_PARAMETER = re.compile(rb';[ \t]*+([\w*]++)=(?:"((?:[^"\\]++|\\.)*+)"|([^;\s]*+))')


class Part(NamedTuple):
    name: str
    is_file: bool
    start: int
    """Where its value starts in the body."""
    end: int


def boundary_of(content_type: str) -> bytes | None:
    """The text between a form's parts, or None if the content type is not that of a form."""
    found = _BOUNDARY.match(content_type, 0, 1024)
    return (found[1] or found[2]).encode(errors="replace") if found else None


def parts_of(body: bytes, boundary: bytes) -> Steps[list[Part]]:
    """The form's parts, up to a limit. One that is malformed or has no end is left out."""
    delimiter, parts = b"\r\n--" + boundary, []
    # Only the first delimiter may lack the line break.
    at = -2 if body.startswith(delimiter[2:]) else (yield from _find(body, delimiter, 0))
    for _ in range(_MAX_PARTS):
        if at is None or body.startswith(b"--", headers_at := at + len(delimiter)):
            break
        if (at := (yield from _find(body, delimiter, headers_at))) is None:
            break
        headers_end = body.find(b"\r\n\r\n", headers_at, min(at, headers_at + _MAX_HEADER_BYTES))
        if headers_end >= 0 and (disposition := _DISPOSITION.search(body, headers_at, headers_end)):
            parameters = islice(_PARAMETER.finditer(disposition[1]), _MAX_PARAMETERS)
            given = {found[1].lower(): found[2] or found[3] or b"" for found in parameters}
            name = given.get(b"name", b"").decode(errors="replace")
            parts.append(Part(name, b"filename" in given or b"filename*" in given, headers_end + 4, at))
        if len(body) > SMALL_BODY:
            yield
    return parts


def _find(body: bytes, text: bytes, start: int) -> Steps[int | None]:
    for at in range(start, len(body), SMALL_BODY):
        if at > start:
            yield
        if (found := body.find(text, at, at + SMALL_BODY + len(text))) >= 0:
            return found
    return None
