"""What strains the picker itself: bursts, pauses, slow readers, a blocked log, and ten times the load."""

import asyncio
import signal
import time

import psutil

from benchmarks.soak.traffic import STEP_SECONDS, Traffic
from benchmarks.soak.verdict import SURGE_LOAD, Record, Surge
from benchmarks.soak.world import Missed, World

BURST = 1000
_SLOW_READERS = 30
_PAUSES_S = (0.3, 6.0)
_SURGE_SHARE = 0.05


class Strains:
    """None may lose or damage a token, or fail a request. The clients check that."""

    def __init__(self, world: World, traffic: Traffic, record: Record) -> None:
        self._world = world
        self._traffic = traffic
        self._record = record

    async def burst(self) -> None:
        began, traffic = time.monotonic(), self._traffic
        scripts = [traffic.write_script(tokens=1) for _ in range(min(BURST, self._record.streams))]
        await asyncio.gather(*(traffic.visit(self._world.envoy.port, script) for script in scripts))
        self._world.lags["burst"].append(time.monotonic() - began)

    async def pause(self) -> None:
        picker = self._world.picker
        for seconds in _PAUSES_S:
            picker.signal(signal.SIGSTOP)
            try:
                await asyncio.sleep(seconds)
            finally:
                picker.signal(signal.SIGCONT)
            await self._expect_tokens("paused")
            await asyncio.sleep(2)

    async def slow_readers(self) -> None:
        """Clients leave 8 MiB each unread, until the picker has to hold some of it and for a while after."""
        world, traffic, may_read = self._world, self._traffic, asyncio.Event()
        scripts = [traffic.write_script(tokens=128) for _ in range(_SLOW_READERS)]
        for script in scripts:
            script.padding, script.may_read = 64 << 10, may_read
        visits = asyncio.gather(*(traffic.visit(world.envoy.port, script) for script in scripts))
        try:
            await world.expect(
                "slow readers", lambda: world.picker.metrics().value("epp_held_bytes", kind="unsent")
            )
            await asyncio.sleep(5)
            await self._expect_tokens("tokens beside slow readers")
        finally:
            may_read.set()
            await visits

    async def block_log(self) -> None:
        envoy = self._world.envoy
        with self._world.log.blocked():
            # The picker logs each refusal.
            refusal = await asyncio.to_thread(envoy.client.post, "/v1/completions", content=b"{")
            if refusal.status_code != 400:
                raise Missed(f"log blocked: a malformed request got {refusal.status_code}")
            await self._expect_tokens("log blocked")

    async def surge(self) -> None:
        """Pods make ten times the tokens, so clients also ask ten times as often.

        Their steps come late on a busy machine, so the pace is steered by the tokens that clients receive. Once
        many clients wait for an answer to begin, the machine is at its limit, and more pace would not help.
        """
        traffic, process, memory = self._traffic, psutil.Process(self._world.picker.pid), []
        tokens, began, traffic.pace = traffic.tokens, time.monotonic(), SURGE_LOAD
        wanted_per_s = 1.05 * SURGE_LOAD * self._record.streams / STEP_SECONDS
        while (seconds := time.monotonic() - began) < 60 * self._record.minutes * _SURGE_SHARE:
            is_behind = traffic.tokens - tokens < wanted_per_s * seconds
            has_room = sum(len(pod.streams) for pod in self._world.pods) > 0.85 * self._record.streams
            traffic.pace = max(SURGE_LOAD, traffic.pace * (1.05 if is_behind and has_room else 0.95))
            await asyncio.sleep(0.5)
            memory.append(process.memory_info().rss)
        traffic.pace = 1
        self._record.surges.append(Surge((traffic.tokens - tokens) / seconds, memory))

    async def _expect_tokens(self, fault: str) -> None:
        """Waits until the picker is live, and streams have had a token each on average."""
        picker, traffic = self._world.picker, self._traffic
        enough = traffic.tokens + self._record.streams
        await self._world.expect(
            fault, lambda: traffic.tokens >= enough and picker.health("liveness") == "SERVING", within=20
        )
