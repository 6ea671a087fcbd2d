"""A router over made-up endpoints, for tests that need more than `epp.testkit` shows.

It can ask one plugin directly, force a request onto an endpoint, and reach the router's own objects.
"""

from random import Random

import yaml

from epp.config import build, build_router
from epp.config.options import Settings
from epp.core.datastore import Datastore
from epp.plugin import Context, Endpoint, Metrics, Request
from tests.support.routing import route

GIE = "inference.networking.x-k8s.io/v1alpha1"
LLM_D = "llm-d.ai/v1alpha1"
NOW = 1000.0


def plugin(type_name, name=None, **parameters):
    return {"type": type_name, **({"name": name} if name else {}), "parameters": parameters}


def config(*plugins, api=LLM_D, **fields):
    """A plugin may be just its type."""
    entries = [{"type": p} if isinstance(p, str) else p for p in plugins]
    document = {"apiVersion": api, "kind": "EndpointPickerConfig", "plugins": entries, **fields}
    return yaml.safe_dump(document, sort_keys=False)


def profile(*refs, name="default"):
    return {"name": name, "plugins": [{"pluginRef": r} if isinstance(r, str) else r for r in refs]}


def new_context():
    return Context(lambda: NOW, Random(1))


def resolve(text, **options):
    return build(text, "c.yaml", new_context(), **options)


def request(*prompts, **fields):
    size = sum(map(len, prompts))
    return Request(**{"api": "completions", "model": "m", "prompts": prompts, "body_bytes": size} | fields)


class Pipeline:
    def __init__(self, text, count=3, environ=None):
        self.now = NOW
        self.store = Datastore()
        self.store.set_endpoints(Endpoint(f"e{i}", f"127.0.0.{i + 1}", 8000) for i in range(count))
        self.endpoints = self.store.endpoints
        settings = Settings(environ=environ or {})
        self.configured = build_router(
            self.store, lambda: self.now, Random(1), text, source="c.yaml", settings=settings
        )
        self.router = self.configured.router

    @property
    def context(self):
        return self.configured.context

    @property
    def resolved(self):
        return self.configured.config

    def scraped(self, age=0.0, **columns):
        """`scraped(waiting=[0, 4, 8])` gives each endpoint its value."""
        for endpoint, row in zip(self.endpoints, zip(*columns.values(), strict=True), strict=True):
            endpoint.metrics = Metrics(at=NOW - age, **dict(zip(columns, row, strict=True)))
        return self

    def send(self, to, *prompts, **fields):
        """Books a request on the endpoint of that number."""
        return route(self.router, request(*prompts, subset=frozenset([self.endpoints[to].address]), **fields))

    def _ask(self, name, method, prompts, fields):
        asked = request(*prompts, **fields)
        self.store.models.resolve(asked, self.context.rng)
        return getattr(self.context.plugins[name], method)(asked, self.store.endpoints)

    def scores(self, name, *prompts, **fields):
        return list(self._ask(name, "score", prompts, fields))

    def kept(self, name, *prompts, **fields):
        return [self.endpoints.index(e) for e in self._ask(name, "filter", prompts, fields)]

    def saturation(self):
        return self.router.saturation(self.store.endpoints)
