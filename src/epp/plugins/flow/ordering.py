"""Ordering policies: which request of one flow goes first."""

import math

from epp.plugin import Ticket, register


@register("fcfs-ordering-policy")
class FirstComeFirstServed:
    """Serves a flow in order of arrival."""

    def rank(self, ticket: Ticket) -> float:
        return ticket.enqueued


@register("edf-ordering-policy")
class EarliestDeadlineFirst(FirstComeFirstServed):
    """Serves first the request that would expire first. All have one TTL, so that is the oldest."""


@register("slo-deadline-ordering-policy")
class SloDeadline:
    """Serves first the request whose TTFT objective falls due first. One with no objective goes last."""

    def rank(self, ticket: Ticket) -> float:
        if target_s := ticket.request.ttft_target_s:
            return ticket.request.arrived + target_s
        # Zero is no target, but as upstream it is a deadline.
        headers = ticket.request.headers
        try:
            slo_ms = float(headers.get("x-llm-d-slo-ttft-ms") or headers.get("x-slo-ttft-ms", ""))
        except ValueError:
            return math.inf
        return ticket.request.arrived + slo_ms / 1000 if slo_ms >= 0 else math.inf
