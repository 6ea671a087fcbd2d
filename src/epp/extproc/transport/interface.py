"""The seam between gRPC transports and the services behind them. Messages cross it as protobuf bytes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from epp.extproc.budget import Budget


class Status(IntEnum):
    """gRPC status codes."""

    OK = 0
    INVALID_ARGUMENT = 3
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14


class Sink(Protocol):
    """The transport's end of one call. It may be used from any callback of the event loop."""

    def send(self, message: bytes) -> None:
        """Queues one reply. The transport stops reading a call whose replies pile up."""

    def finish(self, status: Status = Status.OK, details: str = "") -> None:
        """Ends the call once queued replies are sent. No more is delivered, except `close`."""


class CallHandler(Protocol):
    """The service's end of one call. An exception from a method ends this call with INTERNAL."""

    def receive(self, message: bytes) -> None: ...

    def half_close(self) -> None:
        """The client will send no more."""

    def close(self) -> None:
        """The call is over, for whatever reason. Always called, exactly once, and last."""


Methods = Mapping[str, Callable[[Sink], CallHandler]]
"""How to begin a call, by path, such as `/grpc.health.v1.Health/Check`."""


@dataclass(frozen=True, slots=True)
class KeyPair:
    """A certificate chain and its key, in PEM."""

    certificate: bytes
    key: bytes


@dataclass(frozen=True, slots=True)
class Tls:
    current: Callable[[], KeyPair]
    """Called for each new connection. Returns a valid pair: the same object until the files change."""
    min_version: str = ""
    """`1.2` or `1.3`; empty is 1.2."""
    ciphers: str = ""
    """An OpenSSL cipher list for TLS 1.2; empty is the library's."""


@dataclass(frozen=True, slots=True)
class Listen:
    host: str
    """Empty is every interface, IPv4 and IPv6."""
    port: int
    methods: Methods
    tls: Tls | None = None
    max_message_bytes: int = 65 << 20
    budget: Budget = field(default_factory=Budget)
    """Where the transport counts what it buffers."""
    overloaded: Callable[[], bool] = lambda: False
    refusals: Mapping[str, Callable[[bytes | None], bytes | None]] = field(default_factory=dict)
    """By path, what may be asked before a call begins, while `overloaded`. A reply from it is the whole call.

    nghttp2 shows it the call's first message. grpcio gives None, since there a read costs more than the rest of a
    refusal. That has a price: a call that Envoy opens for a reply of its own, such as a 401, looks like any other.
    """


class Server(Protocol):
    @property
    def port(self) -> int: ...

    async def stop(self, grace: float) -> None:
        """Sends GOAWAY, waits up to `grace` seconds for open calls, then cancels the rest."""
