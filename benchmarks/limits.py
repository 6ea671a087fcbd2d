"""How the picker's time and memory grow with its input, and how long a 25 MB request delays other streams."""

import argparse
import asyncio
import gc
import http.client
import multiprocessing
import re
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import uvloop

from benchmarks.overhead import backend, stress
from benchmarks.overhead.prompts import MODEL, Prompts
from benchmarks.overhead.traffic import Shape, Traffic
from epp._proto import ext_proc_pb2 as pb
from epp.apis.parse import read_body
from epp.apis.steps import SMALL_BODY
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.errors import Rejected, SetupError
from epp.core.types import Endpoint, Request
from epp.extproc.backlog import Backlog
from epp.extproc.exchange import Exchange, Processor
from epp.extproc.transport import nghttp2
from epp.tools.sim.report import Table, print_table
from epp.tools.testbed.process import LOOPBACK, free_port
from epp.tools.testbed.stack import Stack

MB = 1_000_000
_MEMORY_CAP, _CPU_CAP = 1 << 30, 60
_CHUNK = 1 << 16
_ENVOYS_BUFFER = 1 << 20
"""Its default. With a larger one, Envoy itself takes in a whole upload before it turns to other streams."""
_TARGET = MODEL[::-1]
"""Of the same length, since the model servers check a body's size."""
_USER = b'"messages":[{"role":"user","content":'
_LINE = "A line of prose, with “quotes” and a break at its end.\\n".encode()


