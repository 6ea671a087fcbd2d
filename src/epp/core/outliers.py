"""Outlier detection: ejects endpoints whose requests fail, and restores them when probes succeed.

An endpoint that fails fast has no queue and nothing in flight, so every measure of load would favour it.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.events import RouterObserver
from epp.core.types import Clock, Endpoint, Lease, Outcome, Request

log = logging.getLogger(__name__)

# The failure rate is a moving average. Three failures in a row pass the limit, and so does a steady half.
_NEWEST_WEIGHT = 0.2
_EJECTION_RATE = 0.48
_CLEAN_RATE = 0.1
_BASE_EJECTION_S = 3.0
_MAX_EJECTION_S = 60.0
_RELAPSE_WINDOW_S = 120.0
"""An endpoint that is ejected again within this time stays out for twice as long."""
_PROBES_TO_RESTORE = 2
_NOT_IMPLEMENTED = 501
_UNREACHABLE_AFTER_S = 2.0


class State(Enum):
    HEALTHY = "healthy"
    EJECTED = "ejected"
    PROBING = "probing"
    """Its ejection time is over, and it gets one request at a time."""


@dataclass(slots=True)
class Record:
    """What is known about one endpoint's failures."""

    failure_rate: float = 0.0
    ejections: int = 0
    cause: str = ""
    """What its latest failure was."""
    partners: frozenset[Endpoint] = frozenset()
    """With split serving, the other endpoints that worked on all its recent failures. The fault may be theirs."""
    ejection_s: float = 0.0
    ejected_until: float = 0.0
    probe: Lease | None = None
    good_probes: int = 0
    uncounted: set[Lease] = field(default_factory=set)
    """Open leases that have not yet counted as a success or a failure."""
    open: set[Lease] = field(default_factory=set)
    chunks: int = 0
    """The chunks of its open leases, at the last check for stalls."""
    progress_at: float = 0.0
    kv_usage: float | None = None


@dataclass(slots=True)
class _Followed:
    """An open request, with its leases as they were booked."""

    lease: Lease
    stages: Sequence[Lease]
    targets: Sequence[Endpoint]


