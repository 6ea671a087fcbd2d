"""The CPU time of a pick with targets, against one without, while 10,000 streams are open."""

import time
from collections import deque
from random import Random
from statistics import median

from benchmarks.overhead.prompts import Prompts
from benchmarks.routing.lab import show
from epp.apis.parse import read_body
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Metrics, Request

_STREAMS = 10_000
_REQUEST_BYTES = 4096
_ANSWER_S = 10.0
_TPOT_S = 0.05
_ROUNDS, _PICKS = 7, 200
_MAX_RATIO = 2.0


class _Pool:
    """Every answer runs at its target's pace, so none has slack, and a pick can pass over none of them."""

    def __init__(self, endpoints, *, targets):
        self._now, self._targets = 0.0, targets
        self._prompts, self._open, self._store = Prompts(), deque(), Datastore()
        self._router = build_router(self._store, lambda: self._now, Random(0)).router
        self._store.set_endpoints(Endpoint(f"pod-{i}", "127.0.0.1", 1 + i) for i in range(endpoints))
        for _ in range(_STREAMS // _PICKS):
            self.time_picks()

    def time_picks(self):
        """Seconds for each: hashing, scoring, picking and booking."""
        store, total_s = self._store, 0.0
        for endpoint in store.endpoints:
            store.set_metrics(endpoint, Metrics(self._now, 1.0, "vllm", 0, endpoint.inflight, 0.3, 16, 10**6))
        for booking in self._open:
            booking.lease.chunks = booking.lease.output_events = 1 + int(
                (self._now - booking.lease.started) / _TPOT_S
            )
        for _ in range(_PICKS):
            request = Request(path="/v1/chat/completions", arrived=self._now)
            read_body(request, self._prompts.body(_REQUEST_BYTES, 100))
            if self._targets:
                request.ttft_target_s, request.tpot_target_s = 2.0, _TPOT_S
            began = time.thread_time()
            booking = self._router.submit(request, lambda result: None)
            total_s += time.thread_time() - began
            assert not booking.decision.faults
            # The first token comes as predicted. Otherwise the policy would distrust its forecast, and do less.
            run = booking.decision.runs[0]
            ttft_s = run.columns[0].scores.facts["ttft"][run.scored.index(booking.lease.endpoint)]
            booking.lease.started -= ttft_s
            booking.respond(200)
            booking.stream_began()
            booking.first_token()
            booking.lease.started, booking.lease.output_events = self._now, 1
            self._open.append(booking)
            self._now += _ANSWER_S / _STREAMS
            if len(self._open) > _STREAMS:
                self._open.popleft().release(complete=False)
        self.terms = run.columns[0].scores.terms
        return total_s / _PICKS


def pick_cost(lab):
    rows = []
    for endpoints in 8, 32, 200:
        plain, placed = _Pool(endpoints, targets=False), _Pool(endpoints, targets=True)
        rounds = [(plain.time_picks(), placed.time_picks()) for _ in range(_ROUNDS)]
        assert all(placed.terms["harm"]), "the picks with targets had no answers to weigh"
        without_s = median(without_s for without_s, _ in rounds)
        rows.append([endpoints, f"{1e6 * without_s:.0f}", median(b / a for a, b in rounds)])
    show(f"A pick with {_STREAMS:,} open streams", ["Pods", "Without targets, µs", "With them, ratio"], rows)
    return all(ratio <= _MAX_RATIO for _, _, ratio in rows)
