"""Measures the CPU that KV events take, and the longest that they hold the event loop.

Another process publishes messages in vLLM's shape over ZeroMQ, for simulated pods. This one runs the real
subscriber and the default policy, and books the requests that the events speak of. CPU is the whole
process's, with libzmq's thread, less what those bookings take in the same run.
"""

import argparse
import asyncio
import logging
import multiprocessing
import sys
import time
from collections import deque
from functools import partial
from random import Random

import msgspec
import uvloop
import zmq

from epp.app.memory import manage_memory
from epp.config import build_router
from epp.config.resolved import KvEventSettings
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Metrics, Request, Usage
from epp.extproc.background import in_background
from epp.extproc.backlog import Backlog
from epp.kv_events import wire
from epp.kv_events.subscriber import Subscriber
from epp.plugins.cost.model import CostModel

STEPS_PER_S, STEPS_PER_REQUEST = 50, 25
BLOCK_TOKENS, PROMPT_BLOCKS, ANSWER_BLOCKS = 16, 125, 50
ANSWER_STEPS = BLOCK_TOKENS * ANSWER_BLOCKS
CACHE_BLOCKS = 8000
WARM_UP_S = 30
"""By then the cache is full, and blocks that the picker has anchored to are being evicted."""
FLOOD_S = 4


def stored(hashes, parent, session, rng):
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": rng.choices(range(150_000), k=BLOCK_TOKENS * len(hashes)),
        "block_size": BLOCK_TOKENS,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [None] * len(hashes),
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
        "session_id": session,
    }


def removed(block):
    return {"type": "BlockRemoved", "block_hashes": [block], "medium": "GPU", "group_idx": 0}


def payload(events):
    return msgspec.msgpack.encode([time.time(), events, 0])


def busy_pod(steps):
    """A message for each step. A request begins every half second, and each new block evicts an old one."""
    rng, running = Random(0), {}
    free = deque(rng.getrandbits(64) for _ in range(CACHE_BLOCKS))
    for step in range(steps):
        if step % STEPS_PER_REQUEST == 0:
            running[step] = []
        events = []
        for began, blocks in list(running.items()):
            if (step - began) % BLOCK_TOKENS == 0:
                new = [rng.getrandbits(64) for _ in range(1 if blocks else PROMPT_BLOCKS)]
                events += [removed(free.popleft()) for _ in new]
                events.append(stored(new, blocks[-1] if blocks else None, f"request-{began}", rng))
                blocks += new
            if step - began == ANSWER_STEPS:
                free.extend(reversed(running.pop(began)))
        yield payload(events)


def floods():
    """The costliest messages that are not refused outright."""
    rng, most = Random(0), 1 << 15
    return {
        "small messages": payload([removed(1)]),
        "many events": payload([["BlockRemoved", [n]] for n in range(most)]),
        "many hashes": payload([["BlockStored", list(range(n << 14, n + 1 << 14))] for n in range(24)]),
        "many tokens": payload([stored([1], None, "", rng) | {"token_ids": [1] * (wire.MAX_BYTES - 300)}]),
        "malformed events": payload([0] * most),
    }


def publish(pipe, pods, steps):
    """Each pod sends the same messages, at its own moment within a step."""
    messages, sockets = list(busy_pod(steps)), [zmq.Context.instance().socket(zmq.XPUB) for _ in range(pods)]
    for socket in sockets:
        socket.linger, socket.sndhwm = 0, 0
    pipe.send([socket.bind_to_random_port("tcp://127.0.0.1") for socket in sockets])
    for socket in sockets:
        socket.recv()
    pipe.send(began := time.monotonic())
    for step, message in enumerate(messages):
        for index, socket in enumerate(sockets):
            if (wait_s := began + (step + index / pods) / STEPS_PER_S - time.monotonic()) > 0:
                time.sleep(wait_s)
            socket.send_multipart([b"", step.to_bytes(8), message])
    pipe.send(sum(map(len, messages)) / len(messages))
    for socket, message in zip(sockets, floods().values(), strict=False):
        pipe.recv()
        for number in range(steps, steps + (20_000 if len(message) < 1000 else 100)):
            socket.send_multipart([b"", number.to_bytes(8), message], copy=False)
        pipe.recv()
        socket.close()


class TimedBacklog(Backlog):
    """Tokens pass between its turns."""

    longest_s = 0.0

    def take_turn(self):
        began = time.thread_time()
        super().take_turn()
        self.longest_s = max(self.longest_s, time.thread_time() - began)


