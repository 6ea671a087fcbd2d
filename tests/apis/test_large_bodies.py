"""Bodies that are read in steps. The windows are made tiny, so that small documents cross many of them."""

import json
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from epp.apis import large, parse, rename
from epp.apis.large import MAX_DEPTH, load_large
from epp.apis.parse import read_body, reading
from epp.apis.rename import set_model, setting_model
from epp.apis.steps import SMALL_BODY, finish
from epp.core.errors import Code, Rejected
from epp.core.types import Request

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

texts = st.lists(
    st.sampled_from(
        ["model", '"model":', "\\", '"', "[{", "}],", "é", "\U0001f600", "\ud83d", "\n", "x" * 14]
    ),
    max_size=12,
).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts | st.just("model"), inner, max_size=4),
    max_leaves=12,
)
styles = st.fixed_dictionaries({"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 0, 20])})
windows = st.integers(16, 80)


class Everything:
    def __contains__(self, name):
        return True


def dump(value, **style):
    return json.dumps(value, **style).encode("utf-8", "surrogatepass")


def outcome(load, data):
    try:
        return repr(load(data))
    except ValueError:
        return "refused"


def assert_as_python(data, window):
    with patch.multiple(large, _WINDOW=window, _LEAST_WINDOW=8):
        assert outcome(lambda d: finish(load_large(d, Everything())), data) == outcome(json.loads, data)


def read(body, path=CHAT):
    read_body(request := Request(path=path), body)
    return request


@given(values, styles, windows, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"]))
def test_a_document_is_what_pythons_parser_makes_of_it(value, style, window, encoding):
    assert_as_python(json.dumps(value, **style).encode(encoding, "surrogatepass"), window)


@given(
    values,
    styles,
    windows,
    st.integers(0),
    st.sampled_from([b"", *(bytes([c]) for c in b'[]{},:"\\ 1\n\xff')]),
)
@example([1, 2], {}, 16, 4, b" ")
def test_a_damaged_document_is_refused_if_python_refuses_it(value, style, window, at, byte):
    data = bytearray(dump(value, **style))
    at %= len(data)
    data[at : at + 1] = byte
    assert_as_python(bytes(data), window)


@given(
    st.dictionaries(texts, values, max_size=3), st.dictionaries(texts, values, max_size=3), styles, windows
)
def test_a_rewrite_does_not_depend_on_the_windows(head, tail, style, window):
    before, after = (dump(head | {"model": ""} | tail | {"model": name}, **style) for name in ("old", "new"))
    with patch.object(rename, "_WINDOW", window):
        assert set_model(before, "new") == after


def test_a_flood_of_model_fields_does_not_multiply_the_body():
    body = b"{" + b",".join([b'"model":"a"'] * 1000) + b"}"
    fields = json.loads(set_model(body, "b" * 200), object_pairs_hook=list)
    assert fields[0] == fields[-1] == ("model", "b" * 200)
    assert fields.count(("model", "a")) == 1000 - 16


@pytest.mark.parametrize("path", [suffix for suffix, _ in parse._APIS])
def test_a_body_means_the_same_at_any_size(path):
    parts = [
        {"type": "text", "text": "a, b " * 9000},
        {"type": "image_url", "image_url": {"url": "A" * 40_000}},
    ]
    fields = dict.fromkeys(["messages", "items"], [{"role": "user", "content": parts}] * 2)
    fields |= {name: f"the {name}" for name in ("prompt", "input", "text", "system", "instructions", "model")}
    fields |= {"tools": [{"name": "f"}], "token_ids": [*range(20_000)], "stream": True, "extra_key": "s"}
    fields |= {"sampling_params": {"max_new_tokens": 5}, "previous_response_id": "r", "chat_template": "t"}
    small, big = (read(dump({"padding": " " * size} | fields), path) for size in (0, SMALL_BODY))
    assert small.body_bytes <= SMALL_BODY
    assert small.prompts == big.prompts != []
    assert big.cache_salt == "s"
    big.body_bytes = small.body_bytes
    assert repr(big) == repr(small)


def test_a_conversation_keeps_its_key_as_it_grows_past_each_bound():
    turns = [{"role": "user", "content": f"turn {n}"} for n in range(20_000)]
    long = {"role": "user", "content": "é\n" * (SMALL_BODY // 2)}
    keys = [read(dump({"messages": m})).prompts[0] for m in (turns[:9], turns[:17_000], turns)]
    assert keys[2].startswith(keys[1]) and keys[1].startswith(keys[0])
    assert read(dump({"messages": [*turns[:9], long]})).prompts == [
        keys[0] + f"\nuser:{long['content']}".encode()
    ]


def test_a_large_image_stands_in_the_key_as_a_digest():
    def key(last):
        image = {"type": "image_url", "image_url": {"url": "A" * SMALL_BODY + last}}
        return read(dump({"messages": [{"role": "user", "content": [image, "\ud800"]}]})).prompts[0]

    assert key("B") == key("B") != key("C")
    assert len(key("B")) < 64


@pytest.mark.parametrize("decoders_stop", [parse._DECODERS_STOP, False])
@pytest.mark.parametrize("field", [b"messages", b"tools", b"ignored"])
def test_nesting_is_limited_at_the_stated_depth(field, decoders_stop, monkeypatch):
    def nested(depth):
        return b'{"%b":%b1%b,"model":"m"}' % (field, b"[" * (depth - 1), b"]" * (depth - 1))

    monkeypatch.setattr(parse, "_DECODERS_STOP", decoders_stop)
    assert [read(nested(depth)).model for depth in (600, 1200, MAX_DEPTH)] == ["m"] * 3
    with pytest.raises(Rejected, match="nested over 10000 deep") as caught:
        read(nested(MAX_DEPTH + 1))
    assert caught.value.code is Code.BAD_REQUEST


def test_a_fault_in_a_large_body_is_placed_and_not_quoted():
    body = b'{"prompt":"%b","stop":["secret" "x"]}' % (b"a" * SMALL_BODY)
    with pytest.raises(Rejected, match=f"delimiter at byte {len(body) - 5}$") as caught:
        read(body)
    assert "secret" not in str(caught.value)


def test_a_body_that_is_all_deep_nesting_is_routed_unread():
    request = read(b'{"model":"m","x":[%b0]}' % ((b"[" * 500 + b"]" * 500 + b",") * 1100))
    assert (request.api, request.model) == ("", "")


@pytest.mark.parametrize(
    "template", [b'{"messages":[%b0],"model":"m"}', b'{"messages":[{"content":{"x":[%b0]}}],"model":"m"}']
)
def test_tiny_values_are_not_all_held_and_still_count_in_the_key(template, monkeypatch):
    monkeypatch.setattr(large, "_KEPT_VALUES", 1000)
    body = template % (b"{}," * (SMALL_BODY // 2))
    tracemalloc.start()
    request = read(body)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5 * len(body)
    assert request.model == "m"
    assert request.prompts != read(body.replace(b"0]", b"1]")).prompts


@pytest.mark.parametrize(
    "filler", [b'"%b"' % (b"a" * 64), b"1", b" " * 64 + b"0"], ids=["text", "ids", "space"]
)
def test_only_a_large_body_takes_many_steps(filler):
    def steps(size):
        body = b'{"prompt":[%b],"model":"m"}' % b",".join([filler] * (size // (len(filler) + 1)))
        return len([*reading(Request(path=COMPLETIONS), body)]), len([*setting_model(body, "n")])

    assert steps(4000) == (0, 0)
    assert min(steps(2 * SMALL_BODY)) >= 15
