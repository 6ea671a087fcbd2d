"""Request and response bodies. The reference is Python's JSON parser, which model servers use."""

import json
from unittest.mock import patch

from epp.apis import form, parse, scan
from epp.apis.parse import read_body
from epp.apis.rename import NameRestorer, rewriting, setting_field
from epp.apis.response import ResponseReader
from epp.apis.steps import finish
from epp.apis.table import APIS
from epp.apis.target import with_model
from epp.apis.usage import UsageReader
from epp.core.errors import Rejected
from epp.core.types import ModelSource, Request
from tests.fuzz.target import cut, target
from tests.support.routing import make_router, route

REQUESTS = {
    "completions": b'{"model":"m","prompt":["a",[1,2]],"max_tokens":3,"stream":true}',
    "chat/completions": b'{"model" : "m", "tools":[{"a":1e3}],"messages":[{"role":"user","content":'
    b'[{"type":"text","text":"\\ud83d\\ude00\\n"},{"type":"image_url","image_url":{"url":"x"}}]}]}',
    "responses": b'\xef\xbb\xbf{"model":"m","input":"hi","previous_response_id":"r","x":{"model":NaN}}',
    "messages": b'{"system":"s","messages":[{"role":"user","content":"\xc3\xa9"}],"mod\\u0065l":null}',
    "embeddings": '{"input":[[1],[2]],"cache_salt":"s"}'.encode("utf-16"),
    "generate": b'{"input_ids":[1],"sampling_params":{"max_new_tokens":2}}',
}
EVENTS = [
    b'data: {"model":"b","usage":null}\n\n'
    b'data: {"model": "b", "usage":{"prompt_tokens":3,"completion_tokens":2}}\n\ndata: [DONE]\n\n',
    b'{"a":["\\"model\\":\\"b\\"",{"model":"b"}],"model":"b","usage":{"prompt_tokens":9,'
    b'"prompt_tokens_details":{"cached_tokens":4}}}',
    b'event: response.created\r\ndata: {"response":{"id":"r","model":"b","usage":{"input_tokens":1}}}\r\n\r\n',
]
WORDS = [
    *(f'"{name}":'.encode() for name in ("model", "usage", "message", "response", "content", "type", "role")),
    *b'"b" "prompt_tokens":7 "completion_tokens":5 \\ud800 \\" \\\\ null true NaN -Infinity 1e999'.split(),
    *b'[] {} [[ ]] "" ,"k":{} 99999999999999999999 \xed\xa0\x80'.split(),
    b"data: ",
    b"\n\n",
    b" " * 17,
]
NOT_JSON = object()


def load(data, **options):
    try:
        return json.loads(data, **options)
    except (ValueError, RecursionError):
        return NOT_JSON


def deep(data):
    """Parsers give up at different depths."""
    return data.count(b"[") + data.count(b"{") > 200


@target(REQUESTS.values(), WORDS)
def request(data):
    """What the model server would parse is never refused, and its key does not depend on its spelling."""
    document = load(data)
    for api in REQUESTS:
        one, other = Request(path=f"/v1/{api}"), Request(path=f"/v1/{api}")
        try:
            read_body(one, data)
        except Rejected:
            assert document is NOT_JSON
            return
        if data and not deep(data):
            assert document is not NOT_JSON
            assert bool(one.api) == isinstance(document, dict)
            read_body(other, json.dumps(document, indent=1).encode())
            # Two halves of a pair, encoded apart, become one character when they are written as escapes.
            assert one.prompts == other.prompts or b"\xed" in data or b"\0" in data
        (one.model + one.cache_salt + one.response_id).encode()


@target([*REQUESTS.values(), b'{"k":["%b"],"model":"m"}' % (b"ab\\u00e9\xc3\xa9\\\\" * 20)], WORDS)
def large_request(data):
    """A body too costly to decode still gives its model, and can be rewritten. The windows are made tiny."""
    document, found, expected = load(data), Request(path="/v1/responses"), Request(path="/v1/responses")
    with (
        patch.object(scan, "_WINDOW_BYTES", 8 + len(data) % 16),
        patch.multiple(parse, SMALL_BODY=0, _MAX_DECODING_NS=-1),
    ):
        try:
            read_body(found, data)
        except Rejected:
            assert document is NOT_JSON
        if found.api:
            set_model(data, "new")
    if document is not NOT_JSON and not deep(data) and b"\xed" not in data:
        read_body(expected, data)
        assert (found.api, found.model) == (expected.api, expected.model)
        assert found.response_id == expected.response_id


def set_model(body, name):
    return finish(setting_field(body, "model", name))


class Pairs(list):
    """An object, with its repeated names."""


def exactly(data):
    return load(data, object_pairs_hook=Pairs, parse_float=str, parse_int=str, parse_constant=str)


@target(REQUESTS.values(), WORDS)
def rewrite(data):
    """Only the top-level model changes, down to the spelling of numbers and the order of fields."""
    if deep(data) or not isinstance(before := exactly(data), Pairs):
        return
    name = 'n\u00e9w "/'
    models = [at for at, (key, _) in enumerate(before) if key == "model"]
    # Of many, the first 15 and the last are set; see docs/limits.md.
    chosen = {*models[:15], *models[-1:]}
    expected = [(key, name if at in chosen else value) for at, (key, value) in enumerate(before)]
    if "model" not in dict(before):
        expected.insert(0, ("model", name))
    assert exactly(changed := set_model(data, name)) == expected
    assert set_model(changed, name) == changed


def restored(pieces, events):
    restorer = NameRestorer("b", "CLIENT", events=events)
    return b"".join(map(restorer.feed, pieces)) + restorer.flush()


