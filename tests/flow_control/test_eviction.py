"""Evicting sheddable requests in flight, in virtual time. `tests/e2e/test_eviction.py` has what clients see."""

import pytest

from epp.telemetry.metrics import Telemetry
from tests.support.flow import Pool, flow_config
from tests.support.stack import Samples


class Evicting(Pool):
    """Notes each victim. Its stream ends when the test calls `confirm`."""

    def __init__(self, limit=4, size=1, on=True):
        super().__init__(flow_config(limit=limit, enableEviction=on), size)
        self.victims = []

    def run(self, *priorities, **options):
        for priority in priorities:
            self.send(len(self.sent), priority, **options)
            self.open[-1].evict = lambda error, booking=self.open[-1]: self._evict(booking)

    def _evict(self, booking):
        booking.request.evicted = True
        self.victims.append(booking)
        return True

    def confirm(self):
        for booking in self.victims:
            booking.release(complete=False)

    def evicted(self):
        return [booking.request.id for booking in self.victims]


def test_the_lowest_priority_goes_first_then_the_newest_and_never_one_of_zero():
    pool = Evicting()
    pool.run(-2, -2, -1, 0)
    for _ in range(4):
        pool.send("urgent", 1)
        pool.confirm()
        pool.wait(0.011)
    assert (pool.evicted(), pool.sent.count("urgent")) == ([1, 0, 2], 3)


@pytest.mark.parametrize(("on", "waiting"), [(False, 1), (True, -1), (True, -2)])
def test_nothing_is_evicted_by_default_or_for_a_priority_that_is_no_higher(on, waiting):
    pool = Evicting(on=on)
    pool.run(-1, -1, -1, -1)
    pool.send("waiting", waiting)
    pool.wait(30)
    assert pool.evicted() == []


@pytest.mark.parametrize(("inflight", "victims"), [(10, 1), (11, 1), (12, 2), (20, 2)])
def test_as_many_go_as_exceed_the_ceiling_but_at_most_two(inflight, victims):
    pool = Evicting(limit=20)
    pool.run(*[-1] * inflight)
    pool.reload(flow_config(limit=10, enableEviction=True))
    pool.send("urgent")
    assert len(pool.victims) == victims


def test_no_more_go_until_the_victim_has_ended_or_ten_seconds_have_passed():
    pool = Evicting()
    telemetry = Telemetry(pool.store, pool.router.clock, schemes=["llm-d"], staleness=2)
    telemetry.watch(pool.router)
    pool.run(-1, -1, -1, -1)
    pool.send("urgent", 1)
    pool.wait(10)
    assert pool.evicted() == [3]
    pool.wait(0.52)
    assert pool.evicted() == [3, 2]
    pool.confirm()
    value = Samples(telemetry.render().decode()).value
    assert value("llm_d_epp_flow_control_revocations_issued_total", priority="1") == 2
    assert value("llm_d_epp_flow_control_revocations_total", outcome="timed_out") == 1
    assert value("llm_d_epp_flow_control_revocations_total", outcome="confirmed") == 1
    assert value("llm_d_epp_flow_control_revocation_confirmation_seconds_sum") == pytest.approx(0.51)
    assert value("llm_d_epp_flow_control_pending_reclaim") == 1 / 4


def test_a_detector_that_reads_metrics_gets_time_to_see_the_effect_and_old_metrics_evict_nothing():
    pool = Evicting(limit=None)
    pool.run(*[-1] * 5)

    def stay_full(seconds):
        for _ in range(round(seconds / 0.1)):
            pool.wait(0.1)
            pool.scrape(waiting=0, running=5, kv_usage=0.81)

    stay_full(0.1)
    pool.send("urgent")
    pool.store.endpoints[0].inflight += 1
    pool.confirm()
    stay_full(2.2)
    assert len(pool.victims) == 1
    stay_full(0.2)
    assert len(pool.victims) == 2
    pool.victims[1].release(complete=False)
    pool.store.endpoints[0].inflight += 1
    pool.wait(4)
    assert (len(pool.victims), len(pool.flow.waiting)) == (2, 1)


def test_only_requests_on_pods_that_the_waiter_could_use_are_evicted():
    pool = Evicting(limit=1, size=2)
    for endpoint, model in zip(pool.store.endpoints, "ab", strict=True):
        endpoint.models = {model: {}}
        pool.run(-1, model=model)
    pool.send("urgent", model="a")
    assert pool.evicted() == [0]


def test_an_endpoint_is_not_blamed_for_evictions():
    pool = Evicting(limit=1, size=2)
    full, other = (frozenset([endpoint.address]) for endpoint in pool.store.endpoints)
    for _ in range(20):
        pool.run(0, subset=other)
        pool.open[-1].respond(200)
        pool.open[-1].release(complete=True)
        pool.run(-1, subset=full)
        pool.send("urgent", subset=full)
        pool.confirm()
        pool.open[-1].release(complete=True)
        pool.wait(0.1)
    assert len(pool.victims) == 20
    assert pool.router.outliers.records[pool.store.endpoints[0]].error_rate == 0
