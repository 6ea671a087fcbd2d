"""Runs cases, and keeps the peers' results on disk."""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from epp.tools import sim
from epp.tools.sim.regret.cases import redrawn
from epp.tools.sim.regret.scoring import CONTROL, PEERS, play

OURS = "ours"
BASELINES = ("round-robin", "least-request")
"""The targets are against these. LMetric knows every cache's true contents, which no picker does."""
DRAWS = 4
"""A case that is near a target, where noise could decide, is run on so many sets of requests in all."""
_DOUBTFUL_RATIOS = (1.03, 1.25)
_DOUBTFUL_EXCESS = (0.01, 0.04)


def simulator_digest():
    """Changes with any source that a peer's result depends on. Peers are shown nothing of `observed.py`."""
    root = Path(sim.__file__).parent
    unused = {"observed", "comparison", "report", "fleet", "traces", "selection", "engine_file", "experiment"}
    sources = [path.read_bytes() for path in sorted(root.rglob("*.py")) if path.stem not in unused]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


def _within(value, bounds):
    return bounds[0] < value < bounds[1]


def _compare(runs):
    latency_s, failed = (
        {name: fmean(run[name]["score"][key] for run in runs) for name in runs[0]}
        for key in ("latency_s", "failed")
    )
    return {
        "ratios": {peer: latency_s[OURS] / latency_s[peer] for peer in PEERS},
        "control_ratio": latency_s[CONTROL] / latency_s["least-request"],
        "failed": failed,
        "excess_failed": failed[OURS] - failed["round-robin"],
    }


class Lab:
    def __init__(self, policy, cache, draws=DRAWS):
        self._draws = draws
        self._policy = policy
        self._folder = cache / simulator_digest()
        self._folder.mkdir(parents=True, exist_ok=True)

    def run(self, case):
        """The case's row in the report: its traits, each policy's result, and our ratios to the peers."""
        runs = [self._play(case)]
        first = _compare(runs)
        ratio = max(first["ratios"][peer] for peer in BASELINES)
        if _within(ratio, _DOUBTFUL_RATIOS) or _within(first["excess_failed"], _DOUBTFUL_EXCESS):
            runs += [self._play(redrawn(case, draw)) for draw in range(1, self._draws)]
        row = {"seed": case.seed, "traits": case.traits, "draws": len(runs), **_compare(runs)}
        return row | {"first_draw": first, "results": runs[0]}

    def _play(self, case):
        return {OURS: asdict(play(case, self._policy)), **self._peers(case)}

    def _peers(self, case):
        variant = hashlib.sha256(repr((case.traits, len(case.jobs))).encode()).hexdigest()[:8]
        path = self._folder / f"{case.seed}-{variant}.json"
        if not path.exists():
            # Several searches may share the folder, so a file appears only when it is whole.
            unfinished = path.with_suffix(f".{os.getpid()}")
            unfinished.write_text(json.dumps({name: asdict(play(case, name)) for name in (*PEERS, CONTROL)}))
            unfinished.replace(path)
        return json.loads(path.read_text())
