"""Flow control, driven by hand in virtual time."""

from collections import Counter
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp.core.booking import Booking
from epp.core.errors import Rejected, SetupError
from epp.core.queue import Ticket
from epp.core.types import Request
from epp.telemetry.metrics import Telemetry
from tests.support.flow import GIE, Pool, flow_config
from tests.support.routing import route
from tests.support.stack import Samples


def test_with_room_nothing_waits_and_no_timer_runs():
    pool = Pool(flow_config(limit=2))
    assert (pool.send("a"), pool.send("b", -1), pool.sent, pool.alarms) == (None, None, ["a", "b"], [])


def test_a_result_that_comes_at_once_is_returned_and_not_called_back():
    router, called = Pool(flow_config(maxRequests=1)).router, []
    results = [router.submit(Request(body_bytes=1), called.append) for _ in range(3)]
    assert ([type(result) for result in results], called) == ([Booking, Ticket, Rejected], [])
    results[0].release(complete=True)
    assert [booking.request for booking in called] == [results[1].request]


def test_a_request_that_is_not_inference_skips_the_queue():
    pool = Pool(flow_config())
    pool.send("running")
    assert pool.send("waiting")
    assert isinstance(pool.router.submit(Request(path="/v1/models"), None), Booking)


def test_an_ejected_endpoint_is_no_room_for_the_queue():
    pool = Pool(flow_config(), size=2)
    failing, healthy = pool.store.endpoints
    for _ in range(3):
        booking = route(pool.router, Request(body_bytes=1, subset=frozenset([failing.address])))
        booking.respond(500)
        booking.release(complete=True)
    pool.send("running")
    pool.send("waiting")
    assert (pool.sent, healthy.inflight, failing.inflight) == (["running"], 1, 0)


def test_a_bug_in_routing_one_queued_request_strands_no_other(monkeypatch):
    pool = Pool(flow_config(limit=2), size=0)
    preferred = pool.router.candidates.preferred
    monkeypatch.setattr(
        pool.router.candidates, "preferred", lambda r: 1 / 0 if r.id == "bad" else preferred(r)
    )
    results = {}
    for name in ("bad", "good"):
        pool.router.submit(Request(name, body_bytes=1), partial(results.__setitem__, name))
    pool.resize(1)
    assert (results["bad"].code.status, type(results["good"])) == (500, Booking)


def test_higher_bands_go_first_and_negative_ones_wait_too():
    pool = Pool(flow_config())
    for name, priority in [("first", 0), ("low", -1), ("a", 0), ("high", 3), ("b", 0)]:
        pool.send(name, priority)
    assert pool.drain() == ["first", "high", "a", "b", "low"]


@pytest.mark.parametrize(
    ("policy", "order"),
    [("global-strict-fairness-policy", "aaabbc"), ("round-robin-fairness-policy", "abcaba")],
)
def test_fairness_between_tenants(policy, order):
    pool = Pool(flow_config(policy, defaultPriorityBand={"fairnessPolicyRef": policy}))
    for name in "-aaabbc":
        pool.send(name, tenant=name)
    assert "".join(pool.drain()) == f"-{order}"


@pytest.mark.parametrize(
    ("policy", "order"),
    [
        ("fcfs-ordering-policy", "abcde"),
        ("edf-ordering-policy", "abcde"),
        ("slo-deadline-ordering-policy", "dbeac"),
    ],
)
def test_ordering(policy, order):
    pool = Pool(flow_config(policy, defaultPriorityBand={"orderingPolicyRef": policy}))
    for name, slo in [("-", ""), ("a", ""), ("b", "3500"), ("c", "nan"), ("d", "1000"), ("e", "1000")]:
        pool.send(name, **{"x-slo-ttft-ms": slo})
        pool.wait(1)
    assert "".join(pool.drain()) == f"-{order}"


def token_fair():
    return Pool(
        flow_config(
            "token-fairness-policy", defaultPriorityBand={"fairnessPolicyRef": "token-fairness-policy"}
        )
    )


def test_tenants_share_tokens_and_not_requests():
    pool = token_fair()
    for _ in range(400):
        pool.send("huge", tenant="huge", size=40_000)
        pool.send("small", tenant="small", size=400)
    pool.finish(303)
    assert Counter(pool.sent) == {"huge": 4, "small": 300}


