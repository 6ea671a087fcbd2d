"""The queue under stress: late metrics, thousands of waiters, several models, and tenants with weights."""

from collections import Counter, deque
from itertools import count

import pytest

from epp.core.types import Endpoint
from epp.plugins.flow.fairness import TokenFairness
from tests.support.flow import Pool, flow_config

SHARING = ["round-robin-fairness-policy", "token-fairness-policy"]


def fair(policy, size=1, limit=1, **section):
    band = {"fairnessPolicyRef": policy}
    return Pool(flow_config(policy, limit=limit, defaultPriorityBand=band, **section), size)


def serving(pool, *lists):
    """Gives each endpoint a list of models, with its base model first."""
    for endpoint, names in zip(pool.store.endpoints, lists, strict=True):
        endpoint.models = {name: {"id": name} for name in names.split()}
    return pool


def loads(pool):
    return [endpoint.inflight for endpoint in pool.store.endpoints]


# Late metrics


def full_pool():
    """Two pods that each run 4 requests and queue 5, with 464 more in the picker."""
    pool = Pool(flow_config(limit=None, defaultRequestTTL="0s"), size=2)
    for number in range(482):
        pool.send(number)
    pool.wait(0.01)
    for booking in [b for e in pool.store.endpoints for b in pool.open if b.lease.endpoint is e][:8]:
        booking.first_token()
    pool.wait(0.01)
    pool.scrape(running=4, waiting=5, kv_usage=0.5)
    assert len(pool.sent) == 18
    return pool


@pytest.mark.parametrize("pauses_s", [[0.3], [60], [0.3, 60]])
def test_a_pause_of_the_picker_lets_nothing_go(pauses_s):
    pool = full_pool()
    for pause_s in pauses_s:
        pool.now += pause_s
        pool.wait(0)
    assert len(pool.flow.waiting) == 464


def test_while_metrics_are_late_the_pods_stay_as_busy_as_they_were():
    pool = full_pool()
    pool.wait(1)
    for _ in range(100):
        pool.finish()
        assert 16 <= sum(loads(pool)) <= 18


def test_each_scrape_renews_the_grace():
    pool = full_pool()
    for _ in range(5):
        pool.wait(4)
        pool.scrape(running=4, waiting=5)
    assert len(pool.sent) == 18


# Bounded steps


