"""What all simulated engines share: their settings, admission, the prefix cache and LoRA slots.

`batching.py` and `parallel.py` say how long the work takes.
An engine has no clock of its own. Call `submit` when a request arrives and `step` when the time reaches `due`.
"""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, NamedTuple, Protocol


@dataclass(frozen=True, slots=True)
class EngineModel:
    """An engine's speed and size. A step takes `base` seconds, plus the seconds for each unit of work in it.

    An engine file's keys are named as these fields are.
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
    max_model_len: int | None = None
    """The most tokens in one request. None is all that the KV cache holds."""
    prefix_cache: bool = True
    idle_kv_usage: float = 0.0
    """The share of the KV cache that the gauge shows in use when nothing runs."""
    chunk_tokens: int = 1
    """Tokens in each chunk of a stream after the first."""
    speculation: float = 1.0
    """With speculative decoding, the mean tokens that a step gives each request. They leave in one chunk."""
    parallel: bool = False
    """There are no shared steps: each request prefills by itself, and then takes `base` for each token."""
    overhead: float = 0.0
    """With `parallel`, the seconds for any prefill."""
    slowdown: float = 0.0
    """With `parallel`, the share by which each further running request lengthens all times."""
    host_tokens: int = 0
    """The size of a tier in host memory, which gets a copy of each block of a prompt."""
    host_load: float = 5.3e-6
    """Seconds to load one token from that tier. They lengthen a step."""
    shows_host_tokens: bool = False
    """Its metrics give that tier's size, and not only that there is one."""
    delay: float = 0.0
    """Seconds before a request reaches the scheduler, for the network and the tokenizer. They stall nobody else."""

    @property
    def context_tokens(self) -> int:
        """The longest request that it takes, prompt and answer together."""
        return min(self.kv_tokens, self.max_model_len or self.kv_tokens)

    def chunks(self, tokens: int) -> int:
        """How many chunks of a stream carry so many tokens."""
        return 1 + math.ceil((tokens - 1) / max(self.chunk_tokens, self.speculation))

    def slowed(self, factor: float) -> "EngineModel":
        """The same engine with every step `factor` times as long."""
        times = ("base", "prefill", "attention", "decode", "read", "adapter_load_s", "overhead", "host_load")
        return replace(self, **{name: getattr(self, name) * factor for name in (*times, "delay")})


