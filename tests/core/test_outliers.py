"""Sick pods and model lists, through the real router and the default policy."""

from collections import Counter, deque
from pathlib import Path
from random import Random

import pytest

from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.errors import Rejected
from epp.core.model_rules import Rule
from epp.core.outliers import State
from epp.core.served_models import StoredResponses, model_list, serving, targets_served
from epp.core.types import Endpoint, Request
from tests.support.routing import completed, config_of, route


class Pool:
    def __init__(self, size=3, text=None):
        self.now, self.store, self.rng = 0.0, Datastore("pool"), Random(1)
        self.store.set_endpoints(Endpoint(f"e{i}", "127.0.0.1", i + 1) for i in range(size))
        self.pods = self.store.endpoints
        self.router = build_router(self.store, lambda: self.now, self.rng, text).router
        self.health = self.router.outliers

    def send(self, to=None, **fields):
        subset = frozenset([to.address]) if to else None
        fields = {"api": "chat", "body_bytes": 400, "prompts": [self.rng.randbytes(400)]} | fields
        return route(self.router, Request(subset=subset, **fields))

    def answer(self, to, status, times=1):
        for _ in range(times):
            with completed(self.send(to)) as booking:
                booking.respond(status)

    def reached(self, count=30, **fields):
        """Where so many requests go while none of them ends."""
        bookings = [self.send(**fields) for _ in range(count)]
        for booking in bookings:
            booking.release(complete=False)
        return Counter(booking.lease.endpoint for booking in bookings)

    @property
    def states(self):
        return [self.health.state(pod).value for pod in self.store.endpoints]


@pytest.mark.parametrize("seconds_each", [0.001, 0.25])
def test_one_pod_of_three_that_always_fails_spoils_under_five_percent(seconds_each):
    pool, failed = Pool(), 0
    for _ in range(200):
        with completed(pool.send()) as booking:
            bad = booking.lease.endpoint is pool.pods[0]
            pool.now += 0 if bad else seconds_each
            booking.respond(500 if bad else 200)
            failed += bad
    assert 3 <= failed < 10


def test_a_pod_rests_is_probed_one_request_at_a_time_backs_off_and_returns():
    pool = Pool()
    sick = pool.pods[0]
    pool.answer(sick, 503, times=3)
    assert (pool.states[0], pool.reached()[sick]) == ("ejected", 0)
    assert pool.send().decision.excluded == [("ejected", [sick])]
    for rest in (3, 6, 12, 24, 48, 60, 60):
        pool.now += rest - 0.1
        assert pool.states[0] == "ejected"
        pool.now += 0.11
        assert pool.states[0] == "probing"
        pool.answer(sick, 500)
    pool.now += 61
    assert pool.reached(300)[sick] == 1
    assert pool.reached(body_bytes=0, api="")[sick] == 0
    pool.answer(sick, 200, times=2)
    assert (pool.states[0], pool.reached(300)[sick] > 10) == ("healthy", True)


def test_the_odd_failure_and_a_clients_own_faults_eject_nobody():
    pool = Pool()
    for _ in range(20):
        pool.answer(pool.pods[0], 200, times=9)
        pool.answer(pool.pods[0], 500)
        for status in (400, 404, 429, 501):
            pool.answer(pool.pods[1], status)
        pool.send(pool.pods[2]).release(complete=False)
    assert pool.states == ["healthy"] * 3


def test_a_pod_that_fails_every_other_request_is_ejected():
    pool = Pool()
    for status in [500, 200] * 6:
        pool.answer(pool.pods[0], status)
    assert pool.states[0] == "ejected"


@pytest.mark.parametrize(("size", "most"), [(1, 0), (2, 1), (3, 1), (10, 5)])
def test_most_of_the_pool_is_never_ejected(size, most):
    pool = Pool(size)
    for pod in pool.pods:
        pool.answer(pod, 500, times=5)
    assert pool.states.count("ejected") == most
    pool.store.set_endpoints(pool.pods[:2])
    assert pool.states.count("ejected") <= 1


def test_an_ejected_pod_still_serves_what_no_other_may():
    pool = Pool(text=config_of("header-based-testing-filter"))
    chosen = {"headers": {"test-epp-endpoint-selection": pool.pods[0].address}}
    for _ in range(4):
        with completed(pool.send(**chosen)) as booking:
            booking.respond(500)
    assert (pool.states[0], booking.lease.endpoint) == ("ejected", pool.pods[0])


