"""What each part of the default policy is worth, and how much it needs its scrapes."""

import math
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

from benchmarks.routing.lab import SEEDS, TRACED, show
from epp.plugins.cost import endpoint_load as account
from epp.plugins.cost import speeds
from epp.plugins.cost.scorer import TERMS
from epp.tools.sim.policies import EVERY_50_MS, POLICIES, Contender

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
    "stretch of decode": (account, "_BUSY_MEMORY"),
    "each endpoint's speed": (speeds, "_NOISE"),
}


class _Without:
    def __init__(self, scorer, term):
        self._scorer, self._term = scorer, term

    def score(self, request, endpoints):
        terms = self._scorer.score(request, endpoints).terms
        costs = [
            *map(sum, zip(*(column for name, column in terms.items() if name != self._term), strict=True))
        ]
        least = min(costs)
        return [(least + 1e-3) / (cost + 1e-3) for cost in costs]


def _without(term):
    def build(context, engines):
        policy = POLICIES["default"].build(context, engines)
        ((name, profile),) = policy.scheduler.profiles.items()
        scorers = [replace(scorer, plugin=_Without(scorer.plugin, term)) for scorer in profile.scorers]
        scheduler = replace(policy.scheduler, profiles={name: replace(profile, scorers=scorers)})
        return replace(policy, scheduler=scheduler)

    return Contender(term, build)


def _change(run, base):
    return " / ".join(f"{round(100 * (run[name] / base[name] - 1)):+d}" for name in ("strain", "ttft_mean"))


def ablation(lab):
    cases = {name: case for name, case in _CASES.items() if lab.trace or case[0] not in TRACED}
    rows = {part: [part if part in _PATCHES else f"`{part}`"] for part in (*TERMS, "adapter", *_PATCHES)}
    for name, (case, rate, changes) in cases.items():

        def run(part, contender, name=name, case=case, rate=rate, changes=changes):
            label = f"default-without/{part}/{name}"
            return lab.mean(
                case, label, _TUNING_SEEDS, rate, contender=contender, requests=_REQUESTS, **changes
            )

        base = run("nothing", POLICIES["default"])
        for part, row in rows.items():
            if part == "adapter" and case != "adapters":
                row.append("")
                continue
            with patch.object(*_PATCHES[part], math.inf) if part in _PATCHES else nullcontext():
                row.append(_change(run(part, _without(part)), base))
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
