"""Turns a request's JSON into routing keys: what the engine caches, in the order that it reads it.

A later turn of a conversation must begin with the key of the turn before, however the client spells
its JSON. Any shape gives some key, since judging a request is the engine's job.
"""

import json
from array import array
from collections.abc import Callable
from typing import Any

import msgspec
import xxhash

from epp.core.types import Request

Body = dict[str, Any]
PromptReader = Callable[[Request, Body], None]
"""Sets `Request.prompts` from a decoded body."""

# Past this, a batch's items share one key, so that a million tiny prompts are not a million lookups.
_MAX_PROMPTS = 256
# Past this many messages, parts and fields, the rest are keyed as their JSON, which takes no Python loop.
_MAX_ITEMS = 16_384
_TEXT_PARTS = frozenset({"text", "input_text", "output_text"})
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "embeds")
# Clients move their cache markers from turn to turn, and the engine sees none of these.
_UNSEEN = frozenset({"cache_control", "annotations", "id", "status", "type"})

_encode = msgspec.json.Encoder().encode


def _json(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        # msgspec refuses lone surrogates.
        return json.dumps(value).encode()


class _Key:
    """Collects the parts of a routing key."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.parts: list[bytes | memoryview] = []
        self.room = _MAX_ITEMS
        """How many more items may be looked at one by one."""

    def take(self) -> bytes:
        parts, self.parts = self.parts, []
        return b"".join(parts)

    def add(self, value: Any) -> None:
        """Adds text, a message, a content part, or a list of any of these."""
        if isinstance(value, str):
            self.parts.append(value.encode("utf-8", "surrogatepass"))
        elif isinstance(value, list):
            for at, item in enumerate(value):
                if self.room <= 0:
                    # Without its closing bracket, so that a longer list still extends this key.
                    self.parts += memoryview(_json(value[at:]))[1:-1], b","
                    break
                self.room -= 1
                self.add(item)
        elif isinstance(value, dict):
            self._add_object(value)
        elif value is not None:
            self.parts.append(_json(value))

    def prompt(self, item: Any) -> bytes:
        """The key of one prompt of a batch."""
        if isinstance(item, list) and item:
            try:
                tokens = array("i", item)
            except (TypeError, OverflowError):
                pass
            else:
                self.request.tokenized = True
                return tokens.tobytes()
        self.add(item)
        return self.take()

    def _add_object(self, value: Body) -> None:
        role, text = value.get("role"), value.get("content")
        if len(value) == 2 and role and isinstance(role, str) and isinstance(text, str):
            # Nearly every message is this, and a long conversation has hundreds.
            self.parts += (f"\n{role}:".encode(errors="surrogatepass"), text.encode(errors="surrogatepass"))
            return
        self.room -= len(value)
        if self.room < 0:
            self.parts.append(_json(value))
            return
        kind = value.get("type")
        if isinstance(kind, str):
            if kind in _TEXT_PARTS:
                self.add(value.get("text"))
                return
            if any(word in kind for word in _MEDIA_WORDS) and not kind.endswith("_call"):
                self.request.has_media = True
                seen = {name: value[name] for name in sorted(value.keys() - _UNSEEN)}
                self.parts.append(xxhash.xxh3_128_digest(_json(seen)))
                return
        if role:
            self.parts.append(b"\n")
            self.add(role)
            self.parts.append(b":")
        self.add(text)
        for name in sorted(value.keys() - _UNSEEN - {"role", "content"}):
            # An object here, such as a tool's input, is the user's data and not more parts.
            if isinstance(field := value[name], dict):
                self.parts.append(_json(field))
            else:
                self.add(field)


def conversation(*fields: str, preamble: tuple[str, ...]) -> PromptReader:
    """Reads one prompt: the `preamble` fields as JSON, then the messages or text in `fields`."""

    def read(request: Request, body: Body) -> None:
        key = _Key(request)
        key.parts += [_json(body[name]) for name in preamble if body.get(name)]
        for name in fields:
            key.add(body.get(name))
        request.prompts = [key.take()] if key.parts else []

    return read


def batch(*fields: str, otherwise: PromptReader) -> PromptReader:
    """Reads the first of `fields` that is present: one prompt or a list of them, as text or as token ids.

    `otherwise` reads a body that has none of them. vLLM, for instance, also embeds conversations.
    """

    def read(request: Request, body: Body) -> None:
        value = next((body[name] for name in fields if body.get(name)), None)
        if value is None:
            otherwise(request, body)
            return
        items = value if isinstance(value, list) and not isinstance(value[0], int) else [value]
        key = _Key(request)
        prompts = [key.prompt(item) for item in items[:_MAX_ITEMS]]
        if rest := items[_MAX_ITEMS:]:
            key.room = 0
            prompts.append(key.prompt(rest))
        if len(prompts) > _MAX_PROMPTS:
            prompts[_MAX_PROMPTS - 1 :] = [b"".join(prompts[_MAX_PROMPTS - 1 :])]
        request.prompts = prompts

    return read
