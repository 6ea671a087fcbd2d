"""ZeroMQ SUB sockets that never block.

They are read in rounds, and not as each message comes: `zmq.asyncio` takes five times the CPU for a message.
"""

import selectors
from dataclasses import dataclass

import zmq

from epp.core.addresses import join_address
from epp.kv_events.wire import MAX_BYTES

QUEUED_MESSAGES = 64
"""What libzmq holds from one publisher. Further messages wait in the publisher's queue, which then drops them."""
_OPTIONS = {
    zmq.LINGER: 0,
    zmq.RCVHWM: QUEUED_MESSAGES,
    # Up to this size a message is read and counted. Beyond it, libzmq drops the connection.
    zmq.MAXMSGSIZE: 2 * MAX_BYTES,
    zmq.RECONNECT_IVL_MAX: 2000,
    # A subscriber never writes, so only probes can show that a node has gone.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 30,
}
_NOBLOCK, _RCVMORE = int(zmq.NOBLOCK), int(zmq.RCVMORE)


@dataclass(slots=True, eq=False)
class Subscription:
    _socket: zmq.Socket[bytes]
    _in_message: bool = False
    """The last `receive` stopped within a message, whose other frames are dropped."""

    def receive(self) -> list[bytes] | None:
        """The next message's three frames, or an empty list for frames of another shape. None if none waits."""
        socket, first = self._socket, None
        try:
            first = socket.recv(_NOBLOCK)
            # Asking after each frame whether more follow would treble the cost. A message with too few
            # frames therefore takes the next one with it, which then shows as a gap.
            frames = [] if self._in_message else [first, socket.recv(_NOBLOCK), socket.recv(_NOBLOCK)]
        except zmq.Again:
            return None if first is None else []
        self._in_message = bool(socket.get(_RCVMORE))
        return [] if self._in_message else frames


class Sockets:
    def __init__(self) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._selector = selectors.DefaultSelector()

    def open(self, host: str, port: int, topic: str, *, listen: bool = False) -> Subscription:
        """Dials the address, again and again if need be, or listens on it. Raises `OSError` if it cannot."""
        socket = None
        try:
            socket = self._context.socket(zmq.SUB)
            for option, value in _OPTIONS.items():
                socket.set(option, value)
            socket.set(zmq.IPV6, ":" in host or host == "*")
            socket.subscribe(topic)
            (socket.bind if listen else socket.connect)(f"tcp://{join_address(host, port)}")
        except zmq.ZMQError as error:
            if socket is not None:
                socket.close()
            raise OSError(error.errno, error.strerror) from None
        subscription = Subscription(socket)
        self._selector.register(socket.fileno(), selectors.EVENT_READ, subscription)
        # The descriptor signals only after the socket has been found empty.
        subscription.receive()
        return subscription

    def signalled(self) -> list[Subscription]:
        """Those that may have had a message since `receive` last gave None."""
        return [key.data for key, _ in self._selector.select(0)]

    def close(self, subscription: Subscription) -> None:
        self._selector.unregister(subscription._socket.fileno())
        subscription._socket.close()

    def close_all(self) -> None:
        self._selector.close()
        self._context.destroy()
