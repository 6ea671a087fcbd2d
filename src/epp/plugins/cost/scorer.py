"""The default policy: what a request would cost on each endpoint, in seconds, to itself and to others."""

from collections.abc import Sequence

from epp.plugin import Context, Endpoint, Request, Scores, register
from epp.plugins.cost.endpoint_load import Account
from epp.plugins.cost.model import PLUGIN_TYPE, Books
from epp.plugins.cost.speeds import prefill_work

TERMS = ("backlog", "queue", "prefill", "lost_hit", "stall", "crowding", "decode", "memory_wait")

_BACKLOG = 2.0
"""Joining a backlog also lengthens the step that the prompts ahead finish in."""
_LOST_HIT = 2.0
"""A second copy of a prefix evicts something else, which must be computed again in its turn."""
_LATER_TOKENS = 0.2
"""What a second counts for when it is spread over an answer, against one before the first token."""
_FELT_STALL = 1.0
"""Seconds. A pause much shorter than this is lost among an answer's other gaps."""
_MEMORY_WAIT = 10.0
_SHORTEST_TURN = 0.05
_ADAPTER_LOAD = 0.25
_UNSEEN = 1.0
_FIRST_SCRAPE = 5.0


@register(PLUGIN_TYPE)
class CostScorer:
    """Prefers the endpoint where the request costs the fewest seconds, to itself and to others."""

    def __init__(self, context: Context) -> None:
        self._clock = context.clock
        self.books = context.shared(Books, lambda: Books(context))

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Scores:
        books, now = self.books, self._clock()
        books.age(now)
        accounts = [books.accounts[endpoint] for endpoint in endpoints]
        reading = books.read(request)
        hits, pins = books.match(reading, accounts)
        tokens, output, seats, best = reading.tokens, reading.output, reading.seats, max(hits)
        pool_prefill, pool_decode, ratio = books.speeds.prefill, books.speeds.decode, reading.bytes_per_token
        turn = max(_SHORTEST_TURN, pool_prefill * prefill_work(books.prompt_tokens.value, 0, 1))
        own_step = seats + tokens / 1000
        decoding = _LATER_TOKENS * output
        rows, ttfts, unseen = [], [], False
        last_hit = work = given_up = -1.0
        for account, hit, pinned in zip(accounts, hits, pins, strict=True):
            if account.fresh_until < now:
                account.expire(now, books.bytes_per_token)
                unseen = True
            if hit != last_hit:
                last_hit, work, given_up = hit, prefill_work(tokens, hit, seats), _LOST_HIT * (best - hit)
            s = pool_prefill * account.prefill_factor.value
            d = pool_decode * account.decode_factor.value
            step = d * (account.step + own_step)
            # A prompt waits half a step to be seen, and shares a whole one with those that are decoding.
            lag = 1.5 * step
            wait = account.until + lag - now if account.pending and account.until + lag > now else 0.0
            queue = account.queued * turn
            prefill = s * work
            others = _LATER_TOKENS * account.running
            stall = others * prefill * prefill / (prefill + _FELT_STALL)
            crowding = others * output * d * own_step
            decode = decoding * step * account.stretch
            memory_wait = 0.0
            if tokens > account.room and (over := tokens - pinned / ratio - account.room) > 0:
                memory_wait = _MEMORY_WAIT * over / account.used * books.output_tokens.value * step
            rows.append((_BACKLOG * wait, queue, prefill, s * given_up, stall, crowding, decode, memory_wait))
            ttfts.append(wait + queue + prefill + lag)
        costs = list(map(sum, rows))
        terms: dict[str, Sequence[float]] = dict(zip(TERMS, zip(*rows, strict=True), strict=True))
        if unseen:
            terms["unseen"] = self._unseen(endpoints, accounts, terms["queue"], now)
        if request.target_model in books.adapters:
            terms["adapter"] = [
                self._adapter(request.target_model, *pair) for pair in zip(endpoints, accounts, strict=True)
            ]
        for name in list(terms)[len(TERMS) :]:
            costs = [cost + extra for cost, extra in zip(costs, terms[name], strict=True)]
        least = min(costs)
        return Scores([least / cost for cost in costs], terms, {"cached_tokens": hits, "ttft": ttfts})

    def _unseen(
        self, endpoints: Sequence[Endpoint], accounts: list[Account], queues: Sequence[float], now: float
    ) -> list[float]:
        """An endpoint without fresh figures may be as busy as the others, or dead."""
        known = [queue for account, queue in zip(accounts, queues, strict=True) if account.fresh_until >= now]
        if not known:
            return [0.0] * len(accounts)
        usual = sum(known) / len(known)
        return [
            0.0
            if a.fresh_until >= now
            else usual + _UNSEEN * (now - a.joined > _FIRST_SCRAPE and not e.blank)
            for e, a in zip(endpoints, accounts, strict=True)
        ]

    def _adapter(self, name: str, endpoint: Endpoint, account: Account) -> float:
        """The wait for a LoRA adapter to be loaded, and before that for a slot to fall free."""
        metrics, books = endpoint.metrics, self.books
        if not metrics.max_lora or name in metrics.running_lora:
            return 0.0
        active = metrics.running_lora.union(filter(books.adapters.__contains__, account.models))
        if len(active) - (name in active) >= metrics.max_lora and account.running:
            step = books.speeds.decode * account.decode_factor.value * account.step
            return _ADAPTER_LOAD + books.output_tokens.value * step
        return 0.0 if name in active or name in account.recent_models else _ADAPTER_LOAD
