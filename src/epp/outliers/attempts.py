"""Follows each request to its result, and tells the detector which endpoint is to blame for a failure."""

import math

from epp.core.abilities import lacks
from epp.core.booking import Booking
from epp.core.events import RouterObserver
from epp.core.types import Clock, Lease, Outcome, Request
from epp.outliers.detector import FORGET_S, OutlierDetector
from epp.outliers.error_rates import prompt_keys
from epp.outliers.records import Attempt, Record


class Attempts(RouterObserver):
    def __init__(self, detector: OutlierDetector, clock: Clock) -> None:
        self._detector = detector
        self._records = detector.records
        self._clock = clock
        self._attempts: dict[Request, Attempt] = {}
        self._sees_responses = False
        self._completed_at = -math.inf

    def routed(self, booking: Booking) -> None:
        request, lease, detector = booking.request, booking.lease, self._detector
        # That an endpoint can answer `GET /health` says nothing about its engine, nor does an unseen response.
        if not request.is_inference or request.unseen:
            return
        attempt = self._attempts[request] = Attempt(booking.route.targets)
        if lease.started < detector.troubled_until:
            attempt.classified = True
            attempt.earlier_key, attempt.proven = detector.history.look_up(request, lease.started)
        for stage in booking.stages:
            self._open(stage, attempt)
        self._open(lease, attempt)
        detector.picks += 1

    def forwarded(self, lease: Lease) -> None:
        if attempt := self._attempts.get(lease.request):
            attempt.keys = prompt_keys(lease.request)

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        self._sees_responses = True
        if (attempt := self._attempts.get(lease.request)) is None:
            return
        record = attempt.open.get(lease) or self._follow_move(lease, attempt)
        if lease.status >= 400:
            self._fail(attempt, lease)
        elif lease.status == 101:
            # An open WebSocket may be quiet for as long as its client likes, and ends when either side leaves.
            for each, part in self._attempts.pop(lease.request).open.items():
                self._succeed(each, part, attempt.proven)
        elif record and record.refusals and attempt.held >= record.limit:
            record.refusals -= 1

    def first_token(self, lease: Lease) -> None:
        if record := self._records.get(lease.endpoint):
            record.progress.worked()
            self._detector.silent.discard(lease.endpoint)
            if record.probe is lease and not record.failed_midway:
                self._detector.probe_passed(record)
        if (attempt := self._attempts.get(lease.request)) and len(attempt.open) > 1:
            for stage in list(attempt.open)[:-1]:
                self._succeed(stage, attempt.open.pop(stage), attempt.proven)

    def finished(self, booking: Booking) -> None:
        if (attempt := self._attempts.pop(booking.request, None)) is None:
            return
        lease, detector = booking.lease, self._detector
        if lease.outcome is not Outcome.COMPLETED:
            self._fail(attempt, lease)
            return
        now = self._completed_at = self._clock()
        if not lease.streaming:
            detector.slowest_s = max(detector.slowest_s * 0.999, now - lease.started)
        detector.history.note(attempt.keys)
        if attempt.classified:
            detector.served[attempt.proven] += 1
        for each, record in attempt.open.items():
            self._succeed(each, record, attempt.proven)

    def _open(self, lease: Lease, attempt: Attempt) -> None:
        if (record := self._records.get(lease.endpoint)) is None:
            return
        if (
            lease.endpoint in self._detector.avoided
            and record.turns_away(attempt.proven)
            and record.may_probe(lease.request, lease.started, self._detector.picks)
        ):
            record.probe = lease
        attempt.open[lease] = record
        attempt.held = len(record.open)
        record.open[lease] = attempt
        record.tallies[attempt.proven].open += 1
        record.is_stage, record.progress.sent_at = bool(lease.stage), lease.started

    def _follow_move(self, lease: Lease, attempt: Attempt) -> Record | None:
        """Follows the new lease if another endpoint answered than the one picked. Returns that one's record."""
        picked = next(reversed(attempt.open), None)
        if picked and picked.outcome is Outcome.MOVED:
            # Only a retry on one of our fallbacks shows a failure. Otherwise the gateway ignored the pick.
            if (record := self._detector.close(picked, attempt)) and lease.endpoint in attempt.targets:
                cause = "the gateway had to try the next endpoint"
                self._detector.count_failure(record, picked, attempt, cause, True)
            self._open(lease, attempt)
        return self._records.get(lease.endpoint)

    def _succeed(self, lease: Lease, record: Record, proven: bool) -> None:
        record.close(lease, proven)
        record.tallies[proven].add_success()
        if lease.request.prefills:
            record.progress.worked()
            record.streak, record.faults = 0, None
            if record.probe is lease:
                self._detector.probe_passed(record)

    def _fail(self, attempt: Attempt, lease: Lease) -> None:
        """Counts a request that ended badly against one of its endpoints. `lease` is its destination's."""
        close, count_failure = self._detector.close, self._detector.count_failure
        parts = [(record, each) for each in list(attempt.open) if (record := close(each, attempt))]
        for record, _ in parts:
            record.streak += 1
        # A 404 for a model that the endpoint does not list is no surprise, and `Abilities` acts on it.
        expected = lease.status == 404 and lacks(lease.endpoint, lease.request.target_model)
        # A sidecar does not say which stage failed. In a tie the earlier is blamed, as requests can do without it.
        record, blamed = max(parts, key=lambda part: self._suspicion(part[0]), default=(None, lease))
        if record and not expected and not lease.request.evicted:
            if lease.status >= 400:
                is_fault = lease.status >= 500 and lease.status != 501
                count_failure(record, blamed, attempt, f"status {lease.status}", is_fault, lease.status)
            elif not lease.status and record.unreachable:
                # Envoy 1.33 to 1.36 hides its own 503s, so a broken connection looks like a client that left.
                count_failure(record, blamed, attempt, "it answers neither requests nor scrapes", True)
            elif self._sees_responses:
                # A stream that the server cuts looks the same, but clients leave all endpoints alike.
                # While no response is read to its end anywhere, it says nothing about this endpoint.
                if self._clock() - self._completed_at < FORGET_S:
                    count_failure(record, blamed, attempt, "responses end early", False)
                record.progress.abandon(blamed, lease.request.context_key or next(iter(attempt.keys), 0))
        for record, each in parts:
            if record.probe is each:
                record.probe = None

    def _suspicion(self, record: Record) -> tuple[bool, bool, int]:
        return record.unreachable, record.endpoint in self._detector.avoided, record.streak
