"""Passes a request's priority on to the engine's own scheduler."""

from collections.abc import Mapping, Sequence

from epp.plugin import Endpoint, Observer, Request, Route, register

PRIORITY_PROPAGATOR = "priority-propagator"

_ENGINE_LABELS = ("llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type")
_WITHOUT_PRIORITIES = ("trtllm-serve", "triton-tensorrt-llm", "triton", "llama.cpp")
"""These engines' APIs have no such field, and some refuse a field that they do not know."""


@register(PRIORITY_PROPAGATOR)
class PriorityPropagator(Observer):
    """Writes the request's priority into its body, in place of any that the client wrote."""

    def route_chosen(self, request: Request, picks: Mapping[str, Sequence[Endpoint]], route: Route) -> None:
        engine = _engine_of(route.targets[0])
        if request.api and engine not in _WITHOUT_PRIORITIES:
            # Here and in SGLang the highest goes first, and in vLLM the lowest.
            route.priority = int(-request.priority if engine == "vllm" else request.priority)


def _engine_of(endpoint: Endpoint) -> str:
    """What its metrics show, or until they do, what its labels say. With neither, it is taken for vLLM."""
    labelled = next(filter(None, map(endpoint.labels.get, _ENGINE_LABELS)), "vllm")
    return endpoint.metrics.engine or labelled.lower()
