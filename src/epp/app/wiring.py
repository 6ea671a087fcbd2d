"""Builds the router and all that feeds it or follows it."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack
from random import Random
from typing import Any
from uuid import uuid4

from epp.admin.gateway import GatewayWatch
from epp.admin.history import History
from epp.app.extras import optional_listeners
from epp.app.polling import Polling
from epp.app.reload import ConfigReloader
from epp.config import build_router, read_file
from epp.config.options import Settings
from epp.config.resolved import Resolved
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.events import RouterObserver
from epp.extproc.backlog import Backlog
from epp.extproc.exchange import Processor
from epp.replication.outbox import Outbox
from epp.replication.sharing import Sharing
from epp.telemetry.logs import RequestLog
from epp.telemetry.metrics import Telemetry
from epp.telemetry.routing import watch_router
from epp.telemetry.split import SplitMetrics


class Parts:
    def __init__(
        self,
        settings: Settings,
        listeners: Sequence[RouterObserver],
        leader: Callable[[], bool | None],
        resources: AsyncExitStack,
    ) -> None:
        self._settings = settings
        clock, rng, staleness = time.monotonic, Random(), settings.metrics_staleness_threshold
        store = self.store = Datastore(settings.pool_name or "default", settings.pool_namespace)
        loop = asyncio.get_running_loop()
        text = read_file(settings.config_file) if settings.config_file else settings.config_text
        self.configured = build_router(
            store,
            clock,
            rng,
            text,
            call_at=lambda at, action: loop.call_later(max(0.001, at - clock()), action),
            source=str(settings.config_file or ("--config-text" if settings.config_text else "built-in")),
            settings=settings,
        )
        router = self.router = self.configured.router
        resolved = self.configured.config
        self.config = ConfigReloader(self.configured, text)

        self.polling = Polling(store, clock, settings.environ, resolved)
        self.telemetry = Telemetry(store, clock, schemes=settings.metric_names, staleness=staleness)
        self.gateway = GatewayWatch(store, clock, leader)
        self.history = History(store, clock) if settings.admin_port else None
        outbox = Outbox(uuid4().hex, clock) if settings.shared_state_url else None
        for observer in [
            self.telemetry,
            SplitMetrics(self.telemetry, store),
            RequestLog(),
            self.gateway,
            *filter(None, (self.history, outbox)),
            *optional_listeners(settings, clock, self.telemetry, resources),
            *listeners,
        ]:
            store.subscribe(observer)
        self.sharing = Sharing(settings, router, outbox) if outbox else None
        self.processor = Processor(
            router,
            apis=resolved.apis,
            max_request_bytes=settings.max_request_bytes,
            max_buffered_bytes=settings.buffer_budget,
            upload_timeout=settings.upload_timeout,
            honour_subset=not settings.disable_endpoint_subset_filter,
            emit_scores=settings.emit_endpoint_scores,
            destination_key=settings.destination_endpoint_hint_key,
            metadata_namespace=settings.destination_endpoint_hint_metadata_namespace,
            # With `call_soon` the loop would never sleep, and grpcio's thread would starve for the GIL.
            backlog=Backlog(lambda turn: loop.call_later(0.001, turn)),
        )
        self._export()

    def ready(self) -> bool:
        return self.store.synced and (self.sharing is None or self.sharing.ready)

    def background(self) -> Iterator[Coroutine[Any, Any, None]]:
        """The work that goes on until the process ends."""
        yield self.polling.run()
        yield self._expire_uploads()
        if self.sharing:
            yield self.sharing.run()
        if self._settings.config_file and self._settings.config_file.is_file():
            yield self.config.follow(self._apply)

    def _apply(self, new: Resolved) -> None:
        old = self.configured.config
        if new.file_discovery != old.file_discovery:
            raise SetupError(f"{self.config.source}: a change to file-discovery needs a restart")
        if (new.scrape, new.models) != (old.scrape, old.models):
            self.polling.configure(new)
        self.processor.apis = new.apis

    async def _expire_uploads(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._settings.upload_timeout / 4))
            self.processor.expire_uploads()

    def _export(self) -> None:
        add, config, polling = self.telemetry.add, self.config, self.polling
        watch_router(self.telemetry, self.router, self._settings.metric_names)
        if self.sharing:
            self.sharing.export(add)
        add("epp_config_generation", "Configs that have been in force.", lambda: config.generation)
        add("epp_config_refused", "1 while the config file is not in force.", lambda: bool(config.error))
        add("epp_scrapes_total", "Scrapes of model servers.", lambda: polling.scraper.scrapes)
        add("epp_scrape_errors_total", "Scrapes that gave no figures.", lambda: polling.scraper.errors)
        add("epp_buffered_bytes", "Bodies held until routed.", lambda: self.processor.buffered_bytes)
        add("epp_open_streams", "ext_proc streams that are open.", lambda: self.processor.open_streams)
        add("epp_leader", "1 if this replica holds the lease.", self.gateway.leader)
        text = "How long pods have been busy since this replica's last request."
        add("epp_bypassed_seconds", text, self.gateway.bypassed_seconds)
