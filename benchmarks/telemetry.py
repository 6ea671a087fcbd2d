"""CPU for one scrape, and for recording one request."""

import argparse
import asyncio
import multiprocessing
import socket
import time
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import median

import uvloop

from epp.config import build_router
from epp.config.resolved import ScrapeSettings
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Request, Usage
from epp.scrape import Scraper
from epp.telemetry.metrics import Telemetry


def serve(listeners: list[socket.socket], page: bytes) -> None:
    reply = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(page), page)

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError):
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(reply)
        writer.close()

    async def run() -> None:
        servers = [await asyncio.start_server(answer, sock=listener) for listener in listeners]
        await servers[0].serve_forever()

    uvloop.run(run())


async def scrape_cost(ports: list[int], seconds: float) -> tuple[float, float]:
    """Microseconds of CPU for each scrape, and the cores that scraping takes."""
    store = Datastore()
    scraper = Scraper(store, ScrapeSettings(), time.monotonic, Random(0))
    store.set_endpoints(Endpoint(str(port), "127.0.0.1", port) for port in ports)
    task = asyncio.create_task(scraper.run())
    await asyncio.sleep(1.5)
    cpu, scrapes = time.process_time(), scraper.scrapes
    await asyncio.sleep(seconds)
    cpu, scrapes = time.process_time() - cpu, scraper.scrapes - scrapes
    task.cancel()
    await asyncio.wait([task])
    if scraper.errors:
        raise SystemExit("some scrapes failed; --metrics-page must be a model server's page")
    return cpu / scrapes * 1e6, cpu / seconds


def recording_cost(count: int = 5000) -> float:
    """Microseconds in `Telemetry` for each request, under the default policy and every naming scheme."""
    store, rng = Datastore(), Random(0)
    store.set_endpoints(Endpoint(str(port), "127.0.0.1", port) for port in range(10))
    telemetry = Telemetry(store, time.monotonic, schemes=["gie", "llm-d", "v0.5"], staleness=2)
    router = build_router(store, time.monotonic, rng).router
    spent = 0.0
    for _ in range(count):
        booking = router.submit(
            Request(api="chat", model="m", body_bytes=4096, prompts=[rng.randbytes(4000)]),
            lambda result: None,
        )
        booking.first_token()
        booking.response_bytes = 20_000
        booking.release(complete=True, usage=Usage(1000, 100, 0))
        began = time.process_time()
        telemetry.routed(booking)
        telemetry.finished(booking)
        spent += time.process_time() - began
    return spent / count * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metrics-page", type=Path, default=Path("../shared/samples/metrics/vllm-new-a.txt"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    args = parser.parse_args()
    if not args.metrics_page.is_file():
        parser.error(
            f"there is no {args.metrics_page}; save an idle vLLM's page and name it with --metrics-page"
        )
    page = args.metrics_page.read_bytes()
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(100)]
    ports = [listener.getsockname()[1] for listener in listeners]
    multiprocessing.Process(target=serve, args=(listeners, page), daemon=True).start()
    rounds = [uvloop.run(scrape_cost(ports, args.seconds)) for _ in range(args.rounds)]
    scrape_us, cores = map(median, zip(*rounds, strict=True))
    print(f"{len(ports)} pods, pages of {len(page):,} bytes, medians of {args.rounds}")
    print(f"scraping: {scrape_us:.0f} us each, {cores:.3f} core")
    print(f"recording a request: {recording_cost():.1f} us")


if __name__ == "__main__":
    main()
