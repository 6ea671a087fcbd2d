"""Finds sick pods by how their requests end, keeps traffic from them, and lets them back in.

A pod that fails fast has no queue and nothing in flight, so every measure of load would favour it.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from epp.core.booking import Booking, Listener
from epp.core.datastore import Datastore
from epp.core.types import Clock, Endpoint, Lease, Outcome

log = logging.getLogger(__name__)

# The share of failures is a moving average. Three in a row reach the limit, and so does a steady half.
_WEIGHT = 0.2
_LIMIT = 0.48
_CLEAN = 0.1
_FIRST_REST = 3.0
_LONGEST_REST = 60.0
_FORGIVEN_AFTER = 120.0
_GOOD_PROBES = 2
_NOT_IMPLEMENTED = 501
_UNREACHABLE_AFTER = 2.0


class State(Enum):
    HEALTHY = "healthy"
    EJECTED = "ejected"
    PROBING = "probing"
    """Its rest is over, and it gets one request at a time."""


@dataclass(slots=True)
class Record:
    failure_share: float = 0.0
    ejections: int = 0
    cause: str = ""
    """What its latest failure was."""
    partners: frozenset[Endpoint] = frozenset()
    """The other pods that worked on every one of its recent failures. The fault may be theirs."""
    rest: float = 0.0
    until: float = 0.0
    """The end of its latest rest."""
    probe: Lease | None = None
    good_probes: int = 0
    unjudged: set[Lease] = field(default_factory=set)
    """Open leases that have yet to count for or against it."""
    open: set[Lease] = field(default_factory=set)
    chunks: int = 0
    alive_at: float = 0.0
    kv_usage: float | None = None


class Health(Listener):
    def __init__(self, store: Datastore, clock: Clock, stall_timeout: float = 20.0) -> None:
        self.records: dict[Endpoint, Record] = {endpoint: Record() for endpoint in store.endpoints}
        self._store = store
        self._clock = clock
        self._stall_timeout = stall_timeout
        self._sick: dict[Endpoint, Record] = {}
        self._leases: dict[Booking, Lease] = {}
        self._stages: dict[Booking, list[Lease]] = {}
        self._slowest = 0.0
        """The longest of recent whole responses, in seconds."""
        self._checked_at = clock()
        store.watchers.append(self)

    def state(self, endpoint: Endpoint) -> State:
        if (record := self._sick.get(endpoint)) is None:
            return State.HEALTHY
        return State.EJECTED if self._clock() < record.until else State.PROBING

    def without_sick(self, endpoints: Sequence[Endpoint], *, probing: bool) -> Sequence[Endpoint]:
        """With `probing`, a pod that is due a probe is kept. If all are sick, all are kept."""
        now = self._clock()
        if now - self._checked_at >= 1:
            self._check_stalls(now)
        if not self._sick:
            return endpoints
        out = {e for e, record in self._sick.items() if not probing or now < record.until or record.probe}
        return [e for e in endpoints if e not in out] or endpoints

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self.records[endpoint] = Record()

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self.records.pop(endpoint, None)
        self._sick.pop(endpoint, None)
        while len(self._sick) > len(self._store.endpoints) // 2:
            del self._sick[next(iter(self._sick))]

    def scraped(self, endpoint: Endpoint) -> None:
        """A pod can answer scrapes and still fail every request. But a cache that moves is not stalled."""
        if (record := self.records.get(endpoint)) and (usage := endpoint.metrics.kv_usage) != record.kv_usage:
            record.kv_usage, record.alive_at = usage, self._clock()

    def routed(self, booking: Booking) -> None:
        # That a pod can answer `GET /health` says nothing of its engine.
        if booking.request.body_bytes:
            self._leases[booking] = booking.lease
            self._open(booking.lease)
            if booking.stages:
                self._stages[booking] = list(booking.stages)
                for stage in booking.stages:
                    self._open(stage)

    def _open(self, lease: Lease) -> None:
        if record := self.records.get(lease.endpoint):
            record.open.add(lease)
            record.unjudged.add(lease)
            if record.probe is None and self.state(lease.endpoint) is State.PROBING:
                record.probe = lease

    def responded(self, booking: Booking) -> None:
        if (first := self._leases.get(booking)) is None:
            return
        lease = booking.lease
        if lease is not first:
            # Only a retry down our own list tells of a failure. Otherwise the gateway ignored the pick.
            retried = lease.endpoint in booking.route.targets
            self._close(first, "the gateway had to try the next endpoint" if retried else None)
            self._leases[booking] = lease
            self._open(lease)
        stages = self._stages.pop(booking, ())
        if cause := _fault(lease):
            self._blame([lease, *stages], cause)
        for stage in stages:
            self._close(stage, "" if lease.status < 400 else None)

    def first_token(self, booking: Booking) -> None:
        # A probe must last to its end.
        if booking.lease.endpoint not in self._sick:
            self._judge(booking.lease, "")

    def finished(self, booking: Booking) -> None:
        if (lease := self._leases.pop(booking, None)) is None:
            return
        worked = lease.outcome is Outcome.COMPLETED
        if cause := _fault(lease):
            self._failed_late(lease, cause)
        elif not worked and lease.first_token_at is not None:
            self._judge(lease, "")
        for stage in self._stages.pop(booking, ()):
            self._close(stage, None)
        if worked and not lease.streaming:
            self._slowest = max(self._slowest * 0.999, self._clock() - lease.started)
        self._close(lease, "" if worked else self._dropped(lease))

    def _dropped(self, lease: Lease) -> str | None:
        """Envoy 1.33 to 1.36 hides its own 503s, so a broken connection looks like a client that left.

        Only a pod that has also stopped answering scrapes is blamed for that.
        """
        metrics = lease.endpoint.metrics
        gone = metrics.engine and not metrics.fresh(self._clock(), _UNREACHABLE_AFTER)
        return "it answers neither requests nor scrapes" if gone and not lease.status else None

    def _close(self, lease: Lease, verdict: str | None) -> None:
        """A verdict is the cause of a failure, empty for a success, or None if the pod is not to blame."""
        if verdict is not None:
            self._judge(lease, verdict)
        if record := self.records.get(lease.endpoint):
            if lease in record.open:
                record.open.remove(lease)
                record.chunks -= lease.chunks
            record.unjudged.discard(lease)
            if verdict == "":
                record.alive_at = self._clock()
            if record.probe is lease:
                record.probe = None

    def _failed_late(self, lease: Lease, cause: str) -> None:
        record = self.records.get(lease.endpoint)
        if record is None or lease in record.unjudged or lease.first_token_at is None:
            self._judge(lease, cause)
        elif lease in record.open and lease.endpoint not in self._sick:
            # Its first token was counted as a success, which is taken back.
            record.failure_share = min(1.0, record.failure_share / (1 - _WEIGHT))
            self._count(lease, record, cause)

    def _blame(self, leases: Sequence[Lease], cause: str) -> None:
        """A sidecar's reply does not say which stage failed, so it counts against every pod of the request.

        Only the one that fails most can be ejected for it. In a tie that is the first, the destination.
        """
        pods = frozenset(lease.endpoint for lease in leases)
        judged = []
        for lease in leases:
            if (record := self.records.get(lease.endpoint)) and lease in record.unjudged:
                record.unjudged.remove(lease)
                judged.append((lease, record))
        judged = [pair for pair in judged if self._explains(pair[0], pods)] or judged
        judged.sort(key=lambda pair: (pair[0].endpoint in self._sick, -pair[1].failure_share))
        for rank, (lease, record) in enumerate(judged):
            self._count(lease, record, cause, pods - {lease.endpoint}, spare=rank > 0)

    def _explains(self, lease: Lease, pods: frozenset[Endpoint]) -> bool:
        """A sick pod takes all the blame, unless this is fresh evidence against a partner of all its failures."""
        if (record := self._sick.get(lease.endpoint)) is None:
            return False
        return not (record.partners & pods and lease.started > record.until - record.rest)

    def _judge(self, lease: Lease, cause: str) -> None:
        record = self.records.get(lease.endpoint)
        if record is not None and lease in record.unjudged:
            record.unjudged.remove(lease)
            self._count(lease, record, cause)

    def _count(
        self,
        lease: Lease,
        record: Record,
        cause: str,
        partners: frozenset[Endpoint] = frozenset(),
        *,
        spare: bool = False,
    ) -> None:
        endpoint = lease.endpoint
        if cause:
            record.cause = cause
            record.partners = partners if record.failure_share < _CLEAN else record.partners & partners
        if endpoint not in self._sick:
            record.failure_share += _WEIGHT * (bool(cause) - record.failure_share)
            if cause and not spare and record.failure_share > _LIMIT:
                self._acquit_partners_of(endpoint)
                if len(self._sick) < len(self.records) // 2:
                    self._eject(endpoint, record)
        elif record.probe is lease:
            # Requests from before the ejection are old news.
            record.probe = None
            record.good_probes += 1
            if cause:
                self._eject(endpoint, record)
            elif record.good_probes >= _GOOD_PROBES:
                del self._sick[endpoint]
                record.failure_share = 0.0
                log.info("endpoint restored", extra={"endpoint": endpoint.name})

    def _acquit_partners_of(self, culprit: Endpoint) -> None:
        """They keep their record, so one that was sick after all is ejected by its next failure."""
        for endpoint in [e for e, record in self._sick.items() if culprit in record.partners]:
            self._sick.pop(endpoint).probe = None
            log.info("endpoint restored", extra={"endpoint": endpoint.name})

    def _eject(self, endpoint: Endpoint, record: Record) -> None:
        now = self._clock()
        relapse = endpoint in self._sick or (record.ejections and now - record.until < _FORGIVEN_AFTER)
        record.rest = min(_LONGEST_REST, 2 * record.rest) if relapse else _FIRST_REST
        record.until, record.good_probes = now + record.rest, 0
        record.ejections += 1
        self._sick[endpoint] = record
        fields = {"endpoint": endpoint.name, "cause": record.cause, "seconds": record.rest}
        log.warning("endpoint ejected", extra=fields)

    def _check_stalls(self, now: float) -> None:
        """A slow request is no stall while its pod makes tokens for others. Stalled requests stay booked."""
        self._checked_at = now
        for record in self.records.values():
            if (chunks := sum(lease.chunks for lease in record.open)) > record.chunks:
                record.alive_at = now
            record.chunks = chunks
            if now - record.alive_at < self._stall_timeout:
                continue
            for lease in list(record.open):
                silence = now - max(lease.started, record.alive_at)
                if silence >= self._patience(lease):
                    record.open.remove(lease)
                    record.chunks -= lease.chunks
                    record.unjudged.discard(lease)
                    self._count(lease, record, f"silent for {silence:.0f} s")

    def _patience(self, lease: Lease) -> float:
        if lease.streaming or (lease.request.stream and not lease.status):
            return self._stall_timeout
        # A whole response is silent until it is done, so it is measured against the pool's slowest.
        return max(3 * self._stall_timeout, 4 * self._slowest)


def _fault(lease: Lease) -> str:
    return f"status {lease.status}" if lease.status >= 500 and lease.status != _NOT_IMPLEMENTED else ""
