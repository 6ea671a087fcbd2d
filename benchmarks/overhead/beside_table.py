"""The table of our picker beside the Go pickers."""

import operator
from statistics import median

from benchmarks.overhead.beside import GIE, LLM_D, OURS, REPLICAS
from benchmarks.overhead.measures import Results, number
from benchmarks.overhead.rig import NO_PICKER
from epp.tools.sim.report import Table

_US, _MS = 1e-6, 1e-3
_FIGURES = (
    ("CPU for a chunk (us)", "chunk cpu", _US),
    ("CPU for a 4 KB request, 8 pods (us)", "small 8 cpu", _US),
    ("CPU for a 4 KB request, 100 pods (us)", "small 100 cpu", _US),
    ("CPU for a 400 KB request (us)", "large cpu", _US),
    ("Longest token gap in a burst of 1,000 (ms)", "burst gap", _MS),
    ("  until all are answered (ms)", "burst answered", _MS),
    ("  refused", "burst refused", 1),
    ("From start to serving, without TLS (ms)", "start", _MS),
    ("  its CPU (ms)", "start cpu", _MS),
    ("Most chunks a second", "chunk ceiling", 1),
    ("Most 4 KB requests a second", "small ceiling", 1),
)


def tables(results: Results) -> list[Table]:
    measured = {name for by_name in results.samples.values() for name in by_name}
    names = [name for name in (OURS, REPLICAS, GIE, LLM_D, NO_PICKER) if name in measured]
    rows = [
        [label, *(number(results.value(figure, name), unit) for name in names), *_ratio(results, figure)]
        for label, figure, unit in _FIGURES
        if figure in results.samples
    ]
    found = [Table("Beside the Go pickers", ["", *names, "To the better", "Rounds"], rows)] if rows else []
    if ratios := results.paired("pick", "1000", "100", operator.truediv):
        picks = [number(results.value("pick", size), _US) for size in ("100", "1000")]
        header = ["", "100 endpoints", "1,000", "Ratio", "Rounds"]
        found.append(Table("A pick", header, [["CPU (us)", *picks, *_summary(ratios)]]))
    return found


def _ratio(results: Results, figure: str) -> list[str]:
    """One replica of ours, to the Go picker whose median is better, round by round."""
    samples = results.samples[figure]
    choose = max if figure.endswith("ceiling") else min
    better = choose((name for name in (GIE, LLM_D) if name in samples), key=lambda n: median(samples[n]))
    return (
        _summary(results.paired(figure, OURS, better, operator.truediv)) if all(samples[better]) else ["", ""]
    )


def _summary(ratios: list[float]) -> list[str]:
    return [f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
