"""Records the metrics of each request, and renders the /metrics page. `series` has their names."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, PlatformCollector, ProcessCollector, generate_latest

from epp import __version__
from epp.config import WiredRouter
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.decision import Decision, Scores
from epp.core.errors import Code, Rejected
from epp.core.events import RouterObserver
from epp.core.guard import Named
from epp.core.roles import CacheIndex
from epp.core.types import BYTES_PER_TOKEN, Clock, Endpoint, Outcome, Request
from epp.plugin.metrics import PREFIX, PluginMetric
from epp.telemetry import series
from epp.telemetry.demand import Demand
from epp.telemetry.endpoints import EndpointMetrics
from epp.telemetry.exposition import Family, Histogram, Sample, Supplier, labelled
from epp.telemetry.flow import FlowMetrics
from epp.telemetry.inflight import InFlightMetrics
from epp.telemetry.model_targets import ModelTargets
from epp.telemetry.pool import outlier_suppliers, pool_suppliers
from epp.telemetry.rows import OTHER, Row, Rows
from epp.telemetry.series import new_histogram
from epp.telemetry.streams import StreamMetrics

log = logging.getLogger(__name__)

_MAX_TARGETS = 100
"""Model names in one endpoint's count of attempts, besides configured ones."""
_PLUGIN_LABELS = ("extension_point", "plugin_name", "plugin_type")
_NO_ENDPOINT = {"status": "failure", "pod_name": "", "endpoint_name": "", "namespace": "", "port": ""}
_UNREAD = Request()

_CacheHit = tuple[float, float]
"""The share of the prompt that is predicted to be cached, and its size in bytes."""


