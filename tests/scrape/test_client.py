"""The scraper's HTTP client, against servers that send exactly the given bytes."""

import asyncio
import tracemalloc
from contextlib import asynccontextmanager, suppress

import pytest

from epp.scrape.client import MAX_PAGE_BYTES, Client, ScrapeError
from epp.tools.testbed.wait import eventually


@asynccontextmanager
async def raw_server(*connections, host="127.0.0.1", timeout=60):
    """Each connection is a list of replies, one for each request, and closes after its last. None hangs."""
    scripts = list(connections)

    async def handle(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            for reply in scripts.pop(0):
                await reader.readuntil(b"\r\n\r\n")
                if reply is None:
                    await reader.read()
                for piece in [reply] if isinstance(reply, bytes) else reply or ():
                    writer.write(piece)
                    await writer.drain()
                    await asyncio.sleep(0)
                    await asyncio.sleep(0)
        writer.close()

    async with await asyncio.start_server(handle, host, 0) as server:
        client = Client(host, server.sockets[0].getsockname()[1], None, timeout)
        try:
            yield client
        finally:
            await client.close()


OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 5\r\n\r\nhello"


@pytest.mark.parametrize(
    "reply",
    [
        SIZED,
        b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n" + SIZED,
        OK + b"transfer-encoding: Chunked\r\n\r\n2;x=y\r\nhe\r\n03\r\nllo\r\n0\r\nTrailer: 1\r\n\r\n",
        OK + b"Connection: close\r\n\r\nhello",
        b"HTTP/1.0 200\r\n\r\nhello",
    ],
    ids=["sized", "hints", "chunked", "closed", "http-1.0"],
)
async def test_a_reply_reads_the_same_however_it_is_cut(reply):
    cuts = [[reply[:at], reply[at:]] for at in range(len(reply))] + [[bytes([byte]) for byte in reply]]
    async with raw_server(*([pieces] for pieces in cuts)) as client:
        for _ in cuts:
            assert await client.get("/metrics") == (200, b"hello")


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (b"", "closed before the page ended"),
        (SIZED[:-1], "closed before the page ended"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n", "closed before the page ended"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n-1\r\n", "malformed"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nabc\r\n", "malformed"),
        (OK + b"Content-Length: -5\r\n\r\n", "malformed"),
        (OK + b"Content-Encoding: gzip\r\n\r\n", "compressed"),
        (OK + b"Content-Length: %d\r\n\r\n" % (MAX_PAGE_BYTES + 1), "larger than 8 MiB"),
        ([OK + b"\r\n", *[b"#" * 2**20] * 9], "larger than 8 MiB"),
        (
            [OK + b"Transfer-Encoding: chunked\r\n\r\n", *[b"100000\r\n%b\r\n" % (b"#" * 2**20)] * 9],
            "larger than",
        ),
        (OK + b"X: " + b"x" * 40_000, "malformed"),
        (b"\x15\x03\x01\x00\x02\x02\x50", "check the metrics port and scheme"),
        (b"HTTP/1.1 two hundred\r\n\r\n", "malformed"),
    ],
    ids=range(13),
)
async def test_a_bad_reply_is_named_and_the_next_scrape_works(reply, error):
    async with raw_server([reply], [SIZED]) as client:
        with pytest.raises(ScrapeError, match=error):
            await client.get("/metrics")
        assert await client.get("/metrics") == (200, b"hello")


async def test_a_silent_server_times_out():
    async with raw_server([None], timeout=0.05) as client:
        with pytest.raises(ScrapeError, match=r"within 0\.05 s"):
            await client.get("/metrics")


@pytest.mark.parametrize(
    "first", [[SIZED, b""], [SIZED + SIZED.replace(b"hello", b"stale"), None]], ids=range(2)
)
async def test_a_kept_connection_that_went_bad_is_replaced_unnoticed(first):
    async with raw_server(first, [SIZED]) as client:
        assert [await client.get("/metrics"), await client.get("/metrics")] == [(200, b"hello")] * 2


async def test_ipv6():
    async with raw_server([SIZED], host="::1") as client:
        assert await client.get("/metrics") == (200, b"hello")


async def test_a_page_that_trickles_in_times_out():
    async with raw_server([[OK + b"\r\n", *[b"#"] * 10**6]], timeout=0.1) as client:
        with pytest.raises(ScrapeError, match=r"no answer within 0\.1 s"):
            await client.get("/metrics")


CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
MIB_CHUNK = b"100000\r\n%b\r\n" % (b"#" * 2**20)


@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize(
    ("replies", "reason"),
    [
        ([[CHUNKED, MIB_CHUNK], None], "no answer within"),
        ([[CHUNKED, MIB_CHUNK, b"zz\r\n"], None], "malformed"),
        ([[CHUNKED, MIB_CHUNK]], "closed before the page ended"),
        ([[CHUNKED, *[MIB_CHUNK] * 9]], "larger than"),
    ],
    ids=["stalled", "broken", "cut", "huge"],
)
async def test_a_failed_scrape_frees_the_part_of_the_page_that_came(replies, reason):
    async def scrape(client):
        try:
            await client.get("/metrics")
        except ScrapeError as error:
            return str(error)

    def bytes_held():
        ours = [tracemalloc.Filter(True, "*/epp/scrape/*")]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)

    async with raw_server(replies, timeout=0.5 if reason == "no answer within" else 60) as client:
        tracemalloc.start()
        try:
            assert reason in await scrape(client)
            await eventually(lambda: bytes_held() < 50_000, "the page to be freed")
        finally:
            tracemalloc.stop()
