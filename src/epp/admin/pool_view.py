"""The picker's state as JSON."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Protocol

from epp import __version__
from epp.admin.activity import Counts
from epp.admin.decisions import Json, rounded
from epp.admin.gateway import GatewayWatch
from epp.admin.history import EndpointStats, History
from epp.admin.trouble import errors, trouble
from epp.config import WiredRouter
from epp.config.options import Settings
from epp.core.model_rules import Rule
from epp.core.types import Endpoint
from epp.plugin.roles import Predictor

_TRAFFIC_REQUESTS = 1000
_TRAFFIC_ROWS = 100
_ENDPOINTS_PER_TURN = 100
_MAX_MODELS_PER_ENDPOINT = 50
"""An endpoint may list thousands of adapters. `served_models` has them all, once."""
_COUNTS = (
    *("requests", "completed", "refused", "failed", "aborted", "rejected", "unseen"),
    *("met_targets", "missed_targets", "prompt_tokens", "output_tokens"),
)


class Watch(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def group(self) -> str: ...
    @property
    def state(self) -> str: ...
    @property
    def detail(self) -> str: ...
    @property
    def last_contact(self) -> float | None: ...


class Config(Protocol):
    source: str
    generation: int
    error: str | None


@dataclass(frozen=True, slots=True)
class PoolView:
    settings: Settings
    router: WiredRouter
    history: History
    gateway: GatewayWatch
    ready: Callable[[], bool]
    scrape_error: Callable[[Endpoint], str | None]
    watches: Callable[[], Sequence[Watch]]
    config: Config
    sharing: Callable[[], Json | None] = lambda: None
    """How bookings are being shared with other replicas, if they are."""
    kv_events: Callable[[Endpoint], Json | None] = lambda endpoint: None
    model_ready: Callable[[str | None], bool] | None = None
    trials: Callable[[], Json] | None = None
    discovery_error: Callable[[], str | None] = lambda: None
    """Why the endpoints may not be those that the operator means, if there is a reason."""

    def pool(self) -> Json:
        """The document at /api/pool. Its long lists are iterators, which must be read in order."""
        store, now, config = self.router.store, self.router.clock(), self.config
        served: Counter[str] = Counter()
        recent, seconds = self.history.activity.last_minute()
        return {
            "name": store.name,
            "namespace": store.namespace,
            "synced": store.synced,
            "ready": self.ready(),
            "picker": {
                "version": __version__,
                "pod": self.settings.environ.get("POD_NAME"),
                "started": round(self.history.started, 3),
                "uptime_seconds": round(time.time() - self.history.started, 3),
                "leader": self.gateway.leader(),
                "sharing": self.sharing(),
                "flags": _pool_flags(self.settings) if self.watches() else [],
                "requests": self.history.requests,
                "rejections": self.history.rejections,
            },
            "gateway": self.gateway.report(),
            "config": {"source": config.source, "generation": config.generation, "error": config.error},
            **(self.trials() if self.trials else {"shadow": None, "canary": None}),
            "discovery_error": self.discovery_error(),
            "last_minute": {"seconds": round(seconds, 3), **_counts(recent)},
            "queues": self._queues(now),
            "endpoints": self._endpoints(served),
            "draining": ({"name": name, "inflight": count} for name, count in store.draining().items()),
            "served_models": _served_models(served),
            "models": map(self._rule, store.models.inference_models.values()),
            "rewrites": map(self._rule, store.models.rewrites.values()),
            "objectives": dict(store.models.objectives),
            **self._traffic(),
            "watches": [_watch(watch, now) for watch in self.watches()],
        }

    def timeline(self) -> Iterator[Json]:
        """The last hour, oldest first."""
        epoch = time.time() - self.router.clock()
        for step in list(self.history.activity.steps):
            when = {"time": round(epoch + step.ended, 3), "seconds": round(step.ended - step.began, 3)}
            yield when | _counts(step.counts) | step.gauges

    def tenants(self, limit: int) -> Iterator[Json]:
        """Those with the most requests first."""
        ranked = sorted(self.history.activity.tenants.items(), key=lambda pair: -pair[1].requests)
        return ({"name": name} | _counts(counts) for name, counts in ranked[:limit])

    async def end_step(self) -> None:
        """Adds a point to the timeline."""
        endpoints, healthy, usages = self.router.store.endpoints, 0, []
        for count, endpoint in enumerate(endpoints, 1):
            if self._fresh(endpoint):
                healthy += self._trouble(endpoint) is None
                if endpoint.metrics.kv_usage is not None:
                    usages.append(endpoint.metrics.kv_usage)
            if count % _ENDPOINTS_PER_TURN == 0:
                await asyncio.sleep(0)
        gauges = {
            "endpoints": len(endpoints),
            "healthy": healthy,
            "inflight": sum(e.inflight for e in endpoints) + sum(self.router.store.draining().values()),
            "queued": len(self.router.flow.waiting),
            "kv_usage": rounded(sum(usages) / len(usages), 3) if usages else None,
        }
        self.history.activity.end_step(gauges)

    def _fresh(self, endpoint: Endpoint) -> bool:
        return endpoint.metrics.fresh(self.router.clock(), self.settings.metrics_staleness_threshold)

    def _trouble(self, endpoint: Endpoint) -> Json | None:
        # One scrape that fails is no news while the metrics are fresh.
        lost = endpoint.failed_scrapes > 1 or not self._fresh(endpoint)
        scrape_error = self.scrape_error(endpoint) if lost else None
        stats = self.history.endpoint_stats.get(endpoint) or EndpointStats()
        found = trouble(endpoint, stats, self.router.outliers, scrape_error, self.router.clock())
        return {"state": found[0], "cause": found[1]} if found else None

    def _endpoints(self, served: Counter[str]) -> Iterator[Json]:
        predictor = next(iter(self.router.policy.with_role(Predictor)), None)
        for endpoint in self.router.store.endpoints:
            speed = None
            # Before any request has ended, the speeds are only the predictor's first guess.
            if predictor and self.history.completions:
                speed = self.router.guard.call(
                    "Predictor", predictor, _speed, (predictor.plugin, endpoint), None
                )
            stats = self.history.endpoint_stats.get(endpoint) or EndpointStats()
            served.update(iter(endpoint.models or ()))
            rate, cause = errors(endpoint, stats, self.router.outliers, self.router.clock())
            yield {
                **self._endpoint(endpoint),
                **_stats(stats),
                "speed": speed,
                "health": self._health(endpoint),
                "errors": {"rate": round(rate, 3), "cause": cause or None},
                "trouble": self._trouble(endpoint),
            }

    def _endpoint(self, endpoint: Endpoint) -> Json:
        metrics, now = endpoint.metrics, self.router.clock()
        return {
            "name": endpoint.name,
            "pod": endpoint.pod,
            "address": endpoint.address,
            "port": endpoint.port,
            "rank": endpoint.rank,
            "labels": dict(endpoint.labels),
            "inflight": endpoint.inflight,
            "engine": metrics.engine or None,
            "waiting": metrics.waiting,
            "running": metrics.running,
            "kv_usage": metrics.kv_usage,
            "block_size": metrics.block_size,
            "num_blocks": metrics.num_blocks,
            "max_lora": metrics.max_lora,
            "running_lora": sorted(metrics.running_lora),
            "waiting_lora": sorted(metrics.waiting_lora),
            "fresh": self._fresh(endpoint),
            "scrape_age_seconds": round(now - metrics.at, 3) if metrics.engine else None,
            "scrape_error": self.scrape_error(endpoint),
            "kv_events": self.kv_events(endpoint),
            "models": None
            if endpoint.models is None
            else list(islice(endpoint.models, _MAX_MODELS_PER_ENDPOINT)),
        }

    def _health(self, endpoint: Endpoint) -> Json | None:
        outliers = self.router.outliers
        if (record := outliers.records.get(endpoint)) is None:
            return None
        return {
            "state": outliers.state(endpoint).value,
            "cause": record.cause or None,
            "error_rate": rounded(record.error_rate, 3),
            "avoided": endpoint in outliers.avoided,
            "ejections": record.ejections,
            "seconds_left": rounded(max(0.0, record.rests_until - self.router.clock()), 1)
            if endpoint in outliers.avoided
            else 0,
        }

    def _queues(self, now: float) -> Json | None:
        flow = self.router.flow
        if flow.spec is None:
            return None
        oldest = next(iter(flow.waiting), None)
        return {
            "saturation": rounded(flow.saturation()["effective"], 3),
            "oldest_seconds": oldest and rounded(now - oldest.enqueued, 3),
            "empty_pool_wait_seconds": rounded(flow.spec.no_endpoint_ttl),
            "bands": [
                {
                    "priority": priority,
                    "requests": band.requests,
                    "max_requests": band.spec.limits.requests or None,
                    "bytes": band.bytes,
                    "flows": len(band.flows),
                }
                for priority, band in flow.bands.items()
            ],
        }

    def _rule(self, rule: Rule) -> Json:
        return {
            "name": rule.model,
            "source": rule.source,
            "priority": rule.priority,
            "targets": [{"name": name, "weight": weight} for name, weight in rule.targets],
            "ready": self.model_ready(rule.model) if self.model_ready else bool(self.router.store.endpoints),
        }

    def _traffic(self) -> Json:
        latest = islice(reversed(self.history.recent), _TRAFFIC_REQUESTS)
        counts = Counter(map(attrgetter("model", "target_model", "rule"), latest))
        del counts["", "", ""]
        rows = [
            {"model": model, "target_model": target, "rule": rule or None, "requests": requests}
            for (model, target, rule), requests in counts.most_common(_TRAFFIC_ROWS)
        ]
        return {"traffic": rows, "traffic_requests": counts.total()}


def _pool_flags(settings: Settings) -> list[str]:
    """The flags that `epp doctor` needs in order to check this picker's Kubernetes objects."""
    values = {
        "pool-name": "" if settings.endpoint_selector else settings.pool_name,
        "pool-namespace": settings.pool_namespace,
        "pool-group": settings.pool_group,
        "endpoint-selector": settings.endpoint_selector,
        "endpoint-target-ports": ",".join(map(str, settings.endpoint_target_ports)),
        "ha-enable-leader-election": settings.ha_enable_leader_election and "true",
        "ha-leader-label": settings.ha_leader_label,
        "metrics-endpoint-auth": settings.metrics_endpoint_auth is False and "false",
    }
    return [f"--{name}={value}" for name, value in values.items() if value]


