"""How often to scrape. Kept free of I/O so that the simulator scrapes on the server's schedule."""

from dataclasses import dataclass

from epp.core.types import Endpoint


def is_busy(endpoint: Endpoint) -> bool:
    """Whether the endpoint holds any request, ours or another client's."""
    return bool(endpoint.inflight or endpoint.metrics.running or endpoint.metrics.waiting)


@dataclass(frozen=True, slots=True)
class Pacing:
    """The shortest intervals between scrapes, in seconds. They stretch to keep the pool within `budget`."""

    busy_interval: float = 0.05
    idle_interval: float = 1.0
    budget: float = 150.0
    """Scrapes a second for the whole pool."""

    def intervals(self, busy: int, idle: int) -> tuple[float, float]:
        """Seconds between scrapes of a busy endpoint and of an idle one, in a pool with so many of each."""
        # Idle endpoints leave a third of the budget to busy ones.
        slow = max(self.idle_interval, self.busy_interval, idle / (self.budget * 2 / 3))
        fast = max(self.busy_interval, busy / (self.budget - idle / slow))
        if fast > slow:
            fast = slow = (busy + idle) / self.budget
        return fast, slow
