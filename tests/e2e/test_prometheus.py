"""Prometheus scrapes the picker with a service account's token, and the shipped queries find data."""

import json
import math
import re
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from epp.tools.testbed.cluster import METRICS_RULES, PICKER_RULES, REVIEW_RULES
from epp.tools.testbed.fetch import tool
from epp.tools.testbed.process import Process, answers
from epp.tools.testbed.valkey import Valkey
from epp.tools.testbed.wait import until
from tests.support.stack import Envoy, ModelServer, Picker, free_port

CONFIG = Path(__file__).parents[2] / "config"
LEASE_RULES = [
    {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "create", "update"]}
]


@pytest.fixture(scope="module")
def rig(cluster):
    namespace = cluster.namespace()
    namespace.service_account("epp", [*PICKER_RULES, *LEASE_RULES], REVIEW_RULES)
    token = namespace.service_account("prometheus", cluster_rules=METRICS_RULES)
    with ExitStack() as stack:
        server = stack.enter_context(ModelServer())
        namespace.pod("server", server.host, {"app": "server"})
        namespace.pool("pool", {"app": "server"}, [server.port])
        namespace.model("chat", "pool", "chat", {"chat-v2": 1})
        picker = Picker(
            *("--pool-name", "pool", "--pool-namespace", namespace.name),
            *("--kubeconfig", namespace.kubeconfig("epp"), "--ha-enable-leader-election"),
            *("--metric-names=gie,llm-d,v0.5", "--zap-encoder=json", "--v=4"),
            omit=["--metrics-endpoint-auth"],
        )
        envoy = stack.enter_context(Envoy(stack.enter_context(picker)))
        yield SimpleNamespace(namespace=namespace, token=token, server=server, picker=picker, envoy=envoy)


def start_prometheus(rig, pickers, port, directory):
    job = {
        "job_name": "epp",
        "scrape_interval": "500ms",
        "authorization": {"credentials": rig.token},
        "static_configs": [{"targets": [f"127.0.0.1:{picker.metrics_port}" for picker in pickers]}],
    }
    config = {"scrape_configs": [job], "rule_files": [str(CONFIG / "prometheus/alerts.yaml")]}
    (directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
    argv = [
        tool("prometheus"),
        f"--config.file={directory}/prometheus.yaml",
        f"--storage.tsdb.path={directory}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    return Process("Prometheus", argv, directory / "prometheus.log")


def shipped_queries():
    dashboard = json.loads((CONFIG / "grafana/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"]:
        queries += re.findall(r"label_values\((.*), \w+\)", variable["query"])
    (group,) = yaml.safe_load((CONFIG / "prometheus/alerts.yaml").read_text())["groups"]
    # A healthy picker passes no threshold, so this takes what each alert compares with its own.
    queries += [re.fullmatch(r"(?s)(.*) (?:>|==) [\d.]+\s*", rule["expr"])[1] for rule in group["rules"]]
    variables = {"$__rate_interval": "5m", "$namespace": ".*", "$job": "epp"}
    return {re.sub(r"\$\w+", lambda name: variables[name[0]], query) for query in queries}


def send_traffic(rig):
    body = {"model": "chat", "prompt": "SECRET " * 200, "max_tokens": 3, "stream": True}
    body["stream_options"] = {"include_usage": True}
    for rig.server.status in (500, 200):
        assert rig.envoy.client.post("/v1/completions", json=body).status_code == rig.server.status


def test_every_query_of_the_dashboard_and_the_alerts_returns_data(rig, tmp_path):
    port, empty = free_port(), shipped_queries()
    assert len(empty) > 40
    rig.server.cached_tokens = 16

    def has_data(query):
        reply = rig.picker.client.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}).json()
        assert reply["status"] == "success", (query, reply)
        return any(math.isfinite(float(series["value"][1])) for series in reply["data"]["result"])

    def all_answered():
        send_traffic(rig)
        empty.difference_update([query for query in empty if has_data(query)])
        return not empty

    with (
        Valkey() as store,
        # One picker cannot both elect a leader and share its state.
        Picker("--endpoints", rig.server.address, "--shared-state-url", store.url) as sharing,
        start_prometheus(rig, [rig.picker, sharing], port, tmp_path) as prometheus,
    ):
        prometheus.wait_until(lambda: answers(port, "/-/ready"))
        until(lambda: has_data("up == 1"), "a scrape")
        until(all_answered, empty)
        assert not has_data("epp_no_such_series")


def test_an_empty_pool_lists_its_models_raises_no_alert_and_is_woken_by_a_request(rig, tmp_path):
    (group,) = yaml.safe_load((CONFIG / "prometheus/alerts.yaml").read_text())["groups"]
    (trigger,) = yaml.safe_load((CONFIG / "autoscaling/keda.yaml").read_text())["spec"]["triggers"]
    demand = trigger["metadata"]["query"].replace('namespace="default", name="vllm"', 'name="default"')
    port, servers = free_port(), tmp_path / "servers.yaml"

    def values(query):
        reply = rig.picker.client.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}).json()
        return [float(series["value"][1]) for series in reply["data"]["result"]]

    def alerts():
        # These two depend on how busy the machine is.
        rules = [rule for rule in group["rules"] if rule["alert"] not in ("EppLoopLag", "EppCpuSaturated")]
        return [rule["alert"] for rule in rules if values(rule["expr"])]

    with ExitStack() as stack:
        server = stack.enter_context(ModelServer())
        server.models, server.api_key = ["private"], "key"
        servers.write_text(f"endpoints: [{{name: a, address: {server.host}, port: {server.port}}}]")
        picker = stack.enter_context(Picker("--endpoints-file", servers, env={"MODEL_SERVER_API_KEY": "key"}))
        client = stack.enter_context(Envoy(picker)).client
        until(lambda: picker.pool()["endpoints"][0]["models"], "the list")
        servers.write_text("endpoints: []")
        until(lambda: not picker.pool()["endpoints"], "an empty pool")
        prometheus = stack.enter_context(start_prometheus(rig, [picker], port, tmp_path))
        prometheus.wait_until(lambda: answers(port, "/-/ready"))

        listed = client.get("/v1/models", headers={"authorization": "Bearer key"})
        assert [entry["id"] for entry in listed.json()["data"]] == ["private"]
        assert client.get("/v1/models").status_code == 503
        until(lambda: values(demand) == [0], "a scrape")
        assert alerts() == []

        assert client.post("/v1/completions", json={"model": "private", "prompt": "hi"}).status_code == 503
        until(lambda: values(demand)[0] > float(trigger["metadata"]["activationThreshold"]), "the demand")
        assert "EppNoEndpoints" in alerts()


