"""How a config's dialect is told, and each dialect's defaults and environment variables."""

import math

import pytest

from epp.core.errors import SetupError
from epp.testkit import Pool
from tests.support.pipeline import GIE, LLM_D, config, plugin, resolve

PREFIX, PRODUCER, DETECTOR = "prefix-cache-scorer", "approx-prefix-cache-producer", "utilization-detector"
REF = {"pluginRef": "x"}


def gie(*plugins, **fields):
    return config("queue-scorer", *plugins, api=GIE, **fields)


def parameters(resolved, name):
    return next(info.parameters for info in resolved.plugins if info.name == name)


def dialect_notes(resolved):
    return [note.split(": ", 1)[1] for note in resolved.notes if "makes this a config of" in note]


@pytest.mark.parametrize(
    ("text", "dialect"),
    [
        (gie(), "GIE 1.x"),
        (gie(PREFIX, "kv-cache-utilization-scorer"), "GIE 1.x"),
        (gie(plugin(PREFIX, blockSize=5), featureGates=["dataLayer"]), "GIE 1.x"),
        (
            gie("metrics-data-source", dataLayer={"sources": [{"pluginRef": "metrics-data-source"}]}),
            "GIE 1.x",
        ),
        (config("queue-scorer"), "llm-d"),
        (config("kv-cache-scorer", "low-queue-filter"), "llm-d"),
    ],
    ids=range(6),
)
def test_the_api_version_decides_when_nothing_speaks_against_it(text, dialect):
    resolved = resolve(text)
    assert (resolved.dialect, dialect_notes(resolved)) == (dialect, [])


@pytest.mark.parametrize(
    ("plugins", "fields", "dialect", "sign"),
    [
        (["kv-cache-scorer"], {}, "GIE 0.5", "plugins[1]: kv-cache-scorer"),
        (["least-queue-filter"], {}, "GIE 0.5", "plugins[1]: least-queue-filter"),
        (
            [plugin(PREFIX, hashblocksize=9)],
            {},
            "GIE 0.5",
            "plugins[1].parameters.hashblocksize: hashblocksize",
        ),
        (["decode-filter"], {}, "llm-d", "plugins[1]: decode-filter"),
        ([PREFIX, "agent-identity"], {}, "llm-d", "plugins[2]: agent-identity"),
        (
            [plugin(PREFIX, matchLengthWeight=0.5)],
            {},
            "llm-d",
            "plugins[1].parameters.matchLengthWeight: matchLengthWeight",
        ),
        (
            [plugin("openai-parser", "x")],
            {"requestHandler": {"parsers": [REF]}},
            "llm-d",
            "requestHandler.parsers: this field",
        ),
        (
            [plugin(DETECTOR, "x")],
            {"flowControl": {"saturationDetector": REF}},
            "llm-d",
            "flowControl.saturationDetector: this field",
        ),
        ([], {"dataLayer": {"injectDefaults": True}}, "llm-d", "dataLayer.injectDefaults: this field"),
    ],
)
def test_one_sign_changes_the_dialect_and_a_note_names_it(plugins, fields, dialect, sign):
    resolved = resolve(gie(*plugins, **fields))
    (note,) = dialect_notes(resolved)
    assert resolved.dialect == dialect
    assert note.startswith(f"{sign} makes this a config of {dialect}, not of GIE 1.x: ")


@pytest.mark.parametrize(
    ("plugins", "fields", "dialect", "sign"),
    [
        (["kv-cache-scorer"], {}, "GIE 0.5", "kv-cache-scorer"),
        ([plugin(PREFIX, blockSize=9), "kv-cache-scorer"], {}, "GIE 0.5", "kv-cache-scorer"),
        ([plugin(PREFIX, blockSize=9)], {}, "GIE 1.x", "blockSize on a prefix-cache-scorer"),
        ([], {"featureGates": ["prepareDataPlugins"]}, "GIE 1.x", "the gate prepareDataPlugins"),
    ],
)
def test_an_older_sign_outranks_one_of_llm_d_and_a_note_says_so(plugins, fields, dialect, sign):
    resolved = resolve(gie("decode-filter", *plugins, **fields))
    (note,) = dialect_notes(resolved)
    assert resolved.dialect == dialect
    assert f"{sign} makes this a config of {dialect}, not of llm-d: " in note
    assert "no TTL by default and gets 503" in note


@pytest.mark.parametrize(
    ("plugins", "ttl", "status", "band_requests"),
    [([], math.inf, 503, 0), (["kv-cache-scorer"], math.inf, 503, 0), (["decode-filter"], 60, 429, 5000)],
)
def test_the_queues_defaults_are_the_dialects_and_the_note_quotes_them(plugins, ttl, status, band_requests):
    resolved = resolve(gie(*plugins, featureGates=["flowControl"]))
    flow = resolved.flow
    assert (flow.ttl, flow.expired.status, flow.band(0).limits.requests) == (ttl, status, band_requests)
    if resolved.dialect == "llm-d":
        (note,) = dialect_notes(resolved)
        assert f"at most {ttl}s by default and then gets {status}, and a band holds {band_requests};" in note
        assert note.endswith(f"write apiVersion: {LLM_D}")


