"""A command-line parser that reads Go's forms, of both `flag` and `pflag`."""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from epp.core.errors import SetupError

_BOOLEANS = dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True) | dict.fromkeys(
    ("0", "f", "F", "false", "False", "FALSE"), False
)


def boolean(text: str) -> bool:
    if text not in _BOOLEANS:
        raise ValueError(f"{text!r} is neither true nor false")
    return _BOOLEANS[text]


@dataclass(frozen=True, slots=True)
class Flag:
    name: str
    convert: Callable[[str], Any] = str
    """Raises ValueError with a message for the user."""
    help: str = ""
    """`METAVAR: text`. A flag with none is left out of `--help`."""
    old: str = ""
    """Its spelling in GIE 0.5."""
    env: str = ""
    """An environment variable that gives its default."""
    repeats: bool = False
    """Several uses add up to one comma-separated list."""
    inert: str = ""
    """Why it has no effect here."""


def scan(argv: Sequence[str], flags: Sequence[Flag]) -> tuple[dict[str, Any], list[str]]:
    """The values that `argv` gives, by flag name, and warnings about it."""
    by_name = {name: flag for flag in flags for name in (flag.name, flag.old) if name}
    texts: dict[str, str] = {}
    warnings = []
    args = list(reversed(argv))
    flag = None
    while args:
        arg = args.pop()
        # An installer's template leaves an empty argument where it omits a flag, and Go passes over it.
        if not arg or (arg == "--" and not any(args)):
            continue
        if not arg.startswith("-"):
            if flag and flag.repeats:
                raise SetupError(f"unexpected argument {arg!r}: join the values of --{flag.name} with commas")
            raise SetupError(f"unexpected argument {arg!r}: a flag starts with --, and a command comes first")
        name, equals, text = (
            re.sub(r"^-v(?=\d)", "-v=", arg).removeprefix("-").removeprefix("-").partition("=")
        )
        if (flag := by_name.get(name)) is None:
            close = difflib.get_close_matches(name, [flag.name for flag in flags], 1)
            raise SetupError(
                f"unknown flag --{name}; " + (f"did you mean --{close[0]}?" if close else "see --help")
            )
        if not equals and flag.convert is boolean:
            # In Go, `--flag false` means true. Reading it as false would turn TLS or authentication off
            # for someone who only changed the image.
            text = "true"
            if args and args[-1][:1] not in ("", "-") and not _BOOLEANS.get(word := args.pop()):
                right = f"--{name}={word if word in _BOOLEANS else 'false'}"
                warnings.append(f"'--{name} {word}' means true, as in Go; to turn it off, write {right}")
        elif not equals:
            if not args:
                raise SetupError(f"--{name} needs a value")
            text = args.pop()
        texts[flag.name] = f"{texts[flag.name]},{text}" if flag.repeats and flag.name in texts else text

    values = {}
    for name, text in texts.items():
        try:
            values[name] = by_name[name].convert(text)
        except ValueError as error:
            raise SetupError(f"--{name}: {error}") from error
    return values, warnings
