"""The admin port: the status page and its JSON. Read-only, and on loopback only."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from importlib.resources import files
from time import perf_counter
from uuid import uuid4

from aiohttp import web
from aiohttp.typedefs import Handler

from epp.admin import search
from epp.admin.activity import STEP_S
from epp.admin.decisions import FORMAT_VERSION, Json, detail, summary
from epp.admin.history import MAX_NAME_LENGTH
from epp.admin.pool_view import PoolView
from epp.admin.search import MAX_LIMIT, BadParameter, Query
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
_BATCH_ROWS, _BATCH_S = 16, 0.0003
"""The most rows, and about the most time, for one turn of the event loop, which token streams share."""
_encode = partial(json.dumps, separators=(",", ":"))


async def serve_admin(view: PoolView, port: int) -> Callable[[], Awaitable[None]]:
    """Starts the admin server, and returns the function that stops it."""
    api = _Api(view)
    app = web.Application(middlewares=[_local_only])
    app.on_response_prepare.append(_add_headers)
    app.cleanup_ctx.append(partial(_keep_timeline, view))
    for read in api.pool, api.decisions, api.waiting, api.tenants, api.timeline:
        app.router.add_get(f"/api/{read.__name__}", api.handler(read))
    app.router.add_get("/api/decisions/{id:.+}", api.handler(api.decision))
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


async def _keep_timeline(view: PoolView, _: web.Application) -> AsyncIterator[None]:
    async def run() -> None:
        while True:
            await asyncio.sleep(STEP_S)
            await view.end_step()

    task = asyncio.create_task(run())
    yield
    task.cancel()
    await asyncio.wait([task])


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

    def handler(self, read: Callable[[web.Request, Query], Awaitable[Json]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            query = Query(request.query.items())
            async with self._lock:
                try:
                    return await _reply(await read(request, query) | {"ignored": query.ignored()})
                except BadParameter as error:
                    return await _reply({"error": str(error)}, 400)
                except _Unknown as error:
                    return await _reply({"error": str(error)}, 404)

        return handle

    async def pool(self, _: web.Request, query: Query) -> Json:
        return self._view.pool()

    async def timeline(self, _: web.Request, query: Query) -> Json:
        return {"steps": self._view.timeline()}

    async def tenants(self, _: web.Request, query: Query) -> Json:
        rows = self._view.tenants(query.number("limit", 100, MAX_LIMIT))
        return {"tenants": rows, "matched": len(self._history.activity.tenants)}

    async def decisions(self, _: web.Request, query: Query) -> Json:
        entries, matched, following = await search.decisions(self._history, query, self._clock())
        rows = (summary(entry, self._clock()) for entry in entries)
        return {"decisions": rows, "matched": matched, "next": following}

    async def waiting(self, _: web.Request, query: Query) -> Json:
        requests, matched, following = await search.waiting(self._view.router.flow, query)
        rows = (summary(self._history.waiting(request), self._clock()) for request in requests)
        return {"waiting": rows, "matched": matched, "next": following}

    async def decision(self, request: web.Request, query: Query) -> Json:
        """One request by its id. If clients repeated the id it is the newest, unless `serial` says which."""
        wanted, serial = request.match_info["id"][:MAX_NAME_LENGTH], query.text("serial")
        if serial is None and (queued := await search.queued(self._view.router.flow, wanted)):
            return detail(self._history.waiting(queued), self._clock())
        for entry in await search.with_id(self._history, wanted):
            if serial in (None, str(entry.serial)):
                return detail(entry, self._clock())
        kept = len(self._history.recent)
        raise _Unknown(f"this replica has no such x-request-id among its last {kept:,} requests")


class _Unknown(Exception):
    pass


def _next_batch(rows: Iterator[Json]) -> list[Json]:
    batch, due = [], perf_counter() + _BATCH_S
    for row in rows:
        batch.append(row)
        if len(batch) == _BATCH_ROWS or perf_counter() > due:
            break
    return batch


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
        while batch := _next_batch(rows):
            batches.append(_encode(batch)[1:-1])
            await asyncio.sleep(0)
        pieces += "[", ",".join(batches), "]", rest
    return web.Response(body="".join(pieces).encode(), status=status, content_type="application/json")
