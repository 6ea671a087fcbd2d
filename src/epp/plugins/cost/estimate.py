"""How long a request is in tokens, estimated from its bytes and from the requests that came before it."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import msgspec

from epp.plugin import BYTES_PER_TOKEN, CacheMatch, Lease, Request
from epp.plugins.cost.cache_model import PromptHashes
from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.prefill_queue import LeaseLoad
from epp.plugins.cost.turns import Answer, StoredResponse, Turns
from epp.plugins.prefix.index import seed_of

MAX_TOKENS = 10_000_000
"""A model server that reports a larger count is not believed."""
_MAX_HASHED_PROMPTS = 16
"""The items of a batch that are matched against caches."""
_MEDIA_TOKENS = 1000
"""The first guess at one image, sound or file."""
_MAX_MEDIA_PROMPTS = 4096
_MAX_CHOICES = 1024
_MEAN_WINDOW = 200


class RequestEstimate(msgspec.Struct):
    """A request as the cost model sees it. It is made once, for all profiles."""

    model: str
    hashes: list[PromptHashes]
    prompt_bytes: int
    prompts: int
    """One for each item of a batch."""
    sequences: int
    """One for each answer that is wanted to each of them."""
    bytes_per_token: float
    prompt_tokens: float
    output_tokens: float
    """The expected length of its answer."""
    media_tokens: float = 0.0
    """The part of `prompt_tokens` that is images, sounds and files."""
    earlier_media_tokens: Mapping[int, float] | None = None
    """The same for earlier prompts, by the key that each ended with. None if this one has no media."""
    turns: Turns | None = None
    sent_keys: Sequence[int] = ()
    """Those of its own text, if `hashes` stand for a stored response and that text."""
    answer: Answer | None = None
    """The earlier answer that its prompt probably contains, as of the last `match`."""
    counted_extra_tokens: float = 0.0
    """How many more tokens the engine counted in the turn before than its bytes suggest. It may be negative."""
    destination: tuple[EndpointLoad, LeaseLoad] | None = None
    """Where its answer is booked, once it is."""
    holders: int = 0
    """How many endpoints hold its longest match, if only some of them are scored."""
    _forwarded: bool = False
    _matched_loads: Sequence[EndpointLoad] = ()
    _matched_tokens: Sequence[float] = ()
    _predicted_ttft_s: Sequence[float] = ()

    def match(self, loads: Sequence[EndpointLoad]) -> tuple[list[float], list[int]]:
        """The prompt's tokens that each endpoint has cached, and its bytes that running requests hold there."""
        caches = [load.memory.cache for load in loads]
        cached, pinned = self.hashes[0].match(caches) if self.hashes else ([0] * len(loads), [0] * len(loads))
        for hashes in self.hashes[1:]:
            more_cached, more_pinned = hashes.match(caches)
            cached = [a + b for a, b in zip(cached, more_cached, strict=True)]
            pinned = [a + b for a, b in zip(pinned, more_pinned, strict=True)]
        ratio = self.bytes_per_token
        if self.earlier_media_tokens and (prefix := self.prefix) is not None:
            # Media stand in a prompt as short digests. They are known to be in a match only if it is a whole
            # earlier prompt that had some: a shared opening is usually followed by new ones.
            media_tokens, best = min(self.media_tokens, self.earlier_media_tokens.get(prefix, 0)), max(cached)
            cached = [size + round(media_tokens * ratio) if size == best else size for size in cached]
        if self.turns and (answer := self.turns.quoted(self.prefix, self.prompt_bytes)):
            self.answer, best = answer, max(cached)
            if answer.prompt_tokens and not self.counted_extra_tokens:
                self.counted_extra_tokens = answer.prompt_tokens - answer.prompt_bytes / ratio
                self.prompt_tokens += self.counted_extra_tokens
            scale = 1 + self.counted_extra_tokens * ratio / answer.prompt_bytes
            with_answer = round(best * scale + answer.size * self.turns.share)
            cached = [
                with_answer if size == best and cache.holds_answer(answer.serial) else round(size * scale)
                for size, cache in zip(cached, caches, strict=True)
            ]
        # An engine always computes the last token.
        most = self.prompt_tokens - 1
        return [tokens if (tokens := size / ratio) < most else most for size in cached], pinned

    @property
    def prefix(self) -> int | None:
        """Names the longest match that was found for its prompt, or for the first of a batch."""
        return self.hashes[0].matched_key if self.hashes else None

    def bytes_of(self, cached_tokens: float) -> int:
        """The length in the prompt of a match."""
        share_of_turn = (
            min(1.0, cached_tokens / self.answer.prompt_tokens)
            if self.answer and self.answer.prompt_tokens
            else 0.0
        )
        return round((cached_tokens - share_of_turn * self.counted_extra_tokens) * self.bytes_per_token)

    def offloaded_share(self, load: EndpointLoad) -> float:
        """The part of its match that the endpoint must load from a slower tier. A batch goes by its first prompt."""
        return self.hashes[0].offloaded_share(load.memory.cache) if self.hashes else 0.0

    def remember_matches(
        self, loads: Sequence[EndpointLoad], cached_tokens: Sequence[float], ttft_s: Sequence[float] = ()
    ) -> None:
        """Keeps the latest matches. Once the request is booked, a new match would find its own prompt."""
        self._matched_loads, self._matched_tokens, self._predicted_ttft_s = loads, cached_tokens, ttft_s

    def remembered_ttft_s(self, load: EndpointLoad) -> float | None:
        try:
            return self._predicted_ttft_s[self._matched_loads.index(load)]
        except (ValueError, IndexError):
            return None

    def remembered_match(self, load: EndpointLoad) -> float | None:
        try:
            return self._matched_tokens[self._matched_loads.index(load)]
        except ValueError:
            return None

    def cached_tokens(self, load: EndpointLoad) -> float:
        """What the endpoint had cached when it was scored, or has now if it was not."""
        if (tokens := self.remembered_match(load)) is None:
            (tokens,), _ = self.match([load])
            if not self._forwarded:
                self.remember_matches([load], [tokens])
        return tokens

    def cache_match(self, load: EndpointLoad, matched_tokens: float) -> CacheMatch:
        """A match as plugins see it: by tier, and cut to the trust that the endpoint's hits have earned."""
        tokens = matched_tokens * load.hit_trust
        size = min(self.prompt_bytes, self.bytes_of(tokens))
        offloaded = tokens * self.offloaded_share(load)
        tiers = {"gpu": tokens - offloaded, "cpu": offloaded} if offloaded else {"gpu": tokens}
        return CacheMatch(tiers, size, size / self.prompt_bytes)

    def match_pool(self, loads: Sequence[EndpointLoad]) -> list[float]:
        """`match`, remembered unless a scorer's matches already are."""
        tokens, _ = self.match(loads)
        if not (self._matched_loads or self._forwarded):
            self.remember_matches(loads, tokens)
        return tokens

    def drop_text(self) -> None:
        """Frees what only a pick needs, since a stream may stay open for minutes."""
        self._matched_loads = self._matched_tokens = self._predicted_ttft_s = ()
        self._forwarded = True
        for hashes in self.hashes:
            hashes.drop_text()


