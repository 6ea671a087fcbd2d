"""Starts the picker and Envoy, starts either again if it dies, and drains them at a signal."""

import http.client
import logging
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from epp.core.errors import SetupError
from epp.tools.envoy.config import ProxyConfig
from epp.tools.testbed.process import LOOPBACK, Process

log = logging.getLogger(__name__)

_POLL_S = 0.1
_MAX_RESTARTS = 3
_RESTART_WINDOW_S = 60.0


@dataclass(slots=True)
class Child:
    """One of the two programs. It shares this process's standard error."""

    name: str
    argv: Sequence[object]
    ready: Callable[[], bool]
    stdout: int | None = None
    process: Process | None = None
    restarts: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_RESTARTS))
    """When it was last started again, oldest first."""


class Supervisor:
    def __init__(self, picker: Child, envoy: Child, config: ProxyConfig) -> None:
        # In this order, the port opens only once there is a picker to ask.
        self._children = picker, envoy
        self._config = config
        self._signals = 0

    def run(self, announce: Callable[[], None], drain_delay_s: float, drain_timeout_s: float) -> int:
        """Serves until a signal, and returns the exit status. Raises `SetupError` if a child cannot start."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            # nohup ignores SIGHUP on our behalf.
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._count_signal)
        try:
            for child in self._children:
                self._start(child)
            if self._signals:
                return 0
            announce()
            healthy = self._keep_running()
            self._drain(drain_delay_s if healthy else 0, drain_timeout_s)
            return 0 if healthy else 1
        finally:
            # The picker goes first, so that its refusals of queued requests still reach their clients.
            for child in self._children:
                if child.process:
                    child.process.stop()

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def _start(self, child: Child) -> None:
        if not self._signals:
            child.process = Process(child.name, child.argv, None, stdout=child.stdout)
            child.process.wait_until(lambda: self._signals or child.ready())

    def _keep_running(self) -> bool:
        """Returns True at a signal, or False when a child cannot be kept running."""
        while not self._signals:
            time.sleep(_POLL_S)
            for child in self._children:
                try:
                    self._restart_if_dead(child)
                except SetupError as error:
                    log.error("giving up", extra={"error": str(error)})
                    return False
        return True

    def _restart_if_dead(self, child: Child) -> None:
        assert child.process is not None
        try:
            child.process.check()
        except SetupError as death:
            child.process.stop(0)
            now = time.monotonic()
            if len(child.restarts) == _MAX_RESTARTS and now - child.restarts[0] < _RESTART_WINDOW_S:
                raise SetupError(
                    f"{death}, after {_MAX_RESTARTS} restarts in {_RESTART_WINDOW_S:g} s"
                ) from None
            child.restarts.append(now)
            log.error("starting a process again", extra={"cause": str(death)})
            self._start(child)

    def _drain(self, delay_s: float, timeout_s: float) -> None:
        """Closes the port after `delay_s`, and waits for open requests. A second signal ends the wait."""
        log.info("draining the proxy", extra={"timeout_seconds": timeout_s})
        began = time.monotonic()

        def waiting(limit_s: float) -> bool:
            time.sleep(_POLL_S)
            return self._signals < 2 and time.monotonic() - began < limit_s

        try:
            # From now on each response closes its connection, so that no client keeps one.
            self._admin("POST", "/healthcheck/fail")
            while waiting(min(delay_s, timeout_s)):
                pass
            self._admin("POST", "/drain_listeners")
            while waiting(timeout_s) and self._busy():
                pass
            if self._busy():
                log.warning("open requests are cut; to give them longer, raise --drain-timeout")
        except (OSError, http.client.HTTPException):
            log.warning("Envoy is gone, so there is nothing to drain")

    def _busy(self) -> bool:
        """Whether a request is open, or the end of a response has yet to be sent to a slow client."""
        gauges = f"http.{self._config.listener_name}.downstream_(rq_active|cx_tx_bytes_buffered)"
        return any(
            not line.endswith(": 0") for line in self._admin("GET", f"/stats?filter={gauges}").splitlines()
        )

    def _admin(self, method: str, path: str) -> str:
        with closing(http.client.HTTPConnection(LOOPBACK, self._config.admin_port, timeout=5)) as connection:
            connection.request(method, path)
            return connection.getresponse().read().decode()
