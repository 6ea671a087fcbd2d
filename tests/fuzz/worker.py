"""One target under libFuzzer, which takes the process over: `worker NAME CORPUS OPTIONS...`."""

import sys

import atheris

from tests.fuzz import load

# These parse nothing, and instrumenting takes seconds.
UNWATCHED = ["epp._proto", "epp.plugins", "epp.tools", "epp.telemetry"]

with atheris.instrument_imports(include=["epp"], exclude=UNWATCHED):
    check = load(sys.argv.pop(1))

atheris.Setup(sys.argv, check)
atheris.Fuzz()
