"""A model of one vLLM-like engine: continuous batching, chunked prefill, prefix caching and preemption.

It has no clock of its own. Call `submit` when a request arrives and `step` when the time reaches `due`.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from heapq import heapify, heappop, heappush
from random import Random
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class EngineModel:
    """An engine's speed and size. A step takes `base` seconds, plus the seconds for each unit of work in it.

    The fields up to `max_running` are named as the keys of an engine file are.
    """

    base: float
    prefill: float
    """Seconds for each prompt token."""
    attention: float
    """Seconds for each pair of a prompt token and one before it."""
    decode: float
    """Seconds for each request that is generating."""
    read: float
    """Seconds for each token in the context of a request that is generating."""
    kv_tokens: int
    """The size of the KV cache."""
    transfer: float = 10.5e-6
    """Seconds to receive one token's KV from a prefill server. Steps go on meanwhile."""
    step_tokens: int = 8192
    """The most tokens that one step computes."""
    max_running: int = 1024
    block_tokens: int = 512
    jitter: float = 0.05
    """A step's time varies by up to this share, either way."""
    max_adapters: int = 3
    adapter_load_s: float = 0.1

    def slowed(self, factor: float) -> "EngineModel":
        """The same engine with every step `factor` times as long."""
        times = ("base", "prefill", "attention", "decode", "read", "adapter_load_s")
        return replace(self, **{name: getattr(self, name) * factor for name in times})


ENGINES = {
    # On two H100s.
    "qwen3-32b": EngineModel(15e-3, 53e-6, 1.9e-9, 53e-6, 49e-9, kv_tokens=307_200),
    # On one H100.
    "llama3-8b": EngineModel(5.75e-3, 17.25e-6, 0.95e-9, 6e-6, 49e-9, kv_tokens=467_280, transfer=5.2e-6),
}
DEFAULT_ENGINE = "qwen3-32b"
_NO_ADAPTERS = frozenset[str](), frozenset[str]()


@dataclass(slots=True, eq=False)
class Generation:
    """One request inside an engine."""

    prompt_tokens: int
    output_tokens: int
    blocks: Sequence[Hashable] = ()
    """One key for each whole block of the prompt. A key stands for its block and all before it."""
    owner: Any = None
    """Whatever the caller wants to find again. The engine does not look at it."""
    adapter: str = ""
    """The LoRA adapter that it needs, if any."""
    kv_received: bool = False
    """A prefill server has computed its prompt. The KV is lost if the request is preempted."""
    cached_tokens: int = 0
    """Known once the request is admitted."""
    first_token_at: float | None = None
    done: bool = False
    _made: int = field(default=0, init=False)
    """Output tokens made before it last began decoding."""
    _decoding_since: int = field(default=-1, init=False)
    """The step at which it began decoding. Negative while it is not decoding."""
    _computed: int = field(default=0, init=False)
    """The tokens whose KV it has, while it prefills."""


class Gauges(NamedTuple):
    waiting: int
    running: int
    kv_usage: float


