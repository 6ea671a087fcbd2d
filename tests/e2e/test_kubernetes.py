"""Envoy, the picker and a real API server, with the pool changing under traffic."""

import contextlib
import sys
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from epp.tools.testbed.cluster import METRICS_RULES, PICKER_RULES, REVIEW_RULES, loopback_ip
from epp.tools.testbed.process import Process, answers
from epp.tools.testbed.replies import output_text
from epp.tools.testbed.wait import until
from tests.support import multiport
from tests.support.multiport import POOL
from tests.support.stack import Envoy, ModelServers, Picker, free_port


class Deployment:
    """One picker, under a Role and with metrics auth on, for all the tests. Each replaces the pool."""

    def __init__(self, namespace, picker, envoy):
        self.namespace, self.picker, self.envoy = namespace, picker, envoy
        self.token = namespace.service_account("prometheus", cluster_rules=METRICS_RULES)
        self.ports = [free_port(), free_port()]
        self.hosts = {}
        self.labels = {}

    def renew(self):
        self.labels = {"app": f"llm-{uuid.uuid4().hex}"}
        self.hosts = {name: loopback_ip() for name in "abc"}
        self.namespace.server.request(
            "DELETE", f"/api/v1/namespaces/{self.namespace.name}/pods", gracePeriodSeconds=0
        )

    def add_pod(self, name, **labels):
        self.namespace.pod(name, self.hosts[name], self.labels | labels)

    def set_pool(self, ports=None, **labels):
        return self.namespace.pool(POOL, self.labels | labels, ports or self.ports)

    def addresses(self, pods, ports=None):
        return {f"{self.hosts[pod]}:{port}" for pod in pods for port in ports or self.ports}

    def wait_for(self, addresses):
        def listed():
            pool = self.picker.pool()
            return pool["ready"] and {endpoint["address"] for endpoint in pool["endpoints"]} == addresses

        until(listed, f"the pool to be {addresses}")

    def metrics(self):
        return self.picker.metrics(self.token)

    def complete(self, model="chat", **fields):
        body = {"model": model, "prompt": f"{uuid.uuid4()} hello", "max_tokens": 3, **fields}
        return self.envoy.client.post("/v1/completions", json=body)


@pytest.fixture(scope="module")
def running(cluster):
    namespace = cluster.namespace()
    namespace.service_account("epp", PICKER_RULES, REVIEW_RULES)
    flags = ["--pool-name", POOL, "--pool-namespace", namespace.name]
    env = {"KUBECONFIG": namespace.kubeconfig("epp")}
    with (
        Picker(*flags, env=env, ready=False, omit=["--metrics-endpoint-auth"]) as picker,
        Envoy(picker) as envoy,
    ):
        picker.process.wait_until(picker.health)
        yield Deployment(namespace, picker, envoy)


@pytest.fixture
def site(running):
    running.renew()
    yield running
    print(running.picker.log()[-4000:])


@pytest.fixture
def servers(site):
    with ModelServers(hosts=site.hosts.values(), ports=site.ports) as servers:
        yield servers


class Traffic:
    """Three clients that send without pause, streamed and not. Any failed request fails the test."""

    def __init__(self, site):
        self._site = site
        self._stop = threading.Event()
        self._served = []

    def __enter__(self):
        self._threads = ThreadPoolExecutor(3)
        self._clients = [self._threads.submit(self._send, stream) for stream in (True, True, False)]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._threads.shutdown()
        for client in self._clients:
            client.result()

    def reaches(self, addresses):
        """From now on requests go to all of these, and nowhere else."""
        self._served = served = []
        self.wait(
            lambda: len(served) >= 20 and addresses <= {a for _, a in served}, f"traffic to {addresses}"
        )
        assert {address for _, address in served} == addresses

    def turn_over(self):
        """Waits until every request that is open now has ended."""
        self._served = served = []
        self.wait(lambda: len({client for client, _ in served}) == len(self._clients), "each client's reply")

    def wait(self, condition, what):
        """`until`, cut short by a failed request."""
        until(lambda: [client.result() for client in self._clients if client.done()] or condition(), what)

    def _send(self, stream):
        while not self._stop.wait(0.002):
            # A request that began before a check is left out of it.
            served = self._served
            reply = self._site.complete(stream=stream)
            assert reply.status_code == 200, reply.text
            if stream:
                assert reply.text.endswith("data: [DONE]\n\n")
            else:
                assert (reply.json()["model"], reply.json()["choices"][0]["text"]) == ("chat", output_text(3))
            served.append((threading.get_ident(), reply.headers["x-inference-address"]))


