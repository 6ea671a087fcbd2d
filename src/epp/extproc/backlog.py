"""Shares the event loop between tokens and work that is put off: large bodies, and requests that left the queue."""

from collections.abc import Callable
from itertools import islice
from time import perf_counter

from epp.apis.steps import Steps, finish

_TURN_SECONDS = 0.001
_AT_ONCE = 4
"""How many long jobs take turns. With one, a slow body would hold up the rest; each more takes memory."""


class Backlog:
    """Runs jobs in short turns. A job must not raise."""

    def __init__(self, defer: Callable[[Callable[[], None]], object] | None = None) -> None:
        """`defer` calls its argument once the sockets have had a turn.

        Without it, `start` runs a job to its end, and `start_later` waits for a call of `take_turn`.
        """
        self._defer = defer
        self._unstarted: dict[Steps[None], None] = {}
        self._jobs: dict[Steps[None], None] = {}
        self._turns = 0
        self._due = False

    def start(self, job: Steps[None]) -> None:
        """Takes the first step now, which for most bodies is the only one."""
        if self._defer is None:
            finish(job)
        elif next(job, True) is None:
            self._jobs[job] = None
            self._call_again()

    def start_later(self, job: Steps[None]) -> None:
        """Takes the first step on the next turn, ahead of any long jobs."""
        self._unstarted[job] = None
        self._call_again()

    def drop(self, job: Steps[None]) -> None:
        self._unstarted.pop(job, None)
        self._jobs.pop(job, None)

    def _call_again(self) -> None:
        if self._defer and (self._jobs or self._unstarted) and not self._due:
            self._due = True
            self._defer(self.take_turn)

    def take_turn(self) -> None:
        """Starts the jobs that wait to start, then gives one long job about a millisecond."""
        self._due = False
        for job in list(self._unstarted):
            # An earlier job may have dropped it.
            if job in self._unstarted:
                del self._unstarted[job]
                self.start(job)
        self._turns += 1
        if oldest := list(islice(self._jobs, _AT_ONCE)):
            job, until = oldest[self._turns % len(oldest)], perf_counter() + _TURN_SECONDS
            for _ in job:
                if perf_counter() >= until:
                    break
            else:
                self.drop(job)
        self._call_again()
