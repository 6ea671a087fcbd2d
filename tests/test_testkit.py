"""`epp.testkit`, used as a plugin's author would use it."""

import math

import pytest

from epp.plugin import Observer, Outcome, Usage
from epp.plugin.context import registry
from epp.testkit import Pool, SetupError, config

ONE_AT_A_TIME = config(
    "queue-scorer",
    {"type": "concurrency-detector", "name": "limit", "parameters": {"maxConcurrency": 1}},
    schedulingProfiles=[{"name": "default", "plugins": [{"pluginRef": "queue-scorer"}]}],
    saturationDetector={"pluginRef": "limit"},
    featureGates=["flowControl"],
)


class Spy(Observer):
    def __init__(self, context):
        self.clock, self.heard, self.leases = context.clock, [], []
        self.seen = context.counter("seen_total", "Requests.", ["priority"])

    def endpoint_added(self, endpoint):
        self.heard.append(f"added {endpoint.name}")

    def endpoint_removed(self, endpoint):
        self.heard.append(f"removed {endpoint.name}")

    def scraped(self, endpoint):
        self.heard.append(f"scraped {endpoint.name}")

    def booked(self, lease):
        self.leases.append(lease)
        self.seen.inc(priority=lease.request.priority)

    def responded(self, lease, served, headers):
        headers["x-status"] = str(lease.status)
        if lease.status == 418:
            raise KeyError


@pytest.fixture(autouse=True)
def spy_type(monkeypatch):
    monkeypatch.setitem(registry, "spy", Spy)


@pytest.fixture
def pool():
    return Pool(config("queue-scorer", "spy"), endpoints=2)


def test_a_scrape_decides_the_pick_and_the_scores_are_shown(pool):
    busy, idle = pool.endpoints
    pool.scrape(busy, waiting=9)
    sent = pool.send()
    assert (sent.endpoint, sent.route.targets, sent.error, sent.waiting) == (idle, [idle], None, False)
    assert sent.scores == {"queue-scorer": {busy: 0, idle: 1}}
    assert (busy.metrics.at, busy.metrics.waiting, busy.metrics.running) == (pool.now, 9, None)


def test_with_no_config_the_built_in_policy_routes():
    assert list(Pool().send().scores) == ["cost-scorer"]


def test_one_seed_gives_one_series_of_picks():
    def picks(seed):
        pool = Pool(config("random-picker"), endpoints=9, seed=seed)
        return [pool.send().endpoint.name for _ in range(9)]

    assert picks(1) == picks(1) != picks(2)


def test_a_plugin_sees_the_request_as_the_picker_parses_it(pool):
    sent = pool.send(
        "Hi", model="m", headers={"X-A": "B"}, priority=3, fairness_id="t", body={"max_tokens": 7}
    )
    got = sent.request
    assert (got.api, got.target_model, got.headers, got.prompts) == (
        "completions",
        "m",
        {"x-a": "B"},
        [b"Hi"],
    )
    assert (got.priority, got.fairness_id, got.max_tokens, got.stream, got.arrived) == (
        3,
        "t",
        7,
        True,
        pool.now,
    )
    chat = pool.send(
        path="/v1/chat/completions", body={"messages": [{"role": "user", "content": "Yo"}]}
    ).request
    assert (chat.api, chat.priority, chat.objective, chat.fairness_id) == ("chat", 0, "", "default-flow")
    assert b"Yo" in chat.prompts[0]
    assert chat.id != got.id


def test_a_response_is_played_step_by_step(pool):
    sent, began = pool.send(), pool.now
    (lease,) = pool.plugin("spy").leases
    assert (sent.respond(), sent.endpoint.inflight) == ({"x-status": "200"}, 1)
    pool.advance(2)
    sent.first_token()
    pool.advance(3)
    sent.finish(Usage(output_tokens=5))
    assert (lease.first_token_at - began, lease.ended_at - began) == (2, 5)
    assert (lease.streaming, lease.chunks, lease.usage.output_tokens) == (True, 1, 5)
    assert (sent.endpoint.inflight, pool.plugin("spy").clock()) == (0, began + 5)


