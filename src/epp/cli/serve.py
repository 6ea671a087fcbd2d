"""`epp FLAGS`: serves until it is told to stop."""

import asyncio
import gc
import os
import resource
import signal
import sys
from contextlib import suppress

import uvloop

from epp import __version__
from epp.cli import flags
from epp.config.options import Settings


def main(argv: list[str]) -> int:
    # As a container's first process we would otherwise ignore a SIGTERM that comes during start-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if {"-h", "-help", "--help"}.intersection(argv):
        print(flags.usage())
        return 0
    if argv == ["--version"]:
        print(f"epp {__version__}")
        return 0
    settings = flags.parse(argv, os.environ)
    # Imports make many objects and no garbage. `manage_memory` turns collections on again.
    gc.disable()
    prepare_process(settings)
    uvloop.run(_serve(settings))
    return 0


def prepare_process(settings: Settings) -> None:
    """Sets up logging, and the limit on open files."""
    from epp.telemetry import logs

    as_json = settings.zap_encoder == "json" if settings.zap_encoder else not sys.stderr.isatty()
    logs.configure(
        as_json, settings.v, level=settings.zap_log_level, time_encoding=settings.zap_time_encoding
    )
    _raise_file_limit()


def _raise_file_limit() -> None:
    """Raises the limit on open files. Each endpoint keeps a socket open for scrapes, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def _serve(settings: Settings) -> None:
    from epp.app import serve
    from epp.app.memory import manage_memory

    manage_memory()
    drain = asyncio.Event()
    serving = asyncio.create_task(serve(settings, drain=drain))

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, drain.set)
    # A second Ctrl-C does not wait.
    loop.add_signal_handler(signal.SIGINT, lambda: serving.cancel() if drain.is_set() else drain.set())
    await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()
