"""What `epp proxy` refuses, and its parts that need no Envoy."""

import logging
import os
import signal
import socket
import sys

import pytest

from epp.cli import main, proxy
from epp.core.errors import SetupError
from epp.tools.envoy import program
from epp.tools.envoy.config import ProxyConfig
from epp.tools.proxy.access_log import AccessLog
from epp.tools.proxy.supervisor import Child, Supervisor
from epp.tools.testbed.process import free_port
from epp.tools.testbed.wait import until


@pytest.fixture
def refusal(capsys):
    def run(*flags):
        assert main(["proxy", f"--listen=127.0.0.1:{free_port()}", *flags]) == 2
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--listen 8080", "--listen '8080': it has no port, or no host; write IP:PORT"),
        ("--listen 127.0.0.1:http", "'http' is not a port"),
        ("--listen 127.0.0.300:80", "--listen '127.0.0.300:80': "),
        ("--endpoints https://127.0.0.1:1", "'https://127.0.0.1:1': model servers are reached in plain HTTP"),
        ("--endpoints 127.0.0.1:1 --endpoints-file e", "exclude each other; keep one"),
        ("--listen localhost:9 --endpoints http://127.0.0.1:9", "is where the proxy listens"),
        ("--endpoint 127.0.0.1:1", "did you mean --endpoints?"),
        ("--endpoints 127.0.0.1:1 127.0.0.1:2", "join the values of --endpoints with commas"),
        ("--workers 0", "--workers must be 1 or more"),
        ("--grpc-port 0", "leave them out for free ports"),
        ("--destination-endpoint-hint-key x", "remove the flag"),
    ],
)
def test_a_bad_flag_is_explained(refusal, flags, complaint):
    assert complaint in refusal(*flags.split())


@pytest.mark.parametrize("flag", ["--listen=127.0.0.1:", "--metrics-port=", "--grpc-health-port="])
def test_a_taken_port_is_named_with_its_flag(refusal, flag):
    # Envoy's own sockets allow sharing, so it would take such a port too.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        said = refusal("--endpoints=127.0.0.1:1", f"{flag}{port}")
    assert f"127.0.0.1:{port} (Address already in use); change {flag.partition('=')[0]}\n" in said


def test_a_missing_envoy_names_the_fix(refusal, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(program, "find_spec", lambda name: None)
    assert "`proxy`" in refusal("--endpoints=127.0.0.1:1")


def test_an_old_or_broken_envoy_is_named(tmp_path, caplog):
    assert not proxy._is_old(program.find_envoy())
    (envoy := tmp_path / "envoy").write_text("#!/bin/sh\necho envoy version: abc/1.33.2/Clean\n")
    with pytest.raises(SetupError, match=r"does not run as Envoy .*Permission denied"):
        proxy._is_old(envoy)
    envoy.chmod(0o755)
    assert proxy._is_old(envoy)
    assert "Envoy 1.33, which cannot retry a request on another server; use 1.37" in caplog.text


def test_a_child_that_keeps_dying_ends_the_other_too(monkeypatch, caplog):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    steady = Child("steady", [sys.executable, "-c", "import time; time.sleep(60)"], lambda: True)
    dying = Child("dying", ["/bin/sh", "-c", "exit 3"], lambda: True)
    assert Supervisor(steady, dying, ProxyConfig(0, [], free_port())).run(lambda: None, 0, 1) == 1
    (last,) = (record.error for record in caplog.records if record.msg == "giving up")
    assert last == "dying exited with status 3, after 3 restarts in 60 s"
    assert steady.process.returncode == -signal.SIGTERM


def test_an_access_log_that_nobody_reads_drops_lines_and_holds_nothing_up(caplog):
    reading, writing = os.pipe()
    access_log = AccessLog(writing)
    for _ in range(20_000):
        os.write(access_log.pipe, b"x" * 99 + b"\n")
    until(lambda: access_log.dropped > 5000, "lines to be dropped")
    assert os.read(reading, 100) == b"x" * 99 + b"\n"
    os.close(reading)
    with caplog.at_level(logging.WARNING):
        access_log.close()
    assert "lines were dropped" in caplog.text