class Telemetry(RouterObserver):
    def __init__(
        self,
        store: Datastore,
        clock: Clock,
        *,
        schemes: Sequence[str],
        staleness: float,
        implied: bool = False,
    ) -> None:
        """`implied` says that no flag chose the schemes, so they only add names and change no label."""
        self._store = store
        self._clock = clock
        self._families = series.families(schemes, staged=not implied)
        self._staged = "llm-d" in schemes and not implied
        self._rows = Rows(store, by_flow="llm-d" in schemes)
        self._scheduling = new_histogram("scheduling")
        self._plugin_calls: dict[tuple[str, str, str], Histogram] = defaultdict(
            partial(new_histogram, "plugin_duration")
        )
        self._picks: dict[Endpoint, Counter[str]] = defaultdict(Counter)
        self._failed_picks: Counter[str] = Counter()
        self._outcomes = Counter({o.value: 0 for o in Outcome if o not in (Outcome.MOVED, Outcome.UNSEEN)})
        self._mismatches = self._invalid_targets = 0
        self._hits: dict[str, tuple[dict[str, str], Histogram, Histogram]] = {}
        self._process = CollectorRegistry()
        ProcessCollector(registry=self._process)
        PlatformCollector(registry=self._process)
        self._suppliers: dict[str, Supplier] = {}
        self.supply(self._own_suppliers() | pool_suppliers(store, clock, staleness))
        self.model_targets = ModelTargets(store)
        store.subscribe(self.model_targets)
        self.supply(self.model_targets.suppliers())

    def supply(self, suppliers: Mapping[str, Supplier]) -> None:
        """Says where metrics get their values at each scrape. The keys are those of `series.METRICS`."""
        if unknown := suppliers.keys() - series.METRICS.keys():
            raise KeyError(f"{sorted(unknown)} need a row in telemetry/series.py")
        self._suppliers |= suppliers

    def watch(self, router: WiredRouter) -> None:
        """Adds the metrics of the router's flow control, its outlier detector, each endpoint and the demand."""
        store = self._store
        flow = FlowMetrics(router.flow, Rows(store, by_flow=True), store.name, by_stage=self._staged)
        store.subscribe(flow)
        store.subscribe(endpoints := EndpointMetrics(router))
        self.supply(flow.suppliers() | outlier_suppliers(router) | endpoints.suppliers())
        store.subscribe(demand := Demand(router))
        self.supply({"needed_replicas": lambda: {store.name: demand.needed_replicas()}})

    def watch_streams(self) -> StreamMetrics:
        """Adds the metrics of ext_proc streams. The caller must feed what this returns."""
        streams = StreamMetrics(self._rows, self.stopwatch)
        self.supply(streams.suppliers())
        return streams

    def watch_leases(self) -> None:
        """Adds llm-d's gauges of the requests and tokens in flight."""
        self._store.subscribe(inflight := InFlightMetrics(self._store, self._rows))
        self.supply(inflight.suppliers())

    def stopwatch(self, point: str, name: str, kind: str) -> Callable[[float], None]:
        """What records the seconds of a plugin's calls, for those that no `Decision` lists."""
        return self._plugin_calls[point, name, kind].observe

    def render(self) -> bytes:
        return b"".join(self.pieces())

    def pieces(self) -> Iterator[bytes]:
        """The page in small pieces. Requests may be recorded between any two."""
        for family, supplier in self._exported():
            try:
                for text in family.lines(supplier):
                    yield text.encode(errors="backslashreplace")
            except Exception:
                log.exception("cannot read %s", family.name)
        yield generate_latest(self._process)

    def _exported(self) -> list[tuple[Family, Supplier]]:
        """The table's metrics that have a supplier, then those that the config's plugins declared."""
        policy, suppliers, declared = self._store.events.policy, dict(self._suppliers), []
        for named in policy.with_role(PluginMetric) if policy else ():
            metric, labels = named.plugin, ("plugin_name", *named.plugin.labels)
            supplier = partial(labelled, labels, metric.values)
            if metric.name in series.FROM_PLUGINS and all(
                set(family.labels) <= set(labels) for key, family in self._families if key == metric.name
            ):
                suppliers[metric.name] = supplier
            else:
                family = Family(PREFIX + metric.name, metric.kind, metric.help, labels)
                declared.append((family, supplier))
        return [*((family, suppliers[key]) for key, family in self._families if key in suppliers), *declared]

    def routed(self, booking: Booking) -> None:
        request = booking.request
        if not request.is_inference:
            return
        row = request.state[self] = self._rows.of(request)
        row.requests += 1
        row.running += 1
        self._invalid_targets += request._invalid_targets
        row.histograms["request_bytes"].observe(request.body_bytes)
        endpoint = booking.route.targets[0]
        picks = self._picks[endpoint]
        if request.rewrite_rule:
            row.rewrites[request.rewrite_rule] += 1
        fits = row.target in picks or len(picks) < _MAX_TARGETS or self._rows.configured(row.target)
        picks[row.target if fits else OTHER] += 1
        self._record_decision(booking.decision)
        self._record_cache_hits(request, endpoint, booking.decision)

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        # These errors can come before the body is parsed, when it is not yet known to be inference.
        early = error.code in (Code.BAD_REQUEST, Code.TOO_LARGE, Code.UPLOAD_TIMEOUT)
        saturated = error.headers.get("x-llm-d-request-dropped-reason") == "rejected-saturated"
        if not (request.is_inference or early or saturated):
            return
        row = self._rows.of(request)
        row.errors[error.code.label] += 1
        self._invalid_targets += request._invalid_targets
        if request.has_targets:
            row.slo["refused"] += 1
        if decision.calls:
            self._failed_picks[row.target] += 1
            self._record_decision(decision)

    def count_unread(self, error: Rejected) -> None:
        """Counts the refusal of a request that was not read, and so has no model."""
        self._rows.of(_UNREAD).errors[error.code.label] += 1

    def abandoned(self, request: Request) -> None:
        if (target_s := request.ttft_target_s) and self._clock() - request.arrived > target_s:
            self._rows.of(request).slo["missed"] += 1

    def finished(self, booking: Booking) -> None:
        request, lease = booking.request, booking.lease
        if booking.served and booking.served != booking.route.addresses()[0]:
            self._mismatches += 1
        row: Row | None = request.state.pop(self, None)
        if row is None or lease.outcome is None or lease.ended_at is None:
            return
        row.running -= 1
        self._outcomes[lease.outcome.value] += 1
        if request.has_targets:
            if lease.outcome is Outcome.REFUSED:
                row.slo["refused"] += 1
            elif (met := lease.met_targets) is not None:
                row.slo["met" if met else "missed"] += 1
        histograms, usage = row.histograms, lease.usage
        first_token_at = lease.first_token_at if lease.status < 400 else None
        if first_token_at is not None:
            row.ttft["true"].observe(first_token_at - request.arrived)
        if request.unseen or lease.outcome is Outcome.ABORTED:
            return
        if lease.outcome is Outcome.FAILED:
            row.errors["ModelServerError"] += 1
        seconds = lease.ended_at - request.arrived
        histograms["duration"].observe(seconds)
        if lease.outcome is Outcome.COMPLETED and first_token_at is None and not request.stream:
            row.ttft["false"].observe(seconds)
        if booking.response_bytes:
            histograms["response_bytes"].observe(booking.response_bytes)
        if usage.prompt_tokens:
            histograms["input_tokens"].observe(usage.prompt_tokens)
        if usage.cached_tokens is not None:
            histograms["cached_tokens"].observe(usage.cached_tokens)
        if tokens := usage.output_tokens:
            histograms["output_tokens"].observe(tokens)
            histograms["ntpot"].observe(seconds / tokens)
            if first_token_at is not None and tokens > 1:
                histograms["tpot"].observe((lease.ended_at - first_token_at) / (tokens - 1))

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._picks.pop(endpoint, None)

    def _record_decision(self, decision: Decision) -> None:
        self._scheduling.observe(decision.seconds)
        for call in decision.calls:
            self._plugin_calls[call.point, call.name, call.type].observe(call.seconds)

    def _cache_indexes(self) -> Sequence[Named[CacheIndex]]:
        policy = self._store.events.policy
        return policy.with_role(CacheIndex) if policy else ()

    def _record_cache_hits(self, request: Request, endpoint: Endpoint, decision: Decision) -> None:
        """Records what each cache index predicted, or failing those a scorer's `cached_tokens`."""
        call, recorded = self._store.events.guard.call, False
        for index in self._cache_indexes():
            if hit := call("CacheIndex", index, _hit_in_index, (index.plugin, request, endpoint), None):
                self._record_hit(index, hit)
                recorded = True
        for run in () if recorded else decision.runs:
            for column in run.columns if run.picked and run.picked[0] is endpoint else ():
                if isinstance(column.scores, Scores):
                    kind = next(each.type for each in decision.calls if each.name == column.scorer)
                    scorer = Named(column.scorer, kind, None)
                    args = column.scores, run.scored.index(endpoint), request.prompt_bytes
                    if hit := call("Scorer", scorer, _hit_in_scores, args, None):
                        self._record_hit(scorer, hit)
                        return

    def _record_hit(self, plugin: Named[object], hit: _CacheHit) -> None:
        if plugin.name not in self._hits:
            histograms = new_histogram("hit_ratio"), new_histogram("hit_bytes")
            self._hits[plugin.name] = _index_labels(plugin), *histograms
        _, ratios, sizes = self._hits[plugin.name]
        ratios.observe(hit[0])
        sizes.observe(hit[1])

    def _own_suppliers(self) -> dict[str, Supplier]:
        return {
            **{key: partial(self._rows.samples, key) for key in series.PER_REQUEST},
            "info": lambda: [({"commit": "", "build_ref": __version__}, 1)],
            "scheduling": lambda: [({}, self._scheduling)] if self._scheduling.count else None,
            "attempts": self._attempts,
            "plugin_duration": lambda: labelled(_PLUGIN_LABELS, self._plugin_calls),
            # Zeros are exported too: PromQL's `increase` misses the first count of a series that begins at 1.
            "plugin_faults": lambda: labelled(
                _PLUGIN_LABELS, dict.fromkeys(self._plugin_calls, 0) | self._store.events.guard.faults
            ),
            "index_size": self._index_sizes,
            "hit_ratio": lambda: [(labels, ratios) for labels, ratios, _ in self._hits.values()],
            "hit_bytes": lambda: [(labels, sizes) for labels, _, sizes in self._hits.values()],
            "outcomes": lambda: self._outcomes,
            "invalid_targets": lambda: self._invalid_targets,
            "mismatches": lambda: self._mismatches,
        }

    def _index_sizes(self) -> Iterator[Sample]:
        call = self._store.events.guard.call
        for index in self._cache_indexes():
            yield _index_labels(index), call("CacheIndex", index, _blocks_in_index, (index.plugin,), 0.0)

    def _attempts(self) -> Iterator[Sample]:
        for target, count in self._failed_picks.items():
            yield _NO_ENDPOINT | {"target_model_name": target}, count
        for endpoint, picks in self._picks.items():
            labels = {
                "status": "success",
                "pod_name": endpoint.pod or endpoint.name,
                "endpoint_name": endpoint.name,
                "namespace": endpoint.namespace,
                "port": str(endpoint.port),
            }
            yield from ((labels | {"target_model_name": target}, count) for target, count in picks.items())