def _speed(predictor: Predictor, endpoint: Endpoint) -> Json | None:
    if (speed := predictor.speed(endpoint)) is None:
        return None
    return {
        "prefill_tokens_per_second": round(speed.prefill_tokens_per_s),
        "seconds_per_output_token": rounded(speed.time_per_token_s),
        "prefill_vs_pool": rounded(speed.prefill_vs_pool, 2),
        "decode_vs_pool": rounded(speed.decode_vs_pool, 2),
    }


def _counts(counts: Counts) -> Json:
    return {name: getattr(counts, name) for name in _COUNTS} | {
        "cache_hit_ratio": rounded(counts.cached_tokens / counts.checked_tokens, 3)
        if counts.checked_tokens
        else None,
        "ttft_seconds": rounded(counts.ttft_sum_s / counts.first_tokens) if counts.first_tokens else None,
    }


def _served_models(served: Counter[str]) -> Iterator[Json]:
    for name, endpoints in served.items():
        yield {"name": name, "endpoints": endpoints}


def _stats(stats: EndpointStats) -> Json:
    return {
        "requests": stats.requests,
        "failures": stats.failures,
        "ttft_seconds": rounded(stats.ttft),
        "cache_hit_ratio": rounded(stats.cached_tokens / stats.prompt_tokens, 3)
        if stats.prompt_tokens
        else None,
        "cache_hit_estimated": stats.estimated,
    }


def _watch(watch: Watch, now: float) -> Json:
    return {
        "kind": watch.kind,
        "group": watch.group,
        "state": watch.state,
        "detail": watch.detail,
        "age_seconds": None if watch.last_contact is None else round(now - watch.last_contact, 3),
    }
