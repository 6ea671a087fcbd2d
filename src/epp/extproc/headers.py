"""The headers, metadata and settings that the picker reads from the proxy."""

from collections.abc import Mapping, Sequence
from uuid import uuid4

from google.protobuf.struct_pb2 import Value

from epp._proto import ext_proc_pb2 as pb
from epp.apis.slo_headers import TPOT_HEADERS, TTFT_HEADERS, read_targets
from epp.core.addresses import canonical_address
from epp.core.types import Request

DESTINATION = "x-gateway-destination-endpoint"

OWNED = (
    DESTINATION,
    f"{DESTINATION}-subset",
    f"{DESTINATION}-served",
    "x-prefiller-host-port",
    "x-encoder-hosts-ports",
    "x-kv-cache-source-host-port",
    "x-data-parallel-host-port",
)
"""Each names a host to connect to, so a client's copy is removed unread."""

FALLBACKS_ROUTE = "epp-fallbacks"
FALLBACKS = 2
"""An Envoy route named `FALLBACKS_ROUTE` takes a list of destinations, and is given this many after the first."""

# llm-d's spelling wins over GIE's.
_OBJECTIVE = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
_FAIRNESS_ID = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
_REWRITE = ("x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite")
_PATH_WITHOUT_PSEUDO_HEADER = ("x-original-path", "x-forwarded-path")

_CONTROL_BY_SPELLING = {
    "llm-d": (_OBJECTIVE[0], _FAIRNESS_ID[0], _REWRITE[0], TTFT_HEADERS[0], TPOT_HEADERS[0]),
    "gie": (_OBJECTIVE[1], _FAIRNESS_ID[1], _REWRITE[1], TTFT_HEADERS[1], TPOT_HEADERS[1]),
}
"""Every header by which a caller sets its priority, tenant, model or targets, under `--control-headers`' names."""

CONTROL = (*_OBJECTIVE, *_FAIRNESS_ID, *_REWRITE)
"""Instructions to the picker, which are removed before the request goes on."""
_OURS = frozenset(OWNED + CONTROL + TTFT_HEADERS + TPOT_HEADERS)

_BODY_MODES = {
    "request_body_mode": (pb.FULL_DUPLEX_STREAMED, pb.BUFFERED),
    "response_body_mode": (pb.FULL_DUPLEX_STREAMED, pb.STREAMED, pb.BUFFERED, pb.NONE),
}


def as_dict(fields: pb.HeaderMap) -> dict[str, str]:
    """The headers by lower-case name. Proxies put a value in either of two fields."""
    return {h.key.lower(): h.raw_value.decode("utf-8", "replace") or h.value for h in fields.headers}


def ignored_headers(obeyed: Sequence[str] | None) -> list[str]:
    """The control headers that are not in these spellings. None obeys them all."""
    spellings = () if obeyed is None else _CONTROL_BY_SPELLING.keys() - obeyed
    return [name for spelling in spellings for name in _CONTROL_BY_SPELLING[spelling]]


def new_request(headers: dict[str, str], now: float, ignored: Sequence[str] = ()) -> Request:
    """A request with what its headers say. The `OWNED` and the `ignored` ones are removed from `headers`."""
    request_id = headers.get("x-request-id", "")[:128] or str(uuid4())
    request = Request(request_id, headers.get(":path", ""), headers, now)
    if not request.path:
        request.path = _first(headers, _PATH_WITHOUT_PSEUDO_HEADER)
        # This is NGINX's helper. No client can make another gateway leave out the pseudo-headers.
        request.unseen = ":method" not in headers and "x-epp-host" in headers
    for name in ignored:
        headers.pop(name, None)
    if not _OURS.isdisjoint(headers):
        for name in OWNED:
            headers.pop(name, None)
        request.target_model = _first(headers, _REWRITE)
        request.objective = _first(headers, _OBJECTIVE)
        request.fairness_id = _first(headers, _FAIRNESS_ID) or request.fairness_id
        read_targets(request)
    return request


def is_upgrade(request: Request) -> bool:
    """Whether it opens a WebSocket or the like. Envoy shows HTTP/2's form as HTTP/1.1's."""
    get = request.headers.get
    return bool(get("upgrade")) and get(":method") == "GET" and "upgrade" in get("connection", "").lower()


def is_grpc(fields: Mapping[str, str]) -> bool:
    return fields.get("content-type", "").partition("+")[0] == "application/grpc"


def unusable_mode(config: pb.ProtocolConfiguration) -> str | None:
    """Says what to change, if the proxy is set to a body mode in which the picker cannot work."""
    for setting, usable in _BODY_MODES.items():
        if (mode := getattr(config, setting)) not in usable:
            name = pb.BodySendMode.Name(mode) if mode in pb.BodySendMode.values() else mode
            return f"{setting} is {name}; set it to {' or '.join(map(pb.BodySendMode.Name, usable))}"
    return None


def subset_hint(metadata: pb.Metadata) -> frozenset[str] | None:
    """What the gateway allows, given as a list or as one comma-separated string."""
    value = _lookup(metadata, "envoy.lb.subset_hint", f"{DESTINATION}-subset")
    if value is None or value.WhichOneof("kind") not in ("list_value", "string_value"):
        return None
    texts = [item.string_value for item in (*value.list_value.values, value)]
    return frozenset(canonical_address(part) for text in texts for part in text.split(",") if part.strip())


def fallbacks_wanted(message: pb.ProcessingRequest) -> int:
    """How many endpoints the proxy wants to retry on. Only its own config can ask for them, not a client."""
    return FALLBACKS if _attribute(message, "xds.route_name") == FALLBACKS_ROUTE else 0


def served_endpoint(message: pb.ProcessingRequest) -> str | None:
    """The address that answered. Empty if `envoy.lb` does not name it, and None if there is no `envoy.lb`."""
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


def _first(headers: dict[str, str], names: tuple[str, ...]) -> str:
    for name in names:
        if value := headers.get(name):
            return value
    return ""
