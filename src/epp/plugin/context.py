"""What a plugin's constructor is given: its parameters and its context. Also the registry of plugin types."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from random import Random
from typing import Annotated, Any, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, WithJsonSchema
from pydantic.alias_generators import to_camel

from epp.core.types import Clock
from epp.plugin.metrics import Counter, Gauge, PluginMetric, drop_unowned_series
from epp.plugin.units import parse_duration

log = logging.getLogger(__name__)

T = TypeVar("T")


class Params(BaseModel):
    """A plugin's `parameters`. The field `max_queue` is written `maxQueue` in a config."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
    )


Duration = Annotated[
    float,
    BeforeValidator(lambda value: parse_duration(str(value))),
    PlainSerializer(lambda seconds: f"{seconds:.9f}".rstrip("0").rstrip(".") + "s"),
    WithJsonSchema({"type": "string"}),
]
"""A parameter that is written as in `200ms`, and read as seconds."""


class SharedState:
    """The objects behind `Context.shared`, which outlive the plugins of any one config."""

    def __init__(self) -> None:
        self.objects: dict[Hashable, Any] = {}
        self.owners: dict[Hashable, str] = {}
        """For each key that the present config uses, the first plugin that asked for it."""
        self._depth = 0

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        """Wraps the building of a config. Drops what it did not ask for, or undoes it all if it fails."""
        objects, owners, self.owners = dict(self.objects), self.owners, {}
        self._depth += 1
        try:
            yield
            self.objects = {key: value for key, value in self.objects.items() if key in self.owners}
        except Exception:
            self.objects, self.owners = objects, owners
            raise
        finally:
            self._depth -= 1
            # Dropping series cannot be undone, so it waits until the outermost call has settled the result.
            if not self._depth:
                drop_unowned_series(self.objects.values())


@dataclass(slots=True)
class Context:
    """What a plugin is given. Use this clock and this generator, so that one seed gives one simulation."""

    clock: Clock
    rng: Random
    staleness: float = 2.0
    """The threshold to pass to `Metrics.fresh`."""
    profiles: Sequence[str] = ()
    """The names of the config's profiles."""
    plugins: dict[str, object] = field(default_factory=dict)
    """The config's plugins by name. In a constructor, asking for one builds it first."""
    name: str = ""
    """This plugin's name in the config. Put it in a key of `shared` to keep state of your own over reloads."""
    flow_control: bool = False
    """Whether the config queues requests while the pool is saturated."""
    # The rest is the loader's, and no part of the plugin API.
    _state: SharedState = field(default_factory=SharedState)
    _types: Callable[[], Mapping[str, str]] = dict
    _warn: Callable[[str, str], None] = lambda text, parameter: None
    _check: Callable[[str, object, Any], None] = lambda name, plugin, role: None
    _constructed: bool = False
    _emits_scores: bool = False

    def plugin(self, name: str, role: Callable[..., T], what: str = "") -> T:
        """Another plugin of the config, which must have the role. `what` describes the role in the error."""
        plugin = self.plugins[name]
        if not isinstance(plugin, cast(type[T], role)):
            raise ValueError(f"{name!r} is not {what or f'a plugin with the role {role.__name__}'}")
        if not self._constructed:
            self._check(name, plugin, role)
        return plugin

    def declared(self, *types: str) -> list[str]:
        """The names of the config's plugins of these types, whether or not they have been built yet."""
        return [name for name, type_name in self._types().items() if type_name in types]

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """The one object under `key`, for all plugins that ask. If it is an `Observer`, it gets its events."""
        self._state.owners.setdefault(key, self.name)
        if key not in self._state.objects:
            self._state.objects[key] = make()
        value: T = self._state.objects[key]
        return value

    def warn(self, text: str, parameter: str = "") -> None:
        """Adds a note to the start-up log and to `epp check-config`, at this plugin or at one `parameter`.

        Once the constructor has returned, it logs a warning instead.
        """
        if self._constructed:
            log.warning("plugin %s: %s", self.name, f"{parameter}: {text}" if parameter else text)
        else:
            self._warn(text, parameter)

    def counter(self, name: str, help: str, labels: Sequence[str] = ()) -> Counter:
        """Declares a counter, exported as `epp_plugin_<name>`. It keeps its values over a reload."""
        metric = self._metric(name, "counter", help, labels)
        return self.shared((Counter, metric, self.name), lambda: Counter(metric, self.name))

    def gauge(self, name: str, help: str, labels: Sequence[str] = ()) -> Gauge:
        """Declares a gauge, exported as `epp_plugin_<name>`. It keeps its values over a reload."""
        metric = self._metric(name, "gauge", help, labels)
        return self.shared((Gauge, metric, self.name), lambda: Gauge(metric, self.name))

    def _metric(self, name: str, kind: str, help: str, labels: Sequence[str]) -> PluginMetric:
        if self._constructed:
            raise ValueError(f"the metric {name!r} would never be exported; declare it in the constructor")
        if isinstance(labels, str):
            raise ValueError(f"the labels of {name!r} must be a list, such as [{labels!r}]")
        new = PluginMetric(name, kind, help, tuple(labels))
        metric = self.shared((PluginMetric, name, new.labels), lambda: new)
        for other in map(self._state.objects.get, self._state.owners):
            if isinstance(other, PluginMetric) and other.name == name and other is not metric:
                raise ValueError(f"the metric {name!r} is already declared with other labels")
        return metric


registry: dict[str, type] = {}


def register(type_name: str) -> Callable[[type[T]], type[T]]:
    """Makes a class available to configs as `type: <type_name>`."""

    def decorate(cls: type[T]) -> type[T]:
        if registry.setdefault(type_name, cls) is not cls:
            raise ValueError(f"plugin type {type_name!r} is taken by {registry[type_name].__module__}")
        return cls

    return decorate


def available_types() -> Mapping[str, Callable[[], type]]:
    """A loader for every plugin type. A third party's code is imported only when a config names it."""
    installed = {point.name: point.load for point in entry_points(group="epp.plugins")}
    return installed | {name: (lambda cls=cls: cls) for name, cls in registry.items()}
