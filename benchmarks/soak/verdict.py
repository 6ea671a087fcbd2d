"""What a soak must show, judged from what was recorded."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median

from benchmarks.soak.traffic import STEP_SECONDS

TOKENS_A_MINUTE = 50_000
SURGE_LOAD = 10
FAULTS = (
    "pod replaced",
    "scrapes hung",
    "scrapes restored",
    "API server restarted",
    "watch silenced",
    "certificate rotated",
    "config reloaded",
    "broken config refused",
    "burst",
    "paused",
    "slow readers",
    "log blocked",
)
_GROWTH = 0.03
"""The allocator's free space alone wanders by about this much."""
_WARM_MINUTES = 20
"""In a shorter run, the picker's bounded caches are still filling at half time."""


@dataclass(frozen=True, slots=True)
class Sample:
    at: float
    """As a share of the run."""
    streams: int
    memory: int
    descriptors: int


@dataclass(frozen=True, slots=True)
class Surge:
    tokens_per_s: float
    memory: list[int]
    """Sampled evenly."""


@dataclass(slots=True)
class Record:
    minutes: float
    streams: int
    samples: list[Sample] = field(default_factory=list)
    surges: list[Surge] = field(default_factory=list)
    tokens: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    damage: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    lags: dict[str, list[float]] = field(default_factory=dict)
    missed: list[str] = field(default_factory=list)
    counts: dict[str, float | None] = field(default_factory=dict)
    """At the end. None is a count that could not be read."""
    logged: list[str] = field(default_factory=list)
    """Errors in the picker's log that no fault called for."""
    stall: float = 0.0
    """The longest that the clients and model servers were kept from running, in seconds."""


Check = tuple[str, str, bool | None]
"""A condition, what was found, and whether that meets it; None if the run is too short or too light to say."""


def judge(record: Record) -> list[Check]:
    outcomes, requests = record.outcomes, max(1, record.outcomes.total())
    streams = [sample.streams for sample in record.samples if sample.at > 0.1] or [0]
    tokens = round(TOKENS_A_MINUTE * record.minutes * min(1, record.streams / 2000))
    left = {name: count for name, count in record.counts.items() if count != 0}
    return [
        (
            f"{record.streams:,} open streams",
            f"median {median(streams):,.0f}, lowest {min(streams):,}",
            median(streams) >= record.streams,
        ),
        (f"{tokens:,} tokens checked in sequence", f"{record.tokens:,}", record.tokens >= tokens),
        (
            "A fifth of clients disconnect",
            f"{outcomes['disconnected']:,} of {requests:,}",
            outcomes["disconnected"] >= 0.19 * requests,
        ),
        *(_fault(name, record.lags.get(name, [])) for name in FAULTS),
        _none("The picker meets every fault in time", record.missed, "yes"),
        _none("No stream is damaged", record.damage, f"{outcomes['complete']:,} complete, byte for byte"),
        _none("No request fails", record.failures, f"none, but for {outcomes['cut']:,} on killed pods"),
        _none("The picker logs no error", record.logged, "none"),
        (
            "The counts end at zero",
            str(left) if left else f"all {len(record.counts)}",
            bool(record.counts) and not left,
        ),
        _flat("Memory", record, "memory", 1 << 20, " MiB", _GROWTH),
        _flat_in_surge(record),
        # These follow the number of pods and of Envoy's connections, which wander.
        _flat("The number of open files", record, "descriptors", 1, "", 0.25),
    ]


def _none(condition: str, found: list[str], otherwise: str) -> Check:
    return condition, f"{len(found):,}; the first is {found[0]}" if found else otherwise, not found


def _fault(name: str, lags: list[float]) -> Check:
    found = f"{len(lags)}, met within {max(lags):.1f} s" if lags else "never"
    return f"Fault: {name}", found, bool(lags)


def _flat_in_surge(record: Record) -> Check:
    """Compares the middle third of the last surge with its last third. A lighter surge can only fail."""
    condition = "Memory is flat at ten times the load"
    if not record.surges or not (third := len(record.surges[-1].memory) // 3):
        return condition, "not measured", False
    surge = record.surges[-1]
    before, after = (median(part) / (1 << 20) for part in (surge.memory[third:-third], surge.memory[-third:]))
    load = surge.tokens_per_s * STEP_SECONDS / record.streams
    found = f"{before:.1f} to {after:.1f} MiB, at {load:.1f} times the usual tokens"
    is_flat = after <= before * (1 + _GROWTH)
    cannot_say = record.minutes < _WARM_MINUTES or (is_flat and load < SURGE_LOAD)
    return condition, found, None if cannot_say else is_flat


def _flat(what: str, record: Record, name: str, unit: int, suffix: str, growth: float) -> Check:
    """Compares the tenth of the run that follows its middle with its last tenth."""
    condition = f"{what} is flat over the second half"
    middle, end = ([getattr(s, name) for s in record.samples if at <= s.at < at + 0.1] for at in (0.5, 0.9))
    if not middle or not end:
        return condition, "not measured", False
    before, after = median(middle) / unit, median(end) / unit
    found = f"{before:.1f} to {after:.1f}{suffix} ({after / before - 1:+.1%})"
    return condition, found, after <= before * (1 + growth) if record.minutes >= _WARM_MINUTES else None
