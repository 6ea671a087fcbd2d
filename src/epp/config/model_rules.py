"""A config's `models` and `objectives`: the aliases, canary weights and priorities of a picker with no pool."""

from collections.abc import Sequence

from epp.config.document import Document, ModelEntry, Objective
from epp.config.report import Location, Report
from epp.core.model_rules import Rule

_NO_QUEUE = (
    "has no effect on the order of requests without the flowControl feature gate; "
    "add the gate, or give other requests a negative priority so that they are shed first"
)


def read_rules(document: Document, queued: bool, report: Report) -> tuple[tuple[Rule, ...], dict[str, int]]:
    """The rule of each model, and the priority of each objective. `queued` says that flow control is on."""
    _check_entries("models", document.models, queued, report)
    _check_entries("objectives", document.objectives, queued, report)
    for index, model in enumerate(document.models):
        _check_targets(model, ("models", index), report)
    rules = tuple(
        Rule(model.name, model.name, tuple((t.name, t.weight) for t in model.targets), model.priority)
        for model in document.models
    )
    return rules, {objective.name: objective.priority for objective in document.objectives}


def _check_entries(
    section: str, entries: Sequence[ModelEntry | Objective], queued: bool, report: Report
) -> None:
    names = set()
    for index, entry in enumerate(entries):
        if entry.name in names:
            report.problem((section, index), f"{entry.name!r} is listed twice; keep one")
        names.add(entry.name)
        if entry.priority > 0 and not queued:
            report.note((section, index, "priority"), _NO_QUEUE)


def _check_targets(model: ModelEntry, location: Location, report: Report) -> None:
    weights = [target.weight for target in model.targets]
    if not weights and not model.priority:
        report.note(location, f"{model.name!r} has no effect on routing; give it targets or a priority")
    elif None in weights and set(weights) != {None}:
        report.problem((*location, "targets"), "give every target a weight, or none for equal shares")
    elif set(weights) == {0}:
        report.problem((*location, "targets"), "every weight is 0; give one target a weight above it")
