"""A third party's plugin shares state through the role `Replicated`."""

import math
import re
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from epp.plugin import Observer, ReplicatedState
from epp.plugin.context import registry
from epp.plugins.cost.model import CostModel
from epp.replication import outbox
from epp.replication.messages import MAX_PARTS, MAX_STATE_BYTES, encode
from epp.testkit import config
from tests.support.replicas import Replica, endpoints, prompt

CONFIG = config("cost-scorer", "tenants")


class Tenants(Observer):
    """Counts each tenant's open requests over all replicas."""

    state_format = "tenant/1"

    def __init__(self):
        self.open, self.imports = Counter(), []

    def export_state(self, request, endpoints):
        return ReplicatedState({"tenant": request.fairness_id}, endpoints)

    def import_state(self, request, state, age_s):
        request.fairness_id = state.data["tenant"]
        self.imports.append((state.endpoints, age_s))

    def booked(self, lease):
        self.open[lease.request.fairness_id] += 1

    def released(self, lease):
        self.open[lease.request.fairness_id] -= 1


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setitem(registry, "tenants", Tenants)


@pytest.fixture
def a(installed):
    return Replica("a", CONFIG)


@pytest.fixture
def b(installed):
    return Replica("b", CONFIG)


def plugin(replica, name="tenants"):
    return replica.configured.context.plugins[name]


def faults(replica):
    return {(point, name): count for (point, name, _), count in (+replica.router.guard.faults).items()}


def test_state_arrives_before_the_booking_with_the_readers_own_endpoints(a, b):
    booking = a.route(to=1, fairness_id="blue")
    b.hear(a, age=0.5)
    assert plugin(b).open == {"blue": 1}
    assert plugin(b).imports == [([b.store.endpoints[1]], 0.5)]
    booking.release(complete=True)
    b.hear(a)
    assert plugin(b).open == {"blue": 0} and not faults(a) and not faults(b)


