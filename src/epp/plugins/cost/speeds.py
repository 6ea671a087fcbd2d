"""How fast engines prefill and decode, learned from how long requests take.

Any stretch of a request's life lasts as long as the prefill and the decode work that its engine did
meanwhile. A stream gives two stretches, either side of its first token, and any other response one.
Errors are taken as ratios, so a start that is a hundred times off is soon forgotten.
"""

import math

_GUESS = 6e-5
_POOL_MEMORY = 0.99
_SETTLED = 10.0
_OWN_MEMORY = 0.98
_OWN_HALF_LIFE = 300.0
"""Seconds. An endpoint that was shunned for being slow gets another chance."""
_DOUBT = 1.5
"""Seconds of work at the pool's speed that every endpoint is credited with."""
_NOISE = 0.15
"""An endpoint this close to the pool counts as equal, so that chance does not unbalance equal replicas."""


def prefill_work(tokens: float, cached: float, prompts: int) -> float:
    """The tokens to compute in so many prompts, with an allowance for attending to all before each."""
    return (tokens - cached) * (1 + (tokens + cached) / prompts / 65536)


def step_work(requests: float, context: float) -> float:
    """One decode step: reading the weights, a token for each request, and reading their contexts."""
    return 300 + requests + context / 1000


def _within(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


class Factor:
    """How many times as long as the pool one endpoint takes over one kind of work."""

    __slots__ = ("_error", "_weight", "value")

    def __init__(self) -> None:
        self.value = 1.0
        self._error = 0.0
        self._weight = 0.0

    def add(self, error: float, weight: float) -> None:
        self._error += error * weight
        self._weight += weight
        self._keep(_OWN_MEMORY**weight)

    def age(self, seconds: float) -> None:
        self._keep(0.5 ** (seconds / _OWN_HALF_LIFE))

    def _keep(self, share: float) -> None:
        self._error *= share
        self._weight *= share
        mean = self._error / (self._weight + _DOUBT)
        self.value = math.exp(mean) if abs(mean) > _NOISE + _DOUBT / (self._weight + _DOUBT) / 2 else 1.0


class Speeds:
    """The pool's seconds for a unit of each kind of work: recursive least squares on their logarithms."""

    def __init__(self) -> None:
        self.prefill = self.decode = _GUESS
        self._pp = self._pd = self._dd = 0.0

    def learn(self, seconds: float, prefill: float, decode: float, own: tuple[Factor, Factor]) -> None:
        """So much work took so long, on an endpoint with those factors."""
        expected = self.prefill * prefill + self.decode * decode
        if seconds <= 0 or expected <= 0:
            return
        p = self.prefill * prefill / expected
        d = 1 - p
        error = _within(math.log(seconds / expected), -2.0, 2.0)
        # Until the pool's speeds have settled, an error says nothing about the endpoint.
        if self._pp + self._dd > _SETTLED:
            # Timings of a few milliseconds say more about the network and our own queue than the engine.
            weight = expected if expected < 1 else 1.0
            if p > 0.2:
                own[0].add(error, weight * p * p)
            if d > 0.2:
                own[1].add(error, weight * d * d)
        self._pp = self._pp * _POOL_MEMORY + p * p
        self._pd = self._pd * _POOL_MEMORY + p * d
        self._dd = self._dd * _POOL_MEMORY + d * d
        # Where samples cannot tell the two speeds apart, these constants make them move together.
        pp, pd, dd = self._pp + 1.05, self._pd - 1, self._dd + 1.05
        gain = error / (pp * dd - pd * pd)
        self.prefill = _within(self.prefill * math.exp(gain * (dd * p - pd * d)), 1e-7, 1.0)
        self.decode = _within(self.decode * math.exp(gain * (pp * d - pd * p)), 1e-9, 1.0)

    def bound(self, seconds: float, prefill: float) -> None:
        """So much prefill and an answer of unknown length took so long. For want of better evidence, the
        speeds settle where one request in 25 seems to end before its prefill does."""
        if self._pp + self._dd <= _SETTLED:
            change = 0.95 if seconds < self.prefill * prefill else 1.002 if self.prefill < _GUESS else 1.0
            self.prefill, self.decode = max(1e-7, self.prefill * change), max(1e-9, self.decode * change)


class Mean:
    """Of about the last 200 values, starting from a guess that counts as one."""

    __slots__ = ("_count", "value")

    def __init__(self, guess: float) -> None:
        self.value = guess
        self._count = 1

    def add(self, value: float) -> None:
        if self._count < 200:
            self._count += 1
        self.value += (value - self.value) / self._count
