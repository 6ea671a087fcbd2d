"""What a request makes the engine do, beyond the length of its text."""

import pytest

from tests.apis.test_parse import CHAT, USER, key, read

IMAGE = {"type": "image_url", "image_url": {"url": "a"}}
BRIEF = {"type": "text", "text": "Be brief."}


def billing(nonce):
    return f"x-anthropic-billing-header: cc_version=2.1.96.a; cc_entrypoint=cli; cch={nonce};"


@pytest.mark.parametrize(
    ("path", "place"),
    [
        ("/v1/messages", lambda system: {"system": system, "messages": [USER]}),
        ("/v1/messages", lambda system: {"messages": [USER, {"role": "system", "content": system}]}),
        (CHAT, lambda system: {"messages": [{"role": "system", "content": system}, USER]}),
        ("/v1/responses", lambda system: {"instructions": system, "input": "hi"}),
        (
            "/v1/responses",
            lambda system: {"input": [{"type": "message", "role": "developer", "content": system}]},
        ),
    ],
)
def test_the_billing_line_is_left_out_of_the_key(path, place):
    for system in (
        [{"type": "text", "text": billing("1a")}, BRIEF],
        f"{billing('2b')}\n\nBe brief.",
        f"{billing('3c')}Be brief.",
    ):
        assert key(path, **place(system)) == key(path, **place("Be brief."))


def test_a_users_own_words_stay_in_the_key():
    one, two = (key(CHAT, messages=[{"role": "user", "content": billing(n)}]) for n in "12")
    assert one != two


def test_markers_and_signatures_are_left_out_of_the_key():
    thought, tool = {"type": "thinking", "thinking": "hm"}, {"name": "f"}
    plain = key("/v1/messages", tools=[tool], messages=[{"role": "assistant", "content": [thought]}])
    signed = [{"role": "assistant", "content": [thought | {"signature": "s"}]}]
    assert key("/v1/messages", tools=[tool | {"cache_control": {}}], messages=signed) == plain


@pytest.mark.parametrize(
    ("fields", "choices"),
    [
        ({"n": 32}, 32),
        ({"n": 2, "best_of": 5}, 5),
        ({"n": "4"}, 4),
        ({"n": 4.0}, 4),
        ({"n_cmpl": 3}, 3),
        ({"sampling_params": {"n": 6}}, 6),
        ({"sampling_params": [{"n": 6}, {"n": 6}]}, 6),
        ({"beam_width": 7, "parameters": {}}, 7),
        ({"n": 10**9}, 16_384),
        *(({"n": odd}, 1) for odd in (None, 0, -1, True, 1.5, "²", [2], 1e300, 10**30)),
    ],
)
def test_choices_are_counted(fields, choices):
    assert read("/v1/completions", {"prompt": "hi"} | fields).choices == choices


@pytest.mark.parametrize(
    "fields", [{"n_predict": 9}, {"max_tokens": "9"}, {"parameters": {"max_new_tokens": 9}}]
)
def test_the_output_limit_is_read_under_each_name(fields):
    assert read("/completion", fields).max_tokens == 9


def test_each_image_and_sound_is_counted():
    turn = {"role": "user", "content": [IMAGE] * 16}
    result = {"role": "user", "content": [{"type": "tool_result", "content": [IMAGE] * 16}]}
    assert read(CHAT, {"messages": [turn, result]}).media_items == 32
    assert read("/generate", {"text": "hi", "image_data": ["a", "b"], "audio_data": "c"}).media_items == 3
    assert key("/generate", text="hi", image_data="a") != key("/generate", text="hi", image_data="b")


def test_a_form_gives_its_files_and_options():
    fields = ['name="image"; filename="a"', "name=image; filename=b", 'name="n"', 'name="stream"']
    parts = zip(fields, ["png", "png", "3", "True"], strict=True)
    data = "".join(
        f"--x\r\ncontent-disposition: form-data; {head}\r\n\r\n{value}\r\n" for head, value in parts
    )
    request = read(
        "/v1/images/edits", f"{data}--x--".encode(), content_type="multipart/form-data; boundary=x"
    )
    assert (request.media_items, request.choices, request.stream) == (2, 3, True)


@pytest.mark.parametrize(
    ("path", "fields", "prompts"),
    [
        ("/v1/rerank", {"query": "q", "documents": ["a", {"content": "b"}]}, [b"qa", b"qb"]),
        ("/score", {"text_1": "q", "text_2": "a"}, [b"qa"]),
        ("/v1/score", {"queries": ["q", "r"], "documents": ["a", "b"]}, [b"qa", b"rb"]),
        ("/classify", {"input": ["a", "b"]}, [b"a", b"b"]),
        ("/v1/chat/completions/batch", {"messages": [[{"role": "u", "content": "a"}]] * 2}, [b"\nu:a"] * 2),
    ],
)
def test_each_sequence_that_the_engine_runs_is_a_prompt(path, fields, prompts):
    assert read(path, fields).prompts == prompts


def test_a_long_query_is_not_multiplied_without_bound():
    assert read("/rerank", {"query": "q" * 100_000, "documents": ["a"] * 10_000}).prompt_bytes < 5 << 20


@pytest.mark.parametrize(
    "path",
    [
        "/v1/messages/count_tokens",
        "/v1/responses/input_tokens",
        "/v1/chat/completions/render",
        "/v1/completions/render",
        "/tokenize",
        "/detokenize",
        "/apply-template",
        "/v1/videos",
    ],
)
def test_a_call_with_no_prefill_has_no_work(path):
    request = read(path, {"model": "m", "prompt": "hi", "messages": [USER], "n": 4})
    assert (request.prefills, request.fills_cache, request.has_output) == (False, False, False)
    assert (request.model, request.prompt_bytes, request.choices) == ("m", 0, 1)


def test_a_repeated_request_has_the_same_context_key():
    first, again, other = (read("/anything", data).context_key for data in (b"a", b"a", b"b"))
    assert first == again != other
    assert read("/anything", b"").context_key == 0


@pytest.mark.parametrize(
    ("path", "repeats_answers"),
    [(CHAT, True), ("/v1/messages", True), ("/v1/responses", True), ("/v1/completions", False)],
)
def test_a_conversation_is_known_by_its_api(path, repeats_answers):
    assert read(path, {"model": "m", "messages": [USER]}).is_conversation == repeats_answers
