"""Autoscaling on `epp_needed_replicas`, against scaling on queue length and on open requests.

The scaler acts as KEDA and its HPA do, and pods take three minutes to start. Every signal has the same rule for
going to zero and waking. The rivals are tuned for each case, and ours runs as `config/autoscaling` ships it.
"""

import logging
import math
import sys
from collections import deque
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import yaml

from benchmarks.routing.lab import ENGINE, show
from epp.telemetry.demand import Demand
from epp.tools.sim.engine import ENGINES
from epp.tools.sim.policies import POLICIES
from epp.tools.sim.simulation import Setup, Simulation
from epp.tools.sim.stats import attainment
from epp.tools.sim.workloads import WORKLOADS, PromptWriter, poisson, unique

_SCALED_OBJECT = Path(__file__).parents[2] / "config/autoscaling/keda.yaml"
_START_S, _SYNC_S, _TOLERANCE, _MAX_PODS = 180, 15, 0.1, 8
_LOAD = [(0, 0.5), (4, 0.5), (19, 4), (27, 4), (35, 1), (40, 1), (40, 0), (54, 0), (54, 0.3), (60, 0.3)]
"""Minutes, and the load then in busy pods. It changes evenly in between."""
_TUNING_SEED = 0


class Case(NamedTuple):
    engine: object
    requests: object
    rate: float
    """Requests a second that make one pod busy."""
    limits: tuple[float, float]
    open_requests: tuple[float, ...]
    """The thresholds to try for that signal."""


def _built_in(name, open_requests):
    recipe = WORKLOADS[name]
    return Case(
        ENGINE, lambda w: recipe.requests(w, 4), recipe.rate, (recipe.ttft_limit, 0.05), open_requests
    )


CASES = {
    "prefill-heavy": _built_in("prefill-heavy", (1.5, 2, 3)),
    "agent-sessions": _built_in("agent-sessions", (4, 6, 9)),
    "slots": Case(
        ENGINES["inference-sim"], lambda w: unique(w, (400, 0.8), (40, 0.5)), 0.45, (2.0, 0.3), (2, 3, 4)
    ),
}


class Scaler(NamedTuple):
    signal: str
    threshold: float
    """The signal's target for each pod."""
    down_window_s: float

    def __str__(self):
        return f"{self.signal} at {self.threshold:g}, {self.down_window_s:g} s"


def shipped():
    """The shipped scaler, and the idle seconds after which it goes to zero."""
    spec = yaml.safe_load(_SCALED_OBJECT.read_text())["spec"]
    down = spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]["scaleDown"]
    threshold = float(spec["triggers"][0]["metadata"]["threshold"])
    return Scaler("needed", threshold, down["stabilizationWindowSeconds"]), spec["cooldownPeriod"]


class ScaledPool(Simulation):
    """Begins with one pod. A pod is paid for from its creation until its last request has ended."""

    def __init__(self, engine, scaler, seed):
        contender = POLICIES["default"]
        super().__init__(contender.adapt(Setup([engine] * _MAX_PODS)), contender.build, seed)
        self.store.subscribe(demand := Demand(self.routers[0]))
        self.demand, self.scaler, self.cooldown_s = demand, scaler, shipped()[1]
        self.pod_seconds = self.active_at = 0.0
        self.starting = []
        """When each pod that is not ready yet will be."""
        self.readings, self.advice = deque([0.0], maxlen=12), deque()
        self._resize(1)
        for at in range(0, 60 * _LOAD[-1][0], 5):
            self.call_at(at, self._tick, None)

    def _tick(self, _):
        """Prometheus scrapes every 5 s. The scaler sees the scrapes before this one."""
        self._refresh()
        while self.starting and self.starting[0] <= self.now:
            self.starting.pop(0)
            self._add_server(min(set(range(_MAX_PODS)) - self._members.keys()), self.now)
            self._publish()
        if self.now % _SYNC_S == 0:
            self._resize(self._desired())
        if needed := self.demand.needed_replicas():
            self.active_at = self.now
        waiting = sum(e.metrics.waiting or 0 for e in self.store.endpoints)
        inflight = sum(e.inflight for e in self.store.endpoints)
        self.readings.append({"needed": needed, "queue": waiting, "open": inflight}[self.scaler.signal])
        running = {*self._members.values(), *(server for server in self.servers.values() if server.open)}
        self.pod_seconds += 5 * (len(running) + len(self.starting))

    def _desired(self):
        if self.now - self.active_at > self.cooldown_s:
            self.advice.clear()
            return 0
        pods = len(self._members) + len(self.starting)
        # A rival's gauge jumps about, so it gets the mean of a minute, as ours has built in.
        value = self.readings[-1] if self.scaler.signal == "needed" else fmean(self.readings)
        wanted = value / self.scaler.threshold
        self.advice.append((self.now, pods if abs(wanted - pods) <= _TOLERANCE * pods else math.ceil(wanted)))
        while self.advice[0][0] < self.now - self.scaler.down_window_s:
            self.advice.popleft()
        kept = min(pods, max(count for _, count in self.advice))
        return max(1, kept, min(self.advice[-1][1], max(2 * pods, pods + 4), _MAX_PODS))

    def _resize(self, pods):
        """As a ReplicaSet does, removes pods that are not ready first, and then the newest."""
        self.starting += [self.now + _START_S] * (pods - len(self._members) - len(self.starting))
        del self.starting[max(0, pods - len(self._members)) :]
        while len(self._members) > pods:
            self._members.popitem()
            self._publish()


