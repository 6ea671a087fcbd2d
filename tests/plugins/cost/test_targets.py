"""Placement and shedding by latency targets. The first guess is 0.7 s for the prefill of `LONG` bytes."""

import logging

import pytest

from epp.core.errors import SetupError
from epp.plugin import Rejected, Usage
from epp.plugins.cost.answers import AnswerLengths
from epp.testkit import Pool as KitPool
from epp.testkit import config
from epp.tools.sim import experiment
from epp.tools.sim.engine import ENGINES
from epp.tools.sim.policies import from_config
from epp.tools.sim.simulation import Setup
from epp.tools.sim.stats import attainment
from epp.tools.sim.workloads import generate
from tests.plugins.cost.rig import Pool

LONG = 40_000
SHED = config({"type": "cost-scorer", "parameters": {"shed": True}})


def ask(pool, size=LONG, *, ttft=5.0, tpot=0.05, **fields):
    return pool.send(pool.text(size), arrived=pool.now, ttft_target_s=ttft, tpot_target_s=tpot, **fields)


def answering(pool, endpoint, count, tokens, **fields):
    """Opens answers that have made so many tokens in no time."""
    bookings = [ask(pool, 40, on=endpoint, **fields) for _ in range(count)]
    for booking in bookings:
        booking.respond(200)
        booking.first_token()
        booking.lease.output_events = tokens
    pool.model.timing_trust.value, pool.model.timing_trust.log_error = 1.0, 0.0
    return bookings


def terms(pool, size=LONG, **fields):
    fields = {"arrived": pool.now, "ttft_target_s": 5.0, "tpot_target_s": 0.05} | fields
    return pool.scores(pool.text(size), **fields).terms


def test_a_prefill_pauses_many_answers_with_slack_rather_than_a_few_with_none():
    pool = Pool(2)
    young, old = pool.endpoints
    answering(pool, young, 4, tokens=2)
    answering(pool, old, 8, tokens=200)
    for targets, expected in ((None, None), young), ((5.0, 0.05), old):
        booking = ask(pool, ttft=targets[0], tpot=targets[1])
        assert booking.lease.endpoint is expected
        booking.release(complete=False)


def test_without_a_target_or_without_trust_the_cost_is_unchanged():
    pool = Pool(2)
    answering(pool, pool.endpoints[0], 4, tokens=2)
    assert "harm" not in terms(pool, ttft_target_s=None, tpot_target_s=None)
    pool.model.timing_trust.value = 0.0
    prompt = pool.text(LONG)
    assert list(pool.scores(prompt, ttft_target_s=0.1, tpot_target_s=0.01)) == list(pool.scores(prompt))


def test_time_in_the_queue_counts_against_the_target():
    pool = Pool(1)
    assert terms(pool)["late"][0] < 0.01
    assert terms(pool, arrived=pool.now - 5)["late"][0] == pytest.approx(16, abs=0.1)


def test_a_sample_of_the_answers_stands_for_all():
    harms = []
    for count in 10, 100:
        pool = Pool(1)
        answering(pool, pool.endpoints[0], count, tokens=2, tpot=0.1)
        harms.append(terms(pool)["harm"][0])
    assert 10 <= harms[1] / harms[0] < 13


def test_an_answer_is_forgotten_however_it_ends():
    pool = Pool(2)
    first, second, moved = answering(pool, pool.endpoints[0], 3, tokens=2)
    first.release(complete=True, usage=Usage(10, 10**12))
    second.release(complete=False)
    moved.respond(200, pool.endpoints[1].address)
    pool.store.set_endpoints(pool.endpoints[:1])
    moved.release(complete=True)
    assert not pool.model.answers._by_lease and not pool.model.answers._by_load


def test_an_answer_that_is_not_streamed_gains_slack_with_time():
    pool = Pool(1)
    ask(pool, 40)
    pool.now += 0.1
    assert terms(pool)["harm"][0] > 0
    pool.now += 1.5
    assert terms(pool)["harm"][0] == 0


def test_a_pod_that_may_be_dead_does_not_win_by_looking_idle():
    pool = Pool(2)
    pool.now += 60
    pool.scrape(pool.endpoints[0])
    ask(pool, on=pool.endpoints[0])
    assert ask(pool, 400, ttft=0.3).lease.endpoint is pool.endpoints[0]


def test_answer_lengths_follow_recent_answers():
    lengths = AnswerLengths()
    for _ in range(300):
        lengths.add(100)
    assert lengths.ends_during(50, 0, 60) > 0.95
    assert lengths.ends_during(50, 0, 40) < 0.01
    assert 0 <= lengths.ends_during(10**9, 0, 5) < 0.01


