"""Recording, calibrating and planning, on simulated servers whose figures the fit is not told."""

import json
import os
import time
from dataclasses import replace
from random import Random

import pytest

from benchmarks.capacity import virtual
from epp.tools.sim.engine import ENGINES
from epp.tools.sim.experiment import TARGET


@pytest.fixture(autouse=True)
def same_trace_each_time(monkeypatch):
    """A recorder draws a key for its hashes and reads the date. A short trace's plan can turn on either."""
    monkeypatch.setattr(os, "urandom", Random(0).randbytes)
    monkeypatch.setattr(time, "time", lambda: 1_700_000_000.0)


def test_the_planned_pool_meets_its_limits_and_one_a_quarter_smaller_does_not(tmp_path):
    case, trace = virtual.CASES["slow, long prompts"], tmp_path / "trace.jsonl"
    fit, _, (planned, fewer) = virtual.check(case, trace, requests=500, seed=0)
    assert planned >= TARGET > fewer
    assert fit["errors"]["latency"]["median_error"] < 0.05
    for key in "base", "prefill":
        assert fit["engine"][key] == pytest.approx(getattr(case.engine, key), rel=0.1)

    plan = virtual.command("plan", "--trace", trace, "--engine", "8b", "--growth", 1)
    assert "This engine does not match the trace" in plan["warnings"][0]


def test_slots_are_found_and_the_held_out_times_reach_only_the_error(tmp_path):
    engine = replace(ENGINES["inference-sim"].slowed(0.1), max_running=3)
    virtual.record(virtual.Case("decode-heavy", engine, 0.13, 1, 0, 0), trace := tmp_path / "t", 310, seed=0)
    header, *rows = map(json.loads, trace.read_text().splitlines())
    for row in sorted(rows, key=lambda row: row["timestamp"])[-75:]:
        row["ttft_ms"] *= 2
        row["duration_ms"] *= 2
    trace.write_text("\n".join(map(json.dumps, [header, *rows])))
    fit = virtual.command("calibrate", "--trace", trace, "--out", tmp_path / "engine.yaml")
    found = fit["engine"]
    assert (found["parallel"], found["max_running"], found["kv_tokens"]) == (True, 3, engine.kv_tokens)
    assert (found["base"], found["slowdown"]) == pytest.approx((engine.base, engine.slowdown), rel=0.05)
    assert fit["errors"]["tpot"]["median_error"] == pytest.approx(0.5, abs=0.03)
    assert "only rough" in fit["warnings"][0]
