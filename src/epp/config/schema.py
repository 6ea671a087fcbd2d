"""The JSON Schema that editors check configs against, made from the same models that load them."""

import inspect
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from epp.config import gaps
from epp.config.dialects import GIE_CLASSES, MOVED_PARAMETERS
from epp.config.document import Document
from epp.config.plugins import built_in, constructor
from epp.plugin import Params


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _classes(type_name: str) -> list[type]:
    """The classes whose parameters the type takes in some dialect. The last one's defaults are shown."""
    tables = (MOVED_PARAMETERS, GIE_CLASSES, built_in())
    return [table[type_name] for table in tables if type_name in table]


def json_schema() -> dict[str, Any]:
    models = {name: [constructor(cls)[0] for cls in _classes(name)] for name in sorted(built_in())}
    roots: list[type[Params]] = [Document, *(model for group in models.values() for model in group)]
    refs, schema = models_json_schema([(model, "validation") for model in roots], schema_generator=_Untitled)
    definitions: dict[str, Any] = schema["$defs"]
    root = {model: refs[model, "validation"]["$ref"].rpartition("/")[2] for model in roots}

    cases = []
    for name, group in models.items():
        properties: dict[str, Any] = {
            parameter: {"description": "Has no effect."}
            for plugin, parameter in gaps.IGNORED_PARAMETERS
            if plugin == name
        }
        properties |= {
            parameter: {"enum": list(allowed)}
            for (plugin, parameter), (_, allowed) in gaps.PARAMETERS.items()
            if plugin == name and allowed
        }
        for model in group:
            properties |= definitions[root[model]]["properties"]
        parameters = {"properties": properties, "additionalProperties": False}
        if required := definitions[root[group[-1]]].get("required"):
            parameters["required"] = required
        cases.append(
            {
                "if": {"properties": {"type": {"const": name}}, "required": ["type"]},
                "then": {"properties": {"parameters": parameters}},
            }
        )
    entry = definitions["PluginEntry"]
    entry["allOf"] = cases
    entry["properties"]["parameters"]["type"] = ["object", "null"]
    entry["properties"]["type"]["anyOf"] = [
        *({"const": name, "description": _summary(built_in()[name])} for name in models),
        {"description": "A plugin from an installed package.", "not": {"enum": sorted(gaps.PLUGINS)}},
    ]
    document = definitions["Document"]
    inlined = {key for key in root.values() if f"/{key}'" not in repr(definitions)}
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        **document,
        "title": "EndpointPickerConfig",
        "$defs": {key: value for key, value in definitions.items() if key not in inlined},
    }


def _summary(cls: type) -> str:
    return " ".join(inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0].split())
