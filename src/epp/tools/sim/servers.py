"""A model server in virtual time: its engine, its requests, its present fault, and the scrapes of its metrics."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from epp.core.types import Endpoint, Metrics
from epp.tools.sim.batching import BatchingEngine
from epp.tools.sim.engine import Engine, EngineModel, Gauges, Generation
from epp.tools.sim.observed import Page, SimulatedResponse, metrics_of
from epp.tools.sim.parallel import ParallelEngine
from epp.tools.sim.setup import Fault, Setup, Trouble
from epp.tools.sim.stats import Sample
from epp.tools.sim.workloads import Job

SCRAPE_DELAY_S = 0.05
"""From the moment that a scrape is taken until the router has it."""


def make_engine(model: EngineModel, rng: Random, *, leap: bool = False) -> Engine:
    return (ParallelEngine if model.parallel else BatchingEngine)(model, rng, leap=leap)


@dataclass(slots=True, eq=False)
class Exchange:
    """A request on its way through the servers."""

    job: Job
    sample: Sample
    luck: float
    """A fault that hits a share of requests hits those with less than that, so all policies meet the same."""
    destination: "Server | None" = None
    response: SimulatedResponse | None = None
    """None if it bypassed the router, or has ended."""
    prefill_server: "Server | None" = None
    """With split serving, the server that computes its prompt, until it has."""
    prefilled: bool = False
    """A prefill server has computed its prompt."""
    generations: Sequence[Generation] = ()
    """Its sequences that have not ended."""
    breaks: Trouble | None = None
    """How its answer will fail halfway."""
    ended: bool = False
    failure: str = ""

    @property
    def server(self) -> "Server":
        """The server of its present stage."""
        server = self.prefill_server or self.destination
        assert server is not None
        return server


class Server:
    """Scrapes are not events, because there would be many for each request.

    Those that have fallen due are worked out just before the engine changes or the router looks.
    """

    def __init__(
        self, index: int, endpoint: Endpoint, engine: Engine, setup: Setup, first_scrape_at: float
    ) -> None:
        self.index = index
        self.endpoint = endpoint
        self.engine = engine
        self.fault = Fault(Trouble.REFUSES, [index]) if index in setup.failing else None
        self.open: dict[Exchange, None] = {}
        """The requests that it has taken, and not ended."""
        self.adapters = set(setup.adapters.get(index, ()))
        self.frozen_gauges: Gauges | None = None
        self.cache_resets = 0
        """Its restarts and sleeps, which its metrics give away."""
        self.link_free_at = 0.0
        """When it will have received the KV that prefill servers have for it. It takes one prompt's at a time."""
        self.step_at = math.inf
        """When the simulation will next step the engine."""
        self.next_scrape_at = first_scrape_at if setup.pacing else math.inf
        self._setup = setup
        self._undelivered: deque[Page] = deque()

    @property
    def trouble(self) -> Trouble | None:
        return self.fault.trouble if self.fault else None

    def refusal(self, exchange: Exchange) -> int | None:
        """The status with which it refuses the request at once, if it does."""
        job = exchange.job
        if fault := self.fault:
            if fault.trouble is Trouble.RESTARTS:
                return 503
            if fault.trouble is Trouble.REFUSES and exchange.luck < fault.share:
                return fault.status
            if fault.trouble is Trouble.PUSHES_BACK and len(self.open) >= fault.limit:
                return fault.status
        if job.adapter and job.adapter not in self.adapters and self.index in self._setup.fixed_adapters:
            return 404
        if (
            job.call != "count-tokens"
            and job.prompt.tokens + job.output_tokens > self.engine.model.context_tokens
        ):
            return 400
        return 500 if job.poisoned else None

    def take_scrapes(self, now: float, interval_s: float) -> None:
        """Takes the scrapes that are due, except those that a later one will replace before they are seen."""
        due, engine, trouble = int((now - self.next_scrape_at) / interval_s) + 1, self.engine, self.trouble
        if trouble is not Trouble.RESTARTS:
            state = trouble is Trouble.SLEEPS, self.cache_resets, engine.queried_tokens, engine.hit_tokens
            for k in range(max(0, due - 1 - math.ceil(SCRAPE_DELAY_S / interval_s)), due):
                at = self.next_scrape_at + k * interval_s
                gauges = self.frozen_gauges or engine.gauges(at)
                self._undelivered.append(
                    Page(at, interval_s, gauges, engine.adapters(), engine.made_tokens(at), *state)
                )
        self.next_scrape_at += due * interval_s

    def new_metrics(self, now: float) -> Metrics | None:
        """The latest scrape that has reached the router since the last call, if any has."""
        pages, latest, taken_by = self._undelivered, None, now - SCRAPE_DELAY_S
        while pages and pages[0].at <= taken_by:
            latest = pages.popleft()
        if latest is None:
            return None
        return metrics_of(latest, self.engine.model, reports_capacity=self._setup.reports_capacity)
