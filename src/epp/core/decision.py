"""The record of why a request went where it did. Logs, metrics, the status page and tests all read it."""

import math
from collections.abc import Mapping, Sequence

import msgspec

from epp.core.types import Endpoint, Route


class Scores(list[float]):
    """A scorer's scores, with an explanation. Each term and fact has one value for each endpoint."""

    __slots__ = ("facts", "terms")

    def __init__(
        self,
        scores: Sequence[float],
        terms: Mapping[str, Sequence[float]] | None = None,
        facts: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        super().__init__(scores)
        self.terms = terms or {}
        """The parts of a cost, in seconds."""
        self.facts = facts or {}
        """What the scorer believed, such as `cached_tokens` and `ttft`."""


class Column(msgspec.Struct):
    """One scorer's scores in one run of a profile."""

    scorer: str
    weight: float
    scores: Sequence[float]


class ProfileRun(msgspec.Struct):
    """How one profile chose. `columns` and `totals` line up with `scored`."""

    profile: str
    dropped: list[tuple[str, Sequence[Endpoint]]] = msgspec.field(default_factory=list)
    """Each filter that removed endpoints, with those that it removed."""
    scored: Sequence[Endpoint] = ()
    columns: list[Column] = msgspec.field(default_factory=list)
    totals: Sequence[float] = ()
    picked: Sequence[Endpoint] = ()


class PluginCall(msgspec.Struct):
    """One call of a plugin, and how long it took."""

    point: str
    """Upstream's name for the extension point, such as `Scorer`."""
    name: str
    type: str
    seconds: float


class Decision(msgspec.Struct):
    """Why a request went where it did. `route` is None if it went nowhere."""

    excluded: list[tuple[str, Sequence[Endpoint]]] = msgspec.field(default_factory=list)
    """Endpoints that no profile saw, by reason."""
    runs: list[ProfileRun] = msgspec.field(default_factory=list)
    route: Route | None = None
    calls: list[PluginCall] = msgspec.field(default_factory=list)
    faults: list[str] = msgspec.field(default_factory=list)
    """The names of the plugins that raised, or returned something invalid."""
    seconds: float = 0.0
    request_id: str = ""
    trial: Mapping[str, object] | None = None
    """Whether a canary config made it, and what a shadow config would have done."""

    def predicted(self) -> tuple[float | None, float | None]:
        """The TTFT and the cached tokens that the scorers predicted for the destination."""
        target, ttft, cached = self.route and self.route.targets[0], None, None
        for run in self.runs:
            for column in run.columns if run.picked and run.picked[0] is target else ():
                if isinstance(scores := column.scores, Scores):
                    facts, at = scores.facts, run.scored.index(target)
                    try:
                        if "ttft" in facts and math.isfinite(facts["ttft"][at]):
                            ttft = float(facts["ttft"][at])
                        if "cached_tokens" in facts and math.isfinite(facts["cached_tokens"][at]):
                            cached = float(facts["cached_tokens"][at])
                    except Exception:
                        # Nothing checks a plugin's facts, and bad ones must not lose the request's record.
                        continue
        return ttft, cached
