"""Failing pods and bad clients, through the real router."""

from itertools import count, pairwise
from pathlib import Path
from random import Random

import pytest

from epp.core.types import Metrics, Outcome, Request
from epp.outliers.error_rates import PromptHistory, prompt_keys
from epp.tools.sim.regret.cases import make_case
from epp.tools.sim.regret.scoring import regret
from tests.support.routing import completed, config_of
from tests.support.traffic import UPSTREAM, Pool, listed, refuse

either_policy = pytest.mark.parametrize("text", [None, UPSTREAM], ids=["default", "upstream"])
FAULTS = {
    "429": lambda pool, booking: refuse(booking, 429),
    "404": lambda pool, booking: refuse(booking, 404),
    "500": lambda pool, booking: refuse(booking, 500),
    "half": lambda pool, booking: refuse(booking, 503) if pool.rng.random() < 0.5 else pool.serve(booking),
    "error-event": lambda pool, booking: pool.serve(booking, 0.3, status=500),
    "cut": lambda pool, booking: pool.serve(booking, 0.3, complete=False),
    "hang": lambda pool, booking: pool.hang(booking, 30),
    "hang-impatient": lambda pool, booking: pool.hang(booking, 1),
}


def with_fault(pool, pods, fault):
    return lambda booking: (
        FAULTS[fault](pool, booking) if booking.lease.endpoint in pods else pool.serve(booking)
    )


def failed_share(bookings):
    return sum(b.lease.outcome not in (None, Outcome.COMPLETED) for b in bookings) / len(bookings)


@either_policy
@pytest.mark.parametrize("failing", [1, 7])
@pytest.mark.parametrize("fault", FAULTS)
def test_at_most_two_points_more_requests_fail_than_under_round_robin(text, failing, fault):
    pool = Pool(8, text)
    server = with_fault(pool, pool.pods[:failing], fault)
    bookings = pool.run(60, server, rate=8)
    pool.advance(31)
    assert failed_share(bookings) < failing / 8 * (0.5 if fault == "half" else 1) + 0.02


@either_policy
@pytest.mark.parametrize("fault", ["429", "500", "half", "cut"])
@pytest.mark.parametrize("tail_bytes", [0, 50], ids=["one-request", "one-prefix"])
def test_a_popular_prompt_leaves_a_pod_that_begins_to_fail(text, fault, tail_bytes):
    pool, prefix = Pool(8, text), Random(3).randbytes(8000)

    def fields():
        return {"prompts": [prefix + pool.rng.randbytes(tail_bytes)]}

    home = pool.run(10, pool.serve, 5, fields)[-1].lease.endpoint
    assert (
        failed_share(pool.run(60, with_fault(pool, [home], fault), 5, fields))
        < (0.5 if fault == "half" else 1) / 8
    )


@pytest.mark.parametrize(
    ("fault", "ejects"), [*((fault, True) for fault in FAULTS), ("500", False), ("hang", False)]
)
def test_a_pod_is_back_within_seconds_of_its_recovery(fault, ejects):
    pool = Pool(4, eject_sick_pods=ejects)
    sick = pool.pods[0]
    # The default policy sends a silent pod one request at a time, so three take a while to fail there.
    bookings = pool.run(130 if fault == "hang" else 70, with_fault(pool, [sick], fault), rate=6)
    assert fault != "hang" or sum(booking.lease.endpoint is sick for booking in bookings) < 12
    is_fault = fault in ("500", "error-event", "hang", "hang-impatient")
    assert pool.ejections[1:] == [0] * 3
    assert fault == "half" or bool(pool.ejections[0]) == (ejects and is_fault)
    assert pool.health.records[sick].error_rate > 0.2
    for lease in list(pool.health.records[sick].open):
        pool.advance(max(0, lease.started + 30 - pool.now))
    pool.run(10, lambda booking: pool.serve(booking, 15), rate=6)
    assert not pool.health.avoided and sick.inflight > 0


