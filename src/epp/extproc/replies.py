"""Builds the picker's replies to the proxy."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Literal

from epp._proto import ext_proc_pb2 as pb
from epp.core.errors import Rejected

Phase = Literal["request_headers", "request_body", "response_headers", "response_body"]

REQUEST_TRAILERS = pb.ProcessingResponse(request_trailers={}).SerializeToString()
RESPONSE_TRAILERS = pb.ProcessingResponse(response_trailers={}).SerializeToString()

_OVERWRITE = pb.HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD


def proceed(
    phase: Phase,
    headers: Mapping[str, str] | None = None,
    remove: Iterable[str] = (),
    body: bytes | None = None,
    metadata: bytes = b"",
) -> bytes:
    """Lets the message go on, with these changes. `metadata` names a destination, so it also reroutes."""
    reply = pb.ProcessingResponse()
    common: pb.CommonResponse = getattr(reply, phase).response
    common.SetInParent()
    if headers:
        _set(common.header_mutation, headers)
    if remove:
        common.header_mutation.remove_headers.extend(remove)
    if body is not None:
        common.body_mutation.body = body
    if metadata:
        common.clear_route_cache = True
    return reply.SerializeToString() + metadata


def metadata(namespace: str, values: Mapping[str, Any]) -> bytes:
    """The last field of a reply, encoded."""
    reply = pb.ProcessingResponse()
    reply.dynamic_metadata.update({namespace: values} if namespace else values)
    return reply.SerializeToString()


@lru_cache(maxsize=4096)
def destination(namespace: str, key: str, addresses: str) -> bytes:
    """`metadata` for a destination alone. Protobuf fills in a Struct slowly, in Python."""
    return metadata(namespace, {key: addresses})


def refuse(error: Rejected) -> bytes:
    """Upstream's status and text, in the JSON that OpenAI's and Anthropic's SDKs show."""
    status = error.code.status
    kind = (
        "rate_limit_error" if status == 429 else "server_error" if status >= 500 else "invalid_request_error"
    )
    detail = {"message": str(error), "type": kind, "param": None, "code": error.code.label}
    return answer(status, {"error": detail}, error.headers, f"epp_{error.code.label}")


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
