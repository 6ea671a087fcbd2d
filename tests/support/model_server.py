"""A model server for tests: it answers at once, records what it got, and does what it is told."""

import asyncio
import contextlib
import json
import threading
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

from epp.core.addresses import join_address
from epp.tools.testbed import replies
from epp.tools.testbed.process import LOOPBACK, Running, free_port


@dataclass
class Received:
    method: str
    path: str
    """With the query, as it was sent."""
    headers: object
    """A multidict that ignores case."""
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass
class Script:
    chunks: list
    status: int = 200
    headers: dict = field(default_factory=dict)
    streamed: bool = False
    cut: bool = False


class ModelServer(Running):
    """Serves one address from a thread. Every reply names it in `x-inference-pod`, `-port` and `-address`.

    Set `waiting`, `running` and `kv_usage` to change /metrics, or `metrics_page` to replace it (with text,
    or with a status). `running` is otherwise `open`, the number of requests being answered. Set `status` to
    fail every request, and `cached_tokens` to change `usage`. Answers have `max_tokens` tokens, or 4.
    `models` and `api_key` shape /v1/models; the picker's own polls of it are not recorded.
    """

    def __init__(self, host=LOOPBACK, port=None, *, name=None):
        self.host = host
        self.port = port or free_port()
        self.address = join_address(host, self.port)
        self.url = f"http://{self.address}"
        self.name = name or self.address
        self.requests = []
        self.open = self.aborted = self.scrapes = 0
        self.waiting, self.running, self.kv_usage, self.metrics_page = 0, None, 0.0, None
        self.status, self.cached_tokens = 200, 0
        self.models = self.api_key = None
        self._scripts = deque()
        self._held = None
        self._thread = None

    def reply(self, body=b"", status=200, headers=None, *, cut=False):
        """Scripts the next reply: bytes, a dict to send as JSON, or a list of chunks to stream.

        A `threading.Event` among the chunks is waited for. `cut` drops the connection after the last chunk.
        """
        streamed = isinstance(body, list)
        chunks = body if streamed else [json.dumps(body).encode() if isinstance(body, dict) else body]
        self._scripts.append(Script(chunks, status, headers or {}, streamed or cut, cut))

    @contextlib.contextmanager
    def hold(self, *, before_headers=False):
        """Until the block ends, new streams stop after their first token and other replies do not begin."""
        released = threading.Event()
        self._held = released, before_headers
        try:
            yield released
        finally:
            self._held = None
            released.set()

    def start(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=self.name, daemon=True)
        self._thread.start()
        self._runner = None
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()

    def stop(self):
        """Drops open connections, as a crash would. The server can be started again."""
        if self._thread:
            asyncio.run_coroutine_threadsafe(self._shut(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._thread = None

    async def _listen(self):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None, auto_decompress=False)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=4096).start()

    async def _shut(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        if request.method == "GET" and request.path.endswith("/metrics"):
            return self._metrics()
        if request.headers.get("user-agent", "").startswith("epp/"):
            return self._models(request)
        received = Received(request.method, request.raw_path, request.headers, await request.content.read())
        if request.path == "/v1/models" and (self.models is not None or self.api_key):
            self.requests.append(received)
            return self._models(request)
        script = self._scripts.popleft() if self._scripts else self._answer(request.path, received)
        self.requests.append(received)
        self.open += 1
        try:
            return await self._send(request, script)
        except (asyncio.CancelledError, ConnectionError):
            self.aborted += 1
            return web.Response()
        finally:
            self.open -= 1

    def _models(self, request):
        if self.api_key and request.headers.get("authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        data = [
            {"id": name, "object": "model", "created": 1, "owned_by": "vllm"} for name in self.models or ()
        ]
        return web.json_response({"object": "list", "data": data})

    def _metrics(self):
        self.scrapes += 1
        if isinstance(self.metrics_page, int):
            return web.Response(status=self.metrics_page)
        gauges = {
            "num_requests_waiting": self.waiting,
            "num_requests_running": self.open if self.running is None else self.running,
            "kv_cache_usage_perc": self.kv_usage,
        }
        page = "".join(f'vllm:{name}{{engine="0"}} {float(value)}\n' for name, value in gauges.items())
        page += 'vllm:cache_config_info{block_size="16",num_gpu_blocks="20000"} 1.0\n'
        return web.Response(text=page if self.metrics_page is None else self.metrics_page)

    def _answer(self, path, received):
        def whole(document, status=200):
            return Script([json.dumps(document).encode()], status)

        if self.status != 200:
            return whole({"error": {"message": "told to fail"}}, self.status)
        if path != replies.EMBEDDINGS and path not in replies.GENERATING:
            return whole({"object": "list", "data": []})
        try:
            body = dict(received.json())
        except (ValueError, TypeError):
            return whole({"error": {"message": "the body is not a JSON object"}}, 400)
        model, prompt_tokens = body.get("model", ""), len(received.body) // 4
        if path == replies.EMBEDDINGS:
            return whole(replies.embeddings(model, [prompt_tokens]))
        tokens = body.get("max_tokens") or body.get("max_output_tokens") or 4
        usage = bool((body.get("stream_options") or {}).get("include_usage"))
        reply = replies.GENERATING[path]("test", model, prompt_tokens, tokens, self.cached_tokens, usage)
        if not body.get("stream"):
            return whole(reply.whole())
        chunks = [reply.opening() + reply.token(0), *map(reply.token, range(1, tokens)), reply.closing()]
        return Script(chunks, streamed=True)

    async def _send(self, request, script):
        chunks = list(script.chunks)
        if held := self._held:
            released, before_headers = held
            if script.streamed and not before_headers:
                chunks.insert(1, released)
            else:
                await _wait(released)
        response = web.StreamResponse(status=script.status)
        response.content_type = "text/event-stream" if script.streamed else "application/json"
        response.headers.update(
            {"x-inference-pod": self.name, "x-inference-port": str(self.port)},
            **{"x-inference-address": self.address},
        )
        response.headers.update(script.headers)
        if not script.streamed:
            response.content_length = len(chunks[0])
        await response.prepare(request)
        for chunk in chunks:
            await (_wait(chunk) if isinstance(chunk, threading.Event) else response.write(chunk))
        if script.cut:
            request.transport.close()
        return response


async def _wait(event):
    while not event.is_set():  # noqa: ASYNC110 (the event belongs to another thread)
        await asyncio.sleep(0.02)


class ModelServers(Running, list):
    """`ModelServers(3)`, or each port on each host: `ModelServers(hosts=["127.0.0.2"], ports=[a, b])`."""

    def __init__(self, count=1, *, hosts=(LOOPBACK,), ports=None):
        ports = ports or [free_port() for _ in range(count)]
        super().__init__(ModelServer(host, port) for host in hosts for port in ports)

    @property
    def addresses(self):
        return [server.address for server in self]

    @property
    def endpoints(self):
        """The value for `--endpoints`."""
        return ",".join(self.addresses)

    def served(self, response):
        """The server that sent an HTTP response."""
        return self[self.addresses.index(response.headers["x-inference-address"])]

    def start(self):
        for server in self:
            server.start()

    def stop(self):
        for server in self:
            server.stop()
