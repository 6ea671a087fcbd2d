"""One run: starts a fleet, sends it a workload, and records how it and the machine did."""

import asyncio
import gc
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import fmean

import httpx
import psutil

from benchmarks.peers.engines import ENGINES, MODEL
from benchmarks.peers.fleet import Fleet, Pool, Programs
from benchmarks.peers.results import Case, Conditions, Run, measured_answers, measured_predictions
from benchmarks.peers.workloads import WORKLOADS, Durations
from epp.core.errors import SetupError
from epp.tools.bench.client import Client, Result, Target
from epp.tools.bench.plan import PlannedRequest
from epp.tools.sim.stats import percentile
from epp.tools.testbed.process import LOOPBACK
from epp.tools.testbed.samples import Samples
from epp.tools.testbed.stack import Stack

_SETTLE_S = 1.5
"""Time for a picker's first scrapes, and for the pods to connect for KV events, which they try once a second."""
_POD_TTFT_SUMS = ("vllm:request_queue_time_seconds_sum", "vllm:request_prefill_time_seconds_sum")


def measure(
    case: Case,
    router: str,
    programs: Programs,
    pool: Pool,
    durations: Durations,
    logs: Path,
    starting: AbstractContextManager[object],
) -> Run:
    """`starting` is held during start-up, which takes a whole core and would disturb other runs if many did it."""
    with Stack(logs) as stack, httpx.Client(trust_env=False, verify=False, timeout=30) as http:
        with starting:
            requests = WORKLOADS[case.workload].requests(ENGINES[case.engine], case.seed, durations)
            fleet = Fleet(stack, programs, case, router, pool)
        time.sleep(_SETTLE_S)
        # A full garbage collection would make the client late.
        gc.freeze()

        cpu_before_s, began = _cpu_seconds(fleet), time.monotonic()
        psutil.cpu_percent()
        results = asyncio.run(_send(Target(router, fleet.url, MODEL), requests, durations.timeout_s))
        busy, elapsed_s = psutil.cpu_percent() / 100, time.monotonic() - began
        stack.check()
        cores = {part: (used - cpu_before_s[part]) / elapsed_s for part, used in _cpu_seconds(fleet).items()}
        if all(result.error for result in results):
            raise SetupError(f"every request failed, the first with: {results[0].error}")

        late_p99_s = percentile(sorted(result.late for result in results), 0.99)
        conditions = Conditions(
            busy, late_p99_s, _added_s(http, pool, results), cores, fleet.picker_timeouts()
        )
        decisions = []
        if fleet.admin_url:
            reply = http.get(f"{fleet.admin_url}/api/decisions", params={"limit": 1000})
            decisions = reply.raise_for_status().json()["decisions"]
    answers = measured_answers(results, durations.timeout_s)
    predictions = measured_predictions(decisions, durations.warm_up_s)
    return Run(case, router, durations, conditions, answers, predictions)


async def _send(target: Target, requests: Sequence[PlannedRequest], timeout_s: float) -> list[Result]:
    results: list[Result] = []
    async with Client(target, timeout_s) as client:
        await client.play(requests, time.perf_counter(), results.append)
    return results


def _cpu_seconds(fleet: Fleet) -> dict[str, float]:
    used = {
        part: sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
        for part, pids in fleet.pids.items()
    }
    return used | {"client": time.process_time()}


def _added_s(http: httpx.Client, pool: Pool, results: Sequence[Result]) -> float | None:
    """The mean time that Envoy, the picker, tokenizing and a busy machine added to the pods' own TTFT."""
    ttfts_s = [result.sample.ttft for result in results if result.sample.ttft is not None]
    if len(ttfts_s) < len(results):
        return None
    pages = [Samples(http.get(f"http://{LOOPBACK}:{port}/metrics").text) for port in pool.ports]
    in_pods_s = sum(page.value(name) or 0 for page in pages for name in _POD_TTFT_SUMS)
    return fmean(ttfts_s) - in_pods_s / len(results)
