import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from epp.config import gaps, read_file
from epp.config.plugins import built_in
from epp.config.resolved import EngineSpec, FileDiscovery, MetricSpec, ScrapeSettings, parse_metric_spec
from epp.config.settings_entries import ENGINES
from epp.core.errors import SetupError
from epp.scrape import engines
from tests.support.pipeline import GIE, LLM_D, Pipeline, config, plugin, profile, request, resolve
from tests.support.routing import route

HEAD = f"apiVersion: {LLM_D}\nkind: EndpointPickerConfig\n"


def refusal(text, **options):
    with pytest.raises(SetupError) as error:
        resolve(text, **options)
    return str(error.value)


def parameters(resolved, name):
    return next(info.parameters for info in resolved.plugins if info.name == name)


def shape(resolved):
    (run,) = resolved.policy.scheduler.profiles.values()
    return [f.name for f in run.filters], [(s.name, s.weight) for s in run.scorers], run.picker.name


def ref(name):
    return {"pluginRef": name}


@pytest.mark.parametrize("fields", [{}, {"api": "", "body_bytes": 9}, {"api": ""}])
def test_the_default_routes_requests_that_have_no_prompt(fields):
    pipeline = Pipeline(None)
    assert not pipeline.resolved.notes
    assert not route(pipeline.router, request(**fields)).decision.faults


def test_with_no_profiles_every_declared_plugin_runs():
    resolved = resolve(
        config("queue-scorer", "random-picker", "decode-filter", "approx-prefix-cache-producer")
    )
    assert shape(resolved) == (["decode-filter"], [("queue-scorer", 1)], "random-picker")
    assert (resolved.detector, resolved.policy.scheduler.handler.name) == (
        "utilization-detector",
        "single-profile-handler",
    )


@pytest.mark.parametrize(
    ("declared", "picker"), [([], "max-score-picker"), (["random-picker"], "random-picker")]
)
def test_a_profile_gets_weights_and_a_picker(declared, picker):
    listed = profile("queue-scorer", ref("load-aware-scorer") | {"weight": 0}, "token-producer")
    text = config(
        "queue-scorer", "load-aware-scorer", "token-producer", *declared, schedulingProfiles=[listed]
    )
    assert shape(resolve(text)) == ([], [("queue-scorer", 1), ("load-aware-scorer", 0)], picker)


TYPED = """\
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: load-aware-scorer
  parameters:
    threshold: 1000
schedulingProfiles:
- name: default
  plugins:
  - pluginRef: load-aware-scorer
    weight: 2
"""


