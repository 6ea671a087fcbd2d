"""Serves /metrics, to callers that Kubernetes allows to read it."""

import asyncio
import hashlib
import logging
import ssl
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from aiohttp import web

from epp.core.addresses import join_address
from epp.core.errors import SetupError
from epp.core.types import Clock
from epp.telemetry.metrics import Telemetry

log = logging.getLogger(__name__)

Review = Callable[[str], Awaitable[int]]
"""Gives 200, 401 or 403 for a bearer token, or raises if it cannot tell."""

_ALLOWED_TTL_S, _DENIED_TTL_S = 60.0, 5.0
_MAX_CACHED = 256
_MAX_REVIEWS = 8
_REVIEW_TIMEOUT_S = 5.0
_RENDER_SLICE_S = 0.0005
"""The longest that rendering holds the event loop, and with it other requests' tokens."""

_REFUSALS = {
    401: "Unauthorized: send a service account's token as `Authorization: Bearer <token>`.\n",
    403: "Forbidden: the caller needs a ClusterRole that allows `get` on the non-resource URL /metrics.\n",
    503: "Unavailable: the token could not be checked with the Kubernetes API server. Try again.\n",
}


class TokenChecker:
    """Checks bearer tokens. It caches results briefly and limits reviews, to protect the API server."""

    def __init__(self, review: Review, clock: Clock = time.monotonic) -> None:
        self._review = review
        self._clock = clock
        # Two caches, so that a flood of bad tokens cannot evict a good one.
        self._allowed: OrderedDict[bytes, tuple[int, float]] = OrderedDict()
        self._denied: OrderedDict[bytes, tuple[int, float]] = OrderedDict()
        self._pending: dict[bytes, asyncio.Task[int]] = {}

    async def check(self, authorization: str) -> int:
        """The HTTP status for a request with this `Authorization` header."""
        scheme, _, token = authorization.partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token or not (token.isascii() and token.isprintable()):
            return 401
        key = hashlib.sha256(token.encode()).digest()
        for cache in (self._allowed, self._denied):
            if (cached := cache.get(key)) and self._clock() < cached[1]:
                return cached[0]
        if key not in self._pending:
            # A token that was valid last time is reviewed even when unknown ones have used up the limit.
            if len(self._pending) >= _MAX_REVIEWS and key not in self._allowed:
                return 503
            self._pending[key] = asyncio.create_task(self._ask(key, token))
        return await asyncio.shield(self._pending[key])

    async def close(self) -> None:
        for task in self._pending.values():
            task.cancel()
        await asyncio.gather(*self._pending.values(), return_exceptions=True)

    async def _ask(self, key: bytes, token: str) -> int:
        try:
            async with asyncio.timeout(_REVIEW_TIMEOUT_S):
                status = await self._review(token)
            if status not in (200, 401, 403):
                raise ValueError(f"the review answered {status}")
        except Exception as error:
            cause = (str(error) or type(error).__name__).replace(token, "<token>")
            log.warning("cannot check a token, so /metrics is refused", extra={"error": cause})
            return 503
        finally:
            del self._pending[key]
        self._allowed.pop(key, None)
        self._denied.pop(key, None)
        cache, lifetime = (self._allowed, _ALLOWED_TTL_S) if status == 200 else (self._denied, _DENIED_TTL_S)
        cache[key] = status, self._clock() + lifetime
        if len(cache) > _MAX_CACHED:
            cache.popitem(last=False)
        return status


class MetricsServer:
    def __init__(self, telemetry: Telemetry, review: Review | None) -> None:
        self._telemetry = telemetry
        self._checker = TokenChecker(review) if review else None
        app = web.Application()
        app.router.add_get("/metrics", self._metrics, allow_head=False)
        # aiohttp's error log quotes malformed requests, tokens and all.
        quiet = logging.Logger("aiohttp.server", logging.CRITICAL)
        self._runner = web.AppRunner(app, access_log=None, logger=quiet, shutdown_timeout=1)

    @property
    def port(self) -> int:
        return int(self._runner.addresses[0][1])

    async def start(self, host: str, port: int, ssl_context: ssl.SSLContext | None) -> None:
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host or None, port, ssl_context=ssl_context).start()
        except OSError as error:
            await self.close()
            address = join_address(host, port)
            raise SetupError(
                f"cannot serve metrics on {address} ({error.strerror}); change --metrics-port or --bind-address"
            ) from error

    async def close(self) -> None:
        await self._runner.cleanup()
        if self._checker:
            await self._checker.close()

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        if (
            self._checker
            and (status := await self._checker.check(request.headers.get("Authorization", ""))) != 200
        ):
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            return web.Response(status=status, text=_REFUSALS[status], headers=headers)
        response = web.StreamResponse(headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
        await response.prepare(request)
        batch, until = [], time.perf_counter() + _RENDER_SLICE_S
        for piece in self._telemetry.pieces():
            batch.append(piece)
            if time.perf_counter() > until:
                await response.write(b"".join(batch))
                await asyncio.sleep(0)
                batch, until = [], time.perf_counter() + _RENDER_SLICE_S
        await response.write_eof(b"".join(batch))
        return response


async def serve_metrics(
    telemetry: Telemetry,
    host: str,
    port: int,
    review: Review | None,
    ssl_context: ssl.SSLContext | None = None,
) -> MetricsServer:
    """Starts serving. An empty `host` is every interface. With no `review`, anyone may read the page."""
    server = MetricsServer(telemetry, review)
    await server.start(host, port, ssl_context)
    return server
