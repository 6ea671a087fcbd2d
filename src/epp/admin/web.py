"""The admin port: the status page and its JSON. Read-only, and on loopback only."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from importlib.resources import files
from itertools import islice
from uuid import uuid4

from aiohttp import web
from aiohttp.typedefs import Handler

from epp.admin.decisions import FORMAT_VERSION, Json, detail, summary
from epp.admin.history import MAX_NAME_LENGTH
from epp.admin.pool_view import PoolView
from epp.core.errors import SetupError

_LOCAL_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_BATCH_ROWS = 16
"""Rows written in one turn of the event loop, which token streams share."""
_MAX_LIMIT = 1000
_encode = partial(json.dumps, separators=(",", ":"))


async def serve_admin(view: PoolView, port: int) -> Callable[[], Awaitable[None]]:
    """Starts the admin server, and returns the function that stops it."""
    api = _Api(view)
    app = web.Application(middlewares=[_local_only])
    app.on_response_prepare.append(_add_headers)
    app.router.add_get("/api/pool", api.pool)
    app.router.add_get("/api/decisions", api.decisions)
    app.router.add_get("/api/decisions/{id:.+}", api.decision)
    for file in files(__package__).joinpath("page").iterdir():
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            app.router.add_get("/" + file.name.removeprefix("index.html"), _asset(file.read_bytes(), kind))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
    except OSError as error:
        await runner.cleanup()
        raise SetupError(
            f"cannot listen on 127.0.0.1:{port} ({error.strerror}); change --admin-port"
        ) from error
    return runner.cleanup


@web.middleware
async def _local_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    # Otherwise any web page could read a forwarded port, by pointing its own DNS name at 127.0.0.1.
    if not _LOCAL_HOST.fullmatch(request.headers.get("Host", "")):
        raise web.HTTPForbidden(text="Ask for this port as localhost or 127.0.0.1.\n")
    return await handler(request)


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _asset(content: bytes, kind: str) -> Handler:
    async def send(_: web.Request) -> web.Response:
        return web.Response(body=content, content_type=kind, charset="utf-8")

    return send


class _Api:
    def __init__(self, view: PoolView) -> None:
        self._view = view
        self._history = view.history
        self._clock = view.router.clock
        self._lock = asyncio.Lock()
        """Serves one reply at a time, so that many open pages delay tokens no more than one does."""

    async def pool(self, _: web.Request) -> web.Response:
        async with self._lock:
            return await _reply(self._view.pool())

    async def decisions(self, request: web.Request) -> web.Response:
        limit, only = request.query.get("limit", "100"), request.query.get("only")
        if not re.fullmatch(r"[0-9]{1,4}", limit) or int(limit) > _MAX_LIMIT:
            return await _reply({"error": f"limit must be a number from 0 to {_MAX_LIMIT}"}, 400)
        if only not in (None, "troubled"):
            return await _reply({"error": "only must be 'troubled', or be left out"}, 400)
        async with self._lock:
            entries = list(
                islice(reversed(self._history.troubled if only else self._history.recent), int(limit))
            )
            return await _reply({"decisions": (summary(entry, self._clock()) for entry in entries)})

    async def decision(self, request: web.Request) -> web.Response:
        """One request by its id. If clients repeated the id it is the newest, unless `serial` says which."""
        wanted, serial = request.match_info["id"][:MAX_NAME_LENGTH], request.query.get("serial")
        async with self._lock:
            if serial is None:
                for ticket in reversed(self._view.router.flow.waiting):
                    if ticket.request.id[:MAX_NAME_LENGTH] == wanted:
                        return await _reply(detail(self._history.waiting(ticket.request), self._clock()))
            for entry in self._history.newest_first():
                if entry.id == wanted and serial in (None, str(entry.serial)):
                    return await _reply(detail(entry, self._clock()))
        kept = len(self._history.recent)
        message = f"this replica has no such x-request-id among its last {kept:,} requests"
        return await _reply({"error": message}, 404)


async def _reply(document: Json, status: int = 200) -> web.Response:
    """Encodes the document. Each iterator in it becomes a list, encoded in batches with pauses for other work."""
    slots: list[Iterator[Json]] = []
    mark = uuid4().hex

    def hold(rows: Iterator[Json]) -> str:
        slots.append(rows)
        return mark

    first, *rests = _encode({"version": FORMAT_VERSION} | document, default=hold).split(f'"{mark}"')
    pieces = [first]
    for rows, rest in zip(slots, rests, strict=True):
        batches = []
        await asyncio.sleep(0)
        while batch := list(islice(rows, _BATCH_ROWS)):
            batches.append(_encode(batch)[1:-1])
            await asyncio.sleep(0)
        pieces += "[", ",".join(batches), "]", rest
    return web.Response(body="".join(pieces).encode(), status=status, content_type="application/json")
