"""What the default policy learns about its engines, and what happens to a belief that they deny."""

from collections import Counter

import pytest
from pytest import approx

from epp.plugin import ReplicatedState, Route, Usage
from epp.plugin.metrics import PluginMetric
from epp.plugins.cost.least_squares import LeastSquares
from tests.plugins.cost.rig import Pool


def fill(pool, endpoint, count):
    bookings = [pool.send(pool.text(400), on=endpoint) for _ in range(count)]
    for booking in bookings:
        booking.first_token()
    return bookings


def show_limit(pool, endpoint, limit, **gauges):
    """The endpoint runs `limit` requests, and others wait, both before and after one of them ends."""
    for booking in fill(pool, endpoint, limit + 2):
        if endpoint.inflight > limit:
            pool.scrape(endpoint, running=limit, waiting=endpoint.inflight - limit, **gauges)
        booking.release(complete=True)
    pool.now += 1
    pool.scrape_all()


def slots(pool):
    return [pool.model.loads[endpoint].slots for endpoint in pool.endpoints]


def test_a_sequence_limit_that_one_engine_shows_is_assumed_of_the_others_until_they_run_more(pool):
    show_limit(pool, pool.endpoints[0], 4)
    assert slots(pool) == [4, 4, 4, 4]
    pool.scrape(pool.endpoints[1], running=5)
    assert slots(pool) == [4, float("inf"), 4, 4]
    pool.scrape(pool.endpoints[0], running=5)
    pool.scrape_all()
    assert slots(pool) == [float("inf")] * 4


def test_requests_that_wait_for_memory_or_for_a_long_step_show_no_limit(pool):
    show_limit(pool, pool.endpoints[0], 4, kv_usage=0.97)
    for _ in range(5):
        pool.scrape(pool.endpoints[1], running=1, waiting=9)
    assert slots(pool) == [float("inf")] * 4


@pytest.mark.parametrize("reported", [True, False])
def test_a_full_endpoint_loses_a_request_whose_prefix_it_holds(reported):
    pool = Pool(max_running=4 if reported else None)
    home, prompt = pool.endpoints[0], pool.text(4000)
    if not reported:
        show_limit(pool, home, 4)
    pool.serve(prompt, on=home, ttft=0, rest=0)
    fill(pool, home, 3)
    assert pool.scores(prompt)[0] == 1
    fill(pool, home, 1)
    scores = pool.scores(prompt)
    assert scores[0] < 1 and scores.terms["queue"][0] > 0
    assert scores.facts["ttft"][0] > scores.facts["ttft"][1]


def test_a_wait_for_a_slot_teaches_no_prefill_speed():
    pool = Pool(1, max_running=2)
    fill(pool, pool.endpoints[0], 2)
    for _ in range(30):
        pool.serve(pool.text(4000), ttft=20, rest=0, usage=Usage(1000, 1))
    assert pool.model.speeds.prefill_s_per_work == 6e-5


def test_a_prefix_in_demand_is_copied_to_an_endpoint_with_less_load_and_a_rare_one_is_not(pool):
    home, popular, rare = pool.endpoints[0], pool.text(64_000), pool.text(64_000)
    for prefix in [rare] * 2 + [popular] * 100:
        pool.serve(prefix + pool.text(200), on=home, ttft=0, rest=0)
    fill(pool, home, 10)
    assert pool.scores(rare + pool.text(200))[0] == 1
    scores = pool.scores(popular + pool.text(200))
    assert scores[0] < 1
    assert scores.facts["ttft"][1] > 1, "whoever makes the copy still waits for all of it"


@pytest.mark.parametrize("source", ["usage", "counters", "idle counters"])
def test_hits_that_an_engine_denies_lose_their_say_there_and_win_it_back(source):
    pool = Pool(**{} if source == "usage" else {"cache_queries": 0, "cache_hits": 0})
    home, prompt, counters = pool.endpoints[0], pool.text(8192), Counter(cache_queries=0, cache_hits=0)

    def serve(cached):
        booking = pool.send(prompt, on=home)
        booking.release(complete=True, usage=Usage(2048, 1, cached if source == "usage" else None))
        pool.now += 3
        if source == "counters" or (cached and source != "usage"):
            counters.update(cache_queries=2048, cache_hits=cached)
        pool.scrape(home, **{} if source == "usage" else counters)

    pool.serve(prompt, on=pool.endpoints[1], ttft=0, rest=0)
    for _ in range(40):
        serve(0)
    assert pool.cached(prompt) == [0, 2047, 0, 0]
    assert pool.scores(prompt).facts["cache_trust"] == [0, 1, 1, 1]
    assert pool.model.hit_error.value > 0
    for _ in range(30):
        serve(2032)
    assert pool.cached(prompt) == [2047, 2047, 0, 0]
    assert "cache_trust" not in pool.scores(prompt).facts


