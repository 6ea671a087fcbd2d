"""HTTP load that arrives on schedule whatever the answers do, and checks every one of them."""

import asyncio
import re
import time
from dataclasses import dataclass
from random import Random
from typing import cast

from benchmarks.overhead.backend import LAST_CHUNK
from benchmarks.overhead.prompts import Prompts
from epp.core.errors import SetupError
from epp.tools.testbed.process import LOOPBACK

_REQUEST = (
    b"POST /v1/chat/completions HTTP/1.1\r\nhost: gateway\r\naccept: application/json\r\n"
    b"accept-encoding: gzip, deflate\r\nuser-agent: OpenAI/Python\r\nauthorization: Bearer none\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\nx-bytes: %d\r\nx-tokens: %d\r\n\r\n"
)
_EVENT = re.compile(rb'chatcmpl-(\w{16})[^\n]*?" t(\d{4})"')


@dataclass(frozen=True, slots=True)
class Shape:
    request_bytes: int
    tokens: int
    """0 asks for one reply in place of a stream."""
    rate: float
    """Requests a second."""


class _Refused(SetupError):
    """The picker shed the request."""


class Traffic:
    """`requests`, `chunks` and `refusals` gain a latency, in seconds, for each that arrives."""

    def __init__(self, port: int, prompts: Prompts, keeps_bytes: bool = True) -> None:
        """With `keeps_bytes`, a pod refuses a body whose size has changed. The Go pickers re-encode theirs."""
        self.longest_gap_s = 0.0
        """Between two tokens of one stream."""
        self._keeps_bytes = keeps_bytes
        self.requests: list[float] = []
        self.chunks: list[float] = []
        self.refusals: list[float] = []
        self.idle: list[_Connection] = []
        self._port = port
        self._prompts = prompts

    async def run(self, shape: Shape, count: int, *, may_refuse: bool = False) -> None:
        """Sends `count` requests, at Poisson times, and returns when all are answered."""
        rng, due = Random(0), time.monotonic()
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(count):
                    group.create_task(self._offer(shape) if may_refuse else self.ask(shape))
                    due += rng.expovariate(shape.rate)
                    await asyncio.sleep(due - time.monotonic())
        except* SetupError as errors:
            raise errors.exceptions[0] from None
        finally:
            while self.idle:
                self.idle.pop().transport.close()

    async def connect(self, count: int) -> None:
        for _ in range(count):
            self.idle.append(await self._connection())

    async def burst(self, shape: Shape, count: int) -> int:
        """Sends `count` requests at once, and returns how many were refused with 429 or 503."""
        errors = await asyncio.gather(*(self.ask(shape) for _ in range(count)), return_exceptions=True)
        while self.idle:
            self.idle.pop().transport.close()
        for error in errors:
            if error and not isinstance(error, _Refused):
                raise error
        return count - errors.count(None)

    async def _connection(self) -> "_Connection":
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: _Connection(self), LOOPBACK, self._port))[1]

    async def _offer(self, shape: Shape) -> None:
        sent = time.monotonic()
        try:
            await self.ask(shape)
        except _Refused:
            self.refusals.append(time.monotonic() - sent)

    async def ask(self, shape: Shape) -> None:
        connection = self.idle.pop() if self.idle else await self._connection()
        body = self._prompts.body(shape.request_bytes, shape.tokens)
        try:
            head = _REQUEST % (len(body), len(body) if self._keeps_bytes else 0, shape.tokens)
            await connection.ask(head + body, shape.tokens)
        except BaseException:
            connection.transport.abort()
            raise
        self.idle.append(connection)


class _Connection(asyncio.Protocol):
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._answer: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def ask(self, request: bytes, tokens: int) -> asyncio.Future[None]:
        self._answer = asyncio.get_running_loop().create_future()
        self._tokens, self._seen, self._carry, self._begun = tokens, 0, b"", False
        self._sent, self._token_at_ns = time.monotonic(), 0
        self.transport.write(request)
        return self._answer

    def data_received(self, data: bytes) -> None:
        if not self._begun and not data.startswith(b"HTTP/1.1 200"):
            kind = _Refused if data.startswith((b"HTTP/1.1 429", b"HTTP/1.1 503")) else SetupError
            self._fail(f"a request was answered {data[:600]!r}", kind)
        self._begun = True
        data = self._carry + data
        now, end = time.monotonic_ns(), 0
        for event in _EVENT.finditer(data):
            if int(event[2]) != self._seen:
                self._fail(f"token {self._seen} of a stream was lost")
            self._seen += 1
            self._traffic.chunks.append((now - int(event[1], 16)) / 1e9)
            end = event.end()
        if end:
            gap_s, self._token_at_ns = (now - (self._token_at_ns or now)) / 1e9, now
            self._traffic.longest_gap_s = max(self._traffic.longest_gap_s, gap_s)
        self._carry = data[end:]
        if data.endswith(LAST_CHUNK):
            if self._seen != self._tokens or b'"usage"' not in self._carry:
                self._fail("a response was cut short")
            elif self._answer and not self._answer.done():
                self._traffic.requests.append(now / 1e9 - self._sent)
                self._answer.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("Envoy closed a connection in the middle of a response")

    def _fail(self, message: str, kind: type[SetupError] = SetupError) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(kind(f"{message}, so the figures would be wrong"))
