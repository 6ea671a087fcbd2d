"""Entries under `plugins` that are not plugins.

Upstream makes plugins of its parsers, its scraper and its endpoint discovery. Here those are always present,
so each such entry only holds settings, and is never called for a request. They are declared, validated and
referred to as plugins are; `data_layer` then turns them into the settings of the part that they describe.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from epp.apis.table import enabled_by
from epp.config.report import suggest
from epp.config.resolved import DcgmSettings, EngineSpec, FileDiscovery, ScrapeSettings, parse_metric_spec
from epp.plugin import Context, Duration, Params

ENGINES = ("vllm", "sglang", "trtllm-serve", "triton-tensorrt-llm", "triton", "llama.cpp")
"""The names of the scraper's built-in engines."""


class SettingsEntry:
    unused_reason = ""
    """Why the entry has no effect when nothing refers to it. Empty if it needs no reference."""


class Parser(SettingsEntry):
    apis: tuple[str, ...] = ()
    unused_reason = "requestHandler.parsers does not list it"


class OpenAiParser(Parser):
    """Parses OpenAI's APIs."""

    apis = enabled_by("openai-parser")


class AnthropicParser(Parser):
    """Parses Anthropic's Messages API."""

    apis = enabled_by("anthropic-parser")


class VllmParser(Parser):
    """Parses vLLM's token-in API."""

    apis = enabled_by("vllmhttp-parser")


class SglangParser(Parser):
    """Parses SGLang's token-in API."""

    apis = enabled_by("sglanghttp-parser")


class VllmGrpcParser(Parser):
    """Parses vLLM's gRPC API."""

    apis = enabled_by("vllmgrpc-parser")


class VertexParser(Parser):
    """Parses the gRPC API of Vertex AI's prediction service."""

    apis = enabled_by("vertexai-parser")


class PassthroughParser(Parser):
    """Parses nothing, and ends the list of parsers."""


class EvictionRule(SettingsEntry):
    """Names one of eviction's rules, which are fixed."""

    unused_reason = "flowControl.enableEviction alone turns eviction on, and its rules are fixed"


class TokenParams(Params):
    estimate: dict[str, Any] = Field(default_factory=dict)


class TokenProducer(SettingsEntry):
    """Estimates one token for each four bytes of prompt, which is also what happens without it."""

    def __init__(self, params: TokenParams, context: Context) -> None:
        if params.estimate:
            context.warn("has no effect: a media item counts as a short digest", "estimate")


class NotificationSource(SettingsEntry):
    """Tells plugins when endpoints come and go, which is also what happens without it."""


class ObjectKindParams(Params):
    group: str = ""
    version: str = Field(min_length=1)
    kind: str = Field(min_length=1)


class ObjectNotificationSource(NotificationSource):
    """Accepted and idle: no Kubernetes object is watched for it."""

    def __init__(self, params: ObjectKindParams, context: Context) -> None:
        context.warn(f"has no effect: no plugin needs a watch of {params.kind} objects")


class DataSourceParams(Params):
    """What is left out is up to the flags."""

    scheme: Literal["http", "https"] | None = None
    path: str = ""
    port: int | None = Field(default=None, ge=0, le=65535)
    interval: Duration | None = None
    insecure_skip_verify: bool | None = None
    ca_cert: str = Field(default="", alias="caCertPath")
    client_cert: str = Field(default="", alias="clientCertPath")
    client_key: str = Field(default="", alias="clientKeyPath")


class PolledSource(SettingsEntry):
    unused_reason = "dataLayer.sources does not list it"

    def __init__(self, params: DataSourceParams, context: Context) -> None:
        if params.ca_cert and params.insecure_skip_verify is not False:
            context.warn("is used only when insecureSkipVerify is false", "caCertPath")
        if bool(params.client_cert) != bool(params.client_key):
            raise ValueError("give clientCertPath and clientKeyPath together")
        self._params = params

    def apply(self, scrape: ScrapeSettings) -> ScrapeSettings:
        """Overrides the flags' settings with those that the entry gives."""
        given: dict[str, Any] = {key: value for key, value in self._params if value or value is False}
        for key in given.keys() & {"ca_cert", "client_cert", "client_key"}:
            given[key] = Path(given[key])
        if "path" in given:
            given["path"] = "/" + given["path"].lstrip("/")
        return replace(scrape, **given)


class MetricsSource(PolledSource):
    """Where and how model servers are scraped."""


class ModelsSource(PolledSource):
    """Where and how model servers are asked which models they serve."""


class ModelsExtractor(SettingsEntry):
    """Reads each model server's list of models, which is also what happens without it."""

    unused_reason = "no entry of dataLayer.sources lists it among its extractors"


class DcgmParams(DataSourceParams):
    use_node_address: bool = False


class DcgmSource(PolledSource):
    """Where and how NVIDIA's DCGM exporter is polled."""

    def __init__(self, params: DcgmParams, context: Context) -> None:
        if params.use_node_address and params.port == 0:
            raise ValueError("useNodeAddress needs a port; give the exporter's, or leave it out for 9400")
        super().__init__(params.model_copy(update={"use_node_address": None}), context)
        defaults = ScrapeSettings(path="/metrics", port=None if params.port == 0 else 9400, interval=1.0)
        self.settings = DcgmSettings(self.apply(defaults), params.use_node_address)


