"""The default policy as the built-in config builds it, with prompts given as bytes and a clock that tests move."""

from collections import Counter
from random import Random

from epp.apis.table import APIS
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Metrics, Request
from epp.plugins.cost.model import CostModel
from tests.support.routing import route


class Pool:
    def __init__(self, size=4, **gauges):
        self.now = 100.0
        self.rng = Random(1)
        self.store = Datastore()
        self.endpoints = [Endpoint(f"pod-{i}", "127.0.0.1", 8000 + i) for i in range(size)]
        self.store.set_endpoints(self.endpoints)
        self.configured = build_router(self.store, lambda: self.now, self.rng)
        self.router = self.configured.router
        self.model = self.configured.context.shared(CostModel, None)
        self.gauges = {
            "waiting": 0,
            "running": 0,
            "kv_usage": 0.0,
            "block_size": 16,
            "num_blocks": 20_000,
        } | gauges
        self.scrape_all()

    @property
    def scorer(self):
        return self.router.policy.scheduler.profiles["default"].scorers[0].plugin

    def scrape(self, endpoint, **gauges):
        self.store.set_metrics(endpoint, Metrics(self.now, 0.05, **self.gauges | gauges))

    def scrape_all(self):
        for endpoint in self.endpoints:
            self.scrape(endpoint)

    def text(self, size):
        return self.rng.randbytes(size)

    def request(self, *prompts, on=None, **fields):
        fields = {"api": "completions", "model": "base", "body_bytes": sum(map(len, prompts))} | fields
        fields["is_conversation"] = fields["api"] in APIS and APIS[fields["api"]].is_conversation
        return Request(prompts=prompts, subset=frozenset([on.address]) if on else None, **fields)

    def send(self, *prompts, **fields):
        booking = route(self.router, self.request(*prompts, **fields))
        assert not booking.decision.faults
        return booking

    def serve(self, *prompts, ttft=0.1, rest=1.0, status=200, usage=None, streamed=True, **fields):
        """One whole exchange on a pool that is otherwise left alone."""
        booking = self.send(*prompts, **fields)
        self.now += ttft
        booking.respond(status)
        if streamed and status == 200:
            booking.first_token()
        self.now += rest
        booking.release(complete=True, usage=usage)
        self.scrape_all()
        return booking.lease.endpoint

    def scores(self, *prompts, **fields):
        return self.scorer.score(
            self.request(*prompts, **{"target_model": "base"} | fields), self.store.endpoints
        )

    def cached(self, *prompts, **fields):
        return [round(tokens) for tokens in self.scores(*prompts, **fields).facts["cached_tokens"]]

    def burst(self, count, size=2000, **fields):
        picks = Counter(self.send(self.text(size), **fields).lease.endpoint for _ in range(count))
        return [picks[endpoint] for endpoint in self.endpoints]
