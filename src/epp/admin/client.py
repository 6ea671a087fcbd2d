"""Asks a running picker, on this machine or through a port-forward."""

import httpx

from epp.admin.decisions import FORMAT_VERSION, Json
from epp.core.errors import SetupError

USUAL_PORT = 9004
"""The one that the chart opens."""


def ask(port: int, path: str) -> Json:
    """The JSON at /api/<path>. Raises SetupError, with the fix, unless a picker gives it."""
    where = f"127.0.0.1:{port}"
    try:
        # The port speaks no TLS, and loading the system's certificates is slow.
        response = httpx.get(f"http://{where}/api/{path}", timeout=30, trust_env=False, verify=False)
    except httpx.HTTPError as error:
        raise SetupError(
            f"no picker answers at {where} ({error}). Give its --admin-port, and run this in its pod "
            f"or after `kubectl port-forward POD {port}`"
        ) from None
    try:
        document: Json = response.json()
        version = document["version"]
    except (ValueError, LookupError, TypeError):
        raise SetupError(
            f"what answers at {where} is not a picker's --admin-port; check the number"
        ) from None
    if version != FORMAT_VERSION:
        raise SetupError(
            f"{where} answers in format {version!r}; use the epp command of that picker's version"
        )
    if not response.is_success:
        raise SetupError(str(document.get("error")))
    return document
