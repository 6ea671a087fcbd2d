"""The chart with values written for llm-d's charts."""

import os
import subprocess

import pytest
import yaml

from epp.cli import flags, main
from epp.testkit import Pool
from epp.tools.testbed.envoy import find_envoy
from tests.support.chart import SELECTED, SERVERS, Refused, notes, render

ROUTER = {"router.modelServers.matchLabels": SERVERS, "router.epp.image.registry": "localhost:5000"}
STANDALONE = ROUTER | {"router.inferencePool.create": False}

# Calls each of the templates that llm-d's chart offers to an envoy.yaml.
ENVOY_TEMPLATE = """\
node: {id: "fails open {{ include "llm-d-router.proxy.failOpen" . }}"}
static_resources:
  clusters:
    - name: picker
      type: {{ include "llm-d-router.proxy.extProcClusterType" . }}
{{ include "llm-d-router.proxy.envoyExtProcTransportSocket" . | indent 6 }}
      health_checks:
        - timeout: 1s
          interval: 1s
          healthy_threshold: 1
          unhealthy_threshold: 1
          tcp_health_check: {}
{{ include "llm-d-router.proxy.envoyExtProcTLSOptions" . | indent 10 }}
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address:
                      address: {{ include "llm-d-router.proxy.extProcHost" . }}
                      port_value: 9002
"""


def test_they_render_what_the_same_values_in_gies_names_do():
    both = {
        "replicas": 2,
        "image": {"registry": "localhost:5000", "tag": "7"},
        "extProcPort": 9102,
        "env": [{"name": "A", "value": "1"}],
        "resources": {"requests": {"memory": "8Gi"}, "limits": None},
        "metricsDataSource": {"insecureSkipVerify": False},
        "podAnnotations": {"team": "ml"},
        "nodeSelector": {"pool": "cpu"},
        "pluginsConfigFile": "mine.yaml",
        "pluginsCustomConfig": {"mine.yaml": "text"},
    }
    lifted = {
        "metricsPort": 9190,
        "extraServicePorts": [{"name": "events", "port": 5557}],
        "monitoring": {"interval": "30s", "prometheus": {"enabled": True, "auth": {"enabled": False}}},
        "tracing": {"enabled": True, "sampling": {"samplerArg": "0.5"}},
    }
    rules = {"inferenceObjectives": [{"name": "batch", "priority": -1}], "clusterDomain": "corp.example"}
    route = {"inferenceGatewayName": "edge", "baseModel": "qwen", "headerMatches": {"x-tier": 1}}
    ports = [{"number": 8200}, {"number": 8201}]
    router = {
        "epp": both | {"grpcHealthPort": 9103, "flags": {"v": 2}},
        "modelServers": {"matchLabels": SERVERS, "targetPorts": ports, "protocol": "http"},
        "inferencePool": {"create": True, "failureMode": "FailClose"},
    }
    theirs = render(
        {"router": router | lifted | rules, "httpRoute": route | {"create": True}, "provider.name": "istio"}
    )
    given = {"v": 2, "grpc-health-port": 9103, "metric-names": "gie,llm-d"}
    ours = render(
        {"ext": both | lifted | {"flags": given, "failureMode": "FailClose"}, "provider.name": "istio"}
        | {"inferencePool.targetPorts": ports, "experimentalHttpRoute": route | {"enabled": True}}
        | SELECTED
        | rules
    )

    # llm-d's chart differs in its selector, its objectives' group, its Lease and one port's protocol.
    assert theirs.deployment["spec"]["selector"]["matchLabels"] == {"llm-d-router-gateway": "pool-epp"}
    assert theirs.one("InferenceObjective")["apiVersion"] == "llm-d.ai/v1alpha2"
    assert theirs.one("Role")["rules"].pop(-2)["resourceNames"] == ["epp-models-pool.llm-d.ai"]
    assert theirs.one("Service", "pool-epp")["spec"]["ports"][0].pop("appProtocol") == "kubernetes.io/h2c"
    text = yaml.safe_dump(theirs.objects).replace("llm-d-router-gateway", "inferencepool")
    assert (
        yaml.safe_load(text.replace("llm-d.ai/v1alpha2", "inference.networking.x-k8s.io/v1alpha2"))
        == ours.objects
    )

    assert theirs.picker["resources"] == {"requests": {"cpu": "1", "memory": "8Gi"}}
    assert theirs.one("DestinationRule")["spec"]["host"] == "pool-epp.models.svc.corp.example"
    (match,) = theirs.one("HTTPRoute")["spec"]["rules"][0]["matches"]
    assert {h["name"]: h["value"] for h in match["headers"]} == {
        "X-Gateway-Base-Model-Name": "qwen",
        "x-tier": "1",
    }


def test_with_no_pool_the_proxy_is_on():
    http = {"name": "http", "port": 80, "targetPort": 8081}
    values = STANDALONE | {
        "router.modelServers.matchLabels": {"app": "vllm", "llm-d.ai/inferenceServing": True},
        "router.modelServers.targetPorts": [{"number": 8000}, {"number": 8001}],
        "router.extraServicePorts": [http],
        "router.proxy": {"mode": "sidecar", "args": ["--concurrency", 8, "-c", "/etc/envoy/envoy.yaml"]},
        "router.epp.flags.metric-names": "llm-d",
    }
    manifest = render(values)
    settings = flags.parse(manifest.picker["args"], {})
    assert settings.endpoint_selector == "app=vllm,llm-d.ai/inferenceServing=true"
    assert (settings.endpoint_target_ports, settings.metric_names) == ((8000, 8001), ("llm-d",))
    assert manifest.deployment["spec"]["selector"]["matchLabels"] == {"llm-d-router-standalone": "pool-epp"}
    assert manifest.sidecar["args"][:2] == ["--concurrency", "8"] and "mode" not in manifest.sidecar
    assert manifest.one("Service")["spec"]["ports"][-1] == http
    assert render(STANDALONE | {"router.proxy.enabled": False}).sidecar is None


