"""Several real pickers on one Lease: as upstream's chart runs them, and as ours does."""

import json
import signal
import time
from contextlib import ExitStack

import pytest

from epp.discovery.leader import lease_name
from epp.tools.testbed.cluster import PICKER_RULES, loopback_ip, path_of, rule
from epp.tools.testbed.wait import until
from tests.support.chart import SELECTED, SERVERS, Release, container, wait_for_endpoints
from tests.support.stack import Envoy, ModelServer

BODY = {"model": "chat", "prompt": "Hello"}
UPSTREAM_ELECTION_RULES = [
    rule(
        "coordination.k8s.io", "leases", verbs=["get", "list", "watch", "create", "update", "patch", "delete"]
    ),
    rule("", "events", verbs=["create", "patch"]),
]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def server(namespace):
    with ModelServer(loopback_ip()) as server:
        namespace.pod("vllm-0", server.host, SERVERS)
        yield server


def serves(envoy):
    return envoy.client.post("/v1/completions", json=BODY).status_code == 200


def test_under_upstreams_chart_only_the_leader_is_ready(cluster, namespace, server, stack):
    namespace.pool("pool", SERVERS, [server.port])
    namespace.service_account("pool-epp", PICKER_RULES + UPSTREAM_ELECTION_RULES)
    args = ["--pool-name", "pool", "--ha-enable-leader-election", "--v", "1", "--drain-delay=0"]
    env = {"NAMESPACE": namespace.name, "KUBECONFIG": namespace.kubeconfig("pool-epp")}
    pickers = {pod: stack.enter_context(container(args, env | {"POD_NAME": pod}, {})) for pod in ("a", "b")}

    def ready():
        return [pod for pod, picker in pickers.items() if picker.health("readiness") == "SERVING"]

    for picker in pickers.values():
        picker.wait_ready("liveness")
        wait_for_endpoints(picker, 1)
        with Envoy(picker, tls=True) as envoy:
            assert serves(envoy)
    (leader,) = until(ready, "a leader")
    (standby,) = pickers.keys() - {leader}
    lease = path_of("coordination.k8s.io/v1", "Lease", namespace.name, lease_name(namespace.name, "pool"))
    assert cluster.request("GET", lease)["spec"]["holderIdentity"].startswith(f"{leader}_")

    pickers[leader].signal(signal.SIGTERM)
    assert pickers[leader].wait() == 0
    assert not cluster.request("GET", lease)["spec"]["holderIdentity"].startswith(f"{leader}_")
    until(lambda: ready() == [standby], "the standby to take over")

    # A Go picker takes the Lease. Ours steps aside, and stays up.
    cluster.patch(lease, {"spec": {"holderIdentity": "go_1", "leaseDurationSeconds": 600}})
    until(lambda: not ready(), "the leader to step down")
    assert pickers[standby].health("liveness") == "SERVING"


def test_under_our_chart_the_service_always_has_a_picker(cluster, namespace, server, stack):
    release = Release(namespace, SELECTED | {"inferencePool.targetPortNumber": server.port})
    ports = ("grpc-port", "grpc-health-port", "metrics-port", "admin-port")
    # The replicas share one network here, so each gets ports of its own.
    release.picker["args"] = [a for a in release.picker["args"] if a[2:].partition("=")[0] not in ports]
    pickers, gateways = {}, {}

    def start(suffix):
        pod = release.create_pod(suffix)
        pickers[pod] = stack.enter_context(release.run_picker(pod, "--drain-delay=200ms"))
        gateways[pod] = stack.enter_context(Envoy(pickers[pod], tls=True))
        return pod

    def serve_until(done, what):
        """Sends requests where the Service would."""

        def step():
            pod = release.endpoints()[-1]
            # A request can lose a race with a hand-over, but only to a pod that has since left the Service.
            assert serves(gateways[pod]) or pod not in release.endpoints()
            return done()

        until(step, what)

    everyone = {start(suffix) for suffix in ("aaaaa", "bbbbb", "ccccc")}
    # Standbys are ready too, so they block no rollout, and serve whatever reaches them.
    for pod in everyone:
        pickers[pod].wait_ready("readiness")
        assert serves(gateways[pod])
    pods = path_of("v1", "Pod", namespace.name)
    (first,) = until(release.endpoints, "the first leader")
    since = cluster.request("GET", pods)["metadata"]["resourceVersion"]

    # A node drain, with the replacements still to start: the leader serves on, well past its --drain-delay.
    others = everyone - {first}
    for pod in others:
        pickers[pod].signal(signal.SIGSTOP)
    namespace.drain_pod(first)
    pickers[first].signal(signal.SIGTERM)
    serve_until(lambda: pickers[first].health("readiness") == "NOT_SERVING", "it to turn unready")
    later = time.monotonic() + 1
    serve_until(lambda: time.monotonic() > later, "the delay to pass")
    assert release.endpoints() == [first]
    for pod in others:
        pickers[pod].signal(signal.SIGCONT)
    serve_until(lambda: pickers[first].process.returncode == 0, "it to exit")
    (leader,) = release.endpoints()
    (standby,) = others - {leader}

    pickers[leader].signal(signal.SIGTERM)
    serve_until(lambda: pickers[leader].process.returncode == 0, "the second leader to exit")
    assert release.endpoints() == [standby]

    # The API server's own history: polling could miss a short gap.
    selected, watch = {first}, {"watch": 1, "resourceVersion": since, "labelSelector": "pool-epp-leader=true"}
    with cluster.http.stream("GET", pods, params=watch) as history:
        events = map(json.loads, history.iter_lines())
        while selected != {standby}:
            event = next(events)
            change = selected.discard if event["type"] == "DELETED" else selected.add
            change(event["object"]["metadata"]["name"])
            assert selected
