"""Runs many fleets side by side, each from a process of its own, within a budget of CPU."""

import multiprocessing
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from benchmarks.peers import configs
from benchmarks.peers.fleet import Pool, Programs, pool_in_cluster
from benchmarks.peers.measure import measure
from benchmarks.peers.results import Case, file_stem
from benchmarks.peers.workloads import Durations
from epp.core.errors import SetupError
from epp.tools.testbed.cluster import ApiServer

# The cores that a whole run takes, as the report's last table shows. Scraping every 50 ms is most of the larger ones.
_CORES = {configs.GIE: 0.26, configs.CHART: 0.26, configs.PRECISE: 0.28, configs.BASELINE: 0.11}
_CORES |= dict.fromkeys(configs.BALANCERS, 0.06)
_OUR_CORES = 0.09
_START_AND_DRAIN_S = 10.0


class Scheduler:
    def __init__(
        self, programs: Programs, durations: Durations, out: Path, cluster: ApiServer | None, cores: float
    ) -> None:
        """`cluster` is needed only for GIE."""
        self._programs, self._durations, self._out, self._cluster = programs, durations, out, cluster
        self._budget = cores
        self._context = multiprocessing.get_context("fork")
        self._starting = self._context.Lock()
        self._running: dict[BaseProcess, float] = {}
        self.broken = 0
        """How many runs ended without a result."""

    def run(
        self, runs: Iterable[tuple[Case, str]], deadline: float, wanted: Callable[[Case, str], bool]
    ) -> None:
        """Starts the runs in order, until one would end after `deadline`, a reading of `time.monotonic`.

        `wanted` is asked at the last moment, so that it can use the results of earlier runs.
        """
        for case, router in runs:
            cores = _CORES.get(router, _OUR_CORES)
            if not wanted(case, router):
                continue
            while self._running and sum(self._running.values()) + cores > self._budget:
                self._wait_for_one()
            if time.monotonic() + self._durations.total_s + _START_AND_DRAIN_S > deadline:
                print(f"Out of time before {router} on {case}.", flush=True)
                break
            pool = pool_in_cluster(self._cluster) if self._cluster and router == configs.GIE else Pool()
            process = self._context.Process(target=self._run_one, args=(case, router, pool), daemon=True)
            process.start()
            self._running[process] = cores
        while self._running:
            self._wait_for_one()

    def _wait_for_one(self) -> None:
        ended = wait([process.sentinel for process in self._running])
        for process in [process for process in self._running if process.sentinel in ended]:
            process.join()
            self.broken += process.exitcode != 0
            del self._running[process]

    def _run_one(self, case: Case, router: str, pool: Pool) -> None:
        logs = self._out / "logs" / file_stem(case, router)
        shutil.rmtree(logs, ignore_errors=True)
        logs.mkdir(parents=True)
        try:
            run = measure(case, router, self._programs, pool, self._durations, logs, self._starting)
        except SetupError as error:
            sys.exit(f"{router} on {case} has no result: {error}\nIts logs are in {logs}.")
        run.save(self._out)
        means = f"TTFT {run.mean('ttft_s'):.3f} s, latency {run.mean('latency_s'):.3f} s"
        print("; ".join([f"{router} on {case}: {means}", *run.conditions.faults()]), flush=True)
