"""What each part of the default policy is worth, and how much it needs its scrapes."""

import math
from dataclasses import replace
from unittest.mock import patch

from benchmarks.routing.lab import SEEDS, TRACED, show
from epp.plugins.cost import prefill_queue, slowdown
from epp.plugins.cost.prediction import TERMS
from epp.plugins.cost.scorer import CostScorer
from epp.tools.sim.policies import EVERY_50_MS, POLICIES

_TUNING_SEEDS = (0,)
"""Whether a term stays is a choice of design, so it is not made on the seeds that judge the design."""
_REQUESTS = 4000
_CASES = {
    "conversation": ("conversation", 3.5, {}),
    "mixed-speeds": ("mixed-speeds", 1.8, {}),
    "prefill-heavy": ("prefill-heavy", 6.8, {}),
    "shared-prompts": ("shared-prompts", 18.5, {}),
    "agent-sessions": ("agent-sessions", 12.0, {}),
    "full-memory": ("conversation", 5.3, {}),
    "bypassed": ("prefill-heavy", 8.0, {"bypass": 0.3}),
    "adapters": ("adapters", 16.0, {}),
}
_PATCHES = {
    "stretch of decode": (prefill_queue, "_BUSY_WINDOW_S"),
    "each endpoint's speed": (slowdown, "_NOISE"),
}


def _leaving_out(part):
    """A context in which the default policy lacks one part."""
    if part in _PATCHES:
        return patch.object(*_PATCHES[part], math.inf)
    score = CostScorer.score

    def score_without(self, request, endpoints):
        kept = (column for name, column in score(self, request, endpoints).terms.items() if name != part)
        costs = [*map(sum, zip(*kept, strict=True))]
        least = min(costs)
        return [(least + 1e-3) / (cost + 1e-3) for cost in costs]

    return patch.object(CostScorer, "score", score_without)


def _change(run, base):
    return " / ".join(f"{round(100 * (run[name] / base[name] - 1)):+d}" for name in ("strain", "ttft_mean"))


def ablation(lab):
    cases = {name: case for name, case in _CASES.items() if lab.trace or case[0] not in TRACED}
    rows = {part: [part if part in _PATCHES else f"`{part}`"] for part in (*TERMS, "adapter", *_PATCHES)}
    for name, (case, rate, changes) in cases.items():

        def run(part, name=name, case=case, rate=rate, changes=changes):
            label = f"default-without/{part}/{name}"
            return lab.mean(
                case, label, _TUNING_SEEDS, rate, contender=POLICIES["default"], requests=_REQUESTS, **changes
            )

        base = run("nothing")
        for part, row in rows.items():
            if part == "adapter" and case != "adapters":
                row.append("")
                continue
            with _leaving_out(part):
                row.append(_change(run(part), base))
    show("Without one part: change in strain / mean TTFT, %", ["Without", *cases], rows.values())


_PACINGS = {
    "Every 50 ms": EVERY_50_MS,
    "Paced": None,
}


def pacing(lab):
    rows = []
    for case, rate, replicas, bypass in (
        ("conversation", 3.5, 8, 0),
        ("prefill-heavy", 8.0, 8, 0.3),
        ("prefill-heavy", 85.0, 100, 0),
        ("prefill-heavy", 85.0, 100, 0.2),
        ("agent-sessions", 140.0, 100, 0),
    ):
        if case in TRACED and not lab.trace:
            continue
        row = [case, replicas, f"{rate:g}", f"{bypass:.0%}"]
        for name, pace in _PACINGS.items():
            label = f"default-pacing/{name}/{replicas}-{bypass}"
            options = {"requests": _REQUESTS, "replicas": replicas, "bypass": bypass}
            run = lab.mean(
                case, label, SEEDS[:1], rate, contender=replace(POLICIES["default"], pacing=pace), **options
            )
            row.append(f"{run['ttft_mean']:.3f} / {run['strain']:.2f}")
        rows.append(row)
    show(
        "By pace of scraping: mean TTFT, s / strain",
        ["Workload", "Replicas", "Rate", "Bypass", *_PACINGS],
        rows,
    )
