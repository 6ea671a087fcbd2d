"""`epp check-config` and the JSON Schema, on our own configs and on upstream's."""

import io
import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from epp.cli import main
from epp.config import read_file
from epp.core.booking import Booking
from epp.extproc.exchange import Processor
from tests.support.ext_proc import Stream, body, headers
from tests.support.grpc_models import VERTEX, VLLM, frame, generate, vertex_request
from tests.support.pipeline import Pipeline, config, plugin, request, resolve
from tests.support.routing import Recorder, completed, submit

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "config/endpoint-picker-config.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)
MANUAL = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
UPSTREAM = dict(
    re.findall(r"^(\S+): (.+)$", Path(__file__).with_name("upstream_configs.txt").read_text(), re.M)
)
OURS = {
    "default": read_file(ROOT / "src/epp/config/default.yaml"),
    "manual": re.search(r"```yaml\n(.*?)```", MANUAL, re.S)[1],
    **{path.stem: read_file(path) for path in sorted((ROOT / "config/examples").glob("*.yaml"))},
}


def assert_usable(text):
    VALIDATOR.validate(yaml.safe_load(text))
    pipeline = Pipeline(text)
    pipeline.endpoints[0].labels = {"llm-d.ai/role": "encode-prefill-decode", "role": "decode", "gpu": "h100"}
    pipeline.scraped(max_lora=[1, 1, 1])
    for prompts in [(b"hello " * 100,), (b"hello " * 200,), ()]:
        asked = request(*prompts, headers={"test-epp-endpoint-selection": "127.0.0.1"})
        results = []
        submit(pipeline.router, asked, results.append)
        (booking,) = results
        assert isinstance(booking, Booking), booking
        with completed(booking):
            assert not booking.decision.faults


def assert_routes_from_the_wire(text):
    """Sends each API that the config parses, of three, as the proxy would."""
    pipeline, recorder = Pipeline(text), Recorder()
    pipeline.store.subscribe(recorder)
    pipeline.endpoints[0].labels = {"llm-d.ai/role": "encode-prefill-decode", "role": "decode"}
    pipeline.scraped(max_lora=[1, 1, 1])
    apis, chat = pipeline.resolved.apis, b'{"model":"m","messages":[{"role":"user","content":"hi"}]}'
    for api, path, kind, data in (
        ("chat", "/v1/chat/completions", "json", chat),
        ("vllm_grpc_generate", f"{VLLM}/Generate", "grpc", frame(generate())),
        ("vertex_chat", f"{VERTEX}/ChatCompletions", "grpc", frame(vertex_request(chat))),
    ):
        fields = {
            ":path": path,
            "content-type": f"application/{kind}",
            "test-epp-endpoint-selection": "127.0.0.1",
        }
        stream = Stream(Processor(pipeline.router, apis=apis))
        stream.feed(headers("request", fields), body("request", data, True)).close()
        assert stream.forwarded("request") == data
        booking = recorder.bookings.pop()
        assert (booking.request.api, booking.decision.faults) == (
            api if apis is None or api in apis else "",
            [],
        )


def test_every_upstream_config_is_pinned(shared):
    root = shared / "upstream/configs"
    assert {f"{path.parent.name}/{path.stem}" for path in root.glob("*/*")} == UPSTREAM.keys()
    loading = list(UPSTREAM.values()).count("loads")
    assert loading >= 60
    assert f"Of {len(UPSTREAM)} configs from upstream's charts, manuals and tests, {loading} load" in MANUAL


@pytest.mark.parametrize("name", UPSTREAM)
def test_upstream_config_loads_or_is_refused_by_name(name, shared, capsys):
    path = shared / f"upstream/configs/{name}.yaml"
    status = main(["check-config", str(path)])
    out, err = capsys.readouterr()
    if UPSTREAM[name] == "loads":
        assert (status, err) == (0, "")
        assert_usable(read_file(path))
        assert_routes_from_the_wire(read_file(path))
        return
    assert (status, out) == (2, "")
    lines = re.findall(rf"{re.escape(str(path))}:\d+: (.*)", err)
    items = UPSTREAM[name].split()
    assert all(any(item in line for line in lines) for item in items)
    assert all(any(item in line for item in items) for line in lines)
    assert all("nearest: " in line for line in lines if "not supported" in line)


@pytest.mark.parametrize("name", OURS)
def test_our_configs_load_without_notes(name):
    assert [note for note in resolve(OURS[name]).notes if "a fallback list needs Istio" not in note] == []
    assert_usable(OURS[name])


def test_the_pipeline_is_printed(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SD_QUEUE_DEPTH_THRESHOLD", "9")
    path = tmp_path / "c.yaml"
    path.write_text(config("decode-filter", plugin("queue-scorer", "q"), "passthrough-parser"))
    assert main(["check-config", str(path)]) == 0
    out = capsys.readouterr().out
    assert (
        "  filter  decode-filter\n  score   q (queue-scorer), weight 1\n  pick    max-score-picker\n" in out
    )
    assert "  utilization-detector, added by default\n    queueDepthThreshold: 9\n" in out
    assert f"Notes\n  {path}:8: plugins[2]: 'passthrough-parser' has no effect" in out


def test_any_name_survives_json_escapes_and_an_ascii_terminal(tmp_path, monkeypatch):
    path = tmp_path / "c.json"
    path.write_text(json.dumps(yaml.safe_load(config(plugin("queue-scorer", "\U0001f680")))))
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["check-config", str(path)]) == 0
    assert b"score   \\U0001f680 (queue-scorer)" in out.buffer.getvalue()


def test_the_published_schema_is_current(capsys):
    assert main(["check-config", "--schema"]) == 0
    fix = "run: epp check-config --schema > config/endpoint-picker-config.schema.json"
    assert json.loads(capsys.readouterr().out) == SCHEMA, fix
    Draft202012Validator.check_schema(SCHEMA)


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        (config(plugin("someones-own-scorer", anything=1)), True),
        (config({"type": "queue-scorer", "parameters": None}), True),
        (config(plugin("max-score-picker", maxNumOfEndpoint=2)), False),
        (config(plugin("max-score-picker", maxNumOfEndpoints="two")), False),
        (config(plugin("by-label", validValues=["a"])), False),
        (config(plugin("decision-tree-filter", current={"decisionTree": {}})), False),
        (config("multicluster-queue-scorer"), False),
        (config(profiles=[]), False),
        (config(api="v1"), False),
    ],
    ids=lambda value: "" if isinstance(value, str) else None,
)
def test_the_schema_catches_mistakes(text, valid):
    assert VALIDATOR.is_valid(yaml.safe_load(text)) == valid
