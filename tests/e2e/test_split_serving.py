"""Split serving and sessions, through Envoy, with decode servers that follow the picker's headers."""

import json
from base64 import b64decode, b64encode
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from epp.tools.testbed.replies import output_text
from epp.tools.testbed.wait import until
from tests.support.model_server import ModelServer
from tests.support.pipeline import config, plugin, profile
from tests.support.sidecar import DecodeServer
from tests.support.stack import Envoy, ModelServers, Picker, free_port

EXAMPLE = Path(__file__).parents[2] / "config/examples/prefill-decode.yaml"
PREFILLER = "x-prefiller-host-port"
OWNED = (PREFILLER, "x-encoder-hosts-ports", "x-kv-cache-source-host-port", "x-data-parallel-host-port")


def split_config(listing):
    """The shipped example, with an encode stage and session tokens."""
    document = yaml.safe_load(EXAMPLE.read_text())
    document["plugins"][-1]["parameters"]["deciders"]["encode"] = "always-disagg-multimodal-decider"
    document["plugins"] += [
        *map(plugin, ["encode-filter", "always-disagg-multimodal-decider", "session-affinity-filter"]),
        plugin("file-discovery", path=str(listing)),
    ]
    document["schedulingProfiles"][1]["plugins"].append({"pluginRef": "session-affinity-filter"})
    document["schedulingProfiles"].append(profile("encode-filter", name="encode"))
    return yaml.safe_dump(document | {"dataLayer": {"discovery": {"pluginRef": "file-discovery"}}})


@pytest.fixture(scope="module")
def pool(transport, tmp_path_factory):
    with ExitStack() as stack:
        kinds = {"decode-0": DecodeServer, "decode-1": DecodeServer}
        names = [*kinds, "prefill-0", "prefill-1", "encode-0", "outsider"]
        servers = {name: stack.enter_context(kinds.get(name, ModelServer)(name=name)) for name in names}
        for name in kinds:
            servers[name].peers = [server.address for server in servers.values()]
        endpoints = [
            {"name": name, "address": s.host, "port": s.port, "labels": {"llm-d.ai/role": name[:-2]}}
            for name, s in servers.items()
            if name != "outsider"
        ]
        listing = tmp_path_factory.mktemp("split") / "endpoints.yaml"
        listing.write_text(yaml.safe_dump({"endpoints": endpoints}))
        picker = stack.enter_context(
            Picker("--config-text", split_config(listing), *transport.flags, env=transport.env)
        )
        yield SimpleNamespace(servers=servers, picker=picker, envoy=stack.enter_context(Envoy(picker)))


@pytest.fixture(autouse=True)
def forget_requests(request):
    if "pool" in request.fixturenames:
        for server in request.getfixturevalue("pool").servers.values():
            server.requests.clear()


def posts(pool, role):
    """What the servers of a role were sent, as (server, request)."""
    servers = [server for name, server in pool.servers.items() if name.startswith(role)]
    return [(server, got) for server in servers for got in server.requests if got.method == "POST"]


def inflight(pool, role):
    return sum(e["inflight"] for e in pool.picker.pool()["endpoints"] if e["name"].startswith(role))


def long_prompt(topic, **fields):
    return {"model": "m", "prompt": f"{topic} " * 1000, "max_tokens": 3, **fields}


def decisions(pool, kind):
    metrics, labels = pool.picker.metrics(), {"model_name": "m", "decision_type": kind}
    count = metrics.value("llm_d_epp_disagg_decision_total", plugin_type="disagg-profile-handler", **labels)
    assert metrics.value("llm_d_inference_scheduler_disagg_decision_total", **labels) == count
    return count or 0


def test_a_long_prompt_is_prefilled_elsewhere_and_its_next_turn_is_not(pool):
    before = decisions(pool, "prefill-decode"), decisions(pool, "decode-only")
    first = pool.envoy.client.post("/v1/completions", json=long_prompt("rivers"))
    assert first.json()["choices"][0]["text"] == output_text(3)
    ((decoder, decoded),), ((prefiller, prefilled),) = posts(pool, "decode"), posts(pool, "prefill")
    assert decoded.headers.getall(PREFILLER) == [prefiller.address]
    assert decoded.body == prefilled.body == first.request.content

    token = {"x-session-token": first.headers["x-session-token"]}
    again = pool.envoy.client.post("/v1/completions", json=long_prompt("rivers"), headers=token)
    assert again.headers["x-inference-pod"] == decoder.name
    assert len(posts(pool, "prefill")) == 1
    assert (decisions(pool, "prefill-decode"), decisions(pool, "decode-only")) == (
        before[0] + 1,
        before[1] + 1,
    )


def test_media_goes_to_an_encoder_too(pool):
    content = [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "text", "text": "hi " * 999},
    ]
    body = {"model": "m", "messages": [{"role": "user", "content": content}]}
    pool.envoy.client.post("/v1/chat/completions", json=body).raise_for_status()
    assert [len(posts(pool, role)) for role in ("encode", "prefill", "decode")] == [1, 1, 1]
    assert decisions(pool, "encode-prefill-decode") == 1


