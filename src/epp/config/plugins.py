"""Builds the plugins that a config declares, each when it is first asked for."""

import inspect
from dataclasses import replace
from functools import cache
from typing import Any, get_type_hints

from epp.config import gaps
from epp.config.catalog import built_in as built_in
from epp.config.catalog import built_in_class
from epp.config.dialects import DEFAULT_PRODUCERS, GIE_CLASSES, Declaration, Dialect
from epp.config.report import Location, Report, suggest
from epp.config.resolved import PluginInfo
from epp.config.role_check import check_role
from epp.config.validate import spellings, validate
from epp.core.errors import SetupError
from epp.core.guard import Named
from epp.plugin import Context, Params
from epp.plugin.context import available_types


@cache
def constructor(cls: type) -> tuple[type[Params], tuple[str, ...]]:
    """The model of a plugin's parameters, and which of `params` and `context` its constructor takes."""
    arguments = inspect.signature(cls).parameters
    for name, argument in arguments.items():
        optional = argument.default is not argument.empty or argument.kind.name.startswith("VAR_")
        if name not in ("params", "context") and not optional:
            raise TypeError(f"its constructor takes {name!r}, but may take only params and context")
    model = Params
    if "params" in arguments:
        model = get_type_hints(cls.__init__).get("params", object)  # type: ignore[misc]
        if not (isinstance(model, type) and issubclass(model, Params)):
            raise TypeError("its constructor's params must be annotated with a subclass of epp.plugin.Params")
    return model, tuple(name for name in ("params", "context") if name in arguments)


class _Reported(Exception):
    """A plugin cannot be built, and the reason has been reported."""


