"""The simulator and its command. Times here are virtual, so no assertion depends on the machine."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from epp.cli import main
from epp.config.pacing import Pacing
from epp.core.events import RouterObserver
from epp.tools.sim import experiment, report
from epp.tools.sim.engine import ENGINES
from epp.tools.sim.policies import POLICIES
from epp.tools.sim.simulation import Setup, Simulation
from epp.tools.sim.stats import Sample, summarize
from epp.tools.sim.workloads import generate

MODEL = ENGINES["qwen3-32b"]
CONFIG = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\nplugins: [{type: %s}]\n"


@pytest.fixture(autouse=True)
def _in_a_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def simulate(capsys):
    def run(flags):
        assert main(["simulate", "--json", "--requests", "60", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)["policies"]

    return run


def test_a_summary_counts_a_failure_as_a_miss():
    samples = [Sample(0, 100, 11, 1.0, 2.0, 50), Sample(1, 300, 1, 4.0, 4.0), Sample(2, 100, 5)]
    summary = summarize(samples, 2, 0.2)
    wanted = {"errors": 1, "ttft_mean": 2, "ttft_p90": 2.8, "tpot_mean": 0.1, "latency_mean": 2.5}
    wanted |= {"hit_ratio": 0.125, "attainment": 1 / 3, "output_tokens_per_second": 3}
    assert {name: summary[name] for name in wanted} == pytest.approx(wanted)
    assert summarize(samples[2:], 1, 1)["ttft_mean"] is None


@pytest.mark.parametrize("guess", [0.1, 7, 7.3, 500])
@pytest.mark.parametrize(
    ("strain", "expected"),
    [
        (lambda rate: (rate / 7) ** 1.5, 7),
        (lambda rate: 0.6 if rate < 7 else 40, 7),
        (lambda rate: 2, 0),
        (lambda rate: 0.5, math.inf),
    ],
)
def test_the_search_finds_a_slope_a_cliff_or_nothing(strain, expected, guess):
    assert experiment.goodput(strain, guess) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("pacing", [Pacing(), Pacing(busy_interval=0.5)])
def test_the_router_sees_scrapes_as_old_as_the_pacing_makes_them(pacing):
    ages = []

    class Ages(RouterObserver):
        def routed(self, booking):
            ages.append(booking.lease.started - booking.lease.endpoint.metrics.at)

    simulation = Simulation(Setup([MODEL] * 2, pacing=pacing), POLICIES["default"].build, 0, [Ages()])
    simulation.run(generate("decode-heavy", count=150).jobs, 5)
    busy = ages[30:]
    assert 0.05 <= min(busy) < 0.05 + pacing.busy_interval / 2 < max(busy) <= 0.05 + pacing.busy_interval
    assert [endpoint.inflight for endpoint in simulation.store.endpoints] == [0, 0]


@pytest.mark.parametrize(
    ("name", "rate", "changes"),
    [
        ("hot-prefix", 6, {}),
        ("hot-prefix", 6, {"responses": "whole"}),
        ("hot-prefix", 6, {"responses": "hidden"}),
        ("hot-prefix", 6, {"reports_capacity": False}),
        ("prefill-heavy", 3, {"bypass": 0.2}),
        ("prefill-heavy", 2, {"engines": [MODEL, MODEL.slowed(2)] * 2}),
    ],
)
def test_the_default_beats_gies_default(name, rate, changes):
    jobs, setup = generate(name, count=1000, replicas=4).jobs, replace(Setup([MODEL] * 4), **changes)
    ours, theirs = (
        summarize(experiment.run(jobs, rate, setup, POLICIES[p], 0), 5, 1) for p in ("default", "gie")
    )
    assert ours["ttft_mean"] < 0.9 * theirs["ttft_mean"]
    assert ours["latency_mean"] < theirs["latency_mean"]


def test_every_policy_runs_and_those_that_know_caches_hit_them(simulate, tmp_path):
    found = simulate("--workload shared_prompts --requests 200")
    assert list(found) == list(POLICIES)
    assert all(summary["errors"] == 0 and 0 < summary["ttft_mean"] < 2 for summary in found.values())
    blind = max(found[name]["hit_ratio"] for name in ("round-robin", "least-request"))
    assert all(
        found[name]["hit_ratio"] > 2 * blind for name in ("default", "gie", "llm-d", "cache-aware", "lmetric")
    )
    assert list(tmp_path.iterdir()) == []


def test_one_seed_gives_one_result(simulate):
    assert simulate("--policies default,gie --seed 3") == simulate("--policies default,gie --seed 3")
    assert simulate("--policies default --seed 3") != simulate("--policies default --seed 4")


@pytest.mark.parametrize("flag", ["--rate 30", "--replicas 2", "--slow-replicas 8", "--engine slow.yaml"])
def test_flags_that_load_the_pool_lengthen_ttft(simulate, tmp_path, flag):
    (tmp_path / "slow.yaml").write_bytes(b'\xef\xbb\xbfprefill: 2e-4\r\nkv_tokens: "200000"\r\n')
    usual, loaded = (simulate(f"--policies lmetric --rate 5 {more}")["lmetric"] for more in ("", flag))
    assert loaded["ttft_mean"] > 1.2 * usual["ttft_mean"]


def test_at_the_goodput_nine_in_ten_meet_the_limits(simulate):
    flags = "--policies least-request --workload prefill-heavy --requests 400 --replicas 2"
    goodput = simulate(f"{flags} --goodput")["least-request"]["goodput"]
    assert simulate(f"{flags} --rate {goodput}")["least-request"]["attainment"] == pytest.approx(
        0.9, abs=0.02
    )
    assert simulate(f"{flags} --goodput --tpot-limit 1ms --requests 9")["least-request"]["goodput"] == 0


def test_requests_that_fit_no_engine_are_errors(simulate, tmp_path):
    lines = [{"timestamp": i, "input_length": 400_000 * i or 9, "output_length": 5} for i in range(3)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert simulate("--trace t.jsonl --policies default")["default"]["errors"] == 2


def test_a_config_that_refuses_everything_says_why_once(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(CONFIG % "prefill-filter")
    assert main(["simulate", "--policies", "c.yaml", "--requests", "5"]) == 0
    assert capsys.readouterr().err.count("none passed prefill-filter") == 1


@pytest.mark.parametrize("plots", [True, False])
def test_the_report_has_the_table_and_plots_if_it_can(tmp_path, capsys, monkeypatch, plots):
    if not plots:
        monkeypatch.setattr(report, "find_spec", lambda name: None)
    (tmp_path / "<b>$_$.yaml").write_text(CONFIG % "queue-scorer")
    assert main(["simulate", "--policies", "default,<b>$_$.yaml", "--requests", "30"]) == 0
    page, printed = (tmp_path / "reports/simulate.html").read_text(), capsys.readouterr()
    assert "<b>$_$.yaml" in printed.out
    assert "<td>&lt;b&gt;$_$.yaml</td>" in page
    assert page.count("<img") == 3 * plots
    assert ("matplotlib is missing" in printed.err) != plots


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--policies lmetrik", "try lmetric"),
        ("--policies ,", "names none"),
        ("--policies absent.yaml", "absent.yaml"),
        ("--policies default,bad.yaml", "queue-scorer"),
        ("--workload decode", "try decode-heavy"),
        ("--trace absent.jsonl", "cannot read the trace"),
        ("--trace still.jsonl", "give --rate"),
        ("--engine 70b", "try qwen3-32b"),
        ("--engine bad.yaml", "bad.yaml:1: apiVersion: unknown field; choose from base"),
        ("--slow-replicas 9", "more than the 8"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, capsys, flags, message):
    (tmp_path / "bad.yaml").write_text(CONFIG % "queue-scorrer")
    (tmp_path / "still.jsonl").write_text('{"timestamp": 0, "input_length": 9, "output_length": 5}')
    assert main(["simulate", *flags.split()]) == 2
    error = capsys.readouterr().err
    assert error.startswith("epp: ")
    assert message in error


@pytest.mark.parametrize(
    "flags",
    ["--rate 0", "--rate nan", "--replicas 0", "--ttft-limit soon", "--bypass 1", "--priorities 1=9%"],
)
def test_a_number_out_of_range_is_refused(capsys, flags):
    with pytest.raises(SystemExit):
        main(["simulate", *flags.split()])
    assert f"argument {flags.split()[0]}" in capsys.readouterr().err


def test_at_twice_capacity_the_overload_config_keeps_the_top_priority_fast(simulate):
    config = Path(__file__).parents[2] / "config/examples/overload.yaml"
    # The pool serves about 11.5 a second. In a shorter run, the capacity is too noisy to measure against.
    flags = "--workload prefill-heavy --requests 3000 --priorities 1=10%,0=90% --replicas 8"
    idle = simulate(f"{flags} --rate 1.15 --policies default")["default"]["priorities"]["1"]
    full = simulate(f"{flags} --rate 11.5 --policies default")["default"]
    swamped, blind, held = simulate(f"{flags} --rate 23 --policies default,least-request,{config}").values()
    # Swamped, the default policy finishes short prompts sooner, so its rate would overstate what the pool can keep up.
    capacity = max(full["throughput"], blind["throughput"])
    assert capacity == pytest.approx(23 / 2, rel=0.05)
    top, rest = held["priorities"]["1"], held["priorities"]["0"]
    assert top["ttft_p90"] <= 1.5 * idle["ttft_p90"] < swamped["priorities"]["1"]["ttft_p90"] / 10
    assert held["throughput"] > 0.9 * capacity
    assert top["errors"] == 0
    assert rest["errors"] == held["errors"] > 300
    assert 9 < rest["ttft_p50"] < 15


def test_a_policy_is_scraped_at_the_pace_of_the_router_that_it_stands_for():
    paces = {name: POLICIES[name].adapt(Setup([MODEL])).pacing for name in ("default", "gie", "lmetric")}
    assert paces["default"].intervals(4, 4) == (0.25, 1)
    assert paces["gie"].intervals(400, 400) == (0.05, 0.05)
    assert paces["lmetric"] is None
