"""Imports are nearly all of the time that a start takes, so a feature that is off must import nothing."""

import re
import sys
from importlib.metadata import packages_distributions

import pytest

from epp.extproc.transport import nghttp2
from epp.tools.testbed.programs import Picker

NEEDED = {
    *("annotated_types", "pydantic", "pydantic_core", "typing_extensions", "typing_inspection", "yaml"),
    *("cffi", "_cffi_backend", "pycparser", "google", "grpc_health", "uvloop"),
    *("httptools", "msgspec", "prometheus_client", "xxhash"),
    *("aiohttp", "aiohappyeyeballs", "aiosignal", "attr"),
    *("frozenlist", "idna", "multidict", "propcache", "yarl"),
}
OPTIONAL = (
    "epp.tools",
    "epp.replication",
    "epp.admin.web",
    "epp.telemetry.tracing",
    "epp.telemetry.recorder",
)


@pytest.mark.skipif(not nghttp2.available(), reason="needs libnghttp2")
def test_a_default_start_imports_only_what_it_needs():
    with Picker("--endpoints=127.0.0.1:1", omit=["--admin-port"], env={"PYTHONVERBOSE": 1}) as picker:
        imported = set(re.findall(r"^import '([\w.]+)'", picker.log(), re.M))
    installed = packages_distributions().keys() - sys.stdlib_module_names - {"epp", "_distutils_hack"}
    libraries = {name.partition(".")[0] for name in imported} & installed
    assert "pydantic" in libraries
    assert libraries - NEEDED == set(), "import it where the feature that needs it is switched on"
    assert [name for name in imported if name.startswith(OPTIONAL)] == []
