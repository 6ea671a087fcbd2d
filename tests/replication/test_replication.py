"""The outbox and the mirror, joined by hand."""

import logging
from random import Random

import msgspec
import pytest

from epp.core.types import Metrics, Usage
from epp.plugins.cost.model import CostModel
from epp.plugins.prefix.producers import LoadProducer
from epp.replication import messages, mirror, outbox
from epp.replication.messages import VERSION, Batch, encode
from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES
from epp.tools.sim.fleet import Fleet
from epp.tools.sim.policies import POLICIES
from epp.tools.sim.simulation import Setup
from epp.tools.sim.stats import summarize
from epp.tools.sim.workloads import generate
from tests.support.replicas import Replica, endpoints, prompt
from tests.support.routing import completed, config_of, submit

UPSTREAM = config_of("prefix-cache-scorer", "token-load-scorer")
SESSIONS = config_of(("session-affinity-filter", "{strategy: session_id}"))
QUEUED = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins: [{type: active-request-scorer}, {type: concurrency-detector, parameters: {maxConcurrency: 1}}]
schedulingProfiles: [{name: default, plugins: [{pluginRef: active-request-scorer}]}]
flowControl: {saturationDetector: {pluginRef: concurrency-detector}}
"""
SPLIT = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- {type: prefill-filter}
- {type: decode-filter}
- {type: cost-scorer}
- {type: always-disagg-pd-decider}
- {type: disagg-profile-handler, parameters: {deciders: {prefill: always-disagg-pd-decider}}}
schedulingProfiles:
- {name: prefill, plugins: [{pluginRef: prefill-filter}, {pluginRef: cost-scorer}]}
- {name: decode, plugins: [{pluginRef: decode-filter}, {pluginRef: cost-scorer}]}
"""


@pytest.fixture(autouse=True)
def no_observer_fails(caplog):
    """The router logs what a listener or an observer raises, and carries on."""
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR]


def pair(text=None, clock=lambda: 0.0):
    return Replica("a", text, clock), Replica("b", text, clock)


def observer(replica, kind):
    (found,) = (named.plugin for named in replica.router.policy.with_role(kind))
    return found


def loads(replica):
    return [
        (
            a.sequences,
            a.memory.cache.pinned_bytes,
            list(a.memory.cache.free),
            pytest.approx(a.context_tokens),
            pytest.approx(a.prefills.finish_at),
        )
        for a in observer(replica, CostModel).loads.values()
    ]


def test_the_cost_policy_keeps_the_same_loads_on_both():
    a, b = pair()
    a.serve(prompt("first"), to=0)
    longer = a.route(prompt("first", 9000), to=0, max_tokens=7)
    a.route(to=1, prompts=[prompt("x", 500), prompt("y", 700)], tokenized=True)
    a.route(to=2, prompts=[], api="", body_bytes=1 << 20)
    b.hear(a)
    assert b.inflight == a.inflight == [1, 1, 1]
    assert loads(b) == loads(a)
    longer.respond(200)
    longer.first_token()
    longer.release(complete=True, usage=Usage(2000, 7))
    b.hear(a)
    assert loads(b) == loads(a)
    assert not b.recorder.bookings and not b.outbox.pending


@pytest.mark.parametrize(
    "text", [None, UPSTREAM, POLICIES["gie"].build.text], ids=["default", "llm-d", "gie"]
)
def test_a_conversation_stays_put_whichever_replica_gets_it(text):
    a, b = pair(text)
    for home in range(3):
        a.serve(prompt(f"talk {home}"), to=home)
    b.hear(a)
    assert [b.serve(prompt(f"talk {home}", 6500)) for home in range(3)] == [0, 1, 2]


