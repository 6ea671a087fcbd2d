"""Decodes the proxy's messages, other than the body chunks that `wire` takes."""

from functools import lru_cache

import msgspec
from google.protobuf.struct_pb2 import Value

from epp._proto import ext_proc_pb2 as pb
from epp.core.addresses import canonical_address
from epp.extproc import wire
from epp.extproc.headers import DESTINATION

FALLBACKS_ROUTE = "epp-fallbacks"
FALLBACKS = 2
"""An Envoy route named `FALLBACKS_ROUTE` takes a list of destinations, and is given this many after the first."""

_BODY_MODES = {
    "request_body_mode": (pb.FULL_DUPLEX_STREAMED, pb.BUFFERED),
    "response_body_mode": (pb.FULL_DUPLEX_STREAMED, pb.STREAMED, pb.BUFFERED, pb.NONE),
}
_MAX_CACHED_BYTES = 512


class Envelope(msgspec.Struct, frozen=True):
    """What the proxy itself says beside a part of the HTTP exchange. No client can set any of it."""

    body_modes: tuple[int, int] | None
    """For the request and for the response. Only a stream's first message has them."""
    fault: str
    """What to change, if the proxy is set to a mode in which the picker cannot work."""
    subset: frozenset[str] | None
    """The hosts and addresses that the gateway allows. It is not read again from a response's messages."""
    fallbacks: int
    """How many endpoints it wants to retry on."""
    served: str | None
    """The address that answered. Empty if `envoy.lb` does not name it, and None if there is no `envoy.lb`."""


class Message(msgspec.Struct):
    kind: str | None
    """Such as `request_headers` or `response_body`. None if the picker does not know it."""
    envelope: Envelope
    fields: dict[str, str]
    """Headers or trailers, by lower-case name."""
    end: bool = False
    data: bytes = b""


def decode(data: bytes) -> Message:
    """Raises protobuf's `DecodeError` for bytes that are not a ProcessingRequest."""
    if found := wire.header_block(data):
        kind, fields, end, rest = found
        if envelope := (_known_envelope if len(rest) <= _MAX_CACHED_BYTES else _lone_envelope)(rest, kind):
            return Message(kind, envelope, fields, end)
    return decode_in_full(pb.ProcessingRequest.FromString(data))


def decode_in_full(message: pb.ProcessingRequest) -> Message:
    if (kind := message.WhichOneof("request")) is None:
        return Message(None, _envelope(message, ""), {})
    part, envelope = getattr(message, kind), _envelope(message, kind)
    if isinstance(part, pb.HttpBody):
        return Message(kind, envelope, {}, part.end_of_stream, part.body)
    if isinstance(part, pb.HttpTrailers):
        return Message(kind, envelope, _as_dict(part.trailers))
    return Message(kind, envelope, _as_dict(part.headers), part.end_of_stream)


def _as_dict(fields: pb.HeaderMap) -> dict[str, str]:
    # Proxies put a value in either of two fields.
    return {h.key.lower(): h.raw_value.decode("utf-8", "replace") or h.value for h in fields.headers}


def _lone_envelope(data: bytes, kind: str) -> Envelope | None:
    """None if the bytes hold more than an envelope."""
    message = pb.ProcessingRequest.FromString(data)
    return None if message.WhichOneof("request") else _envelope(message, kind)


# A proxy sends the same few again and again: one for each route, and one for each pod that answers.
_known_envelope = lru_cache(maxsize=2048)(_lone_envelope)


def _envelope(message: pb.ProcessingRequest, kind: str) -> Envelope:
    modes, fault = None, ""
    if message.HasField("protocol_config"):
        config = message.protocol_config
        modes, fault = (config.request_body_mode, config.response_body_mode), _unusable_mode(config)
    if message.observability_mode:
        fault = fault or "observability_mode is on, so the picker's choice would be ignored"
    fallbacks = FALLBACKS if _attribute(message, "xds.route_name") == FALLBACKS_ROUTE else 0
    subset = _subset_hint(message.metadata_context) if kind.startswith("request") else None
    return Envelope(modes, fault, subset, fallbacks, _served(message))


def _unusable_mode(config: pb.ProtocolConfiguration) -> str:
    for setting, usable in _BODY_MODES.items():
        if (mode := getattr(config, setting)) not in usable:
            name = pb.BodySendMode.Name(mode) if mode in pb.BodySendMode.values() else mode
            return f"{setting} is {name}; set it to {' or '.join(map(pb.BodySendMode.Name, usable))}"
    return ""


def _subset_hint(metadata: pb.Metadata) -> frozenset[str] | None:
    """Gateways give it as a list, or as one comma-separated string."""
    value = _lookup(metadata, "envoy.lb.subset_hint", f"{DESTINATION}-subset")
    if value is None or value.WhichOneof("kind") not in ("list_value", "string_value"):
        return None
    texts = [item.string_value for item in (*value.list_value.values, value)]
    return frozenset(canonical_address(part) for text in texts for part in text.split(",") if part.strip())


def _served(message: pb.ProcessingRequest) -> str | None:
    if address := _attribute(message, "upstream.address"):
        return address
    metadata = message.metadata_context
    if "envoy.lb" not in metadata.filter_metadata:
        return None
    value = _lookup(metadata, "envoy.lb", f"{DESTINATION}-served")
    return "" if value is None else value.string_value


def _attribute(message: pb.ProcessingRequest, name: str) -> str:
    struct = message.attributes.get("envoy.filters.http.ext_proc")
    value = None if struct is None else struct.fields.get(name)
    return "" if value is None else value.string_value


def _lookup(metadata: pb.Metadata, namespace: str, key: str) -> Value | None:
    struct = metadata.filter_metadata.get(namespace)
    return None if struct is None else struct.fields.get(key)