def jobs_of(name, seed):
    """Poisson arrivals at the changing rate. Each job's time is in seconds."""
    case, writer = CASES[name], PromptWriter(f"{name}/{seed}")
    rates = [
        case.rate * (low + (high - low) * second / (60 * (end - start)))
        for (start, low), (end, high) in pairwise(_LOAD)
        for second in range(60 * (end - start))
    ]
    even = deque(poisson(case.requests(writer), int(1.1 * sum(rates)), writer.rng))
    jobs, before = [], 0.0
    for second, rate in enumerate(rates):
        while even and even[0].at < before + rate:
            job = even.popleft()
            jobs.append(replace(job, at=second + (job.at - before) / rate))
        before += rate
    return jobs


def outcome(name, scaler, seed, jobs):
    """The hours of pods, and the share of requests within the limits. A refused request is outside them."""
    pool = ScaledPool(CASES[name].engine, scaler, seed)
    samples = pool.run(jobs, 1)
    hours, share = pool.pod_seconds / 3600, attainment(samples, *CASES[name].limits)
    print(f"{name}, {scaler}, seed {seed}: {hours:.2f} pod-hours, {share:.1%} in limits", file=sys.stderr)
    return hours, share


def _tuned(name, scalers, ours, jobs):
    """The cheapest that keeps as many requests in limits as ours does, or else the one that keeps the most."""
    results = {scaler: outcome(name, scaler, _TUNING_SEED, jobs) for scaler in scalers}
    return min(results, key=lambda scaler: (-min(results[scaler][1], ours), results[scaler][0]))


def against_queue_length(lab):
    # Requests are refused while the pool wakes, and each would be logged.
    logging.getLogger(Simulation.__module__).setLevel(logging.ERROR)
    rows, met, ours = [], True, shipped()[0]
    for name, case in CASES.items():
        jobs = jobs_of(name, _TUNING_SEED)
        _, in_limits = outcome(name, ours, _TUNING_SEED, jobs)
        queues = [Scaler("queue", *each) for each in product((0.02, 0.1, 1, 5), (120, 600))]
        opens = [Scaler("open", threshold, ours.down_window_s) for threshold in case.open_requests]
        scalers = [ours, *(_tuned(name, rivals, in_limits, jobs) for rivals in (queues, opens))]
        fresh = {seed: jobs_of(name, seed) for seed in lab.seeds}
        means = []
        for scaler in scalers:
            runs = [outcome(name, scaler, seed, jobs) for seed, jobs in fresh.items()]
            hours, share = map(fmean, zip(*runs, strict=True))
            means.append((hours, share))
            rows.append([name, str(scaler), hours, f"{share:.1%}"])
        (our_hours, our_share), (queue_hours, queue_share), _ = means
        # Queue length must not be better on both counts.
        met &= our_hours < queue_hours or our_share > queue_share
    show("Autoscaling, simulated", ["Case", "Signal, target and window", "Pod-hours", "In limits"], rows)
    return met
