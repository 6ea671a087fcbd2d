"""What a request holds once it is routed, and how that is counted."""

import json
import tracemalloc
from random import Random

import pytest

from epp.admin.history import History
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.events import Observer
from epp.core.types import Endpoint
from epp.extproc.budget import Budget
from epp.extproc.exchange import Processor
from epp.telemetry.recorder import TraceRecorder
from tests.extproc.test_exchange import request_body, request_headers, response_headers
from tests.support.routing import config_of

KIB = 1 << 10


class Gateway:
    """Opens requests on a picker that has only its own observers."""

    def __init__(self, endpoints, text=None, **options):
        self.store, self.last = Datastore(), b""
        router = build_router(self.store, lambda: 0.0, Random(0), text).router
        self.store.set_endpoints(Endpoint(f"pod-{i}", "127.0.0.1", 1 + i) for i in range(endpoints))
        self.processor = Processor(router, **options)

    def send(self, message):
        self.last = message

    def finish(self, status=0, details=""):
        pass

    def ask(self, prompt):
        exchange = self.processor(self)
        for message in request_headers(), request_body(json.dumps({"model": "m", "prompt": prompt}).encode()):
            exchange.receive(message.SerializeToString())
        return exchange


@pytest.mark.parametrize("text", [None, config_of("queue-scorer", "kv-cache-utilization-scorer")])
def test_an_open_request_keeps_neither_its_scores_nor_its_prompt(text, tmp_path):
    gateway = Gateway(1000, text)
    gateway.store.subscribe(History(gateway.store, lambda: 0.0, max_bytes=0))
    gateway.store.subscribe(recorder := TraceRecorder(tmp_path / "trace", 1 << 20, lambda: 0.0))
    gateway.ask("a" * 100_000)
    tracemalloc.start()
    try:
        exchanges = [gateway.ask("a" * 100_000) for _ in range(10)]
        recorder.close()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held / len(exchanges) < 16 * KIB


def test_a_prompt_is_kept_and_counted_while_a_third_partys_observer_may_read_it():
    class Reader(Observer):
        def responded(self, lease, served, headers):
            seen.extend(lease.request.prompts)

    seen, gateway = [], Gateway(1, budget=(budget := Budget(150 * KIB)))
    gateway.store.subscribe(Reader())
    first = gateway.ask("a" * 100 * KIB)
    assert (budget.bodies, budget.routed // (50 * KIB)) == (0, 2)
    gateway.ask("b" * 100 * KIB)
    assert b"--max-buffered-bytes" in gateway.last

    first.receive(response_headers().SerializeToString())
    assert b"a" * 100 * KIB in seen[0]
    assert 0 < budget.routed < 16 * KIB
    first.close()
    assert budget.total == 0
