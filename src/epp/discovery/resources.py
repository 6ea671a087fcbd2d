"""What the picker keeps of each Kubernetes object. A parser raises ValueError for one that makes no sense."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct, convert

from epp.core.model_rules import Rule
from epp.core.types import Endpoint
from epp.discovery.informer import Kind
from epp.discovery.kube import Json
from epp.discovery.selector import check_selector

V1 = "inference.networking.k8s.io"
ALPHA = "inference.networking.x-k8s.io"
LLM_D = "llm-d.ai"

POD = Kind("Pod", "", "v1")
MODEL = Kind("InferenceModel", ALPHA, "v1alpha2")
# Each in order of preference.
POOLS = Kind("InferencePool", V1, "v1"), Kind("InferencePool", ALPHA, "v1alpha2")
OBJECTIVES = tuple(Kind("InferenceObjective", group, "v1alpha2") for group in (LLM_D, ALPHA))
REWRITES = tuple(Kind("InferenceModelRewrite", group, "v1alpha2") for group in (LLM_D, ALPHA))

_ACTIVE_PORTS = f"{LLM_D}/active-ports", f"{V1}/active-ports"
_DRAIN = "epp/drain"
_PRIORITIES = {"Critical": 1, "Standard": 0, "Sheddable": -1}

T = TypeVar("T")
_Port = Annotated[int, Meta(ge=1, le=65535)]
_Weight = Annotated[int, Meta(ge=0)] | None


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    uid: str
    created: str
    ip: str
    labels: Mapping[str, str]
    active_ports: frozenset[int] | None
    """None is all of them."""
    node: str = ""
    node_ip: str = ""
    drain: bool = False


def parse_pod(raw: Json) -> Pod | None:
    metadata, status = raw["metadata"], raw.get("status", {})
    ready = any(c["type"] == "Ready" and c["status"] == "True" for c in status.get("conditions", ()))
    if not ready or not status.get("podIP"):
        return None
    annotations = metadata.get("annotations", {})
    listed = next((annotations[key] for key in _ACTIVE_PORTS if key in annotations), None)
    return Pod(
        metadata["name"],
        metadata["uid"],
        metadata["creationTimestamp"],
        status["podIP"],
        metadata.get("labels", {}),
        None if listed is None else _ports_in(listed),
        raw.get("spec", {}).get("nodeName", ""),
        status.get("hostIP", ""),
        annotations.get(_DRAIN, "").lower() == "true",
    )


def _ports_in(text: str) -> frozenset[int]:
    words = (word.strip() for word in text.split(","))
    return frozenset(int(word) for word in words if word.isascii() and word.isdigit() and len(word) <= 5)


def endpoints_of(pods: Iterable[Pod], ports: Sequence[int], namespace: str) -> list[Endpoint]:
    """One endpoint for each active port of each pod.

    Of two pods with one address the newer wins: a lost node's pod can stay Ready after its address is reused.
    """
    found = {
        (pod.ip, port): Endpoint(
            f"{pod.name}-rank-{rank}",
            pod.ip,
            port,
            namespace,
            pod.name,
            pod.uid,
            pod.labels,
            node=pod.node,
            node_ip=pod.node_ip,
            drain=pod.drain,
        )
        for pod in sorted(pods, key=lambda pod: (pod.created, pod.name))
        for rank, port in enumerate(ports)
        if pod.active_ports is None or port in pod.active_ports
    }
    return list(found.values())


@dataclass(frozen=True, slots=True)
class Pool:
    selector: str
    ports: tuple[int, ...]


class _Selector(Struct, rename="camel"):
    match_labels: dict[str, str]


class _TargetPort(Struct):
    number: _Port


class _PoolSpec(Struct, rename="camel"):
    selector: _Selector
    target_ports: list[_TargetPort]


class _AlphaPoolSpec(Struct, rename="camel"):
    selector: dict[str, str]
    target_port_number: _Port


def parse_pool(raw: Json) -> Pool:
    if raw["apiVersion"].startswith(ALPHA):
        old = convert(raw.get("spec"), _AlphaPoolSpec)
        labels, ports = old.selector, [old.target_port_number]
    else:
        spec = convert(raw.get("spec"), _PoolSpec)
        labels, ports = spec.selector.match_labels, [port.number for port in spec.target_ports]
    selector = ",".join(f"{key}={value}" for key, value in sorted(labels.items()))
    if selector:
        check_selector(selector)
    return Pool(selector, tuple(dict.fromkeys(ports)))


class PoolRef(Struct, frozen=True):
    name: str
    group: str = V1


@dataclass(frozen=True, slots=True)
class Attached(Generic[T]):
    """An object that refers to a pool."""

    name: str
    created: str
    pool: PoolRef
    value: T


def _attached(raw: Json, pool: PoolRef, value: T) -> Attached[T]:
    return Attached(raw["metadata"]["name"], raw["metadata"]["creationTimestamp"], pool, value)


class _TargetModel(Struct):
    name: str
    weight: _Weight = None


class _ModelSpec(Struct, rename="camel"):
    pool_ref: PoolRef
    model_name: str
    criticality: Literal["Critical", "Standard", "Sheddable"] = "Standard"
    target_models: tuple[_TargetModel, ...] = ()


def parse_model(raw: Json) -> Attached[Rule]:
    spec = convert(raw.get("spec"), _ModelSpec)
    targets = tuple((target.name, target.weight) for target in spec.target_models)
    rule = Rule(raw["metadata"]["name"], spec.model_name, targets, _PRIORITIES[spec.criticality])
    return _attached(raw, spec.pool_ref, rule)


class _ObjectiveSpec(Struct, rename="camel"):
    pool_ref: PoolRef
    priority: int = 0


def parse_objective(raw: Json) -> Attached[int]:
    spec = convert(raw.get("spec"), _ObjectiveSpec)
    return _attached(raw, spec.pool_ref, spec.priority)


class _ModelMatch(Struct):
    value: str
    type: Literal["Exact"] = "Exact"


class _Match(Struct):
    model: _ModelMatch


class _RewriteTarget(Struct, rename="camel"):
    model_rewrite: str
    weight: _Weight = None


class _RewriteRule(Struct):
    matches: tuple[_Match, ...] = ()
    targets: tuple[_RewriteTarget, ...] = ()
    split: tuple[_RewriteTarget, ...] = ()
    """What the CRD of 1.2 calls the targets."""


class _RewriteSpec(Struct, rename="camel"):
    pool_ref: PoolRef
    rules: tuple[_RewriteRule, ...] = ()


def parse_rewrite(raw: Json) -> Attached[list[Rule]]:
    spec = convert(raw.get("spec"), _RewriteSpec)
    rules = []
    for rule in spec.rules:
        targets = tuple((target.model_rewrite, target.weight) for target in rule.targets or rule.split)
        models: Sequence[str | None] = [match.model.value for match in rule.matches]
        rules += [Rule(raw["metadata"]["name"], model, targets) for model in models or [None]]
    return _attached(raw, spec.pool_ref, rules)
