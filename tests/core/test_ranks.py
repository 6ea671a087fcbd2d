"""Data-parallel ranks behind one port: as endpoints, in a route, and between replicas."""

import pytest

from epp.core.ranks import RANK_HEADER
from epp.core.types import Endpoint
from epp.replication import messages
from tests.replication.test_replication import SESSIONS, SPLIT
from tests.support.replicas import Replica, endpoints, prompt
from tests.support.routing import config_of


def ranked(*counts, name="a", text=None, **options):
    replica = Replica(name, text, **options)
    for first, count in zip(replica.store.endpoints, counts, strict=True):
        replica.store.set_ranks(first, count)
    return replica


def names(replica):
    return [endpoint.name for endpoint in replica.store.endpoints]


def test_ranks_outlive_discovery_and_leave_with_their_pod():
    store = (a := ranked(3, 1, 2)).store
    before = store.endpoints
    assert [(e.port, e.rank) for e in before] == [
        *((8000, 0), (8000, 1), (8000, 2)),
        *((8001, None), (8002, 0), (8002, 1)),
    ]
    (found := endpoints())[0].labels = {"zone": "west"}
    store.set_endpoints(found)
    assert store.endpoints == before and before[2].labels == {"zone": "west"}
    store.set_ranks(before[0], 1)
    assert names(a) == ["e0", "e1", "e2", "e2-dp-1"] and before[0].rank is None
    store.set_endpoints([*found[:2], Endpoint("e2", "127.0.0.1", 8002, uid="new")])
    assert names(a) == ["e0", "e1", "e2"] and not store.has_ranks


def test_a_follow_up_goes_to_the_rank_that_has_its_first_turn():
    a = ranked(2, 1, 3)
    first = [a.route(prompt(f"talk-{k}")) for k in range(6)]
    assert {booking.lease.endpoint for booking in first} == set(a.store.endpoints)
    for k, booking in enumerate(first):
        booking.release(complete=True)
        route, endpoint = a.route(prompt(f"talk-{k}", 7000)).route, booking.lease.endpoint
        assert route.targets == [endpoint]
        assert route.headers == ({} if endpoint.rank is None else {RANK_HEADER: str(endpoint.rank)})


@pytest.mark.parametrize(
    "text", [None, config_of("queue-scorer", ("max-score-picker", "{maxNumOfEndpoints: 6}"))]
)
def test_fallbacks_are_other_ports_that_have_the_same_rank(text):
    a, seen = ranked(2, 1, 3, text=text), set()
    for k in range(40):
        route = a.route(prompt(f"talk-{k}"), fallbacks=2).route
        seen.add(rank := route.targets[0].rank or 0)
        assert {endpoint.rank or 0 for endpoint in route.targets} == {rank}
        assert len(set(route.addresses())) == len(route.targets) == 3 - rank
    assert seen == {0, 1, 2}


@pytest.mark.parametrize(("value", "ranks"), [("1", {1}), ("0", {0, None}), ("7", {0, 1, 2, None})])
def test_a_clients_own_header_is_obeyed_and_left_alone(value, ranks):
    a = ranked(2, 1, 3)
    routes = [a.route(prompt(f"talk-{k}"), headers={RANK_HEADER: value}).route for k in range(6)]
    assert {route.targets[0].rank for route in routes} == ranks
    assert not any(route.headers for route in routes)


def test_a_prefill_server_gets_the_header_too_so_it_must_have_the_rank():
    a = ranked(2, 3, 1, text=SPLIT)
    for endpoint in a.store.endpoints:
        endpoint.labels = {"llm-d.ai/role": {8000: "prefill", 8001: "decode"}.get(endpoint.port, "other")}
    routes = {(route := a.route(prompt(f"talk-{k}")).route).targets[0].rank: route for k in range(9)}
    assert [routes[rank].stages["prefill"].rank for rank in (0, 1)] == [0, 1]
    assert [routes[rank].headers.get(RANK_HEADER) for rank in (0, 1, 2)] == ["0", "1", None]


def test_a_rank_that_the_server_keeps_refusing_is_left_to_the_server_for_a_while():
    now = 0.0
    a = ranked(2, 1, 1, clock=lambda: now)
    a.router.responses.remember("resp", a.store.endpoints[1])

    def named(status):
        booking = a.route(response_id="resp")
        booking.respond(status if RANK_HEADER in booking.route.headers else 200)
        booking.release(complete=True)
        return RANK_HEADER in booking.route.headers

    assert [named(status) for status in (400, 400, 200, 400, 400, 400, 400, 400)] == [True] * 6 + [False] * 2
    now = 31.0
    assert [named(400), named(400)] == [True, False]
    now = 62.0
    assert [named(200), named(400), named(400)] == [True] * 3


def test_replicas_share_bookings_sessions_and_stored_responses_by_rank():
    a, b = (ranked(2, 1, 3, name=name, text=SESSIONS) for name in "ab")
    whole = Replica("c", SESSIONS)
    a.route(headers={RANK_HEADER: "2", "x-session-id": "s"})
    a.router.responses.remember("resp", a.store.endpoints[1])
    for batch in a.batches():
        b.mirror.apply(batch, 0)
        whole.mirror.apply(batch, 0)
    assert (b.inflight, whole.inflight) == ([0, 0, 0, 0, 0, 1], [0, 0, 1])
    assert b.route(headers={"x-session-id": "s"}).lease.endpoint.name == "e2-dp-2"
    assert [each.router.responses.holder("resp").name for each in (b, whole)] == ["e0-dp-1", "e0"]


def test_a_rank_comes_after_the_fields_that_the_first_release_reads():
    class Released(messages.Struct, array_like=True, tag=4):
        key: int
        place: tuple[str, str]

    data = messages.encode_event(messages.StoredResponse(1, ("127.0.0.1:8000", "uid"), 3))
    assert messages.msgspec.msgpack.decode(data, type=Released) == Released(1, ("127.0.0.1:8000", "uid"))


def test_a_large_pool_finds_fallbacks_among_many_ranks():
    a = ranked(16, 16, 16)
    for k in range(20):
        route = a.route(prompt(f"talk-{k}"), fallbacks=2).route
        assert len(set(route.addresses())) == 3 and len({endpoint.rank for endpoint in route.targets}) == 1


def test_all_the_ranks_of_a_port_that_fails_are_soon_left_out():
    a, failures = ranked(4, 4, 4), []
    for k in range(200):
        booking = a.route(prompt(f"talk-{k}", 200))
        failures.append(booking.lease.endpoint.port == 8000)
        booking.respond(503 if failures[-1] else 200)
        booking.release(complete=True)
    assert sum(failures) <= 4 * 3 and not any(failures[100:])
