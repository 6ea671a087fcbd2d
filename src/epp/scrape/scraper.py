"""The scrape loop: one task for each endpoint, so that a pod that hangs delays no other."""

import asyncio
import logging
import math
from dataclasses import dataclass, field
from random import Random

from epp.config.pacing import Pacing, is_busy
from epp.config.resolved import ScrapeSettings
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.events import RouterObserver
from epp.core.types import Clock, Endpoint, Metrics
from epp.scrape.client import Client, ScrapeError, tls_context
from epp.scrape.engines import Engine, Engines, count_figures

log = logging.getLogger(__name__)

_MAX_BACKOFF = 3.0
_DETECT_EVERY = 60.0
"""Some engines add series only after their first request."""
_TICK = 0.05
"""Slow scrapes share ticks: a few in a row run in warm caches, and wake the process once."""
_FROZEN_AFTER = 60.0
"""Some engines refresh their gauges only while they work, so a pod that is avoided would look busy for good."""
_NEWCOMER_GAP = 0.001
"""A thousand pods that arrive together must not be dialled in one turn of the event loop."""


class _Blank(ScrapeError):
    pass


@dataclass(slots=True, eq=False)
class _Target:
    endpoint: Endpoint
    client: Client
    task: asyncio.Task[None] = field(init=False)
    mapping: Engine | None = None
    """How to read the page at `path`. None until the engine has been detected."""
    path: str = ""
    detected: float = -math.inf
    needs_key: bool = False
    load: object = None
    load_since: float = 0.0
    """When its figures last changed, or it last had a request of ours."""
    failures: int = 0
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
        """Scrapes that gave no figures, since start-up."""
        self.scrapes = 0
        self._store = store
        self._port = settings.port
        self._tls = tls_context(settings)
        self._engines = Engines(settings)
        self._pacing = Pacing(busy_interval=settings.interval) if settings.interval else Pacing()
        self._clock = clock
        self._rng = rng
        self._api_key = api_key
        self._timeout = timeout
        self._targets: dict[Endpoint, _Target] = {}
        self._busy: set[Endpoint] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_newcomer = -math.inf

    async def run(self) -> None:
        """Scrapes until cancelled."""
        self._store.subscribe(self)
        try:
            for endpoint in self._store.endpoints:
                self.endpoint_added(endpoint)
            await asyncio.Event().wait()
        finally:
            self._store.unsubscribe(self)
            for endpoint in list(self._targets):
                self.endpoint_removed(endpoint)
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def routed(self, booking: Booking) -> None:
        for lease in (booking.lease, *booking.stages):
            self.wake(lease.endpoint)

    def wake(self, endpoint: Endpoint) -> None:
        """Puts an endpoint that was just booked on the busy pace."""
        if not (target := self._targets.get(endpoint)):
            return
        target.load = None
        if endpoint in self._busy or target.failures:
            return
        self._busy.add(endpoint)
        # Not at once: the request has yet to arrive, and a scrape for each request would break the budget.
        due = self._clock() + self._interval(endpoint)
        if target.timer and due < target.due:
            target.timer.cancel()
            self._set_alarm(target, due)

    def last_error(self, endpoint: Endpoint) -> str | None:
        """Why the endpoint's latest scrape failed; None if it did not."""
        target = self._targets.get(endpoint)
        return target.error if target else None

    def endpoint_added(self, endpoint: Endpoint) -> None:
        client = Client(endpoint.host, self._port or endpoint.port, self._tls, self._timeout)
        target = self._targets[endpoint] = _Target(endpoint, client)
        self._last_newcomer = max(self._clock(), self._last_newcomer + _NEWCOMER_GAP)
        target.task = asyncio.create_task(self._follow(target, self._last_newcomer))
        self._tasks.add(target.task)
        target.task.add_done_callback(self._tasks.discard)

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._busy.discard(endpoint)
        if target := self._targets.pop(endpoint, None):
            target.task.cancel()
            # A cancelled task keeps its frames, and so the target: a cycle.
            del target.task

    async def _follow(self, target: _Target, due: float) -> None:
        # The first interval is cut at random, which spreads out endpoints that arrived together.
        shortest = 0.1
        try:
            while True:
                self._set_alarm(target, due)
                await target.alarm.wait()
                target.alarm.clear()
                target.timer = None
                sent = self._clock()
                try:
                    interval = await self._scrape(target, sent)
                    due = sent + interval * self._rng.uniform(shortest, 1.1)
                except Exception as error:
                    due = self._clock() + self._back_off(target, error) * self._rng.uniform(0.9, 1.1)
                self.scrapes += 1
                shortest = 0.9
        finally:
            if target.timer:
                target.timer.cancel()
            await target.client.close()

    def _set_alarm(self, target: _Target, due: float) -> None:
        now = self._clock()
        if due - now > 4 * _TICK:
            due = round(due / _TICK) * _TICK
        target.due = due
        target.timer = asyncio.get_running_loop().call_later(max(0, due - now), target.alarm.set)

    def _interval(self, endpoint: Endpoint) -> float:
        fast, slow = self._pacing.intervals(len(self._busy), len(self._targets) - len(self._busy))
        return fast if endpoint in self._busy else slow

    async def _scrape(self, target: _Target, sent: float) -> float:
        """Stores new figures, and returns how long after `sent` the next scrape is due."""
        endpoint = target.endpoint
        metrics = await self._fetch(target, sent)
        _discount_frozen(target, metrics, sent)
        endpoint.metrics, endpoint.blank = metrics, False
        if is_busy(endpoint):
            self._busy.add(endpoint)
        else:
            self._busy.discard(endpoint)
        # A slow server rests as long as it worked. Its figures stay fresh for longer, too: slow is not dead.
        metrics.at, metrics.interval = sent, max(self._interval(endpoint), 2 * (self._clock() - sent))
        self._store.set_metrics(endpoint, metrics)
        if target.failures > 1:
            log.info("scraping works again", extra={"endpoint": endpoint.name})
        target.failures, target.error = 0, None
        return metrics.interval

    async def _fetch(self, target: _Target, now: float) -> Metrics:
        labels = target.endpoint.labels
        problems, blank = [], False
        for path in [target.path] if target.mapping else self._engines.paths(labels):
            status, page = await self._get(target, path)
            if status != 200:
                hint = " (redirects are not followed)" if 300 <= status < 400 else ""
                problems.append(f"{path} answered {status}{hint}")
                continue
            if target.mapping and now - target.detected < _DETECT_EVERY:
                metrics = target.mapping.read(page)
                if count_figures(metrics):
                    return metrics
            if engine := self._engines.detect(page, labels):
                target.mapping, target.path, target.detected = engine, path, now
                metrics = engine.read(page)
                self._report_missing(target, engine.missing(metrics))
                return metrics
            problems.append(f"{path} has no series of a known engine")
            blank = True
        target.mapping = None
        raise (_Blank if blank else ScrapeError)("; ".join(problems))

    async def _get(self, target: _Target, path: str) -> tuple[int, bytes]:
        """llama.cpp keeps its metrics behind its API key. Only a server that asks is sent it."""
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
            log.warning("the metrics page lacks series, so those figures are unknown", extra=fields)

    def _back_off(self, target: _Target, error: Exception) -> float:
        """Notes a failure, and returns how long to wait. The old figures stay, and go stale."""
        expected, target.endpoint.blank = isinstance(error, ScrapeError), isinstance(error, _Blank)
        target.error = str(error) if expected else repr(error)
        # One lost scrape is no news.
        if target.failures == 1:
            fields = {
                "endpoint": target.endpoint.name,
                "address": target.endpoint.address,
                "error": target.error,
            }
            log.warning("cannot scrape", extra=fields, exc_info=None if expected else error)
        self.errors += 1
        target.failures += 1
        self._busy.discard(target.endpoint)
        wait = min(_MAX_BACKOFF, 0.25 * 2.0 ** min(target.failures - 1, 8))
        # The first retry comes soon. After that, a failing endpoint costs no more than an idle one.
        return wait if target.failures == 1 else max(wait, self._interval(target.endpoint))


def _discount_frozen(target: _Target, metrics: Metrics, now: float) -> None:
    """Takes a load that never moves for none, until the endpoint's next request shows the truth."""
    load = metrics.waiting, metrics.running, metrics.kv_usage
    if target.endpoint.inflight or load != target.load:
        target.load, target.load_since = load, now
    elif now - target.load_since > _FROZEN_AFTER and (metrics.waiting or metrics.running):
        metrics.waiting, metrics.running = metrics.waiting and 0, metrics.running and 0
        metrics.kv_usage = metrics.kv_usage and 0.0
