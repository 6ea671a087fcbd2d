"""Upstream's parsers, data sources and extractors. Here they are settings of parts that are always there."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from epp.apis.table import enabled_by
from epp.config.document import Document
from epp.config.plugins import Plugins
from epp.config.resolved import EngineSpec, FileDiscovery, ScrapeSettings, parse_metric_spec
from epp.config.source import Place, Source, suggest
from epp.plugin import Duration, Params, register

ENGINES = ("vllm", "sglang", "trtllm-serve", "triton-tensorrt-llm", "triton", "llama.cpp")
"""The names of the scraper's built-in engines."""
_MODEL_LIST_INTERVAL = 10.0


class Part:
    idle = ""
    """Why it has no effect if nothing refers to it."""


class Parser(Part):
    apis: tuple[str, ...] = ()
    idle = "requestHandler.parsers does not list it"


@register("openai-parser")
class OpenAiParser(Parser):
    """Parses OpenAI's APIs."""

    apis = enabled_by("openai-parser")


@register("anthropic-parser")
class AnthropicParser(Parser):
    """Parses Anthropic's Messages API."""

    apis = enabled_by("anthropic-parser")


@register("vllmhttp-parser")
class VllmParser(Parser):
    """Parses vLLM's token-in API."""

    apis = enabled_by("vllmhttp-parser")


@register("sglanghttp-parser")
class SglangParser(Parser):
    """Parses SGLang's token-in API."""

    apis = enabled_by("sglanghttp-parser")


@register("passthrough-parser")
class PassthroughParser(Parser):
    """Parses nothing, and ends the list of parsers."""


class TokenParams(Params):
    estimate: dict[str, Any] = Field(default_factory=dict)

    def _caveats(self) -> dict[str, str]:
        return {"estimate": "has no effect: a media item counts as a short digest"} if self.estimate else {}


@register("tokenizer")
@register("token-producer")
class TokenProducer(Part):
    """Estimates one token for each four bytes of prompt, which is also what happens without it."""

    def __init__(self, params: TokenParams) -> None:
        """The parameters are only checked."""


@register("endpoint-notification-source")
class NotificationSource(Part):
    """Tells plugins when endpoints come and go, which is also what happens without it."""


class SourceParams(Params):
    """What is left out is up to the flags."""

    scheme: Literal["http", "https"] | None = None
    path: str = ""
    port: int | None = Field(default=None, ge=0, le=65535)
    interval: Duration | None = None
    insecure_skip_verify: bool | None = None
    ca_cert: str = Field(default="", alias="caCertPath")
    client_cert: str = Field(default="", alias="clientCertPath")
    client_key: str = Field(default="", alias="clientKeyPath")

    def _caveats(self) -> dict[str, str]:
        if self.ca_cert and self.insecure_skip_verify is not False:
            return {"caCertPath": "is used only when insecureSkipVerify is false"}
        return {}


class _Polled(Part):
    idle = "dataLayer.sources does not list it"

    def __init__(self, params: SourceParams) -> None:
        if bool(params.client_cert) != bool(params.client_key):
            raise ValueError("give clientCertPath and clientKeyPath together")
        self._params = params

    def apply(self, scrape: ScrapeSettings) -> ScrapeSettings:
        """What the config gives beats the flags."""
        given: dict[str, Any] = {key: value for key, value in self._params if value or value is False}
        for key in given.keys() & {"ca_cert", "client_cert", "client_key"}:
            given[key] = Path(given[key])
        if "path" in given:
            given["path"] = "/" + given["path"].lstrip("/")
        return replace(scrape, **given)


@register("metrics-data-source")
class MetricsSource(_Polled):
    """Where and how model servers are scraped."""


@register("models-data-source")
class ModelsSource(_Polled):
    """Where and how model servers are asked which models they serve."""


@register("models-data-extractor")
class ModelsExtractor(Part):
    """Reads each model server's list of models, which is also what happens without it."""

    idle = "no entry of dataLayer.sources lists it among its extractors"


def _checked_spec(text: str) -> str:
    parse_metric_spec(text)
    return text


Spec = Annotated[str, AfterValidator(_checked_spec)]


class Engine(Params):
    name: str = Field(min_length=1)
    queued_requests_spec: Spec = ""
    running_requests_spec: Spec = ""
    kv_usage_spec: Spec = ""
    lora_spec: Spec = ""
    cache_info_spec: Spec = ""
    cache_block_size_label_name: str = "block_size"
    cache_num_blocks_label_name: str = "num_gpu_blocks"
    cache_block_size_spec: Spec = ""
    cache_num_blocks_spec: Spec = ""
    custom_metrics: tuple[dict[str, Any], ...] = ()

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
        )


