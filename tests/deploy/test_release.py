"""The steps of a release that need no registry and no container engine, run on a copy of what they read."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from epp import __version__
from epp.tools.testbed.fetch import tool
from tests.support.chart import SELECTED, Manifest, helm

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / ".github/release/release.sh"


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "charts", tmp_path / "charts")
    (tmp_path / "src/epp").mkdir(parents=True)
    for file in ("src/epp/__init__.py", "CHANGELOG.md"):
        shutil.copy(ROOT / file, tmp_path / file)
    return tmp_path


def release(checkout, step, **variables):
    env = {"PATH": f"{tool('helm').parent}{os.pathsep}{os.environ['PATH']}", "HOME": str(checkout)}
    env |= {"TAG": f"v{__version__}", "REGISTRY": "localhost:5000/team"} | variables
    return subprocess.run([SCRIPT, step], cwd=checkout, env=env, capture_output=True, text=True)


def test_the_workflow_runs_every_step_in_the_scripts_order():
    steps = re.findall(r"^  ([a-z-]+)\)$", SCRIPT.read_text(), re.MULTILINE)
    workflow = (ROOT / ".github/workflows/release.yaml").read_text()
    assert re.findall(r"release\.sh (\S+)", workflow.partition("publish:")[2]) == steps != []


def test_the_notes_are_the_versions_part_of_the_changelog(checkout):
    assert release(checkout, "check").stderr == ""
    changelog = checkout / "CHANGELOG.md"
    changelog.write_text(f"## Unreleased\nlater\n## {__version__}\n### Fixed\nthis\n## 0.0.1\nearlier\n")
    assert release(checkout, "check").returncode == 0
    assert (checkout / "dist/notes.md").read_text() == "### Fixed\nthis\n"
    changelog.write_text("## Unreleased\nlater\n")
    assert "CHANGELOG.md has nothing under" in release(checkout, "check").stderr


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"TAG": "v99.0.0"}, "set __version__ to 99.0.0"),
        ({"TAG": "v1"}, "v1.2.3"),
        ({"REGISTRY": ""}, "REGISTRY"),
    ],
)
def test_a_wrong_tag_or_registry_stops_the_release(checkout, variables, complaint):
    result = release(checkout, "check", **variables)
    assert result.returncode == 1 and complaint in result.stderr


def test_the_packaged_chart_names_the_released_image_unless_told_otherwise(checkout):
    assert release(checkout, "chart").returncode == 0

    def image(values):
        chart = checkout / f"dist/epp-{__version__}.tgz"
        return Manifest(helm("template", "pool", chart, values=SELECTED | values).stdout).picker["image"]

    assert image({}) == f"localhost:5000/team/epp:{__version__}"
    assert image({"global.imageRegistry": "mirror.example"}) == f"mirror.example/epp:{__version__}"
    assert image({"ext.image.repository": "team/picker"}) == f"team/picker:{__version__}"
