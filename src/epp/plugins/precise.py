"""llm-d's precise prefix plugins, on the default policy's cache model, which the engines' KV events correct.

llm-d tokenizes each prompt and keeps an index of token blocks. Here prompts are matched by their bytes, so of
its settings only the tiers' weights and the source of the events matter.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, field_validator

from epp.plugin import (
    BYTES_PER_TOKEN,
    CacheMatch,
    Context,
    Endpoint,
    Lease,
    Observer,
    Params,
    Request,
    register,
)
from epp.plugins.cost.model import CostModel
from epp.plugins.params import PRECISE_PRODUCER, PRECISE_SCORER

_TIERS = ("gpu", "cpu")
_USUAL_BLOCK_TOKENS = 16
_NO_EFFECT = {
    "indexerConfig.kvBlockIndexConfig": "the index is in memory, and sized to each engine's cache; "
    "replicas share it with --shared-state-url",
    "indexerConfig.tokenizersPoolConfig": "prompts are matched by their bytes, with no tokenizer",
    "kvEventsConfig.concurrency": "events are read in short turns, between tokens",
    "kvEventsConfig.engineType": "vLLM's and SGLang's events are told apart as they come",
    "kvEventsConfig.podDiscoveryConfig.replaySocketPort": "after a gap the cache is estimated, with no replay",
    "kvEventsConfig.podDiscoveryConfig.podLabelSelector": "the pool's pods are dialled",
    "kvEventsConfig.podDiscoveryConfig.podNamespace": "the pool's pods are dialled",
}


class PodDiscovery(Params):
    socket_port: Annotated[int, Field(ge=1, le=65535)] = 5557
    replay_socket_port: int | None = None
    pod_label_selector: str | None = None
    pod_namespace: str | None = None


class KvEvents(Params):
    zmq_endpoint: str = ""
    topic_filter: str = ""
    discover_pods: bool = True
    pod_discovery_config: PodDiscovery = PodDiscovery()
    concurrency: int | None = None
    engine_type: Literal["", "vllm", "sglang"] | None = None

    @field_validator("zmq_endpoint")
    @classmethod
    def _has_a_port(cls, text: str) -> str:
        found = re.fullmatch(r"tcp://\S+:([0-9]{1,5})", text)
        if text and not (found and 0 < int(found[1]) <= 65535):
            raise ValueError(f"{text!r} is not a TCP address; write it as tcp://*:5557")
        return text


class TierWeight(Params):
    name: str
    weight: NonNegativeFloat = 0


class Indexer(Params):
    kv_cache_backend_configs: tuple[TierWeight, ...] = (
        TierWeight(name="gpu", weight=1),
        TierWeight(name="cpu", weight=0.8),
    )
    kv_block_index_config: dict[str, Any] | None = None
    tokenizers_pool_config: dict[str, Any] | None = None


class PreciseParams(Params):
    indexer_config: Indexer = Indexer()
    kv_events_config: KvEvents = KvEvents()


class EventSource(NamedTuple):
    """Where a config says that KV events come from. A port of zero is off."""

    port: int
    listen_port: int
    topic: str


@dataclass(slots=True)
class PreciseMatch:
    """The `PrefixMatch` of the cache model."""

    held: dict[Endpoint, CacheMatch]
    weights: dict[str, float]
    model: CostModel

    @property
    def block_tokens(self) -> int:
        sizes = (endpoint.metrics.block_size or 0 for endpoint in self.held)
        return next((size for size in sizes if size > 0), _USUAL_BLOCK_TOKENS)

    def ratios(self, endpoints: Sequence[Endpoint]) -> list[float]:
        """Each cached token counts for the weight of the fastest tier that holds it. An unlisted tier weighs 1."""
        held = self.held
        return [self._weighted(held[e]) if e in held else 0.0 for e in endpoints]

    def _weighted(self, match: CacheMatch) -> float:
        weighted = sum(self.weights.get(tier, 1.0) * tokens for tier, tokens in match.tokens.items())
        return min(1.0, match.share * weighted / sum(match.tokens.values()))

    def tokens(self, endpoint: Endpoint) -> int:
        return self.held[endpoint].bytes // BYTES_PER_TOKEN if endpoint in self.held else 0

    def pullable_tokens(self, endpoint: Endpoint) -> int:
        # Peers pull from host memory. An engine that has such a tier copies each prompt there as it computes it.
        load = self.model.loads.get(endpoint)
        has_tier = load and (endpoint.metrics.offloads or load.memory.event_tier_tokens)
        return self.tokens(endpoint) if has_tier else 0


@register(PRECISE_PRODUCER)
class PreciseProducer(Observer):
    """Tells how much of a prompt each endpoint has cached, and follows the engines' KV events."""

    def __init__(self, params: PreciseParams, context: Context) -> None:
        _warn_of_unused(params, context)
        self._model = context.shared(CostModel, lambda: CostModel(context))
        self._clock = context.clock
        self._weights = {t.name.lower(): t.weight for t in params.indexer_config.kv_cache_backend_configs}
        events = params.kv_events_config
        self.event_source = EventSource(
            events.pod_discovery_config.socket_port if events.discover_pods else 0,
            int(events.zmq_endpoint.rpartition(":")[2] or 0),
            events.topic_filter,
        )

    def match(self, request: Request) -> PreciseMatch:
        found: PreciseMatch | None = request.state.get(self)
        if found is None:
            found = request.state[self] = PreciseMatch(self._look_up(request), self._weights, self._model)
        return found

    def _look_up(self, request: Request) -> dict[Endpoint, CacheMatch]:
        self._model.catch_up(self._clock())
        estimate, loads = self._model.estimate(request), list(self._model.loads.values())
        if request.remote_bytes is None:
            matched = estimate.match_pool(loads)
        else:
            # Another replica's request has no text. That replica has said what it found.
            matched = [estimate.remembered_match(load) or 0 for load in loads]
        return {
            load.endpoint: estimate.cache_match(load, tokens)
            for load, tokens in zip(loads, matched, strict=True)
            if tokens * load.hit_trust > 0
        }

    def route_chosen(self, request: Request, picks: object, route: object) -> None:
        # A plugin that first asked once the request was booked would find the request's own prompt.
        self.match(request)

    def forwarded(self, lease: Lease) -> None:
        # A shared system prompt puts every endpoint of the pool in the match.
        if match := lease.request.state.get(self):
            match.held = {lease.endpoint: match.held[lease.endpoint]} if lease.endpoint in match.held else {}


