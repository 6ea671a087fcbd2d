"""The open answers that have a target for time per token, and how many of them a new request would make miss it.

An answer that is ahead of its target has slack. A prefill pauses it, and a pause longer than its slack leaves it in
debt. Each later token pays some of that back, so it misses its target only if it ends too soon. How likely that is
comes from the lengths of earlier answers.
"""

import math
from dataclasses import dataclass
from itertools import accumulate

from epp.plugin import BYTES_PER_TOKEN, Lease
from epp.plugins.cost.endpoint_load import EndpointLoad

BADLY_LATE, BADLY_LATE_WEIGHT = 3, 0.8
"""Missing a target three times over counts as most of a second miss. Otherwise a request that is late anyway
could be made to wait for ever, at no cost."""
_MAX_VISITS = 16
"""On an endpoint with more answers than this, an even sample of them stands for all."""
_CUSHION_TOKENS = 3
"""Slack that is kept in hand, for the errors of the forecast."""
_FUTURE_BUSY_SHARE = 0.7
"""Later requests are steered around answers in debt, so these meet fewer prefills than the endpoint has had."""
LEAST_GAIN, _LEAST_GAIN_BADLY_LATE = 0.12, 0.3
"""The share of its target that a token pays back even on an endpoint that is too slow now, since load passes."""
_LONGEST_TOKENS = 4096
_REFIT_ANSWERS = 100
_KEPT_AT_REFIT = 0.95


class AnswerLengths:
    """The share of recent answers that went on past each length."""

    def __init__(self) -> None:
        # The first guess is log-normal around 256 tokens, and counts as five answers.
        guess = (2 * math.exp(-(math.log(k / 256) ** 2) / 2) / k for k in range(1, _LONGEST_TOKENS + 1))
        self._counts = [0.0, *guess]
        self._added = 0
        self._refit()

    def add(self, tokens: int) -> None:
        self._counts[min(tokens, _LONGEST_TOKENS)] += 1
        self._added += 1
        if self._added % _REFIT_ANSWERS == 0:
            self._refit()

    def ends_during(self, made: float, after: float, span: float) -> float:
        """The chance that an answer of `made` tokens so far ends in a span of tokens that begins `after` more."""
        start, end = made + after if after > 0 else made, made + after + span
        if end < _LONGEST_TOKENS:
            longer = self._longer
            return (longer[int(start)] - longer[int(end)]) / longer[int(made)]
        return (self._longer_than(start) - self._longer_than(end)) / self._longer_than(made)

    def _longer_than(self, tokens: float) -> float:
        if tokens < _LONGEST_TOKENS:
            return self._longer[int(tokens)]
        return self._longer[-1] * _LONGEST_TOKENS / tokens

    def _refit(self) -> None:
        total, *longer = reversed(list(accumulate(reversed(self._counts))))
        self._longer = [count / total + 1e-6 for count in longer]
        self._counts = [count * _KEPT_AT_REFIT for count in self._counts]


@dataclass(slots=True, eq=False)
class Answer:
    lease: Lease
    load: EndpointLoad
    tpot_s: float
    first_token_due_at: float
    first_token_at: float
    """As predicted. The lease has the true time, if the picker sees a stream."""
    work_before: float
    """All the prefill work that its endpoint will have done by its first token."""


