"""What can be checked without Docker or GitHub: the workflows, and the manifests of `make kind-e2e`."""

import re
import subprocess

import yaml

from epp.tools.testbed.cluster import load_yaml
from epp.tools.testbed.fetch import tool
from tests import kind
from tests.support import multiport
from tests.support.chart import SELECTED, foreign_crds, render

WORKFLOWS = kind.ROOT / ".github" / "workflows"


def test_actionlint_accepts_every_workflow():
    files = sorted(WORKFLOWS.iterdir())
    assert WORKFLOWS / "ci.yaml" in files
    result = subprocess.run([tool("actionlint"), *files], cwd=kind.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_ci_runs_targets_that_exist():
    targets = set(re.findall(r"run: make (\S+)", (WORKFLOWS / "ci.yaml").read_text()))
    defined = set(re.findall(r"^([\w-]+):", (kind.ROOT / "Makefile").read_text(), re.MULTILINE))
    assert {"test", "kind-e2e"} <= targets <= defined


def test_the_api_server_accepts_the_manifests(cluster):
    cluster.install_crds(foreign_crds())
    namespace = cluster.namespace({"pod-security.kubernetes.io/warn": "restricted"}).name
    release = render((kind.KIND / "values.yaml").read_text(), multiport.POOL, namespace)
    files = ["-f", "-", "-f", kind.KIND / "model-servers.yaml", "-f", kind.GATEWAY]
    strictly = ["--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    applied = cluster.kubectl("apply", "-n", namespace, *strictly, *files, input=release.text)
    assert len(applied.splitlines()) == len(release.objects) + 4


def test_the_manifests_describe_the_pool_that_the_multiport_test_expects():
    release = render((kind.KIND / "values.yaml").read_text(), multiport.POOL)
    servers, route = load_yaml(kind.KIND / "model-servers.yaml", kind.GATEWAY / "httproute.yaml")
    (server,) = servers["spec"]["template"]["spec"]["containers"]
    pool = release.one("InferencePool", route["spec"]["rules"][0]["backendRefs"][0]["name"])["spec"]
    assert pool["selector"]["matchLabels"] == servers["spec"]["template"]["metadata"]["labels"]
    assert tuple(port["number"] for port in pool["targetPorts"]) == multiport.PORTS
    assert {"--port={},{}".format(*multiport.PORTS), f"--model={multiport.TARGET}"} <= set(server["args"])
    assert server["image"] == release.picker["image"] == kind.IMAGE
    assert release.one("InferenceObjective", multiport.OBJECTIVE)["spec"]["priority"] == 2
    assert release.flags["ha-leader-label"] == f"{kind.PICKER}-leader"


def test_istio_is_given_the_header_removal_that_the_sidecar_is_tested_with():
    (envoy_filter,) = load_yaml(kind.GATEWAY / "istio-strip-headers.yaml")
    patch = envoy_filter["spec"]["configPatches"][0]["patch"]["value"]["typed_config"]
    release = render(SELECTED | {"ext.sidecar": {"enabled": True, "envoy": {"stripControlHeaders": True}}})
    config = yaml.safe_load(release.one("ConfigMap", "pool-epp-sidecar")["data"]["envoy.yaml"])
    manager = config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    assert patch == {key: manager[key] for key in ("@type", "early_header_mutation_extensions")}
