"""Opens the gRPC ports on the chosen transport, and drains the ext_proc port."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from epp.config.options import Settings
from epp.core.addresses import join_address
from epp.core.errors import SetupError
from epp.extproc.transport import nghttp2
from epp.extproc.transport.interface import Listen, Server, Tls
from epp.extproc.transport.tls import CertificateFiles, self_signed

log = logging.getLogger(__name__)

Start = Callable[[Listen], Awaitable[Server]]

_POLL_S = 0.02


def choose_transport(name: str) -> tuple[str, Start]:
    """Resolves `--transport` to the name of a transport and the function that starts its server."""
    if name != "grpcio" and nghttp2.available():
        return "nghttp2", nghttp2.start
    if name == "nghttp2":
        raise SetupError(
            "--transport=nghttp2: libnghttp2 cannot be loaded; install it, or use --transport=grpcio"
        )
    if name == "auto":
        log.warning("libnghttp2 cannot be loaded, so the slower grpcio transport is used")
    from epp.extproc.transport import grpcio

    return "grpcio", grpcio.start


def choose_tls(settings: Settings) -> Tls | None:
    if not settings.secure_serving:
        return None
    tls = partial(Tls, min_version=settings.tls_min_version, ciphers=settings.tls_cipher_suites)
    if settings.cert_path:
        return tls(
            CertificateFiles(settings.cert_path, "--cert-path", reload=settings.enable_cert_reload).current
        )
    pair = self_signed()
    return tls(lambda: pair)


class Port:
    """One gRPC port. While it drains it may have two servers: the one that is stopping, and its successor."""

    def __init__(self, start: Start, listen: Listen, flag: str) -> None:
        self._start = start
        self._listen = listen
        self._flag = flag
        self._servers: list[Server] = []

    async def open(self) -> int:
        try:
            self._servers.append(await self._start(self._listen))
        except OSError as error:
            address = join_address(self._listen.host, self._listen.port)
            fix = f"change {self._flag} or --bind-address"
            raise SetupError(f"cannot listen on {address} ({error.strerror or error}); {fix}") from error
        self._listen = replace(self._listen, port=self._servers[-1].port)
        return self._listen.port

    async def drain(self, open_streams: Callable[[], int], linger: Awaitable[None], timeout: float) -> None:
        """Serves as usual during `linger`, then returns when no stream is open, or at `timeout`."""
        stopping = None
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(linger, timeout / 2)
                    # GOAWAY moves a proxy's long-lived connection to another replica. A sidecar has no
                    # other, so the port is opened again for as long as streams remain.
                    stopping = asyncio.ensure_future(self._servers[0].stop(timeout))
                    await self._reopen(open_streams)
                    await asyncio.shield(stopping)
                    while open_streams():  # noqa: ASYNC110
                        await asyncio.sleep(_POLL_S)
                    await self._servers[-1].stop(timeout)
            if cut := open_streams():
                log.warning("--drain-timeout has passed, so open streams are cut", extra={"streams": cut})
        finally:
            await self.close()
            if stopping:
                stopping.cancel()

    async def _reopen(self, open_streams: Callable[[], int]) -> None:
        while open_streams():
            await asyncio.sleep(0.001)
            with suppress(SetupError):
                await self.open()
                log.info("connections were asked to move; the port is still open to stragglers")
                return

    async def close(self) -> None:
        while self._servers:
            await self._servers.pop().stop(0)
