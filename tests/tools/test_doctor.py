"""Each finding about the cluster and the model servers, caused on a real API server."""

import json
import re

import pytest

from epp.cli import main
from epp.tools.testbed.cluster import (
    ALPHA,
    CRDS,
    PICKER_RULES,
    REVIEW_RULES,
    V1,
    load_yaml,
    loopback_ip,
    rule,
)
from epp.tools.testbed.wait import until
from tests.support.doctor import Report
from tests.support.stack import ModelServer, free_port

LABELS = {"app": "vllm"}


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "/nonexistent")


@pytest.fixture
def server(namespace):
    """The one pod of a healthy pool."""
    with ModelServer(loopback_ip()) as server:
        server.models = ["base", "lora"]
        namespace.pod("vllm-0", server.host, LABELS)
        namespace.pool("pool", LABELS, [server.port])
        yield server


@pytest.fixture
def doctor(cluster, namespace):
    def run(*flags, source=("--pool-name", "pool"), kubeconfig=cluster.kubeconfig):
        return Report(*source, "--pool-namespace", namespace.name, "--kubeconfig", kubeconfig, *flags)

    return run


def test_a_healthy_pool_passes_every_check(namespace, server, doctor):
    namespace.model("chat", "pool", "chat", {"base": 9, "lora": 1})
    namespace.rewrite("alias", "pool", {"old": {"base": 1, "retired": None}})
    namespace.objective("gold", "pool", 1)
    namespace.service_account("epp", PICKER_RULES, REVIEW_RULES)
    report = doctor(kubeconfig=namespace.kubeconfig("epp"))
    assert report.troubles == []
    passed = {f["check"] for f in report.findings if f["level"] == "ok"}
    assert passed == {"crds", "pool", "selector", "pool-ref", "rbac", "ports", "metrics", "targets"}
    assert report.text().endswith("0 faults, 0 warnings, 1 skipped.\n")


def test_missing_crds(cluster, server, doctor):
    crds = {crd["metadata"]["name"]: crd for crd in load_yaml(*CRDS)}
    gone = [crds[f"inferencepools.{ALPHA}"], crds[f"inferencemodels.{ALPHA}"]]
    try:
        cluster.remove_crds(gone)
        report = until(lambda: (r := doctor("--pool-group", ALPHA)).said("fault", "crds") and r, "discovery")
        assert report.troubles == [("fault", "crds")]
        assert f"--pool-group={V1}" in report.said("fault", "crds")
        report = until(lambda: (r := doctor()).said("skipped", "crds") and r, "discovery")
        assert report.troubles == []
    finally:
        cluster.install_crds(gone)
    until(lambda: not doctor().said("skipped", "crds"), "discovery")


def test_a_missing_pool(server, doctor):
    report = doctor(source=["--pool-name=poll"])
    assert report.troubles == [("fault", "pool")]
    assert f"The namespace has: pool (in {V1})" in report.said("fault", "pool")


def test_each_missing_permission_comes_with_the_rule_that_mends_it(cluster, namespace, server, doctor):
    namespace.model("chat", "pool", "base")
    rules = [rule("", "pods", verbs=["list"]), rule(V1, "inferencepools")]
    namespace.service_account("epp", rules)
    # As from a laptop: the account is found through the Service that the pool names.
    spec = {"serviceAccountName": "epp", "containers": [{"name": "epp", "image": "none"}]}
    assert "--service-account" in doctor().said("skipped", "rbac")
    namespace.apply("v1", "Pod", "picker", {"labels": {"app": "epp"}}, spec=spec)
    namespace.apply("v1", "Service", "epp", spec={"selector": {"app": "epp"}, "ports": [{"port": 9002}]})
    flags = "-ha-enable-leader-election", "--ha-leader-label=leader"
    report = doctor(*flags)
    assert re.findall(r"may not (.*?), so", report.said("fault", "rbac")) == [
        "watch pods",
        f"list or watch inferencemodels.{ALPHA}",
        "create leases.coordination.k8s.io",
        "get or update leases.coordination.k8s.io",
        "patch pods",
        "create tokenreviews.authentication.k8s.io",
        "create subjectaccessreviews.authorization.k8s.io",
    ]
    assert "inferenceobjectives" in report.said("warning", "rbac")
    own = namespace.kubeconfig("epp")
    assert "may not watch pods" in doctor(kubeconfig=own).said("fault", "rbac")
    assert "may not ask" in doctor("--service-account=other", kubeconfig=own).said("skipped", "rbac")

    fixes = [f["fix"].partition(": ") for f in report.findings if f["check"] == "rbac"]
    rules += [json.loads(text) for where, _, text in fixes if "its Role" in where]
    namespace.service_account(
        "epp", rules, [json.loads(text) for where, _, text in fixes if "ClusterRole" in where]
    )
    until(lambda: doctor(*flags, "--service-account=epp").said("ok", "rbac"), "the fixes to work")


def test_an_account_that_may_read_nothing_is_told_so_and_not_that_the_pool_is_missing(
    namespace, server, doctor
):
    namespace.service_account("nobody")
    report = doctor(kubeconfig=namespace.kubeconfig("nobody"))
    assert {check for _, check in report.troubles} == {"rbac"}
    assert "may not list or watch inferencepools" in report.said("fault", "rbac")


def test_a_selector_that_matches_nothing(namespace, server, doctor):
    namespace.pool("pool", {"app": "vlm"}, [server.port])
    for source in (
        ["--pool-name=pool"],
        ["--endpoint-selector=app=vlm", f"--endpoint-target-ports={server.port}"],
    ):
        report = doctor(source=source)
        assert report.troubles == [("fault", "selector")]
        assert re.search(r"matches app=vlm.*have app=vllm \(1\)", report.said("fault", "selector"))