@target(EVENTS, WORDS)
def restore(data):
    """However a response is cut, only the name changes. In plain JSON, it is the right one."""
    for events in (False, True):
        whole = restored([data], events)
        assert restored(cut(data), events) == whole
        assert whole.replace(b'"CLIENT"', b'"b"') == data.replace(b'"CLIENT"', b'"b"')
    if (
        isinstance(document := load(data), dict)
        and not deep(data)
        and not {"message", "response"} & {*document}
    ):
        expected = document | {"model": "CLIENT"} if document.get("model") == "b" else document
        assert restored(cut(json.dumps(document).encode()), False) == json.dumps(expected).encode()


def counted(pieces):
    reader = UsageReader("usage")
    for piece in pieces:
        reader.feed(piece)
    return reader.usage()


@target(EVENTS, WORDS)
def usage(data):
    """No bytes make it raise. In JSON, the counts are the parser's, wherever the cuts fall."""
    counted(cut(data))
    if deep(data) or not isinstance(document := load(data, parse_constant=len), dict):
        return
    text = json.dumps(document).encode()
    found = counted(cut(text))
    assert found == counted([text])
    stated = document.get("usage")
    plain = (
        text.count(b'"usage"') == 1 and text.count(b"{") < 5 and b"\\ud" not in text and b"Inf" not in text
    )
    if plain and isinstance(stated, dict) and len(text) < 8000:
        for name, count in (
            ("prompt_tokens", found.prompt_tokens),
            ("completion_tokens", found.output_tokens),
        ):
            if type(n := stated.get(name)) is int and 0 <= n < 1 << 31:
                assert count == n


OTHER_BODIES = [
    b'{"model":"m","query":"q","documents":["a",{"text":"b"},[1]],"n":"2","lora_path":["a"]}',
    b'{"model":"m","text":["a"],"image_data":["i"],"parameters":{"best_of":2.0},"conversation":{"id":"c"}}',
    b'{"system":[{"text":"x-anthropic-billing-header: a=b;"}],"tools":[{"cache_control":1}],"input_file_id":"f"}',
]


@target(OTHER_BODIES, WORDS)
def any_api(data):
    """An API that upstream passes on is never refused, and gives the model that the server would see."""
    document = load(data)
    for path in (
        "/rerank",
        "/encode",
        "/invocations",
        "/v1/batches",
        "/v1/chat/completions/batch",
        "/unknown",
    ):
        read_body(found := Request(path=path, headers={"content-type": "application/json"}), data)
        assert found.choices >= 1 and found.media_items >= 0 and len(found.prompts) <= 256
        name = document.get("model") if isinstance(document, dict) and not deep(data) else None
        if isinstance(name, str) and name.isascii():
            assert found.model == name
    if isinstance(document, dict):
        read_body(Request(path="/v1/messages"), data)


FORM_PART = b'--b\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n%b\r\n'
FORM = FORM_PART % (b"file", b'; filename="a"', b"\xff--b") + FORM_PART % (b"model", b"", b"m") + b"--b--\r\n"


@target([FORM], [b"\r\n", b"\r\n\r\n", b"\r\n--b", b'; name="model"', b"; filename=", b'\\"'])
def upload(data):
    """A form reads the same in tiny steps, and a rewrite changes only its model."""

    def read(body):
        request = Request(path="/v1/videos", headers={"content-type": "multipart/form-data; boundary=b"})
        read_body(request, body)
        return request

    def others(body):
        return [
            (p.name, body[p.start : p.end]) for p in finish(form.parts_of(body, b"b")) if p.name != "model"
        ]

    whole = finish(form.parts_of(data, b"b"))
    with patch.object(form, "SMALL_BODY", 1 + len(data) % 16):
        assert finish(form.parts_of(data, b"b")) == whole
    if (request := read(data)).model:
        request.target_model = "néw"
        changed = finish(rewriting(request, data))
        assert (read(changed).model, others(changed)) == ("néw", others(data))


@target(
    [b"/v1/realtime?a=1&model=a%2Fb+c#d", b"/v1/models/org/m/?x", b"/v2/models/m/infer"], [b"&model=", b"%"]
)
def request_target(data):
    """A model that is found in a target can be changed there."""

    def read(path):
        read_body(request := Request(path=path, headers={":path": path}), b"")
        return request

    if (request := read(data.decode(errors="replace"))).model_source is ModelSource.TARGET:
        assert read(with_model(request.path, "n/é w&?")).model == "n/é w&?"


ROUTER, RECORDER = make_router("127.0.0.1:1")
STREAMS = [
    b'data: {"id":"c","choices":[{"delta":{"content":"a"}}]}\n\n' * 3 + b": ping\n\ndata: [DONE]\n\n",
    b'event: response.output_text.delta\r\ndata: {"delta":"a"}\r\n\r\n' * 2
    + b'event: response.failed\r\ndata: {"error":{"code":"server_error"}}\r\n\r\n',
]


@target(STREAMS, [*WORDS, b'data: {"error":{"code":503}}\n\n', b"\r\n", b"event: error\n"])
def events(data):
    """No stream makes the reader raise, or find more output than there were bytes or chunks."""
    for name in ("chat", "responses"):
        booking = route(ROUTER, Request(api=name))
        booking.respond(200)
        reader = ResponseReader(booking, ROUTER.responses)
        reader.read_usage(APIS[name])
        reader.read_ids(APIS[name])
        reader.read_events(APIS[name], timed=True)
        for piece in filter(None, [*cut(data), *data.splitlines(keepends=True)]):
            reader.feed(piece)
        reader.release(ended=True)
        lease = booking.lease
        assert (
            lease.output_events <= lease.chunks
            and lease.output_bytes <= booking.response_bytes == 2 * len(data)
        )
        assert lease.status == 200 or 400 <= lease.status < 600
    RECORDER.bookings.clear()
    RECORDER.ended.clear()
