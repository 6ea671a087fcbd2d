"""Upstream's formulas, on values worked out from their definitions."""

from collections import Counter

import pytest
from pytest import approx

from epp.testkit import Pool
from tests.support.pipeline import GIE, Pipeline, config, plugin, profile, request


def alone(type_name, count=3, **parameters):
    return Pipeline(config(plugin(type_name, "it", **parameters), schedulingProfiles=[profile()]), count)


@pytest.mark.parametrize(
    ("type_name", "parameters", "metrics", "scores"),
    [
        ("queue-scorer", {}, {"waiting": [2, 4, 10]}, [1, 0.75, 0]),
        ("queue-scorer", {}, {"waiting": [7, 7, 7]}, [1, 1, 1]),
        ("queue-scorer", {}, {"waiting": [None, 1, 2]}, [1, 0.5, 0]),
        ("running-requests-size-scorer", {}, {"running": [9, 1, 3]}, [0, 1, 0.75]),
        ("kv-cache-utilization-scorer", {}, {"kv_usage": [0.25, None, 1.0]}, [0.75, 1, 0]),
        ("kv-cache-scorer", {}, {"kv_usage": [0.5, 0.1, 0.0]}, [0.5, 0.9, 1]),
        ("load-aware-scorer", {}, {"waiting": [0, 64, 500]}, [0.5, 0.25, 0]),
        ("load-aware-scorer", {"threshold": 10}, {"waiting": [2, 10, 11]}, [0.4, 0, 0]),
    ],
)
def test_scorers_of_scraped_metrics(type_name, parameters, metrics, scores):
    assert alone(type_name, **parameters).scraped(**metrics).scores("it") == approx(scores)


def with_adapters(pipeline):
    running, waiting = ["m", "a", "a", "a", ""], ["", "", "m", "b", "m"]
    return pipeline.scraped(
        running_lora=map(frozenset, running), waiting_lora=map(frozenset, waiting), max_lora=[1, 2, 2, 2, 2]
    )


def test_lora_scorer_takes_the_first_rule_that_applies():
    assert with_adapters(alone("lora-affinity-scorer", 5)).scores("it") == [1, 0.8, 0.6, 0, 0.8]


def test_lora_filter_chooses_between_its_two_groups():
    assert with_adapters(alone("lora-affinity-filter", 5, threshold=1)).kept("it") == [0, 2, 4]
    assert with_adapters(alone("lora-affinity-filter", 5, threshold=0)).kept("it") == [1]
    assert with_adapters(alone("lora-affinity-filter", 5)).kept("it", model="z") == [1, 4]


@pytest.mark.parametrize(
    ("parameters", "scores"),
    [({}, [1, 0.75, 0.5, 0]), ({"idleThreshold": 1, "maxBusyScore": 0.5}, [1, 1, 0.25, 0])],
)
def test_active_request_scorer_follows_bookings(parameters, scores):
    pipeline = alone("active-request-scorer", 4, **parameters)
    bookings = [pipeline.send(to) for to in (1, 2, 2, 3, 3, 3, 3)]
    assert pipeline.scores("it") == scores
    for booking in bookings:
        booking.release(complete=False)
    assert pipeline.scores("it") == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("type_name", "parameters", "metrics", "kept"),
    [
        ("low-queue-filter", {}, {"waiting": [128, 129, None]}, [0, 2]),
        ("low-queue-filter", {"threshold": 1}, {"waiting": [2, 2, 2]}, []),
        ("least-queue-filter", {}, {"waiting": [1, 4, 12]}, [0, 1]),
        ("least-queue-filter", {}, {"waiting": [1, 5, 12]}, [0]),
        ("least-kv-cache-filter", {}, {"kv_usage": [0.0, 0.25, 0.75]}, [0, 1]),
        ("least-kv-cache-filter", {}, {"kv_usage": [0.0, 0.26, 0.75]}, [0]),
        ("utilization-detector", {}, {"waiting": [4, 5, 0], "kv_usage": [0.7, 0.1, 0.8]}, [0]),
        ("utilization-detector", {"headroom": 0.2}, {"waiting": [6, 5, 0], "kv_usage": [0, 0, 0.9]}, [1, 2]),
        ("utilization-detector", {}, {"waiting": [5, 6, 7]}, [0, 1, 2]),
    ],
)
def test_filters_of_scraped_metrics(type_name, parameters, metrics, kept):
    assert alone(type_name, **parameters).scraped(**metrics).kept("it") == kept


