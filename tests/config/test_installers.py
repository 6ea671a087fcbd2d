"""The configs that KServe writes, and those of llm-d's `v1`."""

import json
from pathlib import Path

import pytest

from epp.core.errors import SetupError
from epp.extproc.exchange import Processor
from epp.testkit import Pool
from tests.support.ext_proc import Stream, body, headers
from tests.support.pipeline import GIE, LLM_D, Pipeline, config, plugin, profile, resolve

V1 = "llm-d.ai/v1"
ROLES = [{"llm-d.ai/role": "prefill"}, {"llm-d.ai/role": "decode"}]
REF = {"pluginRef": "x"}


def split_config(handler="pd-profile-handler", api=GIE, **parameters):
    return config(
        plugin(handler, **parameters),
        *("prefill-header-handler", "prefill-filter", "decode-filter", "prefix-cache-scorer"),
        api=api,
        schedulingProfiles=[
            profile(f"{stage}-filter", "prefix-cache-scorer", name=stage) for stage in ("prefill", "decode")
        ],
    )


@pytest.mark.parametrize("api", [GIE, LLM_D])
@pytest.mark.parametrize(
    ("handler", "parameters"),
    [("pd-profile-handler", {}), ("disagg-profile-handler", {"profiles": {"decode": "decode"}})],
)
@pytest.mark.parametrize(
    ("threshold", "split"),
    [(0, [True, True, True]), (400, [False, True, False]), ("400", [False, True, False])],
)
def test_a_threshold_is_the_uncached_bytes_from_which_to_split(api, handler, parameters, threshold, split):
    pool = Pool(split_config(handler, api, threshold=threshold, **parameters), ROLES)
    assert [bool(pool.send(prompt).route.stages) for prompt in ("a" * 300, "b" * 512, "b" * 512)] == split


def test_a_named_decider_wins_over_a_threshold():
    text = split_config(threshold=9999, deciderPluginName="always-disagg-pd-decider")
    pool = Pool(text.replace("plugins:\n", "plugins:\n- type: always-disagg-pd-decider\n", 1), ROLES)
    assert pool.send().route.stages
    assert "threshold: has no effect, because a decider is named" in "".join(pool.notes)


@pytest.mark.parametrize("threshold", [-1, "many", True, float("inf")])
def test_a_threshold_that_is_no_size_is_refused(threshold):
    with pytest.raises(SetupError, match=r"c.yaml:6: plugins\[0\].parameters.threshold: should be a number"):
        resolve(split_config(threshold=threshold))


@pytest.mark.parametrize("listed", [False, True])
def test_the_extractor_works_under_its_old_name(listed):
    old, engines = "model-server-protocol-metrics", [{"name": "vllm", "queuedRequestsSpec": "my_queue"}]
    sources = [{"pluginRef": "metrics-data-source", "extractors": [{"pluginRef": old}]}] * listed
    plugins = "queue-scorer", "metrics-data-source", plugin(old, engineConfigs=engines)
    resolved = resolve(config(*plugins, api=GIE, dataLayer={"sources": sources}))
    assert (resolved.scrape.engines["vllm"].waiting.name, resolved.notes) == ("my_queue", ())


def test_v1_is_llm_ds_dialect_with_discovery_one_level_down():
    plugins = "queue-scorer", plugin("file-discovery", "x", path="/endpoints.yaml")
    resolved = resolve(config(*plugins, api=V1, dataLayer={"discovery": {"endpoints": REF}}))
    assert (resolved.dialect, resolved.file_discovery.path, resolved.notes) == (
        "llm-d",
        Path("/endpoints.yaml"),
        (),
    )
    with pytest.raises(SetupError, match="has no such parameter"):
        resolve(config(plugin("queue-scorer", typo=1), api=V1))


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"dataLayer": {"discovery": {"peers": REF}}}, "dataLayer.discovery.peers"),
        ({"dataLayer": {"crossReplica": {"syncerPluginRef": "x"}}}, "crossReplica.syncerPluginRef"),
        ({"requestHandler": {"rejectClientPromptIDs": True}}, "requestHandler.rejectClientPromptIDs"),
        ({"flowControl": {"priorityBands": [{"maxRequestsPerFlow": "9"}]}}, r"\[0\].maxRequestsPerFlow"),
    ],
)
def test_what_v1_has_and_we_lack_is_refused_with_the_nearest_thing(fields, path):
    with pytest.raises(SetupError, match=f"{path}: is not supported; .*nearest: "):
        resolve(config("queue-scorer", api=V1, featureGates=["flowControl"], **fields))


