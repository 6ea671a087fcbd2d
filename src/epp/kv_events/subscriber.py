"""Keeps a feed for each endpoint that publishes KV events, and marks its requests so that events name them."""

import asyncio
import logging
import re
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from epp.apis.steps import Steps
from epp.config.resolved import KvEventSettings
from epp.core.addresses import canonical_address, join_address
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.events import RouterObserver
from epp.core.types import Clock, Endpoint, Lease
from epp.kv_events.feed import STATES, Feed, Totals, session_key

if TYPE_CHECKING:
    from epp.kv_events.reader import Reader
    from epp.kv_events.sockets import Subscription

log = logging.getLogger(__name__)

SESSION_HEADER = "x-session-id"

_ROUND_INTERVAL_S = 0.1
_SURVEY_INTERVAL_S = 0.25
_RETRY_S = 15.0
_MAX_SURVEYED = 32
"""Endpoints that are asked and dialled at once."""

FindPort = Callable[[Endpoint], Awaitable[int | None]]
"""Asks an engine where it publishes. None if it does not. Raises `OSError` if it cannot be asked."""


@dataclass(slots=True)
class _Asked:
    at: float
    engine: tuple[int, int | None]
    """Its count of cache resets, and its rank. A change in either may come with a new port."""
    failed: bool


