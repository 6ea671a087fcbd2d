"""The series of the router's own parts: sick pods, served models and the queue."""

from collections.abc import Sequence

from epp.core.outliers import State
from epp.core.router import Router
from epp.core.served_models import targets_served
from epp.telemetry.exposition import Family, Reading
from epp.telemetry.flow import FlowMetrics
from epp.telemetry.metrics import Telemetry
from epp.telemetry.rows import Rows


def watch_router(telemetry: Telemetry, router: Router, schemes: Sequence[str]) -> None:
    store, health = router.store, router.outliers

    def export(name: str, kind: str, text: str, labels: str) -> Family:
        return Family(name, kind, text, name, labels.split())

    def targets() -> list[Reading]:
        return [
            ({"pool_name": store.name, "model_name": model, "target_model_name": target}, count)
            for (model, target), count in targets_served(store).items()
        ]

    text, labels = (
        "Endpoints that list a rule's target in /v1/models.",
        "pool_name model_name target_model_name",
    )
    telemetry.include(export("epp_model_target_endpoints", "gauge", text, labels), targets)

    store.subscribe(meter := FlowMetrics(router.flow, Rows(store, by_flow=True), store.name))
    for family, read in meter.series(schemes):
        telemetry.include(family, read)

    if health is not None:
        telemetry.include(
            export(
                "epp_endpoint_ejected",
                "gauge",
                "1 from an ejection until probes succeed.",
                "name endpoint_name",
            ),
            lambda: [
                ({"name": store.name, "endpoint_name": e.name}, health.state(e) is not State.HEALTHY)
                for e in health.records
            ],
        )
        telemetry.include(
            export(
                "epp_endpoint_ejections_total",
                "counter",
                "Ejections and failed probes.",
                "name endpoint_name",
            ),
            lambda: [
                ({"name": store.name, "endpoint_name": e.name}, r.ejections)
                for e, r in health.records.items()
            ],
        )
