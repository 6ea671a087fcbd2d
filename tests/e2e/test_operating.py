"""`epp explain` and `epp doctor` against a running picker, Envoy and API server."""

import asyncio
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from epp.tools.testbed.cluster import PICKER_RULES, loopback_ip, rule
from epp.tools.testbed.relay import Relay
from epp.tools.testbed.wait import until
from tests.support.doctor import Report
from tests.support.routing import config_of
from tests.support.stack import Envoy, ModelServer, ModelServers, Picker, free_port

RULES = [*PICKER_RULES, rule("coordination.k8s.io", "leases", verbs=["get", "create", "update"])]
ASK = {"model": "chat", "prompt": "SECRET " * 500, "stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def rig(cluster, tmp_path_factory):
    namespace, config = cluster.namespace(), tmp_path_factory.mktemp("config") / "config.yaml"
    namespace.service_account("epp", RULES)
    config.write_text(config_of("cost-scorer"))
    servers = ModelServers(hosts=[loopback_ip(), loopback_ip()], ports=[free_port()])
    for i, server in enumerate(servers):
        server.models = ["base"]
        namespace.pod(f"vllm-{i}", server.host, {"app": "vllm"})
    namespace.pool("pool", {"app": "vllm"}, [servers[0].port])
    namespace.model("chat", "pool", "chat", {"base": 1})
    own = namespace.kubeconfig("epp")
    flags = ["--pool-name=pool", f"--pool-namespace={namespace.name}", f"--config-file={config}"]
    flags += [f"--kubeconfig={own}", "--ha-enable-leader-election"]
    with servers, Picker(*flags) as picker, Envoy(picker, hosts=servers.addresses) as envoy:
        until(lambda: all(e["fresh"] and e["models"] for e in picker.pool()["endpoints"]), "scrapes")

        def doctor(*more, of=picker):
            """As in the picker's pod: its credentials, and none of its flags."""
            return Report(f"--kubeconfig={own}", *more, port=of.admin_port)

        yield SimpleNamespace(**locals())


def test_explain_tells_a_requests_story(rig):
    for server in rig.servers:
        server.cached_tokens = 864
    for _ in range(2):
        response = rig.envoy.client.post(
            "/v1/completions?key=SECRET", json=ASK, headers={"authorization": "SECRET"}
        )
    server = rig.servers.served(response)
    wanted, name = server.requests[-1].headers["x-request-id"], f"vllm-{rig.servers.index(server)}-rank-0"
    url = f"{rig.picker.admin_url}/api/decisions/{wanted}"
    until(lambda: rig.picker.client.get(url).json()["state"] == "completed", "the request to end")
    assert "SECRET" not in rig.picker.client.get(url).text

    argv = [sys.executable, "-m", "epp", "explain", wanted, "--admin-port", str(rig.picker.admin_port)]
    out = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    assert re.search(rf"^Sent to +{name} \({server.address}\)$", out, re.MULTILINE)
    assert re.search(r"Model +chat -> base, by chat", out)
    assert re.search(
        r"First token +[\d,]+ ms, predicted [\d,]+ ms\nCached tokens +864, predicted [1-9]\d\d\n", out
    )
    assert all(f"({address})" in out for address in rig.servers.addresses)
    assert f"Why {name}: " in out


def test_doctor_needs_no_flags_beside_a_picker(rig):
    rig.envoy.client.post("/v1/completions", json=ASK)
    report = until(lambda: (r := rig.doctor()).said("ok", "served") and r, "the request to end")
    assert {f["level"] for f in report.findings} == {"ok"}
    assert {f["check"] for f in report.findings} >= {"rbac", "membership", "targets", "picker", "bypass"}
    assert ("warning", "picker") in rig.doctor("--pool-name=other").troubles


def test_busy_pods_with_no_traffic_are_a_fault_on_the_leader_but_not_on_a_standby(rig):
    direct = rig.picker.client.stream("POST", f"{rig.servers[0].url}/v1/completions", json=ASK)
    with Picker(*rig.flags, ready=False) as standby, rig.servers[0].hold(), direct:
        until(lambda: rig.picker.metrics().value("epp_bypassed_seconds") >= 1, "the leader to notice")
        report = rig.doctor("--bypass-after=1s")
        assert report.troubles == [("fault", "bypass")]
        assert "HTTPRoute" in report.said("fault", "bypass")

        standby.process.wait_until(lambda: standby.health("liveness") == "SERVING")
        until(
            lambda: [e["running"] for e in standby.pool()["endpoints"] if e["models"]] in ([0, 1], [1, 0]),
            "a scrape",
        )
        assert standby.metrics().value("epp_bypassed_seconds") is None
        assert rig.doctor("--bypass-after=1ms", of=standby).troubles == []
    until(lambda: not any(e["running"] for e in rig.picker.pool()["endpoints"]), "the pods to be idle")
    rig.envoy.client.post("/v1/completions", json=ASK)
    assert rig.doctor("--bypass-after=1s").said("ok", "bypass")


def test_a_refused_config_and_a_pod_that_the_picker_cannot_scrape(rig):
    rig.config.write_text(config_of("cost-scorr"))
    rig.servers[1].metrics_page = 404
    until(lambda: len(rig.doctor().troubles) == 2, "both faults")
    report = rig.doctor()
    assert "cost-scorr" in report.said("fault", "config")
    assert "No metrics from vllm-1-rank-0" in report.said("fault", "metrics-missing")
    rig.config.write_text(config_of("cost-scorer", "queue-scorer"))
    rig.servers[1].metrics_page = None
    until(lambda: rig.doctor().troubles == [], "both to be mended")
    assert rig.picker.pool()["config"] == {"source": str(rig.config), "generation": 2, "error": None}


def test_a_gateway_that_serves_from_a_pod_that_left_the_pool(rig):
    with ModelServer(loopback_ip()) as ghost, Envoy(rig.picker, hosts=[ghost.address]) as envoy:
        for _ in range(5):
            assert envoy.client.post("/v1/completions", json=ASK).is_success
    until(lambda: rig.picker.metrics().value("epp_served_endpoint_mismatches_total") == 5, "the metric")
    report = rig.doctor()
    assert report.troubles == [("fault", "served")]
    assert f"{ghost.address} (not in the pool)" in report.said("fault", "served")


def test_an_ejected_pod(rig):
    def ejected():
        rig.envoy.client.post("/v1/completions", json=ASK | {"prompt": f"{next(numbers)} is a number"})
        return rig.picker.pool()["endpoints"][0]["health"]["state"] != "healthy"

    rig.servers[0].status, numbers = 500, iter(range(100_000))
    until(ejected, "an ejection")
    assert "vllm-0-rank-0 (status 500)" in rig.doctor().said("warning", "ejected")


async def test_a_picker_that_is_cut_off_and_keeps_a_deleted_pod(rig, cluster):
    def diagnose(picker):
        report = rig.doctor(of=picker)
        return report.said("fault", "watches") and report

    async with Relay(cluster.port) as relay:
        kubeconfig = cluster.write_kubeconfig(cluster.token, server=f"https://127.0.0.1:{relay.port}")
        async with Picker(*rig.flags[:2], f"--kubeconfig={kubeconfig}") as picker:
            relay.cut()
            rig.namespace.delete_pod("vllm-1")
            report = await asyncio.to_thread(until, lambda: diagnose(picker), "the watches to fail")
            assert picker.health() == "SERVING"
    assert "vllm-1-rank-0" in report.said("fault", "membership")
