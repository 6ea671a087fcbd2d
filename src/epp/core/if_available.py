"""`Prefer: if-available`, with which llm-d's coordinator asks whether a request can do without a prefill stage."""

from epp.core.errors import Code, Rejected
from epp.core.guard import Guard
from epp.core.policy import Policy
from epp.core.roles import CacheIndex
from epp.core.types import Endpoint, Request

_MIN_SHARE = 0.5
"""llm-d takes one block for a hit. But with only a shared system prompt cached, the prefill is still to do."""


def check_available(request: Request, endpoint: Endpoint, policy: Policy, guard: Guard) -> None:
    """Refuses a request that states the preference, unless some index has most of its prompt on `endpoint`."""
    preferences = (item.partition(";")[0].strip().lower() for item in request.headers["prefer"].split(","))
    if "if-available" not in preferences or not request.is_inference:
        return
    for index in policy.with_role(CacheIndex):
        if guard.call("CacheIndex", index, _holds_most, (index.plugin, request, endpoint), False):
            return
    raise Rejected(Code.PRECONDITION_FAILED, "no decode worker has the requested KV cache")


def _holds_most(index: CacheIndex, request: Request, endpoint: Endpoint) -> bool:
    match = index.cache_match(request, endpoint)
    return match is not None and match.share >= _MIN_SHARE
