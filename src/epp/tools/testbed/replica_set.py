"""Envoy, pickers, Valkey and simulated model servers, with this process playing the part of Kubernetes."""

import json
import signal
from dataclasses import dataclass
from pathlib import Path

import httpx

from epp.tools.testbed.envoy import EnvoyConfig, Json, start_envoy
from epp.tools.testbed.process import LOOPBACK, answers, free_port
from epp.tools.testbed.samples import Samples
from epp.tools.testbed.stack import Service, Stack
from epp.tools.testbed.valkey import Valkey

_ASSIGNMENT = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment"


@dataclass(frozen=True, slots=True)
class _Gateway(EnvoyConfig):
    """An Envoy that watches a file listing the pickers, as a gateway follows a Service's endpoints."""

    members: Path = Path()

    def document(self) -> Json:
        document = EnvoyConfig.document(self)
        cluster = document["static_resources"]["clusters"][-1]
        del cluster["load_assignment"]
        source = {"path_config_source": {"path": str(self.members)}}
        cluster |= {"type": "EDS", "eds_cluster_config": {"eds_config": source}}
        return document | {"node": {"id": "gateway", "cluster": "gateway"}}


class ReplicaSet(Stack):
    """Pickers behind one Envoy, which can be added and removed under load. With `sharing`, Valkey joins them."""

    def __init__(self, pickers: int, sharing: bool, servers: int, *server_flags: object) -> None:
        super().__init__()
        self.pickers: list[Service] = []
        self._members = self.directory / "pickers.json"
        self._http = self.enter_context(httpx.Client(trust_env=False, verify=False, timeout=60))
        try:
            self.store = self.enter_context(Valkey()) if sharing else None
            self.pool = self.servers(servers, *server_flags)
            for _ in range(pickers):
                self.add()
            port, admin = free_port(), free_port()
            envoy = start_envoy(_Gateway(port, [0], admin, members=self._members), self.directory)
            self.enter_context(envoy).wait_until(lambda: answers(admin, "/ready"))
        except BaseException:
            self.close()
            raise
        self.url = f"http://{LOOPBACK}:{port}"

    def add(self) -> None:
        """Starts a picker, which gets traffic once it is ready."""
        shared = [f"--shared-state-url={self.store.url}"] if self.store else []
        self.pickers.append(
            self.picker(self.pool.addresses, "--drain-delay=1s", "--drain-timeout=120s", *shared)
        )
        self._publish()

    def remove(self, picker: Service, how: signal.Signals) -> None:
        picker.process.signal(how)
        self.pickers.remove(picker)
        self._publish()

    def roll(self) -> None:
        """Replaces every picker as a Deployment does, one new one first. The old ones may still be draining."""
        for picker in list(self.pickers):
            self.add()
            self.remove(picker, signal.SIGTERM)

    def metrics(self, picker: Service) -> Samples:
        return Samples(self._http.get(f"http://{LOOPBACK}:{picker.metrics_port}/metrics").text)

    def total(self, name: str) -> float:
        return sum(self.metrics(picker).value(name) or 0 for picker in self.pickers)

    def _publish(self) -> None:
        sockets = [{"socket_address": {"address": LOOPBACK, "port_value": p.ports[0]}} for p in self.pickers]
        endpoints = [{"lb_endpoints": [{"endpoint": {"address": socket}} for socket in sockets]}]
        draft = self._members.with_suffix(".new")
        resource = {"@type": _ASSIGNMENT, "cluster_name": "picker", "endpoints": endpoints}
        draft.write_text(json.dumps({"resources": [resource]}))
        # Envoy notices only a file that is moved into place.
        draft.replace(self._members)
