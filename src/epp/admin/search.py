"""Filters and pages for the admin port's lists. A search pauses often, since tokens share the event loop."""

import asyncio
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from operator import attrgetter
from typing import TypeVar

from epp.admin.history import MAX_NAME_LENGTH, Entry, History
from epp.core.queue import Ticket
from epp.core.types import Request
from epp.flow_control.control import FlowControl

T = TypeVar("T")

MAX_LIMIT = 1000
_BATCH = 500
_STATES = ("open", "completed", "refused", "failed", "aborted", "unseen", "rejected")
_ONLY: dict[str, Callable[[Entry], bool]] = {
    "troubled": attrgetter("troubled"),
    "missed": lambda entry: entry.met_targets is False,
}


class BadParameter(Exception):
    """Its text names the parameter, and what it takes."""


class Query:
    """A URL's parameters. Those that nothing has read are reported as ignored, and so are repeats."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._unread = list(pairs)

    def ignored(self) -> list[str]:
        return sorted({name for name, _ in self._unread})

    def text(self, name: str) -> str | None:
        for at, (key, value) in enumerate(self._unread):
            if key == name and value:
                del self._unread[at]
                return value[:MAX_NAME_LENGTH]
        return None

    def number(self, name: str, default: int, most: int = 10**15) -> int:
        if (text := self.text(name)) is None:
            return default
        if not re.fullmatch(r"[0-9]+", text) or int(text) > most:
            raise BadParameter(f"{name} must be a number from 0 to {most}")
        return int(text)

    def choice(self, name: str, choices: Iterable[str]) -> str | None:
        if (text := self.text(name)) is not None and text not in choices:
            raise BadParameter(f"{name} must be {' or '.join(map(repr, choices))}, or be left out")
        return text

    def unix_time(self, name: str) -> float | None:
        if (text := self.text(name)) is None:
            return None
        if re.fullmatch(r"[0-9]{1,11}(\.[0-9]*)?", text):
            return float(text)
        try:
            # A `+` that was typed into a URL arrives as a space.
            moment = datetime.fromisoformat(re.sub(r"(:[0-9.]+) ([0-9:]+)$", r"\1+\2", text))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except ValueError:
            raise BadParameter(f"{name} must be Unix seconds, or a time like 2026-01-31T14:00:00Z") from None


async def decisions(history: History, query: Query, now: float) -> tuple[list[Entry], int, int | None]:
    """One page, newest first; how many match on all pages; and the `before` of the next page, if there is one."""
    limit, before = query.number("limit", 100, MAX_LIMIT), query.number("before", history.requests + 1)
    tests: list[Callable[[Entry], bool]] = []
    if only := query.choice("only", _ONLY):
        tests.append(_ONLY[only])
    if state := query.choice("state", _STATES):
        tests.append(lambda entry: entry.state == state)
    if tenant := query.text("tenant"):
        tests.append(lambda entry: entry.tenant == tenant)
    if model := query.text("model"):
        tests.append(lambda entry: model in (entry.model, entry.target_model))
    if endpoint := query.text("endpoint"):
        tests.append(lambda entry: _went_to(entry, endpoint))
    since, until, epoch = query.unix_time("since"), query.unix_time("until"), time.time() - now
    if since is not None or until is not None:
        first, last = since or 0, math.inf if until is None else until
        tests.append(lambda entry: first <= epoch + entry.decided <= last)
    found = await _matching(history.newest_first(), tests)
    older = await _matching(found, [lambda entry: entry.serial < before])
    page = older[:limit]
    return page, len(found), page[-1].serial if 0 < limit < len(older) else None


async def waiting(flow: FlowControl, query: Query) -> tuple[list[Request], int, int | None]:
    """One page, by priority and then by age; how many match; and the `offset` of the next page, if any."""
    limit, offset = query.number("limit", 100, MAX_LIMIT), query.number("offset", 0)
    tickets = _tickets(flow)
    if tenant := query.text("tenant"):
        tickets = await _matching(tickets, [lambda t: t.request.fairness_id[:MAX_NAME_LENGTH] == tenant])
    if model := query.text("model"):
        tickets = await _matching(tickets, [lambda t: model in _models(t.request)])
    end = offset + limit
    return (
        [t.request for t in tickets[offset:end]],
        len(tickets),
        end if limit and end < len(tickets) else None,
    )


async def queued(flow: FlowControl, wanted: str) -> Request | None:
    """The newest waiting request with this id."""
    tickets = await _matching(_tickets(flow), [lambda t: t.request.id[:MAX_NAME_LENGTH] == wanted])
    still_waiting = [ticket for ticket in tickets if ticket in flow.waiting]
    return max(still_waiting, key=attrgetter("enqueued")).request if still_waiting else None


async def with_id(history: History, wanted: str) -> list[Entry]:
    return await _matching(history.newest_first(), [lambda entry: entry.id == wanted])


def _tickets(flow: FlowControl) -> list[Ticket]:
    return [ticket for band in flow.bands.values() for ticket in band.tickets]


def _models(request: Request) -> tuple[str, str]:
    return request.model[:MAX_NAME_LENGTH], request.target_model[:MAX_NAME_LENGTH]


def _went_to(entry: Entry, wanted: str) -> bool:
    used = [*entry.targets[:1], *(endpoint for _, endpoint in entry.stages)]
    return wanted == entry.served or any(wanted in (e.name[:MAX_NAME_LENGTH], e.pod, e.address) for e in used)


async def _matching(items: Sequence[T], tests: Sequence[Callable[[T], bool]]) -> list[T]:
    found: list[T] = []
    for start in range(0, len(items), _BATCH):
        batch: Iterable[T] = items[start : start + _BATCH]
        for test in tests:
            batch = filter(test, batch)
        found += batch
        await asyncio.sleep(0)
    return found
