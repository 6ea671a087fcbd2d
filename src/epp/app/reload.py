"""Follows the config file, so that a change takes effect under traffic."""

import asyncio
import logging
from collections.abc import Callable

from epp.config import ConfiguredRouter, read_file
from epp.config.resolved import Resolved
from epp.core.errors import SetupError

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.5


class ConfigReloader:
    def __init__(self, configured: ConfiguredRouter, text: str | None) -> None:
        """`text` is the config that `configured` was built from."""
        self.source = configured.source
        self.generation = 1
        self.error: str | None = None
        """Why the current file was refused, if it was."""
        self._configured = configured
        self._text = text

    async def follow(self, prepare: Callable[[Resolved], None]) -> None:
        """Polls the file, and reloads it when it changes.

        `prepare` is called with each new config. It may refuse it with `SetupError`, before it changes anything.
        """
        seen: tuple[str | None, str | None] = self._text, None
        tried = seen
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            # Reading by path sees a ConfigMap's symlink swap. Reading twice skips a file that is half written.
            before, seen = seen, await asyncio.to_thread(self._read)
            if seen == before != tried:
                tried = seen
                self._reload(*seen, prepare)

    def _read(self) -> tuple[str | None, str | None]:
        """The file's text, or else the error from reading it."""
        path = self._configured.settings.config_file
        assert path is not None
        try:
            return read_file(path), None
        except SetupError as error:
            return None, str(error)

    def _reload(self, text: str | None, problem: str | None, prepare: Callable[[Resolved], None]) -> None:
        if text is not None and text != self._text:
            try:
                self._configured.reload(text, prepare)
            except SetupError as error:
                problem = str(error)
            except Exception as error:
                # A file that someone edits must not end a picker that is serving.
                log.exception("cannot load the changed config")
                problem = f"{self.source}: {type(error).__name__}; see the log"
            else:
                self._text = text
                self.generation += 1
                log.info("config reloaded", extra={"generation": self.generation})
                for note in self._configured.config.notes:
                    log.info(note)
        self.error = problem
        if problem:
            log.error(
                "the changed config is refused, and the old one stays in force", extra={"error": problem}
            )
