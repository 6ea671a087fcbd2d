"""What one server-sent event of a response says: output, a failure, or the end."""

import re

from epp.apis.table import APIS, Api
from epp.core.types import BYTES_PER_TOKEN

# Any API's last event counts on any stream: servers mix them, and streams of unknown paths use them too.
LAST_EVENT = re.compile(b"(?m)^(?:%b)" % b"|".join(sorted({api.last_event for api in APIS.values()})))

_OPEN_WITH_FIRST_TOKEN = frozenset({"vllm", "sglang", "trtllm-serve"})
"""These send the role, or `message_start`, only once they have a token. Their parsers may then hold the text
back for seconds, as in a tool call. Others, such as llama.cpp, may open the answer before the prefill."""

_TEXT = re.compile(
    rb'"(?:content|text|reasoning|reasoning_content|thinking|delta|name|arguments|partial_json|text_output)"'
    rb'\s*:\s*"((?:[^"\\]++|\\.)++)'
)
_TOKEN_IDS = re.compile(rb'"token_ids"\s*:\s*\[([^]]++)')
_MEDIA = re.compile(rb'"(?:audio|tool_calls)"\s*:\s*\[?\s*\{')
_KEEP_ALIVE = re.compile(rb'^event: ?ping|"type"\s*:\s*"ping"|"prompt_progress"\s*:\s*\{')
_FINISHED = re.compile(rb'"finish_reason"\s*:\s*"')
_VARYING_SIZE = re.compile(rb'logprobs"\s*:\s*(?:\{|\[[^]])')
_START = re.compile(rb'event:[^\n]*|data: ?\{\s*"type"\s*:\s*"[^"]*"|data: ?\{\s*"\w*"')

_ERROR = re.compile(
    rb'(?m)^(?:event: ?error$|error: ?\{|data: ?\{\s*(?:"error"\s*:\s*[{"]|"(?:type|object)"\s*:\s*"error"))'
)
_GENERATION_FAILED = re.compile(
    rb'(?m)^event: ?response\.failed|"type"\s*:\s*"response\.failed"|"finish_reason"\s*:\s*"error"'
)
_ERROR_OBJECT = re.compile(rb'"error"\s*:\s*\{')
_ERROR_CODE = re.compile(rb'"(?:code|status_code)"\s*:\s*"?([45]\d\d)\b')
_ERROR_KIND = re.compile(rb'"(?:type|code)"\s*:\s*"(\w+)"')
_STATUS_BY_WORD = {
    b"invalid": 400,
    b"badrequest": 400,
    b"validation": 400,
    b"context": 400,
    b"authentication": 401,
    b"permission": 403,
    b"notfound": 404,
    b"toolarge": 413,
    b"ratelimit": 429,
    b"overloaded": 503,
    b"unavailable": 503,
    b"timeout": 504,
    b"apierror": 500,
    b"internal": 500,
    b"server": 500,
    b"engine": 500,
}
"""For an error with no number: words in its type or code, in lower case and without underscores."""


def output_bytes(event: bytes, api: Api) -> int:
    """The length of the generated text in the event; 0 if it has no output. Other output counts as one token."""
    if not _is_of_kind(event, api.first_token):
        return 0
    if b'"meta_info"' in event:
        # SGLang's own API repeats all the text so far in each event.
        return BYTES_PER_TOKEN
    if text := sum(map(len, _TEXT.findall(event))):
        return text
    if ids := _TOKEN_IDS.search(event):
        return BYTES_PER_TOKEN * (ids[1].count(b",") + 1)
    could_have_text = b'"choices"' in event or b"content_block" in event
    return 0 if could_have_text and not _MEDIA.search(event) else BYTES_PER_TOKEN


def follows_prefill(event: bytes, api: Api, engine: str) -> bool:
    """Whether an event with no output still shows that the engine has made its first token."""
    if engine in _OPEN_WITH_FIRST_TOKEN:
        return _is_of_kind(event, api.first_token) or _is_of_kind(event, api.opening_event)
    return _is_of_kind(event, api.first_token) and bool(_FINISHED.search(event))


def common_start(event: bytes) -> bytes | None:
    """How events like this one begin. None if their size does not tell the length of their text."""
    if b'"meta_info"' in event or _VARYING_SIZE.search(event) or not (start := _START.match(event)):
        return None
    return start[0]


def failure_status(event: bytes, default: int) -> int | None:
    """The HTTP status that an event stands for, if it reports a failure. `default` is for one of unknown kind."""
    if b"error" not in event and b".failed" not in event:
        return None
    if _GENERATION_FAILED.search(event):
        default = 500
    elif not _ERROR.search(event):
        return None
    # A failed response repeats the request's tools, whose own types and codes must not be read.
    start = error.start() if (error := _ERROR_OBJECT.search(event)) else 0
    if code := _ERROR_CODE.search(event, start):
        return int(code[1])
    kinds = b" ".join(_ERROR_KIND.findall(event, start)[:2]).lower().replace(b"_", b"")
    return next((status for word, status in _STATUS_BY_WORD.items() if word in kinds), default)


def _is_of_kind(event: bytes, marker: bytes) -> bool:
    """Whether the event has data, and the marker in its name. One with no name may have the marker anywhere."""
    if not (event.startswith(b"data:") or b"\ndata:" in event) or LAST_EVENT.match(event):
        return False
    if (b"ping" in event or b"prompt_progress" in event) and _KEEP_ALIVE.search(event):
        return False
    named = event.startswith(b"event:") and marker != b"data:"
    return marker in (event.partition(b"\n")[0] if named else event)