async def book_requests(router, began, steps, on_step):
    """Books and ends each pod's requests as its messages say. Returns the CPU of that, through `on_step`."""
    rng, bookings, spent_s = Random(0), {}, 0.0
    usage = Usage(PROMPT_BLOCKS * BLOCK_TOKENS, ANSWER_STEPS + 1, 0)
    for step in range(0, steps, STEPS_PER_REQUEST):
        await asyncio.sleep(began + step / STEPS_PER_S - time.monotonic())
        on_step(step, spent_s)
        before = time.thread_time()
        for endpoint in router.store.endpoints:
            request = Request(
                api="completions",
                prompts=[rng.randbytes(4 * usage.prompt_tokens)],
                headers={"x-session-id": f"request-{step}"},
                subset=frozenset([endpoint.address]),
            )
            booking = bookings[endpoint, step] = router.submit(request, None)
            booking.respond(200)
            booking.first_token()
            if ended := bookings.pop((endpoint, step - ANSWER_STEPS), None):
                ended.release(complete=True, usage=usage)
        spent_s += time.thread_time() - before


async def measure(pipe, seconds, steps):
    manage_memory()
    ports, store = pipe.recv(), Datastore()
    configured = build_router(store, time.monotonic, Random(0))
    store.set_endpoints(
        Endpoint(f"pod-{port}", "127.0.0.1", port, metrics=Metrics(engine="vllm")) for port in ports
    )

    async def find_port(endpoint):
        return endpoint.port

    backlog = TimedBacklog(asyncio.get_running_loop().call_soon)
    subscriber = Subscriber(
        store, time.monotonic, KvEventSettings(), find_port, partial(in_background, backlog)
    )
    totals, task, marks = subscriber.totals, asyncio.create_task(subscriber.run()), []

    def mark(step, booking_s):
        if step >= WARM_UP_S * STEPS_PER_S:
            marks.append(
                (time.process_time() - booking_s, time.process_time() - time.thread_time(), totals.messages)
            )

    await book_requests(configured.router, await asyncio.to_thread(pipe.recv), steps, mark)
    size = await asyncio.to_thread(pipe.recv)
    cpu_s, libzmq_s, messages = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    anchors = configured.context.shared(CostModel, None).anchors.values()
    tied = min(each.anchored_share for each in anchors)
    cores = cpu_s / messages * STEPS_PER_S * len(ports)
    tokens = (PROMPT_BLOCKS + ANSWER_BLOCKS) * BLOCK_TOKENS * STEPS_PER_S // STEPS_PER_REQUEST
    print(
        f"{len(ports)} pods, each with {STEPS_PER_S} messages and {tokens:,} new tokens a second, for {seconds} s"
    )
    print(f"  {cores:.3f} core: {1e6 * cpu_s / messages:.1f} µs for a message of {size:,.0f} bytes")
    print(f"  {libzmq_s / cpu_s:.0%} of that in libzmq's own thread")
    print(f"  longest turn {1e3 * backlog.longest_s:.1f} ms of CPU; {tied:.0%} of requests anchored")
    sound = tied > 0.99 and not totals.dropped.total() and not totals.fallbacks.total()

    print("One pod floods it with")
    for name in floods():
        backlog.longest_s, before, shed = 0.0, time.process_time(), totals.dropped["flood"]
        pipe.send("start")
        await asyncio.sleep(FLOOD_S)
        pipe.send("stop")
        print(
            f"  {name:17} {(time.process_time() - before) / FLOOD_S:.2f} core, longest turn "
            f"{1e3 * backlog.longest_s:.1f} ms of CPU, {totals.dropped['flood'] - shed:,} messages shed"
        )
        store.set_endpoints(store.endpoints[1:])
    task.cancel()
    await asyncio.wait([task])
    return sound and not configured.router.guard.faults.total()


def main():
    parser = argparse.ArgumentParser(prog="make bench-events ARGS=...", description=__doc__)
    parser.add_argument("--pods", type=int, default=100, help="5 to 400 (default: %(default)s)")
    parser.add_argument("--seconds", type=int, default=20, help="after the warm-up (default: %(default)s)")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    if not 5 <= args.pods <= 400 or args.seconds < 2:
        parser.error("give 5 to 400 --pods, and at least 2 --seconds")
    steps, (ours, theirs) = (WARM_UP_S + args.seconds) * STEPS_PER_S, multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(
        target=publish, args=(theirs, args.pods, steps), daemon=True
    ).start()
    theirs.close()
    if not uvloop.run(measure(ours, args.seconds, steps)):
        sys.exit("Events were lost or requests were not anchored, so the first figure is too low.")


if __name__ == "__main__":
    main()
