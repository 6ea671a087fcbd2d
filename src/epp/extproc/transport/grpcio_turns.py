"""Finds out when grpcio has nothing left to hand over, so that the backlog can take a turn.

grpcio hands over about one message in each pass of the event loop, and one new call in several passes. With other
work in every pass, tokens and new requests would pile up inside it, where they can be neither seen nor refused.
It shows no count of either, so each is inferred:

- Messages are waiting for as long as the process stays busy while the backlog rests.
- Calls are waiting for as long as they come back to back. grpcio asks for the next call before it starts a handler,
  and reports all events in order. So if a call was waiting, its handler starts just after the first read or write
  of the one before is done, however slow or crowded the machine is.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial

_REST_S, _MAX_REST_S = 0.001, 0.025
_CALLS_IN_A_ROW = 4
"""So many may come back to back by chance."""
_PASSES_TO_HANDLER = 6
"""Of the event loop, from the event for a new call until its handler runs. grpcio 1.86 takes four."""


class Turns:
    def __init__(self) -> None:
        self.caught_up = False
        """Whether the latest turn came because nothing was waiting, and not because its time was up."""
        self._latest_call = self._last_alone = 0
        """The numbers of the latest call, and of the latest that had none waiting behind it."""
        self._held_turns: dict[Callable[[], None], asyncio.TimerHandle] = {}

    def after_traffic(self, turn: Callable[[], None]) -> None:
        """Calls `turn` once all that has come is handled, or after 25 ms of that."""
        loop, began = asyncio.get_running_loop(), time.process_time()
        self.caught_up = False

        def rested(cpu_before: float, before: float) -> None:
            cpu, now = time.process_time(), time.monotonic()
            # A CPU limit stops the process for far longer than a rest, however much work is waiting.
            busy = cpu - cpu_before > min(now - before, _REST_S) / 2 or now - before > _MAX_REST_S
            if cpu - began >= _MAX_REST_S:
                turn()
            elif busy:
                loop.call_later(_REST_S, rested, cpu, now)
            elif self._latest_call - self._last_alone > _CALLS_IN_A_ROW:
                self._held_turns[turn] = loop.call_later(_MAX_REST_S, self._stop_holding, self._latest_call)
            else:
                self.caught_up = True
                turn()

        loop.call_later(_REST_S, rested, began, time.monotonic())

    def note_call(self) -> Callable[..., None]:
        """Notes that a call was handed over. Returns what to call when its first read or write is done."""
        self._latest_call += 1
        return partial(self._look_behind, self._latest_call, _PASSES_TO_HANDLER)

    def _look_behind(self, call: int, passes: int, *_: object) -> None:
        if call != self._latest_call:
            return
        if passes:
            asyncio.get_running_loop().call_soon(self._look_behind, call, passes - 1)
            return
        self._last_alone = call
        if self._held_turns:
            self.caught_up = True
            self._release_turns()

    def _stop_holding(self, latest_call: int) -> None:
        if latest_call == self._latest_call:
            # None has come since, so none is waiting. The latest has just not sent its first message.
            self._last_alone = latest_call
        self._release_turns()

    def _release_turns(self) -> None:
        held, self._held_turns = self._held_turns, {}
        for turn, timer in held.items():
            timer.cancel()
            turn()


TURNS = Turns()
"""All of grpcio's servers in a process share one queue of events."""
