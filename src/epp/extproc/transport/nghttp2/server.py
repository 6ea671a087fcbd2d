"""The listening socket, its TLS, and draining."""

import asyncio
import contextlib
import os
import socket
import ssl
import tempfile
from collections.abc import Iterator

from epp.core.errors import SetupError
from epp.extproc.transport.interface import KeyPair, Listen, Server, Tls
from epp.extproc.transport.nghttp2.connection import Connection
from epp.extproc.transport.nghttp2.limits import Limits
from epp.extproc.transport.nghttp2.shared import Shared

_BACKLOG = 1024
# A gateway that vanishes would keep its calls, and so their bookings, for ever. These find out in a minute.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 60_000,
}


async def start(listen: Listen, limits: Limits | None = None) -> Server:
    """Raises OSError if the port cannot be bound, and SetupError if the library does not load."""
    shared = Shared(listen, limits or Limits())
    context = _reloading_context(listen.tls) if listen.tls else None
    sock = _bind(listen.host, listen.port)
    listener = await asyncio.get_running_loop().create_server(
        lambda: Connection(shared),
        sock=sock,
        backlog=_BACKLOG,
        ssl=context,
        ssl_handshake_timeout=shared.limits.greeting_seconds if context else None,
    )
    return _Running(listener, shared, sock.getsockname()[1])


class _Running:
    def __init__(self, listener: asyncio.Server, shared: Shared, port: int) -> None:
        self._listener = listener
        self._shared = shared
        self.port = port

    async def stop(self, grace: float) -> None:
        shared = self._shared
        if not shared.draining:
            shared.draining = True
            self._listener.close()
            for connection in list(shared.connections):
                connection.drain()
        if closed := [connection.closed for connection in shared.connections]:
            try:
                await asyncio.wait(closed, timeout=grace)
            finally:
                for connection in list(shared.connections):
                    connection.abort()
            await asyncio.wait(closed)


def _bind(host: str, port: int) -> socket.socket:
    if host in ("", "::") and socket.has_dualstack_ipv6():
        sock = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = socket.create_server((host, port), family=family)
    # Accepted sockets inherit these.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


def _reloading_context(tls: Tls) -> ssl.SSLContext:
    """OpenSSL runs the SNI callback in every handshake, whether or not the client names a host."""
    pair = tls.current()
    first, latest = _context(tls, pair), _context(tls, pair)

    def choose(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        nonlocal pair, latest
        if (current := tls.current()) is not pair:
            latest, pair = _context(tls, current), current
        connection.context = latest

    first.sni_callback = choose
    return first


def _context(tls: Tls, pair: KeyPair) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3 if tls.min_version == "1.3" else ssl.TLSVersion.TLSv1_2
    # A resumed session would outlive the certificate that began it. HTTP/2 forbids renegotiation.
    context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    context.num_tickets = 0
    context.set_alpn_protocols(["h2"])
    if tls.ciphers:
        try:
            context.set_ciphers(tls.ciphers)
        except ssl.SSLError:
            raise SetupError(f"OpenSSL offers none of the cipher suites {tls.ciphers!r}") from None
    with _as_file(pair.key + b"\n" + pair.certificate) as path:
        context.load_cert_chain(path)
    return context


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """The ssl module reads keys from files only. A container may have no disk that it can write to."""
    # Portable builds of Python, such as conda's, lack this even on Linux.
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("key"), "wb", buffering=0) as memory:
            memory.write(content)
            yield f"/proc/self/fd/{memory.fileno()}"
    else:
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.NamedTemporaryFile(buffering=0, dir=in_memory) as file:
            file.write(content)
            yield file.name
