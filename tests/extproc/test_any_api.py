"""A request is routed, and rewritten, by the model or the job that it names, wherever it names it."""

import json

import pytest

from epp.core.model_rules import Rule
from epp.core.types import Request
from epp.extproc.exchange import Processor
from epp.plugins.prefix.index import seed_of
from tests.support.ext_proc import Stream, body, headers
from tests.support.routing import config_of, make_router

FORM = {"content-type": 'multipart/form-data; boundary="b"'}
UPGRADE = {":method": "GET", "upgrade": "WebSocket", "connection": "Upgrade"}
JSON = {":status": "200", "content-type": "application/json"}


def form(model):
    file = (
        b'name="file"; filename="model"\r\n\r\n\xff\r\nContent-Disposition: form-data; name="model"\r\n\r\nm'
    )
    parts = [file, b'name="model"\r\n\r\n' + model.encode()]
    return b"".join(b"--b\r\nContent-Disposition: form-data; %b\r\n" % part for part in parts) + b"--b--\r\n"


def document(model):
    return b'{"query": "q", "model" : "%b"}' % model.encode()


class Gateway:
    def __init__(self, text=None):
        self.router, self.recorder = make_router(*(f"127.0.0.1:{n}" for n in range(1, 5)), text=text)
        self.pods, self.processor = self.router.store.endpoints, Processor(self.router)
        for pod in self.pods:
            pod.models = {"base": {}} | ({"rare": {}} if pod is self.pods[2] else {})

    def ask(self, path, data=None, extra=()):
        asked = {":path": path, **dict(extra)}
        stream = Stream(self.processor).feed(
            headers("request", asked, end=not data and "upgrade" not in asked)
        )
        return stream.feed(body("request", data, True)) if data else stream

    def pod(self, *request, answer=b"{}"):
        """The pod that a whole exchange went to."""
        self.ask(*request).feed(headers("response", JSON), body("response", answer, True)).close()
        return self.recorder.bookings[-1].lease.endpoint


def set_headers(stream):
    mutation = stream.of_kind("request_headers")[0].response.header_mutation
    return {each.header.key: each.header.raw_value.decode() for each in mutation.set_headers}


JSON_PATHS = [
    "/v1/rerank",
    "/v2/rerank",
    "/score",
    "/classify",
    "/pooling",
    "/v2/embed",
    "/tokenize",
    "/infill",
]
JSON_PATHS += ["/v1/audio/speech", "/v1/videos", "/invocations", "/v1/responses/compact", "/v9/unheard-of"]
FORM_PATHS = ["/v1/audio/transcriptions", "/v1/images/edits", "/v1/videos", "/v9/unheard-of"]
BODIES = [(path, document, {}) for path in JSON_PATHS] + [(path, form, FORM) for path in FORM_PATHS]


@pytest.mark.parametrize(("path", "spell", "extra"), BODIES)
def test_a_model_in_the_body_is_routed_and_rewritten(path, spell, extra):
    gateway = Gateway()
    gateway.router.store.models.set_rewrites([Rule("r", "an-alias", [("rare", 1)])])
    assert {gateway.pod(path, spell("rare"), extra) for _ in range(8)} == {gateway.pods[2]}
    assert gateway.ask(path, spell("rare"), extra).forwarded("request") == spell("rare")

    stream = gateway.ask(path, spell("an-alias"), extra)
    stream.feed(headers("response", JSON), body("response", b'{"model":"rare"}', True))
    assert (stream.forwarded("request"), stream.forwarded("response")) == (
        spell("rare"),
        b'{"model":"an-alias"}',
    )
    assert set_headers(stream)["content-length"] == str(len(spell("rare")))


@pytest.mark.parametrize(
    ("target", "data", "extra"),
    [
        ("/v1/realtime?intent=x&model={}&a=b", None, UPGRADE),
        ("/props?model={}", None, {":method": "GET"}),
        ("/v1/models/{}", None, {":method": "GET"}),
        ("/v2/models/{}/versions/1/infer", b"\x00\x01", {}),
        ("/v2/models/{}/generate", b'{"text_input":"hi"}', {}),
    ],
)
def test_a_model_in_the_target_is_routed_and_rewritten(target, data, extra):
    gateway = Gateway()
    gateway.router.store.models.set_rewrites([Rule("r", "my alias", [("rare", 1)])])
    assert {gateway.pod(target.format("rare"), data, extra) for _ in range(8)} == {gateway.pods[2]}
    assert ":path" not in set_headers(gateway.ask(target.format("rare"), data, extra))
    stream = gateway.ask(target.format("my%20alias"), data, extra)
    assert (set_headers(stream)[":path"], stream.forwarded("request")) == (target.format("rare"), data or b"")


