"""Keeps the pollers of model servers running, under whichever config is in force."""

import asyncio
from collections.abc import Mapping
from random import Random
from typing import TYPE_CHECKING

from epp.config.resolved import DcgmSettings, Resolved
from epp.core.datastore import Datastore
from epp.core.types import Clock, Endpoint
from epp.scrape import Scraper
from epp.scrape.client import tls_context
from epp.scrape.event_port import find_event_port
from epp.scrape.models import API_KEY_VARIABLE, ModelLister

if TYPE_CHECKING:
    from epp.scrape.dcgm import DcgmPoller


class Polling:
    """Owns the scraper and the other pollers, and replaces them when a reload changes their settings."""

    def __init__(self, store: Datastore, clock: Clock, environ: Mapping[str, str], config: Resolved) -> None:
        self._store = store
        self._clock = clock
        self._api_key = environ.get(API_KEY_VARIABLE, "").strip()
        self._changed = asyncio.Event()
        self.configure(config)

    def configure(self, config: Resolved) -> None:
        """Switches to new settings. A bad certificate file raises `SetupError`, and changes nothing."""
        self.scraper, self._lister, self.dcgm = (
            Scraper(self._store, config.scrape, self._clock, Random(), self._api_key),
            ModelLister(self._store, config.models, Random(), self._api_key),
            _dcgm_poller(self._store, config.dcgm) if config.dcgm else None,
        )
        self._models = config.models.port, tls_context(config.models)
        self._changed.set()

    async def run(self) -> None:
        while True:
            self._changed.clear()
            async with asyncio.TaskGroup() as group:
                wanted = (self.scraper, self._lister, self.dcgm)
                pollers = [group.create_task(poller.run()) for poller in wanted if poller]
                await self._changed.wait()
                for poller in pollers:
                    poller.cancel()

    async def event_port(self, endpoint: Endpoint) -> int | None:
        """Asks where the engine publishes KV events, in the way that its list of models is asked for."""
        return await find_event_port(endpoint, *self._models, self._api_key)

    def last_error(self, endpoint: Endpoint) -> str | None:
        return self.scraper.last_error(endpoint)


def _dcgm_poller(store: Datastore, settings: DcgmSettings) -> "DcgmPoller":
    from epp.scrape.dcgm import DcgmPoller

    return DcgmPoller(store, settings, Random())
