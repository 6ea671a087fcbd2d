"""The picker and Envoy as real processes, for end-to-end tests.

with (
    ModelServers(2) as servers,
    Picker("--endpoints", servers.endpoints) as picker,
    Envoy(picker) as envoy,
):
    response = envoy.client.post("/v1/completions", json={"model": "m", "prompt": "hi"})
    assert servers.served(response).requests[-1].json()["prompt"] == "hi"
"""

import base64
import os
import shutil
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
from google.protobuf import json_format, struct_pb2
from prometheus_client.parser import text_string_to_metric_families

from epp.tools.testbed.envoy import EnvoyConfig, start_envoy
from epp.tools.testbed.process import LOOPBACK, Process, answers, free_port
from epp.tools.testbed.stack import picker_health
from tests.support.model_server import ModelServer, ModelServers, Running

__all__ = ["Envoy", "ModelServer", "ModelServers", "Picker", "Samples", "alive", "free_port", "subset_hint"]

_SUBSET_HEADER = "x-test-subset-hint"
# The picker reads flags, credentials and the cluster's address from its environment, so it inherits little.
_INHERITED = ("PATH", "LANG", "LC_", "TMPDIR", "PYTHON", "LD_LIBRARY_PATH", "DYLD_", "COVERAGE_")


def subset_hint(value):
    """Request headers that make `Envoy` send a subset hint: a list of addresses, or any other JSON value."""
    message = json_format.ParseDict(value, struct_pb2.Value())
    return {_SUBSET_HEADER: base64.b64encode(message.SerializeToString()).decode()}


class Samples:
    """A metrics page. Names are those of samples, with their `_total`, `_count` or `_bucket`."""

    def __init__(self, text):
        self.text = text
        self.samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        self.names = {sample.name for sample in self.samples}

    def find(self, name, /, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def value(self, name, /, **labels):
        """The sum of the samples that carry these labels; None if there are none."""
        found = self.find(name, **labels)
        return sum(sample.value for sample in found) if found else None


class _Program(Running):
    """After `stop`, `start` runs it again on the same ports."""

    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="epp-test-"))
        self.process = None
        self._last_log = ""
        # Loading the system's certificates takes longer than most tests, and nothing here speaks HTTPS.
        self.client = httpx.Client(timeout=60, trust_env=False, verify=False)

    @property
    def pid(self):
        return self.process.pid

    def log(self):
        """Standard output and standard error so far."""
        return self.process.log() if self.directory.exists() else self._last_log

    def signal(self, number):
        self.process.signal(number)

    def wait(self, timeout=60):
        """Waits for the program to end, and returns its exit status."""
        return self.process.wait(timeout)

    def stop(self):
        """Kills it. For a graceful stop, use `signal` and `wait`."""
        if self.process:
            self.process.stop(0)

    def close(self):
        self.stop()
        self.client.close()
        if self.process:
            self._last_log = self.log()
            # pytest shows this only for a test that failed.
            print(f"--- {self.process.name} ---\n{self._last_log[-8000:]}")
        shutil.rmtree(self.directory, ignore_errors=True)


class Picker(_Program):
    """`python -m epp` on free loopback ports, in plain text, with an admin port and no metrics auth.

    A flag given here replaces the default of that name, and `omit` names defaults to leave out.
    `ready=False` does not wait for gRPC health. `command` replaces `python -m epp`.
    """

    def __init__(self, *flags, env=None, ready=True, omit=(), command=(sys.executable, "-m", "epp")):
        super().__init__()
        flags = [str(flag) for flag in flags]
        defaults = {
            "--bind-address": LOOPBACK,
            **{f"--{name}-port": free_port() for name in ("grpc", "grpc-health", "metrics", "admin")},
            "--secure-serving": "false",
            "--metrics-endpoint-auth": "false",
        }
        given = {}
        for flag, following in zip(flags, [*flags[1:], ""], strict=False):
            name, equals, value = flag.partition("=")
            given[name] = value if equals else following
        added = [f"{k}={v}" for k, v in defaults.items() if k not in given and k not in omit]
        self.argv = [*command, *added, *flags]
        self.port, self.health_port, self.metrics_port, self.admin_port = (
            int((defaults | given)[f"--{name}-port"]) for name in ("grpc", "grpc-health", "metrics", "admin")
        )
        self.address = f"{LOOPBACK}:{self.port}"
        self.metrics_url = f"http://{LOOPBACK}:{self.metrics_port}/metrics"
        self.admin_url = f"http://{LOOPBACK}:{self.admin_port}"
        self.env = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
        self.env |= {"HOME": str(self.directory)} | {k: str(v) for k, v in (env or {}).items()}
        self._ready = ready

    def start(self):
        self.process = Process("the picker", self.argv, self.directory / "picker.log", env=self.env)
        if self._ready:
            self.wait_ready()

    def wait_ready(self, service=""):
        self.process.wait_until(lambda: self.health(service) == "SERVING")

    def health(self, service=""):
        """`SERVING`, `NOT_SERVING` and so on; None if nothing answers."""
        return picker_health(self.health_port, service)

    def pool(self):
        """The admin port's `/api/pool`."""
        return self.client.get(f"{self.admin_url}/api/pool").raise_for_status().json()

    def metrics(self, token=None):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return Samples(self.client.get(self.metrics_url, headers=headers).raise_for_status().text)


class Envoy(_Program):
    """Envoy in front of pickers, each a `Picker` or a port. Options are the fields of `EnvoyConfig`.

    `client` is an `httpx.Client` for it, and `async_client()` makes the other kind.
    """

    def __init__(self, *pickers, workers=1, log_level="warn", **options):
        super().__init__()
        self.port, self.admin_port = free_port(), free_port()
        ports = [getattr(picker, "port", picker) for picker in pickers]
        options.setdefault("subset_header", _SUBSET_HEADER)
        self.config = EnvoyConfig(self.port, ports, self.admin_port, **options)
        self.url = self.client.base_url = f"http://{LOOPBACK}:{self.port}"
        self._how = {"workers": workers, "log_level": log_level}

    def start(self):
        self.process = start_envoy(self.config, self.directory, **self._how)
        self.process.wait_until(lambda: answers(self.admin_port, "/ready"))

    def async_client(self):
        limits = httpx.Limits(max_connections=None)
        return httpx.AsyncClient(base_url=self.url, timeout=60, limits=limits, trust_env=False, verify=False)

    def stats(self):
        """Envoy's counters and gauges by name, such as `cluster.pool.upstream_rq_retry`."""
        page = self.client.get(f"http://{LOOPBACK}:{self.admin_port}/stats?format=json").json()
        return {stat["name"]: stat["value"] for stat in page["stats"] if "name" in stat}


def alive(pid):
    """False for a zombie too, since a container may have nothing that reaps orphans."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
