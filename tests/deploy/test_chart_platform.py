"""The settings that a platform asks of any chart, what GKE needs, and the notes after an install."""

import pytest
import yaml

from epp.cli import flags
from epp.discovery.leader import Timing
from tests.support.chart import CHART, SELECTED, foreign_crds, notes, render

PRODUCTION = [f"--values={CHART}/values-production.yaml"]
PUBLISHED = SELECTED | {"ext.image.registry": "localhost:5000"}
DIGEST = "sha256:" + "0" * 64
FALLBACKS = (CHART.parents[1] / "config/examples/fallbacks.yaml").read_text()
PLATFORM = """
fullnameOverride: picker
commonLabels: {team: ml}
global: {imageRegistry: "localhost:5000/mirror/"}
podDisruptionBudget: {minAvailable: 1}
inferencePool: {modelServers: {matchLabels: {app: vllm}}}
inferenceModelRewrites: [{name: canary, rules: [{targets: [{modelRewrite: chat-v2, weight: "10"}]}]}]
extraObjects:
  - {apiVersion: v1, kind: ConfigMap, metadata: {name: plain}, data: {text: "{{ $labels.pod }}"}}
  - "{apiVersion: v1, kind: ConfigMap, metadata: {name: {{ .Release.Name }}-extra}}"
inferenceExtension:
  image: {digest: "DIGEST"}
  sharedState: {enabled: true}
  sidecar: {enabled: true}
  minReadySeconds: 10
  service: {type: LoadBalancer, annotations: {internal: "true"}, loadBalancerSourceRanges: [127.0.0.0/8]}
  serviceAccount: {annotations: {role: reader}}
  initContainers: [{name: first, image: first}]
  extraContainers: [{name: beside, image: beside}]
  livenessProbe: {periodSeconds: 30}
  startupProbe: {tcpSocket: {port: 9002}}
  topologySpreadConstraints: [{topologyKey: zone, whenUnsatisfiable: DoNotSchedule}]
  monitoring:
    prometheus:
      enabled: true
      extraLabels: {release: prom}
      relabelings: [{targetLabel: pool, replacement: a}]
      metricRelabelings: [{action: labeldrop, regex: port}]
      rules: {enabled: true}
""".replace("DIGEST", DIGEST)


def test_each_setting_reaches_its_object():
    manifest = render(PLATFORM)
    store = manifest.one("Deployment", "picker-valkey")["spec"]["template"]
    assert manifest.one("InferencePool", "pool")["spec"]["endpointPickerRef"]["name"] == "picker"
    assert "pool-epp" not in manifest.text
    unlabelled = [
        item["metadata"].get("name")
        for item in [*manifest.objects, manifest.template, store]
        if item["metadata"].get("labels", {}).get("team") != "ml"
    ]
    assert unlabelled == ["plain", "pool-extra"]
    assert manifest.one("ConfigMap", "plain")["data"] == {"text": "{{ $labels.pod }}"}

    assert manifest.picker["image"].startswith("localhost:5000/mirror/epp:")
    assert manifest.picker["image"].endswith(f"@{DIGEST}")
    assert manifest.sidecar["image"].startswith("localhost:5000/mirror/envoyproxy/envoy:")
    assert store["spec"]["containers"][0]["image"].startswith("localhost:5000/mirror/valkey/")
    own = render(PLATFORM, options=["--set=inferenceExtension.image.registry=own.example"])
    assert own.picker["image"].startswith("own.example/epp:")

    containers = manifest.pod["initContainers"] + manifest.pod["containers"]
    assert [container["name"] for container in containers] == ["first", "envoy-sidecar", "epp", "beside"]
    liveness, startup = manifest.picker["livenessProbe"], manifest.picker["startupProbe"]
    assert (liveness["periodSeconds"], liveness["grpc"]["service"]) == (30, "liveness")
    assert startup.keys() & {"grpc", "tcpSocket"} == {"tcpSocket"}
    assert manifest.deployment["spec"]["minReadySeconds"] == 10
    selector = manifest.deployment["spec"]["selector"]
    assert manifest.pod["topologySpreadConstraints"] == [
        {"topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule", "maxSkew": 1, "labelSelector": selector}
    ]

    service = manifest.one("Service", "picker")
    assert (service["spec"]["type"], service["metadata"]["annotations"]) == (
        "LoadBalancer",
        {"internal": "true"},
    )
    assert manifest.one("ServiceAccount", "picker")["metadata"]["annotations"] == {"role": "reader"}
    budget = manifest.one("PodDisruptionBudget")["spec"]
    assert (budget["minAvailable"], budget.get("maxUnavailable")) == (1, None)
    (rule,) = manifest.one("InferenceModelRewrite")["spec"]["rules"]
    assert rule == {"targets": [{"modelRewrite": "chat-v2", "weight": 10}]}

    (scrape,) = manifest.one("ServiceMonitor")["spec"]["endpoints"]
    assert (scrape["relabelings"][0]["targetLabel"], scrape["metricRelabelings"][0]["regex"]) == (
        "pool",
        "port",
    )
    alerts = manifest.one("PrometheusRule")
    assert alerts["spec"] == yaml.safe_load((CHART.parents[1] / "config/prometheus/alerts.yaml").read_text())
    assert alerts["metadata"]["labels"]["release"] == "prom"


