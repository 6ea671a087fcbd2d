"""Turns the host names of a list or a file of endpoints into IP addresses, and follows their changes."""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

Resolve = Callable[[str], list[str]]
"""Gives a name's addresses, or raises `ValueError` with a message for the user."""

REFRESH_INTERVAL_S = 5.0
"""The system's resolver does not tell an answer's TTL, so names are looked up again at this interval."""


def look_up(name: str) -> list[str]:
    """Asks the system's resolver, which may block."""
    try:
        answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"cannot resolve {name!r} ({error}); check the name, or give an IP address"
        ) from None
    # A dual-stack server is one server, and model servers listen on IPv4 unless told otherwise.
    answers = [answer for answer in answers if answer[0] == socket.AF_INET] or answers
    return sorted({str(answer[4][0]) for answer in answers})


class HostNames:
    """The latest addresses of each name that a list of endpoints uses."""

    def __init__(self) -> None:
        self._addresses: dict[str, list[str]] = {}
        self._failing: dict[str, str] = {}

    def error(self) -> str | None:
        """Why some name still has its old addresses, if one does."""
        return next((error for name, error in self._failing.items() if name in self._addresses), None)

    def resolving(self, parse: Callable[[Resolve], T]) -> T:
        """Runs `parse`, and from then on follows the names that it asked for. Only new names are looked up."""
        used: dict[str, list[str]] = {}

        def resolve(name: str) -> list[str]:
            used[name] = used.get(name) or self._addresses.get(name) or look_up(name)
            return used[name]

        result = parse(resolve)
        self._addresses = used
        return result

    async def refresh(self) -> bool:
        """Looks every name up again, and says whether any has changed.

        A name that fails keeps its addresses: an outage of DNS must not empty the pool.
        """
        changed = False
        self._failing = {name: error for name, error in self._failing.items() if name in self._addresses}
        for name, known in list(self._addresses.items()):
            try:
                found = await asyncio.to_thread(look_up, name)
            except ValueError as error:
                if name not in self._failing:
                    log.warning("Keeping the last addresses of a host name: %s", error)
                self._failing[name] = str(error)
                continue
            self._failing.pop(name, None)
            # The list may have dropped the name during the look-up.
            if found != known and name in self._addresses:
                log.info("%s now resolves to %s", name, ", ".join(found))
                self._addresses[name], changed = found, True
        return changed
