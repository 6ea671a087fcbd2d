"""What model servers send to the scraper."""

import asyncio
import math
import re

import h11
from prometheus_client.parser import text_string_to_metric_families

from epp.config.resolved import MetricSpec, ScrapeSettings
from epp.scrape.client import ScrapeError, _Connection
from epp.scrape.engines import Engines
from epp.scrape.page import find
from epp.scrape.reader import Reader
from tests.fuzz.target import cut, target
from tests.fuzz.transport import Socket

NAME = "vllm:num_requests_waiting"
PAGE = rb"""# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0",model_name="a \"b\" {c}\\"} 3.0
vllm:num_requests_waiting{engine="1",} 1e1 1700000000
# TYPE vllm:kv_cache_usage_perc gauge
vllm:kv_cache_usage_perc 0.5
vllm:lora_requests_info{max_lora="2",running_lora_adapters="a,b"} 1.7e9
vllm:cache_config_info{block_size="16",num_gpu_blocks="9"} 1
"""
ENGINES = Engines(ScrapeSettings())
# The reference takes much that the format does not allow, so it is asked about well-formed lines only.
_LABEL = r'[a-z][a-z0-9_]*="(?:[^"\\]|\\[\\"n])*"'
WELL_FORMED = re.compile(rf"[a-z][a-z:_]*(?:\{{(?:{_LABEL},)*(?:{_LABEL})?\}})? [-+.0-9a-zA-Z]+(?: [0-9]+)?")


@target(
    [
        PAGE,
        b'sglang:num_queue_reqs{tp_rank="0",priority=""} 1\nsglang:max_total_num_tokens 9\nsglang:page_size 1',
    ],
    [NAME.encode(), *rb'NaN +Inf -1 1e308 \" \\ \n a="b", {}'.split()],
)
def page(data):
    """Any page gives sane figures, and well-formed lines read as they do for prometheus-client."""
    if engine := ENGINES.detect(data, {}):
        metrics, reader = engine.read(data), Reader(engine)
        counts = metrics.waiting, metrics.running, metrics.block_size, metrics.num_blocks, metrics.max_lora
        assert all(n is None or (type(n) is int and n >= 0) for n in counts)
        assert 0 <= (metrics.kv_usage or 0) <= 1
        assert reader.read(data, 0) == reader.read(data, 1) == metrics
    for line in filter(WELL_FORMED.fullmatch, data.decode(errors="replace").split("\n")):
        try:
            samples = [s for family in text_string_to_metric_families(line) for s in family.samples]
        except (ValueError, OverflowError):
            continue
        wanted = [(s.labels, float(s.value)) for s in samples if s.name == NAME and abs(s.value) < 1e308]
        found = [
            sample for sample in find(line.encode(), MetricSpec(NAME)) if math.fabs(sample.value) < 1e308
        ]
        assert found == wanted


async def fetch(pieces):
    connection = _Connection()
    connection.connection_made(Socket())
    task = asyncio.create_task(connection.exchange(b"", 60))
    await asyncio.sleep(0)
    for piece in pieces:
        if connection.open:
            connection.data_received(piece)
    connection.connection_lost(None)
    try:
        return await task
    except ScrapeError:
        return None


def reference(data):
    client, status, body = h11.Connection(h11.CLIENT), None, b""
    client.send(h11.Request(method="GET", target="/", headers=[("host", "h")]))
    client.receive_data(data)
    client.receive_data(b"")
    try:
        while not isinstance(event := client.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                body += event.data
    except h11.ProtocolError:
        return None
    return status, body


@target(
    [
        b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\na 1\n",
        b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"2;x\r\na \r\n2\r\n1\n\r\n0\r\nT: 1\r\n\r\n",
        b"HTTP/1.0 404 No\r\nConnection: close\r\n\r\nnothing",
    ],
    [b"\r\n", b"Content-Length: 1\r\n", b"Content-Encoding: gzip\r\n", b"204"],
)
def reply(data):
    """A reply gives a page or a ScrapeError, however it is cut, and never another page than h11 reads."""
    whole = asyncio.run(fetch([data]))
    assert asyncio.run(fetch(cut(data))) == whole
    # h11 also takes bare line feeds and folded headers, which no model server sends.
    head = data.partition(b"\r\n\r\n")[0 if data[9:10] != b"1" else 2].partition(b"\r\n\r\n")[0]
    if whole and not re.search(rb"(?<!\r)\n|\r(?!\n)|\n[ \t]", data[: data.find(head)] + head + b"\r\n"):
        assert reference(data) in (whole, None)
