"""Helm, and the part of a kubelet that turns a pod's spec into processes."""

import base64
import json
import os
import subprocess
from pathlib import Path

import httpx
import yaml

from epp.tools.testbed.cluster import path_of
from epp.tools.testbed.envoy import find_envoy
from epp.tools.testbed.fetch import tool
from epp.tools.testbed.process import LOOPBACK, Process, answers, listening
from epp.tools.testbed.wait import until
from tests.support.stack import Picker, free_port

CHART = Path(__file__).parents[2] / "charts" / "epp"
SERVERS = {"app": "vllm"}
SELECTED = {"inferencePool.modelServers.matchLabels": SERVERS}

# Other projects' kinds, which the chart and config/gateway use.
_FOREIGN = {
    "networking.istio.io": {"DestinationRule": "v1", "EnvoyFilter": "v1alpha3"},
    "networking.gke.io": {"HealthCheckPolicy": "v1", "GCPBackendPolicy": "v1"},
    "monitoring.coreos.com": {"ServiceMonitor": "v1", "PrometheusRule": "v1"},
    "monitoring.googleapis.com": {"PodMonitoring": "v1"},
    "gateway.networking.k8s.io": {"Gateway": "v1", "HTTPRoute": "v1"},
}


def foreign_crds():
    """Stand-ins that accept any spec."""
    return [_stand_in(group, *kind) for group, kinds in _FOREIGN.items() for kind in kinds.items()]


def _stand_in(group, kind, version):
    plural = kind.lower().replace("policy", "policie") + "s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    approval = {"api-approved.kubernetes.io": "unapproved, a stand-in for tests"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": approval},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


class Refused(Exception):
    """Helm failed; this is what it printed."""


def nested(values):
    """From `{"a.b": 1}`. Only the top keys are split, and `ext` is short for `inferenceExtension`."""
    tree = {}
    for dotted, value in values.items():
        *parents, leaf = ["inferenceExtension" if key == "ext" else key for key in dotted.split(".")]
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree


def helm(*args, values=None, kubeconfig=os.devnull):
    """`values` is a dict for `nested`, or a file's text."""
    text = values if isinstance(values, str) else json.dumps(nested(values or {}))
    command = [tool("helm"), *args, *(["--values=-"] if values is not None else [])]
    environ = os.environ | {"KUBECONFIG": str(kubeconfig), "no_proxy": "*", "NO_PROXY": "*"}
    # Helm's own limit on its rate of requests would be most of an upgrade's time.
    environ |= {"HELM_QPS": "1000", "HELM_BURST_LIMIT": "1000"}
    result = subprocess.run(command, input=text, env=environ, capture_output=True, text=True, timeout=150)
    if result.returncode:
        raise Refused(result.stderr)
    return result


class Manifest:
    """A release's objects."""

    def __init__(self, text):
        self.text = text
        self.objects = [item for item in yaml.safe_load_all(text) if item]
        self.kinds = {item["kind"] for item in self.objects}
        (self.deployment,) = (
            o
            for o in self.objects
            if o["kind"] == "Deployment" and not o["metadata"]["name"].endswith("-valkey")
        )
        self.template = self.deployment["spec"]["template"]
        self.pod = self.template["spec"]
        self.picker = self.pod["containers"][0]
        self.sidecar = self.pod.get("initContainers", [None])[-1]
        self.flags = dict(arg.removeprefix("--").split("=", 1) for arg in self.picker["args"])

    def one(self, kind, name=None):
        (found,) = (o for o in self.objects if o["kind"] == kind and name in (None, o["metadata"]["name"]))
        return found


def render(values, release="pool", namespace="models", options=()):
    command = ["template", release, CHART, f"--namespace={namespace}", *options]
    return Manifest(helm(*command, values=values).stdout)


def notes(values, options=()):
    """What Helm prints after an install."""
    command = ["install", "pool", CHART, "--dry-run=client", "--output=json", *options]
    return json.loads(helm(*command, values=values).stdout)["info"]["notes"]


