"""Slower tiers, resets and answers, as the default policy sees them."""

from random import Random

import pytest
from pytest import approx

from epp.core.types import Metrics, Usage
from epp.plugins.cost.model import CostModel
from tests.plugins.cost.rig import Pool
from tests.support.replicas import Replica

SIZE = 8192
"""Bytes of a prompt that is whole blocks. The device below holds four."""
TOKENS = SIZE // 4
DEVICE = {"num_blocks": 4 * TOKENS // 16}


def fill(pool, count, **fields):
    prompts = [pool.text(SIZE) for _ in range(count)]
    for prompt in prompts:
        pool.serve(prompt, on=pool.endpoints[0], max_tokens=1, **fields)
    return prompts


def held(pool, prompts):
    return [pool.cached(prompt)[0] > TOKENS / 2 for prompt in prompts]


@pytest.mark.parametrize(
    ("tier", "count"),
    [({}, 4), ({"offloads": True, "offload_tokens": 10 * TOKENS}, 10), ({"offloads": True}, 16)],
)
def test_the_model_is_as_large_as_the_largest_tier(tier, count):
    pool = Pool(2, **DEVICE, **tier)
    assert held(pool, fill(pool, 20)) == [False] * (20 - count) + [True] * count


def test_a_hit_in_a_slower_tier_costs_its_load_time():
    pool = Pool(2, **DEVICE, offloads=True, offload_s_per_token=1e-5)
    oldest, *_, newest = fill(pool, 8)
    slow, fast = pool.scores(oldest), pool.scores(newest)
    assert slow.terms["cache_load"] == approx([1e-5 * TOKENS, 0], rel=0.01)
    assert "cache_load" not in fast.terms
    assert slow.facts["ttft"][0] - fast.facts["ttft"][0] == approx(1e-5 * TOKENS, rel=0.01)
    match = pool.model.cache_match(pool.request(oldest, target_model="base"), pool.endpoints[0])
    assert match.tokens == {"gpu": 0, "cpu": TOKENS - 1}
    assert pool.send(oldest).lease.endpoint is pool.endpoints[0]


def replay(pool, true_size, rounds):
    """Cycles through nine prompts on an engine that holds `true_size`, and says so only in `usage`."""
    prompts, expected = [pool.text(SIZE) for _ in range(9)], []
    for turn in range(9 * rounds):
        hit = turn >= 9 and true_size >= 9
        expected += held(pool, [prompt := prompts[turn % 9]])
        pool.serve(prompt, on=pool.endpoints[0], usage=Usage(TOKENS, 1, TOKENS * hit))
    return expected[-9:]


def test_a_tier_that_no_metric_shows_is_learned_from_hits_that_surprise():
    assert replay(Pool(2, **DEVICE), true_size=12, rounds=4) == [True] * 9


def test_a_tier_that_was_guessed_too_large_shrinks():
    pool = Pool(2, **DEVICE, offloads=True)
    replay(pool, true_size=6, rounds=4)
    assert 1.25 < pool.model.caches.tier_size.multiple < 9 / 4


def test_hits_that_others_left_in_a_warm_engine_are_no_sign_of_a_tier():
    pool = Pool(2, **DEVICE)
    fill(pool, 3, usage=Usage(TOKENS, 1, TOKENS))
    assert pool.model.caches.tier_size.multiple == 1


@pytest.mark.parametrize("source", ["usage", "counters"])
@pytest.mark.parametrize(("hits", "kept"), [((0, 0, 0), False), ((0, 0, 1, 0), True)])
def test_misses_in_a_row_reveal_a_reset(source, hits, kept):
    counters = {"cache_queries": 0, "cache_hits": 0} if source == "counters" else {}
    pool, first = Pool(2, **counters), []

    def serve(prompt, cached):
        if counters:
            pool.gauges["cache_queries"] += len(prompt) // 4
            pool.gauges["cache_hits"] += cached
        usage = Usage(len(prompt) // 4, 8, None if counters else cached)
        pool.serve(prompt, on=pool.endpoints[0], usage=usage)

    for _ in range(10):
        first.append(pool.text(SIZE + 100))
        serve(first[-1], 0)
    serve(first[0] + pool.text(2000), TOKENS)
    for prompt, hit in zip(first[4:], hits, strict=False):
        serve(prompt + pool.text(2000), TOKENS * hit)
    untouched = first[1:4] + first[8:]
    matched = [pool.model.estimate(pool.request(p, target_model="base")) for p in untouched]
    load = pool.model.loads[pool.endpoints[0]]
    assert [each.cached_tokens(load) > 0 for each in matched] == [kept] * 5
    assert pool.model.estimate(pool.request(first[4], target_model="base")).cached_tokens(load) >= TOKENS


def test_misses_among_the_oldest_of_a_full_cache_are_no_reset():
    pool = Pool(2, num_blocks=16 * TOKENS // 16)
    first = [pool.text(SIZE + 100) for _ in range(20)]
    for prompt in first:
        pool.serve(prompt, on=pool.endpoints[0], usage=Usage(TOKENS + 25, 8, 0))
    pool.serve(first[19] + pool.text(600), on=pool.endpoints[0], usage=Usage(TOKENS + 175, 8, TOKENS))
    for prompt in first[7:10]:
        pool.serve(prompt + pool.text(600), on=pool.endpoints[0], usage=Usage(TOKENS + 175, 8, 0))
    load = pool.model.loads[pool.endpoints[0]]
    matched = [pool.model.estimate(pool.request(prompt, target_model="base")) for prompt in first]
    assert [each.cached_tokens(load) > 0 for each in matched] == [False] * 7 + [True] * 13


def test_a_restart_empties_every_tier():
    pool = Pool(2, **DEVICE, offloads=True)
    prompts = fill(pool, 8)
    pool.scrape(pool.endpoints[0], cache_resets=1)
    assert not any(held(pool, prompts))


def test_a_next_turn_finds_the_answer_that_it_quotes(pool):
    first = pool.text(SIZE)
    pool.serve(first, on=pool.endpoints[0], api="chat", usage=Usage(TOKENS, 500))
    assert pool.cached(first + pool.text(2400), api="chat") == [TOKENS + 500, 0, 0, 0]
    assert pool.cached(first + pool.text(400), api="chat")[0] == TOKENS, "too short to contain it"
    assert pool.cached(first + pool.text(2400))[0] == TOKENS, "plain text may go on in any way"


@pytest.mark.parametrize("counted", [700, 1900])
def test_a_next_turn_is_as_long_as_the_engine_counted_the_turn_before(pool, counted):
    for _ in range(50):
        pool.serve(pool.text(4096), usage=Usage(1024, 10))
    pool.serve(first := pool.text(4096), usage=Usage(counted, 10), on=pool.endpoints[0], api="chat")
    assert pool.cached(first + pool.text(400), api="chat")[0] == approx(counted + 10, abs=15)


def test_answers_stop_counting_where_templates_drop_them(pool):
    for _ in range(6):
        pool.serve(first := pool.text(SIZE), on=pool.endpoints[0], api="chat", usage=Usage(TOKENS, 500, 0))
        expected = pool.cached(second := first + pool.text(2400), api="chat")[0]
        pool.serve(second, on=pool.endpoints[0], api="chat", usage=Usage(TOKENS + 600, 1, TOKENS))
    assert expected < TOKENS + 60


def test_a_stored_response_is_part_of_the_prompt_that_names_it(pool):
    instructions, previous, history = pool.text(SIZE), "", TOKENS
    for turn in range(3):
        fields = {"api": "responses", "response_id": previous}
        prompt = instructions + pool.text(400)
        assert pool.cached(prompt, **fields) == approx([history if turn else 0, 0, 0, 0], abs=8)
        booking = pool.send(prompt, on=pool.endpoints[0], **fields)
        assert pool.model.estimate(booking.request).prompt_tokens == approx(history + 100, abs=8)
        booking.respond(200)
        booking.lease.response_id = previous = f"resp_{turn}"
        booking.release(complete=True, usage=Usage(history + 100, 300))
        history += 400
        pool.model.lengths.bytes_per_token = 4
    pool.scrape(pool.endpoints[0], cache_resets=1)
    assert pool.cached(instructions + pool.text(400), api="responses", response_id=previous) == [0] * 4


def test_a_replica_that_replays_the_history_knows_the_slower_tier_and_the_answers():
    a, b = Replica("a"), Replica("b")
    for replica in a, b:
        for endpoint in replica.store.endpoints:
            replica.store.set_metrics(endpoint, Metrics(0, 1, "vllm", block_size=16, offloads=True, **DEVICE))
    prompts, chat = [Random(k).randbytes(SIZE) for k in range(8)], {"api": "chat", "is_conversation": True}
    for prompt in prompts:
        a.route(prompt, to=1, **chat).release(complete=True, usage=Usage(TOKENS, 200))
    b.hear(a, age=60)
    index = b.configured.context.shared(CostModel, None)
    follow_ups = [b.request(p + bytes(1000), target_model="m", **chat) for p in (prompts[0], prompts[-1])]
    found = [index.cache_match(request, b.store.endpoints[1]).tokens for request in follow_ups]
    assert found == [{"gpu": 0, "cpu": TOKENS}, {"gpu": TOKENS + 200}]
