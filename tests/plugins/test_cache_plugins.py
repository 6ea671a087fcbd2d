"""What llm-d's precise, burst, multimodal and peer-to-peer plugins do to a pick. A token is 4 bytes."""

from collections import Counter

import pytest

from epp.config.resolved import KvEventSettings
from epp.plugin import KvEvent, Usage
from epp.testkit import Pool, SetupError, config
from tests.support.pipeline import plugin, profile, resolve
from tests.support.replicas import Replica, prompt

PRECISE, BURST = "precise-prefix-cache-producer", "burst-prefix-cache-producer"
MEDIA, MEDIA_SCORER = "mm-embeddings-cache-producer", "mm-embeddings-cache-scorer"
SOURCE = "x-kv-cache-source-host-port"


def text(name, tokens=2048):
    return prompt(name, 4 * tokens).decode()


def reading(producer, type_name="prefix-cache-scorer", **parameters):
    return plugin(type_name, prefixMatchInfoProducerName=producer, **parameters)


def steered(*plugins, count=3, **sections):
    """A pool in which a request's `to` header outweighs every other scorer."""
    steer = plugin("header-label-affinity-scorer", "steer", headerName="to", labelKey="number")
    names = [each if isinstance(each, str) else each["type"] for each in plugins]
    members = profile({"pluginRef": "steer", "weight": 100}, *(n for n in names if n.endswith("scorer")))
    labels = [{"number": str(number)} for number in range(count)]
    return Pool(config(steer, *plugins, **{"schedulingProfiles": [members]} | sections), labels)


def send(pool, words="", to=None, **options):
    return pool.send(words, headers={} if to is None else {"to": str(to)}, **options)


def scores(sent, name="prefix-cache-scorer"):
    return list(sent.scores[name].values())


def publish(pool, number, *events):
    pool._store.events.kv_events(pool.endpoints[number], events)


