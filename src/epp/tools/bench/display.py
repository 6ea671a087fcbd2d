"""A results document as tables and plots."""

import math
from collections.abc import Callable

from epp.tools.bench.results import Json
from epp.tools.sim.report import Plot, Table, percent, seconds


def _count(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"


_COLUMNS: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "requests": ("Requests", _count),
    "errors": ("Errors", _count),
    "ttft_mean": ("TTFT mean", seconds),
    "ttft_p50": ("p50", seconds),
    "ttft_p90": ("p90", seconds),
    "ttft_p99": ("p99", seconds),
    "tpot_mean": ("TPOT mean", seconds),
    "tpot_p90": ("p90", seconds),
    "output_tokens_per_second": ("Tokens/s", _count),
    "hit_ratio": ("Cache hits", percent),
    "late_p99": ("Late p99", seconds),
}
_BY_STAGE = (
    ("Mean time to first token", "ttft_mean", "ms", 1000),
    ("p90 time to first token", "ttft_p90", "ms", 1000),
    ("Mean time per output token", "tpot_mean", "ms", 1000),
    ("Throughput", "output_tokens_per_second", "output tokens a second", 1),
    ("Prompt tokens found in the cache", "hit_ratio", "%", 100),
    ("Failed requests", "errors", "requests", 1),
)


def title(results: Json) -> str:
    pool = results["simulated"]
    where = f" on {pool['replicas']} simulated {pool['engine']} servers" if pool else ""
    return f"{results['workload']}{where}, seed {results['seed']}"


def verdict(results: Json) -> list[str]:
    passed = "Passed: every request arrived intact"
    if results["baseline"]:
        passed += f", and nothing is over {results['tolerance'] * 100:g}% slower than {results['baseline']}"
    warnings = [f"Warning: {warning}." for warning in results["warnings"]]
    return warnings + ([f"FAILED: {failure}." for failure in results["failures"]] or [f"{passed}."])


def tables(results: Json) -> list[Table]:
    """By stage, if there are several, and then the whole run."""

    def cells(summary: Json) -> list[str]:
        return [show(summary[key]) for key, (_, show) in _COLUMNS.items()]

    header, targets = [heading for heading, _ in _COLUMNS.values()], results["targets"].items()
    by_stage = [
        [name, str(index + 1), f"{stage['rate']:.3g}", *cells(target["stages"][index])]
        for index, stage in enumerate(results["stages"])
        for name, target in targets
    ]
    whole = Table(title(results), ["Target", *header], [[name, *cells(t["overall"])] for name, t in targets])
    staged = Table("By stage", ["Target", "Stage", "Rate", *header], by_stage)
    return [staged, whole] if len(results["stages"]) > 1 else [whole]


def plots(results: Json) -> list[Plot]:
    targets, rates = results["targets"].items(), [stage["rate"] for stage in results["stages"]]
    curves = {
        name: (ms := [value * 1000 for value in target["ttft_percentiles"]], range(len(ms)))
        for name, target in targets
    }
    drawn = [Plot("Time to first token", "ms", "% of requests as fast or faster", curves, log_x=True)]
    if not any(xs for xs, _ in curves.values()):
        return []
    # Upstream's profiles open with a warm-up at a rate that comes again; a line must not double back.
    shown = [i for i, rate in enumerate(rates) if rate < min(rates[i + 1 :], default=math.inf)]
    if len(shown) > 1 and shown[0] <= 1:
        axis, xs = "requests a second", [rates[i] for i in shown]
    else:
        shown = list(range(len(rates)))
        axis, xs = "stage", [i + 1 for i in shown]
    for heading, key, unit, factor in _BY_STAGE:
        lines = {
            name: (xs, [math.nan if (v := target["stages"][i][key]) is None else v * factor for i in shown])
            for name, target in targets
        }
        if len(xs) > 1 and any(y > 0 for _, ys in lines.values() for y in ys):
            drawn.append(Plot(heading, axis, unit, lines, log_y=key.startswith("ttft")))
    return drawn
