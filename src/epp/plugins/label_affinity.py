"""Scorers that match something about the request with a pod's label."""

import re
from collections.abc import Sequence
from functools import lru_cache

from pydantic import Field

from epp.plugin import BYTES_PER_TOKEN, Endpoint, Params, Request, register
from epp.plugins.params import HeaderName


class HeaderLabelParams(Params):
    header_name: HeaderName = Field(pattern=r"\S")
    label_key: str = Field(min_length=1)


@register("header-label-affinity-scorer")
class HeaderLabelScorer:
    """Prefers the pods whose label equals a request header."""

    def __init__(self, params: HeaderLabelParams) -> None:
        self._header, self._label = params.header_name, params.label_key

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        wanted = request.headers.get(self._header)
        return [1.0 if wanted and e.labels.get(self._label) == wanted else 0.0 for e in endpoints]


class ContextLengthParams(Params):
    label: str = Field(default="llm-d.ai/context-length-range", min_length=1)
    enable_filtering: bool = False


@lru_cache(maxsize=256)
def _lengths(label: str) -> range:
    """The prompt lengths that a label such as `0-2048` stands for. Empty if it is malformed."""
    found = re.fullmatch(r"\s*(\d{1,18})\s*-\s*(\d{1,18})\s*", label, re.ASCII)
    return range(int(found[1]), int(found[2]) + 1) if found else range(0)


@register("context-length-aware")
class ContextLengthAware:
    """Prefers the pods whose labelled range of prompt lengths fits, and can drop the others."""

    def __init__(self, params: ContextLengthParams) -> None:
        self._label, self._filters = params.label, params.enable_filtering

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        if not self._filters:
            return endpoints
        tokens, label = _tokens(request), self._label
        return [e for e in endpoints if label not in e.labels or tokens in _lengths(e.labels[label])]

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        tokens, label = _tokens(request), self._label
        return [_fit(tokens, _lengths(e.labels[label])) if label in e.labels else 0.5 for e in endpoints]


def _tokens(request: Request) -> int:
    return -(-request.prompt_bytes // BYTES_PER_TOKEN)


def _fit(tokens: int, lengths: range) -> float:
    """Above 0.3 within the range, and more for a narrow one with room to spare. Below 0.3 outside it."""
    if not lengths:
        return 0.0
    low, high = lengths[0], lengths[-1]
    if tokens not in lengths:
        return 0.3 / (1 + max(low - tokens, tokens - high) / 1000)
    width = high - low
    return 0.3 + 0.7 * (0.7 / (1 + width / 10000) + 0.3 * (high - tokens) / width) if width else 1.0