class OpenAnswers:
    def __init__(self) -> None:
        self.lengths = AnswerLengths()
        self._by_lease: dict[Lease, Answer] = {}
        self._by_load: dict[EndpointLoad, list[Answer]] = {}

    def add(self, lease: Lease, load: EndpointLoad, now: float) -> None:
        """Call it once the lease's prefill is booked."""
        request, prefills, s_per_work = lease.request, load.prefills, load.prefill_s_per_work
        if request.tpot_target_s and request.has_output and request.prefills:
            due_at = request.arrived + (request.ttft_target_s or math.inf)
            work = prefills.work_done(now, s_per_work) + prefills.work_left(now, s_per_work)
            answer = Answer(lease, load, request.tpot_target_s, due_at, max(now, prefills.finish_at), work)
            self._by_lease[lease] = answer
            self._by_load.setdefault(load, []).append(answer)

    def prefilled_elsewhere(self, lease: Lease, decoder: EndpointLoad, ready_at: float) -> None:
        """`lease` is the prefill stage of the request that was just booked on `decoder`."""
        if (answers := self._by_load.get(decoder)) and answers[-1].lease.request is lease.request:
            answers[-1].first_token_at, answers[-1].work_before = ready_at, math.inf

    def remove(self, lease: Lease, output_tokens: int) -> None:
        """`output_tokens` is the length of one of its answers; 0 unless that was seen to its end."""
        if answer := self._by_lease.pop(lease, None):
            (answers := self._by_load[answer.load]).remove(answer)
            if not answers:
                del self._by_load[answer.load]
            if output_tokens:
                self.lengths.add(output_tokens)

    def misses_added(self, load: EndpointLoad, prefill_s: float, stall_share: float, now: float) -> float:
        """How many more of the endpoint's answers should miss, if a prefill pauses them for a share of its time."""
        if not (answers := self._by_load.get(load)):
            return 0.0
        stall_s = stall_share * prefill_s
        backlog_s = stall_share * max(0.0, load.prefills.finish_at - now) if load.prefills.pending else 0.0
        pace_s = load.step_s / (1 - _FUTURE_BUSY_SHARE * (1 - 1 / load.decode_stretch))
        ends_during, misses = self.lengths.ends_during, 0.0
        sample = answers[:: -math.ceil(len(answers) / _MAX_VISITS)]
        for answer in sample:
            lease, tpot_s = answer.lease, answer.tpot_s
            if (first_at := lease.first_token_at) is not None and (events := lease.output_events):
                # Most chunks hold one token, which makes their number exact. Longer ones hold several.
                by_size = lease.output_bytes / BYTES_PER_TOKEN
                made = (by_size if by_size > 1.5 * events else events) / lease.request.choices
                spent_s = now - first_at + backlog_s
            else:
                first_at, made, spent_s = _unseen_progress(answer, backlog_s, now)
            debt_s = spent_s - tpot_s * (made - 1 - _CUSHION_TOKENS)
            if debt_s + stall_s <= 0:
                continue
            if first_at <= answer.first_token_due_at:
                gain_s = max(tpot_s - pace_s, LEAST_GAIN * tpot_s)
                misses += ends_during(made, debt_s / gain_s, stall_s / gain_s)
            debt_s -= (BADLY_LATE - 1) * tpot_s * (made - 1)
            if debt_s + stall_s > 0:
                gain_s = max(BADLY_LATE * tpot_s - pace_s, _LEAST_GAIN_BADLY_LATE * tpot_s)
                misses += BADLY_LATE_WEIGHT * ends_during(made, debt_s / gain_s, stall_s / gain_s)
        return misses * len(answers) / len(sample)


def _unseen_progress(answer: Answer, backlog_s: float, now: float) -> tuple[float, float, float]:
    """For an answer with no chunks to count: when it begins, its tokens, and its seconds once the backlog is over.

    It is still to begin, or is not streamed, or streams through another replica.
    """
    lease, load = answer.lease, answer.load
    first_at = lease.first_token_at
    if first_at is None:
        first_at = answer.first_token_at
        if lease.streaming or first_at > now:
            return first_at, 1, max(0.0, now + backlog_s - max(now, first_at))
    # It has decoded whenever its endpoint was not prefilling.
    s_per_work = load.prefill_s_per_work
    paused_s = s_per_work * max(0.0, load.prefills.work_done(now, s_per_work) - answer.work_before)
    return first_at, 1 + max(0.0, now - first_at - paused_s) / load.step_s, now - first_at + backlog_s
