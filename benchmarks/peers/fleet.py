"""Starts one router with simulated pods and an Envoy of its own."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.peers import configs
from benchmarks.peers.engines import ENGINES, PODS
from benchmarks.peers.launch import POOL, Launch, write
from benchmarks.peers.results import Case
from benchmarks.peers.workloads import WORKLOADS
from epp.tools.testbed.cluster import ApiServer
from epp.tools.testbed.isolation import require_loopback_only
from epp.tools.testbed.process import LOOPBACK, Process, free_port, listening
from epp.tools.testbed.stack import Service, Stack

# One thread and rarer garbage collection save much of the CPU that a mostly idle Go program uses.
_GO_ENV = {"PATH": os.defpath, "GOMAXPROCS": "1", "GOGC": "400"}


@dataclass(frozen=True, slots=True)
class Programs:
    sim: Path
    gie: Path | None
    llm_d: Path | None
    ours: Mapping[str, Sequence[str]]
    """The command of each build of our picker, by name."""


@dataclass(frozen=True, slots=True)
class Pool:
    """Where a fleet's pods will listen, and for GIE, the cluster that says so."""

    ports: Sequence[int] = field(default_factory=lambda: [free_port() for _ in range(PODS)])
    kubeconfig: Path | None = None
    namespace: str = "default"


def pool_in_cluster(cluster: ApiServer) -> Pool:
    """An InferencePool of one pod with several ports. GIE treats each port as an endpoint."""
    namespace, labels = cluster.namespace(), {"app": "sim"}
    pool = Pool(kubeconfig=cluster.kubeconfig, namespace=namespace.name)
    namespace.pod("sim", LOOPBACK, labels)
    namespace.pool(POOL, labels, pool.ports)
    return pool


class Fleet:
    """Starts the programs on `stack`, and waits until they are ready."""

    def __init__(self, stack: Stack, programs: Programs, case: Case, router: str, pool: Pool) -> None:
        require_loopback_only()
        self._stack, self._programs, self._pool = stack, programs, pool
        self._engine = ENGINES[case.engine]
        self.pids: dict[str, list[int]] = {"pods": [], "picker": [], "envoy": []}
        self._picker: Process | None = None
        self.admin_url: str | None = None
        """Only our picker has one."""

        events = f"tcp://{LOOPBACK}:{free_port()}" if router == configs.PRECISE else ""
        for port, speed in zip(pool.ports, WORKLOADS[case.workload].speeds, strict=True):
            self._simulator(port, speed, events)
        addresses = [f"{LOOPBACK}:{port}" for port in pool.ports]
        if router in configs.BALANCERS:
            envoy = stack.envoy(hosts=addresses, balancer=configs.BALANCERS[router])
        else:
            picker = self._peer(router, events) if router in configs.PEERS else self._ours(router, addresses)
            self._picker = picker.process
            self.pids["picker"].append(picker.process.pid)
            envoy = stack.envoy(picker)
        self.pids["envoy"].append(envoy.process.pid)
        self.url = envoy.url

    def picker_timeouts(self) -> int:
        """How many lines of the picker's log say that it gave up waiting for something."""
        lines = self._picker.log().splitlines() if self._picker else []
        return sum("timed out" in line or "deadline exceeded" in line for line in lines)

    def _simulator(self, port: int, speed: float = 1.0, events: str = "") -> None:
        argv = [self._programs.sim, f"--port={port}", f"--zmq-endpoint={events}", *self._engine.flags(speed)]
        # POD_IP names the pod in its KV events, where llm-d expects an address with a port.
        env = _GO_ENV | {"POD_IP": f"{LOOPBACK}:{port}"}
        self.pids["pods"].append(self._stack.run("the simulator", argv, partial(listening, port), env).pid)

    def _ours(self, name: str, addresses: Sequence[str]) -> Service:
        port = free_port()
        self.admin_url = f"http://{LOOPBACK}:{port}"
        # The picker reads flags from its environment too, so it inherits none.
        command, env = self._programs.ours[name], {"PATH": os.defpath}
        return self._stack.picker(addresses, f"--admin-port={port}", command=command, env=env)

    def _peer(self, router: str, events: str) -> Service:
        if router == configs.GIE:
            env = {"KUBECONFIG": str(self._pool.kubeconfig)}
            return self._go_picker(router, [self._programs.gie], configs.gie(), env)
        command: list[object] = [self._programs.llm_d]
        if router == configs.PRECISE:
            # A fifth simulator only tokenizes, in place of the sidecar that llm-d's chart would start.
            self._simulator(port := free_port())
            config = configs.precise(f"http://{LOOPBACK}:{port}", events)
        elif router == configs.BASELINE:
            # Its plugins count load themselves. From a scrape they read only the cache's size, which is fixed.
            command.append("--refresh-metrics-interval=500ms")
            config = configs.baseline(self._engine)
        else:
            config = configs.chart()
        pods = [{"name": f"sim-{port}", "address": LOOPBACK, "port": str(port)} for port in self._pool.ports]
        path = write(self._stack, "endpoints.yaml", {"endpoints": pods})
        return self._go_picker(router, command, configs.with_endpoints_file(config, path), {})

    def _go_picker(
        self, name: str, command: Sequence[object], config: configs.Json, env: Mapping[str, str]
    ) -> Service:
        command = [*command, f"--config-file={write(self._stack, 'config.yaml', config)}"]
        return Launch(name, command, self._pool.namespace, {**_GO_ENV, **env}).start(self._stack)
