"""What `epp simulate`, `epp calibrate` and `epp plan` share: flag types, progress and messages."""

import argparse
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from epp.plugin.units import parse_duration
from epp.tools.sim.capacity.windows import Recording
from epp.tools.sim.traces import TraceFile
from epp.tools.sim.workloads import Job

N = TypeVar("N", int, float)

_MAX_MESSAGES = 50


def add_recording_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", metavar="FILE", type=Path, required=True, help="from --record-trace")
    parser.add_argument(
        "--model", metavar="NAME,...", default="", help="only these models' requests (default: all)"
    )


def add_report_flags(parser: argparse.ArgumentParser, default: Path) -> None:
    add = parser.add_argument
    add("--seed", type=int, default=0, help="one seed gives one result (default: %(default)s)")
    add("--json", action="store_true", help="print JSON, and write no report unless --report is given")
    add("--report", metavar="FILE", type=Path, help=f"the HTML report, with plots (default: {default})")


def open_recording(args: argparse.Namespace) -> Recording:
    return Recording(TraceFile(args.trace), [*filter(None, map(str.strip, args.model.split(",")))], say)


def print_notes(assumptions: Sequence[str], warnings: Sequence[str]) -> None:
    print("Assumptions:", *(f"- {text}" for text in assumptions), "", sep="\n")
    for text in warnings:
        print(f"Warning: {text}", end="\n\n")


@contextmanager
def first_of_each_message() -> Iterator[None]:
    logging.getLogger("epp").addHandler(handler := _FirstOfEach())
    try:
        yield
    finally:
        logging.getLogger("epp").removeHandler(handler)


def say(label: str) -> None:
    """Shows progress on standard error, which leaves standard output to the result."""
    print(label, file=sys.stderr, flush=True)


def show_progress(jobs: Sequence[Job], label: str) -> Iterable[Job]:
    if not sys.stderr.isatty():
        say(label)
        return jobs
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    return track(jobs, escape(label), console=Console(stderr=True), transient=True)


class _FirstOfEach(logging.StreamHandler):  # type: ignore[type-arg]
    """Prints each message once, since what goes wrong for one simulated request goes wrong for thousands."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[object] = set()

    def emit(self, record: logging.LogRecord) -> None:
        # An exception's own text may differ for each request, so only its type counts.
        kind = record.getMessage(), record.exc_info and record.exc_info[0]
        if kind not in self._seen and len(self._seen) < _MAX_MESSAGES:
            self._seen.add(kind)
            super().emit(record)


def between(read: Callable[[str], N], low: N, high: N) -> Callable[[str], N]:
    def check(text: str) -> N:
        try:
            if low <= (value := read(text)) <= high:
                return value
        except ValueError:
            pass
        kinds: dict[object, str] = {int: "a whole number", _seconds: "a duration, in seconds,"}
        kind = kinds.get(read, "a number")
        raise argparse.ArgumentTypeError(f"{text!r} is not {kind} from {low:,} to {high:,}")

    return check


def _seconds(text: str) -> float:
    return parse_duration(text) if text[-1:].isalpha() else float(text)


def _factor(text: str) -> float:
    return float(text.lower().removesuffix("x"))


duration = between(_seconds, 0.001, 86_400)
factor = between(_factor, 0.001, 1000)
