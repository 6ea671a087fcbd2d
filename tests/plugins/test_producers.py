"""The prefix index and token counts as each dialect defines them, and the plugins that read them."""

from random import Random

import pytest
from pytest import approx

from epp.config import build
from epp.core.errors import SetupError
from epp.plugin import CacheIndex, CacheMatch, Endpoint
from tests.support.pipeline import GIE, LLM_D, Pipeline, config, plugin, profile, request
from tests.support.routing import completed, route

SCORER, PRODUCER = "prefix-cache-scorer", "approx-prefix-cache-producer"
TEXT = Random(1).randbytes(600_000)


def sizes(pipeline):
    return [(i.name, i.plugin.cache_blocks()) for i in pipeline.router.policy.with_role(CacheIndex)]


@pytest.mark.parametrize(
    ("api", "plugins", "scraped_block", "length", "blocks"),
    [
        (GIE, [SCORER], None, 1000, 15),
        (GIE, [SCORER], None, 600_000, 256),
        (GIE, [SCORER], 32, 1000, 7),
        (GIE, [SCORER, "kv-cache-scorer"], 32, 1000, 15),
        (GIE, [plugin(SCORER, hashBlockSize=100)], 32, 1000, 10),
        (GIE, [plugin(SCORER, blockSize=100)], None, 1000, 10),
        (GIE, [plugin(SCORER, blockSize=100, blockSizeTokens=50)], None, 1000, 5),
        (GIE, [plugin(SCORER, blockSizeTokens=50, autoTune=False)], 32, 1000, 5),
        (GIE, [plugin(SCORER, maxPrefixBlocksToMatch=3)], None, 1000, 3),
        (GIE, [plugin(SCORER, maxPrefixBlocksToMatch=3, maxPrefixTokensToMatch=64)], None, 1000, 4),
        (GIE, [plugin(SCORER, lruCapacityPerServer=6)], None, 1000, 6),
        (GIE, [SCORER, "decode-filter"], None, 1000, 4),
        (GIE, [plugin(SCORER, blockSize=100), "decode-filter"], None, 1000, 10),
        (LLM_D, [SCORER], None, 1000, 4),
        (LLM_D, [SCORER], 16, 1000, 4),
        (LLM_D, [SCORER], 128, 1025, 3),
        (LLM_D, [SCORER], None, 600_000, 2048),
        (LLM_D, [SCORER], 128, 600_000, 1024),
        (LLM_D, [plugin(PRODUCER, blockSize=125)], None, 1000, 2),
        (LLM_D, [plugin(PRODUCER, maxPrefixBlocksToMatch=3)], None, 1000, 4),
        (LLM_D, [plugin(PRODUCER, maxPrefixBlocksToMatch=0, maxPrefixTokensToMatch=0)], None, 600_000, 2344),
    ],
)
def test_blocks_indexed(api, plugins, scraped_block, length, blocks):
    pipeline = Pipeline(config(*plugins, api=api)).scraped(block_size=[scraped_block] * 3)
    pipeline.send(0, TEXT[:length])
    assert sizes(pipeline) == [(PRODUCER, blocks)]


def test_capacity_follows_each_endpoints_block_count():
    pipeline = Pipeline(config(SCORER)).scraped(num_blocks=[2, 5, None])
    for to in range(3):
        pipeline.send(to, TEXT[:2560])
    assert sizes(pipeline)[0][1] == 2 + 5 + 10


@pytest.mark.parametrize("api", [GIE, LLM_D])
def test_score_is_the_share_of_blocks_held(api):
    pipeline = Pipeline(config(SCORER, api=api))
    pipeline.send(0, TEXT[:256])
    pipeline.send(1, TEXT[:768])
    assert pipeline.scores(SCORER, TEXT[:1024]) == [0.25, 0.75, 0]
    assert pipeline.scores(SCORER, TEXT[:1024], model="other") == [0, 0, 0]
    assert pipeline.scores(SCORER, TEXT[:1024], cache_salt="s") == [0, 0, 0]
    assert pipeline.scores(SCORER) == [0, 0, 0]


