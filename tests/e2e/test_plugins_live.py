"""The manual's example plugin and the conformance plugins, in a real picker behind a real Envoy."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.stack import Envoy, ModelServers, Picker

ROOT = Path(__file__).parents[2]
BODY = {"model": "m", "prompt": "hello", "max_tokens": 1}
MANUAL = (ROOT / "docs/plugins.md").read_text("utf-8")
SCORER, ITS_TEST, COUNTER, *_ = re.findall(r"```python\n(.*?)```", MANUAL, re.S)
PYPROJECT, CONFIG = re.findall(r"```(?:toml|yaml)\n(.*?)```", MANUAL, re.S)


def run(*arguments, **options):
    return subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The variables under which Python finds the manual's package, installed by pip."""
    project, site = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    (project / "zone_scorer.py").write_text(f"{SCORER}\n\n{COUNTER}")
    (project / "pyproject.toml").write_text(f'{PYPROJECT}zone-counter = "zone_scorer:ZoneCounter"\n')
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--disable-pip-version-check"]
    installed = run("pip", "install", *offline, "--target", site, project)
    assert installed.returncode == 0, installed.stderr
    return {"PYTHONPATH": str(site)}


def test_the_manuals_test_has_ten_lines_and_passes(tmp_path, environment):
    assert len(ITS_TEST.splitlines()) <= 10
    (tmp_path / "test_zone_scorer.py").write_text(ITS_TEST)
    only_pytest = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    tested = run("pytest", "-q", cwd=tmp_path, env=os.environ | environment | only_pytest)
    assert tested.returncode == 0, tested.stdout
    assert "1 passed" in tested.stdout


def test_the_manuals_scorer_routes_and_its_counter_is_exported(tmp_path, environment):
    checked = run("epp", "check-config", "-", input=CONFIG, env=os.environ | environment)
    assert "score   zone-scorer, weight 0.5" in checked.stdout, checked.stderr

    with ModelServers(3) as servers:
        endpoints = [
            {"name": zone, "address": server.host, "port": server.port, "labels": {"zone": zone}}
            for zone, server in zip(["east", "west", "north"], servers, strict=True)
        ]
        (listing := tmp_path / "endpoints.yaml").write_text(yaml.safe_dump({"endpoints": endpoints}))
        document = yaml.safe_load(CONFIG) | {"dataLayer": {"discovery": {"pluginRef": "file-discovery"}}}
        document["plugins"].append({"type": "file-discovery", "parameters": {"path": str(listing)}})
        document["plugins"].append({"type": "zone-counter", "name": "zones"})
        # Enough to outweigh any cost, which on a busy machine is anyone's guess.
        document["schedulingProfiles"][0]["plugins"][1]["weight"] = 2
        with (
            Picker("--config-text", yaml.safe_dump(document), env=environment) as picker,
            Envoy(picker) as envoy,
        ):
            for i in range(12):
                envoy.client.post("/v1/completions", json=BODY | {"prompt": str(i)}).raise_for_status()
            assert (
                picker.metrics().value("epp_plugin_zone_picks_total", plugin_name="zones", zone="west") == 12
            )
        assert [len(server.requests) for server in servers] == [0, 12, 0]


def test_the_conformance_example_obeys_the_header_and_reports_who_served():
    config = ROOT / "config/examples/conformance.yaml"
    with (
        ModelServers(hosts=["127.0.0.1", "127.0.0.2"]) as servers,
        Picker("--endpoints", servers.endpoints, "--config-file", config) as picker,
        Envoy(picker, hosts=servers.addresses) as envoy,
    ):

        def send(wanted):
            headers = {"test-epp-endpoint-selection": wanted} if wanted else {}
            return envoy.client.post("/v1/completions", json=BODY, headers=headers)

        for server in [*servers] * 3:
            for wanted in (server.host, server.address):
                response = send(wanted)
                assert servers.served(response) is server
                assert response.headers["x-conformance-test-served-endpoint"] == server.address
        assert send(None).status_code == 200
        assert send("127.0.0.9").status_code == 429
