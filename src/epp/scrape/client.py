"""Fetches pages from one model server, with bounds on their size and on the time that they take."""

import math
import ssl
from urllib.parse import quote

import aiohttp
from aiohttp.http import HttpProcessingError

from epp import __version__
from epp.config.resolved import ScrapeSettings
from epp.core.errors import SetupError
from epp.core.types import join_address

MAX_PAGE_BYTES = 8 * 1024 * 1024

_HEADERS = {
    "User-Agent": f"epp/{__version__}",
    "Accept": "text/plain;version=0.0.4,*/*;q=0.1",
    "Accept-Encoding": "identity",
}
_KEEP_ALIVE_S = 300.0
"""Longer than the time between two scrapes of an endpoint, even in a very large pool."""
_CONNECT_SHARE = 0.8
"""Connecting times out before the whole request does, so that the error can say which of the two stalled."""


class ScrapeError(Exception):
    """Why a scrape gave no metrics, in words for an operator."""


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
        self._origin = f"{'https' if tls else 'http'}://{join_address(host, port)}"
        self._tls = tls
        # By default, aiohttp rounds a timeout of 5 s or more up to a whole second of its clock.
        self._timeout = aiohttp.ClientTimeout(
            total=timeout_s, connect=timeout_s * _CONNECT_SHARE, ceil_threshold=math.inf
        )
        self._session: aiohttp.ClientSession | None = None

    async def get(self, path: str, bearer: str = "") -> tuple[int, bytes]:
        """Returns the status and the body, or raises `ScrapeError`."""
        url = f"{self._origin}/{quote(path.removeprefix('/'), safe='/?=&%:+,@')}"
        headers = {"Authorization": f"Bearer {bearer}"} if bearer else None
        self._session = self._session or self._open_session()
        try:
            async with self._session.get(url, headers=headers, allow_redirects=False) as response:
                return response.status, await _read_page(response)
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            problem = self._describe(error)
            _drop_tracebacks(error)
        raise ScrapeError(problem)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _open_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls or True, keepalive_timeout=_KEEP_ALIVE_S),
            headers=_HEADERS,
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,
        )

    def _describe(self, error: Exception) -> str:
        """Never quotes the reply, as aiohttp's own messages do: it may be anything, and of any length."""
        match error:
            case aiohttp.ConnectionTimeoutError():
                return f"no connection within {self._timeout.connect:g} s"
            case TimeoutError():
                return f"no answer within {self._timeout.total:g} s"
            case aiohttp.ClientConnectorError() | aiohttp.InvalidURL():
                cause = error.__cause__ or error
                return f"cannot connect: {str(cause) or type(cause).__name__}"
            case aiohttp.ClientResponseError() | HttpProcessingError():
                return "the answer is not HTTP/1, or is malformed; check the metrics port and scheme"
            case aiohttp.ClientPayloadError():
                return "the connection closed before the page ended, or the page has a broken chunk"
        return "the connection closed before the page ended" + (
            f": {error}" if isinstance(error, OSError) else ""
        )


async def _read_page(response: aiohttp.ClientResponse) -> bytes:
    if response.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise ScrapeError("the page is compressed, though it was asked for plain")
    pieces: list[bytes] = []
    size, promised = 0, response.content_length or 0
    while max(size, promised) <= MAX_PAGE_BYTES:
        if response.content.at_eof():
            return b"".join(pieces)
        pieces.append(await response.content.readany())
        size += len(pieces[-1])
    raise ScrapeError(f"the page is larger than {MAX_PAGE_BYTES >> 20} MiB")


def _drop_tracebacks(error: BaseException | None) -> None:
    """Frees a half-read page at once.

    aiohttp stores an error on the reader that raised it, and the error's traceback leads back to that reader
    and to the page. Such a cycle waits for a full garbage collection, which a steady picker may never run.
    """
    while error and error.__traceback__:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
