"""Where each engine keeps its metrics, which engine wrote a page, and what the page says."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from epp.config.resolved import EngineSpec, MetricSpec, ScrapeSettings
from epp.core.types import Metrics
from epp.scrape.page import Page, Sample

_ENGINE_LABELS = ("llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type")
_SHARD_LABELS = frozenset({"tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank"})
"""Series that differ only in these describe the same requests and the same cache."""
_MAX_COUNT = 2**40
_PROCESS_START = MetricSpec("process_start_time_seconds")


@dataclass(frozen=True, slots=True)
class TierSeries:
    """What an engine shows of a slower tier of its prefix cache, such as host memory."""

    tokens: MetricSpec | None = None
    tokens_info: MetricSpec | None = None
    blocks_info: MetricSpec | None = None
    """These two give the size in a label."""
    signs: tuple[MetricSpec, ...] = ()
    """Any of these is on the page only if there is a tier."""
    hits: MetricSpec | None = None
    """Tokens that the main counter of hits leaves out. Without a tier, they came from a prefill server."""
    load_s: MetricSpec | None = None

    def read(self, page: Page, metrics: Metrics) -> None:
        metrics.offload_tokens = (
            _total(page, self.tokens)
            or _label_total(page, self.tokens_info, "cpu_kv_cache_size_tokens")
            or _label_total(page, self.blocks_info, "capacity_blocks") * (metrics.block_size or 0)
            or None
        )
        metrics.offloads = bool(metrics.offload_tokens) or any(map(page.find, self.signs))
        if metrics.offloads and (hits := _total(page, self.hits)):
            metrics.offload_s_per_token = sum(_by_replica(page, self.load_s)) / hits or None
            if metrics.cache_hits is not None:
                metrics.cache_hits += hits


@dataclass(frozen=True, slots=True)
class ExtraSeries:
    """Series that only a built-in engine has. A config cannot name them, and a page may lack any of them."""

    waiting: tuple[MetricSpec, ...] = ()
    """Queues that the main gauge leaves out."""
    running: tuple[MetricSpec, ...] = ()
    awake: MetricSpec | None = None
    max_running: MetricSpec | None = None
    generated_tokens: MetricSpec | None = None
    cache_hits: MetricSpec | None = None
    cache_queries: MetricSpec | None = None
    cache_misses: MetricSpec | None = None
    """For an engine that counts these instead of its queries."""
    tier: TierSeries | None = None

    def read(self, page: Page, metrics: Metrics) -> None:
        if metrics.waiting is not None:
            for spec in self.waiting:
                metrics.waiting += _total(page, spec) or 0
        if metrics.running is not None:
            for spec in self.running:
                metrics.running += _total(page, spec) or 0
        if awake := _by_replica(page, self.awake):
            metrics.asleep = not any(awake)
        if self.max_running:
            metrics.max_running = _total(page, self.max_running) or None
        metrics.generated_tokens = _total(page, self.generated_tokens)
        if (hits := _total(page, self.cache_hits)) is not None:
            metrics.cache_hits, metrics.cache_queries = hits, _total(page, self.cache_queries)
            if self.cache_misses and (misses := _total(page, self.cache_misses)) is not None:
                metrics.cache_queries = hits + misses
        if self.tier:
            self.tier.read(page, metrics)
        if starts := page.find(_PROCESS_START):
            metrics.process_start = starts[0].value


@dataclass(frozen=True, slots=True)
class EngineMapping:
    """Which series hold the load and cache size in one version of an engine. Several may share a name."""

    name: str
    spec: EngineSpec
    path: str = "/metrics"
    capacity: MetricSpec | None = None
    """The cache's size in tokens, for a page that gives no block count."""
    extra: ExtraSeries = ExtraSeries()
    rank_label: str = ""
    """Tells its data-parallel ranks apart, if a request can choose one."""

    def read(self, page: Page) -> Metrics:
        spec = self.spec
        metrics = Metrics(engine=self.name)
        metrics.waiting = _total(page, spec.waiting)
        metrics.running = _total(page, spec.running)
        if usage := _by_replica(page, spec.kv_usage):
            metrics.kv_usage = min(1.0, sum(usage) / len(usage))
        # Old adapter series stay on the page, and each one's value is the time at which it was last true.
        if spec.lora and spec.lora.name not in page.absent and (newest := page.find_largest(spec.lora)):
            _read_lora(newest, metrics)
        if spec.cache_info and (samples := page.find(spec.cache_info)):
            # Data-parallel vLLM repeats the sum over its ranks in each rank's series.
            metrics.block_size = _largest_label(samples, spec.block_size_label)
            metrics.num_blocks = _largest_label(samples, spec.num_blocks_label)
            # For hybrid models vLLM's blocks say little of what fits, so it also gives each rank's tokens.
            tokens = _sum_of_label(samples, "kv_cache_size_tokens")
            if metrics.block_size:
                metrics.num_blocks = tokens // metrics.block_size or metrics.num_blocks
        if sizes := _by_replica(page, spec.block_size):
            metrics.block_size = int(max(sizes)) or None
        metrics.num_blocks = _total(page, spec.num_blocks) or metrics.num_blocks
        if not metrics.num_blocks and (capacity := _total(page, self.capacity)):
            metrics.block_size = metrics.block_size or 1
            metrics.num_blocks = capacity // metrics.block_size
        if spec.custom:
            found = ((key, page.find_largest(series)) for key, series in spec.custom)
            metrics.custom = {key: sample.value for key, sample in found if sample}
        self.extra.read(page, metrics)
        return metrics

    def with_spec(self, spec: EngineSpec) -> "EngineMapping":
        """The same engine, as a config describes it. A load gauge of the config's choice is read alone."""
        extra = replace(
            self.extra,
            waiting=self.extra.waiting if spec.waiting == self.spec.waiting else (),
            running=self.extra.running if spec.running == self.spec.running else (),
        )
        return replace(self, spec=spec, extra=extra)

    def missing(self, metrics: Metrics) -> list[str]:
        """The names of the load and custom metrics that this engine should give and did not."""
        spec = self.spec
        wanted = zip((spec.waiting, spec.running, spec.kv_usage), _load(metrics), strict=True)
        custom = [series.name for key, series in spec.custom if key not in metrics.custom]
        return [metric.name for metric, value in wanted if metric and value is None] + custom


