"""Finds the busiest windows of a trace, reading it twice and keeping only their requests."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from epp.core.errors import SetupError
from epp.tools.sim.traces import Record, Trace, TraceFile

Say = Callable[[str], None]
"""Shows a line of progress."""

MIN_REQUESTS = 300
"""With fewer, a share of 90% has a standard error of over 1.7 points."""
_ENOUGH_REQUESTS = 2000
"""A window with fewer is widened."""
# A window with more is narrowed, which bounds time and memory.
_MAX_REQUESTS = 20_000
_MAX_PROMPT_TOKENS = 200_000_000
_RECENT_BLOCKS = 200_000
_PROGRESS_LINES = 250_000


@dataclass(frozen=True, slots=True)
class Window:
    busiest_in: str
    start_s: int
    end_s: int
    """Seconds on the trace's clock. The end is not included."""
    trace: Trace
    """Its requests, with some before them to warm the caches and a few after them to keep the load on."""
    own: range
    """The positions in `trace` of its own requests."""
    follows_traffic: bool
    """The file has requests before those in `trace`."""


@dataclass(slots=True)
class Survey:
    """The load in each second of a trace."""

    requests: Counter[int] = field(default_factory=Counter)
    prompt_tokens: Counter[int] = field(default_factory=Counter)
    new_tokens: Counter[int] = field(default_factory=Counter)
    """Prompt tokens in blocks that no recent request had."""
    output_tokens: Counter[int] = field(default_factory=Counter)
    models: Counter[str] = field(default_factory=Counter)

    @property
    def span_s(self) -> int:
        return max(self.requests) - min(self.requests) + 1


class Recording:
    """A trace file, or its requests for some models."""

    def __init__(self, file: TraceFile, models: Collection[str], say: Say) -> None:
        if file.path.exists() and not file.path.is_file():
            raise SetupError(f"the trace {file.path} is read twice, so it must be an ordinary file")
        self.path = file.path
        self._file, self._models, self._say = file, models, say
        self.survey = self._survey()
        if (count := self.survey.requests.total()) < MIN_REQUESTS:
            which = f" for {', '.join(models)}" if models else ""
            raise SetupError(
                f"{file.path} has {count} requests{which}, which is too few to tell; "
                f"record at least {MIN_REQUESTS}, and better a busy hour"
            )

    def busiest(self, length_s: float) -> list[Window]:
        """The window with most to prefill, and the one with most to generate if that is another."""
        survey, spans = self.survey, dict[str, tuple[int, int]]()
        for name, load in ("new prompt tokens", survey.new_tokens), ("output tokens", survey.output_tokens):
            start, end = self._busiest_span(load, max(1, round(length_s)))
            if all(abs(start - other) > (end - start) / 2 for other, _ in spans.values()):
                spans[name] = start, end
        reaches = [(start - (end - start), end + (end - start) / 10) for start, end in spans.values()]
        kept: list[list[Record]] = [[] for _ in spans]
        for record in self._records("Reading the busiest windows"):
            for (first, last), records in zip(reaches, kept, strict=True):
                if first <= record.timestamp / 1000 < last:
                    records.append(record)
        windows = []
        for (name, span), records in zip(spans.items(), kept, strict=True):
            trace = self._file.excerpt(records)
            own = range(*(bisect_left(trace.records, at * 1e3, key=lambda r: r.timestamp) for at in span))
            follows_traffic = trace.records[0].timestamp // 1000 > min(survey.requests)
            windows.append(Window(name, *span, trace, own, follows_traffic))
        return windows

    def notes(self) -> list[str]:
        models = self.survey.models
        if len(models) < 2:
            return []
        names = ", ".join(repr(name) for name, _ in models.most_common(5))
        return [
            f"Models such as {names} are taken to share every server. If they do not, choose with --model."
        ]

    def _records(self, label: str) -> Iterator[Record]:
        self._say(f"{label} of {self.path}")
        for count, record in enumerate(self._file, 1):
            if count % _PROGRESS_LINES == 0:
                self._say(f"  {count:,} requests")
            # A request that no server took has no model, and may have been for any.
            if not self._models or record.model in self._models or not record.model:
                yield record

    def _survey(self) -> Survey:
        survey, recent, older = Survey(), set[int](), set[int]()
        for record in self._records("Surveying the load"):
            second, ids = int(record.timestamp // 1000), record.hash_ids or ()
            new = len(set(ids).difference(recent, older)) / len(ids) if ids else 1
            recent.update(ids)
            if len(recent) > _RECENT_BLOCKS:
                recent, older = set(), recent
            survey.requests[second] += 1
            survey.prompt_tokens[second] += record.input_length
            survey.new_tokens[second] += round(new * record.input_length)
            survey.output_tokens[second] += record.output_length
            if record.model and (record.model in survey.models or len(survey.models) < 1000):
                survey.models[record.model] += 1
        if missing := [name for name in self._models if name not in survey.models]:
            raise SetupError(
                f"no request in {self.path} was served as the model {missing[0]!r}; check --model"
            )
        return survey

    def _busiest_span(self, load: Counter[int], length_s: int) -> tuple[int, int]:
        survey, seconds = self.survey, sorted(self.survey.requests)
        requests, tokens, work = (
            list(accumulate((each[second] for second in seconds), initial=0))
            for each in (survey.requests, survey.prompt_tokens, load)
        )

        def busiest(length_s: int) -> tuple[int, int]:
            spans = ((i, bisect_left(seconds, second + length_s, i)) for i, second in enumerate(seconds))
            return max(spans, key=lambda span: _between(work, span))

        span = busiest(length_s)
        while _between(requests, span) < _ENOUGH_REQUESTS and length_s < survey.span_s:
            span = busiest(length_s := length_s * 3 // 2 + 1)
        while length_s > 1 and (
            _between(requests, span) > _MAX_REQUESTS or _between(tokens, span) > _MAX_PROMPT_TOKENS
        ):
            span = busiest(length_s := length_s * 2 // 3)
        return seconds[span[0]], seconds[span[1] - 1] + 1


def _between(running_total: Sequence[int], span: tuple[int, int]) -> int:
    return running_total[span[1]] - running_total[span[0]]
