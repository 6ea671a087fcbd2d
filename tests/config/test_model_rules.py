"""Aliases, canary weights and priorities in the config file."""

from collections import Counter
from random import Random

import pytest

from epp.cli import main
from epp.config import build_router
from epp.config.options import Settings
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.model_rules import ModelRules, Rule
from epp.core.types import Request

HEAD = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\n"
RULES = f"""{HEAD}models:
  - name: chat
    targets: [{{name: old, weight: 90}}, {{name: new, weight: 10}}, {{name: next, weight: 0}}]
  - {{name: bulk, priority: -1}}
objectives:
  - {{name: batch, priority: -5}}
"""


def configured(text, **flags):
    return build_router(
        Datastore(), lambda: 0.0, Random(1), text, source="c.yaml", settings=Settings(**flags)
    )


def resolved(picker, model, objective="", seed=0):
    request = Request(api="chat", model=model, objective=objective)
    picker.router.store.models.resolve(request, Random(seed))
    return request.target_model, request.priority


@pytest.mark.parametrize(
    "flags",
    [
        {"endpoints": "127.0.0.1:1"},
        {"endpoints": "127.0.0.1:1", "pool_name": "named-for-metrics"},
        {"endpoint_selector": "app=vllm", "pool_name": "from-the-pod"},
    ],
)
def test_rules_work_in_every_mode_with_no_inference_pool(flags):
    picker = configured(RULES, **flags)
    shares = Counter(resolved(picker, "chat", seed=seed)[0] for seed in range(1000))
    assert shares.keys() == {"old", "new"} and 70 < shares["new"] < 130
    assert resolved(picker, "bulk") == ("bulk", -1)
    assert resolved(picker, "bulk", "batch") == ("bulk", -5)
    assert resolved(picker, "other", "unknown") == ("other", 0)
    assert picker.config.notes == ()


def test_rules_work_with_file_discovery():
    file = "plugins: [{type: file-discovery, parameters: {path: e}}]\n"
    picker = configured(
        f"{RULES}{file}dataLayer: {{discovery: {{pluginRef: file-discovery}}}}", pool_name="p"
    )
    assert resolved(picker, "bulk") == ("bulk", -1)


def test_with_an_inference_pool_they_say_so_and_leave_its_rules_alone():
    picker = configured(RULES, pool_name="pool")
    picker.router.store.models.set_inference_models([Rule("object", "bulk", priority=1)])
    for _ in range(2):
        assert resolved(picker, "bulk", "batch") == ("bulk", 1)
        (note,) = picker.config.notes
        assert "no effect with an InferencePool; create InferenceModel" in note
        picker.reload(RULES)


def test_a_reload_replaces_the_rules_and_a_bad_one_keeps_them():
    picker = configured(RULES)
    with pytest.raises(SetupError):
        picker.reload(RULES.replace("priority: -1", "priority: low"))
    assert resolved(picker, "bulk") == ("bulk", -1)
    picker.reload(RULES.replace("weight: 90", "weight: 0"))
    assert resolved(picker, "chat") == ("new", 0)
    picker.reload(None)
    assert resolved(picker, "chat", "batch") == ("chat", 0)


def test_a_config_of_rules_alone_keeps_the_built_in_policy():
    assert configured(RULES).config.plugins == configured(None).config.plugins
    own = configured(RULES + "plugins: [{type: queue-scorer}]").config.plugins
    assert "cost-scorer" not in [plugin.type for plugin in own]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("name: bulk", "name: chat", r":6: models\[1\]: 'chat' is listed twice"),
        (", weight: 10", "", r":5: models\[0\].targets: give every target a weight"),
        ("90}, {name: new, weight: 10", "0", ":5: .*every weight is 0"),
        ("weight: 10", "weight: -1", ":5: .*weight: should be greater than or equal to 0"),
        ("targets", "target", ":5: .*did you mean 'targets'"),
        (", priority: -5", "", r":8: objectives\[0\].priority: is required"),
    ],
)
def test_a_bad_rule_is_explained_at_its_line(old, new, complaint):
    with pytest.raises(SetupError, match=f"^c.yaml{complaint}"):
        configured(RULES.replace(old, new))


def test_a_rule_with_no_effect_says_so():
    text = HEAD + "models: [{name: idle}]\nobjectives: [{name: gold, priority: 5}]\n"
    idle, gold = configured(text).config.notes
    assert "'idle' has no effect on routing; give it targets" in idle
    assert gold.startswith("c.yaml:4: objectives[0].priority: has no effect") and "flowControl" in gold
    assert configured(text + "featureGates: [flowControl]").config.notes == (idle,)


def test_check_config_shows_the_rules(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(RULES)
    assert main(["check-config", str(tmp_path / "c.yaml")]) == 0
    shown = capsys.readouterr().out
    assert "chat -> old (weight 90), new (weight 10)" in shown and "batch; priority -5" in shown


def test_an_unknown_objective_is_noted_once_and_a_flood_of_them_is_bounded(caplog):
    rules = ModelRules()
    rules.set_objectives({"batch": -1})
    for name in ("", "batch", "btach", "btach", *(f"{number:x<9000}" for number in range(500))):
        rules.resolve(Request(objective=name), Random(1))
    noted = [record.objective for record in caplog.records]
    assert (noted[:2], len(noted)) == (["btach", "0".ljust(128, "x")], 100)
