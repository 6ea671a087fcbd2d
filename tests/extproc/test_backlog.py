"""How the event loop is shared, on a clock that only the jobs move."""

import asyncio

import pytest

from epp.extproc.background import in_background
from epp.extproc.backlog import Backlog


class Work:
    """Makes jobs whose every step takes 0.4 ms, so that three fit in a slice."""

    def __init__(self, monkeypatch):
        self.now, self.done = 0.0, []
        monkeypatch.setattr("epp.extproc.backlog.perf_counter", lambda: self.now)

    def step(self, name):
        self.now += 0.0004
        self.done.append(name)

    def job(self, name, steps):
        for _ in range(steps):
            self.step(name)
            yield
        return name

    def during(self, turn):
        self.done.clear()
        turn()
        return self.done


async def test_every_kind_of_work_gets_one_slice_of_a_turn(monkeypatch):
    work, backlog = Work(monkeypatch), Backlog((turns := []).append)
    waiter = asyncio.create_task(in_background(backlog, work.job("background", 7)))
    await asyncio.sleep(0)
    backlog.start(work.job("long", 100))
    for _ in range(100):
        backlog.call_soon(lambda: work.step("short"))
    assert work.during(turns.pop()) == ["short"] * 3 + ["long"] * 3 + ["background"] * 3
    while turns:
        turns.pop()()
    assert await waiter == "background"


def test_a_call_that_asks_again_waits_for_the_next_turn():
    backlog, calls = Backlog((turns := []).append), []

    def again():
        calls.append(len(turns))
        backlog.call_soon(again)

    backlog.call_soon(again)
    turns.pop()()
    assert (calls, len(turns)) == ([0], 1)


def test_a_call_that_raises_does_not_stop_later_turns():
    backlog, calls = Backlog((turns := []).append), []
    backlog.call_soon(lambda: 1 / 0)
    backlog.call_soon(lambda: calls.append("next"))
    with pytest.raises(ZeroDivisionError):
        turns.pop()()
    turns.pop()()
    assert (calls, turns) == (["next"], [])


async def test_background_work_raises_in_its_caller_and_ends_with_it(monkeypatch):
    work, backlog = Work(monkeypatch), Backlog(asyncio.get_running_loop().call_soon)
    with pytest.raises(ZeroDivisionError):
        await in_background(backlog, (1 / 0 for _ in "x"))
    waiter = asyncio.create_task(in_background(backlog, work.job("cancelled", 1000)))
    await asyncio.sleep(0)
    waiter.cancel()
    assert await in_background(backlog, work.job("next", 1)) == "next"
    assert len(work.done) < 20
