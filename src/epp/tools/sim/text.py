"""Made-up text with a known token count, and the toy tokenizer that counts it."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from random import Random
from string import ascii_lowercase

from xxhash import xxh3_64_intdigest

TOKEN_PATTERN = rb"\s?\S{1,8}|\s{1,8}"
_PARAGRAPH_TOKENS = 512
_PARAGRAPHS = 8

STYLES = (4.4, 4.4, 4.4, 4.0, 4.0, 5.0, 3.3, 3.3, 2.6)
"""Bytes for each token in the kinds of text that a pool sees, from prose down to code and figures."""


def tokenize(text: bytes, block_tokens: int, salt: int = 0) -> tuple[int, list[int]]:
    """The token count, and a chained key for each whole block. A token is a word, or eight bytes of one."""
    block = re.compile(rb"(?>%b){%d}" % (TOKEN_PATTERN, block_tokens))
    keys, position = [], 0
    while match := block.match(text, position):
        keys.append(salt := xxh3_64_intdigest(match[0], salt))
        position = match.end()
    return len(keys) * block_tokens + len(re.findall(TOKEN_PATTERN, text[position:])), keys


@cache
def _paragraph(style: float, index: int) -> tuple[bytes, list[int]]:
    """Returns a paragraph of random words, and the offset at which each begins."""
    rng = Random(f"{style}/{index}")
    lengths = (min(8, max(1, round(rng.gauss(style - 1, 1.2)))) for _ in range(_PARAGRAPH_TOKENS))
    words = [" " + "".join(rng.choices(ascii_lowercase, k=length)) for length in lengths]
    return "".join(words).encode(), list(accumulate(map(len, words), initial=0))


@cache
def _without_last_word(style: float, index: int) -> bytes:
    text, starts = _paragraph(style, index)
    return text[: starts[-2]]


def passage(key: int, style: float, tokens: int) -> list[bytes]:
    """Pieces of a text that opens with a word made from `key`. A shorter passage is a prefix of a longer."""
    pieces = [b" %08x" % (key & 0xFFFFFFFF)]
    whole, rest = divmod(tokens - 1, _PARAGRAPH_TOKENS - 1)
    pieces += [_without_last_word(style, (key + i) % _PARAGRAPHS) for i in range(whole)]
    if rest:
        text, starts = _paragraph(style, (key + whole) % _PARAGRAPHS)
        pieces.append(text[: starts[rest]])
    return pieces


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt's text, in pieces that prompts share, so that a gigabyte of prompts takes a few megabytes."""

    BLOCK_TOKENS = 512

    tokens: int = 0
    pieces: tuple[bytes, ...] = ()
    blocks: tuple[int, ...] = ()
    """A key for each whole block, equal where `tokenize` would give equal keys."""
    block_tokens: int = BLOCK_TOKENS
    """It must be the engine's."""

    def then(self, passages: "list[tuple[int, float, int]]") -> "Prompt":
        """Returns this prompt followed by passages, each given as a key, a style and a length in tokens.

        A key must always follow the same text, because the keys of blocks are made from it.
        """
        tokens, pieces, blocks = self.tokens, list(self.pieces), list(self.blocks)
        for key, style, length in passages:
            pieces += passage(key, style, length)
            tokens += length
            blocks += range((key << 16) + len(blocks), (key << 16) + tokens // self.block_tokens)
        return Prompt(tokens, tuple(pieces), tuple(blocks), self.block_tokens)

    def text(self) -> bytes:
        """Letters, digits and spaces only, so it can stand in JSON as it is."""
        return b"".join(self.pieces)
