"""What a simulated model server reads in a request. A client's mistake raises `ValueError`."""

from typing import Any

from msgspec.json import encode

from epp.tools.testbed.replies import Json

_DEFAULT_TOKENS = 16


def prompts(body: Json) -> list[bytes]:
    """The text of each prompt, as a chat template would render it. Token ids stand as one word each."""
    turns: Any = body.get("messages")
    if turns is None:
        turns = body.get("prompt", body.get("input"))
        if not (isinstance(turns, list) and turns and isinstance(turns[0], dict)):
            batch = turns if isinstance(turns, list) and turns and type(turns[0]) is not int else [turns]
            return [_plain(item) for item in batch]
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("`messages` must be a list of objects")
    parts = [_content(body[key]) for key in ("system", "instructions", "tools") if body.get(key)]
    for turn in turns:
        extra = {key: value for key, value in turn.items() if key not in ("role", "content")}
        parts += [f"<{turn.get('role')}>", _content(turn.get("content")), _content(extra or None)]
    return [" ".join(part for part in [*parts, "<assistant>"] if part).encode()]


def output_tokens(body: Json) -> int:
    """The simulated model never stops early, so it acts as if `ignore_eos` were always set."""
    for name in ("max_completion_tokens", "max_tokens", "max_output_tokens"):
        if (count := body.get(name)) is not None:
            if type(count) is not int or count < 1:
                raise ValueError(f"`{name}` must be a whole number, at least 1")
            return count
    return _DEFAULT_TOKENS


def _plain(prompt: Any) -> bytes:
    if prompt and isinstance(prompt, str):
        return prompt.encode()
    if prompt and isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return b"".join(b" %x" % (token & 0xFFFFFFFF) for token in prompt)
    raise ValueError("the request needs `messages`, or a `prompt` or `input` of text or token ids")


def _content(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return " ".join(map(_content, value))
    if isinstance(value, dict) and isinstance(text := value.get("text"), str):
        return text
    return encode(value).decode()
