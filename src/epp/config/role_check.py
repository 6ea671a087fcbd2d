"""Checks at start-up that the picker will be able to call a plugin's methods for a role."""

import inspect
from collections.abc import Iterator
from typing import Any, Protocol

import epp.plugin

ROLES: tuple[type, ...] = tuple(
    value
    for value in vars(epp.plugin).values()
    if isinstance(value, type) and (Protocol in value.__bases__ or value is epp.plugin.Observer)
)
"""Every role that `epp.plugin` offers."""

_MAY_YIELD = {"filter", "pick"}
"""The scheduler reads these methods' results into a list, so a generator works."""


def check_role(plugin: object, role: Any) -> Iterator[str]:
    """Yields a message for each of the role's methods that could never work on this plugin."""
    if role not in ROLES:
        return
    for name, expected in vars(role).items():
        if inspect.isfunction(expected) and not name.startswith("_"):
            arguments = list(inspect.signature(expected).parameters)[1:]
            if problem := _problem(name, getattr(plugin, name), arguments):
                yield f"{type(plugin).__name__}.{name} {problem}"


def _problem(name: str, method: Any, arguments: list[str]) -> str:
    wanted = f"def {name}({', '.join(['self', *arguments])})"
    if not callable(method):
        return f"is not a method; rename it, or write {wanted}"
    # The second is for an attribute that holds a callable object.
    functions = (method, type(method).__call__)
    if any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in functions):
        return f"is async, but plugins are called between tokens and never awaited; write {wanted}"
    if name not in _MAY_YIELD and any(map(inspect.isgeneratorfunction, functions)):
        return "is a generator, so calling it runs none of its code; use return in place of yield"
    try:
        # A decorator may supply arguments itself, so it is the wrapper's signature that counts.
        inspect.signature(method, follow_wrapped=False).bind(*arguments)
    except TypeError:
        return f"cannot take the arguments that it is called with; write {wanted}"
    except ValueError:
        pass  # A function written in C may have no signature to check.
    return ""
