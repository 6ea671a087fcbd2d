"""Checks the figures of `epp bench` against inference-perf's.

inference-perf loads a simulated server. Our client then sends the same requests, at the same moments, to a
new server with the same seed.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import uvloop
import yaml

from benchmarks.live import install
from epp.tools.bench.client import Target
from epp.tools.bench.plan import Plan, PlannedRequest, Stage
from epp.tools.bench.results import Json, document
from epp.tools.bench.run import Run, play
from epp.tools.sim.report import Table, print_table, seconds
from epp.tools.sim.text import Prompt
from epp.tools.testbed.stack import Stack

_STAGE = Stage(rate=2, seconds=60)
_TOLERANCE = 0.1
_NAMES = {"ttft": "time_to_first_token", "tpot": "time_per_output_token", "latency": "request_latency"}


def _inference_perf(program: Path, stack: Stack) -> tuple[Json, list[Json]]:
    """Its summary, and its record of each request."""
    lengths = {"system_prompt_len": 2048, "question_len": 1024, "output_len": 64}
    stage = {"rate": _STAGE.rate, "duration": _STAGE.seconds}
    config = {
        "load": {"type": "poisson", "num_workers": 1, "stages": [stage]},
        "api": {"type": "completion", "streaming": True},
        "server": {"type": "vllm", "model_name": "m", "base_url": stack.servers(1).url, "ignore_eos": True},
        "tokenizer": {"pretrained_model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {
            "type": "shared_prefix",
            "shared_prefix": {"num_groups": 20, "num_prompts_per_group": 20, **lengths},
        },
        "report": {
            "request_lifecycle": {"summary": True, "per_request": True, "use_server_output_tokens": True}
        },
        "storage": {"local_storage": {"path": str(stack.directory)}},
    }
    (path := stack.directory / "load.yaml").write_text(yaml.safe_dump(config))
    subprocess.run([program, "--config_file", path], check=True, cwd=stack.directory, stdout=sys.stderr)
    summary, requests = (
        json.loads((stack.directory / f"{name}_lifecycle_metrics.json").read_bytes())
        for name in ("summary", "per_request")
    )
    return summary, sorted(requests, key=lambda request: request["start_time"])


def _replay(requests: list[Json], url: str) -> Json:
    planned = []
    for request in requests:
        body = json.loads(request["request"])
        prompt = Prompt(pieces=(body["prompt"].encode(),))
        planned.append(
            PlannedRequest(request["start_time"] - requests[0]["start_time"], 0, prompt, body["max_tokens"])
        )
    run = Run(Target("ours", url, "m", simulated=True), Plan("replay", [_STAGE], planned, 5, 0.05))
    uvloop.run(play([run], 300, lambda _: None))
    return document([run], {}, None, 0)["targets"]["ours"]["overall"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.client_check", description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="3.12 or later, to install inference-perf")
    program = install("inference-perf", "0.7.0", parser.parse_args().python)
    with Stack() as stack:
        summary, requests = _inference_perf(program, stack)
        ours = _replay(requests, stack.servers(1).url)
    rows, agree = [], not ours["errors"] and not summary["failures"]["count"]
    for figure, their_name in _NAMES.items():
        for rank, their_rank in (("mean", "mean"), ("p50", "median"), ("p90", "p90")):
            own, theirs = ours[f"{figure}_{rank}"], summary["successes"]["latency"][their_name][their_rank]
            rows.append([f"{figure} {rank}", seconds(own), seconds(theirs), f"{own / theirs:.3f}"])
            agree &= abs(own / theirs - 1) <= _TOLERANCE
    print_table(Table(f"{len(requests)} requests", ["", "epp bench", "inference-perf", "Ratio"], rows))
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