@pytest.mark.parametrize(
    ("text", "auto_tune", "blocks", "tokens", "matched"),
    [
        (gie(PREFIX, "kv-cache-scorer"), False, 256, 0, 1 / 4),
        (gie(PREFIX), True, 256, 0, 1 / 4),
        (config(PREFIX), True, 2048, 131072, 0),
    ],
    ids=["GIE 0.5", "GIE 1.x", "llm-d"],
)
def test_the_prefix_index_has_the_dialects_defaults(text, auto_tune, blocks, tokens, matched):
    given = parameters(resolve(text), PRODUCER)
    names = ("autoTune", "maxPrefixBlocksToMatch", "maxPrefixTokensToMatch")
    assert [given[name] for name in names] == [auto_tune, blocks, tokens]
    # 100 shared bytes hold one of GIE's blocks, and none of llm-d's.
    pool = Pool(text, endpoints=1)
    pool.send("a" * 256).finish()
    assert list(pool.send("a" * 100 + "b" * 156).scores[PREFIX].values()) == [matched]


def test_each_of_gies_prefix_scorers_gets_an_index_of_its_own():
    resolved = resolve(gie(plugin(PREFIX, "a", blockSize=5), plugin(PREFIX, "b", blockSize=7)))
    assert parameters(resolved, PRODUCER)["blockSize"] == 5
    assert parameters(resolved, f"b/{PRODUCER}")["blockSize"] == 7
    assert parameters(resolved, "b")["prefixMatchInfoProducerName"] == f"b/{PRODUCER}"


def test_an_unknown_parameter_is_an_error_only_under_llm_ds_api_version():
    typo = plugin("load-aware-scorer", treshold=1)
    resolved = resolve(gie(typo))
    assert resolved.dialect == "llm-d"
    assert any("treshold: has no effect" in note for note in resolved.notes)
    with pytest.raises(SetupError, match="treshold: load-aware-scorer has no such parameter"):
        resolve(config(typo))


def test_gie_1_2_writes_the_detectors_thresholds_inline_and_zero_is_the_default():
    inline = {"queueDepthThreshold": 0, "kvCacheUtilThreshold": 0.5, "metricsStalenessThreshold": "1s"}
    assert list(parameters(resolve(gie(saturationDetector=inline)), DETECTOR).values()) == [5, 0.5, "1s", 0]


@pytest.mark.parametrize(
    ("variable", "text", "type_name", "parameter", "value", "configured"),
    [
        ("SD_QUEUE_DEPTH_THRESHOLD", " 9 ", DETECTOR, "queueDepthThreshold", 9, 2),
        ("SD_KV_CACHE_UTIL_THRESHOLD", "0.5", DETECTOR, "kvCacheUtilThreshold", 0.5, 0.9),
        ("SD_METRICS_STALENESS_THRESHOLD", "3s", DETECTOR, "metricsStalenessThreshold", "3s", "1s"),
        ("QUEUING_THRESHOLD_LORA", "7", "low-queue-filter", "threshold", 7, 3),
        ("LORA_AFFINITY_THRESHOLD", "0.5", "lora-affinity-filter", "threshold", 0.5, 0.9),
    ],
)
def test_a_variable_fills_in_what_the_config_leaves_out(
    variable, text, type_name, parameter, value, configured
):
    def load(text, **given):
        resolved = resolve(gie(plugin(type_name, **given)), environ={variable: text})
        return parameters(resolved, type_name)[parameter], [n for n in resolved.notes if variable in n]

    assert load(text) == (value, [])
    found, (note,) = load(text, **{parameter: configured})
    assert found == configured
    assert note.endswith(f"has no effect: no {type_name} leaves {parameter} to its default")
    found, (note,) = load("many")
    assert found == load("")[0]
    assert note.endswith(f"has no effect: 'many' is not a valid {parameter}")


def test_variables_also_apply_to_the_built_in_config():
    environ = {"SD_QUEUE_DEPTH_THRESHOLD": "9"}
    assert parameters(resolve(None, environ=environ), DETECTOR)["queueDepthThreshold"] == 9


@pytest.mark.parametrize(
    "variable", ["KV_CACHE_THRESHOLD", "QUEUE_THRESHOLD_CRITICAL", "ENABLE_EXPERIMENTAL_DATALAYER_V2"]
)
def test_a_variable_that_nothing_reads_gets_a_note(variable):
    (note,) = resolve(gie(), environ={variable: "1"}).notes
    assert note.startswith(f"c.yaml: {variable}: has no effect")


@pytest.mark.parametrize(
    ("variable", "gates", "on"),
    [
        ("", [], False),
        ("true", [], True),
        ("false", [], False),
        ("", ["flowControl"], True),
        ("", ["flowControl = True"], True),
        ("true", ["flowControl=false"], False),
    ],
)
def test_flow_control_is_turned_on_by_a_gate_or_a_variable(variable, gates, on):
    environ = {"ENABLE_EXPERIMENTAL_FLOW_CONTROL_LAYER": variable}
    assert bool(resolve(gie(featureGates=gates), environ=environ).flow) == on
