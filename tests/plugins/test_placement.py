"""Plugins that go by an endpoint's attributes, labels, load limits or place. The figures are worked by hand."""

import pytest

from epp.testkit import Pool, SetupError, config
from tests.support.pipeline import plugin, profile

CUSTOM = plugin(
    "core-metrics-extractor",
    engineConfigs=[{"name": "vllm", "customMetrics": [{"attributeKey": "heat", "metricSpec": "heat"}]}],
)
DCGM = {"sources": [{"pluginRef": "dcgm-data-source", "extractors": [{"pluginRef": "dcgm-extractor"}]}]}


def scores(pool, name, *arguments, **options):
    given = pool.send(*arguments, **options).scores[name]
    return [given.get(endpoint) for endpoint in pool.endpoints]


def kept(pool, *arguments, **options):
    """The endpoints that reached the queue-scorer, by number."""
    scored = pool.send(*arguments, **options).scores.get("queue-scorer", {})
    return [pool.endpoints.index(endpoint) for endpoint in scored]


def heated(*plugins, heats=(10, 20, 50, None)):
    pool = Pool(config(*plugins, CUSTOM), len(heats))
    for endpoint, heat in zip(pool.endpoints, heats, strict=True):
        pool.scrape(endpoint, custom={} if heat is None else {"heat": heat})
    return pool


def threshold(operator, value, attribute="heat", **rest):
    algorithm = {"type": "threshold", "threshold": {"operator": operator, "value": value}}
    return plugin("endpoint-attribute-filter", attribute=attribute, algorithm=algorithm, **rest)


def linear(better, key="heat", **normalization):
    algorithm = {"type": f"linear_{better}_is_better", "normalization": normalization}
    return plugin("endpoint-attribute-scorer", "s", attributeKey=key, algorithm=algorithm)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (threshold("LessThan", 20), [0, 3]),
        (threshold("LessThanOrEqual", 20), [0, 1, 3]),
        (threshold("GreaterThan", 20, onMissing="Fail"), [2]),
        (threshold("GreaterThanOrEqual", 20, onMissing="Fail"), [1, 2]),
        (threshold("Equal", 20, onMissing="Fail"), [1]),
        (threshold("NotEqual", 20, onMissing="Fail"), [0, 2]),
        (threshold("LessThan", 0, onMissing="Fail"), []),
        (threshold("LessThan", 0, onMissing="Fail", fallbackOnEmpty=True), [0, 1, 2, 3]),
    ],
)
def test_the_attribute_filter(entry, expected):
    pool = heated(entry, "queue-scorer")
    assert (kept(pool), pool.notes) == (expected, ())


@pytest.mark.parametrize(
    ("entry", "heats", "expected"),
    [
        (linear("higher"), (10, 20, 50, None), [0, 0.25, 1, 0]),
        (linear("lower", adaptiveRange={}), (10, 20, 50, None), [1, 0.75, 0, 0]),
        (linear("lower"), (7, 7, None), [1, 1, 0]),
        (linear("lower"), (None, None), [0, 0]),
        (linear("lower", fixedRange={"min": 15, "max": 40}), (10, 20, 50, None), [1, 0.8, 0, 0]),
    ],
)
def test_the_attribute_scorer(entry, heats, expected):
    assert scores(heated(entry, heats=heats), "s") == pytest.approx(expected)


def test_an_attribute_expires_with_its_scrape():
    pool = heated(threshold("LessThan", 15), "queue-scorer")
    assert kept(pool) == [0, 3]
    pool.advance(10)
    assert kept(pool) == [0, 1, 2, 3]


def test_gpu_utilization_in_the_older_spelling():
    entries = "dcgm-data-source", "dcgm-extractor", linear("lower", "GPUUtilization/dcgm-extractor")
    pool = Pool(config(*entries, dataLayer=DCGM))
    pool.endpoints[0].gpu_utilization, pool.endpoints[1].gpu_utilization = 0.9, 0.2
    assert (scores(pool, "s"), pool.notes) == ([0, 1, 0], ())


@pytest.mark.parametrize(
    ("entries", "note"),
    [
        ([linear("lower", "cold"), CUSTOM], "is always missing: no 'core-metrics-extractor' produces 'cold'"),
        ([threshold("Equal", 1, "GPUUtilization", producer="dcgm-extractor")], "is always missing"),
        (["dcgm-data-source"], "dataLayer.sources does not list it"),
        (["topology-affinity-scorer"], "has no effect: add a topology-extractor"),
        (["topology-extractor"], "has no effect without a topology-affinity-filter"),
        (["topology-extractor", "topology-affinity-filter"], "only a disagg-profile-handler"),
        ([plugin("k8s-notification-source", version="v1", kind="Pod")], "has no effect: no plugin"),
    ],
)
def test_what_does_nothing_says_so(entries, note):
    assert note in "\n".join(Pool(config(*entries, "queue-scorer")).notes)


def limits(*conditions, **rest):
    listed = [{"metric": metric, "maxValue": most} for metric, most in conditions]
    return plugin("utilization-filter", conditions=listed, **rest)


def custom_metrics(*entries):
    return plugin("core-metrics-extractor", engineConfigs=[{"name": "e", "customMetrics": entries}])


