"""The tokens that a request used: as its model server reported them, or else estimated."""

from dataclasses import dataclass

from epp.core.types import BYTES_PER_TOKEN, Lease, ModelSource, Outcome

_MAX_BYTES_PER_TOKEN = 7
"""Events that carry more text than this, on average, are taken to hold several tokens each."""


@dataclass(slots=True)
class Tokens:
    prompt: int
    output: int | None
    """None if the picker saw neither a count nor any text."""
    prompt_reported: bool = False
    output_reported: bool = False


def tokens_used(lease: Lease) -> Tokens:
    """What the request has used so far. A stream that was cut counts as far as it got."""
    prompt, output = lease.usage.prompt_tokens, lease.usage.output_tokens
    if prompt is not None and output is not None and lease.outcome is Outcome.COMPLETED:
        return Tokens(prompt, output, True, True)
    request, streamed = lease.request, streamed_tokens(lease)
    worked = request.prefills and (bool(streamed) or (lease.status < 400 and not request.evicted))
    tokens = Tokens(prompt or 0, output, prompt is not None, output is not None)
    if prompt is None and worked:
        size = request.prompt_bytes
        if not size and request.model_source is ModelSource.JSON and not request.media_items:
            # The body was too large to decode.
            size = request.body_bytes
        tokens.prompt = -(-size // BYTES_PER_TOKEN)
    # Some APIs open a stream with a count, which is out of date if the stream is then cut.
    if streamed > (output or 0) and (output is None or lease.outcome is not Outcome.COMPLETED):
        tokens.output, tokens.output_reported = streamed, False
    elif output is None and not (worked and request.has_output):
        tokens.output = 0
    return tokens


def streamed_tokens(lease: Lease) -> int:
    """Estimates a stream's output. Engines send one event for each token, unless a character takes several."""
    if not lease.output_bytes:
        return 0
    events = lease.output_events + lease.merged_events
    if lease.output_bytes <= events * _MAX_BYTES_PER_TOKEN:
        return events
    return lease.output_bytes // BYTES_PER_TOKEN
