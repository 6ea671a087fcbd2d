"""What one server-sent event of a response says: output, a failure, or the end.

Events come as Latin-1 text: it has one character for each byte, and Python searches it faster than bytes.
"""

import re

from epp.apis.table import APIS, Api
from epp.core.types import BYTES_PER_TOKEN

# Any API's last event counts on any stream: servers mix them, and streams of unknown paths use them too.
LAST_EVENT = re.compile("|".join(sorted({api.last_event for api in APIS.values()})))

_OPEN_WITH_FIRST_TOKEN = frozenset({"vllm", "sglang", "trtllm-serve"})
"""These send the role, or `message_start`, only once they have a token. Their parsers may then hold the text
back for seconds, as in a tool call. Others, such as llama.cpp, may open the answer before the prefill."""

_TEXT = re.compile(
    r'"(?:content|text|reasoning|reasoning_content|thinking|delta|name|arguments|partial_json|text_output)"'
    r'\s*:\s*"((?:[^"\\]++|\\.)++)'
)
_TOKEN_IDS = re.compile(r'"token_ids"\s*:\s*\[([^]]++)')
_MEDIA = re.compile(r'(?:audio|tool_calls)"\s*:\s*\[?\s*\{')
_KEEP_ALIVE = re.compile(r'^event: ?ping|"type"\s*:\s*"ping"|"prompt_progress"\s*:\s*\{')
_FINISHED = re.compile(r'"finish_reason"\s*:\s*"')
_VARYING_SIZE = re.compile(r'logprobs"\s*:\s*(?:\{|\[[^]])')
_START = re.compile(r'event:[^\n]*|data: ?\{\s*"type"\s*:\s*"[^"]*"|data: ?\{\s*"\w*"')

_ERROR = re.compile(
    r'(?m)^(?:event: ?error$|error: ?\{|data: ?\{\s*(?:"error"\s*:\s*[{"]|"(?:type|object)"\s*:\s*"error"))'
)
_GENERATION_FAILED = re.compile(
    r'(?m)^event: ?response\.failed|"type"\s*:\s*"response\.failed"|"finish_reason"\s*:\s*"error"'
)
_ERROR_OBJECT = re.compile(r'"error"\s*:\s*\{')
_ERROR_CODE = re.compile(r'"(?:code|status_code)"\s*:\s*"?([45]\d\d)\b')
_ERROR_KIND = re.compile(r'"(?:type|code)"\s*:\s*"(\w+)"')
_STATUS_BY_WORD = {
    "invalid": 400,
    "badrequest": 400,
    "validation": 400,
    "context": 400,
    "authentication": 401,
    "permission": 403,
    "notfound": 404,
    "toolarge": 413,
    "ratelimit": 429,
    "overloaded": 503,
    "unavailable": 503,
    "timeout": 504,
    "apierror": 500,
    "internal": 500,
    "server": 500,
    "engine": 500,
}
"""For an error with no number: words in its type or code, in lower case and without underscores."""


def output_bytes(event: str, api: Api) -> int:
    """The length of the generated text in the event; 0 if it has no output. Other output counts as one token."""
    if '"choices":[]' in event or not _is_of_kind(event, api.first_token):
        return 0
    if '"meta_info"' in event:
        # SGLang's own API repeats all the text so far in each event.
        return BYTES_PER_TOKEN
    choices_at = event.find('"choices"')
    if text := len("".join(_TEXT.findall(event, choices_at))):
        return text
    if ids := _TOKEN_IDS.search(event):
        return BYTES_PER_TOKEN * (ids[1].count(",") + 1)
    if choices_at < 0 and "content_block" not in event:
        return BYTES_PER_TOKEN
    return BYTES_PER_TOKEN if ("audio" in event or "tool_calls" in event) and _MEDIA.search(event) else 0


def follows_prefill(event: str, api: Api, engine: str) -> bool:
    """Whether an event with no output still shows that the engine has made its first token."""
    if engine in _OPEN_WITH_FIRST_TOKEN:
        return _is_of_kind(event, api.first_token) or _is_of_kind(event, api.opening_event)
    return _is_of_kind(event, api.first_token) and bool(_FINISHED.search(event))


def common_start(event: str) -> str | None:
    """How events like this one begin. None if their size does not tell the length of their text."""
    if '"meta_info"' in event or _VARYING_SIZE.search(event) or not (start := _START.match(event)):
        return None
    return start[0]


def failure_status(event: str, default: int) -> int | None:
    """The HTTP status that an event stands for, if it reports a failure. `default` is for one of unknown kind."""
    if "error" not in event and ".failed" not in event:
        return None
    if _GENERATION_FAILED.search(event):
        default = 500
    elif not _ERROR.search(event):
        return None
    # A failed response repeats the request's tools, whose own types and codes must not be read.
    start = error.start() if (error := _ERROR_OBJECT.search(event)) else 0
    if code := _ERROR_CODE.search(event, start):
        return int(code[1])
    kinds = " ".join(_ERROR_KIND.findall(event, start)[:2]).lower().replace("_", "")
    return next((status for word, status in _STATUS_BY_WORD.items() if word in kinds), default)


def _is_of_kind(event: str, marker: str) -> bool:
    """Whether the event has data, and the marker in its name. One with no name may have the marker anywhere."""
    if not event.startswith("data:") and "\ndata:" not in event:
        return False
    if ("ping" in event or "prompt_progress" in event) and _KEEP_ALIVE.search(event):
        return False
    named = event.startswith("event:") and marker != "data:"
    return marker in (event.partition("\n")[0] if named else event)
