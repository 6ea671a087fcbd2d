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


class Traffic:
    """`requests` and `chunks` gain a latency, in seconds, for each that arrives."""

    def __init__(self, port: int, prompts: Prompts) -> None:
        self.requests: list[float] = []
        self.chunks: list[float] = []
        self.idle: list[_Connection] = []
        self._port = port
        self._prompts = prompts

    async def run(self, shape: Shape, count: int) -> None:
        """Sends `count` requests, at Poisson times, and returns when all are answered."""
        rng, due = Random(0), time.monotonic()
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(count):
                    group.create_task(self._ask(shape))
                    due += rng.expovariate(shape.rate)
                    await asyncio.sleep(due - time.monotonic())
        except* SetupError as errors:
            raise errors.exceptions[0] from None
        finally:
            while self.idle:
                self.idle.pop().transport.close()

    async def _ask(self, shape: Shape) -> None:
        if self.idle:
            connection = self.idle.pop()
        else:
            loop = asyncio.get_running_loop()
            _, connection = await loop.create_connection(lambda: _Connection(self), LOOPBACK, self._port)
        body = self._prompts.body(shape.request_bytes, shape.tokens)
        try:
            await connection.ask(_REQUEST % (len(body), len(body), shape.tokens) + body, shape.tokens)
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
        self._sent = time.monotonic()
        self.transport.write(request)
        return self._answer

    def data_received(self, data: bytes) -> None:
        if not self._begun and not data.startswith(b"HTTP/1.1 200"):
            self._fail(f"a request was answered {data[:600]!r}")
        self._begun = True
        data = self._carry + data
        now, end = time.monotonic_ns(), 0
        for event in _EVENT.finditer(data):
            if int(event[2]) != self._seen:
                self._fail(f"token {self._seen} of a stream was lost")
            self._seen += 1
            self._traffic.chunks.append((now - int(event[1], 16)) / 1e9)
            end = event.end()
        self._carry = data[end:]
        if data.endswith(LAST_CHUNK):
            if self._seen != self._tokens or b'"usage"' not in self._carry:
                self._fail("a response was cut short")
            elif self._answer and not self._answer.done():
                self._traffic.requests.append(now / 1e9 - self._sent)
                self._answer.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("Envoy closed a connection in the middle of a response")

    def _fail(self, message: str) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(SetupError(f"{message}, so the figures would be wrong"))
