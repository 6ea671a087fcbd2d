"""The results of a benchmark as a JSON document, and the verdict on them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from epp.tools.bench.client import Result
from epp.tools.bench.plan import Plan
from epp.tools.bench.run import Run
from epp.tools.sim.report import seconds
from epp.tools.sim.stats import percentile, summarize

Json = dict[str, Any]

VERSION = 1
_JUDGED = {"ttft_mean": "mean TTFT", "ttft_p90": "p90 TTFT", "tpot_mean": "mean TPOT"}
_TRUSTED_LATENESS = 0.1
"""The client's p90 lateness, as a share of the median TTFT, beyond which it distorts the results."""


def document(runs: Sequence[Run], setup: Json, baseline: str | None, tolerance: float) -> Json:
    plan = runs[0].plan
    targets = {run.target.name: _target(run) for run in runs}
    return {
        "version": VERSION,
        "workload": plan.name,
        **setup,
        "stages": [asdict(stage) for stage in plan.stages],
        "ttft_limit": plan.ttft_limit,
        "tpot_limit": plan.tpot_limit,
        "baseline": baseline,
        "tolerance": tolerance,
        "targets": targets,
        "warnings": list(_warnings(targets)),
        "failures": list(failures(targets, baseline, tolerance)),
    }


def _target(run: Run) -> Json:
    ttfts = sorted(ttft for result in run.results if (ttft := result.sample.ttft) is not None)
    return {
        "model": run.target.model,
        "tokens_per_word": run.tokens_per_word,
        "overall": _summary(run.results, run.plan),
        "stages": list(_stages(run)),
        "ttft_percentiles": [percentile(ttfts, rank / 100) for rank in range(101)] if ttfts else [],
    }


def _stages(run: Run) -> Iterator[Json]:
    """Latencies are those of the requests sent in a stage; throughput is what arrived during it."""
    end = run.start
    for index, stage in enumerate(run.plan.stages):
        begin, end = end, end + stage.seconds
        requests, tokens = 0, 0.0
        for result in run.results:
            first, last = result.sample.first_token, result.sample.ended
            if first is not None and last is not None and first < end and last >= begin:
                share = (min(last, end) - max(first, begin)) / (last - first) if last > first else 1
                tokens += share * result.sample.output_tokens
                requests += last < end
        yield _summary([result for result in run.results if result.stage == index], run.plan) | {
            "requests_per_second": requests / stage.seconds,
            "output_tokens_per_second": tokens / stage.seconds,
        }


def _summary(results: Sequence[Result], plan: Plan) -> Json:
    summary: Json = summarize([result.sample for result in results], plan.ttft_limit, plan.tpot_limit)
    if not any(result.reports_cache for result in results):
        summary["hit_ratio"] = None
    late = sorted(result.late for result in results)
    for name, share in (("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)):
        summary[f"late_{name}"] = percentile(late, share) if late else None
    summary["error_kinds"] = dict(Counter(result.error for result in results if result.error).most_common())
    return summary


def _warnings(targets: Mapping[str, Json]) -> Iterator[str]:
    for name, target in targets.items():
        late, ttft = target["overall"]["late_p90"], target["overall"]["ttft_p50"]
        if ttft and late > _TRUSTED_LATENESS * ttft:
            yield (
                f"{name}: the client sent a tenth of its requests over {seconds(late)} late, against a "
                f"median TTFT of {seconds(ttft)}; lower the rate or use a quieter machine"
            )


def failures(targets: Mapping[str, Json], baseline: str | None, tolerance: float) -> Iterator[str]:
    """Every request must arrive intact, and no target may be slower than the baseline by over `tolerance`."""
    for name, target in targets.items():
        own = target["overall"]
        if own["errors"]:
            kinds = ", ".join(f"{kind}: {count}" for kind, count in own["error_kinds"].items())
            yield f"{name}: {own['errors']} of {own['requests']} requests failed ({kinds})"
        if baseline is None:
            continue
        for key, title in _JUDGED.items():
            value, base = own[key], targets[baseline]["overall"][key]
            if value and base and value > base * (1 + tolerance):
                yield (
                    f"{name}: {title} is {seconds(value)}, {value / base - 1:.1%} above {baseline}'s "
                    f"{seconds(base)}; the tolerance is {tolerance * 100:g}%"
                )
