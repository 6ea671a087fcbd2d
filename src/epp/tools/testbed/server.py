"""A simulated vLLM: its HTTP API in front of the engine model."""

import asyncio
import itertools
import os
import re
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from random import Random

import msgspec
from aiohttp import web
from xxhash import xxh3_64_intdigest

from epp.core.addresses import join_address
from epp.core.errors import SetupError
from epp.core.ranks import RANK_HEADER
from epp.tools.sim.engine import EngineModel, Generation
from epp.tools.sim.text import TOKEN_PATTERN, tokenize
from epp.tools.testbed import prompts, replies
from epp.tools.testbed.live_engine import LiveEngine, metrics_page
from epp.tools.testbed.replies import Json, Reply

DEFAULT_MODEL = "simulated"

_MAX_BODY_BYTES = 128 << 20
_MAX_UNSENT_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class ServerSpec:
    host: str
    port: int
    engine: EngineModel
    pod: str = "sim"
    models: Sequence[str] = ()
    """If it is empty, every name is served."""
    adapters: Sequence[str] = ()
    stream_interval: int = 1
    """Tokens in each event after the first."""
    padded_metrics: bool = False
    seed: int = 0
    kv_events: tuple[str, int] | None = None
    """The host and port that it publishes to. For the host `*` it listens, and then port 0 is any free one."""
    ranks: int = 1
    """Data-parallel engines behind its port."""


class _Stream:
    """Writes tokens straight to the socket as the engine makes them, which saves waking a task for each."""

    __slots__ = ("_chunked", "_generation", "_interval", "_reply", "_sent", "_transport")

    def __init__(self, reply: Reply, generation: Generation, request: web.Request, interval: int) -> None:
        self._reply = reply
        self._interval = interval
        self._generation = generation
        self._transport = request.transport
        self._chunked = request.version >= (1, 1)
        self._sent = 0

    def take(self, count: int) -> bytes:
        """Returns the events that have not been sent yet, up to token number `count`."""
        reply, first, self._sent = self._reply, self._sent, count
        events = []
        if not first:
            reply.cached_tokens = self._generation.cached_tokens
            events, first = [reply.opening(), reply.token(0)], 1
        events += [
            reply.token(i, min(self._interval, count - i)) for i in range(first, count, self._interval)
        ]
        return b"".join(events)

    def progress(self, count: int) -> None:
        transport = self._transport
        count -= (count - 1) % self._interval
        if count <= self._sent or transport is None or transport.is_closing():
            return
        # A slow reader costs no memory: its tokens are made again when it catches up.
        if transport.get_write_buffer_size() < _MAX_UNSENT_BYTES:
            data = self.take(count)
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)


