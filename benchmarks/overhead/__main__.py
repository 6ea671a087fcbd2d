"""`make bench-overhead`. docs/performance.md explains the method."""

import argparse
import gc
import json
import operator
import os
import platform
import re
import resource
import subprocess
import sys
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.overhead import beside, beside_table, compare
from benchmarks.overhead.measures import NAMES, Bench, Results, number
from benchmarks.overhead.prompts import Prompts
from benchmarks.overhead.rig import GO, NO_PICKER, Setup, build_echo
from benchmarks.peers.launch import program
from epp.core.errors import SetupError
from epp.tools.sim.report import Table, print_table
from epp.tools.testbed.cluster import CRDS, ApiServer, load_yaml
from epp.tools.testbed.fetch import tool
from epp.tools.testbed.isolation import require_loopback_only, run_isolated
from epp.tools.testbed.stack import Stack

_TRANSPORTS = ("nghttp2", "grpcio")
_US, _MS, _KIB, _MIB = 1e-6, 1e-3, 1 << 10, 1 << 20
_FIGURES = (
    ("CPU for a chunk, at 5,000/s (us)", "chunk cpu", _US),
    ("  and Envoy's (us)", "chunk envoy", _US),
    ("CPU for a 4 KB request, 10 pods, at 400/s (us)", "small cpu", _US),
    ("CPU for a 400 KB request, 100 pods, at 100/s (us)", "large cpu", _US),
    ("Idle, 100 pods (cores)", "idle cores", 1),
    ("  memory (MiB)", "idle memory", _MIB),
    ("100 pods, 10 requests/s, 100,000 tokens in, 1,000 out (cores)", "mixed cores", 1),
    ("  peak memory (MiB)", "mixed memory", _MIB),
    ("  chunks a second delivered", "mixed rate", 1),
    ("Most chunks a second on one core", "chunk ceiling", 1),
    ("Most 4 KB requests a second on one core", "small ceiling", 1),
    ("Memory for each of 10,000 open streams (KiB)", "stream memory", _KIB),
)
_KINDS = {"chunk": "Chunk", "small": "4 KB request", "large": "400 KB request"}


def tables(results: Results, transports: list[str]) -> list[Table]:
    names = [*transports, GO]
    figures = [
        [label, *(number(results.value(figure, name), unit) for name in names)]
        for label, figure, unit in _FIGURES
        if figure in results.samples
    ]
    latencies = []
    for kind, label in _KINDS.items():
        for percentile in ("p50", "p99"):
            if (figure := f"{kind} {percentile}") in results.samples:
                added = [results.paired(figure, name, NO_PICKER, operator.sub) for name in names]
                cells = [number(median(values) if values else None, _MS) for values in added]
                latencies.append(
                    [f"{label}, {percentile}", *cells, number(results.value(figure, NO_PICKER), _MS)]
                )
    found = [
        Table("Cost", ["", *names], figures),
        Table("Added latency (ms)", ["", *names, "Envoy alone takes"], latencies),
        Table(
            f"Targets, on {transports[0]}",
            ["", "Measured", "Range", "Target", ""],
            _targets(results, transports[0]),
        ),
    ]
    return [table for table in found if table.rows]


