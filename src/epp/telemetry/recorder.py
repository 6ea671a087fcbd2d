"""Writes a trace of the traffic for `epp simulate` and `epp plan`: times, lengths and keyed hashes, but no text."""

import hashlib
import json
import logging
import os
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from epp.core.booking import Booking
from epp.core.decision import Decision
from epp.core.errors import Rejected, SetupError
from epp.core.events import RouterObserver
from epp.core.types import BYTES_PER_TOKEN, Clock, Lease, Outcome, Request, Usage
from epp.plugin import tokens_used
from epp.telemetry.writer import LineWriter

log = logging.getLogger(__name__)

# hashlib releases the GIL for inputs of this size and up, so hashing does not block the event loop.
_BLOCK_BYTES = 2048
VERSION = 2
"""Version 2 adds how each request was served to the keys of version 1."""
_MAX_NAME = 200
_MAX_BACKLOG_BYTES = 64 << 20
_ENTRY_BYTES = 4096
MAX_TOKENS = 10_000_000
"""The longest prompt or answer that a trace may hold."""


class TraceRecorder(RouterObserver):
    """Hashes and writes requests in a thread. If the thread falls behind, requests are dropped and counted."""

    def __init__(self, path: Path, max_bytes: int, clock: Clock) -> None:
        self._path = path
        self._file, self._version = _open(path)
        self._bytes_left = max_bytes - self._file.tell()
        self._stopped = False
        self._skipped = 0
        # The key is never stored, so nobody can test a guess at a prompt against the file.
        self._keyed = hashlib.blake2b(key=os.urandom(32), digest_size=8)
        self._epoch = time.time() - clock()
        self._last_output_tokens = 256
        self._writer = LineWriter[Callable[[], None]](lambda work: work(), _MAX_BACKLOG_BYTES)

    @property
    def dropped(self) -> int:
        return self._skipped + self._writer.dropped

    def routed(self, booking: Booking) -> None:
        # They are hashed now, so that an open request need not keep its prompts.
        booking.request.state[self] = self._hash_soon(booking.request)

    def finished(self, booking: Booking) -> None:
        lease, ids = booking.lease, booking.request.state.pop(self)
        if lease.outcome is not Outcome.REFUSED:
            counted = tokens_used(lease).output
            if counted and lease.outcome is Outcome.COMPLETED:
                self._last_output_tokens = counted
            service = _service(lease, split="prefill" in booking.route.stages) if self._version > 1 else {}
            self._record(booking.request, ids, Usage(lease.usage.prompt_tokens, counted), service)

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        # A request that was shed for lack of capacity is still part of the demand.
        if error.code.status in (429, 503):
            self.abandoned(request)

    def abandoned(self, request: Request) -> None:
        self._record(request, self._hash_soon(request), Usage(), {})

    def close(self) -> None:
        if self._writer.close(5):
            self._file.close()

    def _hash_soon(self, request: Request) -> "array[int] | None":
        """Returns what the thread will fill with the hashes of the prompts, or None if it will not."""
        if not (request.prefills and (size := sum(map(len, request.prompts)))):
            return None
        if self._stopped:
            self._skipped += 1
            return None
        ids = array("Q")
        taken = self._writer.put(partial(self._hash, request, request.prompts, ids), size + _ENTRY_BYTES)
        return ids if taken else None

    def _record(
        self, request: Request, ids: "array[int] | None", usage: Usage, service: Mapping[str, object]
    ) -> None:
        if ids is None:
            return
        guess = min(self._last_output_tokens, request.max_tokens or 1 << 31) if request.has_output else 1
        tokens = usage.prompt_tokens or max(1, request.prompt_bytes // BYTES_PER_TOKEN)
        row = {
            "timestamp": round((self._epoch + request.arrived) * 1000),
            "input_length": _length(tokens),
            "output_length": _length(usage.output_tokens or guess),
            "hash_ids": ids,
            "input_bytes": request.prompt_bytes,
            "priority": request.priority,
            **service,
        }
        self._writer.put(partial(self._write, row), ids.itemsize * len(ids) + _ENTRY_BYTES)

    def _write(self, row: Mapping[str, object]) -> None:
        if self._stopped:
            return
        line = json.dumps(row, separators=(",", ":"), default=list).encode() + b"\n"
        self._bytes_left -= len(line)
        try:
            if self._bytes_left < 0:
                raise OSError("it has reached --record-trace-max-bytes")
            self._file.write(line)
        except OSError as error:
            self._stopped = True
            log.warning("recording has stopped", extra={"file": str(self._path), "error": str(error)})

    def _hash(self, request: Request, prompts: Sequence[bytes], ids: "array[int]") -> None:
        state = self._keyed.copy()
        state.update(json.dumps([request.target_model, request.adapter, request.cache_salt]).encode())
        prompt = memoryview(b"".join(prompts))
        for start in range(0, len(prompt), _BLOCK_BYTES):
            state.update(prompt[start : start + _BLOCK_BYTES])
            # 53 bits survive any JSON parser.
            ids.append(int.from_bytes(state.digest()) >> 11)


def _service(lease: Lease, *, split: bool) -> dict[str, object]:
    """Where and how fast a request was served. Keys whose value is unknown are left out."""
    request, usage, metrics = lease.request, lease.usage, lease.endpoint.metrics

    def since_arrival(at: float | None) -> float | None:
        return None if at is None else round(max(0.0, at - request.arrived) * 1000, 2)

    row = {
        # A client may send any text as a model's name, so it is kept only if a server accepted it.
        "model": request.target_model[:_MAX_NAME] if 0 < lease.status < 400 else None,
        "endpoint": lease.endpoint.name,
        "outcome": lease.outcome and lease.outcome.value,
        "queue_ms": since_arrival(lease.started),
        "ttft_ms": since_arrival(lease.first_token_at),
        "duration_ms": since_arrival(lease.ended_at),
        "cached_tokens": usage.cached_tokens and _length(usage.cached_tokens),
        "kv_tokens": (metrics.block_size or 0) * (metrics.num_blocks or 0) or None,
        "estimated": not usage.prompt_tokens or None,
        "split": split or None,
    }
    return {key: value for key, value in row.items() if value is not None}


def _length(tokens: int) -> int:
    """Clamps a token count. Clients and servers may claim any, and one out of range makes a trace unreadable."""
    return min(MAX_TOKENS, max(1, tokens))


def _header(version: int) -> bytes:
    return (
        json.dumps({"format": "epp-trace", "version": version, "block_bytes": _BLOCK_BYTES}).encode() + b"\n"
    )


def _open(path: Path) -> tuple[BinaryIO, int]:
    """Opens a new trace, or appends to an existing one, and gives its version. Any other file is left unchanged."""
    try:
        file = path.open("a+b", buffering=0)
        if not (size := file.tell()):
            file.write(_header(VERSION))
            return file, VERSION
        file.seek(0)
        version = {_header(1): 1, _header(VERSION): VERSION}.get(file.read(len(_header(VERSION))))
        if version is None:
            file.close()
            raise SetupError(
                f"--record-trace {path}: it exists and is no trace of this version; name a new file"
            )
        if version == 1:
            log.warning(
                "a version 1 trace gets no timings; name a new file for them", extra={"file": str(path)}
            )
        # A kill may have cut the last line short.
        file.seek(start := max(0, size - (1 << 20)))
        file.seek(file.truncate(start + file.read().rfind(b"\n") + 1))
    except OSError as error:
        raise SetupError(
            f"--record-trace {path}: {error.strerror}; name a file that can be written"
        ) from error
    return file, version
