"""What is saved of one run: one router, on one engine, workload and seed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import msgspec

from benchmarks.peers.workloads import WARM_UP, Durations
from epp.core.errors import SetupError
from epp.tools.bench.client import Result

_MAX_BUSY = 0.9
_MAX_LATE_S = 0.05
_MAX_ADDED_S = 0.03


class Case(msgspec.Struct, frozen=True):
    """Fixes the pods and the requests."""

    engine: str
    workload: str
    seed: int

    def __str__(self) -> str:
        return f"{self.engine} {self.workload}, seed {self.seed}"


class Answer(msgspec.Struct, array_like=True):
    stage: int
    ttft_s: float
    latency_s: float
    prompt_tokens: int
    cached_tokens: int
    error: str | None


class Prediction(msgspec.Struct, array_like=True):
    predicted_ttft_s: float
    actual_ttft_s: float
    others: int
    """The requests that were open on the pod when it was picked."""


class Conditions(msgspec.Struct):
    """How well the machine kept up."""

    busy: float
    """The share of all its cores that was in use, by any program."""
    late_p99_s: float
    """How long after their time the client sent requests."""
    added_s: float | None
    """The client's mean TTFT less the pods' own. None if requests failed, since the two then count different ones."""
    cores: dict[str, float]
    """What each part of this run used."""
    picker_timeouts: int = 0
    """A Go picker that is short of CPU gives up on scrapes and prefix matches, and logs each time."""

    def faults(self) -> list[str]:
        """The reasons to distrust the run, if there are any."""
        faults = []
        if self.busy > _MAX_BUSY:
            faults.append(f"the machine was {self.busy:.0%} busy")
        if self.late_p99_s > _MAX_LATE_S:
            faults.append(f"the client was {self.late_p99_s * 1000:.0f} ms late at p99")
        if self.added_s is not None and self.added_s > _MAX_ADDED_S:
            faults.append(f"{self.added_s * 1000:.0f} ms of the mean TTFT was spent outside the pods")
        if self.picker_timeouts:
            faults.append(f"the picker logged {self.picker_timeouts} timeouts of its own")
        return faults


class Run(msgspec.Struct):
    case: Case
    router: str
    durations: Durations
    conditions: Conditions
    answers: list[Answer]
    """Those after the warm-up."""
    predictions: list[Prediction]
    version: Literal[1] = 1

    def mean(self, figure: str) -> float:
        """`figure` is `ttft_s` or `latency_s`."""
        return fmean(getattr(answer, figure) for answer in self.answers)

    def save(self, directory: Path) -> None:
        """Writes the file in one step, so that a report never reads half of it."""
        path = directory / f"{file_stem(self.case, self.router)}.json"
        draft = path.with_suffix(".part")
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(path)


def file_stem(case: Case, router: str) -> str:
    return f"{case.engine}_{case.workload}_{case.seed}_{router}"


def load(directory: Path, like: Case | None = None) -> list[Run]:
    """The runs saved in the directory: all, or those of any seed with the engine and workload of `like`."""
    runs = []
    for path in sorted(directory.glob(f"{like.engine}_{like.workload}_*.json" if like else "*.json")):
        try:
            runs.append(msgspec.json.decode(path.read_bytes(), type=Run))
        except msgspec.DecodeError as error:
            raise SetupError(f"{path} is not a result of this benchmark: {error}") from None
    return runs


def measured_answers(results: Sequence[Result], timeout_s: float) -> list[Answer]:
    """The answers after the warm-up. A failure counts as a timeout, or failing fast would look good."""
    answers = []
    for result in results:
        sample = result.sample
        if result.stage == WARM_UP:
            continue
        if sample.ttft is None or sample.ended is None:
            times_s = timeout_s, timeout_s
        else:
            times_s = round(sample.ttft, 4), round(sample.ended - sample.sent, 4)
        answers.append(
            Answer(result.stage, *times_s, sample.prompt_tokens, sample.cached_tokens, result.error)
        )
    return answers


def measured_predictions(decisions: Sequence[Mapping[str, Any]], warm_up_s: float) -> list[Prediction]:
    """Reads the admin port's decisions, and works out from their times how full each picked pod was."""
    routed = sorted((item for item in decisions if item["endpoint"]), key=lambda item: item["serial"])
    ends_by_pod: dict[str, list[float]] = {}
    predictions = []
    for decision in routed:
        now, ttft, duration_s = decision["time"], decision["ttft_seconds"], decision["duration_seconds"]
        ends = ends_by_pod.setdefault(decision["endpoint"]["address"], [])
        ends[:] = [end for end in ends if end > now]
        if now >= routed[0]["time"] + warm_up_s and ttft["predicted"] is not None and ttft["actual"]:
            predictions.append(Prediction(ttft["predicted"], ttft["actual"], len(ends)))
        ends.append(float("inf") if duration_s is None else now + duration_s - decision["wait_seconds"])
    return predictions