class ExtractorParams(Params):
    engine_label_key: str = ""
    default_engine: str = ""
    engine_configs: tuple[Engine, ...] = ()

    @field_validator("engine_configs")
    @classmethod
    def _names_are_free(cls, engines: tuple[Engine, ...]) -> tuple[Engine, ...]:
        names = [engine.name for engine in engines]
        if "default" in names:
            raise ValueError("the engine name 'default' is reserved; name another in defaultEngine")
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the engine {twice[0]!r} is described twice; keep one")
        return engines

    def _caveats(self) -> dict[str, str]:
        caveats = {}
        if any(engine.custom_metrics for engine in self.engine_configs):
            caveats["engineConfigs"] = "customMetrics has no effect: no plugin reads them"
        known = [*ENGINES, *(engine.name for engine in self.engine_configs)]
        if self.default_engine and self.default_engine not in known:
            caveats["defaultEngine"] = f"has no effect: no such engine; {suggest(self.default_engine, known)}"
        return caveats


@register("core-metrics-extractor")
class MetricsExtractor(Part):
    """Which series hold each engine's figures."""

    idle = "no entry of dataLayer.sources lists it among its extractors"

    def __init__(self, params: ExtractorParams) -> None:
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


@register("file-discovery")
class FileSource(Part):
    """Reads the endpoints from a file, with no cluster."""

    idle = "dataLayer.discovery.pluginRef does not name it"

    def __init__(self, params: FileParams) -> None:
        self.settings = FileDiscovery(Path(params.path), params.watch_file)


def parsed_apis(document: Document, plugins: Plugins, source: Source) -> frozenset[str] | None:
    listed: dict[Place, str] = {
        ("requestHandler", "parsers", i): ref.plugin_ref
        for i, ref in enumerate(document.request_handler.parsers)
    }
    if document.parser and listed:
        source.note(("parser",), "has no effect, because requestHandler.parsers is set")
    elif document.parser:
        listed["parser",] = document.parser.plugin_ref
    apis: set[str] = set()
    ended = False
    for place, name in listed.items():
        parser = plugins.find(name, place, Parser, "a parser")
        if ended:
            source.note(place, "has no effect, because it follows a passthrough-parser")
        elif parser is not None:
            apis.update(parser.apis)
            ended = isinstance(parser, PassthroughParser)
    return frozenset(apis) if listed else None


def scrape_settings(
    document: Document, plugins: Plugins, source: Source, scrape: ScrapeSettings
) -> ScrapeSettings:
    scraper: list[MetricsSource | MetricsExtractor] = []
    for i, entry in enumerate(document.data_layer.sources):
        place = ("dataLayer", "sources", i)
        origin = plugins.find(entry.plugin_ref, place, _Polled | NotificationSource, "a data source")
        if isinstance(origin, ModelsSource):
            continue
        scrapes = isinstance(origin, MetricsSource)
        kind, what = (MetricsExtractor, "a core-metrics-extractor") if scrapes else (object, "")
        extractors = [
            plugins.find(ref.plugin_ref, (*place, "extractors", j), kind, what)
            for j, ref in enumerate(entry.extractors)
        ]
        if scrapes and scraper:
            source.problem(place, "a second metrics-data-source is not supported; nearest: one for all pods")
        elif scrapes:
            scraper = [origin, *filter(None, extractors)]
    if not document.data_layer.inject_defaults and not scraper:
        source.note(("dataLayer", "injectDefaults"), "has no effect: model servers are always scraped")
    if not scraper:
        for name in ("metrics-data-source", "core-metrics-extractor"):
            if isinstance(part := plugins.get(name), MetricsSource | MetricsExtractor):
                plugins.referenced.add(name)
                scraper.append(part)
    for part in scraper:
        scrape = part.apply(scrape)
    return scrape


def model_list_settings(
    document: Document, plugins: Plugins, source: Source, scrape: ScrapeSettings
) -> ScrapeSettings:
    """How `/v1/models` is polled. The scraper's TLS settings carry over, unless it has a port of its own."""
    base = scrape if scrape.port is None else ScrapeSettings()
    settings = replace(base, path="/v1/models", interval=_MODEL_LIST_INTERVAL)
    found = False
    for i, entry in enumerate(document.data_layer.sources):
        place = ("dataLayer", "sources", i)
        if not isinstance(origin := plugins.get(entry.plugin_ref), ModelsSource):
            continue
        for j, ref in enumerate(entry.extractors):
            plugins.find(
                ref.plugin_ref, (*place, "extractors", j), ModelsExtractor, "a models-data-extractor"
            )
        if found:
            source.problem(place, "a second models-data-source is not supported; nearest: one for all pods")
        settings, found = origin.apply(settings), True
    return settings


def file_discovery(document: Document, plugins: Plugins) -> FileDiscovery | None:
    ref = document.data_layer.discovery
    part = ref and plugins.find(ref.plugin_ref, ("dataLayer", "discovery"), FileSource, "a file-discovery")
    return part.settings if part else None
