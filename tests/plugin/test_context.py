"""What a plugin's context offers: its name, notes, other plugins, shared objects and metrics."""

import ast
import math
from dataclasses import fields
from pathlib import Path

import pytest

import epp.plugins
from epp.plugin import Context, Filter, Observer, Scorer
from epp.plugin.context import registry
from epp.plugin.metrics import MAX_SERIES, Counter, PluginMetric
from epp.testkit import Pool, SetupError, config


def entry(name):
    return {"type": "probe", "name": name}


@pytest.fixture
def pool_of(monkeypatch):
    """Builds a pool of probes. Each keeps what `construct(context)` returned as `made`."""

    def pool_of(construct, *others, names=("a",)):
        class Probe(Observer):
            def __init__(self, context):
                self.context, self.made = context, construct(context)

        monkeypatch.setitem(registry, "probe", Probe)
        return Pool(config(*map(entry, names), "queue-scorer", *others))

    return pool_of


def test_a_plugin_knows_its_name_and_the_names_of_plugins_that_are_not_built_yet(pool_of):
    pool = pool_of(lambda context: (context.name, context.declared("probe", "queue-scorer")), names="ab")
    assert pool.plugin("a").made == ("a", ["a", "b", "queue-scorer"])
    assert pool.plugin("b").context.declared("decode-filter") == []


def test_a_warning_is_a_note_at_start_up_and_a_log_line_afterwards(pool_of, caplog):
    pool = pool_of(lambda context: (context.warn("is slow"), context.warn("is too low", "limit")))
    notes = ("config:5: plugins[0]: is slow", "config:5: plugins[0].parameters.limit: is too low")
    assert (pool.notes, caplog.messages) == (notes, [])
    pool.plugin("a").context.warn("has gone stale")
    assert (pool.notes, caplog.messages) == (notes, ["plugin a: has gone stale"])


def test_another_plugin_is_found_by_name_and_checked_for_its_role(pool_of):
    pool = pool_of(lambda context: context.plugin("queue-scorer", Scorer))
    assert pool.plugin("a").made is pool.plugin("queue-scorer")
    with pytest.raises(SetupError, match="'queue-scorer' is not a plugin with the role Filter"):
        pool_of(lambda context: context.plugin("queue-scorer", Filter))
    with pytest.raises(SetupError, match="no plugin is named 'queue-scorrer'; did you mean 'queue-scorer'"):
        pool_of(lambda context: context.plugin("queue-scorrer", Scorer))


def test_a_shared_object_lasts_while_some_config_asks_for_it(pool_of):
    pool = pool_of(lambda context: context.shared("key", list), names="ab")
    first = pool.plugin("a").made
    assert pool.plugin("b").made is first
    pool.reload(config(entry("c")))
    with pytest.raises(SetupError):
        pool.reload(config("no-such-type"))
    pool.reload(config(entry("d")))
    assert pool.plugin("d").made is first
    pool.reload(config("queue-scorer"))
    pool.reload(config(entry("d")))
    assert pool.plugin("d").made is not first


def hits(context):
    return context.counter("hits_total", "Hits.", ["kind", "zone"])


def series(pool):
    (named,) = pool._router.policy.with_role(PluginMetric)
    return named.plugin.values


def test_plugins_that_declare_one_counter_each_have_their_own_series(pool_of):
    pool = pool_of(hits, names="ab")
    pool.plugin("a").made.inc(kind="x", zone=1)
    pool.plugin("a").made.inc(2.5, zone=1, kind="x")
    pool.plugin("b").made.inc(kind="x", zone=1)
    assert series(pool) == {("a", "x", "1"): 3.5, ("b", "x", "1"): 1}


def test_a_counter_with_no_labels_starts_at_zero(pool_of):
    assert series(pool_of(lambda context: context.counter("hits_total", "Hits."))) == {("a",): 0}


