"""An engine like vLLM: continuous batching, chunked prefill and preemption."""

import math
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from random import Random

from epp.tools.sim.engine import Engine, EngineModel, Generation


class BatchingEngine(Engine):
    def __init__(self, model: EngineModel, rng: Random, *, leap: bool = False) -> None:
        super().__init__(model, rng, leap=leap)
        self._prefilling: list[Generation] = []
        self._decoding: list[tuple[int, int, Generation]] = []
        """A heap of the decoding requests, by the step that ends each."""
        self._context_tokens = 0
        """The prompts and outputs of all decoding requests, which every step reads."""
        self._steps = 0
        self._serial = 0
        # A run is a series of steps in which no request starts or ends. This one has a start, a number of
        # steps, a time for its first step, and a time by which each step is longer than the one before.
        self._run_began = 0.0
        self._run_steps = 0
        self._first_step_s = 0.0
        self._step_growth_s = 0.0

    def abort(self, generation: Generation, now: float) -> None:
        if generation in self.running:
            self._cut(now)
            # What it frees, and what that evicts, depends on the steps that have ended.
            self._advance(self._run_steps - 1)
            self._stop(generation)
        elif generation in self.waiting:
            self._cut(now)
            self.waiting.remove(generation)
        generation.done = True

    def step(self) -> list[Generation]:
        now, ends = self.due, self._decoding
        self._advance(self._run_steps)
        changed = []
        while ends and ends[0][0] <= self._steps:
            changed.append(generation := heappop(ends)[2])
            self._context_tokens -= generation.prompt_tokens + generation.output_tokens
            generation._made, generation._decoding_since, generation.done = generation.output_tokens, -1, True
            self._release(generation)
        prefilling = self._prefilling
        while prefilling and prefilling[0]._computed == prefilling[0].prompt_tokens + prefilling[0]._made:
            generation = prefilling.pop(0)
            self._begin_decoding(generation)
            if generation.first_token_at is None:
                generation.first_token_at = now
                changed.append(generation)
            elif generation.done:
                changed.append(generation)
        self._plan(now)
        return changed

    def generated(self, generation: Generation) -> int:
        return generation._made + (
            self._steps - generation._decoding_since if generation._decoding_since >= 0 else 0
        )

    def progress(self, now: float) -> Iterator[tuple[Generation, int]]:
        steps = self._steps + self._steps_into_run(now)
        return ((g, g._made + steps - g._decoding_since) for _, _, g in self._decoding)

    def made_tokens(self, now: float) -> int:
        return int(self._made_tokens) + len(self._decoding) * self._steps_into_run(now)

    def _arrived(self, now: float) -> None:
        if self.due == math.inf:
            self._plan(now)
        elif len(self.waiting) == 1 or self._loaded:
            self._cut(now)

    def _held_tokens(self, now: float) -> int:
        return self._used_tokens + len(self._decoding) * self._steps_into_run(now)

    def _steps_into_run(self, now: float) -> int:
        """About how many steps of the run in progress have ended."""
        return (
            int(self._run_steps * (now - self._run_began) / (self.due - self._run_began))
            if self._run_steps > 1
            else 0
        )

    def _plan(self, now: float) -> None:
        """Preempts and admits requests, and works out when the next run of steps will end."""
        model, ends = self.model, self._decoding
        preempted = False
        while self._used_tokens + len(ends) > model.kv_tokens and len(self.running) > 1:
            self._stop(newest := next(reversed(self.running)))
            self.waiting.appendleft(newest)
            self.preemptions += 1
            preempted = True
        decoding = len(ends)
        seconds = self._prefill(model.step_tokens - decoding, admit=not preempted)
        if not self.running:
            self.due, self._run_steps = math.inf, 0
            return
        length = 1
        if self._leap and not self._prefilling:
            length = max(1, min(ends[0][0] - self._steps, (model.kv_tokens - self._used_tokens) // decoding))
        # The noise of many steps averages out.
        noise = 1 + model.jitter * (2 * self._rng.random() - 1) / math.sqrt(length)
        # A speculative step is played as several short ones of a token each, which share its fixed costs.
        parts = 1 if self._prefilling else model.speculation
        base, read = model.base / parts, model.read / parts
        first = noise * (seconds + base + model.decode * decoding + read * self._context_tokens)
        growth = noise * read * decoding
        self._run_began, self._run_steps, self._first_step_s, self._step_growth_s = now, length, first, growth
        self.due = now + length * (first + growth * (length - 1) / 2)

    def _advance(self, steps: int) -> None:
        """Counts the first `steps` of the run as done."""
        self._run_steps -= steps
        self._steps += steps
        self._made_tokens += steps * len(self._decoding)
        self._used_tokens += steps * len(self._decoding)
        self._context_tokens += steps * len(self._decoding)

    def _cut(self, now: float) -> None:
        """Ends the run with the step that is in progress at `now`."""
        if self._run_steps > 1:
            first, growth, elapsed = self._first_step_s, self._step_growth_s, max(0.0, now - self._run_began)
            # Solves for the number of steps whose times add up to `elapsed`.
            linear = first - growth / 2
            steps = 2 * elapsed / (linear + math.sqrt(linear * linear + 2 * growth * elapsed))
            length = self._run_steps = min(self._run_steps, int(steps) + 1)
            self.due = self._run_began + length * (first + growth * (length - 1) / 2)

    def _prefill(self, budget: int, admit: bool) -> float:
        """Spends the step's budget on unfinished prompts and then on new ones. Returns the time it takes."""
        seconds, index, prefilling = 0.0, 0, self._prefilling
        while budget > 0:
            if index == len(prefilling):
                if not (self.waiting and admit and (admitted := self._admit(len(self._decoding)))):
                    break
                prefilling.append(admitted)
            generation = prefilling[index]
            before = generation._computed
            chunk = min(budget, generation.prompt_tokens + generation._made - before)
            seconds += chunk * (self.model.prefill + self.model.attention * (before + chunk / 2))
            generation._computed += chunk
            budget -= chunk
            index += 1
        seconds, self._loading_s = seconds + self._loading_s, 0.0
        return seconds

    def _begin_decoding(self, generation: Generation) -> None:
        generation._made += 1
        self._made_tokens += 1
        self._used_tokens += 1
        if left := generation.output_tokens - generation._made:
            generation._decoding_since = self._steps
            self._context_tokens += generation.prompt_tokens + generation._made
            self._serial += 1
            heappush(self._decoding, (self._steps + left, self._serial, generation))
        else:
            generation.done = True
            self._release(generation)

    def _stop(self, generation: Generation) -> None:
        """Takes a request out of the batch before its end."""
        if generation._decoding_since >= 0:
            generation._made, generation._decoding_since = self.generated(generation), -1
            self._context_tokens -= generation.prompt_tokens + generation._made
            self._decoding[:] = [entry for entry in self._decoding if entry[2] is not generation]
            heapify(self._decoding)
            self._release(generation)
        else:
            self._prefilling.remove(generation)
            self._release(generation)
            for block in generation.blocks[generation._computed // self.model.block_tokens :]:
                self._free_tokens -= self._free.pop(block, 0)
