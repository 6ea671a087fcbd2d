"""Active replicas behind Envoy, joined by Valkey, while they and the store come and go."""

import signal
from contextlib import ExitStack

import httpx
import pytest

from epp.tools.testbed.replica_set import ReplicaSet
from epp.tools.testbed.replies import output_text
from epp.tools.testbed.wait import until
from tests.support.replicas import prompt


@pytest.fixture(scope="module")
def rig():
    with (
        ReplicaSet(2, True, 4, "--speed=10") as rig,
        httpx.Client(base_url=rig.url, trust_env=False, timeout=120) as http,
    ):
        rig.http = http
        yield rig


def ask(rig, text, tokens=2):
    """The port of the server that answered."""
    reply = rig.http.post(
        "/v1/completions", json={"model": "m", "prompt": text.decode(), "max_tokens": tokens}
    )
    assert reply.json()["choices"][0]["text"] == output_text(tokens), reply.text
    return reply.json()["id"].split("-")[1]


def open_stream(rig, stack, tokens):
    body = {"model": "m", "prompt": "Hello", "max_tokens": tokens, "stream": True}
    return stack.enter_context(rig.http.stream("POST", "/v1/completions", json=body)).raise_for_status()


def each(rig, name):
    return [rig.metrics(picker).value(name) for picker in rig.pickers]


def test_a_rolling_restart_cuts_nothing_and_forgets_nothing(rig):
    homes = [ask(rig, prompt(f"talk {i}")) for i in range(12)]
    assert len(set(homes)) > 1
    old, streams = list(rig.pickers), []
    with ExitStack() as stack:
        for picker in old:
            rig.add()
            while not rig.metrics(picker).value("epp_open_streams"):
                streams.append(open_stream(rig, stack, 1000))
            rig.remove(picker, signal.SIGTERM)
        assert all(stream.read().endswith(b"data: [DONE]\n\n") for stream in streams)
    assert [picker.process.wait(60) for picker in old] == [0, 0]
    until(lambda: each(rig, "epp_endpoint_inflight_requests") == [0, 0], "an idle pool")
    assert [ask(rig, prompt(f"talk {i}", 6200)) for i in range(12)] == homes


def test_neither_a_killed_store_nor_a_killed_replica_harms_the_others_streams(rig):
    with ExitStack() as stack:
        for _ in range(2):
            open_stream(rig, stack, 100_000)
        until(lambda: each(rig, "epp_open_streams") == [1, 1], "each to hold one")
        until(lambda: each(rig, "epp_endpoint_inflight_requests") == [2, 2], "each to count both")

        rig.store.stop()
        until(lambda: each(rig, "epp_sharing_up") == [0, 0], "each to miss the store")
        assert ask(rig, b"one") and ask(rig, b"two")
        rig.store.start()
        until(lambda: each(rig, "epp_sharing_remote_requests") == [1, 1], "each to rejoin")

        rig.remove(rig.pickers[0], signal.SIGKILL)
        until(lambda: each(rig, "epp_sharing_remote_requests") == [0], "its booking to expire")
        assert each(rig, "epp_open_streams") == each(rig, "epp_endpoint_inflight_requests") == [1]
        assert ask(rig, b"three")
