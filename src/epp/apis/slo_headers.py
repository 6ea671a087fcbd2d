"""Reads a request's latency targets from its headers."""

import math

from epp.core.types import Request

# llm-d's spelling wins over GIE's.
TTFT_HEADERS = ("x-llm-d-slo-ttft-ms", "x-slo-ttft-ms")
TPOT_HEADERS = ("x-llm-d-slo-tpot-ms", "x-slo-tpot-ms")
_SHORTEST_S, _LONGEST_S = 1e-6, 1e6
"""Open requests' targets enter other requests' costs, where one beyond these could divide by zero or overflow."""


def read_targets(request: Request) -> None:
    request.ttft_target_s = _seconds(request, TTFT_HEADERS)
    request.tpot_target_s = _seconds(request, TPOT_HEADERS)


def _seconds(request: Request, names: tuple[str, ...]) -> float | None:
    """The first of these headers that holds a positive number of milliseconds. Any other value is ignored."""
    for name in names:
        if (text := request.headers.get(name)) is not None:
            try:
                if 0 < (seconds := float(text) / 1000) < math.inf:
                    return min(max(seconds, _SHORTEST_S), _LONGEST_S)
            except ValueError:
                pass
            request._invalid_targets += 1
    return None
