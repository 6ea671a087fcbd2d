"""The search's figures and tables."""

import math
from statistics import geometric_mean

from benchmarks.regret.lab import BASELINES, OURS
from benchmarks.routing.lab import show
from epp.tools.sim.regret.cases import PLAIN
from epp.tools.sim.regret.ranges import RANGES, TIMEOUT_S
from epp.tools.sim.regret.scoring import PEERS

_WORST_RATIO, _NEAR_RATIO, _NEAR_SHARE, _EXCESS_FAILED = 1.10, 1.05, 0.02, 0.02


def _spread(ratios):
    return {
        "geometric_mean": geometric_mean(ratios),
        "worst": max(ratios),
        "share_over_1.05": sum(ratio > _NEAR_RATIO for ratio in ratios) / len(ratios),
        "share_over_1.10": sum(ratio > _WORST_RATIO for ratio in ratios) / len(ratios),
    }


def _regret(row):
    return max(row["ratios"][peer] for peer in BASELINES)


def figures(rows):
    latency = {peer: _spread([row["ratios"][peer] for row in rows]) for peer in PEERS}
    latency["either-baseline"] = _spread([_regret(row) for row in rows])
    latency["either-baseline, first draws only"] = _spread([_regret(row["first_draw"]) for row in rows])
    redrawn = [row["control_ratio"] for row in rows if row["draws"] > 1]
    excess = [row["excess_failed"] for row in rows]
    met = max(excess) <= _EXCESS_FAILED and all(
        latency[peer]["worst"] <= _WORST_RATIO and latency[peer]["share_over_1.05"] <= _NEAR_SHARE
        for peer in BASELINES
    )
    return {
        "cases": len(rows),
        "timeout_s": TIMEOUT_S,
        "latency": latency,
        "control": _spread([row["first_draw"]["control_ratio"] for row in rows]),
        "redrawn_cases": len(redrawn),
        "redrawn_control": _spread(redrawn) if redrawn else None,
        "worst_excess_failed": max(excess),
        "share_with_excess_failed": sum(each > _EXCESS_FAILED for each in excess) / len(rows),
        "plugin_faults": sum(row["results"][OURS]["plugin_faults"] for row in rows),
        "targets_met": met,
    }


def _oddities(traits):
    return " ".join(f"{trait}={value}" for trait, value in traits.items() if PLAIN[trait] != value)


def _show_cases(title, rows):
    header = ["Seed", "Draws", *PEERS, "Control", "Failed", "Under round robin", "Traits that are not plain"]
    lines = [
        [
            row["seed"],
            row["draws"],
            *row["ratios"].values(),
            row["control_ratio"],
            *(f"{row['failed'][name]:.1%}" for name in (OURS, "round-robin")),
            _oddities(row["traits"]),
        ]
        for row in rows
    ]
    show(title, header, lines)


def _cells(spread):
    shares = (f"{spread[key]:.1%}" for key in ("share_over_1.05", "share_over_1.10"))
    return [spread["geometric_mean"], spread["worst"], *shares]


def show_search(rows, worst):
    for title, key in (
        ("The worst against round robin or least-request", _regret),
        ("The worst against LMetric", lambda row: row["ratios"]["lmetric"]),
        ("The most failures beyond round robin's", lambda row: row["excess_failed"]),
    ):
        _show_cases(title, sorted(rows, key=key, reverse=True)[:worst])
    columns, lines = ["Geometric mean", "Worst", "Over 1.05", "Over 1.10"], []
    for trait, values in RANGES.items():
        for value in values:
            if group := [row for row in rows if row["traits"].get(trait) == value]:
                found = figures(group)
                lmetric, excess = found["latency"]["lmetric"], f"{100 * found['worst_excess_failed']:+.1f}"
                cells = _cells(found["latency"]["either-baseline"])
                lines.append([f"{trait}={value}", len(group), *cells, lmetric["geometric_mean"], excess])
    header = ["Trait", "Cases", *columns, "Against LMetric", "Most excess failures, points"]
    show("By trait, against the better of round robin and least-request", header, lines)

    found = figures(rows)
    lines = [[name, *_cells(spread)] for name, spread in found["latency"].items()]
    lines.append(["Noise: least-request against itself, first draws", *_cells(found["control"])])
    if found["redrawn_control"]:
        lines.append(
            [f"Noise in the {found['redrawn_cases']} redrawn cases", *_cells(found["redrawn_control"])]
        )
    title = f"Simulated mean latency in {len(rows)} cases, with {TIMEOUT_S:.0f} s for a failed request"
    show(title, ["Against", *columns], lines)
    print(
        f"\nFailures beyond round robin's: {100 * found['worst_excess_failed']:+.1f} points at worst, "
        f"and over 2 points in {found['share_with_excess_failed']:.1%} of cases."
    )
    if found["plugin_faults"]:
        print(f"Plugins raised in {found['plugin_faults']} calls, so this is not the policy as intended.")
    print("The targets are met." if found["targets_met"] else "A target is missed.")


def show_case(case, row):
    print(f"\nCase {case.seed}: " + " ".join(f"{trait}={value}" for trait, value in case.traits.items()))
    if clients := case.clients:
        print(
            f"{len(case.jobs)} requests from {clients.count} clients, who join over {clients.joining_s:.0f} s."
        )
    else:
        print(f"{len(case.jobs)} requests at {case.rate:.3g} a second.")
    for fault in case.setup.faults:
        until = f"until request {fault.end_job}" if fault.end_job else "on"
        if fault.duration_s < math.inf:
            until = f"for {fault.duration_s} s"
        limit = f" at {fault.limit} open requests" if "pressure" in case.traits["fault"] else ""
        print(
            f"From request {fault.first_job} {until}, each of replicas {fault.servers} {fault.trouble.value}{limit}."
        )
    if row["draws"] > 1:
        print(f"The ratios are over {row['draws']} draws of its requests, and the table shows the first.")
    lines = []
    for name, result in row["results"].items():
        parts = result["by_pod"] if name in (OURS, *PEERS) else {}
        for label, score in {f"**{name}**": result["score"], **parts}.items():
            times = [score[key] for key in ("latency_s", "served_latency_s", "ttft_s", "hit_ratio")]
            failures = ", ".join(f"{cause}: {count}" for cause, count in score["failures"].items())
            lines.append([label, score["requests"], *("-" if t is None else t for t in times), failures])
    header = ["Policy and pod", "Requests", "Latency, s", "Of the served", "TTFT, s", "Hits", "Failures"]
    ratios = ", ".join(f"{ratio:.3f} of {peer}" for peer, ratio in row["ratios"].items())
    ours = row["results"][OURS]
    show(
        f"Latency is {ratios}. Ejections: {ours['ejections']}. Plugin faults: {ours['plugin_faults']}.",
        header,
        lines,
    )
