import pytest

from epp.core.errors import Code, Rejected
from epp.core.types import Request
from epp.tools.doctor.running import check_gateway
from tests.support.admin import Rig
from tests.support.routing import completed, config_of, route


def work(rig, seconds, running=3):
    """The first two pods report so many requests, ten times a second."""
    for _ in range(seconds * 10):
        rig.now += 0.1
        for endpoint in rig.endpoints[:2]:
            rig.scraped(endpoint, running=running)
    return rig.gateway.bypassed_seconds()


def levels(rig):
    return {finding.check: finding.level for finding in check_gateway(rig.gateway.report(), 30)}


def test_busy_time_counts_from_the_last_request_and_is_forgotten_after_a_lull():
    rig = Rig()
    assert work(rig, 40, running=0) == 0
    assert work(rig, 20) == pytest.approx(20, abs=0.2)
    assert levels(rig)["bypass"] == "skipped"
    work(rig, 10, running=0)
    assert work(rig, 20) == pytest.approx(40, abs=0.6)
    assert levels(rig)["bypass"] == "fault"
    rig.send()
    assert (rig.gateway.bypassed_seconds(), levels(rig)["bypass"]) == (0, "ok")
    assert work(rig, 5) > 4
    assert work(rig, 31, running=0) == 0
    assert work(rig, 1) < 2


def test_a_long_stream_or_a_rejection_is_traffic_but_a_health_check_is_not():
    rig = Rig()
    with completed(route(rig.router, rig.request())):
        assert work(rig, 40) == 0
    work(rig, 5)
    route(rig.router, Request(path="/health")).release(complete=True)
    assert rig.gateway.bypassed_seconds() > 4
    rig.router.refused(rig.request(), Rejected(Code.BAD_REQUEST, "no"))
    assert rig.gateway.bypassed_seconds() == 0


def test_another_replicas_shared_bookings_are_traffic():
    rig = Rig()
    for endpoint in rig.endpoints:
        endpoint.inflight = 1
    assert work(rig, 40) == 0


def test_a_standby_reports_nothing_and_takes_over_with_a_clean_slate():
    rig = Rig()
    rig.leader = False
    assert work(rig, 40) is None
    assert levels(rig)["bypass"] == "skipped"
    rig.leader = True
    assert work(rig, 1) == pytest.approx(1, abs=0.2)


def test_a_few_strays_are_a_warning_and_many_a_fault():
    rig = Rig()
    a, b, _ = rig.endpoints
    rig.send()
    assert levels(rig)["served"] == "skipped"
    for _ in range(20):
        rig.send(to=[a], served=a.address)
    assert levels(rig)["served"] == "ok"
    rig.send(to=[a], served=b.address)
    assert levels(rig)["served"] == "warning"
    for _ in range(2):
        rig.send(to=[a], served="127.9.9.9:8000")
    assert levels(rig)["served"] == "fault"
    assert rig.gateway.report()["served_elsewhere"] == [
        {"address": "127.9.9.9:8000", "requests": 2, "in_pool": False},
        {"address": b.address, "requests": 1, "in_pool": True},
    ]
    for _ in range(100):
        rig.send(to=[a], served=a.address)
    assert levels(rig)["served"] == "ok"


def test_the_port_of_a_picks_sidecar_is_no_stray():
    rig = Rig()
    booking = route(rig.router, rig.request())
    booking.route.port = 7000
    rig.answer(booking, served=f"{booking.lease.endpoint.host}:7000")
    assert (levels(rig)["served"], rig.latest()["moved"]) == ("ok", False)


def test_a_fallback_that_the_picker_offered_is_no_fault():
    rig = Rig(text=config_of(("random-picker", "{maxNumOfEndpoints: 2}")))
    with completed(route(rig.router, rig.request())) as booking:
        booking.respond(200, booking.route.targets[1].address)
    assert rig.gateway.report()["served"] == {"picked": 0, "fallback": 1, "elsewhere": 0, "unreported": 0}
    assert levels(rig)["served"] == "warning"
