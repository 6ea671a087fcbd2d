"""Reads a gRPC response as it passes. What cannot be read counts as output of unknown size."""

from google.protobuf.message import DecodeError

from epp._proto import model_apis_pb2 as pb
from epp.apis.grpc.frames import FrameReader
from epp.apis.response import ResponseReader
from epp.apis.table import Api, Grpc
from epp.core.booking import Booking
from epp.core.stored_responses import StoredResponses
from epp.core.types import BYTES_PER_TOKEN, Usage

_MAX_MESSAGES = 4096
"""Of a chunk with more messages than this, only the first and the last are decoded, so that none takes long."""


def grpc_reader(booking: Booking, stored: StoredResponses, api: Api, *, timed: bool) -> ResponseReader:
    """A reader of the API's responses. `timed` says that the picker sees each message as it is sent."""
    return (_HttpBodyReader if api.grpc is Grpc.HTTP_BODY else _VllmReader)(booking, stored, api, timed)


class _MessageReader(ResponseReader):
    def __init__(self, booking: Booking, stored: StoredResponses, api: Api, timed: bool) -> None:
        super().__init__(booking, stored)
        self._frames = FrameReader()
        self._kind = api.grpc
        if booking.request.stream:
            self.read_events(api, timed=timed)

    def feed(self, data: bytes) -> None:
        booking = self._booking
        # These two count what crossed the wire, however many messages that was.
        response_bytes, chunks = booking.response_bytes + len(data), booking.lease.chunks + 1
        messages = self._frames.feed(data)
        del messages[_MAX_MESSAGES // 2 : -_MAX_MESSAGES // 2]
        for message in messages:
            try:
                self._output(0) if message is None else self._read(message)
            except DecodeError:
                self._output(0)
        booking.response_bytes, booking.lease.chunks = response_bytes, chunks

    def between_events(self) -> bool:
        """Never: an error event among gRPC's frames would damage the stream."""
        return False

    def _read(self, message: bytes) -> None:
        raise NotImplementedError

    def _output(self, tokens: int) -> None:
        self._booking.count_chunk(0, tokens * BYTES_PER_TOKEN)
        if self.awaits_token:
            self.awaits_token = False
            self._booking.first_token()


class _VllmReader(_MessageReader):
    """In a stream, vLLM's `completion_tokens` counts only that message's tokens, even in the last one.

    Other servers give running totals. So the output is the largest of three counts, none of which overstates it.
    """

    _prompt_tokens = _cached_tokens = _streamed_tokens = _running_total = _final_tokens = _finished = 0

    def usage(self) -> Usage:
        output = max(self._streamed_tokens, self._running_total, self._final_tokens)
        if not (self._prompt_tokens or output):
            return Usage()
        return Usage(
            self._prompt_tokens, output, self._cached_tokens if self._kind is Grpc.GENERATE else None
        )

    def _read(self, message: bytes) -> None:
        if self._kind is Grpc.EMBED:
            self._prompt_tokens = pb.EmbedResponse.FromString(message).prompt_tokens
            self._saw_last_event = True
            self._output(0)
            return
        response = pb.GenerateResponse.FromString(message)
        counts: pb.GenerateStreamChunk | pb.GenerateComplete
        if response.HasField("complete"):
            # There is one of these for each of the request's `n` sequences.
            counts = complete = response.complete
            self._final_tokens += complete.completion_tokens
            self._finished += 1
            self._saw_last_event = self._finished >= self._booking.request.choices
            if complete.finish_reason == b"error":
                self._fail(500)
            elif not self._streamed_tokens:
                self._output(0)
        else:
            counts = chunk = response.chunk
            self._running_total = chunk.completion_tokens or self._running_total
            if tokens := len(chunk.token_ids):
                self._streamed_tokens += tokens
                self._output(tokens)
        self._prompt_tokens = counts.prompt_tokens or self._prompt_tokens
        self._cached_tokens = counts.cached_tokens or self._cached_tokens


class _HttpBodyReader(_MessageReader):
    """Each message wraps a piece of an HTTP response. In a stream that is either SSE, or one event's bare JSON."""

    _bare: bool | None = None

    def __init__(self, booking: Booking, stored: StoredResponses, api: Api, timed: bool) -> None:
        super().__init__(booking, stored, api, timed)
        self.read_usage(api)
        self.read_ids(api)

    def _read(self, message: bytes) -> None:
        if not (data := pb.HttpBody.FromString(message).data):
            return
        if self._bare is None:
            self._bare = self._booking.request.stream and data.lstrip().startswith(b"{")
        ResponseReader.feed(self, b"data: %b\n\n" % data.translate(None, b"\r\n") if self._bare else data)
