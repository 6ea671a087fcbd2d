"""Upstream's latency plugins. Until it has timed a request, the predictor takes `long()` for 0.7 s of prefill."""

from collections import Counter
from itertools import count

import pytest

from epp.config.document import GIE_API
from epp.plugin import register
from epp.testkit import Pool, config

SERIALS = count()
PIN = "test-pin-filter"


@register(PIN)
class Pin:
    def filter(self, request, endpoints):
        return [e for e in endpoints if request.headers.get("to") in ("", e.name)]


def plugin(type_name, **parameters):
    return {"type": type_name, "parameters": parameters}


STREAMING = plugin("predicted-latency-producer", streamingMode=True)
TIERS = plugin("slo-headroom-tier-filter", epsilonExploreNeg=0)


def long():
    return f"{next(SERIALS):10}" * 4000


def send(pool, prompt="Hello", *, to=None, ttft=None, tpot=None, **fields):
    headers = {f"x-slo-{name}-ms": str(ms) for name, ms in (("ttft", ttft), ("tpot", tpot)) if ms}
    headers["to"] = to.name if to else ""
    return pool.send(prompt, headers=headers, **fields)


def with_backlogs(*plugins, backlogs=(0, 1, 2, 5), **sections):
    pool = Pool(config(PIN, *plugins, **sections), endpoints=len(backlogs))
    for endpoint, backlog in zip(pool.endpoints, backlogs, strict=True):
        for _ in range(backlog):
            send(pool, long(), to=endpoint)
    return pool


def scores(pool, scorer="latency-scorer", **request):
    (sent := send(pool, **request)).abort()
    return [sent.scores[scorer].get(endpoint) for endpoint in pool.endpoints]


def picks(pool, times=60, **request):
    counts = Counter()
    for _ in range(times):
        (sent := send(pool, **request)).abort()
        counts[pool.endpoints.index(sent.endpoint)] += 1
    return counts


def test_the_scorer_packs_up_to_the_target_or_spreads():
    least = scores(with_backlogs(STREAMING, "latency-scorer"), ttft=2000)
    assert least == [0.01, pytest.approx(0.5, abs=0.03), 1, 0]
    most = scores(
        with_backlogs(STREAMING, plugin("latency-scorer", headroomSelectionStrategy="most")), ttft=2000
    )
    assert most == [1, pytest.approx(0.5, abs=0.03), 0.01, 0]


def test_without_targets_idle_endpoints_come_first_and_then_the_soonest():
    assert scores(with_backlogs("latency-scorer")) == [0.51, 0, 0, 0]
    busy = scores(with_backlogs("latency-scorer", backlogs=(2, 1, 5)))
    assert busy[1] == 1 > busy[0] > busy[2] == 0.01


def test_without_streaming_mode_the_ttft_target_is_for_the_whole_response():
    pool = with_backlogs(TIERS, "latency-scorer")
    assert None not in scores(pool, ttft=2000)
    assert scores(pool, ttft=2000, body={"max_tokens": 1}).count(None) == 1


def test_without_predictions_the_scorer_goes_by_scrapes():
    pool = Pool(
        config(PIN, plugin("predicted-latency-producer", predictInProduce=False), TIERS, "latency-scorer")
    )
    for endpoint, waiting, kv_usage in zip(pool.endpoints, (0, 2, 4), (0.1, 0.5, 1), strict=True):
        pool.scrape(endpoint, waiting=waiting, kv_usage=kv_usage)
    assert scores(pool, ttft=1) == [0.63, 0.33, 0]


@pytest.mark.parametrize(("exploring", "kept"), [(0, {0, 1}), (1, {2, 3})])
def test_the_filter_keeps_one_tier(exploring, kept):
    pool = with_backlogs(STREAMING, plugin("slo-headroom-tier-filter", epsilonExploreNeg=exploring))
    assert set(picks(pool, ttft=1000)) == kept
    assert set(picks(pool, ttft=1)) == {0, 1, 2, 3}


def test_the_tightest_target_in_flight_protects_its_endpoint_until_it_ends():
    pool = Pool(config(PIN, STREAMING, TIERS), endpoints=2)
    tight = send(pool, to=pool.endpoints[0], tpot=10)
    send(pool, to=pool.endpoints[0])
    assert set(picks(pool, tpot=100)) == {1}
    tight.abort()
    assert set(picks(pool, tpot=100)) == {0, 1}


def test_the_admitter_refuses_only_a_sheddable_request_that_no_endpoint_could_serve_in_time():
    pool = with_backlogs(STREAMING, "latency-slo-admitter", backlogs=(2, 3))
    for endpoint in pool.endpoints:
        pool.scrape(endpoint, running=2, waiting=0, kv_usage=0.3)
    error = send(pool, ttft=500, priority=-1).error
    assert (error.code.status, error.headers["retry-after"]) == (429, "1")
    for request in (
        {"ttft": 500},
        {"priority": -1},
        {"priority": -1, "ttft": 2000},
        {"priority": -1, "tpot": 900},
    ):
        assert send(pool, **request).endpoint
    pool.scrape(pool.endpoints[1], running=0, waiting=0, kv_usage=0.3)
    assert send(pool, ttft=500, priority=-1).endpoint


@pytest.mark.parametrize(
    ("plugins", "sections"),
    [
        ([plugin("prefix-cache-affinity-filter", ttftSource="latencyPredictor", maxTTFTPenaltyMs=2000)], {}),
        (
            [
                STREAMING,
                plugin("prefix-cache-affinity-filter", maxTTFTPenaltyMs=2000, explorationProbability=0),
            ],
            {"apiVersion": GIE_API},
        ),
        ([plugin("predicted-latency-scorer", affinityMaxTTFTPenaltyMs=2000, epsilonExploreSticky=0)], {}),
    ],
    ids=["llm-d", "gie", "all-in-one"],
)
def test_affinity_yields_to_a_predicted_wait(plugins, sections):
    pool, prompt = Pool(config(PIN, *plugins, **sections), endpoints=2), long()
    send(pool, prompt, to=pool.endpoints[0]).finish()
    for _ in range(8):
        (sent := send(pool, prompt)).finish()
        assert sent.endpoint is pool.endpoints[0]
    for _ in range(6):
        send(pool, long(), to=pool.endpoints[0])
    assert 1 in picks(pool, 10, prompt=prompt)


@pytest.mark.parametrize(
    ("strategy", "ttft", "picked"),
    [
        ("least", 2000, 2),
        ("most", 2000, 0),
        ("least", 1, 0),
        ("composite-most", 2000, 1),
        ("composite-only", 2000, 3),
    ],
)
def test_the_older_scorer_draws_one_endpoint(strategy, ttft, picked):
    options = {"selectionMode": "max", "epsilonExploreNeg": 0, "headroomSelectionStrategy": strategy}
    pool = with_backlogs(plugin("predicted-latency-scorer", **options))
    for endpoint, kv_usage in zip(pool.endpoints, (0.3, 0.2, 0.3, 0.1), strict=True):
        pool.scrape(endpoint, kv_usage=kv_usage)
    assert scores(pool, "predicted-latency-scorer", ttft=ttft) == [float(i == picked) for i in range(4)]