@pytest.mark.parametrize(("caches", "expected"), [(True, 2047), (False, 0)])
def test_timings_alone_show_whether_hits_are_real(caches, expected):
    pool = Pool(1)
    for _ in range(40):
        prompt = pool.text(8192)
        for hit in False, caches:
            pool.serve(prompt, ttft=0.03 if hit else 0.23, rest=1, usage=Usage(2048, 50))
    assert pool.cached(prompt) == [expected]


def test_cached_tokens_reported_for_several_answers_are_no_check(pool):
    prompt = pool.text(8192)
    for _ in range(20):
        pool.serve(prompt, on=pool.endpoints[0], ttft=0, rest=0, choices=4, usage=Usage(2048, 4, 0))
    assert pool.cached(prompt)[0] == 2047


def test_an_engine_that_lost_its_cache_is_predicted_to_hold_nothing(pool):
    prompt = pool.text(2048)
    for endpoint in pool.endpoints[:2]:
        pool.serve(prompt, on=endpoint)
    cut_off = pool.send(prompt, on=pool.endpoints[0])
    pool.scrape(pool.endpoints[0], cache_resets=1)
    cut_off.release(complete=False)
    assert pool.cached(prompt + b"more") == [0, 512, 0, 0]


def test_times_that_keep_missing_give_way_to_least_load_and_come_back(pool):
    for i in range(150):
        pool.serve(pool.text(4000), ttft=(0.01, 3, 60)[i % 3], usage=Usage(1000, 50))
    long, short = pool.send(pool.text(400_000), on=pool.endpoints[0]), fill(pool, pool.endpoints[1], 2)
    scores = pool.scores(pool.text(4000))
    assert scores.facts["ttft_trust"] == [0] * 4
    assert {name for name, column in scores.terms.items() if len({round(s, 9) for s in column}) > 1} == {
        "load"
    }
    assert scores[1] < scores[0] < scores[2] == scores[3] == 1
    for booking in long, *short:
        booking.release(complete=False)
    for _ in range(250):
        pool.serve(pool.text(4000), ttft=0.1, usage=Usage(1000, 50))
    scores = pool.scores(pool.text(4000))
    assert "load" not in scores.terms and "ttft_trust" not in scores.facts


@pytest.mark.parametrize("usages", [[0.1] * 4, [0.1, 0.2, 0.3, 0.4]])
def test_what_idle_engines_show_in_their_kv_gauge_decides_no_pick(pool, usages):
    picks = Counter()
    for _ in range(100):
        booking = pool.send(pool.text(400))
        booking.release(complete=True)
        picks[booking.lease.endpoint] += 1
        pool.now += 0.1
        for endpoint, usage in zip(pool.endpoints, usages, strict=True):
            pool.scrape(endpoint, kv_usage=usage)
    assert min(picks[endpoint] for endpoint in pool.endpoints) > 12


def test_a_few_tokens_that_every_prompt_opens_with_do_not_hold_a_quiet_pool_on_one_endpoint(pool):
    opening = pool.text(140)
    picks = Counter(pool.serve(opening + pool.text(400), ttft=0.03) for _ in range(150))
    assert min(picks[endpoint] for endpoint in pool.endpoints) > 12


def test_an_endpoint_that_puts_several_tokens_in_a_chunk_is_as_fast_as_the_others(pool):
    for endpoint in pool.endpoints * 20:
        booking = pool.send(pool.text(400), on=endpoint)
        pool.now += 0.03
        booking.first_token()
        for size in [16] * 25 if endpoint is pool.endpoints[0] else [4] * 100:
            booking.count_chunk(200 + size, size)
        pool.now += 2
        booking.release(complete=True)
    assert [pool.scorer.speed(endpoint).decode_vs_pool for endpoint in pool.endpoints] == [1] * 4
    assert pool.model.lengths.output_tokens.value == approx(100, abs=3)


