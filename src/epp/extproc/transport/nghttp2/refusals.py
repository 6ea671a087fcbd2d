"""Refuses a call without making a stream for it, here or in the library.

An overloaded picker refuses most calls, and what each refusal costs is taken from the requests that are served.
The library need never learn of such a call: HTTP/2 lets a client skip stream ids, so it only sees a gap.
"""

import logging
from functools import lru_cache

from epp.extproc.transport.nghttp2 import frames
from epp.extproc.transport.nghttp2.shared import RESPONSE_HPACK, ServerState
from epp.extproc.transport.nghttp2.writer import Writer

log = logging.getLogger(__name__)

_SUCCESS_HPACK = b"\x00\x0bgrpc-status\x010"


def try_to_refuse(
    shared: ServerState, writer: Writer, stream_id: int, start: int, stop: int, end: int
) -> int:
    """Shows the service a new call, and sends its refusal if it gives one.

    The call's header block is `shared.buffer[start:stop]`, and what has been read ends at `end`.
    Returns the size of the DATA frame that was used up, or 0 if the call is to begin as usual.
    """
    session = writer.session
    if (
        not session.can_skip(shared.buffer[start:stop])
        or (refusal := shared.refusals.get(session.headers.get(b":path", b""))) is None
        or (message := _first_message(shared, stream_id, stop, end)) is None
    ):
        return 0
    try:
        if (reply := refusal(message)) is None:
            return 0
    except Exception:
        # Left to rise, it would close the connection under every other call.
        log.exception("cannot decide whether to refuse a call")
        return 0
    writer.out.append(stream_id.to_bytes(4).join(_around_stream_id(reply)))
    writer.window -= len(reply) + 5
    return len(message) + 5


def _first_message(shared: ServerState, stream_id: int, at: int, end: int) -> bytes | None:
    """The call's first message, if the frame at `at` is just that and has come whole, as from Envoy."""
    if (start := at + frames.HEADER_AND_PREFIX.size) > end:
        return None
    word, flags, of_stream, compressed, size = frames.HEADER_AND_PREFIX.unpack_from(shared.buffer, at)
    is_message = (
        word == (size + 5) << 8 | frames.DATA and of_stream == stream_id and not (flags or compressed)
    )
    return shared.buffer[start : start + size] if is_message and start + size <= end else None


@lru_cache(maxsize=1)
def _around_stream_id(reply: bytes) -> list[bytes]:
    """The frames of a call that ends with this one reply. Join them with the four bytes of its stream's id."""
    assert len(reply) + 5 <= frames.MAX_PAYLOAD, "a refusal must fit in one frame"
    pieces = [b""]
    for kind, flags, payload in (
        (frames.HEADERS, frames.END_HEADERS, RESPONSE_HPACK),
        (frames.DATA, 0, len(reply).to_bytes(5) + reply),
        (frames.HEADERS, frames.END_HEADERS | frames.END_STREAM, _SUCCESS_HPACK),
        (frames.RST_STREAM, 0, frames.NO_ERROR.to_bytes(4)),
    ):
        pieces[-1] += len(payload).to_bytes(3) + bytes([kind, flags])
        pieces.append(payload)
    return pieces
