"""Where each engine keeps its metrics, which engine wrote a page, and what the page says."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from epp.config.resolved import EngineSpec, MetricSpec, ScrapeSettings
from epp.core.types import Metrics
from epp.scrape.page import Sample, find, find_largest

_ENGINE_LABELS = ("llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type")
_SHARD_LABELS = frozenset({"tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank"})
"""Series that differ only in these describe the same requests and the same cache."""
_MAX_COUNT = 2**40


@dataclass(frozen=True, slots=True)
class EngineMapping:
    """Which series hold the load and cache size in one version of an engine. Several may share a name."""

    name: str
    spec: EngineSpec
    path: str = "/metrics"
    capacity: MetricSpec | None = None
    """The cache's size in tokens, for a page that gives no block count."""

    def read(self, page: bytes) -> Metrics:
        spec = self.spec
        metrics = Metrics(engine=self.name)
        metrics.waiting = _total(page, spec.waiting)
        metrics.running = _total(page, spec.running)
        if usage := _by_replica(page, spec.kv_usage):
            metrics.kv_usage = min(1.0, sum(usage) / len(usage))
        # Old adapter series stay on the page, and each one's value is the time at which it was last true.
        if spec.lora and (newest := find_largest(page, spec.lora)):
            _read_lora(newest, metrics)
        if spec.cache_info and (samples := find(page, spec.cache_info)):
            # Data-parallel vLLM repeats the sum over its ranks in each rank's series.
            metrics.block_size = _largest_label(samples, spec.block_size_label)
            metrics.num_blocks = _largest_label(samples, spec.num_blocks_label)
            # For hybrid models vLLM's blocks say little of what fits, so it also gives each rank's tokens.
            tokens = sum(
                _parse_count(sample.labels.get("kv_cache_size_tokens", "")) or 0 for sample in samples
            )
            if metrics.block_size:
                metrics.num_blocks = tokens // metrics.block_size or metrics.num_blocks
        if sizes := _by_replica(page, spec.block_size):
            metrics.block_size = int(max(sizes)) or None
        metrics.num_blocks = _total(page, spec.num_blocks) or metrics.num_blocks
        if not metrics.num_blocks and (capacity := _total(page, self.capacity)):
            metrics.block_size = metrics.block_size or 1
            metrics.num_blocks = capacity // metrics.block_size
        return metrics

    def missing(self, metrics: Metrics) -> list[str]:
        """The names of the load metrics that this engine should give and did not."""
        spec = self.spec
        wanted = zip((spec.waiting, spec.running, spec.kv_usage), _load(metrics), strict=True)
        return [metric.name for metric, value in wanted if metric and value is None]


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
    )


def _sglang(prefix: str) -> EngineMapping:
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
    ),
    # Upstream reads `nv_inference_exec_count` as the running requests, but that counts all since start-up.
    EngineMapping("triton", EngineSpec(waiting=MetricSpec("nv_inference_pending_request_count"))),
    EngineMapping(
        "llama.cpp",
        EngineSpec(
            waiting=MetricSpec("llamacpp:requests_deferred"),
            running=MetricSpec("llamacpp:requests_processing"),
        ),
    ),
)


class EngineMappings:
    """The built-in engines, as a config and the flags have changed them."""

    def __init__(self, settings: ScrapeSettings) -> None:
        paths = {engine.name: engine.path for engine in _BUILT_IN}
        engines = [engine for engine in _BUILT_IN if engine.name not in settings.engines]
        engines += [
            EngineMapping(name, spec, paths.get(name, "/metrics")) for name, spec in settings.engines.items()
        ]
        overrides: Mapping[str, Any] = settings.overrides
        self._all = [
            replace(e, spec=replace(e.spec, **overrides), path=settings.path or e.path) for e in engines
        ]
        self._labels = (settings.engine_label,) if settings.engine_label else _ENGINE_LABELS
        self._default = settings.default_engine

    def paths(self, labels: Mapping[str, str]) -> list[str]:
        """Where a pod with these labels may serve its page, likeliest first."""
        expected = [engine.path for engine in self._expected(labels)]
        return list(dict.fromkeys(expected + sorted({engine.path for engine in self._all})))

    def detect(self, page: bytes, labels: Mapping[str, str]) -> EngineMapping | None:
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
    """How many of the main metrics a page gave."""
    return sum(value is not None for value in (*_load(metrics), metrics.num_blocks, metrics.max_lora))


def _load(metrics: Metrics) -> tuple[float | None, ...]:
    return metrics.waiting, metrics.running, metrics.kv_usage


def _specs(spec: EngineSpec) -> Iterator[MetricSpec]:
    values = (getattr(spec, field.name) for field in fields(spec))
    return (value for value in values if isinstance(value, MetricSpec))


def _by_replica(page: bytes, spec: MetricSpec | None) -> list[float]:
    """One value for each data-parallel rank or model behind the endpoint."""
    if spec is None:
        return []
    # Engines write -1 for a metric that they lack.
    samples = [sample for sample in find(page, spec) if 0 <= sample.value <= _MAX_COUNT]
    if len(samples) == 1:
        return [samples[0].value]
    # SGLang gives the total under an empty priority, and then its parts.
    totals = [sample for sample in samples if sample.labels.get("priority") == ""]
    replicas: dict[frozenset[tuple[str, str]], float] = {}
    for labels, value in totals or samples:
        key = frozenset(item for item in labels.items() if item[0] not in _SHARD_LABELS)
        replicas[key] = max(value, replicas.get(key, 0))
    return list(replicas.values())


def _total(page: bytes, spec: MetricSpec | None) -> int | None:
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


def _largest_label(samples: Sequence[Sample], label: str) -> int | None:
    return max(_parse_count(sample.labels.get(label, "")) or 0 for sample in samples) or None


def _parse_count(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= 12 else None