def test_the_decision_says_why_a_pod_was_left_out():
    pool = Pool(4)
    pool.eject(pool.pods[0], pool.pods[3])
    pool.answer(pool.pods[1], 429, times=3)
    assert pool.send().decision.excluded == [("ejected", [pool.pods[0]]), ("error-rate", [pool.pods[1]])]
    assert pool.router.candidates.usable() == list(pool.pods[2:])


def test_probes_go_one_at_a_time_and_ever_more_rarely():
    pool = Pool()
    sick = pool.pods[0]
    bookings = pool.run(40, with_fault(pool, [sick], "500"))
    times = [booking.lease.started for booking in bookings if booking.lease.endpoint is sick][2:]
    assert [int(later - sooner) for sooner, later in pairwise(times[:6])] == [1, 2, 4, 8, 8]
    pool.run(8, lambda booking: pool.serve(booking, 0), fields=lambda: {"to": pool.pods[1]})
    assert pool.states[0] == "probing"
    assert pool.reached(body_bytes=0, api="")[sick] == pool.reached(prefills=False)[sick] == 0
    assert (pool.reached(100)[sick], pool.states[0]) == (1, "healthy")


def test_a_pod_that_no_probe_picks_is_restored_after_a_minute_and_on_a_quiet_pool_clean_after_nine():
    pool = Pool()
    pool.eject(pool.pods[0], pool.pods[1])
    pool.answer(pool.pods[1], 200, times=10)
    for seconds, error_rate in (61, 1), (61, 1), (420, 0):
        pool.advance(seconds)
        assert (pool.states[0], pool.health.records[pool.pods[0]].error_rate) == ("healthy", error_rate)


@either_policy
@pytest.mark.parametrize(("status", "bad_rate"), [(400, 10), (500, 2), (500, 20)])
@pytest.mark.parametrize("kind", ["repeated", "varied", "same-system-prompt"])
def test_a_bad_client_ejects_nobody_and_moves_no_conversation(text, status, bad_rate, kind):
    pool, turns = Pool(8, text), count()
    system = Random(3).randbytes(2000)
    chats = [system + pool.rng.randbytes(4000) for _ in range(24)]

    def next_turn():
        chats[i := next(turns) % len(chats)] += pool.rng.randbytes(200)
        return {"prompts": [chats[i]]}

    def bad_request():
        prompt = {"repeated": b"", "varied": pool.rng.randbytes(900)}.get(kind)
        refuse(pool.send(prompts=[system + pool.rng.randbytes(900) if prompt is None else prompt]), status)
        pool.after(pool.rng.expovariate(bad_rate), bad_request)

    def server(booking):
        excluded.extend(booking.decision.excluded)
        pool.serve(booking)

    excluded = []
    pool.run(12, server, 6, next_turn)
    bad_request()
    pool.run(30, server, 6, next_turn)
    assert (excluded, pool.ejections) == ([], [0] * 8)


@either_policy
@pytest.mark.parametrize("tail_bytes", [200, 8000])
def test_a_bad_client_moves_no_request_from_the_pod_that_has_its_prefix(text, tail_bytes):
    pool = Pool(8, text)
    prefixes, turns, excluded = [pool.rng.randbytes(16_000) for _ in range(16)], count(), []

    def fields():
        return {"prompts": [prefixes[next(turns) % 16] + pool.rng.randbytes(tail_bytes)]}

    def bad_request():
        refuse(pool.send(), 500)
        pool.after(0.1, bad_request)

    def server(booking):
        excluded.extend(booking.decision.excluded)
        pool.serve(booking)

    pool.run(8, server, 4, fields)
    bad_request()
    pool.run(10, server, 4, fields)
    assert (excluded, pool.ejections) == ([], [0] * 8)


