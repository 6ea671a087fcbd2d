"""Whatever a release offered is still there."""

import re
import sys

import pytest

from epp.tools.testbed.fetch import CHECKOUT
from tests.released.shapes import json_keys, metric_series, schema_fields
from tests.released.surface import RELEASES, missing, read_surface, released_facts

AREAS = [
    "admin",
    "bench",
    "command",
    "config",
    "doctor",
    "environment",
    "flag",
    "helm",
    "metric",
    "plugin",
    "plugin-type",
    "simulate",
]


@pytest.fixture(scope="module")
def today(cluster, tmp_path_factory):
    listed = "\n".join(fact for release in RELEASES for fact in released_facts(release))
    words = re.findall(r"^(?:flag: epp --|environment: )(\S+)", listed, re.M)
    return read_surface(CHECKOUT, sys.executable, cluster, tmp_path_factory.mktemp("surface"), set(words))


@pytest.mark.parametrize("area", AREAS)
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_nothing_that_was_released_is_gone(today, release, area):
    released = [fact for fact in released_facts(release) if fact.startswith(f"{area}: ")]
    assert released
    gone = missing(released, today)
    assert not gone, f"true of {release.name}, and no longer:\n" + "\n".join(gone)


def test_every_released_fact_is_in_an_area_that_is_checked():
    assert {fact.partition(":")[0] for release in RELEASES for fact in released_facts(release)} == set(AREAS)


@pytest.mark.parametrize(
    ("change", "gone"),
    [
        ({"properties": {"a": {"enum": [1, 2, 3]}, "b": {"default": 5}, "new": {}}, "required": []}, []),
        ({"properties": {"a": {"enum": [1]}, "b": {"default": 5}}}, [".a may be 2"]),
        ({"properties": {"a": {"enum": [1, 2]}, "b": {"default": 6}}}, [".b; optional; default 5"]),
        ({"properties": {"a": {"enum": [1, 2]}}}, [".b; optional; default 5"]),
        ({"required": ["a", "b"]}, [".b; optional; default 5"]),
    ],
)
def test_a_schema_may_gain_and_may_not_lose(change, gone):
    schema = {"properties": {"a": {"enum": [1, 2]}, "b": {"default": 5}}, "required": ["a"]}
    assert missing(schema_fields(schema), schema_fields(schema | change)) == gone


def test_a_nested_key_and_the_format_version_are_facts():
    released = sorted(json_keys({"version": 1, "rows": [{"a": 1}, {"b": None}]}))
    assert missing(released, json_keys({"version": 2, "rows": [{"a": 1, "c": 2}]})) == [
        ".rows[].b",
        "version 1",
    ]


def test_a_metric_is_its_name_type_and_labels():
    page = '# TYPE a_total counter\na_total{y="1",x="2"} 1\n# TYPE b histogram\nb_bucket{le="+Inf"} 1\n'
    assert list(metric_series(page)) == ["a_total counter {x,y}", "b histogram {}; buckets +Inf"]
