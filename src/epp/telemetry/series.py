"""The table of every metric: its type, help text and buckets, and its name and labels under each scheme.

To add a metric, add a row here and in docs/metrics.md, and give its value under the row's key: with
`Telemetry.supply`, or for a histogram in `PER_REQUEST` by observing it in `Telemetry.finished`. A counter or
a gauge in `PER_REQUEST` also needs a field of `rows.Row`, and a case in its `samples`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from epp.core.errors import SetupError
from epp.telemetry.exposition import Bounds, Family, Histogram

SCHEMES = ("gie", "llm-d", "v0.5")
AS_GIE = "as gie"


@dataclass(frozen=True, slots=True)
class Metric:
    kind: str
    buckets: Bounds
    help: str
    names: Mapping[str, Sequence[str]]
    """By scheme. Each is a name followed by its labels, in the form of `Family.labels`."""


def _metric(
    kind: str, buckets: Bounds, help: str, *always: str, gie: str = "", v05: str = "", llmd: str = ""
) -> Metric:
    """Makes a row. The names in `always` are exported under every scheme."""
    own = {"gie": gie, "llm-d": llmd, "v0.5": gie if v05 == AS_GIE else v05}
    return Metric(kind, buckets, help, {s: (own[s], *always) if own[s] else always for s in SCHEMES})


counter = partial(_metric, "counter", ())
gauge = partial(_metric, "gauge", ())
histogram = partial(_metric, "histogram")


def _bounds(text: str) -> Bounds:
    return tuple(map(float, text.split()))


def _powers_of_two(first: int, last: int) -> Bounds:
    return tuple(2.0**power for power in range(first, last + 1))


FIRST_TOKEN = _bounds("0.005 0.025 0.05 0.1 0.2 0.4 0.6 0.8 1 1.25 1.5 2 3 4 5 6 8 10 15 20 30 45 60 120")
DURATION = FIRST_TOKEN + _bounds("180 240 300 360 480 600 900 1200 1800 2700 3600")
# Each endpoint has one of these histograms, and a pool may have a thousand.
FEW_SECONDS = _bounds("0.1 0.25 0.5 1 2.5 5 10 30")
REQUEST_BYTES = _powers_of_two(6, 30)
OUTPUT_TOKENS = (1.0, *_powers_of_two(3, 13))
# 32778 is a typo in the Go picker, but existing queries name that bucket.
RESPONSE_BYTES = OUTPUT_TOKENS + _bounds("16384 32778 65536")
INPUT_TOKENS = RESPONSE_BYTES + _powers_of_two(17, 20)
NORMALIZED_PER_TOKEN = _bounds("0.001 0.002 0.005 0.01 0.02 0.05 0.1 0.2 0.5 1 2 5 10")
PER_TOKEN = _bounds(
    "0.0005 0.00205 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.125 0.15 0.2 0.3 0.4 0.5 0.6 0.8 1 2"
)
BETWEEN_CHUNKS = _bounds("0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.15 0.2 0.3 0.5 0.75 1 2")
REQUEST_WORK = _bounds("0.0005 0.001 0.002 0.005 0.01 0.015 0.025 0.04 0.06 0.1 0.25 0.5 1 2.5 5 10")
RESPONSE_WORK = _bounds("0.0001 0.00025 0.0005 0.001 0.0025 0.005 0.01 0.025 0.05 0.1 0.25 0.5 1 2.5 5")
STREAM_LIFE = _bounds("0.001 0.005 0.01 0.05 0.1 0.5 1 5 10 30 60 120 300 600")
FAST = _bounds("0.0001 0.0002 0.0005 0.001 0.002 0.005 0.01 0.02 0.05 0.1")
QUEUE_WAIT = _bounds("0.0001 0.0005 0.001 0.005 0.01 0.025 0.05 0.1 0.25 0.5 1 2.5 5 10 30 60")
RATIO = tuple(tenths / 10 for tenths in range(11))
HIT_BYTES = (0.0, *_powers_of_two(4, 16))

_MODEL = "model_name target_model_name"
_FLOW = "fairness_id priority"
_QUEUE = f"{_MODEL} {_FLOW} inference_pool"
_PLUGIN = "plugin_name plugin_type"
_REWRITE = "model_rewrite_name model_name target_model=target_model_name"
_ATTEMPT = "status target_model_name namespace port"
# Not `endpoint`: the Prometheus operator gives every target a label of that name.
_ENDPOINT = "name endpoint_name"

# fmt: off
PER_REQUEST = {
    "requests": counter("Requests that were given an endpoint.",
        gie=f"inference_objective_request_total {_MODEL} priority",
        v05=f"inference_model_request_total {_MODEL}",
        llmd=f"llm_d_epp_request_total {_MODEL} {_FLOW}"),
    "errors": counter("Requests that the picker refused, or that a model server answered with 5xx.",
        gie=f"inference_objective_request_error_total {_MODEL} error_code",
        v05=f"inference_model_request_error_total {_MODEL} error_code",
        llmd=f"llm_d_epp_request_error_total {_MODEL} {_FLOW} error_code"),
    "running": gauge("Requests that were given an endpoint and have not ended.",
        gie="inference_objective_running_requests model_name",
        v05="inference_model_running_requests model_name",
        llmd=f"llm_d_epp_request_running {_MODEL} {_FLOW}"),
    "duration": histogram(DURATION, "Seconds from a request's headers to the end of its response.",
        gie=f"inference_objective_request_duration_seconds {_MODEL}",
        v05=f"inference_model_request_duration_seconds {_MODEL}",
        llmd=f"llm_d_epp_request_duration_seconds {_MODEL} {_FLOW}"),
    "request_bytes": histogram(REQUEST_BYTES, "Size of the request body in bytes.",
        gie=f"inference_objective_request_sizes {_MODEL}",
        v05=f"inference_model_request_sizes {_MODEL}",
        llmd=f"llm_d_epp_request_size_bytes {_MODEL} {_FLOW}"),
    "response_bytes": histogram(RESPONSE_BYTES, "Size of the response body in bytes.",
        gie=f"inference_objective_response_sizes {_MODEL}",
        v05=f"inference_model_response_sizes {_MODEL}",
        llmd=f"llm_d_epp_response_size_bytes {_MODEL} {_FLOW}"),
    "input_tokens": histogram(INPUT_TOKENS, "Prompt tokens, as the model server reported them.",
        gie=f"inference_objective_input_tokens {_MODEL}",
        v05=f"inference_model_input_tokens {_MODEL}",
        llmd=f"llm_d_epp_request_input_tokens {_MODEL} {_FLOW}"),
    "output_tokens": histogram(OUTPUT_TOKENS, "Output tokens, as the model server reported them.",
        gie=f"inference_objective_output_tokens {_MODEL}",
        v05=f"inference_model_output_tokens {_MODEL}",
        llmd=f"llm_d_epp_request_output_tokens {_MODEL} {_FLOW}"),
    "cached_tokens": histogram(INPUT_TOKENS, "Prompt tokens that the model server found in its cache.",
        gie=f"inference_objective_prompt_cached_tokens {_MODEL}",
        llmd=f"llm_d_epp_request_cached_tokens {_MODEL} {_FLOW}"),
    "ntpot": histogram(NORMALIZED_PER_TOKEN, "A request's duration in seconds, divided by its output tokens.",
        gie=f"inference_objective_normalized_time_per_output_token_seconds {_MODEL}",
        v05=f"inference_model_normalized_time_per_output_token_seconds {_MODEL}",
        llmd=f"llm_d_epp_request_ntpot_seconds {_MODEL} {_FLOW}"),
    "ttft": histogram(FIRST_TOKEN, "Seconds from a request's headers to its first token.",
        f"epp_request_ttft_seconds {_MODEL} streaming",
        llmd=f"llm_d_epp_request_ttft_seconds {_MODEL} {_FLOW} streaming"),
    "tpot": histogram(PER_TOKEN, "Mean seconds between the tokens of a streamed response.",
        llmd=f"llm_d_epp_request_streaming_tpot_seconds {_MODEL} {_FLOW}"),
    "itl": histogram(BETWEEN_CHUNKS, "Seconds between two chunks of a streamed response.",
        llmd=f"llm_d_epp_request_streaming_itl_seconds {_MODEL} {_FLOW}"),
    "slo": counter("Requests with a latency target, by whether they met it.",
        f"epp_slo_requests_total {_MODEL} priority result"),
    "rewrites": counter("Requests whose target model was chosen by a rewrite rule.",
        gie=f"inference_extension_model_rewrite_decisions_total {_REWRITE}",
        llmd=f"llm_d_epp_model_rewrite_decisions_total {_REWRITE}"),
}

FROM_PLUGINS = {
    # Each key is the name that a plugin gives its metric. These go out as below, not as `epp_plugin_<key>`.
    "disagg_decisions_total": counter("Routed requests, by the stages that were given pods of their own.",
        f"llm_d_epp_disagg_decision_total {_PLUGIN} model_name decision_type",
        "llm_d_inference_scheduler_disagg_decision_total model_name decision_type"),
    "pd_decisions_total": counter("Routed requests, by the stages that were given pods of their own.",
        f"llm_d_epp_pd_decision_total {_PLUGIN} model_name decision_type",
        "llm_d_inference_scheduler_pd_decision_total model_name decision_type"),
    "cost_prediction_error_ratio": gauge("How far the default policy's recent predictions were from the truth.",
        "epp_prediction_error_ratio plugin_name belief"),
    "cost_trust_ratio": gauge("The say that each of the default policy's beliefs has in picks, from 0 to 1.",
        "epp_prediction_trust_ratio plugin_name belief"),
}

METRICS = PER_REQUEST | FROM_PLUGINS | {
    # The pool
    "ready_endpoints": gauge("Endpoints with fresh metrics.",
        gie="inference_pool_ready_pods name", v05=AS_GIE, llmd="llm_d_epp_ready_endpoints name"),
    "stale_endpoints": gauge("Endpoints in the pool that have no fresh metrics.", "epp_stale_endpoints name"),
    "needed_replicas": gauge("Model server pods that the requests to this picker need. Sum it over pickers.",
        "epp_needed_replicas name"),
    "mean_waiting": gauge("Mean number of queued requests, over endpoints with fresh metrics.",
        gie="inference_pool_average_queue_size name", v05=AS_GIE, llmd="llm_d_epp_average_queue_size name"),
    "mean_running": gauge("Mean number of running requests, over endpoints with fresh metrics.",
        gie="inference_pool_average_running_requests name", llmd="llm_d_epp_average_running_requests name"),
    "mean_kv_usage": gauge("Mean share of the KV cache in use, over endpoints with fresh metrics.",
        gie="inference_pool_average_kv_cache_utilization name", v05=AS_GIE,
        llmd="llm_d_epp_average_kv_cache_utilization name"),
    "std_dev_waiting": gauge("Standard deviation of queued requests, over endpoints with fresh metrics.",
        llmd="llm_d_epp_std_dev_queue_size name"),
    "std_dev_running": gauge("Standard deviation of running requests, over endpoints with fresh metrics.",
        llmd="llm_d_epp_std_dev_running_requests name"),
    "std_dev_kv_usage": gauge("Standard deviation of KV cache use, over endpoints with fresh metrics.",
        llmd="llm_d_epp_std_dev_kv_cache_utilization name"),
    "endpoint_waiting": gauge("Requests queued on the endpoint at its last good scrape.",
        gie="inference_pool_per_pod_queue_size name model_server_pod=endpoint_name", v05=AS_GIE,
        llmd="llm_d_epp_per_endpoint_queue_size name model_server_endpoint=endpoint_name"),
    "endpoint_inflight": gauge("Requests in flight on the endpoint, from this replica and its peers.",
        f"epp_endpoint_inflight_requests {_ENDPOINT}"),
    "endpoint_ttft": histogram(FEW_SECONDS, "Seconds from the pick of the endpoint to a stream's first token.",
        f"epp_endpoint_ttft_seconds {_ENDPOINT}"),
    "endpoint_requests": counter("Requests that have ended on the endpoint.",
        f"epp_endpoint_requests_total {_ENDPOINT} outcome"),
    "endpoint_prefill_speed": gauge("The endpoint's learned speed on prompts.",
        f"epp_endpoint_prefill_tokens_per_second {_ENDPOINT}"),
    "endpoint_time_per_token": gauge("Its learned time for an output token, at its present load.",
        f"epp_endpoint_output_token_seconds {_ENDPOINT}"),
    "endpoint_speed": gauge("The lower of its prefill and decode speeds, against the pool's at equal load.",
        f"epp_endpoint_speed_ratio {_ENDPOINT}"),
    "wait": histogram(QUEUE_WAIT, "Seconds from a request's headers to its pick: its upload, and any queue.",
        "epp_request_wait_seconds"),
    "endpoint_draining": gauge("Requests still open on an endpoint that takes no new ones.",
        f"epp_endpoint_draining_requests {_ENDPOINT}"),
    "inflight_requests": gauge("This replica's requests in flight on the endpoint.",
        llmd=f"llm_d_epp_inflight_requests endpoint_name namespace producer_name {_FLOW}"),
    "inflight_tokens": gauge("The tokens that this replica's requests in flight on the endpoint count for.",
        llmd=f"llm_d_epp_inflight_tokens endpoint_name namespace producer_name {_FLOW}"),
    "endpoint_kv_usage": gauge("Share of the endpoint's KV cache in use, while its metrics are fresh.",
        f"epp_endpoint_kv_cache_utilization {_ENDPOINT}"),
    "endpoint_error_rate": gauge("Share of the endpoint's recent requests that failed or ended early.",
        f"epp_endpoint_error_ratio {_ENDPOINT}"),
    "endpoint_ejected": gauge("1 from the endpoint's ejection until a probe request succeeds.",
        f"epp_endpoint_ejected {_ENDPOINT}"),
    "endpoint_ejections": counter("Ejections of the endpoint, including those after a failed probe.",
        f"epp_endpoint_ejections_total {_ENDPOINT}"),
    "model_ready": gauge("1 while the pool can serve the model, for each that a rule names.",
        "inference_model_ready pool_name model_name"),
    "model_target_errors": counter("Requests for a rule's target that got a 4xx or 5xx from the model server.",
        "epp_model_target_errors_total pool_name model_name target_model_name"),
    "model_target_endpoints": gauge("Endpoints that list a rule's target in /v1/models.",
        f"epp_model_target_endpoints pool_name {_MODEL}"),

    # Scheduling
    "scheduling": histogram(FAST, "Seconds that the scheduler took for a request.",
        gie="inference_extension_scheduler_e2e_duration_seconds", v05=AS_GIE,
        llmd="llm_d_epp_scheduler_e2e_duration_seconds"),
    "attempts": counter("Runs of the scheduler, by result and chosen endpoint.",
        gie=f"inference_extension_scheduler_attempts_total {_ATTEMPT} pod_name",
        llmd=f"llm_d_epp_scheduler_attempts_total {_ATTEMPT} endpoint_name"),
    "plugin_duration": histogram(FAST, "Seconds that one call of a plugin took.",
        gie=f"inference_extension_plugin_duration_seconds extension_point {_PLUGIN}",
        v05=f"inference_extension_scheduler_plugin_duration_seconds {_PLUGIN}",
        llmd=f"llm_d_epp_plugin_duration_seconds extension_point {_PLUGIN}"),
    "plugin_faults": counter("Calls of a plugin that raised an error or returned an invalid result.",
        f"epp_plugin_faults_total extension_point {_PLUGIN}"),
    "index_size": gauge("Entries in the prefix index.",
        gie="inference_extension_prefix_indexer_size", v05=AS_GIE,
        llmd=f"llm_d_epp_prefix_indexer_size {_PLUGIN}"),
    "hit_ratio": histogram(RATIO, "Share of the prompt that was predicted to be cached on the chosen endpoint.",
        gie="inference_extension_prefix_indexer_hit_ratio", v05=AS_GIE,
        llmd=f"llm_d_epp_prefix_indexer_hit_ratio {_PLUGIN}"),
    "hit_bytes": histogram(HIT_BYTES, "Prompt bytes that were predicted to be cached on the chosen endpoint.",
        gie="inference_extension_prefix_indexer_hit_bytes", v05=AS_GIE,
        llmd=f"llm_d_epp_prefix_indexer_hit_bytes {_PLUGIN}"),
    "outcomes": counter("Routed requests that have ended, by outcome.", "epp_requests_finished_total outcome"),
    "invalid_targets": counter("Latency target headers that were ignored, as no positive number.",
        "epp_slo_invalid_headers_total"),
    "tenant_tokens": counter("Tokens that each tenant has used, as reported by model servers or estimated.",
        "epp_tenant_tokens_total tenant type source"),
    "mismatches": counter("Requests that the gateway served from another endpoint than the one picked.",
        "epp_served_endpoint_mismatches_total"),

    # Flow control
    "queue_requests": gauge("Requests that are waiting.",
        gie=f"inference_extension_flow_control_queue_size {_QUEUE}",
        llmd=f"llm_d_epp_flow_control_queue_size {_QUEUE}"),
    "queue_bytes": gauge("Body bytes of the requests that are waiting.",
        gie=f"inference_extension_flow_control_queue_bytes {_QUEUE}",
        llmd=f"llm_d_epp_flow_control_queue_bytes {_QUEUE}"),
    "queue_wait": histogram(QUEUE_WAIT, "Seconds that a request waited in the queue.",
        gie=f"inference_extension_flow_control_request_queue_duration_seconds {_QUEUE} outcome",
        llmd=f"llm_d_epp_flow_control_request_queue_duration_seconds {_QUEUE} outcome"),
    "enqueue": histogram(FAST, "Seconds that it took to put a request in the queue.",
        gie=f"inference_extension_flow_control_request_enqueue_duration_seconds {_FLOW} outcome",
        llmd=f"llm_d_epp_flow_control_request_enqueue_duration_seconds {_FLOW} outcome"),
    "dispatch_cycle": histogram(FAST, "Seconds that one pass over the queue took.",
        gie="inference_extension_flow_control_dispatch_cycle_duration_seconds",
        llmd="llm_d_epp_flow_control_dispatch_cycle_duration_seconds"),
    "saturation": gauge("How full the pool is. Dispatch stops at 1 by default.",
        gie="inference_extension_flow_control_pool_saturation inference_pool stage"),
    "stage_saturation": gauge("How full the pool is. Dispatch stops at 1 by default.",
        llmd="llm_d_epp_flow_control_pool_saturation inference_pool stage"),
    "detector_stale": gauge("Endpoints in the pool that have no fresh metrics.",
        llmd="llm_d_epp_flow_control_stale_endpoints detector"),
    "dequeued": counter("Requests that have left the queue.",
        llmd="llm_d_epp_flow_control_requests_total outcome priority inference_pool"),
    "band_use_requests": gauge("Share of a priority band's request limit in use.",
        llmd="llm_d_epp_flow_control_capacity_utilization_requests priority inference_pool"),
    "band_use_bytes": gauge("Share of a priority band's byte limit in use.",
        llmd="llm_d_epp_flow_control_capacity_utilization_bytes priority inference_pool"),
    "queue_use_requests": gauge("Share of the whole queue's request limit in use.",
        llmd="llm_d_epp_flow_control_global_capacity_utilization_requests inference_pool"),
    "queue_use_bytes": gauge("Share of the whole queue's byte limit in use.",
        llmd="llm_d_epp_flow_control_global_capacity_utilization_bytes inference_pool"),
    "evictions": counter("Requests in flight that were evicted, by the priority that waited.",
        llmd="llm_d_epp_flow_control_revocations_issued_total inference_pool priority"),
    "eviction_outcomes": counter("Evictions, by whether the request's stream ended within 10 seconds.",
        llmd="llm_d_epp_flow_control_revocations_total inference_pool outcome"),
    "eviction_time": histogram(_bounds("0.005 0.01 0.025 0.05 0.1 0.25 0.5 1 2.5 5 10"),
        "Seconds from an eviction until the request's stream ended.",
        llmd="llm_d_epp_flow_control_revocation_confirmation_seconds inference_pool"),
    "reclaim_target": gauge("By how much saturation exceeded the ceiling at the latest eviction.",
        llmd="llm_d_epp_flow_control_reclaim_target inference_pool"),
    "pending_reclaim": gauge("Saturation that the latest evictions should free.",
        llmd="llm_d_epp_flow_control_pending_reclaim inference_pool"),

    # The picker process
    "info": gauge("Always 1. The labels name the build.",
        gie="inference_extension_info commit build_ref", v05=AS_GIE, llmd="llm_d_epp_info commit build_ref"),
    "config_generation": gauge("Configs that have been loaded since start-up.", "epp_config_generation"),
    "config_refused": gauge("1 while the config file differs from the config in use.", "epp_config_refused"),
    "scrapes": counter("Scrapes of model servers.", "epp_scrapes_total"),
    "scrape_errors": counter("Scrapes of model servers that failed.", "epp_scrape_errors_total"),
    "poll_errors": counter("Scrapes of model servers that got no page.",
        llmd="llm_d_epp_datalayer_poll_errors_total source_type"),
    "older_poll_errors": counter("Scrapes of model servers that got no page.",
        llmd="llm_d_inference_scheduler_datalayer_poll_errors_total source_type"),
    "extract_errors": counter("Scrapes of model servers whose page had no series of a known engine.",
        llmd="llm_d_epp_datalayer_extract_errors_total source_type extractor_type"),
    "older_extract_errors": counter("Scrapes of model servers whose page had no series of a known engine.",
        llmd="llm_d_inference_scheduler_datalayer_extract_errors_total source_type extractor_type"),
    "open_streams": gauge("ext_proc streams that are open.", "epp_open_streams",
        llmd="llm_d_epp_extproc_streams_inflight"),
    "streams": counter("ext_proc streams that have ended.", llmd="llm_d_epp_extproc_streams_total code"),
    "stream_duration": histogram(STREAM_LIFE, "Seconds that an ext_proc stream was open.",
        llmd="llm_d_epp_extproc_stream_duration_seconds"),
    "request_processing": histogram(REQUEST_WORK, "Seconds from a request's headers until it was answered.",
        llmd="llm_d_epp_request_processing_duration_seconds"),
    "response_processing": histogram(RESPONSE_WORK, "Seconds that the picker worked on a response.",
        llmd="llm_d_epp_response_processing_duration_seconds"),
    "buffered_bytes": gauge("Bytes of request bodies that are held until routed.", "epp_buffered_bytes"),
    "held_bytes": gauge("Bytes that count against --max-buffered-bytes.", "epp_held_bytes kind"),
    "loop_lag": histogram(QUEUE_WAIT, "Seconds that work waits for the picker's CPU, sampled four times a second.",
        "epp_loop_lag_seconds"),
    "shed": counter("Requests refused because the picker itself was out of CPU.",
        "epp_shed_requests_total priority"),
    "shadow_decisions": counter("Picks of the shadow config, by how they compare with the live ones.",
        "epp_shadow_decisions_total result"),
    "shadow_ttft": histogram(FIRST_TOKEN, "Predicted seconds to the first token, of live picks and the shadow's.",
        "epp_shadow_predicted_ttft_seconds pick"),
    "canary_requests": counter("Requests that have ended, under the main config and the canary.",
        "epp_canary_requests_total config outcome"),
    "canary_ttft": histogram(FIRST_TOKEN, "Seconds to a stream's first token, under each of those configs.",
        "epp_canary_ttft_seconds config"),
    "canary_duration": histogram(DURATION, "Seconds to the end of a response, under each of those configs.",
        "epp_canary_request_duration_seconds config"),
    "informer_age": gauge("Seconds since the API server last answered a watch.",
        "epp_informer_age_seconds kind"),
    "leader": gauge("1 if this replica is the leader, 0 if it is a standby.", "epp_leader"),
    "bypassed": gauge("Seconds that pods have been busy since this replica last saw a request.",
        "epp_bypassed_seconds"),
    "log_dropped": counter("Lines that were left out of a log, because it could not be written in time.",
        "epp_log_dropped_lines_total log"),
    "trace_dropped": counter("Requests left out of the recorded trace.", "epp_trace_dropped_total"),

    # State shared between replicas
    "kv_events_endpoints": gauge("Endpoints whose KV events are expected, by their state.",
        "epp_kv_events_endpoints state"),
    "kv_events_messages": counter("Messages of KV events that were read.", "epp_kv_events_messages_total"),
    "kv_events_dropped": counter("KV events, or whole messages of them, that were dropped.",
        "epp_kv_events_dropped_total reason"),
    "kv_events_fallbacks": counter("Times that KV events were missed, so that a cache was estimated again.",
        "epp_kv_events_fallbacks_total cause"),
    "sharing_up": gauge("1 while state is shared through the store.", "epp_sharing_up"),
    "sharing_peers": gauge("Other replicas that are alive.", "epp_sharing_peers"),
    "sharing_remote_requests": gauge("Other replicas' requests in flight.", "epp_sharing_remote_requests"),
    "sharing_lag": gauge("Seconds that the last batch of updates was in the store before it was read.",
        "epp_sharing_lag_seconds"),
    "sharing_store_errors": counter("Calls to the store that failed.", "epp_sharing_store_errors_total"),
    "sharing_applied": counter("Updates from other replicas that were applied.",
        "epp_sharing_applied_events_total"),
    "sharing_dropped": counter("This replica's updates that were dropped while the store was unreachable.",
        "epp_sharing_dropped_events_total"),
    "sharing_reconciled": counter("Requests corrected from another replica's snapshot, after a lost update.",
        "epp_sharing_mended_bookings_total"),
    "sharing_refused": counter("Messages from other replicas that were ignored.",
        "epp_sharing_refused_messages_total reason"),
}
# fmt: on


def new_histogram(key: str) -> Histogram:
    """An empty histogram with the buckets of that row."""
    return Histogram(METRICS[key].buckets)


def families(schemes: Sequence[str], *, staged: bool = True) -> list[tuple[str, Family]]:
    """What is exported under these schemes, each with its row's key. A name that they share comes once.

    llm-d's picker added the label `stage` to GIE's name for saturation. Without `staged`, that is left as it was.
    """
    if unknown := [scheme for scheme in schemes if scheme not in SCHEMES]:
        raise SetupError(
            f"--metric-names: there is no scheme {unknown[0]!r}; choose from {', '.join(SCHEMES)}"
        )
    found = []
    for key, metric in METRICS.items():
        for text in dict.fromkeys(text for scheme in schemes for text in metric.names[scheme]):
            name, *labels = text.split()
            if key == "saturation" and not (staged and "llm-d" in schemes):
                labels.remove("stage")
            found.append((key, Family(name, metric.kind, metric.help, labels)))
    return found
