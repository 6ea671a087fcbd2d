"""Reads a config's parsers and its `dataLayer` into settings for parsing, scraping and discovery."""

from dataclasses import replace
from typing import Any

from epp.config.dialects import PRECISE_TYPES
from epp.config.document import Document
from epp.config.plugins import Plugins
from epp.config.report import Location, Report
from epp.config.resolved import DcgmSettings, FileDiscovery, KvEventSettings, ScrapeSettings
from epp.config.settings_entries import (
    DcgmExtractor,
    DcgmSource,
    FileDiscoveryEntry,
    MetricsExtractor,
    MetricsSource,
    ModelsExtractor,
    ModelsSource,
    NotificationSource,
    Parser,
    PassthroughParser,
    PolledSource,
)

_MODEL_LIST_INTERVAL_S = 10.0


def parsed_apis(document: Document, plugins: Plugins, report: Report) -> frozenset[str] | None:
    """The APIs whose bodies are parsed. None, if the config lists no parser, means all."""
    listed: dict[Location, str] = {
        ("requestHandler", "parsers", i): ref.plugin_ref
        for i, ref in enumerate(document.request_handler.parsers)
    }
    if document.parser and listed:
        report.note(("parser",), "has no effect, because requestHandler.parsers is set")
    elif document.parser:
        listed["parser",] = document.parser.plugin_ref
    apis: set[str] = set()
    ended = False
    for location, name in listed.items():
        parser = plugins.find(name, location, Parser, "a parser")
        if ended:
            report.note(location, "has no effect, because it follows a passthrough-parser")
        elif parser is not None:
            apis.update(parser.apis)
            ended = isinstance(parser, PassthroughParser)
    return frozenset(apis) if listed else None


def scrape_settings(
    document: Document, plugins: Plugins, report: Report, scrape: ScrapeSettings
) -> ScrapeSettings:
    """How metrics are scraped: the flags' settings in `scrape`, overridden by the config."""
    scraper: list[MetricsSource | MetricsExtractor] = []
    for i, entry in enumerate(document.data_layer.sources):
        location = ("dataLayer", "sources", i)
        data_source = plugins.find(
            entry.plugin_ref, location, PolledSource | NotificationSource, "a data source"
        )
        if isinstance(data_source, ModelsSource | DcgmSource):
            continue
        scrapes = isinstance(data_source, MetricsSource)
        kind, what = (MetricsExtractor, "a core-metrics-extractor") if scrapes else (object, "")
        extractors = [
            plugins.find(ref.plugin_ref, (*location, "extractors", j), kind, what)
            for j, ref in enumerate(entry.extractors)
        ]
        if scrapes and scraper:
            report.problem(
                location, "a second metrics-data-source is not supported; nearest: one for all pods"
            )
        elif scrapes:
            scraper = [data_source, *filter(None, extractors)]
    if not document.data_layer.inject_defaults and not scraper:
        report.note(("dataLayer", "injectDefaults"), "has no effect: model servers are always scraped")
    if not scraper:
        for name in ("metrics-data-source", "core-metrics-extractor", "model-server-protocol-metrics"):
            if isinstance(given := plugins.get(name), MetricsSource | MetricsExtractor):
                plugins.referenced.add(name)
                scraper.append(given)
    for given in scraper:
        scrape = given.apply(scrape)
    return scrape


def model_list_settings(
    document: Document, plugins: Plugins, report: Report, scrape: ScrapeSettings
) -> ScrapeSettings:
    """How `/v1/models` is polled. The scraper's TLS settings carry over, unless it has a port of its own."""
    base = scrape if scrape.port is None else ScrapeSettings()
    settings = replace(base, path="/v1/models", interval=_MODEL_LIST_INTERVAL_S)
    found = False
    for i, entry in enumerate(document.data_layer.sources):
        location = ("dataLayer", "sources", i)
        if not isinstance(data_source := plugins.get(entry.plugin_ref), ModelsSource):
            continue
        for j, ref in enumerate(entry.extractors):
            plugins.find(
                ref.plugin_ref, (*location, "extractors", j), ModelsExtractor, "a models-data-extractor"
            )
        if found:
            report.problem(
                location, "a second models-data-source is not supported; nearest: one for all pods"
            )
        settings, found = data_source.apply(settings), True
    return settings


def dcgm_settings(document: Document, plugins: Plugins, report: Report) -> DcgmSettings | None:
    """How the DCGM exporter is polled, if the config asks for that."""
    settings = None
    for i, entry in enumerate(document.data_layer.sources):
        location = ("dataLayer", "sources", i)
        if not isinstance(data_source := plugins.get(entry.plugin_ref), DcgmSource):
            continue
        for j, ref in enumerate(entry.extractors):
            plugins.find(ref.plugin_ref, (*location, "extractors", j), DcgmExtractor, "a dcgm-extractor")
        if not entry.extractors:
            report.note(location, "has no effect; list a dcgm-extractor among its extractors")
        elif settings:
            report.problem(location, "a second dcgm-data-source is not supported; nearest: one for all pods")
        else:
            settings = data_source.settings
    return settings


def kv_event_settings(plugins: Plugins, report: Report) -> KvEventSettings:
    """Where KV events come from: as the first precise plugin says, or with none, as each engine does."""
    first = None
    for name, declaration in plugins.declared.items():
        if declaration.type not in PRECISE_TYPES or name not in plugins:
            continue
        plugin: Any = plugins[name]
        settings = KvEventSettings(False, *plugin.event_source)
        first = first or settings
        if settings != first:
            location = (*declaration.parameters_location, "kvEventsConfig")
            report.note(location, "has no effect: the first precise plugin says where events come from")
    return first or KvEventSettings()


def file_discovery(document: Document, plugins: Plugins, report: Report) -> FileDiscovery | None:
    """The file of endpoints, if the config names one."""
    section = document.data_layer.discovery
    name = section.endpoints.plugin_ref if section.endpoints else section.plugin_ref
    given = name and plugins.find(name, ("dataLayer", "discovery"), FileDiscoveryEntry, "a file-discovery")
    if section.endpoints and section.plugin_ref:
        report.note(("dataLayer", "discovery", "pluginRef"), "has no effect, because endpoints is set")
    return given.settings if given else None
