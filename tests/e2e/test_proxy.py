"""`epp proxy`, with a real Envoy and the real SDKs."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import httpx
import openai
import psutil
import pytest

from epp.tools.testbed.process import listening
from epp.tools.testbed.replies import output_text
from epp.tools.testbed.wait import until
from tests.support.proxy import child, descendants, logged, running_proxy
from tests.support.stack import ModelServers, alive

PATH = "/v1/completions"
ASK = {"model": "m", "prompt": "hello"}
STREAM = ASK | {"stream": True}
DONE = b"data: [DONE]\n\n"
MESSAGES = [{"role": "user", "content": "Hello"}]
RULES = """\
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
models:
  - {name: chat, targets: [{name: old, weight: 1}, {name: new, weight: 0}], priority: -1}
objectives:
  - {name: batch, priority: -7}
"""
CLAIMS = {
    "x-gateway-inference-objective": "batch",
    "x-llm-d-model-name-rewrite": "secret",
    "x-slo-ttft-ms": "1",
    "x-prefiller-host-port": "127.0.0.1:1",
    "x-envoy-retry-on": "5xx",
}
PICKER, ENVOY = "-P", "--config-path"


@pytest.fixture(scope="module")
def servers():
    with ModelServers(3) as servers:
        yield servers


@pytest.fixture(scope="module")
def proxy(servers, tmp_path_factory):
    directory = tmp_path_factory.mktemp("proxy")
    (config := directory / "config.yaml").write_text(RULES)
    urls = f"{servers[0].url}/v1,http://localhost:{servers[1].port},{servers[2].address}"
    with running_proxy(directory, "--endpoints", urls, "--config-file", config) as proxy:
        proxy.config = config
        yield proxy


def decision(proxy, response):
    url = f"{proxy.ready['status_page']}api/decisions/{response.headers['x-request-id']}"
    return proxy.client.get(url).raise_for_status().json()


def assert_ends(proxy, processes, status):
    assert proxy.process.wait(60) == status
    until(lambda: not any(alive(process.pid) for process in processes), "every process to end")
    assert not list(proxy.process.log_path.parent.glob("epp-proxy-*"))


def test_the_openai_sdk(proxy):
    with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="none", max_retries=0) as client:
        answer = client.chat.completions.create(model="chat", messages=MESSAGES, max_tokens=3)
        assert (answer.model, answer.choices[0].message.content) == ("chat", output_text(3))
        chunks = client.chat.completions.create(model="chat", messages=MESSAGES, max_tokens=50, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == output_text(50)
        assert "chat" in [model.id for model in client.models.list()]
    until(lambda: answer._request_id in [line["request_id"] for line in logged(proxy.process, "attempts")])


def test_the_anthropic_sdk(proxy):
    with anthropic.Anthropic(base_url=proxy.url, api_key="none", max_retries=0) as client:
        answer = client.messages.create(model="chat", messages=MESSAGES, max_tokens=3)
        assert (answer.model, answer.content[0].text) == ("chat", output_text(3))
        with client.messages.stream(model="chat", messages=MESSAGES, max_tokens=50) as stream:
            assert "".join(stream.text_stream) == output_text(50)
            assert stream.get_final_message().model == "chat"


def test_every_response_has_a_request_id_and_a_clients_own_is_kept(proxy):
    refused = proxy.client.post(PATH, content="{")
    assert (refused.status_code, decision(proxy, refused)["status"]) == (400, 400)
    assert (
        proxy.client.post(PATH, json=ASK, headers={"x-request-id": "mine"}).headers["x-request-id"] == "mine"
    )


def test_a_clients_control_headers_are_stripped(proxy, servers):
    response = proxy.client.post(PATH, json=ASK, headers=CLAIMS)
    received = servers.served(response).requests[-1]
    assert (received.json()["model"], decision(proxy, response)["priority"]) == ("m", 0)
    assert not [name for name in CLAIMS if name in received.headers]
    assert "`objectives` have no effect; --trust-headers" in proxy.process.log()


def test_rules_are_reloaded(proxy, servers):
    def target_and_priority():
        response = proxy.client.post(PATH, json=ASK | {"model": "chat"})
        return servers.served(response).requests[-1].json()["model"], decision(proxy, response)["priority"]

    assert target_and_priority() == ("old", -1)
    swapped = RULES.replace("old", "?").replace("new", "old").replace("?", "new")
    proxy.config.write_text(swapped.replace("priority: -1", "priority: -2"))
    until(lambda: target_and_priority() == ("new", -2), "the new rules")


def test_stopping_a_server_under_load_fails_only_the_requests_that_it_held(proxy, servers):
    victim, stop, results = servers[0], threading.Event(), []

    def load(worker):
        """Sends streams and leaves each once it has begun, since the servers hold back the rest."""
        for number in range(2000):
            if stop.is_set():
                return
            began = time.monotonic()
            with proxy.client.stream(
                "POST", PATH, json=STREAM | {"prompt": f"{worker} {number}"}
            ) as response:
                results.append((began, response.status_code, response.headers["x-request-id"]))

    with ExitStack() as streams, ThreadPoolExecutor(4) as pool:
        opened = []
        with ExitStack() as holding:
            for server in servers:
                holding.enter_context(server.hold())
            while len(opened) < 12 or len({servers.served(stream) for stream in opened}) < 3:
                body = STREAM | {"prompt": str(len(opened))}
                opened.append(streams.enter_context(proxy.client.stream("POST", PATH, json=body)))
                assert len(opened) < 100
            workers = [pool.submit(load, worker) for worker in range(4)]
            try:
                until(lambda: len(results) >= 50, "the load to begin")
                victim.stop()
                stopped = time.monotonic()
                streams.callback(victim.start)
                until(lambda: sum(began > stopped for began, _, _ in results) >= 200, "200 later requests")
            finally:
                stop.set()
        for worker in workers:
            worker.result()
        for stream in opened:
            if servers.served(stream) is victim:
                with pytest.raises(httpx.TransportError):
                    stream.read()
            else:
                assert stream.read().endswith(DONE)

    def access_log():
        lines = {line["request_id"]: line for line in logged(proxy.process, "attempts")}
        return all(request_id in lines for _, _, request_id in results) and lines

    lines = until(access_log, "the access log")
    for began, status, request_id in results:
        assert status == 200 or (began < stopped and lines[request_id]["endpoint"] == victim.address)
    assert any(lines[request_id]["attempts"] > 1 for _, _, request_id in results)


@pytest.mark.parametrize("name", [PICKER, ENVOY], ids=["picker", "envoy"])
def test_a_child_that_dies_is_started_again(proxy, name):
    def serving():
        try:
            return proxy.client.post(PATH, json=ASK).status_code == 200
        except httpx.TransportError:
            return False

    before = len(descendants(proxy))
    (old := child(proxy, name)).kill()
    until(lambda: child(proxy, name) not in (None, old), "a new process")
    until(serving, "the proxy to serve again")
    assert len(descendants(proxy)) == before


def test_when_a_child_cannot_start_again_everything_ends(proxy):
    """This ends the proxy that the tests above share."""
    processes = descendants(proxy)
    proxy.config.write_text("not a config")
    child(proxy, PICKER).kill()
    assert_ends(proxy, processes, 1)
    assert "config.yaml: not a config" in proxy.process.log()
    assert logged(proxy.process, "error")[-1]["error"] == "the picker exited with status 2"


def test_an_endpoints_file_trusted_headers_and_a_drain(servers, tmp_path):
    def publish(server):
        file.write_text(f"endpoints: [{{address: localhost, port: {server.port}}}]")

    file = tmp_path / "endpoints.yaml"
    publish(servers[1])
    with running_proxy(
        tmp_path, "--endpoints-file", file, "--config-text", RULES, "--trust-headers"
    ) as proxy:
        processes = descendants(proxy)
        sockets = [
            c for process in processes for c in process.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        assert len(sockets) >= 6 and {c.laddr.ip.removeprefix("::ffff:") for c in sockets} == {"127.0.0.1"}

        response = proxy.client.post(PATH, json=ASK, headers=CLAIMS)
        received = servers[1].requests[-1]
        assert (received.json()["model"], decision(proxy, response)["priority"]) == ("secret", -7)
        assert "x-prefiller-host-port" not in received.headers

        publish(servers[2])
        until(lambda: servers.served(proxy.client.post(PATH, json=ASK)) is servers[2], "the new file")

        with servers[2].hold() as released, proxy.client.stream("POST", PATH, json=STREAM) as stream:
            proxy.process.signal(signal.SIGTERM)
            until(lambda: not listening(proxy.port), "the port to close")
            assert proxy.process.returncode is None
            released.set()
            assert stream.read().endswith(DONE)
        assert_ends(proxy, processes, 0)
        assert logged(proxy.process, "attempts")[-1]["request_id"] == stream.headers["x-request-id"]
        assert "are cut" not in proxy.process.log()


def test_a_drain_ends_at_its_timeout(servers, tmp_path):
    flags = "--endpoints", servers[1].url, "--drain-timeout=200ms", "--no-access-log"
    with running_proxy(tmp_path, *flags) as proxy, servers[1].hold():
        processes = descendants(proxy)
        with pytest.raises(httpx.TransportError), proxy.client.stream("POST", PATH, json=STREAM) as stream:
            proxy.process.signal(signal.SIGINT)
            stream.read()
        assert_ends(proxy, processes, 0)
        assert "raise --drain-timeout" in proxy.process.log() and not logged(proxy.process, "attempts")


def test_the_children_do_not_outlive_a_supervisor_that_is_killed(servers, tmp_path):
    with running_proxy(tmp_path, "--endpoints", servers[1].url) as proxy:
        processes = descendants(proxy)
        proxy.process.signal(signal.SIGKILL)
        until(lambda: not any(alive(process.pid) for process in processes), "every process to end")
