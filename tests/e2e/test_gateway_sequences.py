"""Each gateway's sequence, over TLS and on both transports: four on real Envoy, and two replayed over gRPC."""

import json
import ssl
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from uuid import uuid4

import pytest

from epp._proto import ext_proc_pb2 as pb
from epp.extproc.exchange import PROCESS
from epp.extproc.transport.interface import Status
from epp.tools.testbed.wait import until
from tests.support import gateway_envoys
from tests.support.gateways import agentgateway_request, agentgateway_response, destination_in, nginx_request
from tests.support.grpc_wire import Client, framed
from tests.support.pipeline import config, plugin, profile
from tests.support.stack import Envoy, ModelServers, Picker

PODS, EACH = 3, 4
QUEUEING = config(
    "cost-scorer",
    plugin("concurrency-detector", maxConcurrency=EACH),
    featureGates=["flowControl"],
    schedulingProfiles=[profile("cost-scorer")],
    flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}},
)
TRUSTING = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
TRUSTING.check_hostname, TRUSTING.verify_mode = False, ssl.CERT_NONE
TRUSTING.set_alpn_protocols(["h2"])


@pytest.fixture(scope="module")
def servers():
    with ModelServers(PODS) as servers:
        yield servers


@pytest.fixture(scope="module")
def picker(transport, servers):
    flags = "--endpoints", servers.endpoints, "--secure-serving", "--config-text", QUEUEING
    with Picker(*transport.flags, *flags, env=transport.env) as picker:
        yield picker
        assert "Traceback" not in picker.log()


def chat(topic, turns=1, max_tokens=2):
    messages = [{"role": "system", "content": topic * 200}, *[{"role": "user", "content": "Go on."}] * turns]
    return json.dumps({"model": "m", "messages": messages, "stream": True, "max_tokens": max_tokens}).encode()


@contextmanager
def posted(address, data):
    with closing(HTTPConnection(address, timeout=60)) as connection:
        connection.request("POST", "/v1/chat/completions", data, {"content-type": "application/json"})
        yield connection


def answer(address, data):
    """The address of the pod that answered, and its whole answer."""
    with posted(address, data) as connection:
        response = connection.getresponse()
        content = response.read()
    assert (response.status, content[-14:]) == (200, b"data: [DONE]\n\n")
    return response.getheader("x-inference-address"), content


class OnEnvoy:
    """A gateway has `serve`, which gives the pod's address, and `abandoned`, whose client leaves after the block."""

    max_tokens = 2

    def __init__(self, envoy):
        self._address = f"127.0.0.1:{envoy.port}"

    def serve(self, data):
        return answer(self._address, data)[0]

    def abandoned(self, data):
        return posted(self._address, data)


class Replayed:
    max_tokens = 2

    def __init__(self, picker):
        self._port = picker.port

    @contextmanager
    def call(self, messages, *, half_close):
        with Client(self._port, tls=TRUSTING) as client:
            stream = client.open(PROCESS)
            client.send(stream, encoded(messages), end=half_close)
            client.flush()
            yield client, stream


def encoded(messages):
    return b"".join(framed(message.SerializeToString()) for message in messages)


def decoded(reply):
    return [pb.ProcessingResponse.FromString(message) for message in reply.messages]


def pieces(reply, kind):
    return [
        getattr(r, kind).response.body_mutation.streamed_response for r in decoded(reply) if r.HasField(kind)
    ]


class Agentgateway(Replayed):
    def serve(self, data):
        with self.call(agentgateway_request(data), half_close=False) as (client, stream):
            reply = client.replies[stream]
            client.wait(lambda: any(piece.end_of_stream for piece in pieces(reply, "request_body")))
            forwarded = b"".join(piece.body for piece in pieces(reply, "request_body"))
            pod, content = answer(destination_in(decoded(reply)), forwarded)
            client.send(stream, encoded(agentgateway_response(pod, content[:50], content[50:])), end=True)
            assert client.result(stream).status is Status.OK
        assert (forwarded, b"".join(piece.body for piece in pieces(reply, "response_body"))) == (
            data,
            content,
        )
        return pod

    @contextmanager
    def abandoned(self, data):
        with self.call(agentgateway_request(data), half_close=False) as (client, stream):
            yield
            client.send(stream, b"", end=True)
            assert client.result(stream).messages == []


class Nginx(Replayed):
    # The pods of this test hold their answers for longer than a short one would be predicted to take.
    max_tokens = 1000

    def serve(self, data):
        with self.call(nginx_request(data), half_close=True) as (client, stream):
            reply = client.result(stream)
        assert reply.status is Status.OK
        return answer(destination_in(decoded(reply)), data)[0]

    def abandoned(self, data):
        return self.call(nginx_request(data), half_close=True)


def check_burst_queue_and_affinity(gateway, picker, servers):
    def waiting():
        return sum(band["requests"] for band in picker.pool()["queues"]["bands"])

    def inflight():
        return sum(endpoint["inflight"] for endpoint in picker.pool()["endpoints"])

    topics = [str(uuid4()) for _ in range(PODS * EACH)]
    with ThreadPoolExecutor(len(topics) + 1) as clients, ExitStack() as held:
        for server in servers:
            held.enter_context(server.hold())
        burst = [clients.submit(gateway.serve, chat(topic, 1, gateway.max_tokens)) for topic in topics]
        until(lambda: sum(server.open for server in servers) == len(topics), "the pool to be full")
        late = clients.submit(gateway.serve, chat("late"))
        until(lambda: waiting() == 1, "a request to wait")
        with gateway.abandoned(chat("impatient")):
            until(lambda: waiting() == 2, "another to wait")
        until(lambda: waiting() == 1, "the one that left to lose its place")
        assert not late.done()
    assert late.result() in servers.addresses
    first_turns = [request.result() for request in burst]
    assert min(Counter(first_turns)[address] for address in servers.addresses) >= EACH // 2

    second_turns = []
    for topic in topics:
        until(lambda: not inflight(), "the pool to be idle")
        second_turns.append(gateway.serve(chat(topic, 2)))
    assert second_turns == first_turns
    until(lambda: picker.metrics().value("epp_open_streams") == 0 == inflight(), "nothing to be held")


def test_nginx(picker, servers):
    """This comes first, since a picker that has seen these pods answer at once would hold nothing for long."""
    check_burst_queue_and_affinity(Nginx(picker), picker, servers)
    assert picker.metrics().value("epp_requests_finished_total", outcome="unseen") == 2 * PODS * EACH + 1
    assert picker.log().count("NGINX Gateway Fabric does not pass refusals on") == 1


@pytest.mark.parametrize("settings", ["Istio", "AiGateway", "Kgateway", "LlmdProxy"])
def test_a_gateway_on_envoy(picker, servers, settings):
    envoy = Envoy(picker)
    envoy.config = getattr(gateway_envoys, settings)(
        envoy.port, [picker.port], envoy.admin_port, hosts=servers.addresses
    )
    with envoy:
        check_burst_queue_and_affinity(OnEnvoy(envoy), picker, servers)


def test_agentgateway(picker, servers):
    check_burst_queue_and_affinity(Agentgateway(picker), picker, servers)
