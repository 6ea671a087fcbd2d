"""When the backlog gets its turns on grpcio."""

import asyncio

from epp.extproc.transport.grpcio_turns import Turns


async def take_turn(turns):
    taken = asyncio.Event()
    turns.after_traffic(taken.set)
    await asyncio.wait_for(taken.wait(), 30)
    return turns.caught_up


def flooded():
    """Calls came back to back, and the last has sent nothing yet."""
    turns = Turns()
    for _ in range(20):
        turns.note_call()
    return turns


async def test_a_silent_call_holds_up_only_one_turn():
    turns = flooded()
    assert not await take_turn(turns)
    assert any([await take_turn(turns) for _ in range(20)])


async def test_no_turn_is_lost_when_several_wait():
    turns = flooded()
    assert len(await asyncio.gather(*(take_turn(turns) for _ in range(3)))) == 3