@pytest.mark.parametrize(("prompt", "bad_rate"), [(b"again", 10), (None, 1), (None, 30)])
def test_a_bad_client_leaves_new_prompts_evenly_spread(bad_rate, prompt):
    pool, peaks = Pool(8), []

    def bad_request():
        refuse(pool.send(prompts=[prompt or pool.rng.randbytes(400)]), 500)
        pool.after(pool.rng.expovariate(bad_rate), bad_request)

    def server(booking):
        peaks.append(booking.lease.endpoint.inflight)
        pool.serve(booking, 4)

    pool.run(10, server)
    before, peaks[:] = sum(peaks[-50:]) / 50, []
    bad_request()
    pool.run(30, server)
    assert pool.ejections == [0] * 8 and sum(peaks) / len(peaks) < 1.05 * before


@either_policy
def test_a_failing_pod_is_found_beside_a_bad_client(text):
    pool = Pool(4, text)

    def bad_request():
        refuse(pool.send(), 500)
        pool.after(pool.rng.expovariate(5), bad_request)

    bad_request()
    assert failed_share(pool.run(40, with_fault(pool, pool.pods[:1], "500"))) < 0.1


@either_policy
@pytest.mark.parametrize("status", [429, 503])
def test_back_pressure_ejects_nobody_and_costs_nothing_once_the_burst_is_over(text, status):
    pool = Pool(4, text)

    def server(booking):
        refuse(booking, status) if booking.lease.endpoint.inflight > 6 else pool.serve(booking, 1)

    assert failed_share(pool.run(0.06, server, rate=1000)) > 0.5
    pool.advance(1)
    after = pool.run(8, server, rate=8)
    assert not any(booking.decision.excluded for booking in after) and pool.ejections == [0] * 4


def test_the_pool_is_whole_soon_after_every_pod_failed():
    pool = Pool(8)
    pool.run(5, lambda booking: pool.serve(booking, 15))
    pool.run(2, lambda booking: refuse(booking, 503))
    pool.run(3, lambda booking: pool.serve(booking, 15))
    assert (pool.health.avoided, pool.ejections) == ({}, [0] * 8)


@pytest.mark.parametrize("pause_s", [5, 30])
def test_no_pod_is_blamed_for_a_pause_of_the_picker(pause_s):
    pool = Pool(8)
    pool.run(5, lambda booking: pool.serve(booking, 4))
    pool.now += pause_s
    for _ in range(50):
        pool.send(stream=True).release(complete=False)
    pool.run(3, pool.serve)
    assert (pool.health.avoided, pool.ejections) == ({}, [0] * 8)


def test_clients_that_leave_all_pods_alike_make_few_outliers():
    pool, narrowed = Pool(8), []

    def server(booking):
        narrowed.append(bool(booking.decision.excluded))
        pool.serve(booking, complete=pool.rng.random() > 0.2)

    pool.run(120, server)
    assert sum(narrowed) < 0.05 * len(narrowed) and pool.ejections == [0] * 8


def test_pods_are_compared_with_those_of_their_own_model():
    pool = Pool(4)
    for pod, model in zip(pool.pods, "aabb", strict=True):
        pod.models = listed(model)
    for i in range(200):
        pool.advance(0.05)
        pool.answer(pool.pods[2 + i % 2], 200, model="b")
        pool.answer(pool.pods[i % 2], 400 if i % 4 < 2 else 200, model="a")
    assert not pool.health.avoided


@pytest.mark.parametrize(("size", "most"), [(2, 1), (3, 1), (10, 5)])
def test_most_of_the_pool_is_never_ejected_and_the_rest_is_avoided(size, most):
    pool = Pool(size)
    pool.run(20, with_fault(pool, pool.pods[1:], "500"))
    assert (size - pool.states.count("healthy"), len(pool.health.avoided)) == (most, size - 1)
    pool.store.set_endpoints(pool.pods[-2:])
    assert "healthy" in pool.states


def test_an_ejected_pod_still_serves_what_no_other_may():
    pool = Pool(text=config_of("header-based-testing-filter"))
    for pod, status in [(0, 500)] * 3 + [(1, 200)] * 4 + [(0, 500)] * 2:
        with completed(pool.send(headers={"test-epp-endpoint-selection": pool.pods[pod].address})) as booking:
            booking.respond(status)
    assert (pool.states[0], booking.lease.endpoint) == ("ejected", pool.pods[0])


