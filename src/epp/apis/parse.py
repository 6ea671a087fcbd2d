"""Reads a request's body into its `Request`. The body itself is never changed here.

A body is decoded in one call, during which no other stream's tokens move. So a large body is first
scanned, and if decoding would take too long, only the fields that routing cannot do without are read.
"""

import json
from collections.abc import Container
from contextlib import suppress
from typing import Any

import msgspec
from xxhash import xxh3_64, xxh3_64_intdigest

from epp.apis import form, scan, target
from epp.apis.options import read_options, text_of
from epp.apis.prompts import Body
from epp.apis.steps import SMALL_BODY, Steps, finish
from epp.apis.table import APIS, OTHER, WEBSOCKET, Api, api_at, stored_at
from epp.core.errors import Code, Rejected
from epp.core.types import ModelSource, Request

_MAX_DECODING_NS = 32e6
"""Leaves room under the 50 ms of docs/limits.md for the work that the estimate leaves out."""
_STDLIB_SLOWDOWN = 3
"""How many times longer Python's own parser can take than msgspec."""
_RAW_SURROGATE_NS = 1_000
_MAX_SCANNED_STRING_BYTES = 64 << 10
_MAX_FORM_VALUE_BYTES = 4096
_HASHED_BYTES_PER_STEP = 1 << 20
_TOO_COSTLY = object()
_decode = msgspec.json.Decoder().decode


def read_body(request: Request, data: bytes, enabled: Container[str] | None = None) -> None:
    """Fills in what the body says, or raises `Rejected` if it is malformed JSON.

    `enabled` has the names of the APIs to read; None means all. Any other request is routed on load.
    """
    finish(reading(request, data, enabled))


def reading(request: Request, data: bytes, enabled: Container[str] | None = None) -> Steps[None]:
    """`read_body` in steps. A small body takes only one."""
    request.body_bytes = len(data)
    api = api_at(request.path) or OTHER
    if api is OTHER or (api.id_fields and not api.parser):
        request.response_id = stored[1] if (stored := stored_at(request.path)) else ""
    if len(data) > SMALL_BODY:
        request.context_key = yield from _digest(data)
    elif data:
        request.context_key = xxh3_64_intdigest(data)
    elif request.headers.get("upgrade", "").lower() == "websocket":
        # Its work comes later, in frames that the picker does not read.
        set_api(request, (api := WEBSOCKET).name)
    if enabled is not None and api.name not in enabled:
        if api is WEBSOCKET:
            request.model_source = ModelSource.NONE
        return
    if api.grpc:
        data = yield from _read_grpc(request, api, data)
    if data and request.headers.get("content-encoding", "identity").lower() == "identity":
        try:
            if not api.parser:
                yield from _read_any_body(request, api, data)
            elif scan.may_be_costly(data) or not _read_at_once(request, api, data):
                yield from _read_cautiously(request, api, data)
        except ValueError as error:
            # Under another content type the body is not malformed JSON: it is something else.
            content_type = request.headers.get("content-type", "json").partition(";")[0].lower()
            if api.grpc or (api.parser and "json" in content_type):
                message = f"the request body is not valid JSON: {_fault(error)}"
                raise Rejected(Code.BAD_REQUEST, message) from None
    if not request.model:
        _read_target(request, api)


def set_api(request: Request, name: str) -> None:
    """Sets the request's API, and what that implies about the engine's work."""
    request.api = name
    # A newer replica may name an API that this one lacks.
    if api := APIS.get(name):
        _set_traits(request, api)


def _set_traits(request: Request, api: Api) -> None:
    request.has_output, request.fills_cache = api.has_output, api.fills_cache
    request.prefills, request.is_conversation = api.prefills, api.is_conversation


def _digest(data: bytes) -> Steps[int]:
    state, view = xxh3_64(), memoryview(data)
    for at in range(0, len(data), _HASHED_BYTES_PER_STEP):
        state.update(view[at : at + _HASHED_BYTES_PER_STEP])
        yield
    return state.intdigest()


def _read_grpc(request: Request, api: Api, data: bytes) -> Steps[bytes]:
    """Reads a gRPC request, and returns any JSON body that its message wraps."""
    from epp.apis.grpc.request import read_message

    if request.headers.get("content-type") not in ("application/grpc", "application/grpc+proto"):
        return b""
    set_api(request, api.name)
    request.model_source = ModelSource.NONE
    return (yield from read_message(request, api, data))


