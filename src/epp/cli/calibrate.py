"""`epp calibrate`: fit an engine model to a recorded trace."""

import argparse
import json
import textwrap
from pathlib import Path

import yaml

from epp.cli.offline import (
    add_recording_flags,
    between,
    first_of_each_message,
    open_recording,
    print_notes,
    say,
)
from epp.core.errors import SetupError
from epp.tools.sim import report
from epp.tools.sim.capacity.calibration import Calibration, calibrate
from epp.tools.sim.capacity.replay import METRICS


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if args.out.resolve() == args.trace.resolve():
        raise SetupError("--out is the trace itself; name another file")
    if not args.out.parent.is_dir():
        raise SetupError(f"cannot write {args.out}: there is no directory {args.out.parent}")
    with first_of_each_message():
        calibration = calibrate(open_recording(args), args.kv_tokens, args.max_running, say)
    if args.json:
        print(json.dumps(calibration.as_json(), indent=2))
    else:
        report.print_table(calibration.table())
        print_notes(calibration.assumptions, calibration.warnings)
    try:
        args.out.write_text(_engine_file(calibration), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"cannot write {args.out}: {error.strerror}; choose another --out") from None
    say(f"Wrote {args.out}.")
    return 0


def _engine_file(calibration: Calibration) -> str:
    errors = ", ".join(f"{METRICS[name]} {e.median_error:.1%}" for name, e in calibration.errors.items())
    notes = (
        f"Fitted by `epp calibrate`. Median errors: {errors}.",
        *calibration.assumptions,
        *calibration.warnings,
    )
    comment = "".join(f"# {line}\n" for note in notes for line in textwrap.wrap(note, 100))
    return comment + yaml.safe_dump(calibration.settings(), sort_keys=False)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epp calibrate",
        description="Fits an engine model to the busiest part of a trace, and checks it on later requests.",
    )
    add_recording_flags(parser)
    add = parser.add_argument
    add("--out", metavar="FILE", type=Path, required=True, help="the engine file to write, for --engine")
    add(
        "--kv-tokens",
        metavar="N",
        type=between(int, 1024, 10**9),
        help="the size of a server's KV cache (default: what its metrics said)",
    )
    add(
        "--max-running",
        metavar="N",
        type=between(int, 1, 100_000),
        help="the most requests that a server runs at once (default: fitted, if the trace reaches it)",
    )
    add("--json", action="store_true", help="print JSON")
    return parser
