"""Filters and pages of the admin port's lists."""

import time
from datetime import datetime, timedelta, timezone

from tests.support.admin import ONE_AT_A_TIME, Rig, client
from tests.support.routing import route, submit


async def walk(http, name, cursor, **parameters):
    """The ids on all pages."""
    ids = []
    while True:
        reply = (await http.get(f"/api/{name}", params=parameters)).json()
        assert reply["ignored"] == []
        ids += [row["id"] for row in reply[name]]
        if reply["next"] is None:
            assert reply["matched"] == len(ids)
            return ids
        parameters[cursor] = reply["next"]


async def test_pages_reach_every_failure_once_though_they_end_out_of_order():
    rig = Rig(entries=100)
    slow = route(rig.router, rig.request("slow"))
    for i in range(130):
        rig.send(str(i), status=400 if i % 15 == 0 else 200)
    rig.answer(slow, status=500)
    async with rig.serving() as url, client(url) as http:
        failures = await walk(http, "decisions", "before", only="troubled", limit=3)
        assert failures == [*map(str, range(120, -1, -15)), "slow"]
        everything = await walk(http, "decisions", "before", limit=50)
        assert everything == [*map(str, range(129, 29, -1)), "15", "0", "slow"]


async def test_filters_match_whole_names_and_combine():
    rig = Rig(["pod-1", "pod-10"])
    one, ten = rig.endpoints
    rig.send("old", to=[one], model="m", fairness_id="acme", ttft_target_s=0.1)
    rig.now += 3600
    rig.send("new", to=[ten], model="m2", fairness_id="acme2", target_model="v1", ttft_target_s=1)
    route(rig.router, rig.request("open", to=[one], model="m2", fairness_id="x" * 500))
    between = time.time() - 1800
    eastern = datetime.fromtimestamp(between, timezone(timedelta(hours=9))).isoformat()
    cases = [
        ({"endpoint": "pod-1"}, ["open", "old"]),
        ({"endpoint": ten.address}, ["new"]),
        ({"model": "m"}, ["old"]),
        ({"model": "v1"}, ["new"]),
        ({"tenant": "acme"}, ["old"]),
        ({"tenant": "x" * 500}, ["open"]),
        ({"since": between}, ["open", "new"]),
        ({"until": eastern}, ["old"]),
        ({"until": eastern.replace("+", " ")}, ["old"]),
        ({"since": "2020-01-01", "endpoint": "pod-1", "model": "m2"}, ["open"]),
        ({"only": "missed"}, ["old"]),
        ({"state": "open"}, ["open"]),
    ]
    async with rig.serving() as url, client(url) as http:
        for parameters, ids in cases:
            assert await walk(http, "decisions", "before", **parameters) == ids, parameters


async def test_a_parameter_is_used_or_named():
    rig = Rig()
    rig.send()
    async with rig.serving() as url, client(url) as http:
        for path, ignored in {
            "decisions?pod=a&model=m&model=n&tenant=": ["model", "pod", "tenant"],
            "decisions/r?serial=1&limit=1": ["limit"],
            "waiting?endpoint=a&limit=1": ["endpoint"],
            "tenants?limit=1&x=1": ["x"],
            "timeline?since=0": ["since"],
            "pool?model=m": ["model"],
        }.items():
            assert (await http.get(f"/api/{path}")).json()["ignored"] == ignored
        for bad in ("since=yesterday", "until=nan", "before=-1", "state=ok", f"before={'9' * 5000}"):
            reply = await http.get(f"/api/decisions?{bad}")
            assert (reply.status_code, reply.json()["error"].split()[0]) == (400, bad.partition("=")[0])


async def test_waiting_requests_are_listed_by_priority_and_then_by_age():
    rig = Rig("a", ONE_AT_A_TIME)
    rig.store.models.set_objectives({"gold": 5})
    for name, objective in [("running", ""), ("a", ""), ("b", "gold"), ("c", ""), ("d", "gold")]:
        submit(rig.router, rig.request(name, objective=objective, fairness_id=name, model=name), id)
    async with rig.serving() as url, client(url) as http:
        assert await walk(http, "waiting", "offset", limit=3) == ["b", "d", "a", "c"]
        assert await walk(http, "waiting", "offset", tenant="c") == ["c"]
        assert await walk(http, "waiting", "offset", model="d") == ["d"]