ENGINES = {
    # On two H100s.
    "qwen3-32b": EngineModel(15e-3, 53e-6, 1.9e-9, 53e-6, 49e-9, kv_tokens=307_200),
    # On one H100.
    "llama3-8b": EngineModel(5.75e-3, 17.25e-6, 0.95e-9, 6e-6, 49e-9, kv_tokens=467_280, transfer=5.2e-6),
    # Not a GPU: llm-d-inference-sim with 8 slots, which is three times as slow when all are taken.
    "inference-sim": EngineModel(
        0.1,
        500e-6,
        0,
        0,
        0,
        32_768,
        max_running=8,
        max_model_len=8192,
        jitter=0,
        parallel=True,
        overhead=0.03,
        slowdown=2 / 7,
    ),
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
    loaded_tokens: int = field(default=0, init=False)
    """The part of those that came from host memory."""
    known_hit: int | None = field(default=None, init=False)
    """The cached tokens that a real engine reported for it, which a replay uses in place of the simulated hit."""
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


class CacheListener(Protocol):
    """Hears of each change to an engine's prefix cache."""

    def stored(self, generation: Generation, first: int) -> None:
        """The prompt's blocks from `first` on are new on the device."""

    def answered(self, generation: Generation, entry: Hashable, tokens: int) -> None:
        """What follows the prompt's last whole block stays cached, as one entry."""

    def evicted(self, entry: Hashable) -> None: ...

    def offloaded(self, stored: Sequence[Hashable], evicted: Sequence[Hashable]) -> None: ...

    def cleared(self) -> None: ...


class Engine(ABC):
    def __init__(self, model: EngineModel, rng: Random, *, leap: bool = False) -> None:
        """With `leap`, one `step` covers a whole run of steps in which nothing starts or ends."""
        self.model = model
        self.due = math.inf
        """When the step in progress ends; infinite while idle. `submit` and `abort` may move it."""
        self.waiting: deque[Generation] = deque()
        self.running: dict[Generation, None] = {}
        """Oldest first."""
        self.listener: CacheListener | None = None
        self.preemptions = 0
        self.queried_tokens = self.hit_tokens = 0
        """The prompt tokens that it has looked up in its cache, and those that it found."""
        self.host: OrderedDict[Hashable, None] = OrderedDict()
        """The blocks in host memory, next to be evicted first."""
        self._made_tokens: float = 0
        self._rng = rng
        self._leap = leap
        self._pins: dict[Hashable, int] = {}
        """For each block in use, the number of running requests that use it."""
        self._free: OrderedDict[Hashable, int] = OrderedDict()
        """The tokens in each block that is cached and unused, next to be evicted first."""
        self._loaded: dict[str, None] = {}
        """Adapters, the least recently admitted first."""
        self._loading_s = 0.0
        """Seconds that loading adapters and blocks adds to the next step."""
        self._used_tokens = 0
        """The KV that running requests hold."""
        self._free_tokens = 0

    def submit(self, generation: Generation, now: float) -> None:
        """Raises `ValueError` for a request that could never fit, as a model server answers 400."""
        if generation.prompt_tokens < 1 or generation.output_tokens < 1:
            raise ValueError("a request needs at least one prompt token and one output token")
        if (size := generation.prompt_tokens + generation.output_tokens) > self.model.context_tokens:
            raise ValueError(
                f"the request needs {size} tokens, and the engine holds {self.model.context_tokens}"
            )
        if not self.model.prefix_cache:
            generation.blocks = ()
        self.waiting.append(generation)
        self._arrived(now)

    @abstractmethod
    def abort(self, generation: Generation, now: float) -> None:
        """Frees what the request holds. Harmless if it has ended."""

    @abstractmethod
    def step(self) -> list[Generation]:
        """Ends the step that is `due` and begins the next. Returns those that got a first token or ended."""

    @abstractmethod
    def generated(self, generation: Generation) -> int:
        """Its output tokens so far, as of the last `step`."""

    @abstractmethod
    def progress(self, now: float) -> Iterator[tuple[Generation, int]]:
        """Each request that is decoding, with its output tokens at `now`, which is no later than `due`."""

    @abstractmethod
    def made_tokens(self, now: float) -> int:
        """All the output tokens that it has made by `now`, which is no later than `due`."""

    def transfer_s(self, generation: Generation) -> float:
        """How long it takes to receive a prompt's KV from a prefill server. Cached blocks are not sent."""
        return self.model.transfer * (generation.prompt_tokens - self.cached(generation.blocks))

    def cached(self, blocks: Sequence[Hashable], *, or_host: bool = True) -> int:
        """How many leading tokens of this prompt are on the device, or else in host memory."""
        count, pins, free, host = 0, self._pins, self._free, self.host if or_host else ()
        for block in blocks:
            if block not in pins and block not in free and block not in host:
                break
            count += 1
        return count * self.model.block_tokens

    def forget(self, *, keep_host: bool = False) -> None:
        """Empties the prefix cache, but for what running requests hold."""
        if not keep_host:
            self.host.clear()
        if self.listener:
            self.listener.cleared()
        self._free.clear()
        self._free_tokens = 0

    def restart(self) -> None:
        """Empties the cache and zeroes the counters. Abort its requests first."""
        self.forget()
        self.queried_tokens = self.hit_tokens = self._made_tokens = 0

    def gauges(self, now: float) -> Gauges:
        """What a scrape would show at `now`, which is no later than `due`."""
        used, idle = min(1.0, self._held_tokens(now) / self.model.kv_tokens), self.model.idle_kv_usage
        return Gauges(len(self.waiting), len(self.running), idle + (1 - idle) * used)

    def adapters(self) -> tuple[frozenset[str], frozenset[str]]:
        """Those of running requests, and the others that waiting requests need."""
        if not self._loaded:
            return _NO_ADAPTERS
        running = frozenset(g.adapter for g in self.running if g.adapter)
        return running, frozenset(g.adapter for g in self.waiting if g.adapter) - running

    @abstractmethod
    def _arrived(self, now: float) -> None:
        """A request has joined `waiting`."""

    def _held_tokens(self, now: float) -> int:
        return self._used_tokens

    def _admit(self, spare_tokens: int = 0) -> Generation | None:
        """Starts the next waiting request, if there is room for it and `spare_tokens` more."""
        model, generation, pins = self.model, self.waiting[0], self._pins
        if generation.adapter and len(active := self.adapters()[0]) >= model.max_adapters:
            # Requests whose adapter has no slot are passed over.
            if not (able := next((g for g in self.waiting if not g.adapter or g.adapter in active), None)):
                return None
            generation = able
        size = generation.prompt_tokens + generation._made
        need = size
        for block in generation.blocks:
            if block not in pins:
                break
            need -= model.block_tokens
        if (
            len(self.running) >= model.max_running
            or self._used_tokens + spare_tokens + need > model.kv_tokens
        ):
            return None
        self._evict()
        generation._computed = min(self.cached(generation.blocks), size - 1)
        if generation.known_hit is not None and generation.first_token_at is None:
            generation._computed = min(generation.known_hit, size - 1)
        if self.listener:
            self.listener.stored(
                generation, self.cached(generation.blocks, or_host=False) // model.block_tokens
            )
        loaded = self._use_host(generation) if model.host_tokens else 0
        if generation.first_token_at is None:
            generation.loaded_tokens = loaded
            generation.cached_tokens = generation._computed
            if model.prefix_cache:
                self.queried_tokens += size
                self.hit_tokens += generation.cached_tokens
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
        if generation.adapter:
            self._load(generation.adapter)
        return generation

    def _use_host(self, generation: Generation) -> int:
        """Loads the part of a hit that only host memory has, and returns its tokens. Copies the prompt there."""
        model, host = self.model, self.host
        loaded = max(0, generation._computed - self.cached(generation.blocks, or_host=False))
        self._loading_s += model.host_load * loaded
        new = [block for block in generation.blocks if block not in host] if self.listener else []
        for block in reversed(generation.blocks):
            host[block] = None
            host.move_to_end(block)
        excess = len(host) - model.host_tokens // model.block_tokens
        evicted = [host.popitem(False)[0] for _ in range(excess)]
        if self.listener:
            self.listener.offloaded(new, evicted)
        return loaded

    def _load(self, adapter: str) -> None:
        if adapter in self._loaded:
            del self._loaded[adapter]
        else:
            self._loading_s += self.model.adapter_load_s
            if len(self._loaded) >= self.model.max_adapters:
                active = self.adapters()[0]
                del self._loaded[next(name for name in self._loaded if name not in active)]
        self._loaded[adapter] = None

    def _release(self, generation: Generation) -> None:
        """Frees a request's KV, which stays cached until it is evicted."""
        self._evict()
        del self.running[generation]
        pins, free, block_tokens = self._pins, self._free, self.model.block_tokens
        # What follows the last whole block stays cached too, though no later prompt will match it.
        freed = generation.prompt_tokens + generation._made - len(generation.blocks) * block_tokens
        if freed:
            free[entry := object()] = freed
            if self.listener:
                self.listener.answered(generation, entry, freed)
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
        while self.listener and held > room and free:
            entry, tokens = free.popitem(False)
            held -= tokens
            self.listener.evicted(entry)
        while held > room and free:
            held -= free.popitem(False)[1]
        self._free_tokens = held
