"""Whatever a plugin raises or returns, its fault is counted and harms no more than its role must."""

import math
from itertools import count

import pytest

from epp.core.types import Request
from epp.plugin import Code, Endpoint, Observer, Rejected, Route, Ticket, register
from epp.testkit import Pool, config
from tests.support.routing import make_router, route


def explode(*_):
    raise RuntimeError("a bug")


class Scripted:
    """Each method does what the test has put in `script`, or else something harmless."""

    def __init__(self):
        self.script = {}

    def act(self, name, default, *args):
        return self.script[name](*args) if name in self.script else default


@register("test-scripted-observer")
class ScriptedObserver(Scripted, Observer):
    def arrived(self, request):
        self.act("arrived", None, request)

    def route_chosen(self, request, picks, route):
        self.act("route_chosen", None, picks, route)

    def responded(self, lease, served, headers):
        self.act("responded", None, headers)


@register("test-scripted-handler")
class ScriptedHandler(Scripted):
    def admit(self, request, endpoints):
        self.act("admit", None)

    def route(self, request, run):
        picked = run("default")
        return self.act("route", Route(picked), picked)


@register("test-scripted-queue")
class ScriptedQueue(Scripted):
    """Serves the latest request first, unless it fails."""

    def rank(self, ticket):
        return self.act("rank", -ticket.enqueued)

    def due(self, ticket, is_new):
        return self.act("due", 0)

    def take_turn(self, heads, tenants):
        return self.act("take_turn", next(heads))

    def ceiling(self, priority, priorities):
        return self.act("ceiling", 1.0)


def two_observers():
    plugins = ({"type": "test-scripted-observer", "name": name} for name in ("first", "second"))
    pool = Pool(config(*plugins, "queue-scorer"), allow_faults=True)
    return pool, pool.plugin("first").script, pool.plugin("second").script


@pytest.mark.parametrize(
    "bad", [{"x-count": 3}, {"x-none": None}, {"two words": "v"}, {7: "v"}, {"\ud800": "v"}]
)
def test_an_invalid_response_header_is_dropped_and_other_observers_keep_theirs(bad):
    pool, first, second = two_observers()
    first["responded"] = lambda headers: headers.update(bad)
    second["responded"] = lambda headers: headers.update({"x-good": "yes"})
    assert pool.send().respond() == {"x-good": "yes"}
    assert pool.faults == {"first": 1}


@pytest.mark.parametrize(
    ("field", "value"), [("fairness_id", ["a list"]), ("fairness_id", None), ("priority", "1")]
)
def test_an_invalid_change_to_a_request_is_undone(field, value):
    pool, first, _ = two_observers()
    first["arrived"] = lambda request: setattr(request, field, value)
    sent = pool.send(fairness_id="team", priority=2)
    assert (sent.request.fairness_id, sent.request.priority, pool.faults) == ("team", 2, {"first": 1})
    assert sent.endpoint


def test_an_observer_can_add_a_stage_to_a_route_but_only_from_the_picks():
    pool, first, second = two_observers()
    first["route_chosen"] = lambda picks, route: route.stages.update(encode=Endpoint("x", "127.0.0.9", 1))
    second["route_chosen"] = lambda picks, route: route.stages.update(prefill=picks["default"][0])
    assert pool.send().endpoint.inflight == 2
    assert pool.faults == {"first": 1}


def test_an_observer_cannot_take_the_destination_out_of_a_route():
    pool, first, _ = two_observers()
    first["route_chosen"] = lambda picks, route: picks["default"].pop()
    assert pool.send().endpoint
    assert pool.faults == {"first": 1}


@pytest.mark.parametrize("kind", [tuple, set, iter, reversed])
def test_a_routes_targets_may_be_any_iterable(kind):
    pool = Pool(config("test-scripted-handler", "queue-scorer"))
    pool.plugin("test-scripted-handler").script["route"] = lambda picked: Route(kind(picked))
    assert pool.send().endpoint.inflight == 1


