"""`epp proxy` as a process."""

import json
import os
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import psutil

from epp.tools.testbed.process import LOOPBACK, Process, free_port
from epp.tools.testbed.stack import EPP


@contextmanager
def running_proxy(directory, *flags):
    """Gives the `process`, its `port` and `url`, a `client`, and `ready`: the line that announced it."""
    port = free_port()
    argv = [*EPP, "proxy", f"--listen={LOOPBACK}:{port}", *flags]
    env = {"PATH": os.environ["PATH"], "HOME": str(directory), "TMPDIR": str(directory)}
    process = Process("the proxy", argv, directory / f"proxy-{port}.log", env=env)
    url = f"http://{LOOPBACK}:{port}"
    limits = httpx.Limits(max_connections=None)
    try:
        process.wait_until(lambda: logged(process, "url"))
        with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False, limits=limits) as client:
            yield SimpleNamespace(
                process=process, port=port, url=url, client=client, ready=logged(process, "url")[0]
            )
    finally:
        process.stop(0)
        # pytest shows this only for a test that failed.
        print(process.log()[-8000:])


def logged(process, field):
    """The complete JSON lines of its log that have this field."""
    lines = [json.loads(line) for line in process.log().split("\n")[:-1] if line.startswith("{")]
    return [line for line in lines if field in line]


def descendants(proxy):
    return psutil.Process(proxy.process.pid).children(recursive=True)


def child(proxy, word):
    """The living child that has this word among its arguments, or None."""
    for process in descendants(proxy):
        try:
            if word in process.cmdline():
                return process
        except psutil.NoSuchProcess:
            continue
    return None
