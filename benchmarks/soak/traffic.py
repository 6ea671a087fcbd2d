"""Clients and model servers in one process, so that each end knows exactly what the other should get."""

import asyncio
import contextlib
import itertools
import re
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from random import Random

from epp.tools.testbed.process import LOOPBACK

MODEL, ALIAS = "served", "alias"
STEP_SECONDS = 1.5
"""Between a stream's tokens. Slow, so that thousands of streams fit on two cores."""

_PATIENCE = 120.0
_SCRIPT = re.compile(rb"\r\nx-script: (\d+)")
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)")
_REQUEST = (
    b"POST /v1/chat/completions HTTP/1.1\r\nhost: gateway\r\ncontent-type: application/json\r\n"
    b"x-script: %d\r\ncontent-length: %d\r\n\r\n"
)
_STREAMING = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_PAGE = b"""vllm:num_requests_running{engine="0"} %d
vllm:num_requests_waiting{engine="0"} 0
vllm:kv_cache_usage_perc{engine="0"} %f
vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="64000"} 1
"""
_BROKEN = (OSError, asyncio.IncompleteReadError)


@dataclass(slots=True)
class Script:
    """One exchange, decided in advance."""

    number: int
    model: str
    messages: bytes
    tokens: int
    cut: bool = False
    """Its pod was killed."""
    padding: int = 0
    """Bytes added to each token. Such tokens come as fast as they are read."""
    may_read: asyncio.Event | None = None
    """Its client reads nothing until this is set."""

    def request(self, model: str) -> bytes:
        return b'{"messages":%b,"model": "%b","stream":true}' % (self.messages, model.encode())

    def events(self, model: str) -> list[bytes]:
        opening = b'data: {"id":"chatcmpl-%d","model":"%b","choices":' % (self.number, model.encode())
        token = '[{"index":0,"delta":{"content":"%d é %b"}}]}\n\n'.encode()
        usage = b'[],"usage":{"prompt_tokens":%d,"completion_tokens":%d}}\n\ndata: [DONE]\n\n'
        events = [opening + token % (i, b"x" * self.padding) for i in range(self.tokens)]
        return [*events, opening + usage % (len(self.messages) // 4, self.tokens)]


@dataclass(slots=True)
class Traffic:
    rng: Random
    scripts: dict[int, Script] = field(default_factory=dict)
    outcomes: Counter[str] = field(default_factory=Counter)
    """How requests ended: `complete`, `disconnected`, `cut` (by a killed pod) or `failed`."""
    damage: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    tokens: int = 0
    pace: float = 1
    """How many times faster than usual pods make tokens."""
    ending: bool = False
    """No more requests begin, and pods hurry through what is left."""
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    async def client(self, port: int, delay: float) -> None:
        """Sends one request after another, on one connection for as long as it can."""
        await asyncio.sleep(delay)
        while not self.ending:
            reader, writer = await asyncio.open_connection(LOOPBACK, port)
            with contextlib.closing(writer):
                while not self.ending and await self._exchange(self.write_script(), reader, writer):
                    pass

    async def visit(self, port: int, script: Script) -> None:
        """Sends one request, on a connection of its own."""
        reader, writer = await asyncio.open_connection(LOOPBACK, port)
        with contextlib.closing(writer):
            await self._exchange(script, reader, writer)

    def write_script(self, tokens: int = 0) -> Script:
        rng = self.rng
        (size,) = rng.choices([500, 4_000, 30_000, 400_000, 3_000_000], [500, 450, 45, 4.5, 0.5])
        system = Random(rng.randrange(40)).randbytes(500).hex()
        question = rng.randbytes(rng.randrange(size // 4, size // 2)).hex()
        messages = f'[{{"role":"system","content":"{system}"}},{{"role":"user","content":"{question}"}}]'
        tokens = tokens or min(200, 2 + int(rng.lognormvariate(3, 1)))
        return Script(next(self._numbers), rng.choice([MODEL, ALIAS]), messages.encode(), tokens)

    async def _exchange(
        self, script: Script, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> bool:
        """Whether the connection can be used again."""
        self.scripts[script.number] = script
        try:
            async with asyncio.timeout(_PATIENCE + 2 * STEP_SECONDS * script.tokens):
                outcome = await self._play(script, reader, writer)
        except (*_BROKEN, ValueError) as error:
            outcome = "cut" if script.cut and isinstance(error, (ConnectionError, EOFError)) else "failed"
            if outcome == "failed":
                self.failures.append(f"request {script.number}: {error!r:.400}")
                await asyncio.sleep(1)
        del self.scripts[script.number]
        self.outcomes[outcome] += 1
        return outcome == "complete"

    async def _play(self, script: Script, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> str:
        body, expected = script.request(script.model), b"".join(script.events(script.model))
        leaves = self.rng.choice(["uploading", "waiting", *["reading"] * 3]) if script.number % 5 == 0 else ""
        writer.write(_REQUEST % (script.number, len(body)))
        writer.write(body[: self.rng.randrange(len(body))] if leaves == "uploading" else body)
        if leaves in ("uploading", "waiting"):
            await asyncio.sleep(self.rng.choice([0, 0.001, 0.01, 0.1]))
            return "disconnected"
        if script.may_read:
            await script.may_read.wait()
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise ValueError(head[:12] + b" " + b"".join([part async for part in _body(head, reader)]))

        enough = self.rng.randrange(len(expected)) if leaves else len(expected)
        at, closing = 0, expected.rindex(b"data: {")
        async for part in _body(head, reader):
            if not expected.startswith(part, at):
                self.damage.append(f"response {script.number} has {part[:200]!r} at byte {at}")
                return "failed"
            self.tokens += expected.count(b"\n\n", max(0, at - 1), min(at + len(part), closing))
            at += len(part)
            if at > enough:
                return "disconnected"
        if at < len(expected):
            self.damage.append(f"response {script.number} ended cleanly after {at} of {len(expected)} bytes")
            return "failed"
        return "complete"


async def _body(head: bytes, reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    if length := _LENGTH.search(head):
        yield await reader.readexactly(int(length[1]))
        return
    while size := int(await reader.readuntil(b"\r\n"), 16):
        yield (await reader.readexactly(size + 2))[:-2]
    await reader.readexactly(2)


class Pod:
    """A model server that gives each of its streams one token at each step, as an engine does."""

    def __init__(self, traffic: Traffic, name: str, host: str) -> None:
        self.name = name
        self.host = host
        self.hung = False
        """Scrapes get no answer."""
        self.retired = False
        """The picker has long known that it is terminating."""
        self.streams: dict[asyncio.StreamWriter, Script] = {}
        self._traffic = traffic
        self._writers: set[asyncio.StreamWriter] = set()
        self._step = asyncio.Event()

    async def start(self, port: int) -> None:
        self._server = await asyncio.start_server(self._serve, self.host, port, backlog=1024)
        self._tick()

    def kill(self) -> None:
        self._server.close()
        self._timer.cancel()
        for script in self.streams.values():
            script.cut = True
        for writer in self._writers:
            writer.transport.abort()
        self._step.set()

    def _tick(self) -> None:
        self._step.set()
        self._step.clear()
        traffic = self._traffic
        seconds = STEP_SECONDS * traffic.rng.uniform(0.9, 1.1) / (30 if traffic.ending else traffic.pace)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._tick)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(*_BROKEN):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                if head.startswith(b"POST"):
                    await self._generate(head, reader, writer)
                elif self.hung:
                    await reader.read()
                else:
                    page = self._page(head)
                    writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(page), page))
        self._writers.remove(writer)
        self.streams.pop(writer, None)

    def _page(self, head: bytes) -> bytes:
        if head.startswith(b"GET /v1/models"):
            return b'{"object":"list","data":[{"id":"%b"}]}' % MODEL.encode()
        return _PAGE % (len(self.streams), min(0.7, len(self.streams) / 500))

    async def _generate(
        self, head: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        traffic, rng = self._traffic, self._traffic.rng
        # It is noted before the body is read: in a surge, megabytes take seconds to pass Envoy's small window.
        came_late = self.retired
        body = b"".join([part async for part in _body(head, reader)])
        if (script := traffic.scripts.get(int(_SCRIPT.findall(head)[0]))) is None:
            raise ConnectionAbortedError("the client has left")
        if body != script.request(MODEL):
            traffic.damage.append(f"request {script.number} was changed on its way")
        if came_late:
            traffic.failures.append(f"request {script.number} went to {self.name}, which had left the pool")
        self.streams[writer] = script
        writer.write(_STREAMING)
        held = b""
        for event in script.events(MODEL):
            await (writer.drain() if script.padding else self._step.wait())
            if writer.is_closing() or reader.at_eof():
                raise ConnectionAbortedError("the client has left")
            # A tenth of the events are cut at any byte, and the rest of each comes with the next.
            end = rng.randrange(1, len(event)) if rng.random() < 0.1 else len(event)
            writer.write(_chunk(held + event[:end]))
            held = event[end:]
        writer.write((_chunk(held) if held else b"") + _chunk(b""))
        del self.streams[writer]


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
