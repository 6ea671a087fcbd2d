"""The listeners that cost nothing until a flag asks for them."""

import asyncio
import logging
from contextlib import AsyncExitStack

from epp.config.options import Settings
from epp.core.events import RouterObserver
from epp.core.types import Clock
from epp.telemetry.metrics import Telemetry
from epp.telemetry.recorder import TraceRecorder

log = logging.getLogger(__name__)


def optional_listeners(
    settings: Settings, clock: Clock, telemetry: Telemetry, resources: AsyncExitStack
) -> list[RouterObserver]:
    listeners: list[RouterObserver] = []
    if settings.tracing:
        try:
            from epp.telemetry.tracing import Tracing

            listeners.append(tracing := Tracing(settings.environ, clock))
            resources.push_async_callback(asyncio.to_thread, tracing.close)
        except ImportError:
            log.warning("--tracing has no effect: install endpoint-picker with its `tracing` extra")
    if settings.record_trace:
        listeners.append(
            recorder := TraceRecorder(settings.record_trace, settings.record_trace_max_bytes, clock)
        )
        resources.push_async_callback(asyncio.to_thread, recorder.close)
        telemetry.add(
            "epp_trace_dropped_total", "Requests left out of the recorded trace.", lambda: recorder.dropped
        )
    return listeners
