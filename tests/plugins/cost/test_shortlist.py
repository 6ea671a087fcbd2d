"""A large pool scores only the endpoints that can win, and only where nobody would miss the others."""

from collections import Counter
from random import Random

import pytest

from epp.admin.decisions import profile
from epp.admin.history import pack
from epp.config import build_router
from epp.config.options import Settings
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Request
from epp.testkit import Pool

PODS = 200


def prompt(seed, size=8000):
    return Random(seed).randbytes(size // 2).hex()


def scraped_pool(config=None, pods=PODS):
    pool = Pool(config, pods)
    for endpoint in pool.endpoints:
        pool.scrape(endpoint, running=0, waiting=0)
    return pool


def scored(sent):
    return sent.scores["cost-scorer"].keys()


def test_every_next_turn_finds_its_pod_among_those_that_share_its_system_prompt():
    pool = scraped_pool()
    homes = [pool.send(prompt(0, 500) + prompt(k)) for k in range(1, 101)]
    for sent in homes:
        sent.finish()
    for k, home in enumerate(homes, 1):
        (sent := pool.send(prompt(0, 500) + prompt(k) + "And then?")).finish()
        assert sent.endpoint is home.endpoint
        assert len(scored(sent)) <= 11


def test_a_burst_is_spread_as_evenly_as_if_all_were_scored():
    pool = scraped_pool()
    counts = Counter(pool.send(prompt(k)).endpoint for k in range(2 * PODS))
    assert set(counts.values()) == {2}


def test_the_one_pod_with_no_queue_is_found_and_filled():
    pool = Pool(None, PODS)
    for endpoint in pool.endpoints:
        pool.scrape(endpoint, running=20, waiting=50)
    pool.scrape(free := pool.endpoints[77], running=0, waiting=0)
    assert {pool.send(prompt(k, 100)).endpoint for k in range(10)} == {free}


def test_hits_from_before_the_pool_was_large_are_found():
    pool = scraped_pool(pods=30)
    homes = [pool.send(prompt(k, 400_000)) for k in range(60)]
    for sent in homes:
        sent.finish()
    for _ in range(30):
        pool.scrape(pool.add_endpoint(), running=0, waiting=0)
    for k in range(10):
        (sent := pool.send(prompt(k, 400_000))).finish()
        assert sent.endpoint is homes[k].endpoint
    assert len(scored(sent)) <= 11


def test_a_holder_that_may_not_serve_is_not_scored():
    pool = scraped_pool()
    (first := pool.send(prompt(1))).finish()
    pool.scrape(first.endpoint, asleep=True)
    (second := pool.send(prompt(1))).finish()
    assert first.endpoint not in scored(second)
    pool.remove_endpoint(second.endpoint)
    assert {first.endpoint, second.endpoint}.isdisjoint(scored(pool.send(prompt(1))))
    pool.scrape(first.endpoint, running=0, waiting=0)
    assert first.endpoint in scored(pool.send(prompt(1)))


def test_a_new_list_of_models_is_noticed_within_a_second():
    pool = scraped_pool()
    pool.send(model="m").finish()
    for endpoint in pool.endpoints:
        endpoint.models = {"m" if endpoint is pool.endpoints[77] else "other": {}}
    pool.advance(1)
    assert pool.send(model="m").endpoint is pool.endpoints[77]


@pytest.mark.parametrize(
    "other",
    [
        "type: queue-scorer",
        "type: weighted-random-picker",
        "type: decode-filter",
        "{type: max-score-picker, parameters: {maxNumOfEndpoints: 20}}",
    ],
)
def test_beside_another_plugin_all_are_scored(other):
    head = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\nplugins:\n- type: cost-scorer\n"
    assert len(scored(scraped_pool(head, 40).send())) <= 11
    assert len(scored(scraped_pool(f"{head}- {other}", 40).send())) == 40


@pytest.mark.parametrize("emits", [False, True])
def test_a_decision_lists_each_endpoint_once_and_emitted_scores_are_complete(emits):
    store = Datastore()
    router = build_router(store, lambda: 0.0, Random(0), settings=Settings(emit_endpoint_scores=emits)).router
    store.set_endpoints(Endpoint(str(k), "127.0.0.1", k) for k in range(40))
    decision = router.submit(Request(api="chat"), print).decision
    rows = list(profile(pack(decision.runs[0]), decision.excluded, store.endpoints)["candidates"])
    assert sorted(int(row["name"]) for row in rows) == list(range(40))
    assert {row["filtered_by"] for row in rows} == ({None} if emits else {None, "shortlist"})
