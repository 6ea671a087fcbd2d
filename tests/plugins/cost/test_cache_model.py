from itertools import takewhile
from operator import eq
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.plugin import Endpoint
from epp.plugins.cost.cache_model import CacheModel, PromptHashes
from epp.plugins.cost.holders import Holders


def holding(*prompts, capacity=10**9):
    cache = CacheModel()
    for prompt in prompts:
        cache.pin(hashes := PromptHashes(prompt, 0))
        cache.unpin(hashes, computed=True)
        cache.shrink(capacity)
    return cache


@pytest.mark.parametrize("size", [64, 100, 127, 128, 700, 4096, 33_333, 400_000])
def test_a_later_turn_matches_the_whole_of_the_one_before(size):
    text = Random(size).randbytes(size + 9000)
    for more in (0, 1, 50, 9000):
        assert PromptHashes(text[: size + more], 0).match([holding(text[:size]), CacheModel()]) == (
            [size // 32 * 32, 0],
            [0, 0],
        )


def test_less_than_an_engines_block_is_no_match():
    assert PromptHashes(b"x" * 63, 0).match([holding(b"x" * 63)]) == ([0], [0])


def test_prompts_that_differ_only_near_the_end_are_told_apart():
    text = Random(0).randbytes(400_000)
    one, other = text + b"a" * 64, text + b"b" * 64
    cached, _ = PromptHashes(other, 0).match([holding(one), holding(other)])
    assert cached[0] <= 400_000 < cached[1]


def test_the_tail_is_evicted_before_the_head():
    old, new = Random(0).randbytes(8000), Random(1).randbytes(8000)
    assert PromptHashes(old, 0).match([holding(old, new, capacity=12_000)])[0] == [3872]


def test_a_huge_prompt_takes_few_entries():
    text = bytes(40_000_000)
    cache = holding(text)
    assert len(cache.free) < 750
    assert PromptHashes(text, 0).match([cache])[0] == [1 << 24]


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_matches_agree_with_comparing_the_prompts_themselves(seed):
    rng, texts = Random(seed), [b""]
    caches, sent, running = [CacheModel() for _ in range(4)], [[] for _ in range(4)], []
    for _ in range(40):
        parent = rng.choice(texts)
        texts.append(
            text := parent[: rng.choice([None, rng.randrange(3000)])] + rng.randbytes(rng.randrange(2000))
        )
        hashes = PromptHashes(text, 0)
        for i, (cached, pinned) in enumerate(zip(*hashes.match(caches), strict=True)):
            active = [other for k, other, _ in running if k == i]
            for believed, others in ((cached, sent[i] + active), (pinned, active)):
                true = max((sum(takewhile(bool, map(eq, text, other))) for other in others), default=0)
                assert true - 12 * true**0.5 - 32 <= believed <= true
        caches[i := rng.randrange(4)].pin(hashes)
        running.append((i, text, hashes))
        if rng.random() < 0.7:
            i, text, hashes = running.pop(rng.randrange(len(running)))
            caches[i].unpin(hashes, computed := rng.random() < 0.8)
            sent[i] += [text] * computed
    for i, _, hashes in running:
        caches[i].unpin(hashes, computed=False)
    for cache in caches:
        assert (cache.pins, cache.pinned_bytes, cache.free_bytes) == ({}, 0, sum(cache.free.values()))


def test_what_leaves_the_device_stays_in_a_larger_tier_until_that_is_full():
    prompts, cache = [Random(k).randbytes(8192) for k in range(5)], CacheModel()
    for prompt in prompts:
        cache.pin(hashes := PromptHashes(prompt, 0))
        cache.unpin(hashes, computed=True)
        cache.shrink(8192 + 2048, 4 * 8192)

    def held():
        hashes = [PromptHashes(prompt, 0) for prompt in prompts]
        return [(each.match([cache])[0][0], each.offloaded_share(cache)) for each in hashes]

    assert held() == [(0, 0), (8192, 1), (8192, 1), (8192, 0.75), (8192, 0)]
    cache.forget_device()
    assert held() == [(0, 0), *[(8192, 1)] * 4]
    cache.forget()
    assert held() == [(0, 0)] * 5


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_the_index_and_the_tiers_stay_true_whatever_happens(seed):
    rng, texts, running, index = Random(seed), [b""], [], Holders()
    caches = {Endpoint(str(k), "127.0.0.1", k): CacheModel() for k in range(4)}
    for endpoint, cache in caches.items():
        cache.join(index, endpoint)
    for serial in range(40):
        texts.append(rng.choice(texts) + rng.randbytes(rng.randrange(1500)))
        hashes = PromptHashes(texts[-1], 0)
        cached = dict(zip(caches, hashes.match(list(caches.values()))[0], strict=True))
        if levels := hashes.holders(index):
            assert set(levels[-1]) == {endpoint for endpoint, size in cached.items() if size}
            assert set(levels[0]) == {e for e, size in cached.items() if size == max(cached.values())}
        assert bool(levels) == any(cached.values())
        (cache := rng.choice(list(caches.values()))).pin(hashes)
        running.append((cache, hashes))
        if rng.random() < 0.8:
            cache, hashes = running.pop(rng.randrange(len(running)))
            cache.add_answer(serial, 100)
            cache.unpin(hashes, rng.random() < 0.8)
        cache.shrink(3000, rng.choice([0, 9000, 9000, 9000]))
        oldest = list(cache.free)[: rng.randrange(6)]
        rng.choice([cache.remove, cache.offload, lambda _, c=cache: c.forget_device(), len, len])(oldest)
        assert cache.free_bytes == sum(cache.free.values())
        if cache.on_device is not None:
            assert cache.on_device.items() <= cache.free.items()
            assert cache._device_bytes == sum(cache.on_device.values())
    for cache in caches.values():
        cache.leave()
    assert not any(index.get(key) for text in texts for key in PromptHashes(text, 0).keys)
