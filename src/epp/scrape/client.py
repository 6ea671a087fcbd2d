"""Fetches one endpoint's pages over one kept connection.

A general client takes several times the CPU of this one for each page, and the picker fetches up to 150 a
second on the loop that carries tokens. This speaks only what a scrape needs of HTTP/1.1: a GET, and a reply
framed by length, by chunks or by closing. It follows no redirect and knows of no proxy.
"""

import asyncio
import re
import ssl
from collections.abc import Generator
from typing import cast
from urllib.parse import quote

from epp import __version__
from epp.config.resolved import ScrapeSettings
from epp.core.errors import SetupError
from epp.core.types import join_address

MAX_PAGE = 8 * 1024 * 1024
_MAX_HEAD = 32 * 1024

_STATUS = re.compile(rb"http/1\.([01]) (\d{3})\b")
_FRAMING = re.compile(rb"\r\n(content-length|transfer-encoding|content-encoding|connection):([^\r]*)")
_CHUNK = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;|\Z)")


class ScrapeError(Exception):
    """Why a scrape gave no figures, in words for an operator."""


class _Closed(ScrapeError):
    pass


def tls_context(settings: ScrapeSettings) -> ssl.SSLContext | None:
    if settings.scheme != "https":
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if settings.ca_cert:
            context.load_verify_locations(settings.ca_cert)
        elif not settings.insecure_skip_verify:
            context.load_default_certs()
    except OSError as error:
        message = f"cannot load {settings.ca_cert} ({error.strerror}): caCertPath must name a PEM certificate"
        raise SetupError(f"metrics-data-source: {message}") from error
    if settings.insecure_skip_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if settings.client_cert or settings.client_key:
        fix = "clientCertPath and clientKeyPath must name a PEM certificate and its unencrypted key"
        if not settings.client_cert:
            raise SetupError(f"metrics-data-source: {settings.client_key} has no certificate: {fix}")
        try:
            # With no password given, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(settings.client_cert, settings.client_key, password="")
        except OSError as error:
            files = f"{settings.client_cert} with {settings.client_key or 'no key file'}"
            raise SetupError(f"metrics-data-source: cannot load {files} ({error.strerror}): {fix}") from error
    return context