def _read_target(request: Request, api: Api) -> None:
    """Looks in the path and the query for the model of a request whose body names none."""
    # The engines ignore a query on the APIs that upstream parses.
    name = text_of(target.model_in(request.path, query=not api.parser))
    if name:
        request.model, request.takes_default_model = name, False
    if name and request.headers.get(":path") == request.path:
        request.model_source = ModelSource.TARGET
    elif name or not api.parser:
        request.model_source = ModelSource.NONE


def _read_any_body(request: Request, api: Api, data: bytes) -> Steps[None]:
    """Reads a body that may be a form, JSON or neither."""
    content_type = request.headers.get("content-type", "")
    if boundary := form.boundary_of(content_type):
        parts = yield from form.parts_of(data, boundary)
        short = (
            part for part in parts if not part.is_file and part.end - part.start <= _MAX_FORM_VALUE_BYTES
        )
        fields: Body = {part.name: data[part.start : part.end].decode(errors="replace") for part in short}
        fields["stream"] = fields.get("stream", "").lower() == "true"
        _fill(request, api, fields)
        request.model_source = ModelSource.FORM
        if request.api and request.prefills:
            # `has_media` stays false: it sends a request to an encode pod, and sidecars do not split uploads.
            request.media_items = sum(part.is_file for part in parts)
        return
    is_json = "json" in content_type.lower() or data[:64].lstrip().startswith(b"{")
    if is_json and (scan.may_be_costly(data) or not _read_at_once(request, api, data)):
        yield from _read_cautiously(request, api, data)


def _read_at_once(request: Request, api: Api, data: bytes) -> bool:
    """Reads a small body. False if it is nested too deeply for that."""
    try:
        try:
            document = _decode(data)
        except ValueError:
            # Model servers use Python's parser, which also takes a byte-order mark, NaN and lone surrogates.
            document = json.loads(data)
        _fill(request, api, document)
    except RecursionError:
        request.media_items = 0
        return False
    return True


def _read_cautiously(request: Request, api: Api, data: bytes) -> Steps[None]:
    """Reads a body that may be costly, or is nested too deeply for the decoder."""
    data, _ = yield from scan.as_utf8(data)
    with suppress(RecursionError):
        if (document := (yield from _load_if_cheap(data))) is not _TOO_COSTLY:
            yield
            _fill(request, api, document)
            # Freeing the document takes time too, so it gets a step of its own.
            yield
            return
    if (yield from scan.object_start(data)) is not None:
        fields = [api.model_field, *api.reference_fields]
        _fill(request, api, (yield from _string_fields(data, fields)))


def _load_if_cheap(data: bytes) -> Steps[Any]:
    """The decoded body, or `_TOO_COSTLY` if that would hold other streams up for too long."""
    cost_ns = yield from scan.decoding_cost_ns(data)
    if cost_ns > _MAX_DECODING_NS:
        return _TOO_COSTLY
    with suppress(ValueError):
        return _decode(data)
    yield
    # A surrogate written in UTF-8 begins with this byte, and Python decodes each through an error handler.
    cost_ns = cost_ns * _STDLIB_SLOWDOWN + data.count(b"\xed") * _RAW_SURROGATE_NS
    yield
    return json.loads(data) if cost_ns <= _MAX_DECODING_NS else _TOO_COSTLY


def _string_fields(data: bytes, fields: list[str]) -> Steps[Body]:
    """Those of the top-level fields that are strings, found without decoding anything else."""
    document = {}
    for field in fields:
        for start, end in (yield from scan.find_values(data, field))[-1:]:
            if data.startswith(b'"', start) and end - start <= _MAX_SCANNED_STRING_BYTES:
                document[field] = json.loads(data[start:end])
    return document


def _fill(request: Request, api: Api, document: Any) -> None:
    """Copies what routing needs from a decoded body. One that is not an object is left unread."""
    if not isinstance(document, dict):
        return
    model = text_of(document.get(api.model_field))
    for name in api.reference_fields:
        if reference := document.get(name):
            request.response_id = text_of(reference.get("id") if isinstance(reference, dict) else reference)
            break
    if api is OTHER:
        if not model:
            return
        # The call may load or delete the model, so a rule for every name must not redirect it.
        request.takes_default_model = False
    api.read_prompts(request, document)
    request.api, request.model = api.name, model
    _set_traits(request, api)
    read_options(request, document)


def _fault(error: ValueError) -> str:
    """Names the fault without quoting the body."""
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    if isinstance(error, scan.Unclosed):
        return str(error)
    return "it is not UTF-8" if isinstance(error, UnicodeError) else "a number is too long"
