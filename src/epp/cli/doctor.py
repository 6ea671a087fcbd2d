"""`epp doctor`: checks a deployment, and exits with 1 if it finds a fault."""

import argparse
import asyncio
import json
import logging
import os
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from epp.admin.client import USUAL_PORT, ask
from epp.admin.text import show
from epp.cli import flags
from epp.cli.flag_table import FLAGS
from epp.cli.goflags import scan
from epp.config.options import Settings
from epp.core.errors import SetupError
from epp.discovery.kube import Json
from epp.plugin.units import parse_duration
from epp.tools.doctor import Inputs, examine
from epp.tools.doctor.findings import Finding, Level, counted

FORMAT_VERSION = 1
_DISCOVERY_FLAGS = {"pool-name", "endpoint-selector", "endpoints", "endpoints-file"}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="epp doctor",
        usage="%(prog)s [--json] [--service-account NAME] [--bypass-after TIME] [PICKER'S FLAGS]",
        description="Checks a deployment and gives the fix for each finding. It changes nothing, and exits with 1 on "
        "a fault. It takes all of the picker's flags, such as --pool-name, --pool-namespace and --kubeconfig. In the "
        f"picker's pod, or after a port-forward to its --admin-port ({USUAL_PORT}; 0 asks no picker), it needs none.",
        allow_abbrev=False,
        # Else -h would swallow Go's spelling of a flag, as in -ha-enable-leader-election.
        add_help=False,
    )
    parser.add_argument("--help", action="help", help="show this and exit")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--service-account",
        default="",
        metavar="NAME",
        help="the picker's, if it cannot be found; or NAMESPACE:NAME",
    )
    parser.add_argument(
        "--bypass-after",
        default="30s",
        metavar="TIME",
        help="how long pods may be busy with no traffic at the picker (30s)",
    )
    args, rest = parser.parse_known_args(["--help"] if "-h" in argv else argv)
    try:
        bypass_after = parse_duration(args.bypass_after)
    except ValueError as error:
        raise SetupError(f"--bypass-after: {error}") from None
    # The findings say all that the scraper would log.
    logging.getLogger("epp").addHandler(logging.NullHandler())

    settings, picker, notes = _find_picker(rest)
    findings = [*asyncio.run(examine(Inputs(settings, picker, args.service_account, bypass_after))), *notes]
    healthy = all(finding.level != "fault" for finding in findings)
    if args.json:
        report = {"version": FORMAT_VERSION, "healthy": healthy, "findings": list(map(asdict, findings))}
        print(json.dumps(report, indent=2))
    else:
        show(_lines(findings))
    return int(not healthy)


def _find_picker(argv: list[str]) -> tuple[Settings, Json | None, list[Finding]]:
    """Returns the settings to check, a running picker's /api/pool if one answers, and findings about it.

    With no flag that says where the endpoints are, that picker's own flags apply.
    """
    given, settings = scan(argv, FLAGS)[0], flags.parse(argv, os.environ)
    port, unasked = (
        given.get("admin-port", USUAL_PORT),
        "No running picker was asked, so its traffic was not checked.",
    )
    if not port:
        return settings, None, [Finding("skipped", "picker", unasked)]
    try:
        picker = ask(port, "pool")
    except SetupError as error:
        level: Level = "fault" if "admin-port" in given else "skipped"
        return (
            settings,
            None,
            [Finding(level, "picker", unasked, f"{str(error)[0].upper()}{str(error)[1:]}.")],
        )
    asked = settings.pool_namespace, settings.pool_name
    if given.get("pool-name") and asked != (running := (picker["namespace"], picker["name"])):
        message = f"The picker at port {port} serves {'/'.join(running)}, not {'/'.join(asked)}, so it was not asked."
        return (
            settings,
            None,
            [Finding("warning", "picker", message, "Forward a port to this pool's picker.")],
        )
    own = picker["picker"]["flags"]
    if _DISCOVERY_FLAGS & given.keys():
        own = [flag for flag in own if flag.startswith(("--ha-", "--metrics-"))]
    return replace(flags.parse([*own, *argv], os.environ), admin_port=port), picker, []


def _lines(findings: Sequence[Finding]) -> Iterator[str]:
    width = max(60, min(120, shutil.get_terminal_size().columns))
    column = 9 + max(len(finding.check) for finding in findings) + 2

    def wrap(label: str, text: str) -> list[str]:
        return textwrap.wrap(
            text,
            width,
            initial_indent=label.ljust(column),
            subsequent_indent=" " * column,
            break_long_words=False,
            break_on_hyphens=False,
        )

    for finding in findings:
        level = finding.level.upper() if finding.level in ("fault", "warning") else finding.level
        yield from wrap(f"{level:<9}{finding.check}", finding.message)
        if finding.fix:
            yield from wrap("", f"{'Hint' if finding.level == 'skipped' else 'Fix'}: {finding.fix}")
    levels = Counter(finding.level for finding in findings)
    yield ""
    yield f"{counted(levels['fault'], 'fault')}, {counted(levels['warning'], 'warning')}, {levels['skipped']} skipped."
