"""Runs one picker process: opens its ports, serves, and drains."""

import asyncio
import logging
import resource
import socket
from collections.abc import Coroutine, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any
from uuid import uuid4

from epp import __version__
from epp.app.ports import Port, choose_tls, choose_transport
from epp.app.sources import Discovery, choose_discovery, open_cluster
from epp.app.wiring import Components
from epp.config.options import Settings
from epp.core.events import RouterObserver
from epp.discovery.kube import Cluster, review_access
from epp.discovery.leader import Election, label_timing, lease_name
from epp.extproc.exchange import PROCESS
from epp.extproc.grpc_health import health_methods
from epp.extproc.transport.interface import Listen, Methods
from epp.extproc.transport.tls import CertificateFiles, https_context
from epp.telemetry.server import serve_metrics

log = logging.getLogger(__name__)

# A gRPC message may hold a body of the largest size, plus this much of headers and metadata.
_ENVELOPE_BYTES = 1 << 20
# Queued requests are refused this long before the drain timeout, so that the refusals reach the proxy.
_REFUSAL_LEAD_S = 1.0
# Only Linux can leave out the thread that writes logs.
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


async def serve(
    settings: Settings, observers: Sequence[RouterObserver] = (), *, drain: asyncio.Event | None = None
) -> None:
    """Serves until `drain` is set and open streams have ended. Cancelling it stops at once."""
    for warning in settings.warnings:
        log.warning(warning)
    server = _Server(settings, observers)
    async with server.resources:
        await server.start()
        await server.run_until((drain or asyncio.Event()).wait())
        await server.run_until(server.drain())


