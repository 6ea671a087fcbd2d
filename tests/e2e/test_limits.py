"""Each refusal through Envoy, with the picker's memory and CPU time capped."""

import json
import resource
import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import psutil
import pytest

from epp.tools.testbed.wait import until
from tests.support.stack import Envoy, ModelServers, Picker

MIB = 1 << 20
LIMITS = ["--max-request-bytes=8Mi", "--max-buffered-bytes=12Mi"]


@pytest.fixture(scope="module")
def servers():
    with ModelServers(1) as servers:
        yield servers


@pytest.fixture(scope="module")
def gateway(servers, transport):
    with (
        Picker("--endpoints", servers.endpoints, *LIMITS, *transport.flags, env=transport.env) as picker,
        Envoy(picker) as envoy,
    ):
        envoy.client.post("/v1/completions", json={"prompt": "hi"}).raise_for_status()
        process = psutil.Process(picker.pid)
        if hasattr(process, "rlimit"):
            # Decoded whole, 8 MiB of empty objects would take 200 MiB.
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 128 * MIB,) * 2)
            process.rlimit(resource.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + 20,) * 2)
        yield picker, envoy


@pytest.fixture
def upload(gateway):
    """Sends the start of a request, and leaves it open. Afterwards the picker must hold nothing."""
    picker, envoy = gateway

    def begin(header, data=b""):
        client = clients.enter_context(socket.create_connection(("127.0.0.1", envoy.port), timeout=60))
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\n%b\r\n\r\n%b" % (header, data))
        return client

    with ExitStack() as clients:
        yield begin
    until(lambda: picker.metrics().value("epp_buffered_bytes") == 0, "the buffers to empty")


def refusal(client):
    response = HTTPResponse(client)
    response.begin()
    return response.status, json.load(response)["error"]["message"]


@pytest.mark.parametrize(
    ("header", "data", "status", "cause"),
    [
        (b"content-length: 1000000000000", b"", 413, "--max-request-bytes"),
        (b"transfer-encoding: chunked", b"ffffffff\r\n" + bytes(8 * MIB + 1), 413, "--max-request-bytes"),
        (b"content-length: %d" % (8 * MIB), b"[" * (8 * MIB), 400, "brackets do not pair up"),
        (b"content-length: %d" % (8 * MIB), b'"' + b"a" * (8 * MIB - 1), 400, "a string has no end"),
    ],
    ids=["declared", "endless", "nested", "unfinished"],
)
def test_a_body_past_a_limit_is_refused_with_its_cause(upload, header, data, status, cause):
    got, message = refusal(upload(header, data))
    assert got == status
    assert cause in message


def test_the_upload_that_overfills_the_buffers_is_refused(gateway, upload):
    header = b"content-length: %d" % (8 * MIB)
    upload(header, bytes(6 * MIB))
    until(lambda: gateway[0].metrics().value("epp_buffered_bytes") == 6 * MIB, "the first upload")
    status, message = refusal(upload(header, bytes(6 * MIB + 1)))
    assert status == 503
    assert "--max-buffered-bytes" in message


def test_millions_of_tiny_values_are_rewritten_and_routed(gateway, servers):
    body = b'{"input":[%b{}],"model":"m"}' % (b"{}," * 2_700_000)
    servers[0].reply({})
    headers = {"x-gateway-model-name-rewrite": "other"}
    assert gateway[1].client.post("/v1/responses", content=body, headers=headers).status_code == 200
    assert servers[0].requests[-1].body == body.replace(b'"m"', b'"other"')
