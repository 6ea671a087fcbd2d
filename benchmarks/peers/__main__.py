"""Compares our picker with the real GIE, llm-d and Envoy, each in front of its own llm-d-inference-sim pods.

Each run is saved as it ends, and is not repeated, so a later command adds to the results in --out.
"""

import argparse
import math
import os
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from benchmarks.peers import configs, report, results
from benchmarks.peers.compare import is_contender
from benchmarks.peers.engines import ENGINES
from benchmarks.peers.fleet import Programs
from benchmarks.peers.launch import program
from benchmarks.peers.results import Case
from benchmarks.peers.schedule import Scheduler
from benchmarks.peers.workloads import WORKLOADS, Durations
from epp.core.errors import SetupError
from epp.tools.sim.report import print_table
from epp.tools.testbed.cluster import CRDS, ApiServer, load_yaml
from epp.tools.testbed.fetch import tool
from epp.tools.testbed.isolation import require_loopback_only, run_isolated
from epp.tools.testbed.stack import EPP

_SPOILED = "spoiled"


def _build(text: str) -> tuple[str, list[str]]:
    name, _, command = text.partition("=")
    if not re.fullmatch(r"[\w-]+", name) or name in (*configs.PEERS, _SPOILED) or not command.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=COMMAND with a name of its own")
    path, *words = shlex.split(command)
    return name, [str(program(path)), *words]


def _seconds(text: str) -> float:
    if not 1 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be at least 1 second")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="make bench-peers", description=__doc__)
    add, usual = parser.add_argument, Durations()
    add("--sim", type=program, metavar="PATH", help="llm-d-inference-sim")
    add("--gie", type=program, metavar="PATH", help="GIE's picker")
    add("--llm-d", type=program, metavar="PATH", help="llm-d's picker")
    add(
        "--epp",
        type=_build,
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="another build of ours",
    )
    add(
        "--routers",
        nargs="+",
        metavar="NAME",
        help=f"of {', '.join(configs.PEERS)}, epp, and the other builds",
    )
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--seeds", nargs="+", type=int, default=[1, 2])
    add("--warm-up", type=_seconds, default=usual.warm_up_s, metavar="SECONDS")
    add("--stage", type=_seconds, default=usual.stage_s, metavar="SECONDS", help="at each of the three loads")
    add("--timeout", type=_seconds, default=usual.timeout_s, metavar="SECONDS", help="for each request")
    add(
        "--cores", type=float, default=0.7 * (os.cpu_count() or 1), help="for all the fleets that run at once"
    )
    add("--minutes", type=float, default=math.inf, help="start no run that would end later than this")
    add("--contenders", action="store_true", help="skip peers that saved seeds show to be far from the best")
    add(
        "--again",
        nargs="+",
        default=[],
        metavar="NAME",
        help=f"repeat these routers' runs, or '{_SPOILED}' ones",
    )
    add("--out", type=Path, default=Path("reports/peers"))
    add("--report", action="store_true", help="run nothing, and report the saved results")
    add("--isolated", action="store_true", help="use this network namespace, which must have only loopback")
    return parser


def _routers(args: argparse.Namespace, builds: Sequence[str]) -> list[str]:
    """The routers to run. Ours come last, so that running out of time never leaves them without their peers."""
    known = [*configs.PEERS, *builds]
    if unknown := {*(args.routers or ()), *(set(args.again) - {_SPOILED})} - set(known):
        raise SetupError(f"no router is named {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    routers = [router for router in known if router in (args.routers or known)]
    if not args.sim:
        raise SetupError("give the path of llm-d-inference-sim with --sim")
    for router in routers:
        for flag, path in ("gie", args.gie), ("llm-d", args.llm_d):
            if router in configs.PEERS and router.startswith(flag) and not path:
                raise SetupError(f"{router} needs a path in --{flag}; or leave it out with --routers")
    return routers


def _pending(
    args: argparse.Namespace, routers: Sequence[str], durations: Durations
) -> list[tuple[Case, str]]:
    """The runs that are asked for and not saved yet, seed by seed."""
    done = set()
    for run in results.load(args.out):
        if run.durations != durations:
            raise SetupError(f"{args.out} has runs of {run.durations}; give the same times, or another --out")
        if run.router not in args.again and not (_SPOILED in args.again and run.conditions.faults()):
            done.add((run.case, run.router))
    cases = (
        Case(engine, name, seed) for seed, engine, name in product(args.seeds, args.engines, args.workloads)
    )
    return [pair for pair in dict.fromkeys(product(cases, routers)) if pair not in done]


def _run(args: argparse.Namespace, argv: Sequence[str]) -> int:
    """Returns the number of runs that ended without a result."""
    deadline = time.monotonic() + 60 * args.minutes
    programs = Programs(args.sim, args.gie, args.llm_d, {"epp": EPP, **dict(args.epp)})
    durations = Durations(args.warm_up, args.stage, args.timeout)
    pending = _pending(args, _routers(args, list(programs.ours)), durations)
    needs_cluster = any(router == configs.GIE for _, router in pending)
    if not args.isolated:
        if needs_cluster:
            # They cannot be fetched from inside the namespace.
            tool("etcd")
            tool("kube-apiserver")
        run_isolated([sys.executable, "-m", "benchmarks.peers", *argv, "--isolated"])
    require_loopback_only()

    def wanted(case: Case, router: str) -> bool:
        if not args.contenders or router not in configs.PEERS:
            return True
        return is_contender(router, results.load(args.out, like=case))

    with ExitStack() as stack:
        cluster = None
        if needs_cluster:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="epp-"))
            cluster = stack.enter_context(ApiServer(Path(directory)))
            cluster.install_crds(load_yaml(*CRDS))
        scheduler = Scheduler(programs, durations, args.out.absolute(), cluster, args.cores)
        scheduler.run(pending, deadline, wanted)
    return scheduler.broken


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    broken = 0 if args.report else _run(args, argv)
    if not (runs := results.load(args.out)):
        raise SetupError(f"there are no results in {args.out}")
    print(f"\nThe pods are simulated. Each run had {runs[0].durations}.\n")
    for table in report.tables(runs):
        print_table(table)
    warnings = report.warnings(runs)
    if broken:
        warnings.append(f"{broken} of the runs ended without a result: see above.")
    print(*warnings, sep="\n")
    return 1 if warnings else 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except SetupError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
