"""Translates between gRPC's status codes and HTTP's, which are the only ones that the rest of the picker knows."""

from collections.abc import Mapping

_HTTP_BY_GRPC = {
    "0": 200,  # OK
    "1": 499,  # CANCELLED
    "3": 400,  # INVALID_ARGUMENT
    # The client chooses its deadline, so a short one must not count as the server's failure.
    "4": 408,  # DEADLINE_EXCEEDED
    "5": 404,  # NOT_FOUND
    "6": 409,  # ALREADY_EXISTS
    "7": 403,  # PERMISSION_DENIED
    "8": 429,  # RESOURCE_EXHAUSTED
    "9": 412,  # FAILED_PRECONDITION
    "10": 409,  # ABORTED
    "11": 400,  # OUT_OF_RANGE
    "12": 501,  # UNIMPLEMENTED
    "14": 503,  # UNAVAILABLE
    "16": 401,  # UNAUTHENTICATED
}
_GRPC_BY_HTTP = {http: int(code) for code, http in reversed(_HTTP_BY_GRPC.items())} | {413: 8}
_INTERNAL = 13


def http_status(fields: Mapping[str, str]) -> int:
    """The HTTP status that the `grpc-status` among these headers or trailers stands for; 200 if there is none."""
    return _HTTP_BY_GRPC.get(fields.get("grpc-status", "0"), 500)


def grpc_code(status: int) -> int:
    """The code for one of the picker's refusals. Left to itself, Envoy would turn a 400 into INTERNAL."""
    return _GRPC_BY_HTTP.get(status, _INTERNAL)