def compute(pool, number, words, tiers=("gpu",)):
    """The engine computes a new prompt and publishes its blocks of 16 tokens, which are returned."""
    blocks, sent = list(range(len(words) // 64)), send(pool, words, number)
    publish(pool, number, *(KvEvent("stored", tier, blocks, None, 16) for tier in tiers))
    sent.finish(Usage(len(words) // 4, 1, 0))
    pool.advance(1)
    publish(pool, number)
    return blocks


def probe(pool, words, name="prefix-cache-scorer"):
    """The scores for a prompt, which leaves no trace since the engine refuses it."""
    sent = send(pool, words)
    sent.respond(400)
    sent.finish()
    return pytest.approx(scores(sent, name), abs=0.01)


# The precise plugins


@pytest.mark.parametrize("plugins", [[PRECISE, reading(PRECISE)], [plugin("precise-prefix-cache-scorer")]])
@pytest.mark.parametrize("loss", ["removed", "cleared"])
def test_a_prefix_attracts_requests_until_the_engine_loses_it(plugins, loss):
    pool, name = steered(*plugins), plugins[-1]["type"]
    blocks = compute(pool, 1, text("a"))
    assert probe(pool, text("a"), name) == [0, 1, 0]
    assert probe(pool, text("a") + text("b"), name) == [0, 0.5, 0]
    publish(pool, 1, KvEvent(loss, "gpu", blocks))
    assert probe(pool, text("a"), name) == [0, 0, 0]


@pytest.mark.parametrize(
    ("weights", "expected"),
    [(None, 0.8), ({"gpu": 1, "cpu": 0.25}, 0.25), ({"gpu": 0.5}, 1)],
    ids=["default", "given", "unlisted"],
)
def test_a_hit_in_host_memory_counts_for_its_weight(weights, expected):
    tiers = weights and [{"name": name, "weight": weight} for name, weight in weights.items()]
    pool = steered(plugin(PRECISE, indexerConfig={"kvCacheBackendConfigs": tiers}), reading(PRECISE))
    blocks = compute(pool, 2, text("a"), ("gpu", "cpu"))
    assert probe(pool, text("a")) == [0, 0, weights["gpu"] if weights else 1]
    publish(pool, 2, KvEvent("removed", "gpu", blocks))
    assert probe(pool, text("a")) == [0, 0, expected]


def test_other_plugins_read_the_unweighted_count_from_before_the_booking():
    halved = {"kvCacheBackendConfigs": [{"name": "gpu", "weight": 0.5}]}
    pool = steered(
        plugin(PRECISE, indexerConfig=halved),
        reading(PRECISE, "inflight-load-producer"),
        reading(PRECISE, "prefix-based-pd-decider", nonCachedTokens=1100),
    )
    compute(pool, 0, text("a"))
    request, decider = (
        send(pool, text("a") + text("b", 1024), 0).request,
        pool.plugin("prefix-based-pd-decider"),
    )
    assert pool.plugin("inflight-load-producer").tokens == {pool.endpoints[0]: 1024}
    assert [decider.splits(request, e) for e in pool.endpoints] == [False, True, True]


def test_a_replica_follows_another_ones_prefixes_and_counts_only_their_uncached_tokens():
    shared = config(PRECISE, reading(PRECISE), reading(PRECISE, "inflight-load-producer"))
    one, other = Replica("one", shared), Replica("other", shared)
    one.serve(prompt("a", 8192), to=2)
    one.route(prompt("a", 8192) + prompt("b", 4096))
    other.hear(one)
    assert other.configured.context.plugins["inflight-load-producer"].tokens == {
        other.store.endpoints[2]: 1024
    }
    assert other.serve(prompt("a", 8192)) == 2


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (5557, 0, "")),
        ({"podDiscoveryConfig": {"socketPort": 6000}, "topicFilter": "kv@"}, (6000, 0, "kv@")),
        ({"zmqEndpoint": "tcp://0.0.0.0:7000"}, (5557, 7000, "")),
        ({"zmqEndpoint": "tcp://*:7000", "discoverPods": False}, (0, 7000, "")),
    ],
)
def test_the_config_says_where_events_come_from(given, expected):
    for plugins in (
        [plugin(PRECISE, kvEventsConfig=given), "precise-prefix-cache-scorer"],
        [plugin("precise-prefix-cache-scorer", kvEventsConfig=given)],
    ):
        resolved = resolve(config(*plugins))
        assert (resolved.kv_events, resolved.notes) == (KvEventSettings(False, *expected), ())


@pytest.mark.parametrize(
    ("plugins", "note"),
    [
        ([plugin("token-producer", vllm={"url": "http://127.0.0.1:1"})], "vllm: has no effect"),
        ([plugin(PRECISE, tokenProcessorConfig={"blockSize": 64})], "tokenProcessorConfig: has no effect"),
        ([plugin(PRECISE, speculativeIndexing=False)], "speculativeIndexing: has no effect"),
        ([plugin(PRECISE, indexerConfig={"kvBlockIndexConfig": {}})], "kvBlockIndexConfig: has no effect"),
        (
            [plugin(PRECISE, kvEventsConfig={"podDiscoveryConfig": {"replaySocketPort": 1}})],
            "kvEventsConfig.podDiscoveryConfig.replaySocketPort: has no effect",
        ),
        ([plugin(PRECISE, kvEventsConfig={"discoverPods": False})], "caches are only estimated"),
        (
            [plugin(PRECISE, indexerConfig={"kvCacheBackendConfigs": [{"name": "disk"}]})],
            "'disk' has no effect",
        ),
        (
            [PRECISE, plugin(PRECISE, "second", kvEventsConfig={"topicFilter": "x"})],
            "the first precise plugin",
        ),
        (
            [PRECISE, plugin("precise-prefix-cache-scorer", indexerConfig={})],
            f"settings of '{PRECISE}' apply",
        ),
        ([plugin(BURST, windowDurationMs=50)], "delays no request"),
        ([plugin("p2p-source-producer", prefillProfileName="p")], "no profile has that name"),
    ],
)
def test_a_setting_that_is_not_needed_says_so(plugins, note):
    (said,) = resolve(config("queue-scorer", *plugins)).notes
    assert note in said


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ([plugin(PRECISE, kvEventsConfig={"zmqEndpoint": "ipc:///events"})], "write it as tcp://"),
        ([plugin(PRECISE, kvEventsConfig={"zmqEndpoint": "tcp://*:70000"})], "write it as tcp://"),
        ([PRECISE, plugin(PRECISE, "second"), "precise-prefix-cache-scorer"], "or 'second'"),
        ([plugin(BURST, maxPerReplica=0)], "or -1 for no limit"),
        ([plugin(BURST, maxPrefixTokensToMatch=63)], "under one block"),
        ([plugin("p2p-source-producer", minCachedTokenDelta=0)], "minCachedTokenDelta"),
        ([MEDIA, reading(MEDIA)], "is not an approx-prefix-cache-producer"),
    ],
)
def test_a_wrong_setting_is_refused(plugins, message):
    with pytest.raises(SetupError, match=message):
        resolve(config(*plugins))


