"""A recorded decision as JSON: every candidate, what became of it, and why the pick won."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from epp.admin.history import Entry, Run
from epp.core.scheduler import SHORTLIST
from epp.core.types import Endpoint

Json = dict[str, Any]

FORMAT_VERSION = 1
"""The version of all the JSON under /api/."""
SUBSET_HINT = "subset-hint"
VISIBLE = 0.0005
"""The smallest score, or cost in seconds, that shows at three decimals."""
MEANINGS = {
    "backlog": "prompts ahead of it",
    "queue": "other waiting requests",
    "prefill": "reading its prompt",
    "cache_load": "hit on a slower tier",
    "lost_hit": "cache hit given up",
    "stall": "pausing other answers",
    "crowding": "slowing other answers",
    "decode": "writing its answer",
    "memory_wait": "KV cache is full",
    "load": "its requests, as times miss",
    "unseen": "no fresh metrics",
    "overdue": "first tokens are late",
    "adapter": "loading its LoRA",
    "late": "missing its own target",
    "harm": "making others miss theirs",
    "packing": "filling fewer pods",
    "transfer": "copying its KV cache",
}


def rounded(value: float | None, digits: int = 5) -> float | None:
    """Rounds for JSON. Infinity and NaN, which JSON lacks and a plugin may give, become None."""
    return round(value, digits) if value is not None and math.isfinite(value) else None


def summary(entry: Entry, now: float) -> Json:
    entry.refresh()
    return {
        "id": entry.id,
        "serial": entry.serial,
        "time": round(time.time() - (now - entry.decided), 3),
        "path": entry.path,
        "api": entry.api or None,
        "model": entry.model,
        "target_model": entry.target_model,
        "rule": entry.rule or None,
        "tenant": entry.tenant,
        "priority": entry.priority,
        "targets": {
            "ttft_seconds": rounded(entry.ttft_target),
            "tpot_seconds": rounded(entry.tpot_target),
            "met": entry.met_targets,
        },
        "state": entry.state,
        "status": entry.status or None,
        "error": entry.error,
        "endpoint": _named(entry.targets[0]) if entry.targets else None,
        "served": entry.served,
        "moved": entry.moved,
        "wait_seconds": rounded(entry.decided - entry.arrived),
        "schedule_seconds": rounded(entry.schedule_seconds, 6),
        "duration_seconds": None if entry.ended is None else rounded(entry.ended - entry.arrived),
        "ttft_seconds": {"predicted": rounded(entry.predicted_ttft), "actual": rounded(entry.ttft)},
        "cached_tokens": {"predicted": rounded(entry.predicted_cached, 0), "actual": entry.cached_tokens},
        "prompt_tokens": entry.prompt_tokens,
        "output_tokens": entry.output_tokens,
        "plugin_faults": list(entry.faults),
        "config": "main",
        "shadow": None,
        **(entry.trial or {}),
    }


def detail(entry: Entry, now: float) -> Json:
    """The summary with every candidate. `candidates` are iterators, so that a large pool is written in batches."""
    return summary(entry, now) | {
        "fallbacks": [_named(endpoint) for endpoint in entry.targets[1:]],
        "stages": {stage: _named(endpoint) for stage, endpoint in entry.stages},
        "profiles": None
        if entry.runs is None
        else [profile(run, entry.excluded, entry.pool) for run in entry.runs],
    }


@dataclass(frozen=True, slots=True)
class _Columns:
    """A run's scores, unpacked. Each column has one value for each of its `scored` endpoints."""

    totals: list[float]
    scores: dict[str, Sequence[float]]
    terms: dict[str, Sequence[float]]
    facts: dict[str, Sequence[float]]

    def cost(self, at: int) -> float:
        return sum(column[at] for column in self.terms.values())


def _unpack(run: Run) -> _Columns:
    values, size = memoryview(run.packed).cast("f"), len(run.scored)
    unread = (values[start : start + size].tolist() for start in range(0, len(values), size or 1))
    columns = _Columns([0.0] * size, {}, {}, {})
    for scorer, weight, terms, facts in run.scorers:
        scores = columns.scores[scorer] = next(unread)
        columns.totals[:] = [
            total + weight * score for total, score in zip(columns.totals, scores, strict=True)
        ]
        for found, names in (columns.terms, terms), (columns.facts, facts):
            for name in names:
                found[f"{scorer}.{name}" if name in found else str(name)] = next(unread)
    return columns


