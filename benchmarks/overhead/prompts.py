"""Chat requests made of real text, no two alike."""

import json
import re
from bisect import bisect
from itertools import accumulate, count
from pydoc_data.topics import topics
from random import Random

MODEL = "Qwen/Qwen3-32B"
_SYSTEM_PROMPTS = 16
_TURN_BYTES = 8000


class Prompts:
    """The text is Python's reference manual: prose and code, with line breaks, quotes and some non-ASCII.

    The first quarter of a request is one of a few system prompts. All that follows is new to the picker.
    """

    def __init__(self, plain: bool = False, seed: int = 0) -> None:
        """`plain` keeps only what JSON need not escape, in ASCII."""
        lines = "".join(topics.values()).splitlines(keepends=True)
        if plain:
            lines = [re.sub(r'[^ -~]|["\\]', " ", line) for line in lines]
        escaped = [json.dumps(line, ensure_ascii=False)[1:-1].encode() for line in lines]
        self._text = b"".join(escaped)
        self._starts = list(accumulate(map(len, escaped), initial=0))
        self._rng = Random(seed)
        self._serial = count(seed * 1_000_000)

    def body(self, size: int, tokens: int) -> bytes:
        """Exactly `size` bytes, asking for a stream of `tokens` tokens, or for one reply if that is 0."""
        options = b'"stream":true,"stream_options":{"include_usage":true},' if tokens else b""
        parts = [
            b'{"model":"%b",%b"max_tokens":%d,"messages":[' % (MODEL.encode(), options, tokens or 16),
            b'{"role":"system","content":"',
            self._passage(Random(self._rng.randrange(_SYSTEM_PROMPTS)), size // 4),
            b'"},{"role":"user","content":"Ticket %d. ' % next(self._serial),
        ]
        room = size - sum(map(len, parts)) - 4
        for turn in count():
            parts.append(self._passage(self._rng, min(room, _TURN_BYTES)))
            room -= len(parts[-1])
            if room < 100:
                break
            parts.append(b'"},{"role":"%b","content":"' % (b"user" if turn % 2 else b"assistant"))
            room -= len(parts[-1])
        return b"".join([*parts, b" " * room, b'"}]}'])

    def _passage(self, rng: Random, size: int) -> bytes:
        """Whole lines, and spaces up to `size`."""
        starts = self._starts
        start = starts[rng.randrange(bisect(starts, len(self._text) - size))]
        return self._text[start : starts[bisect(starts, start + size) - 1]].ljust(size)
