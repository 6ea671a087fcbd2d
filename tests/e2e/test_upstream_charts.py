"""An image swap: the arguments, variables, probes, config and Role that upstream's charts give their picker.

Only the ports, the bind address and the place of /config differ from the pod's.
"""

import shlex
from dataclasses import dataclass, field

import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from epp.tools.testbed.cluster import ALPHA, LLM_D, REVIEW_RULES, V1, loopback_ip, rule
from epp.tools.testbed.wait import until
from tests.support.chart import SERVERS, container, wait_for_endpoints
from tests.support.stack import Envoy, ModelServer, free_port

RULES = ("inferenceobjectives", "inferencemodelrewrites")
POOL = "--pool-name pool --pool-namespace {namespace} --pool-group inference.networking.k8s.io"
CONFIG = "--zap-encoder json --config-file /config/default-plugins.yaml"
SGLANG_PAGE = "sglang:num_queue_reqs 2\nsglang:num_running_reqs 1\nsglang:token_usage 0.25\n"
TRITON_PAGE = """\
nv_trt_llm_request_metrics{request_type="waiting"} 2
nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction"} 0.25
"""


@dataclass
class Chart:
    args: str
    config: str
    """Under the reference files' upstream/configs."""
    role: list
    cluster_role: list = field(default_factory=list)
    probes: tuple = ("inference-extension",)
    variables: tuple = ("NAMESPACE", "POD_NAME")
    pool_group: str | None = V1
    rewrite_group: str | None = ALPHA
    metrics_page: str | None = None
    metrics_status: int = 401
    """For a scrape with no token."""


CHARTS = {
    "0.5": Chart(
        "-poolName pool -poolNamespace {namespace} --v 3 --grpcPort {grpc} -grpcHealthPort {health} "
        "-metricsPort {metrics} -configFile config/default-plugins.yaml --enablePprof=true "
        "--modelServerMetricsPath=/metrics --modelServerMetricsScheme=http "
        "--modelServerMetricsHttpsInsecureSkipVerify=true",
        "gie-v0.5.1/chart-default-plugins.yaml",
        role=[],
        cluster_role=[rule(ALPHA, "inferencemodels", "inferencepools"), rule("", "pods"), *REVIEW_RULES],
        variables=(),
        pool_group=ALPHA,
        rewrite_group=None,
    ),
    "1.2 with Triton": Chart(
        f"{POOL} {CONFIG} --total-queued-requests-metric nv_trt_llm_request_metrics{{{{request_type=waiting}}}} "
        "--kv-cache-usage-percentage-metric nv_trt_llm_kv_cache_block_metrics{{kv_cache_block_type=fraction}} "
        "--lora-info-metric '' --v 1 --tracing=false --metrics-endpoint-auth=false",
        "gie-v1.2.1/chart-default-plugins.yaml",
        role=[rule(ALPHA, *RULES), rule(V1, "inferencepools"), rule("", "pods")],
        metrics_page=TRITON_PAGE,
        metrics_status=200,
    ),
    # The chart's own `flags: {secure-serving: false}` leaves TLS on, and must go on doing so.
    "1.5": Chart(
        f"{POOL} {CONFIG} --secure-serving false --v 1 --tracing=false",
        "gie-v1.5.0/chart-rendered-default.yaml",
        role=[rule(ALPHA, *RULES), rule(V1, "inferencepools"), rule("", "pods")],
    ),
    "1.5 standalone with SGLang": Chart(
        "--endpoint-selector app=vllm --endpoint-target-ports {target} "
        """'--total-queued-requests-metric="sglang:num_queue_reqs"' """
        f"""'--kv-cache-usage-percentage-metric="sglang:token_usage"' {CONFIG} --tracing=false""",
        "gie-v1.5.0/chart-rendered-sglang.yaml",
        role=[rule("", "pods")],
        pool_group=None,
        rewrite_group=None,
        metrics_page=SGLANG_PAGE,
    ),
    "llm-d": Chart(
        f"{POOL} {CONFIG} --grpc-health-port {{health}} --v=2 --tracing=false",
        "llm-d-router/chart-rendered-default.yaml",
        role=[rule(ALPHA, *RULES), rule(LLM_D, *RULES), rule(V1, "inferencepools"), rule("", "pods")],
        probes=("liveness", "readiness"),
        rewrite_group=LLM_D,
    ),
}


@pytest.mark.parametrize("version", CHARTS)
def test_the_picker_serves_in_upstreams_pod(version, namespace, shared):
    chart = CHARTS[version]
    server = ModelServer(loopback_ip())
    server.waiting, server.kv_usage, server.metrics_page = 2, 0.25, chart.metrics_page
    namespace.pod("vllm-0", server.host, SERVERS)
    if chart.pool_group:
        namespace.pool("pool", SERVERS, [server.port], chart.pool_group)
    if chart.rewrite_group:
        namespace.rewrite("rule", "pool", {"chat": {"chat-v2": None}}, chart.rewrite_group)
    elif chart.pool_group:
        namespace.model("chat", "pool", "chat", {"chat-v2": None}, "Critical")
    namespace.service_account("pool-epp", chart.role, chart.cluster_role)

    ports = {name: free_port() for name in ("grpc", "health", "metrics")}
    args = [f"--grpc-port={ports['grpc']}", f"--grpc-health-port={ports['health']}"]
    args += [f"--metrics-port={ports['metrics']}"]
    args += shlex.split(chart.args.format(namespace=namespace.name, target=server.port, **ports))
    variables = {"NAMESPACE": namespace.name, "POD_NAME": "pool-epp-5d9c7b-aaaaa"}
    env = {name: variables[name] for name in chart.variables} | {
        "KUBECONFIG": namespace.kubeconfig("pool-epp")
    }
    files = {"/config/default-plugins.yaml": (shared / "upstream/configs" / chart.config).read_text()}

    with server, container(args, env, files) as picker, Envoy(picker, tls=True) as envoy:
        for service in chart.probes:
            picker.wait_ready(service)
        wait_for_endpoints(picker, 1)
        (endpoint,) = picker.pool()["endpoints"]
        assert (endpoint["waiting"], endpoint["kv_usage"]) == (2, 0.25)
        if chart.pool_group:
            until(lambda: picker.pool()["models"] + picker.pool()["rewrites"], "the model's rule")

        reply = envoy.client.post("/v1/completions", json={"model": "chat", "prompt": "Hello"})
        assert (reply.status_code, reply.json()["model"]) == (200, "chat")
        assert server.requests[-1].json()["model"] == ("chat-v2" if chart.pool_group else "chat")
        assert picker.client.get(picker.metrics_url).status_code == chart.metrics_status
        # The standalone charts' Envoy asks for this on the ext_proc port, without --health-checking.
        assert health_over_tls(picker.port, "envoy.service.ext_proc.v3.ExternalProcessor") == "SERVING"


def health_over_tls(port, service):
    """As Envoy asks: without verifying the certificate."""
    request = HealthCheckRequest(service=service).SerializeToString()
    with httpx.Client(http1=False, http2=True, verify=False, trust_env=False, timeout=60) as client:
        reply = client.post(
            f"https://127.0.0.1:{port}/grpc.health.v1.Health/Check",
            content=len(request).to_bytes(5) + request,
            headers={"content-type": "application/grpc", "te": "trailers"},
        )
    return HealthCheckResponse.ServingStatus.Name(HealthCheckResponse.FromString(reply.content[5:]).status)
