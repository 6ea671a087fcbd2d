"""A recorded decision as JSON: every candidate, what became of it, and why the pick won."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from epp.admin.history import Entry, Run
from epp.core.types import Endpoint

Json = dict[str, Any]

FORMAT_VERSION = 1
"""Of all that is under /api/."""
SUBSET_HINT = "subset-hint"
VISIBLE = 0.0005
"""Half of the last digit that is shown, of a score or of a cost in seconds."""
MEANINGS = {
    "backlog": "prompts ahead of it",
    "queue": "other waiting requests",
    "prefill": "reading its prompt",
    "lost_hit": "cache hit given up",
    "stall": "pausing other answers",
    "crowding": "slowing other answers",
    "decode": "writing its answer",
    "memory_wait": "KV cache is full",
    "unseen": "no fresh metrics",
    "adapter": "loading its LoRA",
}


def figure(value: float | None, digits: int = 5) -> float | None:
    """JSON has no infinity, and a plugin's terms may."""
    return round(value, digits) if value is not None and math.isfinite(value) else None


def summary(entry: Entry, now: float) -> Json:
    entry.catch_up()
    return {
        "id": entry.id,
        "serial": entry.serial,
        "time": round(time.time() - (now - entry.decided), 3),
        "path": entry.path,
        "api": entry.api or None,
        "model": entry.model,
        "target_model": entry.target_model,
        "rule": entry.rule or None,
        "priority": entry.priority,
        "state": entry.state,
        "status": entry.status or None,
        "error": entry.error,
        "endpoint": _named(entry.targets[0]) if entry.targets else None,
        "served": entry.served,
        "moved": entry.moved,
        "wait_seconds": figure(entry.decided - entry.arrived),
        "schedule_seconds": figure(entry.schedule_seconds, 6),
        "duration_seconds": None if entry.ended is None else figure(entry.ended - entry.arrived),
        "ttft_seconds": {"predicted": figure(entry.predicted_ttft), "actual": figure(entry.ttft)},
        "cached_tokens": {"predicted": figure(entry.predicted_cached, 0), "actual": entry.cached_tokens},
        "prompt_tokens": entry.prompt_tokens,
        "output_tokens": entry.output_tokens,
        "plugin_faults": list(entry.faults),
    }


def detail(entry: Entry, now: float) -> Json:
    """Each profile's `candidates` is an iterator, since a large pool's are written a few at a time."""
    return summary(entry, now) | {
        "fallbacks": [_named(endpoint) for endpoint in entry.targets[1:]],
        "stages": {stage: _named(endpoint) for stage, endpoint in entry.stages},
        "profiles": None
        if entry.runs is None
        else [profile(run, entry.excluded, entry.pool) for run in entry.runs],
    }


@dataclass(frozen=True, slots=True)
class _Figures:
    """Each column lines up with the run's `scored`."""

    totals: list[float]
    scores: dict[str, Sequence[float]]
    terms: dict[str, Sequence[float]]
    facts: dict[str, Sequence[float]]

    def cost(self, at: int) -> float:
        return sum(column[at] for column in self.terms.values())


def _unpack(run: Run) -> _Figures:
    values, size = memoryview(run.figures).cast("f"), len(run.scored)
    columns = (values[start : start + size].tolist() for start in range(0, len(values), size or 1))
    figures = _Figures([0.0] * size, {}, {}, {})
    for scorer, weight, terms, facts in run.scorers:
        scores = figures.scores[scorer] = next(columns)
        figures.totals[:] = [
            total + weight * score for total, score in zip(figures.totals, scores, strict=True)
        ]
        for found, names in (figures.terms, terms), (figures.facts, facts):
            for name in names:
                found[f"{scorer}.{name}" if name in found else str(name)] = next(columns)
    return figures


