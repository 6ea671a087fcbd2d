"""The chart on a real API server, and its pods' programs run as the chart says."""

import base64
import signal
from contextlib import ExitStack

import psutil
import pytest
import redis

from epp.tools.testbed.cluster import CRDS, load_yaml, loopback_ip, path_of
from epp.tools.testbed.replies import output_text
from epp.tools.testbed.wait import until
from tests.support.chart import SELECTED, SERVERS, Release, foreign_crds, render, wait_for_endpoints
from tests.support.stack import Envoy, ModelServers, free_port

RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
CONFINED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
BODY = {"model": "chat", "prompt": "Hello", "max_tokens": 3}
EVERYTHING = SELECTED | {
    "ext.replicas": 2,
    "ext.monitoring.prometheus.enabled": True,
    "inferencePool.targetPorts": [{"number": 8000}, {"number": 8001}],
    "inferenceObjectives": [{"name": "batch", "priority": -1}],
    "inferenceModels": [{"name": "chat", "criticality": "Critical", "targetModels": [{"name": "chat-v2"}]}],
    "experimentalHttpRoute": {"enabled": True, "baseModel": "qwen"},
    "networkPolicy.enabled": True,
}
CONFIG = """\
apiVersion: inference.networking.x-k8s.io/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: header-based-testing-filter
- type: queue-scorer
"""


@pytest.fixture
def namespace(cluster):
    cluster.install_crds(foreign_crds())
    return cluster.namespace(RESTRICTED)


@pytest.fixture
def servers(namespace):
    """Two pods with two ports each."""
    hosts = [loopback_ip(), loopback_ip()]
    with ModelServers(hosts=hosts, ports=[free_port(), free_port()]) as servers:
        spec = {"containers": [{"name": "server", "image": "none", "securityContext": CONFINED}]}
        for i, host in enumerate(hosts):
            namespace.apply("v1", "Pod", f"vllm-{i}", {"labels": SERVERS}, spec=spec)
            namespace.set_pod_status(f"vllm-{i}", host)
        servers.ports = sorted({server.port for server in servers})
        yield servers


def hold(servers):
    """Streams stop after their first token, until this is closed."""
    holding = ExitStack()
    for server in servers:
        holding.enter_context(server.hold())
    return holding


def test_install_upgrade_through_each_provider_and_uninstall(cluster, namespace):
    release = Release(namespace, EVERYTHING)
    assert "PodSecurity" not in release.warnings
    release.create_pod("aaaaa")
    first = release.live("apps/v1", "Deployment", "pool-epp")
    common = release.kinds
    assert common >= {"HTTPRoute", "ServiceMonitor", "NetworkPolicy", "InferenceModel", "InferenceObjective"}

    release.upgrade({"provider.name": "istio"})
    assert release.kinds - common == {"DestinationRule"}
    rule = release.live("networking.istio.io/v1", "DestinationRule", "pool-epp")["spec"]
    assert rule["host"] == f"pool-epp.{namespace.name}.svc.cluster.local"
    assert rule["trafficPolicy"] == {"tls": {"mode": "SIMPLE", "insecureSkipVerify": True}}
    assert release.live("apps/v1", "Deployment", "pool-epp")["spec"] == first["spec"]

    release.upgrade({"provider.name": "gke", "provider.gke.autopilot": True})
    assert release.kinds ^ common == {
        "HealthCheckPolicy",
        "GCPBackendPolicy",
        "PodMonitoring",
        "ServiceMonitor",
    }
    assert "timeouts" not in release.one("HTTPRoute")["spec"]["rules"][0]
    assert (
        release.one("RoleBinding", "pool-epp-metrics-reader")["subjects"][0]["namespace"] == "gke-gmp-system"
    )

    release.helm("uninstall", "pool")
    for kind in ("ClusterRole", "ClusterRoleBinding"):
        assert namespace.name not in cluster.http.get(path_of("rbac.authorization.k8s.io/v1", kind)).text


def test_a_config_change_reaches_running_pods():
    before, after = (
        render(SELECTED | {"ext.pluginsCustomConfig": {"default-plugins.yaml": text}})
        for text in (CONFIG, CONFIG + "- type: random-picker\n")
    )
    assert before.one("ConfigMap") != after.one("ConfigMap")
    assert before.template == after.template
    # The kubelet never updates a file that is mounted by subPath.
    assert not any("subPath" in mount for mount in after.picker["volumeMounts"])