def profile(
    run: Run, excluded: Sequence[tuple[str, Sequence[Endpoint]]], pool: Sequence[Endpoint] = ()
) -> Json:
    columns = _unpack(run)
    # A cost explains the pick only if it came from the only scorer.
    by_cost = len(run.scorers) == 1 and bool(columns.terms)
    return {
        "name": run.profile,
        "basis": "cost" if by_cost else "score",
        "why": _why(run, columns, by_cost),
        "scorers": [{"name": name, "weight": weight} for name, weight, _, _ in run.scorers],
        "terms": [{"name": name, "meaning": MEANINGS.get(name)} for name in columns.terms],
        "not_shortlisted": len(_not_shortlisted(run, excluded)),
        "candidates": chain(_scored(run, columns), _unscored(run, [*run.dropped, *excluded], pool)),
    }


def _not_shortlisted(run: Run, excluded: Sequence[tuple[str, Sequence[Endpoint]]]) -> set[Endpoint]:
    """Endpoints that could have served, but were not scored, because the pool is large."""
    offered = {endpoint for reason, endpoints in excluded if reason == SHORTLIST for endpoint in endpoints}
    return offered.difference(run.scored, *(endpoints for _, endpoints in run.dropped))


def _scored(run: Run, columns: _Columns) -> Iterator[Json]:
    """The picks, then the rest from best to worst."""
    ranks = {endpoint: rank for rank, endpoint in enumerate(run.picked, 1)}
    order = sorted(
        range(len(run.scored)), key=lambda i: (ranks.get(run.scored[i], math.inf), -columns.totals[i])
    )
    for at in order:
        yield _named(run.scored[at]) | {
            "pick": ranks.get(run.scored[at]),
            "filtered_by": None,
            "total": rounded(columns.totals[at]),
            "scores": {name: rounded(column[at]) for name, column in columns.scores.items()},
            "cost_seconds": rounded(columns.cost(at)) if columns.terms else None,
            "terms": {name: rounded(column[at]) for name, column in columns.terms.items()},
            "facts": {name: rounded(column[at]) for name, column in columns.facts.items()},
        }


def _unscored(
    run: Run, dropped: list[tuple[str, Sequence[Endpoint]]], pool: Sequence[Endpoint]
) -> Iterator[Json]:
    listed = set(run.scored)
    if offered := listed.union(*(endpoints for _, endpoints in dropped)):
        dropped.append((SUBSET_HINT, [endpoint for endpoint in pool if endpoint not in offered]))
    unscored: Json = {
        "pick": None,
        "total": None,
        "scores": {},
        "cost_seconds": None,
        "terms": {},
        "facts": {},
    }
    for reason, endpoints in dropped:
        for endpoint in endpoints:
            if endpoint not in listed:
                listed.add(endpoint)
                yield _named(endpoint) | {"filtered_by": reason} | unscored


def _why(run: Run, columns: _Columns, by_cost: bool) -> str:
    """Explains the pick in a sentence, by comparing it with the runner-up."""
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
        parts = {name: (-1.0, column) for name, column in columns.terms.items()}
        totals: Sequence[float] = [-sum(row) for row in zip(*columns.terms.values(), strict=True)]
    else:
        parts = {name: (weight, columns.scores[name]) for name, weight, _, _ in run.scorers}
        totals = columns.totals
    picked = run.scored.index(run.picked[0])
    leads = [totals[picked] - total for total in totals]
    if min(leads) <= -VISIBLE:
        return "the config's picker does not always take the best."
    beaten = [at for at, lead in enumerate(leads) if lead >= VISIBLE]
    if not beaten:
        return "it is a tie, so any will do."
    runner_up = min(beaten, key=leads.__getitem__)
    gains = {name: weight * (column[picked] - column[runner_up]) for name, (weight, column) in parts.items()}
    part = max(gains, key=gains.__getitem__)
    lead = f"{leads[runner_up] * 1000:,.0f} ms" if by_cost else f"{leads[runner_up]:.3f}"
    tied = len(leads) - len(beaten) - 1
    tie = f"ties with {tied} other{'s' * (tied > 1)}; " if tied else ""
    return f"{tie}beats {run.scored[runner_up].name} by {lead}, mainly on {part}."


def _named(endpoint: Endpoint) -> Json:
    return {"name": endpoint.name, "address": endpoint.address}
