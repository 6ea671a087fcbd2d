from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp.core.types import Endpoint, Request
from epp.plugins.prefix.index import PrefixIndex, block_hashes, seed_of

texts = st.text("ab", max_size=12).map(str.encode)


@given(texts, texts, st.integers(1, 4), st.booleans())
def test_hashes_are_equal_exactly_where_the_prefixes_are(a, b, size, partial):
    for i, x in enumerate(block_hashes(a, size, 7, partial=partial), 1):
        for j, y in enumerate(block_hashes(b, size, 7, partial=partial), 1):
            assert (x == y) == (a[: i * size] == b[: j * size])


@pytest.mark.parametrize(
    ("length", "limit", "partial", "blocks"),
    [
        (0, 0, True, 0),
        (3, 0, False, 0),
        (3, 0, True, 1),
        (8, 0, True, 2),
        (9, 2, True, 2),
        (4001, 0, True, 1001),
    ],
)
def test_the_number_of_blocks(length, limit, partial, blocks):
    assert len(set(block_hashes(b"x" * length, 4, 0, limit, partial))) == blocks


def test_a_change_deep_in_a_long_prompt_changes_all_that_follows():
    a = block_hashes(b"x" * 4000, 4, 0)
    b = block_hashes(b"x" * 2801 + b"y" + b"x" * 1198, 4, 0)
    assert a[:700] == b[:700]
    assert set(a[700:]).isdisjoint(b)


def test_model_and_salt_each_make_another_seed():
    pairs = [("m", ""), ("n", ""), ("m", "s"), ("ms", ""), ("\ud800", "\udfff")]
    assert len({seed_of(Request(target_model=m, cache_salt=s)) for m, s in pairs}) == len(pairs)


@given(st.lists(st.tuples(st.integers(0, 3), st.none() | texts, st.integers(1, 14)), max_size=30))
def test_the_index_agrees_with_plain_lists(steps):
    """A step with no text replaces that endpoint with a new one."""
    index, lists = PrefixIndex(), {}
    slots = [Endpoint(str(i), "127.0.0.1", i) for i in range(4)]
    for endpoint in slots:
        index.endpoint_added(endpoint)
        lists[endpoint] = []
    for slot, text, capacity in steps:
        endpoint = slots[slot]
        if text is None:
            index.endpoint_removed(endpoint)
            index.add(endpoint, [1, 2], capacity)
            del lists[endpoint]
            slots[slot] = Endpoint(endpoint.name, endpoint.host, endpoint.port)
            index.endpoint_added(slots[slot])
            lists[slots[slot]] = []
            continue
        hashes = block_hashes(text, 1, 0)
        expected = Counter()
        for block in hashes:
            if not (holders := [e for e, held in lists.items() if block in held]):
                break
            expected.update(holders)
        assert index.match(hashes) == dict(expected)
        index.add(endpoint, hashes, capacity)
        lists[endpoint] = ([block for block in lists[endpoint] if block not in hashes] + hashes)[-capacity:]
        assert len(index) == sum(map(len, lists.values()))
    assert index._holders.keys() == {block for held in lists.values() for block in held}
