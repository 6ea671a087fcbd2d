"""Where the default policy sends requests, and what it learns from them."""

import math
from collections import Counter

import pytest

from epp.core.types import Endpoint, Metrics, Route, Usage
from tests.plugins.cost.rig import Pool
from tests.support.routing import config_of


def test_the_decision_explains_the_pick_in_seconds(pool):
    prompt = pool.text(8000)
    pool.serve(prompt, on=pool.endpoints[2])
    pool.send(pool.text(4000), on=pool.endpoints[0])
    booking = pool.send(prompt + pool.text(400))
    scores = booking.decision.runs[0].columns[0].scores
    costs = [sum(column[i] for column in scores.terms.values()) for i in range(4)]
    assert booking.lease.endpoint is pool.endpoints[2]
    assert list(scores) == pytest.approx([costs[2] / cost for cost in costs])
    assert list(scores.facts["cached_tokens"]) == [0, 0, 2000, 0]
    assert scores.facts["ttft"][2] < scores.facts["ttft"][1] < scores.facts["ttft"][0]
    hit = pool.model.cache_match(booking.request, booking.lease.endpoint)
    assert (hit.bytes, round(hit.share, 2)) == (8000, 0.95)


@pytest.mark.parametrize("system", [0, 300, 20_000])
@pytest.mark.parametrize("pace", [1, 0.01])
def test_short_turns_return_to_their_pod(pool, system, pace):
    shared = pool.text(system)
    for endpoint in pool.endpoints:
        pool.serve(shared + pool.text(100), on=endpoint)
    for _ in range(10):
        prompt = shared + pool.text(100)
        home = pool.serve(prompt, ttft=0.1 * pace, rest=pace)
        for _ in range(4):
            prompt += pool.text(80)
            assert pool.serve(prompt, ttft=0.1 * pace, rest=pace) is home


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(("ttft", "sigma"), [(0.001, 1.0), (0.02, 0.5), (0.5, 0.15)])
def test_unique_prompts_spread_at_random_on_an_idle_pool(pool, ttft, sigma, streamed):
    def serve():
        first, rest = (ttft * pool.rng.lognormvariate(0, sigma) for _ in range(2))
        prompt = b"\nuser:Request number " + pool.text(200)
        return pool.serve(prompt, ttft=first, rest=4 * rest, usage=Usage(55, 20), streamed=streamed)

    picks = [serve() for _ in range(600)][-200:]
    assert min(picks.count(endpoint) for endpoint in pool.endpoints) > 30
    assert any(picks[i] is picks[i + 1] for i in range(199))


def test_a_burst_spreads_between_scrapes(pool):
    assert pool.burst(40) == [10, 10, 10, 10]


def test_load_outweighs_a_hot_prefix(pool):
    prefix = pool.text(8000)
    pool.serve(prefix)
    picks = Counter(pool.send(prefix + pool.text(2000)).lease.endpoint for _ in range(200))
    assert min(picks[endpoint] for endpoint in pool.endpoints) > 30


@pytest.mark.parametrize("gauges", [{"waiting": 10}, {"running": 30}, {"kv_usage": 0.95}])
def test_load_that_we_did_not_send_is_avoided(pool, gauges):
    pool.scrape(pool.endpoints[1], **gauges)
    assert pool.burst(9) == [3, 0, 3, 3]


def test_a_long_external_queue_outweighs_a_cache_hit_even_on_fast_servers(pool):
    prompt = pool.text(1000)
    for _ in range(30):
        home = pool.serve(prompt, ttft=0.001, rest=0.001)
    pool.scrape(home, waiting=20)
    assert pool.send(prompt).lease.endpoint is not home


def test_the_one_idle_looking_endpoint_does_not_take_a_whole_burst(pool):
    for endpoint in pool.endpoints[1:]:
        pool.scrape(endpoint, waiting=3, running=5)
    first, *others = pool.burst(100, size=4000)
    assert max(others) < first < 35


def test_a_scrape_of_our_own_requests_is_not_counted_twice(pool):
    home = pool.endpoints[0]
    bookings = [pool.send(pool.text(400), on=home) for _ in range(5)]
    scraped = Metrics(pool.now, 0.05, waiting=3, running=2, kv_usage=0.01)
    pool.now += 0.02
    for booking in bookings:
        booking.release(complete=True)
    pool.store.set_metrics(home, scraped)
    assert list(pool.scores(pool.text(400))) == [1, 1, 1, 1]


def test_an_endpoint_whose_metrics_are_stale_is_used_last_until_it_recovers(pool):
    pool.now += 10
    for endpoint in pool.endpoints[1:]:
        pool.scrape(endpoint)
    assert pool.burst(6) == [0, 2, 2, 2]
    pool.scrape(pool.endpoints[0])
    assert pool.burst(2) == [2, 0, 0, 0]


