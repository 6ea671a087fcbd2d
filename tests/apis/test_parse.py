import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp.apis.parse import read_body
from epp.apis.table import api_at
from epp.core.errors import Code, Rejected
from epp.core.types import Request

CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "What is the capital of France?"}
ANSWER = {"role": "assistant", "content": "Paris."}


def read(path, body, enabled=None, **headers):
    request = Request(path=path, headers={k.replace("_", "-"): v for k, v in headers.items()})
    read_body(request, body if isinstance(body, bytes) else json.dumps(body).encode(), enabled)
    return request


def key(path, **body):
    (prompt,) = read(path, body).prompts
    return prompt


@pytest.mark.parametrize(
    ("target", "api"),
    [
        ("/v1/completions", "completions"),
        ("/v1/chat/completions?api-version=1&next=/embeddings", "chat"),
        ("/team/v1/chat/completions/", "chat"),
        ("http://localhost/v1/chat/completion%73", "chat"),
        ("/v1/responses", "responses"),
        ("/v1/embeddings#x", "embeddings"),
        ("/v1/messages?beta=true", "messages"),
        ("/v1/messages/count_tokens", "count_tokens"),
        ("/inference/v1/generate", "vllm_generate"),
        ("/generate", "sglang_generate"),
        ("/v1/autocompletions", ""),
        ("/v1/audio/transcriptions", "transcriptions"),
        ("*", ""),
    ],
)
def test_the_api_is_recognised_in_any_form_of_target(target, api):
    assert getattr(api_at(target), "name", "") == api


def test_options_are_read():
    body = {"model": "m", "stream": True, "cache_salt": "s", "max_tokens": 9, "max_completion_tokens": 7}
    request = read(CHAT, body | {"messages": [USER]})
    assert (request.model, request.stream, request.cache_salt, request.max_tokens) == ("m", True, "s", 7)


@pytest.mark.parametrize(
    ("prompt", "keys"), [("ab", [b"ab"]), (["ab", "cd"], [b"ab", b"cd"]), ("", []), ([], []), (None, [])]
)
def test_each_prompt_of_a_batch_has_its_own_key(prompt, keys):
    assert list(read("/v1/completions", {"prompt": prompt}).prompts) == keys
    assert list(read("/v1/embeddings", {"input": prompt}).prompts) == keys
    assert list(read("/v2/models/m/generate", {"text_input": prompt}).prompts) == keys


def test_token_ids_take_four_bytes_each():
    request = read("/v1/completions", {"prompt": [[1, 2, 3], [1, 2]]})
    assert request.tokenized
    assert [len(prompt) for prompt in request.prompts] == [12, 8]
    assert key("/v1/completions", prompt=[1, 2]) == request.prompts[1] == request.prompts[0][:8]


def test_a_huge_batch_has_a_bounded_number_of_keys_and_its_full_length():
    request = read("/v1/embeddings", {"input": ["abc"] * 5000})
    assert (len(request.prompts), request.prompt_bytes) == (256, 15000)


@pytest.mark.parametrize(
    ("path", "field", "fixed"),
    [
        (CHAT, "messages", {"tools": [{"function": {"name": "f"}}]}),
        ("/v1/messages", "messages", {"system": "Be brief."}),
        ("/v1/responses", "input", {"instructions": "Be brief."}),
    ],
)
def test_a_later_turn_extends_the_key_of_an_earlier_one(path, field, fixed):
    first = key(path, **fixed, **{field: [USER]})
    later = key(path, **{field: [USER, ANSWER, USER]}, **fixed)
    assert later.startswith(first)
    assert len(later) > len(first)
    assert not key(path, **{field: [USER]}).startswith(first[:8])


def test_the_spelling_of_a_message_does_not_change_its_key():
    part = {"type": "text", "text": USER["content"], "cache_control": {"type": "ephemeral"}}
    respelt = json.dumps({"messages": [{"content": [part], "name": None, "role": "user"}]}, indent=2)
    assert read(CHAT, respelt.encode()).prompts == [key(CHAT, messages=[USER])]


