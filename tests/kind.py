"""`make kind-e2e`: the image, the chart and Istio in a kind cluster, and the multi-port test through them.

The cluster has a kubeconfig of its own, so no other cluster is touched.
"""

import argparse
import io
import os
import platform
import secrets
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

from epp.core.errors import SetupError
from epp.tools.testbed.fetch import ToolError, tool
from epp.tools.testbed.process import LOOPBACK, Process, free_port, listening
from epp.tools.testbed.replies import output_text
from epp.tools.testbed.wait import until
from tests.support import multiport
from tests.support.chart import CHART
from tests.support.multiport import MODEL, POOL, TARGET

ROOT = Path(__file__).parents[1]
KIND = ROOT / "config" / "kind"
GATEWAY = ROOT / "config" / "gateway"
IMAGE = "epp:e2e"
PICKER = f"{POOL}-epp"
CRDS = (
    "https://github.com/kubernetes-sigs/gateway-api/releases/download/v1.4.0/standard-install.yaml",
    "https://github.com/kubernetes-sigs/gateway-api-inference-extension/releases/download/v1.5.0/manifests.yaml",
)
# Pools with several ports need 1.28.1 or later.
ISTIO = "1.29.5"
ISTIO_SETTINGS = (
    "profile=minimal",
    "values.pilot.env.SUPPORT_GATEWAY_API_INFERENCE_EXTENSION=true",
    "values.pilot.env.ENABLE_GATEWAY_API_INFERENCE_EXTENSION=true",
)


def run(*command, check=True):
    print("+", Path(command[0]).name, *command[1:], flush=True)
    subprocess.run(command, check=check, timeout=1200)


def kubectl(*args, check=True):
    run(tool("kubectl"), *args, check=check)


def ask(*args):
    return subprocess.check_output([tool("kubectl"), *args], text=True, timeout=60).strip()


def pods(selector):
    return ask("get", "pods", "-l", selector, "-o", "jsonpath={.items[*].metadata.name}").split()


def fetch_istioctl(work):
    system = "osx" if sys.platform == "darwin" else "linux"
    machine = "arm64" if platform.machine() in ("arm64", "aarch64") else "amd64"
    url = (
        f"https://github.com/istio/istio/releases/download/{ISTIO}/istioctl-{ISTIO}-{system}-{machine}.tar.gz"
    )
    archive = httpx.get(url, follow_redirects=True, timeout=120).raise_for_status().content
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        (work / "istioctl").write_bytes(files.extractfile("istioctl").read())
    (work / "istioctl").chmod(0o755)
    return work / "istioctl"


def install(work):
    for url in CRDS:
        kubectl("apply", "--server-side", "-f", url)
    kubectl("wait", "--for=condition=established", "crd", "--all")
    run(fetch_istioctl(work), "install", "--skip-confirmation", *(f"--set={s}" for s in ISTIO_SETTINGS))
    kubectl("apply", "-f", KIND / "model-servers.yaml")
    run(tool("helm"), "install", POOL, CHART, "--values", KIND / "values.yaml")
    kubectl("apply", "-f", GATEWAY / "gateway.yaml", "-f", GATEWAY / "httproute.yaml")
    kubectl("wait", "--for=condition=programmed", "gateway/inference-gateway", "--timeout=5m")
    for deployment in (POOL, PICKER, "inference-gateway-istio"):
        kubectl("rollout", "status", f"deployment/{deployment}", "--timeout=5m")


@contextmanager
def forward(target, port, work):
    local = free_port()
    command = [tool("kubectl"), "port-forward", f"--address={LOOPBACK}", target, f"{local}:{port}"]
    with Process(f"the port-forward to {target}", command, work / "forward.log") as process:
        process.wait_until(lambda: listening(local))
        yield f"http://{LOOPBACK}:{local}"


