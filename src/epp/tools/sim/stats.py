"""What happened to each request, and the statistics of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

Summary = dict[str, float | None]
"""Times are in seconds. None means that no request gave a value."""


@dataclass(slots=True)
class Sample:
    """One request's times, in seconds on the run's clock, and its token counts."""

    sent: float
    prompt_tokens: int
    output_tokens: int
    first_token: float | None = None
    ended: float | None = None
    """None if the request failed."""
    cached_tokens: int = 0
    priority: int = 0
    split: bool = False
    """Another server than its destination computed its prompt."""

    @property
    def ttft(self) -> float | None:
        return None if self.first_token is None or self.ended is None else self.first_token - self.sent

    @property
    def tpot(self) -> float | None:
        """The mean time between its output tokens."""
        if self.first_token is None or self.ended is None or self.output_tokens < 2:
            return None
        return (self.ended - self.first_token) / (self.output_tokens - 1)

    def meets(self, ttft_limit: float, tpot_limit: float) -> bool:
        return (ttft := self.ttft) is not None and ttft <= ttft_limit and (self.tpot or 0) <= tpot_limit


def percentile(ordered: Sequence[float], share: float) -> float:
    """Interpolates between the two nearest values."""
    low, part = divmod(share * (len(ordered) - 1), 1)
    return ordered[int(low)] * (1 - part) + ordered[min(int(low) + 1, len(ordered) - 1)] * part


def attainment(samples: Sequence[Sample], ttft_limit: float, tpot_limit: float) -> float:
    """The share of requests that met both limits. One that failed met neither."""
    return sum(sample.meets(ttft_limit, tpot_limit) for sample in samples) / max(1, len(samples))


def throughput(samples: Sequence[Sample]) -> float | None:
    """Completions a second, leaving out the first and last fifths, when a pool is filling or draining."""
    ends = sorted(sample.ended for sample in samples if sample.ended is not None)
    middle = ends[len(ends) // 5 : len(ends) - len(ends) // 5]
    return (len(middle) - 1) / (middle[-1] - middle[0]) if middle and middle[-1] > middle[0] else None


def summarize(samples: Sequence[Sample], ttft_limit: float, tpot_limit: float) -> Summary:
    done = [sample for sample in samples if sample.ended is not None]
    summary: Summary = {"requests": len(samples), "errors": len(samples) - len(done)}
    for name, values in (
        ("ttft", [sample.ttft for sample in done]),
        ("tpot", [sample.tpot for sample in done]),
        ("latency", [sample.ended - sample.sent for sample in done if sample.ended is not None]),
    ):
        ordered = sorted(value for value in values if value is not None)
        summary[f"{name}_mean"] = fmean(ordered) if ordered else None
        for rank in (50, 90, 99):
            summary[f"{name}_p{rank}"] = percentile(ordered, rank / 100) if ordered else None
    prompt_tokens = sum(sample.prompt_tokens for sample in done)
    span = max(s.ended or 0 for s in done) - min(s.sent for s in samples) if done else 0
    return summary | {
        "hit_ratio": sum(s.cached_tokens for s in done) / prompt_tokens if prompt_tokens else None,
        "attainment": attainment(samples, ttft_limit, tpot_limit),
        "requests_per_second": len(done) / span if span else None,
        "output_tokens_per_second": sum(s.output_tokens for s in done) / span if span else None,
    }