def test_a_tenant_cannot_shed_its_debt_by_sending_one_request_at_a_time():
    pool = token_fair()
    for _ in range(400):
        pool.send("small", tenant="small", size=400)
    for _ in range(300):
        if len(pool.flow.bands[0].flows) == 1:
            pool.send("huge", tenant="huge", size=40_000)
        pool.finish()
    assert Counter(pool.sent)["huge"] == 3


def test_a_stream_of_new_ids_shares_tokens_with_a_tenant_that_stays():
    pool = token_fair()
    for _ in range(400):
        pool.send("small", tenant="small", size=400)
    for turn in range(330):
        if len(pool.flow.bands[0].flows) == 1:
            pool.send("new", tenant=str(turn), size=4000)
        pool.finish()
    assert Counter(pool.sent[-220:]) == {"new": 20, "small": 200}


def test_time_away_earns_no_credit():
    pool = token_fair()
    for name in ["back", *["steady"] * 100]:
        pool.send(name, tenant=name)
    pool.finish(50)
    for _ in range(50):
        pool.send("back", tenant="back")
    pool.finish(20)
    assert Counter(pool.sent[-20:]) == {"back": 10, "steady": 10}


def test_output_tokens_count_too():
    pool = token_fair()
    for _ in range(100):
        pool.send("chatty", tenant="chatty", size=400)
        pool.send("terse", tenant="terse", size=400)
    for _ in range(54):
        pool.finish(output_tokens=450 if pool.open[0].request.id == "chatty" else 0)
    assert Counter(pool.sent[-44:]) == {"chatty": 4, "terse": 40}


@pytest.mark.parametrize(
    "section",
    [
        {"maxRequests": "2"},
        {"maxBytes": 250},
        {"priorityBands": [{"priority": 0, "maxRequests": 2}]},
        {"defaultPriorityBand": {"maxBytes": "0.25k"}},
    ],
)
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(section):
    pool = Pool(flow_config(**section))
    tickets = [pool.send(name) for name in "abcd"]
    assert pool.refused == {"d": (429, "rejected-saturated")}
    pool.flow.cancel(tickets[1])
    pool.flow.cancel(tickets[1])
    pool.send("e")
    assert pool.drain() == ["a", "c", "e"]


def test_a_negative_priority_that_the_queue_lets_go_is_not_shed_afterwards():
    limit = ("static-usage-limit-policy", {"threshold": 2})
    pool = Pool(flow_config(limit, usageLimitPolicyPluginRef=limit[0]))
    pool.send("running")
    pool.send("sheddable", priority=-1)
    assert (pool.sent, pool.refused) == (["running", "sheddable"], {})


def test_the_tenant_with_the_most_waiting_gives_way_first():
    pool = Pool(flow_config(maxRequests=3))
    for name in ("running", "many-1", "many-2", "few-1"):
        pool.send(name, tenant=name.partition("-")[0])
    pool.send("urgent", priority=1)
    assert list(pool.refused) == ["many-2"]


def test_lower_priorities_give_way_in_a_full_queue():
    pool = Pool(flow_config(maxRequests=2, defaultNegativePriorityBand={"maxRequests": 1}))
    for name, priority in [("a", 0), ("low", -1), ("low2", -1), ("b", 0), ("high", 1), ("c", 0)]:
        pool.send(name, priority)
    assert (list(pool.refused), pool.drain()) == (["low2", "low", "c"], ["a", "high", "b"])


@pytest.mark.parametrize(("section", "kept"), [({}, 3), ({"maxBytes": "1G"}, 3), ({"maxBytes": 200}, 2)])
def test_the_cap_on_bytes_outlasts_a_reload_and_favours_higher_priorities(section, kept):
    pool = Pool(flow_config(gate=False))
    pool.flow.cap_bytes(300)
    pool.reload(flow_config(**section))
    for name in "-abcd":
        pool.send(name, -1)
    pool.send("high", 1)
    assert pool.drain() == ["-", "high", *"abc"[: kept - 1]]


@pytest.mark.parametrize(("api", "status"), [("llm-d.ai/v1alpha1", 429), (GIE, 503)])
def test_requests_expire_with_their_dialects_status(api, status):
    pool = Pool(flow_config(api=api, defaultRequestTTL="10s"))
    pool.send("a")
    pool.send("b")
    pool.wait(9.99)
    assert not pool.refused
    pool.wait(0.01)
    assert pool.refused == {"b": (status, "rejected-ttl-expired")}


def test_retry_after_follows_the_length_and_pace_of_the_queue():
    pool = Pool(flow_config(maxRequests=10))
    for _ in range(11):
        pool.send("x")
    for _ in range(20):
        pool.wait(2)
        pool.finish()
        pool.send("x")
    pool.send("one too many")
    assert pool.retry_after == 20