@pytest.mark.parametrize("api", [GIE, LLM_D])
@pytest.mark.parametrize(("status", "score"), [(200, 1), (400, 0.25), (500, 0.25)])
def test_a_failed_request_takes_back_only_the_blocks_that_it_added(api, status, score):
    pipeline = Pipeline(config(SCORER, api=api))
    pipeline.send(0, TEXT[:256]).release(complete=True)
    with completed(pipeline.send(0, TEXT[:1024])) as booking:
        booking.respond(status)
    assert pipeline.scores(SCORER, TEXT[:1024]) == [score, 0, 0]


@pytest.mark.parametrize(("api", "score"), [(GIE, 0), (LLM_D, 0.5)])
def test_only_llm_d_keys_each_item_of_a_batch(api, score):
    pipeline = Pipeline(config(SCORER, api=api))
    pipeline.send(0, TEXT[:512])
    assert pipeline.scores(SCORER, TEXT[-512:], TEXT[:512]) == [score, 0, 0]


def test_a_huge_batch_is_cut_short():
    pipeline = Pipeline(config(SCORER))
    pipeline.send(0, *(b"%d" % i for i in range(9000)))
    assert sizes(pipeline)[0][1] == 8192


def test_match_length_weight():
    pipeline = Pipeline(config(plugin(SCORER, matchLengthWeight=0.5, matchLengthScaleTokens=128)))
    pipeline.send(0, TEXT[:256])
    pipeline.send(1, TEXT[:768])
    assert pipeline.scores(SCORER, TEXT[:1024]) == [0.5 * 0.25 + 0.5 * 0.25, 0.5 * 0.75 + 0.5, 0]


def test_a_hit_is_recorded_for_the_endpoint_that_served():
    pipeline = Pipeline(config(SCORER))
    pipeline.send(1, TEXT[:512])
    booking = pipeline.send(0, TEXT[:1024])
    match = pipeline.context.plugins[PRODUCER].cache_match
    assert match(booking.request, booking.lease.endpoint) == CacheMatch({"gpu": 0}, 0, 0)
    booking.respond(200, pipeline.endpoints[1].address)
    assert match(booking.request, booking.lease.endpoint) == CacheMatch({"gpu": 128}, 512, 0.5)
    assert match(pipeline.send(0).request, pipeline.endpoints[0]) is None


def test_a_pod_that_reuses_an_address_inherits_nothing():
    pipeline = Pipeline(config(SCORER), 1)
    pipeline.send(0, TEXT[:512])
    pipeline.store.set_endpoints([Endpoint("e0", "127.0.0.1", 8000, uid="new")])
    assert pipeline.scores(SCORER, TEXT[:512]) == [0]
    assert sizes(pipeline)[0][1] == 0


@pytest.mark.parametrize(
    ("api", "plugins"),
    [
        (GIE, [plugin(SCORER, "big"), plugin(SCORER, "small", lruCapacityPerServer=4)]),
        (
            LLM_D,
            [
                plugin(SCORER, "small", prefixMatchInfoProducerName="tiny"),
                plugin(SCORER, "big"),
                plugin(PRODUCER, "tiny", lruCapacityPerServer=1),
            ],
        ),
    ],
)
def test_two_scorers_can_have_an_index_each(api, plugins):
    pipeline = Pipeline(config(*plugins, api=api), 1)
    pipeline.send(0, TEXT[:256])
    pipeline.send(0, TEXT[-256:])
    assert (pipeline.scores("big", TEXT[:256]), pipeline.scores("small", TEXT[:256])) == ([1], [0])


def tokens_in_flight(pipeline):
    return approx([(1 - score) * 10_000 for score in pipeline.scores("token-load-scorer")])


TOKEN_LOAD = plugin("token-load-scorer", queueThresholdTokens=10_000)


@pytest.mark.parametrize(
    ("api", "parameters", "max_tokens", "before", "after"),
    [
        (GIE, {}, 10, 253, 253),
        (LLM_D, {}, None, 101, 0),
        (LLM_D, {"addEstimatedOutputTokens": True}, None, 253, 152),
        (LLM_D, {"addEstimatedOutputTokens": True}, 10, 111, 10),
        (
            LLM_D,
            {"addEstimatedOutputTokens": True, "outputRatio": 9, "maxEstimatedOutputTokens": 7},
            10,
            108,
            7,
        ),
    ],
)
def test_tokens_in_flight_before_and_after_the_first(api, parameters, max_tokens, before, after):
    pipeline = Pipeline(config(TOKEN_LOAD, plugin("inflight-load-producer", **parameters), api=api), 2)
    booking = pipeline.send(1, TEXT[:404], max_tokens=max_tokens)
    assert tokens_in_flight(pipeline) == [0, before]
    booking.first_token()
    assert tokens_in_flight(pipeline) == [0, after]
    booking.release(complete=True)
    assert not pipeline.context.plugins["inflight-load-producer"].tokens


