"""`epp check-config`: builds a config as the picker would, and prints the pipeline."""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from random import Random

from epp.config import build, read_file
from epp.config.resolved import Resolved
from epp.config.schema import json_schema
from epp.core.guard import Named
from epp.plugin import Context


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="epp check-config",
        description="Checks an EndpointPickerConfig. Prints the pipeline that it builds, or else exits with "
        "status 2 and names all that is wrong or unsupported.",
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("file", nargs="?", metavar="FILE", help="YAML or JSON; - reads standard input")
    what.add_argument("--schema", action="store_true", help="print the JSON Schema, for editors")
    args = parser.parse_args(argv)
    if args.schema:
        print(json.dumps(json_schema(), indent=2))
        return 0
    path = "/dev/stdin" if args.file == "-" else args.file
    resolved = build(read_file(path), path, Context(time.monotonic, Random()), environ=os.environ)
    lines = [f"{path} is valid, with the formulas and defaults of {resolved.dialect}.", *_describe(resolved)]
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _describe(resolved: Resolved) -> Iterator[str]:
    scheduler = resolved.policy.scheduler
    for name, profile in scheduler.profiles.items():
        yield f"\nProfile {name}"
        yield from (f"  filter  {_title(filter_)}" for filter_ in profile.filters)
        yield from (f"  score   {_title(scorer)}, weight {scorer.weight:g}" for scorer in profile.scorers)
        yield f"  pick    {_title(profile.picker)}"

    apis = "all" if resolved.apis is None else ", ".join(sorted(resolved.apis)) or "none"
    yield f"\nProfile handler  {_title(scheduler.handler)}"
    yield f"Saturation       {resolved.detector}"
    if flow := resolved.flow:
        bands = ", ".join(map(str, sorted(flow.bands, reverse=True))) or "made as needed"
        ttl = f"{flow.ttl:g}s" if math.isfinite(flow.ttl) else "none"
        yield f"Flow control     on; priority bands {bands}; TTL {ttl}"
    yield f"Parsed APIs      {apis}"
    if resolved.file_discovery:
        yield f"Endpoints        {resolved.file_discovery.path}"

    if resolved.rules or resolved.objectives:
        yield "\nModels and objectives (not used with an InferencePool)"
    for rule in resolved.rules:
        targets = [name if weight is None else f"{name} (weight {weight})" for name, weight in rule.targets]
        yield f"  model      {rule.model} -> {', '.join(targets) or rule.model}; priority {rule.priority}"
    yield from (f"  objective  {name}; priority {priority}" for name, priority in resolved.objectives.items())

    yield "\nPlugins"
    for plugin in resolved.plugins:
        yield f"  {_title(Named(plugin.name, plugin.type, None))}{', added by default' * plugin.added}"
        yield from (f"    {key}: {json.dumps(value)}" for key, value in plugin.parameters.items())

    if resolved.notes:
        yield "\nNotes"
        yield from (f"  {note}" for note in resolved.notes)


def _title(named: Named[object]) -> str:
    return named.name if named.name == named.type else f"{named.name} ({named.type})"
