"""One endpoint's KV events: puts them in one form, and notices when they cannot be relied on. No I/O."""

import logging
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

from epp.core.datastore import Datastore
from epp.core.kv_event import KvEvent
from epp.core.types import Clock, Endpoint, Lease, Outcome
from epp.kv_events.wire import Cleared, Event, Removed, Unread

log = logging.getLogger(__name__)

STATES = "waiting", "live", "fallback"
CAUSES = {
    "gap": "messages were lost on the way",
    "restart": "the engine restarted or slept",
    "silent": "it has served new prompts, and published nothing",
    "flood": "messages came faster than they could be read",
    "malformed": "a message could not be read",
    "oversized": "a message was too large",
}
"""Why the picker fell back to its own estimate of a cache."""
DROP_REASONS = "malformed", "oversized", "unknown", "flood", "unknown_endpoint"

_SHOWN_S = 60.0
"""New prompts are followed again at once after a loss, but earlier ones stay estimates. It shows this long."""
_SILENT_REQUESTS, _SILENT_S = 3, 3.0
_USUAL_BLOCK_TOKENS = 64
_TIERS = {None: "gpu", "GPU": "gpu", "gpu": "gpu", "CPU": "cpu", "cpu": "cpu", "CPU_PINNED": "cpu"}
_WHOLE_PREFIX_KINDS = None, "full_attention", "mla_attention", "sink_full_attention"
"""The groups of a hybrid model that hold every block of a prompt."""


def session_key(session_id: str) -> int:
    """A session's id may be a client's own, so only its hash is kept."""
    return xxh3_64_intdigest(session_id.encode(errors="replace"))


@dataclass(slots=True)
class Totals:
    messages: int = 0
    dropped: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(DROP_REASONS, 0)))
    fallbacks: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(CAUSES, 0)))


class Feed:
    def __init__(self, endpoint: Endpoint, store: Datastore, clock: Clock, totals: Totals) -> None:
        self.endpoint = endpoint
        self.port: int | None = None
        """The port that is dialled. None if the engine connects to the picker."""
        self.messages = 0
        self.cause = ""
        """Of the last fallback."""
        self._store = store
        self._clock = clock
        self._totals = totals
        self._sequence = -1
        self._unflushed: list[KvEvent] = []
        self._group: int | None = None
        self._block_tokens = 0
        self._heard_at = self._fell_back_at = self._logged_at = -math.inf
        self._lost = False
        """Observers have been told of a loss, and of nothing since."""
        self._unpublished = 0
        """Requests that must have stored blocks, and that began after the last message."""
        self._unpublished_since = math.inf

    @property
    def silent(self) -> bool:
        return self._lost and self.cause == "silent"

    @property
    def state(self) -> str:
        if self.silent or (self.cause != "silent" and self._clock() < self._fell_back_at + _SHOWN_S):
            return "fallback"
        return "live" if self.messages else "waiting"

    def status(self) -> dict[str, object]:
        cause = self.cause if self.state == "fallback" else None
        return {
            "state": self.state,
            "cause": cause,
            "detail": cause and CAUSES[cause],
            "port": self.port,
            "messages": self.messages,
            "age_seconds": round(self._clock() - self._heard_at, 3) if self.messages else None,
        }

    def begin(self, sequence: int) -> None:
        """A message came. Its events follow, through `add`."""
        if sequence <= self._sequence:
            self.restarted()
            self._unflushed.append(KvEvent("cleared"))
        elif self.messages and sequence > self._sequence + 1 and not self._lost:
            self.fall_back("gap")
        self._sequence, self._heard_at = sequence, self._clock()
        self._lost, self._unpublished = False, 0
        self.messages += 1
        self._totals.messages += 1

    def restarted(self) -> None:
        """A scrape and the sequence may both show one restart, in either order. It counts once."""
        if not (self.cause == "restart" and self.state == "fallback"):
            self._lost, self._group = False, None
            self.fall_back("restart")

    def add(self, events: Iterable[Event]) -> None:
        """Keeps the events for `flush`. Neighbours that continue one another are joined."""
        found, kind, tier = self._unflushed, "", ""
        hashes: list[int | bytes] = []
        malformed = False
        for event in events:
            if isinstance(event, Removed):
                if event.group_idx != self._group and event.group_idx is not None:
                    continue
                medium = _TIERS.get(event.medium, "storage")
                if kind == "removed" and tier == medium:
                    hashes += event.block_hashes
                else:
                    kind, tier, hashes = "removed", medium, event.block_hashes
                    found.append(KvEvent("removed", tier, hashes))
            elif isinstance(event, Cleared):
                kind = "cleared"
                found.append(KvEvent("cleared", "gpu"))
            elif isinstance(event, Unread):
                self._totals.dropped[event.value] += 1
                malformed |= event is Unread.MALFORMED
            elif event.block_hashes:
                medium, parent = _TIERS.get(event.medium, "storage"), event.parent_block_hash
                if event.group_idx != self._group and event.group_idx is not None:
                    # Groups share their hashes, so only one is followed. Only the device's stores give a kind.
                    whole = medium == "gpu" and event.kv_cache_spec_kind in _WHOLE_PREFIX_KINDS
                    if self._group is not None or not whole:
                        continue
                    self._group = event.group_idx
                session_id = getattr(event, "session_id", None)
                session = session_key(session_id) if session_id else 0
                if (
                    kind == "stored"
                    and tier == medium
                    and (medium != "gpu" or (parent == hashes[-1] and session == found[-1].session))
                ):
                    hashes += event.block_hashes
                    continue
                self._block_tokens = size = event.block_size or self._block_tokens
                kind, tier, hashes = "stored", medium, event.block_hashes
                found.append(KvEvent("stored", tier, hashes, parent, size, session))
        if kind:
            self._lost = False
        if malformed:
            self.fall_back("malformed")

    def flush(self) -> None:
        """Tells observers of the events so far. One call for several messages costs less than one for each."""
        if events := self._unflushed:
            self._unflushed = []
            self._store.events.kv_events(self.endpoint, events)

    def served(self, lease: Lease) -> None:
        """Notes a request that ended. An idle engine publishes nothing, so only these can show a silence."""
        usage, request = lease.usage, lease.request
        if (
            lease.started < self._heard_at
            or lease.outcome is not Outcome.COMPLETED
            or not request.fills_cache
        ):
            return
        new_tokens = 0 if lease.stage else usage.output_tokens or lease.output_events
        if usage.prompt_tokens and usage.cached_tokens is not None:
            new_tokens += usage.prompt_tokens - usage.cached_tokens
        block_tokens = self._block_tokens or self.endpoint.metrics.block_size or _USUAL_BLOCK_TOKENS
        if new_tokens >= 2 * max(16, block_tokens):
            self._unpublished += 1
            if self._unpublished == _SILENT_REQUESTS:
                self._unpublished_since = self._clock()

    def check_silence(self) -> None:
        overdue = (
            self._unpublished >= _SILENT_REQUESTS and self._clock() > self._unpublished_since + _SILENT_S
        )
        if overdue and not self._lost:
            self.fall_back("silent")

    def fall_back(self, cause: str) -> None:
        """Tells observers that events were missed."""
        now = self._fell_back_at = self._clock()
        self.cause = cause
        if self._lost:
            return
        self._lost = True
        self._totals.fallbacks[cause] += 1
        if now > self._logged_at + _SHOWN_S:
            self._logged_at = now
            extra = {"endpoint": self.endpoint.name, "why": CAUSES[cause]}
            log.warning("KV events were missed, so the endpoint's cache is estimated", extra=extra)
        self._unflushed.append(KvEvent("lost"))
        self.flush()