class DcgmExtractor(SettingsEntry):
    """Gives each endpoint the attribute GPUUtilization, from a dcgm-data-source."""

    unused_reason = "no entry of dataLayer.sources lists it among its extractors"


def _checked_spec(text: str) -> str:
    parse_metric_spec(text)
    return text


MetricSpecText = Annotated[str, AfterValidator(_checked_spec)]


class CustomMetric(Params):
    attribute_key: str = Field(min_length=1)
    metric_spec: MetricSpecText

    @field_validator("metric_spec")
    @classmethod
    def _names_a_series(cls, text: str) -> str:
        if parse_metric_spec(text) is None:
            raise ValueError("is empty; name a metric")
        return text


class EngineConfig(Params):
    name: str = Field(min_length=1)
    queued_requests_spec: MetricSpecText = ""
    running_requests_spec: MetricSpecText = ""
    kv_usage_spec: MetricSpecText = ""
    lora_spec: MetricSpecText = ""
    cache_info_spec: MetricSpecText = ""
    cache_block_size_label_name: str = "block_size"
    cache_num_blocks_label_name: str = "num_gpu_blocks"
    cache_block_size_spec: MetricSpecText = ""
    cache_num_blocks_spec: MetricSpecText = ""
    custom_metrics: tuple[CustomMetric, ...] = ()

    @field_validator("custom_metrics")
    @classmethod
    def _keys_differ(cls, metrics: tuple[CustomMetric, ...]) -> tuple[CustomMetric, ...]:
        keys = [metric.attribute_key for metric in metrics]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"the attributeKey {twice[0]!r} is given twice; keep one")
        return metrics

    def spec(self) -> EngineSpec:
        return EngineSpec(
            waiting=parse_metric_spec(self.queued_requests_spec),
            running=parse_metric_spec(self.running_requests_spec),
            kv_usage=parse_metric_spec(self.kv_usage_spec),
            lora=parse_metric_spec(self.lora_spec),
            cache_info=parse_metric_spec(self.cache_info_spec),
            block_size_label=self.cache_block_size_label_name or "block_size",
            num_blocks_label=self.cache_num_blocks_label_name or "num_gpu_blocks",
            block_size=parse_metric_spec(self.cache_block_size_spec),
            num_blocks=parse_metric_spec(self.cache_num_blocks_spec),
            custom=tuple(
                (metric.attribute_key, spec)
                for metric in self.custom_metrics
                if (spec := parse_metric_spec(metric.metric_spec))
            ),
        )


class ExtractorParams(Params):
    engine_label_key: str = ""
    default_engine: str = ""
    engine_configs: tuple[EngineConfig, ...] = ()

    @field_validator("engine_configs")
    @classmethod
    def _names_are_free(cls, engines: tuple[EngineConfig, ...]) -> tuple[EngineConfig, ...]:
        names = [engine.name for engine in engines]
        if "default" in names:
            raise ValueError("the engine name 'default' is reserved; name another in defaultEngine")
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the engine {twice[0]!r} is described twice; keep one")
        return engines


class MetricsExtractor(SettingsEntry):
    """Which series hold each engine's metrics."""

    unused_reason = "no entry of dataLayer.sources lists it among its extractors"

    def __init__(self, params: ExtractorParams, context: Context) -> None:
        self.attribute_keys = {m.attribute_key for e in params.engine_configs for m in e.custom_metrics}
        known = [*ENGINES, *(engine.name for engine in params.engine_configs)]
        if params.default_engine and params.default_engine not in known:
            context.warn(
                f"has no effect: no such engine; {suggest(params.default_engine, known)}", "defaultEngine"
            )
        self._params = params

    def apply(self, scrape: ScrapeSettings) -> ScrapeSettings:
        params = self._params
        return replace(
            scrape,
            engine_label=params.engine_label_key or scrape.engine_label,
            default_engine=params.default_engine or scrape.default_engine,
            engines={**scrape.engines, **{engine.name: engine.spec() for engine in params.engine_configs}},
        )


class FileParams(Params):
    path: str = Field(min_length=1)
    watch_file: bool = False


class FileDiscoveryEntry(SettingsEntry):
    """Reads the endpoints from a file, with no cluster."""

    unused_reason = "dataLayer.discovery.pluginRef does not name it"

    def __init__(self, params: FileParams) -> None:
        self.settings = FileDiscovery(Path(params.path), params.watch_file)


ENTRY_TYPES: Mapping[str, type[SettingsEntry]] = {
    "sheddable-eviction-filter": EvictionRule,
    "priority-then-time-eviction-order-policy": EvictionRule,
    "openai-parser": OpenAiParser,
    "anthropic-parser": AnthropicParser,
    "vllmhttp-parser": VllmParser,
    "sglanghttp-parser": SglangParser,
    "vllmgrpc-parser": VllmGrpcParser,
    "vertexai-parser": VertexParser,
    "passthrough-parser": PassthroughParser,
    "tokenizer": TokenProducer,
    "token-producer": TokenProducer,
    "endpoint-notification-source": NotificationSource,
    "k8s-notification-source": ObjectNotificationSource,
    "dcgm-data-source": DcgmSource,
    "dcgm-extractor": DcgmExtractor,
    "metrics-data-source": MetricsSource,
    "models-data-source": ModelsSource,
    "models-data-extractor": ModelsExtractor,
    "core-metrics-extractor": MetricsExtractor,
    "model-server-protocol-metrics": MetricsExtractor,
    "file-discovery": FileDiscoveryEntry,
}
