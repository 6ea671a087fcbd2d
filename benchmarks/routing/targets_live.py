"""Targets and splitting on engines that we did not write: llm-d-inference-sim, behind llm-d's routing sidecar.

All fleets run at once, on the same requests, so a busy machine slows them alike.
"""

import asyncio
import os
import time
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import httpx

from benchmarks.peers.engines import ENGINES, MODEL, PODS
from benchmarks.peers.workloads import WARM_UP, WORKLOADS, Durations
from benchmarks.routing.lab import show
from epp.testkit import config
from epp.tools.bench.client import Client, Target
from epp.tools.sim.stats import attainment, percentile
from epp.tools.testbed.isolation import require_loopback_only
from epp.tools.testbed.process import LOOPBACK, free_port, listening
from epp.tools.testbed.samples import Samples
from epp.tools.testbed.stack import Stack

_ENGINE = ENGINES["steep"]
_WORKLOADS = "chat", "unique"
_DURATIONS = Durations(warm_up_s=20, stage_s=35)
_LIMITS_S = 2.0, 0.25
_HEADERS = {"x-slo-ttft-ms": f"{1000 * _LIMITS_S[0]:g}", "x-slo-tpot-ms": f"{1000 * _LIMITS_S[1]:g}"}
_GO_ENV = {"PATH": os.defpath, "GOMAXPROCS": "1", "GOGC": "400"}
_POLICIES = {
    "no targets": ("cost-scorer", [None] * PODS),
    "targets": ("cost-scorer", [None] * PODS),
    "split": ("cost-split-handler", [None] * PODS),
    "split, fixed roles": ("cost-split-handler", ["prefill"] + ["decode"] * (PODS - 1)),
}
"""Each with its scorer and its pods' roles."""
_MOST_LOST = 0.05
_MAX_CLIENT_DELAY_S = 0.1


@dataclass
class _Fleet:
    workload: str
    policy: str
    url: str
    picker_port: int
    engine_ports: list[int]


def _start(stack, lab, workload, policy):
    scorer, roles = _POLICIES[policy]
    engine_ports, endpoints = [], []
    for role in roles:
        engine_ports.append(port := free_port())
        argv = [lab.sim, f"--port={port}", "--zmq-endpoint=", "--kv-cache-transfer-time-per-token=10us"]
        env = _GO_ENV | {"POD_IP": f"{LOOPBACK}:{port}"}
        stack.run("the simulator", [*argv, *_ENGINE.flags()], partial(listening, port), env)
        if scorer == "cost-split-handler":
            argv = [lab.sidecar, f"--model-server-port={port}", f"--port={(port := free_port())}"]
            stack.run("the sidecar", [*argv, "--secure-proxy=false"], partial(listening, port), _GO_ENV)
        labels = f"{{llm-d.ai/role: {role}}}" if role else "{}"
        endpoints.append(f"- {{name: pod-{port}, address: {LOOPBACK}, port: {port}, labels: {labels}}}\n")
    (path := stack.directory / f"{port}.yaml").write_text("".join(["endpoints:\n", *endpoints]))
    flags = f"--endpoints-file={path}", f"--config-text={config(scorer)}"
    picker = stack.picker([], *flags, env={"PATH": os.defpath})
    return _Fleet(workload, policy, stack.envoy(picker).url, picker.metrics_port, engine_ports)


async def _play(fleets, seed):
    plans = {f.workload: WORKLOADS[f.workload].requests(_ENGINE, seed, _DURATIONS) for f in fleets}
    start = time.perf_counter() + 1

    async def play(fleet):
        results, headers = [], {} if fleet.policy == "no targets" else _HEADERS
        async with Client(
            Target(fleet.policy, fleet.url, MODEL, headers=headers), _DURATIONS.timeout_s
        ) as client:
            await client.play(plans[fleet.workload], start, results.append)
        return results

    return await asyncio.gather(*map(play, fleets))


def _page(port):
    return Samples(httpx.get(f"http://{LOOPBACK}:{port}/metrics", trust_env=False, timeout=30).text)


def _counts(fleet, results):
    """The picker's own counts of met targets and of splits, and the extra requests that the engines served."""
    page = _page(fleet.picker_port)
    met = page.value("epp_slo_requests_total", result="met") or 0
    splits = page.value("llm_d_epp_disagg_decision_total", decision_type="prefill-decode") or 0
    served = sum(_page(port).value("vllm:request_success_total") or 0 for port in fleet.engine_ports)
    return int(met), int(splits), int(served) - len(results)


def on_inference_sim(lab):
    if not lab.sim:
        print("\nWithout --sim, targets are not tried on llm-d-inference-sim.")
        return None
    require_loopback_only()
    policies = [name for name, (scorer, _) in _POLICIES.items() if lab.sidecar or scorer == "cost-scorer"]
    rows, met, before = [], True, 0.0
    with Stack() as stack:
        fleets = [_start(stack, lab, workload, policy) for workload in _WORKLOADS for policy in policies]
        played = asyncio.run(_play(fleets, lab.seeds[0]))
        stack.check()
        for fleet, results in zip(fleets, played, strict=True):
            samples = [result.sample for result in results if result.stage != WARM_UP]
            in_time, errors = attainment(samples, *_LIMITS_S), sum(bool(result.error) for result in results)
            before = in_time if fleet.policy == "no targets" else before
            counted, splits, prefills = _counts(fleet, results)
            seen = sum(result.sample.meets(*_LIMITS_S) for result in results)
            latency_s = fmean(sample.ended - sample.sent for sample in samples if sample.ended)
            figures = [f"{in_time:.1%}", latency_s, errors, f"{counted} / {seen}", f"{splits} / {prefills}"]
            rows.append([fleet.workload, fleet.policy, len(results), *figures])
            # Fixed roles make another pool, so that fleet only has to work.
            met &= splits > 0 if "fixed" in fleet.policy else in_time >= before - _MOST_LOST
            met &= splits == prefills and not errors
    header = ["Workload", "Policy", "Requests", "In time", "Mean latency, s", "Errors"]
    show("On llm-d-inference-sim", [*header, "Met: picker / client", "Split: picker / engines"], rows)
    delay_s = percentile(sorted(result.late for results in played for result in results), 0.99)
    if delay_s > _MAX_CLIENT_DELAY_S:
        print(f"The machine was too busy: one request in 100 left over {delay_s:.2f} s late.")
    return met and delay_s <= _MAX_CLIENT_DELAY_S
