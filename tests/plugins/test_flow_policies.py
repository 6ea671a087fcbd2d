"""llm-d's program-aware fairness, soft ceiling and `Prefer: if-available`, against figures from their formulas."""

from collections import Counter

import pytest

from epp import testkit
from epp.plugin import Request, Route
from epp.plugin.metrics import PluginMetric
from tests.support.flow import Pool, flow_config

PROGRAMS, SOFT = "program-aware-fairness", "soft-reflective-ceiling-policy"


def programs(limit=1, **parameters):
    band = {"fairnessPolicyRef": PROGRAMS}
    section = {"defaultPriorityBand": band, "defaultRequestTTL": "0s"}
    return Pool(flow_config((PROGRAMS, parameters), limit=limit, **section))


def serve(pool, tenant, prompt_tokens, output_tokens=0):
    pool.send(tenant, tenant=tenant)
    pool.finish(prompt_tokens=prompt_tokens, output_tokens=output_tokens)


def gauge(pool, name):
    shared = (each.plugin for each in pool.router.policy.shared)
    (metric,) = (m for m in shared if isinstance(m, PluginMetric) and m.name == f"program_aware_{name}")
    return {"".join(key[1:]): value for key, value in metric.values.items()}


def first_of(pool, *tenants):
    """Queues one request for each tenant, a second apart. Returns the one that goes first."""
    pool.send("running")
    for tenant in tenants:
        pool.send(tenant, tenant=tenant)
        pool.wait(1)
    pool.finish()
    return pool.sent[-1]


@pytest.mark.parametrize(("middle_tokens", "winner"), [(320, "middle"), (380, "least")])
def test_service_and_waiting_are_weighed_four_to_one(middle_tokens, winner):
    """`least` scores 0.8, and `middle` 0.8 x (1 - S) + 0.2. So they tie at S = 0.25, which is 350 tokens."""
    pool = programs(lasHalfLifeSeconds=0)
    serve(pool, "least", 100)
    serve(pool, "middle", middle_tokens)
    serve(pool, "most", 100, output_tokens=500)
    assert first_of(pool, "middle", "most", "least") == winner


@pytest.mark.parametrize(("idle_s", "winner"), [(110, "recent"), (130, "early")])
def test_service_halves_every_minute(idle_s, winner):
    pool = programs()
    serve(pool, "early", 4000)
    pool.wait(idle_s)
    serve(pool, "recent", 1000)
    assert first_of(pool, "early", "recent") == winner


def test_a_burst_is_charged_before_any_of_it_ends():
    pool = programs(limit=10)
    pool.resize(0)
    for tenant in ["burst"] * 20 + ["other"] * 20:
        pool.send(tenant, tenant=tenant)
    pool.resize(1)
    assert Counter(pool.sent) == {"burst": 5, "other": 5}


def test_a_stream_without_usage_is_charged_by_its_size():
    pool = programs()
    pool.send("a", tenant="a", size=400)
    for _ in range(30):
        pool.open[0].count_chunk(100, 4)
    pool.open[0].release(complete=False)
    assert gauge(pool, "attained_service_tokens") == {"a": 100 + 2 * 30}


def test_the_least_served_of_many_programs_goes_first():
    pool = programs(lasWeightHeadWait=0)
    for number in range(100):
        serve(pool, str(number), 1000 - number)
    assert first_of(pool, *map(str, range(100))) == "99"


def test_waits_are_reported_and_idle_programs_are_forgotten():
    pool = programs(evictionTtlSeconds=100)
    for tenant in "abc":
        pool.send(tenant, tenant=tenant)
    for _ in range(3):
        pool.wait(1)
        pool.finish()
    assert gauge(pool, "avg_wait_time_milliseconds") == {"a": 0, "b": 1000, "c": 2000}
    assert gauge(pool, "jains_fairness_index") == {"": pytest.approx(3**2 / (3 * 5))}
    pool.wait(100)
    serve(pool, "d", 10)
    assert gauge(pool, "attained_service_tokens") == {"d": 10}


@pytest.mark.parametrize(
    ("saturation", "priority", "per_second"),
    [
        (0.59, -1, None),
        (0.66, 0, None),
        (0.99, 1, None),
        (0.66, -1, 500),
        (0.8, 0, 250),
        (0.9, -1, 111),
        (1, 1, 0),
    ],
)
def test_the_soft_ceiling_lets_one_request_go_in_s_over_1_minus_s_milliseconds(
    saturation, priority, per_second
):
    """Of three bands, the middle one is slowed from 2/3 and the lowest from 0.6. None is not slowed."""
    bands = [{"priority": each} for each in (1, 0, -1)]
    pool = Pool(flow_config(SOFT, usageLimitPolicyPluginRef=SOFT, priorityBands=bands))
    pool.router.saturation = lambda endpoints: saturation
    for number in range(200):
        pool.send(number, priority)
    pool.wait(0.2005)
    assert len(pool.sent) == (200 if per_second is None else per_second and 1 + int(0.2005 * per_second))


PREFERS = {"prefer": "respond-async, If-Available ; x=1"}
SYSTEM, DOCUMENT = "You are terse. " * 100, "A long report. " * 1000


@pytest.mark.parametrize("scorer", ["cost-scorer", "prefix-cache-scorer"])
def test_if_available_is_served_only_from_the_cache_and_a_refusal_warms_nothing(scorer):
    pool = testkit.Pool(testkit.config(scorer))
    for _ in range(2):
        error = pool.send(SYSTEM + DOCUMENT, headers=PREFERS).error
        assert error.code.status == 412
        assert "no decode worker has the requested KV cache" in str(error)
    assert not any(endpoint.inflight for endpoint in pool.endpoints)
    warmed = pool.send(SYSTEM + DOCUMENT, headers={"prefer": "not-if-available"})
    warmed.finish()
    assert pool.send(SYSTEM + DOCUMENT + "Why?", headers=PREFERS).endpoint is warmed.endpoint
    assert pool.send(SYSTEM + DOCUMENT.upper(), headers=PREFERS).error.code.status == 412


@pytest.mark.parametrize("policy", [PROGRAMS, "token-fairness-policy"])
def test_a_stream_is_charged_for_its_tokens_and_not_for_its_chunks(policy):
    pool = Pool(flow_config(policy, defaultPriorityBand={"fairnessPolicyRef": policy}))
    for tenant, chunks, tokens_in_each in ("packed", 10, 8), ("single", 40, 1):
        pool.send(tenant, tenant=tenant)
        for _ in range(chunks):
            pool.open[0].count_chunk(100, 4 * tokens_in_each)
        pool.finish()
    assert first_of(pool, "packed", "single") == "single"


def test_other_replicas_requests_are_not_charged_to_the_default_program():
    pool = programs()
    pool.router.book_remote(Request(remote_bytes=4000), Route(pool.store.endpoints)).release(complete=True)
    serve(pool, "own", 100)
    assert gauge(pool, "attained_service_tokens") == {"own": 100}
