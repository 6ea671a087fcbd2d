"""Reads the first message of a gRPC request."""

from array import array
from itertools import islice

from google.protobuf.message import DecodeError
from xxhash import xxh32_intdigest

from epp._proto import model_apis_pb2 as pb
from epp.apis.grpc.frames import MAX_MESSAGE_BYTES, PREFIX
from epp.apis.options import read_options
from epp.apis.prompts import note_media
from epp.apis.steps import Steps
from epp.apis.table import Api, Grpc
from epp.core.errors import Code, Rejected
from epp.core.types import Request

_TOKENS_PER_STEP = 16_384
_MAX_MEDIA_ITEMS = 1024


def read_message(request: Request, api: Api, data: bytes) -> Steps[bytes]:
    """Fills in the request, and returns any JSON body that the message wraps. Raises `Rejected` if it is broken.

    A message that is compressed or very large is left unread, so the request is routed on load.
    """
    if api.grpc is Grpc.OPAQUE:
        return b""
    if len(data) < PREFIX.size:
        raise _malformed(f"it has {len(data)} bytes, and a frame's prefix takes {PREFIX.size}")
    compressed, size = PREFIX.unpack_from(data)
    if size > (present := len(data) - PREFIX.size):
        raise _malformed(f"its frame announces {size} bytes, and has {present}")
    if compressed or size > MAX_MESSAGE_BYTES:
        return b""
    message = data[PREFIX.size : PREFIX.size + size]
    try:
        if api.grpc is Grpc.HTTP_BODY:
            if not (wrapped := pb.PredictRequest.FromString(message).http_body.data):
                raise _malformed("it has no http_body")
            return wrapped
        generate = pb.GenerateRequest.FromString(message)
    except DecodeError:
        raise _malformed("its message is not of the method's type") from None
    if generate.HasField("tokenized"):
        request.prompts, request.tokenized = [(yield from _token_key(generate))], True
    elif generate.HasField("text"):
        request.prompts = [generate.text]
    else:
        raise _malformed("it has neither tokenized nor text")
    for name in islice(generate.mm_inputs.mm_hashes, _MAX_MEDIA_ITEMS):
        note_media(request, name)
    sampling = generate.sampling_params
    read_options(request, {"stream": generate.stream, "max_tokens": sampling.max_tokens, "n": sampling.n})
    return b""


def _token_key(message: pb.GenerateRequest) -> Steps[bytes]:
    """The token ids, in the form that they have when they come as JSON."""
    ids, tokens = message.tokenized.input_ids, array("I")
    for at in range(0, len(ids), _TOKENS_PER_STEP):
        if at:
            yield
        tokens.fromlist(ids[at : at + _TOKENS_PER_STEP])
    # All images have the same placeholder tokens. Marking each with its hash ends the match where they differ.
    media = message.mm_inputs
    for place, digest in islice(zip(media.mm_placeholders, media.mm_hashes, strict=False), _MAX_MEDIA_ITEMS):
        if place.offset < len(tokens):
            tokens[place.offset] = xxh32_intdigest(digest)
    return tokens.tobytes()


def _malformed(fault: str) -> Rejected:
    return Rejected(Code.BAD_REQUEST, f"the gRPC request is malformed: {fault}")