class _Server:
    def __init__(self, spec: ServerSpec) -> None:
        self._spec = spec
        self._models = spec.models or [DEFAULT_MODEL]
        rng = Random(spec.seed)
        self._ranks = [
            LiveEngine(spec.engine, rng, self._models[0], spec.adapters) for _ in range(spec.ranks)
        ]
        self._headers = {"x-inference-pod": spec.pod, "x-inference-port": str(spec.port)}
        self._serial = itertools.count()

    def application(self) -> web.Application:
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._list_models)
        for path in (*replies.GENERATING, replies.EMBEDDINGS, "/tokenize"):
            app.router.add_post(path, self._post)
        if self._spec.kv_events:
            self._publish(app, *self._spec.kv_events)
        return app

    def _publish(self, app: web.Application, host: str, port: int) -> None:
        from epp.tools.testbed.kv_publisher import KvPublisher

        spec, listens = self._spec, host == "*"
        topic = f"kv@{join_address(spec.host, spec.port)}@{self._models[0]}"
        publishers = []
        for rank, live in enumerate(self._ranks):
            address = (spec.host, port and port + rank) if listens else (host, port)
            publishers.append(
                KvPublisher(*address, topic, spec.engine.block_tokens, connect=not listens, rank=rank)
            )
            live.engine.listener = publishers[-1]

        async def sources(request: web.Request) -> web.Response:
            return self._json({rank: found for each in publishers for rank, found in each.sources().items()})

        async def close(app: web.Application) -> None:
            for publisher in publishers:
                publisher.close()

        app.router.add_get("/kv_event_sources", sources)
        app.on_cleanup.append(close)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(headers=self._headers)

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(text=metrics_page(self._ranks, self._spec.padded_metrics))

    async def _list_models(self, request: web.Request) -> web.Response:
        card = {"object": "model", "created": 0, "owned_by": "vllm"}
        card["max_model_len"] = self._spec.engine.context_tokens
        data = [{"id": name, "parent": None} | card for name in self._models]
        data += [{"id": name, "parent": self._models[0]} | card for name in self._spec.adapters]
        return self._json({"object": "list", "data": data})

    async def _post(self, request: web.Request) -> web.StreamResponse:
        spec = self._spec
        try:
            body = msgspec.json.decode(await request.read(), type=Json)
            model = body.get("model") or self._models[0]
            if not isinstance(model, str):
                raise ValueError("`model` must be a string")
            if spec.models and model not in spec.models and model not in spec.adapters:
                return self._error(404, "NotFoundError", f"The model `{model}` does not exist.")
            texts = prompts.prompts(body)
            if request.path == replies.EMBEDDINGS:
                return await self._embed(request, body, model, texts)
            if len(texts) > 1 or body.get("n") not in (None, 1):
                raise ValueError("the simulated server takes one prompt and gives one choice")
            if request.path == "/tokenize":
                ids = [zlib.crc32(token) & 0x1FFFF for token in re.findall(TOKEN_PATTERN, texts[0])]
                return self._json(
                    {"count": len(ids), "max_model_len": spec.engine.context_tokens, "tokens": ids}
                )
            return await self._generate(request, body, model, texts[0])
        except (ValueError, RecursionError) as error:
            return self._error(400, "BadRequestError", str(error))

    def _rank_for(self, request: web.Request) -> LiveEngine:
        """As in vLLM: the rank that the header names, if that is a number, or else the least busy."""
        try:
            rank = int(request.headers.get(RANK_HEADER, ""))
        except ValueError:
            return min(self._ranks, key=lambda live: len(live.engine.running) + len(live.engine.waiting))
        if not 0 <= rank < len(self._ranks):
            raise ValueError(f"there is no data-parallel rank {rank}; this server has {len(self._ranks)}")
        return self._ranks[rank]

    def _prepare(self, body: Json, model: str, text: bytes, output_tokens: int) -> tuple[Generation, str]:
        adapter = model if model in self._spec.adapters else ""
        salt = xxh3_64_intdigest(msgspec.json.encode([adapter, body.get("cache_salt")]))
        count, blocks = tokenize(text, self._spec.engine.block_tokens, salt)
        return Generation(count, output_tokens, blocks), adapter

    async def _embed(self, request: web.Request, body: Json, model: str, texts: list[bytes]) -> web.Response:
        batch, endings = [self._prepare(body, model, text, 1) for text in texts], []
        engine = self._rank_for(request)
        with ExitStack() as submitted:
            for generation, adapter in batch:
                endings.append(engine.submit(generation, adapter))
                submitted.callback(engine.finish, generation)
            await asyncio.wait(endings)
        return self._json(replies.embeddings(model, [generation.prompt_tokens for generation, _ in batch]))

    async def _generate(
        self, request: web.Request, body: Json, model: str, text: bytes
    ) -> web.StreamResponse:
        generation, adapter = self._prepare(body, model, text, prompts.output_tokens(body))
        reply = replies.GENERATING[request.path](
            # The id names the port, for clients behind a router that drops headers.
            f"{self._spec.port}-{next(self._serial)}",
            model,
            generation.prompt_tokens,
            generation.output_tokens,
        )
        options = body.get("stream_options")
        reply.include_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        interval = self._spec.stream_interval
        stream = _Stream(reply, generation, request, interval) if body.get("stream") else None
        session_id = request.headers.get("x-session-id", "").encode(errors="replace").decode()
        if self._spec.engine.delay:
            await asyncio.sleep(self._spec.engine.delay)
        engine = self._rank_for(request)
        ended = engine.submit(generation, adapter, stream.progress if stream else None, session_id)
        try:
            if stream is None:
                await ended
                reply.cached_tokens = generation.cached_tokens
                return self._json(reply.whole())
            response = web.StreamResponse(headers=self._headers)
            response.content_type = "text/event-stream"
            try:
                # This does not yield before the headers are written, so no token can precede them.
                await response.prepare(request)
                await ended
                await response.write_eof(stream.take(generation.output_tokens) + reply.closing())
            except ConnectionError:
                pass
            return response
        finally:
            engine.finish(generation)

    def _json(self, document: Json, status: int = 200) -> web.Response:
        body = msgspec.json.encode(document)
        return web.Response(body=body, status=status, content_type="application/json", headers=self._headers)

    def _error(self, status: int, kind: str, message: str) -> web.Response:
        return self._json(
            {"error": {"message": message, "type": kind, "param": None, "code": status}}, status
        )


@asynccontextmanager
async def serving(specs: Sequence[ServerSpec]) -> AsyncIterator[None]:
    """Runs the servers on this event loop. They are listening when the block begins."""
    runners = []
    try:
        for spec in specs:
            runner = web.AppRunner(
                _Server(spec).application(), handler_cancellation=True, access_log=None, shutdown_timeout=0.05
            )
            await runner.setup()
            runners.append(runner)
            try:
                await web.TCPSite(runner, spec.host, spec.port, backlog=4096).start()
            except OSError as error:
                reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
                address = join_address(spec.host, spec.port)
                raise SetupError(f"cannot listen on {address}: {reason}; change --host or --port") from None
        yield
    finally:
        await asyncio.gather(*(runner.cleanup() for runner in runners))