def _vllm(prefix: str, kv_usage: str) -> EngineMapping:
    return EngineMapping(
        "vllm",
        EngineSpec(
            waiting=MetricSpec(f"{prefix}num_requests_waiting"),
            running=MetricSpec(f"{prefix}num_requests_running"),
            kv_usage=MetricSpec(f"{prefix}{kv_usage}"),
            lora=MetricSpec(f"{prefix}lora_requests_info"),
            cache_info=MetricSpec(f"{prefix}cache_config_info"),
        ),
        rank_label="engine",
        extra=ExtraSeries(
            waiting=(MetricSpec(f"{prefix}num_requests_swapped"),),
            awake=MetricSpec(f"{prefix}engine_sleep_state", (("sleep_state", "awake"),)),
            generated_tokens=MetricSpec(f"{prefix}generation_tokens_total"),
            cache_hits=MetricSpec(f"{prefix}prefix_cache_hits_total"),
            cache_queries=MetricSpec(f"{prefix}prefix_cache_queries_total"),
            tier=TierSeries(
                tokens_info=MetricSpec(f"{prefix}kv_offload_config_info"),
                blocks_info=MetricSpec(f"{prefix}simple_kv_offload_info"),
                signs=(
                    MetricSpec(f"{prefix}kv_offload_store_bytes_total"),
                    MetricSpec(f"{prefix}kv_offload_total_bytes_total"),
                    MetricSpec("lmcache:local_cache_usage"),
                    MetricSpec("lmcache:local_storage_usage"),
                ),
                hits=MetricSpec(f"{prefix}external_prefix_cache_hits_total"),
                load_s=MetricSpec(f"{prefix}kv_offload_load_time_total"),
            ),
        ),
    )


