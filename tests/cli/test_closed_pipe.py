"""`epp ... | head` ends quietly."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("command", [["-um", "epp", "--help"], ["-m", "epp", "explain", "--help"]])
def test_a_reader_that_has_gone_causes_no_traceback(command):
    reading, writing = os.pipe()
    os.close(reading)
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with os.fdopen(writing, "w") as pipe:
        done = subprocess.run([sys.executable, *command], stdout=pipe, stderr=subprocess.PIPE, env=environ)
    assert (done.returncode, done.stderr) == (141, b"")
