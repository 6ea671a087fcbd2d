from base64 import b64encode

import pytest

from epp.core.decision import Decision, ProfileRun
from epp.core.errors import Code, Rejected
from epp.core.fallbacks import add_fallbacks
from epp.core.types import Endpoint, Request, Route
from epp.plugins.sessions import SessionFilter
from tests.support.routing import config_of, make_router, route

A, B, C, D, FILTERED = POOL = [Endpoint(name, "127.0.0.1", 8000 + i) for i, name in enumerate("abcde")]


def completed(chosen, *, api="chat", picked=(B,)):
    run = ProfileRun("default")
    run.scored, run.totals, run.picked = [A, B, C, D], [0.1, 0.9, 0.2, 0.5], picked
    add_fallbacks(Request(api=api, fallbacks=2), chosen, Decision(runs=[run]), POOL, None, None)
    return list(chosen.targets)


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


def sticky_router():
    """Its session is bound to the first of three endpoints, and a rule keeps requests off the last."""
    rule = "by-label", "{label: zone, validValues: [west]}"
    text = config_of(rule, ("session-affinity-filter", "{strategy: session_id}"))
    router, _ = make_router(*(e.address for e in (A, B, C)), text=text)
    for endpoint, zone in zip(router.store.endpoints, ("west", "west", "east"), strict=True):
        endpoint.labels = {"zone": zone}
    route(router, turn(subset=frozenset([A.address]))).release(complete=True)
    return router


def turn(**fields):
    return Request(api="chat", headers={"x-session-id": "s"}, **fields)


def test_a_session_can_leave_its_dead_endpoint_but_breaks_no_rule():
    router = sticky_router()
    assert route(router, turn(fallbacks=2)).route.addresses() == [A.address, B.address]
    booking = route(router, turn(fallbacks=2))
    assert booking.route.addresses()[0] == A.address, "offering a fallback must not move the session"
    booking.respond(200, B.address)
    assert route(router, turn(fallbacks=2)).route.addresses() == [B.address, A.address]


@pytest.mark.parametrize("error", [RuntimeError(), Rejected(Code.UNAVAILABLE, "no")])
def test_a_filter_that_raises_about_fallbacks_costs_only_those(monkeypatch, error):
    def keep_first(self, request, endpoints):
        if endpoints[0].address != A.address:
            raise error
        return endpoints[:1]

    router = sticky_router()
    monkeypatch.setattr(SessionFilter, "filter", keep_first)
    assert route(router, turn(fallbacks=2)).route.addresses() == [A.address]


def test_a_session_with_two_endpoints_keeps_both_tokens():
    router, _ = make_router(A.address, B.address, C.address, text=config_of("session-affinity-filter"))
    tokens = {"x-session-token": ",".join(b64encode(name).decode() for name in (b"/e0", b"/e2"))}
    booking = route(router, Request(api="chat", headers=tokens, fallbacks=2))
    assert booking.route.addresses() == [A.address, C.address, B.address]
    assert booking.respond(200, A.address) == tokens