def test_a_call_that_does_no_prefill_books_none_warms_no_cache_and_teaches_no_speed(pool):
    home, prompt = pool.endpoints[0], pool.text(40_000)
    pool.send(pool.text(8000), on=home)
    backlog_s = pool.scores(b"x").terms["backlog"]
    for _ in range(22):
        booking = pool.send(prompt, on=home, prefills=False, has_output=False)
        assert pool.scores(b"x").terms["backlog"][0] == approx(backlog_s[0], rel=0.01)
        pool.now += 1e-6
        booking.release(complete=True)
    assert pool.scores(b"x").terms["backlog"][0] == approx(backlog_s[0], rel=0.01)
    assert (pool.cached(prompt), pool.model.speeds.prefill_s_per_work) == ([0] * 4, 6e-5)


def test_each_answer_to_a_prompt_is_a_sequence_and_the_prompt_is_computed_once(pool):
    fill(pool, pool.endpoints[0], 1)
    one, many = pool.scores(b"x" * 4000).terms, pool.scores(b"x" * 4000, choices=32).terms
    assert (many["prefill"], many["crowding"][0]) == (one["prefill"], approx(32 * one["crowding"][0]))
    pool.send(b"x" * 4000, choices=32, on=pool.endpoints[1])
    pool.scrape(pool.endpoints[1], running=32)
    assert pool.model.loads[pool.endpoints[1]].running == 32


def test_each_image_counts_in_the_prefill_and_in_the_worth_of_a_hit(pool):
    for _ in range(100):
        pool.serve(pool.text(400), media_items=2, usage=Usage(100 + 2 * 250, 1), ttft=0, rest=0)
    prompt = pool.text(2048)
    pool.serve(prompt, media_items=32, on=pool.endpoints[0], ttft=0, rest=0)
    assert pool.cached(prompt, media_items=32)[0] == approx(512 + 32 * 250, rel=0.05)
    assert pool.cached(prompt + pool.text(99), media_items=40)[0] == approx(512 + 32 * 250, rel=0.05)
    assert pool.cached(prompt[:1900] + pool.text(600), media_items=32)[0] < 512


@pytest.mark.parametrize(("status", "kept"), [(400, 512), (429, 512), (200, 0)])
def test_only_a_prompt_that_the_engine_took_evicts_others(status, kept):
    pool = Pool(1, num_blocks=1000)
    pool.serve(warm := pool.text(2048))
    booking = pool.send(pool.text(200_000))
    pool.serve(pool.text(100), ttft=0.01, rest=0.01)
    booking.respond(status)
    booking.release(complete=True)
    assert pool.cached(warm + b"more") == [kept]


def test_least_squares_finds_the_weights_and_keeps_to_bounds_and_priors():
    columns, target = [[1, 1, 1], [0, 1, 2], [0, 0, 0]], [5, 3, 1]
    problem = LeastSquares(columns, target)
    problem.add_prior({2: 1, 0: -2}, 0, spread=1)
    assert problem.solve([-9, -9, -9]) == approx([5, -2, 10])
    assert problem.solve([0, 0, 0]) == approx([3, 0, 6])


def test_errors_and_trust_are_exported(pool):
    def gauge(name, belief):
        metric = pool.configured.context.shared((PluginMetric, f"cost_{name}_ratio", ("belief",)), None)
        (value,) = (value for (_, label), value in metric.values.items() if label == belief)
        return value

    pool.serve(prompt := pool.text(4000), ttft=0.09, rest=3, on=pool.endpoints[0])
    assert gauge("prediction_error", "ttft") < 0.01
    assert gauge("trust", "ttft") == gauge("trust", "cached_tokens") == 1
    for i in range(100):
        pool.serve(prompt, on=pool.endpoints[0], ttft=(0.01, 3, 60)[i % 3], rest=3, usage=Usage(1000, 50, 0))
    assert gauge("prediction_error", "ttft") > 2 and gauge("prediction_error", "cached_tokens") > 0.01
    assert gauge("trust", "ttft") == gauge("trust", "cached_tokens") == 0


def test_state_from_a_replica_of_the_first_release_is_read(pool):
    request = pool.request(target_model="base", remote_bytes=4000)
    state = {"sequences": 2, "hashes": [([7], [64])], "cached_bytes": [400]}
    pool.model.import_state(request, ReplicatedState(state, pool.endpoints[:1]), 0.0)
    pool.router.book_remote(request, Route(pool.endpoints[:1]))
    load = pool.model.loads[pool.endpoints[0]]
    assert (load.sequences, load.context_tokens, load.memory.cache.pins) == (2, 1000, {7: 1})
