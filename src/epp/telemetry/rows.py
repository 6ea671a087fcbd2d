"""What is recorded about requests, in one row for each set of labels, and the cap on those sets."""

from collections import Counter
from collections.abc import Iterator

from epp.core.datastore import Datastore
from epp.core.types import Request
from epp.telemetry import series
from epp.telemetry.exposition import Histogram, Reading

OTHER = "other"
MAX_ROWS = 1000
_MAX_LENGTH = 256
_DEFAULT_FLOW = Request().fairness_id

_HISTOGRAMS = {
    "duration": series.DURATION,
    "request_bytes": series.REQUEST_BYTES,
    "response_bytes": series.RESPONSE_BYTES,
    "input_tokens": series.INPUT_TOKENS,
    "output_tokens": series.OUTPUT_TOKENS,
    "cached_tokens": series.INPUT_TOKENS,
    "normalized_per_token": series.NORMALIZED_PER_TOKEN,
    "per_token": series.PER_TOKEN,
    "first_token_streamed": series.FIRST_TOKEN,
    "first_token_whole": series.FIRST_TOKEN,
}


class Row:
    __slots__ = ("errors", "histograms", "labels", "requests", "rewrites", "running", "target")

    def __init__(self, model: str, target: str, flow: str, priority: int) -> None:
        self.target = target
        self.labels = {
            "model_name": model,
            "target_model_name": target,
            "fairness_id": flow,
            "priority": str(priority),
        }
        self.requests = 0
        self.running = 0
        self.errors: Counter[str] = Counter()
        self.rewrites: Counter[str] = Counter()
        self.histograms = {name: Histogram(bounds) for name, bounds in _HISTOGRAMS.items()}


class Rows:
    """Clients choose model names and fairness ids. Past the cap they count as `other`, unless configured."""

    def __init__(self, store: Datastore, *, by_flow: bool) -> None:
        self._store = store
        self._by_flow = by_flow
        self._rows: dict[tuple[str, str, str, int], Row] = {}
        self._models: set[tuple[str, str]] = set()
        self._flow_rows = 0

    def of(self, request: Request) -> Row:
        flow = request.fairness_id if self._by_flow else _DEFAULT_FLOW
        key = request.model, request.target_model, flow, request.priority
        return self._rows.get(key) or self._admit(request, flow)

    def readings(self, source: str) -> Iterator[Reading]:
        for row in self._rows.values():
            if source in ("requests", "running"):
                if row.requests:
                    yield row.labels, getattr(row, source)
            elif source == "errors":
                yield from ((row.labels | {"error_code": code}, n) for code, n in row.errors.items())
            elif source == "rewrites":
                yield from (
                    (row.labels | {"model_rewrite_name": rule}, n) for rule, n in row.rewrites.items()
                )
            elif source == "first_token":
                for streaming, name in (("true", "first_token_streamed"), ("false", "first_token_whole")):
                    if any(row.histograms[name].counts):
                        yield row.labels | {"streaming": streaming}, row.histograms[name]
            elif any(row.histograms[source].counts):
                yield row.labels, row.histograms[source]

    def configured(self, name: str) -> bool:
        rules = self._store.models
        return name in rules.inference_models or name in rules.rewrites or name in rules.target_names()

    def _admit(self, request: Request, flow: str) -> Row:
        names = request.model, request.target_model
        room = len(self._models) < MAX_ROWS or names in self._models
        model, target = (name if (room and _fit(name)) or self.configured(name) else OTHER for name in names)
        if room:
            self._models.add((model, target))
        if flow != _DEFAULT_FLOW and (model, target, flow, request.priority) not in self._rows:
            if self._flow_rows < MAX_ROWS and _fit(flow):
                self._flow_rows += 1
            else:
                flow = OTHER
        key = model, target, flow, request.priority
        return self._rows.get(key) or self._rows.setdefault(key, Row(*key))


SOURCES = ("requests", "running", "errors", "rewrites", "first_token", *_HISTOGRAMS)


def _fit(text: str) -> bool:
    # A lone surrogate, which JSON allows and UTF-8 does not, is not printable either.
    return len(text) <= _MAX_LENGTH and text.isprintable()
