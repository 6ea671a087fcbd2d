"""The one place where plugins are called, so that a plugin's fault is contained, logged and counted."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Generic, TypeVar

from epp.core.decision import Decision, PluginCall
from epp.core.errors import Code, Rejected

log = logging.getLogger(__name__)

P = TypeVar("P", covariant=True)
T = TypeVar("T")

Hook = Callable[..., None]
Stopwatch = Callable[[str, str, str], Callable[[float], None]]
"""Given an extension point, and a plugin's name and type, gives what records the seconds of each call."""

_HEADER_NAME = re.compile(r":?[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True, slots=True)
class Named(Generic[P]):
    """A plugin, with its name and type in the config."""

    name: str
    type: str
    plugin: P
    weight: float = 1.0
    """Used for scorers only."""


class Guard:
    def __init__(self) -> None:
        self.faults: Counter[tuple[str, str, str]] = Counter()
        """Failed calls, by extension point, plugin name and plugin type."""
        self.stopwatch: Stopwatch | None = None
        """If it is set, plugins' `booked` hooks are timed too, as upstream's extension point `PreRequest`."""

    def declare(self, point: str, plugin: Named[object]) -> None:
        """Starts a plugin's count of faults at zero, so that Prometheus sees the first one as an increase."""
        self.faults[point, plugin.name, plugin.type] += 0

    def call(
        self,
        point: str,
        plugin: Named[object],
        function: Callable[..., T],
        args: tuple[object, ...],
        fallback: T,
    ) -> T:
        """Returns `function(*args)`, which calls the plugin and raises if its answer is invalid, or else `fallback`."""
        try:
            return function(*args)
        except Exception:
            self._record_fault(point, plugin, "")
            return fallback

    def call_in_pick(
        self,
        point: str,
        plugin: Named[object],
        function: Callable[..., T],
        args: tuple[object, ...],
        decision: Decision,
        fallback: T | None = None,
    ) -> T:
        """`call`, for a plugin that may refuse the request. Its time and any fault are recorded in `decision`.

        After a fault with no `fallback`, the request is refused with a 500.
        """
        calls = decision.calls
        earlier_calls, began = len(calls), perf_counter()
        try:
            return function(*args)
        except Exception as error:
            if _is_sendable_refusal(error):
                raise
            self._record_fault(point, plugin, decision.request_id)
            decision.faults.append(plugin.name)
            if fallback is None:
                raise Rejected(Code.INTERNAL, f"plugin {plugin.name} failed") from error
            return fallback
        finally:
            seconds = perf_counter() - began
            # A profile handler runs other plugins, whose time is not its own.
            for nested in calls[earlier_calls:]:
                seconds -= nested.seconds
            calls.append(PluginCall(point, plugin.name, plugin.type, seconds))

    def notifier(self, hooks: Mapping[Hook, Named[object]]) -> Hook:
        """A function that calls each observer's hook. One that fails keeps no other from being called."""
        in_order = tuple(hooks)

        def notify(subject: object, *more: object) -> None:
            for hook in in_order:
                try:
                    # Python makes a call without `*` much faster, and most hooks take one argument.
                    hook(subject, *more) if more else hook(subject)
                except Exception:
                    self._record_fault("Observer", hooks[hook], "")

        return notify

    def _record_fault(self, point: str, plugin: Named[object], request_id: str) -> None:
        self.faults[point, plugin.name, plugin.type] += 1
        log.exception("plugin %s failed", plugin.name, extra={"request_id": request_id} if request_id else {})


def _is_sendable_refusal(error: Exception) -> bool:
    if not isinstance(error, Rejected):
        return False
    try:
        check_headers(error.headers)
    except Exception as problem:
        error.__notes__ = [f"This refusal cannot be sent: {problem}"]
        return False
    return True


def number_from(method: Callable[..., float], *args: object) -> float:
    """Calls a plugin's method, and raises unless it returns a number."""
    if math.isnan(value := method(*args)):
        raise ValueError("returned something that is not a number")
    return value


def check_headers(headers: Mapping[str, str]) -> None:
    """Raises for headers that could not be sent to the proxy, or that would make it fail the request."""
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("set a header whose name is not valid in HTTP")
        if not isinstance(value, str):
            raise TypeError(f"set the header {name} to a value of type {type(value).__name__}, not str")
