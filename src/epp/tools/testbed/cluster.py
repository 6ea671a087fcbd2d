"""A real etcd and kube-apiserver on loopback. No controller or kubelet runs: tests play their part."""

import json
import random
import secrets
import ssl
import subprocess
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import httpx
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from epp.tools.testbed.envoy import Json
from epp.tools.testbed.fetch import CHECKOUT, tool
from epp.tools.testbed.namespace import ALPHA, V1, Namespace, path_of
from epp.tools.testbed.process import LOOPBACK, Process, free_port
from epp.tools.testbed.wait import until

CRDS = sorted((CHECKOUT / "config" / "crds").rglob("*.yaml"))
LLM_D = "llm-d.ai"
READ = ["get", "list", "watch"]


def loopback_ip() -> str:
    """An address for a pod, which no other test is likely to use."""
    pick = random.SystemRandom().randrange
    return f"127.{pick(1, 255)}.{pick(256)}.{pick(2, 255)}"


def rule(group: str, *resources: str, verbs: Sequence[str] = READ) -> Json:
    """One rule of a Role."""
    return {"apiGroups": [group], "resources": list(resources), "verbs": verbs}


REVIEW_RULES = [
    rule("authentication.k8s.io", "tokenreviews", verbs=["create"]),
    rule("authorization.k8s.io", "subjectaccessreviews", verbs=["create"]),
]
METRICS_RULES = [{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]
PICKER_RULES = [
    rule("", "pods"),
    rule(V1, "inferencepools"),
    rule(ALPHA, "inferencepools", "inferencemodels", "inferenceobjectives", "inferencemodelrewrites"),
    rule(LLM_D, "inferenceobjectives", "inferencemodelrewrites"),
]


def load_yaml(*paths: Path | str) -> list[Json]:
    return [item for path in paths for item in yaml.safe_load_all(Path(path).read_text()) if item]


class ApiServer:
    """etcd and kube-apiserver, which run inside a `with` block. The methods act as the cluster's administrator."""

    http: httpx.Client
    """Set once the server has written its certificate."""

    def __init__(self, directory: Path) -> None:
        self.directory = Path(directory)
        self.host = LOOPBACK
        self.port, self._etcd_port, self._peer_port = (free_port() for _ in range(3))
        self.url = f"https://{self.host}:{self.port}"
        self.ca = self.directory / "certs" / "apiserver.crt"
        self.token = secrets.token_hex(16)
        self.kubeconfig = self.write_kubeconfig(self.token)
        self._processes: dict[str, Process] = {}

    def __enter__(self) -> Self:
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (self.directory / "sa.key").write_bytes(key)
        (self.directory / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        client, peer = (f"http://{self.host}:{port}" for port in (self._etcd_port, self._peer_port))
        try:
            self._spawn(
                "etcd",
                "--data-dir=etcd",
                "--unsafe-no-fsync",
                f"--listen-client-urls={client}",
                f"--advertise-client-urls={client}",
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster=default={peer}",
                "--heartbeat-interval=10",
                "--election-timeout=100",
            )
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._processes):
            self._kill(name)
        if hasattr(self, "http"):
            self.http.close()

    def start(self) -> None:
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers=http://{self.host}:{self._etcd_port}",
            f"--bind-address={self.host}",
            f"--advertise-address={self.host}",
            f"--secure-port={self.port}",
            "--permit-address-sharing",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certs",
            "--service-cluster-ip-range=127.255.0.0/16",
            "--authorization-mode=RBAC",
            "--token-auth-file=tokens.csv",
            f"--service-account-issuer={self.url}",
            "--service-account-key-file=sa.key",
            "--service-account-signing-key-file=sa.key",
            "--disable-admission-plugins=ServiceAccount",
            "--enable-priority-and-fairness=false",
            # This etcd is too old for it.
            "--feature-gates=WatchList=false",
        )
        until(self._ready, "the API server to be ready", timeout=150)

    def stop(self) -> None:
        """Kills the API server. etcd keeps the objects."""
        self._kill("kube-apiserver")

    def restart(self) -> None:
        """Restarts the API server. It forgets the history of changes, so resuming a watch gives 410."""
        self.stop()
        self.start()

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str = "application/json",
        **params: Any,
    ) -> Any:
        """The reply's JSON. Fails unless the status is 2xx; `self.http` does not."""
        content = None if body is None else json.dumps(body)
        headers = {"content-type": content_type}
        reply = self.http.request(method, path, content=content, params=params, headers=headers)
        assert reply.is_success, f"{method} {path}: {reply.status_code} {reply.text}"
        return reply.json()

    def apply(self, item: Json, namespace: str | None = None) -> Any:
        """Creates or replaces an object, as `kubectl apply --server-side` does."""
        path = path_of(item["apiVersion"], item["kind"], namespace, item["metadata"]["name"])
        kind = "application/apply-patch+yaml"
        return self.request("PATCH", path, item, content_type=kind, fieldManager="tests", force="true")

    def patch(self, path: str, changes: Json) -> Any:
        return self.request("PATCH", path, changes, content_type="application/merge-patch+json")

    def kubectl(self, *args: str | Path, input: str | None = None) -> str:
        """Standard output. Fails unless the command succeeds."""
        cache = f"--cache-dir={self.directory}/kubectl"
        command: list[str | Path] = [tool("kubectl"), f"--kubeconfig={self.kubeconfig}", cache, *args]
        result = subprocess.run(command, input=input, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def install_crds(self, crds: Sequence[Json]) -> None:
        """Creates or replaces CRDs (see `load_yaml`), and waits until they are served."""
        for crd in crds:
            self.apply(crd)
        for crd in crds:
            until(partial(self._serves, crd), crd["metadata"]["name"])

    def remove_crds(self, crds: Sequence[Json]) -> None:
        paths = [path_of(crd["apiVersion"], crd["kind"], name=crd["metadata"]["name"]) for crd in crds]
        for path in paths:
            self.request("DELETE", path)
        until(lambda: all(self.http.get(path).status_code == 404 for path in paths), "the CRDs to go")

    def namespace(self, labels: Mapping[str, str] | None = None) -> Namespace:
        """Creates a namespace. Without controllers it cannot be deleted, so each test takes its own."""
        metadata = {"generateName": "test-", "labels": labels or {}}
        created = self.request("POST", "/api/v1/namespaces", {"metadata": metadata})
        return Namespace(self, created["metadata"]["name"])

    def write_kubeconfig(
        self,
        token: str | None = None,
        *,
        token_file: Path | None = None,
        server: str | None = None,
        namespace: str = "default",
    ) -> Path:
        user = {"tokenFile": str(token_file)} if token_file else {"token": token}
        cluster = {"server": server or self.url, "certificate-authority": str(self.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}
            ],
        }
        path = self.directory / f"kubeconfig-{secrets.token_hex(4)}"
        path.touch(0o600)
        path.write_text(yaml.safe_dump(config))
        return path

    def _spawn(self, name: str, *args: str) -> None:
        log = self.directory / f"{name}.log"
        self._processes[name] = Process(
            name, [tool(name), *args], log, env={"GOGC": "400"}, cwd=self.directory
        )

    def _kill(self, name: str) -> None:
        self._processes.pop(name).stop(0)

    def _ready(self) -> bool:
        for process in self._processes.values():
            process.check()
        try:
            self.http = getattr(self, "http", None) or httpx.Client(
                base_url=self.url,
                verify=ssl.create_default_context(cafile=self.ca),
                headers={"authorization": f"Bearer {self.token}"},
                timeout=60,
                trust_env=False,
            )
            return self.http.get("/readyz").is_success
        except (OSError, httpx.TransportError):
            return False

    def _serves(self, crd: Json) -> bool:
        spec = crd["spec"]
        path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
        return self.http.get(path).is_success
