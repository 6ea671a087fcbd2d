"""Hands a request's cost to the gateway, as for a rate limit on tokens. The cost is a CEL expression."""

import math
import re
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from epp.plugin import Context, Params, Request, Usage, register

_MAX_EXPRESSION_CHARS = 4096
_LOOP = re.compile(r"\b(all|exists|exists_one|filter|map)\b")
"""CEL's only loops. Without them, an expression's time and memory are bounded by its length."""


class AttributeKey(Params):
    namespace: str = ""
    name: str = Field(min_length=1)


class ReportedAttribute(Params):
    key: AttributeKey
    expression: str = Field(min_length=1, max_length=_MAX_EXPRESSION_CHARS)
    condition: str = Field(default="", max_length=_MAX_EXPRESSION_CHARS)


class ReporterParams(Params):
    attributes: tuple[ReportedAttribute, ...] = Field(min_length=1, max_length=1)


class _Expression:
    """One compiled CEL expression over `usage`. Its errors name the parameter that it came from."""

    def __init__(self, text: str, parameter: str) -> None:
        try:
            from cel_expr_python import cel
        except ImportError:
            raise ValueError("CEL is not installed; install endpoint-picker with its `cel` extra") from None
        if loop := _LOOP.search(text):
            raise ValueError(f"{parameter} could be too costly, since {loop[0]}() loops; name each field")
        environment = cel.NewEnv(variables={"usage": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)})
        try:
            self._program = environment.compile(text)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0].rpartition("<input>:")[2]
            raise ValueError(f"{parameter} is not valid CEL: {reason}") from None
        self._parameter, self._error_type = parameter, cel.Type.ERROR

    def __call__(self, usage: Mapping[str, object]) -> Any:
        result = self._program.eval(data={"usage": usage})
        if result.type() == self._error_type:
            raise ValueError(f"{self._parameter} failed: {result.value()}")
        return result.plain_value()


@register("request-attribute-reporter")
class AttributeReporter:
    """Computes a number from a response's usage, and puts it in the gateway's dynamic metadata."""

    def __init__(self, params: ReporterParams, context: Context) -> None:
        (attribute,) = params.attributes
        self._namespace, self._name = attribute.key.namespace or "envoy.lb", attribute.key.name
        self._expression = _Expression(attribute.expression, "expression")
        self._condition = _Expression(attribute.condition, "condition") if attribute.condition else None
        try:
            self.response_metadata(Request(), Usage(100, 10, 1))
        except ValueError as error:
            hint = "; counts are doubles, so write 2.0 for 2" if "overload" in str(error) else ""
            context.warn(f"would report nothing for a usual response: {error}{hint}", "attributes")

    def response_metadata(self, request: Request, usage: Usage) -> Mapping[str, Mapping[str, float]]:
        prompt, output = float(usage.prompt_tokens or 0), float(usage.output_tokens or 0)
        fields: dict[str, object] = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }
        if usage.cached_tokens is not None:
            # The second is GIE's spelling.
            for name in ("prompt_tokens_details", "prompt_token_details"):
                fields[name] = {"cached_tokens": float(usage.cached_tokens)}
        if self._condition and self._condition(fields) is not True:
            return {}
        value = self._expression(fields)
        if type(value) not in (int, float) or not math.isfinite(value):
            raise ValueError(f"expression gave {value!r:.40}, which is not a finite number")
        # Upstream writes neither 0 nor -1, so configs may use them to mean "no cost".
        return {} if int(value) in (0, -1) else {self._namespace: {self._name: int(value)}}
