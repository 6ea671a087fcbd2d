import json

from benchmarks.regret import lab, report
from epp.tools.sim.regret.cases import PLAIN, make_case


def test_peers_are_played_once_and_a_bad_rule_misses_the_targets(tmp_path, monkeypatch, capsys):
    case = make_case(0, PLAIN | {"fault": "429"}, requests=100)
    row = lab.Lab("least-request", tmp_path).run(case)
    played, play = [], lab.play
    monkeypatch.setattr(lab, "play", lambda case, policy: played.append(policy) or play(case, policy))
    assert lab.Lab("least-request", tmp_path).run(case) == row
    assert played == ["least-request"]

    figures = json.loads(json.dumps(report.figures([row])))
    assert figures["latency"]["least-request"]["worst"] == 1 < figures["latency"]["round-robin"]["worst"]
    assert figures["worst_excess_failed"] > 0.5 and not figures["targets_met"]
    report.show_search([row], 5)
    report.show_case(case, row)
    assert "| fault=429 | 1 |" in capsys.readouterr().out


def test_a_case_near_a_target_is_judged_on_several_draws(tmp_path):
    # With a slow pod and little load, round robin is a few percent behind least-request.
    case = make_case(0, PLAIN | {"mix": "one-slow", "load": "0.3", "pods": "8"}, requests=100)
    row = lab.Lab("round-robin", tmp_path).run(case)
    assert row["draws"] == lab.DRAWS
    assert row["ratios"]["least-request"] != row["first_draw"]["ratios"]["least-request"]
    assert row["ratios"]["round-robin"] == 1