class OutlierDetector(RouterObserver):
    def __init__(self, store: Datastore, clock: Clock, stall_timeout_s: float) -> None:
        self.records: dict[Endpoint, Record] = {endpoint: Record() for endpoint in store.endpoints}
        self._store = store
        self._clock = clock
        self._stall_timeout_s = stall_timeout_s
        self._ejected: dict[Endpoint, Record] = {}
        self._requests: dict[Request, _Followed] = {}
        self._slowest_s = 0.0
        """The longest of recent responses that were not streamed."""
        self._stalls_checked_at = clock()

    def state(self, endpoint: Endpoint) -> State:
        if (record := self._ejected.get(endpoint)) is None:
            return State.HEALTHY
        return State.EJECTED if self._clock() < record.ejected_until else State.PROBING

    def without_ejected(self, endpoints: Sequence[Endpoint], *, probing: bool) -> Sequence[Endpoint]:
        """With `probing`, an endpoint that is due a probe is kept. If all are ejected, all are kept."""
        now = self._clock()
        if now - self._stalls_checked_at >= 1:
            self._check_stalls(now)
        if not self._ejected:
            return endpoints
        out = {e for e, r in self._ejected.items() if not probing or now < r.ejected_until or r.probe}
        return [e for e in endpoints if e not in out] or endpoints

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self.records[endpoint] = Record()

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self.records.pop(endpoint, None)
        self._ejected.pop(endpoint, None)
        # At most half of the pool may be ejected.
        while len(self._ejected) > len(self._store.endpoints) // 2:
            del self._ejected[next(iter(self._ejected))]

    def scraped(self, endpoint: Endpoint) -> None:
        """A good scrape does not show that requests work, but a change in KV use shows that it is not stalled."""
        if (record := self.records.get(endpoint)) and (usage := endpoint.metrics.kv_usage) != record.kv_usage:
            record.kv_usage, record.progress_at = usage, self._clock()

    def routed(self, booking: Booking) -> None:
        # That an endpoint can answer `GET /health` says nothing about its engine, nor does an unseen response.
        if booking.request.is_inference and not booking.request.unseen:
            self._requests[booking.request] = _Followed(
                booking.lease, [*booking.stages], booking.route.targets
            )
            for lease in (booking.lease, *booking.stages):
                self._open(lease)

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        if (followed := self._requests.get(lease.request)) is None:
            return
        if lease is not followed.lease:
            # Only a retry on one of our fallbacks shows a failure. Otherwise the gateway ignored the pick.
            if lease.endpoint in followed.targets:
                self._count_once(followed.lease, "the gateway had to try the next endpoint")
            self._close(followed.lease)
            followed.lease = lease
            self._open(lease)
        stages, followed.stages = followed.stages, ()
        if cause := _failure(lease):
            self._blame([lease, *stages], cause)
        for stage in stages:
            self._close(stage, succeeded=lease.status < 400)

    def first_token(self, lease: Lease) -> None:
        # A probe counts only if it lasts to its end.
        if lease.endpoint not in self._ejected:
            self._count_once(lease, None)

    def finished(self, booking: Booking) -> None:
        if (followed := self._requests.pop(booking.request, None)) is None:
            return
        lease = followed.lease
        completed = lease.outcome is Outcome.COMPLETED
        if cause := _failure(lease):
            self._count_late_failure(lease, cause)
        elif not completed and lease.first_token_at is not None:
            self._count_once(lease, None)
        for stage in followed.stages:
            self._close(stage)
        if completed and not lease.streaming:
            self._slowest_s = max(self._slowest_s * 0.999, self._clock() - lease.started)
        if not completed and self._unreachable(lease):
            self._count_once(lease, "it answers neither requests nor scrapes")
        self._close(lease, succeeded=completed)

    def _unreachable(self, lease: Lease) -> bool:
        """Whether a request that got no response was sent to an endpoint whose scrapes have stopped too.

        Envoy 1.33 to 1.36 hides its own 503s from us, so a broken connection looks like a client that left.
        """
        metrics = lease.endpoint.metrics
        stale = bool(metrics.engine) and not metrics.fresh(self._clock(), _UNREACHABLE_AFTER_S)
        return stale and not lease.status

    def _open(self, lease: Lease) -> None:
        if record := self.records.get(lease.endpoint):
            record.open.add(lease)
            record.uncounted.add(lease)
            if record.probe is None and self.state(lease.endpoint) is State.PROBING:
                record.probe = lease

    def _close(self, lease: Lease, *, succeeded: bool = False) -> None:
        """Stops following a lease. One that has neither succeeded nor been counted says nothing either way."""
        if succeeded:
            self._count_once(lease, None)
        if record := self.records.get(lease.endpoint):
            if lease in record.open:
                record.open.remove(lease)
                record.chunks -= lease.chunks
            record.uncounted.discard(lease)
            if succeeded:
                record.progress_at = self._clock()
            if record.probe is lease:
                record.probe = None

    def _count_late_failure(self, lease: Lease, cause: str) -> None:
        record = self.records.get(lease.endpoint)
        if record is None or lease in record.uncounted or lease.first_token_at is None:
            self._count_once(lease, cause)
        elif lease in record.open and lease.endpoint not in self._ejected:
            # Its first token was counted as a success, which is taken back.
            record.failure_rate = min(1.0, record.failure_rate / (1 - _NEWEST_WEIGHT))
            self._count(lease, record, cause)

    def _blame(self, leases: Sequence[Lease], cause: str) -> None:
        """Counts a failure against every stage of a request, since a sidecar does not say which one failed.

        Only the endpoint that fails most can be ejected for it. In a tie that is the first, the destination.
        """
        endpoints = frozenset(lease.endpoint for lease in leases)
        suspects = []
        for lease in leases:
            if (record := self.records.get(lease.endpoint)) and lease in record.uncounted:
                record.uncounted.remove(lease)
                suspects.append((lease, record))
        suspects = [pair for pair in suspects if self._takes_all_blame(pair[0], endpoints)] or suspects
        suspects.sort(key=lambda pair: (pair[0].endpoint in self._ejected, -pair[1].failure_rate))
        for rank, (lease, record) in enumerate(suspects):
            self._count(lease, record, cause, endpoints - {lease.endpoint}, may_eject=rank == 0)

    def _takes_all_blame(self, lease: Lease, endpoints: frozenset[Endpoint]) -> bool:
        """An ejected endpoint does, unless it has now failed again with a partner of all its earlier failures."""
        if (record := self._ejected.get(lease.endpoint)) is None:
            return False
        return not (record.partners & endpoints and lease.started > record.ejected_until - record.ejection_s)

    def _count_once(self, lease: Lease, failure: str | None) -> None:
        record = self.records.get(lease.endpoint)
        if record is not None and lease in record.uncounted:
            record.uncounted.remove(lease)
            self._count(lease, record, failure)

    def _count(
        self,
        lease: Lease,
        record: Record,
        failure: str | None,
        partners: frozenset[Endpoint] = frozenset(),
        *,
        may_eject: bool = True,
    ) -> None:
        """Counts one result, and ejects or restores the endpoint. `failure` is the cause, or None for a success."""
        endpoint = lease.endpoint
        if failure:
            record.cause = failure
            record.partners = partners if record.failure_rate < _CLEAN_RATE else record.partners & partners
        if endpoint not in self._ejected:
            record.failure_rate += _NEWEST_WEIGHT * (bool(failure) - record.failure_rate)
            if failure and may_eject and record.failure_rate > _EJECTION_RATE:
                self._restore_partners_of(endpoint)
                if len(self._ejected) < len(self.records) // 2:
                    self._eject(endpoint, record)
        elif record.probe is lease:
            # Only probes count while it is ejected, and not requests that were sent before.
            record.probe = None
            record.good_probes += 1
            if failure:
                self._eject(endpoint, record)
            elif record.good_probes >= _PROBES_TO_RESTORE:
                record.failure_rate = 0.0
                self._restore(endpoint)

    def _restore_partners_of(self, culprit: Endpoint) -> None:
        """They keep their failure rates, so one that was at fault after all is ejected by its next failure."""
        for endpoint in [e for e, record in self._ejected.items() if culprit in record.partners]:
            self._restore(endpoint)

    def _restore(self, endpoint: Endpoint) -> None:
        self._ejected.pop(endpoint).probe = None
        log.info("endpoint restored", extra={"endpoint": endpoint.name})

    def _eject(self, endpoint: Endpoint, record: Record) -> None:
        now = self._clock()
        recently = record.ejections and now - record.ejected_until < _RELAPSE_WINDOW_S
        relapse = endpoint in self._ejected or recently
        record.ejection_s = min(_MAX_EJECTION_S, 2 * record.ejection_s) if relapse else _BASE_EJECTION_S
        record.ejected_until, record.good_probes = now + record.ejection_s, 0
        record.ejections += 1
        self._ejected[endpoint] = record
        fields = {"endpoint": endpoint.name, "cause": record.cause, "seconds": record.ejection_s}
        log.warning("endpoint ejected", extra=fields)

    def _check_stalls(self, now: float) -> None:
        """Counts a silent request as failed, unless its endpoint makes tokens for others. It stays booked."""
        self._stalls_checked_at = now
        for record in self.records.values():
            if (chunks := sum(lease.chunks for lease in record.open)) > record.chunks:
                record.progress_at = now
            record.chunks = chunks
            if now - record.progress_at < self._stall_timeout_s:
                continue
            for lease in list(record.open):
                silence = now - max(lease.started, record.progress_at)
                if silence >= self._timeout_s(lease):
                    record.open.remove(lease)
                    record.chunks -= lease.chunks
                    record.uncounted.discard(lease)
                    self._count(lease, record, f"silent for {silence:.0f} s")

    def _timeout_s(self, lease: Lease) -> float:
        if lease.streaming or (lease.request.stream and not lease.status):
            return self._stall_timeout_s
        # A response that is not streamed is silent until it is done, so it is compared with the pool's slowest.
        return max(3 * self._stall_timeout_s, 4 * self._slowest_s)


def _failure(lease: Lease) -> str | None:
    """The cause, if the response's status shows a fault of the endpoint."""
    return f"status {lease.status}" if lease.status >= 500 and lease.status != _NOT_IMPLEMENTED else None
