"""Reads a streamed completion, and tells whether it arrived whole."""

import msgspec

from epp.tools.sim.stats import Sample
from epp.tools.testbed.replies import output_text

_MAX_LINE_BYTES = 1 << 20


class Damaged(Exception):
    """The stream did not arrive whole. The message is one of a fixed few, so that failures can be counted by it."""


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


_decode = msgspec.json.Decoder(_Event).decode


class Stream:
    """Fills in `sample`, whose `output_tokens` is the number asked for."""

    def __init__(self, sample: Sample, simulated: bool) -> None:
        """A simulated server's text is known in advance, and is checked to the last character."""
        self.reports_cache = False
        self._sample = sample
        self._expected = output_text(sample.output_tokens) if simulated else None
        self._position = 0
        self._rest = b""
        self._usage: _Usage | None = None
        self._finished_at: float | None = None
        self._done = False

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > _MAX_LINE_BYTES:
            raise Damaged("malformed event")
        for line in lines:
            if line.startswith(b"data:"):
                self._event(line[5:].strip(), now)

    def close(self) -> None:
        """Call at the end of the body. The sample counts as a success only if this returns."""
        sample, usage = self._sample, self._usage
        if not self._done or self._finished_at is None:
            raise Damaged("stream ended early")
        if usage is None:
            raise Damaged("no usage")
        if usage.completion_tokens != sample.output_tokens:
            raise Damaged("wrong number of tokens")
        if self._expected is not None and self._position != len(self._expected):
            raise Damaged("wrong text")
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        self.reports_cache = cached is not None
        sample.prompt_tokens, sample.cached_tokens = usage.prompt_tokens, cached or 0
        sample.ended = self._finished_at

    def _event(self, payload: bytes, now: float) -> None:
        if self._done:
            raise Damaged("data after the end")
        if payload == b"[DONE]":
            self._done = True
            return
        try:
            event = _decode(payload)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise Damaged("malformed event") from None
        if event.error:
            raise Damaged("error event")
        self._usage = event.usage or self._usage
        for choice in event.choices or ():
            # A real token may have no text, so the first choice counts whatever it holds.
            if self._sample.first_token is None:
                self._sample.first_token = now
            if choice.text and self._expected is not None:
                if not self._expected.startswith(choice.text, self._position):
                    raise Damaged("wrong text")
                self._position += len(choice.text)
            if choice.finish_reason:
                self._finished_at = now
