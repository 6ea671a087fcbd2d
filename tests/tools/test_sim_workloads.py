import json
from statistics import median

import pytest

from epp.core.errors import SetupError
from epp.tools.sim.text import tokenize
from epp.tools.sim.traces import read_trace
from epp.tools.sim.workloads import WORKLOADS, generate


def line(timestamp, tokens, ids, output=10):
    return json.dumps(
        {"timestamp": timestamp, "input_length": tokens, "output_length": output, "hash_ids": ids}
    )


def trace_of(tmp_path, data):
    (path := tmp_path / "trace.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_trace(path)


def assert_text_agrees_with_blocks(jobs):
    """The simulator reads `blocks` and a live server reads the text. Both must see the same sharing."""
    pairs = set()
    for job in jobs:
        tokens, keys = tokenize(job.prompt.text(), 512)
        assert tokens == job.prompt.tokens
        pairs.update(zip(keys, job.prompt.blocks, strict=True))
    assert len(pairs) == len({key for key, _ in pairs}) == len({block for _, block in pairs})


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workloads_text_has_the_tokens_and_sharing_that_it_claims(name):
    assert_text_agrees_with_blocks(generate(name, count=40, replicas=1).jobs)


def test_lengths_arrivals_and_bytes_per_token_vary_as_defined():
    jobs = generate("decode-heavy", count=2000).jobs
    assert median(job.prompt.tokens for job in jobs) == pytest.approx(400, rel=0.1)
    assert median(job.output_tokens for job in jobs) == pytest.approx(800, rel=0.1)
    assert jobs[-1].at == pytest.approx(2000, rel=0.1)
    ratios = sorted(len(job.prompt.text()) / job.prompt.tokens for job in jobs)
    assert ratios[100] < 3 < 4.8 < ratios[-100]


def test_one_seed_gives_one_workload_and_another_shares_no_prefix():
    assert generate("hot-prefix", 1, count=20) == generate("hot-prefix", 1, count=20)
    one, other = (
        {job.prompt.text()[:16] for job in generate("hot-prefix", s, count=20).jobs} for s in (1, 2)
    )
    assert not one & other


def test_a_trace_is_sorted_and_rescaled_and_keeps_its_sharing(tmp_path):
    lines = [
        line(4000, 1100, [0, 1, 5]),
        line(0, 1030, [0, 1, 2]),
        line(2000, 1024, [7, 1]),
        line(6000, 900, []),
    ]
    trace = trace_of(tmp_path, "\n".join(lines))
    jobs = trace.workload().jobs
    assert (trace.rate, jobs[0].at, jobs[-1].at) == (0.5, 0, pytest.approx(3))
    assert [job.prompt.tokens for job in jobs] == [1030, 1024, 1100, 900]
    assert jobs[0].prompt.blocks == jobs[2].prompt.blocks
    assert not set(jobs[0].prompt.blocks) & set(jobs[1].prompt.blocks)
    assert_text_agrees_with_blocks(jobs)


def test_a_trace_with_shorter_blocks_is_recognised(tmp_path):
    trace = trace_of(
        tmp_path, line(0, 1600, list(range(100))) + "\n" + line(1, 1600, [*range(40), *range(200, 260)])
    )
    one, other = (job.prompt for job in trace.workload().jobs)
    assert trace.block_tokens == 16
    assert [a == b for a, b in zip(one.blocks, other.blocks, strict=True)] == [True, False, False]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_may_have_a_mark_blank_lines_quoted_numbers_and_other_fields(tmp_path, encoding):
    text = '\r\n{"timestamp": "5", "input_length": "600", "output_length": 0, "hash_ids": ["1", 2.0], "x": 1}\r\n\r\n'
    (job,) = trace_of(tmp_path, text.encode(encoding)).workload().jobs
    assert (job.at, job.prompt.tokens, job.output_tokens) == (0, 600, 1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("\n", "has no requests"),
        (b"\x1f\x8b\x08\xff", "unpack it"),
        (line(0, 5, []) + "\n{", "line 2"),
        (line(0, -5, []), "line 1.*input_length"),
        (line("nan", 5, []), "line 1.*timestamp"),
        ('{"timestamp": 1}', "line 1.*missing.*input_length"),
    ],
)
def test_a_bad_trace_is_refused_with_its_place(tmp_path, data, message):
    with pytest.raises(SetupError, match=message):
        trace_of(tmp_path, data)


def recorded(timestamp, tokens, ids):
    row = {"input_bytes": 2048 * len(ids), "priority": timestamp}
    return json.dumps(json.loads(line(timestamp, tokens, ids)) | row)


def test_a_recorded_trace_shares_blocks_of_bytes_and_survives_a_cut_line(tmp_path, caplog):
    header = '{"format": "epp-trace", "version": 1, "block_bytes": 2048}'
    rows = [header, recorded(1, 2400, [1, 2, 3]), '{"timestamp": 9, "inp', recorded(0, 1400, [1, 2])]
    first, second = trace_of(tmp_path, "\n".join(rows)).workload().jobs
    assert [(job.prompt.tokens, job.priority) for job in (first, second)] == [(1400, 0), (2400, 1)]
    assert second.prompt.text().startswith(first.prompt.text())
    assert len(first.prompt.text()) == pytest.approx(4096, rel=0.1)
    assert "line 3 is cut short" in caplog.text
    with pytest.raises(SetupError, match="version 3"):
        trace_of(tmp_path, "\n".join(rows).replace('"version": 1', '"version": 3'))


@pytest.mark.parametrize(
    ("timestamp", "unit"), [(0, ""), (1.7e9, "seconds"), (1.7e12, ""), (1.7e18, "nanoseconds")]
)
def test_a_unix_time_in_another_unit_is_warned_of(tmp_path, caplog, timestamp, unit):
    trace_of(tmp_path, f'{{"timestamp": {timestamp}, "input_length": 7, "output_length": 5}}\n' * 2)
    assert [message.rpartition(" ")[2] for message in caplog.messages] == [unit] * bool(unit)
