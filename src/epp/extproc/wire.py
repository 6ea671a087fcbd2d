"""Body chunks, read and written without protobuf objects: every streamed token is one of these."""

from functools import lru_cache

REQUEST_BODY = 3
RESPONSE_BODY = 4
"""Field numbers in ProcessingResponse."""

_END = b"\x10\x01"
_REQUEST_TAG, _RESPONSE_TAG, _METADATA_TAG, _DATA_TAG = 0x22, 0x2A, 0x42, 0x0A
_NO_METADATA = b"\x42\x00"


def response_chunk(message: bytes) -> tuple[bytes, bool] | None:
    """The data and end flag of a `response_body` message laid out as Envoy does it.

    None means anything else, valid or not, and leaves the message to the full decoder.
    """
    try:
        # Nearly every token is 128 bytes to 16 KB long, so both of its lengths are varints of two bytes.
        # Reading that case inline saves about 3% of all that a token costs.
        tag, body_low, body_high, data_tag, data_low, data_high = message[:6].ljust(6)
        stop = 6 + data_low - 0x80 + (data_high << 7)
        if (
            tag == _RESPONSE_TAG
            and data_tag == _DATA_TAG
            and body_high < 0x80 <= body_low
            and data_high < 0x80 <= data_low
            and 3 + body_low - 0x80 + (body_high << 7) == stop
        ):
            start, end, after = 6, False, stop
        else:
            start, stop, end, after = _body(message, _RESPONSE_TAG)
        if after != len(message):
            # Envoy repeats its metadata on every chunk.
            size, metadata = _varint(message, after + 1)
            if message[after] != _METADATA_TAG or metadata + size != len(message):
                return None
    except IndexError:
        return None
    return message[start:stop], end


def request_chunk(message: bytes) -> tuple[bytes, bool] | None:
    """The same for `request_body`. One with metadata is left to the full decoder, for its subset hint."""
    try:
        start, stop, end, after = _body(message, _REQUEST_TAG)
    except IndexError:
        return None
    return (message[start:stop], end) if message[after:] in (b"", _NO_METADATA) else None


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


# Building this takes 3 µs, a tenth of all that a token costs, and tokens come in few sizes.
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
    value = low & 0x7F
    for step in (1, 2, 3):
        byte = data[at + step]
        value |= (byte & 0x7F) << 7 * step
        if byte < 0x80:
            return value, at + step + 1
    raise IndexError
