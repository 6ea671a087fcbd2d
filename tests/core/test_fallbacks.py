from epp.core.fallbacks import add_fallbacks
from epp.core.types import Decision, Endpoint, ProfileRun, Request, Route

A, B, C, D, FILTERED = POOL = [Endpoint(name, "127.0.0.1", 8000 + i) for i, name in enumerate("abcde")]


def completed(route, *, api="chat", picked=(B,)):
    run = ProfileRun("default")
    run.scored, run.totals, run.picked = [A, B, C, D], [0.1, 0.9, 0.2, 0.5], picked
    add_fallbacks(Request(api=api, fallbacks=2), route, Decision(runs=[run]), POOL)
    return list(route.targets)


def test_the_next_best_scores_follow_and_a_filtered_endpoint_never_does():
    assert completed(Route([B])) == [B, D, C]


def test_the_pickers_own_fallbacks_come_first():
    assert completed(Route([B, A])) == [B, A, D]
    assert completed(Route([B, A, C, D])) == [B, A, C, D]


def test_a_route_that_is_tied_to_its_destination_gets_none():
    assert completed(Route([B], port=8000)) == [B]
    assert completed(Route([A])) == [A]


def test_any_endpoint_may_follow_for_a_request_that_is_not_inference():
    assert completed(Route([FILTERED]), api="", picked=()) == [FILTERED, A, B]
