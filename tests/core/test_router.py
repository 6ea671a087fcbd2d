from collections import Counter
from random import Random

import pytest

from epp.core.addresses import canonical_address
from epp.core.errors import Code, Rejected
from epp.core.model_rules import ModelRules, Rule
from epp.core.types import Endpoint, Metrics, Outcome, Request, Route
from epp.plugin import Observer, register
from epp.testkit import Pool, config
from tests.support.routing import completed, config_of, make_router, route

A, B, C = "127.0.0.1:1", "127.0.0.1:2", "127.0.0.2:1"


def chat(**fields):
    return Request(api="chat", body_bytes=10, **fields)


def behaviour(request, point, default):
    return request.state.get(point, default)


@register("test-puppet")
class Puppet(Observer):
    """Does what the request tells it to."""

    def filter(self, request, endpoints):
        return behaviour(request, "filter", lambda e: e)(endpoints)

    def score(self, request, endpoints):
        return behaviour(request, "score", lambda e: [0.5] * len(e))(endpoints)

    def booked(self, lease):
        behaviour(lease.request, "booked", lambda _: None)(lease)


def explode(_):
    raise RuntimeError("a bug")


@pytest.fixture
def puppets():
    return make_router(A, B, C, text=config_of("test-puppet", "active-request-scorer"))


def test_each_pick_sees_the_bookings_before_it():
    router, _ = make_router(A, B, C)
    bookings = [route(router, chat(prompts=[bytes([i]) * 4000])) for i in range(30)]
    assert [e.inflight for e in router.store.endpoints] == [10, 10, 10]
    for booking in bookings * 2:
        booking.release(complete=True)
    assert [e.inflight for e in router.store.endpoints] == [0, 0, 0]


def test_the_decision_says_who_was_dropped_and_how_the_rest_scored(puppets):
    router, _ = puppets
    a, b, c = router.store.endpoints
    (run,) = route(router, chat(state={"filter": lambda e: e[1:], "score": lambda _: [-3, 7]})).decision.runs
    assert run.dropped == [("test-puppet", [a])]
    assert {column.scorer: list(column.scores) for column in run.columns} == {
        "test-puppet": [0, 1],
        "active-request-scorer": [1, 1],
    }
    assert (list(run.scored), run.totals, run.picked) == ([b, c], [1, 2], [c])


@pytest.mark.parametrize(
    "score", [explode, lambda _: [1], lambda _: [0, float("nan"), 1], lambda _: "abc", lambda _: None]
)
def test_a_faulty_scorer_is_skipped(puppets, score):
    decision = route(puppets[0], chat(state={"score": score})).decision
    assert decision.faults == ["test-puppet"]
    assert [column.scorer for column in decision.runs[0].columns] == ["active-request-scorer"]


@pytest.mark.parametrize("keep", [explode, lambda _: None, lambda _: [Endpoint("x", "127.0.0.9", 1)]])
def test_a_faulty_filter_fails_its_request_and_no_other(puppets, keep):
    router, _ = puppets
    with pytest.raises(Rejected, match="plugin test-puppet failed") as caught:
        route(router, chat(state={"filter": keep}))
    assert caught.value.code is Code.INTERNAL
    assert route(router, chat()).lease.endpoint.inflight == 1


def test_a_faulty_observer_harms_nothing(puppets):
    with completed(route(puppets[0], chat(state={"booked": explode}))) as booking:
        assert booking.lease.endpoint.inflight == 1
    assert booking.lease.endpoint.inflight == 0


def test_filters_that_leave_nothing_refuse_inference_but_not_a_bodiless_request(puppets):
    router, _ = puppets
    with pytest.raises(Rejected, match="none passed test-puppet") as caught:
        route(router, chat(state={"filter": lambda _: []}))
    assert caught.value.code.status == 429
    assert route(router, Request(state={"filter": lambda _: []})).route.targets


