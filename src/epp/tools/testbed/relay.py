"""A TCP relay on loopback, for breaking the network between a client and its server."""

import asyncio
import contextlib
from typing import Self

from epp.tools.testbed.process import LOOPBACK


class Relay:
    """Use it in an `async with`. While `up` is false it drops each new connection, and counts it."""

    def __init__(self, port: int) -> None:
        self.up = True
        self.dropped = 0
        self._target_port = port
        self._writers: set[asyncio.StreamWriter] = set()
        self._frozen: set[asyncio.StreamWriter] = set()

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._accept, LOOPBACK, 0)
        self.port: int = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self.cut()

    def cut(self) -> None:
        """Resets every open connection, and drops new ones until `up` is set again."""
        self.up = False
        for writer in self._writers:
            writer.transport.abort()

    def freeze(self) -> None:
        """Open connections stay open and carry nothing more. New ones work."""
        self._frozen |= self._writers

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if not self.up:
                self.dropped += 1
                return
            far_reader, far_writer = await asyncio.open_connection(LOOPBACK, self._target_port)
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if writer not in self._frozen and not writer.is_closing():
                    writer.write(data)
        if writer not in self._frozen:
            writer.close()
