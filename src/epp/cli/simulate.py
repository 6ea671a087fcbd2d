"""`epp simulate`: try policies on a simulated pool, in virtual time."""

import argparse
import difflib
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args

from epp.cli.offline import add_report_flags, between, duration, factor, first_of_each_message, show_progress
from epp.core.errors import SetupError
from epp.tools.sim import report
from epp.tools.sim.comparison import Comparison, plots_by_size
from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES, EngineModel
from epp.tools.sim.engine_file import describe_engine, find_engine
from epp.tools.sim.experiment import TARGET
from epp.tools.sim.policies import POLICIES, find_policy
from epp.tools.sim.selection import assign_labels, select
from epp.tools.sim.setup import Responses, Setup, server_names
from epp.tools.sim.traces import read_trace
from epp.tools.sim.workloads import WORKLOADS, Workload, generate

_REPORT = Path("reports/simulate.html")
_DEFAULT_WORKLOAD = "agent-sessions"
_FEW_REQUESTS = 1000
_TRACE_RATE = 0.4
"""Requests a second for each replica, where a search on a trace begins."""


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    with first_of_each_message():
        comparisons = _compare(args)
    notes, tables = _notes(comparisons, args.engine), [each.table() for each in comparisons]
    if args.json:
        runs = [each.as_json() | {"engine": args.engine} for each in comparisons]
        print(json.dumps({"version": 1, "runs": runs} if runs[1:] else runs[0], indent=2))
    else:
        for table in tables:
            report.print_table(table)
        print(*notes, sep="\n")
    if args.report or not args.json:
        path, title = args.report or _REPORT, f"epp simulate: {comparisons[0].workload.name}"
        plots = plots_by_size(comparisons) if comparisons[1:] else comparisons[0].plots()
        drawn = report.write_html(path, title, notes, tables, plots)
        print(f"Wrote {path}." + ("" if drawn else f" {report.NO_PLOTS}"), file=sys.stderr)
    return 0


def _compare(args: argparse.Namespace) -> list[Comparison]:
    """One comparison for each size of pool. All get the same requests, by default those for the largest."""
    names = dict.fromkeys(filter(None, map(str.strip, args.policies.split(","))))
    if not names:
        raise SetupError(f"--policies names none; choose from {', '.join(POLICIES)}, or give config files")
    contenders, engine = [find_policy(name) for name in names], find_engine(args.engine)
    setups = [_setup(args, engine, replicas) for replicas in args.replicas]
    # The workloads' rates are for each server of the default engine, so count the pool in those.
    pool_size = max(sum(ENGINES[DEFAULT_ENGINE].prefill / each.prefill for each in s.engines) for s in setups)
    workload, default_rate, busy_rate = _workload(args, pool_size)
    workload = replace(
        workload,
        ttft_limit=args.ttft_limit or workload.ttft_limit,
        tpot_limit=args.tpot_limit or workload.tpot_limit,
    )
    if args.priorities:
        workload = workload.with_priorities(args.priorities, args.seed)
    comparisons = [Comparison(workload, setup, contenders, args.seed, show_progress) for setup in setups]
    if args.goodput:
        for comparison in comparisons:
            comparison.search(busy_rate * len(comparison.setup.engines) / max(args.replicas))
        found = [rate for each in comparisons for rate in each.goodputs.values() if rate < math.inf]
        if not args.rate:
            default_rate = 0.9 * max(found, default=0) or default_rate or busy_rate
    rate = default_rate
    if args.rate:
        rate = args.rate.value * ((default_rate or 0) if args.rate.relative else 1)
    if not rate:
        raise SetupError(
            f"every request of {args.trace} has the same timestamp; give --rate in requests a second"
        )
    for comparison in comparisons:
        comparison.measure(rate)
    return comparisons


def _setup(args: argparse.Namespace, engine: EngineModel, replicas: int) -> Setup:
    if args.slow_replicas > replicas:
        raise SetupError(f"--slow-replicas is more than the {replicas} replicas; lower it")
    engines = [engine] * (replicas - args.slow_replicas) + [engine.slowed(2)] * args.slow_replicas
    servers = server_names(replicas)
    labels, failing = assign_labels(args.labels, servers), select("--failing", args.failing, servers)
    return Setup(engines, args.responses, bypass=args.bypass, labels=labels, failing=failing)


def _workload(args: argparse.Namespace, pool_size: float) -> tuple[Workload, float | None, float]:
    """The workload, its rate if none is given, and a rate that should keep the pool busy."""
    if args.trace:
        trace = read_trace(args.trace)
        trace = replace(trace, records=trace.records[: args.requests])
        return trace.workload(args.seed), trace.rate, _TRACE_RATE * pool_size
    name = args.workload.strip().lower().replace("_", "-").replace(" ", "-")
    if name not in WORKLOADS:
        choices = ", ".join(difflib.get_close_matches(name, WORKLOADS, 1) or WORKLOADS)
        raise SetupError(f"unknown workload {args.workload!r}; try {choices}, or --trace FILE")
    rate = WORKLOADS[name].rate * pool_size
    return generate(name, args.seed, count=args.requests, replicas=max(args.replicas)), rate, rate


