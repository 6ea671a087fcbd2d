"""Says what is wrong with an endpoint.

The outlier detector acts only on an endpoint that does worse than its peers. An operator must also hear of
endpoints that all fail alike.
"""

from epp.admin.history import ENDED_EARLY, FORGET_ERRORS_S, EndpointStats
from epp.core.types import Endpoint
from epp.outliers.detector import OutlierDetector, State

_MIN_FAILURES = 2.5
"""Older failures weigh less, so this takes three."""
_FAILING_SHARE = 0.5
_FAILING_SHARE_IF_ENDED_EARLY = 0.9
"""Clients that leave look the same as streams that are cut, and some clients leave most of their answers."""


def errors(
    endpoint: Endpoint, stats: EndpointStats, outliers: OutlierDetector, now: float
) -> tuple[float, str]:
    """The share of its latest requests that did not complete, and the latest cause if there were several.

    The detector sees requests that hang, and the history sees those that the detector excuses.
    """
    rate, failures, cause = 0.0, 0.0, ""
    if stats.failed_lately(now):
        rate, failures, cause = stats.recent_errors / stats.recent_requests, stats.recent_errors, stats.error
    record = outliers.records.get(endpoint)
    # On a quiet pool the detector remembers for minutes, in which the endpoint may have recovered.
    is_current = record and (endpoint in outliers.avoided or now - record.failed_at < FORGET_ERRORS_S)
    if record and is_current and record.error_rate > rate:
        rate, failures = record.error_rate, sum(tally.failed for tally in record.tallies)
        cause = cause if record.failed_at <= stats.error_at and cause else record.cause
    return rate, cause if failures >= _MIN_FAILURES else ""


def trouble(
    endpoint: Endpoint, stats: EndpointStats, outliers: OutlierDetector, scrape_error: str | None, now: float
) -> tuple[str, str] | None:
    """A word and a cause, or None if it serves. `scrape_error` is given only if its metrics are lost."""
    rate, cause = errors(endpoint, stats, outliers, now)
    word = ""
    if record := outliers.avoided.get(endpoint):
        state, cause = outliers.state(endpoint), record.cause
        word = "failing" if state is State.HEALTHY else state.value
        if word == "failing" and record.is_full:
            word, cause = "full", f"{cause} once it has {record.limit} requests"
    elif cause and rate >= (_FAILING_SHARE_IF_ENDED_EARLY if cause == ENDED_EARLY else _FAILING_SHARE):
        word = "failing"
    if scrape_error and cause and not endpoint.blank:
        # The status is then most likely the gateway's own, and the scrape has the real cause.
        was_up = bool(endpoint.metrics.engine)
        return (
            "unreachable" if was_up else word or "no metrics",
            f"{scrape_error}; requests fail too ({cause})",
        )
    if word:
        return word, cause
    if scrape_error:
        return "no metrics", scrape_error
    return ("asleep", "the engine says that it sleeps") if endpoint.metrics.asleep else None
