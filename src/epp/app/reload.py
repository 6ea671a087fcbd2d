"""Follows the config file, so that a change takes effect under traffic."""

import asyncio
import logging
import weakref
from collections.abc import Callable

from epp import config
from epp.config.options import Settings
from epp.config.resolved import Resolved
from epp.core.errors import SetupError
from epp.plugin import Context

log = logging.getLogger(__name__)

_POLL = 0.5


class LiveConfig:
    """The config in force. Every build shares one context, which is where plugins keep their state."""

    def __init__(self, settings: Settings, context: Context) -> None:
        self.source = str(settings.config_file or ("--config-text" if settings.config_text else "built-in"))
        self.generation = 1
        self.error: str | None = None
        """Why the file as it stands is not in force."""
        self._settings = settings
        self._context = context
        self._text = config.read_file(settings.config_file) if settings.config_file else settings.config_text
        self.resolved = self._build(self._text)

    async def follow(self, apply: Callable[[Resolved, Resolved], None]) -> None:
        """`apply` gets the old config and the new. It may raise `SetupError`, before it changes anything."""
        seen: tuple[str | None, str | None] = self._text, None
        judged = seen
        while True:
            await asyncio.sleep(_POLL)
            # Reading by path sees a ConfigMap's symlink swap. Reading twice skips a file that is half written.
            before, seen = seen, await asyncio.to_thread(self._read)
            if seen == before != judged:
                judged = seen
                self._try(*seen, apply)

    def _read(self) -> tuple[str | None, str | None]:
        """The text, or else why there is none."""
        assert self._settings.config_file is not None
        try:
            return config.read_file(self._settings.config_file), None
        except SetupError as error:
            return None, str(error)

    def _try(self, text: str | None, fault: str | None, apply: Callable[[Resolved, Resolved], None]) -> None:
        if text is not None and text != self._text:
            replaced = self._context.plugins
            try:
                with self._context._restored_on_error():
                    resolved = self._build(text)
                    apply(self.resolved, resolved)
            except SetupError as error:
                fault = str(error)
            except Exception as error:
                # A file that someone edits must not end a picker that is serving.
                log.exception("cannot load the changed config")
                fault = f"{self.source}: {type(error).__name__}; see the log"
            else:
                # Plugins and their context are a cycle. Break it when their last request has ended.
                weakref.finalize(self.resolved.policy, replaced.clear)
                self._text, self.resolved = text, resolved
                self.generation += 1
                log.info("config reloaded", extra={"generation": self.generation})
                for note in resolved.notes:
                    log.info(note)
        self.error = fault
        if fault:
            log.error("the changed config is refused, and the old one stays in force", extra={"error": fault})

    def _build(self, text: str | None) -> Resolved:
        settings = self._settings
        return config.build(
            text, self.source, self._context, scrape=settings.scrape, environ=settings.environ
        )
