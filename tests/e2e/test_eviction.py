"""What the client of an evicted request sees, through Envoy."""

import json
import threading
from contextlib import closing
from http.client import HTTPConnection, IncompleteRead

import openai
import pytest

from epp.tools.testbed.wait import until
from tests.support.stack import Envoy, ModelServers, Picker

CONFIG = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins: [{type: cost-scorer}, {type: concurrency-detector, parameters: {maxConcurrency: 1}}]
flowControl: {enableEviction: true, saturationDetector: {pluginRef: concurrency-detector}}
models: [{name: batch, priority: -1}]
"""
EVENTS = {"content-type": "text/event-stream"}
TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":"hi"}}]}\n\n'


@pytest.fixture(scope="module")
def stack():
    with (
        ModelServers(1) as servers,
        Picker("--endpoints", servers.endpoints, "--config-text", CONFIG) as picker,
        Envoy(picker) as envoy,
    ):
        yield servers[0], picker, envoy


def send(envoy, model, **fields):
    client = HTTPConnection("127.0.0.1", envoy.port, timeout=30)
    client.request("POST", "/v1/completions", json.dumps({"model": model, "prompt": "hi", **fields}))
    return closing(client)


def urgent_is_served(envoy):
    with send(envoy, "urgent") as client:
        return client.getresponse().status == 200


def test_before_its_response_it_gets_429_and_the_server_stops_working_on_it(stack):
    server, _, envoy = stack
    aborted = server.aborted
    server.reply(b"never")
    with server.hold(before_headers=True), send(envoy, "batch") as client:
        until(lambda: server.open, "the request to run")
        with send(envoy, "urgent"):
            response = client.getresponse()
            assert (response.status, response.headers["x-llm-d-request-dropped-reason"]) == (429, "evicted")
            assert "request evicted by flow control" in json.load(response)["error"]["message"]
            until(lambda: server.aborted > aborted, "the server to drop it")
    until(lambda: not server.open, "the server to be idle")


def test_a_stream_ends_with_an_error_event_and_is_not_closed_as_if_whole(stack):
    server, _, envoy = stack
    aborted = server.aborted
    server.reply([TOKEN, threading.Event()], headers=EVENTS)
    with send(envoy, "batch", stream=True) as client:
        response = client.getresponse()
        assert response.read(len(TOKEN)) == TOKEN
        assert urgent_is_served(envoy)
        with pytest.raises(IncompleteRead) as cut:
            response.read()
    assert b"request evicted by flow control" in cut.value.partial
    until(lambda: server.aborted > aborted, "the server to drop it")


def test_openais_client_raises_with_the_reason(stack):
    server, _, envoy = stack
    server.reply([TOKEN, threading.Event()], headers=EVENTS)
    with openai.OpenAI(base_url=f"http://127.0.0.1:{envoy.port}/v1", api_key="x", max_retries=0) as client:
        stream = client.chat.completions.create(
            model="batch", messages=[{"role": "user", "content": "hi"}], stream=True
        )
        assert next(stream).choices[0].delta.content == "hi"
        assert urgent_is_served(envoy)
        with pytest.raises(openai.APIError, match="evicted"):
            next(stream)


@pytest.mark.parametrize(
    ("headers", "begun", "rest"),
    [({"content-type": "application/json"}, b'{"choices"', b":[]}"), (EVENTS, TOKEN[:20], TOKEN[20:-1])],
    ids=["json", "in mid-event"],
)
def test_a_response_that_could_not_say_so_is_left_alone(stack, headers, begun, rest):
    server, picker, envoy = stack
    server.reply([begun, go_on := threading.Event(), rest], headers=headers)
    with send(envoy, "batch") as client:
        response = client.getresponse()
        assert response.read(len(begun)) == begun
        with send(envoy, "urgent") as urgent:
            until(lambda: (picker.pool()["queues"]["oldest_seconds"] or 0) > 0.1, "the other to wait")
            go_on.set()
            assert (response.read(), urgent.getresponse().status) == (rest, 200)
