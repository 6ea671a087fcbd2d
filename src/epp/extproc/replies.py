"""Builds the picker's replies to the proxy."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal

from epp._proto import ext_proc_pb2 as pb
from epp.core.errors import Rejected
from epp.extproc import wire
from epp.extproc.grpc_status import grpc_code

MessageKind = Literal["request_headers", "request_body", "response_headers", "response_body"]

PIECE_BYTES = 62000
"""The most bytes of a body in one reply. Google Cloud's load balancers end a stream at a message over 128 kB."""

REQUEST_TRAILERS = pb.ProcessingResponse(request_trailers={}).SerializeToString()
RESPONSE_TRAILERS = pb.ProcessingResponse(response_trailers={}).SerializeToString()

_OVERWRITE = pb.HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD


def proceed(
    kind: MessageKind,
    headers: Mapping[str, str] | None = None,
    remove: Iterable[str] = (),
    body: bytes | None = None,
    metadata: bytes = b"",
) -> bytes:
    """Lets the message go on, with these changes. `metadata` names a destination, so it also reroutes."""
    reply = pb.ProcessingResponse()
    common: pb.CommonResponse = getattr(reply, kind).response
    common.SetInParent()
    if headers:
        _set(common.header_mutation, headers)
    if remove:
        common.header_mutation.remove_headers.extend(remove)
    if metadata:
        common.clear_route_cache = True
    if body is not None:
        if kind == "request_body":
            return b"".join((_before_request_body(common, len(body)), body, metadata))
        common.body_mutation.body = body
    return reply.SerializeToString() + metadata


def _before_request_body(common: pb.CommonResponse, size: int) -> bytes:
    """Encodes a reply up to its buffered body, which may be large and which protobuf would copy three times."""
    head = wire.field_prefix(1, size)
    head = common.SerializeToString() + wire.field_prefix(3, len(head) + size) + head
    # Outwards from the body_mutation above: response, then request_body.
    for number in (1, wire.REQUEST_BODY):
        head = wire.field_prefix(number, len(head) + size) + head
    return head


def pieces(field: int, body: bytes, end: bool) -> Iterator[bytes]:
    """The replies that carry a full-duplex body. An empty body needs one only to mark the end."""
    view = memoryview(body)
    for start in range(0, len(body) or int(end), PIECE_BYTES):
        stop = start + PIECE_BYTES
        yield wire.streamed_body(field, view[start:stop], end and stop >= len(body))


def metadata(namespace: str, values: Mapping[str, Any]) -> bytes:
    """Encodes dynamic metadata, to be appended to an encoded reply."""
    reply = pb.ProcessingResponse()
    reply.dynamic_metadata.update({namespace: values} if namespace else values)
    return reply.SerializeToString()


@lru_cache(maxsize=4096)
def destination(namespace: str, key: str, addresses: str) -> bytes:
    """`metadata` for a destination alone. Protobuf fills in a Struct slowly, in Python."""
    return metadata(namespace, {key: addresses})


def refuse(error: Rejected) -> bytes:
    """Upstream's status and error code, in the JSON that OpenAI's and Anthropic's SDKs show."""
    return answer(error.code.status, {"error": _detail(error)}, error.headers, f"epp_{error.code.label}")


def error_event(error: Rejected) -> bytes:
    """The same as a server-sent event, at which those SDKs raise."""
    return b"event: error\ndata: %b\n\n" % json.dumps({"type": "error", "error": _detail(error)}).encode()


def _detail(error: Rejected) -> dict[str, str | None]:
    status = error.code.status
    kind = (
        "rate_limit_error" if status == 429 else "server_error" if status >= 500 else "invalid_request_error"
    )
    return {"message": str(error), "type": kind, "param": None, "code": error.code.label}


def refuse_call(error: Rejected) -> bytes:
    """A refusal for a gRPC client. The proxy turns the body into the status's message."""
    reply = pb.ProcessingResponse()
    response = reply.immediate_response
    response.status.code, response.grpc_status.status = error.code.status, grpc_code(error.code.status)
    response.body = str(error).encode("utf-8", "replace")
    response.details = f"epp_{error.code.label}"
    _set(response.headers, error.headers)
    return reply.SerializeToString()


def answer(status: int, document: object, headers: Mapping[str, str], details: str) -> bytes:
    """Has the proxy answer the client with this JSON. `details` goes in its access log."""
    reply = pb.ProcessingResponse()
    response = reply.immediate_response
    response.status.code = status
    response.body = json.dumps(document).encode()
    response.details = details
    _set(response.headers, {**headers, "content-type": "application/json"})
    return reply.SerializeToString()


def _set(mutation: pb.HeaderMutation, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        header = mutation.set_headers.add(append_action=_OVERWRITE).header
        # Envoy fails the whole request on a value with one of these, and plugins may pass on users' text.
        header.key, header.raw_value = name, value.encode("utf-8", "replace").translate(None, b"\0\r\n")