def profile(
    run: Run, excluded: Sequence[tuple[str, Sequence[Endpoint]]], pool: Sequence[Endpoint] = ()
) -> Json:
    figures = _unpack(run)
    # A cost explains the pick only if no other scorer had a say.
    by_cost = len(run.scorers) == 1 and bool(figures.terms)
    return {
        "name": run.profile,
        "basis": "cost" if by_cost else "score",
        "why": _why(run, figures, by_cost),
        "scorers": [{"name": name, "weight": weight} for name, weight, _, _ in run.scorers],
        "terms": [{"name": name, "meaning": MEANINGS.get(name)} for name in figures.terms],
        "candidates": chain(_scored(run, figures), _unscored(run, [*run.dropped, *excluded], pool)),
    }


def _scored(run: Run, figures: _Figures) -> Iterator[Json]:
    """The picks, then the rest from best to worst."""
    ranks = {endpoint: rank for rank, endpoint in enumerate(run.picked, 1)}
    order = sorted(
        range(len(run.scored)), key=lambda i: (ranks.get(run.scored[i], math.inf), -figures.totals[i])
    )
    for at in order:
        yield _named(run.scored[at]) | {
            "pick": ranks.get(run.scored[at]),
            "filtered_by": None,
            "total": figure(figures.totals[at]),
            "scores": {name: figure(column[at]) for name, column in figures.scores.items()},
            "cost_seconds": figure(figures.cost(at)) if figures.terms else None,
            "terms": {name: figure(column[at]) for name, column in figures.terms.items()},
            "facts": {name: figure(column[at]) for name, column in figures.facts.items()},
        }


def _unscored(
    run: Run, dropped: list[tuple[str, Sequence[Endpoint]]], pool: Sequence[Endpoint]
) -> Iterator[Json]:
    if offered := set(run.scored).union(*(endpoints for _, endpoints in dropped)):
        dropped.append((SUBSET_HINT, [endpoint for endpoint in pool if endpoint not in offered]))
    unscored: Json = {
        "pick": None,
        "total": None,
        "scores": {},
        "cost_seconds": None,
        "terms": {},
        "facts": {},
    }
    for culprit, endpoints in dropped:
        for endpoint in endpoints:
            yield _named(endpoint) | {"filtered_by": culprit} | unscored


def _why(run: Run, figures: _Figures, by_cost: bool) -> str:
    """Sets the pick against the best of those that it beat."""
    if not run.picked:
        return (
            f"no endpoint passed {run.dropped[-1][0]}."
            if run.dropped and not run.scored
            else "none was picked."
        )
    if len(run.scored) == 1:
        return "no other was left."
    if not run.scorers:
        return "nothing was scored."
    if by_cost:
        parts = {name: (-1.0, column) for name, column in figures.terms.items()}
        merits: Sequence[float] = [-sum(row) for row in zip(*figures.terms.values(), strict=True)]
    else:
        parts = {name: (weight, figures.scores[name]) for name, weight, _, _ in run.scorers}
        merits = figures.totals
    mine = run.scored.index(run.picked[0])
    leads = [merits[mine] - merit for merit in merits]
    if min(leads) <= -VISIBLE:
        return "the config's picker does not always take the best."
    beaten = [at for at, lead in enumerate(leads) if lead >= VISIBLE]
    if not beaten:
        return "it is a tie, so any will do."
    rival = min(beaten, key=leads.__getitem__)
    gains = {name: weight * (column[mine] - column[rival]) for name, (weight, column) in parts.items()}
    part = max(gains, key=gains.__getitem__)
    lead = f"{leads[rival] * 1000:,.0f} ms" if by_cost else f"{leads[rival]:.3f}"
    tied = len(leads) - len(beaten) - 1
    tie = f"ties with {tied} other{'s' * (tied > 1)}; " if tied else ""
    return f"{tie}beats {run.scored[rival].name} by {lead}, mainly on {part}."


def _named(endpoint: Endpoint) -> Json:
    return {"name": endpoint.name, "address": endpoint.address}
