"""Runs traffic and faults through Envoy and an API server, and fails unless the picker comes out whole."""

import argparse
import asyncio
import json
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import Any

import httpx
import psutil
import uvloop

from benchmarks.soak.strains import BURST, Strains
from benchmarks.soak.traffic import Traffic
from benchmarks.soak.verdict import Record, Sample, judge
from benchmarks.soak.world import Missed, World
from epp.core.errors import SetupError
from epp.tools.sim.report import Table, print_table

_SPARE_CLIENTS = 1.05
"""At any moment, some clients are between two requests."""
_CHURN_SECONDS = 15
_SAMPLE_SECONDS = 3.1
"""Out of step with the picker, which returns free memory each second. Else all samples could fall just before that."""


class Soak:
    def __init__(self, record: Record, directory: Path, seed: int) -> None:
        self.record = record
        self.traffic = Traffic(Random(seed), {}, record.outcomes, record.damage, record.failures)
        self.world = World(directory, self.traffic)
        self._seconds = 60 * record.minutes

    async def run(self, transport: str) -> None:
        record, traffic, world = self.record, self.traffic, self.world
        strains = Strains(world, traffic, record)
        asyncio.get_running_loop().set_exception_handler(self._crashed)
        async with world.running(transport):
            self._began = time.monotonic()
            clients, ramp = round(record.streams * _SPARE_CLIENTS), min(30, self._seconds / 12)
            async with asyncio.TaskGroup() as group:
                for n in range(clients):
                    group.create_task(traffic.client(world.envoy.port, ramp * n / clients))
                group.create_task(self._churn())
                group.create_task(self._time_stalls())
                for fault, at in (
                    (world.hang_scrapes, 0.1),
                    (world.reload_config, 0.15),
                    (world.rotate_certificate, 0.2),
                    (world.silence_watches, 0.25),
                    (world.restart_api_server, 0.35),
                    (strains.burst, 0.12),
                    (strains.block_log, 0.16),
                    (strains.slow_readers, 0.18),
                    (strains.pause, 0.22),
                    (strains.surge, 0.29),
                    # Python keeps the memory of its peak, which is a burst on full caches. Each half needs one.
                    (strains.burst, 0.37),
                ):
                    group.create_task(self._schedule(fault, at))
                await self._watch()
                record.tokens, traffic.ending = traffic.tokens, True
            for _ in range(30):
                record.counts = await asyncio.to_thread(self._counts)
                record.counts["model servers' streams"] = sum(len(pod.streams) for pod in world.pods)
                if not any(record.counts.values()):
                    break
                await asyncio.sleep(1)
            record.lags = dict(world.lags)
            record.logged = [line for line in world.picker.log().splitlines() if _unexpected(line)]

    def _crashed(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # Python 3.11 reports each connection that is still open at the end.
        if not isinstance(error := context.get("exception"), asyncio.CancelledError):
            self.record.failures.append(f"the soak itself: {error!r}")
            loop.default_exception_handler(context)

    def _progress(self) -> float:
        return (time.monotonic() - self._began) / self._seconds

    async def _inflict(self, fault: Callable[[], Awaitable[None]]) -> None:
        try:
            await fault()
        except Missed as error:
            self.record.missed.append(str(error))

    async def _time_stalls(self) -> None:
        while not self.traffic.ending:
            due = time.monotonic() + 0.5
            await asyncio.sleep(0.5)
            self.record.stall = max(self.record.stall, time.monotonic() - due)

    async def _churn(self) -> None:
        while self._progress() + _CHURN_SECONDS / self._seconds < 1:
            await self._inflict(self.world.replace_pod)
            await asyncio.sleep(_CHURN_SECONDS)

    async def _schedule(self, fault: Callable[[], Awaitable[None]], at: float) -> None:
        """Once in each half, so that what a fault leaks shows as growth. A short run has room for one."""
        for share in (at, at + 0.5) if self._seconds >= 600 else (at,):
            await asyncio.sleep((share - self._progress()) * self._seconds)
            await self._inflict(fault)

    async def _watch(self) -> None:
        picker, record = self.world.picker, self.record
        process = psutil.Process(picker.pid)
        while self._progress() < 1:
            await asyncio.sleep(min(_SAMPLE_SECONDS, self._seconds / 40))
            picker.process.check()
            self.world.envoy.process.check()
            streams = int((await asyncio.to_thread(picker.metrics)).value("epp_open_streams"))
            sample = Sample(self._progress(), streams, process.memory_info().rss, process.num_fds())
            record.samples.append(sample)
            if len(record.samples) % 10 == 0:
                print(
                    f"{sample.at:4.0%}  {streams:,} streams, {self.traffic.tokens:,} tokens, "
                    f"{len(record.damage)} damaged, {len(record.failures)} failed, "
                    f"{sample.memory / (1 << 20):.1f} MiB, {sum(process.cpu_times()[:2]):.0f} s of CPU",
                    file=sys.stderr,
                )

    def _counts(self) -> dict[str, float | None]:
        value = self.world.picker.metrics().value
        finished = value("epp_requests_finished_total") or 0
        return {
            "open streams": value("epp_open_streams"),
            "held bytes": value("epp_held_bytes"),
            "running requests": value("inference_objective_running_requests"),
            "endpoints' requests": value("epp_endpoint_inflight_requests"),
            "routed less finished": (value("inference_objective_request_total") or 0) - finished,
            "plugin faults": value("epp_plugin_faults_total") or 0,
            "Envoy's requests": self.world.envoy.stats()["http.gateway.downstream_rq_active"],
        }


def _unexpected(line: str) -> bool:
    """A line that is not JSON is a traceback, or a library's complaint."""
    if not line.startswith("{"):
        return bool(line)
    entry = json.loads(line)
    return entry["level"] == "error" and "config is refused" not in entry["msg"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--transport", choices=["auto", "nghttp2", "grpcio"], default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all that was recorded here")
    args = parser.parse_args()
    if not args.minutes >= 1 or args.streams < 1:
        parser.error("--minutes and --streams must be at least 1")
    # This process holds both ends of every stream, and Envoy inherits the limit.
    needed, (soft, hard) = 3 * (args.streams + BURST) + 1000, resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        parser.error(f"{args.streams} streams need {needed} open files, and `ulimit -Hn` is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))

    record, directory = Record(args.minutes, args.streams), Path(tempfile.mkdtemp(prefix="epp-soak-"))
    print(f"Logs are in {directory}, and stay there unless the soak passes.", file=sys.stderr)
    try:
        uvloop.run(Soak(record, directory, args.seed).run(args.transport))
    except* (SetupError, httpx.HTTPError) as errors:
        sys.exit(f"error: the soak cannot go on: {errors.exceptions[0]!r}")
    if args.json:
        args.json.write_text(json.dumps({"version": 1} | asdict(record) | {"outcomes": record.outcomes}))
    checks = judge(record)
    words = {True: "ok", False: "FAILED", None: "too little to judge"}
    rows = [[condition, found, words[met]] for condition, found, met in checks]
    print_table(Table(f"Soak of {args.minutes:g} minutes", ["Condition", "Found", "Result"], rows))
    if record.stall > 2:
        print(f"This process once waited {record.stall:.0f} s for a core. A busy machine causes time-outs.")
    if any(met is False for _, _, met in checks):
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
