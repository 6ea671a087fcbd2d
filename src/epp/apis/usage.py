"""Reads token counts from a response as it passes, without parsing the rest or keeping it."""

import re
from typing import Any

import msgspec

from epp.core.types import Usage

_MAX_BYTES = 8192
"""A usage object that is longer than this is not read."""


def _object(depth: int) -> bytes:
    """A pattern for a JSON object with up to `depth` levels of objects inside it."""
    inner = b"|" + _object(depth - 1) if depth else b""
    return rb'\{(?:[^"{}]++|"(?:[^"\\]++|\\.)*+"%b)*+\}' % inner


_VALUE = re.compile(rb"\s*:\s*(%b)" % _object(3))
_UNFINISHED = re.compile(rb"\s*(?::\s*(?:\{|\Z)|\Z)")


class UsageReader:
    """Works on JSON and SSE alike. Counts that come in several events are merged, field by field."""

    __slots__ = ("_counts", "carry", "key")

    def __init__(self, field: str) -> None:
        self.key = f'"{field}"'.encode()
        self.carry = b""
        """The end of the last chunk, if it may have cut the key or its object in two."""
        self._counts: dict[str, int] = {}

    def feed(self, data: bytes) -> None:
        if self.carry:
            data, self.carry = self.carry + data, b""
        key = self.key
        at = data.find(key)
        while at >= 0:
            if value := _VALUE.match(data, at + len(key), at + _MAX_BYTES):
                self._merge(value[1])
            elif not self.carry and len(data) - at < _MAX_BYTES and _UNFINISHED.match(data, at + len(key)):
                self.carry = data[at:]
            at = data.find(key, at + 1)
        if data[-1:] != b"\n" and not self.carry:
            self.carry = data[1 - len(key) :]

    def usage(self) -> Usage:
        count = self._counts.get
        prompt = count("prompt_tokens", count("input_tokens"))
        if prompt is not None and "prompt_tokens" not in self._counts:
            # Anthropic's `input_tokens` leaves out what was read from the cache or written to it.
            prompt += count("cache_read_input_tokens", 0) + count("cache_creation_input_tokens", 0)
        output = count("completion_tokens", count("output_tokens"))
        return Usage(prompt, output, count("cached_tokens", count("cache_read_input_tokens")))

    def _merge(self, text: bytes) -> None:
        try:
            fields: dict[str, Any] = msgspec.json.decode(text)
        except (ValueError, RecursionError):
            return
        for name in ("prompt_tokens_details", "input_tokens_details"):
            if isinstance(details := fields.get(name), dict):
                fields["cached_tokens"] = details.get("cached_tokens")
        for name, n in fields.items():
            # Counts only grow, so a later zero is a placeholder.
            if name in _COUNTS and type(n) is int and 0 <= n < 1 << 31 and (n or name not in self._counts):
                self._counts[name] = n


_COUNTS = (
    "prompt_tokens",
    "input_tokens",
    "completion_tokens",
    "output_tokens",
    "cached_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)
