import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp.apis.rename import NameRestorer
from tests.fuzz.bodies import set_model
from tests.support.cuts import cuts_of, every_cut


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b'{"model":"a"}', b'{"model":"b"}'),
        (b' {\n "n": 1.50e0, "model" : "a" ,"seed":9007199254740993 }\n', None),
        (b'{"x":{"model":"a"},"y":["model","a"],"z":"model","model":"a"}',
         b'{"x":{"model":"a"},"y":["model","a"],"z":"model","model":"b"}'),
        (b'{"p":"\\"model\\":\\"a\\" }\\\\","mod\\u0065l":"a"}', b'{"p":"\\"model\\":\\"a\\" }\\\\","mod\\u0065l":"b"}'),
        (b'{"model":"x","model":"a"}', b'{"model":"b","model":"b"}'),
        (b'{"model":null,"n":1}', b'{"model":"b","n":1}'),
        (b'{"model":{"a":[1,2]}}', b'{"model":"b"}'),
        (b'{"prompt":"hi"}', b'{"model":"b","prompt":"hi"}'),
        (b"{ }", b'{"model":"b" }'),
        (b'\xef\xbb\xbf{"model":"a"}', None),
        ('{"model":"a"}'.encode("utf-16"), '{"model":"b"}'.encode("utf-16")),
    ],
)  # fmt: skip
def test_only_the_models_value_changes(before, after):
    assert set_model(before, "b") == (after or before.replace(b'"a"', b'"b"'))


awkward = st.sampled_from(["model", "org/a b", '"model":"org/a b"', "\\", '"', "{[", "\u00e9\n", "data", ""])
documents = st.dictionaries(
    awkward,
    st.recursive(
        st.none() | st.integers() | awkward,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward, inner, max_size=3),
        max_leaves=8,
    ),
    max_size=4,
)
styles = st.fixed_dictionaries({"separators": st.sampled_from([(",", ":"), (", ", ": ")])})


def dump(document, **style):
    return json.dumps(document, ensure_ascii=False, **style).encode()


@given(documents, documents, awkward, styles)
def test_a_request_is_as_if_it_had_been_written_with_the_new_name(head, tail, name, style):
    before, after = (
        dump(head | {"model": "?"} | tail | {"model": value}, **style) for value in ("old", name)
    )
    assert set_model(before, name) == after


def restore(chunks, *, events, served="org/a b"):
    restorer = NameRestorer(served, "client", events=events)
    return b"".join([*map(restorer.feed, chunks), restorer.flush()])


@given(st.data(), documents, documents, styles, st.booleans())
def test_a_response_gets_the_clients_name_however_it_is_cut(data, head, tail, style, events):
    def response(name):
        document = head | {"model": "?"} | tail | {"model": name}
        if events:
            return (b"data: " + dump(document, **style) + b"\n\n") * 2 + b"data: [DONE]\n\n"
        return dump(document, indent=1, **style)

    assert restore(data.draw(cuts_of(response("org/a b"))), events=events) == response("client")


@given(
    st.data(),
    st.lists(st.sampled_from([b'"model"', b'"message"', b'"m"', *(bytes([c]) for c in b'{}:" \\\n')])),
)
def test_the_cuts_do_not_matter_in_broken_json_either(data, pieces):
    text = b"{" + b"".join(pieces)
    assert restore(data.draw(cuts_of(text)), events=True, served="m") == restore(
        [text], events=True, served="m"
    )


@pytest.mark.parametrize(
    "template",
    [
        b'event: message_start\r\ndata: {"type":"message_start","message": {"id":"1","model":"NAME"}}\r\n\r\n',
        b'data: {"response":{"metadata":{"model":"org/a b"},"model":"NAME"}}\n\ndata: {"model":"NAME"}\n\n',
        b'data: {"message":{"role":"x"},"tool":{"model":"org/a b"},"model":"NAME"}\n\n',
        b': a comment with a " quote {\n\ndata: {"model":"NAME"}\n\n',
        b'data: {"model":"org/a b-large"}\n\n',
    ],
)
def test_events_that_wrap_the_model(template):
    for chunks in every_cut(template.replace(b"NAME", b"org/a b")):
        assert restore(chunks, events=True) == template.replace(b"NAME", b"client")


@pytest.mark.parametrize("spelling", [b"org\\/\\u00e9", b"org/\\u00e9", "org/\u00e9".encode()])
def test_the_served_name_is_known_in_each_usual_spelling(spelling):
    assert restore([b'{"model":"%b"}' % spelling], events=False, served="org/\u00e9") == b'{"model":"client"}'


def test_a_whole_event_is_never_held_back():
    restorer = NameRestorer("a", "client", events=True)
    assert (
        restorer.feed(b'data: {"model":"a","text":"mo"}\n\n') == b'data: {"model":"client","text":"mo"}\n\n'
    )
    assert restorer.feed(b'data: {"text":"x","mod') == b'data: {"text":"x",'


@pytest.mark.parametrize("name", ["vllm", "llamacpp"])
def test_real_streams(shared, name):
    stream = (shared / f"samples/streams/{name}-chat-stream.sse").read_bytes()
    chunks = [stream[i : i + 7] for i in range(0, len(stream), 7)]
    assert restore(chunks, events=True, served="smol") == stream.replace(b'"smol"', b'"client"')
