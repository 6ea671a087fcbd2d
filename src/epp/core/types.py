"""The nouns of routing: requests, endpoints, leases and routes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from operator import attrgetter
from typing import Any

from epp.core.addresses import canonical_host, join_address

Clock = Callable[[], float]
"""Monotonic seconds. The simulator's are virtual."""
CallAt = Callable[[float, Callable[[], None]], object]
"""Calls a function once the clock has reached a time."""

BYTES_PER_TOKEN = 4
"""The usual size of a token of text. The picker has no tokenizer, so its estimates start from this."""

_ADDRESS = attrgetter("address")


class ModelSource(Enum):
    """Where a request names its model, and so what a rewrite changes."""

    JSON = "json"
    FORM = "form"
    """A field of a multipart upload."""
    TARGET = "target"
    """The path or the query."""
    NONE = "none"
    """Nowhere that the picker may change."""


@dataclass(slots=True, eq=False)
class Request:
    """What the scheduler knows about one HTTP request."""

    id: str = ""
    path: str = ""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Names are in lower case."""
    arrived: float = 0.0
    body_bytes: int = 0
    api: str = ""
    """`completions`, `chat`, `responses`, `embeddings`, `messages` and so on; empty if not parsed."""
    model: str = ""
    """The name that the client sent."""
    target_model: str = ""
    """The name that the model server gets."""
    rewrite_rule: str = ""
    """The name of the InferenceModel or InferenceModelRewrite that chose `target_model`, if one did."""
    prompts: Sequence[bytes] = field(default=(), repr=False)
    """The parts of the body that the engine's prefix cache depends on: one entry for each item of a batch.
    Emptied once the response has begun."""
    tokenized: bool = False
    """The client sent token ids. Each takes `BYTES_PER_TOKEN` bytes of its prompt."""
    has_media: bool = False
    """Each image, sound or file stands in the prompt as a digest, so lengths understate its tokens."""
    cache_salt: str = field(default="", repr=False)
    stream: bool = False
    max_tokens: int | None = None
    response_id: str = ""
    """The stored response, job or file that the request continues, or asks about."""
    objective: str = ""
    priority: int = 0
    fairness_id: str = "default-flow"
    subset: frozenset[str] | None = None
    """The hosts and addresses that the gateway allows; None allows all."""
    state: dict[object, Any] = field(default_factory=dict, repr=False)
    """Plugins' data about this request, each under its own key."""
    remote_bytes: int | None = None
    """The size of its prompts, if another replica routed it. Their text and its headers are not shared."""
    late: bool = False
    """Another replica's update about it was delayed, so its timings say nothing about the engine."""
    has_output: bool = True
    """The engine generates tokens for it. False for embeddings, for instance."""
    fills_cache: bool = True
    """The engine keeps its prompt in the prefix cache. False for a call that only counts tokens."""
    choices: int = 1
    """Sequences that the engine runs for each prompt: `n`, `best_of` or beams."""
    media_items: int = 0
    """Images, sounds and files in its prompts."""
    prefills: bool = True
    """The engine runs the model on its prompt. False for counting tokens, tokenizing and rendering."""
    context_key: int = 0
    """A hash of its body, so equal for a repeated request; 0 if there is none."""
    fallbacks: int = 0
    """How many more endpoints the gateway wants, to try if it cannot connect to the first."""
    unseen: bool = False
    """The gateway will not show the picker its response, so its lease ends by prediction, as `UNSEEN`."""
    adapter: str = ""
    """The LoRA adapter, if a field other than the model names one, as SGLang's `lora_path` does."""
    model_source: ModelSource = ModelSource.JSON
    takes_default_model: bool = True
    """A rewrite rule for every name applies to it. False on paths whose meaning the picker does not know."""
    tenant_weight: float = 1.0
    """Its fairness id's share of a full pool, against the others that wait. Set it before the request queues."""
    ttft_target_s: float | None = None
    """The longest that it should wait for its first token, counted from `arrived`."""
    tpot_target_s: float | None = None
    """The longest that its answer should take for each later token, on average."""
    evicted: bool = False
    """The picker ended it in flight, to make room for a higher priority."""
    _invalid_targets: int = field(default=0, init=False, repr=False)
    kv_session: int = 0
    """Equals `KvEvent.session` in the events of its blocks. Set after `booked`, if its endpoint publishes."""
    media_hashes: Sequence[int] = field(default=(), repr=False, kw_only=True)
    """A hash of each of the first 256 images, sounds and files in its prompts. Emptied with `prompts`."""
    is_conversation: bool = field(default=False, kw_only=True)
    """Its API is one whose next turn repeats the answer, such as chat."""
    _dropped_bytes: int = field(default=0, init=False, repr=False)

    @property
    def has_targets(self) -> bool:
        return self.ttft_target_s is not None or self.tpot_target_s is not None

    @property
    def prompt_bytes(self) -> int:
        """The size of its prompts, also after they have been emptied."""
        return self.remote_bytes or self._dropped_bytes or sum(map(len, self.prompts))

    @property
    def is_inference(self) -> bool:
        """Whether it gives an engine work to do. `GET /v1/models` and health checks do not."""
        return bool(self.api or self.body_bytes)

    def _drop_prompts(self) -> None:
        self._dropped_bytes = self._dropped_bytes or sum(map(len, self.prompts))
        self.prompts = self.media_hashes = ()