@pytest.mark.parametrize(
    ("entry", "error"),
    [
        (linear("lower", "a/b"), "name its producer"),
        (linear("lower", fixedRange={"min": 1, "max": 1}), "a min below its max"),
        (linear("lower", fixedRange={"max": 1}, adaptiveRange={}), "keep one"),
        (threshold("Below", 1), "LessThan"),
        (limits(), "conditions"),
        (limits(("kv-cache-utilization", 80)), "from 0 to 1"),
        (plugin("header-label-affinity-scorer", headerName=" ", labelKey="a"), "headerName"),
        (plugin("dcgm-data-source", useNodeAddress=True, port=0), "needs a port"),
        (plugin("k8s-notification-source", kind="Pod"), "version"),
        (custom_metrics({"attributeKey": "a", "metricSpec": " "}), "metricSpec"),
        (custom_metrics(*[{"attributeKey": "a", "metricSpec": "a"}] * 2), "'a' is given twice"),
    ],
)
def test_wrong_parameters_are_refused(entry, error):
    with pytest.raises(SetupError, match=error):
        Pool(config(entry))


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (limits(("waiting-queue", 4)), [0, 2]),
        (limits(("waiting-queue", 5), ("kv-cache-utilization", 0.5)), [1, 2]),
        (limits(("running-requests", 0)), [2]),
    ],
)
def test_the_utilization_filter_keeps_what_is_within_every_limit(entry, expected):
    pool = Pool(config(entry, "queue-scorer"))
    pool.scrape(pool.endpoints[0], waiting=4, running=1, kv_usage=0.6)
    pool.scrape(pool.endpoints[1], waiting=5, running=1, kv_usage=0.5)
    assert kept(pool) == expected


@pytest.mark.parametrize("falls_back", [False, True])
def test_the_utilization_filter_counts_the_picker_s_own_requests(falls_back):
    pool = Pool(config(limits(("active-requests", 0), fallbackOnEmpty=falls_back), "queue-scorer"), 2)
    assert {pool.send().endpoint, pool.send().endpoint} == set(pool.endpoints)
    assert (pool.send().error is None) == falls_back


def test_a_header_chooses_a_label():
    entry = plugin("header-label-affinity-scorer", "s", headerName="X-Slice", labelKey="slice")
    pool = Pool(config(entry), [{"slice": "a"}, {"slice": "A"}, {"slice": ""}, {}])
    assert scores(pool, "s", headers={"x-slice": "a"}) == [1, 0, 0, 0]
    assert scores(pool, "s", headers={"x-slice": ""}) == scores(pool, "s") == [0, 0, 0, 0]


RANGES = ["0-10000", " 2500 - 2500 ", "0-1500", "5500-9000", "9-1", "many", "", None]


def by_length(**parameters):
    labels = [{} if text is None else {"llm-d.ai/context-length-range": text} for text in RANGES]
    return Pool(config(plugin("context-length-aware", "s", **parameters), "queue-scorer"), labels)


def test_context_length_scores_and_filters():
    prompt = "four" * 2500
    within = 0.3 + 0.7 * (0.7 / 2 + 0.3 * 0.75)
    assert scores(by_length(), "s", prompt) == pytest.approx([within, 1, 0.15, 0.075, 0, 0, 0, 0.5])
    assert kept(by_length(enableFiltering=True), prompt) == [0, 1, 7]


def placed(role, host="", rack="", zone="", region=""):
    wider = {"rack": rack, "zone": zone, "region": region}
    labels = {f"topology.kubernetes.io/{level}": value for level, value in wider.items() if value}
    return labels | {"llm-d.ai/role": role} | ({"kubernetes.io/hostname": host} if host else {})


def split(entry, near, stage="prefill", **handler):
    """Endpoint 0 serves the other stage, and the rest serve `stage`."""
    other = "decode" if stage == "prefill" else "prefill"
    plugins = (
        "topology-extractor",
        "prefill-filter",
        "decode-filter",
        "queue-scorer",
        "always-disagg-pd-decider",
    )
    handler = plugin("disagg-profile-handler", **handler or {"deciders": {"prefill": plugins[-1]}})
    profiles = [
        profile(f"{other}-filter", name=other),
        profile(f"{stage}-filter", "t", "queue-scorer", name=stage),
    ]
    labels = [placed(other, "h", "k", "z", "r"), *(placed(stage, *place) for place in near)]
    return Pool(config(*plugins, handler, entry, schedulingProfiles=profiles), labels)


PLACES = [("h", "k", "z", "r"), ("h2", "k", "z", "r"), ("h3", "k2", "z"), ("h4", "k", "z2", "r"), ()]


def test_the_topology_scorer_does_not_confuse_racks_of_one_name():
    pool = split(plugin("topology-affinity-scorer", "t"), PLACES)
    assert scores(pool, "t") == [None, 1, 0.2, 0.05, 0.02, 0]
    assert pool.send().route.stages == {"prefill": pool.endpoints[1]}


@pytest.mark.parametrize(("level", "expected"), [("host", [1]), ("rack", [1, 2]), ("region", [1, 2, 3, 4])])
def test_the_topology_filter(level, expected):
    assert kept(split(plugin("topology-affinity-filter", "t", minAffinity=level), PLACES)) == expected


def test_the_topology_filter_keeps_all_if_none_is_close():
    assert kept(split(plugin("topology-affinity-filter", "t"), PLACES[1:])) == [1, 2, 3, 4]


def test_with_prefill_first_the_decode_pod_follows_and_a_node_stands_in_for_the_host_label():
    pool = split(plugin("topology-affinity-filter", "t"), [(), ()], "decode", stageOrder="prefill-first")
    pool.endpoints[2].node = "h"
    assert kept(pool) == [2]
