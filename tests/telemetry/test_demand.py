"""The pods that demand needs, for an autoscaler."""

from dataclasses import replace

import pytest

from epp.core.errors import Code, Rejected
from epp.core.types import Endpoint, Request
from epp.telemetry.demand import Demand
from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES
from epp.tools.sim.fleet import Fleet
from epp.tools.sim.simulation import Build, Setup, Simulation
from epp.tools.sim.workloads import PromptWriter, poisson, unique
from tests.support.flow import Pool, flow_config
from tests.support.routing import route

GPU = ENGINES[DEFAULT_ENGINE]
# Each of 4 slots serves a request in 0.2 + 40 * 0.05 s, whatever the others do.
SLOTS = replace(ENGINES["inference-sim"], max_running=4, slowdown=0, base=0.05, overhead=0)
SLOTS_PER_S = 4 / 2.2
UNUSED_COST_SCORER = """
kind: EndpointPickerConfig
apiVersion: llm-d.ai/v1alpha1
plugins: [{type: cost-scorer}, {type: queue-scorer}]
schedulingProfiles: [{name: default, plugins: [{pluginRef: queue-scorer}]}]
"""


def needs(simulation, rate, prompt=400, output=40, seconds=90):
    """What each picker reports after so long at this rate."""
    demands, found, writer = [Demand(router) for router in simulation.routers], [], PromptWriter(1)
    for router, demand in zip(simulation.routers, demands, strict=True):
        router.store.subscribe(demand)
    jobs = poisson(unique(writer, (prompt, 0.1), (output, 0.2)), int(rate * seconds), writer.rng)
    simulation.call_at(seconds, lambda _: found.extend(d.needed_replicas() for d in demands), None)
    simulation.run([replace(job, at=i + writer.rng.random()) for i, job in enumerate(jobs)], rate)
    assert not +simulation.plugin_faults()
    return found


def watched(text, size=1):
    pool = Pool(text, size)
    pool.store.subscribe(demand := Demand(pool.router))
    return pool, demand


def with_capacity(demand, requests_per_s):
    demand._endpoint_capacity = lambda: requests_per_s
    return demand


@pytest.mark.parametrize("config", [None, UNUSED_COST_SCORER])
def test_an_overloaded_pool_asks_for_the_pods_that_the_rate_needs_and_some_for_the_backlog(config):
    (needed,) = needs(Simulation(Setup([SLOTS]), Build(config), 1), rate=2 * SLOTS_PER_S)
    # Two pods' worth arrives. One pod's worth has queued for 90 s, to be cleared in 180.
    assert needed == pytest.approx((2 + 0.5) / 0.8, rel=0.1)


def test_the_need_follows_the_work_and_the_engine_but_not_the_size_of_the_pool():
    def need(engine=GPU, pods=2, prompt=4000):
        return needs(Simulation(Setup([engine] * pods), Build(), 1), 1.5, prompt, 100)[0]

    usual = need()
    assert 0.5 < usual < 1
    assert need(pods=6) == pytest.approx(usual, rel=0.15)
    assert need(GPU.slowed(2), pods=4) == pytest.approx(2 * usual, rel=0.15)
    assert need(prompt=8000, pods=4) == pytest.approx(2 * usual, rel=0.15)


def test_the_parts_of_pickers_that_share_state_add_up_to_what_one_picker_reports():
    setup = Setup([GPU] * 3)
    (whole,) = needs(Simulation(setup, Build(), 1), 3, 4000, 100)
    parts = needs(Fleet(setup, Build(), 1, 3, 0.005), 3, 4000, 100)
    assert max(parts) < 0.6 * whole
    assert sum(parts) == pytest.approx(whole, rel=0.15)


def test_a_standby_needs_nothing_however_busy_the_pods_are():
    pool, demand = watched(None, 3)
    pool.scrape(running=50, waiting=50, kv_usage=0.9)
    assert demand.needed_replicas() == 0


@pytest.mark.parametrize("config", [None, flow_config(gate=False)])
def test_a_refused_request_wakes_one_pod_and_is_forgotten_after_a_minute(config):
    pool, demand = watched(config, 0)
    assert isinstance(pool.router.submit(Request(path="/v1/models"), None), Rejected)
    assert demand.needed_replicas() == 0
    for _ in range(500):
        pool.send("early")
    pool.wait(59)
    assert 0 < demand.needed_replicas() < 0.1
    pool.wait(7)
    assert demand.needed_replicas() == 0


def test_a_request_keeps_a_pod_for_as_long_as_it_waits_or_runs():
    pool, demand = watched(flow_config(noEndpointRequestTTL="10m"), 0)
    pool.send("patient")
    for step in (lambda: None, lambda: pool.resize(1)):
        step()
        pool.wait(200)
        assert demand.needed_replicas() > 0
    assert pool.drain() == ["patient"]
    assert demand.needed_replicas() == 0


def test_refusals_count_if_more_pods_would_have_prevented_them():
    pool, demand = watched(None, 0)
    with_capacity(demand, 1)
    for attempt in "012" * 60:
        pool.send("retried", **{"x-stainless-retry-count": attempt})
    assert demand.needed_replicas() == 1

    pool.store.events.arrived(request := Request(api="chat"))
    pool.router.refused(request, Rejected.for_now(Code.RESOURCE_EXHAUSTED, "over its quota", "quota"))
    pool.resize(1)
    for status in (400, 401, 429):
        booking = route(pool.router, Request(api="chat"))
        booking.respond(status)
        booking.release(complete=True)
    assert demand.needed_replicas() == pytest.approx(61 / 60)


def test_ports_and_ranks_of_one_pod_are_one_replica_even_after_it_has_gone():
    pool, demand = watched(None, 0)
    with_capacity(demand, 1)
    pool.store.set_endpoints(Endpoint(f"e{port}", "127.0.0.1", port, pod="pod") for port in (1, 2))
    for endpoint in pool.store.endpoints:
        pool.store.set_ranks(endpoint, 2)
    for _ in range(480):
        pool.send("request")
    assert demand.needed_replicas() == 2
    pool.resize(0)
    assert demand.needed_replicas() == 2


def test_without_learned_speeds_the_need_is_the_pools_saturation_with_what_it_could_not_serve():
    pool, demand = watched(flow_config(limit=10), 4)
    found = []
    for more in (20, 20, 20, 200):
        for _ in range(more):
            pool.send("request")
        found.append(demand.needed_replicas())
    assert found == pytest.approx([2, 4, 6, 8])
