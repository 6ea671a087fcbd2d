"""Model names and priorities: what InferenceModel, InferenceModelRewrite and InferenceObjective mean."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from random import Random

from epp.core.types import ModelSource, Request

log = logging.getLogger(__name__)

_MAX_NOTED_NAMES = 100
_MAX_NOTED_LENGTH = 128
"""Clients choose the names of objectives, so what is kept and logged of unknown ones is bounded."""


@dataclass(frozen=True, slots=True)
class Rule:
    """An InferenceModel, or one match of an InferenceModelRewrite."""

    source: str
    """The object's name."""
    model: str | None
    """The client's name for the model; None matches every name."""
    targets: Sequence[tuple[str, int | None]] = ()
    """Names and weights. With none the name is unchanged."""
    priority: int = 0

    def draw(self, rng: Random) -> str:
        """Picks a target by weight, or evenly if none has a weight."""
        weights = [weight or 0 for _, weight in self.targets]
        return rng.choices(self.targets, weights if any(weights) else None)[0][0]


class ModelRules:
    """The rules in force. Each setter takes its whole set, oldest first, and the oldest rule wins."""

    def __init__(self) -> None:
        self.inference_models: Mapping[str | None, Rule] = {}
        self.models_have_priorities = False
        self.rewrites: Mapping[str | None, Rule] = {}
        self.objectives: Mapping[str, int] = {}
        self._noted_objectives: set[str] = set()

    def set_inference_models(self, rules: Iterable[Rule]) -> None:
        self.inference_models = _first_by_model(rules)
        self.models_have_priorities = any(rule.priority for rule in self.inference_models.values())

    def set_rewrites(self, rules: Iterable[Rule]) -> None:
        self.rewrites = _first_by_model(rules)

    def set_objectives(self, priorities: Mapping[str, int]) -> None:
        self.objectives = dict(priorities)

    def names(self) -> set[str]:
        """The client-facing names that some rule matches exactly."""
        return {name for name in (*self.inference_models, *self.rewrites) if name is not None}

    def target_names(self) -> set[str]:
        rules = (*self.inference_models.values(), *self.rewrites.values())
        return {name for rule in rules for name, _ in rule.targets}

    def resolve(self, request: Request, rng: Random) -> None:
        """Sets the request's target model and priority. A rule overrides a target given in a header."""
        has_rules = self.inference_models or self.rewrites or self.objectives
        if not (has_rules or request.objective or request.target_model):
            request.target_model, request.priority = request.model, 0
            return
        model = self.inference_models.get(request.model)
        request.priority = self.objectives.get(request.objective, model.priority if model else 0)
        if request.objective and request.objective not in self.objectives:
            self._note_unknown(request.objective[:_MAX_NOTED_LENGTH])
        source = request.model_source
        if source is ModelSource.NONE or not (request.api or source is ModelSource.TARGET):
            # A body that was not parsed cannot be rewritten.
            request.target_model = request.model
            return
        rule = self.rewrites.get(request.model) or model
        if rule is None and request.takes_default_model:
            rule = self.rewrites.get(None)
        if rule and rule.targets:
            request.target_model, request.rewrite_rule = rule.draw(rng), rule.source
        elif not request.target_model:
            request.target_model = request.model

    def _note_unknown(self, objective: str) -> None:
        if objective not in self._noted_objectives and len(self._noted_objectives) < _MAX_NOTED_NAMES:
            self._noted_objectives.add(objective)
            log.warning(
                "requests name an unknown objective, so they have their model's priority; create an "
                "InferenceObjective of that name, or with no InferencePool add it to the config's `objectives`",
                extra={"objective": objective},
            )


def _first_by_model(rules: Iterable[Rule]) -> dict[str | None, Rule]:
    first: dict[str | None, Rule] = {}
    for rule in rules:
        first.setdefault(rule.model, rule)
    return first