@dataclass(slots=True)
class Metrics:
    """One scrape of a model server. None means unknown, which is not zero."""

    at: float = -math.inf
    """When the scrape was sent: the values are no older than this."""
    interval: float = 0.0
    """How long after `at` the next scrape was due."""
    engine: str = ""
    waiting: int | None = None
    running: int | None = None
    kv_usage: float | None = None
    block_size: int | None = None
    num_blocks: int | None = None
    max_lora: int | None = None
    running_lora: frozenset[str] = frozenset()
    waiting_lora: frozenset[str] = frozenset()
    asleep: bool = False
    """The engine says that it sleeps, so it serves nothing."""
    cache_resets: int = 0
    """Grows each time the engine is seen to have lost its prefix cache, by a restart or a sleep."""
    max_running: int | None = None
    """The most sequences that the engine runs at once."""
    generated_tokens: float | None = None
    """The engine's counter of output tokens. SGLang and llama.cpp add a request's only when it ends."""
    cache_queries: float | None = None
    """The engine's counter of tokens that it looked up in its prefix cache."""
    cache_hits: float | None = None
    """The engine's counter of tokens that it found there."""
    process_start: float | None = None
    """When the engine's process started, by its own clock."""
    custom: Mapping[str, float] = field(default_factory=dict)
    """The values of the config's `customMetrics`, by `attributeKey`."""
    offloads: bool = False
    """Its prefix cache has a slower tier, such as host memory. `cache_hits` includes the hits there."""
    offload_tokens: int | None = None
    """The size of that tier."""
    offload_s_per_token: float | None = None
    """The mean time to load a token from it."""

    def fresh(self, now: float, threshold: float) -> bool:
        """Whether the scrape is no older than `threshold` seconds, or three intervals if that is longer."""
        return now - self.at <= max(threshold, 3 * self.interval)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Endpoint:
    """One port of one pod, or one data-parallel rank behind that port.

    Compared by identity: a pod that reuses a name or address is a new object.
    """

    name: str
    host: str
    port: int
    namespace: str = ""
    pod: str = ""
    uid: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=Metrics)
    inflight: int = 0
    """Requests that have not ended, from this picker and any that it shares state with."""
    models: Mapping[str, Mapping[str, Any]] | None = None
    """The entries of its `/v1/models`, by name; None if they are unknown."""
    blank: bool = False
    """Its metrics page answers, but shows no load. Some engines show none before their first request."""
    needs_key: bool = False
    """It refuses `/v1/models` to callers without an API key."""
    failed_scrapes: int = 0
    """How many of its latest scrapes failed in a row."""
    node: str = field(default="", kw_only=True)
    node_ip: str = field(default="", kw_only=True)
    """The name and the address of the pod's Kubernetes node."""
    gpu_utilization: float | None = field(default=None, kw_only=True)
    """How busy its busiest GPU is, from 0 to 1. None unless a `dcgm-data-source` gives it."""
    drain: bool = field(default=False, kw_only=True)
    """An operator has asked that it get no more requests. Such an endpoint never joins the pool."""
    rank: int | None = None
    """Its number among the ranks that share its address; None if the port has only one."""
    address: str = field(init=False)

    def __post_init__(self) -> None:
        self.host = canonical_host(self.host)
        self.address = join_address(self.host, self.port)


