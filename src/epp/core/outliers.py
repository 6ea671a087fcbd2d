"""Keeps requests away from endpoints that fail more than their peers, and finds out when they recover.

An endpoint that fails fast has no queue and nothing in flight, so every measure of load would favour it.
Such an outlier is *avoided* by the group of requests that it fails (see `error_rates`), but for one probe now
and then. If it serves nobody while its peers do, it is *ejected*, which holds for all requests.
"""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice

from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.error_rates import PromptHistory, Tally, prompt_key
from epp.core.events import RouterObserver
from epp.core.served_models import lacks
from epp.core.stalls import Progress, shows_tokens
from epp.core.types import Clock, Endpoint, Lease, Outcome, Request

log = logging.getLogger(__name__)

_RESTS_S = (1.0, 2.0, 4.0, 8.0)
"""How long an outlier waits for its next probe. Each relapse takes the next value."""
_FORGET_S = 60.0
"""An endpoint's failures are forgotten once it has had none for this long."""
_CHECK_S = 0.5
_UNREACHABLE_AFTER_S = 2.0
_REQUESTS_TO_EJECT = 3
_MAX_PEERS = 64
_BUSY_STATUSES = (429, 503)


class State(Enum):
    HEALTHY = "healthy"
    EJECTED = "ejected"
    PROBING = "probing"
    """Its ejection time is over, and it gets one request at a time."""


@dataclass(slots=True, eq=False)
class _Attempt:
    """What is noted of a request when it is routed."""

    leases: list[Lease]
    """Those that have no result yet: the earlier stages, then the destination."""
    key: int
    earlier_key: int
    """The key of the prompt that it continues, or 0."""
    proven: bool
    classified: bool
    """False if nothing had failed lately. Its group was then not looked up, and it counts as unproven."""


@dataclass(slots=True)
class _Faults:
    """An endpoint's 5xx and hangs since it last served a request, and how their group has fared since the first."""

    proven: bool
    served_before: int
    failed_before: int
    """The pool's counts at the first. The endpoint's own later failures are added."""
    requests: set[int] = field(default_factory=set)
    served_between: int = 0
    """What the pool served while those different requests failed."""


@dataclass(slots=True, eq=False)
class Record:
    """What is known about one endpoint's failures."""

    endpoint: Endpoint
    tallies: tuple[Tally, Tally] = field(default_factory=lambda: (Tally(), Tally()))
    """For unproven requests, and for proven ones."""
    open: dict[Lease, _Attempt] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    is_stage: bool = False
    """Its latest lease was for an earlier stage, such as a prefill."""
    stale_checks: int = 0
    """How many checks in a row have found that its scrapes stopped."""

    cause: str = ""
    """What its latest failure was."""
    model: str = ""
    """The model of that request."""
    failed_at: float = -math.inf
    failed_after_s: float = 0.0
    """How long its latest failed requests lasted."""
    failed_midway: bool = False
    streak: int = 0
    """Failed requests in a row that it had a part in."""
    faults: _Faults | None = None

    avoided_by_proven: bool = False
    limit: int = 0
    """If it refuses requests only when it is full, how many it can hold. It is not avoided below that."""
    relapses: int = 0
    rests_until: float = 0.0
    rests_until_pick: int = 0
    probe: Lease | None = None
    ejections: int = 0

    @property
    def error_rate(self) -> float:
        return sum(tally.failed for tally in self.tallies) / max(1.0, sum(t.total for t in self.tallies))