@pytest.mark.parametrize(
    ("waiting", "branches", "kept"),
    [
        ([0, 0, 9], {"nextOnSuccess": "kv"}, [1]),
        ([9, 9, 9], {"nextOnSuccess": "kv"}, []),
        ([9, 9, 9], {"nextOnFailure": "kv"}, [2]),
        ([0, 0, 9], {"nextOnFailure": "kv"}, [0, 1]),
        ([9, 9, 9], {"nextOnSuccessOrFailure": "kv"}, [2]),
        ([0, 0, 9], {"nextOnSuccessOrFailure": "kv", "nextOnSuccess": "low"}, [0, 1]),
    ],
)
def test_decision_tree(waiting, branches, kept):
    branches = {key: {"decisionTree": {"current": {"pluginRef": name}}} for key, name in branches.items()}
    tree = plugin("decision-tree-filter", "it", current={"pluginRef": "low"}, **branches)
    text = config(tree, plugin("low-queue-filter", "low", threshold=1), plugin("least-kv-cache-filter", "kv"))
    assert Pipeline(text).scraped(waiting=waiting, kv_usage=[0.9, 0.5, 0.0]).kept("it") == kept


ROLES = [
    None,
    "decode",
    "prefill",
    "encode",
    "both",
    "prefill-decode",
    "encode-prefill",
    "encode-prefill-decode",
]
ROLE = "llm-d.ai/role"