@pytest.mark.parametrize("tls", [True, False])
def test_an_envoy_config_written_as_llm_ds_template(tls):
    preset = {"name": "proxy", "configMap": {"name": "envoy", "data": {"envoy.yaml": ENVOY_TEMPLATE}}}
    proxy = {"failOpen": False, "presets": {"envoy": preset}}
    manifest = render(STANDALONE | {"router.proxy": proxy, "router.epp.flags.secure-serving": tls})
    text = manifest.one("ConfigMap", "envoy")["data"]["envoy.yaml"]
    assert manifest.sidecar["name"] == "proxy" and "fails open false" in text
    assert ("transport_socket" in text, "alpn_protocols" in text) == (tls, tls)
    command = [find_envoy(), "--mode", "validate", "--config-yaml", text, "--log-path", os.devnull]
    subprocess.run(command, check=True)


def test_the_policy_for_bodies_of_any_format(tmp_path, capsys):
    manifest = render(ROUTER | {"router.epp.pluginsConfigFile": "payload-agnostic.yaml"})
    assert manifest.flags["config-file"] == "/config/payload-agnostic.yaml"
    (tmp_path / "config").write_text(manifest.one("ConfigMap")["data"]["payload-agnostic.yaml"])
    assert main(["check-config", str(tmp_path / "config")]) == 0
    assert "session-affinity-scorer" in capsys.readouterr().out


def test_the_latency_predictors_switch_selects_its_plugins_and_starts_no_sidecar():
    values = ROUTER | {"router.latencyPredictor": {"enabled": True, "trainingServer": {"port": 8000}}}
    manifest = render(values)
    assert manifest.flags["config-file"] == "/config/default-plugins.yaml"
    assert len(manifest.one("Deployment")["spec"]["template"]["spec"]["containers"]) == 1
    sent = Pool(manifest.one("ConfigMap")["data"]["default-plugins.yaml"]).send()
    assert sent.endpoint and "latency-scorer" in sent.scores
    assert "no sidecar is started. Remove trainingServer." in notes(values)
    custom = values | {"router.epp.pluginsCustomConfig": {"default-plugins.yaml": "mine"}}
    assert render(custom).one("ConfigMap")["data"] == {"default-plugins.yaml": "mine"}
    assert "router.latencyPredictor.enabled has no effect on a custom config" in notes(custom)


def test_the_monitoring_provider_is_apart_from_the_gateways():
    monitoring = {"prometheus": {"enabled": True}, "provider": {"name": "gmp", "gmp": {"autopilot": True}}}
    manifest = render(ROUTER | {"router.monitoring": monitoring})
    assert manifest.kinds & {"PodMonitoring", "ServiceMonitor", "HealthCheckPolicy"} == {"PodMonitoring"}
    assert "gke-gmp-system" in manifest.text
    monitoring["provider"] = {"name": "prometheusoperator"}
    manifest = render(ROUTER | {"router.monitoring": monitoring, "provider.name": "gke"})
    assert manifest.kinds & {"PodMonitoring", "ServiceMonitor"} == {"ServiceMonitor"}


def test_values_with_no_effect_are_named_as_llm_d_names_them():
    assert "no effect" not in notes(ROUTER) + notes(STANDALONE)
    unused = {"router.modelServers.type": "sglang", "router.epp.parsers": ["openai-parser"]}
    unused |= {"router.tokenizer.enabled": True, "httpRoute.baseModel": "qwen"}
    text = notes(STANDALONE | unused | {"router.proxy": {"failOpen": True, "replicas": 2}})
    assert {line.split()[0] for line in text.splitlines() if "has no effect" in line} == {
        "router.modelServers.type",
        "router.epp.parsers",
        "router.tokenizer",
        "router.proxy.failOpen",
        "router.proxy.replicas",
        "httpRoute",
    }
    text = notes(ROUTER | {"router.proxy.resources.requests.cpu": 4})
    assert "router.proxy has no effect until router.proxy.enabled is true" in text


def test_refusals_come_together_and_in_llm_ds_names():
    values = {
        "router.epp.image.repository": "llm-d-router-endpoint-picker",
        "router.proxy": {"enabled": True, "mode": "service", "proxyType": "agentgateway"},
        "provider": {"name": "gke", "gke": {"preferredBackends": {"enabled": True}}},
    }
    with pytest.raises(Refused) as refusal:
        render(values)
    names = ["router.epp.image:", "router.modelServers.matchLabels is"]
    names += ["router.proxy.mode:", "router.proxy.proxyType:", "provider.gke.preferredBackends:"]
    assert [name for name in names if name not in str(refusal.value)] == []
    assert "inferenceExtension" not in str(refusal.value)
    with pytest.raises(Refused, match="'replica' not allowed"):
        render(ROUTER | {"router.epp.replica": 2})
