import asyncio
import json

import psutil
import pytest

from epp.admin.pool_view import PoolView
from epp.cli import main
from epp.core.model_rules import Rule
from epp.core.types import Request
from epp.tools.testbed.process import free_port
from tests.support.admin import Rig, client
from tests.support.doctor import Report
from tests.support.routing import route
from tests.support.stack import ModelServer


async def test_it_is_read_only_on_loopback_and_for_local_names_only():
    rig = Rig()
    async with rig.serving() as url, client(url) as http:
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == rig.port}
        assert listening == {"127.0.0.1"}
        for path in ("/", "/main.js", "/api/pool", "/api/decisions"):
            for host in ("localhost:1234", "127.0.0.1", "[::1]:9004"):
                response = await http.get(path, headers={"host": host})
                assert response.status_code == 200
                assert response.headers["content-security-policy"].startswith("default-src 'none'")
            for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:9004", ""):
                assert (await http.get(path, headers={"host": host})).status_code == 403
            for method in ("POST", "PUT", "DELETE"):
                assert (await http.request(method, path)).status_code == 405


async def test_the_pool_has_speeds_hits_ejections_models_and_the_traffic_split():
    rig = Rig()
    a, b, c = rig.endpoints
    rig.store.models.set_inference_models([Rule("split", "chat", [("v1", 3), ("v2", 1)])])
    # A health check teaches no speed.
    route(rig.router, Request(path="/health", subset=frozenset([c.address]))).release(complete=True)
    async with rig.serving() as url, client(url) as http:
        assert [e["speed"] for e in (await http.get("/api/pool")).json()["endpoints"]] == [None] * 3
        sent = [rig.send(model="chat", to=[a], cached=400).request.target_model for _ in range(40)]
        for i, (endpoint, status) in enumerate([(b, 503)] * 3 + [(c, 200)] * 5):
            rig.send(to=[endpoint], status=status, cached=400, context_key=i + 1)
        a.models, c.models = {"v1": {}}, {"v1": {}} | {f"lora-{i}": {} for i in range(99)}
        pool = (await http.get("/api/pool")).json()

    first, second, third = pool["endpoints"]
    assert (first["requests"], first["cache_hit_ratio"], first["ttft_seconds"]) == (40, 0.4, 0.25)
    # 19 tokens took half a second, and 600 uncached tokens and a step or two took a quarter.
    assert first["speed"]["seconds_per_output_token"] == pytest.approx(0.5 / 19, rel=0.2)
    assert first["speed"]["prefill_tokens_per_second"] == pytest.approx(600 / 0.21, rel=0.3)
    assert (second["failures"], second["health"]["state"], second["health"]["cause"]) == (
        3,
        "probing",
        "status 503",
    )
    assert [(e["health"]["error_rate"], e["health"]["avoided"]) for e in (first, second)] == [
        (0, False),
        (1, True),
    ]
    assert (first["models"], second["models"], len(third["models"])) == (["v1"], None, 50)
    assert (pool["served_models"][0], len(pool["served_models"])) == ({"name": "v1", "endpoints": 2}, 100)
    split = {row["target_model"]: row["requests"] for row in pool["traffic"] if row["rule"] == "split"}
    assert split == {name: sent.count(name) for name in ("v1", "v2")}


async def test_decisions_are_listed_and_found_by_any_id(capsys):
    rig = Rig()
    odd = ["a/b c", "..", "x?y#z%41", "{id}", "\u00e9"]
    for name in ("twice", *odd):
        rig.send(name)
    rig.send("twice", status=400)
    async with rig.serving() as url, client(url) as http:

        async def get(path):
            response = await http.get(f"/api/decisions{path}")
            assert response.json()["version"] == 1
            return response.json() if response.is_success else response.status_code

        assert [d["id"] for d in (await get("?limit=2"))["decisions"]] == ["twice", "\u00e9"]
        assert [d["serial"] for d in (await get("?only=troubled"))["decisions"]] == [7]
        assert [(await get(f"/twice{query}"))["status"] for query in ("", "?serial=1")] == [400, 200]
        bad = ("/never", "/twice?serial=2", "?limit=-1", "?limit=1001", "?limit=%C2%B2", "?only=x")
        assert [await get(path) for path in bad] == [404, 404, 400, 400, 400, 400]
        for name in odd:
            assert await asyncio.to_thread(main, ["explain", name, "--json", f"--admin-port={rig.port}"]) == 0
            assert json.loads(capsys.readouterr().out)["id"] == name
        assert await asyncio.to_thread(main, ["explain", "never", f"--admin-port={rig.port}"]) == 2
        assert "no such x-request-id among its last 7 requests" in capsys.readouterr().err


async def test_doctor_asks_no_cluster_about_a_picker_that_watches_none():
    rig = Rig()
    rig.sharing = {"state": "alone", "store": "redis://127.0.0.1:1/0", "error": "refused"}
    async with rig.serving():
        report = await asyncio.to_thread(Report, "--kubeconfig=/nonexistent", port=rig.port)
    assert report.troubles == [("warning", "sharing")]


def test_explain_says_what_is_wrong_with_the_port(capsys):
    with ModelServer() as server:
        cases = {free_port(): "kubectl port-forward", server.port: "is not a picker's", "x": "is not a port"}
        for port, complaint in cases.items():
            assert main(["explain", "id", f"--admin-port={port}"]) == 2
            assert complaint in capsys.readouterr().err


async def test_a_large_pool_is_written_a_few_rows_between_turns_of_the_loop(monkeypatch):
    rig, rows, original = Rig(map(str, range(500))), [0], PoolView._endpoint

    def counting(*args):
        rows[-1] += 1
        return original(*args)

    async def stream():
        while True:
            rows.append(0)
            await asyncio.sleep(0)

    monkeypatch.setattr(PoolView, "_endpoint", counting)
    async with rig.serving() as url, client(url) as http:
        task = asyncio.create_task(stream())
        replies = await asyncio.gather(*(http.get("/api/pool") for _ in range(4)))
        task.cancel()
    assert [len(reply.json()["endpoints"]) for reply in replies] == [500] * 4
    assert sum(rows) == 2000
    assert max(rows) <= 16
