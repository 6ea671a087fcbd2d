"""Body chunks and blocks of headers, read and written without protobuf objects.

Every streamed token is such a chunk. Protobuf's objects for the headers would add a twentieth to a request's CPU.
"""

from functools import lru_cache

REQUEST_BODY = 3
RESPONSE_BODY = 4
"""Field numbers in ProcessingResponse."""

_END = b"\x10\x01"
_REQUEST_TAG, _RESPONSE_TAG, _METADATA_TAG, _DATA_TAG = 0x22, 0x2A, 0x42, 0x0A
_NO_METADATA = b"\x42\x00"
_HEADER_KINDS = {0x12: "request_headers", 0x1A: "response_headers"}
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
    """Reads entries of the form: tag, length, (tag, length, name), (tag, length, value). Else raises IndexError."""
    text, headers = message[:stop].decode("latin-1"), {}
    while at < stop:
        tag, size = message[at], message[at + 1]
        if size < 0x80:
            at += 2
        else:
            size, at = _varint(message, at + 1)
        name_size, end = message[at + 1], at + size
        name_end = value_at = at + 2 + name_size
        if name_end != end:  # An empty value is left out.
            if (size := message[name_end + 1]) < 0x80:
                value_at += 2
            else:
                size, value_at = _varint(message, name_end + 1)
            if message[name_end] != _RAW_VALUE_TAG or value_at + size != end:
                raise IndexError
        name, value = text[at + 2 : name_end], text[value_at:end]
        if not (tag == message[at] == _DATA_TAG and name_size < 0x80 and name.isascii() and value.isascii()):
            raise IndexError
        headers[name.lower()] = value
        at = end
    if at != stop:
        raise IndexError
    return headers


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