@pytest.mark.parametrize(("priority", "waiting", "shed"), [(-1, 5, True), (-1, 4, False), (0, 500, False)])
def test_only_negative_priorities_are_shed(priority, waiting, shed):
    router, recorder = make_router(A)
    router.store.models.set_objectives({"o": priority})
    router.store.set_metrics(router.store.endpoints[0], Metrics(at=0.0, waiting=waiting, kv_usage=0.0))
    if shed:
        with pytest.raises(Rejected, match="ResourceExhausted - system saturated, sheddable request dropped"):
            route(router, chat(objective="o"))
    else:
        route(router, chat(objective="o"))
    assert len(recorder.errors) == shed


def test_an_empty_pool_is_503_even_for_a_sheddable_request():
    router, _ = make_router()
    router.store.models.set_objectives({"o": -1})
    with pytest.raises(Rejected) as caught:
        route(router, chat(objective="o"))
    assert caught.value.code.status == 503


@pytest.mark.parametrize(
    ("status", "complete", "outcome"),
    [(200, True, "completed"), (200, False, "aborted"), (404, True, "refused"), (503, False, "failed")],
)
def test_outcomes(status, complete, outcome):
    booking = route(make_router(A)[0], chat())
    booking.respond(status)
    booking.release(complete=complete)
    assert booking.lease.outcome is Outcome(outcome)


def test_the_lease_moves_to_the_endpoint_that_served():
    router, _ = make_router(A, B)
    booking = route(router, chat(subset=frozenset([A])))
    first = booking.lease
    booking.respond(200, B)
    assert (first.outcome, [e.inflight for e in router.store.endpoints]) == (Outcome.MOVED, [0, 1])


@register("test-two-stages")
class TwoStages:
    def route(self, request, run):
        return Route(run("default"), {"prefill": run("default")[0]})


def test_an_earlier_stage_is_released_at_the_first_token():
    router, _ = make_router(A, text=config_of("test-two-stages"))
    booking = route(router, chat())
    assert router.store.endpoints[0].inflight == 2
    booking.first_token()
    assert router.store.endpoints[0].inflight == 1


def test_a_pod_that_reuses_an_address_inherits_nothing():
    router, _ = make_router()
    store = router.store
    store.set_endpoints([Endpoint("p", "127.0.0.1", 1, uid="old")])
    booking = route(router, chat())
    store.set_endpoints([Endpoint("renamed", "127.0.0.1", 1, uid="old", labels={"a": "b"})])
    assert [(e.name, e.labels, e.inflight) for e in store.endpoints] == [("renamed", {"a": "b"}, 1)]
    store.set_endpoints([Endpoint("p", "127.0.0.1", 1, uid="new")])
    booking.release(complete=True)
    assert (booking.lease.endpoint.inflight, store.endpoints[0].inflight) == (0, 0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" 127.0.0.1:80", "127.0.0.1:80"), ("[0:0::0001]:80", "[::1]:80"), ("[::1]", "::1"), ("0::1", "::1")],
)
def test_addresses_have_one_spelling(text, expected):
    assert canonical_address(text) == expected


def resolved(models, **fields):
    request = chat(**fields)
    models.resolve(request, Random())
    return request.target_model, request.priority


def test_rules_in_order_of_precedence():
    models = ModelRules()
    assert resolved(models, model="a") == ("a", 0)
    assert resolved(models, model="a", target_model="header") == ("header", 0)
    models.set_rewrites(
        [Rule("r", None, [("any", None)]), Rule("r", "a", [("old", 1)]), Rule("r", "a", [("new", 1)])]
    )
    models.set_inference_models([Rule("m", "a", [("model", 1)], -1), Rule("m", "b", (), 1)])
    models.set_objectives({"o": 5})
    assert resolved(models, model="a", target_model="header") == ("old", -1)
    assert resolved(models, model="b", objective="unknown") == ("b", 1)
    assert resolved(models, model="", objective="o") == ("any", 5)
    assert models.names() == {"a", "b"}


