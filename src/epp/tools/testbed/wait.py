"""Waiting for a condition. The timeouts are long, because they only end a run that has already failed."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
_POLL_INTERVAL_S = 0.02


def until(predicate: Callable[[], _T], what: str = "the condition", timeout: float = 60) -> _T:
    """Polls the predicate and returns its first true value. Raises `AssertionError` after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(_POLL_INTERVAL_S)
    return value


async def eventually(predicate: Callable[[], Any], what: str = "the condition", timeout: float = 60) -> Any:
    """`until`, for an event loop. The predicate may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        value = predicate()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(_POLL_INTERVAL_S)
