"""The CPU that one request costs the router, from its pick to its release. These figures are not simulated."""

from collections import deque
from random import Random
from statistics import median
from time import perf_counter

from benchmarks.routing.lab import show
from epp.apis.parse import set_api
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.plugin import Endpoint, Metrics, Request, Usage
from epp.tools.sim.policies import POLICIES

_CONFIGS = {
    "default": None,
    "gie": POLICIES["gie"].build.text,
    "llm-d": POLICIES["llm-d"].build.text,
    "no scorer": "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\nplugins: [{type: random-picker}]",
}


class _Pool:
    """Every endpoint is busy, and every prompt opens with the same quarter."""

    def __init__(self, text, endpoints, size):
        self.now, self.size, self.open = 0.0, size, deque()
        self.rng = Random(0)
        self.shared = self.rng.randbytes(size // 4)
        store = Datastore()
        store.set_endpoints(Endpoint(str(i), "127.0.0.1", 1 + i) for i in range(endpoints))
        self.router = build_router(store, lambda: self.now, Random(0), text).router
        for endpoint in store.endpoints:
            store.set_metrics(endpoint, Metrics(0, 1e9, "vllm", 0, 0, 0.0, 16, 19_200))
        for endpoint in store.endpoints * 2:
            self.open.append(self._start(self._request(subset=frozenset([endpoint.address]))))

    def _request(self, **fields):
        prompt = self.shared + self.rng.randbytes(self.size * 3 // 4 + self.rng.randrange(-99, 99))
        request = Request(model="m", prompts=[prompt], body_bytes=len(prompt), **fields)
        set_api(request, "chat")
        return request

    def _start(self, request):
        booking = self.router.submit(request, lambda result: None)
        self.now += self.size * 5e-5 / len(self.router.store.endpoints)
        booking.respond(200)
        booking.first_token()
        return booking

    def time_one(self):
        request, usage = self._request(), Usage(self.size // 4, 100)
        began = perf_counter()
        self.open.append(self._start(request))
        self.open.popleft().release(complete=True, usage=usage)
        return perf_counter() - began


def request_path(lab):
    rows = []
    for size, endpoints in ((4000, 10), (4000, 100), (4000, 1000), (400_000, 100)):
        pools = [_Pool(text, endpoints, size) for text in _CONFIGS.values()]
        # In turns, so that a noisy machine is as noisy for each.
        rounds = [[median(pool.time_one() for _ in range(50)) for pool in pools] for _ in range(12)]
        rows.append(
            [f"{size // 1000} KB", endpoints, *(round(1e6 * median(t)) for t in zip(*rounds, strict=True))]
        )
    show("Microseconds for each request", ["Prompt", "Endpoints", *_CONFIGS], rows)