def test_an_endpoint_that_answers_with_no_metrics_takes_its_share(pool):
    pool.now += 10
    for endpoint in pool.endpoints[1:]:
        pool.scrape(endpoint)
    pool.endpoints[0].blank = True
    assert pool.burst(8) == [2, 2, 2, 2]


@pytest.mark.parametrize(("seconds", "least", "most"), [(60, 6e-5, 6e-5), (0.05, 1e-5, 1.3e-5)])
def test_an_answer_of_unknown_length_can_show_an_engine_fast_but_never_slow(pool, seconds, least, most):
    for _ in range(100):
        pool.serve(pool.text(16_000), ttft=0, rest=seconds, streamed=False)
    assert least <= pool.model.speeds.prefill_s_per_work <= most
    assert (pool.model.lengths.output_tokens.value > 3000) is (seconds == 60)


def test_with_every_scrape_stale_our_own_bookings_decide(pool):
    pool.scrape(pool.endpoints[0], waiting=100, kv_usage=1.0)
    pool.now += 10
    assert pool.burst(8) == [2, 2, 2, 2]


def test_a_new_pod_takes_its_share_and_no_more(pool):
    pool.now += 10
    pool.scrape_all()
    pool.burst(20)
    pool.endpoints.append(Endpoint("new", "127.0.0.1", 9000))
    pool.store.set_endpoints(pool.endpoints)
    assert pool.burst(15) == [2, 2, 2, 2, 7]


@pytest.mark.parametrize(
    "gauges", [{"kv_usage": None}, {"kv_usage": None, "waiting": None, "running": None}, {}]
)
def test_affinity_and_balance_need_no_cache_size(gauges):
    pool = Pool(block_size=None, num_blocks=None, **gauges)
    prompt = pool.text(3000)
    assert len({pool.serve(prompt + pool.text(50)) for _ in range(10)}) == 1
    assert pool.burst(400, size=20_000) == [100] * 4


def test_the_few_blocks_that_an_idle_engine_keeps_break_no_tie(pool):
    pool.scrape(pool.endpoints[0], kv_usage=0.001)
    assert list(pool.scores(b"x")) == [1, 1, 1, 1]


@pytest.mark.parametrize("blocks", [None, 144])
def test_a_cache_size_that_is_absent_or_far_too_small_is_inferred_from_the_gauge(blocks):
    pool = Pool(num_blocks=blocks)
    home = pool.endpoints[0]
    pool.send(pool.text(40_000), on=home).first_token()
    pool.now += 1
    pool.scrape(home, running=1, kv_usage=0.25)
    assert pool.model.loads[home].memory.capacity_tokens == pytest.approx(40_000, rel=0.05)


def test_old_prompts_are_forgotten_at_the_caches_size():
    pool = Pool(1, num_blocks=1000)
    prompts = [pool.text(8000) for _ in range(20)]
    for prompt in prompts:
        pool.serve(prompt, usage=Usage(2000, 1))
    assert [pool.cached(prompt)[0] > 1900 for prompt in prompts] == [False] * 12 + [True] * 8


@pytest.mark.parametrize("status", [400, 500, 0])
def test_a_request_that_failed_earns_no_credit_and_teaches_nothing(pool, status):
    home, kept, lost = pool.endpoints[0], pool.text(2048), pool.text(4000)
    pool.serve(kept, on=home)
    before = vars(pool.model.speeds).copy(), pool.model.lengths.bytes_per_token
    for booking in [pool.send(kept + lost, on=home) for _ in range(2)]:
        pool.now += 0.001
        booking.respond(status)
        booking.release(complete=bool(status), usage=Usage(3000, 9))
    assert pool.cached(kept + lost) == [512, 0, 0, 0]
    assert (vars(pool.model.speeds), pool.model.lengths.bytes_per_token) == before
    assert list(pool.scores(pool.text(400))) == [1, 1, 1, 1]


def test_a_client_that_leaves_after_the_first_token_leaves_its_prompt_cached(pool):
    prompt = pool.text(2048)
    booking = pool.send(prompt, on=pool.endpoints[3])
    booking.first_token()
    booking.release(complete=False)
    assert pool.cached(prompt + b"more") == [0, 0, 0, 512]


def test_credit_goes_to_the_endpoint_that_served(pool):
    prompt = pool.text(2048)
    before = vars(pool.model.speeds).copy()
    booking = pool.send(prompt, on=pool.endpoints[0])
    pool.now += 30
    booking.respond(200, pool.endpoints[1].address)
    booking.release(complete=True)
    assert pool.cached(prompt + b"more") == [0, 512, 0, 0]
    assert vars(pool.model.speeds) == before


