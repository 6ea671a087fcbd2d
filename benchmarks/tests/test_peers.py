"""The parts of `make bench-peers` that need none of the Go programs."""

import os
import socket
import sys
from collections import Counter
from itertools import islice
from statistics import fmean

import pytest

from benchmarks.peers import report, results
from benchmarks.peers.__main__ import main
from benchmarks.peers.compare import Standings, is_contender
from benchmarks.peers.engines import ENGINES
from benchmarks.peers.fleet import Fleet
from benchmarks.peers.results import Answer, Case, Conditions, Prediction, Run
from benchmarks.peers.schedule import Scheduler
from benchmarks.peers.workloads import WORKLOADS, Durations
from epp.core.errors import SetupError
from epp.tools.bench.client import Result
from epp.tools.sim.stats import Sample
from epp.tools.sim.workloads import PromptWriter

STEEP = ENGINES["steep"]


def run(router, ttft_s, latency_s=2.0, *, seed=1, workload="hot", error=None, predictions=(), **conditions):
    calm = {"busy": 0.5, "late_p99_s": 0.002, "added_s": 0.005, "cores": {"pods": 0.1}}
    answers = [Answer(1, ttft_s, latency_s, 100, 25, error)]
    case = Case("steep", workload, seed)
    return Run(case, router, Durations(), Conditions(**calm | conditions), answers, list(predictions))


def rows(runs, title):
    (table,) = [table for table in report.tables(runs) if title in table.title]
    return {row[0]: row[1:] for row in table.rows}


def prompts(workload, count):
    return [prompt for prompt, _ in islice(WORKLOADS[workload].prompts(PromptWriter(1)), count)]


def interfaces(monkeypatch, *names):
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(names, 1)))


@pytest.fixture
def command(tmp_path):
    """Arguments that would run two routers. Python stands in for the simulator, which never starts."""
    cases = ["--engines=steep", "--workloads=hot", "--routers", "epp", "round-robin"]
    return [f"--sim={sys.executable}", f"--out={tmp_path}", *cases]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_seed_fixes_the_requests(name):
    first, again, other = (WORKLOADS[name].requests(STEEP, seed, Durations(2, 2)) for seed in (1, 1, 2))
    assert first == again
    assert not {request.prompt.text() for request in first} & {request.prompt.text() for request in other}


def test_stages_carry_their_share_of_the_capacity():
    # A request computes 240 tokens and 11 steps in 1.25 s alone, and takes three times that in a batch of 8.
    assert WORKLOADS["shared"].capacity(STEEP) == pytest.approx(4 * 8 / 3.75, rel=0.01)
    assert WORKLOADS["speeds"].capacity(STEEP) == pytest.approx(0.75 * WORKLOADS["chat"].capacity(STEEP))
    requests = WORKLOADS["shared"].requests(STEEP, 1, Durations(20, 10))
    assert Counter(request.stage for request in requests) == pytest.approx(
        {0: 94, 1: 47, 2: 60, 3: 73}, abs=1
    )
    assert all(10 + 10 * r.stage <= r.at < 20 + 10 * r.stage for r in requests if r.stage)
    assert [r.at for r in requests] == sorted(r.at for r in requests)
    assert {r.output_tokens for r in requests} == set(range(4, 21))


@pytest.mark.parametrize(
    ("name", "words", "prefixes"), [("shared", 2400, 36), ("hot", 3000, 1), ("unique", 1, 200)]
)
def test_prompts_share_only_their_prefixes(name, words, prefixes):
    texts = [tuple(prompt.text().split()) for prompt in prompts(name, 200)]
    assert (
        len({text[:words] for text in texts[:prefixes]}) == len({text[:words] for text in texts}) == prefixes
    )
    assert len({text[: words + 1] for text in texts}) == 200


def test_most_chat_turns_continue_an_earlier_one():
    texts = [prompt.text() for prompt in prompts("chat", 400)]
    continued = [any(map(text.startswith, texts[:index])) for index, text in enumerate(texts)]
    assert fmean(continued[100:]) == pytest.approx(5 / 6, abs=0.05)


def test_a_slow_pod_is_slow_at_everything():
    times = {
        "--prefill-overhead=60000us",
        "--prefill-time-per-token=1000us",
        "--inter-token-latency=200000us",
    }
    assert times | {"--time-factor-under-load=3.000", "--force-dummy-tokenizer"} <= set(STEEP.flags(0.5))


def test_a_failure_counts_as_a_timeout_and_the_warm_up_not_at_all():
    served, cut_short = Sample(10, 100, 5, first_token=10.5, ended=12), Sample(10, 100, 5, first_token=10.1)
    sent = [Result(0, served, 0), Result(1, served, 0), Result(2, cut_short, 0, "connection lost")]
    answers = results.measured_answers(sent, timeout_s=30)
    assert [(a.ttft_s, a.latency_s, a.error) for a in answers] == [
        (0.5, 2, None),
        (30, 30, "connection lost"),
    ]


def test_a_prediction_counts_the_requests_still_open_on_its_pod():
    picks = [
        (0, "a", 12),
        (1, "a", 2),
        (2, "b", None),
        (11, "a", 5),
        (13, "a", 1),
        (14, "b", 1),
        (15, None, 0),
    ]
    decisions = [
        {
            "serial": at,
            "time": at,
            "endpoint": pod and {"address": pod},
            "wait_seconds": 0,
            "duration_seconds": duration_s,
            "ttft_seconds": {"predicted": at, "actual": 1},
        }
        for at, pod, duration_s in reversed(picks)
    ]
    found = results.measured_predictions(decisions, warm_up_s=10)
    assert found == [Prediction(11, 1, 1), Prediction(13, 1, 1), Prediction(14, 1, 1)]


