"""The soak's cluster, picker and Envoy, and the faults that it injects. Each fault waits for the picker to react."""

import asyncio
import itertools
import math
import ssl
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from benchmarks.soak.log_pipe import LogPipe
from benchmarks.soak.traffic import ALIAS, MODEL, Pod, Traffic
from epp.extproc.transport.tls import self_signed
from epp.tools.testbed.cluster import CRDS, PICKER_RULES, ApiServer, Namespace, load_yaml
from epp.tools.testbed.envoy import EnvoyConfig
from epp.tools.testbed.process import LOOPBACK, free_port
from epp.tools.testbed.programs import Envoy, Picker
from epp.tools.testbed.relay import Relay
from epp.tools.testbed.stack import EPP

PODS = 16

_LABELS = {"app": "soak"}
_DEFAULT_CONFIG = files("epp.config").joinpath("default.yaml").read_text()
_OTHER_CONFIG = (Path(__file__).parents[2] / "config/examples/weighted-scorers.yaml").read_text()
_REACTION_TIMEOUT_S = 120.0
_IN_TRANSIT_S = 10.0
"""How long requests that were routed to a pod may take to reach it."""


class Missed(Exception):
    """The picker did not do what a fault called for."""


class _Reconnecting(EnvoyConfig):
    def document(self) -> dict[str, Any]:
        """Envoy keeps opening connections to the picker, so that it meets each new certificate.

        It has its default limits on floods, and a small window, so that it shields the picker from nothing.
        """
        document = super().document()
        (options,) = document["static_resources"]["clusters"][1]["typed_extension_protocol_options"].values()
        options["common_http_protocol_options"] = {"max_requests_per_connection": 2000}
        options["explicit_http_config"]["http2_protocol_options"] = {"initial_stream_window_size": 65536}
        return document

    def buffers_bodies(self) -> bool:
        return False


