"""The series of split serving."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.events import RouterObserver
from epp.plugins.split import DISAGG_HANDLER, PD_HANDLER, Split
from epp.telemetry.exposition import Family, Reading
from epp.telemetry.metrics import Telemetry
from epp.telemetry.rows import Rows

_HELP = "Routed requests, by the stages that were given pods of their own."
_SUFFIXES = {DISAGG_HANDLER: "disagg_decision_total", PD_HANDLER: "pd_decision_total"}
_LABELS = ("model_name", "decision_type")
_PREFIXES = {"llm_d_epp_": ("plugin_name", "plugin_type", *_LABELS), "llm_d_inference_scheduler_": _LABELS}


class SplitMetrics(RouterObserver):
    def __init__(self, telemetry: Telemetry, store: Datastore) -> None:
        """Only llm-d has these series, so its names go out under every scheme."""
        self._rows = Rows(store, by_flow=False)
        self._counts: Counter[tuple[Split, str]] = Counter()
        for handler, suffix in _SUFFIXES.items():
            for prefix, labels in _PREFIXES.items():
                name = prefix + suffix
                telemetry.include(Family(name, "counter", _HELP, name, labels), partial(self._read, handler))

    def routed(self, booking: Booking) -> None:
        if split := booking.request.state.get(Split):
            self._counts[split, self._rows.of(booking.request).target or "unknown"] += 1

    def _read(self, handler: str) -> Iterator[Reading]:
        for (split, model), count in self._counts.items():
            if split.plugin_type == handler:
                plugin = {"plugin_name": split.plugin_name, "plugin_type": handler}
                yield plugin | {"model_name": model, "decision_type": split.kind}, count
