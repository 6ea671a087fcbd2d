"""The picker as a process under its own overload: more requests than its CPU can take, and thousands left open."""

import asyncio
import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import get_context

from benchmarks.overhead.backend import SMALL_PAGE, TOKEN_SECONDS
from benchmarks.overhead.direct import Direct
from benchmarks.overhead.measures import SMALL, number
from benchmarks.overhead.prompts import Prompts
from benchmarks.overhead.rig import Contender, cpu_seconds, serve_pods, start_gateway
from benchmarks.overhead.traffic import Shape, Traffic
from epp.tools.sim.report import Table
from epp.tools.testbed.process import free_port
from epp.tools.testbed.stack import EPP, Stack, picker_flags, picker_health, probe

_CORES, _PERIOD_S = 0.1, 0.1
"""The picker's CPU limit. With a whole core, Envoy and the clients could not offer it three times too much."""
_WARM_UP_S, _SECONDS = 5.0, 8.0
_ONSET_S = 20.0
"""The picker takes an overload for a burst at first, and then serves the line that it has let grow."""
_PROBE_TIMEOUT_S = 1.0
"""The kubelet's default."""
_SHAPES = {"one reply": 0, "100 tokens": 100}
_CLIENTS, _RAMP_S = 250, 2.5
_OPEN = 5000
"""As many as the history of requests holds, so that the first so many fill it."""


def _start(stack: Stack, endpoints: Sequence[str], *flags: str) -> tuple[Contender, int]:
    """A picker behind an Envoy, and its health port."""
    port, health = free_port(), free_port()
    rare_scrapes = ("--refresh-metrics-interval=20s", "--metrics-staleness-threshold=2m")
    argv = [*EPP, *picker_flags(endpoints, port, health, free_port()), *rare_scrapes, *flags]
    process = stack.run("the picker", argv, lambda: picker_health(health) == "SERVING")
    return Contender("epp", *start_gateway(stack, port), port, process.pid), health


def _throttle(pid: int) -> None:
    """Stops the process whenever it has used its quota for the period, as a container's CPU limit does."""
    allowed, quota_s = cpu_seconds(pid), _CORES * _PERIOD_S
    with suppress(OSError):
        while True:
            ends, allowed = time.monotonic() + _PERIOD_S, min(allowed, cpu_seconds(pid)) + quota_s
            if cpu_seconds(pid) < allowed:
                os.kill(pid, signal.SIGCONT)
            while time.monotonic() < ends and cpu_seconds(pid) < allowed:
                time.sleep(0.001)
            os.kill(pid, signal.SIGSTOP)
            time.sleep(max(0.0, ends - time.monotonic()))


@contextmanager
def _limited(picker: Contender) -> Iterator[None]:
    throttle = get_context("spawn").Process(target=_throttle, args=(picker.pid,), daemon=True)
    throttle.start()
    try:
        yield
    finally:
        throttle.kill()
        throttle.join()
        os.kill(picker.pid, signal.SIGCONT)


async def _served_rate(picker: Contender, traffic: Traffic, after_s: float) -> float:
    """Requests served in a second, scaled to the CPU limit in case a busy machine gave the picker less."""
    await asyncio.sleep(after_s)
    served, cpu = len(traffic.requests), picker.cpu()
    await asyncio.sleep(_SECONDS)
    return (len(traffic.requests) - served) / (picker.cpu() - cpu) * _CORES


