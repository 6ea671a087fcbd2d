"""A config's text: reads it, remembers the line of everything in it, and collects problems and notes."""

import json
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from epp.core.errors import SetupError

Place = tuple[str | int, ...]
"""The keys and indexes that lead to a value."""

_MAX_BYTES = 1 << 20
_MAX_VALUES = 100_000
_MAX_DEPTH = 64


class _Loader(yaml.SafeLoader):
    """Reads `1e6` as a number, as JSON and Go do, and a date as the text that it is."""

    def construct_scalar(self, node: Any) -> str:
        """Joins surrogate pairs: JSON escapes some characters as two halves, which PyYAML leaves apart."""
        return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16")


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_file(path: str | Path) -> str:
    """The text of a config file, in UTF-8 or UTF-16. Raises `SetupError` if it cannot be read."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SetupError(f"{path}: cannot read the config: {error.strerror}; check the path") from None
    if len(data) > _MAX_BYTES:
        raise SetupError(f"{path}: over 1 MiB, which is too large for a config; check the path")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: not UTF-8; save the file as UTF-8") from None


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about a word that is not among the choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word.lower(), by_lower, 1, 0.7):
        return f"did you mean {by_lower[close[0]]!r}?"
    return otherwise or (f"choose from {', '.join(by_lower.values())}" if by_lower else "remove it")


class Source:
    """One config's text. It parses the text, and gives each problem or note its file, line and path."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lines: dict[Place, int] = {}
        self._values = 0
        self._problems: dict[str, int] = {}
        self._notes: dict[str, int] = {}

    def parse(self, text: str) -> Any:
        if "\t" in text and _is_json(text):
            # JSON may be indented with tabs, which YAML refuses.
            text = text.replace("\t", " ")
        try:
            loader = _Loader(text)
            documents = []
            while loader.check_node():
                if (node := loader.get_node()) and node.tag != "tag:yaml.org,2002:null":
                    documents.append(node)
            if not documents:
                raise SetupError(f"{self.name}: the config is empty; write one, or give none for the default")
            if len(documents) > 1:
                line = documents[1].start_mark.line + 1
                raise SetupError(f"{self.name}:{line}: a second YAML document; keep only the config")
            return self._value(loader, documents[0], (), documents[0])
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            where = f"{self.name}:{mark.line + 1}" if mark else self.name
            fix = "indent with spaces" if "'\\t'" in str(error.problem) else "check indentation and quotes"
            if "\u00a0" in text:
                fix = "replace the file's no-break spaces with ordinary ones"
            raise SetupError(f"{where}: not valid YAML or JSON: {error.problem}; {fix}") from None
        except (yaml.YAMLError, ValueError, LookupError, OverflowError, RecursionError) as error:
            raise SetupError(f"{self.name}: not valid YAML or JSON: {str(error).splitlines()[0]}") from None

    def _value(self, loader: _Loader, node: yaml.Node, place: Place, start: yaml.Node) -> Any:
        self._lines[_folded(place)] = line = start.start_mark.line + 1
        self._values += 1
        if self._values > _MAX_VALUES or len(place) > _MAX_DEPTH:
            raise SetupError(f"{self.name}:{line}: too large or too deep; check for an alias within itself")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(loader, item, (*place, i), item) for i, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            return loader.construct_object(node)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise SetupError(f"{self.name}:{line}: a key is not plain text; is this a Helm template?")
            if key.value in seen and key.value != "<<":
                line = key.start_mark.line + 1
                raise SetupError(f"{self.name}:{line}: {key.value!r} is given twice; keep one, or add a '- '")
            seen.add(key.value)
        merged: dict[str, Any] = {}
        for key, value in sorted(node.value, key=lambda pair: pair[0].tag != "tag:yaml.org,2002:merge"):
            if key.tag != "tag:yaml.org,2002:merge":
                merged[key.value] = self._value(loader, value, (*place, key.value), key)
                continue
            for base in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(base, yaml.MappingNode):
                    raise SetupError(f"{self.name}:{line}: '<<' must name a mapping")
                merged |= self._value(loader, base, place, start)
        return merged

    def problem(self, place: Place, message: str) -> None:
        self._record(self._problems, place, message)

    def note(self, place: Place, message: str) -> None:
        self._record(self._notes, place, message)

    def _record(self, messages: dict[str, int], place: Place, message: str) -> None:
        """Records a message under the nearest known line. An environment variable, say, has none."""
        folded = _folded(place)
        while folded and folded not in self._lines:
            folded = folded[:-1]
        line = self._lines.get(folded, 0) if folded else 0
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place).lstrip(".")
        where = f"{self.name}:{line}" if line else self.name
        messages[": ".join(filter(None, (where, path, message)))] = line

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(sorted(self._notes, key=self._notes.__getitem__))

    def stop_if_wrong(self) -> None:
        problems = sorted(self._problems, key=self._problems.__getitem__)
        if len(problems) > 1:
            problems.insert(0, f"{self.name} has {len(problems)} problems:")
        if problems:
            raise SetupError("\n  ".join(problems))


def _folded(place: Place) -> Place:
    return tuple(key.lower() if isinstance(key, str) else key for key in place)


def _is_json(text: str) -> bool:
    try:
        json.loads(text.encode())
    except (ValueError, RecursionError):
        return False
    return True
