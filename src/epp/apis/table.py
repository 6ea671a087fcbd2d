"""Every API that the picker understands, one row each.

To add an API, add a row. Other code asks the row what to do, and never tests an API's name.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from urllib.parse import unquote

from epp.apis.prompts import PromptReader, batch, conversation, no_prompt, pairs


class Grpc(Enum):
    """The messages of a gRPC API, which `epp.apis.grpc` reads."""

    GENERATE = auto()
    EMBED = auto()
    """These two are vLLM's."""
    HTTP_BODY = auto()
    """They wrap the bodies of an HTTP API, which the rest of the row describes."""
    OPAQUE = auto()
    """They say nothing that routing needs."""


@dataclass(frozen=True, slots=True)
class Api:
    """How to read one API's requests and responses. The defaults describe OpenAI's completions."""

    name: str
    """The value of `Request.api`. Plugins, the admin port and other replicas see it, so it never changes."""
    paths: tuple[str, ...]
    """How its request paths end. Where two rows match, the longer ending wins."""
    parser: str
    """The type of upstream's parser plugin that enables it, in a config that lists parsers.

    Empty if upstream has none. Upstream's pickers pass such requests on, so a malformed one is not refused,
    and one that names no model is not given one.
    """
    read_prompts: PromptReader
    model_field: str = "model"
    """The top-level field of a request that names the model."""
    has_output: bool = True
    """The engine generates tokens."""
    fills_cache: bool = True
    """The engine keeps the prompt in its prefix cache."""
    prefills: bool = True
    """The engine runs the model on the prompt before it answers."""
    is_conversation: bool = False
    """The next turn's prompt repeats the answer. A plain prompt may go on in any way."""
    first_token: str = "data:"
    """Text that marks the kind of event that carries tokens. Some APIs send other events before the prefill."""
    opening_event: str = "data:"
    """Text that marks the event that opens the answer. Some engines send it only once they have a token."""
    last_event: str = r"data: ?\[DONE\]"
    """A regular expression for the start of the line that ends a complete stream."""
    usage_field: str = "usage"
    """The object in a response that holds the token counts."""
    usage_is_optional: bool = False
    """A stream has token counts only if its request sets `stream_options.include_usage`."""
    id_fields: tuple[str, ...] = ()
    """A response's fields that name what the server keeps, such as a job. Requests for it must go there too."""
    reference_fields: tuple[str, ...] = ()
    """A request's fields that may hold such an id."""
    grpc: Grpc | None = None
    """Set for a gRPC API, whose messages are never edited."""


def _instant(name: str, paths: tuple[str, ...], parser: str = "") -> Api:
    """An API that answers without running the model."""
    return Api(name, paths, parser, no_prompt, has_output=False, fills_cache=False, prefills=False)


def _job(name: str, paths: tuple[str, ...], *, ids: tuple[str, ...] = (), uses: tuple[str, ...] = ()) -> Api:
    """An API that answers at once with an id, which the client then asks about."""
    return replace(_instant(name, paths), id_fields=("id", *ids), reference_fields=uses)


def _vertex(name: str, methods: tuple[str, ...], wrapped: Api) -> Api:
    paths = tuple(f"PredictionService/{method}" for method in methods)
    return replace(
        wrapped,
        name=name,
        paths=paths,
        parser="vertexai-parser",
        grpc=Grpc.HTTP_BODY,
        usage_is_optional=False,
    )


def _vllm_methods(*names: str) -> tuple[str, ...]:
    return tuple(f"/vllm.grpc.engine.VllmEngine/{name}" for name in names)


_OPENAI, _ANTHROPIC, _VLLM_GRPC = "openai-parser", "anthropic-parser", "vllmgrpc-parser"
_VLLM_CONTROL = _vllm_methods(
    "HealthCheck", "Abort", "GetModelInfo", "GetServerInfo", "GetLoads", "GetTokenizer", "SubscribeKvEvents"
)
_CHAT_PROMPT = conversation(
    "messages", preamble=("chat_template", "chat_template_kwargs", "tools", "documents")
)
_PAIRS = pairs(("query", "queries", "text_1", "data_1"), ("documents", "items", "texts", "text_2", "data_2"))