class Client:
    """One `get` at a time."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, timeout: float) -> None:
        self._host, self._port, self._tls, self._timeout = host, port, tls, timeout
        self._requests: dict[str, bytes] = {}
        self._connection: _Connection | None = None

    async def get(self, path: str, bearer: str = "") -> tuple[int, bytes]:
        """The status and the body, or `ScrapeError`."""
        request = self._requests.get(path) or self._requests.setdefault(path, self._request(path))
        if bearer:
            request = b"%bAuthorization: Bearer %b\r\n\r\n" % (request[:-2], bearer.encode())
        try:
            if self._connection and self._connection.open:
                try:
                    return await self._connection.exchange(request, self._timeout)
                except _Closed:
                    pass  # The server may have closed the idle connection just as we wrote.
            async with asyncio.timeout(self._timeout):
                loop = asyncio.get_running_loop()
                _, connection = await loop.create_connection(
                    _Connection, self._host, self._port, ssl=self._tls
                )
            self._connection = connection
            return await connection.exchange(request, self._timeout)
        except TimeoutError:
            raise ScrapeError(f"no connection within {self._timeout:g} s") from None
        except (OSError, UnicodeError) as error:
            raise ScrapeError(f"cannot connect: {str(error) or type(error).__name__}") from None

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _request(self, path: str) -> bytes:
        return (
            f"GET /{quote(path.removeprefix('/'), safe='/?=&%:+,@')} HTTP/1.1\r\n"
            f"Host: {join_address(self._host, self._port)}\r\n"
            f"User-Agent: epp/{__version__}\r\n"
            "Accept: text/plain;version=0.0.4,*/*;q=0.1\r\nAccept-Encoding: identity\r\n\r\n"
        ).encode()


class _Connection(asyncio.Protocol):
    """The `_read` methods are generators, which yield when they need more bytes."""

    _transport: asyncio.Transport
    _reader: Generator[None, None, None]

    def __init__(self) -> None:
        self.open = True
        self._buffer = bytearray()
        self._room = 0
        self._reply: asyncio.Future[tuple[int, bytes]] | None = None

    async def exchange(self, request: bytes, timeout: float) -> tuple[int, bytes]:
        if not self.open:
            raise _Closed("the connection closed before the request was sent")
        loop = asyncio.get_running_loop()
        self._reply = loop.create_future()
        self._reader = self._read_reply(self._reply)
        self._room = MAX_PAGE + _MAX_HEAD
        timer = loop.call_later(timeout, lambda: self._fail(ScrapeError(f"no answer within {timeout:g} s")))
        self._transport.write(request)
        try:
            return await self._reply
        finally:
            timer.cancel()
            # Nothing may lead from this frame to the error, or from here to a half-read page: both are cycles.
            self._reply = None
            self._reader.close()

    def close(self) -> None:
        self.open = False
        self._buffer.clear()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._room -= len(data)
        if self._room < 0:
            self._fail(ScrapeError(f"the page is larger than {MAX_PAGE >> 20} MiB"))
        else:
            self._buffer += data
            self._advance()

    def connection_lost(self, exc: Exception | None) -> None:
        self.open = False
        if exc is None:
            self._advance()
        self._fail(_Closed("the connection closed before the page ended" + (f": {exc}" if exc else "")))

    def _advance(self) -> None:
        if self._reply is None or self._reply.done():
            self.close()  # Nothing was asked for, so what follows cannot be matched to a request.
            return
        try:
            next(self._reader, None)
        except ScrapeError as error:
            self._fail(error.with_traceback(None))

    def _fail(self, error: ScrapeError) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(error)
        self.close()

    def _read_reply(self, reply: asyncio.Future[tuple[int, bytes]]) -> Generator[None, None, None]:
        while True:
            while len(self._buffer) < 5:
                yield
            if not self._buffer.startswith(b"HTTP/"):
                raise ScrapeError("the answer is not HTTP/1; check the metrics port and scheme")
            head = (yield from self._read_until(b"\r\n\r\n")).lower()
            if not (line := _STATUS.match(head)):
                raise ScrapeError("the answer has a broken status line")
            if (status := int(line[2])) >= 200:
                break
        headers = {name: value.strip() for name, value in _FRAMING.findall(head)}
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise ScrapeError("the page is compressed, though it was asked for plain")
        if status in (204, 304):
            body = b""
        elif b"transfer-encoding" in headers:
            body = yield from self._read_chunks()
        elif (length := headers.get(b"content-length")) is not None:
            if not length.isdigit() or len(length) > 18:
                raise ScrapeError("the answer has a broken Content-Length")
            body = yield from self._read(int(length))
        else:
            while self.open:
                yield
            body = yield from self._read(len(self._buffer))
        reply.set_result((status, body))
        if self._buffer or line[1] == b"0" or b"close" in headers.get(b"connection", b""):
            self.close()

    def _read_chunks(self) -> Generator[None, None, bytes]:
        chunks = []
        while True:
            if not (line := _CHUNK.match((yield from self._read_until(b"\r\n")))):
                raise ScrapeError("the answer has a broken chunk")
            if not (size := int(line[1], 16)):
                break
            chunks.append((yield from self._read(size)))
            if (yield from self._read(2)) != b"\r\n":
                raise ScrapeError("the answer has a broken chunk")
        while (yield from self._read_until(b"\r\n")):
            pass  # Trailers.
        return b"".join(chunks)

    def _read_until(self, mark: bytes) -> Generator[None, None, bytes]:
        while (at := self._buffer.find(mark, 0, _MAX_HEAD)) < 0:
            if len(self._buffer) >= _MAX_HEAD:
                raise ScrapeError("the answer's headers are too long")
            yield
        return (yield from self._read(at + len(mark)))[:at]

    def _read(self, size: int) -> Generator[None, None, bytes]:
        if size > MAX_PAGE:
            raise ScrapeError(f"the page is larger than {MAX_PAGE >> 20} MiB")
        while len(self._buffer) < size:
            yield
        data = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        return data
