"""A router with flow control, driven by hand in virtual time."""

from random import Random

import yaml

from epp.config import build_router
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Metrics, Request, Usage
from tests.support.routing import submit

GIE = "inference.networking.x-k8s.io/v1alpha1"


def flow_config(*plugins, limit=1, api="llm-d.ai/v1alpha1", gate=True, **section):
    """With a `limit`, each endpoint takes that many requests. With None, the default detector judges."""
    declared = [{"type": p} if isinstance(p, str) else {"type": p[0], "parameters": p[1]} for p in plugins]
    document = {"apiVersion": api, "kind": "EndpointPickerConfig", "flowControl": section}
    if limit:
        declared.append({"type": "concurrency-detector", "parameters": {"maxConcurrency": limit}})
        document["saturationDetector"] = {"pluginRef": "concurrency-detector"}
    return yaml.safe_dump(
        document
        | {
            "featureGates": ["flowControl"] * gate,
            "plugins": [*declared, {"type": "queue-scorer"}],
            "schedulingProfiles": [{"name": "default", "plugins": [{"pluginRef": "queue-scorer"}]}],
        }
    )


class Pool:
    def __init__(self, text, size=1):
        self.now, self.alarms, self.open, self.sent, self.refused = 0.0, [], [], [], {}
        self.store = Datastore("pool")
        self.store.models.set_objectives({str(priority): priority for priority in range(-5, 6)})
        self.configured = build_router(
            self.store, lambda: self.now, Random(1), text, call_at=lambda *alarm: self.alarms.append(alarm)
        )
        self.router = self.configured.router
        self.flow = self.router.flow
        self.resize(size)

    def resize(self, size, roles=()):
        labels = [{"llm-d.ai/role": role} for role in roles] or [{}] * size
        self.store.set_endpoints(Endpoint(f"e{i}", "127.0.0.1", i + 1, labels=labels[i]) for i in range(size))

    def reload(self, text):
        self.configured.reload(text)

    def send(self, name, priority=0, tenant="t", size=100, model="", weight=1, subset=None, **headers):
        request = Request(name, headers=headers, arrived=self.now, body_bytes=size, api="chat", model=model)
        request.objective, request.fairness_id = str(priority), tenant
        request.tenant_weight, request.subset = weight, subset

        def done(result):
            if isinstance(result, Booking):
                self.open.append(result)
                self.sent.append(name)
            else:
                self.refused[name] = result.code.status, result.headers["x-llm-d-request-dropped-reason"]
                self.retry_after = int(result.headers["retry-after"])

        return submit(self.router, request, done)

    def finish(self, count=1, **usage):
        for _ in range(count):
            self.open.pop(0).release(complete=True, usage=Usage(**usage))

    def drain(self):
        while self.open:
            self.finish()
        return self.sent

    def wait(self, seconds):
        until = self.now + seconds
        while due := [alarm for alarm in self.alarms if alarm[0] <= until]:
            self.alarms.remove(alarm := min(due, key=lambda alarm: alarm[0]))
            self.now = max(self.now, alarm[0])
            alarm[1]()
        self.now = until

    def scrape(self, at=None, **figures):
        for endpoint in self.store.endpoints:
            self.store.set_metrics(endpoint, Metrics(self.now if at is None else at, 0.05, "vllm", **figures))
