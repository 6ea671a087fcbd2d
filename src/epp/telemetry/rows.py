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
_NAME_BYTES = 160
"""About the size of a line of the page, without the names that clients choose."""
_HISTOGRAM_LINE_BYTES = {False: 400 * 200, True: 80 * 200}
"""A row's histograms are hundreds of lines, so fewer rows have their own: 400 of the usual length, or with
fairness ids, which only llm-d's and the queue's further histograms show, 80 models and 80 flows."""
_SLO_RESULTS = ("met", "missed", "refused")
_DEFAULT_FLOW = Request().fairness_id


class Row:
    """What has been recorded for one model, target model, fairness id and priority."""

    __slots__ = (
        "errors",
        "histograms",
        "labels",
        "pooled",
        "requests",
        "rewrites",
        "running",
        "slo",
        "target",
        "ttft",
    )

    def __init__(
        self, model: str, target: str, flow: str, priority: int, pooled: "Row | None" = None
    ) -> None:
        self.pooled = pooled
        """The row whose histograms this one adds to, if it has none of its own."""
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
        if pooled:
            self.histograms: dict[str, Histogram] = pooled.histograms
            self.ttft: dict[str, Histogram] = pooled.ttft
            return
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
            case _ if self.pooled:
                return []
            case "ttft":
                return [(self.labels | {"streaming": value}, h) for value, h in self.ttft.items() if h.count]
        return [(self.labels, self.histograms[key])] if self.histograms[key].count else []


class Rows:
    """Finds a request's row.

    Clients choose model names and fairness ids, so there could be any number. Past the cap, a name counts as
    `other` unless a model rule has it. Histograms reach their cap long before counters do.
    """

    def __init__(self, store: Datastore, *, by_flow: bool) -> None:
        self._store = store
        self._by_flow = by_flow
        self._rows: dict[tuple[str, str, str, int], Row] = {}
        self._models: set[tuple[str, str]] = set()
        self._flow_rows = 0
        self._detailed_models = _Allowance(_HISTOGRAM_LINE_BYTES[by_flow])
        self._detailed_flows = _Allowance(_HISTOGRAM_LINE_BYTES[by_flow])

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows.values())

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
        model, target = (n if (room and is_valid_label(n)) or self.configured(n) else OTHER for n in names)
        if room:
            self._models.add((model, target))
        if flow != _DEFAULT_FLOW and (model, target, flow, request.priority) not in self._rows:
            if self._flow_rows < MAX_ROWS and is_valid_label(flow):
                self._flow_rows += 1
            else:
                flow = OTHER
        key = model, target, flow, request.priority
        return self._rows.get(key) or self._new_row(*key)

    def _new_row(self, model: str, target: str, flow: str, priority: int) -> Row:
        key = shown = model, target, flow, priority
        other_flow = flow if flow == _DEFAULT_FLOW else OTHER
        chosen = all(name == OTHER or self.configured(name) for name in (model, target))
        if not (chosen or self._detailed_models.admits(model, target)):
            shown = OTHER, OTHER, other_flow, priority
        elif flow != other_flow and not self._detailed_flows.admits(model, target, flow, str(priority)):
            shown = model, target, OTHER, priority
        pooled = None if shown == key else self._rows.get(shown) or self._new_row(*shown)
        return self._rows.setdefault(key, Row(*key, pooled))


class _Allowance:
    """Admits sets of label values, first come first served, until one line for each would exceed a size."""

    def __init__(self, line_bytes: int) -> None:
        self._bytes_left = line_bytes
        self._admitted: set[tuple[str, ...]] = set()

    def admits(self, *labels: str) -> bool:
        size = _NAME_BYTES + len("".join(labels).encode(errors="replace"))
        if labels not in self._admitted and size <= self._bytes_left:
            self._bytes_left -= size
            self._admitted.add(labels)
        return labels in self._admitted


def is_valid_label(text: str) -> bool:
    # `isprintable` also rules out a lone surrogate, which JSON allows and UTF-8 does not.
    return len(text) <= _MAX_LABEL_LENGTH and text.isprintable()
