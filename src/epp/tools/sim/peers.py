"""Other routers' rules, for comparison. They work in true token counts, which a picker never has."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from itertools import count, takewhile

from epp.plugin import Context, Endpoint, Lease, Observer, Request, Route
from epp.tools.sim.simulation import Engines
from epp.tools.sim.text import Prompt
from epp.tools.sim.workloads import Job


def _prompt(request: Request) -> Prompt:
    job: Job = request.state[Job]
    return job.prompt


class Peer(Observer):
    """A profile handler that needs no profile: the lowest cost wins, and ties fall at random."""

    def __init__(self, context: Context, engines: Engines) -> None:
        self._rng = context.rng
        self._engines = engines

    def costs(self, prompt: Prompt) -> Sequence[float]:
        raise NotImplementedError

    def route(self, request: Request, run: Callable[[str], Sequence[Endpoint]]) -> Route:
        costs = self.costs(_prompt(request))
        least = min(costs)
        return Route([self._rng.choice([e for e, c in zip(self._engines, costs, strict=True) if c == least])])


class RoundRobin(Peer):
    def __init__(self, context: Context, engines: Engines) -> None:
        super().__init__(context, engines)
        self._turns = count()

    def costs(self, prompt: Prompt) -> Sequence[float]:
        turn = next(self._turns) % len(self._engines)
        return [i != turn for i in range(len(self._engines))]


class LeastRequest(Peer):
    """The fewest requests in flight among all endpoints, which is better than Envoy's default of two random choices."""

    def costs(self, prompt: Prompt) -> Sequence[float]:
        return [endpoint.inflight for endpoint in self._engines]


class CacheAware(Peer):
    """The rule of vLLM's and SGLang's routers: the best match in what was sent, unless load is lopsided."""

    _HISTORY_BLOCKS = 16_000_000 // Prompt.BLOCK_TOKENS

    def __init__(self, context: Context, engines: Engines) -> None:
        super().__init__(context, engines)
        self._sent: dict[Endpoint, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def costs(self, prompt: Prompt) -> Sequence[float]:
        loads = [endpoint.inflight for endpoint in self._engines]
        if max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads):
            return loads
        matches = [len(list(takewhile(self._sent[e].__contains__, prompt.blocks))) for e in self._engines]
        if (best := max(matches)) * prompt.block_tokens <= 0.3 * prompt.tokens:
            return loads
        return [load if match == best else float("inf") for load, match in zip(loads, matches, strict=True)]

    def booked(self, lease: Lease) -> None:
        sent = self._sent[lease.endpoint]
        for block in reversed(_prompt(lease.request).blocks):
            sent[block] = None
            sent.move_to_end(block)
        while len(sent) > self._HISTORY_BLOCKS:
            sent.popitem(last=False)


class _KnowsCaches(Peer):
    """Knows every cache's true contents without delay, as the engines' KV events would nearly give."""

    def __init__(self, context: Context, engines: Engines) -> None:
        super().__init__(context, engines)
        self._queued_tokens: dict[Endpoint, int] = defaultdict(int)
        self._lease_tokens: dict[Lease, int] = {}

    def _prefill(self, endpoint: Endpoint, prompt: Prompt) -> int:
        """The tokens that the endpoint must prefill before this prompt's first token."""
        return self._queued_tokens[endpoint] + max(
            1, prompt.tokens - self._engines[endpoint].cached(prompt.blocks)
        )

    def booked(self, lease: Lease) -> None:
        total = self._prefill(lease.endpoint, _prompt(lease.request))
        self._lease_tokens[lease] = total - self._queued_tokens[lease.endpoint]
        self._queued_tokens[lease.endpoint] = total

    def first_token(self, lease: Lease) -> None:
        self._queued_tokens[lease.endpoint] -= self._lease_tokens.pop(lease, 0)

    def released(self, lease: Lease) -> None:
        self.first_token(lease)


class LMetric(_KnowsCaches):
    """Tokens to prefill, times the batch's size."""

    def costs(self, prompt: Prompt) -> Sequence[float]:
        return [self._prefill(endpoint, prompt) * (endpoint.inflight + 1) for endpoint in self._engines]


class Dynamo(_KnowsCaches):
    """Tokens to prefill, plus the distinct prompt tokens of the active requests and this one."""

    def __init__(self, context: Context, engines: Engines) -> None:
        super().__init__(context, engines)
        self._blocks: dict[Endpoint, Counter[int]] = defaultdict(Counter)
        self._tails: dict[Endpoint, int] = defaultdict(int)

    def costs(self, prompt: Prompt) -> Sequence[float]:
        costs = []
        for endpoint in self._engines:
            active = self._blocks[endpoint]
            distinct = len(active) - len(list(takewhile(active.__contains__, prompt.blocks)))
            held = distinct * prompt.block_tokens + self._tails[endpoint] + prompt.tokens
            costs.append(self._prefill(endpoint, prompt) + held)
        return costs

    def booked(self, lease: Lease) -> None:
        super().booked(lease)
        prompt = _prompt(lease.request)
        self._blocks[lease.endpoint].update(prompt.blocks)
        self._tails[lease.endpoint] += prompt.tokens % prompt.block_tokens

    def released(self, lease: Lease) -> None:
        super().released(lease)
        prompt, active = _prompt(lease.request), self._blocks[lease.endpoint]
        self._tails[lease.endpoint] -= prompt.tokens % prompt.block_tokens
        for block in prompt.blocks:
            if others := active.pop(block) - 1:
                active[block] = others