def test_a_retry_down_our_list_counts_but_a_gateway_that_ignores_us_does_not():
    pool = Pool(2, config_of(("random-picker", {"maxNumOfEndpoints": 2})))
    for _ in range(20):
        with completed(pool.send(pool.pods[0])) as booking:
            booking.respond(200, pool.pods[1].address)
    assert not pool.health.avoided
    for _ in range(20):
        with completed(pool.send()) as booking:
            booking.respond(200, pool.pods[1].address)
    pool.advance(0.5)
    assert pool.states == ["ejected", "healthy"]


def split_pool(prefill, decode):
    pool = Pool(
        prefill + decode, (Path(__file__).parents[2] / "config/examples/prefill-decode.yaml").read_text()
    )
    for pod, role in zip(pool.pods, ["prefill"] * prefill + ["decode"] * decode, strict=True):
        pod.labels = {"llm-d.ai/role": role}
    return pool


def run_split(pool, sick, seconds=40):
    def server(booking):
        is_hit = sick in (booking.lease.endpoint, *booking.route.stages.values())
        refuse(booking, 502) if is_hit else pool.serve(booking)

    return pool.run(seconds, server, fields=lambda: {"prompts": [pool.rng.randbytes(4000)]})


@pytest.mark.parametrize(("prefill", "decode"), [(1, 2), (1, 3), (2, 2), (3, 3)])
@pytest.mark.parametrize("sick", [0, -1], ids=["prefill", "decode"])
def test_only_the_stage_that_fails_is_ejected(prefill, decode, sick):
    pool = split_pool(prefill, decode)
    assert failed_share(run_split(pool, pool.pods[sick])) < 0.04
    assert [pod for pod, times in zip(pool.pods, pool.ejections, strict=True) if times] == [pool.pods[sick]]


def test_a_dead_pod_is_ejected_though_its_requests_fail_before_its_scrapes():
    pool = Pool()
    dead, peer, _ = pool.pods
    pool.advance(0.25)
    pool.answer(dead, 503, times=3)
    pool.unscraped.add(dead)
    pool.answer(peer, 200, times=4)
    assert pool.states[0] == "healthy"
    dead.failed_scrapes = 2
    pool.advance(0.5)
    assert pool.states == ["ejected", "healthy", "healthy"]


@pytest.mark.parametrize(("dead_for_s", "failures"), [(0, 3), (1, 1)])
def test_the_decode_pod_works_alone_once_the_only_prefill_pod_has_died(dead_for_s, failures):
    pool = split_pool(1, 1)
    run_split(pool, None, 3)
    pool.unscraped.add(dead := pool.pods[0])
    for _ in range(4 * dead_for_s):
        pool.advance(0.25)
    assert [b.lease.status for b in run_split(pool, dead, 0.8)] == [502] * failures + [200] * (8 - failures)
    assert sum(b.lease.status == 502 for b in run_split(pool, dead, 20)) == 1
    assert pool.ejections[0] > 0 and pool.ejections[1] == 0


@pytest.mark.parametrize(
    ("prefill", "decode", "sick"), [(1, 1, 0), (1, 3, 0), (2, 2, 0), (1, 3, -1), (2, 2, -1)]
)
def test_only_the_stage_that_hangs_is_blamed(prefill, decode, sick):
    pool = split_pool(prefill, decode)

    def server(booking):
        if pool.pods[sick] not in (booking.lease.endpoint, *booking.route.stages.values()):
            pool.serve(booking)

    pool.run(45, server, 4, lambda: {"prompts": [pool.rng.randbytes(4000)]})
    assert [pod for pod, record in pool.health.records.items() if record.cause] == [pool.pods[sick]]


def test_blame_settles_on_the_only_decode_pod_if_it_is_the_sick_one():
    pool = split_pool(2, 1)
    run_split(pool, pool.pods[-1])
    assert pool.pods[-1] in pool.health.avoided and pool.ejections[:2] == [0, 0]


