"""cost-split-handler. The first guess is 0.7 s for the prefill of `long()`, and 0.1 s for its copy."""

from itertools import count

import pytest

from epp.plugin import Usage
from epp.plugins.cost.links import Links
from epp.testkit import Pool, config

HANDLER = "cost-split-handler"
SERIALS = count()
PREFILL, DECODE = {"llm-d.ai/role": "prefill"}, {"llm-d.ai/role": "decode"}


def long():
    return f"{next(SERIALS):10}" * 4000


def busy_pool(roles=(PREFILL, DECODE), **parameters):
    """Its decode pod is writing ten answers."""
    pool = Pool(config({"type": HANDLER, "parameters": parameters}), roles)
    for _ in range(10):
        sent = pool.send("Hi")
        pool.advance(0.03)
        sent.first_token()
    return pool


def test_a_long_prompt_is_prefilled_away_from_running_answers_and_a_short_one_is_not():
    pool = busy_pool()
    prefiller, decoder = pool.endpoints
    split, whole = pool.send(long()), pool.send("Hello")
    assert (split.endpoint, split.route.stages) == (decoder, {"prefill": prefiller})
    assert split.route.headers == {"x-prefiller-host-port": prefiller.address}
    assert (whole.endpoint, whole.route.stages, whole.route.headers) == (decoder, {}, {})
    assert pool.metric("disagg_decisions_total", decision_type="prefill-decode") == 1
    split.first_token()
    assert (prefiller.inflight, decoder.inflight) == (0, 12)


def test_nothing_is_split_that_need_not_be_or_that_the_sidecar_would_not_split():
    assert not Pool(config(HANDLER)).send(long(), headers={"x-slo-tpot-ms": "50"}).route.stages
    assert not busy_pool(transferTimePerToken="1ms").send(long()).route.stages
    assert not busy_pool([DECODE, DECODE]).send(long()).route.stages
    embedding = (pool := busy_pool()).send(path="/v1/embeddings", body={"input": long()})
    assert (embedding.endpoint, embedding.route.stages) == (pool.endpoints[1], {})


def test_a_pool_with_nothing_to_decode_on_refuses():
    assert Pool(config(HANDLER), [PREFILL]).send().error.code.status == 429


def test_a_prompt_that_the_decoder_has_cached_stays_there():
    pool, prompt = busy_pool(), long()
    (first := pool.send(prompt)).finish()
    assert first.route.stages and not pool.send(prompt).route.stages


@pytest.mark.parametrize("streamed", [True, False])
def test_a_slow_link_is_learned_from_the_first_few_requests(streamed):
    pool, splits = busy_pool(), 0
    while (sent := pool.send(long(), body={"stream": streamed})).route.stages and splits < 9:
        splits += 1
        pool.advance(9)
        if streamed:
            sent.first_token()
        sent.finish(Usage(10_000, 1))
    assert 1 <= splits <= 4


def test_no_more_is_sent_over_a_link_whose_copy_is_overdue():
    pool = busy_pool()
    stuck = pool.send(long())
    pool.advance(5)
    (waiting := pool.send(long())).abort()
    stuck.abort()
    assert stuck.route.stages and not waiting.route.stages and pool.send(long()).route.stages


def test_prefill_pods_keep_their_role_while_the_forecast_misses():
    pool = busy_pool()
    pool.plugin(HANDLER).model.timing_trust.value = 0.0
    assert pool.send(long()).route.stages and not pool.send("Hello").route.stages


def test_a_split_requests_answer_teaches_the_speed():
    pool = busy_pool()
    before_s = pool.plugin(HANDLER).speed(pool.endpoints[1]).time_per_token_s
    sent = pool.send(long())
    pool.advance(0.85)
    sent.first_token()
    pool.advance(100 * before_s / 3)
    sent.finish(Usage(10_000, 101))
    assert sent.route.stages
    assert pool.plugin(HANDLER).speed(pool.endpoints[1]).time_per_token_s < before_s / 2


def test_the_link_speed_settles_on_the_truth_and_later_fades():
    links = Links(10e-6)
    for now in range(100):
        links.learn(10_000, 1.0, 1.8, now)
    assert links.s_per_token(100) == pytest.approx(80e-6, rel=0.05)
    assert links.s_per_token(100 + 86_400) == pytest.approx(10e-6)


def test_a_handler_that_the_profile_leaves_out_is_noted():
    profiles = [{"name": "default", "plugins": [{"pluginRef": "queue-scorer"}]}]
    pool = Pool(config(HANDLER, "queue-scorer", schedulingProfiles=profiles))
    assert "no profile lists it" in pool.notes[0] and pool.send().endpoint
