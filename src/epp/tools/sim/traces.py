"""Recorded traffic in Mooncake's format: a JSON object a line, with a hash id for each prompt block."""

import io
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from epp.core.errors import SetupError
from epp.telemetry.recorder import MAX_TOKENS, VERSION
from epp.tools.sim.text import Prompt
from epp.tools.sim.workloads import Job, PromptWriter, Workload

log = logging.getLogger(__name__)

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_BLOCK_SIZES = (512, 16, 32, 64, 128, 256, 1024, 2048, 4096)
_EXAMPLE = '{"timestamp": 0, "input_length": 700, "output_length": 50, "hash_ids": [0, 1]}'


class Record(msgspec.Struct, frozen=True):
    """One request. Version 2 of our own format added the fields from `model` on."""

    timestamp: Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
    """Milliseconds."""
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: Sequence[int] | None = None
    input_bytes: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)] = 0
    priority: int = 0
    model: str = ""
    endpoint: str = ""
    outcome: str = ""
    queue_ms: _Milliseconds = 0.0
    """From its arrival until the pick. The next two count from its arrival too."""
    ttft_ms: _Milliseconds | None = None
    duration_ms: _Milliseconds | None = None
    cached_tokens: _Tokens | None = None
    kv_tokens: int = 0
    """The size of the endpoint's KV cache, if its metrics gave it."""
    estimated: bool = False
    """The response had no `usage`, so the lengths are estimates."""
    split: bool = False


class _Header(msgspec.Struct):
    """The first line of a trace that `--record-trace` wrote."""

    format: Literal["epp-trace"]
    version: int
    block_bytes: Annotated[int, msgspec.Meta(ge=1, le=1 << 40)] = 2048


@dataclass(frozen=True, slots=True)
class Trace:
    name: str
    records: Sequence[Record]
    """In order of time."""
    block_tokens: int
    block_bytes: int = 0
    """If set, it decides how long a block is wherever a request gives its `input_bytes`."""

    @property
    def rate(self) -> float | None:
        """Requests a second as recorded; None if all have one timestamp."""
        seconds = (self.records[-1].timestamp - self.records[0].timestamp) / 1000
        return (len(self.records) - 1) / seconds if seconds else None

    def workload(self, seed: int = 0, *, count: int | None = None, scale: float = 1.0) -> Workload:
        """Its first `count` requests, as text with the same shared prefixes. `scale` multiplies lengths."""
        writer = PromptWriter(f"trace/{seed}")
        records = self.records[:count]
        known: dict[tuple[int, int], tuple[int, float, int]] = {}
        jobs = []
        for at, record in zip(_arrivals(records, writer), records, strict=True):
            block, style = float(self.block_tokens), writer.style()
            if self.block_bytes and record.input_bytes and record.input_length:
                ratio = record.input_bytes / record.input_length
                block, style = self.block_bytes / ratio, round(min(8, max(2, ratio)) * 5) / 5
            length = max(1, round(block * scale))
            left = max(1, round(record.input_length * (scale if self.block_bytes else length / block)))
            passages, key = [], -1
            for depth, hash_id in enumerate(record.hash_ids or ()):
                if left <= 0:
                    break
                # A block keeps the text that it had when it was first seen.
                if (place := (key, hash_id)) not in known:
                    known[place] = writer.key(), style, length
                key, kept, size = known[place]
                # A conversation keeps one style of text. Its first block does not set it, since many share that.
                if depth and not self.block_bytes:
                    style = kept
                passages.append((key, kept, min(size, left)))
                left -= size
            if left > 0:
                passages.append((writer.key(), style, left))
            output = max(1, round(record.output_length * scale))
            jobs.append(Job(at, Prompt().then(passages), output, priority=record.priority))
        return Workload(self.name, jobs)