def test_three_pods_with_two_ports_each(site, tmp_path):
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", "epp", "sim-server", "--speed=inf", f"--model={multiport.TARGET}"]
        command += ["--port", ",".join(map(str, site.ports))]
        pods = {
            name: stack.enter_context(
                Process(name, [*command, "--name", name, "--host", host], tmp_path / name)
            )
            for name, host in site.hosts.items()
        }
        for name, host in site.hosts.items():
            pods[name].wait_until(
                lambda host=host: all(answers(port, "/health", host) for port in site.ports)
            )
            site.add_pod(name)
        site.namespace.objective(multiport.OBJECTIVE, POOL, 2)
        site.set_pool()
        site.wait_for(site.addresses("abc"))
        until(lambda: site.picker.pool()["objectives"])

        multiport.verify_traffic_routing(site.envoy.url, pods, site.ports)
        multiport.verify_metrics(site.envoy.url, lambda: site.metrics().text, pods, site.ports)
    assert site.picker.client.get(site.picker.metrics_url).status_code == 401


def test_load_on_one_port_moves_traffic_to_the_other(site, servers):
    for name in "abc":
        site.add_pod(name)
    site.set_pool()
    site.wait_for(site.addresses("abc"))
    for rank, busy in enumerate(site.ports):
        for server in servers:
            load = (30, 20, 0.9) if server.port == busy else (0, None, 0.1)
            server.waiting, server.running, server.kv_usage = load
        expected = {f"{pod}-rank-{i}": 30 if i == rank else 0 for pod in "abc" for i in (0, 1)}

        def scraped(expected=expected):
            page = site.metrics()
            queues = page.find("inference_pool_per_pod_queue_size")
            return (
                {sample.labels["model_server_pod"]: sample.value for sample in queues} == expected
                and page.value("inference_pool_ready_pods") == 6
                and page.value("inference_pool_average_queue_size") == 15
                and page.value("inference_pool_average_kv_cache_utilization") == pytest.approx(0.5)
            )

        until(scraped, "the pool's metrics to show the load")
        assert {servers.served(site.complete()).port for _ in range(20)} == set(site.ports) - {busy}


def test_pods_are_added_drained_and_deleted_under_traffic(site, servers):
    site.add_pod("a")
    site.set_pool()
    site.wait_for(site.addresses("a"))
    finish = threading.Event()
    for server in servers[:2]:
        server.reply([b"data: first\n\n", finish, b"data: [DONE]\n\n"], headers={"x-slow": "1"})
    with contextlib.ExitStack() as stack:
        stack.callback(finish.set)
        # One long stream on each port of the pod that will be drained.
        streams = []
        for _ in range(100):
            if len(streams) == 2:
                break
            body = {"model": "chat", "prompt": str(uuid.uuid4()), "stream": True}
            reply = stack.enter_context(site.envoy.client.stream("POST", "/v1/completions", json=body))
            if "x-slow" in reply.headers:
                streams.append(reply)
            else:
                reply.read()
        traffic = stack.enter_context(Traffic(site))
        traffic.reaches(site.addresses("a"))

        site.add_pod("b")
        site.wait_for(site.addresses("ab"))
        site.namespace.drain_pod("a")
        site.wait_for(site.addresses("b"))
        traffic.reaches(site.addresses("b"))
        traffic.turn_over()
        finish.set()
        assert [reply.read() for reply in streams] == [b"data: first\n\ndata: [DONE]\n\n"] * 2
        for server in servers[:2]:
            server.stop()
        site.namespace.delete_pod("a")

        site.add_pod("c")
        site.wait_for(site.addresses("bc"))
        traffic.reaches(site.addresses("bc"))

        site.namespace.delete_pod("b")
        site.wait_for(site.addresses("c"))
        traffic.reaches(site.addresses("c"))
    until(lambda: site.metrics().value("inference_objective_running_requests") == 0, "all bookings to end")
    assert [endpoint["inflight"] for endpoint in site.picker.pool()["endpoints"]] == [0, 0]


