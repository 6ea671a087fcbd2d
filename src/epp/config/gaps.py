"""Upstream's plugins, fields and parameters that this picker refuses or ignores. Delete a row to support it."""

_REPLICAS = "replicas are not joined by a config; nearest: --shared-state-url, which needs no plugin"

PLUGINS = {
    **dict.fromkeys(["slo-aware-routing", "slo-aware-profile-handler"], "nearest: predicted-latency-scorer"),
    "disaggregatedset-rollout-screener": "nearest: label-selector-filter",
    **{
        f"multicluster-{name}": f"an endpoint is a pod here, not a cluster; nearest: {nearest or name}"
        for name, nearest in {
            "file-discovery": "",
            "metrics-data-source": "",
            "metrics-extractor": "core-metrics-extractor",
            "queue-scorer": "",
            "kv-cache-utilization-scorer": "",
            "prefix-cache-scorer": "",
            "approx-prefix-cache-producer": "",
            "session-affinity-filter": "",
        }.items()
    },
}
"""Plugin types that are refused, with the nearest thing to each."""

FIELDS: dict[tuple[str, ...], str] = {
    ("dataLayer", "peerDiscovery"): _REPLICAS,
    ("dataLayer", "discovery", "peers"): _REPLICAS,
    ("dataLayer", "crossReplicaSyncerPluginRef"): _REPLICAS,
    ("dataLayer", "crossReplica", "syncerPluginRef"): _REPLICAS,
    ("flowControl", "bandSelectionPolicyPluginRef"): "nearest: priority-holdback-policy",
    ("requestHandler", "composeFairnessIDs"): "nearest: agent-identity, for requests that name no tenant",
    ("requestHandler", "requestStreamUsage"): "nearest: have clients set stream_options.include_usage",
    ("requestHandler", "forwardInputControlHeaders"): "nearest: propagatePriority",
    ("requestHandler", "rejectClientPromptIDs"): "bodies are not policed; nearest: a check in the gateway",
}
"""Fields that are refused when they are set."""

BAND_FIELDS = dict.fromkeys(
    ["maxRequestsPerFlow", "maxBytesPerFlow"], "nearest: the band's limits, with round-robin-fairness-policy"
)
"""The same, of a priority band."""

_SYNC = "with --shared-state-url, replicas sync every 10 ms"

IGNORED_FIELDS: dict[tuple[str, ...], str] = {
    ("dataLayer", "crossReplicaSyncInterval"): _SYNC,
    ("dataLayer", "crossReplica", "syncInterval"): _SYNC,
    ("dataLayer", "crossReplica", "publishTimeout"): _SYNC,
    ("requestHandler", "trustCallerFields"): "a client's fields are always passed on",
    ("requestHandler", "dataProducers"): "a producer runs when a plugin first asks it",
    ("metrics",): "the buckets of histograms are fixed",
}
"""Fields that are accepted with a note, and why each has no effect."""

PARAMETERS: dict[tuple[str, str], tuple[str, tuple[object, ...]]] = {
    ("inflight-load-producer", "syncCrossReplicaState"): (_REPLICAS, (False,)),
}
"""Parameters that are refused unless they have one of the values listed."""

_OWN_PREDICTOR = "predictions come from the built-in policy's model, which keeps its own samples"
_BY_BYTES = "prompts are matched by their bytes, with no tokenizer"

IGNORED_PARAMETERS = {
    **{
        (plugin, parameter): _BY_BYTES
        for plugin in ("token-producer", "tokenizer")
        for parameter in ("vllm", "udsTokenizerConfig", "modelName")
    },
    **{
        (plugin, parameter): reason
        for plugin in ("precise-prefix-cache-producer", "precise-prefix-cache-scorer")
        for parameter, reason in {
            "tokenProcessorConfig": _BY_BYTES,
            "speculativeIndexing": "a prompt always counts as cached from its pick on",
            "speculativeTTL": "a prompt counts as cached until it fails or is evicted",
        }.items()
    },
    **{
        ("pd-profile-handler", parameter): "the decider chooses the prefix index"
        for parameter in (
            "prefixPluginType",
            "prefixPluginName",
            "prefixMatchInfoProducerName",
            "hashBlockSize",
        )
    },
    ("program-aware-fairness", "evictionSweepSeconds"): "idle programs are forgotten as others are charged",
    ("active-request-scorer", "requestTimeout"): "a request counts until it ends",
    **{
        ("predicted-latency-producer", parameter): _OWN_PREDICTOR
        for parameter in (
            "samplingMean",
            "maxDecodeTokenSamplesForPrediction",
            "contextTTL",
            "useEncoderCacheFeatures",
            "prefixMatchInfoProducerName",
            "inFlightLoadProducerName",
            "encoderCacheMatchInfoProducerName",
        )
    },
    **{
        ("predicted-latency-scorer", parameter): _OWN_PREDICTOR
        for parameter in ("samplingMean", "maxSampledTokens", "contextTTL")
    },
}
"""Parameters that are accepted with a note, and why each has no effect."""
