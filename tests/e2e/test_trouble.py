"""Overload, sick pods, several models and config reloads, through real Envoy."""

import asyncio
import os
import signal

import pytest

from epp.tools.testbed.envoy import MODES
from epp.tools.testbed.wait import eventually, until
from tests.support.routing import config_of
from tests.support.stack import Envoy, ModelServer, ModelServers, Picker, subset_hint

PATH = "/v1/completions"
QUEUE = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
- type: cost-scorer
- {type: concurrency-detector, parameters: {maxConcurrency: %d}}
schedulingProfiles:
- {name: default, plugins: [{pluginRef: cost-scorer}]}
flowControl:
  saturationDetector: {pluginRef: concurrency-detector}
  maxRequests: 3
  defaultRequestTTL: %s
"""


def ask(model="m", **fields):
    return {"model": model, "prompt": os.urandom(100).hex(), **fields}


def queued(picker):
    return picker.metrics().value("inference_extension_flow_control_queue_size")


def swap_in(directory, text):
    """Changes `config.yaml` as the kubelet changes a ConfigMap: a new directory, then one rename."""
    version = directory / f"..{os.urandom(4).hex()}"
    version.mkdir()
    (version / "config.yaml").write_text(text)
    (directory / "..new").symlink_to(version.name)
    (directory / "..new").replace(directory / "..data")
    if not (path := directory / "config.yaml").is_symlink():
        path.symlink_to("..data/config.yaml")
    return path


@pytest.mark.parametrize("mode", ["full-duplex", "buffered"])
async def test_a_queue_through_disconnects_reloads_expiry_and_shutdown(transport, mode, tmp_path):
    path = swap_in(tmp_path, QUEUE % (1, "10m"))
    async with (
        ModelServer() as server,
        Picker(
            *transport.flags,
            "--endpoints",
            server.address,
            "--config-file",
            path,
            "--drain-delay=0",
            "--drain-timeout=5s",
            env=transport.env,
        ) as picker,
        Envoy(picker, mode=mode) as envoy,
        envoy.async_client() as client,
    ):

        async def send(expected_queue):
            task = asyncio.create_task(client.post(PATH, json=ask()))
            await eventually(lambda: queued(picker) == expected_queue, f"a queue of {expected_queue}")
            return task

        async def reload(text, metric, value):
            swap_in(tmp_path, text)
            await eventually(lambda: picker.metrics().value(metric) == value, metric)

        with server.hold():
            running, leaver, second, expiring = [await send(n) for n in range(4)]
            full = await client.post(PATH, json=ask())
            assert (full.status_code, int(full.headers["retry-after"]) >= 1) == (429, True)
            leaver.cancel()
            await eventually(lambda: queued(picker) == 2, "the place to be freed")

            await reload("plugins: [", "epp_config_refused", 1)
            assert ("not valid YAML" in picker.log(), queued(picker)) == (True, 2)
            await reload(QUEUE % (2, "10m"), "epp_config_generation", 2)
            await eventually(lambda: server.open == 2, "the higher limit to let one more through")
            assert (
                picker.metrics().value("epp_config_refused"),
                picker.pool()["endpoints"][0]["inflight"],
            ) == (0, 2)

            swap_in(tmp_path, QUEUE % (2, "100ms"))
            assert (await expiring).headers["x-llm-d-request-dropped-reason"] == "rejected-ttl-expired"
            assert (await client.post(PATH, json=ask())).status_code == 429
            await reload(QUEUE % (2, "10m"), "epp_config_generation", 4)
            last = await send(1)
            picker.signal(signal.SIGTERM)
            assert (await last).status_code == 503
        assert [(await task).status_code for task in (running, second)] == [200, 200]
        assert (await asyncio.to_thread(picker.wait), len(server.requests)) == (0, 2)
        assert "Traceback" not in picker.log()


def test_a_reload_keeps_the_cache_model_and_takes_new_scrape_settings(tmp_path):
    path = swap_in(tmp_path, config_of("cost-scorer"))
    bodies = [ask(prompt=os.urandom(4000).hex()) for _ in range(12)]
    with (
        ModelServers(3) as servers,
        Picker("--endpoints", servers.endpoints, "--config-file", path) as picker,
        Envoy(picker) as envoy,
    ):
        before = [servers.served(envoy.client.post(PATH, json=body)) for body in bodies]
        servers[1].kv_usage = 0.001
        # The policy stops trusting hits that a server denies, so these must confirm them.
        for i in range(3):
            servers[i].cached_tokens = 2000
        swap_in(
            tmp_path,
            config_of("cost-scorer", "decode-filter", ("metrics-data-source", {"port": servers[1].port})),
        )
        until(lambda: [e["kv_usage"] for e in picker.pool()["endpoints"]] == [0.001] * 3, "the new port")
        assert [servers.served(envoy.client.post(PATH, json=body)) for body in bodies] == before


def ejected(picker, server):
    return picker.metrics().value("epp_endpoint_ejected", endpoint_name=server.address)


@pytest.mark.parametrize("fault", ["status 500", "connection refused", "error event"])
def test_a_sick_pod_spoils_under_five_percent_of_the_first_200_requests(fault):
    with (
        ModelServers(3) as servers,
        Picker("--endpoints", servers.endpoints) as picker,
        Envoy(picker) as envoy,
    ):
        sick = servers[0]
        if fault == "status 500":
            sick.status = 500
        elif fault == "error event":
            for _ in range(200):
                sick.reply(
                    [b'data: {"error": {"message": "EngineDeadError", "code": 500}}\n\ndata: [DONE]\n\n']
                )
        else:
            sick.stop()
        responses = [envoy.client.post(PATH, json=ask(stream=True)) for _ in range(200)]
        assert 3 <= sum("choices" not in response.text for response in responses) < 10
        until(lambda: ejected(picker, sick), "the ejection")
        if fault == "status 500":
            sick.status = 200
            until(
                lambda: envoy.client.post(PATH, json=ask()).is_success and not ejected(picker, sick),
                "its return",
            )


@pytest.mark.parametrize(
    "text", [config_of("cost-scorer"), config_of("queue-scorer")], ids=["cost", "upstream"]
)
def test_pods_that_answer_429_are_avoided_and_their_error_rate_is_shown(text):
    with (
        ModelServers(4) as servers,
        Picker("--endpoints", servers.endpoints, "--config-text", text, "--eject-sick-pods=false") as picker,
        Envoy(picker) as envoy,
    ):
        for server in servers[:3]:
            server.status = 429
        assert sum(envoy.client.post(PATH, json=ask()).is_error for _ in range(100)) < 25
        page = picker.metrics()
        rates = [page.value("epp_endpoint_error_ratio", endpoint_name=server.address) for server in servers]
        assert (rates, page.value("epp_endpoint_ejections_total")) == ([1, 1, 1, 0], 0)


def test_with_a_fallback_list_and_retries_no_request_fails():
    text = config_of("cost-scorer", ("max-score-picker", {"maxNumOfEndpoints": 2}))
    with (
        ModelServers(3) as servers,
        Picker("--endpoints", servers.endpoints, "--config-text", text) as picker,
        Envoy(picker, hosts=servers.addresses, retry_on="5xx") as envoy,
    ):
        servers[0].status = 500
        assert {envoy.client.post(PATH, json=ask()).status_code for _ in range(200)} == {200}
        assert len(servers[0].requests) < 10
        until(lambda: ejected(picker, servers[0]), "the ejection")


def test_a_pod_that_hangs_is_ejected():
    with (
        ModelServers(2) as servers,
        Picker("--endpoints", servers.endpoints, "--stall-timeout=1s") as picker,
        Envoy(picker) as envoy,
        servers[0].hold(),
    ):
        streams = []

        def stalled():
            request = envoy.client.build_request(
                "POST", PATH, json=ask(stream=True), headers=subset_hint([servers[0].address])
            )
            streams.extend([envoy.client.send(request, stream=True)] if len(streams) < 4 else [])
            envoy.client.post(PATH, json=ask(), headers=subset_hint([servers[1].address]))
            return ejected(picker, servers[0])

        until(stalled, "the ejection")
        assert picker.pool()["endpoints"][0]["inflight"] == 4


@pytest.fixture(scope="module")
def mixed(transport):
    """Three servers behind one API key, with different models."""
    with ModelServers(3) as servers:
        for server, models in zip(servers, (["base"], ["base", "adapter"], ["other"]), strict=True):
            server.models, server.api_key = models, "key"
        env = transport.env | {"MODEL_SERVER_API_KEY": "key"}
        with Picker(*transport.flags, "--endpoints", servers.endpoints, env=env) as picker:
            until(lambda: all(e["models"] for e in picker.pool()["endpoints"]), "the lists")
            yield servers, picker


@pytest.mark.parametrize("mode", MODES)
def test_the_model_list_is_the_pools_and_needs_the_servers_key(mixed, mode):
    with Envoy(mixed[1], mode=mode) as envoy:
        for _ in range(6):
            refused = envoy.client.get("/v1/models", headers={"authorization": "Bearer wrong"})
            assert (refused.status_code, refused.json()) == (401, {"error": "Unauthorized"})
            listing = envoy.client.get("/v1/models", headers={"authorization": "Bearer key"}).json()
            assert sorted(entry["id"] for entry in listing["data"]) == ["adapter", "base", "other"]


def test_requests_go_where_their_model_and_their_previous_response_are(mixed):
    servers, picker = mixed
    with Envoy(picker) as envoy:

        def reached(path, method="POST", **body):
            responses = [
                envoy.client.request(method, path, json=ask(**body) if body else None) for _ in range(40)
            ]
            return {servers.index(servers.served(response)) for response in responses}

        assert [reached(PATH, model=name) for name in ("adapter", "base", "new")] == [{1}, {0, 1}, {0, 1, 2}]
        servers[2].reply({"id": "resp_1"})
        servers[2].reply([b'event: response.created\ndata: {"response":{"i', b'd":"resp_2"}}\n\n'])
        for _ in range(2):
            envoy.client.post("/v1/responses", json={"model": "other", "input": "hi"})
        assert reached("/v1/responses", model="new", previous_response_id="resp_1") == {2}
        assert reached("/v1/responses/resp_2?stream=true", "GET") == {2}
        assert reached("/v1/responses", model="new", previous_response_id="resp_3") == {0, 1, 2}