class Release(Manifest):
    """Installs or upgrades the chart. Ports that are not given are free ones, so that its pods can run."""

    def __init__(self, namespace, values, name="pool"):
        self.namespace, self.name = namespace, name
        ports = ("extProcPort", "metricsPort", "flags.grpc-health-port", "flags.admin-port")
        ports += tuple(f"sidecar.envoy.{port}" for port in ("port", "readinessPort", "adminPort"))
        local = {f"ext.{port}": free_port() for port in ports} | {"ext.sidecar.envoy.address": LOOPBACK}
        self.values = local | values
        self.upgrade({})

    def helm(self, *args, values=None):
        where = f"--namespace={self.namespace.name}"
        return helm(*args, where, values=values, kubeconfig=self.namespace.server.kubeconfig)

    def upgrade(self, changes):
        self.values |= changes
        result = self.helm("upgrade", "--install", self.name, CHART, "--output=json", values=self.values)
        self.warnings = result.stderr
        super().__init__(json.loads(result.stdout)["manifest"])

    def live(self, api_version, kind, name=None, **params):
        return self.namespace.server.request(
            "GET", path_of(api_version, kind, self.namespace.name, name), **params
        )

    def endpoints(self):
        """The names of the pods that the Service selects."""
        selector = self.live("v1", "Service", f"{self.name}-epp")["spec"]["selector"]
        pods = self.live("v1", "Pod", labelSelector=",".join(f"{k}={v}" for k, v in selector.items()))
        return [pod["metadata"]["name"] for pod in pods["items"]]

    def create_pod(self, suffix):
        """What the Deployment's controller and the scheduler would make."""
        name = f"{self.name}-epp-5d9c7b-{suffix}"
        spec = self.pod | {"nodeName": "node"}
        self.namespace.apply("v1", "Pod", name, self.template["metadata"], spec=spec)
        return name

    def run_picker(self, name, *extra):
        """The picker's container, with its arguments, variables, files and service account. Not started."""
        return pod_picker(self.namespace, name, self.pod, [*self.picker["args"], *extra])

    def run_sidecar(self, directory):
        """Returns the process and a client for it, once its start-up probe passes."""
        args = mount(self.sidecar["args"], mounted_files(self.namespace, self.pod, self.sidecar), directory)
        assert self.sidecar["command"] == ["envoy"]
        process = Process("Envoy", [find_envoy(), *args], directory / "envoy.log")
        probe = self.sidecar["startupProbe"]["httpGet"]
        process.wait_until(lambda: answers(probe["port"], probe["path"]))
        service = self.one("Service", f"{self.name}-epp")
        (port,) = (port["port"] for port in service["spec"]["ports"] if port["name"] == "http")
        return process, httpx.Client(
            base_url=f"http://{LOOPBACK}:{port}", timeout=60, trust_env=False, verify=False
        )

    def run_valkey(self, directory, port):
        """The bundled store's container, on a loopback port."""
        pod = self.one("Deployment", f"{self.name}-epp-valkey")["spec"]["template"]["spec"]
        (spec,) = pod["containers"]
        argv = [
            *mount(spec["command"], mounted_files(self.namespace, pod, spec), directory),
            "--bind",
            LOOPBACK,
            "--port",
            port,
        ]
        env = {"PATH": f"{tool('valkey-server').parent}{os.pathsep}{os.defpath}"}
        process = Process("Valkey", argv, directory / "valkey.log", env=env, cwd=directory)
        return process.wait_until(lambda: listening(port))


def mounted_files(namespace, pod, spec):
    """What the container `spec` finds in the ConfigMap and Secret volumes of the pod's spec, by path."""

    def data(kind, name):
        return namespace.server.request("GET", path_of("v1", kind, namespace.name, name)).get("data", {})

    def contents(volume):
        if source := volume.get("configMap"):
            yield from data("ConfigMap", source["name"]).items()
        for source in volume.get("projected", {}).get("sources", ()):
            secret = data("Secret", source["secret"]["name"])
            for item in source["secret"]["items"]:
                yield item["path"], base64.b64decode(secret[item["key"]]).decode()

    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    return {
        f"{place['mountPath']}/{name}": text
        for place in spec["volumeMounts"]
        for name, text in contents(volumes[place["name"]])
    }


def pod_picker(namespace, name, pod, args):
    """A `Picker` with the variables, files and service account of the pod's first container."""
    spec = pod["containers"][0]
    fields = {"metadata.name": name, "metadata.namespace": namespace.name}
    env = {
        item["name"]: item.get("value") or fields[item["valueFrom"]["fieldRef"]["fieldPath"]]
        for item in spec["env"]
    }
    env["KUBECONFIG"] = namespace.kubeconfig(pod["serviceAccountName"])
    return container(args, env, mounted_files(namespace, pod, spec))


def container(args, env, files):
    """A `Picker` that is given nothing but `args` and its ports. Its directory stands for `/`."""
    picker = Picker(*args, env=env, ready=False, omit=["--secure-serving", "--metrics-endpoint-auth"])
    enter = ["/bin/sh", "-c", 'cd "$0" && exec "$@"', picker.directory]
    picker.argv = enter + mount(picker.argv, files, picker.directory)
    return picker


def mount(args, files, root):
    """Writes the files under `root`, and returns the arguments with their paths changed to match."""
    for path, text in files.items():
        target = root / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text)
        args = [arg.replace(path, str(target)) for arg in args]
    return args


def wait_for_endpoints(picker, count):
    """Until the picker has that many, and has scraped each."""

    def scraped():
        return sum(bool(endpoint["engine"]) for endpoint in picker.pool()["endpoints"]) == count

    until(scraped, f"{count} scraped endpoints")
