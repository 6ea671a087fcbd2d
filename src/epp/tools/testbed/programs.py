"""The picker and Envoy as child processes that a test or a soak can stop, signal, restart and inspect."""

import os
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx

from epp.tools.testbed.envoy import EnvoyConfig, start_envoy
from epp.tools.testbed.process import LOOPBACK, Process, Running, answers, free_port
from epp.tools.testbed.samples import Samples
from epp.tools.testbed.stack import EPP, picker_health

SUBSET_HEADER = "x-test-subset-hint"
# The picker reads flags, credentials and the cluster's address from its environment, so it inherits little.
_INHERITED = ("PATH", "LANG", "LC_", "TMPDIR", "PYTHON", "LD_LIBRARY_PATH", "DYLD_", "COVERAGE_")


class _Program(Running):
    """A program with a temporary directory and an HTTP client. After `stop`, `start` runs it again on the same ports."""

    process: Process
    """Set by `start`."""

    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="epp-test-"))
        self._last_log = ""
        # Loading the system's certificates takes longer than most tests, and nothing here speaks HTTPS.
        self.client = httpx.Client(timeout=60, trust_env=False, verify=False)

    @property
    def pid(self) -> int:
        return self.process.pid

    def log(self) -> str:
        """Standard output and standard error so far."""
        return self.process.log() if self.directory.exists() else self._last_log

    def signal(self, number: int) -> None:
        self.process.signal(number)

    def wait(self, timeout: float = 60) -> int:
        """Waits for the program to end, and returns its exit status."""
        return self.process.wait(timeout)

    def stop(self) -> None:
        """Kills it. For a graceful stop, use `signal` and `wait`."""
        if hasattr(self, "process"):
            self.process.stop(0)

    def close(self) -> None:
        self.stop()
        self.client.close()
        if hasattr(self, "process"):
            self._last_log = self.log()
            # pytest shows this only for a test that failed.
            print(f"--- {self.process.name} ---\n{self._last_log[-8000:]}")
        shutil.rmtree(self.directory, ignore_errors=True)


class Picker(_Program):
    """`python -m epp` on free loopback ports, in plain text, with an admin port and no metrics auth.

    A flag given here replaces the default of that name, and `omit` names defaults to leave out.
    `ready=False` does not wait for gRPC health. `command` replaces `python -m epp`.
    """

    def __init__(
        self,
        *flags: object,
        env: Mapping[str, object] | None = None,
        ready: bool = True,
        omit: Collection[str] = (),
        command: Sequence[object] = EPP,
    ) -> None:
        super().__init__()
        words = [str(flag) for flag in flags]
        defaults: dict[str, str | int] = {
            "--bind-address": LOOPBACK,
            **{f"--{name}-port": free_port() for name in ("grpc", "grpc-health", "metrics", "admin")},
            "--secure-serving": "false",
            "--metrics-endpoint-auth": "false",
        }
        given: dict[str, str | int] = {}
        for flag, following in zip(words, [*words[1:], ""], strict=False):
            name, equals, value = flag.partition("=")
            given[name] = value if equals else following
        added = [f"{k}={v}" for k, v in defaults.items() if k not in given and k not in omit]
        self.argv = [*command, *added, *words]
        self.port, self.health_port, self.metrics_port, self.admin_port = (
            int((defaults | given)[f"--{name}-port"]) for name in ("grpc", "grpc-health", "metrics", "admin")
        )
        self.address = f"{LOOPBACK}:{self.port}"
        self.metrics_url = f"http://{LOOPBACK}:{self.metrics_port}/metrics"
        self.admin_url = f"http://{LOOPBACK}:{self.admin_port}"
        self.env = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
        self.env |= {"HOME": str(self.directory)} | {k: str(v) for k, v in (env or {}).items()}
        self._ready = ready

    def start(self) -> None:
        self.process = Process("the picker", self.argv, self.directory / "picker.log", env=self.env)
        if self._ready:
            self.wait_ready()

    def wait_ready(self, service: str = "") -> None:
        self.process.wait_until(lambda: self.health(service) == "SERVING")

    def health(self, service: str = "") -> str | None:
        """`SERVING`, `NOT_SERVING` and so on; None if nothing answers."""
        return picker_health(self.health_port, service)

    def pool(self) -> Any:
        """The admin port's `/api/pool`."""
        return self.client.get(f"{self.admin_url}/api/pool").raise_for_status().json()

    def metrics(self, token: str | None = None) -> Samples:
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return Samples(self.client.get(self.metrics_url, headers=headers).raise_for_status().text)


class Envoy(_Program):
    """Envoy in front of pickers, each a `Picker` or a port. Options are the fields of `EnvoyConfig`.

    `client` is an `httpx.Client` for it, and `async_client()` makes the other kind.
    """

    def __init__(
        self, *pickers: Picker | int, workers: int = 1, log_level: str = "warn", **options: Any
    ) -> None:
        super().__init__()
        self.port, self.admin_port = free_port(), free_port()
        ports = [picker if isinstance(picker, int) else picker.port for picker in pickers]
        options.setdefault("subset_header", SUBSET_HEADER)
        self.config = EnvoyConfig(self.port, ports, self.admin_port, **options)
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.client.base_url = self.url
        self._workers, self._log_level = workers, log_level

    def start(self) -> None:
        self.process = start_envoy(
            self.config, self.directory, workers=self._workers, log_level=self._log_level
        )
        self.process.wait_until(lambda: answers(self.admin_port, "/ready"))

    def async_client(self) -> httpx.AsyncClient:
        limits = httpx.Limits(max_connections=None)
        return httpx.AsyncClient(base_url=self.url, timeout=60, limits=limits, trust_env=False, verify=False)

    def stats(self) -> dict[str, int]:
        """Envoy's counters and gauges by name, such as `cluster.pool.upstream_rq_retry`."""
        page = self.client.get(f"http://{LOOPBACK}:{self.admin_port}/stats?format=json").json()
        return {stat["name"]: stat["value"] for stat in page["stats"] if "name" in stat}
