"""Judges the endpoints by the results that `attempts` reports, and by their silence."""

import logging
import math
from collections.abc import Collection
from enum import Enum
from itertools import islice

from epp.core.abilities import lacks
from epp.core.datastore import Datastore
from epp.core.events import Observer
from epp.core.types import Clock, Endpoint, Lease, Request
from epp.outliers.error_rates import PromptHistory, prompt_keys
from epp.outliers.records import Attempt, Faults, Record
from epp.outliers.stalls import shows_tokens

log = logging.getLogger(__name__)

FORGET_S = 60.0
"""An endpoint's failures are forgotten once it has had none for this long."""
_FORGET_PICKS, _QUIET_FORGET_S = 200, 480.0
"""On a quiet pool that would be every few requests. So it waits for this many picks too, or for this long."""
_CHECK_S = 0.5
_CHECKED_PER_S = 500
"""A check visits every endpoint, so a large pool has fewer: down to ten in each `--stall-timeout`."""
_CONNECTION_STATUSES = (0, 502, 503, 504)
"""What a proxy or a sidecar answers if it cannot reach a server. 0 is no response."""
_REQUESTS_TO_EJECT = 3
_MAX_PEERS = 64
_PROBATION_FAILURES = 2.0
"""What a restored endpoint keeps of its failures, so that one more soon after makes it an outlier again."""


class State(Enum):
    HEALTHY = "healthy"
    EJECTED = "ejected"
    PROBING = "probing"
    """Its ejection time is over, and it gets one request at a time."""


