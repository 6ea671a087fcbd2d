"""Places where two features meet."""

from random import Random

import pytest

from epp.core.ranks import RANK_HEADER
from epp.plugin import Code, Rejected, register
from epp.plugin.tokens import tokens_used
from epp.plugins.cost.links import Links
from epp.plugins.cost.shedding import Shedder
from epp.testkit import Pool, config
from epp.tools.envoy.config import UNTRUSTED
from tests.app.test_trials import Rig, only
from tests.core.test_ranks import ranked
from tests.plugins.cost.test_split_handler import HANDLER, long
from tests.plugins.test_quotas import Fleet, retry_after, send
from tests.support.chart import SELECTED, render


def stream(booking):
    booking.respond(200)
    booking.stream_began()
    booking.count_chunk(100, 4)
    booking.first_token()
    return booking


@pytest.mark.parametrize("text", ["2e-320", "1e308"])
def test_an_absurd_target_spoils_no_other_requests_pick(text):
    pool = Pool(None, 1)
    pool.send(headers={"x-slo-tpot-ms": text, "x-slo-ttft-ms": "1e308"}).first_token()
    pool.advance(1)
    pool.send(long(), headers={"x-slo-tpot-ms": "50"})
    assert not pool.faults


def test_the_sidecar_removes_every_header_that_the_proxy_does():
    release = render(SELECTED | {"ext.sidecar": {"enabled": True, "envoy": {"stripControlHeaders": True}}})
    text = release.one("ConfigMap", "pool-epp-sidecar")["data"]["envoy.yaml"]
    assert [name for name in {*UNTRUSTED, RANK_HEADER} if f"remove: {name}\n" not in text] == []


@pytest.mark.parametrize("cause", ["names a rank itself", "sends bad requests to a busy rank"])
def test_one_client_cannot_make_a_rank_seem_gone(cause):
    a = ranked(2, 1, 1)
    a.router.responses.remember("resp", a.store.endpoints[1])
    a.serve()  # Ranks are watched from the first pick on.
    headers = {RANK_HEADER: "7"} if cause == "names a rank itself" else {}
    if not headers:
        stream(a.route(response_id="resp"))
    for _ in range(5):
        (booking := a.route(response_id="resp", headers=headers)).respond(400)
        booking.release(complete=True)
    assert a.route(response_id="resp").route.headers == {RANK_HEADER: "1"}


def test_a_prefill_is_priced_on_the_rank_that_runs_it_and_never_on_the_decoders_own_port():
    now, rng, splits = 0.0, Random(0), 0
    a = ranked(2, 2, 2, text=config(HANDLER), clock=lambda: now)
    for _ in range(150):
        now += 0.3
        text = long().encode() if rng.random() < 0.3 else b"Hi"
        booking = a.route(text, path="/v1/completions", stream=True, tpot_target_s=0.02)
        if prefiller := booking.route.stages.get("prefill"):
            splits += 1
            plan = booking.request.state[a.router.policy.scheduler.handler.plugin]
            assert prefiller is plan.split.prefiller.endpoint
            assert prefiller.address != booking.lease.endpoint.address
        stream(booking)
    assert splits and not a.router.guard.faults.total()


def refuse(*arguments):
    raise Rejected(Code.RESOURCE_EXHAUSTED, "too busy")


@pytest.mark.parametrize("refuses", [False, True])
def test_a_shadow_learns_no_link_speed_from_a_split_that_never_happened(tmp_path, monkeypatch, refuses):
    rig = Rig(tmp_path, only("east"), "shadow", config({"type": HANDLER, "parameters": {"shed": True}}))
    for endpoint, role in zip(rig.store.endpoints, ("decode", "prefill"), strict=True):
        endpoint.labels = {**endpoint.labels, "llm-d.ai/role": role}
    learned, shadow = [], rig.trials.trials["shadow"]
    monkeypatch.setattr(Links, "learn", lambda *arguments: learned.append(arguments))
    for _ in range(10):
        stream(rig.book(path="/v1/completions", stream=True))
    if refuses:
        monkeypatch.setattr(Shedder, "check", refuse)
    target_s = 0.001 if refuses else None
    booking = rig.book(long().encode(), path="/v1/completions", stream=True, ttft_target_s=target_s)
    assert booking.decision.trial["shadow"]["result"] == ("refused" if refuses else "same")
    stream(booking).release(complete=True)
    assert (learned, shadow.status()["plugin_faults"]) == ([], 0)


@register("test-note-taker")
class NoteTaker:
    """Keeps its note under a key that every instance shares."""

    def filter(self, request, endpoints):
        request.state[NoteTaker] = self
        return endpoints


def test_a_shadow_leaves_the_live_plugins_notes_on_a_request_alone(tmp_path):
    rig = Rig(tmp_path, config("test-note-taker"), "shadow", config("test-note-taker"))
    assert rig.book().request.state[NoteTaker] is rig.configured.context.plugins["test-note-taker"]


def test_judging_a_shadows_pick_does_not_change_what_the_live_policy_matched(tmp_path):
    rig = Rig(tmp_path, only("east", "cost-scorer"), "shadow", only("west"))
    rig.send(b"a" * 40_000)
    booking, model = rig.book(b"a" * 41_000), rig.configured.context.plugins["cost-scorer"].model
    assert booking.decision.trial["shadow"]["ttft_seconds"]["shadow"] > 0
    assert model.estimate(booking.request).prefix is not None


def test_a_trial_says_that_it_sets_no_targets(tmp_path, caplog):
    rules = {"type": "latency-targets", "parameters": {"rules": [{"ttft": "1s"}]}}
    Rig(tmp_path, None, "canary", config("cost-scorer", rules))
    assert "latency-targets sets no tenant, priority or target in a canary config" in caplog.text


def test_a_request_that_is_evicted_before_it_got_anything_costs_nothing_and_misses_its_target():
    a, b = fleet = Fleet(2, default={"tokensPerMinute": 60})
    booking = send(a, ttft_target_s=60.0)
    fleet.share()
    assert retry_after(a) and retry_after(b)
    booking.request.evicted = True
    booking.release(complete=False)
    fleet.share()
    used = tokens_used(booking.lease)
    assert (used.prompt, used.output, booking.lease.met_targets) == (0, 0, False)
    assert (retry_after(a), retry_after(b)) == (None, None)


def test_an_evicted_stream_counts_as_far_as_it_got():
    booking = stream(send(Fleet()[0]))
    booking.request.evicted = True
    booking.release(complete=False)
    used = tokens_used(booking.lease)
    assert (used.prompt, used.output) == (100, 1)
