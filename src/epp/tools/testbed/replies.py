"""A simulated model server's answers, in the form of each API.

Output token `i` is the text `"i "`, so a client can tell that none was lost, repeated or reordered.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.json import encode

Json = dict[str, Any]

_SLOT = "\0"


def output_text(tokens: int, start: int = 0) -> str:
    """The text of an answer of that many tokens, from token `start` on."""
    return "".join([f"{i} " for i in range(start, tokens)])


def _data(payload: Json) -> bytes:
    return b"data: " + encode(payload) + b"\n\n"


def _event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + _data({"type": kind, **fields})


@dataclass(slots=True)
class Reply:
    """A stream is `opening`, then `token` for each token, then `closing`. Otherwise the answer is `whole`."""

    id: str
    model: str
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    include_usage: bool = False
    _template: bytes = b""

    def opening(self) -> bytes:
        return b""

    def token(self, index: int, count: int = 1) -> bytes:
        """One event, which carries `count` tokens."""
        if not self._template:
            # Encoding each event would be most of the server's work.
            before, _, after = self._delta(_SLOT).replace(b"%", b"%%").rpartition(encode(_SLOT))
            self._template = before + b'"%b"' + after
        return self._template % (b"%d " % index if count == 1 else output_text(index + count, index).encode())

    def closing(self) -> bytes:
        raise NotImplementedError

    def whole(self) -> Json:
        raise NotImplementedError

    def _delta(self, text: str) -> bytes:
        raise NotImplementedError


class Completion(Reply):
    _objects = "text_completion", "text_completion"

    def closing(self) -> bytes:
        last = _data(self._envelope(True, [self._choice(True, "", "length")]))
        usage = _data(self._envelope(True, []) | self._usage()) if self.include_usage else b""
        return last + usage + b"data: [DONE]\n\n"

    def whole(self) -> Json:
        choice = self._choice(False, output_text(self.output_tokens), "length")
        return self._envelope(False, [choice]) | self._usage()

    def _delta(self, text: str) -> bytes:
        return _data(self._envelope(True, [self._choice(True, text, None)]))

    def _content(self, stream: bool, text: str) -> Json:
        return {"text": text}

    def _choice(self, stream: bool, text: str, finish: str | None) -> Json:
        return {"index": 0, **self._content(stream, text), "logprobs": None, "finish_reason": finish}

    def _envelope(self, stream: bool, choices: list[Json]) -> Json:
        head = {"id": f"cmpl-{self.id}", "object": self._objects[stream], "created": int(time.time())}
        return head | {"model": self.model, "choices": choices}

    def _usage(self) -> Json:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "completion_tokens": self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
        return {"usage": usage}


class Chat(Completion):
    _objects = "chat.completion", "chat.completion.chunk"

    def opening(self) -> bytes:
        role = self._choice(True, "", None) | {"delta": {"role": "assistant", "content": ""}}
        return _data(self._envelope(True, [role]))

    def _content(self, stream: bool, text: str) -> Json:
        return {"delta": {"content": text}} if stream else {"message": {"role": "assistant", "content": text}}


class Response(Reply):
    _next_number = 3

    def opening(self) -> bytes:
        response = self._envelope("in_progress", [])
        return (
            _event("response.created", sequence_number=0, response=response)
            + _event("response.output_item.added", sequence_number=1, output_index=0, item=self._item(None))
            + _event("response.content_part.added", sequence_number=2, **self._place(), part=self._part(""))
        )

    def token(self, index: int, count: int = 1) -> bytes:
        place = self._place() | {"sequence_number": self._next_number}
        self._next_number += 1
        text = output_text(index + count, index)
        return _event("response.output_text.delta", **place, delta=text, logprobs=[])

    def closing(self) -> bytes:
        text, place = output_text(self.output_tokens), self._place()
        events: dict[str, Json] = {
            "response.output_text.done": place | {"text": text, "logprobs": []},
            "response.content_part.done": place | {"part": self._part(text)},
            "response.output_item.done": {"output_index": 0, "item": self._item(text)},
            "response.completed": {"response": self.whole()},
        }
        numbered = enumerate(events.items(), self._next_number)
        return b"".join(_event(kind, sequence_number=n, **fields) for n, (kind, fields) in numbered)

    def whole(self) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        return self._envelope("completed", [self._item(output_text(self.output_tokens))]) | {"usage": usage}

    def _envelope(self, status: str, output: list[Json]) -> Json:
        head = {"id": f"resp_{self.id}", "object": "response", "created_at": int(time.time())}
        tools = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return head | {"model": self.model, "status": status, "output": output, **tools}

    def _place(self) -> Json:
        return {"item_id": f"msg_{self.id}", "output_index": 0, "content_index": 0}

    def _part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": []}

    def _item(self, text: str | None) -> Json:
        status, content = ("in_progress", []) if text is None else ("completed", [self._part(text)])
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant"}
        return head | {"status": status, "content": content}


class Message(Reply):
    """Anthropic's API, whose `input_tokens` leaves out the cached ones."""

    def opening(self) -> bytes:
        start = _event("message_start", message=self._message([], None, 0))
        return start + _event("content_block_start", index=0, content_block={"type": "text", "text": ""})

    def closing(self) -> bytes:
        delta = {"stop_reason": "max_tokens", "stop_sequence": None}
        return (
            _event("content_block_stop", index=0)
            + _event("message_delta", delta=delta, usage={"output_tokens": self.output_tokens})
            + _event("message_stop")
        )

    def whole(self) -> Json:
        content = [{"type": "text", "text": output_text(self.output_tokens)}]
        return self._message(content, "max_tokens", self.output_tokens)

    def _delta(self, text: str) -> bytes:
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def _message(self, content: list[Json], stop: str | None, output_tokens: int) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": output_tokens,
        }
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, "stop_reason": stop, "stop_sequence": None, "usage": usage}


EMBEDDINGS = "/v1/embeddings"
GENERATING: dict[str, Callable[..., Reply]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
    "/v1/responses": Response,
    "/v1/messages": Message,
}


def embeddings(model: str, lengths: list[int]) -> Json:
    """One short vector for each input, whose first value is that input's length in tokens."""
    data = [
        {"object": "embedding", "index": i, "embedding": [float(length), 0.0, 0.0, 1.0]}
        for i, length in enumerate(lengths)
    ]
    usage = {"prompt_tokens": sum(lengths), "total_tokens": sum(lengths)}
    return {"object": "list", "model": model, "data": data, "usage": usage}