def _notes(comparisons: Sequence[Comparison], engine: str) -> list[str]:
    ttft, tpot = map(report.seconds, comparisons[0].limits)
    notes = [
        describe_engine(engine),
        f"The limits are {ttft} to the first token (TTFT) and {tpot} for each later one (TPOT).",
    ]
    if (count := len(comparisons[0].workload.jobs)) < _FEW_REQUESTS:
        notes.append(f"{count} requests are too few to show whether a queue keeps growing.")
    if goodputs := [rate for each in comparisons for rate in each.goodputs.values()]:
        notes.append(f"Goodput is the highest rate at which {TARGET:.0%} of requests meet both.")
    if 0 in goodputs:
        notes.append("A goodput of 0 means that no rate was low enough: raise --ttft-limit or --tpot-limit.")
    if math.inf in goodputs:
        notes.append("A goodput of - means that no rate was too high: the workload needs more requests.")
    for name, run in (item for each in comparisons for item in each.runs.items()):
        notes += [
            f"In {name}, the plugin {plugin} failed in {calls:,} of its calls ({point}), so that row does not "
            "show the config as intended."
            for (point, plugin, _), calls in run.plugin_faults.items()
        ]
    return notes


class _Rate(NamedTuple):
    value: float
    relative: bool
    """It multiplies the rate that would be used without it."""


def _rate(text: str) -> _Rate:
    relative = text.lower().endswith("x")
    return _Rate(factor(text) if relative else between(float, 0.001, 1_000_000)(text), relative)


def _replicas(text: str) -> list[int]:
    return list(dict.fromkeys(map(between(int, 1, 10_000), text.split(","))))


def _priorities(text: str) -> dict[int, float]:
    shares = {}
    try:
        for priority, share in (part.strip().split("=") for part in text.split(",")):
            shares[int(priority)] = float(share[:-1]) / 100 if share.endswith("%") else float(share)
        if min(shares.values()) >= 0 and abs(sum(shares.values()) - 1) <= 0.011:
            return shares
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not priorities with shares that make 100%, as in 1=10%,0=90%"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epp simulate",
        description="Runs the real router against simulated engines, in virtual time.",
        epilog="workloads:\n" + "\n".join(f"  {name:16}{w.about}" for name, w in WORKLOADS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    source, add = parser.add_mutually_exclusive_group(), parser.add_argument
    source.add_argument("--workload", metavar="NAME", default=_DEFAULT_WORKLOAD, help="default: %(default)s")
    source.add_argument("--trace", metavar="FILE", type=Path, help="recorded requests, in Mooncake's format")
    add(
        "--rate",
        type=_rate,
        help="requests a second for the whole pool (default: a busy pool, or a trace's own rate), "
        "or a multiple of that default, such as 2x",
    )
    add("--requests", metavar="N", type=between(int, 1, 1_000_000), help="send only so many")
    add(
        "--replicas",
        metavar="N,...",
        type=_replicas,
        default=[8],
        help="the sizes of pool to try (default: 8)",
    )
    add("--slow-replicas", metavar="N", type=between(int, 0, 10_000), default=0, help="so many at half speed")
    add(
        "--labels",
        metavar="'N{KEY=VALUE,...}'",
        action="append",
        default=[],
        help="labels for replicas, numbered from 0, as in '0-1{zone=west},2-7{zone=east}'",
    )
    add(
        "--failing",
        metavar="N,...",
        action="append",
        default=[],
        help="the replicas that answer every request with 500, as in 0-1,5",
    )
    add(
        "--engine", default=DEFAULT_ENGINE, help=f"{', '.join(ENGINES)} or a YAML file (default: %(default)s)"
    )
    add(
        "--policies",
        metavar="A,B",
        default=",".join(POLICIES),
        help=f"config files, or any of {', '.join(POLICIES)} (default: all of those)",
    )
    add("--goodput", action="store_true", help="search for the highest rate that meets the limits")
    add("--ttft-limit", metavar="TIME", type=duration, help="default: 5s, or 2s for some workloads")
    add("--tpot-limit", metavar="TIME", type=duration, help="default: 50ms")
    add(
        "--responses",
        choices=get_args(Responses),
        default="streamed",
        help="whole: clients do not stream; hidden: Envoy sends no response bodies (default: %(default)s)",
    )
    add(
        "--bypass",
        metavar="SHARE",
        type=between(float, 0, 0.9),
        default=0.0,
        help="the share of requests that other clients send straight to a quarter of the replicas",
    )
    add(
        "--priorities", metavar="P=SHARE,...", type=_priorities, help="such as 1=10%%,0=90%%; drawn at random"
    )
    add_report_flags(parser, _REPORT)
    return parser
