"""Real Envoy, pickers and Valkey under streaming load. Only the model servers are simulated."""

import asyncio
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from statistics import fmean

import psutil

from benchmarks.replicas.simulated import COLUMNS, beside
from epp.core.errors import SetupError
from epp.tools.bench.client import Client, Result, Target
from epp.tools.bench.plan import PlannedRequest
from epp.tools.sim.report import Table
from epp.tools.sim.stats import summarize
from epp.tools.sim.workloads import PromptWriter, generate, poisson, shared
from epp.tools.testbed.replica_set import ReplicaSet

_SERVERS = 4
_SERVER_FLAGS = ("--block-tokens=512", "--stream-interval=32")
_STAGGER = 0.037
_TURN = 20.0
_ROUTED = "inference_objective_request_total"
_ANSWERED = "inference_objective_output_tokens_count"
_REMOTE = "epp_sharing_remote_requests"


@dataclass(frozen=True, slots=True)
class Load:
    seconds: float
    speed: float
    """How many times faster than real time the model servers run."""
    seed: int

    def rig(self, stack: ExitStack, pickers: int, sharing: bool) -> ReplicaSet:
        return stack.enter_context(
            ReplicaSet(pickers, sharing, _SERVERS, f"--speed={self.speed}", *_SERVER_FLAGS)
        )

    def requests(self) -> list[PlannedRequest]:
        rate = _SERVERS * self.speed
        jobs = generate("agent-sessions", self.seed, count=int(rate * self.seconds), replicas=_SERVERS).jobs
        return [PlannedRequest(job.at / rate, 0, job.prompt, job.output_tokens) for job in jobs]


def play(
    rigs: Sequence[ReplicaSet],
    requests: Sequence[PlannedRequest],
    actions: Sequence[tuple[float, Callable[[], object]]] = (),
) -> list[list[Result]]:
    """Sends every rig the same requests, at the same time. Each action runs in a thread, at its time."""

    async def send(rig: ReplicaSet, start: float) -> list[Result]:
        results: list[Result] = []
        async with Client(Target("rig", rig.url, "model", simulated=True), 120) as client:
            await client.play(requests, start, results.append)
        return sorted(results, key=lambda result: result.sample.sent)

    async def act(at: float, action: Callable[[], object]) -> None:
        await asyncio.sleep(at)
        await asyncio.to_thread(action)

    async def run() -> list[list[Result]]:
        start = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            sends = [group.create_task(send(rig, start + _STAGGER * i)) for i, rig in enumerate(rigs)]
            for at, action in actions:
                group.create_task(act(at, action))
        return [task.result() for task in sends]

    return asyncio.run(run())


def _failed(results: Sequence[Result]) -> int:
    return sum(result.error is not None for result in results)


def _table(title: str, runs: Mapping[str, Sequence[Result]], share: tuple[float, float]) -> Table:
    """Failures are counted over the whole run, and the rest over that `share` of it."""
    figures = {}
    for name, results in runs.items():
        first, last = (int(len(results) * part) for part in share)
        summary = summarize([result.sample for result in results[first:last]], 1, 1)
        figures[name] = summary["hit_ratio"] or 0, summary["ttft_mean"] or 0
    one = next(iter(figures.values()))
    rows = [
        [name, *beside(one, *figures[name]), f"{_failed(runs[name])} of {len(runs[name])}"] for name in runs
    ]
    return Table(title, ["Replicas", *COLUMNS, "Failed or cut"], rows)


def routing(load: Load) -> Table:
    fleets = {"1": (1, False), "1 again": (1, False), "4, sharing": (4, True), "4, alone": (4, False)}
    with ExitStack() as stack:
        results = play([load.rig(stack, *fleet) for fleet in fleets.values()], load.requests())
    return _table("Live: agent-sessions", dict(zip(fleets, results, strict=True)), (0.2, 1))


def restart(load: Load, pickers: int = 4) -> Table:
    fleets = {
        f"{pickers}, sharing, left alone": (pickers, True),
        f"{pickers}, sharing, restarted": (pickers, True),
        "1, no store, restarted": (1, False),
    }
    took: list[float] = []

    def roll(rig: ReplicaSet) -> None:
        start = time.monotonic()
        rig.roll()
        took.append(time.monotonic() - start)

    with ExitStack() as stack:
        rigs = [load.rig(stack, *fleet) for fleet in fleets.values()]
        results = play(rigs, load.requests(), [(load.seconds / 4, partial(roll, rig)) for rig in rigs[1:]])
    # Whatever a new replica has forgotten shows at each conversation's next turn.
    window = max(took) + _TURN / load.speed
    if window > load.seconds * 3 / 4:
        raise SetupError(f"the restart took {max(took):.0f} s, which outlasts the load; raise --seconds")
    title = f"Live: a rolling restart. Hits and TTFT are of the {window:.0f} s from its start"
    return _table(title, dict(zip(fleets, results, strict=True)), (1 / 4, 1 / 4 + window / load.seconds))


