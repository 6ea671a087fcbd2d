"""A router with its history and admin port, in this process, over made-up endpoints and a clock that is set."""

import json
from contextlib import asynccontextmanager
from random import Random
from types import SimpleNamespace

import httpx

from epp.admin.decisions import detail
from epp.admin.gateway import GatewayWatch
from epp.admin.history import History
from epp.admin.pool_view import PoolView
from epp.admin.web import serve_admin
from epp.config import build_router
from epp.config.options import Settings
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Metrics, Request, Usage
from epp.telemetry.model_targets import ModelTargets
from epp.tools.testbed.process import LOOPBACK, free_port
from tests.support.routing import route

ONE_AT_A_TIME = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins: [{type: queue-scorer}, {type: concurrency-detector, parameters: {maxConcurrency: 1}}]
flowControl: {saturationDetector: {pluginRef: concurrency-detector}}
"""


def _as_sent(document):
    return json.loads(json.dumps(document, default=list, allow_nan=False))


def client(url):
    return httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=60)


class Rig:
    def __init__(self, names="abc", text=None, **limits):
        self.now, self.leader, self.watches, self.scrape_errors = 100.0, None, [], {}
        self.sharing, self.kv_events, self.discovery_error = None, {}, None
        self.trials = {"shadow": None, "canary": None}
        self.config = SimpleNamespace(source="built-in", generation=1, error=None)
        self.store = Datastore("pool", "default")
        self.store.set_endpoints(
            Endpoint(name, f"127.1.{i // 250}.{i % 250 + 1}", 8000, pod=name) for i, name in enumerate(names)
        )
        self.store.synced = True
        self.endpoints = self.store.endpoints
        self.history = History(self.store, self.clock, **limits)
        self.gateway = GatewayWatch(self.store, self.clock, lambda: self.leader)
        targets = ModelTargets(self.store)
        observers = [self.history, self.gateway, targets]
        self.router = build_router(self.store, self.clock, Random(1), text, observers=observers).router
        self.view = PoolView(
            Settings(pool_name="pool"),
            self.router,
            self.history,
            self.gateway,
            lambda: True,
            self.scrape_errors.get,
            lambda: self.watches,
            self.config,
            lambda: self.sharing,
            self.kv_events.get,
            targets.ready,
            lambda: self.trials,
            lambda: self.discovery_error,
        )
        for endpoint in self.endpoints:
            self.scraped(endpoint)

    def clock(self):
        return self.now

    def scraped(self, endpoint, **metrics):
        idle = {"engine": "vllm", "waiting": 0, "running": 0, "kv_usage": 0.0, "interval": 1e6}
        self.store.set_metrics(endpoint, Metrics(at=self.now, **idle | metrics))

    def request(self, id="r", prompt=b"word " * 800, to=None, **fields):
        fields = {"api": "chat", "model": "m", "path": "/v1/chat/completions", "arrived": self.now} | fields
        subset = to and frozenset(endpoint.address for endpoint in to)
        return Request(id=id, prompts=[prompt], body_bytes=len(prompt), subset=subset, **fields)

    def send(self, *args, status=200, served=None, cached=0, **fields):
        return self.answer(route(self.router, self.request(*args, **fields)), status, served, cached)

    def answer(self, booking, status=200, served=None, cached=0):
        """The first token takes a quarter of a second, and the other 19 half a second."""
        booking.respond(status, served)
        self.now += 0.25
        booking.first_token()
        self.now += 0.5
        booking.release(complete=True, usage=Usage(1000, 20, cached))
        return booking

    def latest(self):
        return _as_sent(detail(self.history.recent[-1], self.now))

    def pool(self):
        return _as_sent(self.view.pool())

    @asynccontextmanager
    async def serving(self, port=None):
        """Gives the admin port's URL."""
        self.port = port or free_port()
        self.stop = await serve_admin(self.view, self.port)
        try:
            yield f"http://{LOOPBACK}:{self.port}"
        finally:
            await self.stop()
