"""The measurements. Contenders take turns within each round, and a figure is the median over the rounds."""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar

from benchmarks.overhead.backend import TOKEN_SECONDS
from benchmarks.overhead.direct import Direct
from benchmarks.overhead.pick import Pool
from benchmarks.overhead.prompts import Prompts
from benchmarks.overhead.rig import GO, NO_PICKER, Contender, Setup, cpu_seconds, rig
from benchmarks.overhead.traffic import Shape, Traffic
from epp.core.errors import SetupError

_T = TypeVar("_T")

SMALL, LARGE = 4096, 400_000
NAMES = ("chunk", "small", "large", "idle", "mixed", "pick", "ceiling", "streams")


@dataclass(slots=True)
class Results:
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """By figure, then by contender: one value for each round."""

    behind: set[str] = field(default_factory=set)

    def check_pace(self, name: str, contender: str, done: int, offered: float) -> None:
        # The margin is for the chance in Poisson arrivals.
        if done < 0.9 * offered - 2 * offered**0.5:
            self.behind.add(f"{contender} ({name})")
        if not done:
            raise SetupError(f"nothing came through {contender} in a whole turn; is the machine overloaded?")

    def add(self, figure: str, contender: str, value: float) -> None:
        self.samples.setdefault(figure, {}).setdefault(contender, []).append(value)

    def value(self, figure: str, contender: str) -> float | None:
        values = self.samples.get(figure, {}).get(contender)
        return median(values) if values else None

    def paired(self, figure: str, a: str, b: str, combine: Callable[[float, float], float]) -> list[float]:
        """Compares within rounds, so that a slow spell of the machine falls on both."""
        found = self.samples.get(figure, {})
        return list(map(combine, found.get(a, []), found.get(b, [])))


