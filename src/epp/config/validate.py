"""Validates data as leniently as Go's decoder does, and reports each problem at its line in the file."""

from collections.abc import Callable, Mapping
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from epp.config.report import Location, Report, suggest

M = TypeVar("M", bound=BaseModel)

Unknown = Callable[[Location, str], None]
"""Called with a key that the model lacks, and a suggestion of what was meant."""

_PLAINER = {
    "missing": "is required; add it",
    "model_type": "should be a mapping of names to values",
    "dict_type": "should be a mapping of names to values",
    "tuple_type": "should be a list, with '- ' before each item",
    "list_type": "should be a list, with '- ' before each item",
    "string_type": "should be text; put it in quotes",
}


def spellings(model: type[BaseModel]) -> dict[str, Any]:
    """Each field's name in a config, with its type."""
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def validate(model: type[M], data: object, location: Location, report: Report, unknown: Unknown) -> M | None:
    """The data as a model. None, with the reasons reported, if it is wrong."""
    try:
        return model.model_validate(_normalised(model, data, location, report, unknown))
    except ValidationError as error:
        for item in error.errors():
            message = _PLAINER.get(item["type"]) or item["msg"].removeprefix("Value error, ")
            if message.startswith("Input "):
                message = f"{message.removeprefix('Input ')}, not {item['input']!r:.80}"
            report.problem((*location, *item["loc"]), message)
    return None


def _normalised(kind: Any, data: Any, location: Location, report: Report, unknown: Unknown) -> Any:
    """The data with keys in the model's case, and without nulls or unknown keys."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType, Annotated):
        choices = inner[:1] if origin is Annotated else [x for x in inner if x is not type(None)]
        return _normalised(choices[0], data, location, report, unknown) if len(choices) == 1 else data
    if isinstance(data, bool) and kind in (int, float):
        return str(data).lower()  # Otherwise pydantic would take it for 0 or 1.
    if isinstance(data, list) and inner:
        return [_normalised(inner[0], item, (*location, i), report, unknown) for i, item in enumerate(data)]
    if not isinstance(data, Mapping):
        return data
    if origin is not None or not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        values = inner[-1] if inner else None
        return {
            key: _normalised(values, value, (*location, key), report, unknown) for key, value in data.items()
        }
    fields = spellings(kind)
    by_lower = {name.lower(): name for name in fields}
    result = {}
    for key, value in data.items():
        name = by_lower.get(key.lower())
        if name is None and kind.model_config.get("extra") == "allow":
            result[key] = value
        elif name is None:
            unknown((*location, key), suggest(key, fields))
        elif name in result:
            report.problem((*location, key), f"{name} is given twice, in different cases; keep one")
        elif value is not None:
            result[name] = _normalised(fields[name], value, (*location, key), report, unknown)
    return result
