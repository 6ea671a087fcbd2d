"""Reads the part of the surface that needs no running picker, and prints it as JSON.

This is a script, run by the Python of the release under study. So it imports only `epp.plugin`, and calls
the `epp` command through its entry point. Standard input is a JSON list of words to try as flags and variables.
"""

import contextlib
import dataclasses
import enum
import inspect
import io
import json
import os
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import epp.plugin

_MAIN = entry_points(group="console_scripts")["epp"].load()
_CONFIG = """
apiVersion: inference.networking.x-k8s.io/v1alpha1
kind: EndpointPickerConfig
plugins: [{type: low-queue-filter}, {type: lora-affinity-filter}]
"""


def run(*args, stream="stdout"):
    """What `epp` prints on one stream for these arguments."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        contextlib.suppress(SystemExit),
    ):
        _MAIN(list(args))
    return (stdout if stream == "stdout" else stderr).getvalue()


def plugin_api():
    for name in epp.plugin.__all__:
        yield name
        value = getattr(epp.plugin, name)
        if inspect.isfunction(value):
            yield from _signature(name, value)
        elif inspect.isclass(value):
            yield from _class(name, value)
    yield from (f"Rejected.{name}" for name in vars(epp.plugin.Rejected(epp.plugin.Code.INTERNAL, "")))
    for setting in ("extra", "frozen", "populate_by_name", "allow_inf_nan"):
        yield f"Params has {setting}={epp.plugin.Params.model_config[setting]!r}"


def _class(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("epp.")]
    members = {member for base in own for member in vars(base) if not member.startswith("_")}
    for base in cls.__mro__[1:-1]:
        if not base.__module__.startswith(("epp.", "typing")):
            yield f"{name} inherits {base.__name__}"
    if getattr(cls, "_is_protocol", False):
        # One more method in a protocol would disqualify every class that was written for it.
        yield f"{name} is a role with the methods {', '.join(sorted(members))}"
    elif issubclass(cls, enum.Enum):
        yield from (f"{name}.{item.name} = {item.value!r}" for item in cls)
        members = members - cls.__members__.keys() | {key for key in vars(next(iter(cls))) if key[0] != "_"}
        cls = next(iter(cls))
    elif dataclasses.is_dataclass(cls):
        yield from _fields(name, cls)
        members -= {field.name for field in dataclasses.fields(cls)}
    elif any("__init__" in vars(base) for base in own):
        yield from _signature(name, cls)
    for member in members:
        yield f"{name}.{member}"
        if inspect.isroutine(value := getattr(cls, member)):
            yield from _signature(f"{name}.{member}", value)


def _fields(name, cls):
    yield f"{name} is compared by {'identity' if cls.__eq__ is object.__eq__ else 'value'}"
    arguments = list(inspect.signature(cls).parameters)
    yield from (fact for fact in _signature(name, cls) if " requires " in fact)
    for field in dataclasses.fields(cls):
        if not field.name.startswith("_"):
            position = f" {arguments.index(field.name):02}" if field.init else ""
            default = (
                field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            )
            # Its fields are listed under its own name, and may grow.
            shown = f"{type(default).__name__}()" if dataclasses.is_dataclass(default) else repr(default)
            yield f"{name} field{position} {field.name}" + f"; default {shown}" * (
                default is not dataclasses.MISSING
            )


def _signature(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and not p.kind.name.startswith("VAR_")]
    yield f"{name}() requires {', '.join(required) or 'nothing'}"
    for position, parameter in enumerate(parameters):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f"; default {parameter.default!r}"
        yield f"{name}() argument {place} {parameter.name}{default}"


def commands():
    """Each command, with the flags and choices that its help lists."""
    listed = run("--help").partition("Commands:\n")[2].partition("\n\n")[0]
    for command in re.findall(r"^  (\S+)", listed, re.M):
        yield f"epp {command}"
        for flag, value in re.findall(r"^  (?:-\w, )?(--[\w-]+)( \S+)?", run(command, "--help"), re.M):
            yield f"epp {command} {flag} {'takes a value' if value else 'is a switch'}"
            for choices in re.findall(r"^ \{(.*)\}$", value):
                yield from (f"epp {command} {flag} may be {choice}" for choice in choices.split(","))
    if re.match(r"epp \d", run("--version")):
        yield "epp --version"


def server_flags(words):
    """The server's help lists few of its flags, so each word is tried, followed by two flags that do not exist.

    The error names the first of the two after a switch, and the second after a flag that takes a value.
    """
    for word in words:
        error = run(f"--{word}", "--no-such-first", "--no-such-second", stream="stderr")
        if "--no-such-first" in error:
            yield f"epp --{word} is a switch"
        elif "--no-such-second" in error:
            yield f"epp --{word} takes a value"


def config_variables(words):
    """The environment variables that change what `check-config` says."""
    Path("variables.yaml").write_text(_CONFIG)
    usual = run("check-config", "variables.yaml")
    for word in words:
        if word.isupper() and "_" in word:
            with mock.patch.dict(os.environ, {word: "1"}):
                if run("check-config", "variables.yaml") != usual:
                    yield word


def simulate(*flags):
    return json.loads(
        run("simulate", "--workload=decode-heavy", "--requests=8", "--replicas=2", "--json", *flags)
    )


if __name__ == "__main__":
    words = json.load(sys.stdin)
    areas = {
        "plugin": plugin_api(),
        "command": commands(),
        "flag": server_flags(words),
        "environment": config_variables(words),
    }
    found = {
        "facts": [f"{area}: {fact}" for area, facts in areas.items() for fact in facts],
        "schema": json.loads(run("check-config", "--schema")),
        "simulate": simulate("--policies=default", "--priorities=1=50%,0=50%", "--goodput"),
        "policies": list(simulate()["policies"]),
    }
    print(json.dumps(found))
