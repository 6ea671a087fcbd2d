import pytest

from epp.apis.table import APIS
from epp.apis.usage import UsageReader
from epp.core.types import Usage
from tests.support.cuts import every_cut


def usage_of(chunks, api="chat"):
    reader = UsageReader(APIS[api].usage_field)
    for chunk in chunks:
        reader.feed(chunk)
    return reader.usage()


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (
            b'{"usage": {\n"prompt_tokens": 9,\n"completion_tokens": 2,"prompt_tokens_details":{"cached_tokens":8}}}',
            Usage(9, 2, 8),
        ),
        (b'data: {"usage":null}\n\ndata: {"usage":{"prompt_tokens":9}}\n\ndata: [DONE]\n\n', Usage(9)),
        (
            b'data: {"response":{"usage":{"input_tokens":9,"output_tokens":2,'
            b'"input_tokens_details":{"cached_tokens":0,"per_turn":[1]}}}}\n\n',
            Usage(9, 2, 0),
        ),
        (
            b'data: {"message":{"usage":{"input_tokens":1,"cache_read_input_tokens":8,"output_tokens":1}}}\n\n'
            b'data: {"usage":{"input_tokens":0,"output_tokens":2}}\n\n',
            Usage(9, 2, 8),
        ),
        (
            b'{"usage":{"prompt_tokens":"9","completion_tokens":2,"prompt_tokens_details":null}}',
            Usage(None, 2),
        ),
        (b'{"usage":{"prompt_tokens":-1,"completion_tokens":true}}', Usage()),
        (b'{"text":"\\"usage\\":{\\"prompt_tokens\\":5}","word":"usage"}', Usage()),
        (b'data: {"usage":{oops}}\n\ndata: {"usage":{"prompt_tokens":9}}\n\n', Usage(9)),
        (b"<html>Bad gateway</html>", Usage()),
    ],
    ids=["json", "sse", "responses", "anthropic", "mistyped", "absurd", "quoted", "broken", "html"],
)
def test_usage_is_read_wherever_the_response_is_cut(response, expected):
    for chunks in every_cut(response):
        assert usage_of(chunks) == expected


def test_sglangs_own_api():
    body = b'{"meta_info":{"finish_reason":{"type":"stop"},"prompt_tokens":9,"completion_tokens":2,"cached_tokens":8}}'
    assert usage_of([body], "sglang_generate") == Usage(9, 2, 8)


def test_an_object_that_never_ends_is_let_go():
    reader = UsageReader("chat")
    for chunk in [b'{"usage":{"x":"', *[b"a" * 1000] * 100]:
        reader.feed(chunk)
    assert len(reader.carry) < 16


@pytest.mark.parametrize(("name", "expected"), [("vllm", Usage(37, 8, 0)), ("llamacpp", Usage(37, 24, 0))])
def test_real_streams(shared, name, expected):
    stream = (shared / f"samples/streams/{name}-chat-stream.sse").read_bytes()
    assert usage_of(stream[i : i + 5] for i in range(0, len(stream), 5)) == expected
