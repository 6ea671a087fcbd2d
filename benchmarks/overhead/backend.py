"""Model servers that compute nothing, and so leave the CPU to what is measured. They speak as vLLM does."""

import asyncio
import re
import time
from typing import cast

from benchmarks.overhead.prompts import MODEL

TOKEN_SECONDS = 0.02
LAST_CHUNK = b"\r\n0\r\n\r\n"

SMALL_PAGE = b"".join(
    b'# TYPE vllm:%b gauge\nvllm:%b{engine="0"%b} 1.0\n' % (name, name, labels)
    for name, labels in (
        (b"num_requests_running", b""),
        (b"num_requests_waiting", b""),
        (b"kv_cache_usage_perc", b""),
        (b"cache_config_info", b',block_size="16",num_gpu_blocks="32000"'),
        (b"lora_requests_info", b',max_lora="0",running_lora_adapters="",waiting_lora_adapters=""'),
    )
)
"""A metrics page with only the series that pickers read."""

_HEAD = (
    b"HTTP/1.1 200 OK\r\ndate: Thu, 01 Jan 2026 00:00:00 GMT\r\nserver: uvicorn\r\n"
    b"content-type: %b\r\n%b\r\n\r\n"
)
_MODELS = b'{"object":"list","data":[{"id":"%b","object":"model","owned_by":"vllm"}]}' % MODEL.encode()
_CHUNKED = b"transfer-encoding: chunked"
# The id carries the time of sending, and the index the token's number.
_OPENING = (
    b'{"id":"chatcmpl-%016x","object":"chat.completion.chunk","created":1767225600,"model":"' + MODEL.encode()
)
_TOKEN = (
    b"data: " + _OPENING + b'","choices":[{"index":0,"delta":{"content":" t%04d"},'
    b'"logprobs":null,"finish_reason":null,"token_ids":null}]}\n\n'
)
_USAGE = (
    b'"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,"prompt_tokens_details":null}}'
)
_FIELD = re.compile(rb"\r\n(content-length|x-bytes|x-tokens): (\d+)")
_GAUGE = re.compile(
    rb"^(vllm:(?:num_requests_running|num_requests_waiting|kv_cache_usage_perc)\{.*\} ).*", re.M
)
_CACHE = re.compile(rb'([{,])(block_size|num_gpu_blocks)="\d+"')


def token(number: int) -> bytes:
    return _TOKEN % (time.monotonic_ns(), number)


def ending(prompt_bytes: int, tokens: int) -> bytes:
    """The last events of a stream of so many tokens; with none, a whole reply."""
    opening, prompt = _OPENING % 0, prompt_bytes // 4
    if tokens:
        return b'data: %b","choices":[],%b\n\ndata: [DONE]\n\n' % (
            opening,
            _USAGE % (prompt, prompt + tokens, tokens),
        )
    choice = b'{"index":0,"message":{"role":"assistant","content":"%b"},"finish_reason":"length"}' % (
        b" word" * 16
    )
    return b'%b","choices":[%b],%b' % (opening, choice, _USAGE % (prompt, prompt + 16, 16))


class Pod:
    def __init__(self, page: bytes) -> None:
        """`page` is a vLLM metrics page. Its gauges go live, and its cache holds half a million tokens."""
        sizes = {b"block_size": b"16", b"num_gpu_blocks": b"32000"}
        page = _CACHE.sub(lambda found: b'%b%b="%b"' % (found[1], found[2], sizes[found[2]]), page)
        self._page = _GAUGE.split(page)
        self.running = 0
        self.scrapes = 0

    def page(self) -> bytes:
        self.scrapes += 1
        parts = list(self._page)
        for at in range(1, len(parts), 2):
            # As on a real server, the figures differ in length from one page to the next.
            usage = self.running / 97 + self.scrapes % 13 / 1e4
            value = self.running if b"running" in parts[at] else usage if b"usage" in parts[at] else 0
            parts[at] += b"%r" % float(value)
        return b"".join(parts)


class Connection(asyncio.Protocol):
    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        if (start := buffer.find(b"\r\n\r\n") + 4) < 4:
            return
        if buffer.startswith(b"GET"):
            models = buffer.startswith(b"GET /v1/models")
            kind, page = (b"application/json", _MODELS) if models else (b"text/plain", self._pod.page())
            buffer.clear()
            self._transport.write(_HEAD % (kind, b"content-length: %d" % len(page)) + page)
            return
        fields = {name: int(value) for name, value in _FIELD.findall(bytes(buffer[:start]))}
        if b"content-length" in fields:
            if (size := len(buffer) - start) < fields[b"content-length"]:
                return
        elif buffer.endswith(LAST_CHUNK):
            size = _unchunked_size(buffer, start)
        else:
            return
        buffer.clear()
        if size != (fields[b"x-bytes"] or size):
            self._transport.write(b"HTTP/1.1 400 Damaged Body\r\ncontent-length: 0\r\n\r\n")
        elif tokens := fields[b"x-tokens"]:
            self._pod.running += 1
            self._transport.write(_HEAD % (b"text/event-stream; charset=utf-8", _CHUNKED))
            self._stream(0, tokens, size, time.monotonic())
        else:
            self._transport.write(_HEAD % (b"application/json", _CHUNKED) + _last(ending(size, 0)))

    def _stream(self, sent: int, tokens: int, size: int, due: float) -> None:
        if self._transport.is_closing():
            self._pod.running -= 1
        elif sent == tokens:
            self._pod.running -= 1
            self._transport.write(_last(ending(size, tokens)))
        else:
            event = token(sent)
            self._transport.write(b"%x\r\n%b\r\n" % (len(event), event))
            # After a stall, tokens do not catch up in a burst: they would share a chunk, and look cheaper.
            now = time.monotonic()
            due = max(due + TOKEN_SECONDS, now + TOKEN_SECONDS / 2)
            self._loop.call_later(due - now, self._stream, sent + 1, tokens, size, due)


def _last(data: bytes) -> bytes:
    return b"%x\r\n%b%b" % (len(data), data, LAST_CHUNK)


def _unchunked_size(buffer: bytearray, at: int) -> int:
    total = 0
    while size := int(buffer[at : (end := buffer.index(b"\r\n", at))], 16):
        total += size
        at = end + size + 4
    return total