def test_a_prefill_stage_takes_the_backlog_from_the_destination(pool):
    decoder, prefiller = pool.endpoints[:2]
    prompt = pool.text(32_768)
    request = pool.request(prompt, target_model="base")
    booking = pool.router.book_remote(request, Route([decoder], {"prefill": prefiller}))
    assert [wait > 0 for wait in pool.scores(b"x").terms["backlog"]] == [False, True, False, False]
    booking.first_token()
    assert [pool.model.loads[e].sequences for e in pool.endpoints] == [1, 0, 0, 0]
    booking.release(complete=True)
    assert pool.cached(prompt + b"more") == [8192, 8192, 0, 0]


def test_a_pod_that_returns_inherits_nothing(pool):
    prompt = pool.text(2000)
    pool.serve(prompt, on=pool.endpoints[0])
    booking = pool.send(prompt, on=pool.endpoints[0])
    pool.endpoints[0] = Endpoint("pod-0", "127.0.0.1", 8000, uid="another")
    pool.store.set_endpoints(pool.endpoints)
    booking.first_token()
    booking.release(complete=True)
    assert pool.cached(prompt) == [0, 0, 0, 0]
    assert list(pool.model.loads) == [*pool.endpoints[1:], pool.endpoints[0]]
    assert pool.burst(4) == [1, 1, 1, 1]


def test_bookings_and_cache_models_survive_a_reload(pool):
    prompt = pool.text(2048)
    pool.serve(prompt, on=pool.endpoints[1])
    booking = pool.send(pool.text(2000), on=pool.endpoints[0])
    pool.configured.reload(None)
    assert pool.cached(prompt + b"more") == [0, 512, 0, 0]
    assert pool.scores(b"x")[0] < 1
    booking.release(complete=True)
    assert pool.scores(b"x")[0] == 1


def test_a_reload_to_another_policy_frees_what_is_known_of_the_caches_while_requests_are_open(pool):
    prompt, model = pool.text(2048), pool.model
    pool.serve(prompt, api="chat", usage=Usage(512, 100, None))
    booking = pool.send(prompt + pool.text(2000), api="chat")
    prefix = model.estimate(booking.request).prefix
    assert (model.lengths.turns.quoted(prefix, 4048).size, model.demand.uses(prefix)) == (400, 1)
    pool.configured.reload(config_of("queue-scorer"))
    assert (model.lengths.turns.quoted(prefix, 4048), model.demand.uses(prefix)) == (None, 0)
    booking.release(complete=True)
    assert pool.router.guard.faults.total() == 0


def test_a_stored_response_outlives_a_spell_in_which_no_pod_is_ready():
    pool = Pool(1)
    stored = pool.send(pool.text(80_000), api="responses")
    stored.lease.response_id, stored.lease.usage = "first", Usage(20_000, 100)
    stored.release(complete=True)
    endpoints = list(pool.endpoints)
    pool.router.store.set_endpoints([])
    pool.router.store.set_endpoints(endpoints)
    turn = pool.send(pool.text(400), api="responses", response_id="first")
    assert pool.model.estimate(turn.request).prompt_tokens == pytest.approx(20_200, abs=1)


@pytest.mark.parametrize("scope", [{"target_model": "other"}, {"cache_salt": "tenant"}])
def test_models_and_salts_share_no_cache(pool, scope):
    prompt = pool.text(2000)
    pool.serve(prompt)
    assert any(pool.cached(prompt))
    assert not any(pool.cached(prompt, **scope))


def test_each_item_of_a_batch_is_matched_from_its_own_start(pool):
    first, second = pool.text(512), pool.text(2048)
    pool.serve(first, second, on=pool.endpoints[2])
    assert pool.cached(second, pool.text(999), first) == [0, 0, 640, 0]


def test_a_batch_weighs_as_much_as_its_items_and_is_not_taken_for_external_load(pool):
    home = pool.endpoints[0]
    pool.send(*(pool.text(2000) for _ in range(30)), on=home)
    pool.scrape(home, running=10, waiting=20)
    assert pool.model.loads[home].external_requests == 0
    assert pool.burst(60) == [0, 20, 20, 20]


