"""Request and response bodies. The reference is Python's JSON parser, which model servers use."""

import json
from unittest.mock import patch

from epp.apis import parse, scan
from epp.apis.parse import read_body
from epp.apis.rename import NameRestorer, setting_model
from epp.apis.steps import finish
from epp.apis.usage import UsageReader
from epp.core.errors import Rejected
from epp.core.types import Request
from tests.fuzz.target import cut, target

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
    return finish(setting_model(body, "model", name))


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
