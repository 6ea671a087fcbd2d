"""Requests through real Envoy, in each processing mode and on each transport."""

import asyncio
import gzip
import json
import socket
import threading
from types import SimpleNamespace

import h2.connection
import h2.events
import httpx
import openai
import pytest

from epp.tools.testbed.envoy import MODES
from epp.tools.testbed.replies import output_text
from epp.tools.testbed.wait import eventually, until
from tests.support.routing import config_of
from tests.support.stack import Envoy, ModelServers, Picker, free_port, subset_hint

CHAT = "/v1/chat/completions"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 5}
REWRITE = {"x-gateway-model-name-rewrite": "a-longer-name"}


@pytest.fixture(scope="module")
def servers():
    with ModelServers(2, hosts=["127.0.0.1", "::1"]) as servers:
        yield servers


@pytest.fixture(scope="module")
def picker(servers, transport):
    with Picker(*transport.flags, "--endpoints", servers.endpoints, "-v=5", env=transport.env) as picker:
        yield picker
        assert "Traceback" not in picker.log()
        assert "hello" not in picker.log()


@pytest.fixture(scope="module", params=MODES)
def envoy(picker, request):
    with Envoy(picker, mode=request.param) as envoy:
        envoy.sees_responses = not request.param.endswith("no-response-body")
        yield envoy


@pytest.fixture(scope="module")
def duplex(picker):
    with Envoy(picker) as envoy:
        yield envoy


def inflight(picker):
    return sum(endpoint["inflight"] for endpoint in picker.pool()["endpoints"])


def only(server):
    return subset_hint([server.address])


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_bodies_pass_byte_for_byte_both_ways(envoy, servers, size):
    body = b'{ "seed" : 9007199254740993,\n"t":1.50, "prompt":"\\u00e9 %b", "model":"m" }' % (b"x" * size)
    answer = b'{"z": 1.0,  "text": "%b"}' % (b"y" * size)
    servers[0].reply(answer)
    response = envoy.client.post("/v1/completions?x=1", content=body, headers=only(servers[0]))
    received = servers[0].requests.pop()
    assert (received.path, received.body == body, response.content == answer) == (
        "/v1/completions?x=1",
        True,
        True,
    )


def test_a_body_of_tens_of_megabytes(duplex, servers):
    body = json.dumps({"model": "m", "prompt": "word " * 5_000_000}).encode()
    response = duplex.client.post("/v1/completions", content=body)
    assert servers.served(response).requests.pop().body == body


def test_a_rewrite_changes_the_model_and_the_client_gets_its_name_back(envoy, servers):
    body = b'{"x": {"model": "m"}, "model" : "m", "prompt": "hello"}'
    response = envoy.client.post("/v1/completions", content=body, headers=REWRITE)
    assert servers.served(response).requests[-1].body == body.replace(b' : "m"', b' : "a-longer-name"')
    assert response.json()["model"] == ("m" if envoy.sees_responses else "a-longer-name")


def test_a_clients_routing_headers_never_reach_the_server(envoy, servers):
    names = ["x-prefiller-host-port", "x-encoder-hosts-ports", "x-gateway-destination-endpoint-served"]
    names += ["x-gateway-inference-objective", "x-llm-d-inference-fairness-id", "x-llm-d-model-name-rewrite"]
    forged = [(name, servers[1].address) for name in ["x-gateway-destination-endpoint", *names] * 2]
    headers = [*forged, *only(servers[0]).items(), ("authorization", "Bearer key")]
    for method, path, body in ("POST", CHAT, HELLO), ("GET", "/v1/models", None):
        servers[0].requests.clear()
        assert envoy.client.request(method, path, json=body, headers=headers).status_code == 200
        (received,) = (request.headers for request in servers[0].requests)
        assert [name for name in names if name in received] == []
        assert received.getall("x-gateway-destination-endpoint") == [servers[0].address]
        assert received["authorization"] == "Bearer key"


def test_each_token_arrives_before_the_next_is_made(envoy, servers, picker):
    gates = [threading.Event() for _ in range(3)]
    servers[0].reply([item for i, gate in enumerate(gates) for item in (b"data: %d\n\n" % i, gate)])
    with envoy.client.stream("POST", CHAT, json=HELLO, headers=only(servers[0])) as response:
        chunks = response.iter_bytes()
        for i, gate in enumerate(gates):
            assert next(chunks) == b"data: %d\n\n" % i
            assert inflight(picker) == 1
            gate.set()
        assert list(chunks) == []
    until(lambda: inflight(picker) == 0, "the booking to end")