def kill_replica(load: Load, pickers: int = 4) -> dict[str, float]:
    found: dict[str, float] = {}

    def kill(rig: ReplicaSet) -> None:
        victim = max(rig.pickers, key=lambda picker: rig.metrics(picker).value("epp_open_streams"))
        found["its open streams"] = rig.metrics(victim).value("epp_open_streams")
        rig.remove(victim, signal.SIGKILL)
        # A survivor counts a peer for exactly as long as it holds that peer's bookings.
        peers = (pickers - 1) * (pickers - 2)
        found["seconds until its bookings were gone"] = _time(lambda: rig.total("epp_sharing_peers") == peers)

    with ExitStack() as stack:
        rig = load.rig(stack, pickers, True)
        (results,) = play([rig], load.requests(), [(load.seconds / 3, partial(kill, rig))])
        _time(lambda: rig.total(_REMOTE) == 0)
        return {
            "requests": len(results),
            "failed or cut": _failed(results),
            "failed or cut on other replicas": rig.total(_ROUTED) - rig.total(_ANSWERED),
        } | found


def kill_store(load: Load, pickers: int = 4) -> dict[str, float]:
    found: dict[str, float] = {}

    def kill(rig: ReplicaSet) -> None:
        assert rig.store is not None
        rig.store.stop()
        found["seconds until all said so"] = _time(lambda: rig.total("epp_sharing_up") == 0)
        time.sleep(load.seconds / 4)
        rig.store.start()
        peers = pickers * (pickers - 1)
        found["seconds to rejoin an empty store"] = _time(lambda: rig.total("epp_sharing_peers") == peers)

    with ExitStack() as stack:
        rig = load.rig(stack, pickers, True)
        (results,) = play([rig], load.requests(), [(load.seconds / 3, partial(kill, rig))])
    return {"requests": len(results), "failed or cut": _failed(results)} | found


def _time(done: Callable[[], bool]) -> float:
    start = time.monotonic()
    while not done():
        if time.monotonic() - start > 60:
            raise SetupError("the replicas did not settle within a minute")
        time.sleep(0.1)
    return round(time.monotonic() - start, 1)


def _cores(rig: ReplicaSet, rate: float, seconds: float) -> tuple[float, float]:
    """The CPU of each replica, and of the store, under short streamed requests."""
    writer = PromptWriter(f"cost/{rate}")
    jobs = poisson(shared(writer, 50, 1500, (500, 0), (8, 0)), int(rate * seconds), writer.rng)
    requests = [
        PlannedRequest(job.at * seconds / jobs[-1].at, 0, job.prompt, job.output_tokens) for job in jobs
    ]
    services = [*rig.pickers, *filter(None, [rig.store])]
    processes = [psutil.Process(service.process.pid) for service in services]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    start = time.perf_counter()
    (results,) = play([rig], requests)
    if failed := _failed(results):
        raise SetupError(f"{failed} requests failed at {rate:g} a second")
    if (late := max(result.sample.ended or 0 for result in results) - start - seconds) > seconds / 10:
        print(f"{len(rig.pickers)} replicas at {rate:g} requests/s: the machine fell {late:.1f} s behind.")
    used = [(sum(p.cpu_times()[:2]) - then) / seconds for p, then in zip(processes, before, strict=True)]
    return fmean(used[: len(rig.pickers)]), sum(used[len(rig.pickers) :])


def cost(fleets: Sequence[int], rates: Sequence[float], seconds: float) -> list[Table]:
    cores = {}
    for pickers, sharing in (1, False), *((pickers, True) for pickers in fleets):
        with ReplicaSet(pickers, sharing, _SERVERS, "--speed=50", "--block-tokens=512") as rig:
            _cores(rig, rates[0] + 1, seconds / 5)
            cores[pickers, sharing] = [_cores(rig, rate, seconds) for rate in rates]
    rows = [
        [
            f"{pickers}, {'sharing' if sharing else 'no store'}",
            *(f"{own:.3f}" for own, _ in used),
            f"{used[-1][1]:.3f}",
        ]
        for (pickers, sharing), used in cores.items()
    ]
    header = ["Replicas", *(f"{rate:g} requests/s" for rate in rates), f"Valkey at {rates[-1]:g}"]

    def slope(pickers: int) -> float:
        (low, _), (high, _) = cores[pickers, True][-2:]
        return (high - low) / (rates[-1] - rates[-2])

    # One more request in the pool costs each of n replicas `own / n + remote * (n - 1) / n`.
    own, most = slope(1), max(fleets)
    remote = (slope(most) * most - own) / (most - 1)

    def capacity(pickers: int) -> float:
        return pickers * own / (own + remote * (pickers - 1))

    knee = next(n for n in count(1) if capacity(n + 1) < 1.1 * capacity(n))
    derived = [
        ["CPU for a request of its own", f"{own * 1e6:.0f} µs"],
        ["CPU for another replica's", f"{remote * 1e6:.0f} µs"],
        *([f"Capacity of {n} against 1", f"{capacity(n):.1f}x"] for n in (2, 4, 8, 16)),
        ["One more adds under 10% from", f"{knee} replicas"],
    ]
    return [
        Table("Live: cores used by each replica", header, rows),
        Table("Derived from the slopes", ["", ""], derived),
    ]
