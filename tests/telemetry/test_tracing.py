"""OpenTelemetry's variables decide how spans reach the collector."""

import os
import socket
import time
from contextlib import contextmanager

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from epp.core.decision import Decision
from epp.core.errors import Code, Rejected
from epp.core.types import Request
from epp.telemetry import tracing
from epp.tools.testbed.wait import until
from tests.support.stack import ModelServer

TLS, PLAIN_GRPC = b"\x16\x03", b"PR"
"""How a connection begins: with a TLS handshake, or with HTTP/2's preface."""


@pytest.fixture
def export(monkeypatch):
    @contextmanager
    def one_span(**options):
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
        monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "1")
        for option, value in options.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{option}", value)
        observer = tracing.Tracing(os.environ, time.monotonic)
        observer.rejected(Request(), Rejected(Code.BAD_REQUEST, "no"), Decision())
        yield
        observer.close()

    return one_span


@pytest.mark.parametrize(
    ("scheme", "options", "first_bytes"),
    [
        ("", {"INSECURE": "false"}, TLS),
        ("", {"INSECURE": "true", "TRACES_INSECURE": "False"}, TLS),
        ("https://", {"INSECURE": "true"}, TLS),
        ("http://", {"INSECURE": "false"}, PLAIN_GRPC),
        ("", {}, PLAIN_GRPC),
    ],
)
def test_the_scheme_and_then_insecure_decide_on_tls(export, monkeypatch, scheme, options, first_bytes):
    monkeypatch.setattr(tracing, "_EXPORT_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as collector:
        collector.settimeout(60)
        endpoint = f"{scheme}127.0.0.1:{collector.getsockname()[1]}"
        with export(ENDPOINT=endpoint, **options), collector.accept()[0] as connection:
            assert connection.recv(2) == first_bytes


@pytest.mark.parametrize(
    ("option", "protocol"),
    [("PROTOCOL", "http/protobuf"), ("TRACES_PROTOCOL", "http/protobuf"), ("PROTOCOL", "http/json")],
)
def test_spans_go_over_http_if_asked(export, caplog, option, protocol):
    with ModelServer() as collector, export(ENDPOINT=collector.url, **{option: protocol}):
        (posted,) = until(lambda: collector.requests, "the span")
    assert posted.path == "/v1/traces"
    assert "gateway.request" in str(ExportTraceServiceRequest.FromString(posted.body))
    assert ("is not supported" in caplog.text) == (protocol == "http/json")
