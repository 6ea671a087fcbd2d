"""Reads a request's body into its `Request`. The body itself is never changed here.

A body is decoded in one call, during which no other stream's tokens move. So a large body is first
scanned, and if decoding would take too long, only the fields that routing cannot do without are read.
"""

import json
import re
from collections.abc import Container
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec

from epp.apis import scan
from epp.apis.prompts import Body
from epp.apis.steps import SMALL_BODY, Steps, finish
from epp.apis.table import APIS, Api, api_at
from epp.core.errors import Code, Rejected
from epp.core.types import Request

_MAX_DECODING_NS = 32e6
"""Leaves room under the 50 ms of docs/limits.md for the work that the estimate leaves out."""
_STDLIB_SLOWDOWN = 3
"""How many times longer Python's own parser can take than msgspec."""
_RAW_SURROGATE_NS = 1_000
_MAX_SCANNED_STRING_BYTES = 64 << 10
_MAX_OPTION_CHARS = 512 << 10
"""A longer model name, salt or id is ignored."""
_OUTPUT_CAPS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
_PREVIOUS_RESPONSE = "previous_response_id"
_STORING_PATHS = "|".join(re.escape(p) for api in APIS.values() if api.stores_responses for p in api.paths)
_STORED_RESPONSE_PATH = re.compile(rf"[^?#]*?(?:{_STORING_PATHS})/([^/?#]+)")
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
    api = api_at(request.path)
    if api is None:
        if stored := _STORED_RESPONSE_PATH.match(request.path):
            request.response_id = unquote(stored[1])
        return
    if not data or (enabled is not None and api.name not in enabled):
        return
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        return
    try:
        if len(data) <= SMALL_BODY:
            try:
                return _fill(request, api, _load(data))
            except RecursionError:
                pass
        yield from _read_cautiously(request, api, data)
    except ValueError as error:
        # Under another content type the body is not malformed JSON: it is something else.
        if "json" in request.headers.get("content-type", "json").partition(";")[0].lower():
            raise Rejected(Code.BAD_REQUEST, f"the request body is not valid JSON: {_fault(error)}") from None


def set_api(request: Request, name: str) -> None:
    """Sets the request's API, and what that implies about the engine's work."""
    request.api = name
    # A newer replica may name an API that this one lacks.
    if api := APIS.get(name):
        request.has_output, request.fills_cache = api.has_output, api.fills_cache


def _load(data: bytes) -> Any:
    try:
        return _decode(data)
    except ValueError:
        # Model servers use Python's parser, which also takes a byte-order mark, NaN and lone surrogates.
        return json.loads(data)


def _read_cautiously(request: Request, api: Api, data: bytes) -> Steps[None]:
    """Reads a body that is large, or nested too deeply for the decoder."""
    data, _ = yield from scan.as_utf8(data)
    with suppress(RecursionError):
        if (document := (yield from _load_if_cheap(data))) is not _TOO_COSTLY:
            yield
            _fill(request, api, document)
            # Freeing the document takes time too, so it gets a step of its own.
            yield
            return
    if (yield from scan.object_start(data)) is not None:
        fields = [api.model_field, _PREVIOUS_RESPONSE] if api.stores_responses else [api.model_field]
        _fill(request, api, (yield from _string_fields(data, fields)))


def _load_if_cheap(data: bytes) -> Steps[Any]:
    """`_load`, or `_TOO_COSTLY` if that would hold other streams up for too long."""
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
    api.read_prompts(request, document)
    set_api(request, api.name)
    request.model = _text(document.get(api.model_field))
    request.cache_salt = _text(document.get("cache_salt") or document.get("extra_key"))
    request.response_id = _text(document.get(_PREVIOUS_RESPONSE))
    request.stream = document.get("stream") is True
    sampling = document.get("sampling_params")
    options = sampling if isinstance(sampling, dict) else document
    for name in _OUTPUT_CAPS:
        if type(cap := options.get(name)) is int and 0 < cap < 1 << 31:
            request.max_tokens = cap
            break


def _text(value: object) -> str:
    """The value if it is a string of a usable length, with lone surrogates replaced so that it can be encoded."""
    if not isinstance(value, str) or len(value) > _MAX_OPTION_CHARS:
        return ""
    return value if value.isascii() else value.encode("utf-8", "replace").decode()


def _fault(error: ValueError) -> str:
    """Names the fault without quoting the body."""
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    if isinstance(error, scan.Unclosed):
        return str(error)
    return "it is not UTF-8" if isinstance(error, UnicodeError) else "a number is too long"