def test_retry_after_leaves_out_the_time_when_nothing_waited():
    pool = Pool(flow_config(maxRequests=2))
    for _ in range(3):
        pool.send("x")
    for _ in range(3):
        pool.wait(2)
        pool.finish()
    for _ in range(40):
        pool.wait(90)
        pool.send("straight through")
        pool.finish()
    for _ in range(4):
        pool.send("x")
    assert pool.retry_after == 4
    pool.wait(6)
    pool.send("while it stands still")
    assert pool.retry_after == 10


def test_requests_wait_through_a_scale_from_zero():
    pool = Pool(flow_config(defaultRequestTTL="10s", noEndpointRequestTTL="5m", maxRequests=4), size=0)
    pool.send("too early")
    pool.wait(200)
    for name in "abcd":
        pool.send(name)
    pool.wait(150)
    assert pool.refused == dict.fromkeys(["d", "too early"], (503, "rejected-no-endpoints"))
    pool.resize(2)
    pool.wait(9)
    assert (pool.sent, len(pool.flow.waiting)) == (["a", "b"], 1)


def test_a_burst_cannot_overshoot_between_two_scrapes():
    pool = Pool(flow_config(limit=None), size=2)
    pool.scrape(waiting=2, running=0, kv_usage=0.1)
    for i in range(100):
        pool.send(i)
    assert len(pool.sent) == 6
    # This scrape was taken while the six were still on their way.
    pool.wait(0.01)
    pool.scrape(waiting=0, running=0, kv_usage=0.1)
    assert len(pool.sent) == 10
    pool.open[0].first_token()
    assert len(pool.sent) == 11


def test_a_new_pod_is_not_handed_the_whole_queue_and_one_whose_metrics_are_gone_is_served():
    pool = Pool(flow_config(limit=None), size=0)
    for i in range(50):
        pool.send(i)
    pool.resize(1)
    assert len(pool.sent) == 5
    pool.scrape(waiting=50)
    pool.wait(5)
    assert len(pool.sent) == 5
    pool.wait(1)
    assert len(pool.sent) == 50


def test_the_fuller_stage_decides():
    pool = Pool(flow_config(limit=2))
    pool.resize(3, roles=["prefill", "decode", "decode"])
    pool.store.endpoints[0].inflight = 2
    assert pool.flow.saturation() == {"prefill": 1, "decode": 0, "effective": 1}
    assert pool.send("a") is not None


def test_holdback_keeps_room_for_the_top_band():
    policy = ("priority-holdback-policy", {"minCeiling": 0.5})
    bands = [{"priority": priority} for priority in (5, 1, 0)]
    pool = Pool(flow_config(policy, limit=8, usageLimitPolicyPluginRef=policy[0], priorityBands=bands))
    for priority in (0, 1, 5):
        for _ in range(9):
            pool.send(priority, priority)
    assert Counter(pool.sent) == {0: 4, 1: 2, 5: 2}


def test_a_reload_keeps_the_queue_and_turning_the_gate_off_empties_it():
    pool = Pool(flow_config())
    for name in "abcd":
        pool.send(name)
    pool.reload(flow_config(limit=2))
    assert pool.sent == ["a", "b"]
    pool.reload(flow_config(gate=False))
    assert pool.sent == ["a", "b", "c", "d"]


def test_shutting_down_refuses_what_would_wait():
    pool = Pool(flow_config())
    pool.send("a")
    pool.send("b")
    pool.flow.close()
    pool.send("c")
    pool.finish()
    pool.send("straggler")
    assert pool.refused == dict.fromkeys("bc", (503, "rejected-shutting-down"))
    assert pool.sent == ["a", "straggler"]


@pytest.mark.parametrize(("waiting", "share"), [(0, 0), (1, 300 * 0.2**5), (2, 1), (10**80, 1)])
def test_the_probabilistic_admitter_sheds_by_its_formula(waiting, share):
    pool = Pool(flow_config("probabilistic-admitter", limit=10**6, gate=False))
    pool.scrape(waiting=waiting)
    for i in range(2000):
        pool.send(i, -1)
    pool.send("safe")
    assert len(pool.refused) / 2000 == pytest.approx(share, abs=0.02)
    assert "safe" in pool.sent


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"maxBytes": "lots"}, r"flowControl\.maxBytes: 'lots' is not a quantity"),
        ({"defaultRequestTTL": "60"}, r"defaultRequestTTL: '60' is not a duration"),
        ({"priorityBands": [{"priority": 1}] * 2}, "a second band has priority 1"),
        ({"defaultPriorityBand": {"fairnessPolicyRef": "queue-scorer"}}, "is not a fairness policy"),
    ],
)
def test_a_bad_section_is_refused_at_its_place(section, message):
    with pytest.raises(SetupError, match=message):
        Pool(flow_config(**section))


