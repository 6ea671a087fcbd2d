"""The CPU time of one pick by the default policy, in this process."""

import time
from collections import deque
from random import Random

from benchmarks.overhead.prompts import Prompts
from epp.apis.parse import read_body
from epp.config import build_router
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Metrics, Request


class Pool:
    """A busy pool: every endpoint has about four requests open, and fresh figures. Nothing is dialled."""

    def __init__(self, endpoints: int, request_bytes: int) -> None:
        self._now = 0.0
        self._size = request_bytes
        self._prompts = Prompts()
        self._open: deque[Booking] = deque()
        self._store = Datastore()
        self._router = build_router(self._store, lambda: self._now, Random(0)).router
        self._store.set_endpoints(Endpoint(f"pod-{i}", "127.0.0.1", 1 + i) for i in range(endpoints))
        self.time_picks(5 * endpoints)

    def time_picks(self, count: int) -> float:
        """Seconds for each: hashing, filtering, scoring, picking and booking."""
        store, total = self._store, 0.0
        for turn in range(count):
            self._now += 0.01
            if turn % 50 == 0:
                for endpoint in store.endpoints:
                    figures = Metrics(self._now, 1.0, "vllm", 0, endpoint.inflight, 0.3, 16, 32000)
                    store.set_metrics(endpoint, figures)
                for streaming in self._open:
                    streaming.lease.chunks += 25
            request = Request(path="/v1/chat/completions", arrived=self._now)
            read_body(request, self._prompts.body(self._size, 100))
            start = time.thread_time()
            booking = self._router.submit(request, lambda result: None)
            total += time.thread_time() - start
            booking.respond(200)
            self._open.append(booking)
            if len(self._open) > 2:
                self._open[-3].first_token()
            if len(self._open) > 4 * len(store.endpoints):
                self._open.popleft().release(complete=True)
        return total / count
