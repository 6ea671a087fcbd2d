"""The prompts that one endpoint has yet to compute for us, and when it should be done with them."""

import math
from collections import OrderedDict

import msgspec

_BUSY_WINDOW_S = 20.0
"""The time constant of the share of time that goes to prefills."""
_BUSY_REFRESH_S = 0.25


Mark = tuple[float, float, float, float]
"""A time, and an endpoint's totals until then: seconds times sequences, seconds times context tokens, and
prefill work. Two of them give what it did in between."""

EarlierTurn = tuple[int, int]
"""The key that a request's earlier turn ended with, and the number of the pool's next answer when it was booked."""


class LeaseLoad(msgspec.Struct, eq=False):
    """The load that one lease puts on its endpoint, and the endpoint's state when it began."""

    prompts: int
    sequences: int
    prompt_tokens: float
    context_tokens: float
    """Each of a prompt's sequences reads all of it."""
    matched_tokens: float
    """What the cache model held of its prompt, whether or not that was trusted."""
    prefill_work: float
    work_ahead: float
    running_at_start: float
    context_tokens_at_start: float
    """Its own included."""
    mark: Mark
    """Taken when it was booked, and again at its first token."""
    waited: bool
    """It had to wait for a slot or for memory, so its first token says nothing of the engine's speed."""
    predicted_ttft_s: float | None = None
    shows_speed: bool = True
    """We know what work it gave the engine, and when."""
    shows_decode_speed: bool = False
    """It was prefilled elsewhere, and its answer is to be timed all the same."""
    offloaded_tokens: float = 0.0
    """The part of `matched_tokens` that was in a slower tier."""
    load_work: float = 0.0
    """The time to load those, as prefill work. `prefill_work` includes it."""
    answer_tokens: float = 0.0
    """The length of an earlier answer that its prompt probably contains, and that the endpoint held."""
    earlier_turn: EarlierTurn | None = None
    """Set if it goes on from the end of an earlier prompt, whose last key keeps its place in the order of eviction."""


class PrefillQueue:
    """Takes prompts to be computed in order of arrival. `s_per_work` is always the endpoint's prefill speed.

    `Speeds` learns how much that order matters: not at all on an engine that computes them side by side.
    """

    __slots__ = ("_booked_work", "_busy_at", "_busy_share", "_pending_work", "finish_at", "pending")

    def __init__(self, now: float) -> None:
        self.finish_at = -math.inf
        """When the prefills that we sent should be over."""
        self.pending: OrderedDict[LeaseLoad, None] = OrderedDict()
        """The leases whose prefill has not been seen to end, oldest first."""
        self._pending_work = 0.0
        self._booked_work = 0.0
        self._busy_share = 0.0
        self._busy_at = now

    def work_left(self, now: float, s_per_work: float) -> float:
        return (self.finish_at - now) / s_per_work if self.finish_at > now else 0.0

    def work_done(self, now: float, s_per_work: float) -> float:
        """All the prefill work that the endpoint has done for us so far."""
        if self.finish_at > now:
            return self._booked_work - (self.finish_at - now) / s_per_work
        return self._booked_work

    def busy_share(self, now: float) -> float:
        """The share of recent time that went to prefills."""
        if now - self._busy_at > _BUSY_REFRESH_S:
            self._set_finish(self.finish_at, now)
        return self._busy_share

    def add(self, lease: LeaseLoad, now: float, s_per_work: float) -> None:
        self.pending[lease] = None
        self._pending_work += lease.prefill_work
        self._booked_work += lease.prefill_work
        start = self.finish_at if self.finish_at > now else now
        self._set_finish(start + s_per_work * lease.prefill_work, now)

    def finish(self, lease: LeaseLoad, now: float, s_per_work: float, *, just_now: bool) -> None:
        """Ends a prefill and all that were booked before it. Unless `just_now`, it may have ended earlier."""
        if lease not in self.pending:
            return
        while lease in self.pending:
            self._pending_work -= self.pending.popitem(False)[0].prefill_work
        finish_at = now + s_per_work * self._pending_work if self.pending else now
        if just_now or finish_at < self.finish_at:
            self._set_finish(finish_at, now)

    def withdraw(self, lease: LeaseLoad, now: float, s_per_work: float) -> None:
        """Takes back a prefill that will not be done."""
        if lease in self.pending:
            del self.pending[lease]
            self._pending_work -= lease.prefill_work
            self._booked_work -= lease.prefill_work
            finish_at = max(now, self.finish_at - s_per_work * lease.prefill_work) if self.pending else now
            self._set_finish(min(self.finish_at, finish_at), now)

    def clear_rounding_error(self) -> None:
        if not self.pending:
            self._pending_work = 0.0

    def _set_finish(self, finish_at: float, now: float) -> None:
        """First brings the busy share up to date: it rose until the old finish time, and fell after it."""
        share, since = self._busy_share, self._busy_at
        if self.finish_at > since:
            end = self.finish_at if self.finish_at < now else now
            share, since = 1 - (1 - share) * math.exp((since - end) / _BUSY_WINDOW_S), end
        self._busy_share, self._busy_at = share * math.exp((since - now) / _BUSY_WINDOW_S), now
        self.finish_at = finish_at
