"""Finds a few series in a page of Prometheus text, without parsing the thousand lines around them."""

import math
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NamedTuple

from epp.config.resolved import MetricSpec

_MAX_LINE_BYTES = 16 * 1024
_MAX_SERIES = 4096
"""Bounds the time that one page can hold the event loop."""

_LABEL = re.compile(rb'[ \t]*(\w+)[ \t]*=[ \t]*"([^"\\]*(?:\\.[^"\\]*)*)"[ \t]*(?:,[ \t]*|\Z)')
_ESCAPE = re.compile(r'\\([\\"n])')


class Sample(NamedTuple):
    labels: Mapping[str, str]
    value: float


def find(page: bytes, spec: MetricSpec) -> list[Sample]:
    """The finite samples of exactly that name that carry the spec's labels. Broken lines are skipped."""
    return [sample for line in _lines(page, spec.name)[:_MAX_SERIES] if (sample := _sample(line, spec))]


def find_largest(page: bytes, spec: MetricSpec) -> Sample | None:
    """The largest of what `find` looks for. There may be thousands, so the others' labels are not read."""
    for line in sorted(_lines(page, spec.name), key=_value, reverse=True)[:_MAX_SERIES]:
        if sample := _sample(line, spec):
            return sample
    return None


def _lines(page: bytes, name: str) -> list[bytes]:
    """What follows the name on each of its lines: labels, a value, and perhaps a timestamp."""
    needle, pattern = _patterns(name)
    first = page.find(needle)
    if first < 0:
        return []
    start, end = page.rfind(b"\n", 0, first) + 1, page.find(b"\n", page.rfind(needle))
    return pattern.findall(b"\n" + page[start : end if end >= 0 else None])


@cache
def _patterns(name: str) -> tuple[bytes, re.Pattern[bytes]]:
    return name.encode(), re.compile(rb"\n[ \t]*%b([{ \t].*)" % re.escape(name.encode()))


def _value(line: bytes) -> float:
    """The line's value, or minus infinity if it has no finite one."""
    try:
        value = float(line[line.rfind(b"}") + 1 :].split(None, 1)[0])
    except (IndexError, ValueError):
        return -math.inf
    return value if math.isfinite(value) else -math.inf


def _sample(line: bytes, spec: MetricSpec) -> Sample | None:
    if len(line) > _MAX_LINE_BYTES or (value := _value(line)) == -math.inf:
        return None
    braced, brace, _ = line.rpartition(b"}")
    labels = _labels(braced) if brace else {}
    if labels is None:
        return None
    for label, wanted in spec.labels:
        if labels.get(label, "") != wanted:
            return None
    return Sample(labels, value)


# Label sets hardly change from scrape to scrape or from pod to pod, and vLLM's longest has forty labels.
@lru_cache(maxsize=512)
def _labels(braced: bytes) -> Mapping[str, str] | None:
    before, brace, text = braced.partition(b"{")
    if before.strip() or not brace:
        return None
    labels, at, text = {}, 0, text.strip()
    while at < len(text):
        if not (match := _LABEL.match(text, at)):
            return None
        value = match[2].decode(errors="replace")
        labels[match[1].decode()] = _ESCAPE.sub(lambda m: "\n" if m[1] == "n" else m[1], value)
        at = match.end()
    return labels
