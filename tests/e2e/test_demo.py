import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from epp.tools.testbed.process import Process
from epp.tools.testbed.replies import output_text
from tests.support.stack import alive

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def demo(tmp_path, until, *flags):
    """Runs until the output has that text. The block must end the demo, which must leave nothing."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    argv, env = [sys.executable, "-m", "epp", "demo", *flags], os.environ | {"TMPDIR": str(scratch)}
    with Process("the demo", argv, tmp_path / "out", env=env) as process:
        process.wait_until(lambda: until in process.log())
        process.family = psutil.Process(process.pid).children(recursive=True)
        yield process
        process.wait(60)
        assert "Traceback" not in process.log()
        assert process.family and not any(alive(child.pid) for child in process.family)
        assert not list(scratch.iterdir())


def test_once_from_a_wheel_outside_the_checkout(tmp_path):
    def run(*argv, cwd=tmp_path):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        result = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    run(sys.executable, "-m", "hatchling", "build", "--target=wheel", "--directory", tmp_path, cwd=ROOT)
    install = ["install", "--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check"]
    run(sys.executable, "-m", "pip", *install, "--target=site", *tmp_path.glob("*.whl"))
    assert run(sys.executable, "-c", "import epp; print(epp.__file__)").stdout.startswith(str(tmp_path))

    result = run(tmp_path / "site" / "bin" / "epp", "demo", "--once")
    out = result.stdout
    assert "SIMULATED" in out
    assert max(map(len, out.splitlines())) <= 80
    ana, ben, ana_again, ben_again = re.findall(r"^\d\. .* -> (sim-.)$", out, re.MULTILINE)
    assert (ana_again, ben_again) == (ana, ben)
    assert re.findall(r"Why (sim-.)", out) == [ana, ben, ana, ben]
    cached = [int(count.replace(",", "")) for count in re.findall(r"had ([\d,]+) of", out)]
    assert cached == [0, 0, pytest.approx(4000, abs=16), pytest.approx(3000, abs=16)]
    assert sum(map(int, re.findall(r"took (\d+)", out))) == 12


def test_the_printed_lines_work_and_ctrl_c_leaves_nothing(tmp_path):
    with demo(tmp_path, "Ctrl-C") as process:
        command = re.search(r"curl .*?-d '.*?'", process.log(), re.DOTALL)[0]
        env = {"PATH": os.environ["PATH"]}
        reply = json.loads(subprocess.run(["sh", "-c", command], env=env, capture_output=True).stdout)
        assert reply["choices"][0]["message"]["content"] == output_text(16)
        process.wait_until(lambda: "Your request to /v1/chat/completions -> sim-" in process.log())
        links = re.findall(r"^  \w+: +(http\S+)", process.log(), re.MULTILINE)
        assert [httpx.get(link, trust_env=False).status_code for link in links] == [200, 200]
        pool = f"{links[0]}api/pool"
        process.wait_until(
            lambda: httpx.get(pool, trust_env=False, verify=False).json()["picker"]["requests"] > 17
        )
        assert [e["name"] for e in httpx.get(pool, trust_env=False).json()["endpoints"]] == [
            "sim-a",
            "sim-b",
            "sim-c",
        ]
        (wanted,) = re.findall(r"/#id=(\S+)", process.log())
        assert httpx.get(f"{links[0]}api/decisions/{wanted}", trust_env=False).json()["output_tokens"] == 16
        assert max(map(len, process.log().splitlines())) <= 80
        process.signal(signal.SIGINT)
    assert process.returncode == 0


def test_sigterm_during_the_samples_of_a_users_config(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "apiVersion: inference.networking.x-k8s.io/v1alpha1\nkind: EndpointPickerConfig\n"
        "plugins: [{type: queue-scorer, name: mine}]\n"
        "schedulingProfiles: [{name: default, plugins: [{pluginRef: mine, weight: 7}]}]\n"
    )
    with demo(tmp_path, "Why sim-", "--config-file", config) as process:
        process.signal(signal.SIGTERM)
    assert process.returncode == 0
    assert "mine x7" in process.log()


def test_labels_reach_the_picker():
    config = ROOT / "config/examples/prefill-decode.yaml"
    labels = "0-2{llm-d.ai/role=prefill},sim-b{llm-d.ai/role=decode,zone=west}"
    argv = [sys.executable, "-m", "epp", "demo", "--once", "--config-file", config, "--labels", labels]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "sim-a took 0, sim-b took 12, sim-c took 0." in result.stdout


def test_envoy_dying_ends_the_demo_with_a_message(tmp_path):
    with demo(tmp_path, "SIMULATED") as process:
        next(child for child in process.family if child.name() == "envoy").kill()
    assert process.returncode == 2
    assert "epp: Envoy was ended by signal 9" in process.log()
