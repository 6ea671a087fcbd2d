"""Flags that name simulated servers: by name, by number from 0, or by a range of numbers."""

import re
from collections.abc import Iterable, Sequence

from epp.core.errors import SetupError
from epp.discovery.static import split_items, split_labels

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def select(flag: str, values: Iterable[str], names: Sequence[str]) -> set[int]:
    """The indexes of the servers that values such as `0-1,replica-5` name."""
    try:
        return {index for value in values for item in split_items(value) for index in _indexes(item, names)}
    except ValueError as error:
        raise SetupError(f"{flag}: {error}") from None


def assign_labels(values: Iterable[str], names: Sequence[str]) -> dict[int, dict[str, str]]:
    """Each server's labels, by index, from values such as `0-7{zone=east},0-1{zone=west}`. The last wins."""
    assigned: dict[int, dict[str, str]] = {}
    for item in (item for value in values for item in split_items(value)):
        try:
            servers, labels = split_labels(item)
            if not servers or not labels:
                raise ValueError(f"write SERVERS{{KEY=VALUE,...}} in quotes, as in '{names[0]}{{zone=west}}'")
            for index in _indexes(servers, names):
                assigned.setdefault(index, {}).update(labels)
        except ValueError as error:
            raise SetupError(f"--labels: {item!r}: {error}") from None
    return assigned


def _indexes(text: str, names: Sequence[str]) -> Sequence[int]:
    if text in names:
        return [names.index(text)]
    if match := _RANGE.fullmatch(text):
        first, last = int(match[1]), int(match[2] or match[1])
        if first <= last < len(names):
            return range(first, last + 1)
    raise ValueError(
        f"there is no server {text!r}; give a name from {names[0]} to {names[-1]}, "
        f"or a number or a range within 0-{len(names) - 1}"
    )
