"""Each term of the cost, against a value worked out by hand at the speeds that the policy starts with."""

import math

import pytest
from pytest import approx

from epp.plugin import Endpoint, Predictor, Usage
from epp.plugins.cost.prediction import TERMS
from tests.plugins.cost.rig import Pool

S_PER_WORK = 6e-5
PROMPT = b"p" * 8000
"""2,000 tokens."""
PREFILL_S = S_PER_WORK * 2000 * (1 + 2000 / 65536)
OWN_STEP_WORK = 1 + 2000 / 1000
IDLE_STEP_S = S_PER_WORK * (300 + OWN_STEP_WORK)
OUTPUT_TOKENS = 256


def term(pool, name, prompt=PROMPT, **fields):
    """Its value on the first two endpoints."""
    return list(pool.scores(prompt, **fields).terms[name][:2])


def predict(pool, prompt=PROMPT, on=0):
    return pool.scorer.predict(pool.request(prompt, target_model="base"), pool.endpoints[on])


def test_on_an_idle_endpoint_a_request_costs_its_own_prefill_and_decode(pool):
    own = {"prefill": PREFILL_S, "decode": 0.3 * OUTPUT_TOKENS * IDLE_STEP_S}
    prediction = predict(pool)
    assert prediction.terms == approx(dict.fromkeys(TERMS, 0) | own)
    assert prediction.ttft_s == approx(PREFILL_S + 1.5 * IDLE_STEP_S)
    assert prediction.time_per_token_s == approx(IDLE_STEP_S)


def test_backlog_is_twice_the_wait_for_our_earlier_prefills_and_ttft_counts_it_once(pool):
    earlier = pool.send(pool.text(8000), on=pool.endpoints[0])
    pool.now += 0.1
    admission_s = 1.5 * S_PER_WORK * (300 + 2 * OWN_STEP_WORK)
    wait_s = PREFILL_S - 0.1 + admission_s
    assert term(pool, "backlog") == approx([2 * wait_s, 0])
    assert predict(pool).ttft_s == approx(wait_s + PREFILL_S + admission_s)
    earlier.first_token()
    assert term(pool, "backlog") == [0, 0]


def test_an_overdue_prefill_is_no_backlog(pool):
    pool.send(pool.text(8000), on=pool.endpoints[0])
    pool.now += 1
    assert term(pool, "backlog") == [0, 0]


def test_queue_is_two_typical_prefills_for_each_unexplained_waiting_request_and_ttft_counts_one(pool):
    pool.scrape(pool.endpoints[0], waiting=5)
    queue_s = 5 * S_PER_WORK * 1000 * (1 + 1000 / 65536)
    assert term(pool, "queue") == approx([2 * queue_s, 0])
    assert predict(pool).ttft_s == approx(queue_s + PREFILL_S + 1.5 * (IDLE_STEP_S + 5 * S_PER_WORK))


def test_prefill_leaves_out_cached_tokens_and_lost_hit_charges_the_others_four_times_for_them(pool):
    pool.serve(PROMPT[:2048], on=pool.endpoints[0], ttft=0, rest=0)
    assert term(pool, "prefill") == approx([S_PER_WORK * 1488 * (1 + 2512 / 65536), PREFILL_S])
    assert term(pool, "lost_hit") == approx([0, 4 * S_PER_WORK * 512])


def test_stall_is_the_pause_that_its_prefill_gives_each_running_answer(pool):
    pool.scrape(pool.endpoints[0], running=10)
    assert term(pool, "stall") == approx([0.3 * 10 * PREFILL_S * PREFILL_S / (PREFILL_S + 1), 0])


def test_crowding_is_what_it_adds_to_the_steps_of_each_running_answer(pool):
    pool.scrape(pool.endpoints[0], running=10)
    assert term(pool, "crowding") == approx([0.3 * 10 * OUTPUT_TOKENS * S_PER_WORK * OWN_STEP_WORK, 0])


def test_decode_is_stretched_by_the_share_of_recent_time_that_went_to_prefills(pool):
    booking = pool.send(pool.text(400_000), on=pool.endpoints[0])
    pool.now += 10
    booking.first_token()
    pool.scrape_all()
    busy_share = 1 - math.exp(-10 / 20)
    per_token_s = (IDLE_STEP_S + S_PER_WORK * (1 + 100)) / (1 - busy_share)
    assert term(pool, "decode", max_tokens=50) == approx([0.3 * 50 * per_token_s, 0.3 * 50 * IDLE_STEP_S])
    assert predict(pool).time_per_token_s == approx(per_token_s)


def test_memory_wait_grows_with_the_share_of_memory_that_must_be_freed():
    pool = Pool(num_blocks=1000)
    pool.scrape(pool.endpoints[0], running=1, kv_usage=15 / 16)
    lacking_tokens = 2000 + 32 - 1000
    step_s = IDLE_STEP_S + S_PER_WORK * (1 + 15)
    assert term(pool, "memory_wait") == approx([10 * lacking_tokens / 15_000 * OUTPUT_TOKENS * step_s, 0])