class TraceFile:
    """Reads a trace a line at a time, so a file of any size takes little memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._block_bytes = 0

    def __iter__(self) -> Iterator[Record]:
        """Yields the requests in the file's order, which need not be that of time."""
        try:
            with self.path.open("rb") as file:
                encoding = json.detect_encoding(file.peek(4))
                yield from self._parse(io.TextIOWrapper(file, encoding))
        except OSError as error:
            raise SetupError(f"cannot read the trace {self.path}: {error.strerror}") from None
        except UnicodeError:
            raise SetupError(
                f"the trace {self.path} is not UTF-8 text; unpack it if it is compressed"
            ) from None

    def excerpt(self, records: Sequence[Record]) -> Trace:
        """A trace of some of the requests that have been read."""
        ordered = sorted(records, key=lambda record: record.timestamp)
        return Trace(self.path.stem, ordered, _block_tokens(ordered), self._block_bytes)

    def _parse(self, lines: io.TextIOWrapper) -> Iterator[Record]:
        decoder, path, empty = msgspec.json.Decoder(Record, strict=False), self.path, True
        for number, line in enumerate(lines, 1):
            try:
                # Files that were joined have a byte-order mark at the start of each part.
                if not (line := line.strip().removeprefix("\ufeff")):
                    continue
                if '"epp-trace"' in line and '"timestamp"' not in line:
                    self._block_bytes = _read_header(line, path)
                else:
                    yield (record := decoder.decode(line))
                    if empty:
                        _check_unit(record.timestamp, path)
                    empty = False
            except (msgspec.DecodeError, RecursionError) as error:
                # A picker that is killed while recording leaves half a line.
                if not (self._block_bytes and line.startswith("{") and not line.endswith("}")):
                    raise SetupError(
                        f"{path}, line {number}: {error}; each line must be like {_EXAMPLE}"
                    ) from None
                log.warning("%s, line %d is cut short, and is left out", path, number)
        if empty:
            raise SetupError(f"the trace {path} has no requests; each line must be like {_EXAMPLE}")


def read_trace(path: Path) -> Trace:
    file = TraceFile(path)
    return file.excerpt(list(file))


def _check_unit(timestamp: float, path: Path) -> None:
    """Warns of a Unix time in another unit, which would make every rate wrong a thousand times or more."""
    for unit, per_second in ("seconds", 1), ("microseconds", 1e6), ("nanoseconds", 1e9):
        if 1.5e9 < timestamp / per_second < 3e9:
            log.warning("%s: timestamps are read as milliseconds, but these look like %s", path, unit)


def _read_header(line: str, path: Path) -> int:
    header = msgspec.json.decode(line, type=_Header, strict=False)
    if not 1 <= header.version <= VERSION:
        raise SetupError(
            f"{path} is an epp-trace of version {header.version}, and this epp reads 1 to {VERSION}; upgrade it"
        )
    return header.block_bytes


def _block_tokens(records: Sequence[Record]) -> int:
    """Infers the tokens in a block, which the format does not give. Mooncake's traces have 512."""

    def fitting(size: int) -> int:
        return sum(abs(len(r.hash_ids) - r.input_length / size) < 1 for r in records if r.hash_ids)

    return max(_BLOCK_SIZES, key=fitting)


def _arrivals(records: Sequence[Record], writer: PromptWriter) -> list[float]:
    """Arrival times, rescaled to one request a second. Equal timestamps are spread over one tick of the clock."""
    ticks = [(stamp, len(list(group))) for stamp, group in groupby(r.timestamp for r in records)]
    gaps = sorted(ticks[i + 1][0] - ticks[i][0] for i in range(len(ticks) - 1)) or [1.0]
    tick = gaps[len(gaps) // 10]
    times = sorted(stamp - ticks[0][0] + tick * writer.rng.random() for stamp, n in ticks for _ in range(n))
    span = times[-1] - times[0]
    return [(time - times[0]) * (len(times) - 1) / span if span else 0.0 for time in times]