@pytest.mark.parametrize(
    ("metrics", "is_stalled"),
    [
        (lambda second: {"kv_usage": second / 1000}, False),
        (lambda second: {"generated_tokens": second}, False),
        (lambda second: {"generated_tokens": 7}, True),
        (lambda second: {"kv_usage": second % 2 / 10}, True),
    ],
    ids=["long-prefill", "tokens-for-others", "no-tokens", "restless-gauge"],
)
def test_a_silent_pod_is_ejected_unless_its_metrics_show_work_and_its_requests_stay_booked(
    metrics, is_stalled
):
    pool = Pool()
    silent = pool.pods[0]
    for _ in range(4):
        pool.send(silent, stream=True)
    for second in range(28):
        assert second > 19 or pool.states[0] == "healthy"
        pool.now += 1
        pool.store.set_metrics(silent, Metrics(pool.now, 1, "vllm", **metrics(second)))
        pool.answer(pool.pods[1], 200)
    assert (pool.states[0] != "healthy", silent.inflight) == (is_stalled, 4)


def test_a_hang_in_a_large_pool_is_found_within_a_third_more_than_the_timeout():
    pool = Pool(2000)
    silent = pool.pods[0]
    for _ in range(4):
        pool.send(silent, stream=True)
    for _ in range(26):
        pool.now += 1
        pool.store.set_metrics(silent, Metrics(pool.now, 1, "vllm"))
    assert pool.health.records[silent].cause.startswith("silent for")


def test_whole_responses_get_the_patience_that_the_pool_has_shown_they_need():
    pool = Pool()
    with completed(pool.send(pool.pods[1])) as slow:
        pool.now += 100
        slow.respond(200)
    for _ in range(3):
        pool.send(pool.pods[0])
    for steps, ejections in ((39, 0), (7, 1)):
        for _ in range(steps):
            pool.now += 10
            pool.answer(pool.pods[1], 200)
        assert pool.ejections[0] == ejections


def test_a_failed_request_earns_no_cache_credit():
    pool, prompt = Pool(), [Random(2).randbytes(40_000)]
    with completed(pool.send(prompts=prompt)) as failed:
        failed.respond(500)
    assert set(pool.send(prompts=prompt).decision.runs[0].columns[0].scores.facts["cached_tokens"]) == {0}


@pytest.mark.parametrize(
    "seed",
    [125, 1_000_103, 1_000_182],
    ids=["seven-of-eight-cut-a-quiet-pool", "most-pods-push-back", "an-adapters-holders-are-flaky"],
)
def test_the_worst_cases_of_the_regret_search_fail_no_more_than_round_robin(seed):
    assert regret(make_case(seed))[1] <= 0.02


def test_a_pod_that_left_and_came_back_is_not_judged_by_the_requests_of_before():
    pool = Pool(3)
    pod, *others = pool.pods
    bookings = [pool.send(pod) for _ in range(6)]
    pool.store.set_endpoints(others)
    pool.store.set_endpoints(pool.pods)
    bookings.pop().release(complete=True)
    for booking in bookings:
        refuse(booking, 500)
    record = pool.health.records[pod]
    assert (pool.health.avoided, [tally.total for tally in record.tallies]) == ({}, [0, 0])


def test_a_prompt_is_unproven_for_half_a_minute_after_it_failed_and_failures_are_bounded():
    history, request = PromptHistory(), Request(prompts=[b"a prompt" * 50])
    assert history.look_up(request, 0) == (0, False)
    key, _ = keys = prompt_keys(request)
    history.note(keys)
    assert history.look_up(request, 0) == (key, True)
    history.note_failure(key, 10)
    history.note(keys)
    history.note_failure(1, 39)
    assert [history.look_up(request, now) for now in (39, 41)] == [(key, False), (key, True)]
    for other in range(30_000):
        history.note_failure(other, 41)
    assert len(history._failed_at) == 25_000
