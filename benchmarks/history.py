"""What the status page costs: CPU for each request, memory, and how long serving it holds the event loop."""

import argparse
import asyncio
import gc
import re
import sys
import time
import tracemalloc
from collections.abc import Callable
from itertools import pairwise
from random import Random
from statistics import median
from types import SimpleNamespace
from unittest.mock import patch
from uuid import uuid4

import uvloop

from benchmarks.overhead import backend
from benchmarks.overhead.prompts import Prompts
from benchmarks.overhead.traffic import Shape, Traffic
from epp import cli
from epp.admin.client import ask
from epp.admin.gateway import GatewayWatch
from epp.admin.history import History
from epp.admin.pool_view import PoolView
from epp.admin.web import serve_admin
from epp.config import build_router
from epp.config.options import Settings
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Request, Usage
from epp.tools.testbed.process import LOOPBACK, free_port
from epp.tools.testbed.stack import Stack

_PAGE = b"vllm:num_requests_waiting 0\nvllm:num_requests_running 0\nvllm:kv_cache_usage_perc 0\n"
_WARM_UP = 500
_IDLE_TURN_S = 30e-6


def timed_picker(count: int, flags: list[str]) -> None:
    """The real server, with a stopwatch around the history. It reports on `count` requests, once warm."""
    spent, stopwatch, seen, began = 0.0, 0.0, 0, 0.0

    def timed(method: Callable[[History, Booking], None]) -> Callable[[History, Booking], None]:
        def call(history: History, booking: Booking) -> None:
            nonlocal spent, stopwatch, seen, began
            time.thread_time()
            idle, start = time.thread_time(), time.thread_time()
            method(history, booking)
            end = time.thread_time()
            # Reading this clock is a system call, which belongs to neither side.
            spent += end - start - (start - idle)
            stopwatch += 4 * (start - idle)
            seen += 1
            if seen == 2 * _WARM_UP:
                spent, stopwatch, began = 0.0, 0.0, time.process_time()
            elif seen == 2 * (_WARM_UP + count):
                rest = time.process_time() - began - spent - stopwatch
                print(
                    f"history: {spent / count * 1e6:.0f} us on top of {rest / count * 1e6:.0f} us, or {spent / rest:.1%}",
                    flush=True,
                )

        return call

    with patch.multiple(History, routed=timed(History.routed), finished=timed(History.finished)):
        cli.main(flags)


async def live(endpoints: int, name: str, shape: Shape, count: int) -> None:
    """Timing inside one picker is steadier than comparing two."""
    loop, pod = asyncio.get_running_loop(), backend.Pod(_PAGE)
    with Stack() as stack:
        addresses = []
        for _ in range(endpoints):
            server = await loop.create_server(lambda: backend.Connection(pod), LOOPBACK, 0)
            stack.callback(server.close)
            addresses.append(f"{LOOPBACK}:{server.sockets[0].getsockname()[1]}")
        command = [sys.executable, "-m", __spec__.name, "--as-picker", count]
        picker = await asyncio.to_thread(
            stack.picker, addresses, f"--admin-port={free_port()}", command=command
        )
        envoy = await asyncio.to_thread(stack.envoy, picker)
        await Traffic(envoy.ports[0], Prompts()).run(shape, _WARM_UP + count)
        await asyncio.to_thread(picker.process.wait_until, lambda: "history: " in picker.process.log())
        print(f"{endpoints} endpoints, {name}:", re.findall(r"history: (.*)", picker.process.log())[0])


async def filled(endpoints: int) -> None:
    store, rng, clock = Datastore(), Random(0), time.monotonic
    store.set_endpoints(Endpoint(f"pod-{i}", LOOPBACK, i + 1) for i in range(endpoints))
    router = build_router(store, clock, rng).router
    request = Request(path="/v1/chat/completions", api="chat", model="m", prompts=[rng.randbytes(4000)])
    booking = router.submit(request, lambda result: None)
    booking.release(complete=True, usage=Usage(1000, 100, 0))
    tracemalloc.start()
    full = History(store, clock)
    for _ in range(2 * (full.recent.maxlen or 0)):
        request.id, request.fairness_id = str(uuid4()), f"tenant-{rng.randrange(2000)}"
        full.routed(booking)
        full.finished(booking)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    whole = sum(entry.runs is not None for entry in full.recent)

    config = SimpleNamespace(source="default", generation=1, error=None)
    gateway = GatewayWatch(store, clock, lambda: None)
    hold, cost = await longest_hold(
        PoolView(Settings(), router, full, gateway, bool, lambda _: None, tuple, config)
    )
    print(f"{endpoints} endpoints, full: {size / 2**20:.1f} MiB, with all candidates of {whole:,} decisions;")
    print(f"  the page holds the event loop for at most {hold * 1e3:.2f} ms of CPU at a time,")
    print(f"  and a refresh takes {cost * 1e3:.0f} ms in all")


async def longest_hold(view: PoolView) -> tuple[float, float]:
    """The longest turn of the loop, and all turns, in the median refresh with a filter set and a decision open."""
    for _ in range(view.history.activity.steps.maxlen or 0):
        await view.end_step()
    stop, holds, costs = await serve_admin(view, port := free_port()), [], []
    latest = view.history.recent[-1].id
    paths = "pool", "timeline", "tenants?limit=50", "decisions?limit=50&endpoint=pod-1", f"decisions/{latest}"
    for _ in range(5):
        asking, turns = (
            asyncio.create_task(asyncio.to_thread(lambda: [ask(port, path) for path in paths])),
            [],
        )
        while not asking.done():
            turns.append(time.thread_time())
            await asyncio.sleep(0)
        await asking
        holds.append(max(b - a for a, b in pairwise(turns)))
        # Idle turns only measure this loop itself.
        costs.append(sum(b - a for a, b in pairwise(turns) if b - a > _IDLE_TURN_S))
    await stop()
    return median(holds), median(costs)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    uvloop.run(live(10, "4 KB and one reply", Shape(4096, 0, rate=200), 3000))
    uvloop.run(live(10, "4 KB and 100 tokens", Shape(4096, 100, rate=50), 300))
    uvloop.run(live(500, "4 KB and one reply", Shape(4096, 0, rate=100), 800))
    # As in the server.
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    uvloop.run(filled(10))
    uvloop.run(filled(1000))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as-picker"]:
        timed_picker(int(sys.argv[2]), sys.argv[3:])
    else:
        main()
