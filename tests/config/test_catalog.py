"""The list of built-in types, the reference page and the registry agree, and a config imports only what it names."""

import re
import subprocess
import sys
from pathlib import Path

from epp.config.catalog import MODULES, built_in
from epp.config.schema import json_schema
from epp.config.settings_entries import ENTRY_TYPES

PAGE = (Path(__file__).parents[2] / "docs/plugin-reference.md").read_text(encoding="utf-8")
ROWS = [
    (name, parameters)
    for names, parameters in re.findall(r"^\| (`.*?) \|(.*?)\|", PAGE, re.M)
    for name in re.findall(r"`(.+?)`", names)
]


def test_the_catalog_gives_the_module_of_every_built_in_type():
    registered = {name: cls.__module__ for name, cls in built_in().items() if name not in ENTRY_TYPES}
    assert registered == MODULES, "list each type under its module in src/epp/config/catalog.py"


def test_the_reference_has_one_row_for_each_type():
    assert sorted(name for name, _ in ROWS) == sorted(built_in())


def test_each_row_of_the_reference_names_the_type_s_parameters():
    introduction, cells = PAGE.partition("\n## ")[0], dict(ROWS)
    missing = []
    for case in json_schema()["$defs"]["PluginEntry"]["allOf"]:
        name = case["if"]["properties"]["type"]["const"]
        # A row may refer to another type's parameters.
        cell = cells[name] + "".join(cells.get(other, "") for other in re.findall(r"`(.+?)`", cells[name]))
        parameters = case["then"]["properties"]["parameters"]["properties"]
        missing += [(name, each) for each in parameters if f"`{each}`" not in introduction + cell]
    assert missing == []


def test_the_default_config_imports_no_plugin_that_it_does_not_use():
    code = "import sys, epp.app.main, epp.testkit; epp.testkit.Pool().send().finish(); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    unused = ("sessions", "conformance", "identity", "attributes", "topology", "label_affinity", "reporter")
    assert "epp.plugins.cost.scorer" in imported
    assert not imported & {f"epp.plugins.{name}" for name in unused}
    assert not imported & {
        "epp.scrape.dcgm",
        "epp.apis.grpc",
        "epp.extproc.reporting",
        "cel_expr_python",
        "zmq",
    }
