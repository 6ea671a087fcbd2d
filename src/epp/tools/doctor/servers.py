"""Checks the model servers: that they answer, give metrics, and serve the models that rules send them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from random import Random

from epp.config.resolved import Resolved
from epp.core.datastore import Datastore
from epp.core.model_rules import Rule
from epp.core.types import Endpoint
from epp.discovery.kube import Json
from epp.scrape import Scraper
from epp.scrape.client import ScrapeError
from epp.scrape.models import API_KEY_VARIABLE, ModelLister
from epp.tools.doctor.findings import Finding, counted, some

_AT_ONCE = 200
_NO_ANSWER = ("cannot connect", "no connection", "no answer")
"""How the scraper's errors begin when nothing answered."""
_TRTLLM_OPTIONS = "return_perf_metrics: true and enable_iter_perf_stats: true"
_GAUGES = {"waiting": "waiting requests", "running": "running requests", "kv_usage": "KV cache use"}


@dataclass(frozen=True, slots=True)
class EndpointStatus:
    """One endpoint, as we or a running picker found it."""

    title: str
    error: str | None
    engine: str | None
    lacks: tuple[str, ...]
    lists_models: bool

    @classmethod
    def of(cls, found: Json) -> "EndpointStatus":
        """Takes the fields of an endpoint in /api/pool."""
        name, address = found["name"], found["address"]
        return cls(
            name if name == address else f"{name} ({address})",
            None if found["fresh"] else found["scrape_error"] or "no answer yet",
            found["engine"],
            tuple(words for key, words in _GAUGES.items() if found[key] is None),
            bool(found["models"]),
        )


async def probe(endpoints: Sequence[Endpoint], config: Resolved, api_key: str) -> list[EndpointStatus]:
    """Reads each endpoint once, with the picker's own pollers, which also fill in its `models`."""
    store = Datastore()
    scraper = Scraper(store, config.scrape, time.monotonic, Random(), api_key)
    lister = ModelLister(store, config.models, Random(), api_key)

    async def visit(endpoint: Endpoint) -> EndpointStatus:
        error = None
        try:
            await lister.poll(endpoint)
        except ScrapeError as failure:
            # This is the serving port, and the metrics may be on another.
            error = str(failure) if _unanswered(str(failure)) else None
        while not (endpoint.metrics.engine or scraper.last_error(endpoint)):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        error = error or scraper.last_error(endpoint)
        found = asdict(endpoint.metrics) | {"fresh": not error, "scrape_error": error}
        return EndpointStatus.of(
            found | {"name": endpoint.name, "address": endpoint.address, "models": endpoint.models}
        )

    statuses: list[EndpointStatus] = []
    scraping = asyncio.create_task(scraper.run())
    try:
        for start in range(0, len(endpoints), _AT_ONCE):
            store.set_endpoints(endpoints[start : start + _AT_ONCE])
            statuses += await asyncio.gather(*map(visit, store.endpoints))
    finally:
        scraping.cancel()
        await asyncio.wait([scraping])
    return statuses


def _unanswered(error: str | None) -> bool:
    """Whether nothing answered. A failed TLS handshake is an answer, from a server with the other scheme."""
    return error is not None and error.startswith(_NO_ANSWER) and "SSL" not in error


def check_servers(statuses: Sequence[EndpointStatus], *, outside_cluster: bool) -> Iterator[Finding]:
    """`outside_cluster` says that we tried pods' addresses from what may be outside their network."""
    silent = [s for s in statuses if _unanswered(s.error)]
    if silent:
        fix = (
            "Check that the pool's ports are those that the server listens on, that it binds every "
            "interface, and that no NetworkPolicy shuts the picker out."
        )
        if outside_cluster and len(silent) == len(statuses):
            fix += " If this machine cannot reach pods at all, run this in the picker's pod or port-forward its --admin-port."
        yield Finding(
            "fault", "ports", f"No answer from {some(s.title for s in silent)}: {silent[0].error}.", fix
        )
    elif statuses:
        yield Finding("ok", "ports", f"{counted(len(statuses), 'endpoint')} answered.")

    troubles: dict[tuple[str | None, tuple[str, ...]], list[str]] = defaultdict(list)
    answering = [s for s in statuses if not _unanswered(s.error)]
    for s in answering:
        if s.error or s.lacks:
            troubles[s.error, () if s.error else s.lacks].append(s.title)
    for (error, lacks), titles in troubles.items():
        yield _metrics_finding(some(titles), error, lacks)
    if answering and not troubles:
        yield Finding("ok", "metrics", f"Each gives the metrics of {some(str(s.engine) for s in answering)}.")


def _metrics_finding(who: str, error: str | None, lacks: Sequence[str]) -> Finding:
    name_them = "name its series in the config's engineConfigs (see docs/engines.md)"
    if error is None:
        message = f"The metrics of {who} lack {some(lacks)}, so routing does without."
        return Finding(
            "warning", "metrics-missing", message, f"If the engine has them under other names, {name_them}."
        )
    if "known engine" in error:
        fix = (
            f"Check that this is the model server's port. trtllm-serve needs {_TRTLLM_OPTIONS}. "
            f"For an engine that epp does not know, {name_them}."
        )
        return Finding(
            "fault", "metrics-unrecognised", f"The metrics of {who} are not recognised: {error}.", fix
        )
    fix = (
        "Turn the engine's metrics on (SGLang: --enable-metrics; llama.cpp: --metrics; trtllm-serve: "
        f"{_TRTLLM_OPTIONS}), or say where they are with --model-server-metrics-port, -path and -scheme."
    )
    return Finding("fault", "metrics-missing", f"No metrics from {who}: {error}.", fix)


def check_targets(
    rules: Sequence[Rule], statuses: Sequence[EndpointStatus], served: set[str]
) -> Iterator[Finding]:
    sources: dict[str, str] = {}
    for rule in rules:
        # A target of weight 0 gets nothing, unless all are.
        drawn = [name for name, weight in rule.targets if weight] or [name for name, _ in rule.targets]
        sources |= dict.fromkeys(drawn or filter(None, [rule.model]), rule.source)
    listing = sum(s.lists_models for s in statuses)
    if not sources or not statuses:
        return
    if not listing:
        yield Finding(
            "skipped",
            "targets",
            "No endpoint lists its models.",
            f"If /v1/models needs a key, set ${API_KEY_VARIABLE}.",
        )
        return
    for name in (unserved := [name for name in sources if name not in served]):
        message = f"{sources[name]} sends requests to {name}, which no pod serves."
        if unsure := len(statuses) - listing:
            message += f" {counted(unsure, 'endpoint')} did not say."
        fix = f"Load that model or adapter, or correct the name. The pods serve {some(sorted(served))}."
        yield Finding("warning" if unsure else "fault", "targets", message, fix)
    if not unserved:
        yield Finding("ok", "targets", f"Some pod serves each of {some(sources)}.")
