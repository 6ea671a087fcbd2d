"""What the chart renders for values written for upstream's charts, and what it refuses."""

import os
import subprocess

import pytest
import yaml

from epp import __version__
from epp.cli import flags
from epp.discovery.leader import Timing, lease_name
from epp.tools.testbed.envoy import find_envoy
from tests.support.chart import CHART, SELECTED, Refused, helm, render

STANDALONE = {
    "ext.endpointsServer": {
        "createInferencePool": False,
        "endpointSelector": "app=vllm,tier=a",
        "targetPorts": "8000,8001",
        "modelServerType": "sglang",
    }
}

SHARED = {"ext.sharedState.enabled": True}


def parsed(manifest):
    return flags.parse(manifest.picker["args"], {"NAMESPACE": "models", "POD_NAME": "pool-epp-5d9c7b-abcde"})


def test_defaults():
    helm("lint", "--strict", CHART, values=SELECTED)
    manifest = render(SELECTED)
    settings = parsed(manifest)
    assert manifest.picker["image"] == f"epp:{__version__}"
    assert (settings.config_file, settings.config_text) == (None, None)
    assert not settings.warnings and not settings.notes
    # The picker gives the hand-over half of the drain at most.
    assert settings.drain_timeout / 2 >= Timing().handover + settings.drain_delay
    assert settings.metrics_endpoint_auth and settings.secure_serving
    assert settings.admin_port == 9004
    assert manifest.one("InferencePool")["spec"]["targetPorts"] == [{"number": 8000}]
    assert manifest.sidecar is None
    assert manifest.picker["securityContext"]["readOnlyRootFilesystem"]
    (scratch,) = (m["name"] for m in manifest.picker["volumeMounts"] if m["mountPath"] == "/tmp")
    assert {"name": scratch, "emptyDir": {"medium": "Memory", "sizeLimit": "16Mi"}} in manifest.pod["volumes"]


@pytest.mark.parametrize(
    "given", [{"ext.drainTimeoutSeconds": "600"}, {"ext.flags.drain-timeout": "9.5m30s"}]
)
def test_the_grace_period_follows_the_drain_timeout(given):
    manifest = render(SELECTED | given)
    assert parsed(manifest).drain_timeout == 600 < manifest.pod["terminationGracePeriodSeconds"]