class Mean:
    """The mean of about the last 200 values, starting from a guess that counts as `guesses` of them."""

    __slots__ = ("_count", "value")

    def __init__(self, guess: float, guesses: int = 1) -> None:
        self.value = guess
        self._count = guesses

    def add(self, value: float) -> None:
        if self._count < _MEAN_WINDOW:
            self._count += 1
        self.value += (value - self.value) / self._count


class Lengths:
    """The pool's typical prompt and answer, and how many bytes make a token."""

    def __init__(self) -> None:
        self.bytes_per_token = float(BYTES_PER_TOKEN)
        self.prompt_tokens = Mean(1000)
        self.output_tokens = Mean(256)
        self.media_tokens = Mean(_MEDIA_TOKENS)
        self.prefill_work = Mean(1000)
        """What is left of a prompt after its cache hit."""
        self.turns = Turns()
        self._prompts_media: OrderedDict[int, float] = OrderedDict()
        self._counted_bytes = Mean(100.0 * BYTES_PER_TOKEN)
        self._counted_tokens = Mean(100.0)

    def estimate(self, request: Request) -> RequestEstimate:
        seed, size = seed_of(request), request.prompt_bytes
        ratio = BYTES_PER_TOKEN if request.tokenized else self.bytes_per_token
        if not request.prefills:
            return RequestEstimate(request.target_model, [], 0, 1, 1, ratio, 1.0, 1.0)
        items = request.media_items or request.has_media
        media_tokens = items and min(MAX_TOKENS, self.media_tokens.value * items)
        tokens, output = size / ratio + media_tokens, self.output_tokens.value
        if not request.api or not size:
            # An upload, or a body too costly to decode. Its size says little of its tokens.
            tokens = tokens or min(request.body_bytes / ratio, self.prompt_tokens.value)
        if not request.has_output or not tokens:
            output = 1
        elif request.max_tokens is not None and 0 < request.max_tokens < output:
            output = request.max_tokens
        hashes = [PromptHashes(prompt, seed) for prompt in request.prompts[:_MAX_HASHED_PROMPTS]]
        prompts, sent_keys = (
            len(request.prompts) or 1,
            hashes[0].keys if request.response_id and hashes else (),
        )
        if (
            request.response_id
            and hashes
            and (whole := self.turns.continued(request.response_id, hashes[0], size, ratio))
        ):
            hashes, size = [whole[0]], whole[1]
            tokens = size / ratio + media_tokens
        return RequestEstimate(
            request.target_model,
            hashes,
            size,
            prompts,
            prompts * min(_MAX_CHOICES, request.choices) if request.choices > 1 else prompts,
            ratio,
            max(1.0, tokens),
            output,
            media_tokens,
            self._prompts_media if items else None,
            self.turns if request.is_conversation else None,
            sent_keys,
        )

    def note_media(self, estimate: RequestEstimate) -> None:
        """Remembers a booked prompt's media, for the later turns that will match all of it."""
        if estimate.hashes and (key := estimate.hashes[0].end_key) is not None:
            self._prompts_media[key] = estimate.media_tokens
            if len(self._prompts_media) > _MAX_MEDIA_PROMPTS:
                self._prompts_media.popitem(last=False)

    def note_answer(self, lease: Lease, estimate: RequestEstimate, serial: int, tokens: float) -> None:
        """Remembers a finished answer, for the turn that will contain it or name it."""
        hashes = estimate.hashes[0]
        if (key := hashes.end_key) is not None:
            size, counted = estimate.prompt_bytes, plausible(lease.usage.prompt_tokens)
            if estimate.media_tokens or not (counted and 1 <= size / counted <= 12):
                counted = None
            self.turns.add(key, Answer(serial, int(tokens * self.bytes_per_token), size, counted))
        if lease.response_id:
            tokens += plausible(lease.usage.prompt_tokens) or estimate.prompt_tokens
            history = PromptHashes.from_keys(hashes.keys, hashes.sizes)
            self.turns.store(
                lease.response_id, StoredResponse(history, estimate.sent_keys or hashes.keys, tokens)
            )

    def learn(self, lease: Lease, estimate: RequestEstimate, output_tokens: int | None) -> None:
        """Updates the typical lengths from one completed request."""
        request, size = lease.request, estimate.prompt_bytes
        if not request.api or not size or not request.has_output:
            return
        self.prompt_tokens.add(estimate.prompt_tokens / estimate.prompts)
        if output_tokens:
            self.output_tokens.add(output_tokens / estimate.sequences)
        tokens = plausible(lease.usage.prompt_tokens)
        if tokens and (items := request.media_items or request.has_media):
            self.media_tokens.add(max(1.0, (tokens - size / self.bytes_per_token) / items))
        # Templates and server-side history add tokens that we never saw, so wild ratios are left out.
        elif tokens and not request.tokenized and 1 <= size / tokens <= 12:
            self._counted_bytes.add(size)
            self._counted_tokens.add(tokens)
            self.bytes_per_token = min(8.0, max(1.5, self._counted_bytes.value / self._counted_tokens.value))


def reported_hit(lease: Lease, booked: LeaseLoad) -> int | None:
    """The cached tokens in its `usage`. With several sequences, engines report one of them or a sum."""
    return plausible(lease.usage.cached_tokens) if booked.sequences == 1 else None


def plausible(tokens: int | None) -> int | None:
    """A count that a model server reported, or None if it cannot be true."""
    return tokens if tokens is not None and 0 <= tokens <= MAX_TOKENS else None


def output_tokens_of(lease: Lease) -> int | None:
    """The length of a finished answer: as reported, or else as its stream suggests. None if it is unknown."""
    if not lease.request.has_output:
        return 1
    if (reported := plausible(lease.usage.output_tokens)) is not None:
        return reported
    if lease.first_token_at is None:
        return None
    # Most chunks hold one token, which makes their number exact. Longer ones hold several.
    by_size = lease.output_bytes // BYTES_PER_TOKEN
    return (by_size if by_size > 1.5 * lease.output_events else lease.output_events or lease.chunks) or None