LIMITED = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 1}}, {type: decode-filter}]
schedulingProfiles: [{name: default, plugins: [{pluginRef: concurrency-detector}, {pluginRef: decode-filter}]}]
"""


@pytest.mark.parametrize("last_filter_empties", [False, True])
@pytest.mark.parametrize("reason", ["ejected", "model-not-served", "previous-response"])
def test_overflow_is_refused_rather_than_sent_to_the_wrong_pod(reason, last_filter_empties):
    pool, fields = Pool(2 + last_filter_empties, LIMITED), {"model": "m"}
    right, wrong, *others = pool.pods
    for other in others:
        other.labels = {"llm-d.ai/role": "prefill"}
    if reason == "ejected":
        pool.answer(wrong, 500, times=3)
    elif reason == "model-not-served":
        right.models, wrong.models = listed("m"), listed("other")
    else:
        pool.router.responses.remember("r", right)
        fields["response_id"] = "r"
    assert pool.send(**fields).lease.endpoint is right
    with pytest.raises(Rejected) as refusal:
        pool.send(**fields)
    assert refusal.value.code.status == 429


def test_a_filter_overrules_one_preference_at_a_time():
    pool = Pool(6, config_of("decode-filter"))
    holder, good, sick, lacking, both, _ = pool.pods
    pool.router.responses.remember("r", holder)
    for pod in pool.pods:
        pod.models = listed("other" if pod in (lacking, both) else "m")
    for pod in sick, both:
        pool.answer(pod, 500, times=3)
    pool.pods[5].labels = {"llm-d.ai/role": "prefill"}
    for expected in holder, good, sick, lacking, both:
        assert set(pool.reached(model="m", response_id="r")) == {expected}
        expected.labels = {"llm-d.ai/role": "prefill"}


def test_a_retry_down_our_list_counts_but_a_gateway_that_ignores_us_does_not():
    pool = Pool(2, config_of(("random-picker", {"maxNumOfEndpoints": 2})))
    for _ in range(20):
        with completed(pool.send(pool.pods[0])) as booking:
            booking.respond(200, pool.pods[1].address)
    assert pool.states == ["healthy", "healthy"]
    for _ in range(20):
        with completed(pool.send()) as booking:
            booking.respond(200, pool.pods[1].address)
    assert pool.states == ["ejected", "healthy"]


def split_pool(prefill, decode):
    pool = Pool(
        prefill + decode, (Path(__file__).parents[2] / "config/examples/prefill-decode.yaml").read_text()
    )
    for pod, role in zip(pool.pods, ["prefill"] * prefill + ["decode"] * decode, strict=True):
        pod.labels = {"llm-d.ai/role": role}
    return pool


def failures_with(pool, sick):
    """Of 400 requests in 40 s. Those that touch the sick pod fail at once, and others last for 2 s."""
    failed, running = 0, deque()
    for _ in range(400):
        pool.now += 0.1
        while running and running[0].lease.started < pool.now - 2:
            running.popleft().release(complete=True)
        booking = pool.send(prompts=[pool.rng.randbytes(4000)])
        if sick in (booking.lease.endpoint, *booking.route.stages.values()):
            booking.respond(500)
            booking.release(complete=True)
            failed += 1
        else:
            booking.respond(200)
            booking.first_token()
            running.append(booking)
    return failed


@pytest.mark.parametrize(("prefill", "decode"), [(1, 2), (1, 3), (2, 2), (2, 3)])
def test_a_decode_pod_that_fails_is_ejected_and_no_prefill_pod_is(prefill, decode):
    pool = split_pool(prefill, decode)
    # Three to eject it, and a probe after each of the rests of 3, 6 and 12 s.
    assert failures_with(pool, pool.pods[-1]) == 6
    assert [pool.health.records[pod].ejections for pod in pool.pods] == [0] * (prefill + decode - 1) + [4]


@pytest.mark.parametrize(("prefill", "decode"), [(1, 1), (1, 2), (2, 1), (2, 2), (1, 4)])
def test_a_prefill_pod_that_fails_takes_the_place_of_a_partner_ejected_for_it(prefill, decode):
    pool = split_pool(prefill, decode)
    assert failures_with(pool, pool.pods[0]) in (6, 7)
    assert pool.states == ["ejected"] + ["healthy"] * (prefill + decode - 1)


@pytest.mark.parametrize("prefill", [1, 2])
def test_blame_settles_on_the_only_decode_pod_if_it_is_the_sick_one(prefill):
    pool = split_pool(prefill, 1)
    failures_with(pool, pool.pods[-1])
    assert pool.states[:-1] == ["healthy"] * prefill and pool.states[-1] != "healthy"
    assert sum(pool.health.records[pod].ejections for pod in pool.pods[:-1]) <= 1


def test_streams_that_fail_after_their_first_token_eject_a_pod_and_fail_its_probes():
    pool = Pool()

    def stream(status, complete=True):
        booking = pool.send(pool.pods[0])
        booking.respond(200)
        booking.first_token()
        booking.lease.status = status
        booking.release(complete=complete)
        return pool.states[0]

    assert [stream(500) for _ in range(3)] == ["healthy", "healthy", "ejected"]
    pool.now += 3.1
    assert [stream(200), stream(500)] == ["probing", "ejected"]
    pool.now += 6.1
    assert [stream(200), stream(200, complete=False)] == ["probing", "healthy"]
    assert {stream(status) for status in ([500] + [200] * 4) * 20} == {"healthy"}


def test_a_prefill_pod_that_fails_is_ejected_and_the_decode_pods_are_kept():
    pool = split_pool(3, 3)
    for _ in range(200):
        with completed(pool.send(prompts=[pool.rng.randbytes(8000)])) as booking:
            booking.respond(500 if booking.route.stages["prefill"] is pool.pods[0] else 200)
    assert pool.states == ["ejected"] + ["healthy"] * 5


def test_a_silent_pod_is_ejected_and_its_requests_stay_booked():
    pool = Pool()
    for pod in pool.pods[:2]:
        waiting = [pool.send(pod, stream=True) for _ in range(4)]
    lively = waiting[0]
    lively.respond(200)
    lively.lease.streaming = True
    for _ in range(19):
        pool.now += 1
        lively.lease.chunks += 1
        pool.reached(1)
    assert pool.states == ["healthy"] * 3
    pool.now += 2
    pool.reached(1)
    assert (pool.states, pool.pods[0].inflight) == (["ejected", "healthy", "healthy"], 4)


def test_whole_responses_get_the_patience_that_the_pool_has_shown_they_need():
    pool = Pool()
    with completed(pool.send(pool.pods[1])) as slow:
        pool.now += 100
        slow.respond(200)
    for _ in range(3):
        pool.send(pool.pods[0])
    for seconds, state in ((390, State.HEALTHY), (20, State.EJECTED)):
        pool.now += seconds
        pool.reached(1)
        assert pool.health.state(pool.pods[0]) is state


def test_a_failed_request_earns_no_cache_credit():
    pool, prompt = Pool(), [Random(2).randbytes(40_000)]
    with completed(pool.send(prompts=prompt)) as failed:
        failed.respond(500)
    assert set(pool.send(prompts=prompt).decision.runs[0].columns[0].scores.facts["cached_tokens"]) == {0}


def listed(*names):
    return {name: {"id": name, "created": 7} for name in names}


def test_endpoints_that_list_the_model_are_preferred_and_all_are_used_if_none_does():
    pool = Pool()
    a, b, unknown = pool.pods
    a.models, b.models = listed("base", "adapter"), listed("base")
    assert set(pool.reached(model="adapter")) == {a, unknown}
    assert set(pool.reached(model="base")) == set(pool.reached(model="new")) == {a, b, unknown}
    assert serving("new", [a, b]) == [a, b]
    pool.store.models.set_inference_models(
        [Rule("m", "chat", [("adapter", 1), ("v2", 1)]), Rule("n", "base")]
    )
    assert targets_served(pool.store) == {("chat", "adapter"): 1, ("chat", "v2"): 0, ("base", "base"): 2}


def test_a_list_behind_a_key_is_not_shown_to_a_client_that_met_no_check():
    pool = Pool()
    public, private, _ = pool.pods
    public.models, private.models, private.needs_key = listed("open"), listed("secret"), True
    pool.store.models.set_rewrites([Rule("r", "alias", [("open", None)])])
    assert [entry["id"] for entry in model_list(pool.store, [], public)] == ["open", "alias"]
    assert [entry["id"] for entry in model_list(pool.store, [], private)] == ["open", "secret", "alias"]


def test_stored_responses_are_bounded_and_die_with_their_pod():
    pool = Pool()
    responses, pod = StoredResponses(pool.store), pool.pods[0]
    for i in range(200_001):
        responses.remember(f"r{i}", pod)
    assert (responses.holder("r0"), responses.holder("r100000")) == (None, pod)
    pool.store.set_endpoints([Endpoint(pod.name, pod.host, pod.port, uid="new")])
    assert responses.holder("r100000") is None


@pytest.mark.parametrize(("healthy_for", "ejected_for"), [(60, 6), (180, 3)])
def test_a_pod_that_fails_again_soon_after_it_was_restored_stays_out_longer(healthy_for, ejected_for):
    pool = Pool()
    pod = pool.pods[0]
    pool.answer(pod, 500, times=3)
    pool.now += 3
    pool.answer(pod, 200, times=2)
    assert pool.health.state(pod) is State.HEALTHY
    pool.now += healthy_for
    pool.answer(pod, 500, times=3)
    assert pool.health.records[pod].ejection_s == ejected_for


def test_a_pool_that_shrinks_keeps_half_of_its_pods_in_service():
    pool = Pool(4)
    for pod in pool.pods[:2]:
        pool.answer(pod, 500, times=3)
    pool.store.set_endpoints(pool.pods[:3])
    assert [pool.health.state(pod) for pod in pool.pods[:2]] == [State.HEALTHY, State.EJECTED]
