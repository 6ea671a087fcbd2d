"""Fetches pages from one model server, with bounds on their size and on the time that they take.

httptools parses the replies. A general client such as aiohttp takes twice the CPU for a scrape, and the picker
scrapes up to 150 times a second on the loop that carries tokens.
"""

import asyncio
import ssl
from typing import cast
from urllib.parse import quote

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from epp import __version__
from epp.config.resolved import ScrapeSettings
from epp.core.addresses import join_address
from epp.core.errors import SetupError

MAX_PAGE_BYTES = 8 * 1024 * 1024

_MAX_HEADER_BYTES = 32 * 1024
_TOO_LARGE = f"the page is larger than {MAX_PAGE_BYTES >> 20} MiB"
_MALFORMED = "the answer is not HTTP/1, or is malformed; check the metrics port and scheme"


class ScrapeError(Exception):
    """Why a scrape gave no metrics, in words for an operator."""


class _Closed(ScrapeError):
    """The server closed the connection too soon."""


def tls_context(settings: ScrapeSettings) -> ssl.SSLContext | None:
    """The client's TLS settings, or None for plain HTTP. Raises `SetupError` for a bad certificate file."""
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
    """Keeps one connection to a model server open. It follows no redirect and ignores proxy variables."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, timeout_s: float) -> None:
        self._host, self._port, self._tls, self._timeout_s = host, port, tls, timeout_s
        self._requests: dict[str, bytes] = {}
        self._connection: _Connection | None = None

    async def get(self, path: str, bearer: str = "") -> tuple[int, bytes]:
        """Returns the status and the body, or raises `ScrapeError`. Only one call may run at a time."""
        request = self._requests.get(path) or self._requests.setdefault(path, self._request(path))
        request += f"Authorization: Bearer {bearer}\r\n\r\n".encode() if bearer else b"\r\n"
        if self._connection and self._connection.open:
            try:
                return await self._connection.exchange(request, self._timeout_s)
            except _Closed:
                pass  # The server may have closed the idle connection just as we wrote to it.
        try:
            async with asyncio.timeout(self._timeout_s):
                loop = asyncio.get_running_loop()
                _, connection = await loop.create_connection(
                    _Connection, self._host, self._port, ssl=self._tls
                )
        except TimeoutError:
            raise ScrapeError(f"no connection within {self._timeout_s:g} s") from None
        except (OSError, UnicodeError) as error:
            raise ScrapeError(f"cannot connect: {str(error) or type(error).__name__}") from None
        self._connection = connection
        return await connection.exchange(request, self._timeout_s)

    async def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _request(self, path: str) -> bytes:
        return (
            f"GET /{quote(path.removeprefix('/'), safe='/?=&%:+,@')} HTTP/1.1\r\n"
            f"Host: {join_address(self._host, self._port)}\r\n"
            f"User-Agent: epp/{__version__}\r\n"
            "Accept: text/plain;version=0.0.4,*/*;q=0.1\r\nAccept-Encoding: identity\r\n"
        ).encode()


class _Connection(asyncio.Protocol):
    """One request and its reply at a time. The parser calls the `on_` methods."""

    _transport: asyncio.Transport
    _parser: HttpResponseParser

    def __init__(self) -> None:
        self.open = True
        self._reply: asyncio.Future[tuple[int, bytes]] | None = None
        self._pieces: list[bytes] = []
        self._status = self._received_bytes = 0
        self._framed = False
        """The reply gives its length or comes in chunks. Otherwise it ends when the connection closes."""

    async def exchange(self, request: bytes, timeout_s: float) -> tuple[int, bytes]:
        if not self.open:
            raise _Closed("the connection closed before the request was sent")
        loop = asyncio.get_running_loop()
        self._reply, self._status, self._received_bytes, self._framed = loop.create_future(), 0, 0, False
        timer = loop.call_later(timeout_s, lambda: self._fail(f"no answer within {timeout_s:g} s"))
        self._transport.write(request)
        try:
            return await self._reply
        finally:
            timer.cancel()
            # A failed future would form a cycle with this frame, through its error's traceback.
            self._reply = None

    def close(self) -> None:
        self.open = False
        self._pieces.clear()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._parser = cast(asyncio.Transport, transport), HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self._fail(_MALFORMED)
        if self._received_bytes > _MAX_HEADER_BYTES + (MAX_PAGE_BYTES if self._status else 0):
            self._fail(_TOO_LARGE if self._status else _MALFORMED)

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is None and not self._framed:
            self.on_message_complete()
        self._fail("the connection closed before the page ended" + (f": {exc}" if exc else ""), _Closed)
        del self._parser  # It refers back to this connection.

    def on_message_begin(self) -> None:
        if self._reply is None or self._reply.done():
            self.close()  # Nothing was asked for, so later replies could not be matched to their requests.

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self._framed |= name in (b"content-length", b"transfer-encoding")
        if name == b"content-length" and int(value) > MAX_PAGE_BYTES:
            self._fail(_TOO_LARGE)
        elif name == b"content-encoding" and value.strip().lower() != b"identity":
            self._fail("the page is compressed, though it was asked for plain")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._status = status

    def on_body(self, data: bytes) -> None:
        if self.open:
            self._pieces.append(data)

    def on_message_complete(self) -> None:
        if self._status and self._reply and not self._reply.done():
            self._reply.set_result((self._status, b"".join(self._pieces)))
            self._pieces.clear()
            if not self._parser.should_keep_alive():
                self.close()

    def _fail(self, reason: str, kind: type[ScrapeError] = ScrapeError) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(kind(reason))
        self.close()
