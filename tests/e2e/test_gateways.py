"""Envoy as other people set it up, and the replies that it makes itself."""

import gzip
import socket
import threading
from contextlib import ExitStack
from dataclasses import fields

import h2.connection
import pytest

from epp.tools.testbed.envoy import MODES, EnvoyConfig
from epp.tools.testbed.wait import until
from tests.support.stack import Envoy, ModelServer, Picker, subset_hint

PATH = "/v1/completions"
ASK = {"model": "m", "prompt": "hello"}
UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
DUPLEX = "FULL_DUPLEX_STREAMED"


@pytest.fixture(scope="module")
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="module")
def raw_server():
    """A port on which a test plays the server."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        yield listener


def address_of(listener):
    return f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture(scope="module")
def picker(server, raw_server, transport):
    flags = "--endpoints", f"{server.address},{address_of(raw_server)}"
    flags += ("--model-server-metrics-port", server.port)
    with Picker(*transport.flags, *flags, env=transport.env) as picker:
        yield picker
        assert "Traceback" not in picker.log()


def edited(envoy, edit):
    """`edit` changes the settings of the connection manager."""

    class Edited(EnvoyConfig):
        def document(self):
            document = super().document()
            edit(
                document["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
            )
            return document

    envoy.config = Edited(**{field.name: getattr(envoy.config, field.name) for field in fields(EnvoyConfig)})
    return envoy


def route_of(manager):
    return manager["route_config"]["virtual_hosts"][0]["routes"][0]


def assert_nothing_is_held(picker):
    until(lambda: not any(endpoint["inflight"] for endpoint in picker.pool()["endpoints"]), "no bookings")
    until(lambda: picker.metrics().value("epp_open_streams") == 0, "no streams")


def as_istio_does(manager):
    """The listener's filter is idle, and each InferencePool's route turns it on."""
    entry = next(entry for entry in manager["http_filters"] if entry["name"].endswith("ext_proc"))
    settings = entry["typed_config"]
    route_of(manager)["typed_per_filter_config"] = {
        entry["name"]: {
            "@type": settings["@type"].replace("ExternalProcessor", "ExtProcPerRoute"),
            "overrides": {name: settings[name] for name in ("grpc_service", "processing_mode")},
        }
    }
    settings["processing_mode"] = {"request_header_mode": "SKIP", "response_header_mode": "SKIP"}


@pytest.mark.parametrize(
    ("mode", "edit"),
    [
        (MODES["full-duplex"], as_istio_does),
        (MODES["full-duplex"] | {"response_body_mode": "STREAMED"}, None),
        (MODES["buffered"] | {"response_body_mode": "BUFFERED"}, None),
        (MODES["buffered"] | {"response_body_mode": DUPLEX, "response_trailer_mode": "SEND"}, None),
    ],
    ids=["per-route", "duplex-streamed", "buffered-buffered", "buffered-duplex"],
)
def test_a_rewrite_works_in_mixed_modes_and_when_set_for_one_route(picker, server, mode, edit):
    envoy = Envoy(picker, mode=mode, hosts=[server.address])
    with edited(envoy, edit) if edit else envoy:
        headers = subset_hint([server.address]) | {"x-gateway-model-name-rewrite": "a-longer-name"}
        response = envoy.client.post(PATH, json=ASK, headers=headers)
    assert (server.requests[-1].json()["model"], response.json()["model"]) == ("a-longer-name", "m")
    assert_nothing_is_held(picker)


@pytest.mark.parametrize("mode", ["full-duplex", "buffered"])
def test_envoys_own_timeout_reaches_the_client_and_frees_the_booking(picker, server, mode):
    def hurry(manager):
        route_of(manager)["route"]["timeout"] = "0.05s"

    with edited(Envoy(picker, mode=mode), hurry) as envoy, server.hold(before_headers=True):
        response = envoy.client.post(PATH, json=ASK, headers=subset_hint([server.address]))
        assert (response.status_code, response.text) == (504, "upstream request timeout")
        assert_nothing_is_held(picker)


def test_a_pod_that_dies_in_mid_stream_is_not_passed_off_as_whole(picker, server):
    server.reply([b"data: 1\n\n", crash := threading.Event()], cut=True)
    with Envoy(picker, mode="buffered") as envoy, connect(envoy) as client:
        client.sendall(request_head("POST", PATH, server.address) + b"Content-Length: 2\r\n\r\n{}")
        read_until(client, b"data: 1\n\n\r\n")
        crash.set()
        assert client.recv(100) == b""
        assert_nothing_is_held(picker)


def connect(envoy):
    return socket.create_connection(("127.0.0.1", envoy.port), timeout=60)


def request_head(method, path, only):
    ((name, value),) = subset_hint([only]).items()
    return f"{method} {path} HTTP/1.1\r\nHost: pool\r\n{name}: {value}\r\n".encode()


def read_until(peer, mark):
    data = b""
    while mark not in data:
        more = peer.recv(65536)
        assert more, data
        data += more
    return data


def allow_websockets(manager):
    manager["upgrade_configs"] = [{"upgrade_type": "websocket"}]


def test_a_websocket_is_routed_at_once_and_carries_bytes_both_ways(picker, raw_server):
    with edited(Envoy(picker), allow_websockets) as envoy:
        with connect(envoy) as client:
            client.sendall(request_head("GET", "/v1/realtime", address_of(raw_server)) + UPGRADE)
            while True:
                with raw_server.accept()[0] as pod:
                    pod.settimeout(60)
                    # The picker asks this port for its models too.
                    if b"/v1/realtime" not in pod.recv(65536):
                        continue
                    pod.sendall(b"HTTP/1.1 101 Switching Protocols\r\n" + UPGRADE)
                    assert read_until(client, b"\r\n\r\n").startswith(b"HTTP/1.1 101")
                    for sender, receiver in [(client, pod), (pod, client)] * 2:
                        sender.sendall(b"\x81\x02hi")
                        assert read_until(receiver, b"hi") == b"\x81\x02hi"
                    break
        assert_nothing_is_held(picker)


def test_a_websocket_in_buffered_mode_is_refused_with_the_fix(picker, server):
    with edited(Envoy(picker, mode="buffered"), allow_websockets) as envoy, connect(envoy) as client:
        client.sendall(request_head("GET", "/v1/realtime", server.address) + UPGRADE)
        assert b"needs request_body_mode FULL_DUPLEX_STREAMED" in read_until(client, b"}}")


def test_tens_of_megabytes_each_way_in_one_message_over_tls(server, transport):
    ask, answer = (b'{"%b": "%b"}' % (name, b"word " * 4_000_000) for name in (b"prompt", b"text"))
    with (
        Picker(*transport.flags, "--endpoints", server.address, "--secure-serving", env=transport.env) as tls,
        Envoy(tls, tls=True, mode=MODES["buffered"] | {"response_body_mode": "BUFFERED"}) as envoy,
    ):
        server.reply(answer)
        response = envoy.client.post(PATH, content=ask)
    assert (server.requests.pop().body == ask, response.content == answer) == (True, True)


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (gzip.compress(b'{"model":"b"}', 0), {"content-encoding": "gzip"}),
        (b'\xff{"model":"b"}', {"content-type": "audio/wav"}),
        (b'{"usage":{"prompt_tokens":\xff,"model":"', {}),
    ],
    ids=["compressed", "sound", "broken"],
)
def test_a_response_that_is_not_plain_json_passes_as_it_is(picker, server, content, headers):
    server.reply(content, status=203, headers=headers)
    rewrite = subset_hint([server.address]) | {"x-gateway-model-name-rewrite": "b"}
    with Envoy(picker) as envoy, envoy.client.stream("POST", PATH, json=ASK, headers=rewrite) as response:
        assert (response.status_code, b"".join(response.iter_raw())) == (203, content)


def test_more_streams_than_envoys_default_limit_reach_the_picker(picker):
    head = {":method": "POST", ":scheme": "http", ":authority": "pool", ":path": PATH}
    with Envoy(picker) as envoy, ExitStack() as clients:
        for _ in range(11):
            client = h2.connection.H2Connection()
            client.initiate_connection()
            for stream in range(1, 200, 2):
                client.send_headers(stream, list(head.items()))
            clients.enter_context(connect(envoy)).sendall(client.data_to_send())
        until(lambda: picker.metrics().value("epp_open_streams") == 1100, "1,100 open streams")
        clients.close()
        assert_nothing_is_held(picker)
