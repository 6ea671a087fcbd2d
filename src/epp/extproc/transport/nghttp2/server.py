"""The listening socket, its TLS, and draining."""

import asyncio
import socket

from epp.extproc.transport.interface import Listen, Server
from epp.extproc.transport.nghttp2.connection import Connection
from epp.extproc.transport.nghttp2.limits import ServerLimits
from epp.extproc.transport.nghttp2.shared import ServerState
from epp.extproc.transport.tls import server_context

_BACKLOG = 1024
# A gateway that vanishes would keep its calls, and so their bookings, for ever. These end it in a minute.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 60_000,
}


async def start(listen: Listen, limits: ServerLimits | None = None) -> Server:
    """Raises OSError if the port cannot be bound, and SetupError if the library does not load."""
    shared = ServerState(listen, limits or ServerLimits())
    context = server_context(listen.tls, alpn=["h2"]) if listen.tls else None
    sock = _bind(listen.host, listen.port)
    listener = await asyncio.get_running_loop().create_server(
        lambda: Connection(shared),
        sock=sock,
        backlog=_BACKLOG,
        ssl=context,
        ssl_handshake_timeout=shared.limits.handshake_timeout_s if context else None,
    )
    return _Server(listener, shared, sock.getsockname()[1])


class _Server:
    def __init__(self, listener: asyncio.Server, shared: ServerState, port: int) -> None:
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
