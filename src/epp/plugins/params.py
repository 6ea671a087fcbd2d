"""Kinds of parameter that several built-in plugins share."""

import re
from collections.abc import Callable
from typing import Annotated, TypeVar, cast

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, WithJsonSchema

from epp.core.units import parse_duration
from epp.plugin import Context

T = TypeVar("T")

Duration = Annotated[
    float,
    BeforeValidator(lambda value: parse_duration(str(value))),
    PlainSerializer(lambda seconds: f"{seconds:g}s"),
    WithJsonSchema({"type": "string"}),
]
"""Seconds, written as in `200ms`."""

Fraction = Annotated[float, Field(ge=0, le=1)]


def _header_name(text: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]*", name := text.strip().lower(), re.ASCII):
        raise ValueError(f"{text!r} is not a header name; use letters, digits and dashes")
    return name


HeaderName = Annotated[str, AfterValidator(_header_name)]

PREFIX_PRODUCER = "approx-prefix-cache-producer"
LOAD_PRODUCER = "inflight-load-producer"


def referenced(context: Context, name: str, kind: Callable[..., T], what: str) -> T:
    """The plugin that a parameter names. `kind` is a class or a protocol."""
    plugin = context.plugins[name]
    if not isinstance(plugin, cast(type[T], kind)):
        raise ValueError(f"{name!r} is not {what}")
    return plugin


def declared_as(context: Context, *types: str) -> list[str]:
    """The names of the config's plugins of these types, built or not."""
    return [name for name, d in getattr(context.plugins, "declared", {}).items() if d.type in types]


def existing_profile(context: Context, name: str, what: str) -> str:
    if name not in context.profiles:
        raise ValueError(
            f"{what} is {name!r}, and no profile has that name; choose from {', '.join(context.profiles)}"
        )
    return name


def own_name(context: Context) -> str:
    """The name of the plugin whose constructor is running. It keys state that must outlive the plugin."""
    name: str = getattr(context.plugins, "building", "")
    return name
