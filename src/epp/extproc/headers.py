"""The HTTP headers that the picker reads."""

from collections.abc import Mapping, Sequence
from uuid import uuid4

from epp.apis.slo_headers import TPOT_HEADERS, TTFT_HEADERS, read_targets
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


def _first(headers: dict[str, str], names: tuple[str, ...]) -> str:
    for name in names:
        if value := headers.get(name):
            return value
    return ""
