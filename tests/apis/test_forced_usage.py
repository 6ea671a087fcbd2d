import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp._proto import ext_proc_pb2 as pb
from epp.apis.forced_usage import UsageHider, asking_for_usage
from epp.apis.rename import NameRestorer
from epp.apis.steps import finish
from epp.core.types import Usage
from epp.extproc.exchange import Processor
from tests.support.cuts import cuts_of, every_cut
from tests.support.ext_proc import SSE, Stream, body, headers
from tests.support.routing import make_router

COUNTS = {"prompt_tokens": 3, "completion_tokens": 2}
USAGE = {"model": "m", "choices": [], "usage": COUNTS}
DONE = b"data: [DONE]\n\n"


def event(document, separators=(",", ":")):
    return b"data: %b\n\n" % json.dumps(document, separators=separators, ensure_ascii=False).encode()


def token(text, reason=None, **more):
    return {"model": "m", "choices": [{"delta": {"content": text}, "finish_reason": reason}], **more}


def passed(chunks, hider=None):
    hider = hider or UsageHider()
    return b"".join(map(hider.feed, chunks)) + hider.flush()


TEXTS = st.sampled_from(["a", "é\n\n", '"finish_reason":"', event(USAGE).decode(), '"choices":[]', "\\"])
TOKENS = st.builds(token, TEXTS) | st.builds(token, TEXTS, usage=st.sampled_from([None, COUNTS]))
OTHERS = st.sampled_from([{"choices": [], "usage": None}, {"error": {"code": 500}, "usage": COUNTS}, [1]])
NOT_JSON = st.sampled_from([b": ping\n\n", b"\n", b'data: {"usage":{\n\n', b"id: 1\n" + event(USAGE)])


@settings(max_examples=150)
@given(st.data(), st.sampled_from([(",", ":"), (", ", ": ")]), st.sampled_from([b"\n", b"\r\n"]))
def test_only_the_usage_event_goes_and_no_whole_event_waits(data, separators, newline):
    def encoded(document):
        return (document if isinstance(document, bytes) else event(document, separators)).replace(
            b"\n", newline
        )

    def some():
        return [encoded(each) for each in data.draw(st.lists(TOKENS | OTHERS | NOT_JSON, max_size=3))]

    answer, later, last = [*some(), encoded(token("", "stop"))], some(), [*some(), encoded(DONE)]
    events = [*answer, *later, hidden := encoded(USAGE), *last]
    kept = b"".join([*answer, *later, *last])
    hider, fed, sent = UsageHider(), 0, b""
    for chunk in data.draw(cuts_of(b"".join(events))):
        fed, sent = fed + len(chunk), sent + hider.feed(chunk)
        due = end = 0
        for each in events:
            if (end := end + len(each)) <= fed and each is not hidden:
                due += len(each)
        assert kept.startswith(sent)
        assert len(sent) >= max(due, min(fed, len(b"".join(answer))))
    assert (sent, hider.flush()) == (kept, b"")


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
def test_a_real_stream_loses_only_its_usage_however_it_is_cut(shared, engine):
    *tokens, usage, done, _ = (
        (shared / f"samples/streams/{engine}-chat-stream.sse").read_bytes().split(b"\n\n")
    )
    assert b'"usage"' in usage
    for chunks in every_cut(b"\n\n".join([*tokens[-2:], usage, done, b""])):
        assert passed(chunks) == b"\n\n".join([*tokens[-2:], done, b""])


def test_another_choices_token_is_held_only_until_it_shows_a_choice():
    hider, cut = UsageHider(), b'data: {"model":"m","choices":[{'
    hider.feed(event(token("", "stop")))
    assert [hider.feed(piece) for piece in (cut[:-1], b"{", b'"del')] == [b"", cut, b'"del']


@pytest.mark.parametrize(
    ("ending", "kept"),
    [
        (event(USAGE)[:-2], b""),
        (event(USAGE)[:-9], event(USAGE)[:-9]),
        (event(USAGE | {"choices": None}), b""),
        (event(USAGE)[:-1] + DONE, DONE),
        (long := event({"pad": "x" * 20_000} | USAGE), long),
    ],
    ids=["no newline", "broken off", "null choices", "no blank line", "too long to hold"],
)
def test_odd_endings(ending, kept):
    last = event(token("", "stop"))
    assert passed([last + ending]) == passed([last, ending[:7], ending[7:]]) == last + kept


def test_the_models_name_is_still_restored():
    stream = event(token("a", "stop")) + event(USAGE) + DONE
    for chunks in every_cut(stream):
        hider = UsageHider(NameRestorer("m", "alias", events=True))
        assert passed(chunks, hider) == event(token("a", "stop") | {"model": "alias"}) + DONE


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ("null", '{"include_usage": true}'),
        ('{"include_usage":false,"x":1}', '{"include_usage": true, "x": 1}'),
        ('{"include_usage":true}', None),
        ('{"continuous_usage_stats":true}', None),
        ("7", None),
        ('{"x":"\\ud800"}', None),
    ],
)
def test_only_the_options_change(options, sent):
    text = '{"t":1.10, "stream_options": %s, "tools":{"stream_options":1}}'
    for encoding in ("utf-8", "utf-16"):
        edited = finish(asking_for_usage((text % options).encode(encoding)))
        assert (edited and edited.decode(encoding)) == (sent and text % sent)


@pytest.mark.parametrize(
    ("path", "request_body", "mode", "forced"),
    [
        ("/v1/chat/completions", b'{"stream":true}', pb.FULL_DUPLEX_STREAMED, True),
        ("/v1/completions", b'{"stream":true}', pb.FULL_DUPLEX_STREAMED, True),
        ("/v1/completions", b'{"stream":true}', pb.NONE, False),
        ("/v1/completions", b'{"stream":false}', pb.FULL_DUPLEX_STREAMED, False),
        ("/v1/completions/render", b'{"stream":true}', pb.FULL_DUPLEX_STREAMED, False),
        ("/v1/messages", b'{"stream":true}', pb.FULL_DUPLEX_STREAMED, False),
    ],
)
def test_usage_is_asked_for_only_where_it_can_be_hidden(path, request_body, mode, forced, caplog):
    router, recorder = make_router("127.0.0.1:1")
    modes = {"request_body_mode": pb.FULL_DUPLEX_STREAMED, "response_body_mode": mode}
    stream = Stream(Processor(router, force_usage=True))
    stream.feed(
        headers("request", {":path": path}, protocol_config=modes), body("request", request_body, True)
    )
    assert (stream.forwarded("request") != request_body) == forced
    assert ("--force-include-usage has no effect" in caplog.text) == (mode == pb.NONE)
    if forced:
        assert json.loads(stream.forwarded("request"))["stream_options"] == {"include_usage": True}
        assert "accept-encoding" in stream.replies[0].request_headers.response.header_mutation.remove_headers
        last = event(token("a", "stop"))
        stream.feed(headers("response", SSE), body("response", last + event(USAGE) + DONE, True))
        assert stream.forwarded("response") == last + DONE
        assert recorder.ended[0].lease.usage == Usage(3, 2)
