"""The last hour, the tenants, and what is said to be wrong with an endpoint."""

import asyncio

import pytest

from epp.admin import web
from epp.admin.activity import MAX_TENANTS
from epp.admin.text import explain
from epp.core.errors import Code, Rejected
from epp.tools.doctor.running import check_picker
from tests.support.admin import Rig, client
from tests.support.routing import route


async def test_the_timeline_keeps_an_hour_and_the_last_minute_forgets():
    rig = Rig()
    for step in range(400):
        if step in (0, 390):
            rig.send(status=500)
        if step == 399:
            rig.send(cached=400, arrived=rig.now - 1)
            rig.send(api="", prompt=b"", path="/health")
            route(rig.router, rig.request())
        rig.now += 10
        await rig.view.end_step()
    steps = list(rig.view.timeline())
    assert (len(steps), sum(step["failed"] for step in steps)) == (360, 1)
    expected = {"requests": 2, "completed": 1, "failed": 0, "ttft_seconds": 1.25, "cache_hit_ratio": 0.4}
    assert steps[-1].items() >= (expected | {"inflight": 1, "healthy": 3, "seconds": 11.5}).items()
    assert rig.pool()["last_minute"].items() >= expected.items()


async def test_the_picker_adds_to_the_timeline_with_no_page_open(monkeypatch):
    monkeypatch.setattr(web, "STEP_S", 0.001)
    rig = Rig()
    rig.send()
    async with rig.serving() as url, client(url) as http, asyncio.timeout(30):
        while len(rig.history.activity.steps) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        steps = (await http.get("/api/timeline")).json()["steps"]
    assert [step["requests"] for step in steps[:2]] == [1, 0]


def test_tenants_have_their_targets_and_a_flood_of_names_keeps_the_active_ones():
    rig = Rig()
    for target_s in (1, 1, 0.1):
        rig.send(fairness_id="acme", ttft_target_s=target_s, tpot_target_s=0.05)
    lines = list(explain(rig.latest()))
    assert "Tenant            acme" in lines
    assert "Targets           first token in 100 ms, each later one in 50 ms: missed" in lines
    for i in range(MAX_TENANTS + 200):
        name = "acme" if i == 600 else f"{i}" + "x" * 1000
        rig.router.refused(rig.request(fairness_id=name), Rejected(Code.RESOURCE_EXHAUSTED, "no"))
    acme, *others = rig.view.tenants(2 * MAX_TENANTS)
    expected = {"requests": 4, "rejected": 1, "met_targets": 2, "missed_targets": 1, "output_tokens": 60}
    assert acme.items() >= expected.items()
    assert (len(others), {len(other["name"]) for other in others}) == (MAX_TENANTS - 1, {128})


def fail(rig, endpoint, how):
    booking = route(rig.router, rig.request(to=[endpoint]))
    booking.respond(how if isinstance(how, int) else 200)
    if how == "cut":
        booking.first_token()
    if how != "hang":
        booking.release(complete=how != "cut")
    else:
        booking.stream_began()


@pytest.mark.parametrize(
    ("how", "cause"),
    [(500, "status 500"), (404, "status 404"), (429, "status 429"), ("cut", "end early"), ("hang", "silent")],
)
def test_endpoints_that_all_fail_alike_are_not_healthy(how, cause):
    rig = Rig()
    for endpoint in rig.endpoints * 4:
        endpoint.models = {"other": {}} if how == 404 else None
        fail(rig, endpoint, how)
    for _ in range(140 if how == "hang" else 0):
        rig.now += 0.5
        rig.scraped(rig.endpoints[0])
    pool = rig.pool()
    for endpoint in pool["endpoints"]:
        assert (endpoint["trouble"]["state"], endpoint["errors"]["rate"]) == ("failing", 1)
        assert cause in endpoint["trouble"]["cause"]
    assert [finding.check for finding in check_picker(pool) if finding.level != "ok"] == ["failing"]


def test_one_bad_request_or_impatient_clients_are_no_trouble_and_trouble_passes():
    rig = Rig()

    def troubles_after(*results):
        for how in results:
            for endpoint in rig.endpoints:
                fail(rig, endpoint, how)
        return [endpoint["trouble"] for endpoint in rig.pool()["endpoints"]]

    assert troubles_after(400) == [None] * 3
    assert troubles_after(*(200, "cut", "cut") * 10) == [None] * 3
    assert troubles_after(*[500] * 20) == [{"state": "failing", "cause": "status 500"}] * 3
    rig.now += 61
    assert troubles_after(200) == [None] * 3


def test_a_server_that_pushes_back_is_full_and_not_failing():
    rig = Rig()
    for _ in range(4):
        route(rig.router, rig.request(to=rig.endpoints[:1]))
    for _ in range(3):
        fail(rig, rig.endpoints[0], 429)
    expected = {"state": "full", "cause": "status 429 once it has 4 requests"}
    assert rig.pool()["endpoints"][0]["trouble"] == expected


def test_a_stopped_server_has_its_real_cause_and_a_sleeping_one_is_not_healthy():
    rig = Rig()
    stopped, asleep, _ = rig.endpoints
    stopped.failed_scrapes, rig.scrape_errors[stopped] = 2, "cannot connect: Connection refused"
    rig.send(to=[stopped], status=503)
    rig.scraped(asleep, asleep=True)
    first, second, third = (endpoint["trouble"] for endpoint in rig.pool()["endpoints"])
    cause = "cannot connect: Connection refused; requests fail too (status 503)"
    assert (first, second["state"], third) == ({"state": "unreachable", "cause": cause}, "asleep", None)