class Engine:
    def __init__(self, model: EngineModel, rng: Random, *, leap: bool = False) -> None:
        """With `leap`, one `step` covers a whole run of steps in which nothing starts or ends."""
        self.model = model
        self.due = math.inf
        """When the step in progress ends; infinite while idle. `submit` and `abort` may bring it forward."""
        self.waiting: deque[Generation] = deque()
        self.running: dict[Generation, None] = {}
        """Oldest first."""
        self.preemptions = 0
        self._rng = rng
        self._leap = leap
        self._pins: dict[Hashable, int] = {}
        """For each block in use, the number of running requests that use it."""
        self._free: OrderedDict[Hashable, int] = OrderedDict()
        """The tokens in each block that is cached and unused, next to be evicted first."""
        self._loaded: dict[str, None] = {}
        """Adapters, the least recently admitted first."""
        self._loading_s = 0.0
        """Seconds that loading adapters adds to the next step."""
        self._used_tokens = 0
        """The KV that running requests hold."""
        self._free_tokens = 0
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

    def submit(self, generation: Generation, now: float) -> None:
        """Raises `ValueError` for a request that could never fit, as a model server answers 400."""
        if generation.prompt_tokens < 1 or generation.output_tokens < 1:
            raise ValueError("a request needs at least one prompt token and one output token")
        if (size := generation.prompt_tokens + generation.output_tokens) > self.model.kv_tokens:
            raise ValueError(f"the request needs {size} tokens, and the engine holds {self.model.kv_tokens}")
        self.waiting.append(generation)
        if self.due == math.inf:
            self._plan(now)
        elif len(self.waiting) == 1 or self._loaded:
            self._cut(now)

    def abort(self, generation: Generation, now: float) -> None:
        """Frees what the request holds. Harmless if it has ended."""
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
        """Ends the step that is `due` and begins the next. Returns those that got a first token or ended."""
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
        """Its output tokens so far, as of the last `step`."""
        return generation._made + (
            self._steps - generation._decoding_since if generation._decoding_since >= 0 else 0
        )

    def progress(self, now: float) -> Iterator[tuple[Generation, int]]:
        """Each request that is decoding, with its output tokens at `now`, which is no later than `due`."""
        steps = self._steps + self._steps_into_run(now)
        return ((g, g._made + steps - g._decoding_since) for _, _, g in self._decoding)

    def transfer_s(self, generation: Generation) -> float:
        """How long it takes to receive a prompt's KV from a prefill server. Cached blocks are not sent."""
        return self.model.transfer * (generation.prompt_tokens - self.cached(generation.blocks))

    def cached(self, blocks: Sequence[Hashable]) -> int:
        """How many leading tokens of this prompt are in the cache."""
        count, pins, free = 0, self._pins, self._free
        for block in blocks:
            if block not in pins and block not in free:
                break
            count += 1
        return count * self.model.block_tokens

    def gauges(self, now: float) -> Gauges:
        """What a scrape would show at `now`, which is no later than `due`."""
        used = self._used_tokens + len(self._decoding) * self._steps_into_run(now)
        return Gauges(len(self.waiting), len(self.running), min(1.0, used / self.model.kv_tokens))

    def adapters(self) -> tuple[frozenset[str], frozenset[str]]:
        """Those of running requests, and the others that waiting requests need."""
        if not self._loaded:
            return _NO_ADAPTERS
        running = frozenset(g.adapter for g in self.running if g.adapter)
        return running, frozenset(g.adapter for g in self.waiting if g.adapter) - running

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
        first = noise * (seconds + model.base + model.decode * decoding + model.read * self._context_tokens)
        growth = noise * model.read * decoding
        self._run_began, self._run_steps, self._first_step_s, self._step_growth_s = now, length, first, growth
        self.due = now + length * (first + growth * (length - 1) / 2)

    def _advance(self, steps: int) -> None:
        """Counts the first `steps` of the run as done."""
        self._run_steps -= steps
        self._steps += steps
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
        while budget > 0 and (index < len(prefilling) or (self.waiting and admit and self._admit())):
            generation = prefilling[index]
            before = generation._computed
            chunk = min(budget, generation.prompt_tokens + generation._made - before)
            seconds += chunk * (self.model.prefill + self.model.attention * (before + chunk / 2))
            generation._computed += chunk
            budget -= chunk
            index += 1
        seconds, self._loading_s = seconds + self._loading_s, 0.0
        return seconds

    def _admit(self) -> bool:
        """Starts the next waiting request, and returns False if there is no room for it."""
        model, generation, pins = self.model, self.waiting[0], self._pins
        if generation.adapter and len(active := self.adapters()[0]) >= model.max_adapters:
            # Requests whose adapter has no slot are passed over.
            if not (able := next((g for g in self.waiting if not g.adapter or g.adapter in active), None)):
                return False
            generation = able
        size = generation.prompt_tokens + generation._made
        need = size
        for block in generation.blocks:
            if block not in pins:
                break
            need -= model.block_tokens
        if (
            len(self.running) >= model.max_running
            or self._used_tokens + len(self._decoding) + need > model.kv_tokens
        ):
            return False
        self._evict()
        generation._computed = min(self.cached(generation.blocks), size - 1)
        if generation.first_token_at is None:
            generation.cached_tokens = generation._computed
        if generation.kv_received:
            # The last token is computed again, because its step gives the first output token.
            generation._computed, generation.kv_received = size - 1, False
        take, taken = self._free.pop, 0
        for block in generation.blocks:
            if block in pins:
                pins[block] += 1
            else:
                pins[block] = 1
                taken += take(block, 0)
        self._free_tokens -= taken
        self._used_tokens += need
        self._evict()
        self.waiting.remove(generation)
        self.running[generation] = None
        self._prefilling.append(generation)
        if generation.adapter:
            self._load(generation.adapter)
        return True

    def _load(self, adapter: str) -> None:
        if adapter in self._loaded:
            del self._loaded[adapter]
        else:
            self._loading_s += self.model.adapter_load_s
            if len(self._loaded) >= self.model.max_adapters:
                active = self.adapters()[0]
                del self._loaded[next(name for name in self._loaded if name not in active)]
        self._loaded[adapter] = None

    def _begin_decoding(self, generation: Generation) -> None:
        generation._made += 1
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

    def _release(self, generation: Generation) -> None:
        """Frees a request's KV, which stays cached until it is evicted."""
        self._evict()
        del self.running[generation]
        pins, free, block_tokens = self._pins, self._free, self.model.block_tokens
        # What follows the last whole block stays cached too, though no later prompt will match it.
        freed = generation.prompt_tokens + generation._made - len(generation.blocks) * block_tokens
        if freed:
            free[object()] = freed
        for block in reversed(generation.blocks):
            if pins[block] > 1:
                pins[block] -= 1
            else:
                del pins[block]
                free[block] = block_tokens
                freed += block_tokens
        self._used_tokens -= freed
        self._free_tokens += freed

    def _evict(self) -> None:
        room, free, held = self.model.kv_tokens - self._used_tokens, self._free, self._free_tokens
        while held > room and free:
            held -= free.popitem(False)[1]
        self._free_tokens = held
