"""What a publisher sends as KV events."""

from epp.kv_events import wire
from epp.kv_events.feed import Feed, Totals
from epp.plugin import Usage
from tests.fuzz.target import no_errors_logged, target
from tests.kv_events.messages import CLEARED, as_array, payload, removed, stored
from tests.plugins.cost.rig import Pool

EVENTS = [
    stored([1, 2, 3], session_id="s", group_idx=0, kv_cache_spec_kind="full_attention"),
    stored([b"4" * 32], 3),
    stored([1, 2], medium="CPU"),
    removed(3, 2),
    removed(1, medium="CPU"),
    CLEARED,
]
PROMPT = bytes(range(200))


@target(
    [payload(*EVENTS), payload(*map(as_array, EVENTS[1:])), payload(EVENTS[0], {"type": "New"}, EVENTS[3])],
    [
        b"\xa4type",
        b"\xa3CPU",
        b"\xc0",
        b"\x90",
        b"\x80",
        b"\x00",
        b"\xff",
        b"\xdd\xff\xff\xff\xff",
        b"\xc4\x01x",
    ],
)
def kv_message(data):
    """Any payload is dropped or applied, with no fault, and the cache model still adds up."""
    if (batch := wire.decode(data)) is None:
        return
    pool = Pool(1)
    feed = Feed(pool.endpoints[0], pool.store, lambda: pool.now, Totals())
    with no_errors_logged():
        # The same events come before and after each request, so that some are tied to it.
        for sequence in range(4):
            feed.begin(sequence)
            for part in wire.decode(data)[1] if sequence else batch[1]:
                feed.add(part)
            feed.flush()
            pool.serve(PROMPT, ttft=0.1, rest=0, usage=Usage(50, 1, 0))
            pool.now += 0.125
    cache = pool.model.loads[pool.endpoints[0]].memory.cache
    assert cache.free_bytes == sum(cache.free.values())
    assert set(cache.on_device or ()) <= set(cache.free)
