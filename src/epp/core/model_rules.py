"""Model names and priorities: what InferenceModel, InferenceModelRewrite and InferenceObjective mean."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from random import Random

from epp.core.types import ModelSource, Request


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
        self.rewrites: Mapping[str | None, Rule] = {}
        self.objectives: Mapping[str, int] = {}

    def set_inference_models(self, rules: Iterable[Rule]) -> None:
        self.inference_models = _first_by_model(rules)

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
        model = self.inference_models.get(request.model)
        request.priority = self.objectives.get(request.objective, model.priority if model else 0)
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


def _first_by_model(rules: Iterable[Rule]) -> dict[str | None, Rule]:
    first: dict[str | None, Rule] = {}
    for rule in rules:
        first.setdefault(rule.model, rule)
    return first
