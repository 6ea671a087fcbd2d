"""Large bodies. Some tests make the windows tiny, so that small documents cross many of them."""

import json
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp.apis import parse, scan
from epp.apis.parse import read_body, reading
from epp.apis.rename import setting_field
from epp.apis.steps import SMALL_BODY
from epp.apis.table import APIS
from epp.core.errors import Code, Rejected
from epp.core.types import Request
from epp.plugins.cost.estimate import Lengths
from tests.fuzz.bodies import set_model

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


def dump(value, **style):
    return json.dumps(value, **style).encode("utf-8", "surrogatepass")


def read(body, path=CHAT):
    read_body(request := Request(path=path), body)
    return request


@given(values, texts, styles, windows, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"]))
def test_the_model_is_found_without_decoding_the_body(value, model, style, window, encoding):
    body = json.dumps({"a": value, "model": model, "z": value}, **style).encode(encoding, "surrogatepass")
    expected = read(body).model
    with patch.object(scan, "_WINDOW_BYTES", window), patch.multiple(parse, SMALL_BODY=0, _MAX_DECODING_NS=0):
        request = read(body)
    assert (request.api, request.model) == ("chat", expected)


@given(values, styles, windows)
def test_a_rewrite_replaces_a_model_of_any_type_and_length(value, style, window):
    with patch.object(scan, "_WINDOW_BYTES", window):
        assert set_model(dump({"model": value, "z": 1}, **style), "m") == dump(
            {"model": "m", "z": 1}, **style
        )


@given(
    st.dictionaries(texts, values, max_size=3), st.dictionaries(texts, values, max_size=3), styles, windows
)
def test_a_rewrite_does_not_depend_on_the_windows(head, tail, style, window):
    before, after = (dump(head | {"model": ""} | tail | {"model": name}, **style) for name in ("old", "new"))
    with patch.object(scan, "_WINDOW_BYTES", window):
        assert set_model(before, "new") == after


def test_a_flood_of_model_fields_does_not_multiply_the_body():
    body = b"{" + b",".join([b'"model":"a"'] * 1000) + b"}"
    fields = json.loads(set_model(body, "b" * 200), object_pairs_hook=list)
    assert fields[0] == fields[-1] == ("model", "b" * 200)
    assert fields.count(("model", "a")) == 1000 - 16


@pytest.mark.parametrize(
    "path", [api.paths[0] for api in APIS.values() if api.paths and api.fills_cache and not api.grpc]
)
def test_a_body_means_the_same_at_any_size(path):
    parts = [
        {"type": "text", "text": "a, b " * 9000},
        {"type": "image_url", "image_url": {"url": "A" * 40_000}},
    ]
    fields = dict.fromkeys(["messages", "items"], [{"role": "user", "content": parts}] * 2)
    fields |= {name: f"the {name}" for name in ("prompt", "input", "text", "system", "instructions", "model")}
    fields |= {"input_prefix": "a", "text_input": "b"}
    fields |= {"tools": [{"name": "f"}], "token_ids": [*range(20_000)], "stream": True, "extra_key": "s"}
    fields |= {"sampling_params": {"max_new_tokens": 5}, "previous_response_id": "r", "chat_template": "t"}
    small, big = (read(dump({"padding": " " * size} | fields), path) for size in (0, SMALL_BODY))
    assert small.body_bytes <= SMALL_BODY
    assert small.prompts == big.prompts != []
    assert big.cache_salt == "s"
    big.body_bytes, big.context_key = small.body_bytes, small.context_key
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


@pytest.mark.parametrize("field", [b"messages", b"tools", b"ignored"])
@pytest.mark.parametrize("depth", [600, 1200, 100_000])
def test_deep_nesting_does_not_hide_the_model(field, depth):
    assert read(b'{"%b":%b1%b,"model":"m"}' % (field, b"[" * depth, b"]" * depth)).model == "m"


@pytest.mark.parametrize(
    ("tail", "cause"),
    [(b'["secret" "x"]}', "delimiter at line 1, column 524319$"), (b'["secret"', "pair up")],
)
def test_a_fault_in_a_large_body_is_named_and_not_quoted(tail, cause):
    with pytest.raises(Rejected, match=cause) as caught:
        read(b'{"prompt":"%b","stop":%b' % (b"a" * SMALL_BODY, tail))
    assert caught.value.code is Code.BAD_REQUEST
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "item", [b"{}", b"1", b"[[[[]]]]", b"9" * 4000, b"5e-324"], ids=lambda item: item[:8]
)
def test_a_body_too_costly_to_decode_gives_its_model_and_stored_response_in_little_memory(item):
    items = (item + b",") * (2_000_000 // (len(item) + 1))
    body = b'{"input":[%b0],"previous_response_id":"r","model":"m"}' % items
    tracemalloc.start()
    request = read(body, "/v1/responses")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(body)
    assert (request.api, request.model, request.response_id, request.prompts) == ("responses", "m", "r", [])


def test_a_body_too_costly_to_decode_is_booked_as_a_typical_prompt():
    estimator = Lengths()
    request = read(b'{"messages":[%b0],"model":"m"}' % (b"{}," * 300_000))
    assert estimator.estimate(request).prompt_tokens == estimator.prompt_tokens.value > 1


@pytest.mark.parametrize(
    "fields",
    [
        lambda: {"prompt": [*range(100_000, 362_144)]},
        lambda: {"prompt": "Prose, “quoted”, [and] {code}: 1e5.\n" * 90_000},
        lambda: {"messages": [{"content": ["é\n", {"type": "image", "url": "A" * 20_000_000}]}]},
    ],
    ids=["256k token ids", "a million tokens of text", "a 20 MB image"],
)
def test_the_largest_ordinary_prompts_are_read(fields):
    assert read(dump(fields(), ensure_ascii=False), COMPLETIONS).prompt_bytes > 0


@pytest.mark.parametrize(
    "filler", [b'"%b"' % (b"a" * 64), b"1", b" " * 64 + b"0"], ids=["text", "ids", "space"]
)
def test_only_a_large_body_takes_many_steps(filler):
    def steps(size):
        body = b'{"prompt":[%b],"model":"m"}' % b",".join([filler] * (size // (len(filler) + 1)))
        return len([*reading(Request(path=COMPLETIONS), body)]), len([*setting_field(body, "model", "n")])

    assert steps(4000) == (0, 0)
    assert min(steps(2 * SMALL_BODY)) >= 15


@pytest.mark.parametrize(
    ("item", "in_steps"),
    [(b"[[[]]]", True), (b"{}", True), (b"9" * 4000, True), (b"12345", False), (b'"some words"', False)],
    ids=lambda value: str(value)[:16],
)
def test_a_smaller_body_is_read_in_steps_only_if_it_is_slow_to_decode(item, in_steps):
    body = b'{"model":"m","other":[%b0]}' % ((item + b",") * (200_000 // (len(item) + 1)))
    steps = list(reading(request := Request(path="/v1/completions"), body))
    assert (bool(steps), request.model) == (in_steps, "m")