def _sglang(prefix: str) -> EngineMapping:
    # Newer versions say `prefill_bootstrap` for `prefill_prealloc`.
    queues = ("grammar", "prefill_prealloc", "prefill_bootstrap", "decode_prealloc", "decode_transfer")
    return EngineMapping(
        "sglang",
        EngineSpec(
            waiting=MetricSpec(f"{prefix}num_queue_reqs"),
            running=MetricSpec(f"{prefix}num_running_reqs"),
            kv_usage=MetricSpec(f"{prefix}token_usage"),
            cache_info=MetricSpec(f"{prefix}cache_config_info"),
            num_blocks_label="num_pages",
            block_size_label="page_size",
            block_size=MetricSpec(f"{prefix}page_size"),
            num_blocks=MetricSpec(f"{prefix}num_pages"),
        ),
        capacity=MetricSpec(f"{prefix}max_total_num_tokens"),
        rank_label="dp_rank",
        extra=ExtraSeries(
            waiting=tuple(MetricSpec(f"{prefix}num_{queue}_queue_reqs") for queue in queues),
            # These have been prefilled, and hold their memory until it has been sent to a decode pod.
            running=(MetricSpec(f"{prefix}num_prefill_inflight_queue_reqs"),),
            generated_tokens=MetricSpec(f"{prefix}generation_tokens_total"),
            cache_hits=MetricSpec(f"{prefix}cached_tokens_total"),
            cache_queries=MetricSpec(f"{prefix}prompt_tokens_total"),
            tier=TierSeries(tokens=MetricSpec(f"{prefix}hicache_host_total_tokens")),
        ),
    )


def _triton_requests(kind: str) -> MetricSpec:
    return MetricSpec("nv_trt_llm_request_metrics", (("request_type", kind),))


def _triton_blocks(kind: str) -> MetricSpec:
    return MetricSpec("nv_trt_llm_kv_cache_block_metrics", (("kv_cache_block_type", kind),))


_BUILT_IN = (
    _vllm("vllm:", "kv_cache_usage_perc"),
    _vllm("vllm:", "gpu_cache_usage_perc"),
    _sglang("sglang:"),
    # Some exporters and relays turn the colon into an underscore.
    _vllm("vllm_", "kv_cache_usage_perc"),
    _sglang("sglang_"),
    EngineMapping(
        "trtllm-serve",
        EngineSpec(
            waiting=MetricSpec("trtllm_num_requests_waiting"),
            running=MetricSpec("trtllm_num_requests_running"),
            kv_usage=MetricSpec("trtllm_kv_cache_utilization"),
            block_size=MetricSpec("trtllm_kv_cache_tokens_per_block"),
            num_blocks=MetricSpec("trtllm_kv_cache_max_blocks"),
        ),
        path="/prometheus/metrics",
        extra=ExtraSeries(
            max_running=MetricSpec("trtllm_max_num_active_requests"),
            generated_tokens=MetricSpec("trtllm_generation_tokens_total"),
        ),
    ),
    EngineMapping(
        "triton-tensorrt-llm",
        EngineSpec(
            waiting=_triton_requests("waiting"),
            running=_triton_requests("scheduled"),
            kv_usage=_triton_blocks("fraction"),
            block_size=_triton_blocks("tokens_per"),
            num_blocks=_triton_blocks("max"),
        ),
        extra=ExtraSeries(max_running=_triton_requests("max")),
    ),
    # Upstream reads `nv_inference_exec_count` as the running requests, but that counts all since start-up.
    EngineMapping("triton", EngineSpec(waiting=MetricSpec("nv_inference_pending_request_count"))),
    EngineMapping(
        "llama.cpp",
        EngineSpec(
            waiting=MetricSpec("llamacpp:requests_deferred"),
            running=MetricSpec("llamacpp:requests_processing"),
        ),
        extra=ExtraSeries(
            generated_tokens=MetricSpec("llamacpp:tokens_predicted_total"),
            cache_hits=MetricSpec("llamacpp:prompt_tokens_cached_total"),
            cache_misses=MetricSpec("llamacpp:prompt_tokens_total"),
        ),
    ),
)


