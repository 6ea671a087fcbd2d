"""What a booking is told of a simulated response: the same as Envoy would show the picker."""

from typing import Literal

from epp.core.booking import Booking
from epp.core.types import Usage

Responses = Literal["streamed", "whole", "hidden"]
"""With `whole`, clients do not stream. With `hidden` they do, but Envoy sends the picker only the headers."""


class SimulatedResponse:
    __slots__ = ("_booking", "_mode")

    def __init__(self, booking: Booking, mode: Responses) -> None:
        self._booking = booking
        self._mode = mode

    def accepted(self) -> None:
        """The destination has the request. A stream's headers come now, before any token."""
        if self._mode != "whole":
            self._headers()

    def generated(self, tokens: int) -> None:
        """The engine has made this many tokens so far, which is at least one."""
        if self._mode == "streamed":
            # Each token is a chunk. A call to `count_chunk` for each would take longer than all the rest.
            self._booking.lease.chunks = tokens
            self._booking.first_token()

    def completed(self, prompt_tokens: int, output_tokens: int) -> None:
        if self._mode == "whole":
            self._headers()
        # By default vLLM does not say how many tokens were cached.
        usage = None if self._mode == "hidden" else Usage(prompt_tokens, output_tokens)
        self._booking.release(complete=True, usage=usage)

    def failed(self, status: int) -> None:
        self._booking.respond(status)
        self._booking.release(complete=True)

    def _headers(self) -> None:
        self._booking.respond(200)
        if self._mode == "streamed":
            self._booking.stream_began()
        else:
            self._booking.prefilled()