@pytest.mark.parametrize(
    ("path", "field"), [("/inference/v1/generate", "token_ids"), ("/generate", "input_ids")]
)
def test_token_ids_are_counted_exactly(pool, path, field):
    for count, prefills in [(511, 0), (512, 1)]:
        first = count * 1000 + len(path)
        body = {"model": "m", field: list(range(first, first + count)), "sampling_params": {"max_tokens": 2}}
        response = pool.envoy.client.post(path, json=body).raise_for_status()
        assert response.request.content in [got.body for _, got in posts(pool, "decode")]
        assert len(posts(pool, "prefill")) == prefills


@pytest.mark.parametrize("mode", ["full-duplex", "buffered"])
def test_a_client_never_chooses_the_prefill_host(pool, mode):
    outsider = pool.servers["outsider"]
    headers = [(spelling, outsider.address) for name in OWNED for spelling in (name, name.title())]
    with Envoy(pool.picker, mode=mode) as envoy:
        for method, path, options in [
            ("POST", "/v1/completions", {"json": {"model": "m", "prompt": "short"}}),
            ("POST", "/v1/completions", {"json": long_prompt(mode)}),
            ("POST", "/v1/audio/transcriptions", {"files": {"file": b"sound"}}),
            ("GET", "/version", {}),
        ]:
            envoy.client.request(method, path, headers=headers, **options).raise_for_status()
    ((prefiller, _),) = posts(pool, "prefill")
    seen = [got for name in ("decode-0", "decode-1") for got in pool.servers[name].requests]
    assert [value for got in seen for name in OWNED for value in got.headers.getall(name, [])] == [
        prefiller.address
    ]
    assert outsider.requests == []


@contextmanager
def held(pool, role, **options):
    with ExitStack() as stack:
        for name in (f"{role}-0", f"{role}-1"):
            stack.enter_context(pool.servers[name].hold(**options))
        yield stack


@contextmanager
def open_stream(envoy, body):
    """Sends a request without waiting for its response. Leaving the block hangs up."""
    connection = HTTPConnection(envoy.url.removeprefix("http://"), timeout=60)
    with closing(connection):
        connection.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
        yield connection


@pytest.mark.parametrize("mode", ["full-duplex", "full-duplex-no-response-body"])
def test_the_prefill_booking_ends_at_the_first_token(pool, mode):
    def booked():
        return inflight(pool, "prefill"), inflight(pool, "decode")

    until(lambda: booked() == (0, 0), "an idle pool")
    with (
        Envoy(pool.picker, mode=mode) as envoy,
        held(pool, "decode") as decoding,
        held(pool, "prefill", before_headers=True) as prefilling,
        open_stream(envoy, long_prompt(f"stream {mode}", stream=True)) as connection,
    ):
        until(lambda: posts(pool, "prefill"), "the prefill to begin")
        assert booked() == (1, 1)
        prefilling.close()
        response = connection.getresponse()
        assert response.readline().startswith(b"data: ")
        until(lambda: booked() == (0, 1), "the prefill booking to end while the stream goes on")
        decoding.close()
        assert response.read().endswith(b"data: [DONE]\n\n")
        until(lambda: booked() == (0, 0), "the decode booking to end")


def test_a_client_that_leaves_during_the_prefill_frees_both_pods(pool):
    with held(pool, "prefill", before_headers=True):
        with open_stream(pool.envoy, long_prompt("leaving", stream=True)):
            until(lambda: posts(pool, "prefill"), "the prefill to begin")
            assert inflight(pool, "prefill") == 1
        until(lambda: inflight(pool, "") == 0, "every booking to end")


def test_a_session_token_holds_a_client_to_its_decode_pod(pool):
    def send(token):
        headers = {"x-session-token": token}
        return pool.envoy.client.post("/v1/completions", json={"model": "m", "prompt": "hi"}, headers=headers)

    token = send("").headers["x-session-token"]
    namespace = b64decode(token).decode().partition("/")[0]
    for name in ["decode-0", "decode-1"] * 3:
        assert send(b64encode(f"{namespace}/{name}".encode())).headers["x-inference-pod"] == name
    assert send(b64encode(f"{namespace}/prefill-0".encode())).headers["x-inference-pod"].startswith("decode")


def test_data_parallel_ranks_are_reached_through_the_primary_port(transport):
    ports = [free_port(), free_port()]
    text = config("active-request-scorer", plugin("data-parallel-profile-handler", primaryPort=ports[0]))
    with (
        ModelServers(ports=ports) as ranks,
        Picker(
            "--endpoints", ranks.endpoints, "--config-text", text, *transport.flags, env=transport.env
        ) as picker,
        Envoy(picker) as envoy,
        ranks[0].hold(),
    ):
        body = {"model": "m", "prompt": "hi", "stream": True}
        with open_stream(envoy, body) as first, open_stream(envoy, body) as second:
            assert (first.getresponse().status, second.getresponse().status) == (200, 200)
            named = [
                got.headers["x-data-parallel-host-port"] for got in ranks[0].requests if got.method == "POST"
            ]
            assert sorted(named) == sorted(ranks.addresses)
