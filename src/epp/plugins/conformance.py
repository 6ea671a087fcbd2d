"""The two plugins that the Gateway API conformance suite drives a picker with."""

from collections.abc import Sequence

from epp.plugin import Endpoint, Lease, Observer, Params, Request, canonical_address, register


class HeaderFilterParams(Params):
    keep_all_without_header: bool = False


@register("header-based-testing-filter")
class HeaderFilter:
    """Keeps the endpoints that the request's test-epp-endpoint-selection header lists."""

    def __init__(self, params: HeaderFilterParams) -> None:
        self._keep_all = params.keep_all_without_header

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        wanted = request.headers.get("test-epp-endpoint-selection", "")
        if not wanted.strip():
            return endpoints if self._keep_all else []
        known = {e.host: e for e in reversed(endpoints)} | {e.address: e for e in endpoints}
        by_host: dict[str, Endpoint] = {}
        for item in wanted.split(","):
            if endpoint := known.get(canonical_address(item)):
                by_host.setdefault(endpoint.host, endpoint)
        return list(by_host.values())


@register("destination-endpoint-served-verifier")
class ServedVerifier(Observer):
    """Tells the client which endpoint the gateway says answered."""

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        missing = "envoy lb" if served is None else "destination endpoint served"
        headers["x-conformance-test-served-endpoint"] = served or f"fail: missing {missing} metadata"
