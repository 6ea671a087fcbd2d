"""A config's plugins, arranged by role: the part of a router that a reload replaces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from epp.core.events import Observer
from epp.core.guard import Named
from epp.core.roles import Admitter, SaturationDetector
from epp.core.scheduler import Scheduler

T = TypeVar("T")


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Policy:
    scheduler: Scheduler
    detector: Named[SaturationDetector]
    observers: Sequence[Named[Observer]] = ()
    admitters: Sequence[Named[Admitter]] = ()
    plugins: Sequence[Named[object]] = ()
    """Every declared plugin."""
    shared: Sequence[Named[object]] = ()
    """What plugins keep in `context.shared`, each under the name of the first plugin that asked for it."""
    arrival_admitters: list[Named[Admitter]] = field(default_factory=list, init=False)
    """Those that are also asked before a request queues."""
    _by_role: dict[object, list[Named[Any]]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.arrival_admitters.extend(
            a for a in self.admitters if getattr(a.plugin, "admits_on_arrival", False)
        )

    def with_role(self, role: Callable[..., T]) -> Sequence[Named[T]]:
        """The plugins and shared objects that have a role."""
        if role not in self._by_role:
            everything = {id(named.plugin): named for named in (*self.shared, *self.plugins)}.values()
            self._by_role[role] = [
                named for named in everything if isinstance(named.plugin, cast(type, role))
            ]
        return self._by_role[role]
