"""Reads the part of the surface that only a running picker shows: metrics, admin JSON and the environment.

Most series and many keys appear only once their feature is in use, so the pickers here use every feature.
"""

import json
import subprocess
from contextlib import ExitStack

from epp.testkit import config
from epp.tools.testbed.cluster import PICKER_RULES, loopback_ip, rule
from epp.tools.testbed.process import free_port
from epp.tools.testbed.valkey import Valkey
from epp.tools.testbed.wait import until
from tests.released.shapes import json_keys, metric_series
from tests.support.stack import Envoy, ModelServer, Picker

SCHEMES = ("gie", "llm-d", "v0.5")

_BODY = {
    "model": "chat",
    "prompt": "word " * 1000,
    "max_tokens": 3,
    "stream_options": {"include_usage": True},
}
_LIMITS = {"maxRequests": 100, "maxBytes": "10Mi"}
_PAGE_WITH_ADAPTER = """\
vllm:num_requests_waiting 0
vllm:num_requests_running 0
vllm:kv_cache_usage_perc 0
vllm:lora_requests_info{max_lora="2",running_lora_adapters="chat",waiting_lora_adapters=""} 1
"""
_LEASES = rule("coordination.k8s.io", "leases", verbs=["get", "create", "update"])
# An invalid value of each of these is named in a warning, which shows that the variable is read.
_NAMED_IN_THE_LOG = (
    "DESTINATION_ENDPOINT_HINT_KEY",
    "LATENCY_MAX_SAMPLE_SIZE",
    "MODEL_SERVER_METRICS_HTTPS_INSECURE_SKIP_VERIFY",
    "MODEL_SERVER_METRICS_PORT",
    "MODEL_SERVER_METRICS_SCHEME",
    "PREDICTION_SERVER_URL",
    "REFRESH_METRICS_INTERVAL",
    "TRAINING_SERVER_URL",
)


class _WatchedServer(ModelServer):
    scraped_path = None

    async def _handle(self, request):
        if request.path.endswith("/metrics"):
            self.scraped_path = request.path
        return await super()._handle(request)


def in_cluster(python, directory, cluster, scheme):
    """The facts of a leader that watches a pool, queues requests and splits them, under one naming scheme."""
    namespace, port = cluster.namespace(), free_port()
    namespace.service_account("epp", [*PICKER_RULES, _LEASES])
    namespace.pool("pool", {"app": "server"}, [port])
    namespace.model("chat", "pool", "chat", {"chat-v2": 1})
    namespace.rewrite("alias", "pool", {"alias": {"chat-v2": 1}})
    namespace.objective("urgent", "pool", 1)
    with ExitStack() as stack:
        servers = [stack.enter_context(ModelServer(loopback_ip(), port)) for _ in range(2)]
        for role, server in zip(("prefill", "decode"), servers, strict=True):
            server.models, server.cached_tokens = ["chat-v2"], 16
            namespace.pod(role, server.host, {"app": "server", "llm-d.ai/role": role})
        picker = Picker(
            "--pool-name=pool",
            "--ha-enable-leader-election",
            f"--metric-names={scheme}",
            f"--record-trace={directory / scheme}.jsonl",
            f"--config-text={_split_config(old_handler=scheme == 'llm-d')}",
            env={"KUBECONFIG": namespace.kubeconfig("epp"), "NAMESPACE": namespace.name},
            command=(python, "-m", "epp"),
        )
        envoy = stack.enter_context(Envoy(stack.enter_context(picker)))
        _wait_for_scrapes(picker, endpoints=2)
        _send_traffic(picker, envoy, servers)
        # Without these two variables it would not have found its pool.
        facts = ["environment: KUBECONFIG", "environment: NAMESPACE"]
        facts += [f"metric: {scheme} {series}" for series in metric_series(picker.metrics().text)]
        if scheme == "gie":
            facts += _admin_port(picker)
            report = _json_of(picker, python, "doctor", f"--admin-port={picker.admin_port}")
            facts += [f"doctor: {key}" for key in json_keys(report)]
            facts += [f"doctor: check {finding['check']}" for finding in report["findings"]]
    return facts


