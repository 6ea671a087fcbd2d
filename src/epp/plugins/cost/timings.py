"""Turns a completed request into timings, which teach the pool's speeds and its endpoint's slowdowns."""

import math

from epp.plugin import BYTES_PER_TOKEN, Lease
from epp.plugins.cost.cache_model import block_bytes
from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.estimate import MAX_TOKENS, Lengths, Mean, plausible, reported_hit
from epp.plugins.cost.prefill_queue import LeaseLoad
from epp.plugins.cost.speeds import Speeds, Timing, prefill_work
from epp.plugins.cost.trust import TimingTrust

_MIN_TIMED_STEPS = 4
"""A shorter answer is too brief to time."""
_SETTLED_UNSEEN = 32
"""An answer of unknown length is compared with the mean only once this many of them have ended."""
_UNKNOWN_LENGTH_WEIGHT = 0.15
"""Answers differ in length far more than engines in speed, so one of unknown length says this much less."""


class Timer:
    """It waits for a request's end, when we know that it worked and how long its answer was."""

    def __init__(self, speeds: Speeds, lengths: Lengths, trust: TimingTrust) -> None:
        self._speeds = speeds
        self._lengths = lengths
        self._trust = trust
        self._unseen = 0
        self._log_unseen_error = Mean(0.0, guesses=0)

    def learn(
        self, lease: Lease, load: EndpointLoad, booked: LeaseLoad, output_tokens: int | None, now: float
    ) -> None:
        work, unconfirmed, shown = _own_work(lease, booked)
        work += booked.load_work
        prefill = work, unconfirmed, booked.work_ahead, work * booked.running_at_start
        steps = max(0.0, (output_tokens or 0) / booked.sequences - 1)
        sequences, context_tokens, other_work = load.since(booked.mark, now)
        slowdowns = load.prefill_slowdown, load.decode_slowdown

        if (first_token_at := lease.first_token_at) is not None:
            # A stream gives one timing up to its first token, and one after it.
            if not booked.waited:
                batch = booked.running_at_start + booked.sequences, booked.context_tokens_at_start
                seconds = first_token_at - lease.started
                self._add(Timing(*prefill, 0, 0, *batch, 1, seconds, shown, *slowdowns), load, now)
            if steps >= _MIN_TIMED_STEPS:
                seconds = now - first_token_at
                timing = Timing(
                    0, 0, 0, 0, other_work, steps, sequences, context_tokens, 0, seconds, True, *slowdowns
                )
                self._add(timing, load, now)
        elif not booked.waited:
            later_work = max(0.0, other_work - booked.work_ahead - booked.prefill_work)
            seconds = now - lease.started
            timing = Timing(
                *prefill, later_work, steps, sequences, context_tokens, 1, seconds, shown, *slowdowns
            )
            if output_tokens is None:
                self._add_unseen(timing, load)
            else:
                self._add(timing, load, now, check=True)

    def _add(self, timing: Timing, load: EndpointLoad, now: float, *, check: bool = False) -> None:
        prefill_s, decode_s = self._speeds.expected_s(timing)
        expected_s = prefill_s + decode_s
        if timing.seconds <= 0 or expected_s <= 0:
            return
        if check:
            predicted_s = prefill_s * load.prefill_slowdown.value + decode_s * load.decode_slowdown.value
            self._trust.check(predicted_s, timing.seconds)
        log_error = _clamp(math.log(timing.seconds / expected_s))
        if self._speeds.settled:
            # Timings of a few milliseconds say more about the network and our own queue than the engine.
            weight_s = expected_s if expected_s < 1 else 1.0
            if (share := prefill_s / expected_s) > 0.2 and timing.shows_prefill:
                load.prefill_slowdown.add(log_error, weight_s * share * share)
            if (share := 1 - share) > 0.2:
                load.decode_slowdown.add(log_error, weight_s * share * share)
        self._speeds.learn(timing, log_error, now)

    def _add_unseen(self, timing: Timing, load: EndpointLoad) -> None:
        """Takes a request whose answer we did not see.

        A slow pool cannot be told from long answers. A wrong speed would do far more harm than a wrong
        length, so the time is put down to the answer. One endpoint can still be compared with the others.
        """
        speeds, output_tokens = self._speeds, self._lengths.output_tokens
        if timing.seconds <= 0:
            return
        speeds.learn_upper_bound(timing.seconds, timing.prefill_work + timing.work_ahead + timing.later_work)
        prefill_s, _ = speeds.expected_s(timing)
        step_s = speeds.step_s + speeds.step_s_per_sequence * timing.sequences
        step_s += speeds.step_s_per_token * timing.context_tokens
        output_tokens.add(min(MAX_TOKENS, max(1.0, (timing.seconds - prefill_s) / step_s)))
        expected_s = prefill_s + output_tokens.value * step_s
        self._log_unseen_error.add(log_error := math.log(timing.seconds / expected_s))
        self._unseen += 1
        if self._unseen > _SETTLED_UNSEEN:
            weight_s = min(1.0, expected_s) * _UNKNOWN_LENGTH_WEIGHT
            for slowdown in load.prefill_slowdown, load.decode_slowdown:
                slowdown.add(_clamp(log_error - self._log_unseen_error.value), weight_s)


def _clamp(log_error: float) -> float:
    return -2.0 if log_error < -2 else 2.0 if log_error > 2 else log_error


def _own_work(lease: Lease, booked: LeaseLoad) -> tuple[float, float, bool]:
    """The prompt's work by the engine's own counts, the further work if an unconfirmed hit was a miss, and
    whether the first is known well enough to time.
    """
    tokens, prompts = plausible(lease.usage.prompt_tokens) or booked.prompt_tokens, booked.prompts
    if (reported := reported_hit(lease, booked)) is not None:
        return prefill_work(tokens, min(tokens - 1, reported), prompts), 0.0, True
    cached = min(tokens - 1, booked.matched_tokens * tokens / booked.prompt_tokens)
    work = prefill_work(tokens, cached, prompts)
    known = (tokens - cached) * BYTES_PER_TOKEN > 1.2 * block_bytes(cached * BYTES_PER_TOKEN)
    return work, prefill_work(tokens, 0, prompts) - work, known
