"""Counters and gauges that plugins declare through their context. `/metrics` reads them at each scrape."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

PREFIX = "epp_plugin_"
MAX_SERIES = 1000
"""Bounds each metric, since label values may come from clients. In further series the last label is `other`,
and past twice as many, every label is."""
_MAX_VALUE_LENGTH = 256
_NAME = re.compile(r"[a-z][a-z0-9_]*")
_TAKEN = {"faults", "faults_total"}


@dataclass(slots=True, eq=False)
class PluginMetric:
    """One metric and its series. Plugins that declare the same name share it, each with its own `plugin_name`."""

    name: str
    kind: str
    help: str
    labels: Sequence[str]
    values: dict[tuple[str, ...], float] = field(default_factory=dict)
    """By the plugin's name, then the values of `labels`."""

    def __post_init__(self) -> None:
        for name in (self.name, *self.labels):
            if not _NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot name a metric or a label; use lower case, digits and _")
        if self.name in _TAKEN or len({"plugin_name", *self.labels}) <= len(self.labels):
            raise ValueError(f"the metric {self.name!r} uses a name or a label that is taken; rename it")
        if self.name.endswith("_total") != (self.kind == "counter"):
            raise ValueError(f"{self.name!r}: a counter's name must end in _total, and a gauge's must not")


class _Handle:
    """One plugin's access to a metric."""

    def __init__(self, metric: PluginMetric, plugin_name: str) -> None:
        self._metric = metric
        self._plugin_name = plugin_name

    def _key(self, labels: Mapping[str, object]) -> tuple[str, ...]:
        metric = self._metric
        if labels.keys() != set(metric.labels):
            raise ValueError(f"{metric.name} takes the labels {list(metric.labels)}, not {list(labels)}")
        values = [str(labels[name]) for name in metric.labels]
        return self._plugin_name, *(
            value if len(value) <= _MAX_VALUE_LENGTH and value.isprintable() else "other" for value in values
        )

    def _bounded_key(self, labels: Mapping[str, object]) -> tuple[str, ...]:
        key, series = self._key(labels), self._metric.values
        if not labels or key in series or len(series) < MAX_SERIES:
            return key
        if (key := (*key[:-1], "other")) in series or len(series) < 2 * MAX_SERIES:
            return key
        return self._plugin_name, *["other"] * len(labels)


class Counter(_Handle):
    """A count that only grows. `context.counter` makes one."""

    def __init__(self, metric: PluginMetric, plugin_name: str) -> None:
        super().__init__(metric, plugin_name)
        if not metric.labels:
            # Prometheus does not see the first increase of a series that begins above zero.
            self.inc(0)

    def inc(self, amount: float = 1, /, **labels: object) -> None:
        if not amount >= 0:
            raise ValueError(f"the counter {self._metric.name} cannot grow by {amount}")
        key, values = self._bounded_key(labels), self._metric.values
        values[key] = values.get(key, 0.0) + float(amount)


class Gauge(_Handle):
    """A value that can go up and down. `context.gauge` makes one."""

    def set(self, value: float, /, **labels: object) -> None:
        self._metric.values[self._bounded_key(labels)] = float(value)

    def remove(self, **labels: object) -> None:
        """Drops one series, such as that of an endpoint that has left."""
        self._metric.values.pop(self._key(labels), None)


def drop_unowned_series(shared: Collection[object]) -> None:
    """Drops the series of plugins that a reload has removed or renamed, or that a refused config declared."""
    owners = {(handle._metric, handle._plugin_name) for handle in shared if isinstance(handle, _Handle)}
    for metric in shared:
        if isinstance(metric, PluginMetric):
            for key in [key for key in metric.values if (metric, key[0]) not in owners]:
                del metric.values[key]
