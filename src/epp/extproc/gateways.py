"""Tells gateways apart by their headers, and warns when one cannot do what a route needs.

docs/gateways.md has the table of what each can do. Only requests that need more than a destination come here.
"""

import logging
from collections.abc import Container
from typing import Any

import msgspec

from epp.apis.table import api_at
from epp.core.booking import Booking
from epp.core.errors import Rejected
from epp.core.router import Router
from epp.core.types import Request

log = logging.getLogger(__name__)

NGINX, AGENTGATEWAY, AI_GATEWAY = "NGINX Gateway Fabric", "agentgateway", "Envoy AI Gateway"

_NO_LISTS = "takes one destination, so the fallbacks are left out; set maxNumOfEndpoints to 1"
_NO_EDITS = "ignores changes to a request, so model rewrites and propagatePriority have no effect"
_NO_HEADERS = "ignores the picker's headers, so split serving has no effect and decode pods do all the work"
_NO_REFUSALS = (
    "does not pass refusals on: under FailOpen a shed or expired request goes to any pod, "
    "and under FailClose its client gets the gateway's own error"
)
_NO_USAGE = "does not send responses as FULL_DUPLEX_STREAMED, so --force-include-usage has no effect"
_UNDOES_EDITS = (
    "sends the client's own body on a retry, and when it counts token costs, "
    "which undoes model rewrites and propagatePriority; rewrite with its modelNameOverride"
)

_PATH_BY_FIELD = {
    "encoding_format": "/v1/embeddings",
    "dimensions": "/v1/embeddings",
    "input": "/v1/responses",
    "system": "/v1/messages",
    "messages": "/v1/chat/completions",
}
"""Top-level fields that show a body's API. The first that it has decides."""
_MAX_GUESSED_BYTES = 8 << 20
"""A larger body would take more than about 10 ms to look through."""
_FIELDS: Any = msgspec.defstruct("Fields", [(name, msgspec.Raw, msgspec.Raw()) for name in _PATH_BY_FIELD])
_decode_fields = msgspec.json.Decoder(_FIELDS).decode


def gateway_of(request: Request) -> str:
    """The gateway that sent the request. Empty for an Envoy that nothing tells from the others."""
    if request.unseen:
        return NGINX
    # Envoy puts the pseudo-headers first.
    if not next(iter(request.headers), ":").startswith(":"):
        return AGENTGATEWAY
    return AI_GATEWAY if "x-ai-eg-model" in request.headers else ""


def guess_path(body: bytes, enabled: Container[str] | None) -> str:
    """The path that a body was probably sent to, for a gateway that does not say."""
    try:
        fields = _decode_fields(body if len(body) <= _MAX_GUESSED_BYTES else b"{}")
    except (ValueError, RecursionError):
        fields = _FIELDS()
    for name, path in _PATH_BY_FIELD.items():
        if getattr(fields, name) and (api := api_at(path)) and (enabled is None or api.name in enabled):
            return path
    return "/v1/completions"


class GatewayLimits:
    """Each warning is logged once, at the first request that shows its cause."""

    def __init__(self) -> None:
        self._warned: set[tuple[str, str]] = set()

    def usable(self, request: Request, addresses: list[str]) -> list[str]:
        """The part of a fallback list that the gateway can take. One that takes no list would fail the request."""
        gateway = gateway_of(request)
        if gateway in (NGINX, AGENTGATEWAY):
            self._warn(gateway, _NO_LISTS)
            return addresses[:1]
        # A client can send the header that marks this gateway, so it changes nothing but the log.
        if gateway == AI_GATEWAY and not request.fallbacks:
            self._warn(gateway, "answers a fallback list with 503; set maxNumOfEndpoints to 1")
        return addresses

    def check_edit(self, request: Request) -> None:
        """The request's body is being changed."""
        gateway = gateway_of(request)
        if problem := {NGINX: _NO_EDITS, AI_GATEWAY: _UNDOES_EDITS}.get(gateway):
            self._warn(gateway, problem)

    def can_hide_usage(self, request: Request, sees_response: bool) -> bool:
        """Whether an event can be taken out of the response. `sees_response` says that it comes in full duplex."""
        if sees_response and not request.unseen:
            return True
        self._warn(gateway_of(request) or "the proxy", _NO_USAGE)
        return False

    def check_unseen(self, request: Request, router: Router, result: Booking | Rejected) -> None:
        """NGINX is being answered, and it reads only the destination."""
        if isinstance(result, Booking) and result.route.stages:
            self._warn(NGINX, _NO_HEADERS)
        if isinstance(result, Booking) and result.lease.endpoint.rank is not None:
            self._warn(NGINX, "sets no headers, so it cannot choose a rank; give --route-to-ranks=false")
        if (
            router.flow.enabled
            or router.policy.admitters
            or request.priority < 0
            or isinstance(result, Rejected)
        ):
            self._warn(NGINX, _NO_REFUSALS)

    def _warn(self, gateway: str, problem: str) -> None:
        if (gateway, problem) not in self._warned:
            self._warned.add((gateway, problem))
            log.warning("%s %s", gateway, problem)
