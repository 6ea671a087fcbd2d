"""The portable transport, on grpc.aio."""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import grpc

from epp.core.addresses import join_address
from epp.core.errors import SetupError
from epp.extproc.transport.grpcio_turns import TURNS
from epp.extproc.transport.interface import CallHandler, KeyPair, Listen, Server, Sink, Status, Tls

log = logging.getLogger(__name__)

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_MAX_PENDING_CALLS = 100_000
_WINDOW_BYTES = 64 << 10
_PING_EVERY_MS = 30_000
_PING_TIMEOUT_MS = 30_000


class _Stream:
    """Runs one call. The next message is not read until the last one's replies are written."""

    def __init__(self, context: Any, listen: Listen) -> None:
        self._context = context
        self._budget = listen.budget
        self._max_unsent = max(listen.budget.limit, 2 * listen.max_message_bytes)
        self._outbox: deque[bytes] = deque()
        self._status: tuple[Status, str] | None = None
        self._wake = asyncio.Event()
        self._drained = asyncio.Event()

    def send(self, message: bytes) -> None:
        if self._status is None:
            self._outbox.append(message)
            self._budget.unsent += len(message)
            self._drained.clear()
            self._wake.set()

    def finish(self, status: Status = Status.OK, details: str = "") -> None:
        if self._status is None:
            self._status = status, details
            self._wake.set()

    async def run(self, begin: Callable[[Sink], CallHandler]) -> None:
        call = begin(self)
        self._drained.set()
        # Reading is a task of its own, since replies can also come while no message does.
        self._reader = asyncio.create_task(self._read(call, TURNS.note_call()))
        try:
            while self._outbox or self._status is None:
                if self._outbox:
                    await self._context.write(self._outbox[0])
                    self._budget.unsent -= len(self._outbox.popleft())
                else:
                    self._drained.set()
                    self._wake.clear()
                    await self._wake.wait()
            self._context.set_code(_CODES[self._status[0]])
            self._context.set_details(self._status[1])
        finally:
            self.finish()
            self._budget.unsent -= sum(map(len, self._outbox))
            self._outbox.clear()
            # The reader is left to end with the call, since grpcio leaks the memory of a read that is cancelled.
            self._drained.set()
            call.close()

    async def _read(self, call: CallHandler, after_first: Callable[[], None] | None) -> None:
        try:
            while self._status is None:
                message = await self._context.read()
                if after_first:
                    after_first()
                    after_first = None
                if self._status is not None:
                    return
                if message is grpc.aio.EOF:
                    call.half_close()
                    return
                if len(message) > _WINDOW_BYTES and self._budget.unsent > self._max_unsent:
                    # grpcio cannot hold a message back: its size is known only once all of it has come.
                    log.warning("cutting a stream; see --max-buffered-bytes", extra={"bytes": len(message)})
                    self.finish(Status.RESOURCE_EXHAUSTED, "unread replies fill --max-buffered-bytes")
                    return
                call.receive(message)
                # The replies hold a copy, and may wait long for a slow reader.
                del message
                await self._drained.wait()
        except asyncio.CancelledError:
            self.finish(Status.UNAVAILABLE, "the call was cancelled")
            raise
        except grpc.aio.BaseError:
            self.finish(Status.UNAVAILABLE, "the picker is stopping")
        except Exception:
            log.exception("a gRPC call failed")
            self.finish(Status.INTERNAL, "the picker failed; see its log")


class _Handler(grpc.GenericRpcHandler):
    def __init__(self, listen: Listen) -> None:
        self._overloaded, self._refusals = listen.overloaded, listen.refusals
        self._handlers = {path: self._handler(begin, listen) for path, begin in listen.methods.items()}

    @staticmethod
    def _handler(begin: Callable[[Sink], CallHandler], listen: Listen) -> Any:
        async def handle(_: object, context: Any) -> None:
            await _Stream(context, listen).run(begin)

        return grpc.stream_stream_rpc_method_handler(handle)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        path = handler_call_details.method
        if self._overloaded() and (refusal := self._refusals.get(path)) and (reply := refusal(None)):
            return _answering(reply)
        return self._handlers.get(path)


@lru_cache(maxsize=1)
def _answering(reply: bytes) -> Any:
    """A handler that reads nothing. As it is unary, grpcio sends its headers, reply and status in one step."""

    async def handle(_: object, context: object) -> bytes:
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(TURNS.note_call())
        return reply

    return grpc.stream_unary_rpc_method_handler(handle)


class _Server:
    def __init__(self, server: grpc.aio.Server, port: int) -> None:
        self._server = server
        self.port = port

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    if tls.ciphers or tls.min_version == "1.3":
        raise SetupError(
            "the grpcio transport cannot enforce --tls-min-version=VersionTLS13 or --tls-cipher-suites; "
            "install libnghttp2 and use --transport=nghttp2"
        )
    in_use = tls.current()

    def configuration(pair: KeyPair) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(pair.key, pair.certificate)])

    def changed() -> Any:
        nonlocal in_use
        before, in_use = in_use, tls.current()
        return None if in_use is before else configuration(in_use)

    return grpc.dynamic_ssl_server_credentials(configuration(in_use), changed)


def _check_bindable(listen: Listen) -> None:
    """Raises OSError if the port is taken. grpcio hides the reason, or binds only one of IPv4 and IPv6."""
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    socket.create_server((listen.host, listen.port), family=family).close()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """grpcio logs an error, with a traceback, whenever a client leaves while a reply to it is being written."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


async def start(listen: Listen) -> Server:
    _check_bindable(listen)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
    options = {
        "grpc.max_receive_message_length": listen.max_message_bytes,
        "grpc.max_send_message_length": -1,
        # Left to itself, grpcio reads megabytes ahead on each call whose client is slow.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": _WINDOW_BYTES,
        # Two pickers on one port would split its traffic silently.
        "grpc.so_reuseport": 0,
        # The defaults cancel calls at random once a burst passes a thousand.
        "grpc.server.max_pending_requests": _MAX_PENDING_CALLS,
        "grpc.server.max_pending_requests_hard_limit": _MAX_PENDING_CALLS,
        # A proxy's keep-alive pings must not cost it the connection.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_ping_strikes": 0,
        # By default, the bookings of a proxy that has vanished would last two hours.
        "grpc.keepalive_time_ms": _PING_EVERY_MS,
        "grpc.keepalive_timeout_ms": _PING_TIMEOUT_MS,
        "grpc.http2.ping_timeout_ms": _PING_TIMEOUT_MS,
    }
    server = grpc.aio.server(handlers=[_Handler(listen)], options=list(options.items()))
    address = join_address(listen.host or "::", listen.port)
    credentials = _credentials(listen.tls) if listen.tls else None
    try:
        port = (
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        )
    except RuntimeError as error:
        raise OSError(str(error)) from error
    await server.start()
    return _Server(server, port)
