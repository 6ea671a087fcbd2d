"""Real Helm moves a release between charts, while real controllers roll its pods and collect what is left."""

import base64
import json
from pathlib import Path

import pytest

from epp.discovery.leader import lease_name
from epp.tools.testbed.cluster import CRDS, ApiServer, load_yaml, path_of
from epp.tools.testbed.wait import until
from tests.support.chart import CHART, SELECTED, SERVERS, Refused, foreign_crds, helm
from tests.support.node import IMAGE, Node, controller_manager

UPSTREAM = Path(__file__).with_name("upstream_chart")
PICKER = {"image": IMAGE, "flags": {"drain-delay": "0s"}}
LLM_D = {"router.epp": PICKER, "router.modelServers.matchLabels": SERVERS}
LEASES = "coordination.k8s.io/v1"
CONFIG = "{apiVersion: llm-d.ai/v1alpha1, kind: EndpointPickerConfig, plugins: [{type: %s}]}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One of its own, since controllers would act on what other tests leave behind."""
    with ApiServer(tmp_path_factory.mktemp("cluster")) as server:
        server.install_crds(load_yaml(*CRDS) + foreign_crds())
        with controller_manager(server):
            yield server


class Pool:
    """The release `pool`, and the node that runs its pods."""

    def __init__(self, node):
        self.node, self.namespace = node, node.namespace

    def helm(self, *args, values=None):
        where = f"--namespace={self.namespace.name}"
        return helm(*args, where, values=values, kubeconfig=self.namespace.server.kubeconfig).stdout

    def upgrade(self, chart, values):
        """Waits for the rollout, and returns the notes."""
        # Loading the schemas is most of Helm's CPU. test_chart.py has that check, and the server has its own.
        options = "--output=json", "--disable-openapi-validation"
        output = self.helm("upgrade", "--install", "pool", chart, *options, values=values)
        self.wait_for_rollout()
        return json.loads(output)["info"].get("notes")

    def wait_for_rollout(self):
        def done():
            deployment = self.get("apps/v1", "Deployment", "pool-epp")
            counts = {
                deployment["status"].get(key) for key in ("replicas", "updatedReplicas", "availableReplicas")
            }
            seen = deployment["status"].get("observedGeneration") == deployment["metadata"]["generation"]
            leaving = any("deletionTimestamp" in pod["metadata"] for pod in self.node.pods())
            return seen and counts == {deployment["spec"]["replicas"]} and not leaving and self.node.selected

        until(done, "the rollout")

    def get(self, api_version, kind, name=None):
        return self.namespace.server.request("GET", path_of(api_version, kind, self.namespace.name, name))

    def versions(self):
        """Changes whenever the objects that carry traffic do."""
        kinds = [("apps/v1", "Deployment"), ("v1", "Service"), ("v1", "ConfigMap")]
        return [self.get(*kind, "pool-epp")["metadata"]["resourceVersion"] for kind in kinds]

    def leader(self):
        """The name and the picker of the one pod that the Service selects."""
        (name,) = self.node.selected
        return name, self.node.running[name]


@pytest.fixture
def pool(namespace, tmp_path):
    with Node(namespace, tmp_path) as node:
        yield Pool(node)


def test_from_gies_chart_and_back_by_a_plain_rollback(pool):
    pool.upgrade(UPSTREAM, {})
    token = until(lambda: pool.get("v1", "Secret", "scraper").get("data"), "a token")["token"]
    prometheus = {"enabled": True, "auth": {"secretName": "scraper"}}
    values = SELECTED | {"ext": PICKER | {"monitoring": {"prometheus": prometheus}}}

    assert "run this upgrade once more" in pool.upgrade(CHART, values)
    before = pool.leader()
    until(lambda: "Now the leader" in before[1].log(), "the picker to label its pod")
    assert "once more" not in pool.upgrade(CHART, values)
    assert "pool-epp-leader" in pool.get("v1", "Service", "pool-epp")["spec"]["selector"]
    assert (pool.leader(), pool.node.gaps) == (before, 0)
    _, picker = before
    assert "epp_leader" in picker.metrics(base64.b64decode(token).decode()).names

    # Upstream's Recreate starts no successor until this picker has gone, so it must not wait for one.
    pool.helm("rollback", "pool", "1")
    assert picker.wait() == 0
    assert "No replica took over" not in picker.log()
    pool.wait_for_rollout()
    assert pool.leader()[1] is None
    assert pool.get("v1", "Secret", "scraper")["data"]["token"] == token


def test_from_llm_ds_chart_and_back_with_no_gap(pool):
    theirs = {"selector": "llm-d-router-gateway", "proxy": True}
    pool.upgrade(UPSTREAM, theirs)
    before = pool.versions()
    with pytest.raises(Refused, match=r"has a proxy, envoy-proxy.*router\.proxy\.enabled"):
        pool.upgrade(CHART, LLM_D)
    assert pool.versions() == before

    # Values in GIE's names would choose another selector, were it not installed already.
    pool.upgrade(CHART, SELECTED | {"ext": PICKER | {"sidecar": {"enabled": False}}})
    name, picker = pool.leader()
    pool.upgrade(CHART, LLM_D)
    assert pool.leader()[1] not in (picker, None)

    # The steps of docs/upgrading.md.
    name, picker = pool.leader()
    kubectl = pool.namespace.server.kubectl
    kubectl("label", "-n", pool.namespace.name, "pod", name, "pod-template-hash-")
    pool.upgrade(UPSTREAM, theirs)
    until(lambda: len(pool.node.selected) == 2, "upstream's pod to join ours")
    kubectl("delete", "-n", pool.namespace.name, "pod", name)
    assert (picker.wait(), pool.node.gaps) == (0, 0)


def test_a_typo_fails_the_upgrade_and_an_uninstall_leaves_no_lease(pool):
    def values(plugin):
        return SELECTED | {"ext": PICKER | {"pluginsCustomConfig": {"default-plugins.yaml": CONFIG % plugin}}}

    # As an earlier release left it, with no owner.
    pool.namespace.apply(LEASES, "Lease", lease_name(pool.namespace.name, "pool"), spec={})
    pool.upgrade(CHART, values("queue-scorer"))
    leader, before = pool.leader(), pool.versions()
    with pytest.raises(Refused, match="pre-upgrade hooks failed"):
        pool.upgrade(CHART, values("queue-scorrer"))
    assert "queue-scorrer" in pool.node.job_logs[-1]
    assert pool.versions() == before

    pool.upgrade(CHART, values("kv-cache-utilization-scorer"))
    assert "kv-cache" in pool.get("v1", "ConfigMap", "pool-epp")["data"]["default-plugins.yaml"]
    assert (pool.leader(), pool.node.gaps, len(pool.node.job_logs)) == (leader, 0, 2)

    pool.helm("uninstall", "pool")
    assert leader[1].wait() == 0
    kinds = [(LEASES, "Lease"), ("batch/v1", "Job"), ("v1", "ConfigMap"), ("v1", "Pod")]
    until(lambda: not any(pool.get(*kind)["items"] for kind in kinds), "the namespace to be empty")
