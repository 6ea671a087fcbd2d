"""Every API that the picker understands, one row each.

To add an API, add a row. Other code asks the row what to do, and never tests an API's name.
"""

from dataclasses import dataclass
from urllib.parse import unquote

from epp.apis.prompts import PromptReader, batch, conversation


@dataclass(frozen=True, slots=True)
class Api:
    """How to read one API's requests and responses. The defaults describe OpenAI's completions."""

    name: str
    """The value of `Request.api`. Plugins, the admin port and other replicas see it, so it never changes."""
    paths: tuple[str, ...]
    """How its request paths end. Where two rows match, the longer ending wins."""
    parser: str
    """The type of upstream's parser plugin that enables it, in a config that lists parsers."""
    read_prompts: PromptReader
    model_field: str = "model"
    """The top-level field of a request that names the model."""
    has_output: bool = True
    """The engine generates tokens."""
    fills_cache: bool = True
    """The engine keeps the prompt in its prefix cache."""
    first_token: bytes = b"data:"
    """Text that marks an event as carrying a token. Some APIs send other events before the prefill."""
    last_event: bytes = rb"data: ?\[DONE\]"
    """A regular expression for the start of the line that ends a complete stream."""
    usage_field: str = "usage"
    """The object in a response that holds the token counts."""
    stores_responses: bool = False
    """The model server keeps each response, so a request that names its id must go to the same server."""


_OPENAI, _ANTHROPIC = "openai-parser", "anthropic-parser"
_CHAT_PROMPT = conversation(
    "messages", preamble=("chat_template", "chat_template_kwargs", "tools", "documents")
)
_ANTHROPIC_PROMPT = conversation("system", "messages", preamble=("tools",))

_ROWS = (
    Api(
        "completions",
        ("/completions", "/completions/render"),
        _OPENAI,
        batch("prompt", otherwise=_CHAT_PROMPT),
    ),
    Api("chat", ("/chat/completions", "/chat/completions/render"), _OPENAI, _CHAT_PROMPT),
    Api(
        "responses",
        ("/responses",),
        _OPENAI,
        conversation("instructions", "input", preamble=("tools",)),
        first_token=b".delta",
        last_event=rb"event: ?response\.(?:in)?complete",
        stores_responses=True,
    ),
    Api("conversations", ("/conversations",), _OPENAI, conversation("items", preamble=("tools",))),
    Api("embeddings", ("/embeddings",), _OPENAI, batch("input", otherwise=_CHAT_PROMPT), has_output=False),
    Api("images", ("/images/generations",), _OPENAI, batch("prompt", otherwise=_CHAT_PROMPT)),
    Api(
        "messages",
        ("/messages",),
        _ANTHROPIC,
        _ANTHROPIC_PROMPT,
        first_token=b"content_block",
        last_event=rb"event: ?message_stop",
    ),
    Api(
        "count_tokens",
        ("/messages/count_tokens",),
        _ANTHROPIC,
        _ANTHROPIC_PROMPT,
        has_output=False,
        fills_cache=False,
    ),
    Api(
        "vllm_generate",
        ("/inference/v1/generate",),
        "vllmhttp-parser",
        batch("token_ids", otherwise=_CHAT_PROMPT),
    ),
    Api(
        "sglang_generate",
        ("/generate",),
        "sglanghttp-parser",
        batch("input_ids", "text", "text_input", otherwise=_CHAT_PROMPT),
        usage_field="meta_info",
    ),
)

APIS = {api.name: api for api in _ROWS}
_BY_ENDING = sorted(((path, api) for api in _ROWS for path in api.paths), key=lambda pair: -len(pair[0]))
_BY_USUAL_PATH = {f"/v1{path}": api for path, api in _BY_ENDING}


def api_at(target: str) -> Api | None:
    """The API that a request target names, whatever its prefix, query or percent-encoding."""
    if api := _BY_USUAL_PATH.get(target):
        return api
    path = unquote(target.partition("?")[0].partition("#")[0]).rstrip("/")
    return next((api for ending, api in _BY_ENDING if path.endswith(ending)), None)


def enabled_by(parser: str) -> tuple[str, ...]:
    """The names of the APIs that a parser plugin of this type enables."""
    return tuple(api.name for api in _ROWS if api.parser == parser)