# Bursts


def bursting(**parameters):
    """Its scrapes favour one endpoint, and none comes during a burst."""
    pool = Pool(config(plugin(BURST, **parameters), reading(BURST), "load-aware-scorer"), 4)
    for number, endpoint in enumerate(pool.endpoints):
        pool.scrape(endpoint, waiting=number)
    return pool


def burst(pool, prompts):
    pool.advance(0.1)
    return [pool.endpoints.index(pool.send(words).endpoint) for words in prompts]


@pytest.mark.parametrize("order", ["aaabbbcccddd", "abcdabcdabcd", "abacbdcadbdc"])
def test_equal_prompts_go_together_and_the_groups_are_balanced(order):
    assert burst(bursting(), map(text, order)) == ["abcd".index(name) for name in order]


def test_a_group_spills_over_at_its_limit():
    assert burst(bursting(maxPerReplica=2), [text("a")] * 10) == [0, 0, 1, 1, 2, 2, 3, 3, 0, 1]


def test_nothing_is_followed_past_the_window_or_past_its_size():
    pool = bursting(maxBatchSize=3)
    assert burst(pool, map(text, "abbb")) == [0, 1, 1, 0]
    assert burst(pool, map(text, "bb")) == [0, 0]


def test_lone_requests_are_left_to_the_other_scorers_until_groups_come_again():
    pool = bursting()
    burst(pool, map(text, "abcd"))
    assert burst(pool, map(text, "efgh")) == [0, 0, 0, 0]
    assert burst(pool, map(text, "iijjkk")) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(("unit", "last"), [("requests", 0), ("tokens", 1)])
def test_groups_are_balanced_by_requests_or_by_tokens(unit, last):
    prompts = [text("long"), *(text(name, 256) for name in "bcde")]
    assert burst(bursting(balanceBy=unit), prompts) == [0, 1, 2, 3, last]


@pytest.mark.parametrize(
    ("blocks", "expected"), [(4, [0, 0, 1, 1, 2, 2, 3, 3]), (5, [0, 1, 2, 3, 0, 1, 2, 3])]
)
def test_groups_that_share_enough_blocks_go_together_up_to_an_even_share(blocks, expected):
    pool = bursting(minColocateBlocks=blocks)
    prompts = [text("shared", 4 * 64) + text(name) for name in "abcdefgh" for _ in range(2)]
    burst(pool, prompts)
    assert burst(pool, prompts)[::2] == expected


def test_the_limit_on_tokens_makes_one_group_of_prompts_that_differ_later():
    prompts = [text("shared", 128) + text(name) for name in "abc"]
    assert burst(bursting(maxPrefixTokensToMatch=128), prompts) == [0, 0, 0]


# Media


def show(pool, names, to=None):
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{name}"}} for name in names]
    messages = [{"role": "user", "content": [{"type": "text", "text": str(pool.now)}, *parts]}]
    pool.advance(1)
    return send(pool, to=to, path="/v1/chat/completions", body={"messages": messages})


