"""The CPU that this picker spends on a token and on a request, as a ratio to another build's.

Two kinds of noise would hide a difference of 5%. The machine's speed drifts, so the two pickers get the same
requests, at once or in short alternating turns. And two processes of the same code differ a little, with their
hash seeds and memory layout, so every round starts new ones. The spread between rounds therefore shows both.
"""

import asyncio
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median, stdev

from benchmarks.overhead.backend import TOKEN_SECONDS
from benchmarks.overhead.measures import LARGE, SMALL, Results, in_turns, measure_window
from benchmarks.overhead.prompts import Prompts
from benchmarks.overhead.rig import Contender, Setup, other_build, rig
from benchmarks.overhead.traffic import Shape, Traffic
from epp.core.errors import SetupError
from epp.tools.sim.report import Table

ALLOWED_RATIO = 1.05

_TURN_S = 0.25
_OPEN_STREAMS = 100
_STREAMS_OPEN_AFTER_S = 1.0
# Student's t for a 95% interval, from 2 rounds to 10. The last is a little too wide for more rounds.
_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)


@dataclass(frozen=True, slots=True)
class _Load:
    """The pools, sizes and rates are those of the main benchmark."""

    label: str
    pods: int
    shape: Shape


LOADS = {
    "chunk": _Load("A token", 10, Shape(SMALL, 0, rate=200)),
    "small": _Load("A 4 KB request", 10, Shape(SMALL, 0, rate=400)),
    "large": _Load("A 400 KB request", 100, Shape(LARGE, 0, rate=100)),
}


def find_command(path: Path) -> Path:
    """The `epp` command at a path, which may also be a checkout that has a `.venv`."""
    command = path / ".venv/bin/epp" if path.is_dir() else path
    if not (command.is_file() and os.access(command, os.X_OK)):
        raise SetupError(
            f"--against: there is no program at {command}; name an epp command, or run `make .venv/dev` in the checkout"
        )
    return command.absolute()


class Comparison:
    """Each load takes twice `seconds` in each round, after its warm-up."""

    def __init__(self, setup: Setup, plain_prompts: bool, rounds: int, seconds: float) -> None:
        self.results = Results()
        self._setup = setup
        self._plain_prompts = plain_prompts
        self._rounds = rounds
        self._seconds = seconds

    async def run(self, names: Sequence[str], announce: Callable[[str], None]) -> None:
        for number in range(self._rounds):
            announce(f"round {number + 1} of {self._rounds}")
            setup = replace(self._setup, other_starts_first=bool(number % 2))
            for pods in sorted({LOADS[name].pods for name in names}):
                async with rig(setup, pods) as contenders:
                    # Each has its own generator, with the same seed, and so gets the same prompts.
                    pickers = {each: Prompts(self._plain_prompts) for each in contenders if each.pid}
                    for name in names:
                        if LOADS[name].pods == pods:
                            await (
                                self._tokens(pickers) if name == "chunk" else self._requests(name, pickers)
                            )

    async def _tokens(self, pickers: dict[Contender, Prompts]) -> None:
        """Both stream at once, on one core.

        A token's cost depends on how many arrive in one read, and that varies too much from turn to turn.
        """
        cores, seconds = os.sched_getaffinity(0), 2 * self._seconds
        tokens = round((_STREAMS_OPEN_AFTER_S + seconds) / TOKEN_SECONDS) + 5
        shape = replace(LOADS["chunk"].shape, tokens=tokens)
        windows = []
        for picker, prompts in pickers.items():
            picker.pin({max(cores)})
            traffic = Traffic(picker.gateway, prompts)
            windows.append(
                measure_window(picker, traffic, shape, _OPEN_STREAMS, _STREAMS_OPEN_AFTER_S, seconds)
            )
        for picker, (cpu_s, _, chunks) in zip(pickers, await asyncio.gather(*windows), strict=True):
            picker.pin(cores)
            self.results.check_pace(
                "chunk", picker.name, len(chunks), seconds * _OPEN_STREAMS / TOKEN_SECONDS
            )
            self.results.add("chunk cpu", picker.name, cpu_s / len(chunks))

    async def _requests(self, name: str, pickers: dict[Contender, Prompts]) -> None:
        """They take turns, because two cores cannot carry both loads at once."""
        shape = LOADS[name].shape
        traffic = {picker: Traffic(picker.gateway, prompts) for picker, prompts in pickers.items()}
        # At the default length, this is enough large requests for the pickers to be evicting from their indexes.
        await asyncio.gather(*(each.run(shape, round(self._seconds * 220)) for each in traffic.values()))
        for picker, cpu_s in (await cpu_in_turns(traffic, shape, self._seconds)).items():
            self.results.add(f"{name} cpu", picker.name, cpu_s)


async def cpu_in_turns(
    traffic: dict[Contender, Traffic], shape: Shape, seconds: float
) -> dict[Contender, float]:
    """Each picker's CPU for a request, over short turns that add up to `seconds` for each."""
    turns, count = round(seconds / _TURN_S), round(shape.rate * _TURN_S)
    cpu_s = dict.fromkeys(traffic, 0.0)
    for picker in in_turns(list(traffic), turns):
        before_s = picker.cpu()
        await traffic[picker].run(shape, count)
        cpu_s[picker] += (picker.cpu() - before_s) / (turns * count)
    return cpu_s


def interval(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean of the rounds' ratios, and the two ends of its 95% confidence interval."""
    logs = [math.log(ratio) for ratio in ratios]
    mean, margin = fmean(logs), math.inf
    if len(logs) > 1:
        margin = _T_95[min(len(logs) - 2, len(_T_95) - 1)] * stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def table(results: Results, transport: str) -> Table:
    rows = []
    for name, load in LOADS.items():
        if samples := results.samples.get(f"{name} cpu"):
            ours, other = samples[transport], samples[other_build(transport)]
            ratios = [a / b for a, b in zip(ours, other, strict=True)]
            ratio, low, high = interval(ratios)
            verdict = "yes" if high <= ALLOWED_RATIO else "NO" if low > ALLOWED_RATIO else "unsure"
            costs = [f"{median(values) * 1e6:,.1f}" for values in (ours, other)]
            spreads = [f"{min(ratios):.3f} to {max(ratios):.3f}", f"{low:.3f} to {high:.3f}"]
            rows.append([load.label, *costs, f"{ratio:.3f}", *spreads, verdict])
    header = ["", "Ours (us)", "Other (us)", "Ratio", "Rounds", "95% interval", f"At most {ALLOWED_RATIO}"]
    return Table(f"CPU against the other build, on {transport}", header, rows)
