"""Recognises a request's API and reads its body. The body itself is never changed here."""

import json
import re
import sys
from collections.abc import Container
from typing import Any
from urllib.parse import unquote

import msgspec

from epp.apis.large import MAX_DEPTH, Malformed, TooIntricate, load_large
from epp.apis.prompts import PROMPT_FIELDS, READERS, Body
from epp.apis.steps import SMALL_BODY, Steps, finish
from epp.core.errors import Code, Rejected
from epp.core.types import Request

# The first suffix that matches wins.
_APIS = (
    ("/chat/completions", "chat"),
    ("/completions", "completions"),
    ("/responses", "responses"),
    ("/embeddings", "embeddings"),
    ("/messages", "messages"),
    ("/messages/count_tokens", "count_tokens"),
    ("/chat/completions/render", "chat"),
    ("/completions/render", "completions"),
    ("/conversations", "conversations"),
    ("/images/generations", "images"),
    ("/inference/v1/generate", "vllm_generate"),
    ("/generate", "sglang_generate"),
)
_PLAIN_PATHS = {f"/v1{suffix}": api for suffix, api in _APIS}
_STORED_RESPONSE = re.compile(r"[^?#]*?/responses/([^/?#]+)")
_OUTPUT_CAPS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
_OPTIONS = ("model", "cache_salt", "extra_key", "previous_response_id", "stream", "sampling_params")
_FIELDS = frozenset({*PROMPT_FIELDS, *_OPTIONS, *_OUTPUT_CAPS})
# Until Python 3.14, the decoders reach the recursion limit before ours, so brackets need not be counted.
_DECODERS_STOP = sys.version_info < (3, 14)
_decode = msgspec.json.Decoder().decode


def api_of(target: str) -> str:
    """The API that a request target names, in any legal form; empty if it is none that we know."""
    if api := _PLAIN_PATHS.get(target):
        return api
    path = unquote(target.partition("?")[0].partition("#")[0]).rstrip("/")
    return next((api for suffix, api in _APIS if path.endswith(suffix)), "")


def read_body(request: Request, data: bytes, enabled: Container[str] | None = None) -> None:
    """Fills in what the body says. One that we cannot read is left to be routed on load."""
    finish(reading(request, data, enabled))


def reading(request: Request, data: bytes, enabled: Container[str] | None = None) -> Steps[None]:
    """`read_body` in steps. A small body takes only one."""
    request.body_bytes = len(data)
    api = api_of(request.path)
    if not api and (stored := _STORED_RESPONSE.match(request.path)):
        request.response_id = unquote(stored[1])
    if not data or not api or (enabled is not None and api not in enabled):
        return
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        return
    try:
        if len(data) <= SMALL_BODY and (_DECODERS_STOP or data.count(b"[") + data.count(b"{") <= MAX_DEPTH):
            try:
                return (yield from _read(request, api, _load(data)))
            except RecursionError:
                pass
        yield from _read(request, api, (yield from load_large(data, _FIELDS)))
    except TooIntricate:
        pass
    except ValueError as error:
        # Under another content type the body is not malformed JSON: it is something else.
        if "json" in request.headers.get("content-type", "json").partition(";")[0].lower():
            raise Rejected(Code.BAD_REQUEST, f"the request body is not valid JSON: {_fault(error)}") from None


def _load(data: bytes) -> Any:
    try:
        return _decode(data)
    except ValueError:
        # Model servers use Python's parser, which also takes a byte-order mark, NaN and lone surrogates.
        return json.loads(data)


def _read(request: Request, api: str, body: Any) -> Steps[None]:
    if isinstance(body, dict):
        yield from READERS[api](request, body)
        _read_options(request, body)
        set_api(request, api)


def set_api(request: Request, api: str) -> None:
    """Sets the request's API, and what that implies about the engine's work."""
    request.api = api
    request.has_output = api not in ("embeddings", "count_tokens")
    request.fills_cache = api != "count_tokens"


def _fault(error: Exception) -> str:
    """Names the fault without quoting the body."""
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    if isinstance(error, Malformed):
        return str(error)
    return "it is not UTF-8" if isinstance(error, UnicodeError) else "a number is too long"


def _read_options(request: Request, body: Body) -> None:
    request.model = _text(body.get("model"))
    request.cache_salt = _text(body.get("cache_salt") or body.get("extra_key"))
    request.response_id = _text(body.get("previous_response_id"))
    request.stream = body.get("stream") is True
    sampling = body.get("sampling_params")
    options = sampling if isinstance(sampling, dict) else body
    for name in _OUTPUT_CAPS:
        if type(cap := options.get(name)) is int and 0 < cap < 1 << 31:
            request.max_tokens = cap
            break


def _text(value: object) -> str:
    """A string that can be encoded wherever it goes next."""
    if not isinstance(value, str):
        return ""
    return value if value.isascii() else value.encode("utf-8", "replace").decode()
