import argparse
import gc
import json
import logging
import sys
from itertools import islice
from pathlib import Path

from benchmarks.regret import report
from benchmarks.regret.lab import DRAWS, Lab
from epp.core.errors import SetupError
from epp.tools.sim.policies import find_policy
from epp.tools.sim.regret.cases import PLAIN, check_traits, draw_traits, make_case
from epp.tools.sim.regret.ranges import FIRST_FRESH_SEED, REQUESTS

_MOST_SEEDS = 100_000
"""How far a filter looks for its cases."""


def _trait(text):
    trait, _, values = text.partition("=")
    try:
        for value in values.split(","):
            check_traits({trait: value})
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return trait, values.split(",")


def _parser():
    parser = argparse.ArgumentParser(
        prog="make bench-regret",
        description="Searches simulated cases for those in which a policy trails simple rules. "
        "Exits 1 if a target is missed. The traits are in src/epp/tools/sim/regret/ranges.py.",
    )
    add = parser.add_argument
    add("seeds", nargs="*", type=int, help="run only these cases, and show each pod's part in them")
    add("--cases", type=int, default=500, help="default: %(default)s")
    add("--fresh", action="store_true", help=f"begin at seed {FIRST_FRESH_SEED:,}; never tune on those")
    add("--only", type=_trait, action="append", default=[], metavar="TRAIT=A,B", help="skip other cases")
    add("--set", type=_trait, action="append", default=[], metavar="TRAIT=A", help="change every case so")
    add("--plain", action="store_true", help="make every trait plain that --set does not name")
    add("--brief", action="store_true", help="with seeds, print the search's tables and not each pod")
    add("--requests", type=int, default=REQUESTS, help="in each case (default: %(default)s)")
    add(
        "--draws", type=int, default=DRAWS, help="runs of a case that is near a target (default: %(default)s)"
    )
    add("--policy", default="default", help="a policy of `epp simulate`, or a config file")
    add("--worst", type=int, default=15, help="cases in each list (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the figures and every case here")
    add("--cache", type=Path, default=Path("reports/regret"), help="of peers' results (default: %(default)s)")
    return parser


def main():
    args = (parser := _parser()).parse_args()
    if args.cases < 1 or args.requests < 50 or any(len(values) > 1 for _, values in args.set):
        parser.error("give at least 1 case and 50 requests, and one value for each --set")
    try:
        find_policy(args.policy)
    except SetupError as error:
        parser.error(str(error))
    fixed = (PLAIN if args.plain else {}) | {trait: values[0] for trait, values in args.set}

    def wanted(seed):
        traits = draw_traits(seed, fixed)
        return all(traits.get(trait) in values for trait, values in args.only)

    first = FIRST_FRESH_SEED if args.fresh else 0
    if not (
        seeds := list(islice(filter(wanted, args.seeds or range(first, first + _MOST_SEEDS)), args.cases))
    ):
        parser.error("no case has all the traits of --only")
    # Ejections and refusals are the point here. A plugin's traceback still shows.
    logging.disable(logging.WARNING)
    gc.freeze()
    gc.set_threshold(100_000)
    lab, rows, detailed = Lab(args.policy, args.cache, args.draws), [], args.seeds and not args.brief
    try:
        for seed in seeds:
            rows.append(lab.run(case := make_case(seed, fixed, args.requests)))
            if detailed:
                report.show_case(case, rows[-1])
            elif len(rows) % 25 == 0:
                print(f"{len(rows)} of {len(seeds)} cases", file=sys.stderr)
    except KeyboardInterrupt:
        print(f"Interrupted after {len(rows)} of {len(seeds)} cases.")
        if not rows:
            return 1
    if not detailed:
        report.show_search(rows, args.worst)
    figures = report.figures(rows)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps({"version": 1, "policy": args.policy, **figures, "rows": rows}))
    return int(len(rows) < len(seeds) or not figures["targets_met"])


sys.exit(main())
