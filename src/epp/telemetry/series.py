"""Every series: its buckets, and its name and labels under each naming scheme."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from epp.core.errors import SetupError
from epp.telemetry.exposition import Bounds, Family


def _bounds(text: str) -> Bounds:
    return tuple(map(float, text.split()))


def _powers_of_two(first: int, last: int) -> Bounds:
    return tuple(2.0**power for power in range(first, last + 1))


FIRST_TOKEN = _bounds("0.005 0.025 0.05 0.1 0.2 0.4 0.6 0.8 1 1.25 1.5 2 3 4 5 6 8 10 15 20 30 45 60 120")
DURATION = FIRST_TOKEN + _bounds("180 240 300 360 480 600 900 1200 1800 2700 3600")
REQUEST_BYTES = _powers_of_two(6, 30)
OUTPUT_TOKENS = (1.0, *_powers_of_two(3, 13))
# Upstream exports 32778, and queries name it.
RESPONSE_BYTES = OUTPUT_TOKENS + _bounds("16384 32778 65536")
INPUT_TOKENS = RESPONSE_BYTES + _powers_of_two(17, 20)
NORMALIZED_PER_TOKEN = _bounds("0.001 0.002 0.005 0.01 0.02 0.05 0.1 0.2 0.5 1 2 5 10")
PER_TOKEN = _bounds(
    "0.0005 0.00205 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.125 0.15 0.2 0.3 0.4 0.5 0.6 0.8 1 2"
)
FAST = _bounds("0.0001 0.0002 0.0005 0.001 0.002 0.005 0.01 0.02 0.05 0.1")
RATIO = tuple(tenths / 10 for tenths in range(11))
HIT_BYTES = (0.0, *_powers_of_two(4, 16))

_SOURCES = {
    "requests": ("counter", "Requests that were given an endpoint."),
    "errors": ("counter", "Requests that the picker refused, or that a model server answered with 5xx."),
    "running": ("gauge", "Requests that were given an endpoint and have not ended."),
    "duration": ("histogram", "Seconds from a request's headers to the end of its response."),
    "request_bytes": ("histogram", "Size of the request body in bytes."),
    "response_bytes": ("histogram", "Size of the response body in bytes."),
    "input_tokens": ("histogram", "Prompt tokens, as the model server reported them."),
    "output_tokens": ("histogram", "Output tokens, as the model server reported them."),
    "cached_tokens": ("histogram", "Prompt tokens that the model server found in its cache."),
    "normalized_per_token": ("histogram", "A request's duration in seconds over its output tokens."),
    "first_token": ("histogram", "Seconds from a request's headers to its first token."),
    "per_token": ("histogram", "Mean seconds between the tokens of a streamed response."),
    "rewrites": ("counter", "Requests whose target model a rule chose."),
    "outcomes": ("counter", "Routed requests that have ended, by how they ended."),
    "mean_kv_usage": ("gauge", "Mean share of the KV cache in use, over endpoints with fresh figures."),
    "mean_waiting": ("gauge", "Mean number of queued requests, over endpoints with fresh figures."),
    "mean_running": ("gauge", "Mean number of running requests, over endpoints with fresh figures."),
    "spread_kv_usage": ("gauge", "Standard deviation of KV cache use, over endpoints with fresh figures."),
    "spread_waiting": ("gauge", "Standard deviation of queued requests, over endpoints with fresh figures."),
    "spread_running": ("gauge", "Standard deviation of running requests, over endpoints with fresh figures."),
    "fresh": ("gauge", "Endpoints with fresh figures."),
    "stale": ("gauge", "Endpoints in the pool that have no fresh figures."),
    "endpoint_waiting": ("gauge", "Requests queued on the endpoint at its last good scrape."),
    "endpoint_inflight": ("gauge", "Requests that this picker has open on the endpoint."),
    "endpoint_kv_usage": ("gauge", "Share of the endpoint's KV cache in use, while its figures are fresh."),
    "model_ready": ("gauge", "1 while the pool has a ready endpoint, for each model that a rule names."),
    "info": ("gauge", "Always 1. The labels name the build."),
    "scheduling": ("histogram", "Seconds that the scheduler took for a request."),
    "attempts": ("counter", "Runs of the scheduler, by result and chosen endpoint."),
    "plugin_duration": ("histogram", "Seconds that one call of a plugin took."),
    "plugin_faults": ("counter", "Calls of a plugin that raised an error or returned nonsense."),
    "mismatches": ("counter", "Requests that the gateway served from another endpoint than the one picked."),
    "index_size": ("gauge", "Entries in the prefix index."),
    "hit_ratio": ("histogram", "Share of the prompt that was believed cached on the chosen endpoint."),
    "hit_bytes": ("histogram", "Bytes of the prompt that were believed cached on the chosen endpoint."),
}


def _group(prefix: str, labels: str, **sources: str) -> Iterator[Family]:
    """Each of `sources` is a name's suffix, then any labels beyond the group's."""
    for source, text in sources.items():
        suffix, *more = text.split()
        yield Family(prefix + suffix, *_SOURCES[source], source, (*labels.split(), *more))


_MODEL = "model_name target_model_name"
_FLOW = "fairness_id priority"
_PLUGIN = "plugin_name plugin_type"
_REWRITES = "model_rewrite_decisions_total model_rewrite_name model_name target_model=target_model_name"
_PREFIX = {
    "index_size": "prefix_indexer_size",
    "hit_ratio": "prefix_indexer_hit_ratio",
    "hit_bytes": "prefix_indexer_hit_bytes",
}
_SCHEDULER = {"info": "info commit build_ref", "scheduling": "scheduler_e2e_duration_seconds"}

_GIE = (
    *_group(
        "inference_objective_",
        _MODEL,
        requests="request_total priority",
        errors="request_error_total error_code",
        duration="request_duration_seconds",
        request_bytes="request_sizes",
        response_bytes="response_sizes",
        input_tokens="input_tokens",
        output_tokens="output_tokens",
        cached_tokens="prompt_cached_tokens",
        normalized_per_token="normalized_time_per_output_token_seconds",
    ),
    *_group("inference_objective_", "model_name", running="running_requests"),
    *_group(
        "inference_pool_",
        "name",
        mean_kv_usage="average_kv_cache_utilization",
        mean_waiting="average_queue_size",
        mean_running="average_running_requests",
        fresh="ready_pods",
        endpoint_waiting="per_pod_queue_size model_server_pod=endpoint",
    ),
    *_group(
        "inference_extension_",
        "",
        **_SCHEDULER,
        **_PREFIX,
        attempts="scheduler_attempts_total status target_model_name pod_name namespace port",
        plugin_duration=f"plugin_duration_seconds extension_point {_PLUGIN}",
        rewrites=_REWRITES,
    ),
)

_V0_5 = (
    *(
        replace(
            family,
            name=family.name.replace("inference_objective_", "inference_model_"),
            labels=[label for label in family.labels if label != "priority"],
        )
        for family in _GIE
        if family.source not in ("cached_tokens", "mean_running", "attempts", "plugin_duration", "rewrites")
    ),
    *_group("inference_extension_", _PLUGIN, plugin_duration="scheduler_plugin_duration_seconds"),
)

_LLM_D = (
    *_group(
        "llm_d_epp_",
        f"{_MODEL} {_FLOW}",
        requests="request_total",
        errors="request_error_total error_code",
        running="request_running",
        duration="request_duration_seconds",
        request_bytes="request_size_bytes",
        response_bytes="response_size_bytes",
        input_tokens="request_input_tokens",
        output_tokens="request_output_tokens",
        cached_tokens="request_cached_tokens",
        normalized_per_token="request_ntpot_seconds",
        first_token="request_ttft_seconds streaming",
        per_token="request_streaming_tpot_seconds",
    ),
    *_group(
        "llm_d_epp_",
        "name",
        mean_kv_usage="average_kv_cache_utilization",
        mean_waiting="average_queue_size",
        mean_running="average_running_requests",
        spread_kv_usage="std_dev_kv_cache_utilization",
        spread_waiting="std_dev_queue_size",
        spread_running="std_dev_running_requests",
        fresh="ready_endpoints",
        endpoint_waiting="per_endpoint_queue_size model_server_endpoint=endpoint",
    ),
    *_group("llm_d_epp_", _PLUGIN, **_PREFIX),
    *_group(
        "llm_d_epp_",
        "",
        **_SCHEDULER,
        attempts="scheduler_attempts_total status target_model_name endpoint_name=endpoint namespace port",
        plugin_duration=f"plugin_duration_seconds extension_point {_PLUGIN}",
        rewrites=_REWRITES,
    ),
)

_ALWAYS = (
    *_group("inference_", "pool_name=name", model_ready="model_ready model_name"),
    *_group(
        "epp_",
        "name",
        stale="stale_endpoints",
        # The Prometheus operator gives every target a label `endpoint` of its own.
        endpoint_inflight="endpoint_inflight_requests endpoint_name=endpoint",
        endpoint_kv_usage="endpoint_kv_cache_utilization endpoint_name=endpoint",
    ),
    *_group(
        "epp_",
        "",
        first_token=f"request_ttft_seconds {_MODEL} streaming",
        outcomes="requests_finished_total outcome",
        plugin_faults=f"plugin_faults_total extension_point {_PLUGIN}",
        mismatches="served_endpoint_mismatches_total",
    ),
)

SCHEMES = {"gie": _GIE, "llm-d": _LLM_D, "v0.5": _V0_5}


def families(schemes: Sequence[str]) -> list[Family]:
    """What goes out under these schemes. A name that several share goes out once."""
    if unknown := [scheme for scheme in schemes if scheme not in SCHEMES]:
        raise SetupError(
            f"--metric-names: there is no scheme {unknown[0]!r}; choose from {', '.join(SCHEMES)}"
        )
    chosen = [family for scheme in schemes for family in SCHEMES[scheme]]
    return list({family.name: family for family in (*chosen, *_ALWAYS)}.values())