def test_a_peer_does_not_win_by_having_run_only_an_easy_seed():
    runs = [run("gie", 1), run("gie", 9, seed=2), run("round-robin", 2), run("epp", 2), run("epp", 3, seed=2)]
    standings = Standings([*runs, run("epp", 99, seed=3)], "ttft_s")
    assert standings.best_peer() == "gie"
    assert standings.against_best("epp").overall == 0.5


def test_only_peers_far_behind_at_both_figures_on_every_seed_stop_contending():
    runs = [
        run("gie", 1, 2),
        run("llm-d-chart", 1.2, 9),
        run("llm-d-precise", 9, 2.05),
        run("round-robin", 2, 3),
    ]
    assert all(is_contender(peer, runs) for peer in ("gie", "llm-d-chart", "llm-d-precise", "least-request"))
    assert not is_contender("round-robin", runs)
    assert is_contender("round-robin", [run("gie", 1, 2), run("round-robin", 2, 3, busy=1.0)])
    assert is_contender("round-robin", [*runs, run("gie", 1, seed=2), run("round-robin", 1, seed=2)])


def test_ours_is_set_against_the_best_peer_for_each_workload_and_figure():
    runs = [run("epp", 1, 2), run("epp", 3, 2, seed=2), run("old", 0.1, 0.1)]
    runs += [
        run(peer, *times, seed=seed)
        for seed in (1, 2)
        for peer, times in [("gie", (1, 8)), ("round-robin", (5, 4))]
    ]
    runs += [run("epp", 1, 2, workload="chat"), run("llm-d-chart", 8, 16, workload="chat")]
    table = rows(runs, "epp / the best peer")
    assert table["hot"] == ["2.000 (1.00 to 3.00)", "gie (2)", "0.500 (0.50 to 0.50)", "round-robin (2)"]
    assert table["geometric mean"] == ["0.500", "of 2", "0.250", "of 2"]


def test_the_report_shows_failures_and_predictions():
    picks = [Prediction(3, 2, 0), Prediction(3, 2, 3), Prediction(1, 2, 8)]
    runs = [run("epp", 1, predictions=picks), run("gie", 30, 30, error="HTTP 503"), run("gie", 1, seed=2)]
    assert rows(runs, "failed requests")["hot"] == ["0", "1/2 (HTTP 503)"]
    assert rows(runs, "mean TTFT")["hot"] == ["1.000 (1)", "15.500 (2)"]
    assert rows(runs, "predicted")["epp, all"] == ["1.50 (1.50 to 1.50; 2)", "-", "0.50 (0.50 to 0.50; 1)"]


@pytest.mark.parametrize(
    ("conditions", "warning"),
    [
        ({}, ""),
        ({"busy": 0.97}, "97% busy"),
        ({"late_p99_s": 0.2}, "200 ms late"),
        ({"added_s": 0.08}, "80 ms of"),
        ({"picker_timeouts": 3}, "3 timeouts"),
    ],
)
def test_a_run_that_the_machine_spoiled_fails_the_report(tmp_path, capsys, conditions, warning):
    run("epp", 1, **conditions).save(tmp_path)
    assert main(["--report", f"--out={tmp_path}"]) == bool(warning)
    printed = capsys.readouterr().out
    assert warning in printed
    assert ("1.000 (1)*" in printed) == bool(warning)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {(2, "epp")}),
        (["--again=epp"], {(1, "epp"), (2, "epp")}),
        (["--again=spoiled"], {(2, "round-robin"), (2, "epp")}),
    ],
)
def test_saved_runs_are_not_repeated_unless_asked(monkeypatch, tmp_path, command, flags, expected):
    for saved in run("epp", 1), run("round-robin", 1), run("round-robin", 1, seed=2, busy=1.0):
        saved.save(tmp_path)
    started = []
    interfaces(monkeypatch, "lo")
    monkeypatch.setattr(Scheduler, "run", lambda self, runs, *_: started.extend(runs))
    main([*command, "--isolated", *flags])
    assert {(case.seed, router) for case, router in started} == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stage=5"], "give the same times"),
        (["--routers=gie"], "needs a path in --gie"),
        (["--routers=llm-d-precise"], "needs a path in --llm-d"),
        (["--routers=llmd"], "no router is named llmd"),
    ],
)
def test_bad_arguments_are_named(tmp_path, command, flags, message):
    run("epp", 1).save(tmp_path)
    with pytest.raises(SetupError, match=message):
        main([*command, "--isolated", *flags])


def test_a_result_of_another_version_is_refused(tmp_path):
    run("epp", 1).save(tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_text(path.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(SetupError, match=f"{path.name}.*version"):
        results.load(tmp_path)


def test_nothing_starts_beside_another_interface(monkeypatch, tmp_path, command):
    interfaces(monkeypatch, "lo", "eth0")
    with pytest.raises(SetupError, match="found eth0"):
        main([*command, "--isolated"])
    with pytest.raises(SetupError, match="found eth0"):
        Fleet(None, None, Case("steep", "hot", 1), "round-robin", None)
    assert not list(tmp_path.iterdir())


def test_it_enters_a_namespace_or_refuses(monkeypatch, tmp_path, command):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match="with unshare and ip on PATH"):
        main(command)
    for name in "unshare", "ip":
        (tmp_path / name).touch(0o700)
    monkeypatch.setattr(os, "execvp", lambda _, argv: sys.exit(argv))
    with pytest.raises(SystemExit) as replaced:
        main(command)
    assert replaced.value.code[:2] == ["unshare", "--net"]
    assert replaced.value.code[-len(command) - 1 :] == [*command, "--isolated"]
