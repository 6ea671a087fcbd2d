"""`request-attribute-reporter`, and how its value rides on the replies."""

import sys

import pytest
from google.protobuf.json_format import MessageToDict

from epp._proto import ext_proc_pb2 as pb
from epp.extproc.exchange import Processor
from epp.plugin import Request, Usage
from epp.testkit import Pool, SetupError
from tests.support.ext_proc import SSE, Stream, body, headers
from tests.support.pipeline import Pipeline, config, plugin

TOKEN = b'data: {"choices":[{"text":"a"}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":10,"completion_tokens":3}}\n\n'


def reporter(expression, condition="", name="cost", **key):
    attribute = {"key": {"name": name, **key}, "expression": expression, "condition": condition}
    return plugin("request-attribute-reporter", name, attributes=[attribute])


@pytest.mark.parametrize(
    ("expression", "condition", "usage", "expected"),
    [
        ("usage.prompt_tokens + usage.completion_tokens * 2.5", "", Usage(10, 3), 17),
        ("usage.total_tokens", "usage.prompt_tokens > 5", Usage(10, 3), 13),
        ("usage.total_tokens", "usage.prompt_tokens > 50", Usage(10, 3), None),
        ("usage.total_tokens", "'yes'", Usage(10, 3), None),
        ("usage.total_tokens", "", Usage(), None),
        ("usage.prompt_tokens_details.cached_tokens", "has(usage.prompt_tokens_details)", Usage(9, 1, 4), 4),
        ("usage.prompt_tokens_details.cached_tokens", "has(usage.prompt_tokens_details)", Usage(9, 1), None),
        ("-1", "", Usage(), None),
        ("7", "", Usage(), 7),
    ],
)
def test_the_value(expression, condition, usage, expected):
    pool = Pool(config(reporter(expression, condition, namespace="limits"), "queue-scorer"))
    found = pool.plugin("cost").response_metadata(Request(), usage)
    assert (found, pool.notes) == ({} if expected is None else {"limits": {"cost": expected}}, ())


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("usage.total_tokens +", "expression is not valid CEL: 1:21: Syntax error"),
        ("tokens", "undeclared reference to 'tokens'"),
        ("(" * 500 + "1" + ")" * 500, "recursion limit"),
        ("['aa']" + ".map(x, x + x + x + x)" * 20 + "[0].size()", "could be too costly"),
        ("1 + " * 2000 + "1", "4096"),
    ],
    ids=["syntax", "name", "deep", "loop", "long"],
)
def test_an_unusable_expression_stops_start_up(expression, error):
    with pytest.raises(SetupError, match=error):
        Pool(config(reporter(expression)))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cel_expr_python", None)
    with pytest.raises(SetupError, match="`cel` extra"):
        Pool(config(reporter("1")))


def exchange(*reporters, mode=pb.FULL_DUPLEX_STREAMED):
    pipeline = Pipeline(config(*reporters, "queue-scorer"))
    modes = {"request_body_mode": pb.FULL_DUPLEX_STREAMED, "response_body_mode": mode}
    stream = Stream(Processor(pipeline.router)).feed(
        headers("request", {":path": "/v1/completions"}, protocol_config=modes),
        body("request", b'{"model":"m","prompt":"a","stream":true}', True),
        headers("response", SSE),
    )
    stream.replies.clear()
    return pipeline, stream


@pytest.mark.parametrize("mode", [pb.FULL_DUPLEX_STREAMED, pb.STREAMED])
def test_each_reporter_s_value_goes_once_with_the_chunk_that_has_the_usage(mode):
    reporters = reporter("usage.total_tokens"), reporter("usage.completion_tokens", name="output")
    _, stream = exchange(*reporters, mode=mode)
    stream.feed(body("response", TOKEN), body("response", USAGE), body("response", b"data: [DONE]\n\n", True))
    reported = [MessageToDict(reply.dynamic_metadata) for reply in stream.replies]
    assert reported == [{}, {"envoy.lb": {"cost": 13, "output": 3}}, {}]


@pytest.mark.parametrize(
    ("expression", "note"),
    [("usage.total_tokens * 2", "write 2.0 for 2"), ("1.0 / 0.0", "not a finite number")],
)
def test_an_expression_that_fails_is_a_note_and_a_fault_and_harms_no_response(expression, note):
    pipeline, stream = exchange(reporter(expression))
    stream.feed(body("response", TOKEN), body("response", USAGE, True))
    assert note in pipeline.resolved.notes[0]
    assert stream.forwarded("response") == TOKEN + USAGE
    assert not any(reply.HasField("dynamic_metadata") for reply in stream.replies)
    assert +pipeline.router.guard.faults == {("Reporter", "cost", "request-attribute-reporter"): 1}
