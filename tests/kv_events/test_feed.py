"""From a message's bytes to the events that observers get, with no socket."""

import base64
import json

import msgspec
import pytest

from epp.core.datastore import Datastore
from epp.kv_events import wire
from epp.kv_events.feed import Feed, Totals, session_key
from epp.plugin import Endpoint, KvEvent, Lease, Observer, Outcome, Request, Usage
from epp.tools.testbed.fetch import CHECKOUT
from tests.kv_events.messages import CLEARED, as_array, payload, removed, stored

CAPTURES = CHECKOUT.parent / "shared" / "samples" / "kv-events"
captured = pytest.mark.skipif(not CAPTURES.is_dir(), reason="the captures in ../shared are absent")


class Listener(Observer):
    def __init__(self):
        self.now, self.events, self.totals, self.sequence = 100.0, [], Totals(), -1
        (store := Datastore()).subscribe(self)
        self.feed = Feed(Endpoint("pod", "127.0.0.1", 8000), store, lambda: self.now, self.totals)

    def kv_events(self, endpoint, events):
        self.events += events

    def hear(self, data, sequence=None):
        """Returns the events that this message gave."""
        self.events, self.sequence = [], self.sequence + 1 if sequence is None else sequence
        _, parts = wire.decode(data)
        self.feed.begin(self.sequence)
        for part in parts:
            self.feed.add(part)
        self.feed.flush()
        return self.events

    def replay(self, *files, rank=0):
        events = []
        for file in files:
            for line in map(json.loads, (CAPTURES / f"{file}.jsonl").read_text().splitlines()):
                if line["kind"] == "zmq":
                    _, sequence, data = map(base64.b64decode, line["frames"])
                    if wire.decode(data)[0] == rank:
                        events += self.hear(data, int.from_bytes(sequence))
        return events

    def serve(self, usage, times=3):
        for _ in range(times):
            self.now += 1
            lease = Lease(Request(), self.feed.endpoint, self.now, outcome=Outcome.COMPLETED, usage=usage)
            self.feed.served(lease)
        self.now += 5
        self.feed.check_silence()
        return self.feed.status()["cause"]


def outline(events):
    return [(event.kind, event.tier, len(event.hashes)) for event in events]


@pytest.mark.parametrize("encode", [dict, as_array])
@pytest.mark.parametrize("hashes", [[1, 2, 2**64 - 1], [-5, -(2**63), 3], [b"a" * 32, b"b" * 32, b"c" * 32]])
def test_both_encodings_and_every_kind_of_hash(encode, hashes):
    a, b, c = hashes
    events = stored([a]), stored([b, c], a), stored([a], medium="CPU_PINNED"), removed(c), removed(b), CLEARED
    assert Listener().hear(payload(*map(encode, events), encode(removed(a, medium="DISK")))) == [
        KvEvent("stored", "gpu", [a, b, c], None, 16),
        KvEvent("stored", "cpu", [a], None, 16),
        KvEvent("removed", "gpu", [c, b]),
        KvEvent("cleared", "gpu"),
        KvEvent("removed", "storage", [a]),
    ]


@pytest.mark.parametrize(
    "event",
    [
        ["BlockStored", [7], None, [1] * 16, 16, None],
        ["BlockStored", [7], None, [[1, 2]] * 16, 16, None, "GPU", {"cache_salt": "s"}],
        ["BlockStored", [7], None, [1] * 16, 16, 1, "GPU", "a", [["a"]], 0, "mla_attention", None, "new"],
        stored([7], newer_field={"a": [1]}),
    ],
    ids=["oldest vLLM", "SGLang with EAGLE", "a longer array", "a longer map"],
)
def test_fields_may_be_missing_or_added_and_so_may_the_rank(event):
    assert Listener().hear(msgspec.msgpack.encode([1, [event]])) == [KvEvent("stored", "gpu", [7], None, 16)]


def test_stores_of_different_requests_stay_apart():
    events = Listener().hear(
        payload(stored([1], session_id="a"), stored([2], 1, session_id="b"), stored([3]))
    )
    assert [event.session for event in events] == [session_key("a"), session_key("b"), 0]


