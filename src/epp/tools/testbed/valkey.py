"""A real Valkey server on loopback."""

import tempfile
from pathlib import Path

import redis

from epp.tools.testbed.fetch import tool
from epp.tools.testbed.process import LOOPBACK, Process, Running, free_port, listening


class Valkey(Running):
    """A server that saves nothing, so `stop` then `start` gives an empty store on the same port."""

    def __init__(self, *options: object) -> None:
        self.port = free_port()
        self.url = f"redis://{LOOPBACK}:{self.port}"
        self.client = redis.Redis(LOOPBACK, self.port, protocol=2)
        self.process: Process | None = None
        self._directory = tempfile.TemporaryDirectory(prefix="valkey-")
        self._options = options

    def start(self) -> None:
        directory = Path(self._directory.name)
        argv = [tool("valkey-server"), "--bind", LOOPBACK, "--port", self.port, "--save", "", *self._options]
        self.process = Process("Valkey", argv, directory / "valkey.log", cwd=directory)
        self.process.wait_until(lambda: listening(self.port))

    def stop(self) -> None:
        self.client.close()
        if self.process:
            self.process.stop(0)

    def close(self) -> None:
        self.stop()
        self._directory.cleanup()
