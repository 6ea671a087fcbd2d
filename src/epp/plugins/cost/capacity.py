"""How many requests a second one endpoint can take, from the learned speeds and the recent mix of requests.

With `n` sequences running, a request lasts for its own prefill, the prefills that interrupt it, and its steps.
By Little's law the endpoint then serves `n` of them in that time. So more load buys throughput with latency,
until the engine is out of slots or memory.
"""

from bisect import bisect_right

from epp.plugins.cost.prefill_queue import LeaseLoad
from epp.plugins.cost.speeds import Speeds

_SLOWDOWN = 2.0
"""An endpoint is full when requests take this many times as long as they would alone."""
_PEAK_SHARE = 0.8
"""Or at this share of its highest throughput, since requests arrive unevenly and would queue."""
_MAX_SEQUENCES = 1024
_WINDOW_REQUESTS = 512


class Capacity:
    def __init__(self, speeds: Speeds) -> None:
        self._speeds = speeds
        self._kv_tokens = 0.0
        # Sums over recent requests.
        self._requests = self._sequences = self._prefill_work = self._steps = self._read_tokens = 0.0

    def add(self, booked: LeaseLoad, output_tokens: float) -> None:
        """Counts a request that an engine has worked on."""
        self._requests += 1
        self._sequences += booked.sequences
        self._prefill_work += booked.prefill_work
        self._steps += (steps := output_tokens or 1.0)
        self._read_tokens += steps * (booked.context_tokens + steps / 2) / booked.sequences
        if self._requests >= _WINDOW_REQUESTS:
            self._requests /= 2
            self._sequences /= 2
            self._prefill_work /= 2
            self._steps /= 2
            self._read_tokens /= 2

    def requests_per_s(self, slots: float, kv_tokens: float) -> float | None:
        """None until the speeds are learned. `kv_tokens` is 0 if unknown, and the last known size then stands."""
        self._kv_tokens = kv_tokens or self._kv_tokens
        if not (self._speeds.settled and self._requests):
            return None
        fitting = self._kv_tokens * self._steps / self._read_tokens or _MAX_SEQUENCES
        most = max(1.0, min(slots, fitting, _MAX_SEQUENCES))
        # Where a crowd slows prefills, throughput is highest before the engine is at its limit.
        peak = max(n / self._duration_s(n) for n in (most ** (i / 8) for i in range(9)))
        if in_turn_s := min(1.0, self._speeds.in_turn_share) * self._prefill_s(1):
            peak = min(peak, 1 / in_turn_s)
        tenths = range(10, int(10 * most) + 1)
        end = bisect_right(tenths, _SLOWDOWN * self._duration_s(1), key=lambda n: self._duration_s(n / 10))
        running = tenths[end - 1] / 10
        return min(running / self._duration_s(running), _PEAK_SHARE * peak) * self._requests / self._sequences

    def _prefill_s(self, running: float) -> float:
        speeds = self._speeds
        s_per_work = speeds.prefill_s_per_work + speeds.prefill_s_per_work_per_sequence * (running - 1)
        return s_per_work * self._prefill_work / self._sequences

    def _duration_s(self, running: float) -> float:
        """How long a typical sequence takes while `running` of them run."""
        speeds = self._speeds
        decode_s = self._steps * (speeds.step_s + running * speeds.step_s_per_sequence)
        decode_s += self._read_tokens * running * speeds.step_s_per_token
        return (
            self._prefill_s(running) * (1 + speeds.stall_share * (running - 1)) + decode_s / self._sequences
        )
