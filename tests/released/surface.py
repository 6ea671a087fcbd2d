"""The public surface as a set of facts, one a line, such as `plugin: Request field 0 id; default ''`.

A release's facts must all stay true. They are worded so that an addition changes none of them. Each part
after a semicolon promises more, so a later release may add parts (a default, say), and may not drop any.
"""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.released import running
from tests.released.shapes import json_keys, schema_fields

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/surface.txt"))


def released_facts(release):
    return (release / "surface.txt").read_text().splitlines()


def missing(released, today):
    """The released facts that are no longer true."""
    implied = set()
    for fact in today:
        parts = fact.split("; ")
        implied.update("; ".join(parts[:count]) for count in range(1, len(parts) + 1))
    return [fact for fact in released if fact not in implied]


def read_surface(checkout, python, cluster, directory, words):
    """The facts of the `epp` that `python` runs. Each of `words` is tried as a flag and as a variable."""
    with ThreadPoolExecutor(3) as threads:
        readings = [
            threads.submit(_offline, python, directory, words),
            threads.submit(running.without_cluster, python, directory),
            *(threads.submit(running.in_cluster, python, directory, cluster, s) for s in running.SCHEMES),
        ]
        facts = {fact for reading in readings for fact in reading.result()}
    values = json.loads((checkout / "charts/epp/values.schema.json").read_text())
    return facts | {f"helm: {field}" for field in schema_fields(values)}


def _offline(python, directory, words):
    """What needs no running picker. It is all read in one process, because starting Python is the slow part."""
    result = subprocess.run(
        [python, "-P", HERE / "offline.py"],
        input=json.dumps(sorted(words)),
        env={"PATH": os.environ["PATH"], "HOME": str(directory), "COLUMNS": "1000"},
        cwd=directory,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    schema = found["schema"]
    facts = found["facts"] + [f"config: {field}" for field in schema_fields(schema)]
    for case in schema["$defs"]["PluginEntry"]["allOf"]:
        name = case["if"]["properties"]["type"]["const"]
        parameters = schema_fields(schema, case["then"]["properties"]["parameters"])
        facts += [f"plugin-type: {name}", *(f"plugin-type: {name} {field}" for field in parameters)]
    facts += [f"simulate: policy {name}" for name in found["policies"]]
    return facts + [f"simulate: {key}" for key in json_keys(found["simulate"])]