@pytest.mark.parametrize(
    "answer",
    [
        explode,
        lambda picked: None,
        lambda picked: Route(picked, headers={"x-count": 3}),
        lambda picked: Route(picked, port=70_000),
        lambda picked: Route(picked, stages={"": picked[0]}),
        lambda picked: Route([Endpoint("x", "127.0.0.9", 1)]),
    ],
)
def test_an_invalid_route_fails_its_request_and_books_nothing(answer):
    pool = Pool(config("test-scripted-handler", "queue-scorer"), allow_faults=True)
    pool.plugin("test-scripted-handler").script["route"] = answer
    assert pool.send().error.code is Code.INTERNAL
    assert (pool.faults, sum(e.inflight for e in pool.endpoints)) == ({"test-scripted-handler": 1}, 0)


@pytest.mark.parametrize(("retry_after", "code"), [("3", Code.FORBIDDEN), (3, Code.INTERNAL)])
def test_a_refusal_is_no_fault_unless_it_could_not_be_sent(retry_after, code, caplog):
    def refuse():
        raise Rejected(Code.FORBIDDEN, "no", {"retry-after": retry_after})

    pool = Pool(config("test-scripted-handler", "queue-scorer"), allow_faults=True)
    pool.plugin("test-scripted-handler").script["admit"] = refuse
    assert (pool.send().error.code, bool(pool.faults)) == (code, code is Code.INTERNAL)
    assert ("retry-after to a value of type int" in caplog.text) == (code is Code.INTERNAL)


def test_an_observer_cannot_refuse_a_request():
    def refuse(request):
        raise Rejected(Code.FORBIDDEN, "no")

    pool, first, _ = two_observers()
    first["arrived"] = refuse
    assert pool.send().endpoint
    assert pool.faults == {"first": 1}


def test_a_plugins_time_leaves_out_the_plugins_before_it_and_within_it(monkeypatch):
    monkeypatch.setattr("epp.core.guard.perf_counter", count().__next__)
    router, _ = make_router("127.0.0.1:1", text=config("test-scripted-handler", "queue-scorer"))
    calls = route(router, Request(body_bytes=1)).decision.calls
    # The clock ticks at each reading, so the handler spans five ticks, of which two are its plugins'.
    assert {c.point: c.seconds for c in calls} == {
        "Admission": 1,
        "Scorer": 1,
        "Picker": 1,
        "ProfilePicker": 3,
    }


STRANGER = Ticket(Request(), 0.0, 0)


@pytest.mark.parametrize(
    ("method", "answer", "order"),
    [
        (None, None, [2, 1, 0]),
        ("rank", explode, [0, 1, 2]),
        ("rank", lambda: math.nan, [0, 1, 2]),
        ("rank", lambda: "soon", [0, 1, 2]),
        ("take_turn", explode, [2, 1, 0]),
        ("take_turn", lambda: None, [2, 1, 0]),
        ("take_turn", lambda: STRANGER, [2, 1, 0]),
        ("due", explode, [2, 1, 0]),
        ("due", lambda: math.nan, [2, 1, 0]),
        ("ceiling", explode, [2, 1, 0]),
        ("ceiling", lambda: None, [2, 1, 0]),
    ],
)
def test_a_failing_queue_policy_strands_no_request_and_floods_no_endpoint(method, answer, order):
    mine = "test-scripted-queue"
    text = config(
        mine,
        "queue-scorer",
        {"type": "concurrency-detector", "parameters": {"maxConcurrency": 1}},
        featureGates=["flowControl"],
        flowControl={
            "saturationDetector": {"pluginRef": "concurrency-detector"},
            "usageLimitPolicyPluginRef": mine,
            "defaultPriorityBand": {"fairnessPolicyRef": mine, "orderingPolicyRef": mine},
        },
    )
    pool = Pool(text, endpoints=0, allow_faults=True)
    pool.plugin(mine).script = {method: answer}
    waiting, served = {}, []
    for number in range(3):
        waiting[number] = pool.send()
        pool.advance(1)
    pool.add_endpoint()
    while waiting:
        (number,) = (number for number, sent in waiting.items() if sent.endpoint)
        served.append(number)
        waiting.pop(number).finish()
    assert (served, mine in pool.faults) == (order, method is not None)
