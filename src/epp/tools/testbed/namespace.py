"""Makes pods, pools, model rules and service accounts in one namespace of a test cluster."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epp.tools.testbed.envoy import Json
from epp.tools.testbed.wait import until

if TYPE_CHECKING:
    from epp.tools.testbed.cluster import ApiServer

V1 = "inference.networking.k8s.io"
ALPHA = "inference.networking.x-k8s.io"
_RBAC = "rbac.authorization.k8s.io"

Weights = Mapping[str, int | None]
"""Model names and their weights. None leaves the weight out."""


def path_of(api_version: str, kind: str, namespace: str | None = None, name: str | None = None) -> str:
    """The API server's path for a kind of object, or for one object."""
    plural = kind.lower()[:-1] + "ies" if kind.endswith("y") else kind.lower() + "s"
    root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))


class Namespace:
    """One namespace's objects. Each method that makes an object replaces one of the same name."""

    def __init__(self, server: "ApiServer", name: str) -> None:
        self.server = server
        self.name = name

    def apply(
        self, api_version: str, kind: str, name: str, metadata: Json | None = None, **fields: Any
    ) -> Any:
        item = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **(metadata or {})}}
        return self.server.apply(item | fields, self.name)

    def delete(self, item: Json) -> None:
        """Deletes an object that `apply` returned."""
        self.server.request("DELETE", self.path(item))

    def path(self, item: Json) -> str:
        return path_of(item["apiVersion"], item["kind"], self.name, item["metadata"]["name"])

    def pod(
        self,
        name: str,
        ip: str | None,
        labels: Mapping[str, str],
        *,
        annotations: Mapping[str, str] | None = None,
        ready: bool = True,
    ) -> Any:
        # A pod that is on a node stays Terminating after a delete.
        spec = {"nodeName": "node", "containers": [{"name": "server", "image": "none"}]}
        self.apply("v1", "Pod", name, {"labels": labels, "annotations": annotations or {}}, spec=spec)
        return self.set_pod_status(name, ip, ready=ready)

    def set_pod_status(self, name: str, ip: str | None, *, ready: bool = True) -> Any:
        status = {
            "phase": "Running",
            "podIP": ip,
            "podIPs": [{"ip": ip}] if ip else None,
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        return self.server.patch(path_of("v1", "Pod", self.name, name) + "/status", {"status": status})

    def drain_pod(self, name: str) -> None:
        """The pod becomes Terminating, and stays so."""
        self.server.request("DELETE", path_of("v1", "Pod", self.name, name))

    def delete_pod(self, name: str) -> None:
        self.server.request("DELETE", path_of("v1", "Pod", self.name, name), gracePeriodSeconds=0)

    def pool(self, name: str, labels: Mapping[str, str], ports: Sequence[int], group: str = V1) -> Any:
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

    def model(
        self,
        name: str,
        pool: str,
        model_name: str,
        targets: Weights | None = None,
        criticality: str | None = None,
    ) -> Any:
        """`targets` maps names to weights."""
        spec: Json = {"modelName": model_name, "poolRef": {"name": pool}}
        if targets:
            spec["targetModels"] = _weighted("name", targets)
        if criticality:
            spec["criticality"] = criticality
        return self.apply(f"{ALPHA}/v1alpha2", "InferenceModel", name, spec=spec)

    def objective(self, name: str, pool: str, priority: int, group: str = ALPHA) -> Any:
        spec = {"poolRef": {"name": pool}, "priority": priority}
        return self.apply(f"{group}/v1alpha2", "InferenceObjective", name, spec=spec)

    def rewrite(
        self,
        name: str,
        pool: str,
        rules: Mapping[str | None, Weights],
        group: str = ALPHA,
        field: str = "targets",
    ) -> Any:
        """`rules` maps a model (None for any) to its targets."""
        spec: Json = {"poolRef": {"name": pool}, "rules": []}
        for model, targets in rules.items():
            matches = {"matches": [{"model": {"value": model}}]} if model else {}
            spec["rules"].append({**matches, field: _weighted("modelRewrite", targets)})
        return self.apply(f"{group}/v1alpha2", "InferenceModelRewrite", name, spec=spec)

    def service_account(
        self, name: str, rules: Sequence[Json] = (), cluster_rules: Sequence[Json] = ()
    ) -> str:
        """Returns a token. Calling it again replaces the account's rules."""
        self.apply("v1", "ServiceAccount", name)
        subject = {"kind": "ServiceAccount", "name": name, "namespace": self.name}
        roles = ("Role", self.name, rules), ("ClusterRole", None, cluster_rules)
        for kind, namespace, granted in roles:
            common: Json = {"apiVersion": f"{_RBAC}/v1", "metadata": {"name": f"{self.name}-{name}"}}
            reference = {"apiGroup": _RBAC, "kind": kind, **common["metadata"]}
            binding = {"kind": f"{kind}Binding", "roleRef": reference, "subjects": [subject]}
            self.server.apply(common | {"kind": kind, "rules": list(granted)}, namespace)
            self.server.apply(common | binding, namespace)
            if granted:
                until(partial(self._allowed, name, granted[0]), f"the {kind} to take effect")
        return self.token(name)

    def token(self, account: str) -> str:
        path = path_of("v1", "ServiceAccount", self.name, account) + "/token"
        return str(self.server.request("POST", path, {"spec": {}})["status"]["token"])

    def kubeconfig(self, account: str) -> Path:
        return self.server.write_kubeconfig(self.token(account), namespace=self.name)

    def _allowed(self, account: str, granted: Json) -> bool:
        spec: Json = {"user": f"system:serviceaccount:{self.name}:{account}"}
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
        return bool(self.server.request("POST", path, {"spec": spec})["status"]["allowed"])


def _weighted(key: str, targets: Weights) -> list[Json]:
    return [{key: name, "weight": weight} if weight else {key: name} for name, weight in targets.items()]