def test_a_gauge_is_set_and_removed(pool_of):
    pool = pool_of(lambda context: context.gauge("depth", "Depth.", ["pod"]))
    gauge = pool.plugin("a").made
    for value, pod in [(5, "p"), (-2, "p"), (7, "q")]:
        gauge.set(value, pod=pod)
    gauge.remove(pod="q")
    assert series(pool) == {("a", "p"): -2}
    for pod in range(MAX_SERIES):
        gauge.set(1, pod=pod)
    gauge.remove(pod="never set")
    assert series(pool)["a", "other"] == 1


def test_a_reload_keeps_the_series_of_the_plugins_that_stay(pool_of):
    pool = pool_of(lambda context: context.counter("hits_total", "Hits."), names="ab")
    pool.plugin("a").made.inc(3)
    pool.plugin("b").made.inc(4)
    with pytest.raises(SetupError):
        pool.reload(config(entry("c"), "no-such-type"))
    assert series(pool) == {("a",): 3, ("b",): 4}

    def refuse(resolved):
        raise SetupError("needs a restart")

    with pytest.raises(SetupError):
        pool._configured.reload(config(entry("c")), refuse)
    assert series(pool) == {("a",): 3, ("b",): 4}
    pool.reload(config(entry("a"), entry("c")))
    pool.plugin("a").made.inc()
    assert series(pool) == {("a",): 4, ("c",): 0}


def test_series_are_bounded_and_no_count_is_lost(pool_of):
    pool = pool_of(hits)
    counter = pool.plugin("a").made
    for zone in ["x" * 257, "a\nb", "\ud800", *range(MAX_SERIES + 9)]:
        counter.inc(kind="k", zone=zone)
    assert (len(series(pool)), series(pool)["a", "k", "other"]) == (MAX_SERIES, 3 + 10)
    for kind in range(3 * MAX_SERIES):
        counter.inc(kind=kind, zone=0)
    counter.inc(kind="k", zone=0)
    assert len(series(pool)) == 2 * MAX_SERIES + 1
    assert (series(pool)["a", "other", "other"], series(pool)["a", "k", "0"]) == (2 * MAX_SERIES, 2)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda c: c.counter("hits", ""), "must end in _total"),
        (lambda c: c.gauge("hits_total", ""), "a gauge's must not"),
        (lambda c: c.gauge("my-depth", ""), "cannot name a metric"),
        (lambda c: c.gauge("depth", "", ["Pod"]), "cannot name a metric or a label"),
        (lambda c: c.gauge("depth", "", "pod"), "must be a list"),
        (lambda c: c.gauge("depth", "", ["pod", "pod"]), "is taken"),
        (lambda c: c.gauge("depth", "", ["plugin_name"]), "is taken"),
        (lambda c: c.counter("faults_total", ""), "is taken"),
        (
            lambda c: (c.gauge("depth", ""), c.gauge("depth", "", ["pod"])),
            "already declared with other labels",
        ),
    ],
)
def test_a_metric_that_prometheus_could_not_take_stops_start_up(construct, message, pool_of):
    with pytest.raises(SetupError, match=message):
        pool_of(construct)


def test_a_metric_cannot_be_declared_after_start_up(pool_of):
    with pytest.raises(ValueError, match="declare it in the constructor"):
        hits(pool_of(lambda context: None).plugin("a").context)


@pytest.mark.parametrize(
    ("amount", "labels"), [(-1, {"a": 1}), (math.nan, {"a": 1}), (1, {}), (1, {"a": 1, "b": 2})]
)
def test_a_wrong_increase_raises_and_counts_nothing(amount, labels):
    metric = PluginMetric("hits_total", "counter", "", ("a",))
    with pytest.raises(ValueError, match="hits_total"):
        Counter(metric, "p").inc(amount, **labels)
    assert not metric.values


def test_no_built_in_plugin_uses_the_private_part_of_its_context():
    """import-linter holds what the built-in plugins import, but cannot see attributes."""
    private = {field.name for field in fields(Context)} | vars(Context).keys()
    private = {name for name in private if name.startswith("_") and not name.startswith("__")}
    assert "_state" in private
    uses = [
        f"{path.name}:{node.lineno}"
        for path in Path(epp.plugins.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    ]
    assert uses == []
