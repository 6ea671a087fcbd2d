"""`epp plan`: the fewest replicas that serve recorded traffic within latency limits."""

import argparse
import json
from pathlib import Path

from epp.cli.offline import (
    add_recording_flags,
    add_report_flags,
    between,
    duration,
    factor,
    first_of_each_message,
    open_recording,
    print_notes,
    say,
    show_progress,
)
from epp.tools.sim import report
from epp.tools.sim.capacity.plan_report import Plan
from epp.tools.sim.capacity.planning import Planner, Question
from epp.tools.sim.engine import ENGINES
from epp.tools.sim.engine_file import find_engine
from epp.tools.sim.experiment import TARGET
from epp.tools.sim.policies import find_policy

_REPORT = Path("reports/plan.html")


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    with first_of_each_message():
        engine, policy = find_engine(args.engine), find_policy(args.policy)
        limits = args.ttft_limit, args.tpot_limit
        question = Question(engine, policy, args.growth, *limits, args.margin / 100, args.seed)
        recording = open_recording(args)
        planner = Planner(recording.busiest(args.window), question, show_progress)
        plan = Plan(planner.fewest_replicas(), planner, recording, args.engine)
    result = plan.as_json()
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        for table in plan.tables():
            report.print_table(table)
        print_notes(result["assumptions"], result["warnings"])
        print(plan.answer())
    if args.report or not args.json:
        path, notes = args.report or _REPORT, [plan.answer(), *result["warnings"], *result["assumptions"]]
        drawn = report.write_html(path, f"epp plan: {args.trace.stem}", notes, plan.tables(), plan.plots())
        say(f"Wrote {path}." + ("" if drawn else f" {report.NO_PLOTS}"))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epp plan",
        description=f"Finds the fewest replicas with which {TARGET:.0%} of requests meet both latency limits, "
        "by simulating the busiest windows of a trace.",
    )
    add_recording_flags(parser)
    add = parser.add_argument
    add("--engine", required=True, help=f"a file from `epp calibrate`, or one of {', '.join(ENGINES)}")
    add("--growth", metavar="FACTOR", type=factor, default=1.0, help="multiplies the rate (default: 1)")
    add("--ttft-limit", metavar="TIME", type=duration, default=5.0, help="to the first token (default: 5s)")
    add(
        "--tpot-limit", metavar="TIME", type=duration, default=0.05, help="for each later one (default: 50ms)"
    )
    add("--policy", default="default", help="a config file, or a policy of `epp simulate` (default: default)")
    add(
        "--window",
        metavar="TIME",
        type=duration,
        default=300.0,
        help="the limits must hold in every period this long, adjusted to hold 2,000 to 20,000 requests (default: 5m)",
    )
    add(
        "--margin",
        metavar="PERCENT",
        type=between(float, 0, 100),
        default=5.0,
        help="plan for servers so much slower than the engine (default: 5)",
    )
    add_report_flags(parser, _REPORT)
    return parser