def test_llm_d_counts_uncached_tokens_and_adds_the_requests_own():
    pipeline = Pipeline(config(TOKEN_LOAD, PRODUCER), 2)
    pipeline.send(0, TEXT[:1024]).release(complete=True)
    assert pipeline.scores("token-load-scorer", TEXT[:2000]) == approx([1 - 0.0244, 1 - 0.05])
    booking = pipeline.send(0, TEXT[:2000])
    assert tokens_in_flight(pipeline) == [244, 0]
    booking.respond(200, pipeline.endpoints[1].address)
    assert tokens_in_flight(pipeline) == [0, 500]


@pytest.mark.parametrize(
    ("api", "parameters", "backlog", "kept"),
    [
        (LLM_D, {}, 0, [0]),
        (LLM_D, {"affinityThreshold": 0.81}, 0, [0, 1, 2]),
        (LLM_D, {"affinityThreshold": 0.2}, 0, [0, 1]),
        (LLM_D, {"explorationProbability": 1}, 0, [0, 1, 2]),
        (LLM_D, {"maxTTFTPenaltyMs": 1000, "peakPrefillThroughput": 100}, 100, [0]),
        (LLM_D, {"maxTTFTPenaltyMs": 1000, "peakPrefillThroughput": 100}, 101, [0, 1, 2]),
        (LLM_D, {"maxTTFTPenaltyMs": 0}, 100_000, [0]),
        (GIE, {"maxTTFTPenaltyMs": 1, "explorationProbability": 0}, 100_000, [0]),
    ],
)
def test_affinity_filter(api, parameters, backlog, kept):
    pipeline = Pipeline(config(plugin("prefix-cache-affinity-filter", "it", **parameters), api=api))
    pipeline.send(0, TEXT[:1024]).release(complete=True)
    pipeline.send(1, TEXT[:256]).release(complete=True)
    pipeline.send(0, b"x" * 4 * backlog)
    assert pipeline.kept("it", TEXT[:1280]) == kept


def test_no_hit_lru_deals_out_cold_requests_only():
    name = "no-hit-lru-scorer"
    pipeline = Pipeline(config(name))
    assert pipeline.scores(name, b"new") == [1, 0.5, 0]
    went = [route(pipeline.router, request(b"%d" % i)).lease.endpoint.name for i in range(4)]
    assert went == ["e0", "e1", "e2", "e0"]
    assert pipeline.scores(name, b"1") == [0.5, 0.5, 0.5]
    pipeline.send(1, b"1")
    assert pipeline.scores(name, b"new") == [0, 1, 0.5]


def test_building_again_on_one_context_keeps_caches_and_bookings():
    pipeline = Pipeline(config(SCORER, TOKEN_LOAD), 2)
    booking = pipeline.send(0, TEXT[:400])
    with pytest.raises(SetupError):
        build(config("queue-scorer", "nonsense"), "c.yaml", pipeline.context)
    assert "queue-scorer" not in pipeline.context.plugins

    text = config(SCORER, TOKEN_LOAD, schedulingProfiles=[profile(SCORER, "token-load-scorer", name="new")])
    pipeline.configured.reload(text)
    assert pipeline.scores(SCORER, TEXT[:400]) == [1, 0]
    assert tokens_in_flight(pipeline) == [100, 0]
    booking.release(complete=True)
    assert tokens_in_flight(pipeline) == [0, 0]


def test_a_reload_that_drops_the_producer_empties_its_index_while_requests_are_open():
    pipeline = Pipeline(config(SCORER), 2)
    booking = pipeline.send(0, TEXT[:4000])
    (producer,) = [each.plugin for each in pipeline.router.policy.with_role(CacheIndex)]
    assert producer.cache_blocks() > 0
    pipeline.configured.reload(config("queue-scorer"))
    assert producer.cache_blocks() == 0
    booking.release(complete=False)
    assert pipeline.router.guard.faults.total() == 0
