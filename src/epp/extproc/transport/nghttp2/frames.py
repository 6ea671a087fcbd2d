"""The numbers of HTTP/2, from RFC 9113."""

import struct

PREFACE_BYTES = 24
HEADER = struct.Struct(">IBI")
"""A frame's length shifted over its type, then its flags, then its stream."""
HEADER_AND_PREFIX = struct.Struct(HEADER.format + "BI")
"""A DATA frame that begins a gRPC message goes on with whether that is compressed, and its length."""
MAX_PAYLOAD = 16384
"""The default limit on a frame, which we keep to in both directions."""
DEFAULT_WINDOW = 65535
MAX_WINDOW = STREAM_MASK = (1 << 31) - 1

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
END_STREAM, ACK, END_HEADERS, PADDED = 1, 1, 4, 8
NO_ERROR, PROTOCOL_ERROR, FLOW_CONTROL_ERROR, FRAME_SIZE_ERROR = 0, 1, 3, 6
REFUSED_STREAM, CANCEL, ENHANCE_YOUR_CALM = 7, 8, 11
MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_HEADER_LIST_SIZE, NO_RFC7540_PRIORITIES = 3, 4, 6, 9


def window_update(stream_id: int, increment: int) -> bytes:
    return HEADER.pack(4 << 8 | WINDOW_UPDATE, 0, stream_id) + increment.to_bytes(4)