class Bench:
    def __init__(self, setup: Setup, prompts: Prompts, rounds: int, seconds: float) -> None:
        self.results = Results()
        self._setup = setup
        self._rounds = rounds
        self._seconds = seconds
        self._prompts = prompts

    async def run(self, names: Sequence[str], announce: Callable[[str], None]) -> None:
        # In this order, `large` has filled the prefix index before `mixed` reads the memory.
        for pods, group in (
            (10, ("chunk", "small", "ceiling")),
            (100, ("idle", "large", "mixed")),
            (100, ("streams",)),
        ):
            if chosen := [name for name in group if name in names]:
                async with rig(self._setup, pods) as contenders:
                    for name in chosen:
                        announce(name)
                        await getattr(self, f"_{name}")(contenders)
        if "pick" in names:
            announce("pick")
            time_picks(self.results, self._rounds)

    def _turns(self, contenders: Sequence[Contender]) -> Iterator[Contender]:
        return in_turns(contenders, self._rounds)

    async def _chunk(self, contenders: list[Contender]) -> None:
        """100 streams of 50 tokens a second, measured while all are open."""
        shape = Shape(SMALL, round((self._seconds + 1.5) / TOKEN_SECONDS), rate=200)
        for contender in self._turns(contenders):
            traffic = Traffic(contender.gateway, self._prompts)
            envoy = cpu_seconds(contender.gateway_pid)
            cpu, _, chunks = await measure_window(contender, traffic, shape, 100, 1.0, self._seconds)
            envoy = cpu_seconds(contender.gateway_pid) - envoy
            self.results.add("chunk envoy", contender.name, envoy / len(traffic.chunks))
            self._record("chunk", contender, cpu, chunks, 100 / TOKEN_SECONDS)

    async def _small(self, contenders: list[Contender]) -> None:
        await self._requests("small", contenders, Shape(SMALL, 0, rate=400))

    async def _large(self, contenders: list[Contender]) -> None:
        await self._requests("large", contenders, Shape(LARGE, 0, rate=100))

    async def _requests(self, name: str, contenders: list[Contender], shape: Shape) -> None:
        for contender in contenders:
            # Enough for the pickers to be evicting from their indexes, in the case of large requests.
            await Traffic(contender.gateway, self._prompts).run(shape, round(self._seconds * 160))
        for contender in self._turns(contenders):
            traffic = Traffic(contender.gateway, self._prompts)
            count = round((self._seconds + 0.8) * shape.rate)
            cpu, requests, _ = await measure_window(contender, traffic, shape, count, 0.5, self._seconds)
            self._record(name, contender, cpu, requests, shape.rate)

    def _record(
        self, name: str, contender: Contender, cpu: float, latencies: list[float], rate: float
    ) -> None:
        self.results.check_pace(name, contender.name, len(latencies), rate * self._seconds)
        latencies.sort()
        self.results.add(f"{name} cpu", contender.name, cpu / len(latencies))
        for percentile in (50, 99):
            self.results.add(
                f"{name} p{percentile}", contender.name, latencies[len(latencies) * percentile // 100]
            )

    async def _idle(self, contenders: list[Contender]) -> None:
        pickers, seconds = _pickers(contenders), self._seconds * self._rounds
        await asyncio.sleep(2)
        before = [picker.cpu() for picker in pickers]
        await asyncio.sleep(seconds)
        for picker, cpu in zip(pickers, before, strict=True):
            self.results.add("idle cores", picker.name, (picker.cpu() - cpu) / seconds)
            self.results.add("idle memory", picker.name, picker.memory())

    async def _mixed(self, contenders: list[Contender]) -> None:
        """One long run each, measured once streams end as fast as they begin."""
        shape, seconds = Shape(LARGE, 1000, rate=10), 3 * self._seconds
        warm_up = shape.tokens * TOKEN_SECONDS + 1
        for contender in contenders:
            if contender.name != NO_PICKER:
                traffic = Traffic(contender.gateway, self._prompts)
                count = round((warm_up + seconds + 2) * shape.rate)
                cpu, _, chunks = await measure_window(
                    contender, traffic, shape, count, warm_up, seconds, finish=False
                )
                self.results.add("mixed cores", contender.name, cpu / seconds)
                self.results.add("mixed memory", contender.name, contender.memory("VmHWM"))
                self.results.add("mixed rate", contender.name, len(chunks) / seconds)

    async def _ceiling(self, contenders: list[Contender]) -> None:
        cores = os.sched_getaffinity(0)

        def saturate(contender: Contender) -> None:
            contender.pin({max(cores)})
            os.sched_setaffinity(0, cores - {max(cores)} or cores)
            try:
                for name, measure, streams in (
                    ("chunk", Direct.chunk_rate, 1000),
                    ("small", Direct.request_rate, 64),
                ):
                    with self._direct(contender) as direct:
                        self.results.add(
                            f"{name} ceiling", contender.name, measure(direct, streams, self._seconds / 2)
                        )
            finally:
                contender.pin(cores)
                os.sched_setaffinity(0, cores)

        for contender in self._turns([contender for contender in contenders if contender.pid]):
            await asyncio.to_thread(saturate, contender)

    async def _streams(self, contenders: list[Contender]) -> None:
        def hold(contender: Contender) -> None:
            with self._direct(contender) as direct:
                direct.open_streams(100)
                before = contender.memory()
                direct.open_streams(10_000)
                self.results.add("stream memory", contender.name, (contender.memory() - before) / 10_000)

        for contender in contenders:
            if contender.pid:
                await asyncio.to_thread(hold, contender)

    def _direct(self, contender: Contender) -> closing[Direct]:
        return closing(Direct(contender.port, self._prompts, tls=bool(self._setup.certificates)))


def in_turns(contenders: Sequence[_T], rounds: int) -> Iterator[_T]:
    """Each once in each round. The order is reversed every other round, so that a drift favours none."""
    for turn in range(rounds):
        yield from reversed(contenders) if turn % 2 else contenders


def time_picks(results: Results, rounds: int) -> None:
    pools = {endpoints: Pool(endpoints, SMALL) for endpoints in (100, 1000)}
    for endpoints in in_turns(list(pools), rounds):
        results.add("pick", str(endpoints), pools[endpoints].time_picks(500))


def number(value: float | None, unit: float = 1) -> str:
    if value is None:
        return "-"
    return f"{value / unit:,.0f}" if abs(value / unit) >= 100 else f"{value / unit:.3g}"


def _pickers(contenders: list[Contender]) -> list[Contender]:
    return [contender for contender in contenders if contender.name not in (GO, NO_PICKER)]


async def measure_window(
    contender: Contender,
    traffic: Traffic,
    shape: Shape,
    count: int,
    after: float,
    seconds: float,
    finish: bool = True,
) -> tuple[float, list[float], list[float]]:
    """The CPU time, and the latencies of requests and of chunks, within a stretch of one run."""
    running = asyncio.create_task(traffic.run(shape, count))
    await asyncio.sleep(after)
    cpu, requests, chunks = contender.cpu(), len(traffic.requests), len(traffic.chunks)
    await asyncio.sleep(seconds)
    window = contender.cpu() - cpu, traffic.requests[requests:], traffic.chunks[chunks:]
    if finish or running.done():
        await asyncio.wait_for(running, 120)
    else:
        running.cancel()
        await asyncio.wait([running])
    return window
