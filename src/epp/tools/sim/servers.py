"""A model server in virtual time: its engine, and the scrapes of its metrics."""

import math
from collections import deque
from typing import NamedTuple

from epp.core.types import Endpoint, Metrics
from epp.tools.sim.engine import Engine, Gauges

SCRAPE_DELAY_S = 0.05
"""From the moment that a scrape is taken until the router has it."""
_REPORTED_BLOCK_TOKENS = 16


class _Scrape(NamedTuple):
    at: float
    interval_s: float
    gauges: Gauges
    adapters: tuple[frozenset[str], frozenset[str]]


class Server:
    """Scrapes are not events, because there would be many for each request.

    Those that have fallen due are worked out just before the engine changes or the router looks.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        engine: Engine,
        first_scrape_at: float,
        *,
        failing: bool,
        reports_capacity: bool,
    ) -> None:
        self.endpoint = endpoint
        self.engine = engine
        self.failing = failing
        """It answers every request with an error at once. Its metrics still work, and show it idle."""
        self.step_at = math.inf
        """When the simulation will next step the engine."""
        self.next_scrape_at = first_scrape_at
        self._reports_capacity = reports_capacity
        self._undelivered: deque[_Scrape] = deque()

    def take_scrapes(self, now: float, interval_s: float) -> None:
        """Takes the scrapes that are due, except those that a later one will replace before they are seen."""
        due = int((now - self.next_scrape_at) / interval_s) + 1
        for k in range(max(0, due - 1 - math.ceil(SCRAPE_DELAY_S / interval_s)), due):
            at = self.next_scrape_at + k * interval_s
            self._undelivered.append(_Scrape(at, interval_s, self.engine.gauges(at), self.engine.adapters()))
        self.next_scrape_at += due * interval_s

    def new_metrics(self, now: float) -> Metrics | None:
        """The latest scrape that has reached the router since the last call, if any has."""
        scrapes, latest, taken_by = self._undelivered, None, now - SCRAPE_DELAY_S
        while scrapes and scrapes[0].at <= taken_by:
            latest = scrapes.popleft()
        if latest is None:
            return None
        metrics = Metrics(latest.at, latest.interval_s, "vllm", *latest.gauges)
        metrics.max_lora = self.engine.model.max_adapters
        metrics.running_lora, metrics.waiting_lora = latest.adapters
        if self._reports_capacity:
            metrics.block_size = _REPORTED_BLOCK_TOKENS
            metrics.num_blocks = self.engine.model.kv_tokens // _REPORTED_BLOCK_TOKENS
        return metrics
