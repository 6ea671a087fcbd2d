"""Turns JSON documents, JSON Schemas and metrics pages into lines that name their parts."""

import json
import re
from functools import reduce
from operator import getitem

from prometheus_client.parser import text_string_to_metric_families


def json_keys(document):
    """The path of every key, such as `.endpoints[].name`, and the document's format version."""

    def paths(value, path):
        if isinstance(value, dict):
            for key, item in value.items():
                yield f"{path}.{key}"
                yield from paths(item, f"{path}.{key}")
        elif isinstance(value, list):
            for item in value:
                yield from paths(item, f"{path}[]")

    return {f"version {document.get('version')}", *paths(document, "")}


def schema_fields(root, schema=None, path="", within=()):
    """Every field, whether it is optional, its default and its choices. `within` stops a recursive schema."""
    schema = root if schema is None else schema
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in within:
        target = reduce(getitem, reference.split("/")[1:], root)
        yield from schema_fields(root, target, path, (*within, reference))
    for choice in schema.get("enum", ()):
        yield f"{path} may be {json.dumps(choice)}"
    for name, field in schema.get("properties", {}).items():
        fact = f"{path}.{name}" + ("" if name in schema.get("required", ()) else "; optional")
        default = field.get("default") if isinstance(field, dict) else None
        yield fact + (f"; default {json.dumps(default)}" if isinstance(default, str | int | float) else "")
        yield from schema_fields(root, field, f"{path}.{name}", within)
    for keyword, step in (("items", "[]"), ("additionalProperties", ".*")):
        if keyword in schema:
            yield from schema_fields(root, schema[keyword], path + step, within)
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from schema_fields(root, option, path, within)


def metric_series(page):
    """Each metric of the picker's own, with its type, its labels and its buckets."""
    # The parser drops `_total` from a counter's name, so names come from the page itself.
    names = re.findall(r"^# TYPE (\S+)", page, re.M)
    for name, family in zip(names, text_string_to_metric_families(page), strict=True):
        if family.samples and not name.startswith(("process_", "python_")):
            labels = sorted({label for sample in family.samples for label in sample.labels} - {"le"})
            bounds = dict.fromkeys(sample.labels["le"] for sample in family.samples if "le" in sample.labels)
            yield f"{name} {family.type} {{{','.join(labels)}}}" + f"; buckets {','.join(bounds)}" * bool(
                bounds
            )