def test_the_manuals_example_counts_both_replicas_requests(monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/plugins.md").read_text("utf-8")
    exec(re.search(r"## Sharing state.*?```python\n(.*?)```", manual, re.DOTALL)[1], module := {})
    monkeypatch.setitem(registry, "tenants", module["OpenByPriority"])
    a, b = Replica("a", CONFIG), Replica("b", CONFIG)
    a.store.models.set_objectives({"urgent": 7})
    a.route(objective="urgent")
    b.route()
    b.hear(a)
    assert plugin(b).open == {7: 1, 0: 1}


def test_state_whose_event_was_lost_comes_with_the_snapshot_and_has_no_known_age(a, b):
    a.route(to=1, fairness_id="blue")
    b.reconcile(a)
    assert plugin(b).open == {"blue": 1} and plugin(b).imports[0][1] == math.inf


def test_an_endpoint_that_the_reader_lacks_arrives_as_none(a, b):
    b.store.set_endpoints(endpoints(2))
    plugin(a).export_state = lambda *_: ReplicatedState({"tenant": ""}, [*a.store.endpoints[1:], None])
    a.route(to=0)
    b.hear(a)
    assert plugin(b).imports[0][0] == [b.store.endpoints[1], None, None]


def test_state_goes_only_to_a_plugin_of_the_same_name_and_format(a, b):
    renamed = Replica("c", config("cost-scorer", {"type": "tenants", "name": "other"}))
    plugin(b).state_format = "tenant/2"
    a.route(to=1)
    batch = a.outbox.take()
    for reader, name in (b, "tenants"), (renamed, "other"):
        reader.mirror.apply(batch, 0)
        assert reader.inflight == [0, 1, 0] and not plugin(reader, name).imports and not faults(reader)


def test_state_follows_the_released_fields_where_an_older_reader_ignores_it(a):
    plain = Replica("a")
    for sender in a, plain:
        sender.route(prompt("x"), to=1)
    (with_state,), (without,) = (msgspec.msgpack.decode(r.outbox.take())["events"] for r in (a, plain))
    assert with_state[:-1] == without


@pytest.mark.parametrize(
    "export",
    [
        lambda request, endpoints: 1 / 0,
        lambda request, endpoints: "not a state",
        lambda request, endpoints: ReplicatedState(object()),
        lambda request, endpoints: ReplicatedState("\ud800"),
        lambda request, endpoints: ReplicatedState(bytes(MAX_STATE_BYTES)),
        lambda request, endpoints: ReplicatedState(1, ["not an endpoint"]),
        lambda request, endpoints: ReplicatedState(1, endpoints * (MAX_PARTS + 1)),
    ],
)
def test_a_bad_export_is_a_fault_and_costs_only_that_state(a, b, export):
    plugin(a).export_state = export
    a.serve(prompt("talk"), to=2)
    a.route(to=1)
    b.hear(a)
    assert faults(a) == {("Replicated", "tenants"): 2}
    assert b.inflight == [0, 1, 0] and not plugin(b).imports and not b.mirror.refused.total()
    assert b.route(prompt("talk", 6500)).decision.runs[0].columns[0].scores.facts["cached_tokens"][2] > 1400


@pytest.mark.parametrize("data", [encode({"no": "tenant"}), b"\xc1", b"\x91" * MAX_STATE_BYTES], ids=range(3))
def test_state_that_cannot_be_imported_is_a_fault_and_the_request_is_still_booked(a, b, data):
    a.route(to=1)
    batch = msgspec.msgpack.decode(a.outbox.take())
    batch["events"][0][-1][0][2] = data
    b.mirror.apply(encode(batch), 0)
    assert b.inflight == [0, 1, 0] and faults(b) == {("Replicated", "tenants"): 1}


def test_a_request_carries_the_state_of_a_bounded_number_of_plugins():
    text = config("cost-scorer", *({"type": "tenants", "name": f"t{i}"} for i in range(MAX_PARTS + 1)))
    a, b = Replica("a", text), Replica("b", text)
    a.route()
    b.hear(a)
    assert [len(plugin(b, f"t{i}").imports) for i in range(MAX_PARTS + 1)] == [1] * MAX_PARTS + [0]
    assert faults(a) == {("Replicated", f"t{MAX_PARTS}"): 1}


def test_open_bookings_that_are_too_large_go_without_state(a, b, monkeypatch):
    monkeypatch.setattr(outbox, "_MAX_DETAILED_BYTES", 0)
    a.route(to=1)
    b.reconcile(a)
    assert b.inflight == [0, 1, 0] and not plugin(b).imports


def test_a_request_that_moves_after_a_reload_is_described_by_the_plugins_that_routed_it(a, b):
    booking = a.route(to=0, fairness_id="blue")
    a.configured.reload(None)
    booking.respond(200, "127.0.0.1:8002")
    b.hear(a)
    assert b.inflight == [0, 0, 1] and plugin(b).open == {"blue": 1}


def test_another_replica_protects_a_requests_targets(a):
    b = Replica("b", CONFIG)
    a.route(to=0, ttft_target_s=5, tpot_target_s=0.05)
    b.hear(a)
    scores = b.route(prompt("long", 40_000), tpot_target_s=0.05, to=0).decision.runs[0].columns[0].scores
    assert scores.terms["harm"][0] > 0


def test_another_replica_books_a_requests_real_work(a):
    b = Replica("b", CONFIG)
    a.route(to=0, choices=8, media_items=3)
    a.route(to=1, prefills=False)
    b.hear(a)
    ours, theirs = (
        list(replica.router.policy.with_role(CostModel)[0].plugin.loads.values()) for replica in (a, b)
    )
    assert theirs[0].sequences == ours[0].sequences == 8
    assert theirs[0].context_tokens == pytest.approx(ours[0].context_tokens)
    assert not theirs[1].prefills.pending