def without_cluster(python, directory):
    """The facts of a replica that shares its state, and takes all that it can from the environment."""
    with _WatchedServer() as server, ModelServer() as silent, Valkey() as store:
        # The cost has two more terms when the model is an adapter, and when an endpoint has no metrics.
        server.metrics_page, silent.metrics_page, silent.models = _PAGE_WITH_ADAPTER, 500, ["chat"]
        server.models, server.api_key = ["chat"], "key"
        grpc_port, health_port = free_port(), free_port()
        # Without these three, nothing below could reach the picker.
        needed = {"GRPC_PORT": grpc_port, "GRPC_HEALTH_PORT": health_port, "SECURE_SERVING": "false"}
        env = needed | dict.fromkeys(_NAMED_IN_THE_LOG, "not valid")
        env |= {
            "EPP_NGHTTP2_LIBRARY": directory / "no-such-library",
            "MODEL_SERVER_API_KEY": server.api_key,
            "MODEL_SERVER_METRICS_PATH": "/other/metrics",
            "OTEL_RESOURCE_ATTRIBUTES": "team=named-team",
            "OTEL_SERVICE_NAME": "named-service",
            "OTEL_TRACES_EXPORTER": "console",
            "OTEL_TRACES_SAMPLER_ARG": "1",
            "POD_NAME": "named-pod",
            "POOL_NAME": "named-pool",
            "POOL_NAMESPACE": "named-namespace",
            "SHARED_STATE_URL": store.url,
            "OTEL_BSP_SCHEDULE_DELAY": "20",
            "PYTHONUNBUFFERED": "1",
        }
        omit = ["--grpc-port", "--grpc-health-port", "--secure-serving"]
        picker = Picker(
            f"--endpoints={server.address},{silent.address}",
            env=env,
            omit=omit,
            command=(python, "-m", "epp"),
        )
        picker.port, picker.health_port = grpc_port, health_port
        with picker, Envoy(picker) as envoy:
            _wait_for_scrapes(picker, endpoints=1)
            _send_traffic(picker, envoy, [server, silent])
            facts = [f"metric: gie {series}" for series in metric_series(picker.metrics().text)]
            facts += _admin_port(picker)
            load = [
                "--workload=decode-heavy",
                "--rate=20",
                "--duration=300ms",
                "--scale=0.02",
                "--model=chat",
            ]
            results = _json_of(picker, python, "bench", f"--url=target={envoy.url}", *load)
            facts += [f"bench: {key}" for key in json_keys(results)]
            pool, log = picker.pool(), picker.log()
            read = {name: name in log for name in _NAMED_IN_THE_LOG} | {
                "EPP_NGHTTP2_LIBRARY": "no-such-library" in log,
                "MODEL_SERVER_API_KEY": not any(each["models"] is None for each in pool["endpoints"]),
                "MODEL_SERVER_METRICS_PATH": server.scraped_path == "/other/metrics",
                "OTEL_RESOURCE_ATTRIBUTES": "named-team" in log,
                "OTEL_SERVICE_NAME": "named-service" in log,
                "OTEL_TRACES_EXPORTER": "gateway.request" in log,
                "OTEL_TRACES_SAMPLER_ARG": log.count('"gateway.request"') >= 4,
                "POD_NAME": pool["picker"]["pod"] == "named-pod",
                "POOL_NAME": pool["name"] == "named-pool",
                "POOL_NAMESPACE": pool["namespace"] == "named-namespace",
                "SHARED_STATE_URL": pool["picker"]["sharing"],
            }
    return facts + [f"environment: {name}" for name in (*needed, *filter(read.get, read))]


def _split_config(old_handler):
    """The two handlers of split serving have a metric each."""
    decider = "always-disagg-pd-decider"
    if old_handler:
        handler = {"type": "pd-profile-handler", "parameters": {"deciderPluginName": decider}}
    else:
        handler = {"type": "disagg-profile-handler", "parameters": {"deciders": {"prefill": decider}}}
    return config(
        *("cost-scorer", "prefill-filter", "decode-filter", decider, handler),
        schedulingProfiles=[
            {"name": role, "plugins": [{"pluginRef": f"{role}-filter"}, {"pluginRef": "cost-scorer"}]}
            for role in ("prefill", "decode")
        ],
        featureGates=["flowControl"],
        flowControl=_LIMITS | {"priorityBands": [_LIMITS | {"priority": 0}]},
    )


def _wait_for_scrapes(picker, endpoints):
    def scraped():
        rows = picker.pool()["endpoints"]
        return sum(row["fresh"] for row in rows) == endpoints and all(row["models"] for row in rows)

    until(scraped, "metrics, and each endpoint's list of models", timeout=30)


def _send_traffic(picker, envoy, servers):
    """A failure, a refusal, whole and streamed answers, and last a request with a known id."""
    for status, stream in ((500, True), (200, False), (200, True)):
        for server in servers:
            server.status = status
        response = envoy.client.post("/v1/completions", json=_BODY | {"stream": stream})
        assert response.status_code == status, response.text
    assert envoy.client.post("/v1/completions", content="{").status_code == 400
    envoy.client.post("/v1/completions", json=_BODY | {"stream": True}, headers={"x-request-id": "known"})
    until(lambda: not any(each["inflight"] for each in picker.pool()["endpoints"]), "the requests to end")


def _admin_port(picker):
    routes = ["/", "/api/pool", "/api/decisions", "/api/decisions/known", "/api/decisions/unknown"]
    for route in (*routes, "/api/decisions?limit=1", "/api/decisions?only=troubled"):
        response = picker.client.get(picker.admin_url + route)
        yield f"admin: {route} gives {response.status_code} {response.headers['content-type'].split(';')[0]}"
        if route in routes and "json" in response.headers["content-type"]:
            yield from (f"admin: {route} {key}" for key in json_keys(response.json()))


def _json_of(picker, python, *args):
    """Runs a command with `--json`, and with the picker's kubeconfig if it has one."""
    env = {name: value for name, value in picker.env.items() if name in ("PATH", "HOME", "KUBECONFIG")}
    result = subprocess.run([python, "-m", "epp", *args, "--json"], env=env, capture_output=True, text=True)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)
