"""Per-request metrics, kept in one row for each set of labels, and the cap on the number of rows."""

from collections import Counter
from collections.abc import Iterator

from epp.core.datastore import Datastore
from epp.core.types import Request
from epp.telemetry import series
from epp.telemetry.exposition import Histogram, Sample

OTHER = "other"
MAX_ROWS = 1000
_MAX_LABEL_LENGTH = 256
_SLO_RESULTS = ("met", "missed", "refused")
_DEFAULT_FLOW = Request().fairness_id


class Row:
    """What has been recorded for one model, target model, fairness id and priority."""

    __slots__ = ("errors", "histograms", "labels", "requests", "rewrites", "running", "slo", "target", "ttft")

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
        self.slo: Counter[str] = Counter()
        self.histograms = {key: Histogram(m.buckets) for key, m in series.PER_REQUEST.items() if m.buckets}
        self.ttft = {"true": self.histograms.pop("ttft"), "false": series.new_histogram("ttft")}
        """By the label `streaming`."""

    def samples(self, key: str) -> list[Sample]:
        """This row's part of one of the metrics in `series.PER_REQUEST`."""
        match key:
            case "requests" | "running":
                return [(self.labels, getattr(self, key))] if self.requests else []
            case "errors":
                return [(self.labels | {"error_code": code}, n) for code, n in self.errors.items()]
            case "rewrites":
                return [(self.labels | {"model_rewrite_name": rule}, n) for rule, n in self.rewrites.items()]
            case "slo" if self.slo:
                return [(self.labels | {"result": result}, self.slo[result]) for result in _SLO_RESULTS]
            case "slo":
                return []
            case "ttft":
                return [(self.labels | {"streaming": value}, h) for value, h in self.ttft.items() if h.count]
        return [(self.labels, self.histograms[key])] if self.histograms[key].count else []


class Rows:
    """Finds a request's row.

    Clients choose model names and fairness ids, so there could be any number. Past the cap, a name counts as
    `other` unless a model rule has it.
    """

    def __init__(self, store: Datastore, *, by_flow: bool) -> None:
        self._store = store
        self._by_flow = by_flow
        self._rows: dict[tuple[str, str, str, int], Row] = {}
        self._models: set[tuple[str, str]] = set()
        self._flow_rows = 0

    def of(self, request: Request) -> Row:
        flow = request.fairness_id if self._by_flow else _DEFAULT_FLOW
        key = request.model, request.target_model, flow, request.priority
        return self._rows.get(key) or self._capped_row(request, flow)

    def samples(self, key: str) -> Iterator[Sample]:
        for row in self._rows.values():
            yield from row.samples(key)

    def configured(self, name: str) -> bool:
        """Whether a model rule has this name, so that an operator chose it."""
        rules = self._store.models
        return name in rules.inference_models or name in rules.rewrites or name in rules.target_names()

    def _capped_row(self, request: Request, flow: str) -> Row:
        names = request.model, request.target_model
        room = len(self._models) < MAX_ROWS or names in self._models
        model, target = (n if (room and _is_valid_label(n)) or self.configured(n) else OTHER for n in names)
        if room:
            self._models.add((model, target))
        if flow != _DEFAULT_FLOW and (model, target, flow, request.priority) not in self._rows:
            if self._flow_rows < MAX_ROWS and _is_valid_label(flow):
                self._flow_rows += 1
            else:
                flow = OTHER
        key = model, target, flow, request.priority
        return self._rows.get(key) or self._rows.setdefault(key, Row(*key))


def _is_valid_label(text: str) -> bool:
    # `isprintable` also rules out a lone surrogate, which JSON allows and UTF-8 does not.
    return len(text) <= _MAX_LABEL_LENGTH and text.isprintable()
