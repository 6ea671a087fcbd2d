"""The process: start-up, TLS, health, the admin port and draining."""

import json
import signal
import socket
import ssl
import subprocess
import sys
import threading

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from epp.extproc.transport.tls import self_signed
from epp.tools.testbed.replies import output_text
from epp.tools.testbed.wait import until
from tests.support.stack import Envoy, ModelServer, Picker

STREAM = {"model": "m", "prompt": "hi", "max_tokens": 3, "stream": True}
NAMES = [
    "",
    "liveness",
    "readiness",
    "inference-extension",
    "envoy.service.ext_proc.v3.ExternalProcessor",
    "other",
]


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


def start(server, transport, *flags, **options):
    return Picker("--endpoints", server.address, *transport.flags, *flags, env=transport.env, **options)


def handshake(port, maximum=ssl.TLSVersion.TLSv1_3):
    """The protocol that the port agreed to, and its certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode, context.maximum_version = False, ssl.CERT_NONE, maximum
    context.set_alpn_protocols(["h2", "http/1.1"])
    with socket.create_connection(("127.0.0.1", port)) as plain, context.wrap_socket(plain) as secure:
        return secure.selected_alpn_protocol(), ssl.DER_cert_to_PEM_cert(secure.getpeercert(True)).encode()


def write_pair(directory):
    pair = self_signed()
    (directory / "tls.crt").write_bytes(pair.certificate)
    (directory / "tls.key").write_bytes(pair.key)
    return pair.certificate


def test_the_defaults_are_tls_json_logs_and_a_warning_that_metrics_are_open(server, transport):
    with (
        start(
            server, transport, "-v=3", "--enable-pprof", omit=["--secure-serving", "--metrics-endpoint-auth"]
        ) as picker,
        Envoy(picker, tls=True) as envoy,
    ):
        assert envoy.client.post("/v1/completions", json=STREAM).status_code == 200
        assert picker.metrics().value("inference_objective_request_total") == 1
        lines = [json.loads(line) for line in picker.log().splitlines()]
    assert [line["transport"] for line in lines if line["msg"] == "serving"] == [transport.name]
    assert [line["level"] for line in lines if "/metrics is open" in line["msg"]] == ["warn"]
    assert sum("--enable-pprof has no effect" in line["msg"] for line in lines) == 1
    assert server.requests[0].headers["x-request-id"] in [line.get("request_id") for line in lines]


def test_certificates_rotate_and_a_broken_pair_changes_nothing(server, transport, tmp_path):
    first = write_pair(tmp_path)
    flags = "--secure-serving", f"--cert-path={tmp_path}", f"--metrics-cert-dir={tmp_path}"
    with start(server, transport, *flags) as picker:
        assert handshake(picker.port) == ("h2", first)
        (tmp_path / "tls.crt").write_bytes(self_signed().certificate)
        assert handshake(picker.port)[1] == handshake(picker.metrics_port)[1] == first
        assert "tls.key is not the key of tls.crt" in picker.log()
        second = write_pair(tmp_path)
        assert handshake(picker.port)[1] == handshake(picker.metrics_port)[1] == second


def test_a_minimum_tls_version_is_enforced_or_stops_start_up(server, transport):
    with start(
        server, transport, "--secure-serving", "--tls-min-version=VersionTLS13", ready=False
    ) as picker:
        if transport.name == "grpcio":
            assert picker.wait() == 2
            assert "cannot enforce --tls-min-version" in picker.log()
        else:
            picker.wait_ready()
            assert handshake(picker.port)[0] == "h2"
            with pytest.raises(OSError):
                handshake(picker.port, ssl.TLSVersion.TLSv1_2)


def test_health_on_both_ports_and_the_admin_port(server, transport):
    with start(server, transport, "--pool-name=mine") as picker:
        for port in (picker.port, picker.health_port):
            with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
                health = health_pb2_grpc.HealthStub(channel)
                statuses = {
                    health.Check(health_pb2.HealthCheckRequest(service=name)).status for name in NAMES
                }
                assert statuses == {health_pb2.HealthCheckResponse.SERVING}
                assert set(health.List(health_pb2.HealthListRequest()).statuses) == set(NAMES[:-1])
                with pytest.raises(grpc.RpcError) as caught:
                    next(health.Watch(health_pb2.HealthCheckRequest()))
                assert caught.value.code() is grpc.StatusCode.UNIMPLEMENTED
        server.waiting = 7
        until(lambda: picker.pool()["endpoints"][0]["waiting"] == 7, "the queue to be scraped")
        assert (picker.pool()["name"], picker.pool()["endpoints"][0]["address"]) == ("mine", server.address)
        assert picker.client.get(picker.admin_url, headers={"host": "rebound.example"}).status_code == 403


def test_sigterm_takes_stragglers_and_finishes_open_streams(server, transport):
    with start(server, transport, "--drain-delay=0", "--drain-timeout=2m") as picker, Envoy(picker) as envoy:
        gate = threading.Event()
        server.reply([b"data: 0\n\n", gate, b"data: 1\n\n"])
        with envoy.client.stream("POST", "/v1/completions", json=STREAM) as response:
            picker.signal(signal.SIGTERM)
            until(lambda: picker.health("readiness") == "NOT_SERVING", "the picker to turn unready")
            assert picker.health("liveness") == "SERVING"
            until(lambda: envoy.stats()["cluster.picker.upstream_cx_close_notify"], "the GOAWAY")
            until(lambda: "still open to stragglers" in picker.log(), "the port to open again")
            straggler = envoy.client.post("/v1/completions", json=STREAM | {"stream": False})
            assert straggler.json()["choices"][0]["text"] == output_text(3)
            gate.set()
            assert response.read() == b"data: 0\n\ndata: 1\n\n"
        assert picker.wait() == 0
        assert "Traceback" not in picker.log()


def test_a_stream_that_outlasts_the_drain_timeout_is_cut_and_not_passed_off_as_whole(server, transport):
    with start(server, transport, "--drain-timeout=200ms") as picker, Envoy(picker) as envoy, server.hold():
        with envoy.client.stream("POST", "/v1/completions", json=STREAM) as response:
            picker.signal(signal.SIGTERM)
            assert picker.wait() == 0
            with pytest.raises(httpx.TransportError):
                response.read()
        assert "--drain-timeout has passed" in picker.log()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --pool-name, --endpoint-selector, --endpoints or --endpoints-file"),
        ("{ok} --metrics-endpoint-auth=true", "--metrics-endpoint-auth needs a Kubernetes cluster"),
        ("{ok} --config-file=absent.yaml", "absent.yaml"),
        ("{ok} --cert-path=. --grpc-port=0", "--cert-path .: "),
        ("{ok} --grpc-port={taken}", "change --grpc-port"),
    ],
)
def test_a_bad_start_says_why_with_no_traceback(flags, message, tmp_path):
    ok = "--endpoints=127.0.0.1:1 --bind-address=127.0.0.1 --metrics-port=0 --grpc-health-port=0"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        argv = [sys.executable, "-m", "epp", *flags.format(ok=ok, taken=taken.getsockname()[1]).split()]
        result = subprocess.run(
            argv, capture_output=True, text=True, cwd=tmp_path, env={"HOME": str(tmp_path)}
        )
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
