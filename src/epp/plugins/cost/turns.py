"""An engine caches its answers too. We never hash one, but know how long it was and which prompt it followed."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from epp.plugins.cost.cache_model import CacheModel, PromptHashes

_MAX_ANSWERS = 8192
_MAX_RESPONSES = 4096
_MAX_STORED_KEYS = 1024
_MAX_KEY_BYTES = 1 << 24
"""The most that one key may stand for in a message between replicas."""
_LEAST_QUOTED_SHARE = 0.6
"""A next turn that adds fewer bytes than this share of the answer cannot contain it."""
_DECAY = 0.98


class Answer(msgspec.Struct):
    serial: int
    """Names its entry in the cache model that holds it. No other has that entry."""
    size: int
    prompt_bytes: int
    """Of the prompt that it followed."""
    prompt_tokens: int | None
    """The same, as the engine counted it."""


class StoredResponse(NamedTuple):
    """A turn of the Responses API. The engine puts all of it before the prompt that names its id."""

    history: PromptHashes
    sent_keys: Sequence[int]
    """Of what its client sent. Instructions and tools come again with each turn."""
    tokens: float
    """Its history, its prompt and its answer."""


class StoredPrompt(PromptHashes):
    """A prompt that begins with a stored response. Each later turn is one key, since we have no text to hash."""

    __slots__ = ("_earlier",)

    def __init__(self, earlier: PromptHashes, key: int, size: int) -> None:
        super().__init__(b"", 0)
        self.keys, self.sizes = [*earlier.keys, key], [*earlier.sizes, min(size, _MAX_KEY_BYTES)]
        self._earlier = earlier.end_key

    def match(self, caches: Sequence[CacheModel]) -> tuple[list[int], list[int]]:
        cached, pinned = [0] * len(caches), [0] * len(caches)
        for i, cache in enumerate(caches):
            for key, size in zip(self.keys[:-1], self.sizes, strict=False):
                if key in cache.pins:
                    pinned[i] += size
                elif key not in cache.free:
                    break
                cached[i] += size
            else:
                self.matched_key = self._earlier
        return cached, pinned


class Turns:
    """The pool's recent answers, and how much of one the next turn finds cached."""

    def __init__(self) -> None:
        self.share = 1.0
        """Low if templates drop the reasoning from earlier turns, or clients edit them."""
        self._recent: dict[int, Answer] = {}
        """By the key that the prompt ended with."""
        self._older: dict[int, Answer] = {}
        self._responses: OrderedDict[int, StoredResponse] = OrderedDict()
        self._offered_tokens = self._found_tokens = 256.0

    def add(self, key: int, answer: Answer) -> None:
        # Two generations bound the memory with no work for each entry: the older is dropped whole.
        if len(self._recent) >= _MAX_ANSWERS // 2:
            self._older, self._recent = self._recent, {}
        self._recent[key] = answer

    def forget_answers(self) -> None:
        """Stored responses stay, since an engine's store outlives a spell of not being ready."""
        self._recent, self._older = {}, {}

    def quoted(self, prefix: int | None, prompt_bytes: int) -> Answer | None:
        """The answer that a prompt probably contains, if its match is the whole of an earlier prompt."""
        if prefix is None or (answer := self._recent.get(prefix) or self._older.get(prefix)) is None:
            return None
        return answer if prompt_bytes - answer.prompt_bytes >= _LEAST_QUOTED_SHARE * answer.size else None

    def check(self, answer_tokens: float, beyond_prompt_tokens: float) -> None:
        """Updates `share` from one turn's reported hit. Errors in single counts cancel out in the sum."""
        if beyond_prompt_tokens > -answer_tokens:
            self._offered_tokens = _DECAY * self._offered_tokens + answer_tokens
            self._found_tokens = _DECAY * self._found_tokens + min(beyond_prompt_tokens, 2 * answer_tokens)
            self.share = min(1.0, max(0.0, self._found_tokens / self._offered_tokens))

    def store(self, response_id: str, response: StoredResponse) -> None:
        if len(response.history.keys) < _MAX_STORED_KEYS:
            self._responses[_digest(response_id)] = response
            if len(self._responses) > _MAX_RESPONSES:
                self._responses.popitem(last=False)

    def continued(
        self, response_id: str, sent: PromptHashes, sent_bytes: int, bytes_per_token: float
    ) -> tuple[StoredPrompt, int] | None:
        """The prompt that the engine will build on a stored response, and its size. None if the id is unknown."""
        if (stored := self._responses.get(digest := _digest(response_id))) is None:
            return None
        alike = takewhile(
            lambda row: row[0] == row[1], zip(sent.keys, stored.sent_keys, sent.sizes, strict=False)
        )
        size = round(stored.tokens * bytes_per_token) + sent_bytes - sum(row[2] for row in alike)
        new_bytes = max(1, size - sum(stored.history.sizes))
        return StoredPrompt(stored.history, digest ^ (sent.end_key or 0), new_bytes), size


def _digest(response_id: str) -> int:
    return xxh3_64_intdigest(response_id.encode(errors="surrogatepass"))
