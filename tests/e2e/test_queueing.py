"""Requests that wait in a running picker, behind Envoy."""

import json
import re
import signal
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from epp.cli import main
from epp.tools.testbed.wait import until
from tests.support.stack import Envoy, ModelServers, Picker

ONE_AT_A_TIME = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins: [{type: cost-scorer}, {type: concurrency-detector, parameters: {maxConcurrency: 1}}]
schedulingProfiles: [{name: default, plugins: [{pluginRef: cost-scorer}]}]
flowControl: {saturationDetector: {pluginRef: concurrency-detector}}
"""


class Gateway:
    """Its one pod is busy until `held` is closed."""

    def __init__(self, stack, *flags):
        self._stack = stack
        servers = stack.enter_context(ModelServers(1))
        self.picker = stack.enter_context(Picker("--endpoints", servers.endpoints, *flags))
        self.envoy = stack.enter_context(Envoy(self.picker))
        self.held = stack.enter_context(ExitStack())
        self.held.enter_context(servers[0].hold())
        self.send("first")
        until(lambda: servers[0].requests, "the pod to be busy")

    def send(self, name, size=100):
        client = self._stack.enter_context(closing(HTTPConnection("127.0.0.1", self.envoy.port, timeout=60)))
        body = json.dumps({"model": "m", "prompt": "x" * size})
        client.request("POST", "/v1/completions", body, {"x-request-id": name})
        return client

    def queue(self, name, size=100):
        ahead, client = self.waiting(), self.send(name, size)
        until(lambda: self.waiting() > ahead, f"{name} to wait")
        return client

    def waiting(self):
        return sum(band["requests"] for band in self.picker.pool()["queues"]["bands"])


@pytest.fixture
def start(tmp_path):
    (config := tmp_path / "config.yaml").write_text(ONE_AT_A_TIME)
    with ExitStack() as stack:
        yield lambda *flags: Gateway(stack, f"--config-file={config}", *flags)


def refusal(client):
    response = client.getresponse()
    return response.status, *map(response.getheader, ("x-llm-d-request-dropped-reason", "retry-after"))


def test_the_queue_is_served_through_a_drain(start):
    gateway = start("--drain-delay=0", "--drain-timeout=2m")
    clients = [gateway.queue(name) for name in "ab"]
    gateway.picker.signal(signal.SIGTERM)
    until(lambda: "still open to stragglers" in gateway.picker.log(), "the port to open again")
    clients.append(gateway.queue("straggler"))
    gateway.held.close()
    assert [client.getresponse().status for client in clients] == [200] * 3
    assert gateway.picker.wait() == 0


def test_what_still_waits_is_refused_before_the_drain_timeout_cuts_it(start):
    gateway = start("--drain-timeout=2s")
    client = gateway.queue("a")
    gateway.picker.signal(signal.SIGTERM)
    assert refusal(client) == (503, "rejected-shutting-down", "1")


def test_a_full_queue_leaves_a_quarter_of_the_buffers_to_uploads(start):
    gateway = start("--max-buffered-bytes=1M", "--max-request-bytes=500k")
    for name in "abc":
        gateway.queue(name, 240_000)
    assert refusal(gateway.send("read", 240_000)) == (429, "rejected-saturated", "1")
    assert refusal(gateway.send("too large to read", 300_000)) == (503, "rejected-saturated", "1")


def test_a_request_is_known_while_it_waits_and_after_its_client_leaves(start, tmp_path, capsys):
    trace = tmp_path / "trace.jsonl"
    gateway = start(f"--record-trace={trace}")
    picker, client = gateway.picker, gateway.queue("a", 4000)

    def result():
        assert main(["explain", "a", f"--admin-port={picker.admin_port}"]) == 0
        return re.search(r"Sent to +nowhere\nResult +(.*)\nUpload and queue.*\n\Z", capsys.readouterr().out)[
            1
        ]

    assert result() == "waiting in the queue"
    client.close()
    until(lambda: not gateway.waiting(), "the client to leave")
    assert re.fullmatch(r"aborted after [\d,]+ ms: the client left while it was queued", result())
    listed = picker.client.get(f"{picker.admin_url}/api/decisions").json()["decisions"]
    assert [(d["serial"], d["id"], d["error"]) for d in listed] == [(2, "a", None), (1, "first", None)]
    (row,) = until(lambda: trace.read_text().splitlines()[1:], "the trace")
    assert json.loads(row)["input_length"] == pytest.approx(1000, abs=5)
    assert not [s for s in picker.metrics().samples if "request_error" in s.name and s.value]
    assert "request refused" not in picker.log()
