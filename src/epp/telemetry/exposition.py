"""Histograms that are cheap to fill, and the Prometheus text format as the Go client writes it."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from operator import add
from typing import Any

Bounds = tuple[float, ...]

_BATCH = 64


class Histogram:
    """Sorts values into its buckets in batches. Between two requests, the buckets leave the CPU's cache."""

    __slots__ = ("_counts", "_total", "_unsorted", "bounds")

    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._total = 0.0
        self._unsorted = array("d")

    def observe(self, value: float) -> None:
        self._unsorted.append(value)
        if len(self._unsorted) == _BATCH:
            self._sort()

    def _sort(self) -> None:
        for value in self._unsorted:
            self._counts[bisect_left(self.bounds, value)] += 1
            self._total += value
        del self._unsorted[:]

    @property
    def counts(self) -> list[int]:
        self._sort()
        return self._counts

    @property
    def total(self) -> float:
        self._sort()
        return self._total

    @property
    def count(self) -> int:
        return sum(self.counts)


Sample = tuple[Mapping[str, str], float | Histogram]
"""A value, with every label that is known about it."""

Supplier = Callable[[], float | Mapping[str, float | Histogram] | Iterable[Sample] | None]
"""Gives a metric's current value: a number if it has no labels, one for each value of its only label,
or samples. None leaves the metric off the page."""


def labelled(names: Sequence[str], values: Mapping[Any, float | Histogram]) -> list[Sample]:
    """Samples from a table whose keys are tuples of these labels' values."""
    return [(dict(zip(names, key, strict=True)), value) for key, value in values.items()]


@dataclass(frozen=True, slots=True)
class Family:
    """One exported name of a metric."""

    name: str
    kind: str
    help: str
    labels: Sequence[str] = ()
    """The labels to export, each `name` or `name=label of the sample`. Samples that agree on them are summed."""

    def lines(self, supplier: Supplier) -> Iterator[str]:
        """The family's text, one series at a time. It is empty if there are no samples."""
        kept = sorted((label.partition("=")[0], label.rpartition("=")[2]) for label in self.labels)
        series: dict[tuple[str, ...], list[float | Histogram]] = {}
        for labels, value in self._samples(supplier):
            series.setdefault(tuple([labels[source] for _, source in kept]), []).append(value)
        if series:
            help = self.help.replace("\\", "\\\\").replace("\n", "\\n")
            yield f"# HELP {self.name} {help}\n# TYPE {self.name} {self.kind}\n"
        for key in sorted(series):
            pairs = ",".join([f'{name}="{_escape(text)}"' for (name, _), text in zip(kept, key, strict=True)])
            braced = f"{{{pairs}}}" if pairs else ""
            if histograms := [value for value in series[key] if isinstance(value, Histogram)]:
                yield self._histogram(pairs, braced, histograms)
            else:
                total = sum(value for value in series[key] if not isinstance(value, Histogram))
                yield f"{self.name}{braced} {_number(total)}\n"

    def _samples(self, supplier: Supplier) -> Iterable[Sample]:
        value = supplier()
        if isinstance(value, Mapping):
            (label,) = self.labels
            return [({label: key}, number) for key, number in value.items()]
        return [({}, value)] if isinstance(value, int | float) else value or ()

    def _histogram(self, pairs: str, braced: str, parts: Sequence[Histogram]) -> str:
        counts = parts[0].counts
        for part in parts[1:]:
            counts = list(map(add, counts, part.counts))
        start = f"{self.name}_bucket{{{pairs}{',' if pairs else ''}"
        buckets = zip(_bucket_labels(parts[0].bounds), accumulate(counts), strict=True)
        return "".join([f"{start}{label}{count}\n" for label, count in buckets]) + (
            f"{self.name}_sum{braced} {_number(sum(part.total for part in parts))}\n"
            f"{self.name}_count{braced} {sum(counts)}\n"
        )


@cache
def _bucket_labels(bounds: Bounds) -> list[str]:
    # Prometheus 2 compares `le` as text, so bounds must be spelled as in Go: with an exponent from a million up.
    spelled = [f"{bound:.15e}" if bound >= 1e6 else _number(bound) for bound in bounds]
    trimmed = [text[:-4].rstrip("0").rstrip(".") + text[-4:] if "e+" in text else text for text in spelled]
    return [f'le="{text}"}} ' for text in (*trimmed, "+Inf")]


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
    return repr(float(value)).removesuffix(".0")


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
