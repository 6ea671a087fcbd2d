"""The filters of GIE 0.5."""

from collections.abc import Sequence
from typing import Self

from pydantic import model_validator

from epp.plugin import Context, Endpoint, Filter, Params, Request, register
from epp.plugins.load import has_lora_slot
from epp.plugins.params import Fraction


class LowQueueParams(Params):
    threshold: int = 128


@register("low-queue-filter")
class LowQueueFilter:
    """Keeps the endpoints whose waiting queue is within a threshold."""

    def __init__(self, params: LowQueueParams) -> None:
        self._threshold = params.threshold

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return [e for e in endpoints if (e.metrics.waiting or 0) <= self._threshold]


@register("least-queue-filter")
class LeastQueueFilter:
    """Cuts the range of queue lengths into one part for each endpoint, and keeps the lowest part."""

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        queues = [e.metrics.waiting or 0 for e in endpoints]
        limit = min(queues) + (max(queues) - min(queues)) // len(queues)
        return [e for e, queue in zip(endpoints, queues, strict=True) if queue <= limit]


@register("least-kv-cache-filter")
class LeastKvCacheFilter:
    """Cuts the range of KV use into one part for each endpoint, and keeps the lowest part."""

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        usages = [e.metrics.kv_usage or 0.0 for e in endpoints]
        limit = min(usages) + (max(usages) - min(usages)) / len(usages)
        return [e for e, usage in zip(endpoints, usages, strict=True) if usage <= limit]


class LoraAffinityParams(Params):
    threshold: Fraction = 0.999


@register("lora-affinity-filter")
class LoraAffinityFilter:
    """Keeps the endpoints that have the adapter, or else those with room for it."""

    def __init__(self, params: LoraAffinityParams, context: Context) -> None:
        self._threshold = params.threshold
        self._rng = context.rng

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        model = request.target_model
        loaded, with_room = [], []
        for e in endpoints:
            if model in e.metrics.running_lora or model in e.metrics.waiting_lora:
                loaded.append(e)
            elif has_lora_slot(e.metrics):
                with_room.append(e)
        if loaded and with_room:
            return loaded if self._rng.random() < self._threshold else with_room
        return loaded or with_room


class Branch(Params):
    plugin_ref: str | None = None
    decision_tree: "Tree | None" = None

    @model_validator(mode="after")
    def _one_of_the_two(self) -> Self:
        if (self.plugin_ref is None) == (self.decision_tree is None):
            raise ValueError("give either pluginRef or decisionTree")
        return self


class Tree(Params):
    current: Branch
    next_on_success: Branch | None = None
    next_on_failure: Branch | None = None
    next_on_success_or_failure: Branch | None = None


Branch.model_rebuild()


@register("decision-tree-filter")
class DecisionTreeFilter:
    """Runs a filter, then one branch on what it kept, or another on its input if it kept nothing."""

    def __init__(self, params: Tree, context: Context) -> None:
        def build(branch: Branch) -> Filter:
            if branch.decision_tree is not None:
                return DecisionTreeFilter(branch.decision_tree, context)
            return context.plugin(branch.plugin_ref or "", Filter, "a filter")

        self._current = build(params.current)
        either, on_success, on_failure = (
            build(branch) if branch else None
            for branch in (params.next_on_success_or_failure, params.next_on_success, params.next_on_failure)
        )
        self._on_success, self._on_failure = on_success or either, on_failure or either

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        kept = self._current.filter(request, endpoints)
        branch = self._on_success if kept else self._on_failure
        return kept if branch is None else branch.filter(request, kept or endpoints)