def rewritten_status(client):
    """200 if the picker saw the rewrite header, since the servers know only the target; otherwise 404."""
    headers = {"x-gateway-model-name-rewrite": TARGET}
    body = {"model": MODEL, "prompt": "Hello", "max_tokens": 1}
    return client.post("/v1/completions", json=body, headers=headers).status_code


def verify_multiport(client, metrics_url, token, servers):
    def fetch_metrics():
        headers = {"authorization": f"Bearer {token}"}
        return client.get(f"{metrics_url}/metrics", headers=headers).raise_for_status().text

    until(lambda: rewritten_status(client) == 200, "the route to work", timeout=180)
    multiport.verify_traffic_routing(str(client.base_url), servers)
    multiport.verify_metrics(str(client.base_url), fetch_metrics, servers)


def verify_no_request_fails(client, disruption):
    body = {"model": TARGET, "prompt": "Hello", "max_tokens": 100}
    with ThreadPoolExecutor(1) as thread:
        disrupting = thread.submit(disruption)
        while not disrupting.done():
            reply = client.post("/v1/completions", json=body)
            assert reply.status_code == 200, f"{reply.status_code} {reply.text}"
            assert reply.json()["choices"][0]["text"] == output_text(100)
        disrupting.result()


def roll_the_pickers():
    old = set(pods(f"inferencepool={PICKER}"))
    kubectl("rollout", "restart", f"deployment/{PICKER}")
    kubectl("rollout", "status", f"deployment/{PICKER}", "--timeout=5m")
    until(lambda: old.isdisjoint(pods(f"inferencepool={PICKER}")), "the old pickers to exit", timeout=180)


def verify(work):
    (leader,) = until(lambda: pods(f"{PICKER}-leader=true"), "a leader")
    token = ask("create", "token", f"{PICKER}-metrics-reader")
    with (
        forward("service/inference-gateway-istio", 80, work) as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
    ):
        with forward(f"pod/{leader}", 9090, work) as metrics_url:
            verify_multiport(client, metrics_url, token, pods(f"app={POOL}"))
        verify_no_request_fails(client, roll_the_pickers)
        kubectl("apply", "-f", GATEWAY / "istio-strip-headers.yaml")
        until(lambda: rewritten_status(client) == 404, "the gateway to strip the headers")


def show_state():
    kubectl("get", "pods,inferencepools,gateways,httproutes", "--all-namespaces", "-o", "wide", check=False)
    for selector in (f"inferencepool={PICKER}", "gateway.networking.k8s.io/gateway-name"):
        kubectl("logs", "-l", selector, "--prefix", "--tail=100", check=False)


def in_a_new_cluster(work, keep):
    os.environ["KUBECONFIG"] = str(work / "kubeconfig")
    name = f"--name=epp-e2e-{secrets.token_hex(3)}"
    run("docker", "build", f"--tag={IMAGE}", ROOT)
    try:
        run(tool("kind"), "create", "cluster", name, "--config", KIND / "cluster.yaml", "--wait=3m")
        run(tool("kind"), "load", "docker-image", name, IMAGE)
        try:
            install(work)
            verify(work)
        except Exception:
            show_state()
            raise
    finally:
        if keep:
            print(f"The cluster is kept. To use it: {tool('kind')} export kubeconfig {name}")
        else:
            run(tool("kind"), "delete", "cluster", name, check=False)


def main():
    parser = argparse.ArgumentParser(prog="make kind-e2e ARGS=", description=__doc__)
    parser.add_argument("--keep", action="store_true", help="do not delete the cluster afterwards")
    keep = parser.parse_args().keep
    try:
        if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
            raise SetupError("kind needs a running Docker engine; `make test` and `make image-test` do not")
        with tempfile.TemporaryDirectory(prefix="epp-kind-") as directory:
            in_a_new_cluster(Path(directory), keep)
    except (SetupError, ToolError, subprocess.SubprocessError, httpx.HTTPError) as error:
        sys.exit(f"kind-e2e: {error}")
    print("The multi-port test passed through the Gateway, and no request failed during a rollout.")


if __name__ == "__main__":
    main()
