"""Filters on pod labels."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from epp.plugin import Endpoint, Params, Request, register

ROLE = "llm-d.ai/role"
DECODE_ROLES = frozenset({"decode", "prefill-decode", "both", "encode-prefill-decode", None})
PREFILL_ROLES = frozenset({"prefill", "encode-prefill", "prefill-decode", "both", "encode-prefill-decode"})


class Expression(Params):
    key: str = Field(min_length=1)
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _values_suit_the_operator(self) -> Self:
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            raise ValueError("In and NotIn need values; Exists and DoesNotExist take none")
        return self

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class SelectorParams(Params):
    match_labels: dict[str, str] = Field(default_factory=dict)
    match_expressions: tuple[Expression, ...] = ()


@register("by-label-selector")
@register("label-selector-filter")
class LabelSelectorFilter:
    """Keeps the pods that a Kubernetes label selector matches."""

    def __init__(self, params: SelectorParams) -> None:
        self._labels = params.match_labels.items()
        self._expressions = params.match_expressions

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        kept = [e for e in endpoints if self._labels <= e.labels.items()]
        for expression in self._expressions:
            kept = [e for e in kept if expression.matches(e.labels)]
        return kept


class _ValueFilter:
    """Keeps the pods whose `_label` has one of `_values`."""

    _label = ROLE
    _values: frozenset[str | None]
    """None stands for a pod without the label."""

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return [e for e in endpoints if e.labels.get(self._label) in self._values]


class ByLabelParams(Params):
    label: str = Field(min_length=1)
    valid_values: tuple[str, ...] = ()
    allows_no_label: bool = False


@register("by-label")
class ByLabelFilter(_ValueFilter):
    """Keeps the pods whose label has one of the listed values."""

    def __init__(self, params: ByLabelParams) -> None:
        self._label = params.label
        self._values = frozenset([*params.valid_values, *([None] if params.allows_no_label else [])])
        if not self._values:
            raise ValueError("it would keep nothing; list validValues, or set allowsNoLabel")


@register("decode-filter")
class DecodeFilter(_ValueFilter):
    """Keeps the pods whose role includes decoding, and those with no role."""

    _values = DECODE_ROLES


@register("prefill-filter")
class PrefillFilter(_ValueFilter):
    """Keeps the pods whose role includes prefill."""

    _values = PREFILL_ROLES


@register("encode-filter")
class EncodeFilter(_ValueFilter):
    """Keeps the pods whose role includes encoding media."""

    _values = frozenset({"encode", "encode-prefill", "encode-prefill-decode"})