class EngineMappings:
    """The built-in engines, as a config and the flags have changed them."""

    def __init__(self, settings: ScrapeSettings) -> None:
        built_in = {engine.name: engine for engine in reversed(_BUILT_IN)}
        engines = [engine for engine in _BUILT_IN if engine.name not in settings.engines]
        for name, spec in settings.engines.items():
            engines.append(
                replace(built_in.get(name, EngineMapping(name, spec)), capacity=None).with_spec(spec)
            )
        overrides: Mapping[str, Any] = settings.overrides
        self._all = [
            replace(e.with_spec(replace(e.spec, **overrides)), path=settings.path or e.path) for e in engines
        ]
        self._labels = (settings.engine_label,) if settings.engine_label else _ENGINE_LABELS
        self._default = settings.default_engine

    def paths(self, labels: Mapping[str, str]) -> list[str]:
        """Where a pod with these labels may serve its page, likeliest first."""
        expected = [engine.path for engine in self._expected(labels)]
        return list(dict.fromkeys(expected + sorted({engine.path for engine in self._all})))

    def detect(self, page: Page, labels: Mapping[str, str]) -> EngineMapping | None:
        """The expected engine if the page has any of its series, else the one that finds the most metrics."""
        expected = self._expected(labels)
        if expected and not any(_specs(expected[0].spec)):
            # A config turned off every metric: all that a scrape shows is that the pod answers.
            return expected[0]
        for engines in (expected, self._all):
            found = {engine: count_known(engine.read(page)) for engine in engines}
            if any(found.values()):
                return max(found, key=found.__getitem__)
        return None

    def _expected(self, labels: Mapping[str, str]) -> list[EngineMapping]:
        for name in (*map(labels.get, self._labels), self._default):
            if engines := [engine for engine in self._all if engine.name == name]:
                return engines
        return []


def count_known(metrics: Metrics) -> int:
    """How many of the main and custom metrics a page gave."""
    values = (*_load(metrics), metrics.num_blocks, metrics.max_lora)
    return len(values) - values.count(None) + len(metrics.custom)


def _load(metrics: Metrics) -> tuple[float | None, ...]:
    return metrics.waiting, metrics.running, metrics.kv_usage


def _specs(spec: EngineSpec) -> Iterator[MetricSpec]:
    values = (getattr(spec, field.name) for field in fields(spec))
    return (value for value in values if isinstance(value, MetricSpec))


def _by_replica(page: Page, spec: MetricSpec | None) -> list[float]:
    """One value for each data-parallel rank or model behind the endpoint."""
    if spec is None or spec.name in page.absent:
        return []
    samples = page.find(spec)
    # Engines write -1 for a metric that they lack.
    if len(samples) == 1:
        return [value] if 0 <= (value := samples[0].value) <= _MAX_COUNT else []
    samples = [sample for sample in samples if 0 <= sample.value <= _MAX_COUNT]
    # SGLang gives the total under an empty priority, and then its parts.
    totals = [sample for sample in samples if sample.labels.get("priority") == ""]
    replicas: dict[frozenset[tuple[str, str]], float] = {}
    for labels, value in totals or samples:
        key = frozenset(item for item in labels.items() if item[0] not in _SHARD_LABELS)
        replicas[key] = max(value, replicas.get(key, 0))
    return list(replicas.values())


def _total(page: Page, spec: MetricSpec | None) -> int | None:
    if spec is None or spec.name in page.absent:
        return None
    values = _by_replica(page, spec)
    return round(sum(values)) if values else None


def _read_lora(newest: Sample, metrics: Metrics) -> None:
    metrics.max_lora = _parse_count(newest.labels.get("max_lora", ""))
    metrics.running_lora = _adapter_names(newest.labels.get("running_lora_adapters", ""))
    metrics.waiting_lora = (
        _adapter_names(newest.labels.get("waiting_lora_adapters", "")) - metrics.running_lora
    )


def _adapter_names(text: str) -> frozenset[str]:
    return frozenset(filter(None, map(str.strip, text.split(","))))


def _label_total(page: Page, spec: MetricSpec | None, label: str) -> int:
    return _sum_of_label(page.find(spec), label) if spec and spec.name not in page.absent else 0


def _sum_of_label(samples: Sequence[Sample], label: str) -> int:
    return sum(_counts(samples, label))


def _largest_label(samples: Sequence[Sample], label: str) -> int | None:
    return max(_counts(samples, label)) or None


def _counts(samples: Sequence[Sample], label: str) -> list[int]:
    return [_parse_count(sample.labels.get(label, "")) or 0 for sample in samples]


def _parse_count(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= 12 else None
