"""Shares the event loop between the sockets and all work that can wait.

Tokens and health probes are answered as their sockets are read. Everything else is a job, which runs in
turns of a few milliseconds, and the sockets are read between any two turns. In each turn, three kinds of
job get a slice of time, so that none can starve another:

1. Short jobs, in order: routing new requests, dispatching from the queue, and answering those that left it.
2. Long jobs, which are large bodies.
3. Background work.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from time import perf_counter

from epp.apis.steps import Steps, finish

Defer = Callable[[Callable[[], None]], object]

_TURN_SECONDS = 0.001
"""Each kind's slice. A step that has begun is never interrupted."""
_AT_ONCE = 4
"""How many long jobs take turns. With one, a slow body would hold up the rest; each more takes memory."""


class Backlog:
    """Runs jobs in short turns. A job must not raise."""

    def __init__(self, defer: Defer | None = None) -> None:
        """`defer` calls its argument once the sockets have had a turn.

        Without it, `start` runs a job to its end, and a call of `take_turn` runs all short jobs.
        """
        self.defer = defer
        self._short: OrderedDict[Steps[None], None] = OrderedDict()
        self._long: OrderedDict[Steps[None], None] = OrderedDict()
        self._background: OrderedDict[Steps[None], None] = OrderedDict()
        self._turns = 0
        self._due = False

    def start(self, job: Steps[None]) -> None:
        """Takes the first step now, which for most bodies is the only one. The rest is a long job."""
        if self.defer is None:
            finish(job)
        elif next(job, True) is None:
            self._long[job] = None
            self._ask_for_turn()

    def start_later(self, job: Steps[None]) -> None:
        """Takes the first step in a later turn, ahead of any long jobs."""
        self._short[job] = None
        self._ask_for_turn()

    def call_soon(self, action: Callable[[], object]) -> None:
        """Calls `action` in a later turn. It should stop after about a millisecond, and ask again for the rest."""
        self.start_later(_calling(action))

    def start_in_background(self, job: Steps[None]) -> None:
        """Runs a job after the background jobs before it. `background.py` lets a task wait for one."""
        self._background[job] = None
        self._ask_for_turn()

    def drop(self, job: Steps[None]) -> None:
        self._short.pop(job, None)
        self._long.pop(job, None)
        self._background.pop(job, None)

    def take_turn(self) -> None:
        while self.defer is None and self._short:
            self.start(self._short.popitem(last=False)[0])
        try:
            until = perf_counter() + _TURN_SECONDS
            # Jobs that these add wait for the next turn.
            for _ in range(len(self._short)):
                self.start(self._short.popitem(last=False)[0])
                if not self._short or perf_counter() >= until:
                    break
            if self._long:
                self._turns += 1
                oldest = list(islice(self._long, _AT_ONCE))
                self._advance(oldest[self._turns % len(oldest)], perf_counter() + _TURN_SECONDS)
            if self._background:
                until = perf_counter() + _TURN_SECONDS
                while self._background and self._advance(next(iter(self._background)), until):
                    pass
        finally:
            self._due = False
            if self._short or self._long or self._background:
                self._ask_for_turn()

    def _advance(self, job: Steps[None], until: float) -> bool:
        """Takes at least one step of a job. Returns whether it ended with time to spare."""
        for _ in job:
            if perf_counter() >= until:
                return False
        self.drop(job)
        return perf_counter() < until

    def _ask_for_turn(self) -> None:
        if self.defer and not self._due:
            self._due = True
            self.defer(self.take_turn)


def _calling(action: Callable[[], object]) -> Steps[None]:
    action()
    yield from ()
