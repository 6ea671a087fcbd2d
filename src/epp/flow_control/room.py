"""Which of the queue's lanes have room: a request waits only for the endpoints that could serve it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from epp.core.guard import number_from
from epp.core.queue import Ticket
from epp.core.router import Router
from epp.core.types import Endpoint
from epp.flow_control.queues import Band, Lane
from epp.flow_control.spec import FlowSpec
from epp.plugin.roles import PacedUsageLimit

_ROLE_LABEL = "llm-d.ai/role"
_PREFILL_ROLES = ("prefill", "encode-prefill")


def saturation_by_stage(
    measure: Callable[[Sequence[Endpoint]], float], endpoints: Sequence[Endpoint]
) -> dict[str, float]:
    """With split serving a request needs both stages, so the fuller one is the `effective` value."""
    decode = [e for e in endpoints if e.labels.get(_ROLE_LABEL) not in (*_PREFILL_ROLES, "encode")]
    if not decode or len(decode) == len(endpoints):
        return {"effective": measure(endpoints)}
    stages = {"decode": measure(decode)}
    if prefill := [e for e in endpoints if e.labels.get(_ROLE_LABEL) in _PREFILL_ROLES]:
        stages["prefill"] = measure(prefill)
    return stages | {"effective": max(stages.values())}


@dataclass(frozen=True, slots=True)
class Stop:
    """Why a lane has to wait."""

    priority: int
    endpoints: Sequence[Endpoint]
    saturation: float
    ceiling: float


class Room:
    """What one step of dispatch has found out. Dispatching only adds load, so a full lane stays full."""

    def __init__(self, router: Router, spec: FlowSpec, usable: Sequence[Endpoint]) -> None:
        self.stops: dict[Lane, Stop] = {}
        """The lanes that were found full, highest priority first."""
        self.held: dict[Endpoint, int] = {}
        """Their endpoints, each with the highest priority that waits for it. Other requests keep off them."""
        self.measured = 0
        """The endpoints of each lane that was looked at, added up."""
        self._router = router
        self._spec = spec
        self._usable = None if len(usable) == len(router.store.endpoints) else set(usable)
        self._saturations: dict[tuple[Endpoint, ...], float] = {}
        self._open: set[Lane] = set()

    def next(self, bands: dict[int, Band]) -> Ticket | None:
        """The next ticket to dispatch: one of the highest band that has a lane with room."""
        self._saturations.clear()
        self._open.clear()
        limit = self._spec.usage_limit
        for priority, band in bands.items():
            if band.requests:
                arguments = (limit.plugin.ceiling, priority, list(bands))
                ceiling = self._router.guard.call("UsageLimitPolicy", limit, number_from, arguments, 1.0)
                if ticket := band.next(partial(self._has_room, priority, ceiling)):
                    # This request may make its model spill over to other endpoints, or stop doing so.
                    band.tickets[ticket].lane.endpoints = None
                    return ticket
        return None

    def reopens_at(self) -> float:
        """When a full lane will next have room only because time has passed."""
        limit, soonest = self._spec.usage_limit, math.inf
        if self._spec.paced:
            for stop in self.stops.values():
                arguments = (cast(PacedUsageLimit, limit.plugin).reopens_at, stop.priority, stop.saturation)
                at = self._router.guard.call("UsageLimitPolicy", limit, number_from, arguments, math.inf)
                soonest = min(soonest, at)
        return soonest

    def _has_room(self, priority: int, ceiling: float, lane: Lane) -> bool:
        if lane in self._open or lane in self.stops:
            return lane in self._open
        if lane.endpoints is None:
            lane.endpoints = self._router.candidates.able(lane.example())[1]
        endpoints = tuple(lane.endpoints)
        if (usable := self._usable) is not None:
            endpoints = tuple(e for e in endpoints if e in usable) or endpoints
        # A lower priority never takes the room that a higher one waits for.
        if self.held and all(self.held.get(e, priority) > priority for e in endpoints):
            return False
        if (saturation := self._saturations.get(endpoints)) is None:
            saturation = saturation_by_stage(self._router.saturation, endpoints)["effective"]
            self._saturations[endpoints] = saturation
        self.measured += len(endpoints)
        if saturation < ceiling:
            self._open.add(lane)
            return True
        self.stops[lane] = Stop(priority, endpoints, saturation, ceiling)
        self.held = dict.fromkeys(endpoints, priority) | self.held
        return False
