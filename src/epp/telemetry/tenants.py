"""Counts the tokens that each tenant has used."""

from collections.abc import Iterator

from epp.core.booking import Booking
from epp.core.events import RouterObserver
from epp.plugin.tokens import tokens_used
from epp.telemetry.exposition import Sample
from epp.telemetry.rows import MAX_ROWS, OTHER, is_valid_label

_SERIES = (
    {"type": "prompt", "source": "estimated"},
    {"type": "prompt", "source": "reported"},
    {"type": "output", "source": "estimated"},
    {"type": "output", "source": "reported"},
    {"type": "cached", "source": "reported"},
)
_PROMPT, _OUTPUT, _CACHED = 0, 2, 4


class TenantUsage(RouterObserver):
    """Tenants past the cap count as `other`. A request that used nothing takes no tenant's place."""

    def __init__(self) -> None:
        self._totals: dict[str, list[int]] = {}
        """For each tenant, one count for each of `_SERIES`."""

    def finished(self, booking: Booking) -> None:
        lease, tenant = booking.lease, booking.request.fairness_id
        tokens = tokens_used(lease)
        if not (tokens.prompt or tokens.output):
            return
        if (totals := self._totals.get(tenant)) is None:
            fits = len(self._totals) < MAX_ROWS and is_valid_label(tenant)
            totals = self._totals.setdefault(tenant if fits else OTHER, [0] * len(_SERIES))
        totals[_PROMPT + tokens.prompt_reported] += tokens.prompt
        totals[_OUTPUT + tokens.output_reported] += tokens.output or 0
        totals[_CACHED] += lease.usage.cached_tokens or 0

    def samples(self) -> Iterator[Sample]:
        for tenant, totals in self._totals.items():
            for labels, total in zip(_SERIES, totals, strict=True):
                yield labels | {"tenant": tenant}, total
