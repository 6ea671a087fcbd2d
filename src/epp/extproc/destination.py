"""Builds the reply that tells the proxy where a request goes, and the body that goes there."""

from functools import lru_cache

from epp.apis.forced_usage import UsageHider, asking_for_usage
from epp.apis.rename import rewriting, setting_field
from epp.apis.steps import Steps
from epp.apis.table import APIS
from epp.apis.target import with_model
from epp.core.booking import Booking
from epp.core.types import ModelSource
from epp.extproc import headers, replies
from epp.extproc.listing import asks_for_models
from epp.extproc.shared import Shared

_OTHER_OWNED = tuple(name for name in headers.OWNED if name != headers.DESTINATION)


def edited_body(body: bytes, booking: Booking, processor: Shared) -> Steps[bytes]:
    """The body with the target model and the route's priority. Only parsed HTTP bodies are edited."""
    request, priority = booking.request, booking.route.priority
    if request.api and not APIS[request.api].grpc:
        processor.gateway.check_edit(request)
        if request.target_model != request.model:
            body = yield from rewriting(request, body)
        if priority is not None and APIS[request.api].parser:
            body = yield from setting_field(body, "priority", priority)
        request.body_bytes = len(body)
    return body


def with_usage(body: bytes, booking: Booking, processor: Shared, *, sees_response: bool) -> Steps[bytes]:
    """The body of a stream that must report its usage. If that is a change, the response will be edited too."""
    request, api = booking.request, APIS.get(booking.request.api)
    if not (api and api.usage_is_optional and request.stream and request.has_output):
        return body
    if processor.gateway.can_hide_usage(request, sees_response) and (
        edited := (yield from asking_for_usage(body))
    ):
        body, request.body_bytes, request.state[UsageHider] = edited, len(edited), True
    return body


def destination_reply(
    kind: replies.MessageKind, booking: Booking, processor: Shared, end: bool, body: bytes | None = None
) -> bytes:
    """`end` is false if trailers follow the body. `body` replaces a buffered one."""
    request, key = booking.request, processor.destination_key
    addresses = booking.route.addresses()
    destination = (
        ",".join(processor.gateway.usable(request, addresses)) if len(addresses) > 1 else addresses[0]
    )
    edits_response = request.target_model != request.model or UsageHider in request.state
    if (
        end
        and request.body_bytes
        and request.headers.get("x-request-id")
        and key == headers.DESTINATION
        and not (booking.route.headers or edits_response or processor.emit_scores)
        and body is None
    ):
        length = b"%d" % request.body_bytes
        control = tuple(filter(request.headers.__contains__, headers.CONTROL))
        return length.join(
            _around_length(kind, destination, control, processor.metadata_namespace, len(length))
        )

    fields = {**booking.route.headers, key: destination}
    remove = [name for name in headers.OWNED if name not in fields]
    remove += filter(request.headers.__contains__, headers.CONTROL)
    if not request.headers.get("x-request-id"):
        fields["x-request-id"] = request.id
    if edits_response or (not request.body_bytes and asks_for_models(request)):
        # A compressed response cannot be edited.
        remove.append("accept-encoding")
        if request.model_source is ModelSource.TARGET and request.target_model != request.model:
            fields[":path"] = with_model(request.path, request.target_model)

    if processor.emit_scores:
        scores = {key: destination, f"{headers.DESTINATION}-scores": _scores(booking)}
        metadata = replies.metadata(processor.metadata_namespace, scores)
    else:
        metadata = replies.destination(processor.metadata_namespace, key, destination)
    # Over HTTP/1.1, a length would rule out the trailers that follow.
    if request.body_bytes and (end or "content-length" in request.headers):
        fields["content-length"] = str(request.body_bytes)
    return replies.proceed(kind, fields, remove, body, metadata)


@lru_cache(maxsize=4096)
def _around_length(
    kind: replies.MessageKind, destination: str, control: tuple[str, ...], namespace: str, digits: int
) -> list[bytes]:
    """The usual reply, before and after the digits of its length. Protobuf is slow to build it for each request."""
    fields = {headers.DESTINATION: destination, "content-length": "0" * digits}
    metadata = replies.destination(namespace, headers.DESTINATION, destination)
    reply = replies.proceed(kind, fields, [*_OTHER_OWNED, *control], None, metadata)
    at = reply.index(b"0", reply.index(b"content-length\x1a"))
    return [reply[:at], reply[at + digits :]]


def _scores(booking: Booking) -> dict[str, float]:
    """The totals of the profile that chose the destination."""
    for run in booking.decision.runs:
        if booking.route.targets[0] in run.picked:
            # Of the ranks that share an address, the best comes last and stays.
            rising = sorted(zip(run.scored, run.totals, strict=True), key=lambda pair: pair[1])
            return {endpoint.address: total for endpoint, total in rising}
    return {}
