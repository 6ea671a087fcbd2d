"""Learns which models each endpoint serves, from its `/v1/models`."""

import asyncio
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from random import Random
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from xxhash import xxh3_128_intdigest

from epp.apis.model_list import entries_of
from epp.config.resolved import ScrapeSettings
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.events import Observer
from epp.core.types import Endpoint
from epp.scrape.client import Client, ScrapeError, tls_context
from epp.scrape.following import follow_pool

log = logging.getLogger(__name__)

API_KEY_VARIABLE = "MODEL_SERVER_API_KEY"

_MAX_MODELS = 4096
_MAX_POLLS_A_SECOND = 20
_TIMEOUT_S = 5.0
# An adapter's `permission` and `root` are large or private, and no client needs them from a list.
_KEPT_FIELDS = ("id", "object", "created", "owned_by", "parent", "max_model_len")
_POLL_GAP_S, _POLL_GAP_S_PER_BYTE = 0.002, 2e-8
"""Polls begin at least this far apart, and further after a long list, so that reading them comes in no wave."""

# vLLM gives each entry a new `created`, and a new id in its `permission`, whenever it is asked.
_STABLE: Any = msgspec.defstruct(
    "Entry",
    [(name, msgspec.Raw, msgspec.Raw()) for name in _KEPT_FIELDS if name != "created"],
    omit_defaults=True,
)
_decode_stable = msgspec.json.Decoder(msgspec.defstruct("Page", [("data", list[_STABLE])])).decode


class _Models(dict[str, Mapping[str, Any]]):
    """One list, shared by all the endpoints that give it. Unlike a dict, it can be referred to weakly."""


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
        self._lists: WeakValueDictionary[int, _Models] = WeakValueDictionary()
        self._turn = asyncio.Lock()
        self._gap_s = _POLL_GAP_S

    async def run(self) -> None:
        await follow_pool(self._store, self)

    def endpoint_added(self, endpoint: Endpoint) -> None:
        if not endpoint.rank:
            self._tasks[endpoint] = asyncio.create_task(self._poll_forever(endpoint))

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        if task := self._tasks.pop(endpoint, None):
            task.cancel()

    async def _poll_forever(self, endpoint: Endpoint) -> None:
        # The first interval is cut at random, which spreads out endpoints that arrived together.
        retry, least_share = 0.5, 0.1
        while True:
            async with self._turn:
                await asyncio.sleep(self._gap_s)
            interval = max(self._settings.interval, len(self._tasks) / _MAX_POLLS_A_SECOND)
            try:
                await self.poll(endpoint)
                for rank in self._store.ranks(endpoint):
                    rank.models, rank.needs_key = endpoint.models, endpoint.needs_key
            except ScrapeError as error:
                # The old list stands. The metrics scraper already reports a pod that does not answer.
                log.debug("cannot list models", extra={"endpoint": endpoint.name, "error": str(error)})
                interval, retry = min(interval, retry), min(interval, retry * 2)
            await asyncio.sleep(interval * self._rng.uniform(least_share, 1.1))
            least_share = 0.9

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
        self._gap_s = max(_POLL_GAP_S, len(page) * _POLL_GAP_S_PER_BYTE)
        endpoint.models = self._read(page) if status == 200 else None

    def _read(self, page: bytes) -> _Models | None:
        """The page's entries by name. A list that some endpoint has already is not built again."""
        stable = page
        with suppress(ValueError, RecursionError):
            stable = msgspec.json.encode(_decode_stable(page))
        if (models := self._lists.get(digest := xxh3_128_intdigest(stable))) is not None:
            return models
        try:
            entries = entries_of(json.loads(page))
        except (ValueError, RecursionError):
            return None
        if entries is None or len(entries) > _MAX_MODELS:
            return None
        models = _Models({e["id"]: {name: e[name] for name in _KEPT_FIELDS if name in e} for e in entries})
        self._lists[digest] = models
        return models