def test_pods_that_give_no_endpoint(namespace, server, doctor):
    namespace.pod("vllm-1", loopback_ip(), LABELS, ready=False)
    assert doctor().troubles == [("warning", "pods")]
    namespace.pod("vllm-0", server.host, LABELS, annotations={"llm-d.ai/active-ports": "1"})
    assert "active-ports" in doctor().said("fault", "pods")
    namespace.pod("vllm-0", server.host, LABELS, annotations={"epp/drain": "true"})
    assert "Draining, and so given no traffic: vllm-0" in doctor().said("fault", "pods")
    namespace.set_pod_status("vllm-0", server.host, ready=False)
    assert "Not ready, and so given no traffic: vllm-0, vllm-1" in doctor().said("fault", "pods")


def test_a_port_that_does_not_answer(namespace, server, doctor):
    namespace.pool("pool", LABELS, [server.port, closed := free_port()])
    # Metrics that are on a port of their own must not hide it.
    for flags in ([], [f"--model-server-metrics-port={server.port}"]):
        report = doctor(*flags)
        assert report.troubles == [("fault", "ports")]
        assert f"No answer from vllm-0-rank-1 ({server.host}:{closed}): " in report.said("fault", "ports")
    server.stop()
    assert "port-forward" in doctor().said("fault", "ports")


@pytest.mark.parametrize(
    ("page", "level", "check", "words"),
    [
        (404, "fault", "metrics-missing", "/metrics answered 404"),
        (404, "fault", "metrics-missing", "trtllm-serve: return_perf_metrics: true"),
        ("[]", "fault", "metrics-unrecognised", "trtllm-serve needs return_perf_metrics: true"),
        ("go_goroutines 12\n", "fault", "metrics-unrecognised", "engineConfigs"),
        (
            "vllm:num_requests_running 0\n",
            "warning",
            "metrics-missing",
            "lack waiting requests, KV cache use",
        ),
    ],
)
def test_metrics_that_are_missing_or_unrecognised(server, doctor, page, level, check, words):
    server.metrics_page = page
    report = doctor()
    assert report.troubles == [(level, check)]
    assert words in report.said(level, check)


def test_rules_that_point_at_another_pool(namespace, server, doctor):
    namespace.pool("other", {"app": "other"}, [server.port])
    namespace.model("theirs", "other", "unserved")
    report = doctor()
    assert report.troubles == [("warning", "pool-ref")]
    assert "InferenceModel theirs points at another pool, other" in report.said("warning", "pool-ref")

    namespace.model("typo", "poll", "base")
    reference = {"poolRef": {"name": "pool", "group": ALPHA}}
    namespace.apply(f"{ALPHA}/v1alpha2", "InferenceObjective", "old", spec=reference)
    said = doctor().said("fault", "pool-ref")
    assert re.search(r"InferenceModel typo points at a pool that does not exist.*poolRef.name to pool", said)
    assert re.search(rf"InferenceObjective old .*poolRef.group to {V1}", said)


def test_a_target_that_no_pod_serves(namespace, server, doctor, monkeypatch):
    namespace.model("chat", "pool", "chat", {"base": 1, "lora-v2": 1})
    namespace.rewrite("alias", "pool", {"old": {"gone": None}})
    report = doctor()
    assert report.troubles == [("fault", "targets")] * 2
    assert re.search(r"chat sends requests to lora-v2.*serve base, lora", report.said("fault", "targets"))

    server.api_key = "key"
    assert "MODEL_SERVER_API_KEY" in doctor().said("skipped", "targets")
    monkeypatch.setenv("MODEL_SERVER_API_KEY", "key")
    assert doctor().troubles == report.troubles


def test_an_api_server_that_is_away_or_refuses_us(cluster, doctor):
    away = cluster.write_kubeconfig(cluster.token, server=f"https://127.0.0.1:{free_port()}")
    for kubeconfig, words in ((away, "cannot reach"), (cluster.write_kubeconfig("wrong"), "HTTP 401")):
        report = doctor(kubeconfig=kubeconfig)
        assert report.troubles == [("fault", "cluster")]
        assert words in report.said("fault", "cluster")


def test_without_a_cluster(tmp_path):
    with ModelServer() as server:
        assert Report("--endpoints", server.address).troubles == []
        assert Report("--endpoints", server.address, port=free_port()).troubles == [("fault", "picker")]
        listed = tmp_path / "endpoints.yaml"
        listed.write_text(f"endpoints: [{{name: a, address: {server.host}, port: {free_port()}}}]")
        config = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\ndataLayer: {discovery: {pluginRef: f}}\n"
        config += f"plugins: [{{name: f, type: file-discovery, parameters: {{path: {listed}}}}}]"
        assert "No answer from a " in Report("--config-text", config).said("fault", "ports")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "nothing says what to check"),
        (["--pool-nam=x"], "did you mean --pool-name"),
        (["--pool-name=x"], "found no Kubernetes cluster"),
        (["--bypass-after=5"], "--bypass-after: '5' is not a duration"),
        (["--endpoint-selector=a b", "--endpoint-target-ports=1"], "--endpoint-selector: "),
    ],
)
def test_a_mistake_in_the_command_is_not_a_finding(flags, complaint, capsys):
    assert main(["doctor", "--admin-port=0", *flags]) == 2
    assert complaint in capsys.readouterr().err
