"""Simulated servers with data-parallel ranks and a host tier, behind the picker and Envoy."""

import httpx
import pytest

from epp.admin.client import ask
from epp.tools.testbed.process import free_port
from epp.tools.testbed.samples import Samples
from epp.tools.testbed.stack import Stack
from epp.tools.testbed.wait import until

TOKENS = 600
"""Of a first turn. A rank's device holds three, and its host tier all that are sent here."""


@pytest.fixture(scope="module")
def site():
    with Stack() as stack, httpx.Client(timeout=60, trust_env=False) as http:
        sizes = "--kv-tokens=2048", "--host-tokens=32768"
        servers, admin = stack.servers(2, "--speed=inf", "--data-parallel-size=2", *sizes), free_port()
        gateway = stack.envoy(stack.picker(servers.addresses, f"--admin-port={admin}"))
        until(lambda: len(ask(admin, "pool")["endpoints"]) == 4, "an endpoint for each rank")

        def send(name, tokens, **headers):
            body = {"model": "m", "prompt": "".join(f" {name}{k}" for k in range(tokens)), "max_tokens": 1}
            return http.post(f"{gateway.url}/v1/completions", json=body, headers=headers)

        def counters(name):
            pages = [Samples(http.get(f"http://{address}/metrics").text) for address in servers.addresses]
            return [page.value(name, engine=rank) for page in pages for rank in "01"]

        yield send, counters, admin


def test_each_follow_up_finds_its_rank_though_its_device_has_evicted_it(site):
    send, counters, admin = site
    asked = [f"t{talk}x" for talk in range(16)]
    for name in asked:
        send(name, TOKENS).raise_for_status()
    for name in asked:
        reply = send(name, TOKENS + 50).raise_for_status()
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == TOKENS // 16 * 16
        decision = ask(admin, f"decisions/{reply.headers['x-request-id']}")
        # These servers take no time, so their timings may suggest that hits are not real, until usage confirms them.
        trust = decision["profiles"][0]["candidates"][0]["facts"].get("cache_trust", 1)
        assert decision["cached_tokens"]["predicted"] == pytest.approx(trust * TOKENS, rel=0.15)
    assert sum(counters("vllm:external_prefix_cache_hits_total")) > 3 * TOKENS


def test_a_client_may_name_a_rank_itself(site):
    send, counters, _ = site
    before = counters("vllm:prompt_tokens_total")
    for talk in range(4):
        send(f"c{talk}x", 100, **{"x-data-parallel-rank": "1"}).raise_for_status()
    added = [now - then for now, then in zip(counters("vllm:prompt_tokens_total"), before, strict=True)]
    assert (sum(added[0::2]), sum(added[1::2])) == (0, 400)
    refused = send("c", 100, **{"x-data-parallel-rank": "2"})
    assert refused.status_code == 400 and "no data-parallel rank 2" in refused.text
