"""The time and memory that a day of a million requests takes to plan."""

import json
import math
import os
import subprocess
from random import Random

import msgspec

from epp.tools.sim.workloads import PromptWriter, sessions
from epp.tools.testbed.stack import EPP

_DAY_S = 86_400
_SWING = 0.7
"""The rate rises and falls by this share of its mean."""


def write_day(path, requests, seed):
    """Conversations, in Mooncake's format."""
    rng, turns, at = Random(seed), sessions(PromptWriter(seed), 300), 0.0
    with path.open("wb") as file:
        for _ in range(requests):
            at += rng.expovariate(requests / _DAY_S * (1 - _SWING * math.cos(2 * math.pi * at / _DAY_S)))
            prompt, output = next(turns)
            row = {"timestamp": round(at * 1000), "input_length": prompt.tokens, "output_length": output}
            file.write(msgspec.json.encode(row | {"hash_ids": prompt.blocks}) + b"\n")


def measure(directory, requests, seed):
    """Returns the plan, its CPU seconds and its peak resident bytes."""
    write_day(trace := directory / "day.jsonl", requests, seed)
    argv = [*EPP, "plan", "--trace", trace, "--engine=qwen3-32b", "--growth=2", "--json"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as child:
        plan = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    return plan, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
