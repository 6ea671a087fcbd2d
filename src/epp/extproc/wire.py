"""Body chunks and blocks of headers, read and written without protobuf objects.

Every streamed token is such a chunk. Protobuf's objects for the headers would add a twentieth to a request's CPU.
"""

from contextlib import suppress
from functools import lru_cache

REQUEST_BODY = 3
RESPONSE_BODY = 4
"""Field numbers in ProcessingResponse."""

REQUEST_HEADERS_TAG = b"\x12"
"""The first byte of a ProcessingRequest that holds request headers."""

_END = b"\x10\x01"
_REQUEST_TAG, _RESPONSE_TAG, _METADATA_TAG, _DATA_TAG = 0x22, 0x2A, 0x42, 0x0A
_NO_METADATA = b"\x42\x00"
_HEADER_KINDS = {REQUEST_HEADERS_TAG[0]: "request_headers", 0x1A: "response_headers"}
_ENDS_AT_HEADERS = b"\x18\x01"
_RAW_VALUE_TAG = 0x1A


def response_chunk(message: bytes) -> tuple[bytes, bool] | None:
    """The data and end flag of a `response_body` message laid out as Envoy does it.

    None means anything else, valid or not, and leaves the message to the full decoder.
    """
    try:
        start, stop, end, after = _body(message, _RESPONSE_TAG)
        if after != len(message):
            # Envoy repeats its metadata on every chunk.
            size, metadata = _varint(message, after + 1)
            if message[after] != _METADATA_TAG or metadata + size != len(message):
                return None
    except IndexError:
        return None
    return message[start:stop], end


@lru_cache(maxsize=4096)
def token_layout(start: bytes, size: int) -> tuple[int, bytes, bytes] | None:
    """How to echo a message of this size and these first six bytes, if it can be a usual token. They have few sizes.

    Gives where the data stops, what must follow it there, and what the reply has before it. The data begins
    after those six bytes, and does not end the response.
    """
    data_bytes = start[4] - 0x80 + (start[5] << 7) if size > 6 else 0
    stop = 6 + data_bytes
    expected = field_prefix(_RESPONSE_TAG >> 3, max(0, stop - 3)) + field_prefix(1, max(0, data_bytes))
    if start != expected:
        return None
    head = _head(RESPONSE_BODY, data_bytes, False)
    if size == stop:
        return stop, b"", head
    # Envoy repeats its metadata on every chunk. Its tag and its length take two bytes or three.
    for width in (2, 3):
        if (
            size >= stop + width
            and len(after := field_prefix(_METADATA_TAG >> 3, size - stop - width)) == width
        ):
            return stop, after, head
    return None


def request_chunk(message: bytes) -> tuple[bytes, bool] | None:
    """The same for `request_body`. One with metadata is left to the full decoder, for its subset hint."""
    try:
        start, stop, end, after = _body(message, _REQUEST_TAG)
    except IndexError:
        return None
    return (message[start:stop], end) if message[after:] in (b"", _NO_METADATA) else None


def header_block(message: bytes) -> tuple[str, dict[str, str], bool, bytes] | None:
    """The kind, headers and end flag of a message of headers, and the encoded fields that follow them.

    None means anything but Envoy's layout with ASCII text, and leaves the message to the full decoder.
    """
    try:
        kind = _HEADER_KINDS[message[0]]
        size, start = _varint(message, 1)
        after = start + size
        size, at = _varint(message, start + 1)
        stop = at + size
        if message[start] != _DATA_TAG or stop > after or after > len(message):
            return None
        if stop != after and message[stop:after] != _ENDS_AT_HEADERS:
            return None
        return kind, _headers(message, at, stop), stop != after, message[after:]
    except LookupError:
        return None


def _headers(message: bytes, at: int, stop: int) -> dict[str, str]:
    """Raises IndexError for any layout but Envoy's, and for text that is not ASCII."""
    text, headers = message[:stop].decode("latin-1"), {}
    while at < stop:
        # With lengths of one byte, this is where the value begins.
        start = at + 6 + message[at + 3]
        if usual := _usual_header(message[at:start]):
            name, size = usual
            at = start + size
        else:
            name, start, at = _header(message, at)
        headers[name] = text[start:at]
    if at != stop or not "".join(headers.values()).isascii():
        raise IndexError
    return headers


@lru_cache(maxsize=1024)
def _usual_header(before_value: bytes) -> tuple[str, int] | None:
    """The header's name and its value's size, if these bytes are just what comes before a value. They seldom change."""
    with suppress(IndexError):
        name, start, end = _header(before_value, 0)
        if start == len(before_value):
            return name, end - start
    return None


def _header(data: bytes, at: int) -> tuple[str, int, int]:
    """Reads: tag, length, (tag, length, name), (tag, length, value). Gives the name, and where the value lies."""
    size, name_at = _varint(data, at + 1)
    end, name_size = name_at + size, data[name_at + 1]
    name_end = start = name_at + 2 + name_size
    if name_end != end:  # An empty value is left out.
        size, start = _varint(data, name_end + 1)
        if data[name_end] != _RAW_VALUE_TAG or start + size != end:
            raise IndexError
    name = data[name_at + 2 : name_end]
    if not (data[at] == data[name_at] == _DATA_TAG and name_size < 0x80 and name.isascii()):
        raise IndexError
    return name.decode().lower(), start, end


def _body(message: bytes, tag: int) -> tuple[int, int, bool, int]:
    """Returns where the data starts and stops, the end flag, and where the HttpBody stops.

    Raises IndexError for any layout but Envoy's.
    """
    if message[0] == tag:
        size, start = _varint(message, 1)
        after, stop = start + size, start
        if size and message[start] == _DATA_TAG:
            size, start = _varint(message, start + 1)
            stop = start + size
        if after <= len(message) and (stop == after or (stop + 2 == after and message[stop:after] == _END)):
            return start, stop, stop != after, after
    raise IndexError


def streamed_body(field: int, data: bytes | memoryview, end: bool) -> bytes:
    """A ProcessingResponse that carries one piece of a full-duplex body."""
    head = _head(field, len(data), end)
    return b"".join((head, data, _END)) if end else head + data


@lru_cache(maxsize=4096)
def _head(field: int, size: int, end: bool) -> bytes:
    """The tags and lengths that come before the data."""
    head = field_prefix(1, size)
    size += 2 * end
    # Outwards: streamed_response, body_mutation, response, then the phase.
    for number in (3, 3, 1, field):
        head = field_prefix(number, len(head) + size) + head
    return head


def field_prefix(field: int, size: int) -> bytes:
    """The tag and length that come before `size` bytes of a protobuf field."""
    out = bytearray([field << 3 | 2])
    while size > 0x7F:
        out.append(size & 0x7F | 0x80)
        size >>= 7
    out.append(size)
    return bytes(out)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """A length of up to four bytes, and where it ends. Longer ones are left to the full decoder."""
    low = data[at]
    if low < 0x80:
        return low, at + 1
    if (high := data[at + 1]) < 0x80:
        return low - 0x80 + (high << 7), at + 2
    value = low - 0x80 + (high - 0x80 << 7)
    for step in (2, 3):
        byte = data[at + step]
        value |= (byte & 0x7F) << 7 * step
        if byte < 0x80:
            return value, at + step + 1
    raise IndexError