async def test_the_sdk_streams_and_counts_return_to_zero_after_disconnects(envoy, servers, picker):
    async with openai.AsyncOpenAI(
        base_url=f"{envoy.url}/v1", api_key="k", http_client=openai.DefaultAsyncHttpxClient(trust_env=False)
    ) as client:
        stream = await client.chat.completions.create(**HELLO, stream=True, extra_headers=REWRITE)
        events = [event async for event in stream]
        assert "".join(e.choices[0].delta.content or "" for e in events if e.choices) == output_text(5)
        assert {e.model for e in events} == {"m" if envoy.sees_responses else "a-longer-name"}

        def call():
            return client.chat.completions.create(**HELLO, stream=True, extra_headers=only(servers[0]))

        with servers[0].hold():
            streams = await asyncio.gather(*(call() for _ in range(10)))
            with servers[0].hold(before_headers=True):
                unanswered = [asyncio.create_task(call()) for _ in range(10)]
                await eventually(lambda: servers[0].open == 20 and inflight(picker) == 20, "20 bookings")
                for task in unanswered:
                    task.cancel()
                await asyncio.gather(*(stream.close() for stream in streams), asyncio.wait(unanswered))
                await eventually(lambda: servers[0].open == 0 and inflight(picker) == 0, "no bookings")


def test_errors_reach_the_sdk_as_its_own(envoy):
    response = envoy.client.post(CHAT, content=b'{"hello', headers={"content-type": "application/json"})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "BadRequest")
    with (
        openai.OpenAI(base_url=f"{envoy.url}/v1", api_key="k", max_retries=0) as client,
        pytest.raises(openai.InternalServerError) as caught,
    ):
        client.chat.completions.create(**HELLO, extra_headers=subset_hint([]))
    assert caught.value.status_code == 503
    assert "ServiceUnavailable - failed to find endpoint candidates" in caught.value.body["message"]


def test_a_subset_hint_names_a_host_or_a_port_over_ipv4_and_ipv6(duplex, servers):
    def reached(hint):
        responses = [duplex.client.get("/v1/models", headers=subset_hint([hint])) for _ in range(30)]
        return {servers.served(response).address for response in responses}

    assert reached(servers[3].address) == {f"[::1]:{servers[3].port}"}
    assert reached("127.0.0.1") == set(servers.addresses[:2])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": "hello"}),
        (CHAT, {"messages": HELLO["messages"]}),
        ("/v1/responses", {"input": "hello"}),
        ("/v1/messages", {"messages": HELLO["messages"]}),
        ("/v1/embeddings", {"input": ["hello"]}),
    ],
)
def test_every_api_is_renamed_and_its_usage_counted(duplex, servers, picker, path, fields, stream):
    model = f"{path}-{stream}"
    body = {"model": model, "stream": stream, "stream_options": {"include_usage": True}, **fields}
    response = duplex.client.post(path, json=body, headers=REWRITE)
    assert model in response.text
    assert "a-longer-name" not in response.text
    tokens = until(lambda: picker.metrics().value("inference_objective_input_tokens_sum", model_name=model))
    assert tokens == len(servers.served(response).requests[-1].body) // 4


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/v1/audio/transcriptions", {"files": {"file": b"\xff\x00" * 1000}}),
        ("/v1/rerank", {"content": b"{not json"}),
        (CHAT, {"content": gzip.compress(b"{}"), "headers": {"content-encoding": "gzip"}}),
        (CHAT, {"json": {"messages": []}}),
    ],
    ids=["upload", "unknown", "compressed", "no-model"],
)
def test_anything_else_is_routed_untouched(duplex, servers, path, options):
    request = duplex.client.build_request("POST", path, **options)
    body = request.read()
    assert servers.served(duplex.client.send(request)).requests[-1].body == body


