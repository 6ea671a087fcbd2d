"""Learns which models each endpoint serves, from its `/v1/models`."""

import asyncio
import json
import logging
from random import Random

from epp.config.resolved import ScrapeSettings
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.events import Observer
from epp.core.served_models import entries_of
from epp.core.types import Endpoint
from epp.scrape.client import Client, ScrapeError, tls_context

log = logging.getLogger(__name__)

API_KEY_VARIABLE = "MODEL_SERVER_API_KEY"

_MAX_MODELS = 4096
_MAX_POLLS_A_SECOND = 20
_TIMEOUT_S = 5.0
# An adapter's `permission` and `root` are large or private, and no client needs them from a list.
_KEPT_FIELDS = ("id", "object", "created", "owned_by", "parent", "max_model_len")


class ModelLister(Observer):
    """Keeps each endpoint's `models` current."""

    def __init__(self, store: Datastore, settings: ScrapeSettings, rng: Random, api_key: str = "") -> None:
        if not (api_key.isascii() and api_key.isprintable()):
            raise SetupError(
                f"${API_KEY_VARIABLE} has a character that a header cannot hold; check the Secret"
            )
        self._store = store
        self._settings = settings
        self._tls = tls_context(settings)
        self._rng = rng
        self._api_key = api_key
        self._tasks: dict[Endpoint, asyncio.Task[None]] = {}
        self._warned = False

    async def run(self) -> None:
        self._store.subscribe(self)
        try:
            for endpoint in self._store.endpoints:
                self.endpoint_added(endpoint)
            await asyncio.Event().wait()
        finally:
            self._store.unsubscribe(self)
            for endpoint in list(self._tasks):
                self.endpoint_removed(endpoint)

    def endpoint_added(self, endpoint: Endpoint) -> None:
        if not endpoint.rank:
            self._tasks[endpoint] = asyncio.create_task(self._poll_forever(endpoint))

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        if task := self._tasks.pop(endpoint, None):
            task.cancel()

    async def _poll_forever(self, endpoint: Endpoint) -> None:
        # Spreads out the first polls of a large pool that arrives all at once.
        await asyncio.sleep(self._rng.random() * len(self._tasks) / 500)
        retry = 0.5
        while True:
            interval = max(self._settings.interval, len(self._tasks) / _MAX_POLLS_A_SECOND)
            try:
                await self.poll(endpoint)
                for rank in self._store.ranks(endpoint):
                    rank.models, rank.needs_key = endpoint.models, endpoint.needs_key
            except ScrapeError as error:
                # The old list stands. The metrics scraper already reports a pod that does not answer.
                log.debug("cannot list models", extra={"endpoint": endpoint.name, "error": str(error)})
                interval, retry = min(interval, retry), min(interval, retry * 2)
            await asyncio.sleep(interval * self._rng.uniform(0.9, 1.1))

    async def poll(self, endpoint: Endpoint) -> None:
        """Reads one endpoint's list into it, or raises `ScrapeError`."""
        client = Client(endpoint.host, self._settings.port or endpoint.port, self._tls, _TIMEOUT_S)
        path = self._settings.path or "/v1/models"
        try:
            # Asking without the key first shows whether the list is public.
            status, page = await client.get(path)
            if status < 500:
                endpoint.needs_key = status in (401, 403)
            if endpoint.needs_key and self._api_key:
                status, page = await client.get(path, bearer=self._api_key)
        finally:
            await client.close()
        if status >= 500:
            raise ScrapeError(f"{path} answered {status}")
        if status in (401, 403) and not self._warned:
            self._warned = True
            message = (
                f"model lists are unknown, since {path} needs a key; set ${API_KEY_VARIABLE} to a valid one"
            )
            log.warning(message, extra={"endpoint": endpoint.name})
        try:
            entries = entries_of(json.loads(page)) if status == 200 else None
        except (ValueError, RecursionError):
            entries = None
        if entries is None or len(entries) > _MAX_MODELS:
            endpoint.models = None
        else:
            endpoint.models = {
                e["id"]: {name: e[name] for name in _KEPT_FIELDS if name in e} for e in entries
            }