def test_the_documented_series_are_those_exported(rig):
    send_traffic(rig)
    until(lambda: rig.picker.metrics(rig.token).value("inference_pool_ready_pods"), "a scrape")
    exported = re.findall(r"# TYPE ((?:epp|inference|llm_d)_\w+)", rig.picker.metrics(rig.token).text)
    documented = set(re.findall(r"`(\w+)`", (CONFIG.parent / "docs/metrics.md").read_text()))
    prefixes = r"^(inference_(objective|model|pool|extension)|llm_d_epp)_"
    assert [name for name in exported if not {name, re.sub(prefixes, "", name)} & documented] == []
    # This picker does not use these features. The test of the metrics table covers their series.
    unused = "sharing_|trace_|shadow_|canary_|kv_events_|slo_requests|endpoint_draining"
    expected = {name for name in documented if re.match(rf"epp_(?!{unused}|plugin_$|$)", name)}
    assert expected - set(exported) == set()


def test_logs_are_json_with_request_ids_and_no_prompt_or_token(rig):
    body = {"model": "chat", "prompt": "SECRET"}
    assert rig.envoy.client.post("/v1/completions", json=body, headers={"authorization": "SECRET"}).is_success
    rig.picker.metrics(rig.token)
    text = until(lambda: "request ended" in (log := rig.picker.log()) and log)
    lines = [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]
    routed = [line for line in lines if line["msg"] == "request routed"][-1]
    assert (routed["endpoint"], routed["target_model"]) == ("server-rank-0", "chat-v2")
    assert routed["request_id"]
    assert "SECRET" not in text
    assert rig.token not in text


def test_only_an_allowed_account_reads_metrics_and_doubt_means_no(rig):
    def status(token):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return rig.picker.client.get(rig.picker.metrics_url, headers=headers).status_code

    nobody = rig.namespace.service_account("nobody")
    assert [status(token) for token in (None, "not-a-token", nobody, rig.token)] == [401, 401, 403, 200]
    try:
        rig.namespace.service_account("epp", [*PICKER_RULES, *LEASE_RULES])
        until(lambda: status(rig.namespace.token("prometheus")) == 503, "reviews to be forbidden")
        until(lambda: "cannot check a token" in rig.picker.log(), "the warning")
    finally:
        rig.namespace.service_account("epp", [*PICKER_RULES, *LEASE_RULES], REVIEW_RULES)
    until(lambda: status(rig.namespace.token("prometheus")) == 200, "reviews to work again")