def expression(operator, *values):
    return {"matchExpressions": [{"key": ROLE, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("type_name", "parameters", "kept"),
    [
        ("decode-filter", {}, [0, 1, 4, 5, 7]),
        ("prefill-filter", {}, [2, 4, 5, 6, 7]),
        ("encode-filter", {}, [3, 6, 7]),
        ("by-label", {"label": ROLE, "validValues": ["both"]}, [4]),
        ("by-label", {"label": ROLE, "validValues": ["both"], "allowsNoLabel": True}, [0, 4]),
        ("by-label-selector", {"matchLabels": {ROLE: "encode"}}, [3]),
        ("label-selector-filter", {}, [0, 1, 2, 3, 4, 5, 6, 7]),
        ("label-selector-filter", expression("In", "decode", "both"), [1, 4]),
        ("label-selector-filter", expression("NotIn", *ROLES[2:]), [0, 1]),
        ("label-selector-filter", expression("Exists"), [1, 2, 3, 4, 5, 6, 7]),
        ("label-selector-filter", expression("DoesNotExist"), [0]),
        ("label-selector-filter", expression("In", "decode") | {"matchLabels": {ROLE: "both"}}, []),
    ],
)
def test_label_filters(type_name, parameters, kept):
    text = config(plugin(type_name, **parameters), "queue-scorer")
    pool = Pool(text, [{ROLE: role} if role else {} for role in ROLES])
    assert list(pool.send().scores.get("queue-scorer", ())) == [pool.endpoints[i] for i in kept]


def picks(type_name, scores, **parameters):
    """The share of picks that each order of endpoints got."""
    pipeline = alone(type_name, len(scores), **parameters)
    picker, endpoints = pipeline.context.plugins["it"], pipeline.endpoints
    counts = Counter(
        "".join(e.name[1] for e in picker.pick(request(), endpoints, scores)) for _ in range(2000)
    )
    return approx({order: count / 2000 for order, count in counts.items()}, abs=0.04)


def test_max_score_picker_breaks_ties_at_random():
    assert picks("max-score-picker", [2, 1, 2]) == {"0": 0.5, "2": 0.5}
    assert picks("max-score-picker", [2, 1, 3], maxNumOfEndpoints=0) == {"2": 1}
    assert picks("max-score-picker", [2, 1, 2], maxNumOfEndpoints=5) == {"021": 0.5, "201": 0.5}


def test_random_pickers():
    assert picks("random-picker", [9, 0], maxNumOfEndpoints=3) == {"01": 0.5, "10": 0.5}
    assert picks("weighted-random-picker", [3e-4, 1e-4, 0]) == {"0": 0.75, "1": 0.25}
    assert picks("weighted-random-picker", [0, 0]) == {"0": 0.5, "1": 0.5}
    assert picks("weighted-random-picker", [0, 1], maxNumOfEndpoints=2) == {"10": 1}


def test_utilization_is_the_uncapped_mean_of_the_worse_ratio():
    pipeline = Pipeline(config()).scraped(waiting=[10, 0, 1], kv_usage=[0.0, 0.4, None])
    assert pipeline.saturation() == approx((2 + 0.5 + 0.2) / 3)
    pipeline.store.set_endpoints([])
    assert pipeline.saturation() == 1


def test_stale_metrics_count_neither_way():
    pipeline = Pipeline(config("utilization-detector")).scraped(age=0.3, waiting=[50, 50, 0])
    assert pipeline.saturation() == 0
    pipeline.endpoints[0].metrics.interval = 1.0
    assert pipeline.saturation() == 10
    pipeline.endpoints[0].metrics.waiting = 0
    assert pipeline.kept("utilization-detector") == [0]


def test_only_negative_priorities_are_shed():
    pool = Pool(config(), endpoints=1)
    pool.scrape(pool.endpoints[0], waiting=5)
    assert pool.send().endpoint
    assert pool.send(priority=-1).error.code.status == 429


@pytest.mark.parametrize(
    ("mode", "saturation", "kept"),
    [("requests", 3 / 6, [1, 2]), ("tokens", 120 / 300, [0, 2]), ("hybrid", 2 / 3, [2])],
)
def test_concurrency_detector(mode, saturation, kept):
    detector = plugin(
        "concurrency-detector", "it", concurrencyMode=mode, maxConcurrency=2, maxTokenConcurrency=100
    )
    fields = {"saturationDetector": {"pluginRef": "it"}, "schedulingProfiles": [profile()]}
    pipeline = Pipeline(config(detector, **fields))
    for to, size in [(0, 40), (0, 40), (1, 400)]:
        pipeline.send(to, b"x" * size)
    assert (pipeline.saturation(), pipeline.kept("it")) == (saturation, kept)


@pytest.mark.parametrize(
    ("header", "kept"),
    [
        (None, []),
        ("127.0.0.9", []),
        ("127.0.0.2:9", []),
        ("127.0.0.3, 127.0.0.1:8000,,127.0.0.3:8000", [2, 0]),
    ],
)
def test_header_based_testing_filter(header, kept):
    headers = {"test-epp-endpoint-selection": header} if header else {}
    assert alone("header-based-testing-filter").kept("it", headers=headers) == kept
    lenient = alone("header-based-testing-filter", keepAllWithoutHeader=True)
    assert lenient.kept("it", headers=headers) == (kept if header else [0, 1, 2])


@pytest.mark.parametrize(
    ("served", "value"),
    [
        ("127.0.0.2:8000", "127.0.0.2:8000"),
        ("", "fail: missing destination endpoint served metadata"),
        (None, "fail: missing envoy lb metadata"),
    ],
)
def test_served_verifier(served, value):
    booking = Pipeline(config("destination-endpoint-served-verifier", api=GIE)).send(0)
    assert booking.respond(200, served) == {"x-conformance-test-served-endpoint": value}
