"""The settings of llm-d-inference-sim that the routers are compared on."""

from dataclasses import dataclass

MODEL = "dummy"
PODS = 4
BLOCK_TOKENS = 64


@dataclass(frozen=True, slots=True)
class Engine:
    slots: int
    """Requests that a pod runs at once. Further ones wait."""
    slowdown: float
    """The share that each further running request adds to a pod's prefill and decode times."""
    prefill_s_per_token: float
    decode_s_per_token: float
    cache_tokens: int
    output_tokens: tuple[int, int]
    """The shortest and the longest answer."""
    full_batch: int
    """The running requests on each pod that count as a load of 100%."""
    overhead_s: float = 0.03

    def capacity(self, uncached_tokens: float) -> float:
        """The requests a second that one pod serves with a full batch."""
        steps = sum(self.output_tokens) / 2 - 1
        alone_s = (
            self.overhead_s + uncached_tokens * self.prefill_s_per_token + steps * self.decode_s_per_token
        )
        return self.full_batch / (alone_s * self._time_factor(self.full_batch))

    def flags(self, speed: float = 1.0) -> list[str]:
        """The simulator's flags, for a pod that runs at `speed` times the usual pace."""
        times_s = {
            "prefill-overhead": self.overhead_s,
            "prefill-time-per-token": self.prefill_s_per_token,
            "inter-token-latency": self.decode_s_per_token,
        }
        return [
            f"--model={MODEL}",
            # Without this, the simulator looks the model up online.
            "--force-dummy-tokenizer",
            "--seed=1",
            "--v=1",
            "--max-model-len=8192",
            f"--max-num-seqs={self.slots}",
            f"--time-factor-under-load={self._time_factor(self.slots):.3f}",
            "--latency-calculator=per-token",
            *(f"--{name}={time_s / speed * 1e6:.0f}us" for name, time_s in times_s.items()),
            "--enable-kvcache",
            f"--block-size={BLOCK_TOKENS}",
            f"--kv-cache-size={self.cache_tokens // BLOCK_TOKENS}",
        ]

    def _time_factor(self, running: int) -> float:
        return 1 + self.slowdown * (running - 1)


# All are slower than a GPU, so that a small machine can simulate many fleets without falling behind.
ENGINES = {
    "steep": Engine(8, 2 / 7, 500e-6, 0.1, 32_768, (4, 20), full_batch=8),
    "gpu-like": Engine(64, 0.02, 300e-6, 0.1, 65_536, (10, 50), full_batch=10),
    "two-slots": Engine(2, 0.1, 250e-6, 0.06, 32_768, (4, 20), full_batch=2),
}
