"""What each request used: the estimates, the metric and the request log."""

import json
import os
import re
from pathlib import Path

import pytest

from epp.core.errors import SetupError
from epp.core.types import Request, Usage
from epp.extproc.exchange import Processor
from epp.plugin.tokens import Tokens, tokens_used
from epp.telemetry.request_log import RequestLogWriter
from epp.telemetry.rows import MAX_ROWS
from epp.telemetry.tenants import TenantUsage
from epp.tools.testbed.wait import until
from tests.support.ext_proc import SSE, Stream, body, headers
from tests.support.replicas import Replica
from tests.support.routing import config_of, make_router, route

PROMPT = json.dumps({"model": "m", "prompt": "hush" * 100, "stream": True}).encode()
TOKEN = b'data: {"choices":[{"text":"%b"}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":90,"completion_tokens":7}}\n\n'
START = b'event: message_start\ndata: {"message":{"usage":{"input_tokens":90,"output_tokens":1}}}\n\n'
DELTA = b'event: content_block_delta\ndata: {"delta":{"text":"abcd"}}\n\n'


def exchange(router, chunks, *, status=200, end=True, path="/v1/completions", fields=()):
    stream = Stream(Processor(router))
    stream.feed(headers("request", {":path": path, **dict(fields)}), body("request", PROMPT, True))
    stream.feed(headers("response", SSE | {":status": str(status)}), *(body("response", c) for c in chunks))
    stream.feed(*[body("response", b"", True)] * end).close()


def used(chunks, **how):
    router, recorder = make_router("127.0.0.1:1")
    exchange(router, chunks, **how)
    return tokens_used(recorder.ended[0].lease)


@pytest.mark.parametrize(
    ("chunks", "how", "tokens"),
    [
        ([TOKEN % b"a", USAGE], {}, Tokens(90, 7, True, True)),
        ([TOKEN % b"a"] * 9, {}, Tokens(100, 9)),
        ([TOKEN % b"a" * 3] * 3, {}, Tokens(100, 9)),
        ([TOKEN % b"four whole words"] * 3, {}, Tokens(100, 12)),
        ([TOKEN % b"a"] * 3, {"end": False}, Tokens(100, 3)),
        ([], {"end": False}, Tokens(100, None)),
        ([TOKEN % b"a", b'data: {"error":{"code":500}}\n\n'], {}, Tokens(100, 1)),
        ([b'{"error":{}}'], {"status": 400}, Tokens(0, 0)),
    ],
    ids=["reported", "unasked", "merged", "several", "cut", "cut early", "failed", "refused"],
)
def test_every_ending_has_a_count(chunks, how, tokens):
    assert used(chunks, **how) == tokens


def test_a_count_from_the_start_of_a_cut_stream_is_out_of_date():
    assert used([START, *[DELTA] * 5], end=False, path="/v1/messages") == Tokens(90, 5, True, False)


@pytest.mark.parametrize(("engine", "reported"), [("vllm", 8), ("llamacpp", 24)])
def test_estimates_for_real_streams(shared, engine, reported):
    events = re.findall(rb".*\n\n", (shared / f"samples/streams/{engine}-chat-stream.sse").read_bytes())
    assert used(events).output == reported
    del events[-2]
    assert used(events).output == reported
    for size in (97, 1000, 10_000):
        whole = b"".join(events)
        # An engine counts the token that ends the answer, which has no text.
        assert reported - used([whole[i : i + size] for i in range(0, len(whole), size)]).output in (0, 1)


def test_ten_thousand_tenants_stay_within_the_label_cap_and_no_token_is_lost():
    router, _ = make_router("127.0.0.1:1", text=config_of("random-picker"))
    booking, usage = route(router, Request(api="chat")), TenantUsage()
    booking.release(complete=True, usage=Usage(10, 2, 8))
    for booking.request.fairness_id in ["a\nb", *map(str, range(9_999))]:
        usage.finished(booking)
    samples = list(usage.samples())
    tenants = {labels["tenant"] for labels, _ in samples}
    assert len(tenants) == MAX_ROWS and "other" in tenants and "a\nb" not in tenants
    for kind, total in ("prompt", 100_000), ("output", 20_000), ("cached", 80_000):
        assert sum(n for s, n in samples if (s["type"], s["source"]) == (kind, "reported")) == total


@pytest.fixture
def logged(tmp_path):
    """A replica, its request log, and the log's path."""
    replica = Replica("a", clock=iter(range(1, 1 << 30)).__next__)
    replica.store.subscribe(log := RequestLogWriter(path := tmp_path / "requests", replica.router.clock))
    yield replica, log, path
    log.close()


def lines(path, count):
    until(lambda: path.exists() and path.read_text().count("\n") >= count, f"{count} lines")
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_request_has_one_line_with_the_documented_fields(logged):
    replica, _, path = logged
    fields = {"x-gateway-inference-fairness-id": 'a"\u2028', "x-request-id": "r1", "x-slo-ttft-ms": "1"}
    exchange(replica.router, [TOKEN % b"hush"] * 3, path="/v1/completions?key=hush", fields=fields)
    replica.store.set_endpoints([])
    exchange(replica.router, [])
    served, refused = lines(path, 2)
    expected = {"version": 1, "id": "r1", "tenant": 'a"\u2028', "outcome": "completed", "met_targets": False}
    expected |= {"prompt_tokens": 100, "output_tokens": 3, "output_tokens_source": "estimated"}
    assert expected.items() <= served.items() and served["endpoint"] in ("e0", "e1", "e2")
    assert 0 < served["queue_seconds"] < served["ttft_seconds"] < served["duration_seconds"]
    assert served["predicted_ttft_seconds"] > served["queue_seconds"]
    assert (refused["outcome"], refused["status"], refused["endpoint"]) == ("rejected", 503, None)
    assert "hush" not in path.read_text()
    page = (Path(__file__).parents[2] / "docs/tenants.md").read_text().partition("| Fields |")[2]
    documented = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|(.*?)\|", page)))
    assert sorted(documented) == sorted(served) == sorted(refused)


@pytest.mark.parametrize("rotate", [lambda p: p.rename(f"{p}.1"), Path.unlink, lambda p: os.truncate(p, 0)])
def test_the_log_survives_rotation(logged, rotate):
    replica, log, path = logged
    replica.serve(id="before")
    lines(path, 1)
    rotate(path)
    replica.serve(id="after")
    assert ([line["id"] for line in lines(path, 1)], log.dropped) == (["after"], 0)


def test_lines_that_cannot_be_written_are_counted_and_the_cause_is_logged_once(logged, caplog):
    replica, log, path = logged
    path.unlink()
    path.mkdir()
    for _ in range(3):
        replica.serve()
    until(lambda: log.dropped == 3, "three lines to be dropped")
    path.rmdir()
    replica.serve(model="\ud800")
    assert lines(path, 1)[0]["model"] == "\ud800"
    assert [record.error for record in caplog.records] == [f"[Errno 21] Is a directory: '{path}'"]


def test_a_file_that_cannot_be_opened_stops_start_up(tmp_path):
    with pytest.raises(SetupError, match=r"--request-log .*: No such file or directory; name a file"):
        RequestLogWriter(tmp_path / "no/log", lambda: 0)
