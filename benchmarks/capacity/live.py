"""The whole path over HTTP: Envoy and the picker in front of `epp sim-server`, with figures that the fit is not told."""

import asyncio
from time import perf_counter

import uvloop
import yaml

from benchmarks.capacity.engine import finish_trace
from benchmarks.capacity.virtual import GROWTH, a_quarter_smaller, calibrate_and_plan
from epp.tools.bench.client import Client, Target
from epp.tools.bench.plan import PlannedRequest
from epp.tools.sim.stats import attainment
from epp.tools.sim.workloads import generate
from epp.tools.testbed.stack import Stack

_ENGINE = {
    "base": 0.03,
    "prefill": 700e-6,
    "attention": 40e-9,
    "decode": 1e-3,
    "read": 500e-9,
    "kv_tokens": 60_000,
}
_RATE = 8
_RECORDED_REPLICAS = 5
_LIMITS = 2, 0.12
_LENGTH_SCALE = 0.07
_WARM_UP_SHARE = 0.15


def check(directory, seconds, seed):
    """Returns the fit, the planned replicas, and the share in limits with those and with a quarter fewer."""
    engine, trace = directory / "true.yaml", directory / "live.jsonl"
    engine.write_text(yaml.safe_dump(_ENGINE))

    def start(stack, replicas, *flags):
        servers = stack.servers(replicas, "--engine", engine, "--stream-interval=4")
        picker = stack.picker(servers.addresses, "--drain-delay=0s", *flags)
        return picker, stack.envoy(picker).url

    with Stack() as stack:
        picker, url = start(stack, _RECORDED_REPLICAS, f"--record-trace={trace}")
        uvloop.run(_in_limits([url], _RATE, seconds, seed))
        finish_trace(picker)
    fit, plan = calibrate_and_plan(trace, *_LIMITS)
    with Stack() as stack:
        urls = [start(stack, size)[1] for size in (plan["replicas"], a_quarter_smaller(plan["replicas"]))]
        return fit, plan["replicas"], uvloop.run(_in_limits(urls, GROWTH * _RATE, seconds, seed + 1000))


async def _in_limits(urls, rate, seconds, seed):
    """Sends the same requests to each URL, side by side."""
    jobs = generate("prefill-heavy", seed, count=round(rate * seconds), scale=_LENGTH_SCALE).jobs
    planned = [PlannedRequest(job.at / rate, 0, job.prompt, job.output_tokens) for job in jobs]

    async def share(url):
        results = []
        async with Client(Target(url, url, "simulated", simulated=True), 120) as client:
            await client.play(planned, perf_counter(), results.append)
        samples = sorted((result.sample for result in results), key=lambda sample: sample.sent)
        return attainment(samples[int(len(samples) * _WARM_UP_SHARE) :], *_LIMITS)

    return await asyncio.gather(*map(share, urls))
