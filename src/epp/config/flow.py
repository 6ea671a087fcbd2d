"""Builds the `flowControl` section."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from epp.config import gaps
from epp.config.dialects import Dialect
from epp.config.document import Band, FlowControl, Quantity
from epp.config.plugins import Plugins
from epp.config.report import Location, Report
from epp.core.errors import Code
from epp.flow_control.spec import BandSpec, EvictionSpec, FlowSpec, QueueLimits
from epp.plugin import Fairness, Ordering, PacedUsageLimit, UsageLimit
from epp.plugin.units import parse_duration, parse_quantity

N = TypeVar("N", int, float)

_SECTION: Location = ("flowControl",)
_BAND_BYTES = 10**9
_LLM_D_BAND_REQUESTS = 5000
_LLM_D_TTL_S = 60.0
_IGNORES_TENANTS = "global-strict-fairness-policy"


def build_flow(
    section: FlowControl,
    dialect: Dialect,
    plugins: Plugins,
    report: Report,
) -> FlowSpec:
    """The queue's limits and policies, with the dialect's defaults for what the section leaves out."""
    llm_d = dialect is Dialect.LLM_D

    def number(parse: Callable[[str], N], value: Quantity | None, *location: str | int) -> N | None:
        try:
            return None if value is None else parse(str(value))
        except ValueError as error:
            report.problem(location, str(error))
            return None

    def limits(given: Band | FlowControl, location: Location, default: QueueLimits) -> QueueLimits:
        return QueueLimits(
            number(parse_quantity, given.max_requests, *location, "maxRequests") or default.requests,
            number(parse_quantity, given.max_bytes, *location, "maxBytes") or default.bytes,
        )

    def policy(name: str | None, default: str, location: Location, role: Any, what: str) -> Any:
        # Upstream declares its default policies itself, so a config may name them without doing so.
        if (name := name or default) == default:
            plugins.add(default)
        return plugins.named(name, location, role, what)

    def ttl(value: str | None, *location: str | int) -> float | None:
        """None if it is not given. Zero is no limit."""
        seconds = number(parse_duration, value, *location)
        return None if seconds is None else seconds or math.inf

    default_ttl = ttl(section.default_request_ttl, *_SECTION, "defaultRequestTTL") or (
        _LLM_D_TTL_S if llm_d else math.inf
    )

    def band(given: Band, *path: str | int) -> BandSpec:
        location = (*_SECTION, *path)
        fairness, ordering = (*location, "fairnessPolicyRef"), (*location, "orderingPolicyRef")
        for key, value in given.model_dump(by_alias=True).items():
            if key in gaps.BAND_FIELDS and value not in (None, 0, "0"):
                report.problem((*location, key), f"is not supported; {gaps.BAND_FIELDS[key]}")
        sharing = policy(given.fairness_policy_ref, _IGNORES_TENANTS, fairness, Fairness, "a fairness policy")
        return BandSpec(
            limits(given, location, QueueLimits(_LLM_D_BAND_REQUESTS if llm_d else 0, _BAND_BYTES)),
            sharing,
            policy(
                given.ordering_policy_ref, "fcfs-ordering-policy", ordering, Ordering, "an ordering policy"
            ),
            ttl(given.default_request_ttl, *location, "defaultRequestTTL"),
            shares_room=sharing is not None and sharing.type != _IGNORES_TENANTS,
        )

    bands = {}
    for index, given in enumerate(section.priority_bands):
        if given.priority in bands:
            report.problem(
                (*_SECTION, "priorityBands", index),
                f"a second band has priority {given.priority}; merge them",
            )
        bands[given.priority] = band(given, "priorityBands", index)
    default_band = band(section.default_priority_band or Band(), "defaultPriorityBand")
    negative = section.default_negative_priority_band
    limit_ref, limit_location = (
        section.usage_limit_policy_plugin_ref,
        (*_SECTION, "usageLimitPolicyPluginRef"),
    )
    usage_limit = policy(
        limit_ref, "static-usage-limit-policy", limit_location, UsageLimit, "a usage limit policy"
    )
    paced = usage_limit is not None and isinstance(usage_limit.plugin, PacedUsageLimit)
    return FlowSpec(
        usage_limit=usage_limit,
        paced=paced,
        limits=limits(section, _SECTION, QueueLimits()),
        bands=bands,
        default_band=default_band,
        negative_band=band(negative, "defaultNegativePriorityBand") if negative else default_band,
        ttl=default_ttl,
        no_endpoint_ttl=ttl(section.no_endpoint_request_ttl, *_SECTION, "noEndpointRequestTTL")
        or default_ttl,
        expired=Code.RESOURCE_EXHAUSTED if llm_d else Code.UNAVAILABLE,
    )


def eviction_spec(detector_type: str, scrape_interval_s: float, staleness_s: float) -> EvictionSpec:
    """llm-d's waits after an eviction. Only a detector that counts our own requests sees its effect at once."""
    if detector_type == "concurrency-detector":
        return EvictionSpec(0.01, None)
    return EvictionSpec(scrape_interval_s + staleness_s + 0.25, staleness_s)
