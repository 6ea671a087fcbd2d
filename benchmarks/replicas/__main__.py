"""Active replicas that share their state: how well they route, how they fail, and what sharing costs."""

import argparse
import sys
from collections.abc import Iterator

from benchmarks.replicas import live, simulated
from epp.core.errors import SetupError
from epp.tools.sim.report import Table, print_table
from epp.tools.sim.workloads import WORKLOADS

_PARTS = ("simulated", "routing", "restart", "kills", "cost")


def _tables(args: argparse.Namespace) -> Iterator[Table]:
    def load(share: float) -> live.Load:
        return live.Load(args.seconds * share, args.speed, args.seeds[0])

    if "simulated" in args.parts:
        for name in args.workloads:
            yield simulated.compare(name, args.seeds, args.requests)
    if "routing" in args.parts:
        yield live.routing(load(1))
    if "restart" in args.parts:
        yield live.restart(load(2 / 3))
    if "kills" in args.parts:
        for title, scenario in ("one of 4 replicas", live.kill_replica), ("the store", live.kill_store):
            rows = [[name, f"{value:g}"] for name, value in scenario(load(1 / 8)).items()]
            yield Table(f"Live: {title} killed under load", ["", ""], rows)
    if "cost" in args.parts:
        yield from live.cost((1, 2, 4, 8), args.rates, args.seconds / 36)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-replicas", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    add(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=["agent-sessions", "shared-prompts", "prefill-heavy"],
    )
    add("--seeds", nargs="+", type=int, default=[101, 102, 103], help="live runs use the first")
    add("--requests", type=int, default=2500, help="in each simulated run")
    add("--seconds", type=float, default=360, help="of the live routing run; the other runs are shorter")
    add("--speed", type=float, default=1, help="of the live model servers, against real time")
    add("--rates", nargs=3, type=float, default=[25, 100, 300], help="requests a second, for the cost")
    for table in _tables(parser.parse_args()):
        print_table(table)
        sys.stdout.flush()


if __name__ == "__main__":
    try:
        main()
    except* SetupError as errors:
        print(*errors.exceptions, sep="\n", file=sys.stderr)
        sys.exit(1)