def test_upstreams_crds_accept_the_objects(cluster, namespace, shared):
    crds = shared / "upstream" / "crds"
    real = load_yaml(*(crds / "gie-v1.5.0").glob("*.yaml"), *(crds / "gie-v0.5.1").glob("*.yaml"))
    alpha = {"inferencePool.apiVersion": "inference.networking.x-k8s.io/v1alpha2"}
    grpc = {"inferencePool.modelServerProtocol": "grpc", "inferencePool.parser": "passthrough-parser"}
    objects = [
        item
        for values in (EVERYTHING | grpc, SELECTED | alpha)
        for item in render(values, namespace=namespace.name).objects
        if item["kind"].startswith("Inference")
    ]

    def status(item):
        path = path_of(item["apiVersion"], item["kind"], namespace.name)
        return cluster.http.post(path, json=item, params={"dryRun": "All", "fieldValidation": "Strict"})

    cluster.install_crds(real)
    try:
        assert len(objects) == 4
        for item in objects:
            misspelt = item | {"spec": item["spec"] | {"unknown": 1}}
            until(lambda bad=misspelt: status(bad).status_code == 400, "the real schema to apply")
            assert status(item).status_code == 201, status(item).text
    finally:
        cluster.install_crds(load_yaml(*CRDS))


def test_the_picker_may_patch_nothing_but_its_label(cluster, namespace, servers):
    release = Release(namespace, SELECTED)
    pod = release.create_pod("aaaaa")
    headers = {
        "authorization": f"Bearer {namespace.token('pool-epp')}",
        "content-type": "application/strategic-merge-patch+json",
    }

    def patch(name, changes):
        path = path_of("v1", "Pod", namespace.name, name)
        return cluster.http.patch(path, json=changes, headers=headers, params={"dryRun": "All"})

    label = {"metadata": {"labels": {"pool-epp-leader": "true"}}}
    until(lambda: "only its own replicas" in patch("vllm-0", label).text, "the policy to take effect")
    assert patch(pod, label).is_success
    for changes in (
        {"spec": {"containers": [{"name": "epp", "image": "other"}]}},
        {"metadata": {"labels": {"app": "vllm"}}},
        {"metadata": {"labels": {"inferencepool": None}}},
        {"metadata": {"annotations": {"checksum/sidecar": "0"}}},
        {"metadata": {"finalizers": ["example.com/stay"]}},
    ):
        assert "only its leader label" in patch(pod, changes).text, changes


def test_behind_a_gateway(namespace, servers):
    values = {
        "inferencePool.targetPorts": [{"number": port} for port in servers.ports],
        "inferenceObjectives": [{"name": "batch", "priority": -1}],
        "inferenceModels": [{"name": "chat", "targetModels": [{"name": "chat-v2"}]}],
        "ext.pluginsConfigFile": "mine.yaml",
        "ext.pluginsCustomConfig": {"mine.yaml": CONFIG},
    }
    release = Release(namespace, SELECTED | values)
    pod = release.create_pod("aaaaa")
    with release.run_picker(pod) as picker, Envoy(picker, tls=True) as gateway:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert release.picker[probe]["grpc"]["port"] == picker.health_port
            picker.wait_ready(release.picker[probe]["grpc"]["service"])
        until(lambda: release.endpoints() == [pod], "the Service to select the pod")
        wait_for_endpoints(picker, 4)
        until(lambda: picker.pool()["objectives"] == {"batch": -1} and picker.pool()["models"], "the objects")
        assert "forbidden" not in {watch["state"] for watch in picker.pool()["watches"]}

        for server in servers:
            wanted = {"test-epp-endpoint-selection": server.address}
            reply = gateway.client.post("/v1/completions", json=BODY, headers=wanted)
            assert servers.served(reply) is server
            assert server.requests[-1].json()["model"] == "chat-v2"

        metrics = picker.metrics(namespace.token("pool-epp-metrics-reader"))
        assert metrics.value("inference_objective_request_total") == 4
        assert picker.client.get(picker.metrics_url).status_code == 401