class Plugins(dict[str, object]):
    """`Context.plugins`. Asking for a plugin builds it, so plugins may refer to one another in any order."""

    def __init__(
        self,
        declared: dict[str, Declaration],
        dialect: Dialect,
        strict: bool,
        report: Report,
        context: Context,
    ) -> None:
        self.declared = declared
        self.referenced: set[str] = set()
        """The names that a profile, a section of the config or another plugin refers to."""
        self.info: list[PluginInfo] = []
        self.failed: set[str] = set()
        self._dialect = dialect
        self._strict = strict
        """Whether an unknown parameter is an error, and not only a note."""
        self._report = report
        self._context = context
        self.emits_scores = context._emits_scores
        """The gateway is sent a score for every endpoint."""
        self._stack: list[str] = []
        """The plugins whose constructors are running, outermost first."""

    def __getitem__(self, name: str) -> object:
        """For a constructor, builds the plugin first, declaring it if it is a default producer."""
        if not self._stack:
            return super().__getitem__(name)
        if name in self._stack:
            raise ValueError(f"plugins refer to one another in a circle: {' -> '.join([*self._stack, name])}")
        if name in DEFAULT_PRODUCERS:
            self.add(name)
        if name not in self.declared:
            raise ValueError(self._undeclared(name))
        self.referenced.add(name)
        if (built := self.build(name)) is None:
            raise _Reported
        return built

    def add(self, type_name: str) -> None:
        """Declares a plugin with default parameters, unless that name is taken."""
        self.declared.setdefault(type_name, Declaration(type_name, type_name, added=True))

    def find(self, name: str, location: Location, role: Any = object, what: str = "") -> Any:
        """What a `pluginRef` names; None, with the reason reported, if it is missing or lacks the role."""
        if name not in self.declared:
            self._report.problem(location, self._undeclared(name))
            return None
        self.referenced.add(name)
        built = self.build(name)
        if built is not None and not isinstance(built, role):
            self._report.problem(location, f"{name!r} is not {what}; name one that is")
            return None
        if built is not None:
            self.check(name, built, role)
        return built

    def check(self, name: str, plugin: object, role: Any) -> None:
        """Reports methods that could not be called for the role. `plugin` may be a shared object of `name`."""
        declaration = self.declared[name]
        for problem in check_role(plugin, role):
            self._report.problem(declaration.location, f"{declaration.type}: {problem}")

    def named(self, name: str, location: Location, role: Any, what: str) -> Named[Any]:
        """`find`, with the plugin's name and type."""
        plugin = self.find(name, location, role, what)
        return Named(name, self.declared[name].type if name in self.declared else name, plugin)

    def _types(self) -> dict[str, str]:
        return {name: declaration.type for name, declaration in self.declared.items()}

    def _undeclared(self, name: str) -> str:
        fix = "" if name in built_in() else suggest(name, self.declared, "declare it under plugins")
        return f"no plugin is named {name!r}; {fix or f'add - type: {name} under plugins'}"

    def build(self, name: str) -> object | None:
        """The plugin of this name, built once. None, with the reason reported, if it cannot be built."""
        if name not in self and name not in self.failed:
            declaration = self.declared[name]
            self._stack.append(name)
            try:
                self[name] = self._construct(declaration)
            except _Reported:
                self.failed.add(name)
            except Exception as error:
                plain = isinstance(error, ValueError | SetupError)
                reason = str(error) if plain else f"{type(error).__name__}: {error}"
                self._report.problem(declaration.location, f"{declaration.type}: {reason}")
                self.failed.add(name)
            finally:
                self._stack.pop()
        return self.get(name)

    def _construct(self, declaration: Declaration) -> object:
        cls = self._class(declaration)
        model, wanted = constructor(cls)

        def unknown(location: Location, fix: str) -> None:
            if self._strict:
                self._report.problem(location, f"{declaration.type} has no such parameter; {fix}")
            else:
                self._report.note(location, f"has no effect: {declaration.type} has no such parameter; {fix}")

        given = self._supported(declaration, model)
        params = validate(model, given, declaration.parameters_location, self._report, unknown)
        if params is None:
            raise _Reported

        def warn(text: str, parameter: str) -> None:
            nested = (*declaration.parameters_location, *parameter.split("."))
            self._report.note(nested if parameter else declaration.location, text)

        context = replace(
            self._context, name=declaration.name, _types=self._types, _warn=warn, _check=self.check
        )
        arguments = {"params": params, "context": context}
        built = cls(**{name: arguments[name] for name in wanted})
        context._constructed = True
        dumped = params.model_dump(mode="json", by_alias=True, exclude_none=True, fallback=str)
        shown = {name: value for name, value in dumped.items() if value not in ("", [], {})}
        self.info.append(PluginInfo(declaration.name, declaration.type, shown, declaration.added))
        return built

    def _class(self, declaration: Declaration) -> type:
        name = declaration.type
        if self._dialect is not Dialect.LLM_D and name in GIE_CLASSES:
            return GIE_CLASSES[name]
        if cls := built_in_class(name):
            return cls
        if name in (installed := available_types()):
            return installed[name]()
        if name in (everything := built_in()):
            return everything[name]
        if name in gaps.PLUGINS:
            message = f"{name} is not supported; {gaps.PLUGINS[name]}"
        else:
            fix = suggest(name, {*installed, *everything}, "install the package that provides it")
            message = f"unknown plugin type {name!r}; {fix}"
        self._report.problem((*declaration.location, "type"), message)
        raise _Reported

    def _supported(self, declaration: Declaration, model: type[Params]) -> dict[str, Any]:
        """The declared parameters, less those that `gaps` lists as ignored or refused, which are reported."""
        given = dict(declaration.parameters)
        for (type_name, parameter), reason in gaps.IGNORED_PARAMETERS.items():
            if type_name == declaration.type and (key := declaration.key(parameter)):
                del given[key]
                self._report.note((*declaration.parameters_location, key), f"has no effect: {reason}")
        for (type_name, parameter), (nearest, allowed) in gaps.PARAMETERS.items():
            if type_name == declaration.type and (key := declaration.key(parameter)):
                if given[key] is not None and given[key] not in allowed:
                    message = f"{type_name} with this {parameter} is not supported; {nearest}"
                    self._report.problem((*declaration.parameters_location, key), message)
                elif parameter in spellings(model):
                    continue
                del given[key]
        return given