@pytest.mark.parametrize(
    ("status", "ending", "outcome"),
    [
        (None, "finish", Outcome.COMPLETED),
        (404, "finish", Outcome.REFUSED),
        (503, "finish", Outcome.FAILED),
        (None, "abort", Outcome.ABORTED),
    ],
)
def test_each_ending_gives_its_outcome(pool, status, ending, outcome):
    sent = pool.send()
    if status:
        sent.respond(status)
    getattr(sent, ending)()
    assert pool.plugin("spy").leases[0].outcome is outcome


def test_steps_that_no_server_could_take_raise(pool):
    (sent := pool.send()).respond()
    with pytest.raises(RuntimeError, match="already begun"):
        sent.respond()
    sent.finish()
    with pytest.raises(RuntimeError, match="already ended"):
        sent.first_token()
    for seconds in (-1, math.inf, math.nan):
        with pytest.raises(ValueError, match="cannot advance"):
            pool.advance(seconds)


def test_a_refused_request_has_an_error_and_no_response():
    sent = Pool(config("prefill-filter"), endpoints=[{"llm-d.ai/role": "decode"}]).send()
    assert (sent.endpoint, sent.route, sent.error.code.status) == (None, None, 429)
    with pytest.raises(RuntimeError, match="none passed prefill-filter"):
        sent.finish()


def test_queued_requests_go_leave_or_expire():
    pool = Pool(ONE_AT_A_TIME, endpoints=1)
    first, leaves, goes, expires = (pool.send() for _ in range(4))
    assert [sent.waiting for sent in (first, leaves, goes, expires)] == [False, True, True, True]
    leaves.abort()
    first.finish()
    assert (leaves.waiting, leaves.endpoint, leaves.error) == (False, None, None)
    assert (goes.waiting, goes.endpoint, list(goes.scores)) == (False, pool.endpoints[0], ["queue-scorer"])
    pool.advance(59.9)
    assert expires.waiting
    pool.advance(0.2)
    assert (expires.waiting, expires.error.code.status) == (False, 429)


def test_endpoints_come_and_go(pool):
    added = pool.add_endpoint({"zone": "west"})
    pool.scrape(added)
    pool.remove_endpoint(pool.endpoints[0])
    assert [(e.name, e.labels) for e in pool.endpoints] == [("pod-1", {}), ("pod-2", {"zone": "west"})]
    assert pool.plugin("spy").heard[2:] == ["added pod-2", "scraped pod-2", "removed pod-0"]
    assert len({e.address for e in pool.endpoints}) == 2


def test_a_metric_is_summed_over_the_series_that_match(pool):
    for priority in (0, 1, 1):
        pool.send(priority=priority)
    assert [pool.metric("seen_total", priority=p) for p in (0, 1, 2)] == [1, 2, 0]
    assert pool.metric("seen_total") == pool.metric("seen_total", plugin_name="spy") == 3
    with pytest.raises(LookupError, match="no plugin declares"):
        pool.metric("seen")
    with pytest.raises(LookupError, match="has no label 'priorty'"):
        pool.metric("seen_total", priorty=1)


def test_a_fault_fails_the_test_unless_it_is_allowed(pool):
    assert pool.faults == {}
    with pytest.raises(AssertionError, match="a call of spy failed"):
        pool.send().respond(418)
    pool = Pool(config("queue-scorer", "spy"), allow_faults=True)
    assert [pool.send().respond(418) for _ in range(2)] == [{}, {}]
    assert pool.faults == {"spy": 2}


def test_a_reload_replaces_the_plugins_and_a_wrong_config_changes_nothing(pool):
    old, sent = pool.plugin("spy"), pool.send()
    with pytest.raises(SetupError, match="unknown plugin type 'spi'"):
        pool.reload(config("spi"))
    assert (pool.plugin("spy"), pool.notes) == (old, ())
    pool.reload(config("spy"))
    assert pool.plugin("spy") is not old
    assert "picks at random" in pool.notes[0]
    sent.finish()
    assert old.leases[0].outcome is Outcome.COMPLETED