@pytest.mark.parametrize(
    "data",
    [
        TYPED.encode("utf-8-sig"),
        TYPED.encode("utf-16"),
        TYPED.replace("\n", "\r\n\r\n").encode(),
        f"---\n{TYPED}---\n# nothing\n".encode(),
        TYPED.replace("1000", '"1000"').replace(": 2", ": '2.0'").encode(),
        TYPED.replace("1000", "1e3").replace("threshold", "THRESHOLD").encode(),
        TYPED.replace("threshold: 1000", "{threshold: 1000, <<: {threshold: 5}}").encode(),
        TYPED.replace("threshold: 1000", "<<: [{threshold: 1000}, {threshold: 5}]").encode(),
        TYPED.replace("type: load", "type: &n load").replace("Ref: load-aware-scorer", "Ref: *n").encode(),
        f"{TYPED}featureGates:\ndataLayer: null\n".encode(),
        json.dumps(yaml.safe_load(TYPED), indent="\t").encode(),
    ],
)
def test_the_ways_that_people_save_a_file(data, tmp_path):
    (path := tmp_path / "c.yaml").write_bytes(data)
    resolved = resolve(read_file(path))
    assert shape(resolved)[1] == [("load-aware-scorer", 2)]
    assert parameters(resolved, "load-aware-scorer") == {"threshold": 1000}


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "No such file"), (b"a\n\xe9\n", ":2: not UTF-8"), (b"#" * 2**21, "too large")],
    ids=["absent", "latin-1", "huge"],
)
def test_files_that_cannot_be_read(data, message, tmp_path):
    if data:
        (tmp_path / "c").write_bytes(data)
    with pytest.raises(SetupError, match=message):
        read_file(tmp_path / "c")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "c.yaml: the config is empty"),
        ("config.yaml", "c.yaml: not a config"),
        ("kind: ConfigMap\ndata: {}", "this is a ConfigMap"),
        (f"{HEAD}---\n{HEAD}", "c.yaml:4: a second YAML document"),
        (f"{HEAD}plugins:\n\t- type: a", "c.yaml:4: not valid YAML or JSON"),
        (HEAD.replace(": ", ":\u00a0", 1), "no-break spaces"),
        (f'{HEAD}plugins: "\\ud83d"', "not valid YAML"),
        (f"{HEAD}plugins: \0", "not valid YAML"),
        (f"{HEAD}plugins: !!python/name:os.getcwd ''", "c.yaml:3: not valid YAML"),
        (f"{HEAD}plugins: !!int x", "not valid YAML"),
        (f"{HEAD}plugins: {{{{ .Values.x }}}}", "Helm template"),
        (f"{HEAD}plugins: &a [*a]", "alias within itself"),
        (f"{HEAD}plugins:\n- type: a\n  type: b", "c.yaml:5: 'type' is given twice"),
        (f"{HEAD}plugins:\n  type: queue-scorer", "c.yaml:3: plugins: should be a list"),
        (f"{HEAD}plugins:\n- queue-scorer", "c.yaml:4: plugins[0]: should be a mapping"),
        (f"{HEAD}plugins:\n- name: a", "c.yaml:4: plugins[0].type: is required"),
        (f"{HEAD}plugin: []", "c.yaml:3: plugin: unknown field; did you mean 'plugins'?"),
        ("kind: EndpointPickerConfig", "c.yaml: apiVersion: is required"),
        (TYPED.replace("v1alpha1", "v2"), "c.yaml:1: apiVersion: should be 'llm-d.ai/v1alpha1', "),
        (
            TYPED.replace("1000", "many"),
            "c.yaml:6: plugins[0].parameters.threshold: should be a valid integer",
        ),
        (
            TYPED.replace("1000", "yes"),
            "c.yaml:6: plugins[0].parameters.threshold: should be a valid integer",
        ),
        (TYPED.replace("threshold", "treshold"), "no such parameter; did you mean 'threshold'?"),
        (
            TYPED.replace(": 2", ": .nan"),
            "c.yaml:11: schedulingProfiles[0].plugins[0].weight: should be a finite",
        ),
        (
            TYPED.replace("Ref: load-", "Ref: lod-"),
            "c.yaml:10: schedulingProfiles[0].plugins[0]: no plugin is",
        ),
        (config(plugin("load-aware-scorer", threshold=1, Threshold=2)), "twice, in different cases"),
        (config("queue-scorrer"), "unknown plugin type 'queue-scorrer'; did you mean 'queue-scorer'?"),
        (config("queue-scorer", "queue-scorer"), "c.yaml:5: plugins[1]: a second plugin is named"),
        (config(schedulingProfiles=[profile("queue-scorer")]), "add - type: queue-scorer under plugins"),
        (config("random-picker", "max-score-picker"), "has the pickers"),
        (config(schedulingProfiles=[profile(), profile()]), "a second profile is named 'default'"),
        (
            config(schedulingProfiles=[profile(), profile(name="b")]),
            "several profiles need a profile handler",
        ),
        (config("single-profile-handler", schedulingProfiles=[profile(), profile(name="b")]), "there are 2"),
        (config("single-profile-handler", plugin("single-profile-handler", "b")), "both profile handlers"),
        (config("queue-scorer", saturationDetector=ref("queue-scorer")), "is not a saturation detector"),
        (config("queue-scorer", parser=ref("queue-scorer")), "is not a parser"),
        (config(plugin("queue-scorer", "max-score-picker")), "is not a picker"),
        (
            config(plugin("prefix-cache-scorer", blockSize=5)),
            "llm-d sets this on an approx-prefix-cache-producer",
        ),
        (config(plugin("prefix-cache-scorer", prefixMatchInfoProducerName="x")), "no plugin is named 'x'"),
        (config(plugin("decision-tree-filter", "t", current=ref("t"))), "in a circle: t -> t"),
        (config(plugin("decision-tree-filter", current={})), "either pluginRef or decisionTree"),
        (config(plugin("label-selector-filter", matchLabels={"v": 1.10})), "matchLabels.v: should be text"),
        (config(plugin("by-label", label="a")), "it would keep nothing"),
        (config(plugin("utilization-detector", metricsStalenessThreshold=200)), "write it with a unit"),
        (config(saturationDetector={"kvCacheUtilThreshold": 80}), "c.yaml:5: saturationDetector.kvCacheUtil"),
        (config(plugin("metrics-data-source", clientCertPath="a")), "together"),
        (config(plugin("core-metrics-extractor", engineConfigs=[{"name": "default"}])), "is reserved"),
        (
            config(plugin("core-metrics-extractor", engineConfigs=[{"name": "a", "loraSpec": "{"}])),
            "loraSpec: '{'",
        ),
        (config(featureGates=["dataLayer"]), "llm-d has no feature gate 'dataLayer'"),
        (config(featureGates=["flowControl=maybe"]), "flowControl=false"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_mistakes_are_named_and_placed(text, message):
    assert message in refusal(text)


def test_all_that_is_unsupported_comes_in_one_message():
    text = f"""{HEAD}flowControl: {{bandSelectionPolicyPluginRef: x}}
plugins:
- type: multicluster-queue-scorer
- type: inflight-load-producer
  parameters: {{syncCrossReplicaState: true}}
- type: multicluster-approx-prefix-cache-producer
- type: prefix-cache-scorer
  parameters: {{prefixMatchInfoProducerName: multicluster-approx-prefix-cache-producer}}
dataLayer:
  crossReplicaSyncerPluginRef: x
"""
    first, *lines = refusal(text).split("\n  ")
    assert first == "c.yaml has 5 problems:"
    assert [line.split(": ")[:2] for line in lines] == [
        ["c.yaml:3", "flowControl.bandSelectionPolicyPluginRef"],
        ["c.yaml:5", "plugins[0].type"],
        ["c.yaml:7", "plugins[1].parameters.syncCrossReplicaState"],
        ["c.yaml:8", "plugins[2].type"],
        ["c.yaml:12", "dataLayer.crossReplicaSyncerPluginRef"],
    ]
    assert all("not supported" in line and "nearest: " in line for line in lines)


def test_nothing_is_both_built_and_refused():
    assert not gaps.PLUGINS.keys() & built_in().keys()


@pytest.mark.parametrize(
    ("plugins", "fields", "note"),
    [
        (
            [plugin("kv-cache-utilization-scorer", speed=1)],
            {"api": GIE},
            "speed: has no effect: kv-cache-utilization-scorer has no such",
        ),
        (
            ["random-picker", "decode-filter"],
            {"schedulingProfiles": [profile("queue-scorer")]},
            "no profile lists",
        ),
        (
            [],
            {"schedulingProfiles": [profile("queue-scorer")], "featureGates": ["dataLayer"], "api": GIE},
            "always",
        ),
        ([], {"featureGates": ["haPopulateNonLeaderDatastore=false"]}, "a standby always follows"),
        (
            [],
            {"featureGates": ["flowControl=false"], "flowControl": {"maxBytes": "1Gi"}},
            "without the flowControl",
        ),
        ([], {"dataLayer": {"injectDefaults": False}}, "always scraped"),
        (
            ["concurrency-detector"],
            {"schedulingProfiles": [profile("queue-scorer")]},
            "neither saturationDetector",
        ),
        (["passthrough-parser"], {}, "requestHandler.parsers does not list it"),
        ([plugin("file-discovery", path="x")], {}, "dataLayer.discovery.pluginRef does not name it"),
        ([plugin("metrics-data-source", "other")], {}, "dataLayer.sources does not list it"),
        ([plugin("core-metrics-extractor", defaultEngine="sglnag")], {}, "did you mean 'sglang'?"),
        ([plugin("active-request-scorer", requestTimeout="2m")], {}, "requestTimeout: has no effect"),
        ([plugin("token-producer", estimate={"image": {}})], {}, "estimate: has no effect"),
        ([plugin("inflight-load-producer", outputRatio=2)], {}, "unless addEstimatedOutputTokens"),
        ([plugin("approx-prefix-cache-producer", blockSizeTokens=16)], {}, "is raised to 64 tokens"),
        ([plugin("approx-prefix-cache-producer", lruCapacityPerServer=9)], {}, "set autoTune: false"),
        (
            [plugin("approx-prefix-cache-producer", maxPrefixBlocksToMatch=9)],
            {},
            "unless maxPrefixTokensToMatch",
        ),
        (
            [plugin("prefix-cache-affinity-filter", maxTTFTPenaltyMs=9)],
            {"api": GIE},
            "predicted latencies only",
        ),
        (
            ["decode-filter"],
            {"schedulingProfiles": [profile("queue-scorer", ref("decode-filter") | {"weight": 2})]},
            "is not a scorer",
        ),
    ],
)
def test_what_has_no_effect_gets_a_note(plugins, fields, note):
    (only,) = resolve(config("queue-scorer", *plugins, **fields)).notes
    assert note in only
    assert only.startswith("c.yaml:")


def test_model_lists_are_polled_as_the_config_says():
    def models(*plugins, scrape=None, **fields):
        resolved = resolve(config("queue-scorer", *plugins, **fields), scrape=scrape or ScrapeSettings())
        assert not resolved.notes
        return resolved.models

    default = ScrapeSettings(path="/v1/models", interval=10)
    assert models() == default
    assert models(scrape=ScrapeSettings("https", "/stats")) == replace(default, scheme="https")
    assert models(scrape=ScrapeSettings("https", port=9090)) == default
    source = plugin("models-data-source", scheme="https", interval="5s", insecureSkipVerify=False)
    entry = ref("models-data-source") | {"extractors": [ref("models-data-extractor")]}
    given = models(source, "models-data-extractor", dataLayer={"sources": [entry]})
    assert given == replace(default, scheme="https", interval=5, insecure_skip_verify=False)
    assert "a second models-data-source" in refusal(
        config(source, "models-data-extractor", dataLayer={"sources": [entry] * 2})
    )
    wrong = plugin("core-metrics-extractor", "models-data-extractor")
    assert "is not a models-data-extractor" in refusal(config(source, wrong, dataLayer={"sources": [entry]}))


@pytest.mark.parametrize(
    ("listed", "apis"),
    [
        ([], None),
        (["passthrough"], set()),
        (["openai"], {"completions", "chat", "responses", "conversations", "embeddings", "images"}),
        (["anthropic", "passthrough", "openai"], {"messages", "count_tokens"}),
        (["vllmhttp", "sglanghttp"], {"vllm_generate", "sglang_generate"}),
    ],
)
def test_parsers_choose_the_apis(listed, apis):
    names = [f"{name}-parser" for name in listed]
    assert resolve(config(*names, requestHandler={"parsers": [ref(name) for name in names]})).apis == apis
    if len(names) == 1:
        assert resolve(config(*names, parser=ref(names[0]), api=GIE)).apis == apis


@pytest.mark.parametrize("named", [False, True])
def test_the_data_layer_beats_the_flags_only_where_it_speaks(named):
    source = plugin("metrics-data-source", named and "s", path="m", interval="1s", insecureSkipVerify=False)
    engine = {"name": "mine", "queuedRequestsSpec": "q{kind=waiting}", "cacheBlockSizeLabelName": "page"}
    extractor = plugin("core-metrics-extractor", named and "x", defaultEngine="mine", engineConfigs=[engine])
    layer = {"sources": [ref("s") | {"extractors": [ref("x")]}] if named else [], "discovery": ref("f")}
    text = config(
        "queue-scorer", source, extractor, plugin("file-discovery", "f", path="e.yaml"), dataLayer=layer
    )
    resolved = resolve(text, scrape=ScrapeSettings(scheme="https", path="/flag", port=9))
    spec = EngineSpec(waiting=MetricSpec("q", (("kind", "waiting"),)), block_size_label="page")
    assert resolved.scrape == ScrapeSettings(
        "https", "/m", 9, 1.0, insecure_skip_verify=False, default_engine="mine", engines={"mine": spec}
    )
    assert resolved.file_discovery == FileDiscovery(Path("e.yaml"))
    assert not resolved.notes


def test_the_engine_names_are_the_scrapers():
    assert set(ENGINES) == {engine.name for engine in engines._BUILT_IN}


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("", None),
        ('""', None),
        ("vllm:waiting", MetricSpec("vllm:waiting")),
        ("a{}", MetricSpec("a")),
        ('"a{k=v}"', MetricSpec("a", (("k", "v"),))),
        ('"a{k=\\"v\\"}"', MetricSpec("a", (("k", "v"),))),
        (' a{ k = v , l="x,y", } ', MetricSpec("a", (("k", "v"), ("l", "x,y")))),
    ],
)
def test_metric_specs(text, spec):
    assert parse_metric_spec(text) == spec


@pytest.mark.parametrize(
    "text", ["a b", "{k=v}", "a{k}", "a{k=v", "a{k!=v}", 'a{k=~"v"}', "a{k=}", "a{k=v}x"]
)
def test_bad_metric_specs(text):
    with pytest.raises(ValueError, match="is not a metric"):
        parse_metric_spec(text)
