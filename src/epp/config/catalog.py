"""Finds the class of a plugin type. A plugin's module is imported only when a config names one of its types."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module

import epp.plugins
from epp.config.settings_entries import ENTRY_TYPES
from epp.plugin.context import registry

_TYPES_BY_MODULE = {
    "attributes": "endpoint-attribute-filter endpoint-attribute-scorer",
    "conformance": "header-based-testing-filter destination-endpoint-served-verifier",
    "cost.scorer": "cost-scorer",
    "cost.split_handler": "cost-split-handler",
    "deciders": "always-disagg-pd-decider always-disagg-multimodal-decider prefix-based-pd-decider",
    "flow.admitter": "probabilistic-admitter",
    "flow.concurrency": "concurrency-detector",
    "flow.fairness": "global-strict-fairness-policy round-robin-fairness-policy token-fairness-policy",
    "flow.ordering": "fcfs-ordering-policy edf-ordering-policy slo-deadline-ordering-policy",
    "flow.program_aware": "program-aware-fairness",
    "flow.soft_ceiling": "soft-reflective-ceiling-policy",
    "flow.usage_limits": "static-usage-limit-policy priority-holdback-policy",
    "flow.utilization": "utilization-detector",
    "gie_0_5_filters": "low-queue-filter least-queue-filter least-kv-cache-filter lora-affinity-filter "
    "decision-tree-filter",
    "handlers": "single-profile-handler data-parallel-profile-handler header-profile-handler",
    "identity": "session-id-producer agent-identity",
    "inflight": "active-request-scorer token-load-scorer",
    "label_affinity": "header-label-affinity-scorer context-length-aware",
    "labels": "label-selector-filter by-label-selector by-label decode-filter prefill-filter encode-filter",
    "latency.all_in_one": "predicted-latency-scorer",
    "latency.consumers": "slo-headroom-tier-filter latency-scorer latency-slo-admitter",
    "latency.producer": "predicted-latency-producer",
    "latency_targets": "latency-targets",
    "load": "queue-scorer running-requests-size-scorer kv-cache-scorer kv-cache-utilization-scorer "
    "lora-affinity-scorer load-aware-scorer",
    "load_limits": "utilization-filter",
    "pickers": "max-score-picker random-picker weighted-random-picker",
    "precise": "precise-prefix-cache-producer precise-prefix-cache-scorer",
    "prefix.burst": "burst-prefix-cache-producer",
    "prefix.media": "mm-embeddings-cache-producer mm-embeddings-cache-scorer",
    "prefix.peer_source": "p2p-source-producer",
    "prefix.producers": "approx-prefix-cache-producer inflight-load-producer",
    "prefix.scorers": "prefix-cache-scorer prefix-cache-affinity-filter no-hit-lru-scorer",
    "priority": "priority-propagator",
    "reporter": "request-attribute-reporter",
    "quotas": "tenant-quotas",
    "sessions": "session-affinity-scorer session-affinity-filter",
    "split": "disagg-profile-handler pd-profile-handler disagg-headers-handler prefill-header-handler",
    "topology": "topology-extractor topology-affinity-filter topology-affinity-scorer",
}
MODULES = {
    name: f"epp.plugins.{module}" for module, names in _TYPES_BY_MODULE.items() for name in names.split()
}
"""The module that registers each built-in type."""


def built_in_class(type_name: str) -> type | None:
    """The class of one built-in type, or None if the type is not listed here."""
    if type_name in MODULES:
        import_module(MODULES[type_name])
        return registry[type_name]
    return ENTRY_TYPES.get(type_name)


@cache
def built_in() -> Mapping[str, type]:
    """The class of each type that needs no installed package. This imports them all."""
    for module in pkgutil.walk_packages(epp.plugins.__path__, "epp.plugins."):
        import_module(module.name)
    plugins = {name: cls for name, cls in registry.items() if cls.__module__.startswith("epp.")}
    return plugins | dict(ENTRY_TYPES)
