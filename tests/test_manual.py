"""The manual's links lead somewhere, its configs load, and its commands work."""

import re
import shlex
from argparse import ArgumentParser
from pathlib import Path

import pytest

from epp.cli import COMMANDS, flags, main
from tests.support.chart import helm

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text("utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
}
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)


def blocks(language):
    return [
        (path.stem, text)
        for path, page in PAGES.items()
        for kind, text in FENCED.findall(page)
        if kind == language
    ]


def commands(*start):
    """The arguments of each command in the manual that begins with these words."""
    lines = [(page, line) for page, text in blocks("sh") for line in text.replace("\\\n", " ").splitlines()]
    words = [
        (page, shlex.split(line.replace("$REGISTRY", "localhost"), comments=True)) for page, line in lines
    ]
    found = [pytest.param(w[len(start) :], id=page) for page, w in words if tuple(w[: len(start)]) == start]
    assert found, f"the manual has no `{' '.join(start)}`"
    return found


def anchors(path):
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", PAGES[path]), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(path):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCED.sub("", PAGES[path])):
        name, _, anchor = link.partition("#")
        target = (path.parent / name).resolve() if name else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[ROOT / "README.md"]
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name}" not in readme] == []


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=page)
        for page, text in blocks("yaml")
        # The page on plugins needs its package installed, and has tests of its own.
        if "kind: EndpointPickerConfig" in text and page != "plugins"
    ],
)
def test_configs_load(text, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    assert main(["check-config", str(tmp_path / "config.yaml")]) == 0


class Parsed(BaseException):
    """Stops a command once it has read its own flags, and holds the others."""


@pytest.mark.parametrize("args", commands("epp"))
def test_commands_take_their_flags(args, monkeypatch):
    """Most of them serve for ever, or need a cluster."""
    parse = ArgumentParser.parse_known_args

    def parse_and_stop(*arguments):
        raise Parsed(parse(*arguments)[1])

    monkeypatch.setattr(ArgumentParser, "parse_known_args", parse_and_stop)
    pickers_flags = args
    if args[0] in COMMANDS:
        with pytest.raises(Parsed) as parsed:
            main(args)
        (pickers_flags,) = parsed.value.args
        assert args[0] in ("proxy", "doctor") or not pickers_flags
    assert flags.parse(pickers_flags, {}).warnings == ()


@pytest.mark.parametrize(
    "args", [each for each in commands("epp", "simulate") if "--trace" not in each.values[0]]
)
def test_simulations_run(args, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main(["simulate", *args, "--requests=40", "--json"]) == 0


@pytest.mark.parametrize("args", commands("helm", "install"))
def test_charts_render(args, tmp_path, monkeypatch):
    yours = tmp_path / "your-values.yaml"
    yours.write_text("inferencePool: {modelServers: {matchLabels: {app: vllm}}}")
    monkeypatch.chdir(ROOT)
    assert (
        "kind: Deployment" in helm("template", *(str(yours) if a == yours.name else a for a in args)).stdout
    )


def test_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    named = {
        name
        for page in PAGES.values()
        for name in re.findall(r"(?:`|^)make ([\w-]+)", FENCED.sub(r"\2", page), re.M)
    }
    assert named - set(targets) == set()
