"""The sources that need no InferencePool, and the examples in docs/discovery.md."""

import re
from pathlib import Path

import yaml

from epp.tools.testbed.cluster import loopback_ip, rule
from epp.tools.testbed.wait import until
from tests.support.stack import Envoy, ModelServers, Picker, free_port

PAGE = (Path(__file__).parents[2] / "docs" / "discovery.md").read_text()
MODEL, CONFIG, ENDPOINTS = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)


def served_by(envoy):
    reply = envoy.client.post("/v1/completions", json={"model": "m", "prompt": "hi"})
    return reply.headers.get("x-inference-address")


def test_the_inference_model_example_applies(namespace):
    example = yaml.safe_load(MODEL)
    assert (
        namespace.server.apply(example, namespace.name)["spec"]["targetModels"]
        == example["spec"]["targetModels"]
    )


def test_a_target_may_have_no_share(namespace):
    example = yaml.safe_load(MODEL.replace("weight: 10", "weight: 0"))
    assert namespace.server.apply(example, namespace.name)["spec"]["targetModels"][1]["weight"] == 0


def test_a_selector_routes_under_a_role_with_only_pods(namespace):
    namespace.service_account("epp", [rule("", "pods", verbs=["list", "watch"])])
    with ModelServers(hosts=[loopback_ip()], ports=[free_port()]) as (server,):
        namespace.pod("member", server.host, {"app": "sglang"})
        namespace.pod("canary", loopback_ip(), {"app": "vllm", "canary": "yes"})
        flags = ["--endpoint-selector", re.search(r"--endpoint-selector '(.*?)'", PAGE)[1]]
        flags += ["--endpoint-target-ports", server.port, "--kubeconfig", namespace.kubeconfig("epp")]
        with Picker(*flags, env={"NAMESPACE": namespace.name}) as picker, Envoy(picker) as envoy:
            assert [endpoint["name"] for endpoint in picker.pool()["endpoints"]] == ["member-rank-0"]
            assert served_by(envoy) == server.address


def test_traffic_follows_a_file(tmp_path):
    path = tmp_path / "endpoints.yaml"
    with ModelServers(2, hosts=["127.0.0.2"]) as (first, second):
        path.write_text(ENDPOINTS.replace("8000", str(first.port)))
        config = CONFIG.replace("/etc/epp/endpoints.yaml", str(path))
        with Picker("--config-text", config) as picker, Envoy(picker) as envoy:
            assert served_by(envoy) == first.address
            path.write_text(ENDPOINTS.replace("8000", str(second.port)))
            until(lambda: served_by(envoy) == second.address, "traffic to move")