class World:
    picker: Picker
    envoy: Envoy
    log: LogPipe
    _api: ApiServer
    _namespace: Namespace
    _relay: Relay

    def __init__(self, directory: Path, traffic: Traffic) -> None:
        self.pods: set[Pod] = set()
        self.lags: defaultdict[str, list[float]] = defaultdict(list)
        """For each kind of fault, how many seconds the picker took to act on each."""
        self._directory = directory
        self._traffic = traffic
        self._port = free_port()
        self._serving: deque[Pod] = deque()
        self._leaving: set[asyncio.Task[None]] = set()
        self._serial = itertools.count()
        self._cluster_lock = asyncio.Lock()

    @asynccontextmanager
    async def running(self, transport: str) -> AsyncIterator[None]:
        async with AsyncExitStack() as exits:
            self._api = api = exits.enter_context(ApiServer(self._directory))
            api.install_crds(load_yaml(*CRDS))
            self._namespace = namespace = api.namespace()
            namespace.pool("soak", _LABELS, [self._port])
            namespace.rewrite("alias", "soak", {ALIAS: {MODEL: 1}})
            token = namespace.service_account("epp", PICKER_RULES)
            self._relay = await exits.enter_async_context(Relay(api.port))
            exits.callback(self._close)
            for _ in range(PODS):
                await self._add_pod()
            self._write_certificate()
            self._write_config(_DEFAULT_CONFIG)
            self.log = LogPipe(self._directory / "picker.log")
            exits.callback(self.log.close)
            self.picker = Picker(
                f"--kubeconfig={api.write_kubeconfig(token, server=f'https://{LOOPBACK}:{self._relay.port}')}",
                "--pool-name=soak",
                f"--pool-namespace={namespace.name}",
                f"--transport={transport}",
                "--secure-serving=true",
                f"--cert-path={self._directory / 'tls'}",
                f"--config-file={self._directory / 'config.yaml'}",
                command=self.log.wrap(EPP),
            )
            self.envoy = Envoy(self.picker, tls=True)
            self.envoy.config = _Reconnecting(
                self.envoy.port, [self.picker.port], self.envoy.admin_port, tls=True
            )
            for program in (self.picker, self.envoy):
                program.directory.rmdir()
                program.directory = self._directory
                exits.callback(program.stop)
                # The picker reaches the API server through this event loop.
                await asyncio.to_thread(program.start)
            yield

    async def replace_pod(self) -> None:
        async with self._cluster_lock:
            await self._replace("pod replaced", within=15)

    async def restart_api_server(self) -> None:
        async with self._cluster_lock:
            await asyncio.to_thread(self._api.restart)
            await self._replace("API server restarted", within=30)

    async def silence_watches(self) -> None:
        async with self._cluster_lock:
            self._relay.freeze()
            await self._replace("watch silenced", within=60)

    async def hang_scrapes(self) -> None:
        # The newest pods, since the oldest are about to be replaced.
        pods = list(self._serving)[-3:]

        def failing() -> set[str]:
            endpoints = self.picker.pool()["endpoints"]
            return {each["pod"] for each in endpoints if each["scrape_error"] and not each["fresh"]}

        for pod in pods:
            pod.hung = True
        await self.expect("scrapes hung", lambda: failing() >= {pod.name for pod in pods})
        await asyncio.sleep(10)
        for pod in pods:
            pod.hung = False
        await self.expect("scrapes restored", lambda: not failing() & {pod.name for pod in pods})

    async def rotate_certificate(self) -> None:
        def handshakes() -> int:
            return self.envoy.stats()["cluster.picker.ssl.handshake"]

        def served() -> str:
            return ssl.get_server_certificate((LOOPBACK, self.picker.port), timeout=30)

        certificate = await asyncio.to_thread(self._write_certificate)
        before = await asyncio.to_thread(handshakes)
        await self.expect("certificate rotated", lambda: served() == certificate)
        await self.expect(
            "Envoy met the certificate",
            lambda: handshakes() > before or self._traffic.ending,
            within=math.inf,
        )

    async def reload_config(self) -> None:
        """To another policy with a queue, then to a broken file, then back."""

        def config() -> dict[str, Any]:
            return self.picker.pool()["config"]

        first = (await asyncio.to_thread(config))["generation"]
        self._write_config(_OTHER_CONFIG + "featureGates: [flowControl]\n")
        await self.expect("config reloaded", lambda: config()["generation"] == first + 1)
        await asyncio.sleep(10)
        self._write_config("plugins: [")
        await self.expect("broken config refused", lambda: config()["error"])
        await asyncio.sleep(10)
        self._write_config(_DEFAULT_CONFIG)
        await self.expect("config reloaded", lambda: config()["generation"] == first + 2)

    async def _replace(self, fault: str, within: float) -> None:
        old = self._serving.popleft()
        await self._add_pod()
        await asyncio.to_thread(self._namespace.drain_pod, old.name)
        wanted = {pod.name for pod in self._serving}
        await self.expect(
            fault, lambda: {e["pod"] for e in self.picker.pool()["endpoints"]} == wanted, within
        )
        self._leaving.add(task := asyncio.create_task(self._retire(old)))
        task.add_done_callback(self._leaving.discard)

    async def _add_pod(self) -> None:
        """It takes the lowest free address, which has usually been another pod's."""
        taken = {pod.host for pod in self.pods}
        host = next(host for n in range(2, 255) if (host := f"127.9.0.{n}") not in taken)
        pod = Pod(self._traffic, f"pod-{next(self._serial)}", host)
        await pod.start(self._port)
        self.pods.add(pod)
        self._serving.append(pod)
        await asyncio.to_thread(self._namespace.pod, pod.name, host, _LABELS)

    async def _retire(self, pod: Pod) -> None:
        """Most pods finish their streams. Every fourth runs out of grace, and is killed under them."""
        await asyncio.sleep(_IN_TRANSIT_S)
        pod.retired = True
        await asyncio.sleep(5)
        if int(pod.name.removeprefix("pod-")) % 4:
            while pod.streams:  # noqa: ASYNC110
                await asyncio.sleep(1)
        pod.kill()
        async with self._cluster_lock:
            await asyncio.to_thread(self._namespace.delete_pod, pod.name)
        self.pods.remove(pod)

    async def expect(
        self, fault: str, met: Callable[[], object], within: float = _REACTION_TIMEOUT_S
    ) -> None:
        began = time.monotonic()
        while not await asyncio.to_thread(met):
            if time.monotonic() - began > within:
                raise Missed(f"{fault}: no sign of it after {within:g} s")
            await asyncio.sleep(0.25)
        self.lags[fault].append(time.monotonic() - began)

    def _write_certificate(self) -> str:
        """Swaps a symbolic link, as the kubelet does."""
        pair, version = self_signed(), self._directory / f"tls-{time.monotonic_ns()}"
        version.mkdir()
        (version / "tls.crt").write_bytes(pair.certificate)
        (version / "tls.key").write_bytes(pair.key)
        (link := self._directory / "next").symlink_to(version)
        link.replace(self._directory / "tls")
        return pair.certificate.decode()

    def _write_config(self, text: str) -> None:
        (self._directory / "config.yaml").write_text(text)

    def _close(self) -> None:
        for task in self._leaving:
            task.cancel()
        for pod in self.pods:
            pod.kill()
