"""`epp simulate`: try policies on a simulated pool, in virtual time."""

import argparse
import difflib
import json
import logging
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, get_args

from epp.core.errors import SetupError
from epp.core.units import parse_duration
from epp.tools.sim import report
from epp.tools.sim.comparison import Comparison
from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES
from epp.tools.sim.engine_file import find_engine
from epp.tools.sim.experiment import TARGET
from epp.tools.sim.policies import POLICIES, find_policy
from epp.tools.sim.selection import assign_labels, select
from epp.tools.sim.setup import Responses, Setup, server_names
from epp.tools.sim.traces import read_trace
from epp.tools.sim.workloads import WORKLOADS, Job, Workload, generate

N = TypeVar("N", int, float)

_REPORT = Path("reports/simulate.html")
_DEFAULT_WORKLOAD = "agent-sessions"
_MAX_MESSAGES = 50
_TRACE_RATE = 0.4
"""Requests a second for each replica, where a search on a trace begins."""


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    logging.getLogger("epp").addHandler(handler := _FirstOfEach())
    try:
        comparison = _compare(args)
    finally:
        logging.getLogger("epp").removeHandler(handler)
    notes = _notes(comparison)
    if args.json:
        print(json.dumps(comparison.as_json(), indent=2))
    else:
        report.print_table(comparison.table())
        print(*notes, sep="\n")
    if args.report or not args.json:
        path, title = args.report or _REPORT, f"epp simulate: {comparison.workload.name}"
        drawn = report.write_html(path, title, notes, [comparison.table()], comparison.plots())
        print(f"Wrote {path}." + ("" if drawn else f" {report.NO_PLOTS}"), file=sys.stderr)
    return 0


def _compare(args: argparse.Namespace) -> Comparison:
    names = dict.fromkeys(filter(None, map(str.strip, args.policies.split(","))))
    if not names:
        raise SetupError(f"--policies names none; choose from {', '.join(POLICIES)}, or give config files")
    if args.slow_replicas > args.replicas:
        raise SetupError(f"--slow-replicas is more than the {args.replicas} replicas; lower it")
    contenders, engine = [find_policy(name) for name in names], find_engine(args.engine)
    engines = [engine] * (args.replicas - args.slow_replicas) + [engine.slowed(2)] * args.slow_replicas
    servers = server_names(args.replicas)
    labels, failing = assign_labels(args.labels, servers), select("--failing", args.failing, servers)
    setup = Setup(engines, args.responses, bypass=args.bypass, labels=labels, failing=failing)
    # The workloads' rates are for each server of the default engine, so count the pool in those.
    pool_size = sum(ENGINES[DEFAULT_ENGINE].prefill / each.prefill for each in engines)
    workload, default_rate, busy_rate = _workload(args, pool_size)
    workload = replace(
        workload,
        ttft_limit=args.ttft_limit or workload.ttft_limit,
        tpot_limit=args.tpot_limit or workload.tpot_limit,
    )
    if args.priorities:
        workload = workload.with_priorities(args.priorities, args.seed)
    comparison = Comparison(workload, setup, contenders, args.seed, _show_progress)
    if args.goodput:
        comparison.search(busy_rate)
        capacity = max((rate for rate in comparison.goodputs.values() if rate < math.inf), default=0)
        default_rate = 0.9 * capacity or default_rate or busy_rate
    if not (rate := args.rate or default_rate):
        raise SetupError(f"every request of {args.trace} has the same timestamp; give --rate")
    comparison.measure(rate)
    return comparison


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
    return generate(name, args.seed, count=args.requests, replicas=args.replicas), rate, rate


