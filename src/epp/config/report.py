"""Collects a config's problems and notes, each with its line and the keys that lead to it."""

from collections.abc import Iterable
from difflib import get_close_matches

from epp.core.errors import SetupError

Location = tuple[str | int, ...]
"""The keys and indexes that lead to a value."""


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about a word that is not among the choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word.lower(), by_lower, 1, 0.7):
        return f"did you mean {by_lower[close[0]]!r}?"
    return otherwise or (f"choose from {', '.join(by_lower.values())}" if by_lower else "remove it")


class Report:
    """What there is to say about one config. A problem stops start-up, and a note is only logged."""

    def __init__(self, name: str) -> None:
        self.name = name
        """What messages call the config, such as its file's path."""
        self._lines: dict[Location, int] = {}
        self._problems: dict[str, int] = {}
        self._notes: dict[str, int] = {}

    def set_line(self, location: Location, line: int) -> None:
        self._lines[_folded(location)] = line

    def problem(self, location: Location, message: str) -> None:
        self._record(self._problems, location, message)

    def note(self, location: Location, message: str) -> None:
        self._record(self._notes, location, message)

    def _record(self, messages: dict[str, int], location: Location, message: str) -> None:
        """Records a message under the nearest known line. An environment variable, say, has none."""
        folded = _folded(location)
        while folded and folded not in self._lines:
            folded = folded[:-1]
        line = self._lines.get(folded, 0) if folded else 0
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in location).lstrip(".")
        where = f"{self.name}:{line}" if line else self.name
        messages[": ".join(filter(None, (where, path, message)))] = line

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(sorted(self._notes, key=self._notes.__getitem__))

    def stop_if_wrong(self) -> None:
        """Raises one `SetupError` with every problem, if there are any."""
        problems = sorted(self._problems, key=self._problems.__getitem__)
        if len(problems) > 1:
            problems.insert(0, f"{self.name} has {len(problems)} problems:")
        if problems:
            raise SetupError("\n  ".join(problems))


def _folded(location: Location) -> Location:
    """The location in lower case, since keys match in any case."""
    return tuple(key.lower() if isinstance(key, str) else key for key in location)