def _targets(results: Results, ours: str) -> list[list[str]]:
    def against_go(figure: str) -> list[float]:
        return results.paired(figure, ours, GO, operator.truediv)

    def own(figure: str, unit: float = 1) -> list[float]:
        return [value / unit for value in results.samples.get(figure, {}).get(ours, [])]

    picks = " against ".join(number(results.value("pick", size), _US) + " us" for size in ("1000", "100"))
    rows = []
    for label, values, target in (
        ("CPU for a chunk, against Go", against_go("chunk cpu"), 0.7),
        ("CPU for a 4 KB request, against Go", against_go("small cpu"), 1.5),
        ("CPU for a 400 KB request, against Go", against_go("large cpu"), 1.0),
        ("Idle cores", own("idle cores"), 0.075),
        ("Cores at 10 long requests a second", own("mixed cores"), 0.5),
        ("MiB at 10 long requests a second", own("mixed memory", _MIB), 400),
        (
            f"A pick among 1,000 and 100 ({picks})",
            results.paired("pick", "1000", "100", operator.truediv),
            2,
        ),
    ):
        if values:
            spread = f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else ""
            verdict = "met" if median(values) <= target else "MISSED"
            rows.append([label, number(median(values)), spread, f"{target:g}", verdict])
    return rows


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    add = parser.add_argument
    add("--baseline", type=Path, default=Path("../shared/baseline"), help="the Go echo server's directory")
    add("--no-go", action="store_true", help="measure the picker alone")
    add(
        "--against",
        type=Path,
        metavar="PATH",
        help="compare CPU with another checkout or epp command, in place of Go",
    )
    add("--gie", type=program, metavar="PATH", help="compare with GIE's picker, in place of the echo server")
    add("--llm-d", type=program, metavar="PATH", help="compare with llm-d's picker, likewise")
    add("--isolated", action="store_true", help="use this network namespace, which must have only loopback")
    page = Path("../shared/samples/metrics/captured-vllm.txt")
    add("--metrics-page", type=Path, default=page, help="a vLLM /metrics page, for every pod to serve")
    add("--only", nargs="+", choices=list(dict.fromkeys((*NAMES, *beside.NAMES))))
    add("--transports", nargs="+", choices=_TRANSPORTS, help="default: both, or nghttp2 with --against")
    add("--rounds", type=int, help="5, or 3 beside the Go pickers")
    add(
        "--seconds",
        type=float,
        help="for each server, on each load, in each round: 4, or 3 with --against, or 2 beside the Go pickers",
    )
    add("--plain-prompts", action="store_true", help="ASCII with no line breaks or quotes")
    add("--tls", action="store_true", help="encrypt ext_proc traffic; needs the openssl program")
    add(
        "--picker-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="as in --picker-flag=--config-file=F",
    )
    add("--json", type=Path, metavar="FILE", help="write every round's figures here")
    args = parser.parse_args(argv)
    args.peers = {name: path for name, path in ((beside.GIE, args.gie), (beside.LLM_D, args.llm_d)) if path}
    if args.peers and (args.against or args.transports):
        parser.error(
            "--gie and --llm-d exclude --against and --transports; --picker-flag can name a transport"
        )
    if args.rounds is None:
        args.rounds = 3 if args.peers else 5
    if args.seconds is None:
        args.seconds = 2 if args.peers else 3 if args.against else 4
    if args.rounds < 1 or not 0.5 <= args.seconds <= 60:
        parser.error("--rounds must be at least 1, and --seconds from 0.5 to 60")
    names = list(compare.LOADS if args.against else beside.NAMES if args.peers else NAMES)
    args.only = list(dict.fromkeys(args.only or names))
    if not set(args.only) <= set(names):
        parser.error(f"with these flags, --only takes {', '.join(names)}")
    args.transports = args.transports or list(_TRANSPORTS[:1] if args.against else _TRANSPORTS)
    return args


def _certificates(directory: Path) -> Path:
    argv = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run(
        [*argv, "-keyout", "tls.key", "-out", "tls.crt"], cwd=directory, capture_output=True, check=True
    )
    return directory


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}; "
        f"Python {platform.python_version()}; load {os.getloadavg()[0]:.1f} at the start"
    )


def _read_page(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        fix = "save a vLLM server's /metrics page, and name it with --metrics-page"
        raise SetupError(f"cannot read {path}: {error.strerror}; {fix}") from None


def _choose(args: argparse.Namespace, stack: Stack) -> Bench | compare.Comparison | beside.Beside:
    certificates = _certificates(stack.directory) if args.tls else None
    if args.peers:
        require_loopback_only()
        cluster = stack.enter_context(ApiServer(stack.directory))
        cluster.install_crds(load_yaml(*CRDS))
        peers = beside.Peers(args.peers, cluster, certificates, args.picker_flag)
        return beside.Beside(peers, args.plain_prompts, args.rounds, args.seconds)
    page, other = _read_page(args.metrics_page), args.against and compare.find_command(args.against)
    echo = None if args.no_go or other else build_echo(args.baseline, stack.directory)
    setup = Setup(echo, page, args.transports, certificates, args.picker_flag, other)
    if other:
        return compare.Comparison(setup, args.plain_prompts, args.rounds, args.seconds)
    return Bench(setup, Prompts(args.plain_prompts), args.rounds, args.seconds)


def _run(args: argparse.Namespace, argv: list[str]) -> None:
    if sys.platform != "linux":
        raise SetupError("this benchmark reads Linux's accounts of CPU and memory")
    if args.peers and not args.isolated:
        # They cannot be fetched from inside the namespace.
        for name in ("etcd", "kube-apiserver", "valkey-server"):
            tool(name)
        run_isolated([sys.executable, "-m", "benchmarks.overhead", *argv, "--isolated"])
    # A burst takes two sockets here for each request, and as many in Envoy.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    hardware = _hardware()
    with Stack() as stack:
        bench = _choose(args, stack)
        # A collection here would show as the picker's latency.
        gc.freeze()
        gc.set_threshold(200_000)
        uvloop.run(bench.run(args.only, lambda name: print(f"measuring {name}", file=sys.stderr)))
    print(f"\n{hardware}; {'TLS' if args.tls else 'plain text'}\n")
    if args.peers:
        found = beside_table.tables(bench.results)
    elif args.against:
        found = [compare.table(bench.results, transport) for transport in args.transports]
    else:
        found = tables(bench.results, args.transports)
    for table in found:
        print_table(table)
    if behind := bench.results.behind:
        print(
            f"These fell behind the load, so their figures are for a lighter one: {', '.join(sorted(behind))}."
        )
    if args.json:
        args.json.write_text(
            json.dumps({"version": 1, "hardware": hardware, "samples": bench.results.samples})
        )


def main(argv: list[str]) -> int:
    try:
        _run(_parse(argv), argv)
    except (SetupError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
