"""Turns saved runs into tables."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean, median

from benchmarks.peers.compare import FIGURES, Ratio, Standings, geometric_mean_of
from benchmarks.peers.configs import PEERS
from benchmarks.peers.engines import ENGINES
from benchmarks.peers.results import Run
from benchmarks.peers.workloads import WORKLOADS
from epp.tools.sim.report import Table, percent, seconds
from epp.tools.sim.stats import percentile


def tables(runs: Sequence[Run]) -> Iterator[Table]:
    for engine in ENGINES:
        if not (on_engine := [run for run in runs if run.case.engine == engine]):
            continue
        yield _grid(f"{engine}: mean TTFT, s (seeds)", on_engine, _mean_ttft)
        yield _grid(f"{engine}: mean latency, s", on_engine, lambda cell: f"{_mean(cell, 'latency_s'):.3f}")
        yield _grid(f"{engine}: failed requests, each counted above as a timeout", on_engine, _failures)
        yield _grid(f"{engine}: cache hits", on_engine, _hits)
        ours = [router for router in _routers(on_engine) if router not in PEERS]
        for router in ours:
            yield _against_best(f"{engine}: {router} / the best peer (range over seeds)", on_engine, router)
        if ours:
            yield _predictions(engine, on_engine, ours)
    yield _conditions(runs)


def warnings(runs: Sequence[Run]) -> list[str]:
    """A sentence for each run that the machine spoiled."""
    return [
        f"* Spoiled: {run.router} on {run.case}: {'; '.join(faults)}."
        for run in runs
        if (faults := run.conditions.faults())
    ]


def _mark(runs: Iterable[Run]) -> str:
    return "*" if any(run.conditions.faults() for run in runs) else ""


def _routers(runs: Sequence[Run]) -> list[str]:
    names = {run.router for run in runs}
    return [*sorted(names - set(PEERS)), *(peer for peer in PEERS if peer in names)]


def _by_workload(runs: Sequence[Run]) -> dict[str, list[Run]]:
    groups = {name: [run for run in runs if run.case.workload == name] for name in WORKLOADS}
    return {name: group for name, group in groups.items() if group}


def _grid(title: str, runs: Sequence[Run], show: Callable[[Sequence[Run]], str]) -> Table:
    routers, rows = _routers(runs), []
    for workload, group in _by_workload(runs).items():
        cells = ([run for run in group if run.router == router] for router in routers)
        rows.append([workload, *(show(cell) + _mark(cell) if cell else "-" for cell in cells)])
    return Table(title, ["Workload", *routers], rows)


def _mean(runs: Sequence[Run], figure: str) -> float:
    return fmean(run.mean(figure) for run in runs)


def _mean_ttft(runs: Sequence[Run]) -> str:
    return f"{_mean(runs, 'ttft_s'):.3f} ({len(runs)})"


def _failures(runs: Sequence[Run]) -> str:
    errors = Counter(answer.error for run in runs for answer in run.answers if answer.error)
    if not errors:
        return "0"
    return f"{errors.total()}/{sum(len(run.answers) for run in runs)} ({errors.most_common(1)[0][0]})"


def _hits(runs: Sequence[Run]) -> str:
    served = [answer for run in runs for answer in run.answers if not answer.error]
    tokens = sum(answer.prompt_tokens for answer in served)
    return percent(sum(answer.cached_tokens for answer in served) / tokens if tokens else None)


def _ratio(ratio: Ratio) -> str:
    values = ratio.by_seed.values()
    spread = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{ratio.overall:.3f}{spread}"


def _against_best(title: str, runs: Sequence[Run], router: str) -> Table:
    ratios: dict[str, list[Ratio]] = {figure: [] for figure in FIGURES}
    rows = []
    for workload, group in _by_workload(runs).items():
        row = [workload]
        for figure in FIGURES:
            standings = Standings(group, figure)
            if ratio := standings.against_best(router):
                ratios[figure].append(ratio)
                peer = standings.best_peer()
                mark = _mark(run for run in group if run.router in (router, peer))
                row += [_ratio(ratio) + mark, f"{peer} ({len(ratio.by_seed)})"]
            else:
                row += ["-", "-"]
        rows.append(row)
    if all(ratios.values()):
        means = [(_ratio(geometric_mean_of(found)), f"of {len(found)}") for found in ratios.values()]
        rows.append(["geometric mean", *(cell for pair in means for cell in pair)])
    header = ["Workload", *(cell for name in FIGURES.values() for cell in (f"Mean {name}", "Peer (seeds)"))]
    return Table(title, header, rows)


def _predictions(engine: str, runs: Sequence[Run], routers: Sequence[str]) -> Table:
    slots = ENGINES[engine].slots
    states: dict[str, Callable[[int], bool]] = {
        "Quiet pod": lambda others: others < slots / 2,
        "Between": lambda others: slots / 2 <= others < slots,
        "Full pod": lambda others: others >= slots,
    }
    rows = []
    for router in routers:
        own = [run for run in runs if run.router == router]
        for workload, group in (_by_workload(own) | {"all": own}).items():
            cells = (_prediction_ratios(group, matches) for matches in states.values())
            rows.append([f"{router}, {workload}", *cells])
    return Table(f"{engine}: predicted / actual TTFT, median (quartiles; picks)", ["", *states], rows)


def _prediction_ratios(runs: Sequence[Run], matches: Callable[[int], bool]) -> str:
    picks = [pick for run in runs for pick in run.predictions if matches(pick.others)]
    if not (ratios := sorted(pick.predicted_ttft_s / pick.actual_ttft_s for pick in picks)):
        return "-"
    return f"{median(ratios):.2f} ({percentile(ratios, 0.25):.2f} to {percentile(ratios, 0.75):.2f}; {len(ratios)})"


def _conditions(runs: Sequence[Run]) -> Table:
    parts, rows = list(runs[0].conditions.cores), []
    for router in _routers(runs):
        seen = [run.conditions for run in runs if run.router == router]
        added_s = [each.added_s for each in seen if each.added_s is not None]
        rows.append(
            [
                router,
                f"{sum(bool(each.faults()) for each in seen)}/{len(seen)}",
                percent(max(each.busy for each in seen)),
                seconds(max(each.late_p99_s for each in seen)),
                seconds(fmean(added_s) if added_s else None),
                *(f"{fmean(each.cores[part] for each in seen):.3f}" for part in parts),
            ]
        )
    header = ["Router", "Spoiled", "Machine busy, worst", "Late p99, worst", "TTFT outside pods"]
    return Table("The machine", [*header, *(f"Cores: {part}" for part in parts)], rows)
