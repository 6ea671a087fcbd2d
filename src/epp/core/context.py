"""What a plugin's constructor is given: its parameters and its context. Also the registry of plugin types."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from random import Random
from typing import Annotated, Any, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, WithJsonSchema
from pydantic.alias_generators import to_camel

from epp.core.plugin_metrics import Counter, Gauge, PluginMetric
from epp.core.types import Clock
from epp.core.units import parse_duration

T = TypeVar("T")


class Params(BaseModel):
    """A plugin's `parameters`. The field `max_queue` is written `maxQueue` in a config."""

    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, extra="forbid", frozen=True, allow_inf_nan=False
    )


Duration = Annotated[
    float,
    BeforeValidator(lambda value: parse_duration(str(value))),
    PlainSerializer(lambda seconds: f"{seconds:g}s"),
    WithJsonSchema({"type": "string"}),
]
"""A parameter that is written as in `200ms`, and read as seconds."""


class SharedState:
    """The objects behind `Context.shared`, which outlive the plugins of any one config."""

    def __init__(self) -> None:
        self.objects: dict[Hashable, Any] = {}
        self.owners: dict[Hashable, str] = {}
        """For each key that the present config uses, the first plugin that asked for it."""

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        """Wraps the building of a config. Drops what it did not ask for, or undoes it all if it fails."""
        objects, owners, self.owners = dict(self.objects), self.owners, {}
        try:
            yield
        except Exception:
            self.objects, self.owners = objects, owners
            raise
        self.objects = {key: value for key, value in self.objects.items() if key in self.owners}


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
    _state: SharedState = field(default_factory=SharedState)
    _type_of: Callable[[], Mapping[str, str]] = dict
    _warn: Callable[[str, str], None] = lambda text, parameter: None

    def plugin(self, name: str, role: Callable[..., T], what: str = "") -> T:
        """Another plugin of the config, which must have the role. `what` describes the role in the error."""
        plugin = self.plugins[name]
        if not isinstance(plugin, cast(type[T], role)):
            raise ValueError(f"{name!r} is not {what or f'a plugin with the role {role.__name__}'}")
        return plugin

    def declared(self, *types: str) -> list[str]:
        """The names of the config's plugins of these types, whether or not they have been built yet."""
        return [name for name, type_name in self._type_of().items() if type_name in types]

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """The one object under `key`, for all plugins that ask. If it is an `Observer`, it gets its events."""
        self._state.owners.setdefault(key, self.name)
        if key not in self._state.objects:
            self._state.objects[key] = make()
        value: T = self._state.objects[key]
        return value

    def warn(self, text: str, parameter: str = "") -> None:
        """Adds a note to the start-up log and to `epp check-config`, at this plugin or at one `parameter`."""
        self._warn(text, parameter)

    def counter(self, name: str, help: str, labels: Sequence[str] = ()) -> Counter:
        """A counter, exported as `epp_plugin_<name>`. It keeps its values over a reload."""
        return Counter(self._metric(PluginMetric(name, "counter", help, tuple(labels))), self.name)

    def gauge(self, name: str, help: str, labels: Sequence[str] = ()) -> Gauge:
        """A gauge, exported as `epp_plugin_<name>`."""
        return Gauge(self._metric(PluginMetric(name, "gauge", help, tuple(labels))), self.name)

    def _metric(self, new: PluginMetric) -> PluginMetric:
        metric = self.shared((PluginMetric, new.name, new.labels), lambda: new)
        for other in map(self._state.objects.get, self._state.owners):
            if isinstance(other, PluginMetric) and other.name == metric.name and other is not metric:
                raise ValueError(f"the metric {metric.name!r} is already declared with other labels")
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
