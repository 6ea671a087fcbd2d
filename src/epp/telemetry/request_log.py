"""`--request-log`: one line of JSON for each request, once it has ended. docs/tenants.md gives the format."""

import json
import logging
import os
from datetime import UTC, datetime
from pathlib import Path

from epp.core.booking import Booking
from epp.core.decision import Decision
from epp.core.errors import Rejected, SetupError
from epp.core.events import RouterObserver
from epp.core.types import Clock, Request
from epp.plugin.tokens import tokens_used
from epp.telemetry.writer import Descriptor, LineWriter

log = logging.getLogger(__name__)

VERSION = 1
STANDARD_OUTPUT = Path("-")
_MAX_TEXT_CHARS = 256
"""Ids, tenants, paths and model names come from clients, and are cut to this."""
_encode = json.JSONEncoder(separators=(",", ":")).encode

_FIELDS = """
    version time id tenant priority path model target_model endpoint outcome status error
    queue_seconds ttft_seconds duration_seconds
    prompt_tokens prompt_tokens_source output_tokens output_tokens_source cached_tokens
    predicted_ttft_seconds predicted_cached_tokens ttft_target_seconds tpot_target_seconds met_targets
"""
_BLANK = dict.fromkeys(_FIELDS.split())
"""Every line has every field."""
_SOURCES = {True: "reported", False: "estimated"}


class RequestLogWriter(RouterObserver):
    def __init__(self, path: Path, clock: Clock) -> None:
        self._clock = clock
        self._file = None if path == STANDARD_OUTPUT else _RotatedFile(path)
        self._writer = LineWriter((self._file or Descriptor(1)).write)

    @property
    def dropped(self) -> int:
        return self._writer.dropped

    def routed(self, booking: Booking) -> None:
        # The booking drops its scores when the response begins.
        booking.request.state[self] = booking.decision.predicted()

    def finished(self, booking: Booking) -> None:
        request, lease = booking.request, booking.lease
        predicted_ttft, predicted_cached = request.state.pop(self)
        tokens = tokens_used(lease)
        self._put(
            request,
            endpoint=lease.endpoint.name,
            outcome=lease.outcome and lease.outcome.value,
            status=lease.status or None,
            error="evicted by flow control" if request.evicted else None,
            queue_seconds=_since(request, lease.started),
            ttft_seconds=_since(request, lease.first_token_at),
            prompt_tokens=tokens.prompt,
            prompt_tokens_source=_SOURCES[tokens.prompt_reported],
            output_tokens=tokens.output,
            output_tokens_source=None if tokens.output is None else _SOURCES[tokens.output_reported],
            cached_tokens=lease.usage.cached_tokens,
            predicted_ttft_seconds=predicted_ttft and _since(request, lease.started + predicted_ttft),
            predicted_cached_tokens=None if predicted_cached is None else round(predicted_cached),
            met_targets=lease.met_targets,
        )

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        waited_s, message = _since(request, self._clock()), str(error)[: 2 * _MAX_TEXT_CHARS]
        self._put(
            request, outcome="rejected", status=error.code.status, error=message, queue_seconds=waited_s
        )

    def abandoned(self, request: Request) -> None:
        self._put(request, outcome="aborted", queue_seconds=_since(request, self._clock()))

    def close(self) -> None:
        if self._writer.close() and self._file:
            os.close(self._file.number)

    def _put(self, request: Request, **fields: object) -> None:
        about = {
            "version": VERSION,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "id": request.id[:_MAX_TEXT_CHARS],
            "tenant": request.fairness_id[:_MAX_TEXT_CHARS],
            "priority": request.priority,
            # A query string may hold a key.
            "path": request.path[:_MAX_TEXT_CHARS].partition("?")[0],
            "model": request.model[:_MAX_TEXT_CHARS],
            "target_model": request.target_model[:_MAX_TEXT_CHARS],
            "duration_seconds": _since(request, self._clock()),
            "ttft_target_seconds": request.ttft_target_s,
            "tpot_target_seconds": request.tpot_target_s,
        }
        line = _encode({**_BLANK, **about, **fields}).encode() + b"\n"
        self._writer.put(line, len(line))


def _since(request: Request, moment: float | None) -> float | None:
    """Seconds from the request's arrival. One that was refused before its headers came has none."""
    return round(moment - request.arrived, 6) if moment is not None and request.arrived else None


class _RotatedFile(Descriptor):
    """Appends to whichever file has this name, so the log may be renamed, deleted or truncated at any time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._failing = False
        try:
            super().__init__(self._open())
        except OSError as error:
            fix = "name a file that can be written, or - for standard output"
            raise SetupError(f"--request-log {path}: {error.strerror}; {fix}") from error

    def write(self, line: bytes) -> None:
        try:
            if not self._is_current():
                old, self.number = self.number, self._open()
                os.close(old)
            super().write(line)
        except OSError as error:
            if not self._failing:
                log.warning(
                    "request log lines are lost", extra={"file": str(self._path), "error": str(error)}
                )
            self._failing = True
            raise
        self._failing = False

    def _is_current(self) -> bool:
        try:
            return os.path.samestat(self._path.stat(), os.fstat(self.number))
        except FileNotFoundError:
            return False

    def _open(self) -> int:
        # Without O_NONBLOCK, opening a named pipe would wait for a reader.
        number = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o640)
        os.set_blocking(number, True)
        return number
