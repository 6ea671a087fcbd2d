"""The default policy against every peer."""

from statistics import geometric_mean

from benchmarks.routing.lab import LOOSE, PEERS, SEEDS, show
from epp.tools.sim.policies import POLICIES


def _goodputs(lab, title, seeds, slack):
    """Returns the default's ratios to GIE's and to the best peer's, and each case's capacity."""
    found = {case: {p: lab.goodput(case, p, seeds, slack) for p in POLICIES} for case in lab.cases}
    to_gie = [row["default"] / row["gie"] for row in found.values()]
    to_best = [row["default"] / max(row[peer] for peer in PEERS) for row in found.values()]
    rows = [[f"`{policy}`", *(row[policy] for row in found.values()), ""] for policy in POLICIES]
    rows.append(["default / GIE", *to_gie, geometric_mean(to_gie)])
    rows.append(["default / best peer", *(f"{r:.3f}" for r in (*to_best, geometric_mean(to_best)))])
    show(title, ["Policy", *lab.cases, "Geometric mean"], rows)
    return to_gie, to_best, {case: max(row.values()) for case, row in found.items()}


def _latencies(lab, rates, responses, metrics):
    """Returns each metric's geometric mean ratio to GIE's and to the best peer's.

    No peer is run again without streaming: GIE's and llm-d's scorers do not watch responses, and the
    others are proxies, which are always shown first tokens.
    """
    label = "default" if responses == "streamed" else f"default-{responses}"
    rows, ratios = [], {metric: [] for metric in metrics}
    for case, rate in rates.items():
        ours = lab.mean(case, label, SEEDS, rate, contender=POLICIES["default"], responses=responses)
        theirs = {peer: lab.mean(case, peer, SEEDS, rate) for peer in PEERS}
        for metric in metrics:
            best = min(run[metric] for run in theirs.values())
            ratios[metric].append((ours[metric] / theirs["gie"][metric], ours[metric] / best))
        cells = ("{:.2f} / {:.2f}".format(*ratios[metric][-1]) for metric in metrics)
        rows.append([case, f"{rate:g}", f"{ours['ttft_mean']:.3f}", *cells])
    means = {metric: [*map(geometric_mean, zip(*pairs, strict=True))] for metric, pairs in ratios.items()}
    rows.append(["Geometric mean", "", "", *("{:.3f} / {:.3f}".format(*means[metric]) for metric in metrics)])
    title = f"At 90% of capacity, {responses} responses: default / GIE and default / best peer"
    show(title, ["Workload", "Rate", "Our mean TTFT, s", *metrics], rows)
    return means


def strict(lab):
    """Returns whether every target was met."""
    to_gie, to_best, capacity = _goodputs(lab, "Goodput under strict limits", SEEDS, 1)
    rates = {case: float(f"{0.9 * rate:.3g}") for case, rate in capacity.items()}
    metrics = ["ttft_mean", "ttft_p50", "ttft_p99", "tpot_p90", "latency_mean"]
    ttft = _latencies(lab, rates, "streamed", metrics)["ttft_mean"]
    latency = _latencies(lab, rates, "whole", ["ttft_mean", "ttft_p99", "latency_mean"])["latency_mean"]
    _latencies(lab, rates, "hidden", ["ttft_mean", "ttft_p99", "latency_mean"])
    targets = [
        ("Goodput / GIE", geometric_mean(to_gie), 1.4, "more"),
        ("Goodput / best peer", geometric_mean(to_best), 1.05, "more"),
        ("Goodput / best peer, worst workload", min(to_best), 0.98, "more"),
        ("Mean TTFT / GIE", ttft[0], 0.7, "less"),
        ("Mean TTFT / best peer", ttft[1], 1.0, "less"),
        ("Non-streaming mean latency / GIE", latency[0], 1.0, "less"),
        ("Non-streaming mean latency / best peer", latency[1], 1.05, "less"),
    ]
    rows = [
        [name, f"{value:.3f}", f"{goal} or {way}", value >= goal if way == "more" else value <= goal]
        for name, value, goal, way in targets
    ]
    show("Targets", ["Measure", "Simulated", "Target", "Met"], rows)
    return all(row[-1] for row in rows)


def loose(lab):
    _goodputs(lab, "Goodput under loose limits", SEEDS[:1], LOOSE)
