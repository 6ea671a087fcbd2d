"""The real router on a fake clock, with steady traffic and model servers that a test scripts."""

from collections import Counter
from heapq import heappop, heappush
from itertools import count
from random import Random

from epp.config import build_router
from epp.config.options import Settings
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Metrics, Request
from tests.support.routing import completed, config_of, route

UPSTREAM = config_of("queue-scorer", "kv-cache-utilization-scorer", "prefix-cache-scorer")


class Pool:
    def __init__(self, size=3, text=None, **settings):
        self.now, self.store, self.rng = 0.0, Datastore("pool"), Random(1)
        self.store.set_endpoints(Endpoint(f"e{i}", "127.0.0.1", i + 1) for i in range(size))
        self.pods = self.store.endpoints
        built = build_router(self.store, lambda: self.now, Random(2), text, settings=Settings(**settings))
        self.router = built.router
        self.health = self.router.outliers
        self.unscraped = set()
        self._timers, self._order, self._scraped_at = [], count(), -1

    def send(self, to=None, **fields):
        subset = frozenset([to.address]) if to else None
        fields = {"api": "chat", "body_bytes": 400, "prompts": [self.rng.randbytes(400)]} | fields
        return route(self.router, Request(subset=subset, context_key=hash((*fields["prompts"],)), **fields))

    def answer(self, to, status, times=1, **fields):
        for _ in range(times):
            with completed(self.send(to, **fields)) as booking:
                booking.respond(status)

    def eject(self, pod, peer):
        """Has `pod` fail while `peer` serves."""
        self.answer(pod, 500, times=3)
        self.answer(peer, 200, times=4)
        self.answer(pod, 500)

    def reached(self, count=30, **fields):
        """Where so many requests go while none of them ends."""
        bookings = [self.send(**fields) for _ in range(count)]
        for booking in bookings:
            booking.release(complete=True)
        return Counter(booking.lease.endpoint for booking in bookings)

    @property
    def states(self):
        return [self.health.state(pod).value for pod in self.store.endpoints]

    @property
    def ejections(self):
        return [self.health.records[pod].ejections for pod in self.store.endpoints]

    def after(self, seconds, action):
        heappush(self._timers, (self.now + seconds, next(self._order), action))

    def advance(self, seconds):
        end = self.now + seconds
        while self._timers and self._timers[0][0] <= end:
            at, _, action = heappop(self._timers)
            self.now = max(self.now, at)
            action()
        self.now = end
        if self.now - self._scraped_at >= 0.25:
            self._scraped_at = self.now
            for pod in self.store.endpoints:
                pod.failed_scrapes = pod.failed_scrapes + 1 if pod in self.unscraped else 0
                if pod not in self.unscraped:
                    self.store.set_metrics(pod, Metrics(self.now, 0.25, "vllm", 0, pod.inflight, 0.0))

    def run(self, seconds, server, rate=10, fields=dict):
        """Sends streamed requests, each of which `server(booking)` answers. Returns their bookings."""
        bookings = []
        for _ in range(round(seconds * rate)):
            self.advance(1 / rate)
            bookings.append(booking := self.send(stream=True, **fields()))
            server(booking)
        return bookings

    def serve(self, booking, seconds=2.0, *, status=200, complete=True):
        """Streams an answer. It ends with an error event of that `status`, or is cut if not `complete`."""

        def token():
            booking.lease.output_events += 1
            booking.first_token()

        def end():
            booking.lease.status = status
            booking.release(complete=complete)

        booking.respond(200)
        booking.stream_began()
        for second in range(int(seconds) + 1):
            self.after(min(seconds, second + 0.1), token)
        self.after(seconds, end)

    def hang(self, booking, patience_s):
        """Sends only comments, until the client leaves."""
        booking.respond(200)
        booking.stream_began()
        for second in range(int(patience_s)):
            self.after(second, lambda: booking.count_chunk(8))
        self.after(patience_s, lambda: booking.release(complete=False))


def refuse(booking, status):
    booking.respond(status)
    booking.release(complete=True)


def listed(*names, **fields):
    return {name: {"id": name, "created": 7, **fields} for name in names}
