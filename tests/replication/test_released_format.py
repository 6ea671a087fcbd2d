"""A replica of release 1dba5a7 and one of today's share their state, as they must in a rolling upgrade."""

import json
from pathlib import Path

import pytest

from epp.plugin import CacheIndex
from tests.replication.released_scenes import CONFIGS, TALK, play, replica

RELEASED = {
    scene: {kind: bytes.fromhex(text) for kind, text in messages.items()}
    for scene, messages in json.loads(Path(__file__).with_name("released_messages.json").read_text()).items()
}


def having_read(scene):
    reader = replica("b", scene)
    reader.mirror.apply(RELEASED[scene]["batch"], 0)
    assert not reader.mirror.refused.total() and not reader.router.guard.faults.total()
    return reader


def cached_bytes(holder):
    """What each index believes each endpoint to hold of the conversation's next turn."""
    request = holder.request(TALK + b" and more" * 50, target_model="m")
    indexes = holder.router.policy.with_role(CacheIndex)
    return [[index.plugin.cache_match(request, e).bytes for e in holder.store.endpoints] for index in indexes]


@pytest.mark.parametrize("scene", CONFIGS)
def test_we_send_the_bytes_that_it_sent(scene):
    outbox = play(scene).outbox
    sent = {"batch": outbox.take(), "snapshot": outbox.snapshot(), "open_bookings": outbox.open_bookings()}
    assert sent == RELEASED[scene]


@pytest.mark.parametrize("scene", CONFIGS)
def test_its_events_give_us_its_bookings_and_caches(scene):
    sender, reader = play(scene), having_read(scene)
    assert reader.inflight == sender.inflight == ([1, 2, 0] if scene == "split" else [2, 1, 1])
    assert cached_bytes(reader) == cached_bytes(sender)
    assert min(index[1] for index in cached_bytes(reader)) >= 512
    assert not reader.mirror.reconcile("a", RELEASED[scene]["snapshot"]) and not reader.mirror.reconciled


@pytest.mark.parametrize("scene", CONFIGS)
def test_its_snapshot_gives_us_the_bookings_that_we_missed(scene):
    reader = replica("b", scene)
    assert reader.mirror.reconcile("a", RELEASED[scene]["snapshot"])
    reader.mirror.restore("a", RELEASED[scene]["open_bookings"])
    assert reader.inflight == play(scene).inflight
    assert min(index[1] for index in cached_bytes(reader)) >= 512


def test_its_events_give_us_its_sessions_and_stored_responses():
    reader = having_read("all")
    for session, allowed in ("kept", ["e1"]), ("moved", ["e2"]), ("failed", ["e0", "e1", "e2"]):
        decision = reader.route(headers={"x-session-id": session}).decision
        assert [endpoint.name for endpoint in decision.runs[0].scored] == allowed
    assert reader.router.responses.holder("resp_1").name == "e2"
