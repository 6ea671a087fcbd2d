"""Endpoints that a user lists by hand."""

import ipaddress
import re
import socket
from collections.abc import Mapping

from epp.core.errors import SetupError
from epp.core.types import Endpoint, join_address

_ADDRESS = re.compile(r"(?:\[([^\]]*:[^\]]*)\]|([^:/\[\]]+)):([^:/]*)")
_NAMED = re.compile(r"[\w.-]+=", re.ASCII)
# The last label starts with a letter, or a mistyped IP address would be looked up as a name.
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[A-Za-z][\w-]{0,62}\.?", re.ASCII)


def parse_endpoints(text: str) -> list[Endpoint]:
    """`[name=]host:port,...`, as `--endpoints` takes it."""
    found: dict[str, Endpoint] = {}
    for item in text.replace(",", " ").split():
        name, address = item.split("=", 1) if _NAMED.match(item) else ("", item)
        try:
            if not (match := _ADDRESS.fullmatch(address)):
                raise ValueError(
                    "write HOST:PORT, as in 127.0.0.1:8000 or [::1]:8000, with no scheme or path"
                )
            for endpoint in endpoints_at(match[1] or match[2], parse_port(match[3]), name):
                if name and any(other.name == endpoint.name for other in found.values()):
                    raise ValueError(f"the name {name} is taken; give each server its own")
                found.setdefault(endpoint.address, endpoint)
        except ValueError as error:
            raise SetupError(f"--endpoints: {item!r}: {error}") from None
    if not found:
        raise SetupError("--endpoints is empty; write HOST:PORT,HOST:PORT,...")
    return list(found.values())


def parse_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 1 <= int(text) <= 65535:
        raise ValueError(f"{text!r} is not a port; write a number from 1 to 65535")
    return int(text)


def endpoints_at(
    host: str, port: int, name: str = "", namespace: str = "", labels: Mapping[str, str] | None = None
) -> list[Endpoint]:
    """One for each address of the host, since Envoy can only be sent to an IP. May block on DNS."""
    ips = _resolve(host)
    endpoints = []
    for ip in ips:
        own = name or join_address(host, port)
        own = own if len(ips) == 1 else f"{own}@{ip}"
        endpoints.append(Endpoint(own, ip, port, namespace, own, f"{namespace}/{own}", labels or {}))
    return endpoints


def _resolve(host: str) -> list[str]:
    if not _HOST_NAME.fullmatch(host):
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            raise ValueError(f"{host!r} is neither an IP address nor a host name") from None
        if address.is_unspecified:
            raise ValueError(f"{host} is only for listening; give the server's address, such as 127.0.0.1")
        return [str(address)]
    try:
        answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"cannot resolve {host!r} ({error}); check the name, or give an IP address"
        ) from None
    # A dual-stack server is one server, and model servers listen on IPv4 unless told otherwise.
    answers = [answer for answer in answers if answer[0] == socket.AF_INET] or answers
    return sorted({str(answer[4][0]) for answer in answers})