def test_scaling_changes_neither_the_pods_nor_the_service():
    one, three = (render(SELECTED | {"ext.replicas": count}) for count in (1, 3))
    assert [item for item in one.objects if item["kind"] != "Deployment"] == [
        item for item in three.objects if item["kind"] != "Deployment"
    ]
    assert one.template == three.template
    service, deployment = three.one("Service")["spec"], three.one("Deployment")["spec"]
    assert service["selector"] == {"inferencepool": "pool-epp", three.flags["ha-leader-label"]: "true"}
    assert service["publishNotReadyAddresses"]
    assert deployment["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert three.one("PodDisruptionBudget")["spec"]["maxUnavailable"] == 1
    assert lease_name("models", "pool") in str(three.one("Role")["rules"])


@pytest.mark.parametrize(
    "off", [{"ext.leaderElection.enabled": False}, {"ext.flags.ha-enable-leader-election": "0"}]
)
def test_without_election_the_picker_can_write_nothing(off):
    manifest = render(SELECTED | off)
    assert not parsed(manifest).ha_enable_leader_election
    assert {verb for rule in manifest.one("Role")["rules"] for verb in rule["verbs"]} == {
        "get",
        "list",
        "watch",
    }
    service = manifest.one("Service")["spec"]
    assert service["selector"] == {"inferencepool": "pool-epp"}
    assert "publishNotReadyAddresses" not in service


def test_shared_state_with_a_store_of_ones_own():
    own = {"url": "rediss://picker@store:6380/2", "passwordSecret": {"name": "login", "key": "secret"}}
    own |= {"enabled": True, "caSecret": {"name": "authority"}}
    manifest = render(SELECTED | {"ext.sharedState": own, "ext.replicas": 3})
    settings = parsed(manifest)
    assert (settings.shared_state_url, settings.ha_enable_leader_election) == (own["url"], False)
    assert str(settings.shared_state_password_file) == "/shared-state/password"
    assert str(settings.shared_state_ca_file) == "/shared-state/ca"
    assert [source["secret"] for source in manifest.pod["volumes"][-1]["projected"]["sources"]] == [
        {"name": "authority", "items": [{"key": "ca.crt", "path": "ca"}]},
        {"name": "login", "items": [{"key": "secret", "path": "password"}]},
    ]
    assert manifest.one("Service")["spec"]["selector"] == {"inferencepool": "pool-epp"}
    assert manifest.one("Deployment")["spec"]["replicas"] == 3
    assert not manifest.kinds & {"Secret", "NetworkPolicy", "ValidatingAdmissionPolicy"}
    assert "leases" not in str(manifest.one("Role")["rules"])

    blank = {"enabled": True, "url": "redis://[::1]", "passwordSecret": None, "caSecret": None}
    assert "/shared-state" not in render(SELECTED | {"ext.sharedState": blank}).text


def test_values_of_1_5_with_its_defects_mended():
    manifest = render("""
inferenceExtension:
  replicas: 2
  image: {registry: "localhost:5000", repository: team/epp, tag: 20260101, pullPolicy: Always}
  extProcPort: "9102"
  flags: {v: 4, secure-serving: false, max-request-bytes: 134217728, metric-names: [gie, llm-d], cert-path: ~}
  metricsDataSource: {scheme: https, path: /metrics, insecureSkipVerify: false}
  env: [{name: A, value: "1"}]
  tolerations: [{key: gpu, operator: Exists}]
  volumes: [{name: scratch, emptyDir: {}}]
  volumeMounts: [{name: scratch, mountPath: /tmp/}]
  monitoring:
    interval: 30s
    prometheus: {enabled: true, extraLabels: {release: prom}, auth: {enabled: false}}
  tracing: {enabled: false, otelExporterEndpoint: "http://localhost:4317", sampling: {samplerArg: "0.1"}}
  latencyPredictor: {enabled: false, predictionServers: {count: 1}}
  sidecar: {enabled: false}
inferencePool:
  modelServerType: trtllm-serve
  targetPorts: [{number: 8000}, {number: "8001"}]
  modelServers: {matchLabels: {llm-d.ai/inferenceServing: true, generation: 12345678}}
inferenceObjectives: [{name: batch, priority: -1}, {name: plain}]
inferenceModels: [{name: chat, targetModels: [{name: chat-v2, weight: "10"}]}]
provider:
  name: istio
  istio: {destinationRule: {trafficPolicy: {connectionPool: {tcp: {maxConnections: 9}}}}}
""")
    settings = parsed(manifest)
    assert (settings.secure_serving, settings.metrics_endpoint_auth, settings.v) == (False, False, 4)
    assert (settings.grpc_port, settings.max_request_bytes) == (9102, 1 << 27)
    assert settings.metric_names == ("gie", "llm-d")
    scrape = settings.scrape
    assert (scrape.scheme, scrape.path, scrape.insecure_skip_verify) == ("https", None, False)
    assert manifest.picker["image"] == "localhost:5000/team/epp:20260101"
    assert manifest.picker["env"][-1] == {"name": "A", "value": "1"}
    assert manifest.pod["tolerations"] == [{"key": "gpu", "operator": "Exists"}]
    assert [mount["mountPath"] for mount in manifest.picker["volumeMounts"]] == ["/config", "/tmp/"]
    pool = manifest.one("InferencePool")["spec"]
    assert pool["selector"]["matchLabels"] == {"llm-d.ai/inferenceServing": "true", "generation": "12345678"}
    assert pool["targetPorts"] == [{"number": 8000}, {"number": 8001}]
    assert pool["endpointPickerRef"]["port"] == {"number": 9102}
    assert manifest.one("InferenceObjective", "batch")["spec"]["priority"] == -1
    assert manifest.one("InferenceModel")["spec"]["targetModels"] == [{"name": "chat-v2", "weight": 10}]
    assert manifest.one("DestinationRule")["spec"]["trafficPolicy"] == {
        "connectionPool": {"tcp": {"maxConnections": 9}},
        "tls": {"mode": "DISABLE"},
    }
    monitor = manifest.one("ServiceMonitor")
    assert monitor["metadata"]["labels"]["release"] == "prom"
    assert monitor["spec"]["endpoints"] == [{"port": "http-metrics", "path": "/metrics", "interval": "30s"}]
    assert not manifest.kinds & {"ClusterRole", "Secret"}


def test_values_of_older_releases():
    manifest = render("""
inferenceExtension:
  image: {hub: "localhost:5000/team", name: picker, tag: v1}
  logVerbosity: 3
  enablePprof: false
  modelServerMetricsPath: /stats
  modelServerMetricsHttpsInsecureSkipVerify: false
  flags: [{name: refresh-metrics-interval, value: 100ms}]
  env: {SD_QUEUE_DEPTH_THRESHOLD: 9}
inferencePool:
  apiVersion: inference.networking.x-k8s.io/v1alpha2
  targetPortNumber: 8080
  modelServers: {matchLabels: {app: vllm}}
provider: {name: GKE}
gke: {monitoringSecret: {name: reader, namespace: default}}
""")
    settings = parsed(manifest)
    assert (settings.v, settings.pool_group) == (3, "inference.networking.x-k8s.io")
    scrape = settings.scrape
    assert (scrape.path, scrape.interval, scrape.insecure_skip_verify) == ("/stats", 0.1, False)
    assert manifest.picker["image"] == "localhost:5000/team/picker:v1"
    assert manifest.picker["env"][-1] == {"name": "SD_QUEUE_DEPTH_THRESHOLD", "value": "9"}
    pool = manifest.one("InferencePool")["spec"]
    assert (pool["selector"], pool["targetPortNumber"]) == ({"app": "vllm"}, 8080)
    check = manifest.one("HealthCheckPolicy", "pool")["spec"]["default"]["config"]["httpHealthCheck"]
    assert check == {"portSpecification": "USE_FIXED_PORT", "port": 8080, "requestPath": "/health"}
    assert "PodMonitoring" in manifest.kinds


def test_values_of_the_standalone_chart():
    manifest = render(STANDALONE | {"networkPolicy.enabled": True})
    settings = parsed(manifest)
    assert (settings.endpoint_selector, settings.endpoint_target_ports) == ("app=vllm,tier=a", (8000, 8001))
    assert "InferencePool" not in manifest.kinds
    assert "inferencepools" not in str(manifest.one("Role")["rules"])
    assert manifest.one("Deployment")["spec"]["selector"]["matchLabels"] == {"epp": "pool-epp"}
    # The kubelet stops such a container only after the picker has exited.
    assert manifest.sidecar["restartPolicy"] == "Always"
    traffic, _ = manifest.one("NetworkPolicy")["spec"]["ingress"]
    assert traffic["ports"] == [{"port": 8081}]


@pytest.mark.parametrize("extra", [[], [{"name": "zmq", "port": 5557}]])
def test_the_port_for_kv_events_opens_to_the_model_servers_when_asked(extra):
    asked = {"ext.flags.kv-events-listen-port": 5557, "ext.extraServicePorts": extra}
    manifest = render(SELECTED | asked | {"networkPolicy.enabled": True})
    assert parsed(manifest).kv_events_listen_port == 5557
    assert [port["port"] for port in manifest.one("Service")["spec"]["ports"]].count(5557) == 1
    assert manifest.one("NetworkPolicy")["spec"]["ingress"][-1] == {
        "from": [{"podSelector": manifest.one("InferencePool")["spec"]["selector"]}],
        "ports": [{"port": 5557}],
    }


def test_a_sidecar_spelt_out_as_upstream_does():
    sidecar = {
        "enabled": True,
        "command": "envoy",
        "args": ["--drain-time-s", 60, "-c", "/etc/envoy/envoy.yaml"],
        "configMap": {"data": {"envoy.yaml": "admin: {}\n"}},
        "volumes": [{"name": "config", "configMap": {"name": "envoy"}}],
    }
    http = {"name": "http", "port": 80, "targetPort": 8081}
    manifest = render(SELECTED | {"ext.sidecar": sidecar, "ext.extraServicePorts": [http]})
    assert manifest.one("ConfigMap", "envoy")["data"] == {"envoy.yaml": "admin: {}\n"}
    assert (manifest.sidecar["command"], manifest.sidecar["args"][1]) == (["envoy"], "60")
    assert "startupProbe" not in manifest.sidecar
    assert [v for v in manifest.pod["volumes"] if v["name"] == "config"] == sidecar["volumes"]
    assert [p for p in manifest.one("Service")["spec"]["ports"] if p["name"] == "http"] == [http]


def test_another_sidecar_gets_nothing_of_envoys():
    manifest = render(SELECTED | {"ext.sidecar": {"enabled": True, "name": "uds", "image": "tokenizer:1"}})
    assert not manifest.sidecar.keys() & {"command", "args", "ports", "readinessProbe", "volumeMounts"}
    assert len(manifest.one("Service")["spec"]["ports"]) == 2
    assert manifest.one("ConfigMap")["metadata"]["name"] == "pool-epp"


def test_envoy_accepts_the_config_for_grpc_servers_ipv6_and_plain_text():
    grpc = {"inferencePool.modelServerProtocol": "grpc"}
    sidecar = {"ext.sidecar": {"enabled": True, "envoy": {"address": "::"}}, "ext.flags.secure-serving": "F"}
    manifest = render(SELECTED | grpc | sidecar)
    assert manifest.one("InferencePool")["spec"]["appProtocol"] == "kubernetes.io/h2c"
    text = manifest.one("ConfigMap", "pool-epp-sidecar")["data"]["envoy.yaml"]
    *_, servers, picker, _ = yaml.safe_load(text)["static_resources"]["clusters"]
    assert "http2_protocol_options" in str(servers)
    assert "transport_socket" not in picker
    command = [find_envoy(), "--mode", "validate", "--config-yaml", text, "--log-path", os.devnull]
    subprocess.run(command, check=True)


def test_keys_left_blank_mean_empty():
    blank = ["pluginsCustomConfig", "flags", "env", "volumes", "podLabels", "podAnnotations", "tracing"]
    blank += ["endpointsServer", "sidecar.args", "sidecar.configMap", "monitoring.prometheus.extraLabels"]
    blank += ["sharedState", "autoscaling", "service", "serviceAccount", "initContainers", "livenessProbe"]
    blank += ["topologySpreadConstraints", "monitoring.provider", "monitoring.prometheus.rules"]
    values = SELECTED | {"ext.sidecar.enabled": True, "ext.monitoring.prometheus.enabled": True}
    values |= {"provider.name": "istio"}
    nulls = dict.fromkeys(
        [
            "istio",
            "router",
            "global",
            "commonLabels",
            "provider.istio",
            "inferencePool.targetPorts",
            *(f"ext.{k}" for k in blank),
        ]
    )
    assert render(values | nulls).objects == render(values).objects


def test_text_stays_text():
    text = 'a: "b"\n# {{ .Values }} \\n <&> é'
    manifest = render(SELECTED | {"ext.flags.config-text": text}, release="x" * 53, namespace="123")
    assert manifest.flags["config-text"] == text
    assert manifest.one("Service")["metadata"]["name"] == "x" * 40 + "-epp"
    assert {item["metadata"].get("namespace") for item in manifest.objects} == {"123", None}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"inferencePool.modelServers.matchLabels": {}}, "matchLabels is required"),
        ({"ext.image.repository": "gateway-api-inference-extension/epp"}, "is the Go picker"),
        ({"ext.pluginsConfigFile": "plugins-v2.yaml"}, "plugins-v2.yaml is not a key"),
        ({"inferencePool.parser": "vllmgrpc-parser"}, "pluginsCustomConfig"),
        ({"inferencePool.parser": "passthrough-parser"}, "pluginsCustomConfig"),
        ({"ext.endpointsServer.createInferencePool": False}, "endpointSelector is required"),
        (STANDALONE | {"inferenceObjectives": [{"name": "a"}]}, "refer to an InferencePool"),
        ({"ext.image.hub": "old", "ext.image.registry": "new"}, "both hub and registry"),
        ({"ext.flags.secureServing": False}, "write secure-serving"),
        ({"ext.flags.pool-namespace": "other"}, "only its own namespace"),
        ({"ext.flags.metrics-cert-dir": "/c", "ext.monitoring.prometheus.enabled": True}, "scrape over HTTP"),
        ({"ext.flags.drain-timeout": "soon"}, "drain-timeout must be a duration"),
        ({"ext.resources.requests.memory": "8Gi"}, "8Gi, is above the limit of 2Gi"),
        ({"ext.resources.limits.cpu": "500m"}, "cpu, 1, is above the limit of 500m"),
        ({"ext.service.externalTrafficPolicy": "Local"}, "externalTrafficPolicy needs type LoadBalancer"),
        ({"ext.livenessProbe.periodSecond": 5}, "'periodSecond' not allowed"),
        ({"ext.image.digest": "abc"}, "image/digest"),
        ({"ext.sidecar.envoy.responseBodies": False}, "sidecar.enabled"),
        ({"ext.monitoring": None}, "missing property 'monitoring'"),
        ({"ext.replica": 2}, "'replica' not allowed"),
        ({"provider.name": "itsio"}, "provider/name"),
        ({"inferencePool.targetPorts": [{"number": 70000}]}, "targetPorts/0/number"),
        ({"networkPolicy.trafficFrom": []}, "trafficFrom"),
        (SHARED | {"ext.sharedState.url": "redis://:hunter2@store"}, "(?s)^(?!.*hunter2).*passwordSecret"),
        (SHARED | {"ext.sharedState.url": "redis://me@store"}, "names a user"),
        (SHARED | {"ext.sharedState.caSecret.name": "ca"}, "rediss://"),
        (SHARED | {"ext.flags.ha-enable-leader-election": True}, "every replica is active"),
        ({"ext.flags.shared-state-url": "redis://store"}, "sharedState.enabled"),
        ({"ext.autoscaling.enabled": True}, "needs inferenceExtension.sharedState"),
        (SHARED | {"ext.autoscaling": {"enabled": True, "minReplicas": 9}}, "above maxReplicas"),
        ({"ext.autoscaling.targetCpu": 60}, "targetCpu"),
    ],
)
def test_refusals_name_the_value(values, complaint):
    with pytest.raises(Refused, match=complaint):
        render(SELECTED | values)


def test_the_request_log_goes_to_standard_output():
    args = render(SELECTED | {"ext.requestLog": True}).picker["args"]
    assert str(flags.parse(args, {}).request_log) == "-"


def test_tracing_takes_upstreams_values():
    tracing = {"enabled": True, "otelExporterEndpoint": "http://localhost:1", "sampling": {"samplerArg": 0.5}}
    manifest = render(SELECTED | {"ext.tracing": tracing})
    environ = {item["name"]: item.get("value", "") for item in manifest.picker["env"]}
    settings = flags.parse(manifest.picker["args"], environ)
    assert (settings.tracing, settings.notes, environ["OTEL_TRACES_EXPORTER"]) == (True, (), "otlp")
    assert (environ["OTEL_EXPORTER_OTLP_ENDPOINT"], environ["OTEL_TRACES_SAMPLER_ARG"]) == (
        "http://localhost:1",
        "0.5",
    )
