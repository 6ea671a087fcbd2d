"""The cost policy's memory: an account for each endpoint, and what the whole pool has taught us."""

from dataclasses import dataclass
from itertools import count

from epp.plugin import BYTES_PER_TOKEN, CacheMatch, Context, Endpoint, Lease, Observer, Outcome, Request
from epp.plugins.cost.cache_model import Chain
from epp.plugins.cost.endpoint_load import Account, Flight
from epp.plugins.cost.speeds import Mean, Speeds, prefill_work
from epp.plugins.prefix.index import seed_of

PLUGIN_TYPE = "cost-scorer"
_MAX_CHAINS = 16
"""Items of a batch that are matched against caches."""
_MEDIA_TOKENS = 1000
_MAX_MODELS = 1024
_MAX_TOKENS = 10_000_000


@dataclass(slots=True)
class Reading:
    """A request, measured once for all profiles."""

    chains: list[Chain]
    size: int
    seats: int
    bytes_per_token: float
    tokens: float
    output: float
    """The expected length of its answer."""
    matched: tuple[list[Account], list[float]]
    """The endpoints last scored, and its tokens that each had cached."""
    destination: tuple[Account, Flight] | None = None


class Books(Observer):
    def __init__(self, context: Context) -> None:
        self.speeds = Speeds()
        self.bytes_per_token = float(BYTES_PER_TOKEN)
        self.prompt_tokens = Mean(1000)
        self.output_tokens = Mean(256)
        self.accounts: dict[Endpoint, Account] = {}
        self.adapters: dict[str, None] = {}
        """The model names that some endpoint has reported as LoRA adapters."""
        self._context = context
        self._clock = context.clock
        self._flights: dict[Lease, tuple[Account, Flight]] = {}
        self._counted_bytes = Mean(100.0 * BYTES_PER_TOKEN)
        self._counted_tokens = Mean(100.0)
        self._serials = count()
        self._aged_at = context.clock()

    def read(self, request: Request) -> Reading:
        reading: Reading | None = request.state.get(self)
        if reading is None:
            seed, size = seed_of(request), request.prompt_bytes
            ratio = BYTES_PER_TOKEN if request.tokenized else self.bytes_per_token
            tokens, output = size / ratio + _MEDIA_TOKENS * request.has_media, self.output_tokens.value
            if not request.api:
                # An upload's size says little of its tokens.
                tokens = tokens or min(request.body_bytes / ratio, self.prompt_tokens.value)
            if not request.has_output or not tokens:
                output = 1
            elif request.max_tokens is not None and 0 < request.max_tokens < output:
                output = request.max_tokens
            chains = [Chain(prompt, seed) for prompt in request.prompts[:_MAX_CHAINS]]
            reading = Reading(
                chains, size, len(request.prompts) or 1, ratio, max(1.0, tokens), output, ([], [])
            )
            request.state[self] = reading
        return reading

    def match(self, reading: Reading, accounts: list[Account]) -> tuple[list[float], list[int]]:
        """The prompt's tokens that each endpoint has cached, and its bytes that each has pinned."""
        pictures = [account.picture for account in accounts]
        zeros = [0] * len(accounts)
        cached, pinned = reading.chains[0].match(pictures) if reading.chains else (zeros, zeros)
        for chain in reading.chains[1:]:
            more_cached, more_pinned = chain.match(pictures)
            cached = [a + b for a, b in zip(cached, more_cached, strict=True)]
            pinned = [a + b for a, b in zip(pinned, more_pinned, strict=True)]
        # An engine always computes the last token.
        ratio, most = reading.bytes_per_token, reading.tokens - 1
        tokens = [hit if (hit := size / ratio) < most else most for size in cached]
        reading.matched = accounts, tokens
        return tokens, pinned

    def age(self, now: float) -> None:
        if (elapsed := now - self._aged_at) > 10:
            self._aged_at = now
            for account in self.accounts.values():
                account.prefill_factor.age(elapsed)
                account.decode_factor.age(elapsed)

    def cache_match(self, request: Request, endpoint: Endpoint) -> CacheMatch | None:
        reading, account = self.read(request), self.accounts.get(endpoint)
        if account is None or not reading.size:
            return None
        if account not in reading.matched[0]:
            self.match(reading, [account])
        tokens = reading.matched[1][reading.matched[0].index(account)]
        size = round(tokens * reading.bytes_per_token)
        return CacheMatch({"gpu": tokens}, size, size / reading.size)

    def cache_blocks(self) -> int:
        return sum(len(a.picture.pins) + len(a.picture.free) for a in self.accounts.values())

    def endpoint_added(self, endpoint: Endpoint) -> None:
        if endpoint not in self.accounts:
            self.accounts[endpoint] = Account(self._clock())
            self.scraped(endpoint)

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        if account := self.accounts.pop(endpoint, None):
            # Its open requests keep the account, perhaps for minutes.
            account.picture.forget()

    def scraped(self, endpoint: Endpoint) -> None:
        if account := self.accounts.get(endpoint):
            metrics = endpoint.metrics
            account.fresh_until = metrics.at + max(self._context.staleness, 3 * metrics.interval)
            account.reconcile(metrics, self.bytes_per_token)
            account.settle(self._clock(), self.bytes_per_token)
            if metrics.running_lora or metrics.waiting_lora:
                for name in metrics.running_lora | metrics.waiting_lora:
                    _touch(self.adapters, name, _MAX_MODELS)

    def booked(self, lease: Lease) -> None:
        request, now = lease.request, self._clock()
        if (account := self.accounts.get(lease.endpoint)) is None or lease.stage not in ("", "prefill"):
            return
        reading = self.read(request)
        if account not in reading.matched[0]:
            self.match(reading, [account])
        cached, speed = reading.matched[1][reading.matched[0].index(account)], self._prefill_speed(account)
        work = prefill_work(reading.tokens, cached, reading.seats)
        flight = Flight(
            reading.seats, reading.tokens, cached, work, account.progress(now, speed), account.step
        )
        flight.typical = bool(request.api) and reading.destination is None and not account.queued
        account.book(flight, now, speed)
        self._flights[lease] = account, flight
        account.models[request.target_model] = account.models.get(request.target_model, 0) + 1
        pinned = account.picture.pinned_bytes
        for chain in reading.chains:
            account.picture.pin(chain)
        if request.late:
            # Its prefill is probably over, and scrapes have been counting it as someone else's.
            account.withdraw(flight, now, speed)
            account.foreign = max(0, account.foreign - flight.seats)
            claimed = (account.picture.pinned_bytes - pinned) / self.bytes_per_token
            account.unbooked = max(0.0, account.unbooked - claimed)
        self._shrink(account)
        account.settle(now, self.bytes_per_token)
        if not lease.stage:
            reading.destination = account, flight
        elif reading.destination:
            decoder, spared = reading.destination
            decoder.withdraw(spared, now, self._prefill_speed(decoder))
            spared.typical = False

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        if reading := lease.request.state.get(self):
            reading.matched = [], []
            for chain in reading.chains:
                chain.drop_text()

    def first_token(self, lease: Lease) -> None:
        if found := self._flights.get(lease):
            (account, flight), now = found, self._clock()
            speed = self._prefill_speed(account)
            account.prefilled(flight, now, speed, just_now=True)
            flight.first_progress, flight.first_step = account.progress(now, speed), account.step

    def released(self, lease: Lease) -> None:
        if not (found := self._flights.pop(lease, None)):
            return
        (account, flight), now, request = found, self._clock(), lease.request
        reading, speed = self.read(request), self._prefill_speed(account)
        completed = lease.outcome is Outcome.COMPLETED
        computed = completed or (lease.outcome is Outcome.ABORTED and lease.first_token_at is not None)
        if computed:
            account.prefilled(flight, now, speed, just_now=False)
        else:
            account.withdraw(flight, now, speed)
        output = _output_tokens(lease)
        if completed and not lease.stage:
            self._count(lease, reading, output)
            if flight.typical and not request.late:
                self._time(lease, account, flight, output)
        made = 0 if lease.stage or not computed else reading.output if output is None else output
        self._shrink(account)
        account.release(flight, now, made)
        if made > 1:
            account.picture.fill(next(self._serials), int(made * self.bytes_per_token))
        for chain in reading.chains:
            account.picture.unpin(chain, computed and request.fills_cache)
        account.settle(now, self.bytes_per_token)
        if (others := account.models.pop(request.target_model) - 1) > 0:
            account.models[request.target_model] = others
        if computed and (slots := lease.endpoint.metrics.max_lora):
            # One more than its slots, since the base model takes none.
            _touch(account.recent_models, request.target_model, min(slots, _MAX_MODELS) + 1)

    def _prefill_speed(self, account: Account) -> float:
        return self.speeds.prefill * account.prefill_factor.value

    def _shrink(self, account: Account) -> None:
        account.picture.shrink((account.remembered - account.unbooked) * self.bytes_per_token)

    def _count(self, lease: Lease, reading: Reading, output: int | None) -> None:
        """Learns how long requests are, and how many bytes make a token."""
        request = lease.request
        if not request.api or not request.has_output:
            return
        self.prompt_tokens.add(reading.tokens / reading.seats)
        if output:
            self.output_tokens.add(output / reading.seats)
        tokens = _plausible(lease.usage.prompt_tokens)
        # Templates and server-side history add tokens that we never saw, so wild ratios are left out.
        if tokens and not (request.tokenized or request.has_media) and 1 <= reading.size / tokens <= 12:
            self._counted_bytes.add(reading.size)
            self._counted_tokens.add(tokens)
            self.bytes_per_token = min(8.0, max(1.5, self._counted_bytes.value / self._counted_tokens.value))

    def _time(self, lease: Lease, account: Account, flight: Flight, output: int | None) -> None:
        """Learns speeds. This waits for the end, when we know that the request worked and how long it was."""
        now, usage = self._clock(), lease.usage
        tokens = _plausible(usage.prompt_tokens) or flight.tokens
        cached = _plausible(usage.cached_tokens)
        hit = min(tokens - 1, flight.cached * tokens / flight.tokens if cached is None else cached)
        began = flight.progress + flight.work - prefill_work(tokens, hit, flight.seats)
        progress, step = account.progress(now, self._prefill_speed(account)), account.step
        own = account.prefill_factor, account.decode_factor
        steps = (output or 0) / flight.seats - 1
        # A request waits half a step to be seen, and its prefill takes at least one.
        if lease.first_token_at is not None:
            ahead = max(0, flight.first_progress - began)
            self.speeds.learn(lease.first_token_at - lease.started, ahead, 1.5 * flight.step, own)
            if steps >= 4:
                stalls = max(0, progress - flight.first_progress)
                self.speeds.learn(
                    now - lease.first_token_at, stalls, steps * (flight.first_step + step) / 2, own
                )
            return
        seconds, prefill, step = now - lease.started, max(0, progress - began), (flight.step + step) / 2
        if output is not None:
            self.speeds.learn(seconds, prefill, 1.5 * flight.step + max(0, steps) * step, own)
            return
        # A slow engine cannot be told from a long answer, and a wrong speed would do far more harm.
        self.speeds.bound(seconds, prefill)
        decoding = seconds - self._prefill_speed(account) * prefill
        per_token = self.speeds.decode * account.decode_factor.value * step
        self.output_tokens.add(min(_MAX_TOKENS, max(1.0, decoding / per_token)))


def _plausible(tokens: int | None) -> int | None:
    return tokens if tokens is not None and 0 <= tokens <= _MAX_TOKENS else None


def _output_tokens(lease: Lease) -> int | None:
    if not lease.request.has_output:
        return 1
    if (reported := _plausible(lease.usage.output_tokens)) is not None:
        return reported
    return lease.chunks if lease.first_token_at is not None and lease.chunks else None


def _touch(recent: dict[str, None], name: str, limit: int) -> None:
    recent.pop(name, None)
    recent[name] = None
    while len(recent) > limit:
        del recent[next(iter(recent))]
