"""What plugins put on the page, on purpose or through the roles that telemetry reads."""

import math
import subprocess

import pytest

from epp.core.roles import CacheMatch
from epp.plugin import Context, Scores, register
from epp.testkit import config
from epp.tools.testbed.fetch import tool
from tests.telemetry.test_metrics import Rig


@register("test-counting-scorer")
class CountingScorer:
    def __init__(self, context: Context):
        self.scored = context.counter("scored_total", "Requests that\nwere \\ scored.", ["model"])
        self.candidates = context.gauge("candidates", "Endpoints in the last call.")
        context.counter("pd_decisions_total", "Not the split handler's counter.")

    def score(self, request, endpoints):
        self.scored.inc(model=request.model)
        self.candidates.set(len(endpoints))
        return [0.0] * len(endpoints)


def test_a_plugins_metrics_are_exported_until_it_leaves_the_config():
    rig, model = Rig(), 'a"} 1\\'
    text = config(*({"name": name, "type": "test-counting-scorer"} for name in ("one", "two")))
    for _ in range(2):
        rig.configured.reload(text)
        rig.serve(model)
    page = rig.page()
    assert [(sample.labels, sample.value) for sample in page.find("epp_plugin_scored_total")] == [
        ({"model": model, "plugin_name": name}, 2) for name in ("one", "two")
    ]
    assert page.value("epp_plugin_candidates", plugin_name="one") == 2
    assert page.value("epp_plugin_pd_decisions_total") == 0
    assert "# HELP epp_plugin_scored_total Requests that\\nwere \\\\ scored.\n" in page.text
    done = subprocess.run(
        [tool("promtool"), "check", "metrics"], input=page.text, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    rig.configured.reload(config("queue-scorer"))
    assert "epp_plugin_scored_total" not in rig.page().names


@register("test-invalid-index")
class InvalidIndex:
    match = blocks = facts = None

    def score(self, request, endpoints):
        return Scores([0.0] * len(endpoints), facts=self.facts)

    def cache_match(self, request, endpoint):
        return self.match

    def cache_blocks(self):
        return self.blocks


@pytest.mark.parametrize(
    ("field", "value", "point"),
    [
        ("match", "half", "CacheIndex"),
        ("match", CacheMatch({}, 10, math.nan), "CacheIndex"),
        ("match", CacheMatch({}, "10", 0.5), "CacheIndex"),
        ("match", CacheMatch({}, 10**400, 0.5), "CacheIndex"),
        ("match", CacheMatch({}, -1, 0.5), "CacheIndex"),
        ("blocks", "many", "CacheIndex"),
        ("blocks", math.inf, "CacheIndex"),
        ("facts", {"cached_tokens": []}, "Scorer"),
        ("facts", {"cached_tokens": [math.nan] * 2}, "Scorer"),
        ("facts", {"cached_tokens": ["1"] * 2}, "Scorer"),
        ("facts", ["cached_tokens"], "Scorer"),
    ],
)
def test_an_invalid_answer_is_the_plugins_fault_and_spoils_no_other_metric(monkeypatch, field, value, point):
    monkeypatch.setattr(InvalidIndex, "blocks", 3)
    monkeypatch.setattr(InvalidIndex, field, value)
    rig = Rig()
    rig.configured.reload(config("test-invalid-index"))
    rig.serve()
    page = rig.page()
    assert page.value("inference_objective_request_duration_seconds_count") == 1
    assert page.value("inference_extension_prefix_indexer_size") == (0 if field == "blocks" else 3)
    assert page.value("inference_extension_prefix_indexer_hit_ratio_count") is None
    # A fault while one page is rendered shows on the next.
    faults = [sample.labels for sample in rig.page().find("epp_plugin_faults_total") if sample.value]
    assert [(f["plugin_name"], f["extension_point"]) for f in faults] == [("test-invalid-index", point)]
