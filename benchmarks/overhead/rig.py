"""The servers under test, each behind an Envoy of its own, and the kernel's account of what they use."""

import asyncio
import os
import re
import subprocess
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks.overhead import backend
from epp.core.errors import SetupError
from epp.tools.testbed.envoy import EnvoyConfig, start_envoy
from epp.tools.testbed.process import LOOPBACK, answers, free_port, listening
from epp.tools.testbed.stack import EPP, Stack

GO, NO_PICKER = "Go echo", "no picker"
_GO_PICKS = 21001


def other_build(transport: str) -> str:
    """The name of the contender that runs `Setup.other`."""
    return f"other {transport}"


def cpu_seconds(pid: int) -> float:
    """User and system time of all its threads. The clock's id is the one that clock_getcpuclockid gives."""
    return time.clock_gettime(~pid << 3 | 2)


@dataclass(frozen=True, slots=True)
class Setup:
    echo: Path | None
    page: bytes
    transports: Sequence[str]
    certificates: Path | None = None
    picker_flags: Sequence[str] = ()
    other: Path | None = None
    """Another build's `epp` command, to run beside ours on each transport."""
    other_starts_first: bool = False


@dataclass(frozen=True, slots=True)
class Contender:
    name: str
    gateway: int
    gateway_pid: int
    port: int = 0
    pid: int = 0
    metrics_port: int = 0
    keeps_bytes: bool = True
    """It passes a body on as it came."""

    def cpu(self) -> float:
        return cpu_seconds(self.pid) if self.pid else 0.0

    def memory(self, field: str = "VmRSS") -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])

    def pin(self, cores: set[int]) -> None:
        for thread in Path(f"/proc/{self.pid}/task").iterdir():
            os.sched_setaffinity(int(thread.name), cores)


class _Gateway(EnvoyConfig):
    def document(self) -> dict[str, Any]:
        """Without the metadata that Envoy would repeat on each chunk, which only the Go server decodes."""
        document = super().document()
        manager = document["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]
        for http_filter in manager["typed_config"]["http_filters"]:
            http_filter["typed_config"].pop("metadata_options", None)
        return document


def build_echo(baseline: Path, out: Path) -> Path:
    if not (baseline / "build").is_file():
        raise SetupError(
            f"{baseline} has no `build` script: name the Go baseline with --baseline, or pass --no-go"
        )
    built = subprocess.run(["bash", baseline / "build", out], capture_output=True, text=True, check=False)
    if built.returncode:
        raise SetupError(f"{baseline / 'build'} failed; its first lines say what it needs:\n{built.stderr}")
    return out / "echo"


async def _serve_pod(exits: AsyncExitStack, page: bytes, host: str, port: int) -> str:
    pod = backend.Pod(page)
    try:
        server = await asyncio.get_running_loop().create_server(
            lambda: backend.Connection(pod), host, port, backlog=2048
        )
    except OSError as error:
        raise SetupError(f"a model server cannot listen on {host}:{port}: {error}") from None
    exits.callback(server.close)
    return f"{host}:{port}"


async def serve_pods(exits: AsyncExitStack, page: bytes, count: int) -> list[str]:
    """Returns their addresses. They are served by this event loop, so whatever blocks belongs in a thread."""
    port = free_port()
    return [await _serve_pod(exits, page, f"127.0.{1 + i // 250}.{1 + i % 250}", port) for i in range(count)]


def start_gateway(stack: Stack, *picker_ports: int, **options: Any) -> tuple[int, int]:
    """Starts an Envoy, and returns its port and its process id."""
    port, admin = free_port(), free_port()
    envoy = stack.enter_context(start_envoy(_Gateway(port, picker_ports, admin, **options), stack.directory))
    return port, envoy.wait_until(lambda: answers(admin, "/ready")).pid


@asynccontextmanager
async def rig(setup: Setup, pods: int) -> AsyncIterator[list[Contender]]:
    async with AsyncExitStack() as exits:
        addresses = await serve_pods(exits, setup.page, pods)
        if setup.echo:
            await _serve_pod(exits, setup.page, LOOPBACK, _GO_PICKS)
        stack = exits.enter_context(Stack())
        contenders = await asyncio.to_thread(_start, stack, setup, addresses)
        watching = asyncio.create_task(_read_metrics(contenders))
        try:
            yield contenders
        finally:
            watching.cancel()
            stack.check()


def _start(stack: Stack, setup: Setup, endpoints: list[str]) -> list[Contender]:
    gateway = partial(start_gateway, stack, tls=bool(setup.certificates))
    contenders = [Contender(NO_PICKER, *gateway(hosts=endpoints))]
    if setup.echo:
        port = free_port()
        env = {"TLS": str(setup.certificates or "")}
        process = stack.run("the Go echo", [setup.echo, port], lambda: listening(port), env)
        contenders.append(Contender(GO, *gateway(port), port, process.pid))
    secure = ["--secure-serving=true", f"--cert-path={setup.certificates}"] if setup.certificates else []
    for transport in setup.transports:
        builds = {transport: EPP} | ({other_build(transport): (str(setup.other),)} if setup.other else {})
        for name in reversed(builds) if setup.other_starts_first else builds:
            flags = [f"--transport={transport}", *secure, *setup.picker_flags]
            if setup.other and name == transport:
                # On a busy machine it would refuse requests, which an older build cannot do.
                flags.append("--max-loop-lag=0")
            picker = stack.picker(endpoints, *flags, command=builds[name])
            port = picker.ports[0]
            contenders.append(Contender(name, *gateway(port), port, picker.process.pid, picker.metrics_port))
    return contenders


async def _read_metrics(contenders: list[Contender]) -> None:
    """Scrapes each picker as Prometheus would, so that the cost of its metrics page is counted."""
    async with httpx.AsyncClient(trust_env=False, timeout=60, verify=False) as client:
        while True:
            await asyncio.sleep(15)
            for contender in contenders:
                if contender.metrics_port:
                    await client.get(f"http://{LOOPBACK}:{contender.metrics_port}/metrics")
