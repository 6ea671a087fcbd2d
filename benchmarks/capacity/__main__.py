"""Checks `epp calibrate` and `epp plan`. It exits with 1 if a planned pool misses its limits or is too large."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.capacity import day, live, virtual
from benchmarks.capacity.engine import PORT, record_engine
from epp import cli
from epp.core.errors import SetupError
from epp.tools.sim.experiment import TARGET
from epp.tools.sim.report import Table, percent, print_table
from epp.tools.testbed.isolation import is_isolated, run_isolated


def _parser():
    parser = argparse.ArgumentParser(prog="make bench-capacity ARGS=...", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(run=_virtual, requests=3000)
    commands = parser.add_subparsers()

    def command(name, run, about):
        (sub := commands.add_parser(name, help=about)).set_defaults(run=run)
        return sub.add_argument

    command("virtual", _virtual, "seven pools in virtual time (the default)")(
        "--requests", type=int, default=3000
    )
    command("live", _live, "simulated servers over HTTP")("--seconds", type=int, default=75)
    command("day", _day, "the cost of planning a long trace")("--requests", type=int, default=1_000_000)
    add = command("engine", _engine, "the fit's error on a real engine, in a network namespace of its own")
    add("--requests", type=int, default=500)
    add("--prompt-words", type=int, default=100, help="the median")
    add("--output-tokens", type=int, default=10, help="the median")
    add("command", nargs="+", help=f"after --, what starts the engine on port {PORT}")
    return parser


def _virtual(args, directory):
    cases = enumerate(virtual.CASES.items())
    return _verdict(
        {
            name: virtual.check(case, directory / f"{i}.jsonl", args.requests, args.seed)
            for i, (name, case) in cases
        }
    )


def _live(args, directory):
    return _verdict({"live": live.check(directory, args.seconds, args.seed)})


def _verdict(results):
    metrics = "ttft", "tpot", "latency"
    header = ["case", *(f"{name} error" for name in metrics), "replicas", "in limits", "with a quarter fewer"]
    rows = [
        [
            name,
            *(percent(fit["errors"].get(metric, {}).get("median_error")) for metric in metrics),
            str(replicas),
            *map(percent, shares),
        ]
        for name, (fit, replicas, shares) in results.items()
    ]
    print_table(Table(f"Simulated: planned for {virtual.GROWTH} times the traffic, and run", header, rows))
    return int(not all(planned >= TARGET > fewer for _, _, (planned, fewer) in results.values()))


def _day(args, directory):
    plan, cpu_s, peak_bytes = day.measure(directory, args.requests, args.seed)
    print(
        f"{plan['requests']:,} requests: {plan['replicas']} replicas, {cpu_s:.0f} s of CPU, {peak_bytes >> 20} MiB"
    )
    return int(peak_bytes > 2 << 30)


def _engine(args, directory):
    trace = directory / "engine.jsonl"
    record_engine(args.command, trace, args.requests, args.prompt_words, args.output_tokens)
    status = cli.main(["calibrate", f"--trace={trace}", f"--out={directory / 'engine.yaml'}"])
    if not status:
        print((directory / "engine.yaml").read_text())
    return status


def main():
    args = _parser().parse_args()
    if args.run is _engine and not is_isolated():
        run_isolated([sys.executable, "-m", "benchmarks.capacity", *sys.argv[1:]])
    with TemporaryDirectory(prefix="epp-") as directory:
        return args.run(args, Path(directory))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(f"bench-capacity: {error}")