def test_the_api_server_accepts_them_and_the_production_values(cluster):
    cluster.install_crds(foreign_crds())
    for values, options, standard in ((PLATFORM, (), "baseline"), (PUBLISHED, PRODUCTION, "restricted")):
        namespace = cluster.namespace({"pod-security.kubernetes.io/warn": standard}).name
        release = render(values, namespace=namespace, options=options)
        strictly = ["--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        applied = cluster.kubectl("apply", "-n", namespace, *strictly, "-f", "-", input=release.text)
        assert len(applied.splitlines()) == len(release.objects)
    assert release.kinds >= {"PrometheusRule", "ServiceMonitor", "NetworkPolicy", "PodDisruptionBudget"}


@pytest.mark.parametrize(
    ("served", "expected"),
    [
        (["llm-d.ai"], "llm-d.ai"),
        (["llm-d.ai", "inference.networking.x-k8s.io"], "inference.networking.x-k8s.io"),
    ],
)
def test_objectives_and_rewrites_take_the_group_that_the_cluster_has(served, expected):
    kinds = ("InferenceObjective", "InferenceModelRewrite")
    rewrite = {"name": "canary", "rules": [{"targets": [{"modelRewrite": "chat-v2"}]}]}
    values = SELECTED | {"inferenceObjectives": [{"name": "batch"}], "inferenceModelRewrites": [rewrite]}
    options = [f"--api-versions={group}/v1alpha2/{kind}" for group in served for kind in kinds]
    manifest = render(values, options=options)
    assert {manifest.one(kind)["apiVersion"] for kind in kinds} == {f"{expected}/v1alpha2"}


def test_gke_can_check_the_picker_and_keeps_a_leaving_leader():
    values = PUBLISHED | {"provider.name": "gke", "networkPolicy.enabled": True, "ext.grpcHealthPort": 9103}
    manifest = render(values | {"experimentalHttpRoute.requestTimeout": "1h30s"})
    assert manifest.one("GCPBackendPolicy")["spec"]["default"]["timeoutSec"] == 3630
    policy = manifest.one("HealthCheckPolicy", "pool-epp")["spec"]
    assert policy["targetRef"] == {"group": "", "kind": "Service", "name": "pool-epp"}
    fixed = {"portSpecification": "USE_FIXED_PORT", "port": 9103}
    assert policy["default"]["config"]["grpcHealthCheck"] == fixed | {"grpcServiceName": "liveness"}
    settings = flags.parse(manifest.picker["args"], {})
    assert settings.ha_leader_overlap == 20
    assert settings.drain_timeout / 2 >= Timing().handover + settings.ha_leader_overlap + settings.drain_delay
    checks = manifest.one("NetworkPolicy")["spec"]["ingress"][-1]
    assert checks["ports"] == [{"port": 9103}] and all("ipBlock" in peer for peer in checks["from"])

    # With no leader to wait for, a replica that is stopping should be dropped.
    active = render(values | {"ext.sharedState.enabled": True}).one("HealthCheckPolicy", "pool-epp")
    assert active["spec"]["default"]["config"]["grpcHealthCheck"] == fixed


def config(text):
    return {"ext.pluginsCustomConfig": {"default-plugins.yaml": text}}


@pytest.mark.parametrize(
    ("values", "note"),
    [
        ({"ext.image.registry": ""}, "Set inferenceExtension.image.registry"),
        (config(FALLBACKS), "fallback list"),
        (
            config(FALLBACKS) | {"ext.sidecar": {"enabled": True, "image": "envoy:v1.33.2"}},
            "this sidecar answers",
        ),
        ({"ext.flags.config-text": '{"maxNumOfEndpoints": 12}', "provider.name": "gke"}, "fallback list"),
        ({"provider.name": "gke", "networkPolicy.enabled": True}, "proxy-only subnet"),
        ({"ext.sidecar": {"enabled": True, "image": "envoy:stable"}}, "retried on the same pod"),
        ({"ext.service.type": "NodePort"}, "has no authentication"),
        ({"podDisruptionBudget.minAvailable": 1}, "blocks node drains"),
        ({"ext.monitoring.prometheus.relabelings": [{}]}, "prometheus.relabelings has no effect until"),
        ({"provider.istio.destinationRule.host": "picker"}, "provider.istio has no effect until"),
        ({"ext.sidecar.args": ["-l"]}, "sidecar has no effect until"),
        ({"experimentalHttpRoute.requestTimeout": "1h"}, "experimentalHttpRoute has no effect until"),
    ],
)
def test_a_note_names_the_value_and_the_fix(values, note):
    assert note in notes(PUBLISHED | values)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ({}, PRODUCTION),
        (config(FALLBACKS) | {"provider.name": "istio"}, ()),
        (config(FALLBACKS) | {"ext.sidecar.enabled": True}, ()),
        (config("maxNumOfEndpoints: 1\n# maxNumOfEndpoints: 3"), ()),
        ({"ext.image": {"repository": "localhost:5000/epp"}}, ()),
    ],
)
def test_sound_values_get_no_such_note(values, options):
    text = notes(PUBLISHED | values, options)
    assert "WARNING" not in text and "no effect" not in text