def test_active_replicas_with_the_bundled_store(namespace, servers, tmp_path):
    values = {"inferencePool.targetPorts": [{"number": port} for port in servers.ports]}
    release = Release(namespace, SELECTED | values | {"ext.sharedState.enabled": True})
    assert "PodSecurity" not in release.warnings
    secret = release.live("v1", "Secret", "pool-epp-valkey")["data"]
    store = release.one("Deployment", "pool-epp-valkey")

    release.upgrade({"ext.autoscaling.enabled": True})
    assert release.live("v1", "Secret", "pool-epp-valkey")["data"] == secret
    assert release.one("Deployment", "pool-epp-valkey") == store
    assert "replicas" not in release.deployment["spec"]
    scaler = release.live("autoscaling/v2", "HorizontalPodAutoscaler", "pool-epp")["spec"]
    assert scaler["metrics"][0]["containerResource"]["container"] == release.picker["name"]

    template = store["spec"]["template"]
    namespace.apply("v1", "Pod", "store", template["metadata"], spec=template["spec"])
    pods = [release.create_pod("aaaaa"), release.create_pod("bbbbb")]
    assert release.endpoints() == pods
    policy = release.one("NetworkPolicy")["spec"]
    assert policy["podSelector"]["matchLabels"] == template["metadata"]["labels"]
    assert policy["ingress"][0]["from"] == [{"podSelector": release.deployment["spec"]["selector"]}]
    assert release.flags["shared-state-url"] == "redis://pool-epp-valkey:6379"

    port, password = free_port(), base64.b64decode(secret["password"]).decode()
    here = f"--shared-state-url=redis://127.0.0.1:{port}"
    elsewhere = [f"--{name}-port={free_port()}" for name in ("grpc", "grpc-health", "metrics", "admin")]
    with (
        release.run_valkey(tmp_path, port) as valkey,
        release.run_picker(pods[0], here) as first,
        release.run_picker(pods[1], here, *elsewhere) as second,
        Envoy(first, tls=True) as gateway,
    ):
        first.wait_ready("readiness")
        second.wait_ready("readiness")
        with hold(servers), gateway.client.stream("POST", "/v1/completions", json=BODY | {"stream": True}):
            until(lambda: sum(e["inflight"] for e in second.pool()["endpoints"]) == 1, "the other to know")
        with redis.Redis("127.0.0.1", port, protocol=2) as stranger, pytest.raises(redis.AuthenticationError):
            stranger.dbsize()
        shown = [
            first.log(),
            str(first.pool()),
            valkey.log(),
            *first.argv,
            *psutil.Process(valkey.pid).cmdline(),
        ]
        assert password not in str(shown)


def test_standalone_with_each_envoy_profile(namespace, servers, tmp_path):
    endpoints = {"createInferencePool": False, "endpointSelector": "app=vllm", "targetPorts": servers.ports}
    release = Release(namespace, {"ext.endpointsServer": endpoints})
    assert "PodSecurity" not in release.warnings
    pod = release.create_pod("aaaaa")
    token = namespace.token("pool-epp-metrics-reader")
    stream = BODY | {"stream": True, "stream_options": {"include_usage": True}}
    claims = {"x-gateway-inference-objective": "vip", "x-llm-d-model-name-rewrite": "secret"}

    def inflight():
        return sum(endpoint["inflight"] for endpoint in picker.pool()["endpoints"])

    def exercise(client):
        """Returns the model that a client with control headers reaches."""
        with hold(servers) as holding, client.stream("POST", "/v1/completions", json=stream) as reply:
            chunks = reply.iter_text()
            first = next(chunks)
            assert inflight() == 1
            holding.close()
            assert (first + "".join(chunks)).endswith("data: [DONE]\n\n")
        until(lambda: inflight() == 0, "the booking to end")
        reply = client.post("/v1/completions", json=BODY | {"prompt": "x" * 2_000_000}, headers=claims)
        assert reply.json()["choices"][0]["text"] == output_text(3)
        assert reply.headers["connection"] == "close"
        return servers.served(reply).requests[-1].json()["model"]

    # As in the pod, Envoy has to start without the picker.
    envoy, client = release.run_sidecar(tmp_path)
    with envoy, client, release.run_picker(pod) as picker:
        picker.wait_ready("readiness")
        until(lambda: release.endpoints() == [pod], "the Service to select the pod")
        wait_for_endpoints(picker, 4)
        assert exercise(client) == "secret"
        until(lambda: picker.metrics(token).value("inference_objective_output_tokens_sum") == 6, "usage")
        envoy.stop(0)

        before = release.template
        release.upgrade(
            {"ext.sidecar.envoy.responseBodies": False, "ext.sidecar.envoy.stripControlHeaders": True}
        )
        assert release.template != before and release.template["spec"] == before["spec"]
        envoy, client = release.run_sidecar(tmp_path)
        with envoy, client:
            assert exercise(client) == "chat"
            metrics = picker.metrics(token)
            assert metrics.value("inference_objective_request_total") == 4
            assert metrics.value("inference_objective_output_tokens_sum") == 6

            with hold(servers) as holding, client.stream("POST", "/v1/completions", json=stream) as reply:
                picker.signal(signal.SIGTERM)
                until(lambda: picker.health("readiness") == "NOT_SERVING", "the picker to turn unready")
                assert picker.health("liveness") == "SERVING"
                holding.close()
                assert reply.read().endswith(b"data: [DONE]\n\n")