class _Server:
    """The ports, background tasks and leader election around the components."""

    def __init__(self, settings: Settings, observers: Sequence[RouterObserver]) -> None:
        self.settings = settings
        self.resources = AsyncExitStack()
        self.tasks: list[asyncio.Task[None]] = []
        self.draining = False
        self.leader = False
        self.election: Election | None = None
        self.components = Components(
            settings, observers, lambda: self.leader if self.election else None, self.resources
        )
        self.store = self.components.store

    def ready(self) -> bool:
        # Under upstream's chart, readiness is how the Service finds the leader.
        standby = self.election is not None and not (self.leader or self.settings.ha_leader_label)
        return self.components.ready() and not self.draining and not standby

    async def start(self) -> None:
        settings, resolved = self.settings, self.components.configured.config
        for note in (*settings.notes, *resolved.notes):
            log.info(note)
        file = settings.file_discovery(resolved.file_discovery)
        cluster = await open_cluster(settings, file)
        if cluster:
            self.resources.push_async_callback(cluster.close)
        discovery = choose_discovery(settings, file, cluster, self.store)
        self.components.telemetry.supply({"informer_age": discovery.seconds_since_contact})
        if cluster and settings.ha_enable_leader_election:
            self.election = self._election(cluster)

        ports: dict[str, object] = {"metrics_port": await self._open_metrics(cluster)}
        ports |= await self._open_admin(discovery)
        for work in self.components.background():
            self._spawn(work)
        if discovery.run:
            self._spawn(discovery.run())
        ports |= await self._open_grpc()
        if self.election:
            self._spawn(self._campaign(self.election))
        log.info("serving", extra={"version": __version__, "pool": self.store.name, **ports})

    async def run_until(self, work: Coroutine[Any, Any, object]) -> None:
        """Waits for `work`, and raises if a background task fails first.

        That ends the process, which is better than looking healthy with discovery or scraping stopped.
        """
        task = asyncio.create_task(work)
        try:
            pending: set[asyncio.Task[Any]] = {task, *self.tasks}
            while task in pending:
                ended, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for each in ended:
                    each.result()
        finally:
            await _cancel(task)

    async def drain(self) -> None:
        self.draining = True
        log.info("draining", extra={"open_streams": self.components.processor.open_streams})
        timeout = self.settings.drain_timeout
        closing = asyncio.get_running_loop().call_later(
            max(timeout - _REFUSAL_LEAD_S, timeout / 2), self.components.router.flow.close
        )
        self.resources.callback(closing.cancel)
        await self.ext_proc.drain(lambda: self.components.processor.open_streams, self._step_down(), timeout)
        log.info("stopped")

    async def _step_down(self) -> None:
        if self.election:
            await self.election.resign()
        # Proxies take a moment to learn that this replica is going.
        await asyncio.sleep(self.settings.drain_delay)

    async def _open_grpc(self) -> dict[str, object]:
        settings = self.settings
        transport, start = choose_transport(settings.transport)
        if transport == "grpcio":
            from epp.extproc.transport.grpcio_turns import TURNS

            self.components.backlog.defer = TURNS.after_traffic
            self.components.arrivals.caught_up = lambda: TURNS.caught_up
        else:
            # On grpcio, this count of voluntary context switches would also grow with each wait for the GIL.
            self.components.arrivals.count_sleeps = lambda: resource.getrusage(_THIS_THREAD).ru_nvcsw
        health = health_methods(self.ready, strict_names=settings.ha_enable_leader_election)
        limit = settings.grpc_max_recv_msg_size or settings.max_request_bytes + _ENVELOPE_BYTES
        methods: Methods = {PROCESS: self.components.processor, **health}
        tls = choose_tls(settings)
        processor, overload = self.components.processor, self.components.arrivals.overload
        listen = Listen(
            settings.bind_address,
            settings.grpc_port,
            methods,
            tls,
            limit,
            processor.budget,
            lambda: overload.active,
            {PROCESS: processor.refuse_early},
        )
        self.ext_proc = Port(start, listen, "--grpc-port")
        probes = Port(
            start,
            Listen(settings.bind_address, settings.grpc_health_port, health, None, 4096),
            "--grpc-health-port",
        )
        for port in (probes, self.ext_proc):
            self.resources.push_async_callback(port.close)
        return {
            "grpc_port": await self.ext_proc.open(),
            "grpc_health_port": await probes.open(),
            "transport": transport,
            "tls": tls is not None,
        }

    async def _open_metrics(self, cluster: Cluster | None) -> int:
        settings = self.settings
        review, tls = None, None
        if cluster and settings.metrics_endpoint_auth is not False:
            review = partial(review_access, cluster)
        elif settings.metrics_endpoint_auth is None and not settings.metrics_client_ca_file:
            log.warning("/metrics is open to all, since there is no Kubernetes cluster to check tokens with")
        if settings.metrics_cert_dir:
            files = CertificateFiles(
                settings.metrics_cert_dir, "--metrics-cert-dir", reload=settings.enable_cert_reload
            )
            tls = https_context(
                files, settings.metrics_client_ca_file, settings.tls_min_version, settings.tls_cipher_suites
            )
        server = await serve_metrics(
            self.components.telemetry, settings.bind_address, settings.metrics_port, review, tls
        )
        self.resources.push_async_callback(server.close)
        return server.port

    async def _open_admin(self, discovery: Discovery) -> dict[str, object]:
        components = self.components
        if components.history is None:
            return {}
        from epp.admin.pool_view import PoolView
        from epp.admin.web import serve_admin

        view = PoolView(
            self.settings,
            components.router,
            components.history,
            components.gateway,
            self.ready,
            components.polling.last_error,
            discovery.watches,
            components.config,
            lambda: components.sharing.status() if components.sharing else None,
            components.kv_events.status,
            components.telemetry.model_targets.ready,
            components.trials.status if components.trials else None,
            discovery.error,
        )
        self.resources.push_async_callback(await serve_admin(view, self.settings.admin_port))
        return {"admin_port": self.settings.admin_port}

    def _election(self, cluster: Cluster) -> Election:
        pod, namespace = self.settings.environ.get("POD_NAME"), self.store.namespace
        return Election(
            cluster,
            namespace,
            lease_name(namespace, self.store.name),
            f"{pod or socket.gethostname()}_{uuid4()}",
            label=self.settings.ha_leader_label,
            pod_name=pod,
            on_change=partial(setattr, self, "leader"),
            timing=label_timing(self.settings.ha_leader_overlap) if self.settings.ha_leader_label else None,
        )

    async def _campaign(self, election: Election) -> None:
        # A replica that does not know the pool yet must not become the leader.
        while not self.store.synced:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        if not self.draining:
            await election.run()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self.tasks.append(task := asyncio.create_task(work))
        self.resources.push_async_callback(_cancel, task)


async def _cancel(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])
