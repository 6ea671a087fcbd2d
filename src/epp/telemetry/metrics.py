"""Records each request once, and reads the pool when Prometheus asks. `series` gives the names."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, PlatformCollector, ProcessCollector, generate_latest

from epp import __version__
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.errors import Code, Rejected
from epp.core.events import RouterObserver
from epp.core.guard import Named
from epp.core.roles import CacheIndex, CacheMatch
from epp.core.types import BYTES_PER_TOKEN, Clock, Decision, Endpoint, Outcome, Request, Scores
from epp.telemetry import rows, series
from epp.telemetry.exposition import Family, Histogram, Reading

log = logging.getLogger(__name__)

_MAX_TARGETS = 100
"""Model names on one endpoint's count of attempts, beyond configured ones."""
_PLUGIN_LABELS = ("extension_point", "plugin_name", "plugin_type")
_NO_ENDPOINT = {"status": "failure", "pod_name": "", "endpoint": "", "namespace": "", "port": ""}


class Telemetry(RouterObserver):
    def __init__(self, store: Datastore, clock: Clock, *, schemes: Sequence[str], staleness: float) -> None:
        self._store = store
        self._clock = clock
        self._staleness = staleness
        self._families = series.families(schemes)
        self._rows = rows.Rows(store, by_flow="llm-d" in schemes)
        self._scheduling = Histogram(series.FAST)
        self._plugins: dict[tuple[str, str, str], Histogram] = defaultdict(partial(Histogram, series.FAST))
        self._picks: dict[Endpoint, Counter[str]] = defaultdict(Counter)
        self._failures: Counter[str] = Counter()
        self._outcomes = {outcome.value: 0 for outcome in Outcome if outcome is not Outcome.MOVED}
        self._mismatches = 0
        self._hits: dict[str, tuple[dict[str, str], Histogram, Histogram]] = {}
        self._process = CollectorRegistry()
        ProcessCollector(registry=self._process)
        PlatformCollector(registry=self._process)
        self._sources = self._built_in_sources()

    def add(
        self,
        name: str,
        help: str,
        read: Callable[[], float | Mapping[str, float] | None],
        *,
        label: str = "",
    ) -> None:
        """Exports what `read` gives at each scrape: a counter if `name` ends in `_total`, else a gauge.

        With `label`, `read` gives a value for each value of that label. None leaves the series out.
        """

        def readings() -> list[Reading]:
            value = read()
            if isinstance(value, Mapping):
                return [({label: key}, item) for key, item in value.items()]
            return [] if value is None else [({}, value)]

        kind = "counter" if name.endswith("_total") else "gauge"
        self.include(Family(name, kind, help, name, [label] if label else []), readings)

    def include(self, family: Family, read: Callable[[], Iterable[Reading]]) -> None:
        self._families.append(family)
        self._sources[family.source] = read

    def render(self) -> bytes:
        return b"".join(self.pieces())

    def pieces(self) -> Iterator[bytes]:
        """The page in small pieces. Requests may be recorded between any two."""
        for family in self._families:
            try:
                for text in family.lines(self._sources[family.source]()):
                    yield text.encode(errors="backslashreplace")
            except Exception:
                log.exception("cannot read %s", family.name)
        yield generate_latest(self._process)

    def routed(self, booking: Booking) -> None:
        request = booking.request
        if not request.is_inference:
            return
        row = request.state[self] = self._rows.of(request)
        row.requests += 1
        row.running += 1
        row.histograms["request_bytes"].observe(request.body_bytes)
        endpoint = booking.route.targets[0]
        picks = self._picks[endpoint]
        if request.rewrite_rule:
            row.rewrites[request.rewrite_rule] += 1
        fits = row.target in picks or len(picks) < _MAX_TARGETS or self._rows.configured(row.target)
        picks[row.target if fits else rows.OTHER] += 1
        self._record_decision(booking.decision)
        for owner, match in list(self._hits_in_indexes(request, endpoint)) or _hits_in_scores(
            request, endpoint, booking.decision
        ):
            self._record_hit(owner, match)

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        # A request can be refused for its body before any of it is read.
        if not (
            request.is_inference or error.code in (Code.BAD_REQUEST, Code.TOO_LARGE, Code.UPLOAD_TIMEOUT)
        ):
            return
        row = self._rows.of(request)
        row.errors[error.code.label] += 1
        if decision.calls:
            self._failures[row.target] += 1
            self._record_decision(decision)

    def finished(self, booking: Booking) -> None:
        request, lease = booking.request, booking.lease
        if booking.served and booking.served != booking.route.addresses()[0]:
            self._mismatches += 1
        row: rows.Row | None = request.state.pop(self, None)
        if row is None or lease.outcome is None or lease.ended_at is None:
            return
        row.running -= 1
        self._outcomes[lease.outcome.value] += 1
        histograms, usage = row.histograms, lease.usage
        first = lease.first_token_at if lease.status < 400 else None
        if first is not None:
            histograms["first_token_streamed"].observe(first - request.arrived)
        if lease.outcome is Outcome.ABORTED:
            return
        if lease.outcome is Outcome.FAILED:
            row.errors["ModelServerError"] += 1
        seconds = lease.ended_at - request.arrived
        histograms["duration"].observe(seconds)
        if lease.outcome is Outcome.COMPLETED and first is None and not request.stream:
            histograms["first_token_whole"].observe(seconds)
        if booking.response_bytes:
            histograms["response_bytes"].observe(booking.response_bytes)
        if usage.prompt_tokens:
            histograms["input_tokens"].observe(usage.prompt_tokens)
        if usage.cached_tokens is not None:
            histograms["cached_tokens"].observe(usage.cached_tokens)
        if tokens := usage.output_tokens:
            histograms["output_tokens"].observe(tokens)
            histograms["normalized_per_token"].observe(seconds / tokens)
            if first is not None and tokens > 1:
                histograms["per_token"].observe((lease.ended_at - first) / (tokens - 1))

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._picks.pop(endpoint, None)

    def _record_decision(self, decision: Decision) -> None:
        self._scheduling.observe(decision.seconds)
        for call in decision.calls:
            self._plugins[call.point, call.name, call.type].observe(call.seconds)

    def _cache_indexes(self) -> Sequence[Named[CacheIndex]]:
        policy = self._store.events.policy
        return policy.with_role(CacheIndex) if policy else ()

    def _hits_in_indexes(
        self, request: Request, endpoint: Endpoint
    ) -> Iterator[tuple[Named[object], CacheMatch]]:
        call = self._store.events.guard.call
        for index in self._cache_indexes():
            if match := call("CacheIndex", index, index.plugin.cache_match, (request, endpoint), None):
                yield index, match

    def _index_sizes(self) -> Iterator[Reading]:
        for index in self._cache_indexes():
            yield (
                _owner(index),
                self._store.events.guard.call("CacheIndex", index, index.plugin.cache_blocks, (), 0),
            )

    def _record_hit(self, owner: Named[object], match: CacheMatch) -> None:
        if owner.name not in self._hits:
            self._hits[owner.name] = _owner(owner), Histogram(series.RATIO), Histogram(series.HIT_BYTES)
        _, ratios, sizes = self._hits[owner.name]
        ratios.observe(match.share)
        sizes.observe(match.bytes)

    def _built_in_sources(self) -> dict[str, Callable[[], Iterable[Reading]]]:
        store = self._store
        sources: dict[str, Callable[[], Iterable[Reading]]] = {
            "info": lambda: [({"commit": "", "build_ref": __version__}, 1)],
            "scheduling": lambda: [({}, self._scheduling)] if any(self._scheduling.counts) else [],
            "plugin_duration": lambda: _by_plugin(self._plugins),
            # Zeros too: `increase` misses the first count of a series that begins at 1.
            "plugin_faults": lambda: _by_plugin(dict.fromkeys(self._plugins, 0) | store.events.guard.faults),
            "attempts": self._attempts,
            "outcomes": lambda: [({"outcome": outcome}, n) for outcome, n in self._outcomes.items()],
            "mismatches": lambda: [({}, self._mismatches)],
            "index_size": self._index_sizes,
            "hit_ratio": lambda: [(labels, ratios) for labels, ratios, _ in self._hits.values()],
            "hit_bytes": lambda: [(labels, sizes) for labels, _, sizes in self._hits.values()],
            "fresh": lambda: [({"name": store.name}, len(self._fresh()))],
            "stale": lambda: [({"name": store.name}, len(store.endpoints) - len(self._fresh()))],
            "endpoint_waiting": lambda: self._by_endpoint(store.endpoints, lambda e: e.metrics.waiting),
            "endpoint_inflight": lambda: self._by_endpoint(store.endpoints, lambda e: e.inflight),
            "endpoint_kv_usage": lambda: self._by_endpoint(self._fresh(), lambda e: e.metrics.kv_usage),
            "model_ready": lambda: [
                ({"name": store.name, "model_name": model}, bool(store.endpoints))
                for model in store.models.names()
            ],
        }
        for figure in ("waiting", "running", "kv_usage"):
            sources[f"mean_{figure}"] = partial(self._over_pool, figure, _mean)
            sources[f"spread_{figure}"] = partial(self._over_pool, figure, _spread)
        return sources | {source: partial(self._rows.readings, source) for source in rows.SOURCES}

    def _fresh(self) -> list[Endpoint]:
        now = self._clock()
        return [e for e in self._store.endpoints if e.metrics.fresh(now, self._staleness)]

    def _over_pool(self, figure: str, summary: Callable[[Sequence[float]], float]) -> Iterator[Reading]:
        if known := [value for e in self._fresh() if (value := getattr(e.metrics, figure)) is not None]:
            yield {"name": self._store.name}, summary(known)

    def _by_endpoint(
        self, endpoints: Iterable[Endpoint], read: Callable[[Endpoint], float | None]
    ) -> Iterator[Reading]:
        for endpoint in endpoints:
            if (value := read(endpoint)) is not None:
                yield {"name": self._store.name, "endpoint": endpoint.name}, value

    def _attempts(self) -> Iterator[Reading]:
        for target, count in self._failures.items():
            yield _NO_ENDPOINT | {"target_model_name": target}, count
        for endpoint, picks in self._picks.items():
            labels = {
                "status": "success",
                "pod_name": endpoint.pod or endpoint.name,
                "endpoint": endpoint.name,
                "namespace": endpoint.namespace,
                "port": str(endpoint.port),
            }
            yield from ((labels | {"target_model_name": target}, count) for target, count in picks.items())


