import math
from dataclasses import replace
from random import Random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from epp.tools.sim.batching import BatchingEngine
from epp.tools.sim.engine import ENGINES, Generation

MODEL = replace(ENGINES["qwen3-32b"], jitter=0)


def play(engine, arrivals, aborts=()):
    """Runs to the end, and returns when each request that was not aborted ended."""
    ended = {}
    events = [(at, engine.submit, g) for at, g in arrivals] + [(at, engine.abort, g) for at, g in aborts]
    for at, action, generation in [*sorted(events, key=lambda event: event[0]), (1e9, None, None)]:
        while (now := engine.due) <= at:
            ended |= {g: now for g in engine.step() if g.done}
        if action:
            action(generation, at)
    return ended


def test_a_full_step_of_prefill_runs_at_the_published_rate():
    generation = Generation(8192, 1)
    play(BatchingEngine(MODEL, Random(0)), [(0, generation)])
    assert 8192 / generation.first_token_at == pytest.approx(15_928, rel=0.01)


def test_each_step_gives_a_token_and_a_long_prefill_stalls_it():
    engine, talker = BatchingEngine(MODEL, Random(0)), Generation(100, 50)
    engine.submit(talker, 0)
    gaps = []
    for made in range(1, 8):
        now = engine.due
        if made == 3:
            engine.submit(Generation(12_000, 1), now)
        engine.step()
        assert engine.generated(talker) == made
        gaps.append(engine.due - now)
    assert [gap > 0.2 for gap in gaps] == [False, False, True, True, False, False, False]
    assert gaps[0] == pytest.approx(15e-3 + 53e-6 + 101 * 49e-9)


def test_blocks_are_reused_and_evicted_from_the_tail():
    engine = BatchingEngine(replace(MODEL, kv_tokens=4096), Random(0))
    first, again, other = (
        Generation(2100, 1, "abcd"),
        Generation(2100, 1, "abxy"),
        Generation(2900, 1, "mnopq"),
    )
    play(engine, [(0, first), (10, again)])
    assert (first.cached_tokens, again.cached_tokens, engine.cached("abcd")) == (0, 1024, 2048)
    play(engine, [(20, other)])
    assert (engine.cached("abcd"), engine.cached("mnopq")) == (1024, 2560)


def test_running_requests_share_memory():
    engine = BatchingEngine(replace(MODEL, kv_tokens=4096), Random(0))
    for _ in range(3):
        engine.submit(Generation(2048, 10, "abcd"), 0)
    engine.step()
    assert engine.gauges(engine.due) == (0, 3, pytest.approx(0.5, abs=0.01))


def test_the_newest_request_is_preempted_and_still_finishes():
    engine = BatchingEngine(replace(MODEL, kv_tokens=1000), Random(0))
    old, new = Generation(300, 400), Generation(300, 400)
    ended = play(engine, [(0, old), (0.1, new)])
    assert engine.preemptions == 1
    assert new.first_token_at < 1
    assert ended[new] > ended[old] + 2


def test_an_aborted_prefill_caches_only_what_was_computed():
    engine, generation = BatchingEngine(MODEL, Random(0)), Generation(20_480, 5, range(40))
    assert play(engine, [(0, generation)], [(0.1, generation)]) == {}
    assert engine.cached(range(40)) == 8192


def test_a_request_whose_adapter_has_no_slot_is_passed_over():
    engine = BatchingEngine(replace(MODEL, max_adapters=1), Random(0), leap=True)
    first, blocked, second = (Generation(10, 100, adapter=name) for name in "aba")
    ended = play(engine, [(0, first), (0.5, blocked), (1, second)])
    assert second.first_token_at < 1.05
    assert blocked.first_token_at == pytest.approx(ended[second] + 0.115, abs=0.002)


@pytest.mark.parametrize(("prompt", "output"), [(0, 1), (1, 0), (307_200, 1)])
def test_an_impossible_request_is_refused(prompt, output):
    with pytest.raises(ValueError, match="request needs"):
        BatchingEngine(MODEL, Random(0)).submit(Generation(prompt, output), 0)


@settings(max_examples=60)
@given(st.integers(0, 10**6))
@example(41).via("an abort late in a leap")
def test_leaping_changes_nothing_and_all_memory_comes_back(seed):
    model = replace(MODEL, kv_tokens=600, block_tokens=32, step_tokens=128, max_running=6, max_adapters=2)

    def outcome(leap):
        rng, arrivals, aborts = Random(seed), [], []
        for _ in range(15):
            tokens, family, at = rng.randint(1, 300), rng.randrange(4), rng.uniform(0, 3)
            blocks = [(family, k) for k in range(tokens // 32)]
            generation = Generation(tokens, rng.randint(1, 120), blocks, adapter=["", *"abc"][family])
            arrivals.append((at, generation))
            if rng.random() < 0.2:
                aborts.append((at + rng.random(), generation))
        engine = BatchingEngine(model, Random(0), leap=leap)
        ended = play(engine, arrivals, aborts)
        assert all(generation.done for _, generation in arrivals)
        assert (engine.due, engine.gauges(1e9)) == (math.inf, (0, 0, 0))
        return [figure for _, g in arrivals for figure in (g.first_token_at, ended.get(g), g.cached_tokens)]

    assert outcome(leap=True) == pytest.approx(outcome(leap=False))
