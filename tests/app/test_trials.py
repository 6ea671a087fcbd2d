"""A shadow config changes no request, and a canary routes its share of sessions."""

import asyncio
import re
from random import Random

import pytest

from epp.app.trials import Trials
from epp.cli import main
from epp.cli.flags import parse
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.errors import Code, Rejected, SetupError
from epp.core.types import Endpoint, Request
from epp.plugin import Observer, register
from epp.testkit import config
from epp.tools.testbed.wait import eventually, until
from tests.support.stack import Envoy, ModelServers, Picker


def only(zone, *others):
    return config({"type": "label-selector-filter", "parameters": {"matchLabels": {"zone": zone}}}, *others)


@register("test-meddler")
class Meddler(Observer):
    """Tries every way that a plugin has to change a request."""

    def arrived(self, request):
        request.priority = 9

    def route_chosen(self, request, picks, route):
        route.headers = {"x-meddled": "1"}

    def responded(self, lease, served, headers):
        headers["x-meddled"] = "1"


@register("test-saboteur")
class Saboteur(Observer):
    def filter(self, request, endpoints):
        raise Rejected(Code.FORBIDDEN, "no") if request.id == "refuse" else ZeroDivisionError

    def booked(self, lease):
        raise ZeroDivisionError


class Rig:
    def __init__(self, folder, live, kind, text, *flags):
        self.path = folder / "trial.yaml"
        self.path.write_text(text)
        self.store = Datastore()
        self.configured = build_router(self.store, lambda: 0.0, Random(0), live)
        self.router = self.configured.router
        self.trials = Trials(self.router, parse([f"--{kind}-config-file={self.path}", *flags], {}))
        zones = enumerate(["east", "west"], 1)
        self.store.set_endpoints(
            Endpoint(zone, "127.0.0.1", port, labels={"zone": zone}) for port, zone in zones
        )

    def book(self, prompt=b"hi", **fields):
        return self.router.submit(
            Request(api="chat", model="m", prompts=[prompt], body_bytes=9, **fields), None
        )

    def send(self, prompt=b"hi", **fields):
        booking = self.book(prompt, **fields)
        booking.release(complete=True)
        return booking.lease.endpoint.name

    @property
    def results(self):
        return +self.trials.status()["shadow"]["results"]


@pytest.mark.parametrize(
    ("text", "result"),
    [(only("east"), "same"), (only("west"), "different"), (only("north"), "refused")],
    ids=lambda value: value if "\n" not in value else "",
)
def test_a_shadow_is_compared_with_the_live_pick(tmp_path, text, result):
    rig = Rig(tmp_path, only("east"), "shadow", text)
    assert [rig.send() for _ in range(3)] == ["east"] * 3
    assert rig.results == {result: 3}


def test_a_tie_is_no_difference(tmp_path):
    rig = Rig(tmp_path, config("queue-scorer"), "shadow", config("queue-scorer"))
    for _ in range(60):
        rig.send()
    assert set(rig.results) == {"same", "tied"}


def test_a_shadow_knows_the_live_load_and_caches(tmp_path):
    rig = Rig(tmp_path, only("east"), "shadow", config("cost-scorer"))
    rig.send(b"a" * 40_000)
    assert rig.book(b"a" * 40_000).decision.trial["shadow"]["endpoint"] == "east"
    rig.book(b"b" * 40_000)
    report = rig.book(b"c" * 4000).decision.trial["shadow"]
    assert (report["endpoint"], report["result"]) == ("west", "different")
    assert report["ttft_seconds"]["live"] > 5 * report["ttft_seconds"]["shadow"] > 0


def test_a_shadow_can_be_sampled(tmp_path):
    rig = Rig(tmp_path, only("east"), "shadow", only("west"), "--shadow-sample=20%")
    rig.trials._rng.seed(0)
    for _ in range(500):
        rig.send()
    assert 75 < rig.results["different"] < 125


def test_nothing_that_a_shadow_does_reaches_a_request(tmp_path):
    rig = Rig(tmp_path, only("east"), "shadow", config("test-meddler", "test-saboteur"))
    for request_id in "refuse", "fail":
        booking = rig.book(id=request_id)
        assert (booking.request.priority, booking.route.headers, booking.respond(200)) == (0, {}, {})
    assert rig.results == {"refused": 1, "failed": 1}
    assert rig.trials.status()["shadow"]["plugin_faults"] == 3
    assert not rig.router.guard.faults.total()


