"""Several policies on one workload, as JSON, a table and plots."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from epp.tools.sim import experiment
from epp.tools.sim.experiment import SimulatedRun
from epp.tools.sim.policies import Contender
from epp.tools.sim.report import Plot, Table, percent, seconds
from epp.tools.sim.simulation import Setup
from epp.tools.sim.stats import Sample, attainment, percentile, summarize, throughput
from epp.tools.sim.workloads import Job, Workload

ShowProgress = Callable[[Sequence[Job], str], Iterable[Job]]
"""Passes jobs through, and shows their progress under a label."""

_TIMES = {
    "ttft_mean": "TTFT mean",
    "ttft_p90": "p90",
    "ttft_p99": "p99",
    "tpot_mean": "TPOT mean",
    "tpot_p90": "p90",
    "latency_mean": "latency",
}


@dataclass(slots=True)
class Comparison:
    workload: Workload
    setup: Setup
    contenders: Sequence[Contender]
    seed: int
    show_progress: ShowProgress
    rate: float = 0.0
    runs: dict[str, SimulatedRun] = field(default_factory=dict)
    goodputs: dict[str, float] = field(default_factory=dict)
    curves: dict[str, dict[float, float]] = field(default_factory=dict)
    """For each policy, the share within the limits at each rate that the search tried."""

    @property
    def limits(self) -> tuple[float, float]:
        return self.workload.ttft_limit, self.workload.tpot_limit

    def search(self, guess: float) -> None:
        """Finds each policy's goodput."""
        for contender in self.contenders:

            def strain_at(rate: float, contender: Contender = contender) -> float:
                samples = self._run(contender, rate).samples
                self.curves.setdefault(contender.name, {})[rate] = attainment(samples, *self.limits)
                return experiment.strain(samples, *self.limits)

            found = self.goodputs[contender.name] = experiment.goodput(strain_at, guess)
            guess = found if 0 < found < math.inf else guess

    def measure(self, rate: float) -> None:
        self.rate = rate
        self.runs = {contender.name: self._run(contender, rate) for contender in self.contenders}

    def summaries(self) -> dict[str, dict[str, Any]]:
        priorities = sorted({job.priority for job in self.workload.jobs}, reverse=True)
        summaries: dict[str, dict[str, Any]] = {}
        for name, run in self.runs.items():
            summary = summaries[name] = self._summary(run.samples)
            summary["ejections"] = run.ejections
            summary["plugin_faults"] = [
                {"extension_point": point, "plugin_name": plugin, "plugin_type": kind, "count": calls}
                for (point, plugin, kind), calls in run.plugin_faults.items()
            ]
            if self.goodputs:
                summary["goodput"] = self.goodputs[name] if self.goodputs[name] < math.inf else None
            if len(priorities) > 1:
                summary["priorities"] = {
                    str(p): self._summary([s for s in run.samples if s.priority == p]) for p in priorities
                }
        return summaries

    def as_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "simulated": True,
            "workload": self.workload.name,
            "requests": len(self.workload.jobs),
            "rate": self.rate,
            "replicas": len(self.setup.engines),
            "seed": self.seed,
            "ttft_limit": self.workload.ttft_limit,
            "tpot_limit": self.workload.tpot_limit,
            "policies": self.summaries(),
        }

    def table(self) -> Table:
        rates = ["goodput", "throughput"] if self.goodputs else ["throughput"]
        incidents = {
            "ejections": {name: run.ejections for name, run in self.runs.items()},
            "plugin faults": {name: run.plugin_faults.total() for name, run in self.runs.items()},
        }
        incidents = {heading: counts for heading, counts in incidents.items() if any(counts.values())}
        header = ["policy", *rates, *_TIMES.values(), "cache hits", "in limits", "errors", *incidents]

        def row(label: str, summary: dict[str, Any]) -> list[str]:
            return [
                label,
                *("-" if summary.get(key) is None else f"{summary[key]:.3g}/s" for key in rates),
                *(seconds(summary[key]) for key in _TIMES),
                *map(percent, (summary["hit_ratio"], summary["attainment"])),
                str(summary["errors"]),
                *(str(counts.get(label, "")) for counts in incidents.values()),
            ]

        rows = []
        for name, summary in self.summaries().items():
            rows.append(row(name, summary))
            rows += [row(f"  priority {p}", part) for p, part in summary.get("priorities", {}).items()]
        servers = len(self.setup.engines)
        title = f"Simulated: {self.workload.name}, {self.rate:.3g} requests a second, {servers} replicas"
        return Table(title, header, rows)

    def plots(self) -> list[Plot]:
        share = "requests at or below, %"
        plots = [
            Plot(
                "Time to first token", "seconds", share, self._distribution(lambda s: s.ttft, 1), log_x=True
            ),
            Plot(
                "Time per output token", "ms", share, self._distribution(lambda s: s.tpot, 1000), log_x=True
            ),
            Plot(
                "TTFT through the run",
                "seconds into the run",
                "p90, seconds",
                self._ttft_over_time(),
                log_y=True,
            ),
        ]
        if self.curves:
            lines = {n: (sorted(c), [100 * c[rate] for rate in sorted(c)]) for n, c in self.curves.items()}
            plots.append(Plot("Search for goodput", "requests a second", "within the limits, %", lines))
        return [plot for plot in plots if any(xs for xs, _ in plot.lines.values())]

    def _summary(self, samples: Sequence[Sample]) -> dict[str, Any]:
        summary = summarize(samples, *self.limits) | {"throughput": throughput(samples)}
        # These two span the whole run, so they would count the time that the pool takes to drain.
        del summary["requests_per_second"], summary["output_tokens_per_second"]
        return summary

    def _run(self, contender: Contender, rate: float) -> SimulatedRun:
        label = f"{contender.name} at {rate:.3g} requests a second on {len(self.setup.engines)} replicas"
        jobs = self.show_progress(self.workload.jobs, label)
        return experiment.simulate(jobs, rate, self.setup, contender, self.seed)

    def _distribution(
        self, metric: Callable[[Sample], float | None], unit: float
    ) -> dict[str, tuple[list[float], list[float]]]:
        lines = {}
        for name, run in self.runs.items():
            values = sorted(unit * value for value in map(metric, run.samples) if value is not None)
            ranks = [k / 2 for k in range(1, 200)] if values else []
            lines[name] = [percentile(values, rank / 100) for rank in ranks], ranks
        return lines

    def _ttft_over_time(self) -> dict[str, tuple[list[float], list[float]]]:
        """The p90 TTFT in each twentieth of the run. If it keeps climbing, a queue keeps growing."""
        lines = {}
        for name, run in self.runs.items():
            timed = [(sample.sent, ttft) for sample in run.samples if (ttft := sample.ttft) is not None]
            width = len(timed) // 20 + 1
            windows = [timed[start : start + width] for start in range(0, len(timed), width)]
            tails = [percentile(sorted(ttft for _, ttft in window), 0.9) for window in windows]
            lines[name] = [window[0][0] for window in windows], tails
        return lines


def plots_by_size(comparisons: Sequence[Comparison]) -> list[Plot]:
    """How each policy does as the pool grows."""
    summaries = sorted((len(each.setup.engines), each.summaries()) for each in comparisons)

    def plot(title: str, key: str, label: str, unit: float) -> Plot:
        lines = {}
        for name in comparisons[0].runs:
            points = [(size, value) for size, of in summaries if (value := of[name][key]) is not None]
            lines[name] = [size for size, _ in points], [unit * value for _, value in points]
        return Plot(title, "replicas", label, lines)

    return [
        plot("Requests within the limits", "attainment", "%", 100),
        plot("Time to first token", "ttft_p90", "p90, seconds", 1),
        plot("Time per output token", "tpot_p90", "p90, ms", 1000),
    ]
