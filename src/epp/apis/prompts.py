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

from epp.apis.large import LongText
from epp.apis.steps import SMALL_BODY, Steps, joined
from epp.core.types import Request

Body = dict[str, Any]
Reader = Callable[[Request, Body], Steps[None]]

# Past this, a batch's items share one key, so that a million tiny prompts are not a million lookups.
_MAX_PROMPTS = 256
# Past this many messages, parts and fields, the rest are keyed as their JSON, which takes no Python loop.
_MAX_ITEMS = 16_384
_ITEMS_A_STEP = 32
_TEXT_PARTS = frozenset({"text", "input_text", "output_text"})
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "embeds")
# Clients move their cache markers from turn to turn, and the engine sees none of these.
_UNSEEN = frozenset({"cache_control", "annotations", "id", "status", "type"})


PROMPT_FIELDS: set[str] = set()
"""The fields of a body that `READERS` look at."""


def _digest(value: LongText | msgspec.Raw) -> str:
    return xxhash.xxh3_128_hexdigest(value.utf8 if isinstance(value, LongText) else memoryview(value))


_encode = msgspec.json.Encoder(enc_hook=_digest).encode


def _json(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, default=_digest).encode()


class _Key:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.parts: list[bytes | memoryview] = []
        self.room = _MAX_ITEMS

    def take(self) -> Steps[bytes]:
        parts, self.parts = self.parts, []
        return joined(parts)

    def adding(self, value: Any) -> Steps[None]:
        """`add` in steps."""
        if self.request.body_bytes <= SMALL_BODY or not isinstance(value, list):
            self.add(value)
            return
        for at in range(0, len(value), _ITEMS_A_STEP):
            self.add(value[at : at + _ITEMS_A_STEP])
            yield

    def add(self, value: Any) -> None:
        """Adds text, a message, a content part, or a list of any of these."""
        if isinstance(value, str):
            self.parts.append(value.encode("utf-8", "surrogatepass"))
        elif isinstance(value, list):
            for at, item in enumerate(value):
                if self.room <= 0:
                    self._add_rest(value[at:])
                    break
                self.room -= 1
                self.add(item)
        elif isinstance(value, dict):
            self._add_object(value)
        elif isinstance(value, LongText):
            self.parts.append(value.utf8)
        elif isinstance(value, msgspec.Raw):
            self.parts.append(memoryview(value))
        elif value is not None:
            self.parts.append(_json(value))

    def prompt(self, item: Any) -> Steps[bytes]:
        """The key of one prompt of a batch."""
        if isinstance(item, list) and item:
            try:
                tokens = array("i", item)
            except (TypeError, OverflowError):
                pass
            else:
                self.request.tokenized = True
                return tokens.tobytes()
        yield from self.adding(item)
        return (yield from self.take())

    def _add_rest(self, items: list[Any]) -> None:
        unread = []
        while items and isinstance(items[-1], msgspec.Raw):
            unread.append(memoryview(items.pop()))
        if items:
            self.parts += memoryview(_json(items))[1:-1], b","
        self.parts += reversed(unread)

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


def _conversation(*fields: str, preamble: tuple[str, ...] = ("tools",)) -> Reader:
    PROMPT_FIELDS.update(fields, preamble)

    def read(request: Request, body: Body) -> Steps[None]:
        key = _Key(request)
        key.parts += [_json(body[name]) for name in preamble if body.get(name)]
        if request.body_bytes <= SMALL_BODY:
            for name in fields:
                key.add(body.get(name))
            request.prompts = [b"".join(key.parts)] if key.parts else []
            return
        for name in fields:
            yield from key.adding(body.get(name))
        request.prompts = [(yield from key.take())] if key.parts else []

    return read


def _batch(*fields: str) -> Reader:
    """For the first of `fields` that is there: one prompt or a list of them, as text or as token ids."""
    PROMPT_FIELDS.update(fields)

    def read(request: Request, body: Body) -> Steps[None]:
        value = next((body[name] for name in fields if body.get(name)), None)
        if value is None:
            # vLLM also embeds conversations.
            yield from _chat(request, body)
            return
        items = value if isinstance(value, list) and not isinstance(value[0], int) else [value]
        key, prompts = _Key(request), []
        for item in items[:_MAX_ITEMS]:
            prompts.append((yield from key.prompt(item)))
            if len(prompts) % _ITEMS_A_STEP == 0 and request.body_bytes > SMALL_BODY:
                yield
        if rest := items[_MAX_ITEMS:]:
            key.room = 0
            prompts.append((yield from key.prompt(rest)))
        if len(prompts) > _MAX_PROMPTS:
            prompts[_MAX_PROMPTS - 1 :] = [(yield from joined(prompts[_MAX_PROMPTS - 1 :]))]
        request.prompts = prompts

    return read


_chat = _conversation("messages", preamble=("chat_template", "chat_template_kwargs", "tools", "documents"))
_messages = _conversation("system", "messages")

READERS: dict[str, Reader] = {
    "completions": _batch("prompt"),
    "chat": _chat,
    "responses": _conversation("instructions", "input"),
    "conversations": _conversation("items"),
    "embeddings": _batch("input"),
    "images": _batch("prompt"),
    "messages": _messages,
    "count_tokens": _messages,
    "vllm_generate": _batch("token_ids"),
    "sglang_generate": _batch("input_ids", "text", "text_input"),
}
"""Sets `Request.prompts`, by `Request.api`."""