def test_a_model_in_an_upload_or_in_the_query_is_rewritten(envoy, servers):
    upload = {"files": {"file": b"\xff\x00" * 1000}, "data": {"model": "m"}, "headers": REWRITE}
    request = envoy.client.build_request("POST", "/v1/audio/transcriptions", **upload)
    expected = request.read().replace(b"\r\n\r\nm\r\n", b"\r\n\r\na-longer-name\r\n")
    assert servers.served(envoy.client.send(request)).requests[-1].body == expected != request.content
    for content in (None, b"{}"):
        response = envoy.client.post("/props?model=m&a=b", content=content, headers=REWRITE)
        assert servers.served(response).requests[-1].path == "/props?model=a-longer-name&a=b"


def test_a_servers_error_and_a_broken_stream_pass_on_as_they_are(duplex, servers, picker):
    headers = only(servers[0]) | REWRITE
    servers[0].reply(b"<html>busy", status=502, headers={"content-type": "text/html"})
    response = duplex.client.post(CHAT, json=HELLO, headers=headers)
    assert (response.status_code, response.text) == (502, "<html>busy")
    servers[0].reply([b"data: 1\n\n", crash := threading.Event()], cut=True)
    with duplex.client.stream("POST", CHAT, json=HELLO, headers=headers) as response:
        crash.set()
        with pytest.raises(httpx.TransportError):
            response.read()
    until(lambda: inflight(picker) == 0, "the booking to end")


def test_a_request_that_ends_with_trailers(envoy, servers):
    body = json.dumps(HELLO).encode()
    got = h2_post(envoy.port, body, only(servers[0]))
    assert (got.status, servers[0].requests[-1].body) == (b"200", body)
    assert json.loads(got.body)["choices"][0]["message"]["content"] == output_text(5)


def h2_post(port, body, headers):
    """Over HTTP/2, since Envoy drops the trailers of HTTP/1.1."""
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    pseudo = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": CHAT}
    connection.send_headers(1, list((pseudo | headers).items()))
    connection.send_data(1, body)
    connection.send_headers(1, [("x-checksum", "1")], end_stream=True)
    got = SimpleNamespace(status=None, body=b"")
    with socket.create_connection(("127.0.0.1", port), timeout=60) as peer:
        peer.sendall(connection.data_to_send())
        while data := peer.recv(65536):
            for event in connection.receive_data(data):
                if isinstance(event, h2.events.ResponseReceived):
                    got.status = dict(event.headers)[b":status"]
                elif isinstance(event, h2.events.DataReceived):
                    got.body += event.data
                elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                    return got
    return got


def test_failing_open_does_not_let_a_client_choose_a_prefill_host(servers):
    with Envoy(free_port(), mode="buffered", fail_open=True, hosts=servers.addresses[:1]) as envoy:
        response = envoy.client.post(CHAT, json=HELLO, headers={"x-prefiller-host-port": servers[1].address})
    assert "x-prefiller-host-port" not in servers.served(response).requests[-1].headers


def test_a_mode_that_cannot_work_gets_a_clear_error(picker):
    with Envoy(picker, mode=MODES["buffered"] | {"request_body_mode": "STREAMED"}) as envoy:
        response = envoy.client.post(CHAT, json=HELLO)
    assert response.status_code == 500
    assert "request_body_mode is STREAMED" in response.json()["error"]["message"]


def test_envoy_follows_the_fallback_list_and_the_server_that_answered_is_booked(servers, transport):
    alive, dead = servers[0].address, f"127.0.0.1:{free_port()}"
    text = config_of(
        "destination-endpoint-served-verifier",
        ("random-picker", {"maxNumOfEndpoints": 2}),
    )
    with (
        Picker(
            *transport.flags, "--endpoints", f"{dead},{alive}", "--config-text", text, env=transport.env
        ) as picker,
        Envoy(picker, hosts=[dead, alive]) as envoy,
    ):
        for _ in range(25):
            with (
                servers[0].hold(),
                envoy.client.stream("POST", CHAT, json=HELLO | {"stream": True}) as response,
            ):
                assert response.headers["x-conformance-test-served-endpoint"] == alive
                booked = {e["address"]: e["inflight"] for e in picker.pool()["endpoints"]}
                assert (booked[dead], booked[alive] > 0) == (0, True)
        until(lambda: inflight(picker) == 0, "the bookings to end")
        retries = envoy.stats()["cluster.pool.upstream_rq_retry"]
        assert picker.metrics().value("epp_served_endpoint_mismatches_total") == retries > 0