# The next three read what a plugin returned, so they run inside the guard and raise if it is invalid.


def _hit_in_index(index: CacheIndex, request: Request, endpoint: Endpoint) -> _CacheHit | None:
    match = index.cache_match(request, endpoint)
    return None if match is None else (min(1.0, _amount(match.share)), _amount(match.bytes))


def _hit_in_scores(scores: Scores, position: int, prompt_bytes: int) -> _CacheHit | None:
    if not prompt_bytes or (cached_tokens := scores.facts.get("cached_tokens")) is None:
        return None
    cached_bytes = min(prompt_bytes, int(_amount(cached_tokens[position]) * BYTES_PER_TOKEN))
    return cached_bytes / prompt_bytes, cached_bytes


def _blocks_in_index(index: CacheIndex) -> float:
    return _amount(index.cache_blocks())


def _amount(value: float) -> float:
    # One NaN would spoil a histogram's sum until the process restarts.
    if not 0 <= value < math.inf:
        raise ValueError(f"returned {value}, where a finite amount of zero or more was expected")
    return float(value)


def _index_labels(index: Named[object]) -> dict[str, str]:
    # The default policy's series were released under its type, whatever a config names it.
    name = index.type if index.type == "cost-scorer" else index.name
    return {"plugin_name": name, "plugin_type": index.type}
