"""Reads how busy each endpoint's GPUs are, from NVIDIA's DCGM exporter."""

import asyncio
import logging
from collections.abc import Sequence
from random import Random

from epp.config.resolved import DcgmSettings, MetricSpec
from epp.core.datastore import Datastore
from epp.core.events import Observer
from epp.core.types import Endpoint
from epp.scrape.client import Client, ScrapeError, tls_context
from epp.scrape.following import follow_pool
from epp.scrape.page import Page, Sample

log = logging.getLogger(__name__)

_UTILIZATION = MetricSpec("DCGM_FI_DEV_GPU_UTIL")
_TIMEOUT_S = 1.0
_MAX_POLLS_A_SECOND = 100


class DcgmPoller(Observer):
    """Keeps each endpoint's `gpu_utilization` current. Endpoints that share an exporter share its polls."""

    def __init__(self, store: Datastore, settings: DcgmSettings, rng: Random) -> None:
        self.poll_errors = 0
        self.extract_errors = 0
        """Times that a page had no GPU of an endpoint's."""
        self._store = store
        self._settings = settings
        self._tls = tls_context(settings.scrape)
        self._rng = rng
        self._exporters: dict[tuple[str, int], tuple[asyncio.Task[None], set[Endpoint]]] = {}
        """By address, the task that polls it and the endpoints that it reports on."""

    async def run(self) -> None:
        await follow_pool(self._store, self)

    def endpoint_added(self, endpoint: Endpoint) -> None:
        if (address := self._exporter_of(endpoint)) not in self._exporters:
            endpoints: set[Endpoint] = set()
            self._exporters[address] = asyncio.create_task(self._poll_forever(address, endpoints)), endpoints
        self._exporters[address][1].add(endpoint)

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        task, endpoints = self._exporters[address := self._exporter_of(endpoint)]
        endpoints.discard(endpoint)
        endpoint.gpu_utilization = None
        if not endpoints:
            task.cancel()
            del self._exporters[address]

    def _exporter_of(self, endpoint: Endpoint) -> tuple[str, int]:
        host = endpoint.node_ip if self._settings.use_node_address else ""
        return host or endpoint.host, self._settings.scrape.port or endpoint.port

    async def _poll_forever(self, address: tuple[str, int], endpoints: set[Endpoint]) -> None:
        client, logged = Client(*address, self._tls, _TIMEOUT_S), False
        try:
            # Spreads out the first polls of a large pool that arrives all at once.
            await asyncio.sleep(self._rng.random() * len(self._exporters) / _MAX_POLLS_A_SECOND)
            while True:
                problem = await self._poll(client, endpoints)
                if problem and not logged:
                    log.warning("GPU utilisation is unknown", extra={"host": address[0], "error": problem})
                logged = bool(problem)
                interval = max(self._settings.scrape.interval, len(self._exporters) / _MAX_POLLS_A_SECOND)
                await asyncio.sleep(interval * self._rng.uniform(0.9, 1.1))
        finally:
            await client.close()

    async def _poll(self, client: Client, endpoints: set[Endpoint]) -> str:
        """Updates the endpoints. Returns why some have no value, or nothing if all have one."""
        path = self._settings.scrape.path or "/metrics"
        try:
            status, text = await client.get(path)
            if status != 200:
                raise ScrapeError(f"{path} answered {status}")
        except ScrapeError as error:
            self.poll_errors += 1
            for endpoint in endpoints:
                endpoint.gpu_utilization = None
            return str(error)
        # DCGM writes a huge number for a value that it lacks.
        gpus = [sample for sample in Page(text).find(_UTILIZATION) if 0 <= sample.value <= 100]
        problem = ""
        for endpoint in endpoints:
            endpoint.gpu_utilization = _busiest(gpus, endpoint)
            if endpoint.gpu_utilization is None:
                self.extract_errors += 1
                problem = f"{path} has no {_UTILIZATION.name} for the pod {endpoint.pod}"
        return problem


def _busiest(gpus: Sequence[Sample], endpoint: Endpoint) -> float | None:
    """The utilisation of the pod's busiest GPU. If the exporter names no pods, every GPU counts."""
    if any(gpu.labels.get("pod") for gpu in gpus):
        gpus = [
            gpu
            for gpu in gpus
            if gpu.labels.get("pod") == endpoint.pod
            and gpu.labels.get("namespace", "") in ("", endpoint.namespace)
        ]
    return max((gpu.value / 100 for gpu in gpus), default=None)
