"""Reads one page as the metrics of each data-parallel rank behind its port."""

from collections.abc import Sequence
from dataclasses import replace

from epp.config.resolved import MetricSpec
from epp.core.types import Metrics
from epp.scrape.engines import EngineMapping
from epp.scrape.page import Page, Sample

_MAX_RANKS = 256


class _RankView(Page):
    """A page without the other ranks' series. Each name is parsed once for all ranks."""

    def __init__(self, page: Page, label: str) -> None:
        super().__init__()
        self.value = ""
        """The label's value on the rank that is being read."""
        self._page, self._label = page, label
        self._found: dict[MetricSpec, dict[str, list[Sample]]] = {}

    def by_rank(self, spec: MetricSpec) -> dict[str, list[Sample]]:
        """Series without the label are under the empty string."""
        if (found := self._found.get(spec)) is None:
            found = self._found[spec] = {}
            for sample in self._page.find(spec):
                found.setdefault(sample.labels.get(self._label, ""), []).append(sample)
        return found

    def find(self, spec: MetricSpec) -> Sequence[Sample]:
        found = self.by_rank(spec)
        return found.get(self.value) or found.get("", [])

    def find_largest(self, spec: MetricSpec) -> Sample | None:
        return self._page.find_largest(spec)


def read_ranks(mapping: EngineMapping, page: Page, whole: Metrics) -> list[Metrics]:
    """The metrics of each rank, in the order in which a request's header numbers them. Else just `whole`."""
    if not (mapping.rank_label and mapping.spec.running):
        return [whole]
    view = _RankView(page, mapping.rank_label)
    values = view.by_rank(mapping.spec.running)
    if not 1 < len(values) <= _MAX_RANKS or not all(v.isdecimal() and len(v) < 6 for v in values):
        return [whole]
    # A vLLM server that fronts only some ranks shows their global numbers, but its header counts from its first.
    first = min(map(int, values)) if mapping.name == "vllm" else 0
    in_order = [str(first + rank) for rank in range(len(values))]
    if set(in_order) != set(values):
        return [whole]
    hits = mapping.extra.cache_hits
    shares_counters = hits is not None and "" in view.by_rank(hits)
    ranks = []
    for view.value in in_order:
        # Some APIs ignore the header. A rank must not seem hung because another is making its request's tokens.
        metrics = replace(mapping.read(view), generated_tokens=whole.generated_tokens)
        if metrics.num_blocks and metrics.num_blocks == whole.num_blocks:
            # vLLM gives the sum of all ranks' blocks in each rank's series.
            metrics.num_blocks //= len(in_order)
        if shares_counters:
            metrics.cache_hits = None
        ranks.append(metrics)
    return ranks
