"""How fast engines prefill and decode, learned from how long requests take.

Any part of a request's life lasts as long as the prefill and the decode work that its engine did meanwhile.
Each such sample corrects both speeds. Errors are taken as ratios, so a first guess that is a hundred times
off is soon forgotten.
"""

import math

CONTEXT_TOKENS_PER_WORK = 1000
"""In a decode step, reading this much context takes as long as computing one token."""
FIRST_TOKEN_STEPS = 1.5
"""A prompt waits half a step to be seen, and then shares a whole one with those that are decoding."""

_GUESS_S_PER_WORK = 6e-5
"""About a 32B model on two H100s."""
_POOL_DECAY = 0.99
"""What is kept of the pool's evidence with each sample."""
_SETTLED_SAMPLES = 10.0
_ENDPOINT_DECAY = 0.98
"""What is kept of an endpoint's evidence with each second of samples."""
_ENDPOINT_HALF_LIFE_S = 300.0
"""Evidence also fades with time, so that an endpoint that was avoided for being slow gets another chance."""
_PRIOR_S = 1.5
"""Every endpoint is credited with this much work at the pool's speed."""
_NOISE = 0.15
"""An endpoint this close to the pool counts as equal, so that chance does not unbalance equal replicas."""


def prefill_work(tokens: float, cached_tokens: float, sequences: int) -> float:
    """The work of computing prompts: their uncached tokens, plus each token's attention to those before it."""
    return (tokens - cached_tokens) * (1 + (tokens + cached_tokens) / sequences / 65536)


def step_work(sequences: float, context_tokens: float) -> float:
    """The work of one decode step: reading the weights, a token for each sequence, and reading their contexts."""
    return 300 + sequences + context_tokens / CONTEXT_TOKENS_PER_WORK


def _clamp(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


class Slowdown:
    """How many times as long as the pool one endpoint takes over one kind of work."""

    __slots__ = ("_log_error", "_weight_s", "value")

    def __init__(self) -> None:
        self.value = 1.0
        self._log_error = 0.0
        self._weight_s = 0.0

    def add(self, log_error: float, weight_s: float) -> None:
        self._log_error += log_error * weight_s
        self._weight_s += weight_s
        self._decay(_ENDPOINT_DECAY**weight_s)

    def age(self, seconds: float) -> None:
        self._decay(0.5 ** (seconds / _ENDPOINT_HALF_LIFE_S))

    def _decay(self, kept: float) -> None:
        self._log_error *= kept
        self._weight_s *= kept
        mean = self._log_error / (self._weight_s + _PRIOR_S)
        # The less evidence there is, the larger a difference must be to count.
        threshold = _NOISE + _PRIOR_S / (self._weight_s + _PRIOR_S) / 2
        self.value = math.exp(mean) if abs(mean) > threshold else 1.0


class Speeds:
    """The pool's seconds for a unit of each kind of work, by recursive least squares on their logarithms."""

    def __init__(self) -> None:
        self.prefill_s_per_work = self.decode_s_per_work = _GUESS_S_PER_WORK
        self._pp = self._pd = self._dd = 0.0
        """Decayed sums of the products of each sample's prefill share (p) and decode share (d)."""

    def learn(
        self, seconds: float, prefill: float, decode: float, endpoint: tuple[Slowdown, Slowdown]
    ) -> None:
        """Updates the pool's speeds, and an endpoint's slowdowns, from the time that this much work took."""
        prefill_s = self.prefill_s_per_work * prefill
        expected_s = prefill_s + self.decode_s_per_work * decode
        if seconds <= 0 or expected_s <= 0:
            return
        p = prefill_s / expected_s
        d = 1 - p
        log_error = _clamp(math.log(seconds / expected_s), -2.0, 2.0)
        # Until the pool's speeds have settled, an error says nothing about the endpoint.
        if self._pp + self._dd > _SETTLED_SAMPLES:
            # Timings of a few milliseconds say more about the network and our own queue than the engine.
            weight_s = expected_s if expected_s < 1 else 1.0
            if p > 0.2:
                endpoint[0].add(log_error, weight_s * p * p)
            if d > 0.2:
                endpoint[1].add(log_error, weight_s * d * d)
        self._pp = self._pp * _POOL_DECAY + p * p
        self._pd = self._pd * _POOL_DECAY + p * d
        self._dd = self._dd * _POOL_DECAY + d * d
        # Where samples cannot tell the two speeds apart, these constants make them move together.
        pp, pd, dd = self._pp + 1.05, self._pd - 1, self._dd + 1.05
        gain = log_error / (pp * dd - pd * pd)
        prefill_change, decode_change = math.exp(gain * (dd * p - pd * d)), math.exp(gain * (pp * d - pd * p))
        self.prefill_s_per_work = _clamp(self.prefill_s_per_work * prefill_change, 1e-7, 1.0)
        self.decode_s_per_work = _clamp(self.decode_s_per_work * decode_change, 1e-9, 1.0)

    def learn_upper_bound(self, seconds: float, prefill: float) -> None:
        """Updates the speeds from the time that this much prefill and an answer of unknown length took.

        Without better evidence, they settle where one request in 25 seems to end before its prefill does.
        """
        if self._pp + self._dd <= _SETTLED_SAMPLES:
            if seconds < self.prefill_s_per_work * prefill:
                change = 0.95
            else:
                change = 1.002 if self.prefill_s_per_work < _GUESS_S_PER_WORK else 1.0
            self.prefill_s_per_work = max(1e-7, self.prefill_s_per_work * change)
            self.decode_s_per_work = max(1e-9, self.decode_s_per_work * change)
