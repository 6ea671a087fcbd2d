"""The `epp` command. With flags alone it serves; each subcommand is a module here, imported when run."""

import difflib
import os
import sys
from importlib import import_module

from epp.core.errors import SetupError

COMMANDS = {
    "proxy": "run the picker and Envoy in front of model servers, with no cluster",
    "demo": "run the picker, Envoy and simulated model servers on loopback",
    "check-config": "check a config and print the pipeline that it builds",
    "doctor": "check a deployment, and give the fix for each fault",
    "explain": "say why a request went where it did",
    "simulate": "try policies on a simulated pool, in virtual time",
    "calibrate": "fit an engine model to a recorded trace",
    "plan": "find the fewest replicas that serve a recorded trace within latency limits",
    "bench": "send a workload over HTTP and measure it",
    "sim-server": "run a simulated model server",
}
_BROKEN_PIPE = 141
"""What a shell reports for any other program whose reader has gone."""


def main(argv: list[str] | None = None) -> int:
    try:
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        finally:
            print(end="", flush=True)
    except* BrokenPipeError:
        # The reader has gone, as `head` does. Python flushes both streams again at exit, which must not fail.
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return _BROKEN_PIPE


def _run(args: list[str]) -> int:
    command, args = (args[0], args[1:]) if args and args[0][:1] not in ("", "-") else ("serve", args)
    try:
        if command != "serve" and command not in COMMANDS:
            choices = difflib.get_close_matches(command, COMMANDS, 1) or COMMANDS
            raise SetupError(f"unknown command {command!r}; try {', '.join(choices)}")
        status: int = import_module(f"epp.cli.{command.replace('-', '_')}").main(args)
    except SetupError as error:
        print(f"epp: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


# Python maps 16 KiB of stack whenever a call passes the end of what it has, and unmaps it on the return. Deep imports
# can do that thousands of times, which is a twelfth of start-up. One large frame gets it a piece with room for them all.
_run.__code__ = _run.__code__.replace(co_stacksize=1 << 15)