@pytest.mark.parametrize(
    "message",
    [
        lambda x: {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": x}}]},
        lambda x: {"role": "tool", "tool_call_id": "1", "content": x},
        lambda x: {
            "role": "user",
            "content": [{"type": "tool_result", "content": [{"type": "text", "text": x}]}],
        },
        lambda x: {"role": "assistant", "content": [{"type": "tool_use", "input": {"id": x}}]},
        lambda x: {"role": "user", "content": [{"type": "hologram", "data": x}]},
        lambda x: {"role": "user", "content": [{"type": "image_url", "image_url": {"url": x}}]},
    ],
)
def test_all_that_the_engine_sees_is_in_the_key(message):
    assert key(CHAT, messages=[message("one")]) != key(CHAT, messages=[message("two")])


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "video_url", "image", "input_file", "document"])
def test_media_stands_in_the_key_as_a_digest(kind):
    request = read(CHAT, {"messages": [{"role": "user", "content": [{"type": kind, kind: "A" * 100_000}]}]})
    assert request.has_media
    assert request.prompt_bytes < 64


@pytest.mark.parametrize(
    "body",
    [
        b'\xef\xbb\xbf{"model":"m","prompt":"hi"}',
        '{"model":"m","prompt":"hi"}'.encode("utf-16"),
        b'{"model":"m","prompt":"hi","temperature":NaN}',
        b'{"model":"m","prompt":"hi","seed":123456789012345678901234567890,"x":1e999}',
        b'{"model":"m","prompt":"hi\\ud83d"}',
        b'{"model":"other","model":"m","prompt":"hi"}',
    ],
)
def test_what_pythons_parser_accepts_is_read(body):
    request = read("/v1/completions", body)
    assert request.model == "m"
    assert request.prompts[0].startswith(b"hi")


def test_lone_surrogates_reach_neither_labels_nor_an_encoder():
    request = read(CHAT, b'{"model":"m\\ud800","tools":["\\ud800"],"messages":[{"content":"x"}]}')
    assert request.model.encode() == b"m?"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"invalid input", "line 1, column 1"),
        (b'{"prompt": "secret', "Unterminated string"),
        (b'{"prompt": "secret\xff"}', "not UTF-8"),
        (b'{"secret":' + b"[" * 100_000 + b"}", "brackets do not pair up"),
    ],
    ids=["words", "cut", "latin-1", "deep"],
)
def test_malformed_json_is_refused_without_being_quoted(body, cause):
    with pytest.raises(Rejected, match=cause) as caught:
        read(CHAT, body, content_type="application/json; charset=utf-8")
    assert caught.value.code is Code.BAD_REQUEST
    assert "secret" not in str(caught.value)


def test_what_is_not_ours_to_judge_is_left_unparsed():
    requests = [
        read("/v1/rerank", b"{not json"),
        read(CHAT, b"--boundary", content_type="multipart/form-data; boundary=json"),
        read(CHAT, b"\x1f\x8b", content_type="application/json", content_encoding="gzip"),
        read(CHAT, b"[1]"),
        read(CHAT, b"{not json", enabled={"messages"}),
    ]
    assert [(r.api, r.body_bytes > 0) for r in requests] == [("", True)] * 5


def test_json_is_read_under_curls_default_content_type():
    assert read(CHAT, {"model": "m"}, content_type="application/x-www-form-urlencoded").model == "m"


names = st.sampled_from(["type", "text", "role", "content", "image_url", "id", "x", "max_tokens"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | names,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=8,
)
fields = st.sampled_from(
    ["model", "prompt", "messages", "input", "system", "tools", "cache_salt", "sampling_params", "max_tokens"]
)


@given(st.dictionaries(fields, values, max_size=4))
def test_no_shape_is_refused(body):
    for path in ("/v1/completions", CHAT, "/v1/responses", "/v1/embeddings", "/v1/messages", "/generate"):
        request = read(path, body)
        assert request.api == api_at(path).name
        assert all(isinstance(prompt, bytes) for prompt in request.prompts)
