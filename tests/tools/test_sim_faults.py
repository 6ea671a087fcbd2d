"""Simulated pods fail as described, and the router is shown what a picker would see of that."""

from dataclasses import replace

import pytest

from epp.core.events import RouterObserver
from epp.plugin import Outcome, Usage
from epp.tools.sim.engine import ENGINES
from epp.tools.sim.policies import POLICIES
from epp.tools.sim.setup import Fault, Setup, Trouble
from epp.tools.sim.simulation import Clients, Simulation
from epp.tools.sim.workloads import Job, PromptWriter

MODEL = replace(ENGINES["qwen3-32b"], jitter=0)
PROMPT = PromptWriter(0).write(1100)
JOB = Job(0, PROMPT, 41)


class Run(RouterObserver):
    """Sends jobs to one server unless told otherwise, so that no result depends on the policy."""

    def __init__(self, jobs, *faults, engines=(MODEL,), policy="default", clients=None, **setup):
        self.leases, self.scrapes = [], []
        setup = Setup(engines, faults=faults, timeout_s=30, **setup)
        self.simulation = simulation = Simulation(setup, POLICIES[policy].build, 0, [self])
        self.samples = simulation.run_clients(jobs, clients) if clients else simulation.run(jobs, 1)
        self.failures = [exchange.failure for exchange in simulation.exchanges]
        for server in simulation.servers.values():
            assert not (server.endpoint.inflight or server.open or server.engine.running)

    def booked(self, lease):
        self.leases.append(lease)

    def scraped(self, endpoint):
        self.scrapes.append(endpoint.metrics)


def at(*times, **changes):
    return [replace(JOB, at=time, **changes) for time in times]


@pytest.mark.parametrize(
    ("trouble", "failure", "status", "outcome", "events"),
    [
        (Trouble.REFUSES, "429", 429, Outcome.REFUSED, 0),
        (Trouble.RESTARTS, "503", 503, Outcome.FAILED, 0),
        (Trouble.CUTS, "cut", 200, Outcome.ABORTED, 20),
        (Trouble.ERRS, "error event", 500, Outcome.FAILED, 20),
        (Trouble.HANGS, "timeout", 200, Outcome.ABORTED, 0),
        (Trouble.SLEEPS, "timeout", 200, Outcome.ABORTED, 0),
    ],
)
def test_a_fault_fails_requests_only_while_it_lasts(trouble, failure, status, outcome, events):
    run = Run(at(0, 10, 50), Fault(trouble, [0], first_job=1, end_job=2, status=429))
    lease = run.leases[1]
    assert run.failures == ["", failure, ""]
    assert (lease.status, lease.outcome, lease.output_events) == (status, outcome, events)


def test_back_pressure_refuses_only_past_its_limit():
    run = Run(at(0, 0, 0, 10), Fault(Trouble.PUSHES_BACK, [0], status=503, limit=2))
    assert run.failures == ["", "", "503", ""]


def test_a_hung_server_freezes_its_gauges_and_pings_carry_no_token():
    run = Run(at(0, 0.3, 5, 10), Fault(Trouble.PINGS, [0], first_job=1))
    assert run.failures == ["timeout"] * 4
    assert {metrics.running for metrics in run.scrapes if metrics.at > 0.3} == {1}
    assert (run.leases[1].chunks, run.leases[1].output_events, run.leases[1].first_token_at) == (2, 0, None)


@pytest.mark.parametrize(
    ("trouble", "resets"), [(Trouble.RESTARTS, 1), (Trouble.SLEEPS, 1), (Trouble.FORGETS, 0)]
)
def test_a_lost_cache_shows_in_the_metrics_unless_it_is_silent(trouble, resets):
    run = Run(at(0, 5, 10, 20), Fault(trouble, [0], first_job=2, end_job=3), usage="cached")
    assert [sample.cached_tokens for sample in run.samples[:3]] == [0, 1024, 0]
    assert run.leases[1].usage == Usage(1100, 41, 1024)
    assert run.scrapes[-1].cache_resets == resets
    assert any(metrics.asleep for metrics in run.scrapes) == (trouble is Trouble.SLEEPS)


def test_a_restart_cuts_open_requests_and_stops_scrapes():
    run = Run(at(0, 0.3, 4, 10), Fault(Trouble.RESTARTS, [0], first_job=1, duration_s=5))
    assert run.failures == ["cut", "503", "503", ""]
    assert not [metrics for metrics in run.scrapes if 0.3 < metrics.at < 5.3]


def test_a_sleeping_server_serves_what_waited_once_it_wakes():
    (sample,) = Run(at(0), Fault(Trouble.SLEEPS, [0], duration_s=7)).samples
    assert 7 < sample.ttft < 7.2


def test_a_slowed_server_recovers():
    slow, normal = Run(at(0, 10), Fault(Trouble.SLOWS, [0], end_job=1)).samples
    assert slow.tpot / normal.tpot == pytest.approx(3)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_pod_that_leaves_drains_and_a_new_one_takes_its_place(policy):
    writer = PromptWriter(1)
    jobs = [Job(i / 10, writer.write(2000), 100) for i in range(40)]
    run = Run(jobs, Fault(Trouble.ABSENT, [1], first_job=10, end_job=20), engines=[MODEL] * 2, policy=policy)
    uids = [lease.endpoint.uid for lease in run.leases]
    assert (set(uids[:10]), set(uids[10:20]), set(uids[20:])) == ({"0", "1"}, {"0"}, {"0", "2"})
    assert not any(run.failures)


def test_clients_join_gradually_and_wait_for_their_answers():
    samples = Run([JOB] * 40, clients=Clients(4, joining_s=8)).samples
    open_at = [sum(other.sent <= s.sent < other.ended for other in samples) for s in samples]
    assert open_at == [min(4, 1 + int(sample.sent / 2)) for sample in samples]
    assert open_at[-1] == 4


def test_the_router_sees_chunks_and_only_the_usage_that_is_reported():
    engines = [replace(MODEL, chunk_tokens=4)]
    (lease,) = Run(at(0), engines=engines, usage="none").leases
    assert (lease.chunks, lease.usage) == (11, Usage())
    (lease,) = Run(at(0, sequences=3), engines=engines).leases
    assert (lease.chunks, lease.usage) == (33, Usage(1100, 123))


def test_bad_clients_leave_the_engine_untouched():
    long = Job(2, PromptWriter(1).write(5000), 1)
    run = Run(
        [*at(0, poisoned=True), *at(1, call="count-tokens"), long],
        engines=[replace(MODEL, max_model_len=4096)],
    )
    assert run.failures == ["500", "", "400"]
    assert run.leases[1].request.api == "count_tokens"
    assert run.leases[0].endpoint.models["simulated"]["max_model_len"] == 4096
    assert run.simulation.servers["0"].engine.queried_tokens == 0


def test_an_adapter_is_listed_once_loaded_and_refused_where_it_cannot_be():
    options = {"adapters": {0: ["sql"]}, "fixed_adapters": [2], "policy": "round-robin"}
    run = Run(at(0, 1, 2, adapter="sql"), engines=[MODEL] * 3, **options)
    assert run.failures == ["", "", "404"]
    assert ["sql" in endpoint.models for endpoint in run.simulation.store.endpoints] == [True, True, False]