@pytest.mark.parametrize("unknown", [{"type": "BlockMoved", "block_hashes": "?"}, ["BlockMoved", 1]])
def test_an_unknown_event_is_counted_and_its_neighbours_are_kept(unknown):
    listener = Listener()
    assert outline(listener.hear(payload(stored([1]), unknown, removed(1)))) == [
        ("stored", "gpu", 1),
        ("removed", "gpu", 1),
    ]
    assert (+listener.totals.dropped, listener.feed.state) == ({"unknown": 1}, "live")


@pytest.mark.parametrize(
    "bad",
    [removed("text"), removed(b"x" * 65), removed(*range(40_000)), {"type": "BlockStored"}, [], 5, None],
)
def test_a_malformed_event_is_counted_as_a_loss(bad):
    listener = Listener()
    assert [event.kind for event in listener.hear(payload(stored([1]), bad))] == ["stored", "lost"]
    assert (+listener.totals.dropped, listener.feed.status()["cause"]) == ({"malformed": 1}, "malformed")


@pytest.mark.parametrize(
    "data",
    [b"", b"{}", payload(stored([1]))[:-3], b"\x92\x01\x91" + b"\x91" * 100_000, payload(*[0] * 40_000)],
    ids=["empty", "json", "cut", "deep", "too many"],
)
def test_what_is_no_batch_is_refused(data):
    assert wire.decode(data) is None


def test_a_large_message_comes_in_small_parts():
    _, parts = wire.decode(payload(*(as_array(removed(n)) for n in range(20_000))))
    sizes = [len(part) for part in parts]
    assert sum(sizes) == 20_000 and max(sizes) < 300


def test_a_gap_falls_back_and_shows_for_a_minute():
    listener = Listener()
    assert outline(listener.hear(payload(stored([1])), 500)) == [("stored", "gpu", 1)]
    assert [event.kind for event in listener.hear(payload(stored([2])), 502)] == ["lost", "stored"]
    assert (listener.feed.state, +listener.totals.fallbacks) == ("fallback", {"gap": 1})
    listener.now += 61
    assert listener.feed.state == "live"


def test_silence_takes_requests_that_must_have_stored_blocks():
    listener = Listener()
    listener.hear(payload(stored([1])))
    assert listener.serve(Usage(1000, 2, 992), times=50) is None
    assert listener.serve(Usage(1000, 2, None), times=50) is None
    assert listener.serve(Usage(1000, 2, 0), times=2) is None
    assert listener.serve(Usage(1000, 100, None), times=1) == "silent"
    assert listener.events[-1].kind == "lost"
    listener.hear(payload(stored([2])))
    assert listener.feed.state == "live"


@captured
def test_vllms_first_turn_and_follow_up():
    first, answer, follow_up, _ = Listener().replay("01-first-turn", "02-follow-up")
    assert (len(first.hashes), first.parent, first.block_tokens) == (3, None, 32)
    assert (answer.parent, follow_up.parent) == (first.hashes[-1], answer.hashes[-1])
    assert (first.session, follow_up.session) == (session_key("booking-1"), session_key("booking-2"))


@captured
def test_vllms_host_tier_and_resets():
    device, host, cleared = ("stored", "gpu", 5), ("stored", "cpu", 5), ("cleared", "gpu", 0)
    assert outline(Listener().replay("10-offload")) == [device, host, cleared, device, cleared, device, host]


@captured
@pytest.mark.parametrize(
    ("files", "causes"),
    [
        (["05-lora", "06-session-id-and-duplicates", "07-reset", "08-eviction"], {"gap": 1}),
        (["11-restart"], {"restart": 1}),
    ],
)
def test_vllms_gap_and_restart(files, causes):
    listener = Listener()
    events = listener.replay(*files)
    assert (+listener.totals.fallbacks, +listener.totals.dropped) == (causes, {})
    assert (KvEvent("cleared") in events) == ("restart" in causes)


@captured
def test_only_a_hybrid_models_full_attention_group_counts():
    assert [len(event.hashes) for event in Listener().replay("12-hybrid-two-ranks")] == [12, 2, 1, 12, 2, 1]