def test_the_selector_and_ports_change_under_traffic(site, servers):
    first, second = site.ports
    site.add_pod("a", track="blue")
    site.add_pod("b", track="green")
    site.add_pod("c", track="green")
    site.set_pool([first], track="blue")
    site.wait_for(site.addresses("a", [first]))
    with Traffic(site) as traffic:
        traffic.reaches(site.addresses("a", [first]))
        for track, pods, ports in [
            ("green", "bc", [first]),
            ("green", "bc", [first, second]),
            ("green", "bc", [second]),
            ("blue", "a", [first]),
        ]:
            site.set_pool(ports, track=track)
            site.wait_for(site.addresses(pods, ports))
            traffic.reaches(site.addresses(pods, ports))


def test_a_models_weights_change_under_traffic(site, servers):
    def set_weights(weights):
        wanted = [{"name": name, "weight": weight} for name, weight in weights.items()]
        model = site.namespace.model("chat", POOL, "chat", weights)
        until(
            lambda: [rule["targets"] for rule in site.picker.pool()["models"]] == [wanted], "the new weights"
        )
        return model

    def next_requests(count):
        start = len(servers[0].requests)
        traffic.wait(lambda: len(servers[0].requests) >= start + count, "more requests")
        return Counter(request.json()["model"] for request in servers[0].requests[start : start + count])

    site.add_pod("a")
    site.set_pool(site.ports[:1])
    site.wait_for(site.addresses("a", site.ports[:1]))
    model = set_weights({"chat-v1": 1})
    with Traffic(site) as traffic:
        assert next_requests(20) == {"chat-v1": 20}
        set_weights({"chat-v1": 90, "chat-v2": 10})
        # Over five standard deviations wide.
        assert next_requests(200) == pytest.approx({"chat-v1": 180, "chat-v2": 20}, abs=25)
        set_weights({"chat-v1": 10, "chat-v2": 90})
        assert next_requests(200) == pytest.approx({"chat-v1": 20, "chat-v2": 180}, abs=25)
        set_weights({"chat-v2": 1})
        traffic.turn_over()
        assert next_requests(20) == {"chat-v2": 20}
    site.namespace.delete(model)


def test_inference_model_ready_through_a_models_life(site, servers):
    def ready_becomes(expected):
        def ready():
            found = site.metrics().find("inference_model_ready", pool_name=POOL)
            return {sample.labels["model_name"]: sample.value for sample in found}

        until(lambda: ready() == expected, f"inference_model_ready to be {expected}")

    namespace, pool = site.namespace, site.set_pool()
    site.wait_for(set())
    ready_becomes({})
    namespace.model("foreign", "another-pool", "foreign")
    model = namespace.model("adapter", POOL, "adapter", {"adapter-v1": 1})
    ready_becomes({"adapter": 0})
    assert site.complete("adapter").status_code == 503
    site.add_pod("a")
    ready_becomes({"adapter": 1})
    assert servers.served(site.complete("adapter")).requests[-1].json()["model"] == "adapter-v1"
    rewrite = namespace.rewrite("alias", POOL, {"alias": {"x": 1}, None: {"y": 1}})
    ready_becomes({"adapter": 1, "alias": 1})
    namespace.set_pod_status("a", site.hosts["a"], ready=False)
    ready_becomes({"adapter": 0, "alias": 0})
    site.add_pod("a")
    namespace.delete(rewrite)
    ready_becomes({"adapter": 1})

    namespace.delete(pool)
    ready_becomes({"adapter": 0})
    assert site.picker.health() == "NOT_SERVING"
    site.set_pool()
    ready_becomes({"adapter": 1})
    assert site.picker.health() == "SERVING"
    namespace.delete(model)
    ready_becomes({})
