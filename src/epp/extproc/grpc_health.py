"""gRPC health, under every service name that upstream's charts and proxies probe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from epp.extproc.transport.interface import Methods, Sink, Status

_LIVENESS = "liveness"
_READINESS = ("", "readiness", "inference-extension", "envoy.service.ext_proc.v3.ExternalProcessor")


@dataclass(slots=True)
class _Unary:
    sink: Sink
    answer: Callable[[bytes], bytes]

    def receive(self, message: bytes) -> None:
        self.sink.send(self.answer(message))
        self.sink.finish()

    def half_close(self) -> None:
        self.sink.finish(Status.INVALID_ARGUMENT, "the call carried no request")

    def close(self) -> None:
        """Nothing is held."""


def health_methods(ready: Callable[[], bool], *, strict_names: bool = False) -> Methods:
    """With `strict_names`, an unknown service is reported as such. Otherwise it means readiness."""

    def status(service: str) -> Any:
        if strict_names and service not in (_LIVENESS, *_READINESS):
            return HealthCheckResponse.SERVICE_UNKNOWN
        return (
            HealthCheckResponse.SERVING
            if service == _LIVENESS or ready()
            else HealthCheckResponse.NOT_SERVING
        )

    def check(message: bytes) -> bytes:
        service = HealthCheckRequest.FromString(message).service
        return HealthCheckResponse(status=status(service)).SerializeToString()

    def list_all(_: bytes) -> bytes:
        reply = health_pb2.HealthListResponse()  # type: ignore[attr-defined]  # The stubs lag the package.
        for service in (_LIVENESS, *_READINESS):
            reply.statuses[service].status = status(service)
        return bytes(reply.SerializeToString())

    return {
        "/grpc.health.v1.Health/Check": lambda sink: _Unary(sink, check),
        "/grpc.health.v1.Health/List": lambda sink: _Unary(sink, list_all),
    }
