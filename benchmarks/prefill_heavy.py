"""Upstream's prefill-heavy profile on simulated servers, with a baseline to keep up with.

By default the baseline is Envoy's least-request and the candidate is this checkout's picker. Other flags go
to `epp bench`.
"""

import argparse
import json
import shlex
import sys
from pathlib import Path

from epp.cli import bench
from epp.core.errors import SetupError
from epp.tools.bench.local import ROUTERS, picker

# Half of upstream's servers at two thirds of its rate for each, so that two cores can carry both stacks.
_FLAGS = "--profile prefill-heavy --replicas 4 --rate 20 --duration 180s --out reports/prefill-heavy"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="make bench-prefill-heavy", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--candidate", type=shlex.split, metavar="COMMAND", help="starts the picker under test")
    add("--baseline", type=shlex.split, metavar="COMMAND", help="starts the picker to compare it with")
    add("--results", type=Path, metavar="FILE", help="report on the JSON of a run made elsewhere")
    own, rest = parser.parse_known_args(argv)
    sides = ["--policies=candidate,baseline", "--baseline=baseline"]
    args = bench.parser().parse_args([*_FLAGS.split(), *sides, *rest])
    if own.results:
        try:
            results = json.loads(own.results.read_bytes())
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read the results in {own.results}: {error}") from None
        return bench.publish(results, args)
    routers = {
        "candidate": picker(command=own.candidate) if own.candidate else ROUTERS["default"],
        "baseline": picker(command=own.baseline) if own.baseline else ROUTERS["least-request"],
    }
    return bench.publish(bench.measure(args, routers), args)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except SetupError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
