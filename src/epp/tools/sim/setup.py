"""The description of a simulated pool: its servers, what the router sees of them, and what goes wrong."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from epp.config.pacing import Pacing
from epp.tools.sim.engine import EngineModel
from epp.tools.sim.workloads import Job

Responses = Literal["streamed", "whole", "hidden"]
"""With `whole`, clients do not stream. With `hidden` they do, but Envoy sends the picker only the headers."""
UsageReport = Literal["none", "tokens", "cached"]
"""`none`: streams carry no usage. `tokens`: the prompt's and the answer's, vLLM's default. `cached`: hits too."""


class Trouble(Enum):
    REFUSES = "refuses"
    """It answers with the fault's status at once. Its metrics still work."""
    PUSHES_BACK = "pushes back"
    """It refuses only while it holds the fault's `limit` of requests."""
    CUTS = "cuts streams"
    """The connection breaks halfway through an answer."""
    ERRS = "errs in streams"
    """An error event ends the answer halfway."""
    HANGS = "hangs"
    """It takes requests and makes no token, and its gauges freeze. It ends in a restart."""
    PINGS = "hangs and pings"
    """The same, but it sends a comment on each stream every second."""
    RESTARTS = "restarts"
    """It loses its requests and its cache, and refuses connections and scrapes. It stays in the pool."""
    SLEEPS = "sleeps"
    """It loses its cache, and new requests wait for it to wake. Its metrics say so."""
    FORGETS = "forgets"
    """It loses its cache at the start, and nothing says so."""
    SLOWS = "slows"
    """It runs at a third of its speed."""
    ABSENT = "is absent"
    """It is out of the pool, though it finishes what it has. What comes back is a new pod."""


@dataclass(frozen=True, slots=True)
class Fault:
    """What goes wrong with some servers for a while. One server's faults must not overlap."""

    trouble: Trouble
    servers: Collection[int]
    first_job: int = 0
    """It begins just before this job is sent. By a clock, a faster policy would meet it with other requests."""
    end_job: int | None = None
    duration_s: float = math.inf
    """It ends just before `end_job` is sent or, if there is none, after this time."""
    status: int = 500
    share: float = 1.0
    """The share of requests that are refused or cut."""
    limit: int = 0


@dataclass(frozen=True, slots=True)
class Setup:
    """The pool, and what the router gets to see of it. Servers are given by their index."""

    engines: Sequence[EngineModel]
    """One for each model server."""
    responses: Responses = "streamed"
    pacing: Pacing | None = field(default_factory=Pacing)
    """None makes no scrapes."""
    bypass: float = 0.0
    """The share of requests that other clients send straight to the first quarter of the servers."""
    reports_capacity: bool = True
    """Whether the metrics give the size of the KV cache."""
    labels: Mapping[int, Mapping[str, str]] = field(default_factory=dict)
    failing: Collection[int] = ()
    """The servers that answer every request with 500, from start to end."""
    faults: Sequence[Fault] = ()
    usage: UsageReport = "tokens"
    adapters: Mapping[int, Collection[str]] = field(default_factory=dict)
    """What servers list beside the base model. If any does, all also list what they have loaded on demand."""
    fixed_adapters: Collection[int] = ()
    """The servers that answer 404 for an adapter that they do not list. The others load it."""
    timeout_s: float = math.inf
    """How long a client waits before it hangs up."""

    def can_serve(self, job: Job) -> bool:
        """Whether some server could answer the job. If none could, its failure is the client's fault."""
        size = job.prompt.tokens + job.output_tokens
        return not job.poisoned and any(size <= engine.context_tokens for engine in self.engines)


def server_names(servers: int) -> list[str]:
    return [f"replica-{i}" for i in range(servers)]