def test_media_score_by_the_share_of_distinct_items_wherever_they_stand():
    pool = steered(MEDIA_SCORER)
    show(pool, "a", 0)
    show(pool, "bcd", 2)
    sent = show(pool, "daaacb")
    assert (scores(sent, MEDIA_SCORER), sent.endpoint) == ([0.25, 0, 0.75], pool.endpoints[2])
    assert scores(show(pool, ""), MEDIA_SCORER) == [0, 0, 0]


def test_an_endpoint_holds_one_item_for_two_mebibytes():
    pool = steered(plugin(MEDIA, cacheSizeInMBPerServer=5), MEDIA_SCORER)
    for name in "abac":
        show(pool, name, 1)
    assert [scores(show(pool, name, 0), MEDIA_SCORER)[1] for name in "abc"] == [1, 0, 1]


def test_a_huge_request_is_judged_by_its_first_items():
    pool = steered(MEDIA_SCORER)
    show(pool, range(192, 1000), 1)
    assert scores(show(pool, range(1000)), MEDIA_SCORER) == [0, 64 / 256, 0]


def test_replicas_share_their_media():
    one, other = Replica("one", config(MEDIA_SCORER)), Replica("other", config(MEDIA_SCORER))
    for number in range(3):
        one.serve(to=number, media_hashes=[2**64 - 1 - number])
    other.hear(one)
    assert [other.serve(media_hashes=[2**64 - 1 - number]) for number in range(3)] == [0, 1, 2]


# Peer-to-peer sources


def source(pool, words, to):
    sent = send(pool, words, to)
    sent.respond(400)
    sent.finish()
    addresses = [endpoint.address for endpoint in pool.endpoints]
    return addresses.index(sent.route.headers[SOURCE]) if SOURCE in sent.route.headers else None


@pytest.mark.parametrize(("delta", "expected"), [(1, 0), (1024, 0), (1025, None)])
def test_a_source_is_named_if_it_leads_by_the_delta(delta, expected):
    pool = steered(plugin("p2p-source-producer", minCachedTokenDelta=delta))
    send(pool, text("a"), 0).finish()
    send(pool, text("a", 1024), 1).finish()
    assert [source(pool, text("a"), to) for to in (1, 0)] == [expected, None]


def test_sources_within_a_block_of_the_best_are_drawn_by_their_queues():
    pool = steered("p2p-source-producer", count=5)
    for number, tokens in enumerate([256, 192, 128, 256]):
        send(pool, text("a", tokens), number).finish()
    pool.scrape(pool.endpoints[0], waiting=3)
    pool.endpoints[3].failed_scrapes = 1
    drawn = Counter()
    for _ in range(200):
        drawn[source(pool, text("a", 256), 4)] += 1
        pool.remove_endpoint(pool.endpoints[4])
        pool.add_endpoint({"number": "4"})
    assert drawn == pytest.approx({0: 40, 1: 160}, abs=15)


def test_with_the_precise_producer_only_host_memory_is_a_source():
    pool = steered(PRECISE, reading(PRECISE, "p2p-source-producer"))
    compute(pool, 0, text("a"))
    assert source(pool, text("a"), 2) is None
    compute(pool, 1, text("b"), ("gpu", "cpu"))
    assert source(pool, text("b"), 2) == 1


def test_the_prefill_pod_is_the_one_that_pulls():
    handler = plugin("disagg-profile-handler", deciders={"prefill": "always-disagg-pd-decider"})
    plugins = ["p2p-source-producer", "decode-filter", "prefill-filter", "always-disagg-pd-decider", handler]
    profiles = [profile(f"{role}-filter", name=role) for role in ("decode", "prefill")]
    roles = [{"llm-d.ai/role": role} for role in ("decode", "prefill")]
    pool = Pool(config(*plugins, schedulingProfiles=profiles), roles)
    pool.send(text("a")).finish()
    assert SOURCE not in pool.send(text("a")).route.headers
    pool.remove_endpoint(pool.endpoints[1])
    pool.add_endpoint(roles[1])
    assert pool.send(text("a")).route.headers[SOURCE] == pool.endpoints[0].address
