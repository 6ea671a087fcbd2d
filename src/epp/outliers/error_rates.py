"""Compares an endpoint's error rate with its peers', on requests of the same kind.

Affinity sends each endpoint different clients, so its plain error rate may only show that it got a bad one.
Requests are therefore counted in two groups. A *proven* request continues a prompt that was served, and has not
failed lately. All others are *unproven*. A bad client's requests are unproven, so they cannot move proven ones.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from epp.core.types import Request

_KEPT_WEIGHT = 1 - 1 / 64
"""A rate covers about the last 64 requests."""
_MIN_EXCESS = 2.5
"""Failures beyond what chance explains. Where no peer fails, the third failure makes an outlier."""
_UNPROVEN_S = 30.0
_MAX_PROMPTS = 50_000
_SAMPLE_BYTES = 96
_LENGTHS_TRIED = 17
"""They reach back to a quarter of a prompt."""


@dataclass(slots=True)
class Tally:
    """Recent results of one group of requests on one endpoint. Older ones weigh less."""

    failed: float = 0.0
    served: float = 0.0
    open: int = 0
    """These count as served for now. Failures come sooner than answers, and would be overrated otherwise."""
    failures_in_a_row: int = 0

    @property
    def total(self) -> float:
        return self.failed + self.served + self.open

    def add_success(self) -> None:
        self.failed *= _KEPT_WEIGHT
        self.served = self.served * _KEPT_WEIGHT + 1
        self.failures_in_a_row = 0

    def add_failure(self) -> None:
        self.failed = self.failed * _KEPT_WEIGHT + 1
        self.served *= _KEPT_WEIGHT
        self.failures_in_a_row += 1

    def shrink_to(self, failed: float) -> None:
        """Keeps the rate, but with the weight of at most so many failures, so that new results soon outweigh it."""
        self.failures_in_a_row = int(min(self.failures_in_a_row, failed))
        if self.failed > failed:
            self.failed, self.served = failed, self.served * failed / self.failed

    def exceeds(self, peers: Iterable["Tally"]) -> bool:
        """Whether it fails more than chance explains, beside all its peers or beside any one of them.

        A run of failures is enough while some peer has had none, even if that one has had no requests either.
        """
        has_run = self.failures_in_a_row > _MIN_EXCESS
        if self.failed < _MIN_EXCESS and not has_run:
            return False
        total, weights, weighted_rates = self.total, 0.0, 0.0
        for peer in peers:
            if has_run and not peer.failed:
                return True
            if (peer_total := peer.total) < 1:
                continue
            peer_rate, joint_rate = (
                peer.failed / peer_total,
                (self.failed + peer.failed) / (total + peer_total),
            )
            variance = joint_rate * (1 - joint_rate) * (1 / total + 1 / peer_total)
            if self.failed / total - peer_rate > 2.5 * math.sqrt(max(0.0, variance)) + 1 / total:
                return True
            # A peer weighs as much as it serves, so that failing peers are no excuse, however many they are.
            weights += peer.served + peer.open
            weighted_rates += (peer.served + peer.open) * peer_rate
        rate = weighted_rates / (weights + 1)
        return self.failed - total * rate >= 2 * math.sqrt(total * rate * (1 - rate)) + _MIN_EXCESS


class PromptHistory:
    """Which prompts were served lately and which failed, by hashes of a few of their bytes."""

    def __init__(self) -> None:
        # In two generations: the older is dropped whole. A set of this many keys would take more memory.
        self._recent: dict[int, None] = {}
        self._older: dict[int, None] = {}
        self._failed_at: OrderedDict[int, float] = OrderedDict()
        """When each last failed, oldest first."""

    def look_up(self, request: Request, now: float) -> tuple[int, bool]:
        """The key of the longest known prompt that the request continues, and whether that is proven."""
        prompt = request.prompts[0] if request.prompts else b""
        length = _rounded(len(prompt))
        for _ in range(_LENGTHS_TRIED):
            key = _key(request, prompt, length)
            if key in self._recent or key in self._older:
                return key, now - self._failed_at.get(key, -math.inf) > _UNPROVEN_S
            length = _rounded(max(0, length - 1))
        return 0, False

    def note(self, keys: Iterable[int]) -> None:
        if len(self._recent) >= _MAX_PROMPTS // 2:
            self._older, self._recent = self._recent, {}
        for key in keys:
            self._recent[key] = None

    def note_failure(self, key: int, now: float) -> None:
        self.note([key])
        failed_at = self._failed_at
        failed_at[key] = now
        failed_at.move_to_end(key)
        while len(failed_at) > _MAX_PROMPTS // 2 or now - next(iter(failed_at.values())) > _UNPROVEN_S:
            failed_at.popitem(last=False)


def prompt_keys(request: Request) -> tuple[int, int]:
    """Keys for the whole prompt, which its next turn finds, and for up to half, which others with its prefix find."""
    prompt = request.prompts[0] if request.prompts else b""
    half = 1 << (len(prompt) // 2).bit_length() >> 1
    return _key(request, prompt, _rounded(len(prompt))), _key(request, prompt, half)


def _rounded(length: int) -> int:
    """Rounds down to four binary digits, so that a longer prompt finds the length in a few tries."""
    return length & -1 << (length.bit_length() - 4) if length > 15 else length


def _key(request: Request, prompt: bytes, length: int) -> int:
    """A key for the client and the first `length` bytes of its prompt."""
    size = _SAMPLE_BYTES if length > _SAMPLE_BYTES else length
    sample = prompt[:size] + prompt[length - size : length]
    return hash(
        (request.fairness_id, request.headers.get("authorization"), request.target_model, length, sample)
    )