@dataclass(slots=True)
class Usage:
    """Token counts that the model server reported. `prompt_tokens` includes the cached ones."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


class Outcome(Enum):
    """How a lease ended."""

    COMPLETED = "completed"
    """The response ended, with a status below 400."""
    REFUSED = "refused"
    """The model server answered 4xx."""
    FAILED = "failed"
    """The model server, or the proxy on its behalf, answered 5xx."""
    ABORTED = "aborted"
    """The exchange stopped early: the client left, or a connection broke."""
    MOVED = "moved"
    """The gateway served the request from another endpoint."""
    UNSEEN = "unseen"
    """The gateway shows no response. The request was probably served, but its result and its timings are unknown."""


@dataclass(slots=True, eq=False)
class Lease:
    """One request's claim on one endpoint, from the pick until it is released."""

    request: Request
    endpoint: Endpoint
    started: float
    stage: str = ""
    """Empty on the destination; else the part that this endpoint plays, such as `prefill`."""
    status: int = 0
    first_token_at: float | None = None
    """Stays None unless the response is a stream that the picker sees."""
    chunks: int = 0
    """Pieces of the response body so far."""
    streaming: bool = False
    """The response is a stream that the picker sees."""
    ended_at: float | None = None
    outcome: Outcome | None = None
    usage: Usage = field(default_factory=Usage)
    output_events: int = 0
    """Chunks that carried output, and not only comments, pings or a role. One may hold several tokens."""
    output_bytes: int = 0
    """About how much text a stream has carried, without its events' JSON: `BYTES_PER_TOKEN` for each token."""
    merged_events: int = 0
    """Events with output that shared a chunk with an earlier one, and so are not among `output_events`."""
    response_id: str = ""
    """The id by which a later request may continue this response, if the server stores it."""

    @property
    def met_targets(self) -> bool | None:
        """Whether the request met its latency targets, once its destination's lease has ended.

        None if it has no target, or if what the picker saw of the response does not tell.
        """
        request, first_at = self.request, self.first_token_at
        if not request.has_targets or self.stage or self.ended_at is None:
            return None
        if request.evicted:
            return False
        if self.outcome not in (Outcome.COMPLETED, Outcome.ABORTED):
            return False if self.outcome is Outcome.FAILED else None
        ttft_s, tpot_s = request.ttft_target_s or math.inf, request.tpot_target_s or math.inf
        waited_s = (self.ended_at if first_at is None else first_at) - request.arrived
        if self.outcome is Outcome.ABORTED:
            return False if request.stream and waited_s > ttft_s else None
        tokens = self.usage.output_tokens or max(self.output_events, self.output_bytes // BYTES_PER_TOKEN)
        later_tokens = tokens / request.choices - 1
        decode_s = later_tokens * tpot_s if later_tokens > 0 else 0.0
        if first_at is not None:
            return waited_s <= ttft_s and (not decode_s or self.ended_at - first_at <= decode_s)
        # A response that comes whole shows only the sum of the two times.
        if (tokens or not request.has_output) and ttft_s + decode_s < math.inf:
            return waited_s <= ttft_s + decode_s
        return True if waited_s <= min(ttft_s, decode_s if request.tpot_target_s else math.inf) else None


@dataclass(slots=True)
class Route:
    """Where a request goes."""

    targets: Sequence[Endpoint]
    """The destination, then its fallbacks."""
    stages: Mapping[str, Endpoint] = field(default_factory=dict)
    """Other endpoints that work on the request before its first token, by stage."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """Set on the request."""
    port: int | None = None
    """Takes the place of each target's own port, for pods whose sidecar passes the request on."""
    priority: int | None = None
    """Written to the top-level `priority` of a body that was parsed, for the engine's own scheduler."""

    def addresses(self) -> list[str]:
        """What the proxy is told to connect to."""
        if self.port:
            return [join_address(e.host, self.port) for e in self.targets]
        return list(map(_ADDRESS, self.targets))