def test_a_prefix_that_a_running_request_holds_needs_no_more_memory():
    pool = Pool(num_blocks=200)
    pool.send(PROMPT, on=pool.endpoints[0])
    assert term(pool, "memory_wait")[0] == 0 < term(pool, "memory_wait", pool.text(8000))[0]


def test_unseen_is_the_others_mean_queue_plus_a_second_once_a_scrape_is_overdue(pool):
    assert "unseen" not in pool.scores(PROMPT).terms
    for penalty_s in 0, 1:
        pool.now += 3
        for waiting, endpoint in enumerate(pool.endpoints[1:]):
            pool.scrape(endpoint, waiting=waiting)
        assert term(pool, "unseen") == approx([2 * S_PER_WORK * 1000 * (1 + 1000 / 65536) + penalty_s, 0])


def test_overdue_grows_with_each_late_stream_until_the_endpoint_makes_a_token(pool):
    first, endpoint = pool.send(PROMPT, on=pool.endpoints[1], stream=True), pool.endpoints[0]
    first.first_token()
    due_s = 2 * predict(pool, b"a" * 400).ttft_s + 0.1
    streams = [pool.send(text * 400, on=endpoint, stream=True) for text in (b"a", b"b")]
    pool.now += due_s - 0.01
    assert "overdue" not in pool.scores(PROMPT).terms
    pool.now += 0.51
    assert term(pool, "overdue") == approx([2 * 2 * (0.5 + 0.1), 0])
    streams[0].first_token()
    assert "overdue" not in pool.scores(PROMPT).terms


def test_no_stream_is_overdue_if_the_gateway_shows_no_tokens(pool):
    pool.send(PROMPT, on=pool.endpoints[0], stream=True)
    pool.now += 1
    assert "overdue" not in pool.scores(PROMPT).terms


def test_adapter_is_the_time_to_load_it_plus_an_answer_if_no_slot_is_free():
    pool = Pool(max_lora=1)
    pool.scrape(pool.endpoints[0], running=1, running_lora=frozenset({"other"}))
    pool.scrape(pool.endpoints[2], running=1, running_lora=frozenset({"wanted"}))
    answer_s = OUTPUT_TOKENS * S_PER_WORK * 301
    assert term(pool, "adapter", target_model="wanted") == approx([0.25 + answer_s, 0.25])
    assert "adapter" not in pool.scores(PROMPT).terms


@pytest.mark.parametrize(("after_s", "external"), [(0.2, False), (0.3, True)])
def test_a_gauge_may_go_on_counting_our_finished_requests_for_a_moment(pool, after_s, external):
    for booking in [pool.send(pool.text(400), on=pool.endpoints[0]) for _ in range(5)]:
        booking.release(complete=True)
    pool.now += after_s
    pool.scrape(pool.endpoints[0], running=5)
    assert (term(pool, "crowding")[0] > 0) is external


def test_a_prediction_is_what_the_scorer_goes_by(pool):
    pool.serve(PROMPT[:4000], on=pool.endpoints[0], usage=Usage(900, 40))
    pool.send(pool.text(9000), on=pool.endpoints[0])
    pool.scrape(pool.endpoints[0], waiting=4, running=3, kv_usage=0.999)
    scores, prediction = pool.scores(PROMPT), predict(pool)
    assert isinstance(pool.scorer, Predictor)
    assert prediction.terms == {name: column[0] for name, column in scores.terms.items()}
    assert [name for name, seconds in prediction.terms.items() if not seconds] == ["lost_hit"]
    assert prediction.ttft_s == scores.facts["ttft"][0]
    assert prediction.cached_tokens == scores.facts["cached_tokens"][0] > 0


def test_asking_for_a_prediction_books_nothing_and_leaves_the_recorded_match_alone(pool):
    predict(pool)
    assert list(pool.scores(PROMPT)) == [1, 1, 1, 1]
    booking = pool.send(PROMPT)
    assert pool.scorer.predict(booking.request, booking.lease.endpoint).cached_tokens > 0
    assert pool.model.cache_match(booking.request, booking.lease.endpoint).bytes == 0


def test_an_endpoint_outside_the_pool_is_predicted_as_idle_and_has_no_speed(pool):
    stranger = Endpoint("stranger", "127.0.0.1", 1)
    assert pool.scorer.predict(pool.request(PROMPT), stranger).ttft_s == predict(pool).ttft_s
    assert pool.scorer.speed(stranger) is None


def test_speed_shows_which_endpoint_is_slow(pool):
    for endpoint in pool.endpoints * 20:
        pace = 3 if endpoint is pool.endpoints[0] else 1
        pool.serve(pool.text(8000), on=endpoint, ttft=0.3 * pace, rest=2 * pace, usage=Usage(2000, 100))
    slow, usual = map(pool.scorer.speed, pool.endpoints[:2])
    assert max(slow.prefill_vs_pool, slow.decode_vs_pool) < 0.7
    assert slow.prefill_tokens_per_s < 0.7 * usual.prefill_tokens_per_s
    assert slow.time_per_token_s == approx(6 / 99, rel=0.3)