def test_targets_are_drawn_by_weight():
    rng = Random(1)
    drawn = Counter(Rule("r", "a", [("x", 1), ("y", 3), ("z", None)]).draw(rng) for _ in range(4000))
    assert (drawn["y"] / 4000, drawn["z"]) == (pytest.approx(0.75, abs=0.03), 0)
    assert {Rule("r", "a", [("x", None), ("y", None)]).draw(rng) for _ in range(50)} == {"x", "y"}


@pytest.mark.parametrize(
    ("queue_weight", "kv_weight", "winner"), [(1, 1, 0), (1, 3, 1), (3, 5, 0), (0, 0.1, 1)]
)
def test_scorers_count_by_their_weights(queue_weight, kv_weight, winner):
    weights = {"queue-scorer": queue_weight, "kv-cache-utilization-scorer": kv_weight}
    members = [{"pluginRef": name, "weight": weight} for name, weight in weights.items()]
    pool = Pool(config(*weights, schedulingProfiles=[{"name": "default", "plugins": members}]), endpoints=2)
    # The first leads by 1 on the queue, and the second by 0.5 on the KV cache.
    pool.scrape(pool.endpoints[0], waiting=0, kv_usage=0.5)
    pool.scrape(pool.endpoints[1], waiting=4, kv_usage=0.0)
    assert pool.send().endpoint is pool.endpoints[winner]


def test_a_bodiless_request_that_no_filter_passes_goes_to_the_least_busy_endpoint(puppets):
    router, _ = puppets
    for busy in (A, C):
        route(router, chat(subset=frozenset([busy])))
    assert route(router, Request(state={"filter": lambda _: []})).lease.endpoint.address == B


@pytest.mark.parametrize(("status", "outcome"), [(200, Outcome.COMPLETED), (502, Outcome.FAILED)])
def test_an_earlier_stage_is_done_at_the_headers_only_if_they_are_no_error(status, outcome):
    booking = route(make_router(A, text=config_of("test-two-stages"))[0], chat())
    (stage,) = booking.stages
    booking.respond(status)
    booking.prefilled()
    booking.release(complete=True)
    assert stage.outcome is outcome


def test_a_lease_that_moves_keeps_its_start():
    pool = Pool(endpoints=2)
    booking, began = pool.send()._booking, pool.now
    (other,) = set(pool.endpoints) - {booking.lease.endpoint}
    pool.advance(5)
    booking.respond(200, other.address)
    assert (booking.lease.endpoint, booking.lease.started) == (other, began)


@pytest.mark.parametrize(
    ("age", "interval", "fresh"), [(2, 0, True), (2.1, 0, False), (3, 1, True), (3.1, 1, False)]
)
def test_metrics_are_fresh_within_the_threshold_or_three_intervals(age, interval, fresh):
    assert Metrics(at=0, interval=interval).fresh(now=age, threshold=2) is fresh


def test_the_address_that_served_is_noted_when_it_is_the_pick():
    router, _ = make_router(A, B)
    booking = route(router, chat(subset=frozenset([A])))
    booking.respond(200, A)
    assert (booking.served, booking.lease.endpoint.address) == (A, A)


@pytest.mark.parametrize(("scores", "totals"), [([-3, 0.5], [0, 0.5]), ([7, 0.5], [1, 0.5])])
def test_scores_are_clamped(scores, totals):
    router, _ = make_router(A, B, text=config_of("test-fixed-scorer"))
    assert route(router, chat(state={"scores": scores})).decision.runs[0].totals == totals


@register("test-fixed-scorer")
class FixedScorer:
    def score(self, request, endpoints):
        return request.state["scores"]


def test_an_objective_is_reported_as_unknown_where_there_are_no_rules_at_all(caplog):
    ModelRules().resolve(chat(objective="gold"), Random(0))
    assert "unknown objective" in caplog.text


def test_only_inference_keeps_off_a_sleeping_endpoint():
    router, _ = make_router(A, B)
    router.store.set_metrics(sleeper := router.store.endpoints[0], Metrics(0.0, asleep=True))
    assert route(router, chat()).decision.excluded == [("asleep", [sleeper])]
    assert route(router, Request(path="/wake_up")).decision.excluded == []