def test_what_v1_has_and_changes_nothing_here_gets_a_note():
    fields = {"metrics": {"requestITLBuckets": [1]}, "dataLayer": {"crossReplica": {"syncInterval": "1s"}}}
    notes = resolve(config("queue-scorer", api=V1, **fields)).notes
    assert [note.split(": ")[1:3] for note in notes] == [
        ["metrics", "has no effect"],
        ["dataLayer.crossReplica.syncInterval", "has no effect"],
    ]


def test_a_band_may_have_a_ttl_of_its_own():
    bands = [{"priority": 1, "defaultRequestTTL": "0s"}, {"priority": -1, "defaultRequestTTL": "2s"}]
    flow = {"saturationDetector": REF, "defaultRequestTTL": "10s", "priorityBands": bands}
    detector = plugin("concurrency-detector", "x", maxConcurrency=1)
    text = config(
        "queue-scorer",
        detector,
        api=V1,
        featureGates=["flowControl"],
        flowControl=flow,
        schedulingProfiles=[profile("queue-scorer")],
    )
    pool = Pool(text, 1)
    pool.send()
    queued = [pool.send(priority=priority) for priority in (1, 0, -1)]
    for seconds, waiting in (1.9, [1, 1, 1]), (0.2, [1, 1, 0]), (8, [1, 0, 0]), (100, [1, 0, 0]):
        pool.advance(seconds)
        assert [sent.waiting for sent in queued] == waiting


PROPAGATING = config("random-picker", api=V1, requestHandler={"propagatePriority": True})
ASK = b'{"model": "m",  "seed": 12345678901234567890, "prompt": "\\"priority\\": 1"%b}'


def forwarded(data, text=PROPAGATING, engine="", labels=None, path="/v1/completions"):
    pipeline = Pipeline(text, 1).scraped(engine=[engine])
    pipeline.endpoints[0].labels = labels or {}
    pipeline.store.models.set_objectives({"gold": 10})
    first = headers("request", {":path": path, "x-llm-d-inference-objective": "gold"})
    stream = Stream(Processor(pipeline.router)).feed(first, body("request", data, True))
    changes = stream.replies[0].request_headers.response.header_mutation.set_headers
    (length,) = (each.header.raw_value for each in changes if each.header.key == "content-length")
    assert int(length) == len(stream.forwarded("request"))
    return stream.forwarded("request")


@pytest.mark.parametrize(
    ("engine", "labels", "priority"),
    [
        ("vllm", None, b"-10"),
        ("sglang", None, b"10"),
        ("", None, b"-10"),
        ("", {"llm-d.ai/engine-type": "SGLang"}, b"10"),
        ("trtllm-serve", None, b"-999"),
    ],
)
def test_the_priority_replaces_the_clients_in_the_engines_own_order(engine, labels, priority):
    sent = forwarded(ASK % b', "priority": -999', engine=engine, labels=labels)
    assert sent == ASK % (b', "priority": ' + priority)


def test_the_priority_is_added_only_if_asked_for_and_to_a_body_that_was_parsed():
    assert json.loads(forwarded(ASK % b"")) == json.loads(ASK % b"") | {"priority": -10}
    assert forwarded(ASK % b"", config("random-picker", api=V1)) == ASK % b""
    assert forwarded(b"[1]") == forwarded(b"[1]", path="/other") == b"[1]"


@pytest.mark.parametrize(("name", "count", "noted"), [("default", 2, 1), ("default", 1, 0), ("encode", 2, 0)])
def test_a_fallback_list_is_noted_at_start_up(name, count, noted):
    picker = plugin("random-picker", maxNumOfEndpoints=count)
    notes = resolve(config(picker, schedulingProfiles=[profile("random-picker", name=name)])).notes
    assert ["maxNumOfEndpoints: a fallback list needs Istio" in note for note in notes] == [True] * noted