_ROWS = (
    Api(
        "completions",
        ("/completions",),
        _OPENAI,
        batch("prompt", otherwise=_CHAT_PROMPT),
        usage_is_optional=True,
    ),
    _instant("completions", ("/completions/render",), _OPENAI),
    _CHAT := Api(
        "chat", ("/chat/completions",), _OPENAI, _CHAT_PROMPT, is_conversation=True, usage_is_optional=True
    ),
    _instant("chat", ("/chat/completions/render",), _OPENAI),
    _RESPONSES := Api(
        "responses",
        ("/responses",),
        _OPENAI,
        conversation("instructions", "input", preamble=("tools",)),
        is_conversation=True,
        first_token=".delta",
        opening_event="output_item.added",
        last_event=r"event: ?response\.(?:in)?complete",
        id_fields=("id",),
        reference_fields=("previous_response_id", "conversation"),
    ),
    Api(
        "conversations",
        ("/conversations",),
        _OPENAI,
        conversation("items", preamble=("tools",)),
        id_fields=("id",),
    ),
    Api("embeddings", ("/embeddings",), _OPENAI, batch("input", otherwise=_CHAT_PROMPT), has_output=False),
    Api("images", ("/images/generations",), _OPENAI, batch("prompt", otherwise=_CHAT_PROMPT)),
    Api(
        "messages",
        ("/messages",),
        _ANTHROPIC,
        conversation("system", "messages", preamble=("tools",)),
        is_conversation=True,
        first_token="content_block",
        opening_event="message_start",
        last_event=r"event: ?message_stop",
    ),
    _instant("count_tokens", ("/messages/count_tokens",), _ANTHROPIC),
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
    Api("vllm_grpc_generate", _vllm_methods("Generate"), _VLLM_GRPC, no_prompt, grpc=Grpc.GENERATE),
    Api("vllm_grpc_embed", _vllm_methods("Embed"), _VLLM_GRPC, no_prompt, has_output=False, grpc=Grpc.EMBED),
    replace(_instant("vllm_grpc_control", _VLLM_CONTROL, _VLLM_GRPC), grpc=Grpc.OPAQUE),
    _vertex("vertex_chat", ("ChatCompletions",), _CHAT),
    _vertex("vertex_predict", ("RawPredict", "StreamRawPredict"), _RESPONSES),
    Api("chat_batch", ("/chat/completions/batch",), "", batch("messages", otherwise=no_prompt)),
    Api("llamacpp_completion", ("/completion",), "", batch("prompt", otherwise=no_prompt)),
    Api("infill", ("/infill",), "", conversation("input_prefix", "input_suffix", preamble=("input_extra",))),
    Api("generate_stream", ("/generate_stream",), "", batch("text_input", "inputs", otherwise=no_prompt)),
    Api("invocations", ("/invocations",), "", batch("prompt", "input", otherwise=_CHAT_PROMPT)),
    Api("rerank", ("/rerank", "/reranking"), "", _PAIRS, has_output=False),
    Api("score", ("/score", "/generative_scoring"), "", _PAIRS, has_output=False),
    Api(
        "pooling",
        ("/pooling", "/classify", "/embed", "/embedding", "/encode"),
        "",
        batch("input", "inputs", "texts", "text", "input_ids", "content", otherwise=_CHAT_PROMPT),
        has_output=False,
    ),
    Api("transcriptions", ("/audio/transcriptions", "/audio/translations"), "", no_prompt, fills_cache=False),
    Api("speech", ("/audio/speech",), "", no_prompt, fills_cache=False),
    Api("image_edits", ("/images/edits", "/images/variations"), "", no_prompt, fills_cache=False),
    _instant("tokenize", ("/tokenize", "/detokenize", "/apply-template", "/input_tokens", "/derender")),
    _job("videos", ("/videos", "/remix")),
    _job("files", ("/files",)),
    _job("batches", ("/batches",), ids=("output_file_id", "error_file_id"), uses=("input_file_id",)),
    WEBSOCKET := Api("realtime", (), "", no_prompt, fills_cache=False),
    OTHER := Api("other", (), "", no_prompt, fills_cache=False, reference_fields=("previous_response_id",)),
)

APIS = {api.name: api for api in reversed(_ROWS)}
"""By name. Where rows share a name, this is the first."""
_BY_ENDING = sorted(((path, api) for api in _ROWS for path in api.paths), key=lambda pair: -len(pair[0]))
_BY_USUAL_PATH = {f"/v1{path}": api for path, api in _BY_ENDING}
_STORING = {api.paths[0]: api for api in _ROWS if api.id_fields}
_STORED_PATH = re.compile(rf"[^?#]*({'|'.join(_STORING)})/([^/?#]+)")


def api_at(target: str) -> Api | None:
    """The API that a request target names, whatever its prefix, query or percent-encoding."""
    if api := _BY_USUAL_PATH.get(target):
        return api
    path = unquote(target.partition("?")[0].partition("#")[0]).rstrip("/")
    return next((api for ending, api in _BY_ENDING if path.endswith(ending)), None)


def stored_at(target: str) -> tuple[Api, str] | None:
    """The API and the id, if a request target names something that a server keeps, such as `/v1/videos/ID`."""
    found = _STORED_PATH.match(target)
    return (_STORING[found[1]], unquote(found[2])) if found else None


def enabled_by(parser: str) -> tuple[str, ...]:
    """The names of the APIs that a parser plugin of this type enables."""
    return tuple(dict.fromkeys(api.name for api in _ROWS if api.parser == parser))
