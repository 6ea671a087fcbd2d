"""`epp bench`: sends a workload to URLs, or to routers that it starts in front of simulated servers."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryFile
from urllib.parse import urlsplit

import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from epp.cli.sim_server import list_of, positive
from epp.core.errors import SetupError
from epp.plugin.units import parse_duration
from epp.tools.bench import display
from epp.tools.bench.client import Target
from epp.tools.bench.local import ROUTERS, Starter, find_router
from epp.tools.bench.plan import PROFILES, MakeWorkload, Plan, Stage, make_plan, ramp, request_count
from epp.tools.bench.results import Json, document
from epp.tools.bench.run import Run, allow_many_connections, play, prepare
from epp.tools.sim import report
from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES
from epp.tools.sim.traces import read_trace
from epp.tools.sim.workloads import WORKLOADS, generate
from epp.tools.testbed.stack import Stack

_MAX_REQUESTS = 1_000_000
_LOCAL_ONLY = {
    "policies": ["default", "gie", "least-request"],
    "engine": DEFAULT_ENGINE,
    "speed": [1.0],
    "stream_interval": 8,
}


def _duration(text: str) -> float:
    return float(text) if text.replace(".", "", 1).isdigit() else parse_duration(text)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epp bench",
        description="Sends a workload as streamed completions and measures the answers. Exits with 1 if a "
        "request fails or a target is slower than the baseline.",
    )
    number, count = positive(float, "a number above 0", 1e6), positive(int, "a count from 1 to 1000", 1000)
    span = positive(_duration, "a time above 0, such as 30s or 2m", 1e6)

    load = parser.add_argument_group("what to send")
    add = load.add_mutually_exclusive_group().add_argument
    add("--workload", choices=WORKLOADS, help="one of the simulator's (default: prefill-heavy)")
    add("--profile", choices=PROFILES, help="one of upstream's, in its twelve stages")
    add("--trace", type=Path, metavar="FILE", help="recorded traffic in Mooncake's format")
    add = load.add_argument
    add("--rate", type=list_of(number), metavar="N,...", help="requests a second by stage; a profile's peak")
    add(
        "--duration",
        type=list_of(span),
        metavar="TIME,...",
        help="of the run, or of each stage (default: 60s)",
    )
    add("--replicas", type=count, default=4, metavar="N", help="the pool's size (default: 4)")
    scale = positive(float, "a number above 0 and up to 16", 16)
    add("--scale", type=scale, default=1.0, metavar="FACTOR", help="multiplies prompt and answer lengths")
    add("--seed", type=int, default=0)

    add = parser.add_argument_group("to running servers, one URL after another").add_argument
    add("--url", action="append", metavar="[NAME=]URL", help="may be repeated")
    add("--model", help="(default: the first that /v1/models lists)")
    add("--header", action="append", metavar="'NAME: VALUE'", help="may be repeated")

    add = parser.add_argument_group("or else to local stacks, side by side").add_argument
    names = f"{', '.join(ROUTERS)} or config files (default: default,gie,least-request)"
    add("--policies", type=list_of(str), metavar="NAME,...", help=names)
    add("--engine", choices=ENGINES, help=f"what the servers imitate (default: {DEFAULT_ENGINE})")
    add("--speed", type=list_of(number), metavar="FACTOR,...", help="of all the servers, or of each")
    add("--stream-interval", type=count, metavar="N", help="tokens in each event (default: 8)")

    add = parser.add_argument_group("results").add_argument
    add("--baseline", metavar="NAME", help="the target that the others must keep up with")
    add("--tolerance", type=number, metavar="PERCENT", help="how much slower they may be (default: 10)")
    add("--timeout", type=span, default=300.0, metavar="TIME", help="for each request (default: 300s)")
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("--out", type=Path, metavar="DIR", help="also write results.json and report.html there")
    return parser


def _check_flags(args: argparse.Namespace) -> None:
    """Refuses flags that would do nothing, and fills in the defaults that depend on others."""
    for name in _LOCAL_ONLY if args.url else ("model", "header"):
        if getattr(args, name) is not None:
            flag, use = f"--{name.replace('_', '-')}", "with" if args.url else "without"
            raise SetupError(f"{flag} does nothing {use} --url; leave it out")
    for name, default in _LOCAL_ONLY.items():
        setattr(args, name, getattr(args, name) or default)
    if len(args.speed) not in (1, args.replicas):
        raise SetupError(f"--speed has {len(args.speed)} values; give one, or one for each of the --replicas")
    if args.tolerance and args.baseline is None:
        raise SetupError("--tolerance does nothing without --baseline; name the target to compare with")
    if args.out:
        # Try the directory now, so that the results of a long run are not lost.
        with _writing(args.out):
            TemporaryFile(dir=args.out).close()


def _stages(rates: Sequence[float], durations: Sequence[float]) -> list[Stage]:
    if len(durations) == 1:
        return [Stage(rate, durations[0] / len(rates)) for rate in rates]
    if len(durations) != len(rates):
        raise SetupError(f"--duration has {len(durations)} values; give one, or one for each --rate")
    return list(map(Stage, rates, durations))


def _load(args: argparse.Namespace) -> tuple[MakeWorkload, list[Stage]]:
    pool, durations = args.replicas * fmean(args.speed), args.duration or [60.0]
    if args.profile:
        profile = PROFILES[args.profile]
        peak, *more = args.rate or [profile.peak * pool]
        if more or durations[1:]:
            raise SetupError("a --profile has its own stages; give one --rate, the peak, and one --duration")
        return profile.workload_maker(args.profile, args.seed), ramp(peak, durations[0])
    if not args.trace:
        name = args.workload or "prefill-heavy"
        make_workload = partial(generate, name, args.seed, replicas=args.replicas)
        return make_workload, _stages(args.rate or [WORKLOADS[name].rate * pool], durations)
    trace = read_trace(args.trace)
    if not (args.rate or trace.rate):
        raise SetupError(f"all requests in {args.trace} have the same timestamp; give a --rate")
    stages = _stages(args.rate or [trace.rate], durations)
    if (share := len(trace.records) / request_count(stages)) < 1:
        stages = [Stage(stage.rate, stage.seconds * share) for stage in stages]
        seconds = sum(stage.seconds for stage in stages)
        print(f"{args.trace} has requests for only {seconds:.3g} s at this rate.", file=sys.stderr)
    return partial(trace.workload, args.seed), stages


def _remote(args: argparse.Namespace) -> list[Target]:
    headers = {}
    for text in args.header or ():
        if not (header := re.fullmatch(r"([\w-]+):[ \t]*([ -~]*)", text, re.ASCII)):
            raise SetupError("write each --header as 'Name: value', in ASCII and on one line")
        headers[header[1].lower()] = header[2].strip()
    targets = []
    for text in args.url:
        name, url = text.split("=", 1) if re.match(r"[^:/=]+=", text) else ("", text)
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if "@" in url:
            raise SetupError("a --url may not hold a password; use --header 'Authorization: ...'")
        if not usable or parts.query or parts.fragment:
            raise SetupError(f"--url {text!r} is not usable; write it as http://HOST:PORT, with any path")
        base = url.rstrip("/").removesuffix("/v1/completions").removesuffix("/v1")
        targets.append(Target(name or base.partition("://")[2], base, args.model or "", headers=headers))
    return targets


def _check_names(names: Sequence[str], baseline: str | None) -> None:
    if twice := [name for name in names if names.count(name) > 1]:
        raise SetupError(f"two targets are called {twice[0]!r}; give each a name or a file of its own")
    if baseline is not None and (baseline not in names or len(names) < 2):
        raise SetupError(f"--baseline must be one of two or more targets; they are {', '.join(names)}")


async def _send(targets: Sequence[Target], plan_for: Callable[[float], Plan], timeout: float) -> list[Run]:
    runs = [await prepare(target, plan_for, timeout) for target in targets]
    console = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    quiet = not console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=quiet, refresh_per_second=1) as progress:
        bar = progress.add_task("Requests", total=sum(len(run.plan.requests) for run in runs))
        # URLs take turns, because two of them may lead to the same GPUs.
        for together in [runs] if targets[0].simulated else [[run] for run in runs]:
            await play(together, timeout, lambda _: progress.advance(bar))
    return runs


def measure(args: argparse.Namespace, routers: Mapping[str, Starter] = ROUTERS) -> Json:
    """Runs the benchmark that the flags describe. `routers` are the names that `--policies` knows."""
    _check_flags(args)
    make_workload, stages = _load(args)
    if request_count(stages) > _MAX_REQUESTS:
        raise SetupError(f"that is over {_MAX_REQUESTS:,} requests; lower --rate or --duration")
    targets = _remote(args) if args.url else []
    _check_names([target.name for target in targets] or args.policies, args.baseline)
    starters = {} if targets else {name: find_router(name, routers) for name in args.policies}
    pool = {name: getattr(args, name) for name in ("replicas", "engine", "speed", "stream_interval")}
    flags = ["--engine", args.engine, "--speed", ",".join(map(str, args.speed)), "--seed", args.seed]
    flags += ["--stream-interval", args.stream_interval, "--block-tokens", max(1, round(512 * args.scale))]
    allow_many_connections()
    with Stack() as stack:
        for name, start in starters.items():
            targets.append(Target(name, start(stack, stack.servers(args.replicas, *flags)), simulated=True))
        plan_for = cache(partial(make_plan, make_workload, stages, args.scale))
        runs = uvloop.run(_send(targets, plan_for, args.timeout))
        stack.check()
    setup = {"seed": args.seed, "scale": args.scale, "simulated": pool if starters else None}
    return document(runs, setup, args.baseline, (args.tolerance or 10) / 100)


@contextmanager
def _writing(directory: Path) -> Iterator[None]:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise SetupError(f"cannot write to {directory}: {error.strerror}; choose another --out") from None


def publish(results: Json, args: argparse.Namespace) -> int:
    """Prints and saves the results, and returns the exit status."""
    tables, verdict = display.tables(results), display.verdict(results)
    if args.json:
        print(json.dumps(results), flush=True)
    else:
        for table in tables:
            report.print_table(table)
    print(*verdict, sep="\n", file=sys.stderr if args.json else sys.stdout)
    if args.out:
        with _writing(args.out):
            (args.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        page = args.out / "report.html"
        drawn = report.write_html(page, "epp bench", verdict, tables[::-1], display.plots(results))
        print(f"Wrote {page}." + ("" if drawn else f" {report.NO_PLOTS}"), file=sys.stderr)
    return 1 if results["failures"] else 0


def main(argv: list[str]) -> int:
    args = parser().parse_args(argv)
    return publish(measure(args), args)