@pytest.mark.parametrize(
    ("prompts", "fields"),
    [
        ((), {"api": ""}),
        ((), {"api": "", "body_bytes": 25_000_000}),
        ((), {}),
        ((b"",), {"max_tokens": -5}),
        ((b"x" * 16,), {"has_media": True, "max_tokens": 10**400}),
        ((b"x" * 40,), {"api": "embeddings"}),
    ],
)
def test_any_request_is_balanced_on_load(pool, prompts, fields):
    bookings = [pool.send(*prompts, **fields) for _ in range(8)]
    assert [endpoint.inflight for endpoint in pool.endpoints] == [2, 2, 2, 2]
    assert max(pool.scores(b"x").facts["ttft"]) < 1
    pool.now += 1
    for booking in bookings:
        booking.release(complete=True)
    assert list(pool.scores(b"x")) == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("tokens", "fields", "expected"),
    [
        (1600, {}, 2.5),
        (4000, {}, 1.5),
        (350, {}, 8),
        (1, {}, 4),
        (0, {}, 4),
        (10**400, {}, 4),
        (1600, {"has_media": True}, 4),
        (1000, {"tokenized": True}, 4),
    ],
)
def test_bytes_per_token_follow_usage_within_bounds(pool, tokens, fields, expected):
    for _ in range(50):
        pool.serve(pool.text(4000), usage=Usage(tokens, tokens, tokens), **fields)
    assert pool.model.lengths.bytes_per_token == pytest.approx(expected, rel=0.01)
    assert all(map(math.isfinite, pool.scores(b"x").facts["ttft"]))


def test_token_ids_are_counted_exactly_whatever_text_has_taught(pool):
    for _ in range(50):
        pool.serve(pool.text(4000), usage=Usage(2000, 10))
    prompt = pool.text(2048)
    pool.serve(prompt, tokenized=True)
    assert max(pool.cached(prompt + b"more", tokenized=True)) == 512


def test_chunks_stand_in_for_missing_usage(pool):
    for _ in range(100):
        booking = pool.send(pool.text(100))
        booking.first_token()
        booking.lease.chunks = 40
        booking.release(complete=True)
    assert pool.model.lengths.output_tokens.value == pytest.approx(40, abs=3)


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("pace", [0.01, 1, 100])
def test_the_predicted_ttft_comes_to_match_the_engine(pool, pace, streamed):
    def ttft(tokens):
        return pace * (0.02 + 1e-4 * tokens * (1 + tokens / 65536))

    for _ in range(150):
        tokens, output = pool.rng.randint(100, 8000), pool.rng.randint(5, 200)
        usage, rest = Usage(tokens, output), pace * 0.015 * output
        pool.serve(pool.text(3 * tokens), ttft=ttft(tokens), rest=rest, usage=usage, streamed=streamed)
    assert list(pool.scores(pool.text(15_000)).facts["ttft"]) == pytest.approx([ttft(5000)] * 4, rel=0.2)


def test_a_slow_endpoint_gets_less_and_is_tried_again_later(pool):
    slow = pool.endpoints[0]
    for endpoint in pool.endpoints * 10:
        pace = 3 if endpoint is slow else 1
        pool.serve(pool.text(8000), on=endpoint, ttft=0.3 * pace, rest=2 * pace, usage=Usage(2000, 100))
    assert pool.scores(pool.text(8000))[0] < 0.6
    pool.now += 3600
    assert list(pool.scores(pool.text(8000))) == [1, 1, 1, 1]


def test_an_adapter_goes_where_it_is_loaded_then_where_a_slot_is_free():
    pool = Pool(max_lora=1)
    loaded, _, free, _ = pool.endpoints
    for endpoint in pool.endpoints:
        names = {loaded: {"wanted"}, free: set()}.get(endpoint, {"other"})
        pool.scrape(endpoint, running=1, running_lora=frozenset(names))
    scores = pool.scores(b"x" * 50, target_model="wanted")
    assert scores[0] > scores[2] > scores[1] == scores[3]
    assert list(pool.scores(b"x" * 50)) == [1, 1, 1, 1]


def test_an_idle_adapter_is_remembered_though_the_gauge_omits_it():
    pool = Pool(max_lora=2)
    pool.scrape(pool.endpoints[0], running_lora=frozenset({"wanted"}))
    pool.scrape_all()
    assert len({pool.serve(pool.text(200), model="wanted") for _ in range(12)}) == 1
    assert len({pool.serve(pool.text(200)) for _ in range(40)}) == 4


def test_state_is_bounded_under_endless_prompts_and_model_names():
    pool = Pool(1, num_blocks=10**9, max_lora=2)
    for i in range(3000):
        pool.serve(pool.text(300), model=f"model-{i}")
        pool.scrape(pool.endpoints[0], running_lora=frozenset({f"model-{i}"}))
    load = pool.model.loads[pool.endpoints[0]]
    assert 8000 < pool.model.cache_blocks() < 8300
    assert (len(pool.model.adapters), len(load.models.recent), load.models.running) == (1024, 3, {})
