"""A real etcd and kube-apiserver on loopback. No controller or kubelet runs: tests play their part."""

import json
import random
import secrets
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from epp.tools.testbed.process import LOOPBACK, Process, free_port
from tests.support.tools import tool
from tests.support.wait import until

CRDS = sorted((Path(__file__).parents[2] / "config" / "crds").rglob("*.yaml"))
V1 = "inference.networking.k8s.io"
ALPHA = "inference.networking.x-k8s.io"
LLM_D = "llm-d.ai"
READ = ["get", "list", "watch"]
_RBAC = "rbac.authorization.k8s.io"


def loopback_ip():
    """An address for a pod, which no other test is likely to use."""
    pick = random.SystemRandom().randrange
    return f"127.{pick(1, 255)}.{pick(256)}.{pick(2, 255)}"


def rule(group, *resources, verbs=READ):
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


def path_of(api_version, kind, namespace=None, name=None):
    plural = kind.lower()[:-1] + "ies" if kind.endswith("y") else kind.lower() + "s"
    root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))


def load_yaml(*paths):
    return [item for path in paths for item in yaml.safe_load_all(Path(path).read_text()) if item]


class ApiServer:
    """Use it in a `with`. Its methods act as the cluster's administrator."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.host = LOOPBACK
        self.port, self._etcd_port, self._peer_port = (free_port() for _ in range(3))
        self.url = f"https://{self.host}:{self.port}"
        self.ca = self.directory / "certs" / "apiserver.crt"
        self.token = secrets.token_hex(16)
        self.kubeconfig = self.write_kubeconfig(self.token)
        self.http = None
        self._processes = {}

    def __enter__(self):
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

    def __exit__(self, *_):
        for name in list(self._processes):
            self._kill(name)
        if self.http:
            self.http.close()

    def start(self):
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

    def stop(self):
        """Kills the API server. etcd keeps the objects."""
        self._kill("kube-apiserver")

    def restart(self):
        """Also forgets the history of changes, so that resuming a watch gives 410."""
        self.stop()
        self.start()

    def request(self, method, path, body=None, *, content_type="application/json", **params):
        """The reply's JSON. Fails unless the status is 2xx; `self.http` does not."""
        content = None if body is None else json.dumps(body)
        headers = {"content-type": content_type}
        reply = self.http.request(method, path, content=content, params=params, headers=headers)
        assert reply.is_success, f"{method} {path}: {reply.status_code} {reply.text}"
        return reply.json()

    def apply(self, item, namespace=None):
        """Creates or replaces an object, as `kubectl apply --server-side` does."""
        path = path_of(item["apiVersion"], item["kind"], namespace, item["metadata"]["name"])
        kind = "application/apply-patch+yaml"
        return self.request("PATCH", path, item, content_type=kind, fieldManager="tests", force="true")

    def patch(self, path, changes):
        return self.request("PATCH", path, changes, content_type="application/merge-patch+json")

    def kubectl(self, *args, input=None):
        """Standard output. Fails unless the command succeeds."""
        cache = f"--cache-dir={self.directory}/kubectl"
        command = [tool("kubectl"), f"--kubeconfig={self.kubeconfig}", cache, *args]
        result = subprocess.run(command, input=input, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def install_crds(self, crds):
        """Creates or replaces CRDs (see `load_yaml`), and waits until they are served."""
        for crd in crds:
            self.apply(crd)
        for crd in crds:
            until(lambda crd=crd: self.http.get(_served_path(crd)).is_success, crd["metadata"]["name"])

    def remove_crds(self, crds):
        paths = [path_of(crd["apiVersion"], crd["kind"], name=crd["metadata"]["name"]) for crd in crds]
        for path in paths:
            self.request("DELETE", path)
        until(lambda: all(self.http.get(path).status_code == 404 for path in paths), "the CRDs to go")

    def namespace(self, labels=None):
        """A new one. Without controllers a namespace cannot be deleted, so each test takes its own."""
        metadata = {"generateName": "test-", "labels": labels or {}}
        created = self.request("POST", "/api/v1/namespaces", {"metadata": metadata})
        return Namespace(self, created["metadata"]["name"])

    def write_kubeconfig(self, token=None, *, token_file=None, server=None, namespace="default"):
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

    def _spawn(self, name, *args):
        log = self.directory / f"{name}.log"
        self._processes[name] = Process(
            name, [tool(name), *args], log, env={"GOGC": "400"}, cwd=self.directory
        )

    def _kill(self, name):
        self._processes.pop(name).stop(0)

    def _ready(self):
        for process in self._processes.values():
            process.check()
        try:
            self.http = self.http or httpx.Client(
                base_url=self.url,
                verify=ssl.create_default_context(cafile=self.ca),
                headers={"authorization": f"Bearer {self.token}"},
                timeout=60,
                trust_env=False,
            )
            return self.http.get("/readyz").is_success
        except (OSError, httpx.TransportError):
            return False


def _served_path(crd):
    spec = crd["spec"]
    return f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"


class Namespace:
    """The objects of one test. Each method that makes an object replaces one of the same name."""

    def __init__(self, server, name):
        self.server = server
        self.name = name

    def apply(self, api_version, kind, name, metadata=None, **fields):
        item = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **(metadata or {})}}
        return self.server.apply(item | fields, self.name)

    def delete(self, item):
        """Takes what `apply` returned."""
        self.server.request("DELETE", self.path(item))

    def path(self, item):
        return path_of(item["apiVersion"], item["kind"], self.name, item["metadata"]["name"])

    def pod(self, name, ip, labels, *, annotations=None, ready=True):
        # A pod that is on a node stays Terminating after a delete.
        spec = {"nodeName": "node", "containers": [{"name": "server", "image": "none"}]}
        self.apply("v1", "Pod", name, {"labels": labels, "annotations": annotations or {}}, spec=spec)
        return self.set_pod_status(name, ip, ready=ready)

    def set_pod_status(self, name, ip, *, ready=True):
        status = {
            "phase": "Running",
            "podIP": ip,
            "podIPs": [{"ip": ip}] if ip else None,
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        return self.server.patch(path_of("v1", "Pod", self.name, name) + "/status", {"status": status})

    def drain_pod(self, name):
        """The pod becomes Terminating, and stays so."""
        self.server.request("DELETE", path_of("v1", "Pod", self.name, name))

    def delete_pod(self, name):
        self.server.request("DELETE", path_of("v1", "Pod", self.name, name), gracePeriodSeconds=0)

    def pool(self, name, labels, ports, group=V1):
        if group == ALPHA:
            (port,) = ports
            spec = {"selector": labels, "targetPortNumber": port, "extensionRef": {"name": "epp"}}
            return self.apply(f"{ALPHA}/v1alpha2", "InferencePool", name, spec=spec)
        spec = {
            "selector": {"matchLabels": labels},
            "targetPorts": [{"number": port} for port in ports],
            "endpointPickerRef": {"name": "epp", "port": {"number": 9002}},
        }
        return self.apply(f"{V1}/v1", "InferencePool", name, spec=spec)

    def model(self, name, pool, model_name, targets=None, criticality=None):
        """`targets` maps names to weights."""
        spec = {"modelName": model_name, "poolRef": {"name": pool}}
        if targets:
            spec["targetModels"] = _weighted("name", targets)
        if criticality:
            spec["criticality"] = criticality
        return self.apply(f"{ALPHA}/v1alpha2", "InferenceModel", name, spec=spec)

    def objective(self, name, pool, priority, group=ALPHA):
        spec = {"poolRef": {"name": pool}, "priority": priority}
        return self.apply(f"{group}/v1alpha2", "InferenceObjective", name, spec=spec)

    def rewrite(self, name, pool, rules, group=ALPHA, field="targets"):
        """`rules` maps a model (None for any) to its targets."""
        spec = {"poolRef": {"name": pool}, "rules": []}
        for model, targets in rules.items():
            matches = {"matches": [{"model": {"value": model}}]} if model else {}
            spec["rules"].append({**matches, field: _weighted("modelRewrite", targets)})
        return self.apply(f"{group}/v1alpha2", "InferenceModelRewrite", name, spec=spec)

    def service_account(self, name, rules=(), cluster_rules=()):
        """Returns a token. Calling it again replaces the account's rules."""
        self.apply("v1", "ServiceAccount", name)
        subject = {"kind": "ServiceAccount", "name": name, "namespace": self.name}
        roles = ("Role", self.name, rules), ("ClusterRole", None, cluster_rules)
        for kind, namespace, granted in roles:
            common = {"apiVersion": f"{_RBAC}/v1", "metadata": {"name": f"{self.name}-{name}"}}
            reference = {"apiGroup": _RBAC, "kind": kind, **common["metadata"]}
            binding = {"kind": f"{kind}Binding", "roleRef": reference, "subjects": [subject]}
            self.server.apply(common | {"kind": kind, "rules": list(granted)}, namespace)
            self.server.apply(common | binding, namespace)
            if granted:
                until(lambda first=granted[0]: self._allowed(name, first), f"the {kind} to take effect")
        return self.token(name)

    def token(self, account):
        path = path_of("v1", "ServiceAccount", self.name, account) + "/token"
        return self.server.request("POST", path, {"spec": {}})["status"]["token"]

    def kubeconfig(self, account):
        return self.server.write_kubeconfig(self.token(account), namespace=self.name)

    def _allowed(self, account, granted):
        spec = {"user": f"system:serviceaccount:{self.name}:{account}"}
        verb = granted["verbs"][0]
        if "nonResourceURLs" in granted:
            spec["nonResourceAttributes"] = {"path": granted["nonResourceURLs"][0], "verb": verb}
        else:
            spec["resourceAttributes"] = {
                "namespace": self.name,
                "group": granted["apiGroups"][0],
                "resource": granted["resources"][0],
                "name": granted.get("resourceNames", [""])[0],
                "verb": verb,
            }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return self.server.request("POST", path, {"spec": spec})["status"]["allowed"]


def _weighted(key, targets):
    return [{key: name} | ({"weight": weight} if weight else {}) for name, weight in targets.items()]


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Has every CRD of config/crds. A test that changes them, or stops it, must put that right."""
    with ApiServer(tmp_path_factory.mktemp("cluster")) as server:
        server.install_crds(load_yaml(*CRDS))
        yield server


@pytest.fixture
def namespace(cluster):
    return cluster.namespace()
