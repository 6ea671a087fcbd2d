"""A draining server gets nothing new, is shown until its last request ends, and can hold up its own stop."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from epp.tools.doctor.running import check_picker
from epp.tools.testbed.cluster import loopback_ip, rule
from epp.tools.testbed.wait import until
from tests.support.stack import Envoy, ModelServers, Picker, free_port

PATCH = yaml.safe_load((Path(__file__).parents[2] / "config/model-server/drain-patch.yaml").read_text())
BODY = {"model": "m", "prompt": "hi", "max_tokens": 3}


def draining(picker):
    return {each["name"]: each["inflight"] for each in picker.pool()["draining"]}


def pool_of(picker):
    return [endpoint["name"] for endpoint in picker.pool()["endpoints"]]


def check_drain(picker, old, new, name, drain):
    """`drain` adds the new server and drains the old one, while a stream is open on that."""
    with Envoy(picker) as envoy:
        with (
            old.hold() as finish,
            envoy.client.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as open_,
        ):
            drain()
            until(lambda: draining(picker) == {name: 1} and pool_of(picker), "the drain to begin")
            for series in "epp_endpoint_draining_requests", "epp_endpoint_inflight_requests":
                assert picker.metrics().value(series, endpoint_name=name) == 1
            replies = [envoy.client.post("/v1/completions", json=BODY) for _ in range(10)]
            assert {reply.headers["x-inference-address"] for reply in replies} == {new.address}
            finish.set()
            assert open_.read().endswith(b"data: [DONE]\n\n")
        until(lambda: not draining(picker).get(name), "the last request to end")


def test_an_annotation_drains_a_pod_until_it_is_removed(namespace):
    namespace.service_account("epp", [rule("", "pods", verbs=["list", "watch"])])
    labels = {"app": "vllm"}
    with ModelServers(hosts=[loopback_ip(), loopback_ip()], ports=[free_port()]) as (old, new):

        def drain():
            namespace.pod("old", old.host, labels, annotations={"epp/drain": "true"})
            namespace.pod("new", new.host, labels)

        namespace.pod("old", old.host, labels)
        flags = ["--endpoint-selector=app=vllm", "--endpoint-target-ports", old.port]
        with Picker(
            *flags, "--kubeconfig", namespace.kubeconfig("epp"), env={"NAMESPACE": namespace.name}
        ) as picker:
            check_drain(picker, old, new, "old-rank-0", drain)
            assert draining(picker) == {"old-rank-0": 0}
            namespace.pod("old", old.host, labels)
            until(lambda: "old-rank-0" in pool_of(picker), "its return")
            assert draining(picker) == {}


@pytest.mark.parametrize("listed", [True, False], ids=["marked", "removed"])
def test_a_file_drains_a_server(tmp_path, listed):
    path = tmp_path / "endpoints.yaml"
    with ModelServers(2) as (old, new):
        first, second = (
            {"name": n, "address": s.host, "port": s.port} for n, s in [("old", old), ("new", new)]
        )
        path.write_text(yaml.safe_dump({"endpoints": [first]}))
        later = yaml.safe_dump({"endpoints": [second, first | {"drain": True}] if listed else [second]})
        with Picker("--endpoints-file", path) as picker:
            check_drain(picker, old, new, "old", lambda: path.write_text(later))
            assert draining(picker) == ({"old": 0} if listed else {})
            if listed:
                path.write_text(later.replace("drain", "dran"))
                until(lambda: "unknown field 'dran'" in str(picker.pool()["discovery_error"]), "the refusal")
                faults = [each.check for each in check_picker(picker.pool()) if each.level == "fault"]
                assert (faults, draining(picker)) == (["endpoints"], {"old": 0})


def test_the_pre_stop_hook_waits_for_the_engine_to_be_idle():
    (container,) = PATCH["spec"]["template"]["spec"]["containers"]
    _, *script, _, _ = container["lifecycle"]["preStop"]["exec"]["command"]
    with ModelServers() as (server,):
        server.running = 1
        with subprocess.Popen([sys.executable, *script, f"{server.url}/metrics", "0.1"]) as hook:
            # An idle engine is read ten times at most.
            until(lambda: server.scrapes > 15, "the hook to keep waiting")
            server.waiting, server.running = 1, 0
            until(lambda: server.scrapes > 30, "the hook to wait for the queue too")
            server.waiting = 0
            assert hook.wait(60) == 0