ENDINGS = {
    "room": lambda pool: pool.resize(1),
    "expiry": lambda pool: pool.wait(60),
    "shutdown": lambda pool: pool.flow.close(),
    "gate off": lambda pool: pool.reload(flow_config(gate=False)),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_waits_end_a_few_at_a_time_and_clients_that_left_cost_no_pick(ending):
    pool, turns = fair("token-fairness-policy", size=0, limit=1000), deque()
    pool.flow.call_soon = turns.append
    tickets = [pool.send(number, tenant=str(number)) for number in range(100)]
    ENDINGS[ending](pool)
    for _ in range(20):
        pool.flow.dispatch()
    assert (len(pool.flow.waiting), len(turns)) == (92, 1)
    for ticket in tickets[50:]:
        pool.flow.cancel(ticket)
    while turns:
        before = len(pool.flow.waiting)
        turns.popleft()()
        assert before - len(pool.flow.waiting) <= 8
    assert [*pool.sent, *pool.refused] == list(range(50))


@pytest.mark.parametrize("remembered", [10_000, 100])
def test_a_dispatch_asks_about_few_tenants_however_many_wait(monkeypatch, remembered):
    monkeypatch.setattr("epp.plugins.flow.fairness.MAX_TENANTS", remembered)
    pool, asked = fair("token-fairness-policy"), []
    for number in range(1000):
        pool.send(number, tenant=str(number % 500))
    due = TokenFairness.due
    monkeypatch.setattr(TokenFairness, "due", lambda *arguments: asked.append(1) or due(*arguments))
    pool.finish(100, output_tokens=10)
    assert len(pool.sent) == 101
    assert len(asked) <= 300


def test_a_policy_whose_answers_always_rise_cannot_hold_the_loop(monkeypatch):
    pool, answers = fair("token-fairness-policy"), count()
    monkeypatch.setattr(TokenFairness, "due", lambda *arguments: next(answers))
    for number in range(500):
        pool.send(number, tenant=str(number))
    before = next(answers)
    pool.finish()
    assert len(pool.sent) == 2
    assert next(answers) - before < 100


# Models


def test_a_request_for_an_idle_model_goes_at_once_and_a_rush_overfills_no_pod():
    pool = serving(Pool(flow_config(limit=4), size=4), "a", "a", "b", "b")
    for _ in range(200):
        pool.send("a", priority=1, model="a")
    assert pool.send("b", priority=-1, model="b") is None
    assert (sum(loads(pool)[:2]), sum(loads(pool)[2:])) == (8, 1)


def test_a_request_waits_only_for_the_endpoints_of_its_subset_hint():
    pool = Pool(flow_config(limit=2), size=2)
    first, second = (frozenset([e.address]) for e in pool.store.endpoints)
    for subset in [first] * 10 + [second]:
        pool.send("x", subset=subset)
    assert loads(pool) == [2, 1]


def test_a_hint_that_names_no_endpoint_is_refused():
    pool = Pool(flow_config())
    pool.send("lost", subset=frozenset(["127.0.0.9:1"]))
    assert pool.refused == {"lost": (503, "rejected-no-endpoints")}


def test_requests_with_a_choice_keep_off_the_pod_that_an_adapter_waits_for():
    pool = serving(Pool(flow_config(limit=2), size=3), "base sql", "base", "base")
    for _ in range(3):
        pool.send("sql", model="sql")
    for _ in range(10):
        pool.send("base", model="base")
    assert (loads(pool)[0], sum(loads(pool))) == (2, 6)
    assert pool.open[-1].decision.excluded == [("held-for-queue", [pool.store.endpoints[0]])]
    pool.finish()
    assert pool.sent[-1] == "sql"


def test_a_long_wait_for_an_adapter_spills_to_pods_that_could_load_it():
    pool = serving(Pool(flow_config(limit=4), size=2), "base sql", "base")
    for _ in range(80):
        pool.send("sql", model="sql")
    assert sum(loads(pool)) == 8
    assert loads(pool)[1] > 0


def test_a_lower_priority_does_not_take_the_room_that_a_higher_one_waits_for():
    pool = serving(Pool(flow_config(), size=2), "base sql", "base")
    pool.store.endpoints[1].inflight = 2
    assert pool.send("high", priority=1, model="base")
    assert pool.send("low", model="sql")


def test_a_new_pod_takes_the_requests_for_its_model_that_were_waiting():
    pool = serving(Pool(flow_config(), size=2), "a", "b")
    for model in "aaabbb":
        pool.send(model, model=model)
    new = Endpoint("new", "127.0.0.1", 9, models={"b": {}})
    pool.store.set_endpoints([*pool.store.endpoints, new])
    assert pool.sent == ["a", "b", "b"]


def test_made_up_model_names_fill_a_bounded_number_of_lanes_and_hold_up_no_other_model():
    pool = serving(Pool(flow_config(), size=2), "a", "b")
    pool.store.endpoints[0].inflight = 2
    for number in range(300):
        pool.send(number, model=f"a{number}")
    assert len(pool.flow.bands[0].lanes) == 65
    assert pool.send("b", model="b") is None


# Weights


@pytest.mark.parametrize("policy", SHARING)
def test_tenants_are_served_by_weight_across_adapters(policy):
    pool = serving(fair(policy), "base x y z")
    for _ in range(200):
        pool.send("heavy", tenant="heavy", weight=3, model="base")
        for adapter in "xyz":
            pool.send("light", tenant="light", model=adapter)
    pool.finish(199, output_tokens=20)
    assert Counter(pool.sent)["heavy"] == pytest.approx(150, abs=2)


@pytest.mark.parametrize("policy", SHARING)
def test_a_tenant_that_floods_a_full_queue_gets_only_its_share(policy):
    pool = fair(policy, maxRequests=20)
    for _ in range(200):
        for tenant in ["flood"] * 9 + ["calm"]:
            pool.send(tenant, tenant=tenant)
        pool.finish()
    assert Counter(pool.sent[-100:]) == {"flood": 50, "calm": 50}


def test_use_of_one_model_is_not_held_against_a_tenant_on_another():
    pool = serving(fair("token-fairness-policy", size=2), "a", "b")
    for tenant in ["both", "only-a"] * 20:
        pool.send(tenant, tenant=tenant, model="a")
    for _ in range(50):
        pool.send("b", tenant="both", model="b")
        pool.open.pop().release(complete=True)
    pool.finish(20)
    assert Counter(pool.sent[-20:]) == {"both": 10, "only-a": 10}
