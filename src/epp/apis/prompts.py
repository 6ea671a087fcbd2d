"""Turns a request's JSON into routing keys: what the engine caches, in the order that it reads it.

A later turn of a conversation must begin with the key of the turn before, however the client spells
its JSON. Any shape gives some key, since judging a request is the engine's job.
"""

import json
import re
from array import array
from collections.abc import Callable
from itertools import zip_longest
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
_UNSEEN = frozenset(
    {"cache_control", "annotations", "citations", "encrypted_content", "id", "signature", "status", "type"}
)
_ROLE_HEADS = {role: f"\n{role}:".encode() for role in ("system", "user", "assistant")}
_SYSTEM_ROLES = ("system", "developer")
_SYSTEM_FIELDS = ("system", "instructions")
# Claude Code begins its system prompt with this line, which differs in every request. Engines drop it.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:(?: ?[\w.-]{1,64}=[^;\n]{0,256};?){0,32}\s{0,4}")
_MAX_MEDIA_HASHES = 256
_MAX_PAIRS = 1024
# Putting a query or a digest before a prompt, or dropping its first line, copies it.
# Past this many bytes, that is left undone.
_MAX_COPIED_BYTES = 4 << 20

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
                if isinstance(item, dict):
                    self._add_object(item)
                else:
                    self.add(item)
        elif isinstance(value, dict):
            self._add_object(value)
        elif value is not None:
            self.parts.append(_json(value))

    def add_system(self, value: Any) -> None:
        """Adds a system prompt, as text or as parts, less what the engine drops from it."""
        if isinstance(value, str):
            value = _without_billing(value)
        elif isinstance(value, list) and value and isinstance(first := value[0], dict):
            text = first.get("text")
            if isinstance(text, str) and (rest := _without_billing(text)) is not text:
                value = [first | {"text": rest}, *value[1:]]
        self.add(value)

    def prompts(self, value: Any, most: int = _MAX_ITEMS) -> list[bytes]:
        """The keys of one prompt or of a list of them, as text or as token ids. Those past `most` share one."""
        items = value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]
        prompts = [self.prompt(item) for item in items[:most]]
        if rest := items[most:]:
            self.room = 0
            prompts.append(self.prompt(rest))
        return prompts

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
            if role in _SYSTEM_ROLES:
                text = _without_billing(text)
            head = _ROLE_HEADS.get(role) or f"\n{role}:".encode("utf-8", "surrogatepass")
            self.parts += head, text.encode("utf-8", "surrogatepass")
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
                self.request.media_items += 1
                seen = {name: value[name] for name in sorted(value.keys() - _UNSEEN)}
                self.parts.append(digest := xxhash.xxh3_128_digest(_json(seen)))
                note_media(self.request, digest)
                return
        if role:
            self.parts.append(b"\n")
            self.add(role)
            self.parts.append(b":")
        if role in _SYSTEM_ROLES:
            self.add_system(text)
        else:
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
        for name in preamble:
            if value := body.get(name):
                key.parts.append(_json(_without_cache_markers(value)))
        for name in fields:
            if name in _SYSTEM_FIELDS:
                key.add_system(body.get(name))
            else:
                key.add(body.get(name))
        request.prompts = [key.take()] if key.parts else []

    return read


def batch(*fields: str, otherwise: PromptReader) -> PromptReader:
    """Reads the first of `fields` that is present: one prompt or a list of them, as text or as token ids.

    `otherwise` reads a body that has none of them. vLLM, for instance, also embeds conversations.
    """

    def read(request: Request, body: Body) -> None:
        if (value := _first(body, fields)) is None:
            otherwise(request, body)
        else:
            request.prompts = _bounded(_Key(request).prompts(value))

    return read


def pairs(queries: tuple[str, ...], documents: tuple[str, ...]) -> PromptReader:
    """Reads a query and the documents to rank against it. The engine runs each pair as one prompt.

    Each argument has the names that the field may have. Several queries are paired with the documents in turn.
    """

    def read(request: Request, body: Body) -> None:
        key = _Key(request)
        firsts, seconds = (key.prompts(_first(body, side), _MAX_PAIRS) for side in (queries, documents))
        if sum(map(len, firsts + seconds)) > _MAX_COPIED_BYTES:
            request.prompts = _bounded(firsts + seconds)
            return
        if len(firsts) == 1 and firsts[0]:
            firsts *= max(1, min(len(seconds), _MAX_COPIED_BYTES // len(firsts[0])))
        prompts = [first + second for first, second in zip_longest(firsts, seconds, fillvalue=b"")]
        request.prompts = _bounded(prompts) if any(prompts) else []

    return read


def no_prompt(request: Request, body: Body) -> None:
    """For calls that put nothing in a prefix cache, and gain nothing from one."""


def add_media(request: Request, fields: list[Any]) -> None:
    """Counts the media in fields beside the prompts, and puts its digest before each prompt."""
    request.has_media = True
    request.media_items += sum(len(field) if isinstance(field, list) else 1 for field in fields)
    if request.prompt_bytes <= _MAX_COPIED_BYTES:
        digest = xxhash.xxh3_128_digest(_json(fields))
        note_media(request, digest)
        request.prompts = [digest + prompt for prompt in request.prompts or [b""]]


def note_media(request: Request, name: bytes) -> None:
    """Adds an item to `Request.media_hashes`, by its digest or by the engine's name for it."""
    if len(request.media_hashes) < _MAX_MEDIA_HASHES:
        request.media_hashes = [*request.media_hashes, xxhash.xxh3_64_intdigest(name)]


def _first(body: Body, fields: tuple[str, ...]) -> Any:
    for name in fields:
        if value := body.get(name):
            return value
    return None


def _bounded(prompts: list[bytes]) -> list[bytes]:
    if len(prompts) > _MAX_PROMPTS:
        prompts[_MAX_PROMPTS - 1 :] = [b"".join(prompts[_MAX_PROMPTS - 1 :])]
    return prompts


def _without_billing(text: str) -> str:
    line = _BILLING_LINE.match(text)
    return text[line.end() :] if line and len(text) <= _MAX_COPIED_BYTES else text


def _without_cache_markers(value: Any) -> Any:
    """A list of tools as the engine sees it. Clients mark the last tool, and only in some turns."""
    if isinstance(value, list) and isinstance(last := value[-1], dict) and "cache_control" in last:
        value = [*value[:-1], last.copy()]
        del value[-1]["cache_control"]
    return value
