"""The scrape loop: one task for each port, so that a pod that hangs delays no other."""

import asyncio
import logging
import math
from collections import defaultdict
from dataclasses import dataclass, field
from random import Random

from epp.config.pacing import Pacing, is_busy
from epp.config.resolved import ScrapeSettings
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.events import RouterObserver
from epp.core.types import Clock, Endpoint, Metrics
from epp.scrape.client import Client, ScrapeError, tls_context
from epp.scrape.engines import EngineMapping, EngineMappings, count_known
from epp.scrape.following import follow_pool
from epp.scrape.history import History
from epp.scrape.page import Page
from epp.scrape.ranks import read_ranks

log = logging.getLogger(__name__)

_MAX_BACKOFF_S = 3.0
_DETECT_EVERY_S = 60.0
"""Detection is repeated, because some engines add series only after their first request."""
_TICK_S = 0.05
"""Distant scrapes are rounded to a multiple of this, so that several share one wake-up of the process."""
_FIRST_SCRAPE_GAP_S = 0.001
"""A thousand pods that arrive together must not be dialled in one turn of the event loop."""


class _NoKnownSeries(ScrapeError):
    """The server answered, but its page has none of the series that we read."""


@dataclass(slots=True, eq=False)
class _Target:
    """The scraper's state for one port. `endpoint` is its first rank, if it has several."""

    endpoint: Endpoint
    client: Client
    task: asyncio.Task[None] = field(init=False)
    mapping: EngineMapping | None = None
    """How to read the page at `path`. None until the engine has been detected."""
    path: str = ""
    detected_at: float = -math.inf
    has_ranks: bool = False
    """As of the last detection."""
    needs_key: bool = False
    page: Page = field(default_factory=Page)
    histories: defaultdict[int, History] = field(default_factory=lambda: defaultdict(History))
    """By rank."""
    error: str | None = None
    reported: set[str] = field(default_factory=set)
    """The absent series that have been logged."""
    alarm: asyncio.Event = field(default_factory=asyncio.Event)
    timer: asyncio.TimerHandle | None = None
    """Set between scrapes."""
    due: float = 0.0


