"""The settings and the state that all exchanges share."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING

from epp.config import WiredRouter
from epp.core.errors import Rejected
from epp.core.types import CallAt, Request
from epp.extproc.arrivals import OVERLOADED, OVERLOADED_REPLY, Arrivals
from epp.extproc.backlog import Backlog
from epp.extproc.budget import Budget
from epp.extproc.gateways import GatewayLimits
from epp.extproc.headers import DESTINATION
from epp.extproc.last_models import LastModels
from epp.extproc.unseen import UnseenResponses
from epp.extproc.wire import REQUEST_HEADERS_TAG

if TYPE_CHECKING:
    from epp.extproc.routing import Routing


@dataclass(slots=True)
class Shared:
    router: WiredRouter
    call_at: CallAt = lambda at, action: None
    apis: Container[str] | None = None
    max_request_bytes: int = 64 << 20
    budget: Budget = field(default_factory=Budget)
    upload_timeout: float = 300.0
    honour_subset: bool = True
    ignored_headers: Sequence[str] = ()
    """Control headers that are not obeyed, and that pass on as any other header does."""
    emit_scores: bool = False
    force_usage: bool = False
    destination_key: str = DESTINATION
    metadata_namespace: str = "envoy.lb"
    backlog: Backlog = field(default_factory=Backlog)
    arrivals: Arrivals | None = None
    """Without it, a new request is routed at once."""
    count_refusal: Callable[[Rejected], None] = lambda error: None
    """Adds a refusal to the metrics, for those that are too many to tell the router of."""
    open_streams: int = 0
    uploads: dict["Routing", float] = field(default_factory=dict)
    """When each unfinished upload began, oldest first."""
    gateway: GatewayLimits = field(default_factory=GatewayLimits)
    model_server_key: str = field(default="", repr=False)
    unseen: UnseenResponses = field(init=False)
    last_models: LastModels = field(init=False)

    def __post_init__(self) -> None:
        self.unseen = UnseenResponses(self.router, self.call_at)
        self.last_models = LastModels(self.router.store, self.model_server_key)
        self.router.flow.call_soon = self.backlog.call_soon

    @property
    def buffered_bytes(self) -> int:
        """Of request bodies that are being uploaded, read or queued."""
        return self.budget.bodies

    def refuse_early(self, first_message: bytes | None) -> bytes | None:
        """The whole answer to a call that is about to begin, if the picker has no CPU for it.

        The message is only searched. One that may name an objective is left to its exchange, which decodes it.
        """
        # Envoy also opens calls for its own replies, such as a 401. Those begin with response headers.
        if first_message is not None and (
            not first_message.startswith(REQUEST_HEADERS_TAG) or b"-objective" in first_message.lower()
        ):
            return None
        if not self.turns_away(None if first_message is None else ""):
            return None
        self.record_shed(None)
        return OVERLOADED_REPLY

    def turns_away(self, objective: str | None = None) -> bool:
        return self.arrivals is not None and self.arrivals.turns_away(self.router.store.models, objective)

    def record_shed(self, request: Request | None) -> None:
        if self.arrivals and self.arrivals.wants_sample():
            self.router.refused(request or Request(), OVERLOADED)
        else:
            self.count_refusal(OVERLOADED)

    def expire_uploads(self) -> None:
        """Refuses slow uploads; call it now and then. In full duplex the proxy has no deadline for them."""
        began_by = self.router.clock() - self.upload_timeout
        for exchange in list(takewhile(lambda each: self.uploads[each] <= began_by, self.uploads)):
            exchange.expire()
