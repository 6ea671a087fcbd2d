"""The parts of `epp bench` that do no I/O."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp.tools.bench import display
from epp.tools.bench.client import Result, Target
from epp.tools.bench.plan import PROFILES, Plan, Stage, make_plan, ramp, request_count
from epp.tools.bench.results import document
from epp.tools.bench.run import Run
from epp.tools.bench.stream import Damaged, Stream
from epp.tools.sim.stats import Sample
from epp.tools.sim.workloads import WORKLOADS, generate
from epp.tools.testbed.replies import Completion

REPLY = Completion("id", "m", prompt_tokens=50, output_tokens=3, cached_tokens=32, include_usage=True)
ONE, TWO, THREE = map(REPLY.token, range(3))
FINISH, USAGE, DONE = (event + b"\n\n" for event in REPLY.closing().split(b"\n\n")[:3])
WHOLE = ONE + TWO + THREE + FINISH + USAGE + DONE


def read(*chunks, simulated=True):
    """Chunk `i` arrives at time `i`."""
    sample = Sample(0, 1, 3)
    stream = Stream(sample, simulated)
    for now, chunk in enumerate(chunks):
        stream.feed(chunk, now)
    stream.close()
    return sample


def test_times_are_those_of_the_first_token_and_the_finish():
    sample = read(b": ping\n\n", ONE[:9], ONE[9:], TWO, THREE + FINISH, USAGE, DONE)
    assert sample == Sample(0, 50, 3, first_token=2, ended=4, cached_tokens=32)


@given(st.integers(1, 200), st.sampled_from([b"\n", b"\r\n"]))
def test_a_stream_may_be_cut_anywhere(size, newline):
    data = WHOLE.replace(b"\n", newline)
    assert read(*(data[i : i + size] for i in range(0, len(data), size))).cached_tokens == 32


@pytest.mark.parametrize(
    ("data", "damage"),
    [
        (WHOLE.replace(TWO, b""), "wrong text"),
        (WHOLE.replace(THREE, b""), "wrong text"),
        (WHOLE.replace(TWO, TWO * 2), "wrong text"),
        (WHOLE.replace(TWO + THREE, THREE + TWO), "wrong text"),
        (WHOLE.replace(TWO, TWO[:30] + b"\n\n"), "malformed event"),
        (WHOLE.replace(b'"1 "', b'"\xff"'), "malformed event"),
        (ONE + b"x" * (2 << 20), "malformed event"),
        (ONE + b'data: {"error": {"message": "no memory"}}\n\n' + DONE, "error event"),
        (WHOLE.removesuffix(DONE), "stream ended early"),
        (WHOLE.replace(FINISH, b""), "stream ended early"),
        (b"", "stream ended early"),
        (WHOLE.replace(USAGE, b""), "no usage"),
        (WHOLE.replace(b'"completion_tokens":3', b'"completion_tokens":2'), "wrong number of tokens"),
        (WHOLE + DONE, "data after the end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_found(data, damage):
    with pytest.raises(Damaged, match=damage):
        read(data)


def test_a_real_server_may_say_anything():
    assert read(WHOLE.replace(b'"1 "', b'"other"'), simulated=False).ended == 0


def test_the_ramp_at_full_size_is_upstreams():
    stages = ramp(60, 360)
    assert (len(stages), request_count(stages), stages[0], stages[-1]) == (
        12,
        11_870,
        Stage(15, 50),
        Stage(60, 25),
    )


def test_each_stage_gets_its_rate_within_its_time():
    plan = make_plan(partial(generate, "decode-heavy", 1), [Stage(10, 30), Stage(200, 5)], scale=0.1)
    times = [[planned.at for planned in plan.requests if planned.stage == stage] for stage in (0, 1)]
    assert [len(t) for t in times] == pytest.approx([300, 1000], rel=0.15)
    assert 29 < max(times[0]) < 30 <= min(times[1]) < 34.9 < max(times[1]) < 35


@pytest.mark.parametrize(
    "make_workload",
    [partial(generate, name, 1) for name in WORKLOADS]
    + [p.workload_maker(name, 1) for name, p in PROFILES.items()],
)
def test_a_denser_tokenizer_shortens_the_prompts_and_nothing_else(make_workload):
    plain, dense = (
        make_plan(make_workload, [Stage(10, 3)], tokens_per_word=ratio).requests for ratio in (1, 2)
    )
    assert [(s.at, s.output_tokens) for s in plain] == [(s.at, s.output_tokens) for s in dense]
    assert [s.prompt.tokens / 2 for s in plain] == pytest.approx([s.prompt.tokens for s in dense], 0.02, 1)


def test_profiles_keep_upstreams_sizes():
    def jobs(name):
        return PROFILES[name].workload_maker(name, 0)(count=1500, scale=1).jobs

    for name, most in {"prefill-heavy": (2048, 128), "decode-heavy": (1024, 2048)}.items():
        assert (max(j.prompt.tokens for j in jobs(name)), max(j.output_tokens for j in jobs(name))) == most
    texts = {job.prompt.text() for job in jobs("prefix-cache")}
    assert (len(texts), len({text[:4000] for text in texts})) == (100, 20)


def results(baseline=None, tolerance=0.1, **targets):
    plan = Plan("w", [Stage(1, 10), Stage(2, 10)], [], 5, 0.05)
    runs = [Run(Target(name, ""), plan, start=100, results=list(own)) for name, own in targets.items()]
    return document(runs, {"seed": 0, "simulated": None}, baseline, tolerance)


def answered(ttft=1.0, decode=1.0, sent=100, late=0.0):
    return Result(0, Sample(sent, 10, 101, sent + ttft, sent + ttft + decode), late)


@pytest.mark.parametrize(
    ("own", "failed"),
    [
        (answered(ttft=1.09, decode=0.5), []),
        (answered(ttft=1.11), ["mean TTFT", "p90 TTFT"]),
        (answered(decode=1.2), ["mean TPOT"]),
    ],
)
def test_only_a_slowdown_beyond_the_tolerance_fails(own, failed):
    failures = results("old", old=[answered()], new=[own])["failures"]
    assert [failure.removeprefix("new: ").partition(" is ")[0] for failure in failures] == failed


def test_a_failed_request_fails_the_run_and_can_be_shown():
    lost = results("old", old=[Result(0, Sample(100, 1, 1), 0, "timeout")], new=[answered()])
    assert display.verdict(lost) == ["FAILED: old: 1 of 1 requests failed (timeout: 1)."]
    assert display.tables(lost)[-1].rows[0][:4] == ["old", "1", "1", "-"]
    assert display.plots(lost)[-1].title == "Failed requests"


def test_a_stages_throughput_is_what_arrived_during_it():
    first, second = results(a=[answered(sent=108, decode=4)])["targets"]["a"]["stages"]
    assert (first["requests"], first["requests_per_second"], second["requests_per_second"]) == (1, 0, 0.1)
    tokens = [stage["output_tokens_per_second"] * 10 for stage in (first, second)]
    assert tokens == pytest.approx([101 / 4, 101 * 3 / 4])


def test_a_late_client_says_so():
    assert results(a=[answered(late=0.05)])["warnings"] == []
    assert "200 ms late" in results(a=[answered(late=0.2)])["warnings"][0]


def test_a_server_that_reports_no_cache_hits_is_not_said_to_have_none():
    assert results(a=[answered()])["targets"]["a"]["overall"]["hit_ratio"] is None
