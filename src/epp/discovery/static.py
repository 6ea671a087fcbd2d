"""Endpoints that a user lists by hand."""

import ipaddress
import re
import socket
from collections.abc import Mapping

from epp.core.errors import SetupError
from epp.core.types import Endpoint, join_address

_ADDRESS = re.compile(r"(?:\[([^\]]*:[^\]]*)\]|([^:/\[\]]+)):([^:/]*)")
_NAMED = re.compile(r"[\w.-]+=", re.ASCII)
_ITEM = re.compile(r"(?:\{[^}]*\}?|[^\s,{])+")
_LABELLED = re.compile(r"([^{}]*)(?:\{([^{}]*)\})?")
_LABEL = re.compile(r"""([\w./-]+)\s*=\s*(["']?)([\w.-]*)\2""", re.ASCII)
_LABELS_HINT = "labels go in braces, as in '127.0.0.1:8000{zone=west,tier=gold}'"
# A name's last part must start with a letter. Otherwise a mistyped IP address would be looked up in DNS.
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[A-Za-z][\w-]{0,62}\.?", re.ASCII)


def parse_endpoints(text: str) -> list[Endpoint]:
    """Reads `[name=]host:port[{key=value,...}],...`, as `--endpoints` takes it."""
    found: dict[str, Endpoint] = {}
    for item in split_items(text):
        try:
            server, labels = split_labels(item)
            name, address = server.split("=", 1) if _NAMED.match(server) else ("", server)
            if "=" in address or not (match := _ADDRESS.fullmatch(address)):
                hint = f"; {_LABELS_HINT}" if "=" in item else ""
                raise ValueError(
                    f"write HOST:PORT, as in 127.0.0.1:8000 or [::1]:8000, with no scheme or path{hint}"
                )
            for endpoint in endpoints_at(match[1] or match[2], parse_port(match[3]), name):
                if name and any(other.name == endpoint.name for other in found.values()):
                    raise ValueError(f"the name {name} is taken; give each server its own")
                kept = found.setdefault(endpoint.address, endpoint)
                kept.labels = {**kept.labels, **labels}
        except ValueError as error:
            raise SetupError(f"--endpoints: {item!r}: {error}") from None
    if not found:
        raise SetupError("--endpoints is empty; write HOST:PORT,HOST:PORT,...")
    return list(found.values())


def split_items(text: str) -> list[str]:
    """Splits a list at the commas and spaces that are outside braces."""
    return _ITEM.findall(text)


def split_labels(item: str) -> tuple[str, dict[str, str]]:
    """Splits `thing{key=value,...}` into the thing and its labels. As in PromQL, a value may be quoted."""
    if not (match := _LABELLED.fullmatch(item)):
        raise ValueError("labels go in one pair of braces at the end, as in {zone=west,tier=gold}")
    labels: dict[str, str] = {}
    for pair in filter(None, map(str.strip, (match[2] or "").split(","))):
        if not (label := _LABEL.fullmatch(pair)):
            raise ValueError(
                f"{pair!r} is not a label; write KEY=VALUE with letters, digits, '-', '_' and '.', "
                "and '/' too in the key"
            )
        if labels.setdefault(label[1], label[3]) != label[3]:
            raise ValueError(f"the label {label[1]} has two values")
    return match[1], labels


def parse_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 1 <= int(text) <= 65535:
        raise ValueError(f"{text!r} is not a port; write a number from 1 to 65535")
    return int(text)


def endpoints_at(
    host: str, port: int, name: str = "", namespace: str = "", labels: Mapping[str, str] | None = None
) -> list[Endpoint]:
    """Makes an endpoint for each address of the host, since Envoy can only be sent to an IP. May block on DNS."""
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
