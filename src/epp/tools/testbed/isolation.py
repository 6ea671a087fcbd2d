"""A network namespace with only loopback, for programs that listen everywhere: the Go pickers, and vLLM."""

import os
import shutil
import socket
from collections.abc import Sequence
from typing import NoReturn

from epp.core.errors import SetupError

_WHY = "these programs listen on every interface, so they run only where loopback is the only one"


def is_isolated() -> bool:
    return all(name == "lo" for _, name in socket.if_nameindex())


def require_loopback_only() -> None:
    """Raises `SetupError` if this process can see any other network interface."""
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise SetupError(f"{_WHY}; found {', '.join(others)}")


def run_isolated(argv: Sequence[str]) -> NoReturn:
    """Replaces this process with `argv`, in a new network namespace."""
    if missing := [name for name in ("unshare", "ip") if not shutil.which(name)]:
        raise SetupError(f"{_WHY}; making such a namespace takes Linux, with {' and '.join(missing)} on PATH")
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = 'ip link set lo up && exec "$@"'
    os.execvp("unshare", ["unshare", "--net", *as_root, "sh", "-c", script, "sh", *argv])
