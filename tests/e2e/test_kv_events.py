"""KV events from simulated servers, through the picker's own process, to its predictions and its reports."""

import httpx
import pytest

from epp.admin.client import ask
from epp.tools.testbed.process import answers, free_port
from epp.tools.testbed.samples import Samples
from epp.tools.testbed.stack import EPP, Stack
from epp.tools.testbed.wait import until
from tests.support.doctor import Report
from tests.support.replicas import prompt


@pytest.mark.parametrize("direction", ["the picker dials", "the engine dials"])
def test_another_clients_evictions_and_a_restart_are_heard_of(direction):
    port, events_port, admin = free_port(), free_port(), free_port()
    dials = direction == "the picker dials"
    server = [*EPP, "sim-server", f"--port={port}", "--speed=inf", "--kv-tokens=6000"]
    server.append(f"--kv-events=tcp://{'*' if dials else '127.0.0.1'}:{events_port}")
    with Stack() as stack, httpx.Client(trust_env=False, timeout=60) as http:
        engine = stack.run("the server", server, lambda: answers(port, "/health"))
        flags = [] if dials else [f"--kv-events-listen-port={events_port}"]
        picker = stack.picker([f"127.0.0.1:{port}"], f"--admin-port={admin}", *flags)
        gateway, numbers = stack.envoy(picker).url, iter(range(10_000))

        def send(name, url=gateway, size=4000):
            body = {"model": "m", "prompt": prompt(name, size).decode(), "max_tokens": 1}
            return http.post(f"{url}/v1/completions", json=body).raise_for_status()

        def cached(name):
            return ask(admin, f"decisions/{send(name).headers['x-request-id']}")["cached_tokens"]

        def feed():
            return ask(admin, "pool")["endpoints"][0]["kv_events"] or {}

        def feed_after_a_request():
            send(f"other-{next(numbers)}", f"http://127.0.0.1:{port}", 200)
            return feed()

        until(lambda: feed_after_a_request().get("state") == "live", "the first events")
        send("old")
        for number in range(3):
            send(f"large-{number}", f"http://127.0.0.1:{port}", 12_000)
        send("new")
        # The tie waits for late stores, and is made by the time that a later message has been read.
        until(lambda: feed()["age_seconds"] > 0.6, "a pause")
        messages = feed()["messages"]
        until(lambda: feed_after_a_request()["messages"] > messages, "a later message")
        assert min(cached("new").values()) > 900
        assert cached("old") == {"predicted": 0, "actual": 0}
        assert "KV events arrive from 1 of 1" in Report(port=admin).said("ok", "kv-events")

        engine.stop(0)
        stack.run("the server", server, lambda: answers(port, "/health"))
        until(lambda: feed_after_a_request()["cause"] == "restart", "the restart")
        assert "the engine restarted" in Report(port=admin).said("warning", "kv-events")
        metrics = Samples(http.get(f"http://127.0.0.1:{picker.metrics_port}/metrics").text)
        assert metrics.value("epp_kv_events_fallbacks_total", cause="restart") == 1
        assert metrics.value("epp_kv_events_endpoints", state="fallback") == 1
