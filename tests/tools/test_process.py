import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from epp.core.errors import SetupError
from epp.tools.testbed import process
from epp.tools.testbed.process import Process, free_port
from epp.tools.testbed.wait import until
from tests.support.stack import alive

STUBBORN = ["sh", "-c", "trap '' TERM; sleep 300 & echo $!; wait"]


def test_stop_ends_a_stubborn_child_and_what_it_started(tmp_path):
    before = psutil.Process().children()
    child = Process("sh", STUBBORN, tmp_path / "log")
    grandchild = int(until(child.log))
    child.stop(grace=0.05)
    child.stop()
    assert child.returncode == -signal.SIGKILL
    until(lambda: not alive(grandchild))
    assert psutil.Process().children() == before


def test_stop_asks_first(tmp_path):
    with Process("sleep", ["sleep", 300], tmp_path / "log") as child:
        assert child.returncode is None
    assert child.returncode == -signal.SIGTERM


def test_children_end_when_their_parent_is_killed(tmp_path):
    script = (
        "import pathlib, sys; from epp.tools.testbed.process import Process\n"
        "child = Process('sh', sys.argv[2:], pathlib.Path(sys.argv[1])); sys.stdin.read()"
    )
    log = tmp_path / "log"
    with subprocess.Popen([sys.executable, "-c", script, log, *STUBBORN], stdin=subprocess.PIPE) as parent:
        until(lambda: log.exists() and log.read_text())
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) == 3
    until(lambda: not any(alive(member.pid) for member in family))


def test_a_child_outlives_the_thread_that_started_it(tmp_path):
    started = []
    thread = threading.Thread(target=lambda: started.append(Process("sh", STUBBORN, tmp_path / "log")))
    thread.start()
    thread.join()
    started[0].wait_until(started[0].log)
    assert started[0].returncode is None
    started[0].stop(0)


@pytest.mark.parametrize(
    ("argv", "timeout", "message"),
    [
        (["sh", "-c", "echo no >&2; exit 3"], 60, "it exited with status 3; its log ends:\n  no"),
        (["sh", "-c", "kill -s KILL $$"], 60, "it was ended by signal 9 and wrote nothing"),
        (["sleep", 300], 0.05, "it was not ready after 0.05 s"),
        (["./absent"], 60, "cannot start it: ./absent: No such file"),
    ],
)
def test_a_failed_start_is_explained_and_leaves_nothing(tmp_path, argv, timeout, message):
    before = psutil.Process().children()
    with pytest.raises(SetupError, match=message):
        Process("it", argv, tmp_path / "log").wait_until(lambda: False, timeout)
    assert psutil.Process().children() == before


def test_ports_that_are_claimed_or_in_use_are_passed_over(monkeypatch):
    claimed, busy, free = free_port(), free_port(), free_port()
    with socket.create_server(("127.0.0.2", busy)):
        process._claims.pop().close()
        process._claims.pop().close()
        monkeypatch.setattr(process, "_PORTS", [claimed, busy, free] * 67)
        assert free_port() == free
        with pytest.raises(SetupError, match="no free port"):
            free_port()
