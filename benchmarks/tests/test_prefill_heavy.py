"""A small run of the prefill-heavy benchmark: real Envoy, the real picker and simulated servers."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks import prefill_heavy

SUMMARISE = Path(__file__).parents[2] / ".github" / "prefill-heavy" / "summarise.py"


def test_every_request_completes_intact(tmp_path):
    out = tmp_path / "simulated"
    # One token to an event, as vLLM sends them. Speed is not judged here, hence the tolerance.
    flags = f"--rate=40 --duration=3s --speed=10 --stream-interval=1 --tolerance=1e6 --out={out}".split()
    status = prefill_heavy.main([*flags, f"--candidate={shlex.quote(sys.executable)} -m epp"])

    results = json.loads((out / "results.json").read_text())
    assert (status, results["failures"]) == (0, [])
    candidate, baseline = (results["targets"][name]["overall"] for name in ("candidate", "baseline"))
    assert candidate["requests"] == baseline["requests"] > 40
    assert (candidate["errors"], len(results["stages"])) == (0, 12)
    assert (out / "report.html").read_text().count("<img") == 5

    needs = {job: {"result": "success", "outputs": {}} for job in ("build", "simulated", "gpu")}
    environ = dict.fromkeys(["GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID"], "x")
    environ["NEEDS"] = json.dumps(needs | {"authorise": {"outputs": {"commit": "c"}}})
    comment = subprocess.check_output([sys.executable, SUMMARISE, tmp_path], env=environ, text=True)
    assert "| Failed or damaged | 0 | 0 |" in comment
    assert "| - |" not in comment


def test_results_from_a_cluster_fail_the_job_as_they_failed_there(tmp_path, capsys):
    results = {"workload": "w", "seed": 0, "simulated": None, "baseline": None, "stages": [], "targets": {}}
    (path := tmp_path / "in.json").write_text(json.dumps(results | {"warnings": [], "failures": ["slow"]}))
    assert prefill_heavy.main([f"--results={path}", f"--out={tmp_path}"]) == 1
    assert "FAILED: slow." in capsys.readouterr().out
