"""Turns a completed request into samples of how long a known amount of work took."""

from epp.plugin import Lease
from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.estimate import MAX_TOKENS, Lengths, plausible
from epp.plugins.cost.prefill_queue import LeaseLoad
from epp.plugins.cost.speeds import FIRST_TOKEN_STEPS, Speeds, prefill_work

_MIN_TIMED_STEPS = 4
"""A shorter answer is too brief to time."""


def learn_speeds(
    speeds: Speeds,
    lengths: Lengths,
    lease: Lease,
    load: EndpointLoad,
    booked: LeaseLoad,
    output_tokens: int | None,
    now: float,
) -> None:
    """Updates the speeds. This waits for the end, when we know that the request worked and how long it was."""
    # The endpoint's count of work at the start, corrected by what the engine says of this prompt.
    start_work = booked.work_done_at_start + booked.prefill_work - _actual_prefill_work(lease, booked)
    end_work = load.prefills.work_done(now, load.prefill_s_per_work(speeds))
    slowdowns = load.prefill_slowdown, load.decode_slowdown
    first_token_work = FIRST_TOKEN_STEPS * booked.step_work_at_start
    later_steps = (output_tokens or 0) / booked.sequences - 1

    if lease.first_token_at is not None:
        # A stream gives one sample up to its first token, and one after it.
        prefill = max(0, booked.work_done_at_first_token - start_work)
        speeds.learn(lease.first_token_at - lease.started, prefill, first_token_work, slowdowns)
        if later_steps >= _MIN_TIMED_STEPS:
            prefill = max(0, end_work - booked.work_done_at_first_token)
            decode = later_steps * (booked.step_work_at_first_token + load.step_work) / 2
            speeds.learn(now - lease.first_token_at, prefill, decode, slowdowns)
        return

    seconds, prefill = now - lease.started, max(0, end_work - start_work)
    mean_step_work = (booked.step_work_at_start + load.step_work) / 2
    if output_tokens is not None:
        speeds.learn(seconds, prefill, first_token_work + max(0, later_steps) * mean_step_work, slowdowns)
        return

    # A slow engine cannot be told from a long answer. A wrong speed would do far more harm than a wrong
    # length, so the time is put down to the answer.
    speeds.learn_upper_bound(seconds, prefill)
    decode_s = seconds - load.prefill_s_per_work(speeds) * prefill
    step_s = load.decode_s_per_work(speeds) * mean_step_work
    lengths.output_tokens.add(min(MAX_TOKENS, max(1.0, decode_s / step_s)))


def _actual_prefill_work(lease: Lease, booked: LeaseLoad) -> float:
    """The prompt's work by the engine's own counts, as far as it reported them."""
    tokens = plausible(lease.usage.prompt_tokens) or booked.prompt_tokens
    cached: float | None = plausible(lease.usage.cached_tokens)
    if cached is None:
        cached = booked.cached_tokens * tokens / booked.prompt_tokens
    return prefill_work(tokens, min(tokens - 1, cached), booked.sequences)