class OutlierDetector(Observer):
    def __init__(self, store: Datastore, clock: Clock, stall_timeout_s: float, *, ejects: bool) -> None:
        self.records = {endpoint: Record(endpoint) for endpoint in store.endpoints}
        self.avoided: dict[Endpoint, Record] = {}
        """The outliers, whether they are ejected or not."""
        self._ejected: dict[Endpoint, Record] = {}
        self.silent: set[Endpoint] = set()
        """Endpoints that may be hanging. They get no more requests until that is settled."""
        self.history = PromptHistory()
        self.served, self._failed = [0, 0], [0, 0]
        """The pool's results, for unproven requests and for proven ones."""
        self.picks = 0
        self.troubled_until = -math.inf
        """Until then some failure is remembered. Otherwise a request's group makes no difference."""
        self.slowest_s = 0.0
        """The longest of recent responses that were not streamed."""
        self._clock = clock
        self._stall_timeout_s = stall_timeout_s
        self._ejects = ejects
        self._checked_at, self._check_s = clock(), _CHECK_S

    def state(self, endpoint: Endpoint) -> State:
        if (record := self._ejected.get(endpoint)) is None:
            return State.HEALTHY
        return State.EJECTED if self._clock() < record.rests_until else State.PROBING

    def left_out(self, request: Request | None) -> tuple[Collection[Endpoint], Collection[Endpoint]]:
        """The ejected endpoints that the request should not go to, and the other outliers. None is any request."""
        if (now := self._clock()) - self._checked_at >= self._check_s:
            self._check(now)
        if not self.avoided:
            return (), self.silent
        proven = request is not None and self.history.look_up(request, now)[1]
        out = {
            endpoint
            for endpoint, record in self.avoided.items()
            if record.turns_away(proven) and not self._may_probe(record, request, now)
        }
        return out & self._ejected.keys(), (out | self.silent) - self._ejected.keys()

    def _may_probe(self, record: Record, request: Request | None, now: float) -> bool:
        """An endpoint that has a limit is taken past it only when all that have room are busier."""
        if not record.may_probe(request, now, self.picks):
            return False
        return not record.is_full or all(
            len(other.open) > len(record.open) or (other.endpoint in self.avoided and other.turns_away(False))
            for other in islice(self.records.values(), _MAX_PEERS)
        )

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self.records[endpoint] = Record(endpoint)

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        if record := self.records.pop(endpoint, None):
            record.probe = None
        self.avoided.pop(endpoint, None)
        self._ejected.pop(endpoint, None)
        self.silent.discard(endpoint)
        # At most half of the pool may be ejected.
        while len(self._ejected) > len(self.records) // 2:
            del self._ejected[next(iter(self._ejected))]

    def scraped(self, endpoint: Endpoint) -> None:
        if record := self.records.get(endpoint):
            record.progress.scraped(endpoint.metrics)
        if (now := self._clock()) - self._checked_at >= self._check_s:
            self._check(now)

    def close(self, lease: Lease, attempt: Attempt) -> Record | None:
        """Stops following a lease. Returns its endpoint's record, unless that has left the pool."""
        record = attempt.open.pop(lease)
        record.close(lease, attempt.proven)
        return record if self.records.get(lease.endpoint) is record else None

    def count_failure(
        self, record: Record, lease: Lease, attempt: Attempt, cause: str, is_fault: bool, status: int = 0
    ) -> None:
        """`is_fault` says that the failure counts towards ejection, as a 5xx or a hang does."""
        now = self._clock()
        self.troubled_until = now + FORGET_S
        record.note_failure(lease, attempt.proven, cause, status, now)
        record.failed_at_pick = self.picks
        attempt.keys = attempt.keys or prompt_keys(lease.request)
        for key in (attempt.keys[0], attempt.earlier_key):
            self.history.note_failure(key, now)
        was_avoided = record.endpoint in self.avoided
        # Failures of known outliers say nothing about the requests.
        self._failed[attempt.proven] += not was_avoided
        if record.faults and record.faults.proven == attempt.proven:
            record.faults.failed_before += not was_avoided
        if is_fault:
            self._note_fault(record, lease.request.context_key or attempt.keys[0], attempt.proven)

        unreachable = is_fault and status in _CONNECTION_STATUSES and record.unreachable and not record.open
        is_outlier = unreachable or record.is_full or self._is_outlier(record, attempt.proven)
        if is_outlier:
            record.avoided_by_proven |= attempt.proven or record.is_full
            self.avoided[record.endpoint] = record
        if record.probe is lease or (is_outlier and not was_avoided):
            record.rest(now, self.picks, len(self.records))
            record.ejections += record.endpoint in self._ejected
        if is_outlier and (unreachable or self._serves_nobody(record)):
            self._eject(record)

    def _note_fault(self, record: Record, request_key: int, proven: bool) -> None:
        faults = record.faults = record.faults or Faults(proven, self.served[proven], self._failed[proven])
        if len(faults.requests) < _REQUESTS_TO_EJECT:
            faults.requests.add(request_key)
            faults.served_between = self.served[faults.proven] - faults.served_before

    def _is_outlier(self, record: Record, proven: bool) -> bool:
        """Its peers are the endpoints that get the same requests: those of its model, and of its stage."""
        # An adapter can spill to any endpoint that has its base model, which comes first in a list.
        everyone, base = lacks(record.endpoint, record.model), next(iter(record.endpoint.models or ()), "")
        peers = (
            other.tallies[proven]
            for other in self.records.values()
            if other is not record
            and (record.is_stage or not other.is_stage)
            and (
                everyone
                or not lacks(other.endpoint, record.model)
                or (base and not lacks(other.endpoint, base))
            )
        )
        return record.tallies[proven].exceeds(islice(peers, _MAX_PEERS))

    def _serves_nobody(self, record: Record) -> bool:
        """Whether it has failed different requests in a row, while the rest of the pool served their like."""
        if not (faults := record.faults) or len(faults.requests) < _REQUESTS_TO_EJECT or record.open:
            return False
        served = self.served[faults.proven] - faults.served_before
        failed = self._failed[faults.proven] - faults.failed_before
        # If a client sent those requests, more like them would have failed elsewhere by now.
        return served >= 4 * (failed + 1) + 3 * faults.served_between

    def _eject(self, record: Record) -> None:
        record.avoided_by_proven = True
        has_room = len(self._ejected) < len(self.records) // 2
        if self._ejects and has_room and record.endpoint not in self._ejected:
            self._ejected[record.endpoint] = record
            record.ejections += 1
            seconds = round(max(0.0, record.rests_until - self._clock()), 1)
            fields = {"endpoint": record.endpoint.name, "cause": record.cause, "seconds": seconds}
            log.warning("endpoint ejected", extra=fields)

    def probe_passed(self, record: Record) -> None:
        """One request past a limit may only have met the end of another, so it takes several to lift the limit."""
        record.probe, record.rests_until = None, self._clock() + _CHECK_S
        if not record.is_full:
            self._restore(record)

    def _restore(self, record: Record, kept_failures: float = _PROBATION_FAILURES) -> None:
        record.clear(kept_failures)
        self.avoided.pop(record.endpoint, None)
        if self._ejected.pop(record.endpoint, None):
            log.info("endpoint restored", extra={"endpoint": record.endpoint.name})

    def _forget(self, record: Record, now: float) -> None:
        """An outlier that no probe has been sent to, for want of requests that would pick it, is first restored."""
        is_old = (
            self.picks - record.failed_at_pick > _FORGET_PICKS or now - record.failed_at > _QUIET_FORGET_S
        )
        if record.endpoint not in self.avoided:
            if is_old:
                record.failed_at, record.relapses, record.refusals = -math.inf, 0, 0
                record.clear(0.0)
        elif (
            record.probe is None and self.picks >= record.rests_until_pick and (is_old or not record.is_full)
        ):
            record.failed_at = now
            self._restore(record)

    def _check(self, now: float) -> None:
        """Acts on what no event tells: silence, time that has passed, and peers that have come to fail as much."""
        elapsed_s, self._checked_at = now - self._checked_at, now
        self._check_s = max(_CHECK_S, min(len(self.records) / _CHECKED_PER_S, self._stall_timeout_s / 10))
        for record in self.records.values():
            if record.open or record.progress.abandoned or record.endpoint in self.silent:
                self._check_silence(record, elapsed_s, now)
            if -math.inf < record.failed_at < now - FORGET_S:
                self._forget(record, now)
        for record in list(self.avoided.values()):
            if record.outlived_by_probe(now):
                self.probe_passed(record)
            # Keeping below its limit makes its error rate fall, so only a probe can show that the limit has gone.
            elif record.endpoint not in self._ejected and not record.is_full:
                if not (
                    record.unreachable or self._is_outlier(record, False) or self._is_outlier(record, True)
                ):
                    self._restore(record, math.inf)
                elif self._serves_nobody(record):
                    self._eject(record)

    def _check_silence(self, record: Record, elapsed_s: float, now: float) -> None:
        """Counts waiting requests as failed if their endpoint makes no token for anyone. They stay booked."""
        progress, endpoint = record.progress, record.endpoint
        silent_s = progress.check(record.open, elapsed_s, now)
        timeout_s = self._stall_timeout_s
        if silent_s < timeout_s / 5 and not progress.abandoned:
            self.silent.discard(endpoint)
            return
        unseen = not any(map(shows_tokens, record.open)) and not any(
            a.showed_tokens for a in progress.abandoned
        )
        if unseen and endpoint.metrics.generated_tokens is None:
            # A response that is not streamed is silent until it is done, so it is compared with the pool's slowest.
            timeout_s = max(3 * timeout_s, 4 * self.slowest_s)
        is_suspect = timeout_s / 5 <= silent_s < timeout_s and len(record.open) >= _REQUESTS_TO_EJECT
        (self.silent.add if is_suspect else self.silent.discard)(endpoint)
        if progress.abandoned and now - progress.abandoned[0].started >= timeout_s:
            record.cause = f"it made no token for {timeout_s:.0f} s"
            while progress.abandoned:
                self._note_fault(record, progress.abandoned.pop().key, proven=False)
        if silent_s >= timeout_s:
            for attempt in list(record.open.values()):
                # A stage that hangs silences the destination too. Only a stage that shows work is cleared.
                stages = (self.records.get(each.endpoint) for each in attempt.open if each.stage)
                blamed = next((r for r in stages if r and r.progress.silent_s >= timeout_s / 2), record)
                for each in list(attempt.open):
                    if (part := self.close(each, attempt)) is blamed:
                        self.count_failure(blamed, each, attempt, f"silent for {silent_s:.0f} s", True)
                    elif part and part.probe is each:
                        part.probe = None
                blamed.failed_after_s = silent_s
            progress.silent_s = 0.0
