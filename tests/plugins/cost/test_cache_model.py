from itertools import takewhile
from operator import eq
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.plugins.cost.cache_model import CacheModel, PromptHashes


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