class OutlierDetector(RouterObserver):
    def __init__(self, store: Datastore, clock: Clock, stall_timeout_s: float, *, ejects: bool) -> None:
        self.records = {endpoint: Record(endpoint) for endpoint in store.endpoints}
        self.avoided: dict[Endpoint, Record] = {}
        """The outliers, whether they are ejected or not."""
        self._ejected: dict[Endpoint, Record] = {}
        self._silent: set[Endpoint] = set()
        """Endpoints that may be hanging. They get no more requests until that is settled."""
        self._clock = clock
        self._stall_timeout_s = stall_timeout_s
        self._ejects = ejects
        self._history = PromptHistory()
        self._attempts: dict[Request, _Attempt] = {}
        self._served, self._failed = [0, 0], [0, 0]
        """The pool's results, for unproven requests and for proven ones."""
        self._picks = 0
        self._failed_at = -math.inf
        self._sees_responses = False
        self._slowest_s = 0.0
        """The longest of recent responses that were not streamed."""
        self._checked_at = clock()

    def state(self, endpoint: Endpoint) -> State:
        if (record := self._ejected.get(endpoint)) is None:
            return State.HEALTHY
        return State.EJECTED if self._clock() < record.rests_until else State.PROBING

    def left_out(self, request: Request | None) -> tuple[Collection[Endpoint], Collection[Endpoint]]:
        """The ejected endpoints that the request should not go to, and the other outliers. None is any request."""
        if (now := self._clock()) - self._checked_at >= _CHECK_S:
            self._check(now)
        if not self.avoided:
            return (), self._silent
        proven = request is not None and self._history.look_up(request, now)[1]
        out = {
            endpoint
            for endpoint, record in self.avoided.items()
            if (record.avoided_by_proven or not proven)
            and len(record.open) >= record.limit
            and not self._may_probe(record, request, now)
        }
        return out & self._ejected.keys(), (out | self._silent) - self._ejected.keys()

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self.records[endpoint] = Record(endpoint)

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        for table in (self.records, self.avoided, self._ejected):
            table.pop(endpoint, None)
        self._silent.discard(endpoint)
        # At most half of the pool may be ejected.
        while len(self._ejected) > len(self.records) // 2:
            del self._ejected[next(iter(self._ejected))]

    def scraped(self, endpoint: Endpoint) -> None:
        if record := self.records.get(endpoint):
            record.stale_checks = 0
            record.progress.scraped(endpoint.metrics)
        if (now := self._clock()) - self._checked_at >= _CHECK_S:
            self._check(now)

    # Following requests to their results.

    def routed(self, booking: Booking) -> None:
        # That an endpoint can answer `GET /health` says nothing about its engine, nor does an unseen response.
        if not (request := booking.request).is_inference or request.unseen:
            return
        now, earlier_key, proven = booking.lease.started, 0, False
        # While nothing fails, the groups make no difference.
        if classified := now - self._failed_at < _FORGET_S:
            earlier_key, proven = self._history.look_up(request, now)
        attempt = _Attempt([], prompt_key(request)[0], earlier_key, proven, classified)
        self._attempts[request] = attempt
        for lease in (*booking.stages, booking.lease):
            self._open(lease, attempt)
        self._picks += 1
        if len(booking.route.targets) > 1:
            request.state[self] = booking.route.targets

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        self._sees_responses = True
        if (attempt := self._attempts.get(lease.request)) is None:
            return
        if attempt.leases and (picked := attempt.leases[-1]).outcome is Outcome.MOVED:
            # Only a retry on one of our fallbacks shows a failure. Otherwise the gateway ignored the pick.
            if (record := self._close(picked, attempt)) and lease.endpoint in lease.request.state.get(
                self, ()
            ):
                self._count_failure(record, picked, attempt, "the gateway had to try the next endpoint", True)
            self._open(lease, attempt)
        if lease.status >= 400:
            self._fail(attempt, lease)
        elif lease.status == 101:
            # An open WebSocket may be quiet for as long as its client likes, and ends when either side leaves.
            for each in self._attempts.pop(lease.request).leases[:]:
                self._succeed(each, attempt)

    def first_token(self, lease: Lease) -> None:
        if record := self.records.get(lease.endpoint):
            record.progress.worked()
            self._silent.discard(lease.endpoint)
            if record.probe is lease and not record.failed_midway:
                self._restore(record)
        if (attempt := self._attempts.get(lease.request)) and len(attempt.leases) > 1:
            for stage in attempt.leases[:-1]:
                self._succeed(stage, attempt)

    def finished(self, booking: Booking) -> None:
        if (attempt := self._attempts.pop(booking.request, None)) is None:
            return
        lease = booking.lease
        if lease.outcome is not Outcome.COMPLETED:
            self._fail(attempt, lease)
            return
        if not lease.streaming:
            self._slowest_s = max(self._slowest_s * 0.999, self._clock() - lease.started)
        self._history.record(attempt.key)
        self._served[attempt.proven] += attempt.classified
        for each in attempt.leases[:]:
            self._succeed(each, attempt)

    def _open(self, lease: Lease, attempt: _Attempt) -> None:
        if (record := self.records.get(lease.endpoint)) is None:
            return
        if (
            lease.endpoint in self.avoided
            and (record.avoided_by_proven or not attempt.proven)
            and len(record.open) >= record.limit
            and self._may_probe(record, lease.request, lease.started)
        ):
            record.probe = lease
        attempt.leases.append(lease)
        record.open[lease] = attempt
        record.tallies[attempt.proven].open += 1
        record.is_stage, record.progress.sent_at = bool(lease.stage), lease.started

    def _close(self, lease: Lease, attempt: _Attempt) -> Record | None:
        """Stops following a lease. Returns its endpoint's record, unless that has left the pool."""
        attempt.leases.remove(lease)
        if record := self.records.get(lease.endpoint):
            record.open.pop(lease, None)
            record.tallies[attempt.proven].open -= 1
            record.progress.output_events -= lease.output_events
        return record

    def _succeed(self, lease: Lease, attempt: _Attempt) -> None:
        if (record := self._close(lease, attempt)) is None:
            return
        record.tallies[attempt.proven].add(failed=False)
        if lease.request.prefills:
            record.progress.worked()
            record.streak, record.faults = 0, None
            if record.probe is lease:
                self._restore(record)

    def _fail(self, attempt: _Attempt, lease: Lease) -> None:
        """Counts a request that ended badly against one of its endpoints. `lease` is its destination's."""
        parts = [(record, each) for each in attempt.leases[:] if (record := self._close(each, attempt))]
        for record, _ in parts:
            record.streak += 1
        # A 404 for a model that the endpoint does not list is no surprise, and `ModelCatalog` acts on it.
        expected = lease.status == 404 and lacks(lease.endpoint, lease.request.target_model)
        # A sidecar does not say which stage failed. In a tie the earlier is blamed, as requests can do without it.
        record, blamed = max(parts, key=lambda part: self._suspicion(part[0]), default=(None, lease))
        if record and not expected:
            if lease.status >= 400:
                is_fault = lease.status >= 500 and lease.status != 501
                self._count_failure(record, blamed, attempt, f"status {lease.status}", is_fault, lease.status)
            elif not lease.status and record.stale_checks > 1:
                # Envoy 1.33 to 1.36 hides its own 503s, so a broken connection looks like a client that left.
                self._count_failure(record, blamed, attempt, "it answers neither requests nor scrapes", True)
            elif self._sees_responses:
                # A stream that the server cuts looks the same, but clients leave all endpoints alike.
                self._count_failure(record, blamed, attempt, "responses end early", False)
                record.progress.abandon(blamed)
        for record, each in parts:
            if record.probe is each:
                record.probe = None

    def _suspicion(self, record: Record) -> tuple[bool, bool, int]:
        return record.stale_checks > 1, record.endpoint in self.avoided, record.streak

    # Judging endpoints.

    def _count_failure(
        self, record: Record, lease: Lease, attempt: _Attempt, cause: str, is_fault: bool, status: int = 0
    ) -> None:
        now = record.failed_at = self._failed_at = self._clock()
        record.cause, record.model = cause, lease.request.target_model
        record.failed_after_s = max(now - lease.started, record.failed_after_s / 2)
        record.failed_midway = lease.first_token_at is not None
        record.tallies[attempt.proven].add(failed=True)
        for key in (attempt.key, attempt.earlier_key):
            self._history.record(key, now)
        was_avoided = record.endpoint in self.avoided
        # A refusal below the limit shows that the limit was wrong.
        held = (
            len(record.open) // 2 if was_avoided and len(record.open) + 1 < record.limit else len(record.open)
        )
        record.limit = held if status in _BUSY_STATUSES else 0
        # Failures of known outliers say nothing about the requests.
        self._failed[attempt.proven] += not was_avoided
        if record.faults and record.faults.proven == attempt.proven:
            record.faults.failed_before += not was_avoided
        if is_fault:
            self._note_fault(record, lease.request.context_key or attempt.key, attempt.proven)

        unreachable = is_fault and record.stale_checks > 1 and not record.open
        is_outlier = unreachable or self._is_outlier(record, attempt.proven)
        if is_outlier:
            record.avoided_by_proven |= attempt.proven
            self.avoided[record.endpoint] = record
        if record.probe is lease or (is_outlier and not was_avoided):
            self._rest(record)
        if is_outlier and (unreachable or self._serves_nobody(record)):
            self._eject(record)

    def _note_fault(self, record: Record, request_key: int, proven: bool) -> None:
        faults = record.faults = record.faults or _Faults(proven, self._served[proven], self._failed[proven])
        if len(faults.requests) < _REQUESTS_TO_EJECT:
            faults.requests.add(request_key)
            faults.served_between = self._served[faults.proven] - faults.served_before

    def _is_outlier(self, record: Record, proven: bool) -> bool:
        """Its peers are the endpoints that get the same requests: those of its model, and of its stage."""
        everyone = lacks(record.endpoint, record.model)
        peers = (
            other.tallies[proven]
            for other in self.records.values()
            if other is not record
            and other.tallies[proven].total
            and (record.is_stage or not other.is_stage)
            and (everyone or not lacks(other.endpoint, record.model))
        )
        return record.tallies[proven].exceeds(islice(peers, _MAX_PEERS))

    def _serves_nobody(self, record: Record) -> bool:
        """Whether it has failed different requests in a row, while the rest of the pool served their like."""
        if not (faults := record.faults) or len(faults.requests) < _REQUESTS_TO_EJECT or record.open:
            return False
        served = self._served[faults.proven] - faults.served_before
        failed = self._failed[faults.proven] - faults.failed_before
        # If a client sent those requests, more like them would have failed elsewhere by now.
        return served >= 4 * (failed + 1) + 3 * faults.served_between

    def _may_probe(self, record: Record, request: Request | None, now: float) -> bool:
        due = record.probe is None and now >= record.rests_until and self._picks >= record.rests_until_pick
        # Only work for the engine can show that it has recovered.
        return due and (request is None or (request.is_inference and request.prefills))

    def _rest(self, record: Record) -> None:
        """Waits for picks as well as time, so that even on a quiet pool probes are less than an even share."""
        rest_s = _RESTS_S[min(record.relapses, len(_RESTS_S) - 1)]
        record.rests_until = self._clock() + rest_s
        record.rests_until_pick = self._picks + int(min(100, max(len(self.records), 5) * rest_s))
        record.relapses += 1
        record.probe = None
        record.ejections += record.endpoint in self._ejected

    def _eject(self, record: Record) -> None:
        record.avoided_by_proven = True
        if (
            self._ejects
            and record.endpoint not in self._ejected
            and len(self._ejected) < len(self.records) // 2
        ):
            self._ejected[record.endpoint] = record
            record.ejections += 1
            seconds = round(max(0.0, record.rests_until - self._clock()), 1)
            fields = {"endpoint": record.endpoint.name, "cause": record.cause, "seconds": seconds}
            log.warning("endpoint ejected", extra=fields)

    def _restore(self, record: Record, kept_failures: float = 2.0) -> None:
        """Ends its avoidance. With the failures that it keeps, one more soon after makes it an outlier again."""
        for tally in record.tallies:
            tally.shrink_to(kept_failures)
        record.probe, record.avoided_by_proven, record.faults, record.streak = None, False, None, 0
        self.avoided.pop(record.endpoint, None)
        if self._ejected.pop(record.endpoint, None):
            log.info("endpoint restored", extra={"endpoint": record.endpoint.name})

    def _check(self, now: float) -> None:
        """Acts on what no event tells: silence, stale scrapes, and peers that have come to fail as much."""
        elapsed_s, self._checked_at = now - self._checked_at, now
        for record in self.records.values():
            if record.open or record.progress.abandoned or record.endpoint in self._silent:
                self._check_silence(record, elapsed_s, now)
            # Scrapes are also late after the picker itself was paused, so only a second check is believed.
            metrics = record.endpoint.metrics
            if now - metrics.at > _UNREACHABLE_AFTER_S and metrics.engine:
                record.stale_checks += not metrics.fresh(now, _UNREACHABLE_AFTER_S)
            if -math.inf < record.failed_at < now - _FORGET_S and not record.probe:
                record.failed_at, record.relapses = -math.inf, 0
                self._restore(record, 0.0)
        for record in list(self.avoided.values()):
            if (probe := record.probe) and now - probe.started > 2 * record.failed_after_s + _CHECK_S:
                # It has outlived the failures, so there is no need to wait for the whole answer.
                if probe.first_token_at is not None or not shows_tokens(probe):
                    self._restore(record)
            elif record.endpoint not in self._ejected and record.stale_checks < 2:
                if not (self._is_outlier(record, False) or self._is_outlier(record, True)):
                    self._restore(record, math.inf)
                elif self._serves_nobody(record):
                    self._eject(record)

    def _check_silence(self, record: Record, elapsed_s: float, now: float) -> None:
        """Counts waiting requests as failed if their endpoint makes no token for anyone. They stay booked."""
        progress, endpoint = record.progress, record.endpoint
        silent_s = progress.check(record.open, elapsed_s, now)
        timeout_s = self._stall_timeout_s
        if endpoint.metrics.generated_tokens is None and not any(
            map(shows_tokens, record.open or progress.abandoned)
        ):
            # A response that is not streamed is silent until it is done, so it is compared with the pool's slowest.
            timeout_s = max(3 * timeout_s, 4 * self._slowest_s)
        is_suspect = timeout_s / 5 <= silent_s < timeout_s and len(record.open) >= _REQUESTS_TO_EJECT
        (self._silent.add if is_suspect else self._silent.discard)(endpoint)
        if progress.abandoned and now - progress.abandoned[0].started >= timeout_s:
            record.cause = f"it made no token for {timeout_s:.0f} s"
            while progress.abandoned:
                lease = progress.abandoned.pop()
                self._note_fault(record, lease.request.context_key or id(lease), proven=False)
        if silent_s >= timeout_s:
            progress.silent_s = 0.0
            for lease, attempt in list(record.open.items()):
                self._close(lease, attempt)
                self._count_failure(record, lease, attempt, f"silent for {silent_s:.0f} s", True)
            record.failed_after_s = silent_s
