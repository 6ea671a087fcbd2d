import argparse
import sys
from pathlib import Path

from benchmarks.peers.launch import program
from benchmarks.routing import (
    autoscaling,
    goodput,
    overload,
    parts,
    path,
    peers,
    shares,
    shortlist,
    targets,
    targets_cpu,
    targets_harm,
    targets_live,
    tiers,
)
from benchmarks.routing.lab import CASES, SEEDS, Lab
from epp.tools.testbed.isolation import is_isolated, run_isolated

SECTIONS = {
    "strict": peers.strict,
    "loose": peers.loose,
    "goodput": goodput.against_release,
    "ablation": parts.ablation,
    "pacing": parts.pacing,
    "tiers": tiers.host_tier,
    "shortlist": shortlist.against_scoring_all,
    "overload": overload.overload,
    "shares": shares.shares,
    "targets": targets.targets,
    "splitting": targets.splitting,
    "shedding": targets.shedding,
    "targets-harm": targets_harm.no_harm,
    "targets-live": targets_live.on_inference_sim,
    "targets-cpu": targets_cpu.pick_cost,
    "autoscaling": autoscaling.against_queue_length,
    "path": path.request_path,
}
TRACE = Path("../shared/traces/mooncake-conversation.jsonl")


def main():
    parser = argparse.ArgumentParser(
        prog="make bench-routing", description="Compares routing policies. Exits 1 if a target is missed."
    )
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--trace", type=Path, help=f"Mooncake's conversation trace (default: {TRACE})")
    parser.add_argument("--requests", type=int, help="so many in every run, for a quick look")
    parser.add_argument("--workloads", nargs="+", choices=CASES, help="only these (default: all)")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, help="for the sections on targets")
    parser.add_argument("--cache", type=Path, help="keep runs here; delete a policy's folders if it changes")
    parser.add_argument("--sim", type=program, metavar="PATH", help="llm-d-inference-sim, for targets-live")
    parser.add_argument(
        "--sidecar", type=program, metavar="PATH", help="llm-d's pd-sidecar, to split there too"
    )
    args = parser.parse_args()
    if args.sim and not is_isolated():
        run_isolated([sys.executable, "-m", "benchmarks.routing", *sys.argv[1:]])
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    if args.trace and not args.trace.is_file():
        parser.error(f"{args.trace} is not a file")
    trace = args.trace or (TRACE if TRACE.is_file() else None)
    if not trace:
        print("Without --trace, the workloads that replay it are left out, and the means will differ.")
    lab = Lab(trace, args.cache, args.requests, args.sim, args.sidecar)
    lab.cases, lab.seeds = [case for case in lab.cases if case in (args.workloads or CASES)], args.seeds
    return int(False in [SECTIONS[name](lab) for name in args.sections or SECTIONS])


sys.exit(main())
