"""Log lines, as JSON or for a terminal, and what is logged about each request."""

import json as jsonlib
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TextIO

from epp.core.booking import Booking
from epp.core.decision import Decision, ProfileRun, Scores
from epp.core.errors import Rejected, SetupError
from epp.core.events import RouterObserver
from epp.core.types import Clock, Outcome, Request
from epp.telemetry.writer import Descriptor, LineWriter

log = logging.getLogger(__name__)

VERBOSE = 15
"""`--v=3`: between INFO, which is `--v=2` and below, and DEBUG, which is `--v=4`."""

_ZAP_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "error": logging.ERROR,
    "panic": logging.CRITICAL,
}
_LEVEL_NAMES = {logging.WARNING: "warn", VERBOSE: "info", logging.CRITICAL: "panic"}
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}
_MAX_TEXT_LENGTH = 2000
_LINES_PER_WINDOW = 20
_WINDOW_S = 10.0
_MAX_KINDS = 1024
_ENDPOINTS_SHOWN = 5


def _iso(seconds: float, precision: str) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec=precision).replace("+00:00", "Z")


_TIME_ENCODINGS: dict[str, Callable[[float], float | str]] = {
    "epoch": lambda seconds: round(seconds, 6),
    "millis": lambda seconds: round(seconds * 1e3, 3),
    "nano": lambda seconds: round(seconds * 1e6) * 1000,
    "iso8601": lambda seconds: _iso(seconds, "milliseconds"),
    "rfc3339": lambda seconds: _iso(seconds, "seconds"),
    "rfc3339nano": lambda seconds: _iso(seconds, "microseconds"),
}


def configure(
    json: bool,
    verbosity: int,
    *,
    level: str | None = None,
    time_encoding: str | None = None,
    stream: TextIO | None = None,
) -> None:
    """Sets up logging for the process. `verbosity` is `--v`. `level` is `--zap-log-level`, which overrides it."""
    stamp = _TIME_ENCODINGS.get((time_encoding or "rfc3339").lower())
    if stamp is None:
        raise SetupError(f"--zap-time-encoding: {time_encoding!r} is not one of {', '.join(_TIME_ENCODINGS)}")
    if level and level.isdecimal() and int(level) > 0:
        verbosity, level = int(level), None
    if not level:
        threshold = logging.DEBUG if verbosity >= 4 else VERBOSE if verbosity == 3 else logging.INFO
    elif level.lower() in _ZAP_LEVELS:
        threshold = _ZAP_LEVELS[level.lower()]
    else:
        raise SetupError(f"--zap-log-level: {level!r} is not {', '.join(_ZAP_LEVELS)} or a positive integer")
    handler = logging.StreamHandler(stream) if stream else _StandardError()
    handler.setFormatter(_Formatter(json, stamp))
    handler.addFilter(Throttle(time.monotonic))
    root = logging.getLogger()
    root.handlers = [*(h for h in root.handlers if not isinstance(h.formatter, _Formatter)), handler]
    # Libraries log request headers and bodies below WARNING, so their level is never lowered.
    root.setLevel(max(threshold, logging.WARNING))
    logging.getLogger("epp").setLevel(threshold)
    logging.captureWarnings(True)


def dropped_lines() -> int:
    """How many lines standard error has been too slow to take."""
    return sum(h.writer.dropped for h in logging.getLogger().handlers if isinstance(h, _StandardError))


class _StandardError(logging.Handler):
    """Never waits for the log's reader. The first line after a gap says how many were dropped."""

    def __init__(self) -> None:
        super().__init__()
        self.writer = LineWriter(Descriptor(2).write)
        self._reported = 0

    def emit(self, record: logging.LogRecord) -> None:
        if (dropped := self.writer.dropped) > self._reported:
            record.lines_dropped = dropped - self._reported
        try:
            line = self.format(record).encode(errors="backslashreplace") + b"\n"
        except Exception:
            self.handleError(record)
        else:
            if self.writer.put(line, len(line)):
                self._reported = dropped

    def close(self) -> None:
        """`logging` calls this as the process exits."""
        self.writer.close()
        super().close()