@register(PRECISE_SCORER)
class PreciseScorer(PreciseProducer):
    """The older form of precise-prefix-cache-producer and prefix-cache-scorer, in one plugin."""

    def __init__(self, params: PreciseParams, context: Context) -> None:
        names = context.declared(PRECISE_PRODUCER, PRECISE_SCORER)
        earlier = [n for n in names[: names.index(context.name)] if n in context.declared(PRECISE_PRODUCER)]
        if len(earlier) > 1:
            raise ValueError(
                f"it could use {' or '.join(map(repr, earlier))}; name one in a prefix-cache-scorer instead"
            )
        super().__init__(PreciseParams() if earlier else params, context)
        if earlier:
            producer = context.plugin(earlier[0], PreciseProducer)
            self._weights, self.event_source = producer._weights, producer.event_source
            for parameter in params.model_dump(by_alias=True, exclude_unset=True):
                context.warn(f"has no effect: the settings of {earlier[0]!r} apply", parameter)

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        return self.match(request).ratios(endpoints)


def _warn_of_unused(params: PreciseParams, context: Context) -> None:
    given = params.model_dump(by_alias=True, exclude_unset=True)
    for path, reason in _NO_EFFECT.items():
        value: Any = given
        for key in path.split("."):
            value = value.get(key) if value else None
        if value is not None:
            context.warn(f"has no effect: {reason}", path)
    events = params.kv_events_config
    if not events.discover_pods:
        if "socket_port" in events.pod_discovery_config.model_fields_set:
            context.warn("has no effect unless discoverPods is true", "kvEventsConfig.podDiscoveryConfig")
        if not events.zmq_endpoint:
            context.warn("names no source of events, so caches are only estimated", "kvEventsConfig")
    if events.zmq_endpoint and not events.zmq_endpoint.startswith(("tcp://*:", "tcp://0.0.0.0:")):
        context.warn("only its port counts; --bind-address gives the host", "kvEventsConfig.zmqEndpoint")
    for tier in params.indexer_config.kv_cache_backend_configs:
        if tier.name.lower() not in _TIERS:
            context.warn(
                f"the weight of {tier.name!r} has no effect: every slower tier counts as cpu",
                "indexerConfig.kvCacheBackendConfigs",
            )
