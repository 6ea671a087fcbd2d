"""Reads a config's text, and parses it as YAML or JSON while recording the line of every value."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from epp.config.report import Location, Report
from epp.core.errors import SetupError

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


def parse(text: str, report: Report) -> Any:
    """The text as plain data, whose lines `report` then knows. Raises `SetupError` if it cannot be parsed."""
    return _Parser(report).parse(text)


class _Parser:
    def __init__(self, report: Report) -> None:
        self.name = report.name
        self._report = report
        self._values = 0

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

    def _value(self, loader: _Loader, node: yaml.Node, location: Location, start: yaml.Node) -> Any:
        """Converts a node. `start` gives its line: for a value in a mapping, that is its key."""
        self._report.set_line(location, line := start.start_mark.line + 1)
        self._values += 1
        if self._values > _MAX_VALUES or len(location) > _MAX_DEPTH:
            raise SetupError(f"{self.name}:{line}: too large or too deep; check for an alias within itself")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(loader, item, (*location, i), item) for i, item in enumerate(node.value)]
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
                merged[key.value] = self._value(loader, value, (*location, key.value), key)
                continue
            for base in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(base, yaml.MappingNode):
                    raise SetupError(f"{self.name}:{line}: '<<' must name a mapping")
                merged |= self._value(loader, base, location, start)
        return merged


def _is_json(text: str) -> bool:
    try:
        json.loads(text.encode())
    except (ValueError, RecursionError):
        return False
    return True