def _repeated(before: bytes, unit: bytes, after: bytes) -> Callable[[int], bytes]:
    """The model comes last, where it takes the longest to find."""
    return lambda size: b'{%b%b%b,"model":"%b"}' % (before, unit * (size // len(unit)), after, MODEL.encode())


BODIES = {
    "one long prompt": _repeated(_USER + b'"', _LINE, b'"}]'),
    "a base64 image": _repeated(_USER + b'[{"type":"image_url","image_url":{"url":"', b"QUJD", b'"}}]}]'),
    "small parts": _repeated(_USER + b"[", b'{"type":"text","text":"word"},', b'""]}]'),
    "a conversation": _repeated(b'"messages":[', b'{"role":"user","content":"%b"},' % (_LINE * 100), b"{}]"),
    "numbers": _repeated(b'"messages":[', b"1,", b"1]"),
    "empty objects": _repeated(b'"messages":[', b"{},", b"{}]"),
    "top-level fields": _repeated(b"", b'"a":0,', b'"a":0'),
    "`model` fields": _repeated(b"", b'"model":0,', b'"a":0'),
    "escapes": _repeated(_USER + b'"', rb"\"\\\u00e9", b'"}]'),
    "nests 15 deep": _repeated(b'"messages":[', b"[" * 15 + b"]" * 15 + b",", b"0]"),
    "nests 2,000 deep": _repeated(b'"messages":[', b"[" * 2000 + b"]" * 2000 + b",", b"0]"),
    "long numbers": _repeated(b'"messages":[', b"9" * 4000 + b",", b"1]"),
    "hard fractions": _repeated(b'"messages":[', b"9007199254740993.0,", b"1]"),
    "hard exponents": _repeated(b'"messages":[', b"2.4703282292062327e-324,", b"1]"),
    "distinct fields": lambda size: b"{%b}" % b",".join(b'"%07d":0' % n for n in range(size // 12)),
    "tiny messages": _repeated(b'"messages":[', b'{"role":"u","content":"a","name":"b"},', b"{}]"),
    "plain ASCII": _repeated(_USER + b'"', b"word ", b'"}]'),
    "plain ASCII, BUFFERED": _repeated(_USER + b'"', b"word ", b'"}]'),
    "ASCII and one escape": _repeated(_USER + b'"', b"word ", b'\\n"}]'),
    "ASCII and one emoji": _repeated(_USER + b'"', b"word ", '😀\\n"}]'.encode()),
    "objects, then text": _repeated(b'"messages":[' + b"{}," * 16_000 + b'"', b"word ", b'"]'),
    "raw surrogates": _repeated(_USER + b'"', b"\xed\xa0\x80", b'"}]'),
    "text, then NaN": _repeated(b'"tools":["\\ud800","', b"word ", b'"],"a":NaN'),
    "a BOM and numbers": lambda size: b"\xef\xbb\xbf" + BODIES["numbers"](size),
    "UTF-16": lambda size: BODIES["one long prompt"](size // 2).decode().encode("utf-16"),
    "malformed at the end": _repeated(_USER + b'"', b"word ", b'"}] 1'),
    "a long model name": lambda size: b'{"model":"%b"}' % (b"\\n" * (size // 2)),
    "space after `model`": _repeated(b'"model"', b" ", b":0"),
    "only `[` (refused)": lambda size: b"[" * size,
}
RESPONSES = {
    "one long text": _repeated(b'"text":"', _LINE, b'"'),
    "embeddings": _repeated(b'"data":[', b'{"index":0,"embedding":[%b0]},' % (b"0.0123456," * 1024), b"0]"),
    "log probabilities": _repeated(b'"choices":[', b'{"token":"a","logprob":-0.5,"bytes":[97]},', b"0]"),
    "empty objects": _repeated(b'"choices":[', b"{},", b"0]"),
    "`usage` fields": _repeated(b"", b'"usage":{"a":0},', b'"a":0'),
    "unclosed `usage` fields": _repeated(b"", b'"usage":{a', b""),
}


class Bench:
    """The state machine and the default policy with no transport, timed by the CPU's clock."""

    def __init__(self, endpoints: int = 8) -> None:
        store, rng, clock = Datastore(), Random(0), lambda: 0.0
        router = build_router(store, clock, rng).router
        store.set_endpoints(Endpoint(f"pod-{i}", LOOPBACK, 1 + i) for i in range(endpoints))
        self._turns: list[Callable[[], None]] = []
        self._replies: list[bytes] = []
        self.send = self._replies.append
        self._processor = Processor(router, backlog=Backlog(self._turns.append))
        self.total = self.longest = 0.0

    def finish(self, status: int = 0, details: str = "") -> None:
        assert not status, details

    def request(self, body: bytes, *, rewrite: bool = False, buffered: bool = False) -> Exchange:
        exchange = self._processor(self)
        headers = {":path": "/v1/chat/completions"} | (
            {"x-gateway-model-name-rewrite": _TARGET} if rewrite else {}
        )
        self._feed(exchange, "request", headers, body, end=True, buffered=buffered)
        return exchange

    def respond(self, exchange: Exchange, content_type: str, body: bytes) -> None:
        self._feed(exchange, "response", {":status": "200", "content-type": content_type}, body, end=False)

    def _feed(
        self,
        exchange: Exchange,
        side: str,
        headers: dict[str, str],
        body: bytes,
        *,
        end: bool,
        buffered: bool = False,
    ) -> None:
        def receive(part: str, **fields: object) -> None:
            modes = {"protocol_config": {"request_body_mode": pb.BUFFERED}} if buffered else {}
            message = pb.ProcessingRequest(
                **{f"{side}_{part}": fields}, **(modes if part == "headers" else {})
            ).SerializeToString()
            self._timed(lambda: exchange.receive(message))

        receive("headers", headers={"headers": [{"key": k, "value": v} for k, v in headers.items()]})
        size = len(body) if buffered else _CHUNK
        for at in range(0, len(body), size):
            receive("body", body=body[at : at + size], end_of_stream=end and at + size >= len(body))
        while self._turns:
            self._timed(self._turns.pop())

    def _timed(self, step: Callable[[], None]) -> None:
        began = time.thread_time()
        step()
        self.total += (took := time.thread_time() - began)
        self.longest = max(self.longest, took)
        self._replies.clear()


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _begin_measuring() -> int:
    """Collects garbage as `epp` does, resets the peak of memory, and returns what is in use."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    Path("/proc/self/clear_refs").write_text("5")
    return _memory("VmRSS")


def _cap() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_CAP, _CPU_CAP))


def _capped(measure: Callable[..., Any], *args: object) -> Any:
    """Runs it in a process of its own, which fails if it passes either cap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _cap) as pool:
        return pool.submit(measure, *args).result()


def _body_cost(name: str, size: int) -> tuple[float, float, int]:
    bench, body = Bench(), BODIES[name](size)
    before = _begin_measuring()
    bench.request(body, rewrite=True, buffered=name.endswith("BUFFERED"))
    return bench.total, bench.longest, _memory("VmHWM") - before


def _response_cost(name: str, size: int) -> tuple[float, float, int]:
    bench, body = Bench(), RESPONSES[name](size)
    exchange = bench.request(BODIES["one long prompt"](100), rewrite=True)
    bench.total = bench.longest = 0.0
    before = _begin_measuring()
    bench.respond(exchange, "application/json", body)
    return bench.total, bench.longest, _memory("VmHWM") - before


def _by_size(title: str, names: list[str], measure: Callable[..., Any], sizes: list[float]) -> Table:
    rows = []
    for name in names:
        costs = [_capped(measure, name, int(size * MB)) for size in sizes]
        cells = [
            f"{1e3 * total:,.0f} / {1e3 * longest:.0f} / {peak / MB:.0f}" for total, longest, peak in costs
        ]
        rows.append([name, *cells])
    title += ": CPU in ms / longest step in ms / peak memory in MB"
    return Table(title, ["Made of", *(f"{size:g} MB" for size in sizes)], rows)


def bodies() -> Table:
    return _by_size("A request, rewritten", list(BODIES), _body_cost, [0.5, 2.5, 25])


def _costliest_decoded(name: str) -> list[str]:
    """Finds the largest size at which a shape is still decoded, since its longest step is longest there."""
    low, high = SMALL_BODY, 25 * MB
    while high > 1.05 * low:
        size = int((low * high) ** 0.5)
        low, high = (size, high) if _is_decoded(BODIES[name](size)) else (low, size)
    return [name, f"{low / MB:.1f}", f"{1e3 * _capped(_body_cost, name, low)[1]:.0f}"]


def _is_decoded(body: bytes) -> bool:
    """Only a body that is decoded has its `stream` read."""
    request = Request(path="/v1/chat/completions")
    with suppress(Rejected):
        read_body(request, body.replace(b"{", b'{"stream":true,', 1))
    return request.stream


def thresholds() -> Table:
    rows = [_costliest_decoded(name) for name in BODIES if _is_decoded(BODIES[name](1000))]
    return Table("The largest request that is decoded whole", ["Made of", "MB", "Longest step in ms"], rows)


def responses() -> Table:
    return _by_size("A response, renamed", list(RESPONSES), _response_cost, [0.2, 2])


def _load_cost(size: int, endpoints: int, streams: int) -> tuple[float, float, int]:
    """Opens the streams, and then replaces each in turn."""
    prompts, event = Prompts(), b'data: {"choices":[{"text":"a"}]}\n\n'
    Bench()  # Its imports are not counted.
    before, bench = _begin_measuring(), Bench(endpoints)
    exchanges: list[Exchange] = []
    for n in range(streams + 200):
        if n == streams:
            bench.total = 0.0
        exchanges.append(bench.request(prompts.body(size, 100)))
        bench.respond(exchanges[-1], "text/event-stream", event)
        if n >= streams:
            exchanges.pop(0).close()
    token = pb.ProcessingRequest(response_body={"body": event}).SerializeToString()
    began = time.thread_time()
    for n in range(20_000):
        exchanges[n % streams].receive(token)
    per_token = (time.thread_time() - began) / 20_000
    return bench.total / 200, per_token, _memory("VmRSS") - before


def growth() -> Table:
    rows = []
    for case in [(40_000, 100, 200), (400_000, 100, 200), (40_000, 1_000, 200), (40_000, 100, 2_000)]:
        request, token, memory = _capped(_load_cost, *case)
        rows.append(
            [*(f"{n:,}" for n in case), f"{1e6 * request:,.0f}", f"{1e6 * token:.1f}", f"{memory / MB:.0f}"]
        )
    header = ["Body bytes", "Endpoints", "Open streams", "µs a request", "µs a token", "MB held"]
    return Table("Ten times the body, the pool and the streams", header, rows)


def _post(port: int, body: bytes) -> None:
    connection = http.client.HTTPConnection(LOOPBACK, port, timeout=120)
    headers = {"x-bytes": str(len(body)), "x-tokens": "0", "x-gateway-model-name-rewrite": _TARGET}
    connection.request("POST", "/v1/chat/completions", body, headers)
    reply = connection.getresponse()
    if reply.status != 200:
        raise SetupError(f"a large request was answered {reply.status} {reply.read()[:300]!r}")
    connection.close()


async def _worst_delay(port: int, body: bytes | None) -> float:
    """The slowest token of five streams, each at 50 a second, while one request is served."""
    traffic = Traffic(port, Prompts())
    streams = asyncio.create_task(traffic.run(Shape(4_000, 9_000, 250), 5))
    while len(traffic.chunks) < 30 and not streams.done():  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    traffic.chunks.clear()
    await (asyncio.to_thread(_post, port, body) if body else asyncio.sleep(0.3))
    await asyncio.sleep(0.1)
    if streams.done():
        streams.result()
    streams.cancel()
    await asyncio.wait([streams])
    return max(traffic.chunks)


async def _delays(rounds: int, transports: list[str]) -> Table:
    pod, port, rows = backend.Pod(b"vllm:num_requests_waiting 0\n"), free_port(), []
    hosts = [f"{LOOPBACK}:{port}"]
    server = await asyncio.get_running_loop().create_server(lambda: backend.Connection(pod), LOOPBACK, port)
    with closing(server), Stack() as stack:
        gateways = {"no picker": stack.envoy(hosts=hosts, buffer_bytes=_ENVOYS_BUFFER).ports[0]}
        for transport in transports:
            picker = await asyncio.to_thread(stack.picker, hosts, f"--transport={transport}")
            gateways[transport] = stack.envoy(picker, buffer_bytes=_ENVOYS_BUFFER).ports[0]
        for name in ["", *list(BODIES)[:3]]:
            body = BODIES[name](25 * MB) if name else None
            table = [[await _worst_delay(each, body) for each in gateways.values()] for _ in range(rounds)]
            columns = zip(*table, strict=True)
            rows.append([name or "none", *(f"{1e3 * median(c):.0f} ({1e3 * max(c):.0f})" for c in columns)])
    title = f"The slowest token beside a 25 MB request, in ms: median (worst) of {rounds}"
    return Table(title, ["Request", *gateways], rows)


def main() -> None:
    parts = {
        "growth": growth,
        "bodies": bodies,
        "thresholds": thresholds,
        "responses": responses,
        "delay": lambda: uvloop.run(_delays(args.rounds, args.transports)),
        "excess": lambda: uvloop.run(stress.excess(args.transports)),
        "open": lambda: uvloop.run(stress.open_requests(args.transports)),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5, help="of each large request")
    transports = ["nghttp2", "grpcio"] if nghttp2.available() else ["grpcio"]
    parser.add_argument("--transports", nargs="+", choices=transports, default=transports)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    # Each of a thousand pods takes a socket here, and one in the picker.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        for name in filter(args.only.__contains__, parts):
            print_table(parts[name]())
            sys.stdout.flush()
    except SetupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
