"""Routers that share their state, with nothing around them."""

from random import Random

from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Metrics, Request
from epp.replication.mirror import Mirror
from epp.replication.outbox import Outbox
from tests.support.routing import Recorder, completed, route


def endpoints(count=3):
    """They have been scraped."""
    return [
        Endpoint(f"e{i}", "127.0.0.1", 8000 + i, uid=f"uid-{i}", metrics=Metrics(engine="vllm"))
        for i in range(count)
    ]


def prompt(name, size=6000):
    return "".join(f"{name} {i} " for i in range(size)).encode()[:size]


class Replica:
    def __init__(self, name, text=None, clock=lambda: 0.0, pool="pool"):
        self.name = name
        self.store = Datastore(pool, "default")
        self.store.set_endpoints(endpoints())
        self.store.synced = True
        self.outbox, self.recorder = Outbox(name, clock), Recorder()
        self.configured = build_router(
            self.store, clock, Random(name), text, observers=[self.recorder, self.outbox]
        )
        self.router = self.configured.router
        self.mirror = Mirror(name, self.router)

    def request(self, text=b"Hello", to=None, **fields):
        """`to` is the number of the only endpoint that may serve it."""
        subset = None if to is None else frozenset([f"127.0.0.1:{8000 + to}"])
        defaults = {"api": "completions", "model": "m", "prompts": [text], "body_bytes": len(text) + 30}
        return Request(subset=subset, arrived=self.router.clock(), **defaults | fields)

    def route(self, *args, **fields):
        return route(self.router, self.request(*args, **fields))

    def serve(self, *args, **fields):
        """A whole request. Returns the number of its endpoint."""
        with completed(self.route(*args, **fields)) as booking:
            booking.respond(200)
            booking.first_token()
        return booking.lease.endpoint.port - 8000

    @property
    def inflight(self):
        return [endpoint.inflight for endpoint in self.store.endpoints]

    def batches(self):
        return list(iter(lambda: self.outbox.take() if self.outbox.pending else None, None))

    def hear(self, other, age=0.0):
        for batch in other.batches():
            self.mirror.apply(batch, age)

    def reconcile(self, other):
        if self.mirror.reconcile(other.name, other.outbox.snapshot()):
            self.mirror.restore(other.name, other.outbox.open_bookings())