def test_upstreams_token_counts_include_the_others():
    a, b = pair(UPSTREAM)
    a.serve(prompt("warm", 4096), to=1)
    booking = a.route(prompt("warm", 6000), to=1)
    b.hear(a)
    assert list(observer(b, LoadProducer).tokens.values()) == [(6000 - 4096) // 4]
    booking.first_token()
    b.hear(a)
    assert not observer(b, LoadProducer).tokens and b.inflight == [0, 1, 0]


@pytest.mark.parametrize(("sender", "reader"), [(None, UPSTREAM), (UPSTREAM, None)])
def test_replicas_with_different_configs_still_count_each_other(sender, reader):
    a, b = Replica("a", sender), Replica("b", reader)
    a.route(prompt("x"), to=2)
    b.hear(a)
    assert b.inflight == [0, 0, 1]


def test_a_remote_booking_outlives_a_config_reload():
    a, b = pair(UPSTREAM)
    before = a.route(prompt("before"), to=0)
    b.hear(a)
    b.configured.reload(UPSTREAM)
    a.serve(prompt("after"), to=2)
    before.release(complete=True)
    b.hear(a)
    assert b.inflight == [0, 0, 0] and not observer(b, LoadProducer).tokens
    assert (b.serve(prompt("before")), b.serve(prompt("after"))) == (0, 2)


def test_a_failed_request_leaves_no_affinity():
    a, b = pair()
    with completed(a.route(prompt("x"), to=0)) as booking:
        booking.respond(503)
    b.hear(a)
    assert not any(load.memory.cache.free for load in observer(b, CostModel).loads.values())


def test_a_request_served_elsewhere_moves():
    a, b = pair()
    a.route(prompt("x"), to=0).respond(200, "127.0.0.1:8002")
    b.hear(a)
    assert b.inflight == a.inflight == [0, 0, 1]


def split_pair():
    a, b = pair(SPLIT)
    for replica in a, b:
        for endpoint, role in zip(replica.store.endpoints, ["prefill", "decode", "none"], strict=True):
            endpoint.labels = {"llm-d.ai/role": role}
    return a, b


@pytest.mark.parametrize("lost", ["nothing", "its end", "everything"])
def test_a_prefill_stage_that_ends_with_the_headers_ends_for_peers(lost):
    a, b = split_pair()
    booking = a.route(prompt("x"))
    if lost != "everything":
        b.hear(a)
    booking.respond(200)
    booking.prefilled()
    (b.hear if lost == "nothing" else b.reconcile)(a)
    assert b.inflight == a.inflight == [0, 1, 0]


def test_a_batch_that_is_sent_again_says_how_long_it_has_waited():
    a, _ = pair()
    a.route()
    first = a.outbox.take()
    before, after = (messages.decode(data, Batch) for data in (first, outbox.delayed(first, 1.5)))
    assert (after.waited, after.number, after.events) == (1.5, before.number, before.events)


def test_a_reload_away_from_the_cost_policy_drops_its_model_and_one_back_opens_new_ones():
    a = Replica("a")
    old, open_ = observer(a, CostModel), a.route(to=0)
    a.configured.reload(config_of("queue-scorer"))
    assert not a.router.policy.with_role(CostModel)
    a.configured.reload(None)
    open_.release(complete=True)
    a.serve(prompt("talk"), to=2)
    assert observer(a, CostModel) is not old and a.serve(prompt("talk", 6500)) == 2
    assert a.inflight == [0, 0, 0]


def test_the_prefill_stage_ends_with_the_first_token():
    a, b = split_pair()
    booking = a.route(prompt("x"))
    b.hear(a)
    assert b.inflight == [1, 1, 0] and loads(b) == loads(a)
    booking.first_token()
    b.hear(a)
    assert b.inflight == [0, 1, 0]


def test_session_bindings_are_shared_taken_back_and_expire():
    a, b = pair(SESSIONS)
    for home in range(3):
        a.serve(to=home, headers={"x-session-id": f"s{home}"})
    failing = a.route(to=1, headers={"x-session-id": "failed"})
    b.hear(a)

    def homes(session):
        decision = b.route(headers={"x-session-id": session}).decision
        return [endpoint.port - 8000 for endpoint in decision.runs[0].scored]

    assert [homes(f"s{home}") for home in range(3)] == [[0], [1], [2]]
    failing.respond(500)
    b.hear(a)
    a.serve(to=1, headers={"x-session-id": "old"})
    b.hear(a, age=301)
    assert homes("failed") == homes("old") == [0, 1, 2]


def test_a_binding_to_an_endpoint_that_is_unknown_here_leaves_the_old_one():
    a, b = pair(SESSIONS)
    b.store.set_endpoints(endpoints(2))
    b.serve(to=1, headers={"x-session-id": "s"})
    a.serve(to=2, headers={"x-session-id": "s"})
    b.hear(a)
    assert b.route(headers={"x-session-id": "s"}).decision.runs[0].scored == [b.store.endpoints[1]]


def test_a_stored_response_is_found_by_the_other():
    a, b = pair()
    a.router.responses.remember("resp_1", a.store.endpoints[2])
    b.hear(a)
    assert b.router.responses.holder("resp_1") is b.store.endpoints[2]


def test_a_queue_waits_for_the_others_requests_and_moves_when_they_end():
    a, b = pair(QUEUED)
    bookings = [a.route(to=i) for i in range(3)]
    b.hear(a)
    placed = []
    assert submit(b.router, b.request(), placed.append) and not placed
    bookings[1].release(complete=True)
    b.hear(a)
    assert [booking.lease.endpoint.name for booking in placed] == ["e1"]


@pytest.mark.parametrize(("age", "learns"), [(0.01, True), (5.0, False)])
def test_only_timely_events_teaches_speeds(age, learns):
    now = [0.0]
    a, b = pair(clock=lambda: now[0])
    booking = a.route(prompt("x"))
    b.hear(a)
    now[0] = 5.0
    booking.first_token()
    booking.release(complete=True)
    b.hear(a, age)
    assert (
        observer(b, CostModel).speeds.prefill_s_per_work
        != CostModel(b.configured.context).speeds.prefill_s_per_work
    ) is learns


def test_history_survives_in_a_cache_that_scrapes_show_to_be_busy():
    a, b = pair()
    a.serve(prompt("old", 100_000), to=0)
    a.route(prompt("running", 240_000), to=0)
    busy = Metrics(0.0, 1.0, "vllm", waiting=0, running=1, kv_usage=0.6, block_size=100, num_blocks=1000)
    b.store.set_metrics(b.store.endpoints[0], busy)
    b.hear(a, age=60)
    load = observer(b, CostModel).loads[b.store.endpoints[0]]
    assert load.memory.cache.free_bytes > 99_000 and (load.sequences, load.external_requests) == (1, 0)
    assert load.prefills.finish_at <= 0


def test_no_text_leaves_the_replica():
    a = Replica(
        "a",
        config_of(
            "cost-scorer", "prefix-cache-scorer", ("session-affinity-scorer", "{strategy: session_id}")
        ),
    )
    headers = {"x-session-id": "SECRET", "authorization": "SECRET"}
    a.route(
        prompt("SECRET"),
        id="SECRET",
        path="/SECRET",
        headers=headers,
        cache_salt="SECRET",
        fairness_id="SECRET",
    )
    a.router.responses.remember("SECRET", a.store.endpoints[0])
    sent = b"".join([*a.batches(), a.outbox.snapshot(), a.outbox.open_bookings()])
    assert len(sent) > 500 and b"SECRET" not in sent


def test_any_request_can_be_told():
    a, b = pair(config_of("cost-scorer", "prefix-cache-scorer"))
    a.route(to=0, model="\ud800" + "é" * 5000, max_tokens=10**30)
    a.route(to=1, prompts=[b"x" * 300] * 20_000, max_tokens=-1)
    a.route(b"y" * (20 << 20), to=2).release(complete=True, usage=Usage(10**30, -5, 2**64))
    b.hear(a)
    assert b.inflight == [1, 1, 0] and not b.mirror.refused.total()


def test_a_pod_that_reuses_an_address_inherits_nothing():
    a, b = pair()
    pods = endpoints()
    pods[0].uid = "successor"
    b.store.set_endpoints(pods)
    a.route(to=0)
    b.hear(a)
    b.reconcile(a)
    assert b.inflight == [0, 0, 0]


def test_a_booking_waits_for_discovery():
    a, b = pair()
    b.store.set_endpoints(endpoints(2))
    a.route(to=2)
    b.hear(a)
    b.store.set_endpoints(endpoints())
    b.reconcile(a)
    assert b.inflight == [0, 0, 1]


def test_bookings_last_exactly_as_long_as_the_snapshot():
    now = [0.0]
    a, b = pair(clock=lambda: now[0])
    a.route(to=1)
    b.hear(a)
    now[0] = 1e6
    b.reconcile(a)
    assert b.inflight == [0, 1, 0] and not b.mirror.reconciled
    b.mirror.reconcile("a", None)
    assert b.inflight == [0, 0, 0] and b.mirror.peers_with_state() == []
    b.reconcile(a)
    assert b.inflight == [0, 1, 0]


def test_a_stale_snapshot_neither_revives_nor_ends_a_booking():
    a, b = pair()
    old = a.route(to=0)
    snapshot, bookings = a.outbox.snapshot(), a.outbox.open_bookings()
    old.release(complete=True)
    a.route(to=1)
    b.hear(a)
    for _ in range(2):
        assert not b.mirror.reconcile("a", snapshot)
        b.mirror.restore("a", bookings)
        assert b.inflight == [0, 1, 0]


@pytest.mark.parametrize("seed", range(10))
def test_lost_repeated_and_reordered_messages_heal_with_one_snapshot(seed):
    rng, (a, b) = Random(seed), pair(config_of("cost-scorer", "token-load-scorer"))
    open_, sent, snapshots = [], [], []
    for step in range(300):
        match rng.randrange(7):
            case 0 | 1:
                open_.append(a.route(prompt(step % 9, 500)))
            case 2 if open_:
                rng.choice(open_).first_token()
            case 3 if open_:
                open_.pop(rng.randrange(len(open_))).release(complete=rng.random() < 0.8)
            case 4:
                snapshots.append((a.outbox.snapshot(), a.outbox.open_bookings()))
            case 5 if snapshots and b.mirror.reconcile(
                "a", rng.choice([None, snapshots[-1][0], rng.choice(snapshots)[0]])
            ):
                b.mirror.restore("a", rng.choice(snapshots)[1])
            case 6 if rng.random() < 0.1:
                b.mirror.release_all()
        sent += a.batches()
        for batch in rng.choices(sent[-3:], k=rng.randrange(3)) if sent else ():
            b.mirror.apply(batch, rng.choice([0, 9]))
    b.reconcile(a)
    assert b.inflight == a.inflight and b.mirror.bookings == len(open_)
    assert [load[:2] for load in loads(b)] == [load[:2] for load in loads(a)]
    for booking in open_:
        booking.release(complete=True)
    b.reconcile(a)
    assert b.inflight == [0, 0, 0] and not observer(b, LoadProducer).tokens
    assert b.mirror.peers_with_state() == []


def test_a_later_release_may_add_fields_and_kinds():
    a, b = pair()
    a.route(to=1)
    batch = msgspec.msgpack.decode(a.outbox.take())
    omitted = [[], [], 0]  # Its states, ranks and session.
    batch["events"] = [[99, {"new": "kind"}], [*batch["events"][0], *omitted, "a new field"]]
    b.mirror.apply(encode(batch | {"new": 1}), 0)
    assert b.inflight == [0, 1, 0] and not b.mirror.refused.total()


def test_the_first_version_stays_readable():
    b = Replica("b")
    claim = ["", ["127.0.0.1:8001", "uid-1"], 0, []]
    booked = [0, 7, [claim], "chat", "m", 130, 100, 1, None, False, False, [[[5], [64]]], []]
    for number, event, inflight in (1, booked, 1), (2, [1, 7], 1), (3, [2, 7, True, 200, 9, 25, 8, None], 0):
        b.mirror.apply(
            encode({"version": 1, "sender": "a", "number": number, "waited": 0.0, "events": [event]}), 0
        )
        assert b.inflight == [0, inflight, 0]
    assert 5 in observer(b, CostModel).loads[b.store.endpoints[1]].memory.cache.free


def test_another_version_is_ignored_and_reported(caplog):
    b = Replica("b")
    b.mirror.apply(encode({"version": VERSION + 1, "sender": ["changed"]}), 0)
    assert b.mirror.refused == {"version": 1, "invalid": 0}
    assert "version 2" in caplog.records[0].why


def test_one_bad_event_does_not_spoil_its_batch():
    a, b = pair()
    a.route(to=1)
    events = [encode([2, -1, True]), *messages.decode(a.outbox.take(), Batch).events, encode("text")]
    b.mirror.apply(encode(Batch(VERSION, "a", 1, 0.0, list(map(msgspec.Raw, events)))), 0)
    assert b.inflight == [0, 1, 0] and b.mirror.refused["invalid"] == 2


def test_damaged_messages_never_raise():
    rng, (a, b) = Random(0), pair(config_of("cost-scorer", "prefix-cache-scorer", "token-load-scorer"))
    a.serve(prompt("x", 300))
    a.route(prompt("y", 300))
    batch, snapshot, bookings = a.outbox.take(), a.outbox.snapshot(), a.outbox.open_bookings()

    def damaged(data):
        data = bytearray(data)
        data[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(data if rng.random() < 0.9 else data[: rng.randrange(len(data))])

    for _ in range(2000):
        fresh = mirror.Mirror("b", b.router)
        fresh.apply(damaged(batch), 0)
        fresh.reconcile("a", damaged(snapshot))
        fresh.restore("a", damaged(bookings))
        fresh.release_all()
    assert b.inflight == [0, 0, 0]
    for data in b"", b"\x91" * 100_000, b"\x81\xa1x" + b"\x91" * 100_000, bytes(messages.MAX_BYTES + 1):
        b.mirror.apply(data, 0)
    assert b.mirror.refused["invalid"] == 4


def test_what_is_held_is_bounded(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_QUEUED_BYTES", 2000)
    monkeypatch.setattr(outbox, "_MAX_DETAILED_BYTES", 2000)
    monkeypatch.setattr(mirror, "MAX_BOOKINGS", 90)
    monkeypatch.setattr(mirror, "MAX_PEERS", 3)
    a, b = pair()
    for i in range(100):
        a.route(prompt(i))
    assert a.outbox.dropped > 80 and len(b"".join(a.batches())) < 2100
    assert len(a.outbox.open_bookings()) < 10_000
    b.reconcile(a)
    assert sum(b.inflight) == 90
    for name in "xyz":
        b.mirror.reconcile(name, None)
    assert sum(b.inflight) == 0


def test_in_the_simulator_sharing_replicas_route_as_one_and_others_do_not():
    jobs = generate("agent-sessions", 1, count=500, replicas=4).jobs

    def run(pickers, delay):
        fleet = Fleet(Setup([ENGINES[DEFAULT_ENGINE]] * 4), POLICIES["default"].build, 1, pickers, delay)
        summary = summarize(fleet.run(jobs, 4.0)[100:], 5, 0.05)
        assert not any(e.inflight for router in fleet.routers for e in router.store.endpoints)
        return summary["hit_ratio"]

    one = run(1, None)
    assert run(4, 0.05) > 0.97 * one and run(4, None) < 0.9 * one
