"""Builds the picker's components from its options, and connects them. `main` then opens the ports."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from random import Random
from typing import Any
from uuid import uuid4

from epp.admin.gateway import GatewayWatch
from epp.admin.history import History
from epp.app.polling import Polling
from epp.app.reload import ConfigReloader
from epp.config import build_router, read_file, swap
from epp.config.options import Settings
from epp.config.resolved import Resolved
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.events import RouterObserver
from epp.extproc.arrivals import Arrivals
from epp.extproc.background import in_background
from epp.extproc.backlog import Backlog
from epp.extproc.budget import Budget
from epp.extproc.exchange import Processor
from epp.extproc.headers import ignored_headers
from epp.extproc.timed import TimedProcessor
from epp.kv_events.subscriber import Subscriber
from epp.scrape.models import API_KEY_VARIABLE
from epp.telemetry.exposition import Sample
from epp.telemetry.logs import dropped_lines, request_log
from epp.telemetry.metrics import Telemetry
from epp.telemetry.series import new_histogram
from epp.telemetry.tenants import TenantUsage

log = logging.getLogger(__name__)

_LAG_INTERVAL_S = 0.25
_SCRAPE_LABELS = {"source_type": "metrics-data-source", "extractor_type": "core-metrics-extractor"}
_DCGM_LABELS = {"source_type": "dcgm-data-source", "extractor_type": "dcgm-extractor"}


class Components:
    """The router, what feeds it (ext_proc, scrapes, the config file) and what observes it."""

    def __init__(
        self,
        settings: Settings,
        observers: Sequence[RouterObserver],
        leader: Callable[[], bool | None],
        resources: AsyncExitStack,
    ) -> None:
        """`leader` says whether this replica leads, or None without an election. `resources` closes at exit."""
        self._settings = settings
        clock, rng, staleness = time.monotonic, Random(), settings.metrics_staleness_threshold
        store = self.store = Datastore(settings.pool_name or "default", settings.pool_namespace)
        loop = asyncio.get_running_loop()
        self.backlog = Backlog(loop.call_soon)
        self.arrivals = Arrivals(self.backlog, clock, settings.max_loop_lag)
        self._lag = new_histogram("loop_lag")

        def call_at(at: float, action: Callable[[], None]) -> None:
            loop.call_later(max(0.001, at - clock()), action)

        text = read_file(settings.config_file) if settings.config_file else settings.config_text
        self.configured = build_router(
            store,
            clock,
            rng,
            text,
            call_at=call_at,
            source=str(settings.config_file or ("--config-text" if settings.config_text else "built-in")),
            settings=settings,
        )
        router = self.router = self.configured.router
        resolved = self.configured.config
        self.config = ConfigReloader(self.configured, text)

        self.polling = Polling(store, clock, settings.environ, resolved)
        for note in swap.notes(settings, resolved):
            log.info(note)
        schemes, implied = swap.metric_names(settings, resolved), not settings.metric_names
        self.telemetry = Telemetry(store, clock, schemes=schemes, staleness=staleness, implied=implied)
        # GIE 0.5's name for plugins' durations has no extension point, so these would be mixed into scorers'.
        if swap.is_upstreams(resolved) and "v0.5" not in schemes:
            router.guard.stopwatch = self.telemetry.stopwatch
        self.gateway = GatewayWatch(store, clock, leader)
        self.history = History(store, clock) if settings.admin_port else None
        outbox = self.sharing = None
        if settings.shared_state_url:
            from epp.replication.outbox import Outbox
            from epp.replication.sharing import Sharing

            outbox = Outbox(uuid4().hex, clock)
        usage = TenantUsage()
        self.telemetry.supply(
            {"tenant_tokens": usage.samples, "log_dropped": lambda: {"picker": dropped_lines()}}
        )
        for observer in [
            self.telemetry,
            usage,
            request_log(),
            self.gateway,
            *filter(None, (self.history, outbox)),
            *self._tracers(resources),
            *observers,
        ]:
            store.subscribe(observer)
        self.trials = None
        if settings.shadow_config_file or settings.canary_config_file:
            from epp.app.trials import Trials

            self.trials = Trials(router, settings)
            self.telemetry.supply(self.trials.metrics())
        if outbox:
            self.sharing = Sharing(settings, router, outbox)
        self.kv_events = Subscriber(
            store,
            clock,
            settings.kv_event_settings(resolved.kv_events),
            self.polling.event_port,
            partial(in_background, self.backlog),
            settings.bind_address,
        )
        self.processor = (TimedProcessor if "llm-d" in schemes else Processor)(
            router,
            call_at,
            apis=resolved.apis,
            max_request_bytes=settings.max_request_bytes,
            budget=Budget(settings.buffer_budget),
            upload_timeout=settings.upload_timeout,
            honour_subset=not settings.disable_endpoint_subset_filter,
            ignored_headers=ignored_headers(settings.control_headers),
            force_usage=settings.force_include_usage,
            emit_scores=settings.emit_endpoint_scores,
            destination_key=settings.destination_endpoint_hint_key,
            metadata_namespace=settings.destination_endpoint_hint_metadata_namespace,
            model_server_key=settings.environ.get(API_KEY_VARIABLE, "").strip(),
            backlog=self.backlog,
            arrivals=self.arrivals,
            count_refusal=self.telemetry.count_unread,
        )
        self._supply_metrics()

    def ready(self) -> bool:
        return self.store.synced and (self.sharing is None or self.sharing.ready)

    def background(self) -> Iterator[Coroutine[Any, Any, None]]:
        """The work that goes on until the process ends."""
        yield self.polling.run()
        yield self.kv_events.run()
        yield self._expire_uploads()
        yield self._sample_lag()
        if self.sharing:
            yield self.sharing.run()
        if self._settings.config_file and self._settings.config_file.is_file():
            yield self.config.follow(self._prepare_reload)
        for trial in self.trials.trials.values() if self.trials else ():
            yield trial.reloader.follow(trial.note_unused)

    def _tracers(self, resources: AsyncExitStack) -> Iterator[RouterObserver]:
        """The observers behind `--tracing`, `--request-log` and `--record-trace`."""
        settings, clock = self._settings, self.router.clock
        if settings.tracing:
            try:
                from epp.telemetry.tracing import Tracing

                tracing = Tracing(settings.environ, clock)
            except ImportError:
                log.warning("--tracing has no effect: install endpoint-picker with its `tracing` extra")
            else:
                resources.push_async_callback(asyncio.to_thread, tracing.close)
                yield tracing
        if settings.request_log:
            from epp.telemetry.request_log import RequestLogWriter

            lines = RequestLogWriter(settings.request_log, clock)
            resources.push_async_callback(asyncio.to_thread, lines.close)
            self.telemetry.supply(
                {"log_dropped": lambda: {"picker": dropped_lines(), "request": lines.dropped}}
            )
            yield lines
        if settings.record_trace:
            from epp.telemetry.recorder import TraceRecorder

            recorder = TraceRecorder(settings.record_trace, settings.record_trace_max_bytes, clock)
            resources.push_async_callback(asyncio.to_thread, recorder.close)
            self.telemetry.supply({"trace_dropped": lambda: recorder.dropped})
            yield recorder

    def _prepare_reload(self, new: Resolved) -> None:
        """Applies the parts of a new config that lie outside the router, or refuses it."""
        old = self.configured.config
        if new.file_discovery != old.file_discovery:
            raise SetupError(f"{self.config.source}: a change to file-discovery needs a restart")
        if new.kv_events != old.kv_events:
            raise SetupError(f"{self.config.source}: a change to the source of KV events needs a restart")
        if (new.scrape, new.models, new.dcgm) != (old.scrape, old.models, old.dcgm):
            self.polling.configure(new)
        self.processor.apis = new.apis

    async def _expire_uploads(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._settings.upload_timeout / 4))
            self.processor.expire_uploads()

    async def _sample_lag(self) -> None:
        """Records how late a timer fires, or how long the oldest new request has waited if that is more."""
        while True:
            due = time.monotonic() + _LAG_INTERVAL_S
            await asyncio.sleep(_LAG_INTERVAL_S)
            self.arrivals.tick()
            self._lag.observe(max(time.monotonic() - due, self.arrivals.lag_s()))

    def _supply_metrics(self) -> None:
        self.telemetry.watch(self.router)
        if isinstance(self.processor, TimedProcessor):
            self.processor.timings = self.telemetry.watch_streams()
            self.telemetry.watch_leases()
        self.telemetry.supply(
            {
                "config_generation": lambda: self.config.generation,
                "config_refused": lambda: bool(self.config.error),
                "scrapes": lambda: self.polling.scraper.scrapes,
                "scrape_errors": lambda: self.polling.scraper.errors,
                **dict.fromkeys(("poll_errors", "older_poll_errors"), self._poll_errors),
                **dict.fromkeys(("extract_errors", "older_extract_errors"), self._extract_errors),
                "buffered_bytes": lambda: self.processor.buffered_bytes,
                "held_bytes": self.processor.budget.by_kind,
                "loop_lag": lambda: [({}, self._lag)],
                "shed": lambda: {str(priority): n for priority, n in self.arrivals.refused.items()},
                "open_streams": lambda: self.processor.open_streams,
                "leader": self.gateway.leader,
                "bypassed": self.gateway.bypassed_seconds,
            }
        )
        self.telemetry.supply(self.kv_events.metrics())
        if self.sharing:
            self.telemetry.supply(self.sharing.metrics())

    def _poll_errors(self) -> list[Sample]:
        scraper, dcgm = self.polling.scraper, self.polling.dcgm
        own: list[Sample] = [(_SCRAPE_LABELS, scraper.errors - scraper.blank_pages)]
        return [*own, (_DCGM_LABELS, dcgm.poll_errors)] if dcgm else own

    def _extract_errors(self) -> list[Sample]:
        own: list[Sample] = [(_SCRAPE_LABELS, self.polling.scraper.blank_pages)]
        return [*own, (_DCGM_LABELS, dcgm.extract_errors)] if (dcgm := self.polling.dcgm) else own
