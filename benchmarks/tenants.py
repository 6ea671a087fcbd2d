"""Quotas: the rate that two replicas allow a tenant, and the memory that many tenants take. Engines are simulated."""

import argparse
import asyncio
import json
import time
import tracemalloc
from random import Random

import httpx

from epp.config import build_router
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Request, Usage
from epp.telemetry.metrics import Telemetry
from epp.telemetry.tenants import TenantUsage
from epp.testkit import config
from epp.tools.testbed.stack import Stack
from epp.tools.testbed.valkey import Valkey

TOKENS_PER_MINUTE = 120_000
_QUOTAS = {"default": {"tokensPerMinute": TOKENS_PER_MINUTE}, "burst": "2s"}
CONFIG = config("cost-scorer", {"type": "tenant-quotas", "parameters": _QUOTAS})


async def allowed_rate(url: str, tenant: str, seconds: float, seed: int) -> str:
    """Sends 16 streams a second, whatever the answers. The tokens are those that the engines report."""
    rng, served, sent = Random(seed), [], []

    async def ask(http: httpx.AsyncClient) -> None:
        began = time.monotonic()
        body = {"model": "m", "prompt": rng.randbytes(rng.randrange(200, 4000)).hex(), "stream": True}
        body |= {"max_tokens": rng.randrange(5, 60), "stream_options": {"include_usage": True}}
        reply = await http.post("/v1/completions", json=body)
        if reply.status_code != 429:
            event = reply.raise_for_status().text.split("data: ")[-2]
            served.append((began, json.loads(event)["usage"]["total_tokens"]))

    headers = {"x-gateway-inference-fairness-id": tenant}
    async with httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=60) as http:
        start = time.monotonic() + 5
        while time.monotonic() < start + seconds:
            sent.append(asyncio.create_task(ask(http)))
            await asyncio.sleep(rng.expovariate(16))
        await asyncio.gather(*sent)
    # The first seconds spend the burst.
    rate = sum(tokens for began, tokens in served if began >= start) / seconds * 60
    return f"{rate / TOKENS_PER_MINUTE:.3f} of the quota; {len(served)} of {len(sent)} requests served"


def rates(seconds: float, seed: int) -> None:
    with Stack() as stack, Valkey() as store:
        servers = stack.servers(2, "--speed=5")
        flags = "--config-text", CONFIG, f"--shared-state-url={store.url}"
        url = stack.envoy(*(stack.picker(servers.addresses, *flags) for _ in range(2))).url
        print("Two replicas that share state:", asyncio.run(allowed_rate(url, "a", seconds, seed)))
        store.stop()
        print("With the store down:", asyncio.run(allowed_rate(url, "b", seconds, seed)))


def memory(tenants: int) -> None:
    store, usage = Datastore(), TenantUsage()
    store.set_endpoints([Endpoint("pod", "127.0.0.1", 1)])
    telemetry = Telemetry(store, time.monotonic, schemes=["gie", "llm-d"], staleness=2)
    telemetry.supply({"tenant_tokens": usage.samples})
    router = build_router(store, time.monotonic, Random(0), CONFIG, observers=[telemetry, usage]).router
    tracemalloc.start()
    for i in range(tenants):
        request = Request(api="chat", model="m", body_bytes=9, prompts=[b"Hello"], fairness_id=f"tenant-{i}")
        booking = router.place(request)
        assert isinstance(booking, Booking)
        booking.release(complete=True, usage=Usage(100, 10, 0))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    print(
        f"{tenants} tenants: {held / 2**20:.1f} MiB held, {len(telemetry.render()) / 2**20:.1f} MiB of metrics"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tenants", description=__doc__)
    parser.add_argument("--seconds", type=float, default=40, help="of each of the two live runs")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tenants", type=int, default=10_000)
    args = parser.parse_args()
    rates(args.seconds, args.seed)
    memory(args.tenants)


if __name__ == "__main__":
    main()