def test_metrics():
    pool = Pool(flow_config(maxRequests=4, defaultRequestTTL="10s"))
    telemetry = Telemetry(pool.store, pool.router.clock, schemes=["gie", "llm-d"], staleness=2)
    telemetry.watch(pool.router)
    for name in "ab":
        pool.send(name)
    pool.wait(10)
    for name in "cdefg":
        pool.send(name, tenant="u")
    page = Samples(telemetry.render().decode())
    for prefix in ("inference_extension_flow_control_", "llm_d_epp_flow_control_"):
        assert page.value(f"{prefix}queue_size", fairness_id="u", priority="0", inference_pool="pool") == 4
        assert page.value(f"{prefix}queue_bytes") == 400
        assert page.value(f"{prefix}request_queue_duration_seconds_sum", outcome="EvictedTTL") == 10
        assert page.value(f"{prefix}request_enqueue_duration_seconds_count", outcome="RejectedCapacity") == 1
        assert page.value(f"{prefix}dispatch_cycle_duration_seconds_count") > 0
        assert page.value(f"{prefix}pool_saturation", stage="effective") == 1
    assert page.value("llm_d_epp_flow_control_requests_total") == 3
    assert page.value("llm_d_epp_flow_control_global_capacity_utilization_requests") == 1
    assert page.value("llm_d_epp_flow_control_capacity_utilization_requests", priority="0") == 4 / 5000


CONFIGS = [
    flow_config(maxRequests=3, defaultRequestTTL="1s"),
    flow_config(
        "token-fairness-policy",
        limit=None,
        defaultPriorityBand={"fairnessPolicyRef": "token-fairness-policy"},
    ),
    flow_config(gate=False),
]
STEPS = st.tuples(
    st.sampled_from(["send", "send", "send", "finish", "leave", "wait", "resize", "reload"]),
    st.integers(0, 2),
)


@given(st.lists(STEPS, max_size=30))
def test_any_order_of_events_answers_each_request_once_and_ends_at_zero(steps):
    pool, tickets, left = Pool(CONFIGS[0]), [], set()
    endpoints = set(pool.store.endpoints)
    for name, (step, n) in enumerate(steps):
        if step == "send":
            tickets.append(pool.send(name, priority=n - 1, tenant=str(name % 2)))
        elif step == "finish" and pool.open:
            pool.finish()
        elif step == "leave" and pool.flow.waiting:
            ticket = list(pool.flow.waiting)[-n % len(pool.flow.waiting)]
            left.add(ticket.request.id)
            pool.flow.cancel(ticket)
        elif step in ("wait", "resize"):
            getattr(pool, step)(n)
        elif step == "reload":
            pool.reload(CONFIGS[n])
        endpoints.update(pool.store.endpoints)
    pool.flow.close()
    pool.drain()
    assert sorted([*pool.sent, *pool.refused, *left]) == [
        i for i, step in enumerate(steps) if step[0] == "send"
    ]
    assert {
        pool.flow.bytes,
        *(e.inflight for e in endpoints),
        *(b.bytes for b in pool.flow.bands.values()),
    } == {0}


def test_timers_do_not_multiply_when_deadlines_come_sooner_than_the_next_check():
    bands = [{"priority": 1, "defaultRequestTTL": "100ms"}]
    pool = Pool(flow_config(defaultRequestTTL="600s", priorityBands=bands))
    pool.send("running")
    pool.send("waiting")
    for number in range(50):
        pool.send(number, priority=1)
        pool.wait(0.21)
    assert len(pool.refused) == 50
    assert len(pool.alarms) <= 2


@pytest.mark.parametrize(("field", "value"), [("priority", 5), ("fairness_id", "another")])
def test_a_request_that_a_plugin_changes_while_it_waits_keeps_its_place(field, value):
    pool = Pool(flow_config())
    pool.send("running")
    setattr(pool.send("changed").request, field, value)
    pool.send("last")
    assert pool.drain() == ["running", "changed", "last"]
