"""What a check has to say."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "skipped", "warning", "fault"]
_NAMED = 5


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    check: str
    """Scripts match on this."""
    message: str
    fix: str | None = None


def some(names: Iterable[str]) -> str:
    """The first few, and how many more."""
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _NAMED} more" * (len(unique) > _NAMED)
    return ", ".join(unique[:_NAMED]) + more


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
