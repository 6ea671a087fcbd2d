"""The busiest windows of a trace, and what `epp calibrate` and `epp plan` say and refuse."""

import json
import re
from pathlib import Path
from random import Random

import pytest

from epp.cli import main, sim_server
from epp.tools.sim.capacity.windows import Recording
from epp.tools.sim.traces import TraceFile

TIMED = {"endpoint": "a", "outcome": "completed", "ttft_ms": 20, "duration_ms": 50}


@pytest.fixture(autouse=True)
def _in_a_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def requests(count, gap_ms=500, **fields):
    usual = {"input_length": 100, "output_length": 5}
    return [{"timestamp": i * gap_ms, **usual, **fields} for i in range(count)]


def save(rows):
    (path := Path("trace.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_windows_follow_the_work_and_not_the_order_of_lines_or_cached_prompts():
    rows = requests(20_000, gap_ms=100)
    for row in rows[2000:5000]:
        row |= {"input_length": 5120, "hash_ids": list(range(10))}
    for row in rows[9000:12_000]:
        row["input_length"] = 1000
    for row in rows[15_000:18_000]:
        row["output_length"] = 50
    Random(0).shuffle(rows)
    prefill, decode = Recording(TraceFile(save(rows)), (), print).busiest(300)
    assert [(each.start_s, each.end_s) for each in (prefill, decode)] == [(900, 1200), (1500, 1800)]
    assert (prefill.own, len(prefill.trace.records)) == (range(3000, 6000), 6300)


@pytest.mark.parametrize(("gap_ms", "low", "high"), [(2000, 2000, 3000), (2, 13_000, 20_000)])
def test_a_window_is_resized_to_hold_enough_requests_and_not_too_many(gap_ms, low, high):
    window = Recording(TraceFile(save(requests(25_000, gap_ms))), (), print).busiest(300)[0]
    assert low <= len(window.own) <= high


def test_a_plan_names_its_assumptions_draws_plots_and_counts_only_the_chosen_model(capsys):
    save(requests(300, model="small") + requests(300, model="large", input_length=10**6))
    assert main(["plan", "--trace=trace.jsonl", "--engine=8b", "--model=small", "--growth=2x"]) == 0
    shown = capsys.readouterr()
    for text in (
        "needs 1 replica,",
        "at 4 requests a second",
        "built-in llama3-8b",
        "played 2 times",
        "no timings",
    ):
        assert text in shown.out
    assert "Simulating 1 replicas" in shown.err
    assert Path("reports/plan.html").read_text().count("<img") == 4


@pytest.mark.parametrize(
    ("command", "rows", "message"),
    [
        ("plan --engine=8b", requests(200), "has 200 requests, which is too few"),
        ("plan --engine=8b", requests(400, gap_ms=1), "too short"),
        ("plan --engine=8b --model=other", requests(400, model="m"), "served as the model 'other'"),
        (
            "plan --engine=8b --tpot-limit=1ms --ttft-limit=1",
            requests(300),
            "no number of replicas.*--tpot-limit",
        ),
        (
            "plan --engine=inference-sim --ttft-limit=1",
            requests(300, input_length=9000),
            "fail; check the engine",
        ),
        ("calibrate --out=e.yaml", requests(200, **TIMED), "has 200 requests, which is too few"),
        ("calibrate --out=e.yaml", requests(400), "no timings"),
        ("calibrate --out=e.yaml", requests(400) + requests(50, **TIMED), "50 completed requests"),
        ("calibrate --out=e.yaml", requests(400, **TIMED), "how load slows it"),
        ("calibrate --out=trace.jsonl", requests(400, **TIMED), "the trace itself"),
        ("calibrate --out=absent/e.yaml", requests(400, **TIMED), "no directory absent"),
    ],
)
def test_what_cannot_be_told_is_refused(capsys, command, rows, message):
    before = save(rows).read_text()
    assert main([*command.split(), "--trace=trace.jsonl"]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert [path.read_text() for path in Path().iterdir()] == [before]


def test_simulate_names_its_engine_and_tries_each_size_at_a_multiple_of_the_rate(capsys):
    flags = f"--trace={save(requests(30, input_length=5000))}", "--policies=least-request", "--rate=4x"
    assert main(["simulate", *flags, "--replicas=1,3", "--json"]) == 0
    one, three = json.loads(capsys.readouterr().out)["runs"]
    assert [(run["replicas"], run["rate"], run["engine"]) for run in (one, three)] == [
        (1, 8, "qwen3-32b"),
        (3, 8, "qwen3-32b"),
    ]
    assert one["policies"]["least-request"]["ttft_p90"] > 3 * three["policies"]["least-request"]["ttft_p90"]
    assert main(["simulate", *flags, "--replicas=1,3"]) == 0
    shown = capsys.readouterr().out
    assert "built-in qwen3-32b, which is not your hardware" in shown
    assert "30 requests are too few" in shown


def test_an_engine_file_serves_the_simulator_and_the_server(capsys):
    Path("engine.yaml").write_text("delay: 3\n")
    assert sim_server.parse(["--engine", "engine.yaml"])[0].engine.delay == 3
    assert (
        main(
            [
                "simulate",
                f"--trace={save(requests(9))}",
                "--engine=engine.yaml",
                "--policies=default",
                "--json",
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["policies"]["default"]["ttft_p50"] == pytest.approx(3, abs=0.1)
