"""What we believe about one endpoint: our own bookings, corrected by its scrapes."""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass

from epp.plugin import Metrics
from epp.plugins.cost.cache_model import Picture
from epp.plugins.cost.speeds import Factor, step_work

ASSUMED_CAPACITY = 250_000
"""Tokens in a KV cache whose size we can neither read nor infer."""
_SMALLEST_CACHE = 16_384
_IDLE_USAGE = 0.02
"""An idle engine may keep a few blocks for itself."""
_HEADROOM = 32
"""Tokens that each running request is about to add."""
_BUSY_MEMORY = 20.0
_GAUGE_LAG = 0.25
"""How long an engine may go on counting a request that we have seen end."""


@dataclass(slots=True, eq=False)
class Flight:
    """One lease, as booked."""

    seats: int
    tokens: float
    cached: float
    work: float
    """Its prefill."""
    progress: float
    """The endpoint's `progress` and `step` when it was booked, and again at its first token."""
    step: float
    first_progress: float = 0.0
    first_step: float = 0.0
    typical: bool = True
    """Nothing but the engine's speed decides how long it takes."""


class Account:
    def __init__(self, now: float) -> None:
        self.joined = now
        self.picture = Picture()
        self.prefill_factor = Factor()
        self.decode_factor = Factor()
        self.seats = 0
        """Our sequences in progress. A batch has several."""
        self.context = 0.0
        """Their prompt tokens, shared ones counted each time."""
        self.until = -math.inf
        """When the prefills that we sent should be over."""
        self.pending: OrderedDict[Flight, None] = OrderedDict()
        """Those whose prefill has not been seen to end, oldest first."""
        self.capacity = 0.0
        """The KV cache in tokens; zero if unknown."""
        self.remembered: float = ASSUMED_CAPACITY
        """The tokens that `picture` may hold."""
        self.unbooked = 0.0
        """Tokens in memory beyond our prompts: answers so far, and other clients' requests."""
        self.foreign = 0
        """Other clients' requests."""
        self.queued = 0
        """Waiting requests that `until` does not explain."""
        self.fresh_until = -math.inf
        self.models: dict[str, int] = {}
        """Our requests in progress, by model or adapter."""
        self.recent_models: dict[str, None] = {}
        self.running = 0
        self.step = step_work(0, 0)
        self.stretch = 1.0
        """How much longer decoding takes because prefills interrupt it."""
        self.used = 0.0
        self.room = math.inf
        """The most tokens that it could admit now."""
        self._busy = 0.0
        self._busy_at = now
        self._booked_work = 0.0
        self._pending_work = 0.0
        self._history: deque[tuple[float, int, int]] = deque(maxlen=64)
        """When the books changed, with the seats and pinned bytes until then."""
        self._held = self._usage = 0.0

    def progress(self, now: float, speed: float) -> float:
        """All the prefill work that it has done for us."""
        return self._booked_work - (self.until - now) / speed if self.until > now else self._booked_work

    def book(self, flight: Flight, now: float, speed: float) -> None:
        self._history.append((now, self.seats, self.picture.pinned_bytes))
        self.seats += flight.seats
        self.context += flight.tokens
        self.pending[flight] = None
        self._pending_work += flight.work
        self._booked_work += flight.work
        self._set_until((self.until if self.until > now else now) + speed * flight.work, now)

    def settle(self, now: float, bytes_per_token: float) -> None:
        """Works out what every pick needs, once for each change and not once for each pick."""
        running = self.running = self.seats + self.foreign
        self.step = step_work(running, self.context + self.unbooked)
        used = self.used = self.picture.pinned_bytes / bytes_per_token + self.unbooked
        self.room = self.capacity - used - _HEADROOM * running if used and self.capacity else math.inf
        if now - self._busy_at > 0.25:
            self._set_until(self.until, now)
        # Idle endpoints must tie, whatever they did a moment ago.
        self.stretch = 1.0 if not running else 1 / (1 - self._busy) if self._busy < 0.9 else 10.0

    def expire(self, now: float, bytes_per_token: float) -> None:
        """Forgets what only a scrape can tell."""
        if self.foreign or self.queued or self.unbooked:
            self.foreign = self.queued = 0
            self.unbooked = 0.0
            self.settle(now, bytes_per_token)

    def prefilled(self, flight: Flight, now: float, speed: float, *, just_now: bool) -> None:
        """Engines take prompts in order, so only those that were booked later can be left."""
        if flight not in self.pending:
            return
        while flight in self.pending:
            self._pending_work -= self.pending.popitem(False)[0].work
        until = now + speed * self._pending_work if self.pending else now
        if just_now or until < self.until:
            self._set_until(until, now)

    def withdraw(self, flight: Flight, now: float, speed: float) -> None:
        """Takes back a prefill that will not be done."""
        if flight in self.pending:
            del self.pending[flight]
            self._pending_work -= flight.work
            self._booked_work -= flight.work
            until = max(now, self.until - speed * flight.work) if self.pending else now
            self._set_until(min(self.until, until), now)

    def release(self, flight: Flight, now: float, output: float) -> None:
        self._history.append((now, self.seats, self.picture.pinned_bytes))
        self.seats -= flight.seats
        self.context = self.context - flight.tokens if self.seats else 0.0
        left = self.seats + self.foreign
        self.unbooked = self.unbooked - output if left and self.unbooked > output else 0.0
        if self.queued > left:
            self.queued = left
        if not self.pending:
            self._pending_work = 0.0

    def reconcile(self, metrics: Metrics, bytes_per_token: float) -> None:
        """A scrape cannot say which requests it counts, so only what exceeds our books is someone else's."""
        seats, pinned = self.seats, self.picture.pinned_bytes
        for at, seats_then, pinned_then in reversed(self._history):
            if at < metrics.at - _GAUGE_LAG:
                break
            if seats_then > seats:
                seats = seats_then
            if pinned_then > pinned:
                pinned = pinned_then
        waiting = metrics.waiting or 0
        counted = waiting + (metrics.running or 0)
        self.foreign = counted - seats if counted > seats else 0
        prefilling = metrics.at < self.until + _GAUGE_LAG
        self.queued = waiting and min(waiting, self.foreign if prefilling else self.foreign + self.seats)
        usage = metrics.kv_usage or 0.0
        if self.seats and usage and not (prefilling or waiting or self.foreign):
            # The gauge and our books measure the same memory, so their ratio is its size.
            self._held = 0.99 * self._held + pinned / bytes_per_token + 128 * self.seats
            self._usage = 0.99 * self._usage + usage
        reported = (metrics.block_size or 0) * (metrics.num_blocks or 0)
        # Models with recurrent layers hold far more tokens than their block count says.
        if reported and self._held <= 3 * reported * self._usage:
            self.capacity = self.remembered = reported
        else:
            self.capacity = max(_SMALLEST_CACHE, self._held / self._usage) if self._usage else 0.0
            # To remember too much costs a miss now and then. To remember too little costs every hit.
            self.remembered = max(self.capacity, ASSUMED_CAPACITY)
        if not (self.seats or self.foreign) and (seats or usage < _IDLE_USAGE):
            self.unbooked = 0.0
            return
        unbooked = usage * (self.capacity or ASSUMED_CAPACITY) - pinned / bytes_per_token
        # Prompts that have yet to be prefilled are in our books and not in the gauge.
        self.unbooked = max(unbooked, self.unbooked if self.seats and (prefilling or waiting) else 0.0)

    def _set_until(self, until: float, now: float) -> None:
        """Also brings up to date the share of recent time that it spent on prefills."""
        busy, since = self._busy, self._busy_at
        if self.until > since:
            end = self.until if self.until < now else now
            busy, since = 1 - (1 - busy) * math.exp((since - end) / _BUSY_MEMORY), end
        self._busy, self._busy_at = busy * math.exp((since - now) / _BUSY_MEMORY), now
        self.until = until
