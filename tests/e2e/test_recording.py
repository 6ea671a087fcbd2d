"""Traces for the simulator, and OpenTelemetry spans."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from epp.core.errors import SetupError
from epp.core.types import Request, Usage
from epp.telemetry.recorder import TraceRecorder
from epp.tools.sim.traces import read_trace
from tests.support.routing import completed, config_of, make_router, route
from tests.support.stack import Envoy, ModelServer, Picker

PATH = "/v1/completions"
TRACE_ID, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def stop(picker):
    picker.signal(signal.SIGTERM)
    assert picker.wait() == 0


def test_a_recorded_trace_holds_no_text_and_replays_with_its_shared_prefixes(tmp_path):
    trace = tmp_path / "trace.jsonl"
    with (
        ModelServer() as server,
        Picker("--endpoints", server.address, "--record-trace", trace, "--drain-delay=0") as picker,
        Envoy(picker) as envoy,
    ):
        for i in range(40):
            body = {"model": "a-model", "prompt": "hush " * 4096 + f"question {i}", "max_tokens": 7}
            assert envoy.client.post(PATH, json=body).is_success
        envoy.client.get("/v1/models")
        stop(picker)
    header, first, *rest = rows(trace)
    assert (header["format"], header["version"], len(rest)) == ("epp-trace", 2, 39)
    assert (first["model"], first["outcome"]) == ("a-model", "completed")
    assert str(server.port) in first["endpoint"]
    assert 0 <= first["queue_ms"] < first["duration_ms"]
    assert (first["input_length"], first["output_length"]) == (len(server.requests[0].body) // 4, 7)
    assert {tuple(row["hash_ids"][:10]) for row in rest} == {tuple(first["hash_ids"][:10])}
    assert len({row["hash_ids"][10] for row in rest}) == 39
    assert "hush" not in trace.read_text()

    argv = [sys.executable, "-m", "epp", "simulate", "--trace", trace, "--replicas=1", "--rate=1"]
    output = subprocess.run(
        [*argv, "--policies=default", "--json"], capture_output=True, check=True, cwd=tmp_path
    )
    assert json.loads(output.stdout)["policies"]["default"]["hit_ratio"] > 0.85


def record(path, count, max_bytes=1 << 20):
    router, _ = make_router("127.0.0.1:1")
    recorder = TraceRecorder(path, max_bytes, router.clock)
    for _ in range(count):
        with completed(route(router, Request(api="chat", prompts=[b"x" * 5000]))) as booking:
            recorder.routed(booking)
        recorder.finished(booking)
    recorder.close()
    return rows(path)


@pytest.mark.parametrize(
    ("size", "max_tokens", "usage", "lengths"),
    [
        (41_000_000, 5, None, (10_000_000, 5)),
        (400, -1, None, (100, 1)),
        (400, None, Usage(10**12, 10**12), (10_000_000, 10_000_000)),
    ],
)
def test_no_request_makes_a_trace_unreadable(tmp_path, size, max_tokens, usage, lengths):
    router, _ = make_router("127.0.0.1:1", text=config_of("random-picker"))
    recorder = TraceRecorder(path := tmp_path / "trace", 1 << 20, router.clock)
    booking = route(router, Request(api="chat", prompts=[bytes(size)], max_tokens=max_tokens))
    recorder.routed(booking)
    booking.release(complete=True, usage=usage)
    recorder.finished(booking)
    recorder.close()
    assert [(r.input_length, r.output_length) for r in read_trace(path).records] == [lengths]


@pytest.mark.parametrize(("status", "model"), [(200, "m" * 200), (503, None)])
def test_a_line_has_times_from_arrival_and_only_a_model_that_was_served(tmp_path, status, model):
    router, _ = make_router("127.0.0.1:1")
    recorder = TraceRecorder(path := tmp_path / "trace", 1 << 20, router.clock)
    booking = route(router, Request(api="chat", model="m" * 5000, prompts=[b"x" * 50]))
    recorder.routed(booking)
    booking.respond(status)
    booking.release(complete=True, usage=Usage(12, 3, 0))
    lease, arrived = booking.lease, booking.request.arrived
    lease.started, lease.first_token_at, lease.ended_at = arrived + 0.25, arrived + 1, arrived + 3
    recorder.finished(booking)
    recorder.close()
    row = rows(path)[1]
    assert [row[key] for key in ("queue_ms", "ttft_ms", "duration_ms", "cached_tokens")] == [
        250,
        1000,
        3000,
        0,
    ]
    assert row.get("model") == model


def test_a_trace_stops_at_its_cap_on_a_whole_line(tmp_path):
    assert 1 < len(record(tmp_path / "trace", 100, max_bytes=1000)) < 10
    assert (tmp_path / "trace").stat().st_size <= 1000


def test_a_restart_adds_to_its_trace_under_a_new_key(tmp_path):
    path = tmp_path / "trace"
    record(path, 1)
    path.write_bytes(path.read_bytes() + b'{"timestamp":17')
    _, before, after = record(path, 1)
    assert set(before["hash_ids"]).isdisjoint(after["hash_ids"])


def test_another_file_is_never_written_over(tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    with pytest.raises(SetupError, match="name a new file"):
        record(path, 1)
    assert path.read_text() == "mine"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.resources = []

    def Export(self, request, context):
        self.resources += request.resource_spans
        return trace_service_pb2.ExportTraceServiceResponse()


def test_spans_continue_the_callers_trace_and_reach_a_collector():
    collector, receiver = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, receiver)
    env = {
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}",
        "OTEL_SERVICE_NAME": "mine",
        "OTEL_TRACES_SAMPLER_ARG": "0",
    }
    receiver.start()
    with (
        ModelServer() as server,
        Picker("--endpoints", server.address, "--tracing", "--drain-delay=0", env=env) as picker,
        Envoy(picker) as envoy,
    ):
        headers = {"traceparent": f"00-{TRACE_ID}-{CALLER}-01", "content-type": "application/json"}
        envoy.client.post(PATH, json={"model": "m", "prompt": "hush", "stream": True}, headers=headers)
        envoy.client.post(PATH, json={"model": "not sampled"})
        envoy.client.post(PATH, content=b"hush", headers=headers)
        stop(picker)
    receiver.stop(0).wait()

    spans = [
        span for resource in collector.resources for scope in resource.scope_spans for span in scope.spans
    ]
    assert {span.trace_id.hex() for span in spans} == {TRACE_ID}
    served, refused = (span for span in spans if span.name == "gateway.request")
    assert served.parent_span_id.hex() == CALLER
    assert [span.name for span in spans if span.parent_span_id == served.span_id] == [
        "gateway.request_orchestration"
    ]
    assert server.requests[0].headers["traceparent"].startswith(f"00-{TRACE_ID}-{served.span_id.hex()}-")
    assert [event.name for event in served.events] == ["first token"]
    assert {a.key: a.value.string_value for a in served.attributes}["epp.endpoint"] == server.address
    assert "BadRequest" in refused.status.message
    assert ('"mine"' in str(collector.resources), "hush" in str(collector.resources)) == (True, False)


def test_with_tracing_off_its_library_is_not_even_imported():
    env = {"OTEL_TRACES_EXPORTER": "otlp", "PYTHONPROFILEIMPORTTIME": "1"}
    with ModelServer() as server, Picker("--endpoints", server.address, "--tracing=false", env=env) as picker:
        assert "epp.app.wiring" in picker.log()
        assert "opentelemetry.sdk" not in picker.log()
        assert "$OTEL_TRACES_EXPORTER has no effect: tracing is off" in picker.log()


def test_a_stream_with_no_usage_is_recorded_in_tokens_and_not_in_chunks(tmp_path):
    router, _ = make_router("127.0.0.1:1")
    recorder = TraceRecorder(path := tmp_path / "trace", 1 << 20, router.clock)
    recorder.routed(booking := route(router, Request(api="chat", prompts=[b"x" * 50])))
    booking.stream_began()
    for text_bytes in None, 32, 32, None:
        booking.count_chunk(100, text_bytes)
    booking.release(complete=True)
    recorder.finished(booking)
    recorder.close()
    assert rows(path)[1]["output_length"] == 16


@pytest.mark.parametrize("field", ["model", "adapter", "cache_salt"])
def test_prompts_that_share_no_cache_share_no_hashes(tmp_path, field):
    router, _ = make_router("127.0.0.1:1")
    recorder = TraceRecorder(path := tmp_path / "trace", 1 << 20, router.clock)
    for value in "aab":
        with completed(route(router, Request(api="chat", prompts=[b"x" * 50], **{field: value}))) as booking:
            recorder.routed(booking)
        recorder.finished(booking)
    recorder.close()
    first, same, other = (row["hash_ids"] for row in rows(path)[1:])
    assert first == same != other