class Subscriber(RouterObserver):
    """It observes requests only once there is a feed, so a pool that publishes nothing costs them nothing."""

    def __init__(
        self,
        store: Datastore,
        clock: Clock,
        settings: KvEventSettings,
        find_port: FindPort,
        in_turns: Callable[[Steps[None]], Awaitable[None]],
        bind_address: str = "",
    ) -> None:
        """`in_turns` runs its argument in short turns, between tokens."""
        self.totals = Totals()
        self._store = store
        self._clock = clock
        self._settings = settings
        self._find_port = find_port
        self._in_turns = in_turns
        self._feeds: dict[Endpoint, Feed] = {}
        self._dialled: dict[Endpoint, Subscription] = {}
        self._asked: dict[Endpoint, _Asked] = {}
        self._surveyed: tuple[Endpoint, ...] = ()
        self._named: dict[str, list[Endpoint]] = {}
        """The endpoints by each name that a topic may give them."""
        self._reader: Reader | None = None
        self._reading = asyncio.Event()
        if (settings.port or settings.listen_port) and not self.wanted:
            log.warning("the port for KV events has no effect: no plugin of this config reads them")
        if port := settings.listen_port:
            try:
                self._started().open(bind_address or "*", port, settings.topic, None)
            except OSError as error:
                self._started().close_all()
                address = join_address(bind_address, port)
                raise SetupError(
                    f"cannot listen for KV events on {address}: {error.strerror}; change --kv-events-listen-port"
                ) from None

    @property
    def wanted(self) -> bool:
        """Whether any plugin of the present configs reads KV events."""
        return self._store.events.reads_kv_events()

    def status(self, endpoint: Endpoint) -> dict[str, object] | None:
        return feed.status() if (feed := self._feeds.get(endpoint)) else None

    def metrics(self) -> dict[str, Callable[[], Any]]:
        """How to read each metric, by its key in `telemetry/series.py`. None shows before the first socket."""
        feeds, totals = self._feeds.values(), self.totals
        return {
            "kv_events_endpoints": lambda: (
                self._reader and dict.fromkeys(STATES, 0) | Counter(feed.state for feed in feeds)
            ),
            "kv_events_messages": lambda: self._reader and totals.messages,
            "kv_events_dropped": lambda: self._reader and totals.dropped,
            "kv_events_fallbacks": lambda: self._reader and totals.fallbacks,
        }

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._read())
                while True:
                    if self.wanted:
                        await self._survey()
                    await asyncio.sleep(_SURVEY_INTERVAL_S)
        finally:
            if self._reader:
                self._store.unsubscribe(self)
                self._reader.close_all()

    # Requests

    def booked(self, lease: Lease) -> None:
        request = lease.request
        if lease.endpoint in self._feeds and request.api and not request.kv_session:
            session_id = request.headers.get(SESSION_HEADER)
            if not session_id:
                session_id = request.state[self] = f"epp-{secrets.token_hex(8)}"
            request.kv_session = session_key(session_id)

    def routed(self, booking: Booking) -> None:
        if session_id := booking.request.state.pop(self, None):
            booking.route.headers = {SESSION_HEADER: session_id, **booking.route.headers}

    def released(self, lease: Lease) -> None:
        if feed := self._feeds.get(lease.endpoint):
            feed.served(lease)

    # Endpoints

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._hang_up(endpoint)
        self._feeds.pop(endpoint, None)

    async def _survey(self) -> None:
        """Dials new endpoints, and those that may have moved their port: restarted ones and silent ones."""
        settings, endpoints, now = self._settings, self._store.endpoints, self._clock()
        if endpoints is not self._surveyed:
            self._surveyed = endpoints
            self._asked = {e: asked for e in endpoints if (asked := self._asked.get(e))}
            if settings.listen_port:
                self._expect(endpoints)
        for feed in self._feeds.values():
            feed.check_silence()
        if settings.port or (settings.discover and not settings.listen_port):
            due = [endpoint for endpoint in endpoints if self._is_due(endpoint, now)]
            await asyncio.gather(*map(self._dial, due[:_MAX_SURVEYED]))

    def _is_due(self, endpoint: Endpoint, now: float) -> bool:
        if (asked := self._asked.get(endpoint)) is None:
            # Which path to ask depends on the engine, which the first scrape shows.
            return bool(self._settings.port or endpoint.metrics.engine)
        if asked.engine != (endpoint.metrics.cache_resets, endpoint.rank):
            return True
        return now > asked.at + _RETRY_S and (
            asked.failed or (endpoint in self._feeds and self._feeds[endpoint].silent)
        )

    async def _dial(self, endpoint: Endpoint) -> None:
        before = self._asked.get(endpoint)
        if before and before.engine[0] != endpoint.metrics.cache_resets and endpoint in self._feeds:
            self._feeds[endpoint].restarted()
        asked = self._asked[endpoint] = _Asked(
            self._clock(), (endpoint.metrics.cache_resets, endpoint.rank), failed=False
        )
        try:
            base = self._settings.port
            port = base + _rank_in_pod(endpoint) if base else await self._find_port(endpoint)
            if port and self._reader is None:
                # Importing pyzmq would hold up tokens for tens of milliseconds.
                await asyncio.to_thread(import_module, "epp.kv_events.reader")
            if endpoint not in self._store.endpoints:
                return
            if port is None:
                self.endpoint_removed(endpoint)
                return
            feed = self._feed(endpoint)
            if feed.port != port or feed.silent or endpoint not in self._dialled:
                self._hang_up(endpoint)
                feed.port = port
                # Only the pod's own address is dialled, whatever host its engine named.
                self._dialled[endpoint] = self._started().open(
                    endpoint.host, port, self._settings.topic, feed
                )
        except OSError as error:
            asked.failed = True
            log.debug("cannot subscribe to KV events", extra={"endpoint": endpoint.name, "error": str(error)})

    def _hang_up(self, endpoint: Endpoint) -> None:
        if subscription := self._dialled.pop(endpoint, None):
            self._started().close(subscription)

    def _feed(self, endpoint: Endpoint) -> Feed:
        if endpoint not in self._feeds:
            self._feeds[endpoint] = Feed(endpoint, self._store, self._clock, self.totals)
        return self._feeds[endpoint]

    def _expect(self, endpoints: tuple[Endpoint, ...]) -> None:
        """Any of these may connect to the listening socket."""
        self._named = {}
        for endpoint in endpoints:
            self._feed(endpoint)
            for name in {endpoint.address, endpoint.host, endpoint.pod} - {""}:
                self._named.setdefault(name, []).append(endpoint)

    def _find_feed(self, topic: bytes, rank: int | None) -> Feed | None:
        """The topic is `kv@POD@MODEL`, where POD is an address, an IP or a pod's name."""
        name = topic[:512].partition(b"@")[2].partition(b"@")[0].decode(errors="replace")
        found = self._named.get(name) or self._named.get(canonical_address(name), [])
        if len(found) > 1:
            found = [endpoint for endpoint in found if _rank_in_pod(endpoint) == rank]
        return self._feeds.get(found[0]) if len(found) == 1 else None

    # Sockets

    def _started(self) -> "Reader":
        if self._reader is None:
            from epp.kv_events.reader import Reader

            self._reader = Reader(self._clock, self.totals, self._find_feed)
            self._store.subscribe(self)
            self._reading.set()
        return self._reader

    async def _read(self) -> None:
        await self._reading.wait()
        reader = self._started()
        while True:
            await asyncio.sleep(_ROUND_INTERVAL_S)
            if reader.has_work():
                try:
                    await self._in_turns(reader.round())
                except Exception:
                    # Routing does without events, so a fault here must not end the process and its streams.
                    log.exception("reading KV events failed")


def _rank_in_pod(endpoint: Endpoint) -> int:
    """Each data-parallel rank publishes at the configured port plus its number."""
    if endpoint.rank is not None:
        return endpoint.rank
    # In a pool with several target ports, each port is a rank.
    named = re.search(r"-rank-([0-9]{1,3})$", endpoint.name)
    return int(named[1]) if named else 0
