"""Engines that are not shaped like the default one."""

import math
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.cli.sim_server import parse
from epp.core.errors import SetupError
from epp.tools.sim.engine import ENGINES, Generation
from epp.tools.sim.engine_file import find_engine
from epp.tools.sim.servers import make_engine
from tests.tools.test_sim_engine import MODEL, play

PARALLEL = ENGINES["inference-sim"]


def test_parallel_prefills_are_slowed_by_those_before_them_and_the_ninth_waits():
    requests = [Generation(1000, 1) for _ in range(9)]
    play(make_engine(PARALLEL, Random(0), leap=True), [(0, request) for request in requests])
    alone_s = 0.03 + 1000 * 500e-6
    expected = [alone_s * (1 + 2 * others / 7) for others in range(8)] + [alone_s + 3 * alone_s]
    assert [request.first_token_at for request in requests] == pytest.approx(expected)


def test_a_parallel_prefill_slows_an_answer_but_does_not_stall_it():
    talker, long = Generation(140, 21), Generation(8000, 1)
    ended = play(make_engine(PARALLEL, Random(0), leap=True), [(0, talker), (1.1, long)])
    assert ended[talker] == pytest.approx(0.1 + 10 * 0.1 + 10 * 0.1 * 9 / 7)


def test_a_parallel_engine_caches_a_prompt_as_soon_as_it_starts():
    first, second = Generation(1100, 5, "ab"), Generation(1100, 5, "ab")
    play(make_engine(PARALLEL, Random(0)), [(0, first), (0.01, second)])
    assert second.cached_tokens == 1024 and second.first_token_at < first.first_token_at


@settings(max_examples=30)
@given(st.integers(0, 10**6))
def test_a_parallel_engine_leaps_without_a_trace_and_frees_everything(seed):
    model = replace(PARALLEL, kv_tokens=900, block_tokens=32, max_running=4, max_adapters=2)

    def outcome(leap):
        rng, arrivals, aborts = Random(seed), [], []
        for _ in range(15):
            tokens, family, at = rng.randint(1, 300), rng.randrange(4), rng.uniform(0, 8)
            blocks = [(family, k) for k in range(tokens // 32)]
            arrivals.append(
                (at, Generation(tokens, rng.randint(1, 20), blocks, adapter=["", *"abc"][family]))
            )
            if rng.random() < 0.2:
                aborts.append((at + rng.random(), arrivals[-1][1]))
        engine = make_engine(model, Random(0), leap=leap)
        ended = play(engine, arrivals, aborts)
        assert all(generation.done for _, generation in arrivals)
        assert (engine.due, engine.gauges(1e9)) == (math.inf, (0, 0, 0))
        return [figure for _, g in arrivals for figure in (g.first_token_at, ended.get(g), g.cached_tokens)]

    assert outcome(leap=True) == pytest.approx(outcome(leap=False))


@pytest.mark.parametrize("model", [MODEL, PARALLEL])
def test_counters_count_tokens_and_an_engine_without_a_cache_finds_none(model):
    def counters(prefix_cache):
        engine = make_engine(replace(model, prefix_cache=prefix_cache), Random(0), leap=True)
        play(engine, [(0, Generation(1100, 30, "ab")), (10, Generation(1100, 12, "ab"))])
        return engine.made_tokens(1e9), engine.queried_tokens, engine.hit_tokens, engine.cached("ab")

    assert (counters(True), counters(False)) == ((42, 2200, 1024, 1024), (42, 0, 0, 0))


def test_speculation_shortens_the_answer_and_not_the_prefill():
    plain, quick = Generation(100, 101), Generation(100, 101)
    model = replace(MODEL, speculation=2.5)
    plain_s = play(make_engine(MODEL, Random(0)), [(0, plain)])[plain] - plain.first_token_at
    quick_s = play(make_engine(model, Random(0)), [(0, quick)])[quick] - quick.first_token_at
    assert quick.first_token_at == plain.first_token_at
    assert plain_s / quick_s == pytest.approx(2.5, rel=0.01)
    assert (MODEL.chunks(101), model.chunks(101)) == (101, 41)


def test_a_file_describes_an_engine_for_the_simulator_and_the_live_server(tmp_path):
    (path := tmp_path / "engine.yaml").write_text(
        "{parallel: true, slowdown: 0.5, chunk_tokens: 4, idle_kv_usage: 0.1}"
    )
    model = find_engine(str(path))
    assert model == replace(
        ENGINES["qwen3-32b"], parallel=True, slowdown=0.5, chunk_tokens=4, idle_kv_usage=0.1
    )
    assert make_engine(model, Random(0)).gauges(0).kv_usage == 0.1
    (spec,) = parse(["--engine-file", str(path)])
    assert (spec.engine, spec.stream_interval) == (replace(model, block_tokens=16), 4)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("base: 0.1\nbase: 0.2", ":2: 'base' is given twice"),
        ("base: 0.1\nprefil: 0.2", ":2: prefil: unknown field; did you mean 'prefill'"),
        ("base: 0.1\nprefill: true", ":2: prefill: should be a valid number"),
        ("base:\u00a00.1\nprefill: 0.2", "no-break spaces"),
        ("slowdown: 0.1", "slowdown would do nothing without"),
        ("{parallel: true, read: 0}", "read would do nothing with "),
    ],
)
def test_a_mistake_in_an_engine_file_is_named(tmp_path, text, complaint):
    (path := tmp_path / "engine.yaml").write_text(text)
    with pytest.raises(SetupError, match=complaint):
        find_engine(str(path))