@pytest.mark.parametrize(
    ("path", "data", "extra"),
    [
        ("/models/unload", document("rare"), {}),
        ("/v1/load_lora_adapter", b'{"lora_name":"a"}', {}),
        ("/tokenize", b'{"prompt":"hi"}', {}),
        ("/v1/rerank", b'{"model":"rare"', {"content-type": "application/json"}),
        ("/v1/rerank", b"[" * 20_000, {"content-type": "application/json"}),
        ("/v1/audio/transcriptions", form("rare")[:-12], FORM),
        ("/props?model=rare", None, {}),
    ],
    ids=["unload", "load", "no model", "malformed", "deep", "cut form", "query"],
)
def test_a_rule_for_every_name_leaves_these_alone(path, data, extra):
    gateway = Gateway()
    gateway.router.store.models.set_rewrites([Rule("default", None, [("base", 1)])])
    stream = gateway.ask(path, data, extra)
    assert (stream.forwarded("request"), ":path" in set_headers(stream)) == (data or b"", False)


def test_a_config_that_lists_parsers_reads_no_other_api():
    gateway = Gateway()
    gateway.processor.apis = {"chat"}
    gateway.router.store.models.set_rewrites([Rule("r", "rare", [("base", 1)])])
    for path, spell, extra in BODIES:
        assert gateway.ask(path, spell("rare"), extra).forwarded("request") == spell("rare")
        assert gateway.recorder.bookings[-1].request.model == ""


@pytest.mark.parametrize(
    ("made", "follow_up"),
    [
        (("/v1/videos", form("base"), FORM), ("/v1/videos/job-1",)),
        (("/v1/videos", document("base")), ("/v1/videos/job-1/content?variant=video",)),
        (("/v1/videos/other/remix", b"{}"), ("/v1/videos/job-1/remix", b'{"prompt":"again"}')),
        (("/v1/files", form(""), FORM), ("/v1/batches", b'{"input_file_id":"job-1"}')),
        (("/v1/batches", b"{}"), ("/v1/batches/job-1/cancel",)),
        (("/v1/batches/other",), ("/v1/files/file-2/content",)),
        (("/v1/conversations", b"{}"), ("/v1/responses", b'{"input":"hi","conversation":{"id":"job-1"}}')),
        (("/v1/responses", b"{}"), ("/v1/responses/compact", b'{"previous_response_id":"job-1"}')),
    ],
)
def test_a_follow_up_reaches_the_pod_that_holds_the_job(made, follow_up):
    gateway = Gateway(config_of("random-picker"))
    holder = gateway.pod(*made, answer=b'{"id":"job-1","output_file_id":"file-2"}')
    assert {gateway.pod(*follow_up) for _ in range(12)} == {holder}


@pytest.mark.parametrize("apis", [None, set()], ids=["all parsers", "none"])
def test_a_websocket_is_inference_and_meets_the_filters(apis):
    gateway = Gateway(config_of("prefill-filter", "random-picker"))
    gateway.processor.apis = apis
    (refusal,) = gateway.ask("/v1/realtime", None, UPGRADE).of_kind("immediate_response")
    assert refusal.status.code == 429
    assert not gateway.ask("/health", None, {":method": "GET"}).of_kind("immediate_response")


def test_a_websockets_frames_are_never_edited():
    gateway, frame = Gateway(), b'\x81\x10{"model":"rare"}'
    gateway.router.store.models.set_rewrites([Rule("r", "an-alias", [("rare", 1)])])
    stream = gateway.ask("/v1/realtime?model=an-alias", None, UPGRADE)
    stream.feed(headers("response", {":status": "101"}), body("response", frame))
    assert stream.forwarded("response") == frame


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "base:rare"},
        {"model": "base", "lora_path": "rare"},
        {"lora_path": ["rare", "rare"]},
        {"model": "base", "lora_request": {"lora_name": "rare", "lora_int_id": 1}},
    ],
)
def test_an_adapter_is_found_under_each_engines_spelling(fields):
    gateway, data = Gateway(config_of("random-picker")), json.dumps(fields).encode()
    assert {gateway.pod("/v1/completions", data) for _ in range(12)} == {gateway.pods[2]}
    assert gateway.ask("/v1/completions", data).forwarded("request") == data


def test_a_colon_in_a_listed_name_is_not_an_adapter():
    gateway = Gateway(config_of("random-picker"))
    gateway.pods[0].models = {"base:rare": {}}
    assert {gateway.pod("/v1/completions", b'{"model":"base:rare"}') for _ in range(12)} == {gateway.pods[0]}


def test_such_an_adapter_does_not_spill_and_has_its_own_cache():
    gateway = Gateway()
    for _ in range(40):
        gateway.ask("/v1/completions", b'{"model":"base","prompt":"hi","lora_path":"rare"}')
    assert gateway.pods[2].inflight == 40
    assert seed_of(gateway.recorder.bookings[0].request) != seed_of(Request(target_model="base"))
