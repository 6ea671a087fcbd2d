"""Simulated model servers, the picker and Envoy as child processes on loopback."""

import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epp.tools.testbed.envoy import EnvoyConfig, start_envoy
from epp.tools.testbed.process import LOOPBACK, Process, answers, free_port, listening

EPP = (sys.executable, "-m", "epp")


@dataclass(frozen=True, slots=True)
class Service:
    """A program that is running and ready."""

    process: Process
    ports: Sequence[int]
    """Where it takes traffic."""
    metrics_port: int = 0

    @property
    def addresses(self) -> list[str]:
        return [f"{LOOPBACK}:{port}" for port in self.ports]

    @property
    def url(self) -> str:
        return f"http://{self.addresses[0]}"


class Stack(ExitStack[Any]):
    """Starts programs, and waits until each is ready. Leaving the `with` block ends them all.

    Logs and Envoy's configurations go to `directory`; by default, to one that is removed at the end.
    """

    def __init__(self, directory: Path | None = None) -> None:
        super().__init__()
        self.directory = directory or Path(self.enter_context(tempfile.TemporaryDirectory(prefix="epp-")))
        self._processes: list[Process] = []

    def servers(self, count: int, *flags: object) -> Service:
        """Starts `count` simulated servers in one process. The flags are those of `epp sim-server`."""
        ports = [free_port() for _ in range(count)]
        argv = [*EPP, "sim-server", "--port", ",".join(map(str, ports)), *flags]
        return Service(self.run("the model servers", argv, lambda: answers(ports[-1], "/health")), ports)

    def picker(
        self,
        endpoints: Sequence[str],
        *flags: object,
        command: Sequence[object] = EPP,
        env: Mapping[str, str] | None = None,
    ) -> Service:
        port, health, metrics = free_port(), free_port(), free_port()
        argv = [*command, *picker_flags(endpoints, port, health, metrics), *flags]
        process = self.run("the picker", argv, lambda: picker_health(health) == "SERVING", env)
        return Service(process, [port], metrics)

    def envoy(self, *pickers: Service, workers: int = 1, **options: Any) -> Service:
        """Starts Envoy. The options are the fields of `EnvoyConfig`. With no picker, give it `hosts`."""
        port, admin = free_port(), free_port()
        config = EnvoyConfig(port, [picker.ports[0] for picker in pickers], admin, **options)
        process = start_envoy(config, self.directory, workers=workers)
        return Service(self._adopt(process, lambda: answers(admin, "/ready")), [port], admin)

    def run(
        self,
        name: str,
        argv: Sequence[object],
        ready: Callable[[], object],
        env: Mapping[str, str] | None = None,
    ) -> Process:
        """Starts any other program, and waits until `ready` returns something true."""
        log = self.directory / f"{len(self._processes)}-{name.split()[-1]}.log"
        return self._adopt(Process(name, argv, log, env=env), ready)

    def check(self) -> None:
        """Raises `SetupError` if a program has ended."""
        for process in self._processes:
            process.check()

    def _adopt(self, process: Process, ready: Callable[[], object]) -> Process:
        # Stop it with no grace period: nothing here has state to save, and a picker would wait to drain.
        self.callback(process.stop, 0)
        self._processes.append(process)
        return process.wait_until(ready)


def picker_flags(endpoints: Sequence[str], port: int, health_port: int, metrics_port: int) -> list[str]:
    """The flags of a picker on loopback that needs no cluster."""
    return [
        f"--endpoints={','.join(endpoints)}",
        f"--bind-address={LOOPBACK}",
        f"--grpc-port={port}",
        f"--grpc-health-port={health_port}",
        f"--metrics-port={metrics_port}",
        "--secure-serving=false",
        "--metrics-endpoint-auth=false",
    ]


def picker_health(port: int, service: str = "", host: str = LOOPBACK) -> str | None:
    """The picker's gRPC health status, such as `SERVING`; None if it does not answer."""
    return probe(port, service, host) if listening(port, host) else None


def probe(port: int, service: str, host: str = LOOPBACK) -> str | None:
    """Asks for that status as the kubelet does: one call, on one new connection."""
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    # A shared subchannel would remember an earlier refusal, and back off.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", options) as channel:
        try:
            check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
            reply = check(health_pb2.HealthCheckRequest(service=service), timeout=10)
        except grpc.RpcError:
            return None
    return str(health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status))