def _notes(comparison: Comparison) -> list[str]:
    ttft, tpot = map(report.seconds, comparison.limits)
    notes = [f"The limits are {ttft} to the first token (TTFT) and {tpot} for each later one (TPOT)."]
    if goodputs := comparison.goodputs.values():
        notes.append(f"Goodput is the highest rate at which {TARGET:.0%} of requests meet both.")
    if 0 in goodputs:
        notes.append("A goodput of 0 means that no rate was low enough: raise --ttft-limit or --tpot-limit.")
    if math.inf in goodputs:
        notes.append("A goodput of - means that no rate was too high: the workload needs more requests.")
    for name, run in comparison.runs.items():
        notes += [
            f"In {name}, the plugin {plugin} failed in {calls:,} of its calls ({point}), so that row does not "
            "show the config as intended."
            for (point, plugin, _), calls in run.plugin_faults.items()
        ]
    return notes


def _show_progress(jobs: Sequence[Job], label: str) -> Iterable[Job]:
    if not sys.stderr.isatty():
        print(label, file=sys.stderr, flush=True)
        return jobs
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    return track(jobs, escape(label), console=Console(stderr=True), transient=True)


class _FirstOfEach(logging.StreamHandler):  # type: ignore[type-arg]
    """Prints each message once, since what goes wrong for one simulated request goes wrong for thousands."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[object] = set()

    def emit(self, record: logging.LogRecord) -> None:
        # An exception's own text may differ for each request, so only its type counts.
        kind = record.getMessage(), record.exc_info and record.exc_info[0]
        if kind not in self._seen and len(self._seen) < _MAX_MESSAGES:
            self._seen.add(kind)
            super().emit(record)


def _between(read: Callable[[str], N], low: N, high: N) -> Callable[[str], N]:
    def check(text: str) -> N:
        try:
            if low <= (value := read(text)) <= high:
                return value
        except ValueError:
            pass
        kind = {int: "a whole number", float: "a number", _seconds: "a duration, in seconds,"}[read]
        raise argparse.ArgumentTypeError(f"{text!r} is not {kind} from {low:,} to {high:,}")

    return check


def _seconds(text: str) -> float:
    return parse_duration(text) if text[-1:].isalpha() else float(text)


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
    limit = _between(_seconds, 0.001, 86_400)
    source.add_argument("--workload", metavar="NAME", default=_DEFAULT_WORKLOAD, help="default: %(default)s")
    source.add_argument("--trace", metavar="FILE", type=Path, help="recorded requests, in Mooncake's format")
    add(
        "--rate",
        type=_between(float, 0.001, 1_000_000),
        help="requests a second for the whole pool (default: a busy pool, or a trace's own rate)",
    )
    add("--requests", metavar="N", type=_between(int, 1, 1_000_000), help="send only so many")
    add("--replicas", metavar="N", type=_between(int, 1, 10_000), default=8, help="default: %(default)s")
    add(
        "--slow-replicas", metavar="N", type=_between(int, 0, 10_000), default=0, help="so many at half speed"
    )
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
    add("--seed", type=int, default=0, help="one seed gives one result (default: %(default)s)")
    add(
        "--policies",
        metavar="A,B",
        default=",".join(POLICIES),
        help=f"config files, or any of {', '.join(POLICIES)} (default: all of those)",
    )
    add("--goodput", action="store_true", help="search for the highest rate that meets the limits")
    add("--ttft-limit", metavar="TIME", type=limit, help="default: 5s, or 2s for some workloads")
    add("--tpot-limit", metavar="TIME", type=limit, help="default: 50ms")
    add(
        "--responses",
        choices=get_args(Responses),
        default="streamed",
        help="whole: clients do not stream; hidden: Envoy sends no response bodies (default: %(default)s)",
    )
    add(
        "--bypass",
        metavar="SHARE",
        type=_between(float, 0, 0.9),
        default=0.0,
        help="the share of requests that other clients send straight to a quarter of the replicas",
    )
    add(
        "--priorities", metavar="P=SHARE,...", type=_priorities, help="such as 1=10%%,0=90%%; drawn at random"
    )
    add("--json", action="store_true", help="print JSON, and write no report unless --report is given")
    add("--report", metavar="FILE", type=Path, help=f"the HTML report (default: {_REPORT})")
    return parser
