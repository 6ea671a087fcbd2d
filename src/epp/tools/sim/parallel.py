"""An engine like llm-d-inference-sim: each request runs by itself in a slot, and slows all the others.

A prefill's time is fixed when it starts, by the requests running then, and it stalls nobody. Tokens come at a
pace that follows the number running. Only prompts take memory.
"""

import math
from collections.abc import Iterator
from random import Random

from epp.tools.sim.engine import Engine, EngineModel, Generation

_ROUNDING = 1e-6


class ParallelEngine(Engine):
    """All answers advance at one pace, so one counter of ticks serves them all. A tick is a token for each."""

    def __init__(self, model: EngineModel, rng: Random, *, leap: bool = False) -> None:
        super().__init__(model, rng, leap=leap)
        self._prefill_ends: dict[Generation, float] = {}
        self._first_ticks: dict[Generation, float] = {}
        """For each request that is decoding, the tick of its first token."""
        self._ticks = self._next_tick = 0.0
        """The count at `_planned_at`, and the count at which an answer next needs attention."""
        self._planned_at = 0.0
        self._next_tick_at = math.inf

    def abort(self, generation: Generation, now: float) -> None:
        if generation in self.running:
            self._catch_up(now)
            self._stop(generation)
            self._plan(now)
        elif generation in self.waiting:
            self.waiting.remove(generation)
            self._arrived(now)
        generation.done = True

    def step(self) -> list[Generation]:
        self._catch_up(now := self.due)
        changed = [g for g in self._first_ticks if self.generated(g) >= g.output_tokens]
        for generation in [g for g, end in self._prefill_ends.items() if end <= now]:
            del self._prefill_ends[generation]
            self._first_ticks[generation], generation.first_token_at = self._ticks, now
            changed.append(generation)
        for generation in changed:
            if self.generated(generation) >= generation.output_tokens:
                self._stop(generation)
                generation.done = True
        self._plan(now)
        return changed

    def generated(self, generation: Generation) -> int:
        if (first := self._first_ticks.get(generation)) is None:
            return generation._made
        return 1 + int(self._ticks - first + _ROUNDING)

    def progress(self, now: float) -> Iterator[tuple[Generation, int]]:
        ticks = self._ticks_at(now)
        return ((g, 1 + int(ticks - first + _ROUNDING)) for g, first in self._first_ticks.items())

    def made_tokens(self, now: float) -> int:
        return int(self._made_tokens) + sum(tokens for _, tokens in self.progress(now))

    def _arrived(self, now: float) -> None:
        self._catch_up(now)
        self._plan(now)

    def _ticks_at(self, now: float) -> float:
        if now >= self._next_tick_at:
            return self._next_tick
        share = max(0.0, now - self._planned_at) / (self._next_tick_at - self._planned_at or 1)
        return self._ticks + (self._next_tick - self._ticks) * share

    def _catch_up(self, now: float) -> None:
        self._ticks, self._planned_at = self._ticks_at(now), now

    def _load_factor(self) -> float:
        return 1 + self.model.slowdown * (len(self.running) - 1)

    def _plan(self, now: float) -> None:
        """Fills free slots, and works out when the next prefill or answer ends. Without `leap`, the next token."""
        model = self.model
        while self.waiting and (generation := self._admit()):
            seconds = model.overhead + model.prefill * (generation.prompt_tokens - generation._computed)
            noise = 1 + model.jitter * (2 * self._rng.random() - 1)
            self._prefill_ends[generation] = now + self._loading_s + noise * seconds * self._load_factor()
            self._loading_s = 0.0
        self._next_tick, self._next_tick_at = self._ticks, math.inf
        if self._first_ticks:
            self._next_tick = min(
                first + min(g.output_tokens - 1, math.inf if self._leap else self.generated(g))
                for g, first in self._first_ticks.items()
            )
            ticks = max(0.0, self._next_tick - self._ticks)
            self._next_tick_at = now + ticks * model.base * self._load_factor()
        self.due = min(self._next_tick_at, min(self._prefill_ends.values(), default=math.inf))

    def _stop(self, generation: Generation) -> None:
        made = self.generated(generation)
        self._prefill_ends.pop(generation, None)
        self._first_ticks.pop(generation, None)
        # The answer took no memory, so it is counted only after the prompt is released.
        self._release(generation)
        generation._made = made
        self._made_tokens += made
