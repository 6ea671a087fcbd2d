"""A plan as JSON, tables, sentences and plots."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from epp.tools.sim.capacity.calibration import POOR_FIT
from epp.tools.sim.capacity.planning import Planner, Trial
from epp.tools.sim.capacity.replay import errors, most_at_once, replay, served_in
from epp.tools.sim.capacity.windows import Recording
from epp.tools.sim.engine_file import describe_engine
from epp.tools.sim.experiment import TARGET
from epp.tools.sim.report import Plot, Table, percent, seconds

_KEYS = ("attainment", "ttft_p90", "tpot_p90", "hit_ratio", "errors")
_CHART_POINTS = 200


@dataclass(frozen=True, slots=True)
class Plan:
    replicas: int
    planner: Planner
    recording: Recording
    engine_name: str

    def answer(self) -> str:
        question = self.planner.question
        return (
            f"{question.growth:g} times this traffic needs {self.replicas} replica{'s' * (self.replicas > 1)}, for "
            f"{TARGET:.0%} of requests to get a first token in {seconds(question.ttft_limit)} and each later one in "
            f"{seconds(question.tpot_limit)}."
        )

    def assumptions(self) -> Iterator[str]:
        question, trials, survey = self.planner.question, self.planner.trials, self.recording.survey
        yield describe_engine(self.engine_name)
        yield f"Servers are alike, and {question.margin:.0%} slower than that engine (--margin). None is spare."
        yield f"The policy is {question.policy.name}, on one picker, and responses are streamed."
        yield "Growth makes the same requests come faster. More distinct prefixes would need more cache."
        if any(trial.results[self.replicas]["hit_ratio"] for trial in trials):
            yield "Prefixes match only in whole blocks of about 500 tokens, so cache hits are understated."
        total = survey.requests.total()
        if any(len(trial.window.trace.records) < total for trial in trials):
            yield (
                f"Of {total:,} requests, only the busiest windows were simulated. Each follows as long again of the "
                "traffic before it, where there is any, to warm the caches. The limits hold over a whole window."
            )
        if (repeats := max(trial.repeats for trial in trials)) > 1:
            yield (
                f"The trace is short, so it was played {repeats} times, with new prefixes each time, to let a queue "
                "grow. Record for longer to get a closer answer."
            )
        yield from self.recording.notes()

    def warnings(self) -> Iterator[str]:
        window = self.planner.trials[0].window
        if self.planner.plugin_faults:
            yield f"Plugins failed in {self.planner.plugin_faults:,} calls, so the policy did not run as intended."
        if any(record.split for record in window.trace.records):
            yield "The trace has split requests, but the plan is for servers that both prefill and decode."
        if not (found := errors(replay(served := served_in(window), self.planner.question.engine))):
            yield "The trace has no timings, so the engine could not be checked against it."
        elif (latency := found["latency"]).median_error > POOR_FIT:
            yield (
                f"This engine does not match the trace: responses took {seconds(latency.recorded_mean)} on average, "
                f"and it predicts {seconds(latency.predicted_mean)}. Unless the hardware differs, run `epp calibrate`."
            )
        elif (planned := self._mean_load()) > (seen := most_at_once(served, lambda each: each.sent)):
            yield (
                f"Each replica would hold {planned:.0f} requests on average, and none in the trace held more than "
                f"{seen}. Record under more load, and calibrate again."
            )

    def as_json(self) -> dict[str, Any]:
        question = self.planner.question
        return {
            "version": 1,
            "simulated": True,
            "replicas": self.replicas,
            "engine": self.engine_name,
            "policy": question.policy.name,
            "requests": self.recording.survey.requests.total(),
            **{
                key: getattr(question, key)
                for key in ("growth", "ttft_limit", "tpot_limit", "margin", "seed")
            },
            "windows": [
                {
                    "busiest_in": trial.window.busiest_in,
                    "timestamp": trial.window.start_s * 1000,
                    "seconds": trial.window.end_s - trial.window.start_s,
                    "rate": trial.scored_rate,
                    "runs": [
                        {"replicas": replicas} | {key: result[key] for key in _KEYS}
                        for replicas, result in sorted(trial.results.items())
                    ],
                }
                for trial in self.planner.trials
            ],
            "assumptions": list(self.assumptions()),
            "warnings": list(self.warnings()),
        }

    def tables(self) -> list[Table]:
        header = ["replicas", "in limits", "TTFT p90", "TPOT p90", "cache hits", "errors"]
        formats: list[Callable[[float | None], str]] = [percent, seconds, seconds, percent, str]
        return [
            Table(
                f"Simulated: {self._describe(trial)}, at {trial.scored_rate:.3g} requests a second",
                header,
                [
                    [str(replicas), *(show(result[key]) for show, key in zip(formats, _KEYS, strict=True))]
                    for replicas, result in sorted(trial.results.items())
                ],
            )
            for trial in self.planner.trials
        ]

    def plots(self) -> list[Plot]:
        question = self.planner.question
        return [
            self._by_size("Requests within the limits", "attainment", "%", 100, TARGET),
            self._by_size("Time to first token", "ttft_p90", "p90, seconds", 1, question.ttft_limit),
            self._by_size("Time per output token", "tpot_p90", "p90, ms", 1000, question.tpot_limit),
            self._traffic(),
        ]

    def _mean_load(self) -> float:
        """The requests on each replica, by Little's law."""
        trial = self.planner.trials[0]
        return trial.scored_rate * (trial.results[self.replicas]["latency_mean"] or 0) / self.replicas

    def _describe(self, trial: Trial) -> str:
        window, origin = trial.window, min(self.recording.survey.requests)
        return (
            f"the {window.end_s - window.start_s:,} s with most {window.busiest_in}, "
            f"from minute {(window.start_s - origin) // 60:,} of the trace"
        )

    def _by_size(self, title: str, key: str, label: str, unit: float, limit: float) -> Plot:
        lines, sizes = {}, [size for trial in self.planner.trials for size in trial.results]
        for trial in self.planner.trials:
            points = sorted(
                (n, value) for n, result in trial.results.items() if (value := result[key]) is not None
            )
            lines[f"most {trial.window.busiest_in}"] = [n for n, _ in points], [unit * v for _, v in points]
        lines["limit"] = [min(sizes), max(sizes)], [unit * limit] * 2
        return Plot(title, "replicas", label, lines, log_y=key == "ttft_p90")

    def _traffic(self) -> Plot:
        survey = self.recording.survey
        origin, width_s, counts = min(survey.requests), survey.span_s // _CHART_POINTS + 1, Counter[int]()
        for second, count in survey.requests.items():
            counts[(second - origin) // width_s] += count
        bins = range(max(counts) + 1)
        lines = {"recorded": ([k * width_s / 60 for k in bins], [counts[k] / width_s for k in bins])}
        for window in (trial.window for trial in self.planner.trials):
            minutes = [(at - origin) / 60 for at in (window.start_s, window.end_s)]
            lines[f"most {window.busiest_in}"] = (
                minutes,
                [len(window.own) / (window.end_s - window.start_s)] * 2,
            )
        return Plot("Traffic, and the windows that were simulated", "minutes", "requests a second", lines)
