"""Follows the config file, so that a change takes effect under traffic."""

import asyncio
import logging
from collections.abc import Callable

from epp.config import ConfiguredRouter, read_file
from epp.config.resolved import Resolved
from epp.core.errors import SetupError

log = logging.getLogger(__name__)

_POLL = 0.5


class ConfigReloader:
    def __init__(self, configured: ConfiguredRouter, text: str | None) -> None:
        """`text` is the config that `configured` was built from."""
        self.source = configured.source
        self.generation = 1
        self.error: str | None = None
        """Why the file as it stands is not in force."""
        self._configured = configured
        self._text = text

    async def follow(self, prepare: Callable[[Resolved], None]) -> None:
        """`prepare` is shown each new config. It may refuse it with `SetupError`, before it changes anything."""
        seen: tuple[str | None, str | None] = self._text, None
        tried = seen
        while True:
            await asyncio.sleep(_POLL)
            # Reading by path sees a ConfigMap's symlink swap. Reading twice skips a file that is half written.
            before, seen = seen, await asyncio.to_thread(self._read)
            if seen == before != tried:
                tried = seen
                self._try(*seen, prepare)

    def _read(self) -> tuple[str | None, str | None]:
        """The text, or else why there is none."""
        path = self._configured.settings.config_file
        assert path is not None
        try:
            return read_file(path), None
        except SetupError as error:
            return None, str(error)

    def _try(self, text: str | None, fault: str | None, prepare: Callable[[Resolved], None]) -> None:
        if text is not None and text != self._text:
            try:
                self._configured.reload(text, prepare)
            except SetupError as error:
                fault = str(error)
            except Exception as error:
                # A file that someone edits must not end a picker that is serving.
                log.exception("cannot load the changed config")
                fault = f"{self.source}: {type(error).__name__}; see the log"
            else:
                self._text = text
                self.generation += 1
                log.info("config reloaded", extra={"generation": self.generation})
                for note in self._configured.config.notes:
                    log.info(note)
        self.error = fault
        if fault:
            log.error("the changed config is refused, and the old one stays in force", extra={"error": fault})
