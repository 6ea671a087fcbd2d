from random import Random

import pytest

from epp import config
from epp.config.resolved import ScrapeSettings
from epp.plugin import Context
from epp.plugin.context import registry

HEAD = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\n"


class OwnPredictor:
    score = predict = speed = lambda self, *arguments: None


def only(*plugins, more=""):
    refs = ", ".join(f"{{pluginRef: {name}}}" for name in plugins)
    types = ", ".join(f"{{type: {name}}}" for name in plugins)
    return f"{HEAD}{more}plugins: [{types}]\nschedulingProfiles: [{{name: default, plugins: [{refs}]}}]\n"


@pytest.mark.parametrize(
    ("text", "flag", "interval"),
    [
        (None, 0, 0.25),
        (None, 0.05, 0.05),
        (only("cost-scorer"), 0, 0.25),
        (only("own-predictor"), 0, 0.25),
        (only("random-picker"), 0, 0.05),
        (only("cost-scorer", "queue-scorer"), 0, 0.05),
        (only("cost-scorer", more="featureGates: [flowControl]\n"), 0, 0.05),
        (only("queue-scorer"), 2, 2),
    ],
)
def test_only_a_policy_that_goes_by_its_own_bookings_scrapes_less(text, flag, interval, monkeypatch):
    monkeypatch.setitem(registry, "own-predictor", OwnPredictor)
    context = Context(lambda: 0, Random(0))
    assert (
        config.build(text, "test", context, scrape=ScrapeSettings(interval=flag)).scrape.interval == interval
    )