def _hits_in_scores(
    request: Request, endpoint: Endpoint, decision: Decision
) -> Iterator[tuple[Named[object], CacheMatch]]:
    """What a scorer that is no `CacheIndex` says in its `cached_tokens`."""
    for run in decision.runs:
        for column in run.columns if run.picked and run.picked[0] is endpoint else ():
            cached = column.scores.facts.get("cached_tokens") if isinstance(column.scores, Scores) else None
            if cached and (size := request.prompt_bytes):
                held = min(size, int(cached[run.scored.index(endpoint)] * BYTES_PER_TOKEN))
                kind = next(call.type for call in decision.calls if call.name == column.scorer)
                yield Named(column.scorer, kind, None), CacheMatch({}, held, held / size)
                return


def _owner(index: Named[object]) -> dict[str, str]:
    # The default policy's series were released under its type, whatever a config names it.
    return {
        "plugin_name": index.type if index.type == "cost-scorer" else index.name,
        "plugin_type": index.type,
    }


def _by_plugin(values: Mapping[tuple[str, str, str], float | Histogram]) -> list[Reading]:
    return [(dict(zip(_PLUGIN_LABELS, key, strict=True)), value) for key, value in values.items()]


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def _spread(values: Sequence[float]) -> float:
    mean = _mean(values)
    return math.sqrt(_mean([(value - mean) ** 2 for value in values]))
