"""A pipe between a program and its log file, which can be blocked as a stuck log collector blocks it."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path


class LogPipe:
    def __init__(self, log: Path) -> None:
        self._path = log.with_suffix(".pipe")
        os.mkfifo(self._path)
        self._pipe = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)
        self._log = log.open("ab", buffering=0)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._pipe, self._copy)

    def wrap(self, command: Sequence[str]) -> list[str]:
        """The command, with its standard error going to the pipe."""
        return ["/bin/sh", "-c", 'exec "$@" 2>"$0"', str(self._path), *command]

    @contextmanager
    def blocked(self) -> Iterator[None]:
        """Fills the pipe with empty lines, and reads nothing."""
        self._loop.remove_reader(self._pipe)
        with suppress(BlockingIOError):
            while True:
                os.write(self._pipe, b"\n" * 512)
        try:
            yield
        finally:
            self._loop.add_reader(self._pipe, self._copy)

    def close(self) -> None:
        self._loop.remove_reader(self._pipe)
        os.close(self._pipe)
        self._log.close()

    def _copy(self) -> None:
        self._log.write(os.read(self._pipe, 1 << 16))