@pytest.fixture
def shedding():
    """One endpoint whose speed is known, and that has two long prompts to get through."""
    pool = Pool(1)
    pool.configured.reload(SHED)
    for _ in range(20):
        pool.serve(pool.text(LONG), ttft=0.72, rest=1.8, usage=Usage(LONG // 4, 100))
    pool.backlog = [ask(pool), ask(pool)]
    return pool


def test_a_request_that_would_be_late_behind_others_is_refused_only_when_shedding(shedding):
    with pytest.raises(Rejected, match="too busy") as refusal:
        ask(shedding, ttft=1.0)
    assert (refusal.value.code.status, refusal.value.headers["retry-after"]) == (429, "3")
    ask(shedding, ttft=None, tpot=None)
    shedding.configured.reload(None)
    ask(shedding, ttft=1.0)


def test_a_hopeless_request_that_is_in_nobodys_way_is_served(shedding):
    for booking in shedding.backlog:
        booking.release(complete=False)
    assert ask(shedding, ttft=0.01).lease.endpoint


def test_nothing_is_shed_by_a_first_guess_or_by_a_forecast_that_keeps_missing(shedding):
    shedding.model.timing_trust.value = 0.1
    fresh = Pool(1)
    fresh.configured.reload(SHED)
    for pool in shedding, fresh:
        assert all(ask(pool, ttft=1.0).lease.endpoint for _ in range(3))


def test_the_lowest_priority_is_shed_first(shedding):
    shedding.store.models.set_objectives({"high": 5})
    with pytest.raises(Rejected):
        ask(shedding, ttft=1.0)
    ask(shedding, ttft=1.0, objective="high")


def rules(*entries):
    return {"type": "latency-targets", "parameters": {"rules": entries}}


def test_the_first_matching_rule_gives_the_targets_that_no_header_does():
    entries = {"model": "batch"}, {"priority": 5, "ttft": "1s"}, {"ttft": "5s", "tpot": "50ms"}
    pool = KitPool(config(rules(*entries), "cost-scorer"))
    for fields, targets in (
        ({"model": "batch", "priority": 5}, (None, None)),
        ({"priority": 5}, (1, None)),
        ({}, (5, 0.05)),
        ({"headers": {"x-slo-ttft-ms": "200", "x-slo-tpot-ms": "0"}}, (0.2, 0.05)),
        ({"path": "/tokenize", "body": {"prompt": "a"}}, (None, None)),
    ):
        request = pool.send(**fields).request
        assert (request.ttft_target_s, request.tpot_target_s) == targets, fields


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [([{"ttft": "0s"}], "greater than 0"), ([{"model": "m"}], "no rule gives a target"), ([], "at least 1")],
)
def test_wrong_rules_are_refused(entries, complaint):
    with pytest.raises(SetupError, match=complaint):
        KitPool(config(rules(*entries), "cost-scorer"))


def test_a_rule_that_can_never_match_is_noted():
    (note,) = KitPool(config(rules({"ttft": "1s"}, {"model": "m", "ttft": "2s"}), "cost-scorer")).notes
    assert "rule 2 has no effect" in note


@pytest.mark.parametrize(
    ("scorer", "rate", "gain"),
    [
        ({"type": "cost-scorer"}, 4.2, 0.04),
        ({"type": "cost-split-handler"}, 5.0, 0.15),
        ({"type": "cost-scorer", "parameters": {"shed": True}}, 7.0, 0.6),
    ],
    ids=["placed", "split", "shed"],
)
def test_more_simulated_requests_are_in_time(scorer, rate, gain, caplog):
    caplog.set_level(logging.ERROR)
    jobs, setup = generate("prefill-heavy", count=500).jobs, Setup([ENGINES["qwen3-32b"]] * 4)
    without, with_targets = (
        attainment(experiment.run(jobs, rate, setup, from_config("test", text), 0), 5, 0.05)
        for text in (None, config(rules({"ttft": "5s", "tpot": "50ms"}), scorer))
    )
    assert with_targets > without + gain


def test_the_queue_orders_by_a_rules_target():
    ordering = "slo-deadline-ordering-policy"
    flow = {"defaultPriorityBand": {"orderingPolicyRef": ordering}}
    entries = {"model": "urgent", "ttft": "1s"}, {"ttft": "9s"}
    text = config(rules(*entries), ordering, "cost-scorer", featureGates=["flowControl"], flowControl=flow)
    pool = KitPool(text, endpoints=0)
    patient, urgent = pool.send(), pool.send(model="urgent")
    assert urgent._ticket.order < patient._ticket.order


def test_missing_a_target_three_times_over_is_most_of_a_second_miss():
    pool = Pool(1)
    assert terms(pool, arrived=pool.now - 15)["late"][0] == pytest.approx(1.8 * 16, abs=0.1)


def test_steps_that_are_longer_than_the_target_are_a_miss():
    pool = Pool(1)
    assert terms(pool, tpot_target_s=pool.model.speeds.step_s / 2)["late"][0] == pytest.approx(16, abs=0.1)


def test_with_targets_a_lost_hit_weighs_more_in_a_pool_that_is_busy_with_prefills():
    pool = Pool(2)
    pool.serve(prompt := pool.text(LONG), on=pool.endpoints[0], ttft=0.7)
    plain_s = pool.scores(prompt).terms["lost_hit"][1]
    for load in pool.model.loads.values():
        load.decode_stretch = 2.0
    lost_hit_s = pool.scores(prompt, arrived=pool.now, ttft_target_s=5.0).terms["lost_hit"][1]
    assert lost_hit_s / plain_s == pytest.approx(1 + 0.55 * 16)
