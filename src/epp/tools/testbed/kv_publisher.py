"""Publishes a simulated engine's KV events over ZeroMQ, as vLLM does. They carry no token ids."""

import asyncio
import itertools
import time
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
import zmq

from epp.core.addresses import join_address
from epp.core.errors import SetupError
from epp.tools.sim.engine import Generation


class KvPublisher:
    """An engine's `CacheListener`. What happens in one turn of the event loop leaves as one message."""

    def __init__(
        self, host: str, port: int, topic: str, block_tokens: int, *, connect: bool, rank: int = 0
    ) -> None:
        """It listens at the address, where port 0 is any free one, unless it is to `connect` there."""
        self._topic = topic
        self._rank = rank
        self._block_tokens = block_tokens
        self._events: list[dict[str, Any]] = []
        self._sequence = itertools.count()
        self._serials = itertools.count(1)
        self._answers: dict[Hashable, list[int]] = {}
        """The engine keeps an answer as one entry. These are the blocks that were published for it."""
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUB)
        for option, value in (zmq.LINGER, 0), (zmq.SNDHWM, 100_000), (zmq.IPV6, ":" in host):
            self._socket.set(option, value)
        try:
            (self._socket.connect if connect else self._socket.bind)(f"tcp://{join_address(host, port)}")
        except zmq.ZMQError as error:
            self.close()
            address = join_address(host, port)
            raise SetupError(f"cannot publish on {address}: {error.strerror}; change --kv-events") from None

    def close(self) -> None:
        self._socket.close()

    def sources(self) -> dict[str, Any]:
        """Its rank's part of the answer to `GET /kv_event_sources`."""
        endpoint = self._socket.get_string(zmq.LAST_ENDPOINT)
        return {str(self._rank): {"publisher": "zmq", "endpoint": endpoint, "topic": self._topic}}

    def stored(self, generation: Generation, first: int) -> None:
        self._store(generation, generation.blocks[first:], first)

    def answered(self, generation: Generation, entry: Hashable, tokens: int) -> None:
        blocks = self._answers[entry] = list(itertools.islice(self._serials, tokens // self._block_tokens))
        self._store(generation, blocks, len(generation.blocks))

    def evicted(self, entry: Hashable) -> None:
        for block in reversed(self._answers.pop(entry, [entry])):
            self._add("BlockRemoved", block_hashes=[block], medium="GPU")

    def offloaded(self, stored: Sequence[Hashable], evicted: Sequence[Hashable]) -> None:
        if stored:
            self._add("BlockStored", block_hashes=stored, token_ids=[], block_size=0, medium="CPU")
        if evicted:
            self._add("BlockRemoved", block_hashes=evicted, medium="CPU")

    def cleared(self) -> None:
        self._answers.clear()
        self._add("AllBlocksCleared")

    def _store(self, generation: Generation, blocks: Sequence[Hashable], first: int) -> None:
        if blocks:
            self._add(
                "BlockStored",
                block_hashes=blocks,
                parent_block_hash=generation.blocks[first - 1] if first else None,
                token_ids=[],
                block_size=self._block_tokens,
                medium="GPU",
                session_id=generation.owner.session_id or None,
            )

    def _add(self, kind: str, **fields: object) -> None:
        if not self._events:
            asyncio.get_running_loop().call_soon(self._send)
        self._events.append({"type": kind, **fields})

    def _send(self) -> None:
        payload, self._events = msgspec.msgpack.encode([time.time(), self._events, self._rank]), []
        if not self._socket.closed:
            self._socket.send_multipart([self._topic.encode(), next(self._sequence).to_bytes(8), payload])
