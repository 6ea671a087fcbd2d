"""The peers, and the plugins that each of the Go pickers is configured with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.peers.engines import BLOCK_TOKENS, MODEL, Engine

Json = dict[str, Any]

BALANCERS = {"round-robin": "round_robin", "least-request": "least_request"}
"""Envoy with no picker."""
GIE, CHART, BASELINE, PRECISE = "gie", "llm-d-chart", "llm-d-baseline", "llm-d-precise"
PEERS = (GIE, CHART, BASELINE, PRECISE, *BALANCERS)

_CHART_WEIGHTS = {"queue-scorer": 2, "kv-cache-utilization-scorer": 2, "prefix-cache-scorer": 3}


def _config(profile: Mapping[str, int | None], parameters: Mapping[str, Json]) -> Json:
    """Declares the plugins named in either argument. A weight of None marks a filter."""
    types = dict.fromkeys([*parameters, *profile, "metrics-data-source", "core-metrics-extractor"])
    plugins = [{"type": name, "parameters": parameters.get(name, {})} for name in types]
    used = [{"pluginRef": name, **({"weight": weight} if weight else {})} for name, weight in profile.items()]
    return {
        "apiVersion": "llm-d.ai/v1alpha1",
        "kind": "EndpointPickerConfig",
        "plugins": plugins,
        "schedulingProfiles": [{"name": "default", "plugins": used}],
    }


def chart() -> Json:
    """The default of llm-d's chart."""
    return _config(_CHART_WEIGHTS, {})


def gie() -> Json:
    """The default of GIE's chart, which has the same plugins and weights."""
    return chart() | {"apiVersion": "inference.networking.x-k8s.io/v1alpha1"}


def baseline(engine: Engine) -> Json:
    """llm-d's optimized-baseline guide, told the engine's true prefill speed."""
    parameters: dict[str, Json] = {
        "approx-prefix-cache-producer": {},
        "inflight-load-producer": {},
        "prefix-cache-affinity-filter": {"peakPrefillThroughput": round(1 / engine.prefill_s_per_token)},
    }
    return _config({"prefix-cache-affinity-filter": None, "token-load-scorer": 1}, parameters)


def precise(tokenizer_url: str, events_address: str) -> Json:
    """The precise-prefix config of llm-d's performance tests, with all KV events sent to one socket."""
    producer = "precise-prefix-cache-producer"
    parameters: dict[str, Json] = {
        "token-producer": {"modelName": MODEL, "vllm": {"url": tokenizer_url}},
        producer: {
            "tokenProcessorConfig": {"blockSizeTokens": BLOCK_TOKENS},
            "speculativeIndexing": True,
            "kvEventsConfig": {"topicFilter": "kv@", "discoverPods": False, "zmqEndpoint": events_address},
        },
        "prefix-cache-scorer": {"prefixMatchInfoProducerName": producer},
        "no-hit-lru-scorer": {"prefixMatchInfoProducerName": producer},
    }
    weights = {
        "active-request-scorer": 4,
        "kv-cache-utilization-scorer": 2,
        "prefix-cache-scorer": 2,
        "no-hit-lru-scorer": 2,
    }
    return _config(weights, parameters)


def with_endpoints_file(config: Json, path: Path) -> Json:
    """Makes llm-d read its endpoints from a file, so that it needs no cluster."""
    plugins = [*config["plugins"], {"type": "file-discovery", "parameters": {"path": str(path)}}]
    return config | {"plugins": plugins, "dataLayer": {"discovery": {"pluginRef": "file-discovery"}}}
