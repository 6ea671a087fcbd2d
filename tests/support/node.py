"""A real kube-controller-manager, and a stand-in for the scheduler and the kubelet that runs pods as processes."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from epp.tools.testbed.cluster import path_of
from epp.tools.testbed.fetch import tool
from epp.tools.testbed.process import Process
from tests.support.chart import mount, mounted_files, pod_picker

IMAGE = {"registry": "localhost:5000", "repository": "epp"}
_OWN_PORTS = ("--grpc-port=", "--grpc-health-port=", "--metrics-port=", "--admin-port=")


def controller_manager(server):
    """The controllers that act on what a chart installs. It listens on no port."""
    argv = [
        tool("kube-apiserver").with_name("kube-controller-manager"),
        f"--kubeconfig={server.kubeconfig}",
        "--controllers=deployment,replicaset,job,garbagecollector,serviceaccount-token",
        f"--service-account-private-key-file={server.directory}/sa.key",
        "--leader-elect=false",
        "--secure-port=0",
        "--kube-api-qps=200",
    ]
    return Process("the controller manager", argv, server.directory / "controllers.log")


class Node(ExitStack):
    """Runs one namespace's pods inside a `with` block. A pod of any image but `IMAGE` is ready with no process."""

    def __init__(self, namespace, directory, service="pool-epp"):
        super().__init__()
        self.namespace, self.directory = namespace, directory
        self.running = {}
        """The pods that are up, by name, each with its `Picker` or None."""
        self.job_logs = []
        self.gaps = 0
        """How often the Service was seen to lead to no running pod, since it first led to one."""
        self.selected = []
        self._served = False
        self._ready = set()
        self._stopping = set()
        self._server = namespace.server
        self._service = path_of("v1", "Service", namespace.name, service)

    def __enter__(self):
        stop, thread = threading.Event(), ThreadPoolExecutor(1)
        self._processes = self.enter_context(ExitStack())
        self.enter_context(thread)
        self.callback(thread.submit(self._run, stop).result)
        self.callback(stop.set)
        return self

    def pods(self):
        return self._server.request("GET", path_of("v1", "Pod", self.namespace.name))["items"]

    def start(self, name, spec):
        """The process of a pod's picker, started, or None."""
        first = spec["containers"][0]
        if not first["image"].startswith("{registry}/{repository}:".format(**IMAGE)):
            return None
        # Pods share one network here, so each gets ports of its own.
        args = [arg for arg in first["args"] if not arg.startswith(_OWN_PORTS)]
        return self._processes.enter_context(pod_picker(self.namespace, name, spec, args))

    def _run(self, stop):
        while not stop.wait(0.05):
            up = {
                name
                for name, picker in self.running.items()
                if not picker or picker.process.returncode is None
            }
            service = self._server.http.get(self._service)
            pods = self.pods()
            if service.is_success:
                self._observe(service.json()["spec"], [pod for pod in pods if pod["metadata"]["name"] in up])
            for pod in pods:
                self._sync(pod, up)

    def _observe(self, service, pods):
        self.selected = [
            pod["metadata"]["name"]
            for pod in pods
            if service["selector"].items() <= pod["metadata"]["labels"].items()
            and (
                service.get("publishNotReadyAddresses")
                or (pod["metadata"]["name"] in self._ready and "deletionTimestamp" not in pod["metadata"])
            )
        ]
        self.gaps += self._served and not self.selected
        self._served |= bool(self.selected)

    def _sync(self, pod, up):
        name, spec = pod["metadata"]["name"], pod["spec"]
        path = path_of("v1", "Pod", self.namespace.name, name)
        picker = self.running.get(name)
        if "nodeName" not in spec:
            self._server.http.post(
                f"{path}/binding", json={"metadata": {"name": name}, "target": {"name": "node"}}
            )
        elif "deletionTimestamp" in pod["metadata"]:
            if not (picker and name in up):
                self.running.pop(name, None)
                self._server.http.delete(path, params={"gracePeriodSeconds": 0})
            elif name not in self._stopping:
                self._stopping.add(name)
                picker.signal(signal.SIGTERM)
        elif spec["restartPolicy"] == "Never":
            if pod["status"]["phase"] == "Pending":
                self._server.patch(f"{path}/status", {"status": {"phase": self._run_job(spec)}})
        elif name not in self.running:
            self.running[name] = self.start(name, spec)
        elif (ready := not picker or picker.health("readiness") == "SERVING") != (name in self._ready):
            self._ready ^= {name}
            self.namespace.set_pod_status(name, None, ready=ready)

    def _run_job(self, spec):
        (first,) = spec["containers"]
        args = mount(first["args"], mounted_files(self.namespace, spec, first), self.directory)
        result = subprocess.run([sys.executable, "-m", "epp", *args], capture_output=True, text=True)
        self.job_logs.append(result.stdout + result.stderr)
        return "Failed" if result.returncode else "Succeeded"
