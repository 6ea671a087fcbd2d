"""Plays a plan to several targets, side by side or in turn."""

import asyncio
import contextlib
import gc
import resource
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter

from epp.tools.bench.client import Client, Result, Target
from epp.tools.bench.plan import Plan

_PROBE_TIMEOUT_S = 60.0
_STAGGER_S = 0.23
"""Seconds between the targets' starts, so that copies of one request do not compete for the CPU."""


@dataclass(slots=True)
class Run:
    """One target's plan, and its results so far."""

    target: Target
    plan: Plan
    tokens_per_word: float = 1.0
    start: float = 0.0
    results: list[Result] = field(default_factory=list)


async def prepare(target: Target, plan_for: Callable[[float], Plan], timeout: float) -> Run:
    """Tries the target, and fits the plan to its tokenizer."""
    timeout = min(timeout, _PROBE_TIMEOUT_S)
    if not target.model:
        async with Client(target, timeout) as client:
            target = replace(target, model=await client.first_model())
    async with Client(target, timeout) as client:
        tokens_per_word = await client.probe()
    if not target.simulated:
        target = replace(target, salt=secrets.token_hex(4).encode())
    return Run(target, plan_for(tokens_per_word), tokens_per_word)


async def play(runs: Sequence[Run], timeout: float, ended: Callable[[Result], None]) -> None:
    """Fills in each run's results. They overlap in time, so they must not share model servers."""

    async def one(run: Run, start: float) -> None:
        def record(result: Result) -> None:
            run.results.append(result)
            ended(result)

        run.start = start
        async with Client(run.target, timeout) as client:
            await client.play(run.plan.requests, start, record)

    # A full collection of the plan's objects would stall the client for tens of milliseconds.
    gc.freeze()
    try:
        start = perf_counter()
        await asyncio.gather(*(one(run, start + _STAGGER_S * index) for index, run in enumerate(runs)))
    finally:
        gc.unfreeze()


def allow_many_connections() -> None:
    """Raises the limit on open files, here and in child processes, since each open request takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