class Scraper(RouterObserver):
    """Keeps each endpoint's `metrics` current. Busy endpoints are scraped more often than idle ones."""

    def __init__(
        self,
        store: Datastore,
        settings: ScrapeSettings,
        clock: Clock,
        rng: Random,
        api_key: str = "",
        *,
        timeout: float = 5.0,
    ) -> None:
        self.errors = 0
        """Scrapes that gave no metrics, since start-up."""
        self.blank_pages = 0
        """Those of them whose page had no series of a known engine."""
        self.scrapes = 0
        self._store = store
        self._port = settings.port
        self._reads_ranks = settings.ranks
        self._tls = tls_context(settings)
        self._mappings = EngineMappings(settings)
        self._pacing = Pacing(busy_interval=settings.interval) if settings.interval else Pacing()
        self._clock = clock
        self._rng = rng
        self._api_key = api_key
        self._timeout = timeout
        self._targets: dict[Endpoint, _Target] = {}
        self._busy: set[Endpoint] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_first_scrape = -math.inf

    async def run(self) -> None:
        """Scrapes until cancelled."""
        try:
            await follow_pool(self._store, self)
        finally:
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def routed(self, booking: Booking) -> None:
        for lease in (booking.lease, *booking.stages):
            self.wake(lease.endpoint)

    def wake(self, endpoint: Endpoint) -> None:
        """Switches an endpoint that was just booked to the shorter interval of busy ones."""
        if not (target := self._target_of(endpoint)):
            return
        target.histories[endpoint.rank or 0].booked(endpoint.inflight)
        endpoint = target.endpoint
        if endpoint in self._busy or endpoint.failed_scrapes:
            return
        self._busy.add(endpoint)
        # Not at once: the request has yet to arrive, and a scrape for each request would break the budget.
        due = self._clock() + self._interval(endpoint)
        if target.timer and due < target.due:
            target.timer.cancel()
            self._set_alarm(target, due)

    def last_error(self, endpoint: Endpoint) -> str | None:
        """Why the endpoint's latest scrape failed; None if it did not."""
        target = self._target_of(endpoint)
        return target.error if target else None

    def _target_of(self, endpoint: Endpoint) -> _Target | None:
        return self._targets.get(self._store.ranks(endpoint)[0] if endpoint.rank else endpoint)

    def endpoint_added(self, endpoint: Endpoint) -> None:
        if endpoint.rank:
            return
        client = Client(endpoint.host, self._port or endpoint.port, self._tls, self._timeout)
        target = self._targets[endpoint] = _Target(endpoint, client)
        self._last_first_scrape = max(self._clock(), self._last_first_scrape + _FIRST_SCRAPE_GAP_S)
        target.task = asyncio.create_task(self._scrape_forever(target, self._last_first_scrape))
        self._tasks.add(target.task)
        target.task.add_done_callback(self._tasks.discard)

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._busy.discard(endpoint)
        if target := self._targets.pop(endpoint, None):
            target.task.cancel()
            # A cancelled task's frames refer to the target, so this reference would make a cycle.
            del target.task

    async def _scrape_forever(self, target: _Target, due: float) -> None:
        # The first interval is cut at random, which spreads out endpoints that arrived together.
        min_factor = 0.1
        try:
            while True:
                self._set_alarm(target, due)
                await target.alarm.wait()
                target.alarm.clear()
                target.timer = None
                started = self._clock()
                try:
                    interval = await self._scrape(target, started)
                    due = started + interval * self._rng.uniform(min_factor, 1.1)
                except Exception as error:
                    due = self._clock() + self._back_off(target, error) * self._rng.uniform(0.9, 1.1)
                self.scrapes += 1
                min_factor = 0.9
        finally:
            if target.timer:
                target.timer.cancel()
            await target.client.close()

    def _set_alarm(self, target: _Target, due: float) -> None:
        now = self._clock()
        if due - now > 4 * _TICK_S:
            due = round(due / _TICK_S) * _TICK_S
        target.due = due
        target.timer = asyncio.get_running_loop().call_later(max(0, due - now), target.alarm.set)

    def _interval(self, endpoint: Endpoint) -> float:
        fast, slow = self._pacing.intervals(len(self._busy), len(self._targets) - len(self._busy))
        return fast if endpoint in self._busy else slow

    async def _scrape(self, target: _Target, started: float) -> float:
        """Stores new metrics, and returns how long after `started` the next scrape is due."""
        endpoint = target.endpoint
        found = await self._fetch(target, started)
        ranks = self._store.set_ranks(endpoint, len(found))
        for rank, metrics in zip(ranks, found, strict=False):
            target.histories[rank.rank or 0].revise(metrics, started, rank.inflight)
            rank.metrics, rank.blank = metrics, False
        if any(map(is_busy, ranks)):
            self._busy.add(endpoint)
        else:
            self._busy.discard(endpoint)
        # A slow server gets a pause as long as the scrape took, and its metrics stay fresh for longer to match.
        interval = max(self._interval(endpoint), 2 * (self._clock() - started))
        for metrics in found:
            metrics.at, metrics.interval = started, interval
        for rank in ranks:
            self._store.set_metrics(rank, rank.metrics)
        if endpoint.failed_scrapes > 1:
            log.info("scraping works again", extra={"endpoint": endpoint.name})
        for rank in ranks:
            rank.failed_scrapes = 0
        target.error = None
        return interval

    async def _fetch(self, target: _Target, now: float) -> list[Metrics]:
        """Reads the port's page, as the metrics of each rank. While its engine is unknown, each possible path is tried."""
        labels = target.endpoint.labels
        problems, blank = [], False
        for path in [target.path] if target.mapping else self._mappings.paths(labels):
            status, text = await self._get(target, path)
            if status != 200:
                hint = " (redirects are not followed)" if 300 <= status < 400 else ""
                problems.append(f"{path} answered {status}{hint}")
                continue
            if target.mapping and now - target.detected_at < _DETECT_EVERY_S:
                target.page.load(text)
                metrics = target.mapping.read(target.page)
                found = self._by_rank(target, target.page, metrics)
                target.page.unload()
                if count_known(metrics):
                    return found
            page, target.page = Page(text), Page()
            if mapping := self._mappings.detect(page, labels):
                target.mapping, target.path, target.detected_at = mapping, path, now
                metrics = mapping.read(page)
                self._report_missing(target, mapping.missing(metrics))
                target.has_ranks = (
                    self._reads_ranks
                    and len(read_ranks(mapping, page, metrics)) > 1
                    and not self._shares_page(target.endpoint)
                )
                return self._by_rank(target, page, metrics)
            problems.append(f"{path} has no series of a known engine")
            blank = True
        target.mapping = None
        raise (_NoKnownSeries if blank else ScrapeError)("; ".join(problems))

    def _by_rank(self, target: _Target, page: Page, whole: Metrics) -> list[Metrics]:
        return read_ranks(target.mapping, page, whole) if target.has_ranks and target.mapping else [whole]

    def _shares_page(self, endpoint: Endpoint) -> bool:
        """Whether the ranks on its page may be behind other ports: its pod's, or any that use one metrics port."""
        return any(
            other.host == endpoint.host
            and other.port != endpoint.port
            and (self._port or other.uid == endpoint.uid)
            for other in self._targets
        )

    async def _get(self, target: _Target, path: str) -> tuple[int, bytes]:
        """Fetches a page. The API key is sent only to a server that asks for it, as llama.cpp does."""
        if not target.needs_key:
            status, page = await target.client.get(path)
            if status != 401 or not self._api_key:
                return status, page
            target.needs_key = True
        return await target.client.get(path, self._api_key)

    def _report_missing(self, target: _Target, names: list[str]) -> None:
        if not target.reported.issuperset(names):
            target.reported.update(names)
            fields = {"endpoint": target.endpoint.name, "series": names}
            log.warning("the metrics page lacks series, so those metrics are unknown", extra=fields)

    def _back_off(self, target: _Target, error: Exception) -> float:
        """Notes a failure, and returns how long to wait. The old metrics stay, and go stale."""
        expected, target.endpoint.blank = isinstance(error, ScrapeError), isinstance(error, _NoKnownSeries)
        target.error = str(error) if expected else repr(error)
        # A single failure is common, so only the second in a row is logged.
        if target.endpoint.failed_scrapes == 1:
            fields = {
                "endpoint": target.endpoint.name,
                "address": target.endpoint.address,
                "error": target.error,
            }
            log.warning("cannot scrape", extra=fields, exc_info=None if expected else error)
        self.errors += 1
        self.blank_pages += target.endpoint.blank
        target.endpoint.failed_scrapes += 1
        for rank in self._store.ranks(target.endpoint)[1:]:
            rank.blank, rank.failed_scrapes = target.endpoint.blank, target.endpoint.failed_scrapes
        self._busy.discard(target.endpoint)
        wait = min(_MAX_BACKOFF_S, 0.25 * 2.0 ** min(target.endpoint.failed_scrapes - 1, 8))
        # The first retry comes soon. After that, a failing endpoint costs no more than an idle one.
        return wait if target.endpoint.failed_scrapes == 1 else max(wait, self._interval(target.endpoint))
