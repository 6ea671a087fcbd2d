"""Child processes that cannot outlive their parent, and free ports for them to listen on."""

import asyncio
import contextlib
import http.client
import os
import random
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from epp.core.errors import SetupError

LOOPBACK = "127.0.0.1"

# Below the range that systems give to outgoing connections, so none can take a port that was handed out.
_PORTS = range(10_000, 30_000)
_MAX_CLAIMS = 200
_claims: deque[socket.socket] = deque()

# The guard's input is a pipe from the parent, which the system closes however the parent ends.
_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0")


def free_port() -> int:
    """A TCP port that is free on every address, and that no other caller on this machine is given.

    The claim is a UDP socket on the same number: other processes see it, and it ends with this one.
    """
    for port in random.SystemRandom().sample(_PORTS, 200):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((LOOPBACK, port))
            _try_binding(port)
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > _MAX_CLAIMS:
            _claims.popleft().close()
        return port
    raise SetupError(f"found no free port from {_PORTS[0]} to {_PORTS[-1]}")


def _try_binding(port: int) -> None:
    dual = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if dual else socket.AF_INET) as probe:
        if dual:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        probe.bind(("", port))


def listening(port: int, host: str = LOOPBACK) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def answers(port: int, path: str, host: str = LOOPBACK) -> bool:
    """Whether a GET gives 200."""
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


class Process:
    """Starts a program, with its output appended to `log_path`.

    With no `log_path` it shares this process's output. `stdout` is a descriptor for its standard output alone.

    It runs in a process group of its own, out of reach of the terminal's Ctrl-C, beside a guard that kills
    the group once this object is stopped or this process is gone. `env` replaces the environment.
    """

    def __init__(
        self,
        name: str,
        argv: Sequence[object],
        log_path: Path | None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stdout: int | None = None,
    ) -> None:
        self.name = name
        self.log_path = log_path
        with log_path.open("ab") if log_path else contextlib.nullcontext() as log:
            self._guard = subprocess.Popen(
                _GUARD, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
            )
            try:
                self._child = subprocess.Popen(
                    [str(word) for word in argv],
                    stdin=subprocess.DEVNULL,
                    stdout=log if stdout is None else stdout,
                    stderr=log,
                    env=env,
                    cwd=cwd,
                    process_group=self._guard.pid,
                )
            except OSError as error:
                self._guard.communicate()
                raise SetupError(f"cannot start {name}: {argv[0]}: {error.strerror}") from None
        self.pid = self._child.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def returncode(self) -> int | None:
        """None while it runs; negative if a signal ended it."""
        return self._child.poll()

    def log(self) -> str:
        return self.log_path.read_text(errors="replace") if self.log_path else ""

    def signal(self, number: int) -> None:
        self._child.send_signal(number)

    def wait(self, timeout: float | None = None) -> int:
        return self._child.wait(timeout)

    def check(self) -> None:
        """Raises `SetupError`, with the end of the log, if the program has ended."""
        if (status := self.returncode) is not None:
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            raise self._failure(how)

    def wait_until(self, ready: Callable[[], object], timeout: float = 120, poll_s: float = 0.025) -> Self:
        """Waits for the program to be ready. If it never is, stops it and says why."""
        deadline = time.monotonic() + timeout
        try:
            while not ready():
                self.check()
                if time.monotonic() > deadline:
                    raise self._failure(f"was not ready after {timeout:g} s")
                time.sleep(poll_s)
        except BaseException:
            self.stop(0)
            raise
        return self

    def stop(self, grace: float = 5) -> None:
        """Sends SIGTERM, and after `grace` seconds kills the program and all that it started."""
        try:
            if grace > 0:
                self.signal(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.wait(grace)
        finally:
            if self._guard.returncode is None:
                # The guard has not been waited for, so the group's id cannot have passed to another.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._guard.pid, signal.SIGKILL)
                self._guard.communicate()
            self._child.kill()
            self.wait()

    def _failure(self, what: str) -> SetupError:
        if self.log_path is None:
            return SetupError(f"{self.name} {what}")
        tail = "".join(f"\n  {line[:500]}" for line in self.log().splitlines()[-20:])
        return SetupError(
            f"{self.name} {what}" + (f"; its log ends:{tail}" if tail else " and wrote nothing")
        )


class Running(ABC):
    """Gives `with` and `async with` to a server that has a blocking `start` and `stop`."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        self.stop()
