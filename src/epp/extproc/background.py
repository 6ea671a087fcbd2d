"""Lets a task do its heavy work in the backlog's turns."""

import asyncio
from typing import TypeVar

from epp.apis.steps import Steps
from epp.extproc.backlog import Backlog

T = TypeVar("T")


async def in_background(backlog: Backlog, job: Steps[T]) -> T:
    """Returns the job's result, or raises its error. Cancelling the caller ends the job."""
    result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    backlog.start_in_background(reporting := _reporting(job, result))
    try:
        return await result
    finally:
        backlog.drop(reporting)


def _reporting(job: Steps[T], result: asyncio.Future[T]) -> Steps[None]:
    # The task that waits may have been cancelled since the last step.
    try:
        value = yield from job
    except Exception as error:
        if not result.done():
            result.set_exception(error)
    else:
        if not result.done():
            result.set_result(value)
