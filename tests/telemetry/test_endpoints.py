"""The series that tell a queue from a slow pod, and a missing adapter from one that loads on demand."""

from random import Random

import pytest

from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.model_rules import Rule
from epp.core.types import Endpoint, Request, Usage
from epp.telemetry.metrics import Telemetry
from tests.support.routing import route
from tests.support.stack import Samples


class Rig:
    def __init__(self):
        self.now, self.store = 100.0, Datastore("pool")
        self.telemetry = Telemetry(self.store, lambda: self.now, schemes=["gie"], staleness=2)
        self.router = build_router(self.store, lambda: self.now, Random(0)).router
        self.telemetry.watch(self.router)
        self.store.set_endpoints(
            Endpoint(name, f"127.0.0.{n}", 1) for n, name in enumerate(["fast", "slow"], 1)
        )

    def serve(self, host="127.0.0.1", status=200, model="m", waited_s=0.0, ttft_s=0.1, prompt=b"x"):
        request = Request(api="chat", model=model, prompts=[prompt], stream=True, subset=frozenset({host}))
        request.arrived = self.now - waited_s
        booking = route(self.router, request)
        booking.respond(status)
        self.now += ttft_s
        booking.first_token()
        self.now += 1
        booking.release(complete=True, usage=Usage(len(prompt) // 4, 50, 0))

    def value(self, series, **labels):
        return Samples(self.telemetry.render().decode()).value(series, **labels)


def test_a_wait_in_the_picker_is_not_the_endpoints():
    rig = Rig()
    rig.serve(waited_s=3, ttft_s=0.5)
    rig.serve(status=500)
    assert rig.value("epp_request_wait_seconds_sum") == 3
    assert rig.value("epp_endpoint_ttft_seconds_sum", endpoint_name="fast") == 0.5
    for outcome in "completed", "failed":
        assert rig.value("epp_endpoint_requests_total", endpoint_name="fast", outcome=outcome) == 1
        assert rig.value("epp_endpoint_requests_total", endpoint_name="slow", outcome=outcome) == 0


def test_a_slow_pod_shows_in_its_learned_speed_and_its_series_leave_with_it():
    rig, rng = Rig(), Random(0)
    assert b"epp_endpoint_speed_ratio" not in rig.telemetry.render()
    for _ in range(60):
        for host, tokens_per_s in ("127.0.0.1", 10_000), ("127.0.0.2", 2500):
            tokens = rng.randint(2000, 8000)
            rig.serve(host, ttft_s=tokens / tokens_per_s, prompt=rng.randbytes(4 * tokens))
    fast, slow = (
        rig.value("epp_endpoint_prefill_tokens_per_second", endpoint_name=n) for n in ("fast", "slow")
    )
    assert fast / slow == pytest.approx(4, rel=0.3)
    assert rig.value("epp_endpoint_speed_ratio", endpoint_name="slow") < 0.7
    rig.store.set_endpoints(rig.store.endpoints[:1])
    assert b'endpoint_name="slow"' not in rig.telemetry.render()


@pytest.fixture
def rig():
    rig = Rig()
    rig.store.models.set_inference_models([Rule("chat", "chat", [("v2", 1)])])
    for endpoint in rig.store.endpoints:
        endpoint.models = {"base": {}, "v1": {}}
    return rig


def test_a_model_is_not_ready_while_its_unlisted_target_fails(rig, caplog):
    assert rig.value("inference_model_ready") == 1
    rig.serve(model="chat", status=404)
    rig.serve(model="chat", status=404)
    assert rig.value("inference_model_ready") == 0
    assert rig.value("epp_model_target_errors_total", model_name="chat", target_model_name="v2") == 2
    assert caplog.text.count("no pod lists a rule's target") == 1
    rig.serve(model="chat")
    assert rig.value("inference_model_ready") == 1


@pytest.mark.parametrize("remedy", ["listed", "unknown list", "no weight"])
def test_a_failing_target_is_no_reason_alone(rig, remedy):
    rig.serve(model="chat", status=404)
    if remedy == "no weight":
        rig.store.models.set_inference_models([Rule("chat", "chat", [("v1", 1), ("v2", 0)])])
    else:
        rig.store.endpoints[1].models = {"v2": {}} if remedy == "listed" else None
    assert rig.value("inference_model_ready") == 1


def test_names_that_clients_choose_make_no_series(rig):
    rig.serve(model="made-up", status=404)
    assert not rig.telemetry.model_targets._errors