async def _capacity(
    picker: Contender, shape: Shape, count: int, seed: int, after_s: float = _WARM_UP_S
) -> float:
    """What it serves to `count` clients, each of which asks again when it is answered."""

    async def client(delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        while True:
            await traffic.ask(shape)

    traffic = Traffic(picker.gateway, Prompts(seed=seed))
    with _limited(picker):
        clients = [asyncio.create_task(client(2 + _RAMP_S * n / count)) for n in range(count)]
        await asyncio.sleep(2)
        rate = await _served_rate(picker, traffic, after_s)
    for task in clients:
        if task.done():
            task.result()
        task.cancel()
    await asyncio.wait(clients)
    return rate


async def _saturate(picker: Contender, shape: Shape) -> tuple[int, float]:
    """Enough clients to keep the picker busy, and what it serves to them."""
    rate = await _capacity(picker, shape, _CLIENTS, seed=0)
    # A client waits for the whole of its stream. With too few, a fast picker idles and its capacity reads low.
    needed = round(3 * rate * shape.tokens * TOKEN_SECONDS)
    if needed <= _CLIENTS:
        return _CLIENTS, rate
    return needed, await _capacity(picker, shape, needed, seed=3)


@dataclass(frozen=True, slots=True)
class _Outcome:
    served_rate: float
    traffic: Traffic
    probes: list[float]
    """How long each took, in seconds."""
    first_refusal_s: float | None
    served_in_onset: int


async def _overload(picker: Contender, health: int, shape: Shape) -> _Outcome:
    def time_probe() -> float:
        began = time.monotonic()
        status = probe(health, "liveness")
        return time.monotonic() - began if status == "SERVING" else math.inf

    async def watch_onset() -> tuple[float | None, int]:
        began, first_refusal_s = time.monotonic(), None
        while (elapsed_s := time.monotonic() - began) < _ONSET_S:
            if traffic.refusals and first_refusal_s is None:
                first_refusal_s = elapsed_s
            await asyncio.sleep(0.05)
        return first_refusal_s, len(traffic.requests)

    traffic, probes = Traffic(picker.gateway, Prompts(seed=1)), []
    with _limited(picker):
        await asyncio.sleep(2)
        count = round(shape.rate * (_ONSET_S + _SECONDS))
        running = asyncio.create_task(traffic.run(shape, count, may_refuse=True))
        rate = asyncio.create_task(_served_rate(picker, traffic, _ONSET_S))
        onset = asyncio.create_task(watch_onset())
        while not rate.done():
            probes.append(await asyncio.to_thread(time_probe))
            await asyncio.sleep(0.5)
    await running
    return _Outcome(rate.result(), traffic, probes, *await onset)


async def excess(transports: Sequence[str]) -> Table:
    rows = []
    for transport in transports:
        for name, tokens in _SHAPES.items():
            async with AsyncExitStack() as exits:
                pods, stack = await serve_pods(exits, SMALL_PAGE, 8), exits.enter_context(Stack())
                flag = f"--transport={transport}"
                patient, _ = await asyncio.to_thread(_start, stack, pods, flag, "--max-loop-lag=0")
                clients, rate = await _saturate(patient, Shape(SMALL, tokens, 0))
                offered = 3 * rate
                picker, health = await asyncio.to_thread(_start, stack, pods, flag)
                # Capacity is measured again beside the overload, so that a slow spell of the machine falls on both.
                capacity, outcome = await asyncio.gather(
                    _capacity(patient, Shape(SMALL, tokens, 0), clients, seed=2, after_s=_ONSET_S),
                    _overload(picker, health, Shape(SMALL, tokens, offered)),
                )
            traffic, probes = outcome.traffic, outcome.probes
            waits = sorted(traffic.refusals)
            slowest_s = (
                max(traffic.requests[: outcome.served_in_onset], default=0),
                max(traffic.requests[outcome.served_in_onset :], default=0),
            )
            rows.append(
                [
                    f"{transport}, {name}",
                    f"{capacity:.0f}",
                    f"{offered / capacity:.1f}",
                    f"{outcome.served_rate / capacity:.0%}",
                    f"{len(waits):,}",
                    f"{waits[len(waits) // 2]:.2f} ({waits[-1]:.2f})" if waits else "-",
                    number(outcome.first_refusal_s),
                    "{:.1f} ({:.1f})".format(*slowest_s),
                    f"{traffic.longest_gap_s:.2f}" if tokens else "-",
                    f"{sum(took_s >= _PROBE_TIMEOUT_S for took_s in probes)} of {len(probes)} ({max(probes):.2f})",
                ]
            )
    header = [
        "Capacity, a second",
        "Offered",
        "Served",
        "Refused",
        "Within, s (worst)",
        "First after, s",
        "Slowest answer at first, s (later)",
        "Token gap, s",
        "Failed probes (slowest, s)",
    ]
    return Table(f"Three times the 4 KB requests that {_CORES:g} of a core can take", ["", *header], rows)


async def open_requests(transports: Sequence[str]) -> Table:
    def kib_for_each(picker: Contender, streamed: bool) -> str:
        with closing(Direct(picker.port, Prompts(), tls=False)) as direct:
            direct.open_streams(_OPEN, answered=streamed)
            before = picker.memory()
            direct.open_streams(_OPEN, answered=streamed)
            return f"{(picker.memory() - before) / _OPEN / 1024:.1f}"

    rows = []
    async with AsyncExitStack() as exits:
        pods = await serve_pods(exits, SMALL_PAGE, 1000)
        for transport in transports:
            rows.append([transport])
            for streamed, traced in ((True, False), (False, False), (False, True)):
                with Stack() as stack:
                    trace = [f"--record-trace={stack.directory}/trace"] if traced else []
                    picker, _ = await asyncio.to_thread(
                        _start, stack, pods, f"--transport={transport}", "--max-loop-lag=0", *trace
                    )
                    rows[-1].append(await asyncio.to_thread(kib_for_each, picker, streamed))
    header = ["", "Streaming", "Not yet answered", "The same, with --record-trace"]
    return Table("Resident KiB for each open 4 KB request, on 1,000 endpoints", header, rows)