class Throttle(logging.Filter):
    """Passes a few of each warning in a window, so that a fault on every request cannot flood the log.

    The first line of the next window says how many were dropped.
    """

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock
        self._windows: dict[tuple[str, int, object], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or getattr(record, "_unthrottled", False):
            return True
        kind = record.pathname, record.lineno, getattr(record, "status", None)
        now = self._clock()
        began, count = self._windows.pop(kind, (now, 0))
        if now - began >= _WINDOW_S:
            if count > _LINES_PER_WINDOW:
                record.suppressed = count - _LINES_PER_WINDOW
            began, count = now, 0
        if len(self._windows) >= _MAX_KINDS:
            del self._windows[next(iter(self._windows))]
        self._windows[kind] = began, count + 1
        return count < _LINES_PER_WINDOW


class _Formatter(logging.Formatter):
    def __init__(self, json: bool, stamp: Callable[[float], float | str]) -> None:
        super().__init__()
        self._json = json
        self._stamp = stamp

    def format(self, record: logging.LogRecord) -> str:
        head = {
            "level": _LEVEL_NAMES.get(record.levelno) or record.levelname.lower(),
            "ts": self._stamp(record.created),
            "logger": record.name,
            "msg": record.getMessage(),
        }
        fields = {
            f"{key}_" if key in head else key: _json_value(value)
            for key, value in vars(record).items()
            if key not in _STANDARD and not key.startswith("_")
        }
        trace = self.formatException(record.exc_info) if record.exc_info and record.exc_info[0] else ""
        if self._json:
            return _dump(head | fields | ({"stacktrace": trace} if trace else {}))
        columns = [
            str(head["ts"]),
            str(head["level"]).upper(),
            record.name,
            _escape_unprintable(str(head["msg"])),
        ]
        line = "\t".join([*columns, _dump(fields)] if fields else columns)
        # An exception's text may quote a client. Indenting it stops it from forging a log line.
        return "\n    ".join([line, *map(_escape_unprintable, trace.splitlines())])


def _json_value(value: object) -> Any:
    """The value as JSON can hold it, with long text cut."""
    if isinstance(value, dict):
        return {str(key): _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_json_value(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    text = str(value)
    return text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "..."


def _dump(fields: dict[str, Any]) -> str:
    return jsonlib.dumps(fields, separators=(",", ":"))


def _escape_unprintable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class RequestLog(RouterObserver):
    """Logs the requests that the picker refused, or that a model server failed."""

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        fields = {"status": error.code.status, "error": str(error), "_unthrottled": log.isEnabledFor(VERBOSE)}
        log.warning("request refused", extra=_about(request) | fields)

    def finished(self, booking: Booking) -> None:
        if booking.lease.outcome is Outcome.FAILED:
            log.warning("request failed", extra=_about_end(booking))


class VerboseRequestLog(RequestLog):
    """Also logs every pick and every end (`--v=3`), and the scores (`--v=4`)."""

    def routed(self, booking: Booking) -> None:
        request, route = booking.request, booking.route
        fields = _about(request) | {
            "endpoint": route.targets[0].name,
            "address": route.targets[0].address,
            "body_bytes": request.body_bytes,
            "scheduling_seconds": round(booking.decision.seconds, 6),
        }
        if route.stages:
            fields["stages"] = {stage: endpoint.name for stage, endpoint in route.stages.items()}
        if log.isEnabledFor(logging.DEBUG):
            fields["profiles"] = [_explain(run) for run in booking.decision.runs]
        log.log(VERBOSE, "request routed", extra=fields)

    def finished(self, booking: Booking) -> None:
        if booking.lease.outcome is Outcome.FAILED:
            super().finished(booking)
        else:
            log.log(VERBOSE, "request ended", extra=_about_end(booking))


def request_log() -> RequestLog:
    """The observer for the log level that `configure` set."""
    return VerboseRequestLog() if log.isEnabledFor(VERBOSE) else RequestLog()


def _about_end(booking: Booking) -> dict[str, object]:
    request, lease = booking.request, booking.lease
    assert lease.outcome is not None and lease.ended_at is not None
    return _about(request) | {
        "endpoint": lease.endpoint.name,
        "status": lease.status,
        "outcome": lease.outcome.value,
        "seconds": round(lease.ended_at - request.arrived, 6),
        "prompt_tokens": lease.usage.prompt_tokens,
        "cached_tokens": lease.usage.cached_tokens,
        "output_tokens": lease.usage.output_tokens,
        "_unthrottled": log.isEnabledFor(VERBOSE),
    }


def _about(request: Request) -> dict[str, object]:
    return {
        "request_id": request.id,
        # A query string may hold a key.
        "path": request.path.partition("?")[0],
        "model": request.model,
        "target_model": request.target_model,
        "tenant": request.fairness_id,
        "priority": request.priority,
    }


def _explain(run: ProfileRun) -> dict[str, object]:
    """How many endpoints each filter dropped, and the scores of the best few that remained."""
    best = []
    for i in sorted(range(len(run.totals)), key=run.totals.__getitem__, reverse=True)[:_ENDPOINTS_SHOWN]:
        scores: dict[str, float] = {}
        for column in run.columns:
            scores[column.scorer] = round(column.scores[i], 4)
            if isinstance(column.scores, Scores):
                # The scheduler checks a plugin's scores, but not its terms and facts.
                with suppress(Exception):
                    details = {**column.scores.terms, **column.scores.facts}
                    scores |= {f"{column.scorer}.{k}": round(values[i], 4) for k, values in details.items()}
        best.append({"endpoint": run.scored[i].name, "total": round(run.totals[i], 4), "scores": scores})
    return {"profile": run.profile, "dropped": {name: len(gone) for name, gone in run.dropped}, "best": best}