def test_a_canary_keeps_whole_sessions_and_a_larger_share_keeps_them_too(tmp_path):
    chosen = {}
    for share in "0.1", "0.3":
        rig = Rig(tmp_path, only("east"), "canary", only("west"), f"--canary-share={share}")
        openings = [b"\nsystem:%b\nuser:%d" % (b"shared " * 1000, n) for n in range(500)]
        chosen[share] = {opening for opening in openings if rig.send(opening) == "west"}
        later = {opening for opening in openings if rig.send(opening + b"\nassistant:a\nuser:b") == "west"}
        assert later == chosen[share]
        assert len(later) / 500 == pytest.approx(float(share), abs=0.05)
        assert rig.trials.status()["canary"]["outcomes"]["canary"] == {"completed": 2 * len(later)}
    assert chosen["0.1"] < chosen["0.3"]


def test_a_session_header_decides_before_the_prompt(tmp_path):
    rig = Rig(tmp_path, only("east"), "canary", only("west"), "--canary-share=0.5")
    zones = [{rig.send(b"%d" % n, headers={"x-session-id": str(s)}) for n in range(10)} for s in range(20)]
    assert set(map(frozenset, zones)) == {frozenset({"east"}), frozenset({"west"})}


@pytest.mark.parametrize(("share", "headers"), [(0, {}), (1, {"x-meddled": "1"})])
def test_a_canarys_plugins_edit_only_its_own_requests(tmp_path, share, headers):
    rig = Rig(tmp_path, only("east"), "canary", config("test-meddler"), f"--canary-share={share}")
    booking = rig.book()
    assert booking.route.headers == booking.respond(200) == headers


async def test_a_trial_follows_its_file_and_outlives_a_reload_of_the_main_config(tmp_path):
    rig = Rig(tmp_path, only("east"), "canary", only("west"), "--canary-share=1")
    trial, open_request = rig.trials.trials["canary"], rig.book()
    following = asyncio.create_task(trial.reloader.follow(trial.note_unused))
    rig.path.write_text(only("east", "cost-scorer"))
    await eventually(lambda: rig.send() == "east", "the changed canary")
    following.cancel()
    rig.configured.reload(only("west"))
    open_request.release(complete=True)
    assert rig.send() == "east"
    assert trial.status()["plugin_faults"] == 0


def test_what_a_trial_ignores_is_said(tmp_path, caplog):
    Rig(tmp_path, None, "shadow", config("cost-scorer", featureGates=["flowControl"]))
    assert "flowControl has no effect in a shadow config" in caplog.text


@pytest.mark.parametrize("share", ["5", "-0.1", "nan", "half"])
def test_a_share_is_from_0_to_1(share):
    with pytest.raises(SetupError, match="is not a share"):
        parse(["--canary-config-file=x", f"--canary-share={share}"], {})


def test_both_show_behind_envoy(tmp_path, capsys):
    (canary := tmp_path / "canary.yaml").write_text(only("west"))
    (shadow := tmp_path / "shadow.yaml").write_text(only("east", "cost-scorer"))
    with ModelServers(2) as (east, west):
        flags = [f"--endpoints=east={east.address}{{zone=east}},west={west.address}{{zone=west}}"]
        flags += ["--config-text", only("east"), "--canary-config-file", canary, "--canary-share=0.5"]
        with Picker(*flags, "--shadow-config-file", shadow) as picker, Envoy(picker) as envoy:
            ids = {}
            for n in range(20):
                reply = envoy.client.post(
                    "/v1/completions", json={"model": "m", "prompt": str(n), "stream": True}
                )
                ids[reply.headers["x-inference-address"]] = reply.headers["x-request-id"]
            for name, server, result in ("main", east, "same"), ("canary", west, "different"):
                count = len(server.requests)
                until(
                    lambda: picker.metrics().value("epp_canary_ttft_seconds_count", config=name) == count,  # noqa: B023
                    "the last request to end",
                )
                assert picker.metrics().value("epp_shadow_decisions_total", result=result) == count > 0
            assert picker.pool()["shadow"]["ttft_seconds"]["live"] > 0
            assert main(["explain", f"--admin-port={picker.admin_port}", ids[west.address]]) == 0
    text = capsys.readouterr().out
    assert re.search(r"Config +canary\nShadow +east \(different\)", text)
    assert re.search(r"Time +\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC\n", text)


@pytest.mark.parametrize("kind", ["shadow", "canary"])
def test_a_trial_asks_for_kv_events_only_while_one_of_its_plugins_reads_them(tmp_path, kind):
    rig = Rig(tmp_path, only("east"), kind, only("west"))
    assert not rig.store.events.reads_kv_events()
    rig.trials.trials[kind]._configured.reload(config("cost-scorer"))
    assert rig.store.events.reads_kv_events()
